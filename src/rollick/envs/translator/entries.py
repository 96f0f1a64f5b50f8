"""The functions that are called from outside, and the whole LLVM module."""

import contextlib
import importlib
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rollick.envs.translator import library, memory, preamble, statements
from rollick.envs.translator.arrays import whole_word
from rollick.envs.translator.frame import CONTEXT, Frame
from rollick.envs.translator.functions import primitive, result_structure
from rollick.envs.translator.kinds import NONE
from rollick.envs.translator.library import runtime
from rollick.envs.translator.library.primitives import context, peek, poke
from rollick.envs.translator.objects import Globals
from rollick.envs.translator.program import Program, Version
from rollick.envs.translator.refusals import RefusalError
from rollick.envs.translator.storage import note_seen_by_python
from rollick.envs.translator.values import Value, constant, itself, number

FAULTED = -1
"""What an entry returns after a fault."""

_CALL = re.compile(r"@f(\d+)\(")
_MOST_PASSES = 200
_MOST_LINES = 600_000
_PYTHON_DEPTH = 20_000

for _module in pkgutil.iter_modules(library.__path__):
    importlib.import_module(f"{library.__name__}.{_module.name}")


def _subject() -> Any:
    """The object that the entries work on."""


def _hand_over(result: Any, keeps_result: bool) -> Any:
    """The entry's number: its result, or 0 for None and for a result that is kept in the context."""


def _enter(function: Callable[[Any], Any], keeps_result: bool) -> Any:
    poke(context() + memory.FUEL, memory.ROUNDS_BETWEEN_POLLS)
    poke(context() + memory.DEPTH, 0)
    poke(context() + memory.TRACE_LENGTH, 0)
    if peek(context() + memory.IS_DUE):
        runtime.collect()
    return _hand_over(function(_subject()), keeps_result)


@primitive(_subject)
def _read_subject(frame: Frame) -> Value:
    return frame.load_pair(CONTEXT, memory.SUBJECT, frame.read(frame.program.subject))


@primitive(_hand_over)
def _write_result(frame: Frame, result: Value, keeps_result: Value) -> Value:
    if not keeps_result.constant:
        word = whole_word(frame, frame.by_kind(result, lambda one: constant(0) if one.kind is NONE else one))
        return number(int, word)
    note_seen_by_python(frame, result.type)
    frame.store_pair(CONTEXT, memory.RESULT, result)
    return number(int, "0")


@contextlib.contextmanager
def _deep_recursion() -> Iterator[None]:
    """The translator takes some thirty Python calls for each call that it follows."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _PYTHON_DEPTH))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


class Entries:
    """A program with its entries.

    Args:
        functions: The function of each entry, which takes a subject.
        keeps_results: Whether those return any value, instead of a number or None.
    """

    def __init__(self, functions: Mapping[str, Callable[[Any], Any]], keeps_results: bool) -> None:
        self.program = Program(statements.translate)
        self._versions = {}
        for name, function in functions.items():
            arguments = {"function": itself(function).type, "keeps_result": constant(keeps_results).type}
            source = self.program.source(_enter)  # type: ignore[arg-type]
            self._versions[name] = Version(len(self.program.versions), source, arguments)
            self.program.versions.append(self._versions[name])

    def translate(self, subjects: list[Any]) -> None:
        """Have the types cover these subjects as they are now, and translate all that this outdates."""
        program = self.program
        with _deep_recursion():
            program.learner.start_over()
            everything_global = Globals()
            program.globals.root().examples[id(everything_global)] = everything_global
            for subject in subjects:
                program.subject.widen(program.learner.type_of(subject))
            for _ in range(_MOST_PASSES):
                program.learner.catch_up()
                for cell, version in program.in_order.items():
                    if cell.root().uses & {"made", "changed"}:
                        version.invalidate()
                program.in_order = {cell: v for cell, v in program.in_order.items() if not v.is_stale}
                stale = [version for version in self._versions.values() if version.is_stale]
                if not stale:
                    _refuse_stale_caches(program)
                    return
                for version in stale:
                    program.translate(program, version)
        raise RefusalError("types that never settle", "Give each attribute and variable one kind of value.")

    def module(self) -> str:
        """The LLVM module. It has no address in it, and versions with the same code appear once."""
        program = self.program
        names: dict[int, str] = {}
        names_by_text: dict[str, str] = {}
        parts = [preamble.TEXT]

        def name_of(number: int) -> str:
            if number not in names:
                version = program.versions[number]
                own = names[number] = f"@code{len(names)}"
                head, _, body = version.text.partition("\n")
                body = _CALL.sub(lambda call: f"{name_of(int(call[1]))}(", body)
                text = f"{_CALL.sub('@(', head)}\n{body}"
                if version.is_recursive or names_by_text.setdefault(text, own) == own:
                    parts.append(text.replace("@(", f"{own}(", 1))
                else:
                    names[number] = names_by_text[text]
            return names[number]

        with _deep_recursion():
            parts += [_entry_text(name, version, name_of(version.number)) for name, version in self._versions.items()]
        for i, cls in enumerate(program.classes.things):
            parts.append(f"@size{i} = internal constant i64 {instance_bytes(program, cls)}")
        for i, cell in enumerate(program.lists.things):
            parts.append(f"@is_kept{i} = internal constant i1 {int(not cell.root().is_left_out)}")
        for i, table in enumerate(program.tables.things):
            words = ", ".join(f"i64 {word}" for word in table)
            parts.append(f"@table{i} = internal constant [{len(table)} x i64] [{words}]")
        text = "\n".join(parts)
        if text.count("\n") > _MOST_LINES:
            raise RefusalError(
                "its size", "Give each attribute and variable one kind of value, so that less code is needed."
            )
        return text


def _refuse_stale_caches(program: Program) -> None:
    for line, slots in program.read_under_cache.items():
        if any(slot.can_change for slot in slots):
            construct = "a function with a cache that reads something that changes"
            raise RefusalError(construct, "Take the cache away, or pass that as an argument.", (line,))


def instance_bytes(program: Program, cls: Any) -> int:
    """The size of the block of an instance."""
    return memory.HEADER + memory.PAIR * len(program.attributes_of(cls).things)


def _entry_text(name: str, version: Version, code: str) -> str:
    structure = result_structure(version)
    return f"""define i64 @entry_{name}(ptr %context) {{
  %results = call {structure} {code}(ptr %context)
  %has_fault = extractvalue {structure} %results, 0
  %number = {f"extractvalue {structure} %results, 1" if version.result.width else "add i64 0, 0"}
  %answer = select i1 %has_fault, i64 {FAULTED}, i64 %number
  ret i64 %answer
}}"""
