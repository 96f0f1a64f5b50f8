"""Players that don't learn: saved agents, policies, functions and "random"."""

import hashlib
import os
from collections.abc import Mapping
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
    """The model that is saved at a path, or for a dict by agent those of its paths. All else comes back as it is."""
    if isinstance(player, Mapping):
        paths = {os.fspath(own) for own in player.values() if _is_path(own)}
        models = {path: _saved_at(path) for path in sorted(paths)}
        return {agent: models[os.fspath(own)] if _is_path(own) else own for agent, own in player.items()}
    return _saved_at(player) if _is_path(player) else player


def _saved_at(player: str | os.PathLike[str]) -> Any:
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
