"""One interface for environments that are already batched: Gymnasium's, ALE's, EnvPool's and SB3's."""

import bisect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from rollick.envs.single import is_monitored
from rollick.envs.source import batch_size, descends_from
from rollick.errors import BadValueError, ConfigError
from rollick.seeding import env_seed
from rollick.spaces.actions import ActionSpec
from rollick.spaces.spec import MASK_KEY
from rollick.spaces.tree import Array, Space

Info = dict[str, Any]
Infos = Callable[[int], Info]
"""A function from a member's index to its info. Most steps need nobody's, so none is unpacked in advance."""

# Where a same-step environment puts an episode's last observation, by Gymnasium 1, Gymnasium 0.29 and SB3.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")

# The arrays in which Gymnasium's vector wrappers keep something of each member's running episode.
_EPISODE_ARRAYS = {
    "RecordEpisodeStatistics": ("episode_returns", "episode_lengths", "episode_start_times"),
    "NormalizeReward": ("accumulated_reward",),
}

_DECLARE_SAME_STEP = (
    "If it resets a member in the step that ends its episode, give its class "
    "`metadata = {'autoreset_mode': gymnasium.vector.AutoresetMode.SAME_STEP}`, and put the last observation in "
    "info['final_obs']"
)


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

    def require_not_reset(self, info: Info) -> None:  # noqa: B027 (only a kind that has this mode checks)
        """In next-step mode: raise a `BadValueError` if an episode's last `info` shows that the next has begun."""

    def require_reset(self, i: int, reward: float, ended: bool, info: Info) -> None:  # noqa: B027
        """In next-step mode: raise a `BadValueError` if a call that should only have reset a member was a step."""


def _by_member(infos: object, size: int) -> Infos:
    """The infos of a batch of `size` members, which are Gymnasium's dict of arrays or a list of dicts."""
    if isinstance(infos, Mapping):
        return lambda i: _member_info(infos, i)
    if isinstance(infos, list | tuple) and len(infos) == size:
        return lambda i: dict(infos[i])
    raise BadValueError(f"the infos must be a dict of arrays or a list of {size} dicts, but are {infos!r:.80}")


def _member_info(infos: Mapping[Any, Any], i: int) -> Info:
    """Member `i`'s info. Gymnasium keeps a dict of arrays, with `_key` saying which members have `key`."""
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


def _unpack(result: object, method: str, *items: str) -> Sequence[Any]:
    """What a `method` returned, which must be these items."""
    if not isinstance(result, tuple | list) or len(result) != len(items):
        raise BadValueError(f"{method}() must return ({', '.join(items)}), but returned {result!r:.80}")
    return result


def _unpack_reset(result: object, size: int) -> tuple[Any, Infos]:
    """What `reset` returned, in Gymnasium's form, for a batch of `size` members."""
    obs, infos = _unpack(result, "reset", "observation", "info")
    return obs, _by_member(infos, size)


def unpack_batch_step(result: object, size: int) -> tuple[Any, Any, Any, Any, Infos]:
    """What `step` returned, in Gymnasium's form, for a batch of `size` members."""
    items = _unpack(result, "step", "observation", "reward", "terminated", "truncated", "info")
    obs, reward, terminated, truncated, infos = items
    return obs, reward, terminated, truncated, _by_member(infos, size)


def _wrappers(env: Any) -> Iterator[Any]:
    """Gymnasium's vector wrappers around an environment, from the outermost in."""
    while isinstance(env, gymnasium.vector.VectorWrapper):
        yield env
        env = env.env


def _is_from(value: object, package: str) -> bool:
    """Whether the very class of `value` is one of a package's."""
    return type(value).__module__.partition(".")[0] == package


def _may_add_reward(wrapper: object) -> bool:
    """Whether a vector wrapper may turn a reward of 0 into another."""
    return isinstance(wrapper, gymnasium.vector.VectorRewardWrapper) or not _is_from(wrapper, "gymnasium")


@contextmanager
def _keeping_episodes(env: Any, members: Array) -> Iterator[None]:
    """Have Gymnasium's vector wrappers keep the running episodes of the flagged members through a reset of the others.

    They start afresh for all members: the batch takes "reset_mask" out of the options before they look for it.
    """
    kept = [
        (wrapper, name, getattr(wrapper, name)[members])
        for wrapper in _wrappers(env)
        for kind, names in _EPISODE_ARRAYS.items()
        if descends_from(wrapper, kind)
        for name in names
        if isinstance(getattr(wrapper, name, None), np.ndarray)
    ]
    yield
    for wrapper, name, values in kept:
        getattr(wrapper, name)[members] = values


