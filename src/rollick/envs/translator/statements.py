"""Translating statements, and with them whole functions."""

import ast
import contextlib
import importlib
import operator

import numpy as np

from rollick.envs.translator import call_sites, calls, comprehensions, loops, names, operators
from rollick.envs.translator.attributes import get_attribute, set_attribute
from rollick.envs.translator.comprehensions import needs_constants
from rollick.envs.translator.exceptions import Exceptions
from rollick.envs.translator.expressions import OPERATORS, Expressions
from rollick.envs.translator.frame import DeadEnd, Edge, Exits, Frame
from rollick.envs.translator.functions import result_structure
from rollick.envs.translator.kinds import ITEM, ArrayKind, Entries, Holder, Instance, Items, Kind, Unknown, join
from rollick.envs.translator.library.registry import WITH_EFFECTS
from rollick.envs.translator.order import ignores_order
from rollick.envs.translator.program import Program, Version
from rollick.envs.translator.refusals import RefusalError
from rollick.envs.translator.sources import assigned_names
from rollick.envs.translator.values import NONE_VALUE, Value, constant, record

_EDITS = {
    ast.Nonlocal: ("a nonlocal variable", "Return the value, or keep it in a list."),
    ast.ClassDef: ("a class that is defined in a function", "Define it at the top of the module."),
}


