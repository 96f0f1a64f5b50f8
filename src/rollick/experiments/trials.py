"""Evaluation for the command line, where an episode must not go on for ever."""

import contextlib
import dataclasses
from typing import Any

import gymnasium

from rollick.envs import source
from rollick.errors import ConfigError
from rollick.evaluation import episodes as evaluation
from rollick.evaluation.matches import Match, match
from rollick.experiments.config.envs import EnvPlan

MAX_STEPS = 10_000
"""Where an episode is cut, in an environment that has no time limit of its own."""


@dataclasses.dataclass(frozen=True)
class Trial:
    result: evaluation.Evaluation
    n_cut: int
    against_random: Match | None

    def as_json(self) -> dict[str, Any]:
        result = self.result
        episodes = {"returns": result.returns.tolist(), "lengths": result.lengths.tolist(), "cut": self.n_cut}
        games = {} if self.against_random is None else {"against_random": dataclasses.asdict(self.against_random)}
        return {"mean": result.mean, "std": result.std} | episodes | games

    def __str__(self) -> str:
        result, count = self.result, len(self.result.returns)
        text = f"Evaluation: mean return {result.mean:.2f} +/- {result.std:.2f} over {count} episode{'s' * (count > 1)}"
        text += f", mean length {result.lengths.mean():.1f}."
        if self.n_cut:
            text += f" {self.n_cut} of {count} ended only at the limit that `rollick eval --max-steps` sets."
        return text if self.against_random is None else f"{text}\nAgainst a random player:\n{self.against_random}"


class _Limit(gymnasium.wrappers.TimeLimit[Any, Any]):
    n_cut = 0

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        self.n_cut += bool(self._elapsed_steps == self._max_episode_steps and not terminated)
        return obs, reward, terminated, truncated, info


def _add_limit(env: Any, plan: EnvPlan, max_steps: int | None) -> tuple[Any, _Limit | None]:
    """The environment to play on, and its limit if it was given one."""
    if not isinstance(env, gymnasium.Env) or source.is_atari(plan.id):
        if max_steps is not None:
            remedy = (
                "max_episode_steps, which counts frames" if isinstance(env, gymnasium.Env) else "a limit of its own"
            )
            raise ConfigError(f"--max-steps can't cut {plan.id}. Give it {remedy}, with --env-kwargs.")
        return env, None
    if max_steps is None and env.spec is not None and env.spec.max_episode_steps:
        return env, None
    limit = _Limit(env, max_steps or MAX_STEPS)
    return limit, limit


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
        env, limit = _add_limit(env, plan, max_steps)
        result = evaluation.evaluate(model, env, n_episodes, seed, deterministic=deterministic)
    games = None
    # In self-play one seat's gain is often another's loss, so the mean says little.
    if instance is None and source.descends_from(env, "AECEnv") and (seats := len(env.possible_agents)) > 1:
        games = match(model, "random", plan.given, n_episodes * seats, seed, deterministic=deterministic)
    return Trial(result, 0 if limit is None else limit.n_cut, games)
