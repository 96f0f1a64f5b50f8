"""Asking a goal environment how steps would have turned out under other goals. This runs where the environment is."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import gymnasium
import numpy as np
import optree

from rollick.envs.requests import EnvRequest, carry_out
from rollick.envs.source import descends_from, is_batched, layers
from rollick.errors import BadValueError, ConfigError
from rollick.spaces.tree import Array, numeric

Infos = list[dict[str, Any]]
"""The `info` of each of some steps."""

_BATCHES = "It is given a batch of steps, so its arithmetic must go along the last axis, as with axis=-1."


class GoalSteps(NamedTuple):
    """Some steps of a goal environment. Every array has an entry for each, and any field may be nested.

    Attributes:
        size: The number of steps.
        achieved: The goal that each step achieved.
        desired: The goal that it is judged by.
        info: The stored keys of its `info`.
    """

    size: int
    achieved: Any
    desired: Any
    info: Mapping[str, Any]

    def infos(self) -> Infos:
        """Each step's `info`."""
        infos: Infos = [{} for _ in range(self.size)]
        for key, values in self.info.items():
            for info, value in zip(infos, _one_by_one(values, self.size), strict=True):
                info[key] = value
        return infos


class GoalAnswer(NamedTuple):
    """What an environment says of some `GoalSteps`. Without a `compute_terminated`, `terminated` is None.

    Attributes:
        reward: float64: each step's reward.
        terminated: bool: whether each step ends its episode.
        were_ended_by_goal: bool: the same for the steps that really did, under the goals that they had.
    """

    reward: Array
    terminated: Array | None
    were_ended_by_goal: Array | None


def judge(steps: GoalSteps, ended: GoalSteps | None, env: Any) -> GoalAnswer:
    """The environment's answer for `steps`. `ended` are any that really terminated, with their own goals."""
    infos = steps.infos()
    compute_terminated = _method(env, "compute_terminated")
    terminated = _terminations(compute_terminated, steps, infos)
    were_ended_by_goal: Array | None = np.zeros(0, bool)
    if ended is not None:
        were_ended_by_goal = _terminations(compute_terminated, ended, ended.infos())
    return GoalAnswer(_rewards(_reward_method(env), steps, infos), terminated, were_ended_by_goal)


def require_compute_reward(env: Any) -> None:
    """Refuse an environment that has no `compute_reward`."""
    _reward_method(env)


def _reward_method(env: Any) -> Callable[..., Any]:
    method = _method(env, "compute_reward")
    if method is None:
        raise ConfigError(
            "Hindsight replay needs the environment's method compute_reward(achieved_goal, desired_goal, info), and "
            f"neither {type(env.unwrapped).__name__} nor its wrappers have one."
        )
    return method


def _rewards(compute_reward: Callable[..., Any], steps: GoalSteps, infos: Infos) -> Array:
    """Call `compute_reward` once, with arguments in the forms that Stable-Baselines3 gives it."""
    info = np.array(infos, object) if steps.info else infos
    try:
        result = compute_reward(_with_last_axis(steps.achieved), _with_last_axis(steps.desired), info)
    except Exception as error:
        raise BadValueError(
            f"compute_reward raised {type(error).__name__}: {error}. {_BATCHES} Its info is a dict for each step, "
            f"with {_keys_in_info(steps)}"
        ) from error
    rewards = numeric(result, "the result of compute_reward")
    if rewards.shape not in ((steps.size,), (steps.size, 1)):
        raise BadValueError(
            f"compute_reward returned the shape {rewards.shape} for {steps.size} steps. {_BATCHES.removesuffix('.')}"
        )
    if not np.isfinite(rewards).all():
        raise BadValueError(f"compute_reward returned {rewards[~np.isfinite(rewards)][0]} for a new goal")
    return rewards.reshape(-1).astype(np.float64)


def _terminations(compute_terminated: Callable[..., Any] | None, steps: GoalSteps, infos: Infos) -> Array | None:
    """Call `compute_terminated` for each step, since those of Gymnasium-Robotics give one answer for a whole batch.

    The result is None if the method is absent or abstract.
    """
    if compute_terminated is None:
        return None
    achieved = _one_by_one(steps.achieved, steps.size)
    desired = _one_by_one(steps.desired, steps.size)
    try:
        results = list(map(compute_terminated, achieved, desired, infos))
    except NotImplementedError:  # as in a subclass of Gymnasium-Robotics' GoalEnv that was written for SB3
        return None
    except Exception as error:
        raise BadValueError(
            f"compute_terminated raised {type(error).__name__}: {error}. It is given one step at a time. Its info has "
            f"{_keys_in_info(steps)}"
        ) from error
    flags = numeric(results, "the results of compute_terminated")
    if flags.size != steps.size:
        raise BadValueError(f"compute_terminated returned the shape {flags.shape[1:]} in place of True or False")
    return flags.reshape(-1).astype(bool)


def _keys_in_info(steps: GoalSteps) -> str:
    """The end of an error message: which keys `info` has, and how to get more."""
    keys = f"the keys {list(steps.info)}" if steps.info else "no keys"
    return f"{keys}. For others, name them in the model's info_keys, with copy_info_dict=True in replay_buffer_kwargs"


def _one_by_one(values: Any, size: int) -> list[Any]:
    """The entries of a batch, which may be nested."""
    if isinstance(values, np.ndarray):
        return list(values)
    return [optree.tree_map(operator.itemgetter(i), values) for i in range(size)]


def _with_last_axis(goals: Any) -> Any:
    """A batch of goals in which those of a `Discrete` space are `[steps, 1]`."""
    if not isinstance(goals, np.ndarray):
        return optree.tree_map(_with_last_axis, goals)
    return goals[:, None] if goals.ndim == 1 else goals


def _method(env: Any, name: str) -> Callable[..., Any] | None:
    """The outermost method of that name, or None. A batched environment that lacks it gives its first member's."""
    if not is_batched(env):
        if not carry_out(env, EnvRequest("has_attr", name)):
            return None
        return cast(Callable[..., Any], carry_out(env, EnvRequest("get_attr", name)))

    for vector in layers(env):
        if name in vars(vector) or hasattr(type(vector), name):  # SB3's wrappers would pass a plain `hasattr` on
            return cast(Callable[..., Any], getattr(vector, name))
    if isinstance(getattr(vector, "envs", None), list):
        return _method(vector.envs[0], name)
    if descends_from(vector, "VecEnv") and vector.has_attr(name):
        return functools.partial(_first_result, vector.env_method, name, indices=[0])
    if isinstance(vector, gymnasium.vector.AsyncVectorEnv) and vector.call("has_wrapper_attr", name)[0]:
        return functools.partial(_first_result, vector.call, name)
    return None


def _first_result(call_members: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return call_members(*arguments, **options)[0]