class Statements:
    """Translates the statements of one function."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.expressions = Expressions(frame)
        self.evaluate = self.expressions.evaluate
        self._exceptions = Exceptions(self.expressions, self._run_on)

    def run(self, body: list[ast.stmt]) -> None:
        """Translate some statements, on the current path."""
        for node in body:
            self.frame.node = node
            method = getattr(self, f"_{type(node).__name__.lower()}", None)
            if method is None:
                raise RefusalError(*_EDITS.get(type(node), ("this kind of statement", "Write it with if and for.")))
            method(node)

    def _run_on(self, edges: list[Edge], body: list[ast.stmt]) -> list[Edge]:
        """Translate some statements where paths meet. Returns the path after them, if there is one."""
        try:
            self.frame.meet(edges)
            self.run(body)
        except DeadEnd:
            return []
        return [self.frame.edge()]

    def _go_on(self, node: ast.stmt, edges: list[Edge]) -> None:
        self.frame.meet(edges, self.frame.source.liveness.after[node])

    def _pass(self, node: ast.Pass) -> None:
        pass

    def _global(self, node: ast.Global) -> None:
        if self.frame.source.local_names & set(node.names):
            edit = "Keep the value on the environment's instance, since environments run at the same time."
            raise RefusalError("an assignment to a global variable", edit)

    def _expr(self, node: ast.Expr) -> None:
        if isinstance(node.value, ast.Call):
            call_sites.call(self.expressions, node.value, is_for_effect=True)
        else:
            self.evaluate(node.value)

    def _assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.expressions.assign(target, value)

    def _annassign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.expressions.assign(node.target, self.evaluate(node.value))

    def _augassign(self, node: ast.AugAssign) -> None:
        frame = self.frame
        operate = self.expressions.operate

        def updated(old: Value) -> Value:
            change = self.evaluate(node.value)
            frame.node = node

            def translate() -> Value:
                return operators.binary(frame, old, change, OPERATORS[type(node.op)], in_place=True)

            # A value that is left out may be a view of an array, unless it has begun as a number or a string.
            known = [kind for kind in old.type.kinds if not isinstance(kind, Unknown) or not kind.is_plain]
            is_mutable = not known or any(isinstance(kind, Holder | ArrayKind | Unknown) for kind in known)
            return translate() if is_mutable else operate(node, translate)

        target = node.target
        if isinstance(target, ast.Name):
            self.expressions.assign(target, updated(self.evaluate(ast.copy_location(ast.Name(target.id), target))))
        elif isinstance(target, ast.Attribute):
            owner = self.evaluate(target.value)
            name = frame.source.mangled(target.attr)
            set_attribute(frame, owner, name, updated(get_attribute(frame, owner, name)))
        else:
            owner = self.evaluate(target.value)
            index = self.evaluate(target.slice)
            operators.set_item(frame, owner, index, updated(operators.get_item(frame, owner, index)))

    def _delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self.frame.variables.pop(target.id, None)
            elif isinstance(target, ast.Subscript):
                operators.delete_item(self.frame, self.evaluate(target.value), self.evaluate(target.slice))
            else:
                raise RefusalError("deleting an attribute", "Set it to None.")

    def _functiondef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            raise RefusalError("a decorator on an inner function", "Define the function at the top of the module.")
        if not self.frame.source.is_ours and names.may_be_kept(self.frame, node):
            names.refuse_late_changes(self.frame, node)
        self.frame.variables[node.name] = self.expressions.function(node)

    def _import(self, node: ast.Import) -> None:
        for alias in node.names:
            package = alias.name.partition(".")[0]
            module = self._module(alias.name)
            self.frame.variables[alias.asname or package] = module if alias.asname else self._module(package)

    def _importfrom(self, node: ast.ImportFrom) -> None:
        module = self._module("." * node.level + (node.module or ""))
        for alias in node.names:
            self.frame.variables[alias.asname or alias.name] = get_attribute(self.frame, module, alias.name)

    def _module(self, name: str) -> Value:
        try:
            return constant(importlib.import_module(name, self.frame.source.function.__globals__.get("__package__")))
        except ImportError as error:
            self.frame.fail(type(error), str(error))

    def _return(self, node: ast.Return) -> None:
        self.frame.leave(self.frame.returns, NONE_VALUE if node.value is None else self.evaluate(node.value))

    def _if(self, node: ast.If) -> None:
        true, false = self.expressions.branch(node.test)
        self._go_on(node, self._run_on(true, node.body) + self._run_on(false, node.orelse))

    def _with(self, node: ast.With) -> None:
        if not all(item.optional_vars is None and self._only_mutes_numpy(item.context_expr) for item in node.items):
            raise RefusalError("a with statement", "Do without it in reset and step.")
        self.run(node.body)

    def _only_mutes_numpy(self, manager: ast.expr) -> bool:
        """Whether this is an `np.errstate` that raises nothing. Compiled code gives none of NumPy's warnings."""
        if not isinstance(manager, ast.Call) or manager.args:
            return False
        parts = [self.evaluate(part) for part in (manager.func, *(keyword.value for keyword in manager.keywords))]
        function, *modes = (part.constant if part.is_constant else None for part in parts)
        return function is np.errstate and all(mode in ("ignore", "warn") for mode in modes)

    def _match(self, node: ast.Match) -> None:
        frame = self.frame
        subject = self.evaluate(node.subject)
        unmatched = [frame.edge()]
        ends = []
        for case in node.cases:
            if not unmatched:
                break
            frame.meet(unmatched)
            frame.node = case.pattern
            matched, unmatched = self.expressions.branch_on(self._matches(case.pattern, subject))
            if matched and case.guard is not None:
                frame.meet(matched)
                matched, failed = self.expressions.branch(case.guard)
                unmatched += failed
            ends += self._run_on(matched, case.body)
        self._go_on(node, ends + unmatched)

    def _matches(self, pattern: ast.pattern, subject: Value) -> Value:
        frame = self.frame
        if isinstance(pattern, ast.MatchValue):
            return operators.truth(frame, operators.binary(frame, subject, self.evaluate(pattern.value), operator.eq))
        if isinstance(pattern, ast.MatchSingleton):
            return operators.is_same(frame, subject, constant(pattern.value))
        if isinstance(pattern, ast.MatchAs):
            if pattern.name is not None:
                frame.variables[pattern.name] = subject
            return constant(True) if pattern.pattern is None else self._matches(pattern.pattern, subject)
        items = loops.static_items(subject)
        if isinstance(pattern, ast.MatchOr) and not assigned_names([pattern]):
            results = [self._matches(option, subject) for option in pattern.patterns]
            return calls.call(frame, constant(any), [record(tuple, results)])
        if isinstance(pattern, ast.MatchSequence) and items is not None and len(items) == len(pattern.patterns):
            results = [self._matches(part, item) for part, item in zip(pattern.patterns, items, strict=True)]
            return calls.call(frame, constant(all), [record(tuple, results)])
        raise RefusalError("this kind of pattern", "Write the test with if.")

    # Loops.

    def _changing(self, node: ast.For | ast.While) -> frozenset[str]:
        return assigned_names([node]) & self.frame.source.liveness.at_head[node]

    def _while(self, node: ast.While) -> None:
        def one_round(ends: Exits) -> None:
            true, false = self.expressions.branch(node.test)
            ends.edges += false
            self.frame.meet(true)
            self.run(node.body)

        ends, breaks = loops.repeat(self.frame, one_round, self._changing(node), not self.frame.source.is_unchecked)
        self._go_on(node, self._run_on(ends, node.orelse) + breaks)

    def _for(self, node: ast.For) -> None:
        in_any_order = ignores_order(node, self.frame.source.liveness.after[node], self._is_grid)
        items, element_of = comprehensions.one_by_one(self.expressions, node.iter, in_any_order)

        def body(item: Value) -> None:
            self.expressions.assign(node.target, element_of(item))
            self.run(node.body)

        unrolls = not self.frame.source.is_ours and needs_constants([*node.body], node.target)
        self.frame.node = node
        ends, breaks = loops.for_each(self.frame, items, body, self._changing(node), unrolls)
        self._go_on(node, self._run_on(ends, node.orelse) + breaks)

    def _is_grid(self, node: ast.expr) -> bool:
        """Whether an expression gives an array or nested lists, which unlike a dict keep no order of assignments."""
        go_back = self.frame.mark()
        pending: list[Kind] = []
        with contextlib.suppress(DeadEnd):
            pending += self.evaluate(node).type.kinds
        go_back()
        seen = set()
        while pending:
            kind = pending.pop()
            if isinstance(kind, Entries | Instance):
                return False
            if isinstance(kind, Items) and kind.cell not in seen:
                seen.add(kind.cell)
                pending += self.frame.read(kind.cell.slot(ITEM)).kinds
        return True

    def _break(self, node: ast.Break) -> None:
        self.frame.leave(self.frame.loops[-1][0])

    def _continue(self, node: ast.Continue) -> None:
        self.frame.leave(self.frame.loops[-1][1])

    # Exceptions.

    def _assert(self, node: ast.Assert) -> None:
        self._exceptions.check(node)

    def _raise(self, node: ast.Raise) -> None:
        self._exceptions.throw(node)

    def _try(self, node: ast.Try) -> None:
        self._go_on(node, self._exceptions.attempt(node))


