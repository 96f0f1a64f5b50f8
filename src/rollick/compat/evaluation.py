"""`evaluate_policy`, with SB3's arguments and results."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from rollick import checks
from rollick.compat.env_list import EnvList, is_vec_env
from rollick.envs.source import IdFactory, InstanceFactory, factories, is_batched
from rollick.envs.vectors import is_vec_monitored, vec_first_info, vec_has_mask_method, vec_normalize_in
from rollick.errors import ConfigError
from rollick.evaluation.endless import EndlessWatch
from rollick.evaluation.episodes import choose_fallback_action, evaluate_in
from rollick.evaluation.sharing import apart_from_training
from rollick.experience.rollout import Rollout
from rollick.networks.policy import Policy
from rollick.sampling.sampler import Sampler
from rollick.spaces.actions import ActionSpec
from rollick.spaces.spec import MASK_KEY, has_mask
from rollick.spaces.tree import Array
from rollick.training.model import Model

StepCallback = Callable[[dict[str, Any], dict[str, Any]], None]
"""A function of SB3's local and global variables."""


def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: StepCallback | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
) -> Any:
    """Play whole episodes, and return the mean and the standard deviation of their returns.

    `env` is stepped as SB3 steps it, so the same seed gives the same episodes. If the model trains on `env`, its
    episodes and the statistics of its `VecNormalize` go on afterwards from where they were.

    Args:
        model: Anything with a `predict`, or a policy. A model of Rollick's is given the action masks too.
        env: Anything that a model takes.
        n_eval_episodes: How many episodes to play, shared equally among the environments.
        deterministic: Take the most likely actions.
        render: Call `env.render()` after every step. An environment that is given by its id shows a window.
        callback: Called for each environment's step with SB3's local variables (`i`, `reward`, `done`, `info`,
            `observations`, `actions`, ...), and an empty dict.
        reward_threshold: Raise an `AssertionError` unless the mean is above this.
        return_episode_rewards: Return the list of returns and the list of lengths.
        warn: SB3 warns of a missing Monitor. None is needed here, even under a `VecNormalize`, whose raw
            rewards are summed. So there is nothing to warn of.
    """
    n_episodes = checks.whole()("n_eval_episodes", n_eval_episodes)
    with contextlib.ExitStack() as stack:
        stack.enter_context(apart_from_training([model], env))
        env = _env_to_play(env, stack, render)
        needs_sampler = isinstance(model, Policy) and callback is None  # which gives a policy its masks
        if hasattr(model, "predict") and is_vec_env(env) and not needs_sampler:
            returns, lengths = _play_vec_env(
                model, env, n_episodes, deterministic=deterministic, render=render, callback=callback
            )
        elif callback is not None:
            raise ConfigError("callback needs a model, and Gymnasium environments or a VecEnv. Leave it out.")
        else:
            fallback_action = choose_fallback_action([model])
            sampler = stack.enter_context(Sampler(env, backend="inline", fallback_action=fallback_action))
            each_step = _renderer(sampler) if render else None
            result = evaluate_in(sampler, model, n_episodes, bool(deterministic), each_step)
            returns = result.returns.tolist()
            lengths = result.lengths.tolist()
    mean = np.mean(returns)
    if reward_threshold is not None and not mean > reward_threshold:
        raise AssertionError(f"The mean return is {mean:.6g}, which is not above the threshold {reward_threshold:g}.")
    if return_episode_rewards:
        return returns, lengths
    return mean, np.std(returns)


def _env_to_play(env: Any, stack: contextlib.ExitStack, render: bool) -> Any:
    """The instances of `env`, as a VecEnv if they can be one. Those that are made here are closed by `stack`."""
    env_factories = factories(env, n_envs=None)
    has_instances = any(isinstance(factory, InstanceFactory) for factory in env_factories)
    seed = None
    if isinstance(env, EnvList) and env.is_used_only_by_model and not has_instances:
        seed = env.next_seed  # for the copies that are played in its place, which leaves the training as it is
    elif isinstance(env, EnvList):
        stack.enter_context(env.lent())
        return env
    elif is_vec_env(env):
        return env

    instances = []
    for factory in env_factories:
        instance = factory(render_mode="human") if render and isinstance(factory, IdFactory) else factory()
        instances.append(instance)
        if not isinstance(factory, InstanceFactory):
            stack.callback(instance.close)
    if all(isinstance(instance, gymnasium.Env) and not is_batched(instance) for instance in instances):
        return EnvList(instances, seed)
    return instances[0] if len(instances) == 1 else instances


