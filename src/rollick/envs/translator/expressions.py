"""Translating expressions."""

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

from rollick.envs.translator import (
    arithmetic,
    call_sites,
    comprehensions,
    containers,
    loops,
    names,
    omissions,
    operators,
)
from rollick.envs.translator.attributes import get_attribute, set_attribute
from rollick.envs.translator.frame import DeadEnd, Edge, Frame
from rollick.envs.translator.functions import call_function, parameters_with_defaults
from rollick.envs.translator.inspection import is_of_class
from rollick.envs.translator.kinds import NONE, UNSET, Kind, Unknown
from rollick.envs.translator.library import mappings, sequences
from rollick.envs.translator.refusals import RefusalError
from rollick.envs.translator.sources import FunctionNode
from rollick.envs.translator.values import NONE_VALUE, Value, constant, left_out, record

OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.MatMult: operator.matmul},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.USub: operator.neg, ast.UAdd: operator.pos},
    ast.Invert: operator.invert,
}


class Expressions:
    """Translates the expressions of one function.

    Attributes:
        is_in_message: Whether the expression is the message of an exception, which Python formats at once.
    """

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.is_in_message = False

    def evaluate(self, node: ast.expr) -> Value:
        """The value of an expression."""
        self.frame.node = node
        method = getattr(self, f"_{type(node).__name__.lower()}", None)
        if method is None:
            is_generator = isinstance(node, ast.Yield | ast.YieldFrom | ast.GeneratorExp)
            construct = "a generator" if is_generator else f"the expression {ast.unparse(node)}"
            raise RefusalError(construct, "Build a list." if is_generator else "Write it in plainer steps.")
        value: Value = method(node)
        return value

    def operate(self, node: ast.AST, translate: Callable[[], Value]) -> Value:
        """The result of one operation, which may be left out."""
        return omissions.operate(self.frame, node, translate)

    # Conditions.

    def branch(self, test: ast.expr) -> tuple[list[Edge], list[Edge]]:
        """The paths on which a condition is true, and those on which it is false."""
        frame = self.frame
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return self.branch(test.operand)[::-1]
        if isinstance(test, ast.BoolOp):
            return self._branch_on_several(test)
        value = self.evaluate(test)
        frame.node = test
        true, false = self.branch_on(value)
        if true and false:
            self._narrow(test, true[0], false[0])
        return true, false

    def branch_on(self, value: Value) -> tuple[list[Edge], list[Edge]]:
        """The paths on which a value is true, and those on which it is false."""
        frame = self.frame
        truth = operators.truth(frame, value)
        if truth.is_constant:
            return ([frame.edge()], []) if truth.constant else ([], [frame.edge()])
        yes, no = frame.fork(arithmetic.is_nonzero(frame, truth))
        return [frame.edge(yes)], [frame.edge(no)]

    def _branch_on_several(self, test: ast.BoolOp) -> tuple[list[Edge], list[Edge]]:
        is_and = isinstance(test.op, ast.And)
        decided: list[Edge] = []
        undecided = [self.frame.edge()]
        for operand in test.values:
            try:
                self.frame.meet(undecided)
                true, false = self.branch(operand)
            except DeadEnd:
                undecided = []
                break
            undecided = true if is_and else false
            decided += false if is_and else true
        return (undecided, decided) if is_and else (decided, undecided)

    def _narrow(self, test: ast.expr, true: Edge, false: Edge) -> None:
        """After `x is None`, `isinstance(x, ...)` or `x`, give the variable only the kinds that it can have."""
        passes: Callable[[Kind], bool | None]
        match test:
            case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as relation], [ast.Constant(None)]):
                passes = lambda kind: (kind is NONE) == isinstance(relation, ast.Is)  # noqa: E731
            case ast.Name(name):
                passes = lambda kind: False if kind is NONE else None  # noqa: E731
            case ast.Call(ast.Name("isinstance"), [ast.Name(name), classes]):
                go_back = self.frame.mark()
                wanted = self.evaluate(classes)
                go_back()
                if not wanted.is_constant:
                    return
                passes = functools.partial(is_of_class, classes=wanted.constant)
            case _:
                return
        value = true.variables.get(name)
        if value is None or value.kind is not None:
            return
        for edge, outcome in ((true, True), (false, False)):
            kinds = [kind for kind in value.type.kinds if kind is not UNSET and passes(kind) in (outcome, None)]
            self.frame.block = edge.block
            edge.variables[name] = self.frame.narrowed(value, kinds) if kinds else value

    def _either(self, *ways: tuple[list[Edge], Callable[[], Value]]) -> Value:
        met = []
        for edges, translate in ways:
            if edges:
                self.frame.meet(edges)
                met.append((self.frame.edge(), translate))
        return self.frame.either(met)

    def _ifexp(self, node: ast.IfExp) -> Value:
        def translate() -> Value:
            true, false = self.branch(node.test)
            return self._either((true, lambda: self.evaluate(node.body)), (false, lambda: self.evaluate(node.orelse)))

        return omissions.choose(self.frame, node, translate, self.evaluate)

    def _short_circuit(self, first: Value, rest: Callable[[], Value], is_and: bool) -> Value:
        """`first and rest()`, or `first or rest()`."""

        def of_one(one: Value) -> Value:
            true, false = self.branch_on(one)
            return self._either((true if is_and else false, rest), (false if is_and else true, lambda: one))

        if first.kind is not None or is_and or first.type.of_family(NONE.family) is None:
            return of_one(first)
        true, false = self.branch_on(first)
        others = [kind for kind in first.type.kinds if kind is not NONE]
        return self._either((true, lambda: self.frame.narrowed(first, others)), (false, rest))

    def _boolop(self, node: ast.BoolOp) -> Value:
        def from_operand(i: int) -> Value:
            value = self.evaluate(node.values[i])
            if i + 1 == len(node.values):
                return value
            return self._short_circuit(value, lambda: from_operand(i + 1), isinstance(node.op, ast.And))

        return omissions.choose(self.frame, node, lambda: from_operand(0), self.evaluate)

    # Operators.

    def _compare(self, node: ast.Compare) -> Value:
        def from_relation(i: int, left: Value) -> Value:
            right = self.evaluate(node.comparators[i])
            result = self.operate(node, lambda: self._relation(node.ops[i], left, right))
            if i + 1 == len(node.ops):
                return result
            return self._short_circuit(result, lambda: from_relation(i + 1, right), is_and=True)

        if isinstance(node.ops[-1], ast.In | ast.NotIn) and len(node.ops) == 1:
            # A list or a set that is written out only to be searched needn't be made.
            member = self.evaluate(node.left)
            among = self.as_tuple(node.comparators[0], sets=True, nested=False)
            return self.operate(node, lambda: self._relation(node.ops[0], member, among))
        return from_relation(0, self.evaluate(node.left))

    def _relation(self, relation: ast.cmpop, left: Value, right: Value) -> Value:
        frame = self.frame
        if type(relation) in OPERATORS:
            return operators.binary(frame, left, right, OPERATORS[type(relation)])
        is_identity = isinstance(relation, ast.Is | ast.IsNot)
        result = operators.is_same(frame, left, right) if is_identity else operators.contains(frame, right, left)
        return operators.negation(frame, result) if isinstance(relation, ast.IsNot | ast.NotIn) else result

    def _binop(self, node: ast.BinOp) -> Value:
        left = self.evaluate(node.left)
        right = self.evaluate(node.right)
        return self.operate(node, lambda: operators.binary(self.frame, left, right, OPERATORS[type(node.op)]))

    def _unaryop(self, node: ast.UnaryOp) -> Value:
        operand = self.evaluate(node.operand)
        if isinstance(node.op, ast.Not):
            return self.operate(node, lambda: operators.negation(self.frame, operand))
        return self.operate(node, lambda: operators.unary(self.frame, operand, OPERATORS[type(node.op)]))

    def _attribute(self, node: ast.Attribute) -> Value:
        owner = self.evaluate(node.value)
        return self.operate(node, lambda: get_attribute(self.frame, owner, self.frame.source.mangled(node.attr)))

    def _subscript(self, node: ast.Subscript) -> Value:
        owner = (
            self.as_tuple(node.value, nested=False)
            if not isinstance(node.slice, ast.Slice)
            else self.evaluate(node.value)
        )
        index = self.evaluate(node.slice)
        return self.operate(node, lambda: operators.get_item(self.frame, owner, index))

    def _slice(self, node: ast.Slice) -> Value:
        parts = [NONE_VALUE if part is None else self.evaluate(part) for part in (node.lower, node.upper, node.step)]
        return self.frame.by_kinds(parts, lambda ones: record(slice, ones))

    # Names, constants and displays.

    def _name(self, node: ast.Name) -> Value:
        return names.look_up(self.frame, node.id)

    def _constant(self, node: ast.Constant) -> Value:
        return (
            self.operate(node, lambda: constant(node.value))
            if isinstance(node.value, complex)
            else constant(node.value)
        )

    def _namedexpr(self, node: ast.NamedExpr) -> Value:
        value = self.evaluate(node.value)
        self.assign(node.target, value)
        return value

    def _lambda(self, node: ast.Lambda) -> Value:
        names.refuse_late_changes(self.frame, node)
        return self.function(node)

    def function(self, node: FunctionNode) -> Value:
        """The function that a `def` or a `lambda` makes."""
        defaults = {name: self.evaluate(default) for name, default in parameters_with_defaults(node.args).items()}
        return names.inner_function(self.frame, node, defaults)

    def _joinedstr(self, node: ast.JoinedStr) -> Value:
        values: list[Value] = []

        def template(text: ast.JoinedStr) -> str:
            parts = []
            for part in text.values:
                if isinstance(part, ast.FormattedValue):
                    values.append(self.evaluate(part.value))
                    conversion = f"!{chr(part.conversion)}" if part.conversion >= 0 else ""
                    spec = f":{template(part.format_spec)}" if isinstance(part.format_spec, ast.JoinedStr) else ""
                    parts.append(f"{{{conversion}{spec}}}")
                elif isinstance(part, ast.Constant):
                    parts.append(str(part.value).replace("{", "{{").replace("}", "}}"))
            return "".join(parts)

        whole = template(node)
        self.frame.node = node
        unknown = [kind for value in values for kind in value.type.kinds if isinstance(kind, Unknown)]
        if unknown and not self.is_in_message:
            return left_out(unknown[0].reason)
        if not self.is_in_message and not all(operators.is_immutable(value.type) for value in values):
            reason = RefusalError(
                "a string that is made from a container", "Keep the values themselves.", (self.frame.line,)
            )
            return left_out(reason)
        return operators.text(self.frame, whole, values)

    def spread(self, nodes: list[ast.expr], evaluate: Callable[[ast.expr], Value]) -> list[Value] | Value:
        """The items of a display or a call. If their number isn't a constant, a list of them."""
        frame = self.frame
        holder = frame.node
        items: list[Value] = []
        made = None
        for node in nodes:
            value = self.items_of(node.value) if isinstance(node, ast.Starred) else evaluate(node)
            static = loops.static_items(value, ranges=True) if isinstance(node, ast.Starred) else [value]
            frame.node = holder
            if static is None:
                made = made or containers.new_list(frame, items)
                call_function(frame, sequences.extend, [made, value])
            elif made is None:
                items += static
            else:
                for item in static:
                    containers.push_to_new(frame, made, item)
        return made or items

    def _tuple(self, node: ast.Tuple) -> Value:
        items = self.spread(node.elts, self.evaluate)
        return record(tuple, items) if isinstance(items, list) else containers.frozen(self.frame, items)

    def _list(self, node: ast.List) -> Value:
        items = self.spread(node.elts, self.evaluate)
        return containers.new_list(self.frame, items) if isinstance(items, list) else items

    def as_tuple(self, node: ast.expr, sets: bool = False, nested: bool = True) -> Value:
        """An expression's value, with a tuple in place of a list that is written out. It costs less, and says more."""
        if not isinstance(node, ast.List | ast.Tuple) and not (sets and isinstance(node, ast.Set)):
            return self.evaluate(node)
        self.frame.node = node
        items = self.spread(node.elts, self.as_tuple if nested else self.evaluate)
        return record(tuple, items) if isinstance(items, list) else items

    def _set(self, node: ast.Set) -> Value:
        return call_function(self.frame, set, [self.as_tuple(node, sets=True, nested=False)])

    def _dict(self, node: ast.Dict) -> Value:
        frame = self.frame
        entries = [
            (None if key is None else self.evaluate(key), self.evaluate(value))
            for key, value in zip(node.keys, node.values, strict=True)
        ]
        frame.node = node
        plain = [(key, value) for key, value in entries if key is not None and key.is_constant]
        if len({key.constant for key, _ in plain}) == len(entries):
            return containers.new_dict(frame, plain)
        made = containers.new_dict(frame)
        for key, value in entries:
            if key is None:
                call_function(frame, mappings.put_all, [made, value])
            else:
                call_function(frame, mappings.put, [made, key, value])
        return made

    def _listcomp(self, node: comprehensions.Comprehension) -> Value:
        return omissions.choose(self.frame, node, lambda: comprehensions.build(self, node), self.evaluate)

    _setcomp = _dictcomp = _listcomp

    def items_of(self, node: ast.expr, in_any_order: bool = False) -> Value:
        """The `iterable` of an expression that is looped over."""
        if isinstance(node, ast.GeneratorExp):
            value = comprehensions.generated(self, node, for_tuple=False)
        else:
            value = self.as_tuple(node, nested=False)
        self.frame.node = node
        return (loops.in_any_order if in_any_order else loops.iterable)(self.frame, value)

    def _call(self, node: ast.Call) -> Value:
        return call_sites.call(self, node)

    # Targets.

    def assign(self, target: ast.expr, value: Value) -> None:
        """Assign to a name, an attribute, an item, or a pattern of those."""
        frame = self.frame
        if isinstance(target, ast.Name):
            frame.variables[target.id] = value
        elif isinstance(target, ast.Attribute):
            owner = self.evaluate(target.value)
            frame.node = target
            set_attribute(frame, owner, frame.source.mangled(target.attr), value)
        elif isinstance(target, ast.Subscript):
            owner = self.evaluate(target.value)
            index = self.evaluate(target.slice)
            frame.node = target
            operators.set_item(frame, owner, index, value)
        else:
            assert isinstance(target, ast.Tuple | ast.List)
            frame.node = target
            for part, item in zip(target.elts, self._unpacked(target.elts, value), strict=True):
                self.assign(part.value if isinstance(part, ast.Starred) else part, item)

    def _unpacked(self, targets: list[ast.expr], value: Value) -> list[Value]:
        if isinstance(value.kind, Unknown) and value.kind.is_left_out and value.kind.is_plain:
            return [value] * len(targets)
        stars = [i for i, target in enumerate(targets) if isinstance(target, ast.Starred)]
        if not stars:
            return loops.unpack(self.frame, value, len(targets))
        counts = [constant(stars[0]), constant(len(targets) - stars[0] - 1)]
        return call_function(self.frame, sequences.split_around_star, [value, *counts]).items
