"""A YAML settings file, read by PyYAML."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import yaml
from yaml.composer import Composer
from yaml.reader import Reader, ReaderError

from rollick.errors import ConfigError
from rollick.experiments.config.sections import (
    MAX_DEPTH,
    MAX_VALUES,
    TOO_DEEP,
    Bare,
    Place,
    Section,
    not_utf8,
    plain_whitespace,
    quote_line,
)

# PyYAML's binding of libyaml is faster than its parser in Python, and takes tabs between values. Some builds lack it.
if TYPE_CHECKING or not yaml.__with_libyaml__:
    from yaml import SafeLoader
else:
    from yaml import CSafeLoader as SafeLoader

_STANDARD = "tag:yaml.org,2002:"
_STANDARD_TAGS = ("int", "float", "bool", "null", "str", "seq", "map", "merge", "python/tuple")
_BARE_TAG = "tag:rollick:bare"
_BEFORE_THOUSANDS = re.compile(r"[+-]?[0-9]{1,3}")
_THOUSANDS = re.compile(r"[0-9]{3}(\.[0-9]+)?")


def read_yaml(raw: bytes, path: Path) -> object:
    """The one document that a file's bytes hold, or None. Mappings are `Section`s, and unquoted scalars are `Bare`."""
    source = plain_whitespace(_decoded(raw, path).encode())
    loader = _SettingsLoader(source, path)
    try:
        return loader.only_document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        begun = f" ({error.context} in line {error.context_mark.line + 1})" if error.context_mark else ""
        message = f"this is not valid YAML: {quote_line(source, line)}: {error.problem}{begun}."
        raise Place(path, line).error(message) from None
    finally:
        loader.dispose()


def _decoded(raw: bytes, path: Path) -> str:
    """The text that PyYAML's reader makes of the bytes. That takes UTF-8 and UTF-16, and ends its text with a NUL."""
    try:
        text: str = Reader(raw).prefix(len(raw))
    except ReaderError as error:
        is_control_character = error.encoding == "unicode"
        if is_control_character and b"\0" not in raw:
            raise ConfigError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
        raise not_utf8(path, raw, error.position) from None
    return text.removeprefix("\N{BYTE ORDER MARK}").removesuffix("\0")


class _Anchored(NamedTuple):
    """A node with an anchor, and what an alias of it adds to a file: so many values, nested so many levels."""

    node: yaml.Node
    n_values: int
    n_levels: int


class _PythonComposer(Composer):
    """Puts PyYAML's composer in Python ahead of the one in C, which has no hooks and recurses without a limit."""


