"""Players that don't learn: saved agents, policies, functions and "random"."""

import hashlib
import os
from pathlib import Path
from typing import Any

from rollick.errors import ConfigError
from rollick.files.archive import locate
from rollick.files.codec import describe
from rollick.networks.policy import Policy
from rollick.persistence.agents import load_agent
from rollick.selfplay.pool import frozen


def _is_path(player: object) -> bool:
    return isinstance(player, str | os.PathLike) and player != "random"


def opened(player: Any) -> Any:
    """The model that is saved at a path. Any other player comes back as it is."""
    if not _is_path(player):
        return player
    if not locate(Path(player)).exists():
        raise ConfigError(f"The player {os.fspath(player)!r} is neither 'random' nor the path of a saved agent.")
    return load_agent(None, player, env=None, overrides={})


def fixed_opponent(player: Any) -> Any:
    """A player that stays as it is throughout a run: a path or a policy becomes a frozen copy of that policy."""
    if _is_path(player):
        player = opened(player).policy
    if isinstance(player, Policy):
        return frozen(player)
    return player


def describe_opponent(player: object) -> str:
    """What `fixed_opponent` returned, in words that a checkpoint can compare."""
    if isinstance(player, Policy):
        digest = hashlib.sha256(b"".join(array.tobytes() for array in player.copy_of_weights().values()))
        return f"the frozen policy {digest.hexdigest()[:8]}"
    if isinstance(player, str):
        return player
    return f"the function {describe(player)}"
