"""RL Zoo's files, which hold one entry of settings for each environment."""

import re
import warnings
from pathlib import Path

from rollick import checks
from rollick.errors import ConfigError, suggest
from rollick.experiments.config.sections import Place, Section

REFUSED = {
    "callback": "a callback is code, so pass it to learn in Python",
    "vec_env_wrapper": "use env_wrapper, frame_stack and normalize",
    "monitor_kwargs": "episode statistics are always kept",
}
"""The Zoo's own keys that can't be honoured, each with the reason."""


def _is_online(name: str, value: object) -> None:
    if not checks.flag(name, value):
        raise ConfigError(f"{name} is off, but hindsight goals are always chosen as rows are drawn. Leave it out.")


UNUSED: dict[str, checks.Check] = {
    "optimize_memory_usage": checks.flag,  # each observation is always stored once
    "online_sampling": _is_online,
    "max_episode_length": checks.whole(),  # it only sized the first hindsight buffers of SB3
}
"""The Zoo's keys for off-policy algorithms that change no result here, each with its check."""

_VERSION = re.compile(r"-v\d+$")


def has_entries(file: Section, wanted: str | None) -> bool:
    """Whether a file is laid out like the Zoo's. `wanted` is an entry's name that needn't look like an id."""
    names = [name for name, value in file.items() if isinstance(value, Section)]
    return any(name in ("default", "atari", wanted) or _VERSION.search(name) for name in names)


def choose(file: Section, path: Path, env_id: str, is_atari: bool, asked: str | None) -> str:
    """The name of the entry to use: the one `asked` for, or else the one that the Zoo would choose for `env_id`."""
    for name, value in file.items():
        if not isinstance(value, Section):
            raise Place(path, file.lines.get(name)).error(
                f"the file has an entry for each environment, and {name!r} stands outside them or is empty. Move it "
                "into one."
            )
    short_id = env_id.rpartition(":")[2]  # without its module
    for name in [asked] if asked else [env_id, short_id]:
        if name in file:
            return name
    general = "atari" if is_atari else "default"
    if asked or general not in file:
        wanted = asked or short_id
        raise ConfigError(f"{path} has no entry for {wanted!r}. {suggest(wanted, file)} --entry picks one.")
    other_versions = [name for name in file if _unversioned(name) == _unversioned(short_id)]
    if other_versions:
        warnings.warn(
            f"{path} has no entry for {short_id}, so {general!r} is used. Did you mean --entry {other_versions[0]}?",
            stacklevel=2,
        )
    return general


def _unversioned(env_id: str) -> str:
    return _VERSION.sub("", env_id.lower())
