"""The errors of the translator."""

import linecache
from typing import Any, NamedTuple

from rollick.errors import ConfigError, EnvError

_MOST_CALLERS = 3


class Line(NamedTuple):
    """A line of the user's code."""

    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}, in {self.function}"

    @property
    def text(self) -> str:
        """The code on the line, or nothing if the file can't be read."""
        return linecache.getline(self.file, self.number).strip()


class RefusalError(ConfigError):
    """Something in an environment can't be compiled.

    Attributes:
        construct: What that is, as a noun phrase.
        edit: What would do instead, as a sentence.
        lines: Where it is, and then the calls that lead there.
        has_effects: Whether the refused code may do more than compute a value, so that it can't be left out.
    """

    def __init__(self, construct: str, edit: str, lines: tuple[Line, ...] = (), has_effects: bool = False) -> None:
        super().__init__(construct, edit)
        self.construct = construct
        self.edit = edit
        self.lines = lines
        self.has_effects = has_effects

    def __str__(self) -> str:
        if not self.lines:
            return f"The environment can't be compiled, because of {self.construct}. {self.edit}"
        line, *callers = self.lines
        parts = [f"The environment can't be compiled, because of {self.construct} at {line}:"]
        if line.text:
            parts.append(f"    {line.text}")
        parts.append(self.edit)
        parts += [f"Reached from {caller}." for caller in callers[:_MOST_CALLERS]]
        return "\n".join(parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return RefusalError, (self.construct, self.edit, self.lines, self.has_effects)

    def again(self) -> "RefusalError":
        """A copy to raise where the refused value is needed."""
        return RefusalError(self.construct, self.edit, self.lines[:1])


class LimitError(EnvError):
    """Compiled code has met a value that Python could go on with and it can't. No `except` in that code catches it."""


class DifferenceError(EnvError):
    """Compiled code and Python have come to different results."""
