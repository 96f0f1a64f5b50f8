"""What the readers of settings files have in common: the values that they return, their limits and their errors."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from rollick.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 100_000
"""How many keys and values a YAML file may hold, with each alias counted as all that it stands for."""

TOO_DEEP = f"values are nested over {MAX_DEPTH} deep, which no setting needs."

POINT_BEFORE_THOUSANDS = re.compile(r"(?<![\w.])([1-9][0-9]{0,2})\.000(?![\w.])")
"""A number such as 100.000, which is a hundred thousand in many countries."""

_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
_BEFORE_QUOTES = re.compile(rb"""^[^\n"']+""", re.MULTILINE)


class Bare(str):
    """Text that stood without quotes, and so may be a number, a boolean or None. `values.meaning` decides.

    YAML's own guess would make a number of "-3:0", and none of 3e-4.
    """


class Section(dict[str, Any]):
    """A mapping from a settings file.

    Attributes:
        lines: The line of each key, counted from 1. Empty from `json` and `tomllib`, which don't report them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}


class Place(NamedTuple):
    """A file, and a line of it if that is known. Its text opens an error's message."""

    path: Path
    line: int | None = None

    def __str__(self) -> str:
        return str(self.path) if self.line is None else f"{self.path}, line {self.line}"

    def error(self, message: str) -> ConfigError:
        """The error for a fault at this place."""
        return ConfigError(f"{self}: {message}")


def not_utf8(path: Path, raw: bytes, offset: int) -> ConfigError:
    """The error for a file whose bytes, `raw`, a library could not take as text at `offset`."""
    if b"\0" in raw:
        return ConfigError(f"{path} is not text. Give a YAML or TOML file, saved as UTF-8.")
    line = len(raw[: offset + 1].splitlines())
    return Place(path, line).error("this is not UTF-8. Save the file as UTF-8.")


def quote_line(utf8: bytes, line: int) -> str:
    """The start of a line, counted from 1, in quotes for an error's message."""
    found = b"".join(utf8.splitlines()[line - 1 : line])
    return f"{found.decode(errors='backslashreplace').strip()!r:.80}"


def plain_whitespace(utf8: bytes) -> bytes:
    """The text with every line ending as a line feed, and with ordinary spaces for no-break ones.

    Text that is copied from a web page has no-break spaces. After a line's first quote they may be meant, and stay.
    """
    utf8 = utf8.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return _BEFORE_QUOTES.sub(lambda start: start[0].replace(_NO_BREAK_SPACE, b" "), utf8)
