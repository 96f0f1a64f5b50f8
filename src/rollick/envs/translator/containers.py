"""The code for making and reaching into lists, deques, dicts, sets, and tuples of unknown length."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from rollick.envs.translator import memory
from rollick.envs.translator.arrays import whole_word
from rollick.envs.translator.folding import pick
from rollick.envs.translator.frame import Frame
from rollick.envs.translator.functions import call_function, primitive
from rollick.envs.translator.kinds import (
    EXTRA_SLOT,
    ITEM,
    VALUE,
    Constants,
    Entries,
    Instance,
    Items,
    Kind,
    Lone,
    Number,
    Record,
    Ref,
    Type,
    join,
)
from rollick.envs.translator.library import mappings, primitives, runtime
from rollick.envs.translator.objects import WRITTEN_IN_C, class_attribute
from rollick.envs.translator.storage import widen
from rollick.envs.translator.values import NONE_VALUE, Value, class_of, constant, number

_LENGTH = memory.LENGTH + memory.WORD


def _item_bytes(container: Value) -> int:
    return 2 * memory.PAIR if isinstance(container.kind, Entries) else memory.PAIR


def _run(frame: Frame, function: Callable[..., Any], container: Value, *args: Value) -> Value:
    return call_function(frame, function, [number(int, container.words[0]), *args])


def _place(frame: Frame, container: Value, i: Value) -> str:
    """The address of an item's or a key's pair."""
    block = container.words[0]
    if container.kind.cls is not tuple:
        block = frame.load(block, memory.ITEMS + memory.WORD)
    offset = frame.compute("mul", whole_word(frame, i), _item_bytes(container))
    return frame.compute("add", frame.compute("add", block, memory.HEADER), offset)


def _empty(frame: Frame, cls: type, extra: Value = NONE_VALUE) -> Value:
    holder = Entries if issubclass(cls, dict | set | frozenset) else Items
    kind = holder(cls, frame.new_cell(cls))
    kind.cell.slot(EXTRA_SLOT).widen(extra.type)
    address = frame.allocate(memory.CONTAINER_BYTES, memory.HAS_PAIRS)
    frame.native("zero", frame.compute("add", address, memory.HEADER), memory.CONTAINER_BYTES - memory.HEADER)
    frame.store_pair(address, memory.EXTRA, extra)
    return Value(Type(kind), (address,))


def _fill(frame: Frame, container: Value, values: Sequence[Value], length: int) -> Value:
    if values:
        block = frame.allocate(memory.HEADER + len(values) * memory.PAIR, memory.HAS_PAIRS)
        for i, value in enumerate(values):
            frame.store_pair(block, memory.HEADER + i * memory.PAIR, value)
        frame.store(container.words[0], memory.ITEMS, memory.BLOCK)
        frame.store(container.words[0], memory.ITEMS + memory.WORD, block)
        frame.store(container.words[0], _LENGTH, length)
    return container


def new_list(frame: Frame, items: Sequence[Value] = ()) -> Value:
    """A list of these items."""
    made = _empty(frame, list)
    for item in items:
        widen(frame, made.kind.cell.slot(ITEM), item)
    return _fill(frame, made, items, len(items))


def new_dict(frame: Frame, entries: Sequence[tuple[Value, Value]] = (), cls: type = dict) -> Value:
    """A dict or a set with these entries, whose keys all differ."""
    made = _empty(frame, cls)
    for key, value in entries:
        _widen_entry(frame, made, key, value)
    return _fill(frame, made, [part for entry in entries for part in entry], len(entries))


@primitive(primitives.new)
def _new(frame: Frame, cls: Value, extra: Value = NONE_VALUE) -> Value:
    return _empty(frame, cls.constant, extra)


@primitive(primitives.extra)
def _extra(frame: Frame, container: Value) -> Value:
    return frame.load_pair(container.words[0], memory.EXTRA, frame.read(container.kind.cell.slot(EXTRA_SLOT)))


@primitive(primitives.length)
def length(frame: Frame, container: Value) -> Value:
    """The number of items or entries."""
    if isinstance(container.kind, Record):
        return constant(len(container.kind.items))
    container.kind.cell.uses.add("read")
    if container.kind.cls is tuple:
        size = frame.compute("and", frame.load(container.words[0]), memory.SIZE_MASK)
        return number(int, frame.compute("udiv", frame.compute("sub", size, memory.HEADER), memory.PAIR))
    return number(int, frame.load(container.words[0], _LENGTH))


@primitive(primitives.set_length)
def _set_length(frame: Frame, container: Value, n: Value) -> Value:
    container.kind.cell.uses.add("cleared")
    frame.note_change([container.kind.cell])
    return _run(frame, runtime.shorten, container, n)


@primitive(primitives.item)
def item(frame: Frame, container: Value, i: Value) -> Value:
    """An item or a key, at a position that isn't checked."""
    if isinstance(container.kind, Record):
        items = container.items
        if not items or (i.is_constant and i.constant >= len(items)):
            frame.fail(IndexError, "tuple index out of range")
        return items[i.constant] if i.is_constant else pick(frame, whole_word(frame, i), dict(enumerate(items)))
    container.kind.cell.uses.add("read")
    return frame.load_pair(_place(frame, container, i), 0, frame.read(container.kind.cell.slot(ITEM)))


@primitive(primitives.set_item)
def set_item(frame: Frame, items: Value, i: Value, value: Value) -> Value:
    """Assign an item, at a position that isn't checked."""
    widen(frame, items.kind.cell.slot(ITEM), value)
    frame.note_change([items.kind.cell])
    frame.store_pair(_place(frame, items, i), 0, value)
    return NONE_VALUE


