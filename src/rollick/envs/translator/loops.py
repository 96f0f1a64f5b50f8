"""Loops, and going through the items of a value."""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator

from rollick.envs.translator import arithmetic, containers, memory, operators, preamble
from rollick.envs.translator.folding import fold
from rollick.envs.translator.frame import CONTEXT, DeadEnd, Edge, Exits, Frame
from rollick.envs.translator.functions import call_function, primitive
from rollick.envs.translator.kinds import (
    ITEM,
    Constants,
    Entries,
    Instance,
    Number,
    Record,
    Type,
    join,
    without_constant_numbers,
)
from rollick.envs.translator.library import mappings, primitives
from rollick.envs.translator.objects import LONGEST_RECORD, is_library_class, is_named_tuple
from rollick.envs.translator.refusals import LimitError, RefusalError
from rollick.envs.translator.values import NONE_VALUE, UNSET_VALUE, Value, class_of, constant, number, record

_VIEWS = (mappings.Keys, mappings.Values, mappings.Pairs)


@primitive(primitives.iterable, iter)
def iterable(frame: Frame, value: Value) -> Value:
    """Something with `len` and `[i]` that has the items which a loop over the value would get."""

    def of_one(one: Value) -> Value:
        if isinstance(one.kind, Constants):
            return fold(frame, tuple, [one])
        method = operators.special_method(one, "__iter__")
        is_stepped = operators.special_method(one, "__next__" if method else "__getitem__") is not None
        if isinstance(one.kind, Instance) and is_stepped and (method or not operators.special_method(one, "__len__")):
            construct = f"going through a {class_of(one.kind).__name__}, which has no length"
            raise RefusalError(construct, "Give it an __iter__ that returns iter(...) of a list or a tuple.")
        if method is None:
            if operators.special_method(one, "__getitem__") is None or isinstance(one.kind, Number):
                frame.fail(TypeError, f"{class_of(one.kind).__name__!r} object is not iterable")
            return record(tuple, one.items) if _is_plain_named_tuple(one) else one
        inner = call_function(frame, method, [one])
        return inner if inner.kind is not None and inner.kind.family == one.kind.family else iterable(frame, inner)

    return frame.by_kind(value, of_one)


@primitive(primitives.any_order)
def in_any_order(frame: Frame, value: Value) -> Value:
    """As `iterable`, for a loop that doesn't depend on the order."""

    def of_one(one: Value) -> Value:
        is_set = isinstance(one.kind, Entries) and one.kind.cls in (set, frozenset)
        return record(mappings.Keys, [one]) if is_set else iterable(frame, one)

    return frame.by_kind(value, of_one)


@primitive(primitives.relies_on_order)
def _relies_on_order(frame: Frame, members: Value) -> Value:
    uses = members.kind.cell.uses
    frame.program.in_order[members.kind.cell] = frame.version
    if "made" in uses or "changed" in uses:
        raise RefusalError("the order of a set that changes", "Go through sorted(...) of it, or keep a list.")
    return NONE_VALUE


def _is_plain_named_tuple(value: Value) -> bool:
    cls = class_of(value.kind)
    return is_named_tuple(cls) and not (is_library_class(cls) and "__getitem__" in vars(cls))


def static_items(items: Value, ranges: bool = False) -> list[Value] | None:
    """The items of an `iterable` whose length is a constant. A constant range counts only with `ranges`."""
    if not isinstance(items.kind, Record):
        return None
    if items.kind.cls is tuple:
        return items.items
    if ranges and items.kind.cls is range and items.is_constant and len(items.constant) <= LONGEST_RECORD:
        return [constant(i) for i in items.constant]
    return None


