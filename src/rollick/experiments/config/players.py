"""The key `players` of a settings file, which is the option `--players` too."""

import re
from collections.abc import Iterable, Mapping

from rollick import checks
from rollick.errors import ConfigError

SELF = "self"
"""Stands for the model that is trained or evaluated."""
LEARN = "learn"
"""Stands for a further model that learns, with the same algorithm and settings."""
RANDOM = "random"
WORDS = (SELF, LEARN, RANDOM)
"""The players that aren't paths."""

_COMMA_BEFORE_NAME = re.compile(r",(?=[^,=/]+=)")  # a path may have a comma too


def checked_players(value: object) -> dict[str, str]:
    """A mapping from the names of agents or teams to one of the `WORDS` or a path, as plain text."""
    if not isinstance(value, Mapping) or not all(isinstance(player, str) and player for player in value.values()):
        raise checks.refuse("players", value, f"a mapping from agents to one of {list(WORDS)} or a saved agent's path")
    return {str(name): str(player) for name, player in value.items()}


def parse_players(options: Iterable[str]) -> dict[str, str]:
    """The mapping that the values of `--players` give. Each is AGENT=PLAYER, or several of those with commas."""
    players: dict[str, str] = {}
    for option in options:
        for entry in _COMMA_BEFORE_NAME.split(option):
            name, _, player = entry.partition("=")
            if not (name and player):
                raise ConfigError(f"--players takes AGENT=PLAYER, as in `--players player_2=random`, not {entry!r}.")
            if name in players:
                raise ConfigError(f"--players names {name!r} twice. Keep one.")
            players[name] = player
    return players
