"""Reading and writing the attributes that objects themselves hold, and global variables."""

from collections.abc import Hashable
from typing import Any

from rollick.envs.translator import memory
from rollick.envs.translator.frame import CONTEXT, Frame
from rollick.envs.translator.kinds import Entries, Instance, Items, Record, Slot, Type, Unknown
from rollick.envs.translator.learning import constant_type
from rollick.envs.translator.library.primitives import Text
from rollick.envs.translator.objects import Global, Globals, own_attribute
from rollick.envs.translator.refusals import RefusalError
from rollick.envs.translator.values import TEXT_REFUSAL, Inner, Value


def _offset(frame: Frame, cls: Any, name: Hashable) -> int:
    return memory.HEADER + memory.PAIR * frame.program.attributes_of(cls)(name)


def new_instance(frame: Frame, cls: type) -> Value:
    """An instance with no attributes yet."""
    cell = frame.new_cell(cls, frame.program.learner.new_instance_cell)
    size = frame.emit(f"load i64, ptr @size{frame.program.classes(cls)}")
    address = frame.allocate(size, memory.HAS_PAIRS)
    frame.native("zero", frame.compute("add", address, memory.HEADER), frame.compute("sub", size, memory.HEADER))
    return Value(Type(Instance(cls, cell)), (address,))


def read_own(frame: Frame, instance: Value, name: Hashable) -> Value:
    """An attribute of an instance of one kind. It may be `UNSET`."""
    kind = instance.kind
    known = frame.read(frame.program.learner.attribute(kind.cell, name))
    if known.kind is not None and not known.width:
        return Value(known)
    return frame.load_pair(instance.words[0], _offset(frame, kind.cls, name), known)


def write_own(frame: Frame, instance: Value, name: str, value: Value) -> None:
    """Assign an attribute of an instance of one kind."""
    kind = instance.kind
    slot = frame.program.learner.attribute(kind.cell, name)
    if not slot.is_assigned:
        slot.is_assigned = True
        for version in frame.program.copiers:
            version.invalidate()
    widen(frame, slot, value, f"the attribute {name}")
    frame.note_change([kind.cell])
    frame.store_pair(instance.words[0], _offset(frame, kind.cls, name), value)


def widen(frame: Frame, slot: Slot, value: Value, place: str | None = None) -> None:
    """Have a slot's type cover a value. If that was left out, the user will be told of the `place`."""
    for kind in value.type.kinds:
        if isinstance(kind, Record) and kind.cls is Text:  # it comes back from Python as any string
            slot.widen(Type(Unknown(TEXT_REFUSAL, is_left_out=False, is_plain=True)))
        elif isinstance(kind, Record) and isinstance(kind.cls, Inner) and slot.is_assigned:
            construct = f"a function that is made in {frame.source.name} and kept in {place}"
            raise RefusalError(construct, "Make it a method, or make it in __init__.")
        elif isinstance(kind, Unknown) and kind.is_left_out and place:
            frame.program.left_out[place] = kind.reason.construct
    slot.widen(value.type)


def note_seen_by_python(frame: Frame, known: Type) -> None:
    """Record that Python gets a value, so that no list in it is left out."""
    pending = list(known.kinds)
    seen = set()
    while pending:
        kind = pending.pop()
        if isinstance(kind, Record):
            pending += [inner for item in kind.items for inner in item.kinds]
        elif isinstance(kind, Items | Entries) and kind.cell not in seen:
            seen.add(kind.cell)
            kind.cell.uses.add("read")
            pending += [inner for slot in kind.cell.slots.values() for inner in frame.read(slot).kinds]


def read_global(frame: Frame, owner: Any, name: str) -> Value:
    """An attribute of a module, class, function or closure cell, or a global variable. It may be `UNSET`."""
    place = Global.of(owner, name)
    if frame.source.is_ours and (known := constant_type(own_attribute(Globals(), place))) is not None:
        return Value(known)
    program = frame.program
    known = frame.read(program.learner.attribute(program.globals.root(), place))
    if not known.width:
        return Value(known)
    address = frame.load(CONTEXT, memory.GLOBALS + memory.WORD)
    return frame.load_pair(address, _offset(frame, Globals, place), known)
