"""Numbers, errors and tables as text, for the terminal and the page alike."""

import math
from collections.abc import Sequence

from rich.cells import cell_len

from rollick.logging.outputs import printable

_MOST_ERROR_CHARACTERS = 300


def number(value: float) -> str:
    """A score with at least four significant digits, and with one decimal from 100 up."""
    if value == 0:
        return "0"
    magnitude = math.floor(math.log10(abs(value)))
    if not -4 <= magnitude < 12:
        return f"{value:.3e}"
    return f"{value:,.{max(1, 3 - magnitude)}f}"


def counted(count: int, noun: str) -> str:
    """Such as "1 seed" or "5 seeds"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def failure_in_words(error: str) -> str:
    """An error as a sentence of one line. Of one that holds a traceback, that is the first line and the last."""
    lines = [line.strip() for line in error.splitlines() if line.strip()] or ["It gave no reason"]
    text = printable(lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1]}")
    if len(text) > _MOST_ERROR_CHARACTERS:
        return text[:_MOST_ERROR_CHARACTERS] + "..."
    return text if text.endswith((".", "?", "!")) else f"{text}."


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table, whose first column is set to the left and whose others to the right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        spaces = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        others = [space + cell for space, cell in zip(spaces[1:], row[1:], strict=True)]
        lines.append("  ".join([row[0] + spaces[0], *others]))
    return lines