def _poll(frame: Frame) -> None:
    """Now and then, see whether a loop should end."""
    fuel = frame.compute("sub", frame.load(CONTEXT, memory.FUEL), 1)
    frame.store(CONTEXT, memory.FUEL, fuel)

    def ask() -> Value:
        answer = frame.native("poll")
        frame.fail_if(frame.compute("icmp eq", answer, preamble.OUT_OF_MEMORY), LimitError, "a step needs over 2 GiB")
        frame.fail_if(frame.compute("icmp eq", answer, preamble.INTERRUPTED), KeyboardInterrupt, "")
        return NONE_VALUE

    frame.choose(frame.compute("icmp slt", fuel, 0), ask, lambda: NONE_VALUE)


@contextlib.contextmanager
def _round(frame: Frame, breaks: Exits, continues: Exits) -> Iterator[None]:
    """Translate one round of a loop. Its end is one of the `continues`."""
    frame.loops.append((breaks, continues))
    frame.open_exits += [breaks, continues]
    try:
        with contextlib.suppress(DeadEnd):
            yield
            frame.leave(continues)
    finally:
        frame.loops.pop()
        del frame.open_exits[-2:]


def repeat(
    frame: Frame, one_round: Callable[[Exits], None], changing: Collection[str], polls: bool
) -> tuple[list[Edge], list[Edge]]:
    """Translate a loop, again and again until the types at its head hold for every round.

    Args:
        one_round: Translates the test and the body. It adds the paths on which the test fails to its argument.
        changing: The variables that a round may assign, and a later one read.
        polls: Whether Ctrl-C should be able to end it.

    Returns:
        The paths on which the test has failed, and those of `break`.
    """
    before = {name: frame.variables.get(name, UNSET_VALUE) for name in sorted(changing)}
    known = {name: without_constant_numbers(value.type) for name, value in before.items()}
    while True:
        go_back = frame.mark()
        ways = [(frame.block, {name: frame.words_as(value, known[name]) for name, value in before.items()})]
        head = frame.new_block()
        frame.jump(head)
        frame.block = head
        at_head = {
            name: Value(known[name], tuple(frame.new_name() for _ in range(known[name].width))) for name in known
        }
        frame.variables |= at_head

        ends = Exits()
        breaks = Exits()
        continues = Exits()
        frame.open_exits.append(ends)
        try:
            with _round(frame, breaks, continues):
                if polls:
                    _poll(frame)
                one_round(ends)
        finally:
            frame.open_exits.pop()

        after = {name: [edge.variables.get(name, UNSET_VALUE) for edge in continues.edges] for name in known}
        wider = {name: join(known[name], *(value.type for value in after[name])) for name in known}
        if all(wider[name].key() == known[name].key() for name in known):
            break
        known = {name: without_constant_numbers(wider[name]) for name in known}
        go_back()

    for i, edge in enumerate(continues.edges):
        frame.block = edge.block
        ways.append((edge.block, {name: frame.words_as(after[name][i], known[name]) for name in known}))
        frame.jump(head)
    for name, value in at_head.items():
        for i, word in enumerate(value.words):
            options = ", ".join(f"[{words[name][i]}, %{block.label}]" for block, words in ways)
            head.lines.insert(0, f"{word} = phi i64 {options}")
    return ends.edges, breaks.edges


