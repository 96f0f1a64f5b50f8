"""Values and errors on their way from a worker in another process back to the script."""

import io
import pickle
import sys
import traceback
import types
from typing import Any

import cloudpickle

from rollick.errors import RollickError


class _BackPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the script's own classes and functions by name. By value, they would overwrite the script's."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            is_scripts = value.__module__ == "__main__"
            if is_scripts and "<" not in value.__qualname__:
                return _of_script, (value.__qualname__,)
        return super().reducer_override(value)


def _of_script(qualified_name: str) -> Any:
    found: Any = sys.modules["__main__"]
    for name in qualified_name.split("."):
        found = getattr(found, name)
    return found


def pickle_for_script(value: object) -> bytes:
    """In a worker process, pickle a value that the script is to get."""
    file = io.BytesIO()
    _BackPickler(file).dump(value)
    return file.getvalue()


class PortableError:
    """A worker's error, which is that error again once it is unpickled, with its `__cause__`.

    Pickle by itself drops the cause and the traceback, and fails on a class whose constructor has other arguments.
    """

    def __init__(self, error: Exception) -> None:
        cause = error.__cause__
        self._error = _pack(error)
        self._cause = _pack(cause) if isinstance(cause, Exception) and cause is not error else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_cause, (self._error, self._cause)


_Packed = tuple[list[bytes], str, str | None]
"""Pickles of an error from the most to the least complete, its class and message in words, and its traceback."""


def _pack(error: Exception) -> _Packed:
    pickles = []
    for form in (error, _Parts(type(error), error.args, vars(error)), _Parts(type(error), (str(error),), {})):
        try:
            pickles.append(pickle_for_script(form))
        except Exception:  # it holds something that can't be sent, which the next form leaves out
            continue
    trace = None
    if not isinstance(error, RollickError):
        trace = "In a worker process:\n" + "".join(traceback.format_exception(error)).rstrip()
    return pickles, f"{type(error).__name__}: {error}", trace


class _Parts:
    """An error that is put together without a call to its constructor."""

    def __init__(self, kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
        self._parts = kind, args, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, self._parts


def _assemble(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def _unpack(packed: _Packed) -> Exception:
    """The first form of an error that can be loaded and that says what the original said."""
    pickles, in_words, trace = packed
    error: Exception = RollickError(in_words)
    for pickled in pickles:
        try:
            loaded = pickle.loads(pickled)
            if f"{type(loaded).__name__}: {loaded}" == in_words:
                error = loaded
                break
        except Exception:  # its constructor takes other arguments, or its class exists only in the worker
            continue
    if trace is not None:
        error.add_note(trace)
    return error


def _with_cause(packed: _Packed, packed_cause: _Packed | None) -> Exception:
    error = _unpack(packed)
    if packed_cause is not None:
        error.__cause__ = _unpack(packed_cause)
    return error
