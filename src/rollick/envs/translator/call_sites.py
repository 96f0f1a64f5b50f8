"""Translating a call as it is written: what is called, and its arguments."""

import ast
import collections
import itertools
import math
import sys
import types
from collections.abc import Callable
from typing import Protocol

import numpy as np

from rollick.envs.translator import calls, comprehensions, iterators, names, omissions, operators
from rollick.envs.translator.attributes import get_attribute
from rollick.envs.translator.frame import Frame
from rollick.envs.translator.kinds import ITEM, ArrayKind, Constants, Entries, Items, Record
from rollick.envs.translator.library import iteration
from rollick.envs.translator.library.keywords import Keywords
from rollick.envs.translator.objects import top_package
from rollick.envs.translator.order import has_no_calls
from rollick.envs.translator.refusals import LimitError, RefusalError
from rollick.envs.translator.values import NONE_VALUE, Value, constant, record

_ORDERLESS = (sum, min, max, len, set, sorted)
_READING_ALL = (*_ORDERLESS, list, tuple, dict, frozenset, collections.deque, collections.Counter, math.fsum, math.prod)
"""These read all of an iterator before anything else happens."""
_KNOWN_PACKAGES = {*sys.stdlib_module_names, "numpy", "rollick"}
_CALLING_AT_ONCE = ("apply", "apply_along_axis", "fromfunction", "map", "reduce")
"""The functions and methods of the `_KNOWN_PACKAGES` that are done with a function when they return."""


class Walker(comprehensions.Walker, Protocol):
    """What translates the expressions inside."""

    def as_tuple(self, node: ast.expr) -> Value: ...
    def spread(self, nodes: list[ast.expr], evaluate: Callable[[ast.expr], Value]) -> list[Value] | Value: ...


def call(walker: Walker, node: ast.Call, is_for_effect: bool = False) -> Value:
    """The result of a call. One that stands as a statement is there for its effect, and so is never left out."""
    frame = walker.frame

    def carry_out(translate: Callable[[], Value]) -> Value:
        frame.node = node
        return translate() if is_for_effect else omissions.operate(frame, node, translate)

    if isinstance(node.func, ast.Attribute):
        owner = walker.evaluate(node.func.value)
        name = frame.source.mangled(node.func.attr)
        match node.args:
            case [ast.GeneratorExp() as items] if (
                name in ("extend", "update") and _is_container(owner) and not node.keywords
            ):
                return _add_one_by_one(walker, owner, name, items)
        if owner.kind is None:  # each kind has its own method
            args, keywords = _arguments(walker, node, NONE_VALUE)

            def call_method(one: Value) -> Value:
                return calls.call(frame, get_attribute(frame, one, name), args, keywords)

            return carry_out(lambda: frame.by_kind(owner, call_method))
        callee = omissions.operate(frame, node.func, lambda: get_attribute(frame, owner, name))
    else:
        callee = walker.evaluate(node.func)

    function = _function_of(callee)
    if not frame.source.is_ours and iterators.makes_iterator(function):
        iterators.require_single_reading(node, frame.source.node)
    match node.args:
        case [] if function is super:
            return record(super, [names.look_up(frame, "__class__"), names.look_up(frame, frame.source.parameters[0])])
        case [ast.GeneratorExp() as items, *default] if function in (any, all, next):
            return comprehensions.search(walker, items, function, walker.evaluate(default[0]) if default else None)
        case [ast.Call(ast.Name("iter")), *_] if function is next:
            callee = constant(iteration.first_of)
    args, keywords = _arguments(walker, node, callee)
    return carry_out(lambda: calls.call(frame, callee, args, keywords))


def _function_of(callee: Value) -> object:
    is_known = isinstance(callee.kind, Constants) and callee.is_constant
    return callee.constant if is_known and callable(callee.constant) else None


def _is_container(value: Value) -> bool:
    return any(isinstance(kind, Items | Entries) for kind in value.type.kinds)


