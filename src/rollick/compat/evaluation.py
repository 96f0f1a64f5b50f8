"""`evaluate_policy`, with SB3's arguments and results."""

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from rollick import checks
from rollick.compat.env_list import EnvList, is_vec_env
from rollick.envs.source import Given, factories, is_batched
from rollick.envs.vectors import is_vec_monitored, vec_normalize_in
from rollick.errors import ConfigError
from rollick.evaluation.episodes import evaluate
from rollick.spaces.actions import ActionSpec
from rollick.spaces.spec import MASK_KEY, has_mask
from rollick.training.model import Model


def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: Callable[[dict[str, Any], dict[str, Any]], None] | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
) -> Any:
    """The mean and deviation of the return. It steps `env` as SB3 does, so the same seed gives the same episodes.

    Args:
        model: Anything with a `predict`, or a policy. A model of Rollick's is given the action masks too.
        env: Anything that a model takes.
        n_eval_episodes: How many episodes to play, shared equally among the environments.
        deterministic: Take the most likely actions.
        render: Call `env.render()` after every step.
        callback: Called for each environment's step with SB3's local variables (`i`, `reward`, `done`, `info`,
            `observations`, `actions`, ...), and an empty dict.
        reward_threshold: Raise an `AssertionError` unless the mean is above this.
        return_episode_rewards: Return the list of returns and the list of lengths.
        warn: SB3 warns of a missing Monitor. None is needed here, even under a `VecNormalize`, whose raw
            rewards are summed. So there is nothing to warn of.
    """
    n_episodes = checks.whole()("n_eval_episodes", n_eval_episodes)
    with contextlib.ExitStack() as stack:
        env = _opened(env, stack)
        if hasattr(model, "predict") and is_vec_env(env):
            returns, lengths = _play(model, env, n_episodes, deterministic, render, callback)
        elif render or callback is not None:
            raise ConfigError(
                "render and callback need a model, and Gymnasium environments or a VecEnv. Leave them out."
            )
        else:
            result = evaluate(model, env, n_episodes, deterministic=deterministic)
            returns, lengths = result.returns.tolist(), result.lengths.tolist()
    mean = np.mean(returns)
    if reward_threshold is not None and not mean > reward_threshold:
        raise AssertionError(f"The mean return is {mean:.6g}, which is not above the threshold {reward_threshold:g}.")
    return (returns, lengths) if return_episode_rewards else (mean, np.std(returns))


def _opened(env: Any, stack: contextlib.ExitStack) -> Any:
    """Instances, as a VecEnv if they can be one."""
    made = factories(env, None)
    # A model's list that the script hasn't touched is played in copies, which leaves the training as it is.
    spare, seed = env.spare_copy_seed() if isinstance(env, EnvList) else (False, None)
    spare = spare and not any(isinstance(factory, Given) for factory in made)
    if is_vec_env(env) and not spare:
        return env
    instances = []
    for factory in made:
        instances.append(factory())
        if not isinstance(factory, Given):
            stack.callback(instances[-1].close)
    if all(isinstance(instance, gymnasium.Env) and not is_batched(instance) for instance in instances):
        return EnvList(instances, seed if spare else None)
    return instances[0] if len(instances) == 1 else instances


def _play(
    model: Any, env: Any, n_episodes: int, deterministic: bool, render: bool, callback: Any
) -> tuple[list[float], list[int]]:
    n = env.num_envs
    owed, running = (n_episodes + np.arange(n)) // n, np.zeros((n, 2))
    monitored, returns, lengths = isinstance(env, EnvList) or is_vec_monitored(env), [], []
    observations, state, dones, rewards = env.reset(), None, np.ones(n, bool), np.zeros(n)
    infos: Any = [{}] * n
    normaliser = vec_normalize_in(env)
    while owed.any():
        more = {"action_masks": _masks(env, infos, dones), "reward": rewards} if isinstance(model, Model) else {}
        actions, state = model.predict(
            observations, state=state, episode_start=dones, deterministic=deterministic, **more
        )
        new_observations, rewards, dones, infos = env.step(actions)
        running[:, 0] += rewards if normaliser is None else normaliser.get_original_reward()
        running[:, 1] += 1
        for i in np.flatnonzero(owed).tolist():
            if callback is not None:
                step = {"observations": observations, "actions": actions, "new_observations": new_observations}
                step |= {"rewards": rewards, "dones": dones, "infos": infos, "states": state, "model": model}
                callback(step | {"env": env, "i": i, "reward": rewards[i], "done": dones[i], "info": infos[i]}, {})
            # With a Monitor, only its word ends an episode: an Atari game goes on after a lost life.
            if dones[i] and (not monitored or "episode" in infos[i]):
                total, length = (infos[i]["episode"][key] for key in "rl") if monitored else running[i]
                returns.append(float(total))
                lengths.append(int(length))
                owed[i] -= 1
        observations, running[dones] = new_observations, 0
        if render:
            env.render()
    return returns, lengths


def _masks(env: Any, infos: Any, starts: Any) -> Any:
    """Those that `predict` doesn't find in the observation."""
    if has_mask(env.observation_space):
        return None
    latest = [first if start else info for first, start, info in zip(env.unwrapped.reset_infos, starts, infos)]  # noqa: B905
    if MASK_KEY in latest[0]:
        masks = [info[MASK_KEY] for info in latest]
    elif env.has_attr("action_masks"):
        masks = env.env_method("action_masks")
    else:
        return None
    action = ActionSpec(env.action_space)
    return np.stack([action.flat_mask(mask, "the action mask") for mask in masks])
