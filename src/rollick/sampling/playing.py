"""What a worker does with a Gymnasium environment that the script plays, describes or renders like a `VecEnv`."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium

from rollick.envs.recorder import flags
from rollick.envs.single import is_monitored
from rollick.envs.source import descends_from
from rollick.errors import ConfigError

GymEnv = gymnasium.Env[Any, Any]


class EnvDescription(NamedTuple):
    """The attributes that all environments of a `VecEnv` share."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    render_mode: str | None
    metadata: dict[str, Any]


class PlayedStep(NamedTuple):
    """One step of an environment. If that ended the episode, `obs` and `reset_info` are those of the next."""

    obs: Any
    reward: Any
    info: dict[str, Any]
    reset_info: dict[str, Any] | None
    is_monitored: bool  # whether a wrapper reports the episodes; known only at the end of one


def require_gymnasium(env: Any) -> GymEnv:
    """Return `env`, unless it is not a Gymnasium environment."""
    if not isinstance(env, gymnasium.Env):
        raise ConfigError(f"Only Gymnasium environments can be stepped like a VecEnv, and {env!r:.80} is none.")
    return env


def describe(env: Any) -> EnvDescription:
    """The spaces and the rendering of an environment."""
    env = require_gymnasium(env)
    return EnvDescription(env.observation_space, env.action_space, env.render_mode, env.metadata)


def reset(seed: int | None, options: dict[str, Any] | None, env: Any) -> tuple[Any, dict[str, Any]]:
    """Reset an environment. It is given `options` only if there are any, since not every `reset` takes them."""
    if options:
        return require_gymnasium(env).reset(seed=seed, options=options)
    return require_gymnasium(env).reset(seed=seed)


def step(action: Any, env: GymEnv) -> PlayedStep:
    """Step an environment, and reset it if its episode ends. The info gets the keys that SB3's VecEnvs add."""
    obs, reward, terminated, truncated, info = env.step(action)
    terminated, truncated = flags(terminated, truncated)
    info = _copied(info) | {"TimeLimit.truncated": truncated and not terminated}
    if not (terminated or truncated):
        return PlayedStep(obs, reward, info, reset_info=None, is_monitored=False)
    info["terminal_observation"] = copy.deepcopy(obs)
    obs, reset_info = env.reset()
    return PlayedStep(obs, reward, info, reset_info, is_monitored(env))


def _copied(info: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that the environment can't change any more. Training takes values that have none, such as a lock."""
    copied = dict(info)
    for key, value in info.items():
        with contextlib.suppress(TypeError):
            copied[key] = copy.deepcopy(value)
    return copied


def render_array(env: GymEnv) -> Any:
    """The frame of an environment that can render arrays, but was made without a `render_mode`."""
    env.unwrapped.render_mode = "rgb_array"
    try:
        return env.render()
    finally:
        env.unwrapped.render_mode = None


def info_keywords(env: Any) -> list[str]:
    """The `info_keywords` of the Monitors of SB3's that are around an environment, or around a batch."""
    keywords: list[str] = []
    while isinstance(env, gymnasium.Wrapper) or descends_from(env, "VecEnvWrapper"):
        if descends_from(env, "Monitor", "VecMonitor"):
            keywords += getattr(env, "info_keywords", ())
        env = env.env if isinstance(env, gymnasium.Wrapper) else env.venv
    if descends_from(env, "DummyVecEnv"):
        keywords += info_keywords(env.envs[0])
    return keywords
