"""One face for environments that are already batched: Gymnasium's, ALE's, EnvPool's and SB3's."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from rollick.envs.single import is_monitored, unpack_reset
from rollick.envs.source import batch_size, descends_from
from rollick.errors import BadValueError, ConfigError
from rollick.seeding import env_seed
from rollick.spaces.actions import ActionSpec
from rollick.spaces.tree import Array

Info = dict[str, Any]
Infos = Callable[[int], Info]
"""Gives one member's info. Most steps need nobody's, so none is unpacked in advance."""


def _member(infos: Any, i: int) -> Info:
    """Gymnasium keeps a dict of arrays, with `_key` saying which members have `key`."""
    if isinstance(infos, list):
        return dict(infos[i])
    present = {k: v for k, v in infos.items() if str(k)[:1] != "_" and (f"_{k}" not in infos or infos[f"_{k}"][i])}
    return {k: _member(v, i) if isinstance(v, dict) else v[i] if np.ndim(v) else v for k, v in present.items()}


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """The `action_masks` of the batch as a whole. Vector wrappers don't pass attributes on."""
    while not hasattr(env, "action_masks") and isinstance(env, gymnasium.vector.VectorWrapper):
        env = env.env
    return getattr(env, "action_masks", None)


class GymnasiumVector:
    def __init__(self, env: Any) -> None:
        self.env, self.size = env, batch_size(env)
        self._base = base = env.unwrapped
        self._is_envpool = descends_from(base, "EnvPoolMixin")
        self._of_envs = isinstance(base, gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv)
        if self._is_envpool and env is base:
            self.observation_space, self.action_space = env.observation_space, env.action_space
        else:
            self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        served = base.config["batch_size"] if self._is_envpool else getattr(base, "batch_size", 0)
        if served not in (0, self.size):
            raise ConfigError(f"The environment serves {served} of its {self.size} members a call. Unset batch_size.")
        # `metadata` can be shared with another instance, so the attribute is asked first.
        mode = getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode.NEXT_STEP if self._is_envpool or mode is None else AutoresetMode(mode)
        self._own_masks = _mask_method(env)
        self.has_mask_method = bool(
            self._own_masks or (self._of_envs and any(base.call("has_wrapper_attr", "action_masks")))
        )
        # Members in other processes can be asked only for attributes, and this one is the wrapper's own.
        self.monitored = is_monitored(env) or (self._of_envs and all(base.call("has_wrapper_attr", "_stats_key")))

    def reset(self, seed: int | None, only: Array | None = None) -> tuple[Any, Infos]:
        arguments: dict[str, Any] = {} if only is None else {"options": {"reset_mask": only.copy()}}
        if seed is not None and not self._is_envpool:  # EnvPool takes its seed when it is made
            arguments["seed"] = (
                [env_seed(seed, i) for i in range(self.size)] if self._of_envs else env_seed(seed, 0) >> 1
            )
        obs, infos = unpack_reset(self.env.reset(**arguments))
        return obs, lambda i: _member(infos, i)

    def step(self, spec: ActionSpec, actions: Sequence[Array]) -> tuple[Any, Any, Any, Any, Infos]:
        obs, reward, terminated, truncated, infos = self.env.step(spec.tree.nest(spec.clip(actions)))
        return obs, reward, terminated, truncated, lambda i: _member(infos, i)

    def ending(self, i: int, info: Info) -> tuple[Any, Info, Info]:
        """In same-step mode: the last observation and info of a member's episode, and the next one's first info."""
        if "final_obs" not in info:
            raise BadValueError("the episode ended in same-step mode, but info has no 'final_obs'")
        statistics = {"episode": info["episode"]} if "episode" in info else {}
        return info["final_obs"], info.get("final_info", {}) | statistics, info

    def masks(self) -> Sequence[Any]:
        return self._own_masks() if self._own_masks else self._base.call("action_masks")  # type: ignore[no-any-return]


def is_vec_monitored(env: Any) -> bool:
    """`is_monitored`, for an SB3 `VecEnv`."""
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import VecMonitor, is_vecenv_wrapped

    return is_vecenv_wrapped(env, VecMonitor) or all(env.env_is_wrapped(Monitor))


def vec_normalize_in(env: Any) -> Any:
    """SB3's `VecNormalize` among the wrappers of `env`, or None."""
    while descends_from(env, "VecEnvWrapper") and not descends_from(env, "VecNormalize"):
        env = env.venv
    return env if descends_from(env, "VecNormalize") else None


class Sb3Vector:
    mode = AutoresetMode.SAME_STEP

    def __init__(self, env: Any) -> None:
        self.env, self.size = env, batch_size(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.has_mask_method = bool(env.has_attr("action_masks"))
        self.monitored = is_vec_monitored(env)
        # Returns are of raw rewards, so under a VecNormalize this stands in for a missing Monitor.
        self._normaliser = None if self.monitored else vec_normalize_in(env)
        self._tally = np.zeros((self.size, 2))  # each running episode's return and length
        self.monitored |= self._normaliser is not None

    def reset(self, seed: int | None, only: Array | None = None) -> tuple[Any, Infos]:
        if seed is not None:
            self.env.seed(env_seed(seed, 0) >> 1)
        self._tally[:] = 0
        return self.env.reset(), self._first_info

    def step(self, spec: ActionSpec, actions: Sequence[Array]) -> tuple[Any, Any, Any, Any, Infos]:
        obs, reward, done, infos = self.env.step(spec.for_envs(actions))
        done = np.asarray(done, bool)
        if self._normaliser is not None:
            self._tally[:, 0] += self._normaliser.get_original_reward()
            self._tally[:, 1] += 1
            infos = list(infos)
            for i in np.flatnonzero(done):
                infos[i] = infos[i] | {"episode": {"r": float(self._tally[i, 0]), "l": int(self._tally[i, 1])}}
            self._tally[done] = 0
        truncated = done & [bool(info.get("TimeLimit.truncated")) for info in infos]
        return obs, reward, done & ~truncated, truncated, infos.__getitem__

    def ending(self, i: int, info: Info) -> tuple[Any, Info, Info]:
        if "terminal_observation" not in info:
            raise BadValueError("the episode ended, but info has no 'terminal_observation'")
        return info["terminal_observation"], info, self._first_info(i)

    def masks(self) -> Sequence[Any]:
        return self.env.env_method("action_masks")  # type: ignore[no-any-return]

    def _first_info(self, i: int) -> Info:
        return dict(self.env.unwrapped.reset_infos[i])


def adapt(env: Any) -> GymnasiumVector | Sb3Vector:
    return Sb3Vector(env) if descends_from(env, "VecEnv") else GymnasiumVector(env)
