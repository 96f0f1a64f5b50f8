"""`make_vec_env`, with SB3's arguments."""

import functools
import os
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs import registration

from rollick import checks
from rollick.compat.env_list import EnvList
from rollick.envs.single import is_monitored
from rollick.envs.source import Factory, IdFactory
from rollick.errors import ConfigError
from rollick.sampling.arguments import check_room_for_envs

_Monitor = Callable[[Any, str | None], Any]
"""Puts SB3's Monitor around an environment, and takes the name of its file too."""


def make_vec_env(
    env_id: str | Callable[..., Any],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: str | os.PathLike[str] | None = None,
    wrapper_class: Callable[..., Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: Any = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Make several environments, for a model to train on at full speed or for a script to step like a `VecEnv`.

    Args:
        env_id: An id, or a class or function that makes one environment.
        n_envs: How many environments to make.
        seed: Seeds the script's first `reset`, and so `evaluate_policy`. In training, the model's seed decides.
        start_index: The number of the first Monitor file.
        monitor_dir: A folder for the files of SB3's Monitor, which must then be installed.
        wrapper_class: Wraps each environment. Logged returns are those from inside it.
        env_kwargs: The environment's arguments.
        vec_env_cls: Any class but `DummyVecEnv` is built as in SB3, and runs at its speed. Leave it out, and give
            the model a `backend`.
        vec_env_kwargs: The arguments of `vec_env_cls`.
        monitor_kwargs: The Monitor's arguments.
        wrapper_kwargs: The wrapper's arguments.
    """
    n_envs = checks.whole()("n_envs", n_envs)
    check_room_for_envs(n_envs)
    start_index = checks.whole(0)("start_index", start_index)
    seed = checks.optional(checks.whole(0))("seed", seed)
    folder = checks.optional(checks.path)("monitor_dir", monitor_dir)
    env_kwargs = checks.mapping("env_kwargs", env_kwargs)
    wrapper_kwargs = checks.mapping("wrapper_kwargs", wrapper_kwargs)
    if wrapper_kwargs and wrapper_class is None:
        raise ConfigError("wrapper_kwargs has an effect only with wrapper_class. Leave it out.")
    if vec_env_kwargs and vec_env_cls is None:
        raise ConfigError("vec_env_kwargs has an effect only with vec_env_cls. Leave it out.")

    make_bare = _bare_factory(env_id, env_kwargs)
    is_plain_dummy = getattr(vec_env_cls, "__name__", "") == "DummyVecEnv" and not vec_env_kwargs
    builds_given_class = vec_env_cls is not None and not is_plain_dummy
    monitor = None
    if builds_given_class or folder or monitor_kwargs:
        monitor = _sb3_monitor(checks.mapping("monitor_kwargs", monitor_kwargs))
    wrapper = None
    if wrapper_class is not None:
        wrapper = functools.partial(wrapper_class, **wrapper_kwargs)

    if folder is None:
        factories = [functools.partial(_make_wrapped, make_bare, monitor, None, wrapper)] * n_envs
    else:
        os.makedirs(folder, exist_ok=True)
        files = [os.path.join(folder, str(start_index + i)) for i in range(n_envs)]
        factories = [functools.partial(_make_wrapped, make_bare, monitor, file, wrapper) for file in files]

    if builds_given_class:
        vec_env = vec_env_cls(factories, **checks.mapping("vec_env_kwargs", vec_env_kwargs))
        vec_env.seed(seed)
        return vec_env
    if folder is not None:  # a Monitor empties its file when it is made, so each is made only once
        return EnvList([factory() for factory in factories], seed)
    return EnvList(factories, seed)


def _bare_factory(env_id: object, env_kwargs: dict[str, Any]) -> Factory:
    """A function that makes one environment, without a Monitor or the user's wrapper."""
    if isinstance(env_id, str):
        spec = gymnasium.spec(IdFactory.find(env_id).id)
        if _renders_arrays(spec):
            env_kwargs = {"render_mode": "rgb_array"} | env_kwargs
        return functools.partial(gymnasium.make, spec, **env_kwargs)
    if callable(env_id):
        return functools.partial(env_id, **env_kwargs)
    raise checks.refuse("env_id", env_id, "an id, or a class or function that makes an environment")


def _renders_arrays(spec: registration.EnvSpec) -> bool:
    """Whether a registered environment declares the render mode "rgb_array"."""
    creator: object = spec.entry_point
    if isinstance(creator, str):
        creator = registration.load_env_creator(creator)
    metadata = getattr(creator, "metadata", None)
    return isinstance(metadata, dict) and "rgb_array" in metadata.get("render_modes", ())


def _sb3_monitor(monitor_kwargs: dict[str, Any]) -> _Monitor:
    try:
        from stable_baselines3.common.monitor import Monitor
    except ImportError:
        raise ConfigError(
            "monitor_dir and monitor_kwargs need Stable-Baselines3's Monitor. Install that package, or log with "
            "model.set_logger(rollick.Logger(folder))."
        ) from None
    return functools.partial(Monitor, **monitor_kwargs)


def _make_wrapped(
    make_bare: Factory, monitor: _Monitor | None, monitor_file: str | None, wrapper: Callable[[Any], Any] | None
) -> Any:
    """Make one environment. Its episodes are measured inside `wrapper`, as in SB3."""
    env = make_bare()
    if monitor is not None:
        env = monitor(env, monitor_file)
    elif wrapper is not None and not is_monitored(env):
        env = gymnasium.wrappers.RecordEpisodeStatistics(env)
    return env if wrapper is None else wrapper(env)
