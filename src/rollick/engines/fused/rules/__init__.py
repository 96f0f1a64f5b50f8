"""The rules: how each ATen operation becomes operations of a graph.

To cover a further operation:

1. Find its name. The model's `engine_reason` has it: "the compiler lacks the operation aten.sinc".
   `torch.ops.aten.sinc.default._schema` shows its arguments.
2. Add a rule under that name to the module here that has its kin. A rule takes the operation's arguments, with a
   `Value` in place of each tensor, and returns a value for each tensor that the operation returns. For `pointwise`:

       def _sinc(x: Value) -> Value:
           angle = x * math.pi
           return x.apply("eq", 0).choose(1, angle.apply("sin") / angle)

       simple_rules(sinc=_sinc)

   It is built from the operators and methods of `graph.Value`, the element-wise functions that `Value.apply` names
   (`kernels.formulas.FORMULAS` and `kernels.elementwise.SPECIAL_FUNCTIONS`), and the products, reductions and indexing
   of `arrays`. It needs no new kernel. `registry` has the details.
3. Write no gradient: autograd's is traced too. If that uses an operation of its own, such as `elu_backward`, the
   reason names that one next, and it gets a rule in the same way.
4. Add a case to `tests/engines/test_operations.py`, which compares values and derivatives with torch's:

       case("sinc", torch.sinc, normal(3, 4))

Views need no rule, since they are only strides. Random operations belong in `draws`. A new module of rules must be
imported below.
"""

from rollick.engines.fused.rules import (  # noqa: F401 (importing a module registers its rules)
    activations,
    convolutions,
    indexing,
    layers,
    linear_algebra,
    losses,
    pointwise,
    reductions,
)
from rollick.engines.fused.rules.registry import RULES, Call

__all__ = ["RULES", "Call"]
