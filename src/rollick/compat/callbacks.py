"""An SB3 `BaseCallback` as one of ours."""

import copy
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch

from rollick.envs.source import descends_from
from rollick.errors import ConfigError, RollickError
from rollick.experience.rollout import Rollout
from rollick.training.callbacks import Callback

_ABSENT = (
    "rollout_buffer", "obs_tensor", "buffer_actions", "n_rollout_steps", "num_collected_steps",
    "num_collected_episodes", "infos", "values", "log_probs",
)  # fmt: skip


class Locals(dict[str, Any]):
    """A name that SB3 has and we don't is an error even for `get`, or the callback would carry on without it."""

    stepping = False

    def __missing__(self, name: str) -> Any:
        raise _MissingError(
            f"self.locals has no {name!r} here, only {sorted(self)}. 'infos' needs Gymnasium environments or a VecEnv, "
            "and the inline or thread backend. For all else, a rollick.Callback is given the whole rollout."
        )

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self or (self.stepping and name in _ABSENT) else default


class _MissingError(RollickError, KeyError):
    __str__ = RollickError.__str__


class Tap:
    """Stands in for an environment's `step` during a run and keeps the result, since a rollout holds no `info`."""

    def __init__(self, env: Any, run: Any) -> None:
        self.env, self.run = env, run
        self.result: Any = None
        self.inner, self.had_own = env.step, "step" in vars(env)
        env.step = self

    @classmethod
    def on(cls, env: Any, run: Any) -> "Tap":
        if isinstance(env.step, Tap):  # another callback's, or left by a run that raised
            env.step.run = run
            return env.step
        return cls(env, run)

    def __call__(self, action: Any) -> Any:
        result = self.inner(action)
        if self.run.lead.run is not self.run:
            self.remove()
        elif len(result) == 5:  # the environment may use these objects again when it is reset
            self.result = copy.deepcopy((result[0] if result[2] or result[3] else None, result[4]))
        else:
            self.result = result
        return result

    def remove(self) -> None:
        if vars(self.env).get("step") is self:
            del self.env.step
            if self.had_own:
                self.env.step = self.inner


def adapted_callback(given: object) -> object:
    """An `Adapter` around `given`, if that is one of SB3's callbacks. Anything else comes back as it is."""
    if any(base.__module__ == "stable_baselines3.common.callbacks" for base in type(given).__mro__):
        return Adapter(given)
    return given


class Adapter(Callback):
    def __init__(self, theirs: Any) -> None:
        self.theirs = theirs

    def before_backend_choice(self, sampler: Any) -> None:
        sampler.local_envs()  # so that whether the callback reaches them doesn't depend on timing

    def on_training_start(self) -> None:
        model, run = self.model, self.model.parts.run
        assert run is not None
        if run.sampler.agent_groups.is_game:
            raise ConfigError("An SB3 callback knows only one agent to an environment. Write a rollick.Callback.")
        for member in _family(self.theirs) if model.uses_replay else ():
            if descends_from(member, "CheckpointCallback") and member.save_replay_buffer:
                raise ConfigError(
                    "CheckpointCallback(save_replay_buffer=True) can't be honoured, since a buffer has no file of its "
                    "own. learn(checkpoint_dir=...) keeps it, with the rest of the run."
                )
        envs = run.sampler.local_envs() or []
        self._batched = any(descends_from(env, "VecEnv") for env in envs)
        self._taps = [Tap.on(env, run) for env in envs if self._batched or descends_from(env, "Env")]
        self._locals = Locals(self=model, env=model.get_env(), total_timesteps=run.total, callback=self.theirs)
        if model.uses_replay:
            self._locals["replay_buffer"] = cast(Any, model).replay_buffer
        self.theirs.init_callback(model)
        self.theirs.on_training_start(self._locals, {})

    def on_rollout_start(self) -> None:
        self._lengths: Any = 0
        self._steps = self._episodes = 0
        self.theirs.on_rollout_start()

    def on_step(self, rollout: Rollout) -> bool:
        table = rollout.tables[0]
        lengths, waiting = table.cursors - table.history, table.waiting_rows()
        # An environment that has met its quota of episodes, or that is being reset, takes no step.
        stepped, self._lengths = lengths > self._lengths, lengths
        rows, spec = waiting - (lengths > 0), table.layout.spec
        terminated, truncated = (table[name][rows] & stepped for name in ("terminated", "truncated"))
        actions, rewards = [leaf[rows] for leaf in table.leaves("action")], np.where(stepped, table["reward"][rows], 0)
        step = {
            "new_obs": spec.obs.nest([leaf[waiting] for leaf in table.leaves("obs")]),
            "actions": spec.action.tree.nest(actions),
            "clipped_actions": spec.action.tree.nest(spec.action.clip(actions)),
            "rewards": rewards.astype(np.float32),
            "dones": terminated | truncated,
            "n_steps": self._steps,
        }
        if "value" in self.model.policy.action_head.columns:
            step["values"] = torch.from_numpy(table["value"][rows])[:, None]
            step["log_probs"] = torch.from_numpy(table["log_prob"][rows])
        if self._batched:
            step["infos"] = self._taps[0].result[3]
        elif self._taps:
            ended = {episode.env: episode for episode in rollout.episodes[self._episodes :]}
            step["infos"] = [
                _info(tap.result, terminated[i], truncated[i], ended.get(i)) if stepped[i] else {}
                for i, tap in enumerate(self._taps)
            ]
        self._steps, self._episodes = self._steps + 1, len(rollout.episodes)
        self._locals.stepping = True
        self.theirs.update_locals(step)
        return bool(self.theirs.on_step())

    def on_rollout_end(self, rollout: Rollout) -> None:
        self.theirs.on_rollout_end()

    def on_training_end(self) -> None:
        for tap in self._taps:
            tap.remove()
        self.theirs.on_training_end()

    def state_dict(self) -> Mapping[str, Any]:
        """The attributes that are numbers, such as `n_calls` and `best_mean_reward`."""
        members = (vars(member).items() for member in _family(self.theirs))
        return {"numbers": [{name: v for name, v in own if isinstance(v, numbers.Real)} for own in members]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for member, own in zip(_family(self.theirs), state["numbers"], strict=True):
            vars(member).update(own)


def _info(result: Any, terminated: Any, truncated: Any, episode: Any) -> dict[str, Any]:
    """What a VecEnv of monitored environments would have made of it."""
    last_obs, given = result
    info: dict[str, Any] = given | {"TimeLimit.truncated": bool(truncated and not terminated)}
    if terminated or truncated:
        info["terminal_observation"] = last_obs
        if episode is not None and "episode" not in info:
            info["episode"] = {"r": episode.reward, "l": episode.length}
    return info


def _family(callback: Any) -> Iterator[Any]:
    yield callback
    inner = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    for child in [*inner, *getattr(callback, "callbacks", ())]:
        if descends_from(child, "BaseCallback"):
            yield from _family(child)
