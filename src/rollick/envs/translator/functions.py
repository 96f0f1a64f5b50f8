"""Calls of Python functions. Each is translated once for every combination of argument types."""

import ast
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from rollick.envs.translator import memory
from rollick.envs.translator.folding import fold
from rollick.envs.translator.frame import CONTEXT, DeadEnd, Frame
from rollick.envs.translator.kinds import Instance, without_constant_numbers
from rollick.envs.translator.library.keywords import keywords_class
from rollick.envs.translator.library.primitives import EVALUATED
from rollick.envs.translator.library.registry import REPLACEMENTS, WITH_EFFECTS
from rollick.envs.translator.program import Version
from rollick.envs.translator.refusals import LimitError, RefusalError
from rollick.envs.translator.sources import Source
from rollick.envs.translator.storage import read_global, read_own
from rollick.envs.translator.values import Inner, Value, record

F = TypeVar("F", bound=Callable[..., Value])
Keywords = Mapping[str, Value]

CLOSURE = "<closure>"
"""The variable that holds the function itself, if its free variables are its attributes."""
_MOST_DEPTH = 200
_MOST_NESTED_TRANSLATIONS = 80

PRIMITIVES: dict[Any, Callable[..., Value]] = {}
"""What writes the code for a call, by the function that is called. It gets the frame, and then the arguments."""


def primitive(*functions: Any) -> Callable[[F], F]:
    """Have the decorated function write the code for calls of the `functions`."""

    def register(write: F) -> F:
        PRIMITIVES.update(dict.fromkeys(functions, write))
        return write

    return register


def call_function(frame: Frame, function: Any, args: Sequence[Value], keywords: Keywords | None = None) -> Value:
    """Call a Python function, or what takes the place of any callable."""
    keywords = keywords or {}
    if isinstance(function, Hashable):
        function = REPLACEMENTS.get(function, function)
    if not isinstance(function, types.FunctionType) and not any(function is known for known in PRIMITIVES):
        construct = f"{getattr(function, '__name__', type(function).__name__)}, which isn't written in Python"
        raise RefusalError(construct, "Do without that library in reset and step.", has_effects=True)
    if function in PRIMITIVES:
        return PRIMITIVES[function](frame, *args, **keywords)
    if function in EVALUATED:
        return fold(frame, function, args, keywords)

    def default(name: str) -> Value:
        return _default_of(frame, function, name, lambda attribute: read_global(frame, function, attribute))

    return _call_source(frame, frame.program.source(function), args, keywords, default, captured={})


def call_closure(frame: Frame, closure: Value, args: Sequence[Value], keywords: Keywords) -> Value:
    """Call a function that holds values of its own: one that Python made earlier, or an `Inner` one."""
    cls = closure.kind.cls
    if isinstance(closure.kind, Instance):

        def default(name: str) -> Value:
            return _default_of(frame, cls.example, name, lambda attribute: read_own(frame, closure, attribute))

        return _call_source(frame, frame.program.source(cls.example), args, keywords, default, {CLOSURE: closure})

    assert isinstance(cls, Inner)
    captured = dict(zip(cls.names, closure.items, strict=True))
    if isinstance(cls.source.node, ast.FunctionDef):
        captured[cls.source.name] = closure
    return _call_source(frame, cls.source, args, keywords, lambda name: captured[default_name(name)], captured)


def default_name(parameter: str) -> str:
    """The name under which an `Inner` function captures the default of a parameter."""
    return f"<default of {parameter}>"


def parameters_with_defaults(given: ast.arguments) -> dict[str, ast.expr]:
    """The expression of each default."""
    positional = [*given.posonlyargs, *given.args]
    with_defaults = positional[len(positional) - len(given.defaults) :]
    pairs = zip([*with_defaults, *given.kwonlyargs], [*given.defaults, *given.kw_defaults], strict=True)
    return {parameter.arg: default for parameter, default in pairs if default is not None}


def _default_of(frame: Frame, function: types.FunctionType, name: str, read: Callable[[str], Value]) -> Value:
    if name in (function.__kwdefaults__ or {}):
        return read_global(frame, function.__kwdefaults__, name)
    code = function.__code__
    return read("__defaults__").items[code.co_varnames.index(name) - code.co_argcount]


def _call_source(
    frame: Frame,
    source: Source,
    args: Sequence[Value],
    keywords: Keywords,
    default: Callable[[str], Value],
    captured: dict[str, Value],
) -> Value:
    def call(values: list[Value]) -> Value:
        by_name = dict(zip(keywords, values[len(args) :], strict=True))
        return _call_version(frame, source, captured | _bind(frame, source, values[: len(args)], by_name, default))

    values = [*args, *keywords.values()]
    return frame.by_kinds(values, call) if source.is_ours else call(values)


