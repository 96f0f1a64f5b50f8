"""Pickles in which the code of a script or a notebook keeps its source, for compiling it and for tracebacks."""

import io
import linecache
import os
import types
from collections.abc import Callable
from typing import Any

import cloudpickle


class SourcePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Cloudpickle's pickler, with the name and the lines of each piece of code's file. Version 3.1.3 drops the name."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, types.CodeType):
            return super().reducer_override(value)
        make, arguments = self.dispatch_table[types.CodeType](value)
        file = value.co_filename
        return _code_from, (make, arguments, file, linecache.getlines(file))  # a pickle holds that list only once


def pickle_with_source(value: object) -> bytes:
    """Like `cloudpickle.dumps`, by a `SourcePickler`."""
    file = io.BytesIO()
    SourcePickler(file).dump(value)
    return file.getvalue()


def _code_from(make: Callable[..., types.CodeType], arguments: tuple[Any, ...], file: str, lines: list[str]) -> Any:
    if lines and not os.path.exists(file):  # it is a notebook's cell, or a script on another machine
        linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    return make(*arguments).replace(co_filename=file)
