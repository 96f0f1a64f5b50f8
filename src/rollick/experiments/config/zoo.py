"""RL Zoo's files, which hold one entry of settings for each environment."""

import re
import warnings
from pathlib import Path

from rollick.errors import ConfigError, suggest
from rollick.experiments.config.files import Section

REFUSED = {
    "callback": "a callback is code, so pass it to learn in Python",
    "vec_env_wrapper": "use env_wrapper, frame_stack and normalize",
    "monitor_kwargs": "episode statistics are always kept",
}
"""The Zoo's own keys that can't be honoured, each with the reason."""

ABSENT = ("ars", "crossq", "her", "qrdqn", "tqc")
"""The names of the Zoo's files for algorithms that Rollick lacks."""

_VERSION = re.compile(r"-v\d+$")


def has_entries(file: Section, wanted: str | None) -> bool:
    names = [name for name, value in file.items() if isinstance(value, Section)]
    return any(name in ("default", "atari", wanted) or _VERSION.search(name) for name in names)


def choose(file: Section, path: Path, env_id: str, is_atari: bool, asked: str | None) -> str:
    """The name of the entry to use, chosen as the Zoo does."""
    for name, value in file.items():
        if not isinstance(value, Section):
            raise ConfigError(
                f"{path}, line {file.lines[name]}: the file has an entry for each environment, and {name!r} stands "
                "outside them or is empty. Move it into one."
            )
    short = env_id.rpartition(":")[2]
    for name in [asked] if asked else [env_id, short, "atari" if is_atari else "default"]:
        if name in file:
            near = [other for other in file if _VERSION.sub("", other.lower()) == _VERSION.sub("", short.lower())]
            if near and not asked and name not in (env_id, short):
                message = f"{path} has no entry for {short}, so {name!r} is used. Did you mean --entry {near[0]}?"
                warnings.warn(message, stacklevel=2)
            return name
    raise ConfigError(f"{path} has no entry for {asked or short!r}. {suggest(asked or short, file)} --entry picks one.")
