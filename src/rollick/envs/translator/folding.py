"""Operations on constants, which Python carries out while the code is translated."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollick.envs.translator.frame import Frame
from rollick.envs.translator.kinds import Constants, Record, Type, Unknown, join
from rollick.envs.translator.library.registry import UnsupportedError
from rollick.envs.translator.refusals import RefusalError
from rollick.envs.translator.values import Value, constant, record


def is_finite(value: Value) -> bool:
    """Whether a value is a constant, or one of some `Constants`."""
    return value.is_constant or isinstance(value.kind, Constants)


def fold(
    frame: Frame, function: Callable[..., Any], args: Sequence[Value], keywords: Mapping[str, Value] | None = None
) -> Value:
    """Call a pure function with every combination of constants that the arguments may be, and pick the result."""
    names = list(keywords or {})

    def outcome(objects: list[Any]) -> Value | Exception:
        try:
            with np.errstate(all="ignore"):
                result = function(*objects[: len(args)], **dict(zip(names, objects[len(args) :], strict=True)))
        except UnsupportedError as error:
            raise RefusalError(*error.args) from None
        except Exception as error:
            return error
        return constant(result)

    def settle(result: Value | Exception) -> Value:
        if isinstance(result, Exception):
            frame.fail(type(result), record(tuple, [constant(str(part)) for part in result.args]))
        return result

    def for_kinds(values: list[Value]) -> Value:
        for value in values:
            if isinstance(value.kind, Unknown):
                raise value.kind.reason.again()
            if not is_finite(value):
                name = getattr(function, "__name__", "a function")
                raise RefusalError(f"{name} of a value that isn't constant", "Compute it once in __init__.")
        varying = [i for i, value in enumerate(values) if value.words]
        if not varying:
            return settle(outcome([value.constant for value in values]))
        i = varying[0]
        if len(varying) > 1:
            return frame.by_constant(values[i], lambda one: for_kinds([*values[:i], one, *values[i + 1 :]]))

        objects = [value.constant for value in values]
        results = {}
        for ref in values[i].kind.refs:
            objects[i] = ref.value
            results[frame.program.constants(ref)] = outcome(objects)
        sound = {word: result for word, result in results.items() if isinstance(result, Value)}
        if len(sound) == len(results):
            return pick(frame, values[i].words[0], sound)
        options = {word: constant(word) for word in results}
        return frame.by_word(values[i].words[0], options, lambda word: settle(results[word.constant]))

    return frame.by_kinds([*args, *(keywords or {}).values()], for_kinds)


def pick(frame: Frame, word: str, options: dict[int, Value]) -> Value:
    """The option that a word says. Constants come from a table."""
    joined = join(*(option.type for option in options.values()))
    if any(option.words for option in options.values()) or _needs_heap(joined):
        return frame.by_word(word, options, lambda option: option)
    rows = {key: frame.words_as(option, joined) for key, option in options.items()}
    first = min(rows)
    position = frame.compute("sub", word, first) if joined.width else ""
    words = []
    for column in range(joined.width):
        entries = tuple(rows[key][column] if key in rows else "0" for key in range(first, max(rows) + 1))
        place = frame.emit(f"getelementptr i64, ptr @table{frame.program.tables(entries)}, i64 {position}")
        words.append(frame.emit(f"load i64, ptr {place}"))
    return Value(joined, tuple(words))


def _needs_heap(known: Type) -> bool:
    """Whether a constant would have to be put on the heap to have this type."""
    if isinstance(known.kind, Record):
        return any(map(_needs_heap, known.kind.items))
    return any(isinstance(kind, Record) or kind.family is tuple for kind in known.kinds)
