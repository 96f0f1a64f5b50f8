"""A TOML settings file, read by `tomllib`."""

import codecs
import datetime
import io
import re
import secrets
import tomllib
from pathlib import Path

from rollick.errors import ConfigError
from rollick.experiments.config.sections import (
    MAX_DEPTH,
    POINT_BEFORE_THOUSANDS,
    TOO_DEEP,
    Bare,
    Place,
    Section,
    not_utf8,
    plain_whitespace,
    quote_line,
)

# tomllib's time and memory grow with the square of a dotted key's length, so this limit can't wait for its result.
# The count is generous, since the pattern would match in a comment or a string too.
_ENDLESS_KEY = re.compile(rb"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){%d}""" % (2 * MAX_DEPTH))
_BOOLEAN_WITH_CAPITALS = re.compile(rb"(?<![\w\\.+-])(?!true|false)(?i:true|false)\b")
_PLACE_IN_MESSAGE = re.compile(r" \(at (?:line (?P<line>\d+).*|end of document)\)")


def read_toml(raw: bytes, path: Path) -> object:
    """The table that a file's bytes hold, with every table as a `Section`. The bytes must be UTF-8, as TOML says."""
    raw = plain_whitespace(raw.removeprefix(codecs.BOM_UTF8))
    if _ENDLESS_KEY.search(raw):
        raise Place(path).error(TOO_DEEP)
    booleans = _BooleanStandIns()
    source = booleans.insert(raw)
    try:
        parsed = tomllib.load(io.BytesIO(source), parse_float=booleans.parse_float)
    except UnicodeDecodeError as error:
        raise not_utf8(path, source, error.start) from None
    except ValueError as error:  # tomllib's own error, or int's for thousands of digits
        raise _invalid(booleans.restore(str(error)), raw, path) from None
    except RecursionError:
        raise Place(path).error(TOO_DEEP) from None
    return _with_sections(parsed, booleans, path, key="", depth=0)


class _BooleanStandIns:
    """Lets `True` and `FALSE` be booleans, though TOML has those in small letters only.

    Each such word is replaced by a float that no file holds, and tomllib finds out where it stands. As a value it
    reaches `parse_float`. In a string or a key, `restore` brings the word back.
    """

    def __init__(self) -> None:
        self._prefix = f"0e{secrets.randbits(64)}"
        self._words: dict[str, str] = {}  # by their stand-ins

    def insert(self, raw: bytes) -> bytes:
        """The file with a stand-in for each boolean that has capitals."""
        return _BOOLEAN_WITH_CAPITALS.sub(self._stand_in, raw)

    def parse_float(self, text: str) -> float | bool | Bare:
        """The boolean for a stand-in, and the number for any other float. One such as 100.000 keeps its digits."""
        if text in self._words:
            return self._words[text].lower() == "true"
        return Bare(text) if POINT_BEFORE_THOUSANDS.fullmatch(text) else float(text)

    def restore(self, text: str) -> str:
        """The text as the file had it."""
        if self._prefix in text:
            for stand_in, word in self._words.items():
                text = text.replace(stand_in, word)
        return text

    def _stand_in(self, word: re.Match[bytes]) -> bytes:
        stand_in = f"{self._prefix}{int.from_bytes(word[0]):013}"  # of equal lengths, so that none starts another
        self._words[stand_in] = word[0].decode()
        return stand_in.encode()


def _invalid(message: str, raw: bytes, path: Path) -> ConfigError:
    """The error for one of tomllib's, which has its line only in its `message`."""
    place = _PLACE_IN_MESSAGE.search(message)
    line = int(place["line"]) if place and place["line"] else raw.count(b"\n") + 1
    reason = _PLACE_IN_MESSAGE.sub("", message)
    problem = "a key is repeated" if re.search("overwrite|twice|Duplicate", reason) else "this is not valid TOML"
    return Place(path, line).error(f"{problem}: {quote_line(raw, line)}. {reason}.")


def _with_sections(value: object, booleans: _BooleanStandIns, path: Path, key: str, depth: int) -> object:
    """The parsed value of `key` in the form that `read_toml` returns, checked for depth and dates."""
    if isinstance(value, str):
        return booleans.restore(value)
    if isinstance(value, datetime.date | datetime.time):
        raise Place(path).error(f"{key} = {value} is a date or a time, which no setting takes. Put text in quotes.")
    if not isinstance(value, list | dict):
        return value
    if depth > MAX_DEPTH:
        raise Place(path).error(TOO_DEEP)
    if isinstance(value, list):
        return [_with_sections(inner, booleans, path, key, depth + 1) for inner in value]
    section = Section()
    for parsed_key, inner in value.items():
        inner_key = booleans.restore(parsed_key)
        section[inner_key] = _with_sections(inner, booleans, path, inner_key, depth + 1)
    return section
