"""One interface for environments that are already batched: Gymnasium's, ALE's, EnvPool's and SB3's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from rollick.envs.recorder import unpack_reset
from rollick.envs.single import is_monitored
from rollick.envs.source import batch_size, descends_from
from rollick.errors import BadValueError, ConfigError
from rollick.seeding import env_seed
from rollick.spaces.actions import ActionSpec
from rollick.spaces.tree import Array, Space

Info = dict[str, Any]
Infos = Callable[[int], Info]
"""A function from a member's index to its info. Most steps need nobody's, so none is unpacked in advance."""


class Vector(ABC):
    """A batched environment, whose members all step at once.

    Attributes:
        size: The number of members.
        observation_space, action_space: The spaces of one member.
        mode: When a member whose episode has ended is reset.
        has_mask_method: Whether `masks` may be called.
        monitored: Whether the last info of an episode reports its statistics under "episode".
    """

    size: int
    observation_space: Space
    action_space: Space
    mode: AutoresetMode
    has_mask_method: bool
    monitored: bool

    @abstractmethod
    def reset(self, seed: int | None, only: Array | None = None) -> tuple[Any, Infos]:
        """Reset all members, and return their observations and infos. `seed` is the run's.

        Where autoreset is disabled, `only` `[size]` flags the members to reset.
        """

    @abstractmethod
    def step(self, spec: ActionSpec, actions: Sequence[Array]) -> tuple[Any, Any, Any, Any, Infos]:
        """Step with the leaves of stored actions. Returns observations, rewards, terminated, truncated and infos."""

    @abstractmethod
    def ending(self, i: int, info: Info) -> tuple[Any, Info, Info]:
        """In same-step mode: the last observation and info of a member's episode, and the next one's first info."""

    @abstractmethod
    def masks(self) -> Sequence[Any]:
        """What each member's `action_masks()` returns."""


def _member_info(infos: Any, i: int) -> Info:
    """Member `i`'s info. Gymnasium keeps a dict of arrays, with `_key` saying which members have `key`."""
    if isinstance(infos, list):
        return dict(infos[i])
    info = {}
    for key, values in infos.items():
        if str(key)[:1] == "_":
            continue
        if f"_{key}" in infos and not infos[f"_{key}"][i]:
            continue
        if isinstance(values, dict):
            info[key] = _member_info(values, i)
        elif np.ndim(values):
            info[key] = values[i]
        else:
            info[key] = values
    return info


def _mask_method(env: Any) -> Callable[[], Sequence[Any]] | None:
    """The `action_masks` of the batch as a whole, if it has one. Vector wrappers don't pass attributes on."""
    while not hasattr(env, "action_masks") and isinstance(env, gymnasium.vector.VectorWrapper):
        env = env.env
    return getattr(env, "action_masks", None)


class GymnasiumVector(Vector):
    """A batched environment with Gymnasium's interface: its own, ALE's or EnvPool's."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.size = batch_size(env)
        base = self._base = env.unwrapped
        self._is_envpool = descends_from(base, "EnvPoolMixin")
        # Whether each member is an environment of its own, which can be seeded and called.
        self._has_envs = isinstance(base, gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv)

        if self._is_envpool and env is base:
            self.observation_space = env.observation_space
            self.action_space = env.action_space
        else:
            self.observation_space = env.single_observation_space
            self.action_space = env.single_action_space

        served = base.config["batch_size"] if self._is_envpool else getattr(base, "batch_size", 0)
        if served not in (0, self.size):
            raise ConfigError(f"The environment serves {served} of its {self.size} members a call. Unset batch_size.")

        # `metadata` can be shared with another instance, so the attribute is asked first.
        mode = getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if self._is_envpool or mode is None:
            mode = AutoresetMode.NEXT_STEP
        self.mode = AutoresetMode(mode)

        self._batch_masks = _mask_method(env)
        self.has_mask_method = bool(self._batch_masks) or any(self._members_have("action_masks"))
        # Members in other processes can be asked only for attributes, and this one is the statistics wrapper's own.
        self.monitored = is_monitored(env) or all(self._members_have("_stats_key"))

    def _members_have(self, attribute: str) -> Sequence[bool]:
        """For each member, whether it or one of its wrappers has an attribute. False where members can't be asked."""
        if not self._has_envs:
            return [False] * self.size
        answers: Sequence[bool] = self._base.call("has_wrapper_attr", attribute)
        return answers

    def reset(self, seed: int | None, only: Array | None = None) -> tuple[Any, Infos]:
        arguments: dict[str, Any] = {}
        if only is not None:
            arguments["options"] = {"reset_mask": only.copy()}
        if seed is not None and not self._is_envpool:  # EnvPool takes its seed when it is made
            if self._has_envs:
                arguments["seed"] = [env_seed(seed, i) for i in range(self.size)]
            else:
                arguments["seed"] = _batch_seed(seed)
        obs, infos = unpack_reset(self.env.reset(**arguments))
        return obs, lambda i: _member_info(infos, i)

    def step(self, spec: ActionSpec, actions: Sequence[Array]) -> tuple[Any, Any, Any, Any, Infos]:
        obs, reward, terminated, truncated, infos = self.env.step(spec.tree.nest(spec.clip(actions)))
        return obs, reward, terminated, truncated, lambda i: _member_info(infos, i)

    def ending(self, i: int, info: Info) -> tuple[Any, Info, Info]:
        if "final_obs" not in info:
            raise BadValueError("the episode ended in same-step mode, but info has no 'final_obs'")
        statistics = {"episode": info["episode"]} if "episode" in info else {}
        return info["final_obs"], info.get("final_info", {}) | statistics, info

    def masks(self) -> Sequence[Any]:
        if self._batch_masks:
            return self._batch_masks()
        masks: Sequence[Any] = self._base.call("action_masks")
        return masks


