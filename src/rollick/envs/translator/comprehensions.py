"""Comprehensions and generator expressions."""

import ast
import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

from rollick.envs.translator import calls, containers, loops, operators
from rollick.envs.translator.frame import DeadEnd, Edge, Exits, Frame
from rollick.envs.translator.functions import call_function
from rollick.envs.translator.kinds import NONE
from rollick.envs.translator.library import mappings
from rollick.envs.translator.order import has_no_calls
from rollick.envs.translator.refusals import RefusalError
from rollick.envs.translator.sources import FunctionNode, assigned_names
from rollick.envs.translator.values import UNSET_VALUE, Value, constant, record

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class Walker(Protocol):
    """What translates the expressions inside."""

    frame: Frame

    def evaluate(self, node: ast.expr) -> Value: ...
    def branch(self, test: ast.expr) -> tuple[list[Edge], list[Edge]]: ...
    def branch_on(self, value: Value) -> tuple[list[Edge], list[Edge]]: ...
    def function(self, node: FunctionNode) -> Value: ...
    def assign(self, target: ast.expr, value: Value) -> None: ...
    def items_of(self, node: ast.expr, in_any_order: bool = False) -> Value: ...


def needs_constants(nodes: list[ast.AST], target: ast.expr) -> bool:
    """Whether a loop's variable goes into a formatted string, which can be a key only if it is a constant."""
    bound = assigned_names([target])
    parts = [part for root in nodes if not isinstance(root, ast.Raise | ast.Assert) for part in ast.walk(root)]
    formatted = [part.value for part in parts if isinstance(part, ast.FormattedValue)]
    formatted += [part for part in parts if isinstance(part, ast.Call) and getattr(part.func, "id", "") == "str"]
    return any(isinstance(name, ast.Name) and name.id in bound for value in formatted for name in ast.walk(value))


def _hidden(frame: Frame, node: Comprehension) -> dict[str, Value]:
    """The function's variables that have the names of a comprehension's own."""
    names = assigned_names(generator.target for generator in node.generators)
    return {name: frame.variables.get(name, UNSET_VALUE) for name in names}


@contextlib.contextmanager
def _own_scope(frame: Frame, node: Comprehension) -> Iterator[None]:
    hidden = _hidden(frame, node)
    yield
    frame.variables |= hidden


def _skip_unless(frame: Frame, passed: list[Edge], failed: list[Edge]) -> None:
    """Go on with the paths that have passed a test. The others go to the loop's next round."""
    frame.loops[-1][1].edges += failed
    frame.meet(passed)


def one_by_one(walker: Walker, node: ast.expr, in_any_order: bool) -> tuple[Value, Callable[[Value], Value]]:
    """What a `for` statement goes through, and a function that gives the round's value for an item, or skips the round.

    A generator expression or a `filter` is worked out round by round, since the loop's body may change what it reads.
    """
    frame = walker.frame
    match node:
        case ast.GeneratorExp(element, [generator]):

            def element_of(item: Value) -> Value:
                hidden = _hidden(frame, node)
                walker.assign(generator.target, item)
                for test in generator.ifs:
                    passed, failed = walker.branch(test)
                    _skip_unless(frame, passed, [Edge(edge.block, edge.variables | hidden) for edge in failed])
                value = walker.evaluate(element)
                frame.variables |= hidden
                return value

            return walker.items_of(generator.iter), element_of
        case ast.GeneratorExp():
            raise RefusalError("a loop over a generator expression with several loops", "Write it in square brackets.")
        case ast.Call(ast.Name("filter") as name, [given, items]) if walker.evaluate(name).constant is filter:
            function = walker.function(given) if isinstance(given, ast.Lambda) else walker.evaluate(given)

            def if_it_passes(item: Value) -> Value:
                verdict = item if function.kind is NONE else calls.call(frame, function, [item])
                _skip_unless(frame, *walker.branch_on(verdict))
                return item

            return walker.items_of(items), if_it_passes
    return walker.items_of(node, in_any_order), lambda item: item