def _mask_method(env: Any) -> Callable[[], Sequence[Any]] | None:
    """The `action_masks` of the batch as a whole, if it has one. Vector wrappers don't pass attributes on."""
    while not hasattr(env, "action_masks") and isinstance(env, gymnasium.vector.VectorWrapper):
        env = env.env
    return getattr(env, "action_masks", None)


class GymnasiumVector(Vector):
    """A batched environment with Gymnasium's interface, such as its own or EnvPool's."""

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
        if self._is_envpool:
            mode = AutoresetMode.NEXT_STEP
        if mode is None:
            warnings.warn(
                f"{type(base).__name__} has no metadata['autoreset_mode'], so the call after an episode's end is taken "
                f"for a reset, and makes no row. {_DECLARE_SAME_STEP}.",
                stacklevel=2,
            )
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)

        # A class without metadata of its own shows the mode that any other, such as ALE's, wrote into their base's.
        has_own_metadata = env.metadata is not gymnasium.vector.VectorEnv.metadata
        self._declares_mode = mode is not None and (has_own_metadata or hasattr(base, "autoreset_mode"))
        # A wrapper that shapes rewards does so for a call that only resets, too.
        self._reset_may_pay = any(map(_may_add_reward, _wrappers(env)))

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
        if seed is not None and not self._is_envpool:  # EnvPool takes its seed when it is made
            if self._has_envs:
                arguments["seed"] = [env_seed(seed, i) for i in range(self.size)]
            else:
                arguments["seed"] = batch_seed(seed)
        if only is None:
            return _unpack_reset(self.env.reset(**arguments), self.size)
        with _keeping_episodes(self.env, ~only):
            result = self.env.reset(**arguments, options={"reset_mask": only.copy()})
        return _unpack_reset(result, self.size)

    def step(self, spec: ActionSpec, actions: Sequence[Array]) -> tuple[Any, Any, Any, Any, Infos]:
        return unpack_batch_step(self.env.step(spec.tree.nest(spec.clip(actions))), self.size)

    def ending(self, i: int, info: Info) -> tuple[Any, Info, Info]:
        key = next((key for key in _FINAL_KEYS if key in info), None)
        if key is None:
            raise BadValueError("the episode ended in same-step mode, but info has no 'final_obs'")
        if "final_info" not in info and not self._has_envs:
            return info[key], last_of_shared(info), info
        statistics = {"episode": info["episode"]} if "episode" in info else {}
        return info[key], info.get("final_info", {}) | statistics, info

    def require_not_reset(self, info: Info) -> None:
        if self._declares_mode:
            return
        for key in _FINAL_KEYS:
            if key in info:
                raise BadValueError(
                    f"info has {key!r} at an episode's end, but the environment doesn't say when it resets a member. "
                    f"{_DECLARE_SAME_STEP}. If it does so in the next step, declare NEXT_STEP"
                )

    def require_reset(self, i: int, reward: float, ended: bool, info: Info) -> None:
        if ended:
            found = "ended an episode"
        elif reward != 0 and not self._reset_may_pay:
            found = f"gave the reward {reward}"
        else:
            return
        raise BadValueError(
            f"the call after an episode's end {found}. In next-step mode, that call must only reset the member, with "
            f"a reward of 0 and neither flag, since it makes no row. {_DECLARE_SAME_STEP}"
        )

    def masks(self) -> Sequence[Any]:
        if self._batch_masks:
            return self._batch_masks()
        masks: Sequence[Any] = self._base.call("action_masks")
        return masks


class AleVector(GymnasiumVector):
    """ALE's `AtariVectorEnv`. With `life_loss_info=True`, a lost life ends an episode, but the game isn't reset."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._game_starts = [0] * self.size
        self._obs: Any = None  # the latest batch

    def reset(self, seed: int | None, only: Array | None = None) -> tuple[Any, Infos]:
        obs, infos = super().reset(seed, only)
        self._game_starts = [_game_start(infos(i)) for i in range(self.size)]
        return obs, infos

    def step(self, spec: ActionSpec, actions: Sequence[Array]) -> tuple[Any, Any, Any, Any, Infos]:
        result = super().step(spec, actions)
        self._obs = result[0]
        return result

    def ending(self, i: int, info: Info) -> tuple[Any, Info, Info]:
        if self._has_new_game(i, info):
            return super().ending(i, info)
        return self._obs[i], info, info

    def require_reset(self, i: int, reward: float, ended: bool, info: Info) -> None:
        if not self._has_new_game(i, info):
            raise BadValueError(
                "an episode ended, but the next call played on and didn't reset the game, as with life_loss_info=True. "
                "That step would be lost. Make the environment with autoreset_mode='SameStep', or without that option"
            )
        super().require_reset(i, reward, ended, info)

    def _has_new_game(self, i: int, info: Info) -> bool:
        """Whether a member's game has been reset since this was last asked."""
        before = self._game_starts[i]
        self._game_starts[i] = _game_start(info)
        return self._game_starts[i] != before


