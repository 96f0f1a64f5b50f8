"""Python's iterators are used up as they are read. Compiled ones aren't, so each must be read only once."""

import ast
import itertools

from rollick.envs.translator.objects import top_package
from rollick.envs.translator.refusals import RefusalError

_MAKERS = (iter, zip, map, filter, enumerate, reversed, itertools.chain.from_iterable)
_WRAPPING = ("zip", "map", "filter", "enumerate")
_REPEATING = ast.For | ast.While | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_REPEATING_OR_LATER = _REPEATING | ast.FunctionDef | ast.Lambda


def makes_iterator(function: object) -> bool:
    """Whether a function is a builtin or one of `itertools` that returns an iterator."""
    return callable(function) and (function in _MAKERS or top_package(function) == "itertools")


def require_single_reading(call: ast.Call, function: ast.AST) -> None:
    """Refuse a call that makes an iterator in a function, unless a list of its items would do as well."""
    parents = {child: parent for parent in ast.walk(function) for child in ast.iter_child_nodes(parent)}
    if not _is_read_once(call, parents):
        raise RefusalError("an iterator that is kept", "Make a list of it.", has_effects=True)
    outermost: ast.AST = call
    while isinstance(parent := parents[outermost], ast.Call) and _name_of(parent) in _WRAPPING:
        outermost = parent
    is_lazy = any(isinstance(arg, ast.GeneratorExp) or _name_of(arg) == "filter" for arg in call.args)
    if is_lazy and isinstance(parents[outermost], ast.For):  # whose body may change what that reads
        raise RefusalError("a generator within the iterator of a loop", "Make a list of it.", has_effects=True)


def _takes_all(target: ast.expr) -> bool:
    is_slice = isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Slice)
    return is_slice or isinstance(target, ast.Tuple | ast.List)


def _name_of(node: ast.AST) -> str | None:
    return getattr(node.func, "id", None) if isinstance(node, ast.Call) else None


def _is_read_once(call: ast.Call, parents: dict[ast.AST, ast.AST]) -> bool:
    """Whether the result of a call is used on the spot, or through a variable that is read once."""

    def is_used_on_the_spot(node: ast.AST) -> bool:
        parent = parents[node]
        if isinstance(parent, ast.Assign):
            return all(_takes_all(target) for target in parent.targets)
        users = ast.For | ast.comprehension | ast.Call | ast.keyword | ast.Starred | ast.Compare
        return isinstance(parent, users | ast.Return | ast.Lambda | ast.AugAssign)

    def loop_around(node: ast.AST) -> ast.AST:
        parent = parents[node]
        if isinstance(parent, ast.For) and parent.iter is node:
            return loop_around(parent)
        if isinstance(parent, ast.comprehension) and parent.iter is node:
            whole = parents[parent]
            return loop_around(whole) if getattr(whole, "generators", [None])[0] is parent else whole
        return parent if isinstance(parent, _REPEATING_OR_LATER) else loop_around(parent)

    match parents[call]:
        case ast.Assign([ast.Name(name) as target]):
            uses = [node for node in parents if isinstance(node, ast.Name) and node.id == name and node is not target]
            return len(uses) == 1 and is_used_on_the_spot(uses[0]) and loop_around(uses[0]) is loop_around(call)
    return is_used_on_the_spot(call)