def _go_through(walker: Walker, node: Comprehension, first: Value, innermost: Callable[[], object]) -> None:
    """Translate the loops and conditions, with `first` as the outermost loop's items."""
    frame = walker.frame

    def level(depth: int, items: Value) -> None:
        generator = node.generators[depth]

        def body(item: Value) -> None:
            walker.assign(generator.target, item)
            for test in generator.ifs:
                _skip_unless(frame, *walker.branch(test))
            if depth + 1 < len(node.generators):
                level(depth + 1, walker.items_of(node.generators[depth + 1].iter))
            else:
                innermost()

        unrolls = needs_constants([node], generator.target)
        ends, _ = loops.for_each(frame, items, body, assigned_names([node]), unrolls)
        frame.meet(ends)

    level(0, first)


def build(walker: Walker, node: Comprehension, first: Value | None = None) -> Value:
    """The list, set or dict of a comprehension. A generator expression gives a list."""
    frame = walker.frame
    first = first or walker.items_of(node.generators[0].iter, isinstance(node, ast.SetComp) and has_no_calls([node]))
    frame.node = node
    is_keyed = isinstance(node, ast.DictComp | ast.SetComp)
    made = (
        containers.new_dict(frame, cls=set if isinstance(node, ast.SetComp) else dict)
        if is_keyed
        else containers.new_list(frame)
    )

    def add() -> None:
        if isinstance(node, ast.DictComp):
            call_function(frame, mappings.put, [made, walker.evaluate(node.key), walker.evaluate(node.value)])
        elif isinstance(node, ast.SetComp):
            call_function(frame, mappings.put, [made, walker.evaluate(node.elt), constant(None)])
        else:
            containers.push_to_new(frame, made, walker.evaluate(node.elt))

    with _own_scope(frame, node):
        _go_through(walker, node, first, add)
    return made


def consume(walker: Walker, node: ast.GeneratorExp, take: Callable[[Value], object]) -> None:
    """Translate some code for each item of a generator expression, as soon as that is worked out."""
    first = walker.items_of(node.generators[0].iter)
    with _own_scope(walker.frame, node):
        _go_through(walker, node, first, lambda: take(walker.evaluate(node.elt)))


def generated(
    walker: Walker, node: ast.GeneratorExp | ast.ListComp, for_tuple: bool, in_any_order: bool = False
) -> Value:
    """The items of a generator expression: a tuple of known length where that is possible and of use, else a list."""
    frame = walker.frame
    first = walker.items_of(node.generators[0].iter, in_any_order)
    if for_tuple or frame.source.is_ours:
        go_back = frame.mark()
        with _own_scope(frame, node):
            items = _static(walker, node, 0, first, for_tuple)
        if items is not None:
            return record(tuple, items)
        go_back()
    return build(walker, node, first)


def _static(
    walker: Walker, node: ast.GeneratorExp | ast.ListComp, depth: int, items: Value, ranges: bool
) -> list[Value] | None:
    generator = node.generators[depth]
    static = loops.static_items(items, ranges)
    if static is None:
        return None
    results = []
    for item in static:
        walker.assign(generator.target, item)
        for test in generator.ifs:
            passes = operators.truth(walker.frame, walker.evaluate(test))
            if not passes.is_constant:
                return None
            if not passes.constant:
                break
        else:
            if depth + 1 == len(node.generators):
                results.append(walker.evaluate(node.elt))
                continue
            inner = _static(walker, node, depth + 1, walker.items_of(node.generators[depth + 1].iter), ranges)
            if inner is None:
                return None
            results += inner
    return results


def search(walker: Walker, node: ast.GeneratorExp, function: object, default: Value | None) -> Value:
    """`any`, `all` or `next` of a generator expression, which goes no further than it must."""
    frame = walker.frame
    found = Exits()
    live = frame.variables.keys() | assigned_names([node])

    def try_item() -> None:
        if function is next:
            frame.leave(found, walker.evaluate(node.elt))
        true, false = walker.branch(node.elt)
        deciding, others = (true, false) if function is any else (false, true)
        with contextlib.suppress(DeadEnd):
            frame.meet(deciding)
            frame.leave(found, constant(function is any))
        frame.meet(others)

    with _own_scope(frame, node):
        frame.open_exits.append(found)
        try:
            with contextlib.suppress(DeadEnd):
                first = walker.items_of(node.generators[0].iter, function is not next and has_no_calls([node]))
                _go_through(walker, node, first, try_item)
                if function is next:
                    frame.leave(found, default or frame.fail(StopIteration, ""))
                frame.leave(found, constant(function is all))
        finally:
            frame.open_exits.pop()
        return frame.result_of(found, live)
