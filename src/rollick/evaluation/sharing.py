"""Evaluating on what a model trains on, its very instances or its `VecNormalize`, without changing the training."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np

from rollick.envs.source import descends_from, is_env
from rollick.envs.vectors import vec_normalize_in
from rollick.errors import RollickError
from rollick.sampling.sampler import Sampler
from rollick.spaces.tree import Array
from rollick.training.callbacks import listeners
from rollick.training.loop import Run
from rollick.training.model import Model

_GIVE_ANOTHER = "Give the evaluation an environment of its own."


@contextlib.contextmanager
def apart_from_training(players: Sequence[object], env: Any) -> Iterator[None]:
    """A context for playing `env`, after which the models among the `players` train on as if that hadn't happened."""
    models = {id(player): player for player in players if isinstance(player, Model)}
    with contextlib.ExitStack() as stack:
        for model in models.values():
            stack.enter_context(_sparing_statistics(model, env))  # first, since bringing `env` back resets it
            stack.enter_context(_borrowing(model, env))
        yield


@contextlib.contextmanager
def under_statistics_of(model: Model, env: Any) -> Iterator[None]:
    """A context in which a `VecNormalize` around `env` scales observations as the one that the model trains under."""
    theirs = vec_normalize_in(model.parts.environments.env)
    own = vec_normalize_in(env)
    if theirs is None or own is None or not (theirs.norm_obs and own.norm_obs):
        yield
        return
    with _assigned(own, "obs_rms", theirs.obs_rms):
        yield


@contextlib.contextmanager
def _sparing_statistics(model: Model, env: Any) -> Iterator[None]:
    """A context in which `env` doesn't update the statistics of the `VecNormalize` that the model trains under."""
    theirs = vec_normalize_in(model.parts.environments.env)
    own = vec_normalize_in(env)
    if theirs is not None and theirs.norm_obs and own is None:
        warnings.warn(
            "The model trains under a VecNormalize, and this environment has none, so the result may be far too low. "
            "Evaluate on model.get_env(), or on an environment with the same statistics.",
            stacklevel=2,
        )
    if theirs is None or own is None or not _statistics_of(own) & _statistics_of(theirs):
        yield
        return
    with _assigned(own, "training", False):
        yield


def _statistics_of(vec_normalize: Any) -> set[int]:
    """The ids of the running means, which scripts share between two wrappers."""
    return {id(vars(vec_normalize)[name]) for name in ("obs_rms", "ret_rms") if name in vars(vec_normalize)}


@contextlib.contextmanager
def _assigned(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def _borrowing(model: Model, env: Any) -> Iterator[None]:
    """A context after which the model's episodes go on where they were, if `env` has any of its instances.

    An environment that can't be brought back starts a fresh episode, from a seed of the training's.
    """
    sampler = model.parts.environments.sampler
    if sampler is None or sampler.storage is None:
        yield
        return
    if not _innermost(env) & _innermost(sampler.storage.backend.local_envs()):
        yield
        return
    if model.parts.guard.is_claimed_elsewhere():
        raise RollickError(f"Another thread is training the model on this environment. {_GIVE_ANOTHER}")
    run = model.parts.run
    if isinstance(run, Run) and not _can_lend(run):
        warnings.warn(
            "An evaluation in on_episode_end cuts the episodes of the environment that the model trains on. Evaluate "
            "in on_update, or on another environment.",
            stacklevel=2,
        )
        yield
        return

    steps_before = _steps_into_episodes(sampler)
    with sampler.lent():
        yield
    if run is not None and not np.array_equal(steps_before, _steps_into_episodes(sampler)):
        warnings.warn(
            "The evaluation played the environment that the model trains on, and that can't be brought back to where "
            f"it was, so its running episodes are cut. {_GIVE_ANOTHER}",
            stacklevel=2,
        )


def _can_lend(run: Run) -> bool:
    """Whether the sampler holds no rows that are yet to be learnt from. One that is still stepping is an error."""
    assert run.sampler.storage is not None
    holds_rows = any((table.cursors > table.history).any() for table in run.sampler.storage.tables)
    has_unused_rows = holds_rows and run.activity == "collecting"
    if run.collector is not None or (has_unused_rows and listeners(run.callbacks, "on_step")):
        raise RollickError(
            f"The model is in the middle of a rollout in this environment, so it can't be evaluated on. {_GIVE_ANOTHER}"
        )
    return not has_unused_rows


def _steps_into_episodes(sampler: Sampler) -> Array:
    assert sampler.storage is not None
    return np.concatenate([table["t"][table.waiting_rows()] for table in sampler.storage.tables])


def _innermost(env: Any) -> set[int]:
    """The ids of the instances within any lists, batches and wrappers. Ids and factories have none."""
    if isinstance(env, list | tuple):
        return {key for entry in env for key in _innermost(entry)}
    if descends_from(env, "VecEnvWrapper"):
        return {id(env), *_innermost(env.venv)}
    if not is_env(env):
        return set()
    base = env.unwrapped
    if descends_from(base, "DummyVecEnv") or isinstance(base, gymnasium.vector.SyncVectorEnv):
        return _innermost(base.envs)
    return {id(base)}