def _renderer(sampler: Sampler) -> Callable[[Rollout], bool]:
    """A function for after every step, which renders an inline sampler's environments."""
    instances = sampler.local_envs() or []

    def render(rollout: Rollout) -> bool:
        for instance in instances:
            instance.render()
        return True

    return render


def _play_vec_env(
    model: Any, env: Any, n_episodes: int, *, deterministic: bool, render: bool, callback: StepCallback | None
) -> tuple[list[float], list[int]]:
    """The return and the length of each episode, in the order of their ends."""
    n_envs = env.num_envs
    episodes_owed = (n_episodes + np.arange(n_envs)) // n_envs
    is_monitored = isinstance(env, EnvList) or is_vec_monitored(env)
    normaliser = vec_normalize_in(env)
    returns = []
    lengths = []
    running_returns = np.zeros(n_envs)
    running_lengths = np.zeros(n_envs, np.int64)

    observations = env.reset()
    has_mask_method = isinstance(model, Model) and vec_has_mask_method(env)
    state = None
    rewards = np.zeros(n_envs)
    dones = np.ones(n_envs, bool)
    infos: Sequence[dict[str, Any]] = [{}] * n_envs
    watch = EndlessWatch()
    while episodes_owed.any():
        if isinstance(model, Model):
            extra_inputs = {"action_masks": _action_masks(env, infos, dones, has_mask_method), "reward": rewards}
        else:
            extra_inputs = {}
        actions, state = model.predict(
            observations, state=state, episode_start=dones, deterministic=deterministic, **extra_inputs
        )
        new_observations, rewards, dones, infos = env.step(actions)
        running_returns += rewards if normaliser is None else normaliser.get_original_reward()
        running_lengths += 1
        watch.note_steps(1)

        for i in np.flatnonzero(episodes_owed).tolist():
            if callback is not None:
                sb3_locals = {
                    "observations": observations,
                    "actions": actions,
                    "new_observations": new_observations,
                    "rewards": rewards,
                    "dones": dones,
                    "infos": infos,
                    "states": state,
                    "model": model,
                    "env": env,
                    "i": i,
                    "reward": rewards[i],
                    "done": dones[i],
                    "info": infos[i],
                }
                callback(sb3_locals, {})
            if not dones[i]:
                continue
            info = infos[i]
            if is_monitored and "episode" in info:
                returns.append(float(info["episode"]["r"]))
                lengths.append(int(info["episode"]["l"]))
            elif is_monitored and "lives" in info and not info.get("TimeLimit.truncated"):
                continue  # an Atari game goes on after a lost life
            else:  # there is no Monitor, or a wrapper around it has ended the episode
                returns.append(float(running_returns[i]))
                lengths.append(int(running_lengths[i]))
            episodes_owed[i] -= 1
            watch.note_end()

        observations = new_observations
        running_returns[dones] = 0
        running_lengths[dones] = 0
        if render:
            env.render()
    return returns, lengths


def _action_masks(
    env: Any, step_infos: Sequence[dict[str, Any]], episode_starts: Array, has_method: bool
) -> Array | None:
    """A VecEnv's present masks, `[envs, options]`. None if it has none, or `predict` finds them in the observation."""
    if has_mask(env.observation_space):
        return None
    infos = [vec_first_info(env, i, info) if episode_starts[i] else info for i, info in enumerate(step_infos)]
    if MASK_KEY in infos[0]:
        masks = [info[MASK_KEY] for info in infos]
    elif has_method:
        masks = env.env_method("action_masks")
    else:
        return None
    action_spec = ActionSpec(env.action_space)
    return np.stack([action_spec.flat_mask(mask, "the action mask") for mask in masks])