def _game_start(info: Info) -> int:
    """The frames that an Atari emulator had played when its present game began."""
    return int(info["frame_number"]) - int(info["episode_frame_number"])


def last_of_shared(info: Info) -> Info:
    """An episode's last info, from one that also serves as the next episode's first. Its mask is the next one's."""
    return {key: value for key, value in info.items() if key != MASK_KEY}


def batch_seed(seed: int) -> int:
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


def supersuit_adapter_in(env: Any) -> Any:
    """The wrapper that makes one of SuperSuit's environments an SB3 `VecEnv`, among the layers of `env`, or None."""
    while descends_from(env, "VecEnvWrapper") and not descends_from(env, "SB3VecEnvWrapper"):
        env = env.venv
    return env if descends_from(env, "SB3VecEnvWrapper") else None


def vec_has_mask_method(env: Any) -> bool:
    """Whether the members of an SB3 `VecEnv` have `action_masks()`. SuperSuit's can't be asked."""
    return supersuit_adapter_in(env) is None and bool(env.has_attr("action_masks"))


def vec_first_info(env: Any, i: int, step_info: Info) -> Info:
    """The info of the latest reset of member `i` of an SB3 `VecEnv`.

    `step_info` is that of the step in which it was reset, or is empty after `env.reset()`.
    """
    adapter = supersuit_adapter_in(env)
    if adapter is None:
        return dict(env.unwrapped.reset_infos[i])
    if step_info:  # SuperSuit adds a reset's info to the step's
        return dict(step_info)
    return supersuit_reset_info(adapter.unwrapped, adapter.reset_infos, i)


def supersuit_reset_info(env: Any, infos: Sequence[Any], i: int) -> Info:
    """Member `i`'s part of the `infos` that the `reset` of one of SuperSuit's environments returned.

    With `num_cpus` above 1, they are a list for each process, of an (index, info) for each member that has one.
    """
    if not isinstance(infos[0], list):
        return dict(infos[i])
    process = bisect.bisect_right(env.idx_starts, i) - 1
    return dict(dict(infos[process]).get(i - env.idx_starts[process], {}))


class Sb3Vector(Vector):
    """An SB3 `VecEnv`."""

    mode = AutoresetMode.SAME_STEP

    def __init__(self, env: Any) -> None:
        self.env = env
        self.size = batch_size(env)
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.has_mask_method = vec_has_mask_method(env)
        # Returns are of raw rewards, so under a VecNormalize this class stands in for a missing Monitor.
        has_monitor = is_vec_monitored(env)
        self._normaliser = None if has_monitor else vec_normalize_in(env)
        self.monitored = has_monitor or self._normaliser is not None
        self._returns = np.zeros(self.size)  # of the running episodes
        self._lengths = np.zeros(self.size, np.int64)

    def reset(self, seed: int | None, only: Array | None = None) -> tuple[Any, Infos]:
        if seed is not None:
            self._seed_next_reset(batch_seed(seed))
        self._returns[:] = 0
        self._lengths[:] = 0
        return self.env.reset(), lambda i: vec_first_info(self.env, i, {})

    def _seed_next_reset(self, seed: int) -> None:
        self.env.seed(seed)

    def _call_step(self, spec: ActionSpec, actions: Sequence[Array]) -> object:
        return self.env.step(spec.for_envs(actions))

    def _timed_out(self, infos: Sequence[Info]) -> Sequence[bool] | Array:
        """For each member, whether its episode was truncated and not terminated, if it has just ended."""
        return [bool(info.get("TimeLimit.truncated")) for info in infos]

    def step(self, spec: ActionSpec, actions: Sequence[Array]) -> tuple[Any, Any, Any, Any, Infos]:
        result = self._call_step(spec, actions)
        obs, reward, done, infos = _unpack(result, "step", "observation", "reward", "done", "info")
        done = np.asarray(done, bool)
        if self._normaliser is not None:
            self._returns += self._normaliser.get_original_reward()
            self._lengths += 1
            infos = list(infos)
            for i in np.flatnonzero(done):
                infos[i] = infos[i] | {"episode": {"r": float(self._returns[i]), "l": int(self._lengths[i])}}
                self._returns[i] = 0
                self._lengths[i] = 0
        truncated = done & self._timed_out(infos)
        terminated = done & ~truncated
        return obs, reward, terminated, truncated, infos.__getitem__

    def ending(self, i: int, info: Info) -> tuple[Any, Info, Info]:
        if "terminal_observation" not in info:
            raise BadValueError("the episode ended, but info has no 'terminal_observation'")
        return info["terminal_observation"], info, vec_first_info(self.env, i, info)

    def masks(self) -> Sequence[Any]:
        masks: Sequence[Any] = self.env.env_method("action_masks")
        return masks