def _batch_seed(seed: int) -> int:
    """One seed for a whole batch. It has 30 bits, so that 31 still hold it with a member's index added."""
    return env_seed(seed, 0) >> 1


def is_vec_monitored(env: Any) -> bool:
    """Whether a wrapper of an SB3 `VecEnv`, or one of each member, reports statistics in `info["episode"]`."""
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import VecMonitor, is_vecenv_wrapped

    return is_vecenv_wrapped(env, VecMonitor) or all(env.env_is_wrapped(Monitor))


def vec_normalize_in(env: Any) -> Any:
    """SB3's `VecNormalize` among the wrappers of `env`, or None."""
    while descends_from(env, "VecEnvWrapper") and not descends_from(env, "VecNormalize"):
        env = env.venv
    return env if descends_from(env, "VecNormalize") else None


class Sb3Vector(Vector):
    """An SB3 `VecEnv`."""

    mode = AutoresetMode.SAME_STEP

    def __init__(self, env: Any) -> None:
        self.env = env
        self.size = batch_size(env)
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.has_mask_method = bool(env.has_attr("action_masks"))
        # Returns are of raw rewards, so under a VecNormalize this class stands in for a missing Monitor.
        has_monitor = is_vec_monitored(env)
        self._normaliser = None if has_monitor else vec_normalize_in(env)
        self.monitored = has_monitor or self._normaliser is not None
        self._returns = np.zeros(self.size)  # of the running episodes
        self._lengths = np.zeros(self.size, np.int64)

    def reset(self, seed: int | None, only: Array | None = None) -> tuple[Any, Infos]:
        if seed is not None:
            self.env.seed(_batch_seed(seed))
        self._returns[:] = 0
        self._lengths[:] = 0
        return self.env.reset(), self._first_info

    def step(self, spec: ActionSpec, actions: Sequence[Array]) -> tuple[Any, Any, Any, Any, Infos]:
        obs, reward, done, infos = self.env.step(spec.for_envs(actions))
        done = np.asarray(done, bool)
        if self._normaliser is not None:
            self._returns += self._normaliser.get_original_reward()
            self._lengths += 1
            infos = list(infos)
            for i in np.flatnonzero(done):
                infos[i] = infos[i] | {"episode": {"r": float(self._returns[i]), "l": int(self._lengths[i])}}
                self._returns[i] = 0
                self._lengths[i] = 0
        truncated = done & [bool(info.get("TimeLimit.truncated")) for info in infos]
        terminated = done & ~truncated
        return obs, reward, terminated, truncated, infos.__getitem__

    def ending(self, i: int, info: Info) -> tuple[Any, Info, Info]:
        if "terminal_observation" not in info:
            raise BadValueError("the episode ended, but info has no 'terminal_observation'")
        return info["terminal_observation"], info, self._first_info(i)

    def masks(self) -> Sequence[Any]:
        masks: Sequence[Any] = self.env.env_method("action_masks")
        return masks

    def _first_info(self, i: int) -> Info:
        """The info of member `i`'s latest reset."""
        return dict(self.env.unwrapped.reset_infos[i])


def adapt(env: object) -> Vector:
    """The `Vector` over a batched environment of any kind."""
    return Sb3Vector(env) if descends_from(env, "VecEnv") else GymnasiumVector(env)
