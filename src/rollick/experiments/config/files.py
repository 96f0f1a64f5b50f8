"""A YAML, JSON or TOML file as nested values that know their lines."""

import codecs
import datetime
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rollick.errors import ConfigError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1_000_000, 20, 100_000


class Bare(str):
    """Text that stood without quotes, and so may be a number. YAML's own guess would make "-3:0" one, and not 3e-4."""


class Section(dict[str, Any]):
    """A mapping, with the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}


def read(path: Path) -> Section:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"The settings file {path} can't be read: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path} is over 1 MB, which no settings file is. Check the path.")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Bytes of another encoding do no harm in a comment. Anywhere else, their replacement is refused.
    text = raw.decode("utf-16" if wide else "utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise ConfigError(f"{path} is not text. Give a YAML or TOML file, saved as UTF-8.")
    # Text that is copied from a web page has no-break spaces. Within quotes they may be meant.
    text = re.sub(r"(?m)^[^\n\"']+", lambda unquoted: unquoted[0].replace("\xa0", " "), text)
    found = _toml(text, path) if path.suffix.lower() == ".toml" else _Yaml(text, path).document()
    if not isinstance(found, Section) or not found:
        raise ConfigError(
            f"{path} holds no settings. Write one a line, as in `gamma: 0.9`, or `gamma = 0.9` in a .toml file."
        )
    return found


def _fault(path: Path, line: int, message: str) -> ConfigError:
    return ConfigError(f"{path}, line {line}: {message}")


_TOO_DEEP = f"values are nested over {MAX_DEPTH} deep, which no setting needs."
_NOT_UTF8 = "this is not UTF-8. Save the file as UTF-8."
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = ("int", "float", "bool", "null", "str", "seq", "map", "merge", "python/tuple")


class _Yaml:
    """Builds values from the parser's events, so that limits hold before anything is expanded."""

    def __init__(self, text: str, path: Path) -> None:
        self._text, self._path, self._count = text, path, 0
        self._events: Iterator[Any] = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # the value, how many it holds, and how deep
        self._deepest = 0

    def document(self) -> Any:
        found = None
        try:
            for event in self._events:
                if isinstance(event, yaml.DocumentStartEvent) and (value := self._value(next(self._events), 0)):
                    if found is not None:
                        raise self._fault(event, "a second document starts here. Keep one a file.")
                    found = value
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            begun = f" ({error.context} in line {error.context_mark.line + 1})" if error.context_mark else ""
            shown = "".join(self._text.split("\n")[line - 1 : line]).strip()
            raise _fault(self._path, line, f"this is not valid YAML: {shown!r:.80}: {error.problem}{begun}.") from None
        except yaml.YAMLError as error:
            raise ConfigError(f"{self._path} is not valid YAML: {str(error).splitlines()[0]}.") from None
        return found

    def _fault(self, event: Any, message: str) -> ConfigError:
        return _fault(self._path, event.start_mark.line + 1, message)

    def _admit(self, event: Any, count: int, depth: int) -> None:
        self._count, self._deepest = self._count + count, max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._fault(event, _TOO_DEEP)
        if self._count > MAX_VALUES:
            raise self._fault(event, f"with its aliases spelt out, the file has over {MAX_VALUES:,} values.")

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._fault(event, f"the alias *{event.anchor} refers to no anchor that is complete before it.")
            value, count, height = self._anchors[str(event.anchor)]
            self._admit(event, count, depth + height)
            return value
        before, deepest, self._deepest = self._count, self._deepest, 0
        self._admit(event, 1, depth)
        tag = (event.tag or "").removeprefix(_TAG)
        if tag and tag not in _PLAIN_TAGS:
            raise self._fault(event, f"the tag {tag!r} is not read, since a settings file runs no code.")
        if isinstance(event, yaml.ScalarEvent):
            if "\ufffd" in event.value:
                raise self._fault(event, _NOT_UTF8)
            value = event.value if tag == "str" or (event.style and not tag) else Bare(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(inner, depth + 1) for inner in self._members()]
            value = tuple(value) if tag == "python/tuple" else value
        else:
            value = self._mapping(depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return value

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> Section:
        own, merged = Section(), []
        for event in self._members():
            key, value = self._value(event, depth + 1), self._value(next(self._events), depth + 1)
            if not isinstance(key, str):
                raise self._fault(event, "a key must be a name.")
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(other, Section) for other in merged):
                    raise self._fault(event, "`<<` takes the alias of a mapping, as in `<<: *defaults`.")
            elif key in own:
                raise self._fault(event, f"{key!r} is repeated. It stands in line {own.lines[key]} too. Keep one.")
            else:
                own[key], own.lines[key] = value, event.start_mark.line + 1
        for other in merged:
            for key in [key for key in other if key not in own]:
                own[key], own.lines[key] = other[key], other.lines[key]
        return own


_TOML_TOKEN = re.compile(
    r'''(?P<text>"""(?:[^\\]|\\.)*?(?:"{3,5}|\Z)|"(?:[^"\\\n]|\\.)*"?|'{3}.*?(?:'{3,5}|\Z)|'[^'\n]*'?)|(?P<note>\#[^\n]*)'''
    r"|(?P<word>[\w-]+)|(?P<sign>[][{}.,=\n])",
    re.DOTALL,
)


def _toml(text: str, path: Path) -> Any:
    """tomllib knows no lines and no limits, and only small letters in booleans, so a first pass adds those."""
    mentions: dict[str, list[int]] = {}  # the lines where each name stands as a key
    line, depth, dots, in_header, last, names = 1, 0, 0, False, "\n", list[str]()

    def visit(match: re.Match[str]) -> str:
        nonlocal line, depth, dots, in_header, last
        token = match[0]
        if match["note"]:
            return token
        if "\ufffd" in token:
            raise _fault(path, line, _NOT_UTF8)
        if match["sign"] is None:
            names.append(token.strip("\"'"))
            if last in "=[," and not in_header and token.lower() in ("true", "false"):
                token = token.lower()
        elif token != ".":
            for name in names if token == "=" or in_header else ():
                mentions.setdefault(name, []).append(line)
            names.clear()
            in_header = token == "[" and (in_header or (depth == 0 and last == "\n"))
            depth, dots = depth + (token in "[{") - (token in "]}"), 0
        dots += token == "."
        if depth + dots > MAX_DEPTH:
            raise _fault(path, line, _TOO_DEEP)
        line += token.count("\n")
        last = last if token == "\n" and depth else token if match["sign"] else "word"
        return token

    try:
        found = tomllib.loads(_TOML_TOKEN.sub(visit, text))
    except ConfigError:
        raise
    except ValueError as error:
        place = re.search(r" \(at (?:line (\d+).*|end of document)\)", str(error))
        lines = text.split("\n")
        at = int(place[1]) if place and place[1] else len(lines)
        reason = str(error)[: place.start() if place else None]
        problem = "a key is repeated" if re.search("overwrite|twice|Duplicate", reason) else "this is not valid TOML"
        raise _fault(path, at, f"{problem}: {lines[at - 1].strip()!r:.80}. {reason}.") from None

    def lined(value: Any, first: int) -> Any:
        if isinstance(value, list):
            return [lined(inner, first) for inner in value]
        if isinstance(value, datetime.date | datetime.time):
            raise _fault(path, first, f"{value} is a date or a time, which no setting takes. Put text in quotes.")
        if not isinstance(value, dict):
            return value
        section = Section()
        for key, inner in value.items():
            section.lines[key] = first = next((at for at in mentions.get(key, ()) if at >= first), first)
            section[key] = lined(inner, first)
        return section

    return lined(found, 1)
