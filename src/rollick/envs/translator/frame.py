"""The state of one function's translation, and what it does with paths: splitting, joining and failing."""

import ast
import contextlib
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from rollick.envs.translator import memory
from rollick.envs.translator.code import Block, Code
from rollick.envs.translator.kinds import NONE, Cell, Constants, Kind, Number, Record, Slot, Type, join
from rollick.envs.translator.program import Fault, Program, Version
from rollick.envs.translator.refusals import LimitError, Line, RefusalError
from rollick.envs.translator.values import UNSET_VALUE, Value

CONTEXT = "%context"
_RESULT = "<result>"
_MOST_CASES = 256


class DeadEnd(Exception):
    """The path that is being translated goes no further. Its block has been ended."""


class Edge(NamedTuple):
    """The open end of a path, and its variables."""

    block: Block
    variables: dict[str, Value]


@dataclass
class Exits:
    """The paths that leave a loop, a `try` or a function in one way, and the faults that they carry."""

    edges: list[Edge] = field(default_factory=list)
    faults: set[int] = field(default_factory=set)


class Frame(Code):
    """A function in translation.

    Attributes:
        variables: The values of the variables, on the current path. Names in angle brackets are the translator's own.
        node: What is being translated.
        loops: For each loop around that, its exits by `break` and by `continue`.
        handlers: For each `try` around it, the exits by faults.
        returns: The function's exits by `return`.
        faults: The faults that leave the function.
        unwinding: The lines that they leave from, by their numbers. The library's have -1.
        n_effects: Counts the places so far that change something.
        omissions: The reasons for all that has been left out so far, here or in what is called.
        made, changed, slots_read, has_effects: As in `Version`.
    """

    def __init__(self, program: Program, version: Version) -> None:
        super().__init__()
        self.program = program
        self.version = version
        self.source = version.source
        self.variables: dict[str, Value] = {}
        self.node: ast.AST = self.source.node
        self.loops: list[tuple[Exits, Exits]] = []
        self.handlers: list[Exits] = []
        self.returns = Exits()
        self.open_exits = [self.returns]
        self.faults: set[int] = set()
        self.unwinding: set[int] = set()
        self.made: set[Cell] = set()
        self.changed: set[Cell] = set()
        self.slots_read: set[Slot] = set()
        self.n_effects = 0
        self.has_effects = False
        self.omissions: list[RefusalError] = []

    @property
    def line(self) -> Line:
        """The line that is being translated."""
        return self.source.line(self.node)

    def read(self, slot: Slot) -> Type:
        """A slot's type. If that grows, the function is translated again."""
        slot.readers.add(self.version)
        self.slots_read.add(slot)
        return slot.type

    def new_cell(self, cls: Hashable, make: Callable[[], Cell] = Cell) -> Cell:
        """The cell of the containers of a class that the current node makes."""
        if (self.node, cls) not in self.version.cells:
            self.version.cells[self.node, cls] = make()
        cell = self.version.cells[self.node, cls].root()
        cell.uses.add("made")
        self.made.add(cell)
        return cell

    def note_change(self, cells: Iterable[Cell]) -> None:
        """Record that containers are changed. For the library, that waits until it is known which are its own."""
        if self.source.is_library:
            self.changed.update(cells)
            return
        for cell in cells:
            self.n_effects += 1
            self.has_effects |= bool(cell.root().examples) or all(own.root() is not cell.root() for own in self.made)
            cell.root().uses.add("changed")
            if not self.source.is_ours:
                cell.root().changed_at = cell.root().changed_at or self.line

    def mark(self) -> Callable[[], None]:
        """A function that takes back all code that is written from now on."""
        block = self.block
        n_lines = len(block.lines)
        n_blocks = len(self.blocks)
        variables = dict(self.variables)
        node = self.node
        exits = [(exits, len(exits.edges)) for exits in self.open_exits]

        def go_back() -> None:
            self.block = block
            del block.lines[n_lines:]
            del self.blocks[n_blocks:]
            self.variables = dict(variables)
            self.node = node
            for old, n_edges in exits:
                del old.edges[n_edges:]

        return go_back

    # Values in memory.

    def allocate(self, n_bytes: int | str, layout: int) -> str:
        """The address of a new block, of which only the header is written."""
        return self.native("allocate", n_bytes, layout)

    def native(self, name: str, *words: str | int) -> str:
        """Call one of the functions in `preamble.py`."""
        return self.emit(f"call i64 @{name}(ptr %context{''.join(f', i64 {word}' for word in words)})")

    def word(self, value: Value) -> str:
        """The second word of a value's pair. A record is put on the heap for that."""
        kind = value.kind
        if isinstance(kind, Record):
            address = self.allocate(memory.HEADER + len(kind.items) * memory.PAIR, memory.HAS_PAIRS)
            for i, item in enumerate(value.items):
                self.store_pair(address, memory.HEADER + i * memory.PAIR, item)
            return address
        if value.words:
            return value.words[-1]
        if isinstance(kind, Constants):
            return str(self.program.constants(kind.refs[0]))
        return str(kind.word) if isinstance(kind, Number) else "0"

    def tag(self, value: Value) -> str:
        """The first word of a value's pair."""
        return value.words[0] if value.kind is None else str(self.program.tag(value.kind.family))

    def store_pair(self, address: str, offset: int, value: Value) -> None:
        """Write a value to memory."""
        self.store(address, offset + memory.WORD, self.word(value))
        self.store(address, offset, self.tag(value))

    def load_pair(self, address: str, offset: int, known: Type) -> Value:
        """Read a value of a type from memory."""
        if not known.kinds:
            self.fail(LimitError, "compiled code has read a value where its translation has none")
        if known.kind is None:
            return Value(known, (self.load(address, offset), self.load(address, offset + memory.WORD)))
        return self.of_kind(known.kind, self.load(address, offset + memory.WORD)) if known.width else Value(known)

    def of_kind(self, kind: Kind, word: str) -> Value:
        """The value of a kind that the second word of a pair holds."""
        if not kind.width:
            return Value(Type(kind))
        if not isinstance(kind, Record):
            return Value(Type(kind), (word,))
        items = [self.load_pair(word, memory.HEADER + i * memory.PAIR, item) for i, item in enumerate(kind.items)]
        return Value(Type(kind), tuple(part for item in items for part in item.words))

    def narrowed(self, value: Value, kinds: Sequence[Kind]) -> Value:
        """A value that is known to be of only some of its kinds."""
        if len(kinds) == len(value.type.kinds):
            return value
        return self.of_kind(kinds[0], value.words[1]) if len(kinds) == 1 else Value(Type(*kinds), value.words)

    def words_as(self, value: Value, wider: Type) -> tuple[str, ...]:
        """The words of a value, as one of a type that covers its own."""
        if wider.kind is None:
            return self.tag(value), self.word(value)
        if isinstance(wider.kind, Record):
            pairs = zip(value.items, wider.kind.items, strict=True)
            return tuple(word for item, known in pairs for word in self.words_as(item, known))
        return (self.word(value),) if wider.width else ()

    # Paths.

    def edge(self, block: Block | None = None) -> Edge:
        """The current path, or one that goes on from it in a block."""
        return Edge(block or self.block, dict(self.variables))

    def leave(self, exits: Exits, result: Value | None = None) -> NoReturn:
        """End the current path as one of the exits."""
        exits.edges.append(self.edge() if result is None else Edge(self.block, self.variables | {_RESULT: result}))
        raise DeadEnd

    def meet(self, edges: Sequence[Edge], live: Collection[str] | None = None) -> None:
        """Go on where some paths meet. Of the user's variables, only those that are `live` are kept."""
        if not edges:
            raise DeadEnd
        if len(edges) == 1:
            self.block = edges[0].block
            self.variables = dict(edges[0].variables)
            return
        target = self.new_block()
        self.variables = {}
        for name in dict.fromkeys(name for edge in edges for name in edge.variables):
            if live is not None and name not in live and not name.startswith("<"):
                continue
            values = [edge.variables.get(name, UNSET_VALUE) for edge in edges]
            if all(value is values[0] for value in values):
                self.variables[name] = values[0]
            else:
                self.variables[name] = self._joined(target, edges, values)
        for edge in edges:
            self.block = edge.block
            self.jump(target)
        self.block = target

    def _joined(self, target: Block, edges: Sequence[Edge], values: list[Value]) -> Value:
        joined = join(*(value.type for value in values))
        columns = []
        for edge, value in zip(edges, values, strict=True):
            self.block = edge.block
            columns.append(self.words_as(value, joined))
        self.block = target
        words = []
        for options in zip(*columns, strict=True):
            ways = ", ".join(f"[{word}, %{edge.block.label}]" for word, edge in zip(options, edges, strict=True))
            words.append(options[0] if len(set(options)) == 1 else self.emit(f"phi i64 {ways}"))
        return Value(joined, tuple(words))

    def result_of(self, exits: Exits, live: Collection[str] | None = None) -> Value:
        """Go on where exits that have results meet, and return the result."""
        self.meet(exits.edges, live)
        return self.variables.pop(_RESULT)

    def either(self, ways: Iterable[tuple[Edge, Callable[[], Value]]]) -> Value:
        """Translate some code on each of several paths, and go on where they meet."""
        exits = Exits()
        for edge, translate in list(ways):
            self.meet([edge])
            with contextlib.suppress(DeadEnd):
                self.leave(exits, translate())
        return self.result_of(exits)

    def choose(self, condition: str, yes: Callable[[], Value], no: Callable[[], Value]) -> Value:
        """One of two results, by an `i1`."""
        return self.either(zip(map(self.edge, self.fork(condition)), (yes, no), strict=True))

    def by_kind(self, value: Value, translate: Callable[[Value], Value]) -> Value:
        """Translate some code for each kind that a value may have."""
        if value.kind is not None:
            return translate(value)

        def case(kind: Kind) -> Value:
            go_back = self.mark()
            try:
                return translate(self.narrowed(value, [kind]))
            except RefusalError as refusal:
                if kind is not NONE:
                    raise
                # What is None until a reset is usually no longer so here.
                go_back()
                self.fail(LimitError, f"a value is None here, which leads to {refusal.construct}")

        kinds = value.type.kinds
        blocks = self.switch(value.words[0], [self.program.tag(kind.family) for kind in kinds])
        return self._cases(blocks, kinds, case)

    def _cases(self, blocks: list[Block], options: Sequence[Any], translate: Callable[[Any], Value]) -> Value:
        def way(option: Any) -> Callable[[], Value]:
            return lambda: translate(option)

        return self.either((self.edge(block), way(option)) for block, option in zip(blocks, options, strict=True))

    def by_word(self, word: str, options: dict[int, Value], translate: Callable[[Value], Value]) -> Value:
        """Translate some code for each of the options, of which a word picks one."""
        if len(options) > _MOST_CASES:
            raise RefusalError(f"a choice among {len(options)} constants", "Number them, and work with the numbers.")
        return self._cases(self.switch(word, list(options)), list(options.values()), translate)

    def by_constant(self, value: Value, translate: Callable[[Value], Value]) -> Value:
        """Translate some code for each kind that a value may have, and for each of its `Constants`."""

        def case(one: Value) -> Value:
            if not isinstance(one.kind, Constants) or not one.words:
                return translate(one)
            options = {self.program.constants(ref): Value(Type(Constants([ref]))) for ref in one.kind.refs}
            return self.by_word(one.words[0], options, translate)

        return self.by_kind(value, case)

    def by_kinds(
        self, values: Sequence[Value], translate: Callable[[list[Value]], Value], constants: bool = False
    ) -> Value:
        """Translate some code for each combination of the values' kinds, and perhaps of their constants."""
        for i, value in enumerate(values):
            if value.kind is None or (constants and isinstance(value.kind, Constants) and value.words):

                def rest(one: Value, i: int = i) -> Value:
                    return self.by_kinds([*values[:i], one, *values[i + 1 :]], translate, constants)

                return self.by_constant(value, rest) if constants else self.by_kind(value, rest)
        return translate(list(values))

    # Faults.

    def pass_on(self, faults: Iterable[int], notes_line: bool = True) -> NoReturn:
        """End the current path, on which one of these faults is in the context."""
        line = self.program.lines(self.line) if notes_line and not self.source.is_ours else -1
        if self.handlers:
            if line >= 0:
                self.do(f"call void @trace(ptr %context, i64 {line})")
            self.handlers[-1].faults.update(faults)
            self.leave(self.handlers[-1])
        self.faults.update(faults)
        self.unwinding.add(line)
        self.do(f"br label %unwind{line}")
        raise DeadEnd

    def fail(self, cls: type[BaseException], message: str | Value) -> NoReturn:
        """Raise an exception at run time, with a message or a tuple of arguments."""
        fault = self.program.faults(Fault(cls, message if isinstance(message, str) else None))
        if isinstance(message, Value):
            self.store(CONTEXT, memory.FAULT_ARGUMENTS, self.word(message))
        self.store(CONTEXT, memory.FAULT, fault)
        self.pass_on([fault])

    def unless(self, is_wrong: str, stop: Callable[[], Any]) -> None:
        """Go on if an `i1` is false. Otherwise `stop` ends the path."""
        self.block, good = self.fork(self.emit(f"call i1 @llvm.expect.i1(i1 {is_wrong}, i1 false)"))
        variables = dict(self.variables)
        with contextlib.suppress(DeadEnd):
            stop()
        self.block = good
        self.variables = variables

    def fail_if(self, is_wrong: str, cls: type[BaseException], message: str) -> None:
        """Raise an exception at run time if an `i1` is true."""
        self.unless(is_wrong, lambda: self.fail(cls, message))
