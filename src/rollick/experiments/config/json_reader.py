"""A JSON settings file, read by `json`."""

import json
from pathlib import Path

from rollick.experiments.config.sections import MAX_DEPTH, TOO_DEEP, Bare, Place, Section, not_utf8, quote_line


def is_json(raw: bytes) -> bool:
    """Whether a file's bytes are valid JSON."""
    try:
        json.loads(raw, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def read_json(raw: bytes, path: Path) -> object:
    """The value that a file's bytes hold. Objects are `Section`s, and what stood without quotes is `Bare`."""
    try:
        # An object arrives as a tuple of pairs, since a dict would hide a repeated key.
        parsed = json.loads(raw, object_pairs_hook=tuple, parse_int=Bare, parse_float=Bare, parse_constant=Bare)
    except UnicodeDecodeError as error:
        raise not_utf8(path, error.object, error.start) from None
    except json.JSONDecodeError as error:
        raise Place(path, error.lineno).error(
            f"this is not valid JSON: {quote_line(raw, error.lineno)}: {error.msg}. If it is YAML, name the file .yml."
        ) from None
    except RecursionError:
        raise Place(path).error(TOO_DEEP) from None
    return _with_sections(parsed, path, depth=0)


def _with_sections(value: object, path: Path, depth: int) -> object:
    """A parsed value in the form that `read_json` returns, checked for depth and repeated keys."""
    if depth > MAX_DEPTH:
        raise Place(path).error(TOO_DEEP)
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return [_with_sections(inner, path, depth + 1) for inner in value]
    if not isinstance(value, tuple):
        return Bare(json.dumps(value))  # true, false or null, for which `json` has no hook
    section = Section()
    for key, inner in value:
        if key in section:
            raise Place(path).error(f"{key!r} is repeated. Keep one.")
        section[key] = _with_sections(inner, path, depth + 1)
    return section
