"""The code for builtins that ask about types, and for the remaining functions of `library/primitives.py`."""

import dataclasses
from typing import Any

from rollick.envs.translator import memory
from rollick.envs.translator.attributes import imitated_names
from rollick.envs.translator.calls import call
from rollick.envs.translator.folding import fold, is_finite, pick
from rollick.envs.translator.frame import CONTEXT, Frame
from rollick.envs.translator.functions import primitive
from rollick.envs.translator.kinds import UNSET, Constants, Instance, Kind, Record, Unknown
from rollick.envs.translator.library import primitives, registry
from rollick.envs.translator.library.keywords import Keywords
from rollick.envs.translator.loops import static_items
from rollick.envs.translator.objects import class_attribute, top_package
from rollick.envs.translator.refusals import RefusalError
from rollick.envs.translator.storage import new_instance, note_seen_by_python, read_own, write_own
from rollick.envs.translator.values import NONE_VALUE, Value, class_of, constant, left_out, number, record


def _flattened(classes: Any) -> list[type]:
    parts = classes if isinstance(classes, tuple) else getattr(classes, "__args__", None)
    return [classes] if isinstance(classes, type) or parts is None else [c for part in parts for c in _flattened(part)]


def is_of_class(kind: Kind, classes: Any) -> bool | None:
    """Whether the values of a kind pass `isinstance`. None if that depends on the value."""
    if kind is UNSET or isinstance(kind, Unknown):
        return None
    if isinstance(kind, Constants):
        answers = {isinstance(ref.value, classes) for ref in kind.refs}
        return answers.pop() if len(answers) == 1 else None
    cls = str if isinstance(kind, Record) and kind.cls is primitives.Text else class_of(kind)
    imitated = imitated_names(cls)
    for wanted in _flattened(classes):
        if f"{top_package(wanted)}.{wanted.__name__}" in imitated:
            return True
        if issubclass(dict if issubclass(cls, Keywords) else cls, wanted) and not (imitated and wanted is tuple):
            return True
    return False


@primitive(isinstance)
def _isinstance(frame: Frame, value: Value, classes: Value) -> Value:
    def of_kinds(ones: list[Value]) -> Value:
        one, wanted = ones
        answer = is_of_class(one.kind, wanted.constant) if wanted.is_constant else None
        return fold(frame, isinstance, ones) if answer is None else constant(answer)

    return frame.by_kinds([value, classes], of_kinds)


@primitive(type)
def _type(frame: Frame, value: Value) -> Value:
    def of_one(one: Value) -> Value:
        if is_finite(one):
            return fold(frame, type, [one])
        imitated = sorted(imitated_names(class_of(one.kind)))
        if imitated and not frame.source.is_ours:
            raise RefusalError(f"the type of a {imitated[-1]}", "Use isinstance.")
        return constant(class_of(one.kind))

    return frame.by_kind(value, of_one)


@primitive(callable)
def _callable(frame: Frame, value: Value) -> Value:
    def of_one(one: Value) -> Value:
        if is_finite(one):
            return fold(frame, callable, [one])
        return constant(class_attribute(class_of(one.kind), "__call__") is not None)

    return frame.by_kind(value, of_one)


@primitive(super)
def _super(frame: Frame, cls: Value, instance: Value) -> Value:
    return record(super, [cls, instance])


@primitive(registry.unsupported)
def _unsupported(frame: Frame, construct: Value, edit: Value) -> Value:
    raise RefusalError(construct.constant, edit.constant)


@primitive(primitives.left_out)
def _left_out(frame: Frame, construct: Value, edit: Value) -> Value:
    return left_out(RefusalError(construct.constant, edit.constant))


@primitive(primitives.record)
def _record(frame: Frame, cls: Value, *items: Value) -> Value:
    return record(cls.constant, items)


@primitive(primitives.fields)
def _fields(frame: Frame, thing: Value) -> Value:
    return record(tuple, thing.items)


@primitive(primitives.is_static)
def _is_static(frame: Frame, thing: Value) -> Value:
    return constant(static_items(thing) is not None)


@primitive(primitives.is_constant)
def _is_constant(frame: Frame, thing: Value) -> Value:
    return constant(is_finite(thing))


@primitive(primitives.constant_for)
def _constant_for(frame: Frame, table: Value, key: Value) -> Value:
    def of_one(one: Value) -> Value:
        options = {word: constant(thing) for word, thing in one.constant.options.items()}
        return pick(frame, frame.word(key), options) if options else frame.fail(KeyError, "the table is empty")

    return frame.by_constant(table, of_one)


@primitive(primitives.copy_instance)
def _copy_instance(frame: Frame, original: Value, copy_value: Value) -> Value:
    if not isinstance(original.kind, Instance):
        class_of(original.kind)  # refuses what is unknown
        return original
    cls = original.kind.cls
    if not isinstance(cls, type):
        return original
    cell = original.kind.cell
    names = [name for example in cell.examples.values() for name in getattr(example, "__dict__", ())]
    names += [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    names += [str(name) for name, slot in cell.slots.items() if slot.is_assigned]
    frame.program.copiers.add(frame.version)
    copy = new_instance(frame, cls)
    for name in dict.fromkeys(names):
        value = read_own(frame, original, name)

        def assign(one: Value, name: str = name) -> Value:
            if one.kind is not UNSET:
                write_own(frame, copy, name, call(frame, copy_value, [one]))
            return NONE_VALUE

        frame.by_kind(value, assign)
    return copy


@primitive(primitives.defer)
def _defer(frame: Frame, function: Value, *args: Value) -> Value:
    # The calls are a chain of tuples, each of which begins with the one before.
    call_tuple = record(tuple, [NONE_VALUE, function, *args])
    note_seen_by_python(frame, call_tuple.type)
    address = frame.word(call_tuple)
    for offset in (0, memory.WORD):
        frame.store(address, memory.HEADER + offset, frame.load(CONTEXT, memory.DEFERRED + offset))
    frame.store(CONTEXT, memory.DEFERRED, frame.tag(call_tuple))
    frame.store(CONTEXT, memory.DEFERRED + memory.WORD, address)
    return NONE_VALUE


@primitive(primitives.context)
def _context(frame: Frame) -> Value:
    return number(int, frame.emit("ptrtoint ptr %context to i64"))


@primitive(primitives.peek)
def _peek(frame: Frame, address: Value) -> Value:
    return number(int, frame.load(frame.word(address)))


@primitive(primitives.poke)
def _poke(frame: Frame, address: Value, word: Value) -> Value:
    frame.store(frame.word(address), 0, frame.word(word))
    return NONE_VALUE


@primitive(primitives.word_as_real)
def _word_as_real(frame: Frame, word: Value) -> Value:
    return number(float, frame.word(word))


@primitive(primitives.native)
def _native(frame: Frame, name: Value, *words: Value) -> Value:
    return number(int, frame.native(name.constant, *map(frame.word, words)))
