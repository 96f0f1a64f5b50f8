"""How each ATen operation becomes operations of a graph.

A rule takes the `Call` and then the operation's own arguments, with a `Value` in place of each tensor. It returns a
value for each tensor that the operation returns. Forms that work in place or write to `out` use the same rule.
"""

from rollick.engines.fused.rules import activations, convolutions, indexing, layers, pointwise, reductions  # noqa: F401
from rollick.engines.fused.rules.registry import RULES, Call

__all__ = ["RULES", "Call"]