def translate(program: Program, version: Version) -> None:
    """Write a version's LLVM function, and find its result and its faults."""
    version.is_stale = False
    frame = Frame(program, version)
    for name, known in version.arguments.items():
        frame.variables[name] = Value(known, tuple(frame.new_name() for _ in range(known.width)))
    parameters = "".join(f", i64 {word}" for value in frame.variables.values() for word in value.words)
    program.running.append(version)
    try:
        _write_body(frame)
    except RefusalError as refusal:
        version.is_stale = True
        if not version.source.is_ours and frame.line not in refusal.lines:
            refusal.lines += (frame.line,)
        refusal.has_effects |= not version.source.is_ours or version.source.function in WITH_EFFECTS
        raise
    finally:
        program.running.pop()

    before = version.result.key(), version.faults
    version.faults |= frame.faults
    _write_returns(frame)
    version.is_empty = not version.faults and version.result.kind is not None and not version.result.width
    version.is_empty &= all(_is_bare(line) for block in frame.blocks for line in block.lines)
    version.slots_read = frame.slots_read
    version.made = frame.made
    version.omission = next(iter(frame.omissions), None)
    made = {cell.root() for cell in frame.made}
    version.changed = {cell for cell in frame.changed if cell.root() not in made}
    version.has_effects = frame.has_effects
    head = f"define internal {result_structure(version)} @f{version.number}(ptr %context{parameters})"
    version.text = f"{head} {{\n{frame.body()}\n}}"
    if version.is_recursive and before != (version.result.key(), version.faults):
        version.invalidate()


def _write_body(frame: Frame) -> None:
    try:
        Statements(frame).run(frame.source.body)
        frame.leave(frame.returns, NONE_VALUE)
    except DeadEnd:
        pass
    except RefusalError:
        raise
    except Exception as error:  # the user needs the line all the same
        construct = f"code on which the translator fails ({type(error).__name__}: {error})"
        raise RefusalError(construct, "Write it another way, and please report it.", has_effects=True) from error


def _is_bare(line: str) -> bool:
    return line.startswith(("ret ", "br label"))


def _write_returns(frame: Frame) -> None:
    version = frame.version
    with contextlib.suppress(DeadEnd):
        result = frame.result_of(frame.returns, live=())
        version.result = join(version.result, result.type)
        structure = result_structure(version)
        packed = "zeroinitializer"
        for i, word in enumerate(frame.words_as(result, version.result)):
            packed = frame.emit(f"insertvalue {structure} {packed}, i64 {word}, {i + 1}")
        frame.do(f"ret {structure} {packed}")
    for line in sorted(frame.unwinding):
        frame.block = frame.new_block()
        frame.block.label = f"unwind{line}"
        if line >= 0:
            frame.do(f"call void @trace(ptr %context, i64 {line})")
        frame.do(f"ret {result_structure(version)} {{i1 true{', i64 0' * version.result.width}}}")
