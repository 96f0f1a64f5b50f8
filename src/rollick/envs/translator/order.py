"""Recognising the loops that do the same in any order, and so may go through a set."""

import ast
from collections.abc import Callable, Iterable

from rollick.envs.translator.liveness import Names, read_names
from rollick.envs.translator.sources import assigned_names

_HARMLESS_CALLS = ("abs", "int", "float", "min", "max", "len", "tuple")


def has_no_calls(nodes: Iterable[ast.AST]) -> bool:
    """Whether some code calls nothing that could change something, and assigns nothing in passing."""
    parts = [part for node in nodes for part in ast.walk(node)]
    calls = [part for part in parts if isinstance(part, ast.Call)]
    is_harmless = all(isinstance(call.func, ast.Name) and call.func.id in _HARMLESS_CALLS for call in calls)
    return is_harmless and not any(isinstance(part, ast.NamedExpr) for part in parts)


def ignores_order(loop: ast.For, live_after: Names, is_grid: Callable[[ast.expr], bool]) -> bool:
    """Whether a loop only marks places with one value, or only looks for an item and returns a constant.

    Args:
        is_grid: Whether an expression gives a container whose places have an order of their own.
    """
    own = assigned_names([loop])
    if not has_no_calls(loop.body) or own & live_after:
        return False
    outcomes = set()
    written: set[str] = set()
    tests: list[ast.expr] = []
    pending = list(loop.body)
    while pending:
        match pending.pop():
            case ast.If(test, body, orelse):
                tests.append(test)
                pending += body + orelse
            case ast.Assign([ast.Subscript() as target], value) if not read_names([value]) & own:
                outcomes.add(ast.dump(value))
                tests.append(value)
                while isinstance(target, ast.Subscript):
                    tests.append(target.slice)
                    target = target.value  # type: ignore[assignment]
                if read_names([target]) & own or not is_grid(target):
                    return False
                written.add(ast.dump(target))
            case ast.Assign([ast.Name() | ast.Tuple() as target], ast.Name(name)) if name in assigned_names(
                [loop.target]
            ):
                if not all(isinstance(part, ast.Name) for part in getattr(target, "elts", [])):
                    return False
            case ast.Return(ast.Constant(value)):
                outcomes.add(f"return {value!r}")
            case ast.Continue() | ast.Pass():
                pass
            case _:
                return False
    reads_what_it_writes = any(ast.dump(part) in written for test in tests for part in ast.walk(test))
    return len(outcomes) <= 1 and not reads_what_it_writes
