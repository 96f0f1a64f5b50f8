"""Printing a command's messages."""

import re
from typing import TextIO

_UNPRINTABLE = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # surrogates, and controls but tab and newline


def say(message: object, file: TextIO | None = None) -> None:
    """Print plain text. Control characters are spelt out, so that a name or a file can't steer the terminal."""
    text = _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(message))
    print(text, file=file, flush=True)
