"""Evaluation for the command line, where an episode must not go on for ever."""

from dataclasses import dataclass
from typing import Any

import gymnasium

from rollick.envs import source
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
        result = self.result
        text = f"Evaluation: mean return {result.mean:.2f} +/- {result.std:.2f} over {len(result.returns)} episodes"
        text += f", mean length {result.lengths.mean():.1f}."
        cut = f" {self.n_cut} of them had not ended and were cut. `rollick eval --max-steps` sets that limit."
        return text + cut if self.n_cut else text


class _Limit(gymnasium.wrappers.TimeLimit[Any, Any]):
    n_cut = 0

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        self.n_cut += self._elapsed_steps == self._max_episode_steps and not terminated
        return obs, reward, terminated, truncated, info


def make_limited(plan: EnvPlan, max_steps: int | None, **kwargs: Any) -> Any:
    env = plan(**kwargs)
    if not isinstance(env, gymnasium.Env):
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
) -> Trial:
    made = []

    def make() -> Any:
        made.append(make_limited(plan, max_steps))
        return made[-1]

    result = evaluation.evaluate(model, make, n_episodes, seed, deterministic=deterministic)
    return Trial(result, sum(env.n_cut for env in made if isinstance(env, _Limit)))