def for_each(
    frame: Frame, items: Value, body: Callable[[Value], None], changing: Collection[str], unrolls: bool = False
) -> tuple[list[Edge], list[Edge]]:
    """Translate a loop over an `iterable`. Returns the paths on which the items have run out, and those of `break`.

    Args:
        changing: As for `repeat`.
        unrolls: Whether the body needs each item as a constant, where that is possible.
    """
    static = static_items(items, ranges=unrolls)
    if static is not None and (unrolls or frame.source.is_ours or len(static) < 2 or _differ(static)):
        return _unrolled(frame, static, body)

    counter = f"<counter {len(frame.loops)}>"
    frame.variables[counter] = constant(0)
    is_range = isinstance(items.kind, Record) and items.kind.cls is range
    is_view = isinstance(items.kind, Record) and items.kind.cls in _VIEWS and not frame.source.is_ours
    fixed_length = operators.length(frame, items) if is_range or is_view else None

    def one_round(ends: Exits) -> None:
        i = frame.variables[counter]
        if is_view and fixed_length is not None:
            has_changed = frame.compute("icmp ne", frame.word(fixed_length), frame.word(_length(frame, items)))
            frame.fail_if(has_changed, RuntimeError, "a dict or a set changed size during iteration")
        goes_on = arithmetic.binary(frame, operator.lt, i, fixed_length or _length(frame, items))
        frame.block, done = frame.fork(arithmetic.is_nonzero(frame, goes_on))
        ends.edges.append(frame.edge(done))
        frame.variables[counter] = number(int, frame.compute("add nsw", i.words[0], 1))
        if is_range:
            start, _, step = (frame.word(part) for part in items.items)
            body(number(int, frame.compute("add", start, frame.compute("mul", i.words[0], step))))
        elif _has_values_that_differ(frame, items):
            _by_key(frame, items, i, body)
        else:
            body(operators.get_item(frame, items, i))

    ends, breaks = repeat(frame, one_round, {*changing, counter}, polls=not frame.source.is_ours)
    for edge in ends + breaks:
        del edge.variables[counter]
    return ends, breaks


def _length(frame: Frame, items: Value) -> Value:
    return frame.by_kind(operators.length(frame, items), lambda n: arithmetic.cast(frame, n, int))


def _unrolled(frame: Frame, items: list[Value], body: Callable[[Value], None]) -> tuple[list[Edge], list[Edge]]:
    breaks = Exits()
    for item in items:
        continues = Exits()
        with _round(frame, breaks, continues):
            body(item)
        if not continues.edges:
            return [], breaks.edges
        frame.meet(continues.edges)
    return [frame.edge()], breaks.edges


def _outline(known: Type) -> frozenset[object]:
    """What a type is, roughly: all numbers are alike, and so are all containers of one class."""
    parts: set[object] = set()
    for kind in known.kinds:
        if isinstance(kind, Record):
            parts.add((kind.family, *map(_outline, kind.items)))
        else:
            parts.add(Number if isinstance(kind, Number) else kind.family)
    return frozenset(parts)


def _differ(values: list[Value]) -> bool:
    return len({_outline(value.type) for value in values}) > 1


def _has_values_that_differ(frame: Frame, items: Value) -> bool:
    """Whether this is a view of a dict with a few constant keys, whose values have different types."""
    if not isinstance(items.kind, Record) or items.kind.cls not in _VIEWS:
        return False
    entries = items.items[0].kind
    keys = frame.read(entries.cell.slot(ITEM)).kind if isinstance(entries, Entries) else None
    if not isinstance(keys, Constants) or len(keys.refs) > LONGEST_RECORD:
        return False
    outlines = {_outline(frame.read(entries.cell.slot(ref))) for ref in keys.refs}
    return len(outlines) > 1


def _by_key(frame: Frame, view: Value, i: Value, body: Callable[[Value], None]) -> None:
    """Translate a round for each key of a dict, so that each value has its own type."""
    [entries] = view.items

    def with_key(key: Value) -> Value:
        if view.kind.cls is mappings.Keys:
            body(key)
        else:
            value = containers.value_at(frame, entries, i, key)
            body(value if view.kind.cls is mappings.Values else record(tuple, [key, value]))
        return NONE_VALUE

    frame.by_constant(containers.item(frame, entries, i), with_key)


def unpack(frame: Frame, value: Value, n: int) -> list[Value]:
    """The items of a value that must have `n`."""

    def of_one(items: Value) -> Value:
        is_wrong = arithmetic.binary(frame, operator.ne, _length(frame, items), constant(n))
        message = f"the number of values to unpack is not {n}"
        if not is_wrong.is_constant:
            frame.fail_if(arithmetic.is_nonzero(frame, is_wrong), ValueError, message)
        elif is_wrong.constant:
            frame.fail(ValueError, message)
        return record(tuple, [operators.get_item(frame, items, constant(i)) for i in range(n)])

    return frame.by_kind(value, lambda one: frame.by_kind(iterable(frame, one), of_one)).items
