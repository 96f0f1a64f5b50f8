"""Evaluation for the command line, where an episode must not go on for ever."""

import contextlib
import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
import optree

from rollick.envs import source
from rollick.errors import ConfigError
from rollick.evaluation import episodes as evaluation
from rollick.evaluation.matches import Match, match
from rollick.experiments.config.envs import EnvPlan
from rollick.training.model import Model

MAX_STEPS = 10_000
"""Where an episode is cut, in an environment that has no time limit of its own."""


@dataclasses.dataclass(frozen=True)
class Trial:
    """The outcome of an evaluation from the command line. Its text is the report that the command prints.

    Attributes:
        result: The returns and the lengths of the episodes.
        own: Those of the evaluated agent's team, where a game has other players. Otherwise `result`.
        n_cut: How many episodes ended only at the step limit that the evaluation added.
        against_random: In a turn-based game, a match against a random player.
    """

    result: evaluation.Evaluation
    own: evaluation.Evaluation
    n_cut: int
    against_random: Match | None

    def as_json(self) -> dict[str, object]:
        """The content of a run's evaluation.json, which `rollick eval --json` prints too."""
        content: dict[str, object] = {
            "mean": self.own.mean,
            "std": self.own.std,
            "returns": self.own.returns.tolist(),
            "lengths": self.result.lengths.tolist(),
            "cut": self.n_cut,
        }
        if self.result.info:
            content["info"] = optree.tree_map(np.ndarray.tolist, dict(self.result.info))  # type: ignore[arg-type]
        if len(self.result.teams) > 1:
            content["teams"] = {
                name: {"mean": team.mean, "std": team.std, "returns": team.returns.tolist()}
                for name, team in self.result.teams.items()
            }
        if self.against_random is not None:
            content["against_random"] = dataclasses.asdict(self.against_random)
        return content

    def __str__(self) -> str:
        result = self.result
        count = len(result.returns)
        episodes = "episodes" if count > 1 else "episode"
        if len(result.teams) > 1:
            returns = ", ".join(f"{team.mean:.2f} +/- {team.std:.2f} for {name}" for name, team in result.teams.items())
        else:
            returns = f"{result.mean:.2f} +/- {result.std:.2f}"
        text = f"Evaluation: mean return {returns} over {count} {episodes}"
        text += f", mean length {result.lengths.mean():.1f}."
        if self.n_cut:
            text += f" {self.n_cut} of {count} ended only at the limit that `rollick eval --max-steps` sets."
        for key, mean in evaluation.info_means(result).items():
            text += f"\nMean info[{key!r}] at an episode's end: {mean:.6g}."
        if self.against_random is not None:
            text += f"\nAgainst a random player:\n{self.against_random}"
        return text


class CountingTimeLimit(gymnasium.wrappers.TimeLimit[Any, Any]):
    """A time limit that counts the episodes it cuts, in `n_cut`."""

    n_cut = 0

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        if self._elapsed_steps == self._max_episode_steps and not terminated:
            self.n_cut += 1
        return obs, reward, terminated, truncated, info


def can_be_cut(env: object) -> bool:
    """Whether `time_limit` can end the episodes of an instance."""
    return isinstance(env, gymnasium.Env) and not source.descends_from(env.unwrapped, "AtariEnv")


def time_limit(env: Any, max_steps: int | None) -> CountingTimeLimit | None:
    """`env` within a time limit. None if it can't be given one, or has its own and `max_steps` asks for no other."""
    if not can_be_cut(env):
        return None
    if max_steps is None and env.spec is not None and env.spec.max_episode_steps:
        return None
    return CountingTimeLimit(env, max_steps or MAX_STEPS)


def evaluate(
    model: Model | Mapping[Hashable, Any],
    plan: EnvPlan,
    n_episodes: int,
    seed: int | None,
    deterministic: bool = True,
    max_steps: int | None = None,
    instance: Any = None,
    scored: Model | None = None,
    info_keys: evaluation.InfoKeys | None = None,
) -> Trial:
    """Play `n_episodes` on `instance`, or else on a new environment of the plan, and close the environment.

    Episodes are cut at `max_steps`, or at `MAX_STEPS` if they have no limit. Without an `instance`, a turn-based game
    is also played against a random player, `n_episodes` times in each seat, unless `model` is a dict by agent.
    Of such a dict's players, the evaluated agent is `scored`, or else the first that is a model.
    """
    env = plan.build() if instance is None else instance
    with contextlib.closing(env):
        if max_steps is not None and not can_be_cut(env):
            is_gymnasium = isinstance(env, gymnasium.Env)
            remedy = "max_episode_steps, which counts frames" if is_gymnasium else "a limit of its own"
            raise ConfigError(f"--max-steps can't cut {plan.id}. Give it {remedy}, with --env-kwargs.")
        limit = time_limit(env, max_steps)
        played = env if limit is None else limit
        result = evaluation.evaluate(model, played, n_episodes, seed, deterministic=deterministic, info_keys=info_keys)
    own = result
    if isinstance(model, Mapping):
        scored = scored or next((player for player in model.values() if isinstance(player, Model)), None)
        if scored is not None:
            own = evaluation.team_of(scored, model, result)
    against_random = None
    if instance is None and not isinstance(model, Mapping) and source.descends_from(env, "AECEnv"):
        n_seats = len(env.possible_agents)
        if n_seats > 1:  # in self-play one seat's gain is often another's loss, so the mean says little
            n_games = n_episodes * n_seats
            against_random = match(model, "random", plan.given, n_games, seed, deterministic=deterministic)
    return Trial(result, own, n_cut=0 if limit is None else limit.n_cut, against_random=against_random)