def _add_one_by_one(walker: Walker, owner: Value, method: str, items: ast.GeneratorExp) -> Value:
    """Add each item before the next is worked out, since that may read the container."""
    frame = walker.frame

    def add(item: Value) -> Value:
        return calls.call(frame, get_attribute(frame, owner, method), [record(tuple, [item])])

    comprehensions.consume(walker, items, add)
    return NONE_VALUE


def _arguments(walker: Walker, node: ast.Call, callee: Value) -> tuple[list[Value], dict[str, Value]]:
    frame = walker.frame
    function = _function_of(callee)
    is_numpy = isinstance(function, np.ufunc) or top_package(function) == "numpy"
    if isinstance(callee.kind, Record) and callee.kind.cls is types.MethodType:
        is_numpy = isinstance(callee.items[1].kind, ArrayKind)
    ignores_order = function in _ORDERLESS and not node.keywords

    def argument(given: ast.expr) -> Value:
        if isinstance(given, ast.GeneratorExp):
            n_effects = frame.n_effects
            items = comprehensions.generated(walker, given, function is tuple, ignores_order and has_no_calls([given]))
            if frame.n_effects > n_effects and not (function in _READING_ALL or is_numpy or frame.source.is_ours):
                frame.node = given
                construct = "a generator expression that changes something or draws a number"
                raise RefusalError(construct, "Write it in square brackets.", has_effects=True)
            return items
        if isinstance(given, ast.ListComp) and ignores_order and has_no_calls([given]):
            return comprehensions.build(walker, given, walker.items_of(given.generators[0].iter, in_any_order=True))
        if isinstance(given, ast.Lambda) and not _may_keep_function(frame, node, callee, given):
            return walker.function(given)
        return walker.as_tuple(given) if is_numpy else walker.evaluate(given)

    frame.node = node
    args = walker.spread(node.args, argument)
    if not isinstance(args, list) and function in (min, max):
        args = [args]
    elif not isinstance(args, list):
        args = calls.spread(frame, callee, args, [keyword.arg for keyword in node.keywords])
    keywords: dict[str, Value] = {}
    for keyword in node.keywords:
        value = argument(keyword.value)
        keywords |= {keyword.arg: value} if keyword.arg else _keywords_in(frame, value)
    return args, keywords


def _may_keep_function(frame: Frame, node: ast.Call, callee: Value, given: ast.Lambda) -> bool:
    """Whether a lambda that a call is given may run after the caller's variables have changed."""
    if frame.source.is_ours:
        return False
    is_method = isinstance(callee.kind, Record) and callee.kind.cls is types.MethodType
    function = _function_of(callee.items[0] if is_method else callee)
    if function in (map, filter, itertools.accumulate):
        return any(isinstance(part, ast.Assign) and part.value is node for part in ast.walk(frame.source.node))
    if top_package(function) not in _KNOWN_PACKAGES:
        return True
    is_key = any(keyword.arg == "key" and keyword.value is given for keyword in node.keywords)
    return not (is_key or getattr(function, "__name__", "") in _CALLING_AT_ONCE)


def _keywords_in(frame: Frame, mapping: Value) -> dict[str, Value]:
    if isinstance(mapping.kind, Record) and issubclass(mapping.kind.cls, Keywords):
        return dict(zip(mapping.kind.cls.names, mapping.items, strict=True))
    keys = frame.read(mapping.kind.cell.slot(ITEM)) if isinstance(mapping.kind, Entries) else None
    if keys is None or (keys.kinds and not isinstance(keys.kind, Constants)):
        raise RefusalError("a call with ** of anything but a dict of strings", "Name each argument.", has_effects=True)
    texts = [str(ref.value) for ref in keys.kind.refs] if isinstance(keys.kind, Constants) else []
    is_short = frame.compute("icmp ne", frame.word(operators.length(frame, mapping)), len(texts))
    frame.fail_if(is_short, LimitError, "a dict that is passed with ** doesn't always have the same keys")
    return {text: operators.get_item(frame, mapping, constant(text)) for text in texts}
