"""The table of rules."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from rollick.engines.fused.graph import Graph

F = TypeVar("F", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}


class Call(NamedTuple):
    """One call of an ATen operation, with what torch returned for it."""

    graph: Graph
    operation: Any
    result: Any


def rule(*names: str) -> Callable[[F], F]:
    """Make a function the rule of the operations with these names."""

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def simple_rules(**functions: Callable[..., Any]) -> None:
    """Add rules that have no use for the `Call`, by name. A number as their first argument becomes a value."""
    for name, function in functions.items():
        RULES[name] = lambda call, x, *args, _function=function, **kwargs: _function(
            call.graph.lift(x), *args, **kwargs
        )
