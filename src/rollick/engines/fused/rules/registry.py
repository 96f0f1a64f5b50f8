"""The table of rules, and the two ways to add to it. The package's docstring has the steps for a new operation.

Most rules need only the operation's arguments, and are added with `simple_rules`:

    simple_rules(reciprocal=lambda x: 1 / x)

One that needs the graph, or the shape or type of torch's result, takes a `Call` first, and is added with `rule`:

    @rule("zero")
    def _zero(call: Call, target: Value) -> Value:
        return call.graph.constant(0).expand(target.shape)

For both kinds:

- One rule serves all overloads of a name, its form in place (`add_`), and its form with `out=`. It returns new values
  and changes no argument: the tracer stores the results.
- Torch leaves out arguments that have their defaults, so the rule needs the same defaults. Those after the `*` of the
  schema arrive by keyword, so they need the schema's names. The others may have any name.
- Where the schema allows a number in place of a tensor, the rule may get either.
- Every value is float32, and true is 1. An argument's `dtype` is that of its tensor.
- A rule runs once, during the trace. It may branch on shapes and options, but on data only with `Value.choose`.
- For a form that it can't do, it raises `UntraceableError` with a clause that says why. The model then runs on torch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch._ops import OpOverload

from rollick.engines.fused.graph import Graph, Value

Rule = Callable[..., Value | Sequence[Value]]
RuleT = TypeVar("RuleT", bound=Rule)

RULES: dict[str, Rule] = {}
"""The rule of each ATen operation, by its name. Each takes a `Call`, and then the operation's arguments."""


class Call(NamedTuple):
    """One call of an ATen operation.

    Attributes:
        graph: The graph that its rule adds to.
        operation: The overload that was called.
        result: The tensor or tensors that torch returned. Read only their shapes and types: the numbers are those of
            the one batch that is traced.
    """

    graph: Graph
    operation: OpOverload
    result: Any


def rule(*names: str) -> Callable[[RuleT], RuleT]:
    """A decorator that makes a function the rule of the operations with these names. It takes a `Call` first."""

    def register(function: RuleT) -> RuleT:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def simple_rules(**functions: Rule) -> None:
    """Add rules that take no `Call`, each under its operation's name. A number as first argument becomes a value."""
    for name, function in functions.items():
        RULES[name] = _taking_call(function)


def _taking_call(function: Rule) -> Rule:
    def with_call(call: Call, first: Value | float, *args: Any, **kwargs: Any) -> Value | Sequence[Value]:
        return function(call.graph.lift(first), *args, **kwargs)

    return with_call
