"""Translating `raise`, `assert` and `try`. An exception in flight is a *fault*, which the context holds."""

import ast
import contextlib
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from rollick.envs.translator import memory
from rollick.envs.translator.expressions import Expressions
from rollick.envs.translator.frame import CONTEXT, DeadEnd, Edge, Exits, Frame
from rollick.envs.translator.kinds import Constants, Record, Unknown
from rollick.envs.translator.refusals import LimitError, RefusalError
from rollick.envs.translator.storage import note_seen_by_python
from rollick.envs.translator.values import Value, class_of, left_out, record

_FAULT_FIELDS = (memory.FAULT, memory.FAULT_ARGUMENTS)
_NEVER_CAUGHT = (LimitError, KeyboardInterrupt)


class _HeldFault(NamedTuple):
    """One of some faults, which has been read from the context so that other code may raise meanwhile."""

    faults: set[int]
    words: list[str]


class Exceptions:
    """Translates the statements of one function that raise and catch.

    Args:
        run_on: Translates some statements where paths meet, and returns the path after them, if there is one.
    """

    def __init__(self, expressions: Expressions, run_on: Callable[[list[Edge], list[ast.stmt]], list[Edge]]) -> None:
        self._frame: Frame = expressions.frame
        self._expressions = expressions
        self._run_on = run_on
        self._being_handled: list[_HeldFault] = []

    def _hold(self, faults: set[int]) -> _HeldFault:
        return _HeldFault(faults, [self._frame.load(CONTEXT, offset) for offset in _FAULT_FIELDS])

    def _raise_again(self, held: _HeldFault, notes_line: bool = True) -> NoReturn:
        for offset, word in zip(_FAULT_FIELDS, held.words, strict=True):
            self._frame.store(CONTEXT, offset, word)
        self._frame.pass_on(held.faults, notes_line)

    def _message(self, node: ast.expr) -> Value:
        self._expressions.is_in_message = True
        try:
            return self._expressions.evaluate(node)
        finally:
            self._expressions.is_in_message = False

    def check(self, node: ast.Assert) -> None:
        """Translate an `assert`."""
        true, false = self._expressions.branch(node.test)
        with contextlib.suppress(DeadEnd):
            self._frame.meet(false)
            self._throw(node, record(AssertionError, [] if node.msg is None else [self._message(node.msg)]))
        self._frame.meet(true)

    def throw(self, node: ast.Raise) -> None:
        """Translate a `raise`."""
        if node.exc is not None:
            self._frame.by_constant(self._message(node.exc), lambda exception: self._throw(node, exception))
        elif self._being_handled:
            self._raise_again(self._being_handled[-1])
        else:
            raise RefusalError("a bare raise outside a handler", "Name the exception.")

    def _throw(self, node: ast.stmt, exception: Value) -> NoReturn:
        frame = self._frame
        frame.node = node
        if isinstance(exception.kind, Unknown) and self._being_handled:
            self._raise_again(self._being_handled[-1])
        cls = exception.constant if isinstance(exception.kind, Constants) else class_of(exception.kind)
        if not isinstance(cls, type) or not issubclass(cls, BaseException):
            frame.fail(TypeError, "exceptions must derive from BaseException")
        args = record(tuple, exception.items if isinstance(exception.kind, Record) else [])
        if len(args.items) == 1 and args.is_constant and isinstance(args.constant[0], str):
            frame.fail(cls, args.constant[0])
        note_seen_by_python(frame, args.type)
        frame.fail(cls, args)

    def attempt(self, node: ast.Try) -> list[Edge]:
        """Translate a `try`, and return the paths after it."""
        return self._with_final_clause(node) if node.finalbody else self._with_handlers(node)

    def _catching(self, translate: Callable[[], list[Edge]]) -> tuple[list[Edge], Exits]:
        """The paths after some code, and those on which it has raised."""
        frame = self._frame
        raised = Exits()
        frame.handlers.append(raised)
        frame.open_exits.append(raised)
        try:
            return translate(), raised
        finally:
            frame.handlers.pop()
            frame.open_exits.pop()

    def _with_handlers(self, node: ast.Try) -> list[Edge]:
        frame = self._frame
        n_omissions = len(frame.omissions)
        ends, raised = self._catching(lambda: self._run_on([frame.edge()], node.body))
        if node.handlers and not frame.source.is_ours and len(frame.omissions) > n_omissions:
            refusal = frame.omissions[n_omissions].again()  # whether that raises decides what happens here
            refusal.has_effects = True
            frame.node = node
            raise refusal
        ends = self._run_on(ends, node.orelse)
        with contextlib.suppress(DeadEnd):
            frame.meet(raised.edges)
            faults = set(raised.faults)
            for handler in node.handlers:
                caught = self._caught_by(handler, faults)
                faults -= caught
                if caught:
                    ends += self._handle(handler, caught, is_last=not faults)
                if not faults:
                    raise DeadEnd
            frame.pass_on(faults, notes_line=False)
        return ends

    def _caught_by(self, handler: ast.ExceptHandler, faults: set[int]) -> set[int]:
        wanted = BaseException if handler.type is None else self._expressions.evaluate(handler.type).constant
        classes = {fault: self._frame.program.faults.things[fault].cls for fault in faults}
        return {
            fault for fault, cls in classes.items() if issubclass(cls, wanted) and not issubclass(cls, _NEVER_CAUGHT)
        }

    def _handle(self, handler: ast.ExceptHandler, caught: set[int], is_last: bool) -> list[Edge]:
        """Translate a handler for some faults. The current path is then that of the others."""
        frame = self._frame
        others = frame.edge(frame.block if is_last else frame.new_block())
        if not is_last:
            entry = frame.new_block()
            cases = " ".join(f"i64 {fault}, label %{entry.label}" for fault in sorted(caught))
            frame.do(f"switch i64 {frame.load(CONTEXT, memory.FAULT)}, label %{others.block.label} [{cases}]")
            frame.block = entry
        frame.store(CONTEXT, memory.TRACE_LENGTH, 0)
        if handler.name is not None:
            frame.node = handler
            reason = RefusalError("a caught exception", "Test its class only.", (frame.line,))
            frame.variables[handler.name] = left_out(reason)
        self._being_handled.append(self._hold(caught))
        try:
            ends = self._run_on([frame.edge()], handler.body)
        finally:
            self._being_handled.pop()
        frame.meet([others])
        return ends

    def _with_final_clause(self, node: ast.Try) -> list[Edge]:
        """The clause is translated once for each way of leaving the `try`."""
        frame = self._frame
        outer_returns = frame.returns
        outer_jumps = frame.loops[-1] if frame.loops else ()
        returns = frame.returns = Exits()
        jumps = (Exits(), Exits())
        if outer_jumps:
            frame.loops[-1] = jumps
        frame.open_exits += [returns, *jumps]
        try:
            ends, raised = self._catching(lambda: self._with_handlers(node))
        finally:
            del frame.open_exits[-3:]
            frame.returns = outer_returns
            if outer_jumps:
                frame.loops[-1] = outer_jumps

        def finish() -> None:
            frame.meet(self._run_on([frame.edge()], node.finalbody))

        with contextlib.suppress(DeadEnd):
            result = frame.result_of(returns)
            finish()
            frame.leave(outer_returns, result)
        for inner, outer in zip(jumps, outer_jumps, strict=False):
            outer.edges += self._run_on(inner.edges, node.finalbody)
        with contextlib.suppress(DeadEnd):
            frame.meet(raised.edges)
            held = self._hold(raised.faults)
            finish()
            self._raise_again(held, notes_line=False)
        return self._run_on(ends, node.finalbody)
