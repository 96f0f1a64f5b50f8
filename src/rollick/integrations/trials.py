"""Evaluation for the command line, where an episode must not go on for ever."""

import contextlib
from dataclasses import dataclass
from typing import Any

import gymnasium

from rollick.envs import source
from rollick.errors import ConfigError
from rollick.integrations.config.envs import EnvPlan
from rollick.training import evaluation

MAX_STEPS = 10_000
"""Where an episode is cut, in an environment that has no time limit of its own."""


@dataclass(frozen=True)
class Trial:
    result: evaluation.Evaluation
    n_cut: int

    def as_json(self) -> dict[str, Any]:
        result = self.result
        episodes = {"returns": result.returns.tolist(), "lengths": result.lengths.tolist(), "cut": self.n_cut}
        return {"mean": result.mean, "std": result.std} | episodes

    def __str__(self) -> str:
        result, count = self.result, len(self.result.returns)
        text = f"Evaluation: mean return {result.mean:.2f} +/- {result.std:.2f} over {count} episode{'s' * (count > 1)}"
        text += f", mean length {result.lengths.mean():.1f}."
        cut = f" {self.n_cut} of {count} ended only at the limit that `rollick eval --max-steps` sets."
        return text + cut if self.n_cut else text


class _Limit(gymnasium.wrappers.TimeLimit[Any, Any]):
    n_cut = 0

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        self.n_cut += bool(self._elapsed_steps == self._max_episode_steps and not terminated)
        return obs, reward, terminated, truncated, info


def _limited(env: Any, plan: EnvPlan, max_steps: int | None) -> Any:
    if not isinstance(env, gymnasium.Env):
        if max_steps is not None:
            raise ConfigError(f"--max-steps can't cut a game. Give {plan.id} a limit of its own, with --env-kwargs.")
        return env
    if max_steps is None and (source.is_atari(plan.id) or (env.spec is not None and env.spec.max_episode_steps)):
        return env
    return _Limit(env, max_steps or MAX_STEPS)


def evaluate(
    model: Any,
    plan: EnvPlan,
    n_episodes: int,
    seed: int | None,
    deterministic: bool = True,
    max_steps: int | None = None,
    instance: Any = None,
) -> Trial:
    """Play on `instance`, or on a new environment of the plan, and close it."""
    with contextlib.closing(plan.build() if instance is None else instance) as env:
        env = _limited(env, plan, max_steps)
        result = evaluation.evaluate(model, env, n_episodes, seed, deterministic=deterministic)
    return Trial(result, env.n_cut if isinstance(env, _Limit) else 0)
