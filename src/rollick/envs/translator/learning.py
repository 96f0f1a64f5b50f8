"""Finding the types of the Python objects that compiled code will start from."""

import contextlib
from collections.abc import Hashable, Iterable
from typing import Any

from rollick.envs.translator.kinds import (
    EXTRA_SLOT,
    ITEM,
    NONE,
    UNSET,
    VALUE,
    ArrayKind,
    Cell,
    Constants,
    Entries,
    Instance,
    Items,
    Kind,
    Number,
    Record,
    Ref,
    Slot,
    Type,
    Unknown,
    join,
    number_to_word,
)
from rollick.envs.translator.library.registry import StandIn, UnsupportedError
from rollick.envs.translator.objects import (
    LONGEST_RECORD,
    base_of,
    extra_of,
    family_of,
    is_named_tuple,
    own_attribute,
    record_parts,
    stand_in_class,
    stand_in_of,
    top_package,
)
from rollick.envs.translator.refusals import RefusalError


def constant_type(value: Any) -> Type | None:
    """The type that has only this value, if it is one that can't change."""
    family: Any = family_of(value)
    if value is None or value is UNSET:
        return Type(NONE if value is None else UNSET)
    if family is Constants:
        return Type(Constants([Ref(value)]))
    if family is type(value) and family is not tuple:
        return Type(Number(family, number_to_word(value)))
    if family is StandIn and is_named_tuple(stand_in_class(value.__class__)):
        with contextlib.suppress(UnsupportedError):
            return constant_type(stand_in_of(value))
    is_record = isinstance(family, tuple) and family[0] is Record
    if is_record or family is tuple:
        parts = [constant_type(part) for part in record_parts(value)]
        if None not in parts:
            return Type(Record(family[1] if is_record else tuple, filter(None, parts)))
    return None


def value_slot_name(key: Any) -> Hashable:
    """The name of the slot that a dict has for the value of a key."""
    return Ref(key) if family_of(key) is Constants else VALUE


class Learner:
    """Gives Python objects their types. It looks at an attribute only once the code uses it."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, Kind]] = {}
        self._array_cells: dict[int, tuple[Any, Cell]] = {}
        self._cells_by_place: dict[Hashable, Cell] = {}
        self._instances: list[Cell] = []
        self._numbers: dict[tuple[type, int], Type] = {}

    def start_over(self) -> None:
        """Forget the objects, since they may have changed. The types stay."""
        self._seen.clear()
        self._numbers.clear()
        self._array_cells.clear()
        for cell in self._instance_cells():
            cell.examples.clear()
            for slot in cell.slots.values():
                slot.learned.clear()

    def new_instance_cell(self) -> Cell:
        """A cell for instances, whose slots `catch_up` will keep complete."""
        self._instances.append(Cell())
        return self._instances[-1]

    def attribute(self, cell: Cell, name: Hashable) -> Slot:
        """The slot of an attribute, with a type that covers its value in all of the cell's instances."""
        slot = cell.slot(name)
        if "made" in cell.uses and slot.type.of_family(UNSET.family) is None:
            slot.widen(Type(UNSET))
        if len(slot.learned) < len(cell.examples):
            examples = [example for key, example in cell.examples.items() if key not in slot.learned]
            slot.learned.update(cell.examples)
            slot.widen(self._type_of_all([own_attribute(example, name) for example in examples], slot))
        return cell.root().slot(name)

    def catch_up(self) -> None:
        """Learn the attributes that merged cells and new examples have made necessary."""
        is_complete = False
        while not is_complete:
            is_complete = True
            for cell in self._instance_cells():
                for name, slot in list(cell.slots.items()):
                    is_complete &= len(slot.learned) >= len(cell.examples)
                    self.attribute(cell.root(), name)

    def _instance_cells(self) -> list[Cell]:
        self._instances = list(dict.fromkeys(cell.root() for cell in self._instances))
        return list(self._instances)

    def type_of(self, value: Any, place: Hashable = None) -> Type:
        """An object's type. Arrays that are found in the same `place` aren't told apart."""
        family: Any = family_of(value)
        if family in (bool, int, float):
            return self._type_of_number(value)
        if family is StandIn:
            return self._type_of_stand_in(value, place)
        if family is tuple and len(value) <= LONGEST_RECORD:
            return Type(Record(tuple, (self.type_of(item, (place, i)) for i, item in enumerate(value))))
        if isinstance(family, tuple) and family[0] is Record:
            return Type(Record(family[1], (self.type_of(part, place) for part in record_parts(value))))
        if isinstance(family, tuple) and family[0] is ArrayKind:
            base = base_of(value)
            if id(base) not in self._array_cells:
                self._array_cells[id(base)] = base, self._cells_by_place.setdefault(place, Cell())
            return Type(ArrayKind(value.dtype, value.ndim, frozenset([self._array_cells[id(base)][1]])))
        if family is Unknown:
            return Type(_unknown(value))
        if family is not tuple and not isinstance(family, tuple):
            known = constant_type(value)
            assert known is not None
            return known
        if id(value) not in self._seen:
            self._learn_holder(value, family, place)
        return Type(self._seen[id(value)][1])

    def _type_of_number(self, number: float) -> Type:
        """Equal numbers get the very same type, since that is the quickest to join, and tables repeat them."""
        key = type(number), number_to_word(number)
        if key not in self._numbers:
            self._numbers[key] = Type(Number(*key))
        return self._numbers[key]

    def _type_of_stand_in(self, original: Any, place: Hashable) -> Type:
        if id(original) not in self._seen:
            try:
                kind = self.type_of(stand_in_of(original), place).kinds[0]
            except UnsupportedError as error:
                kind = Unknown(RefusalError(*error.args), is_left_out=False, is_plain=False)
            self._seen[id(original)] = original, kind
        return Type(self._seen[id(original)][1])

    def _type_of_all(self, values: Iterable[Any], place: Hashable) -> Type:
        distinct = list({id(value): value for value in values}.values())
        if len(distinct) > 2 and all(type(value) is float for value in distinct):  # long tables are common
            distinct = [*list({number_to_word(value): value for value in distinct}.values())[:2]]
        return join(*(self.type_of(value, place) for value in distinct))

    def _learn_holder(self, value: Any, family: Any, place: Hashable) -> None:
        holder, cls = (Items, tuple) if family is tuple else family
        if holder is Instance:
            cell = self.new_instance_cell()
            cell.examples[id(value)] = value
            self._seen[id(value)] = value, Instance(cls, cell)
            return

        kind = holder(cls, Cell())
        self._seen[id(value)] = value, kind
        contents: dict[Hashable, list[Any]] = {ITEM: list(value), EXTRA_SLOT: [extra_of(value)]}
        if holder is Entries:
            for key in value:
                contents.setdefault(value_slot_name(key), []).append(value[key] if isinstance(value, dict) else None)
        for name, values in contents.items():
            found = self._type_of_all(values, (place, name))
            kind.cell.slot(name).widen(found)


def _unknown(value: Any) -> Unknown:
    """The kind of an object that compiled code can hold, and do nothing with."""
    if hasattr(value, "__self__") and hasattr(value, "__name__"):
        construct = f"the method {type(value.__self__).__name__}.{value.__name__}"
        edit = "Compute the same with one of the methods that the manual lists."
    else:
        construct = f"an object of the class {top_package(type(value))}.{type(value).__qualname__}"
        edit = "Copy what the environment needs of it into numbers, lists or arrays in __init__."
    return Unknown(RefusalError(construct, edit), is_left_out=False, is_plain=False)