class _SettingsLoader(_PythonComposer, SafeLoader):
    """A safe loader that holds a file to the limits, keeps the lines of keys, and guesses no scalar's type."""

    # PyYAML's registries, without its defaults. They are filled below the class.
    yaml_constructors: ClassVar[dict[Any, Any]] = {}
    yaml_multi_constructors: ClassVar[dict[Any, Any]] = {}
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 (PyYAML's stubs don't make it a class variable)

    # Inherited methods, which PyYAML's stubs leave without types.
    check_data: Callable[[], bool]
    peek_event: Callable[[], Any]
    get_event: Callable[[], Any]

    def __init__(self, source: bytes, path: Path) -> None:
        SafeLoader.__init__(self, source)
        Composer.__init__(self)
        self._path = path
        self._anchored: dict[str, _Anchored] = {}  # only complete nodes, so that no value can hold itself
        self._n_values = 0
        self._depth = 0
        self._deepest = 0  # the greatest depth so far within the node that is being composed

    def only_document(self) -> object:
        """The file's one document that isn't empty, or None."""
        found = None
        while self.check_data():
            start = self.peek_event()
            document = self.get_data()
            if document and found:
                raise self._place(start).error("a second document starts here. Keep one a file.")
            found = found or document
        return found

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Compose the next node, within the limits. They hold here, before anything is built or expanded."""
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            return self._follow_alias(self.get_event())
        values_before = self._n_values
        deepest_outside = self._deepest
        self._deepest = 0
        self._count(event, n_values=1, n_levels=0)

        self.anchors.clear()  # YAML lets an anchor's name be used again, which the composer would refuse
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1

        if event.anchor:
            self._anchored[event.anchor] = _Anchored(node, self._n_values - values_before, self._deepest - self._depth)
        self._deepest = max(self._deepest, deepest_outside)
        return node

    def construct_value(self, node: yaml.Node) -> object:
        """The value of a node with an allowed tag. Only `!!str` and `!!python/tuple` decide a type."""
        if isinstance(node, yaml.MappingNode):
            for (_, value), (next_key, next_value) in itertools.pairwise(node.value):
                if next_value.value == "":
                    self._refuse_split_number(value, next_key)
            return self._construct_section(node)
        if isinstance(node, yaml.SequenceNode):
            for item, next_item in itertools.pairwise(node.value):
                if isinstance(next_item.value, str) and next_item.value.startswith("0"):  # [64,128] is two numbers
                    self._refuse_split_number(item, next_item)
            items = self.construct_sequence(node)
            return tuple(items) if node.tag == _STANDARD + "python/tuple" else items
        return node.value if node.tag == _STANDARD + "str" else Bare(node.value)

    def refuse_tag(self, node: yaml.Node) -> object:
        """The constructor for every tag that isn't allowed."""
        tag = node.tag.removeprefix(_STANDARD)
        raise self._place(node).error(f"the tag {tag!r} is not read, since a settings file runs no code.")

    def _refuse_split_number(self, left: yaml.Node, right: yaml.Node) -> None:
        """Refuse two scalars that are one number with a thousands mark, at which YAML splits [1,024] or {n: 1,500}."""
        if not (left.tag == right.tag == _BARE_TAG and left.end_mark and right.start_mark):
            return
        has_only_comma_between = left.end_mark.index + 1 == right.start_mark.index
        if has_only_comma_between and _BEFORE_THOUSANDS.fullmatch(left.value) and _THOUSANDS.fullmatch(right.value):
            raise self._place(left).error(
                f"{left.value},{right.value} would be read as two values. For one number, leave the comma out. For "
                "two, put a space after it."
            )

    def _follow_alias(self, alias: yaml.AliasEvent) -> yaml.Node:
        anchored = self._anchored.get(str(alias.anchor))
        if anchored is None:
            raise self._place(alias).error(f"the alias *{alias.anchor} refers to no anchor that is complete before it.")
        self._count(alias, anchored.n_values, anchored.n_levels)
        return anchored.node

    def _count(self, event: yaml.Event, n_values: int, n_levels: int) -> None:
        """Add values that reach `n_levels` below the present depth, and refuse the file if that breaks a limit."""
        self._n_values += n_values
        self._deepest = max(self._deepest, self._depth + n_levels)
        if self._deepest > MAX_DEPTH:
            raise self._place(event).error(TOO_DEEP)
        if self._n_values > MAX_VALUES:
            raise self._place(event).error(f"with its aliases spelt out, the file has over {MAX_VALUES:,} values.")

    def _construct_section(self, node: yaml.MappingNode) -> Section:
        """A mapping's own keys, and then those that `<<` merges in, where the first of each name wins."""
        section = Section()
        merged: list[Section] = []
        for key_node, value_node in node.value:
            key = self.construct_object(key_node)
            value = self.construct_object(value_node)
            place = self._place(key_node)
            if not isinstance(key, str):
                raise place.error("a key must be a name.")
            if key in section:
                raise place.error(f"{key!r} is repeated. It stands in line {section.lines[key]} too. Keep one.")
            if key == "<<":
                others = value if isinstance(value, list) else [value]
                if not all(isinstance(other, Section) for other in others):
                    raise place.error("`<<` takes the alias of a mapping, as in `<<: *defaults`.")
                merged += others
            else:
                section[key] = value
                section.lines[key] = key_node.start_mark.line + 1
        for other in merged:
            for key, value in other.items():
                section.setdefault(key, value)
                section.lines.setdefault(key, other.lines[key])
        return section

    def _place(self, item: yaml.Node | yaml.Event) -> Place:
        return Place(self._path, item.start_mark.line + 1 if item.start_mark else None)


_SettingsLoader.add_implicit_resolver(_BARE_TAG, re.compile(""), first=None)  # which matches every unquoted scalar
_SettingsLoader.add_constructor(_BARE_TAG, _SettingsLoader.construct_value)
for _name in _STANDARD_TAGS:
    _SettingsLoader.add_constructor(_STANDARD + _name, _SettingsLoader.construct_value)
_SettingsLoader.add_constructor(None, _SettingsLoader.refuse_tag)
