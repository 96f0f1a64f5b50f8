"""Looking up variables, and making the functions that capture them."""

import ast
import builtins
from collections.abc import Mapping

from rollick.envs.translator.attributes import unless_unset
from rollick.envs.translator.frame import Frame
from rollick.envs.translator.functions import CLOSURE, default_name
from rollick.envs.translator.kinds import UNSET, Record
from rollick.envs.translator.liveness import read_names
from rollick.envs.translator.refusals import RefusalError
from rollick.envs.translator.sources import FunctionNode
from rollick.envs.translator.storage import read_global, read_own
from rollick.envs.translator.values import UNSET_VALUE, Inner, Value, constant, record


def look_up(frame: Frame, name: str) -> Value:
    """The value of a local, captured, global or built-in name."""
    if name in frame.source.local_names or frame.variables.get(name, UNSET_VALUE).kind is not UNSET:
        message = f"the variable {name!r} has not been assigned"
        value = unless_unset(
            frame, frame.variables.get(name, UNSET_VALUE), lambda: frame.fail(UnboundLocalError, message)
        )
        return _with_present_captures(frame, value)

    function = frame.source.function
    if name in function.__code__.co_freevars:
        assert function.__closure__ is not None
        cell = function.__closure__[function.__code__.co_freevars.index(name)]
        if CLOSURE in frame.variables and name != "__class__":
            return read_own(frame, frame.variables[CLOSURE], name)
        return read_global(frame, cell, "cell_contents")
    if name in function.__globals__:
        return read_global(frame, function.__globals__, name)
    if not hasattr(builtins, name):
        frame.fail(NameError, f"name {name!r} is not defined")
    return constant(getattr(builtins, name))


def inner_function(frame: Frame, node: FunctionNode, defaults: Mapping[str, Value]) -> Value:
    """A function that the frame's own defines. It captures the present values of the variables that it reads."""
    source = frame.program.inner_source(frame.source, node)
    outside = frame.source.local_names | frame.variables.keys()
    names = sorted(((read_names(source.body) | {CLOSURE}) & outside) - source.local_names - {source.name})
    values = [frame.variables.get(name, UNSET_VALUE) for name in names]
    return record(Inner(source, (*names, *map(default_name, defaults))), [*values, *defaults.values()])


def refuse_late_changes(frame: Frame, node: FunctionNode) -> None:
    """Refuse a function that may be kept, if a variable that it captures may change after it is made."""
    inner = frame.program.inner_source(frame.source, node)
    captured = read_names(inner.body) - inner.local_names - {inner.name}
    parts = ast.walk(frame.source.node)
    stores = [part for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]
    if any(name.id in captured and (name.lineno > node.lineno or frame.loops) for name in stores):
        raise RefusalError("a function whose variables change after it is made", "Pass those as its arguments.")


def may_be_kept(frame: Frame, node: ast.FunctionDef) -> bool:
    """Whether the frame does anything with an inner function but call it, or give it to a call as `key`."""
    parts = list(ast.walk(frame.source.node))
    called = [part.func for part in parts if isinstance(part, ast.Call)]
    called += [part.value for part in parts if isinstance(part, ast.keyword) and part.arg == "key"]
    return any(isinstance(part, ast.Name) and part.id == node.name and part not in called for part in parts)


def _with_present_captures(frame: Frame, value: Value, seen: tuple[Inner, ...] = ()) -> Value:
    """A function that this frame has defined sees its variables as they are when it is used."""
    kind = value.kind
    if not isinstance(kind, Record) or not isinstance(kind.cls, Inner) or kind.cls in seen:
        return value
    if not any(node is kind.cls.source.node for node in ast.walk(frame.source.node) if node is not frame.source.node):
        return value
    present = [frame.variables.get(name, old) for name, old in zip(kind.cls.names, value.items, strict=True)]
    return record(kind.cls, [_with_present_captures(frame, item, (*seen, kind.cls)) for item in present])
