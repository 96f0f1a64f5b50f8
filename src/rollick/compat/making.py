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
from rollick.envs.source import Registered
from rollick.errors import ConfigError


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
    """Several environments, for a model to train on at full speed or for a script to step like a `VecEnv`.

    Args:
        env_id: An id, or a class or function that makes one environment.
        n_envs: How many.
        seed: Seeds the script's first `reset`, and so `evaluate_policy`. In training, the model's seed decides.
        start_index: The number of the first Monitor file.
        monitor_dir: A folder for the files of SB3's Monitor, which must then be installed.
        wrapper_class: Wraps each environment. Logged returns are those from inside it.
        env_kwargs: The environment's arguments.
        vec_env_cls: Any class but `DummyVecEnv` is built as in SB3, and runs at its speed. Leave it out, and give
            the model a `backend`.
        vec_env_kwargs: That class's arguments.
        monitor_kwargs: The Monitor's arguments.
        wrapper_kwargs: The wrapper's arguments.
    """
    n_envs, start_index = checks.whole()("n_envs", n_envs), checks.whole(0)("start_index", start_index)
    seed = checks.optional(checks.whole(0))("seed", seed)
    folder = checks.optional(checks.path)("monitor_dir", monitor_dir)
    options, for_wrapper = checks.mapping("env_kwargs", env_kwargs), checks.mapping("wrapper_kwargs", wrapper_kwargs)
    if for_wrapper and wrapper_class is None:
        raise ConfigError("wrapper_kwargs has an effect only with wrapper_class. Leave it out.")
    if vec_env_kwargs and vec_env_cls is None:
        raise ConfigError("vec_env_kwargs has an effect only with vec_env_cls. Leave it out.")
    if isinstance(env_id, str):
        base: Any = _by_id(env_id, options)
    elif callable(env_id):
        base = functools.partial(env_id, **options)
    else:
        raise checks.refuse("env_id", env_id, "an id, or a class or function that makes an environment")

    theirs = vec_env_cls is not None and (getattr(vec_env_cls, "__name__", "") != "DummyVecEnv" or vec_env_kwargs)
    monitor = _monitor(checks.mapping("monitor_kwargs", monitor_kwargs)) if theirs or folder or monitor_kwargs else None
    wrapper = None if wrapper_class is None else functools.partial(wrapper_class, **for_wrapper)
    if folder is None:  # one factory for all, so that `backend="auto"` has only one to try out
        makers = [functools.partial(_make, base, monitor, None, wrapper)] * n_envs
    else:
        os.makedirs(folder, exist_ok=True)
        files = [os.path.join(folder, str(start_index + i)) for i in range(n_envs)]
        makers = [functools.partial(_make, base, monitor, file, wrapper) for file in files]
    if theirs:
        env = vec_env_cls(makers, **checks.mapping("vec_env_kwargs", vec_env_kwargs))
        env.seed(seed)
        return env
    # A Monitor empties its file when it is made, so those are made once.
    return EnvList(makers if folder is None else [make() for make in makers], seed)


def _by_id(name: str, options: dict[str, Any]) -> Callable[[], Any]:
    spec = gymnasium.spec(Registered.find(name).id)
    creator = registration.load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    metadata = getattr(creator, "metadata", None)
    if isinstance(metadata, dict) and "rgb_array" in metadata.get("render_modes", ()):
        options = {"render_mode": "rgb_array"} | options
    return functools.partial(gymnasium.make, spec, **options)


def _monitor(options: dict[str, Any]) -> Callable[..., Any]:
    try:
        from stable_baselines3.common.monitor import Monitor
    except ImportError:
        raise ConfigError(
            "monitor_dir and monitor_kwargs need Stable-Baselines3's Monitor. Install that package, or log with "
            "model.set_logger(rollick.Logger(folder))."
        ) from None
    return functools.partial(Monitor, **options)


def _make(base: Any, monitor: Any, file: str | None, wrapper: Any) -> Any:
    env = base()
    if monitor is not None:
        env = monitor(env, file)
    elif wrapper is not None and not is_monitored(env):
        env = gymnasium.wrappers.RecordEpisodeStatistics(env)
    return env if wrapper is None else wrapper(env)
