"""The checks of a sampler's arguments. A model's settings of the same names share them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from rollick import checks
from rollick.envs.driver import fallback_by_agent
from rollick.envs.source import Factory
from rollick.errors import ConfigError
from rollick.machine import require_memory
from rollick.sampling.actor_set import require_agents
from rollick.sampling.backends.registry import BACKENDS
from rollick.sampling.backends.remote import RemoteBackend
from rollick.spaces.groups import AgentGroups

ACTION_LOG_LIMIT = 100_000
"""The default of `action_log_limit`, in steps."""

_LEAST_BYTES_PER_ENV = 4096  # an environment, its generator and its log of actions take more

check_backend = checks.one_of("auto", *BACKENDS)
check_inference = checks.one_of("auto", "local", "central")


def check_compile_env(name: str, value: object) -> bool | Literal["auto"]:
    """The check of `compile_env`."""
    if isinstance(value, str) and value == "auto":
        return "auto"
    if not isinstance(value, bool | np.bool_):
        raise checks.refuse(name, value, "True, False or 'auto'")
    return bool(value)


def check_placement(backend: str, needs_processes: Mapping[str, Any], ray_options: Mapping[str, Any]) -> None:
    """Raise a `ConfigError` for arguments that the named backend can't honour.

    `needs_processes` has the values, by name, of the arguments that work only with workers in other processes.
    """
    if backend in BACKENDS and not issubclass(BACKENDS[backend], RemoteBackend):
        for name, value in needs_processes.items():
            if value:
                raise ConfigError(f"{name}={value} needs backend='process' or 'ray', and can't work with {backend!r}.")
    if ray_options and backend != "ray":
        raise ConfigError("ray_options has an effect only with backend='ray'. Leave it out.")


def check_room_for_envs(n_envs: int) -> None:
    """Raise a `ConfigError` if so many environments can't fit into memory, however small they are."""
    require_memory(n_envs * _LEAST_BYTES_PER_ENV, f"n_envs={n_envs:,}", "Lower n_envs")


def check_enough_envs(n_workers: int | None, factories: Sequence[Factory]) -> None:
    """Raise a `ConfigError` if some worker would be left without an environment."""
    if n_workers is not None and n_workers > len(factories):
        raise ConfigError(
            f"n_workers={n_workers}, but there are only {len(factories)} to share out (a batched environment "
            "counts as one). Use fewer workers or more environments."
        )


def check_fallback_action(fallback_action: Any, agent_groups: AgentGroups) -> None:
    """Raise a `ConfigError` if `fallback_action` names an unknown agent, or if there is no mask to need it."""
    if fallback_by_agent(fallback_action, agent_groups.agents):
        require_agents(agent_groups, list(fallback_action), "fallback_action")
    if fallback_action is not None and not any(spec.masked for spec in agent_groups.groups):
        raise ConfigError("fallback_action is given, but the environment has no action mask. Leave it out.")


def check_central_state(central_state: bool, agent_groups: AgentGroups) -> None:
    """Raise a `ConfigError` if a central state is asked of an environment that is no game."""
    if central_state and not agent_groups.is_game:
        raise ConfigError(
            "A central critic and its central_state are for a PettingZoo game, and this environment has one agent. "
            "Put what only the critic should see into a Dict observation, and name it in critic_only_keys."
        )


def restart_limit(max_restarts: int | None, backend: str) -> float:
    """How many lost workers are replaced: `max_restarts` if it is given, and else the named backend's default."""
    if max_restarts is not None:
        return max_restarts
    return BACKENDS[backend].default_max_restarts if backend in BACKENDS else 0
