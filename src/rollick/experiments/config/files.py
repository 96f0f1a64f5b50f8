"""Reading a settings file: which library gets its bytes."""

import codecs
import re
from pathlib import Path

from rollick.errors import ConfigError
from rollick.experiments.config.json_reader import is_json, read_json
from rollick.experiments.config.sections import MAX_BYTES, MAX_DEPTH, MAX_VALUES, Bare, Place, Section
from rollick.experiments.config.toml_reader import read_toml
from rollick.experiments.config.yaml_reader import read_yaml

__all__ = ["MAX_BYTES", "MAX_DEPTH", "MAX_VALUES", "Bare", "Section", "read"]

# People put YAML into files named .json. For one that isn't valid JSON, this decides whose errors it gets.
_SIGN_OF_YAML = re.compile(
    rb"""
      \A (?! (\xef\xbb\xbf)? \s*+ \{ \s*+ " )      # a start other than {"
    | \# | << | \xc2\xa0                           # a comment, a merge key, a no-break space
    | \\[xU]                                       # an escape that only YAML has
    | [\r\n] ([^"\r\n]*+ " [^"\r\n]*+ ")*+         # a string that ends on a later line
      [^"\r\n]*+ " [^"\r\n]*+ ([\r\n] | \Z)
    | , \s*+ []}]                                  # a trailing comma
    | [{[,] \s*+ (?! true\b | false\b | null\b )   # a key or an item without double quotes: [1, episode]
      ['A-Za-z_] [\w'.-]*+ \s*+ []:,]
    | ": \s*+ (?! ["[{] | (true | false | null     # a value that JSON lacks: True, ppo, 1_000
      | -? (0 | [1-9]\d*) (\.\d+)? ([eE][+-]?\d+)?) \s*+ [,}"] )
    """,
    re.VERBOSE,
)
_MERGE_KEY = b'"<<":'  # valid JSON, but only YAML gives it a meaning


def read(path: Path) -> Section:
    """The mapping at the top of a settings file, or a `ConfigError` that names the file.

    A name that ends in .toml means TOML. Otherwise valid JSON is JSON, since PyYAML misreads some of its strings. So is
    a file named .json that shows no sign of YAML. Every other file is YAML.
    """
    raw = _as_utf8(_read_bytes(path))
    suffix = path.suffix.lower()
    if suffix == ".toml":
        found = read_toml(raw, path)
    elif (is_json(raw) and _MERGE_KEY not in raw) or (suffix == ".json" and not _SIGN_OF_YAML.search(raw)):
        found = read_json(raw, path)
    else:
        found = read_yaml(raw, path)
    if not isinstance(found, Section) or not found:
        raise ConfigError(
            f"{path} holds no settings. Write one a line, as in `gamma: 0.9`, or `gamma = 0.9` in a .toml file."
        )
    _refuse_replacements(found, Place(path))
    return found


def _as_utf8(raw: bytes) -> bytes:
    """The file in UTF-8. A BOM may say that it is UTF-16, and bytes of any other encoding become U+FFFD."""
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return raw.decode("utf-16" if is_utf16 else "utf-8", errors="replace").encode()


def _refuse_replacements(value: object, place: Place) -> None:
    """Refuse U+FFFD in any key or value, so that bytes of another encoding pass only in comments."""
    if isinstance(value, Section):
        for key, inner in value.items():
            _refuse_replacements([key, inner], Place(place.path, value.lines.get(key)))
    elif isinstance(value, list | tuple):
        for inner in value:
            _refuse_replacements(inner, place)
    elif isinstance(value, str) and "\N{REPLACEMENT CHARACTER}" in value:
        raise place.error("this is not UTF-8. Save the file as UTF-8.")


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"The settings file {path} can't be read: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path} is over 1 MB, which no settings file is. Check the path.")
    return raw