def _bind(
    frame: Frame, source: Source, args: list[Value], keywords: dict[str, Value], default: Callable[[str], Value]
) -> dict[str, Value]:
    """The value of each parameter."""

    def mismatch(what: str) -> NoReturn:
        name = source.name.strip("_")
        if source.is_library:
            has_effects = source.function in WITH_EFFECTS or "out" in keywords or "inplace" in keywords
            raise RefusalError(f"a call of {name} with {what}", "Do without that argument.", has_effects=has_effects)
        frame.fail(TypeError, f"{source.name}() was called with {what}")

    given = source.node.args
    positional = [parameter.arg for parameter in (*given.posonlyargs, *given.args)]
    bound = dict(zip(positional, args, strict=False))
    if given.vararg is not None:
        bound[given.vararg.arg] = record(tuple, args[len(positional) :])
    elif len(args) > len(positional):
        mismatch(f"{len(args)} positional arguments")

    by_keyword = [parameter.arg for parameter in (*given.args, *given.kwonlyargs)]
    others = {}
    for name, value in keywords.items():
        if name in by_keyword and name not in bound:
            bound[name] = value
        elif given.kwarg is not None and name not in by_keyword:
            others[name] = value
        else:
            mismatch(f"the argument {name}")
    if given.kwarg is not None:
        bound[given.kwarg.arg] = record(keywords_class(tuple(others)), others.values())

    with_defaults = parameters_with_defaults(given)
    for name in source.parameters:
        if name not in bound:
            bound[name] = default(name) if name in with_defaults else mismatch(f"no {name}")
    return {name: bound[name] for name in source.parameters}


def _call_version(frame: Frame, source: Source, arguments: dict[str, Value]) -> Value:
    program = frame.program
    # A recursion would go through ever new constants. The library's ends with the nesting of its arguments.
    if not source.is_library and any(running.source is source for running in program.running):
        wider = {name: without_constant_numbers(value.type) for name, value in arguments.items()}
        arguments = {name: Value(known, frame.words_as(arguments[name], known)) for name, known in wider.items()}

    version = _version_for(frame, source, arguments)
    is_recursion = version in program.running
    version.callers.add(frame.version)
    version.is_recursive |= is_recursion
    if version.is_stale:
        frame.version.invalidate()
    frame.slots_read |= version.slots_read
    frame.n_effects += version.has_effects
    frame.has_effects |= version.has_effects
    if version.omission is not None:
        frame.omissions.append(version.omission)
    if source.is_library:
        frame.made |= version.made
        frame.note_change(version.changed)
    if version.is_empty and not is_recursion:
        return Value(version.result)

    is_counted = is_recursion and not source.is_unchecked
    if is_counted:
        depth = frame.load(CONTEXT, memory.DEPTH)
        too_deep = frame.compute("icmp sge", depth, _MOST_DEPTH)
        frame.fail_if(too_deep, LimitError, f"a recursion is more than {_MOST_DEPTH} calls deep")
        frame.store(CONTEXT, memory.DEPTH, frame.compute("add", depth, 1))
    words = "".join(f", i64 {word}" for value in arguments.values() for word in value.words)
    structure = result_structure(version)
    results = frame.emit(f"call {structure} @f{version.number}(ptr %context{words})")
    if is_counted:
        frame.store(CONTEXT, memory.DEPTH, depth)

    if not version.result.kinds:
        if version.faults:
            frame.pass_on(version.faults)
        frame.do("unreachable")
        raise DeadEnd
    if version.faults:
        frame.unless(frame.emit(f"extractvalue {structure} {results}, 0"), lambda: frame.pass_on(version.faults))
    places = range(1, 1 + version.result.width)
    return Value(version.result, tuple(frame.emit(f"extractvalue {structure} {results}, {i}") for i in places))


def result_structure(version: Version) -> str:
    """The LLVM type that a version returns: whether there is a fault, and the words of its result."""
    return "{i1" + ", i64" * version.result.width + "}"


def _version_for(frame: Frame, source: Source, arguments: dict[str, Value]) -> Version:
    """The version for these arguments, translated.

    A library function that makes containers has a version for each place that calls it, so that those containers stay
    apart.
    """
    program = frame.program
    key = _key(source, {name: value.type for name, value in arguments.items()})
    for running in program.running:
        if running.source is source and _key(source, running.arguments) == key:
            return running

    key_here = key, frame.version, frame.node
    version = program.versions_by_key.get(key) or program.versions_by_key.get(key_here)
    if version is None:
        if len(program.running) > _MOST_NESTED_TRANSLATIONS:
            raise RefusalError("calls that nest ever deeper", "Write the recursion as a loop.")
        version = Version(len(program.versions), source, {name: value.type for name, value in arguments.items()})
        program.versions.append(version)
        program.translate(program, version)
        program.versions_by_key[key_here if source.is_library and version.made else key] = version
    elif version.is_stale:
        program.translate(program, version)
    return version


def _key(source: Source, arguments: Mapping[str, Any]) -> Hashable:
    return source, *((name, known.key()) for name, known in arguments.items())