def push_to_new(frame: Frame, items: Value, value: Value) -> Value:
    """Append to a list that is still being made."""
    widen(frame, items.kind.cell.slot(ITEM), value)
    frame.store_pair(_run(frame, runtime.lengthen, items, constant(memory.PAIR)).words[0], 0, value)
    return NONE_VALUE


@primitive(primitives.push)
def _push(frame: Frame, items: Value, value: Value) -> Value:
    cell = items.kind.cell
    cell.uses.add("appended")
    frame.note_change([cell])
    if "made" in cell.uses or "read" in cell.uses:
        return push_to_new(frame, items, value)
    is_kept = frame.emit(f"load i1, ptr @is_kept{frame.program.lists(cell)}")
    return frame.choose(is_kept, lambda: push_to_new(frame, items, value), lambda: NONE_VALUE)


@primitive(primitives.remove_at)
def _remove_at(frame: Frame, container: Value, i: Value) -> Value:
    frame.note_change([container.kind.cell])
    return _run(frame, runtime.remove, container, number(int, whole_word(frame, i)), constant(_item_bytes(container)))


@primitive(primitives.frozen)
def frozen(frame: Frame, items: Value) -> Value:
    """A tuple of a list's items."""
    items.kind.cell.uses.add("read")
    kind = Items(tuple, frame.new_cell(tuple))
    kind.cell.slot(ITEM).widen(frame.read(items.kind.cell.slot(ITEM)))
    return Value(Type(kind), _run(frame, runtime.frozen, items).words)


def _value_slot_names(key: Value) -> list[Hashable]:
    """The slots in which the value of a key may be."""
    names: list[Hashable] = []
    for kind in key.type.kinds:
        names += kind.refs if isinstance(kind, Constants) else [VALUE]
    return names


def _is_plain_key(frame: Frame, known: Type) -> bool:
    """Whether keys of a type are equal just if their words are."""
    return all(_is_plain_kind_of_key(frame, kind) for kind in known.kinds)


def _is_plain_kind_of_key(frame: Frame, kind: Kind) -> bool:
    cls = class_of(kind)
    if isinstance(kind, Record):
        return issubclass(cls, tuple) and all(_is_plain_key(frame, part) for part in kind.items)
    if isinstance(kind, Items) and cls is tuple:
        return _is_plain_key(frame, frame.read(kind.cell.slot(ITEM)))
    if isinstance(kind, Instance):
        found = class_attribute(cls, "__eq__")
        return found is None or isinstance(found[1], WRITTEN_IN_C)
    return isinstance(kind, Number | Constants | Lone)


def _as_stored(frame: Frame, stored: Type, key: Value) -> Value:
    """A key as the equal constant that a dict may hold, since a member of a `StrEnum` equals its string."""
    held = stored.of_family(Constants)
    if held is None or not isinstance(key.kind, Constants) or key.kind.members <= held.members:
        return key
    equals = {ref.value: ref for ref in held.refs if isinstance(ref.value, str)}
    found = {ref: equals.get(ref.value, ref) if isinstance(ref.value, str) else ref for ref in key.kind.refs}
    options = {frame.program.constants(ref): Value(Type(Constants([equal]))) for ref, equal in found.items()}
    return key if all(ref == equal for ref, equal in found.items()) else pick(frame, frame.word(key), options)


@primitive(primitives.locate)
def _locate(frame: Frame, entries: Value, key: Value) -> Value:
    stored = frame.read(entries.kind.cell.slot(ITEM))
    if key.kind is not None and class_of(key.kind).__hash__ is None:
        frame.fail(TypeError, f"unhashable type: {class_of(key.kind).__name__!r}")
    if not _is_plain_key(frame, key.type) or not _is_plain_key(frame, stored):
        return call_function(frame, mappings.locate_by_equality, [entries, key])
    key = _as_stored(frame, stored, key)
    held = stored.of_family(Constants)
    if not stored.kinds or (isinstance(key.kind, Constants) and (held is None or not held.members & key.kind.members)):
        return constant(-1)
    return _run(frame, runtime.find, entries, number(int, frame.tag(key)), number(int, frame.word(key)))


@primitive(primitives.value_at)
def value_at(frame: Frame, entries: Value, i: Value, key: Value) -> Value:
    """The value of the entry at a position, which has that key."""
    cell = entries.kind.cell
    key = _as_stored(frame, frame.read(cell.slot(ITEM)), key)
    known = join(*(frame.read(cell.root().slot(name)) for name in _value_slot_names(key)))
    return frame.load_pair(_place(frame, entries, i), memory.PAIR, known)


def _widen_entry(frame: Frame, entries: Value, key: Value, value: Value) -> None:
    entries.kind.cell.slot(ITEM).widen(key.type)
    for name in _value_slot_names(key):
        place = f"the key {name.value!r}" if isinstance(name, Ref) else None
        widen(frame, entries.kind.cell.slot(name), value, place)


@primitive(primitives.set_value)
def _set_value(frame: Frame, entries: Value, i: Value, key: Value, value: Value) -> Value:
    _widen_entry(frame, entries, _as_stored(frame, frame.read(entries.kind.cell.slot(ITEM)), key), value)
    frame.note_change([entries.kind.cell])
    frame.store_pair(_place(frame, entries, i), memory.PAIR, value)
    return NONE_VALUE


@primitive(primitives.add_entry)
def _add_entry(frame: Frame, entries: Value, key: Value, value: Value) -> Value:
    _widen_entry(frame, entries, key, value)
    frame.note_change([entries.kind.cell])
    place = _run(frame, runtime.lengthen, entries, constant(2 * memory.PAIR)).words[0]
    frame.store_pair(place, 0, key)
    frame.store_pair(place, memory.PAIR, value)
    return NONE_VALUE
