"""Leaving out code that can't be compiled, where it does nothing but compute a value.

Its result is an `Unknown`, which may be stored and passed around. Whatever needs to look at that is refused.
"""

import ast
import contextlib
import types
from collections.abc import Callable, Iterable, Mapping

from rollick.envs.translator.attributes import imitated_names
from rollick.envs.translator.frame import DeadEnd, Frame
from rollick.envs.translator.kinds import Constants, Instance, Kind, Record, Type, Unknown
from rollick.envs.translator.refusals import RefusalError
from rollick.envs.translator.values import Value, left_out

_WRITING_KEYWORDS = {"out", "inplace", "random_state"}


def operate(frame: Frame, node: ast.AST, translate: Callable[[], Value]) -> Value:
    """The result of one operation. If that only computes a value and is refused, the value is left out."""
    frame.node = node
    if frame.source.is_ours:
        return translate()
    go_back = frame.mark()
    n_effects = frame.n_effects
    try:
        result = translate()
    except RefusalError as refusal:
        refusal.has_effects |= frame.n_effects > n_effects
        if refusal.has_effects:
            raise
        go_back()
        frame.omissions.append(RefusalError(refusal.construct, refusal.edit, refusal.lines or (frame.line,)))
        return left_out(frame.omissions[-1])
    if isinstance(result.kind, Unknown) and result.kind.is_left_out and not result.kind.reason.lines:
        reason = RefusalError(result.kind.reason.construct, result.kind.reason.edit, (frame.line,))
        return Value(Type(Unknown(reason, True, result.kind.is_plain)), result.words)
    return result


def choose(
    frame: Frame, node: ast.expr, translate: Callable[[], Value], evaluate: Callable[[ast.expr], Value]
) -> Value:
    """A choice or a comprehension. One that goes by a value that is left out is left out too, if it has no effects."""
    parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
    running: tuple[type, ...] = (ast.Call, ast.NamedExpr)
    searched: list[ast.AST] = [node]
    if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp):  # its parts can't be tried one by one
        first, *others = node.generators
        searched = [*parts, *first.ifs, *others]
        running += (ast.Attribute, ast.Subscript)
        parts = []
    if any(isinstance(inner, running) for part in searched for inner in ast.walk(part)):
        return translate()

    def translate_or_try_parts() -> Value:
        go_back = frame.mark()
        try:
            return translate()
        except RefusalError:
            for part in parts:  # which counts their effects
                go_back()
                with contextlib.suppress(DeadEnd):
                    evaluate(part)
            raise

    return operate(frame, node, translate_or_try_parts)


def may_have_effects(args: Iterable[Value], keywords: Mapping[str, Value]) -> bool:
    """Whether the arguments let even a pure function change something."""
    kinds = [kind for value in (*args, *keywords.values()) for kind in value.type.kinds]
    return any(map(_may_run_code, kinds)) or bool(_WRITING_KEYWORDS & keywords.keys())


def _may_run_code(kind: Kind) -> bool:
    if isinstance(kind, Constants):
        return any(isinstance(ref.value, types.FunctionType) for ref in kind.refs)
    if isinstance(kind, Instance):
        return not isinstance(kind.cls, type) or not any(
            name.startswith("pandas.") for name in imitated_names(kind.cls)
        )
    return isinstance(kind, Record) and (not isinstance(kind.cls, type) or kind.cls is types.MethodType)
