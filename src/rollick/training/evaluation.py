"""Playing whole episodes, to see how good an agent is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollick import checks
from rollick.experience.rollout import Episode
from rollick.sampling.actors import Actor, as_actor
from rollick.sampling.sampler import Sampler
from rollick.sampling.worker import Job
from rollick.spaces.tree import Array

_STEPS_AT_ONCE = 256  # rows are of no use here, so they are dropped this often


@dataclass(frozen=True)
class Evaluation:
    """The return and the length of each episode. In a game, both are the mean over the agents."""

    returns: Array
    lengths: Array

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())

    def __repr__(self) -> str:
        return f"Evaluation(mean={self.mean:.6g}, std={self.std:.4g}, episodes={len(self.returns)})"


def evaluate(
    model: Any,
    env: Any,
    n_episodes: int = 20,
    seed: int | None = None,
    *,
    deterministic: bool = True,
    n_envs: int | None = None,
) -> Evaluation:
    """Play `n_episodes` whole episodes. The model, and any run of it that is under way, stay as they are.

    Each environment owes an equal share of the episodes, so that short ones aren't favoured.

    Args:
        model: A model, its policy, or a function from a batch to its actions.
        env: Anything that a `Sampler` takes.
        n_episodes: How many episodes to play in all.
        seed: Decides the episodes. None draws one.
        deterministic: Take the most likely action, and explore in no way.
        n_envs: How many environments to make from an id or a factory.
    """
    n_episodes = checks.whole()("n_episodes", n_episodes)
    actor = as_actor(model, checks.flag("deterministic", deterministic))
    with Sampler(env, n_envs, backend="inline", seed=seed, fallback_action=fallback_of([model])) as sampler:
        episodes = play(sampler, [actor], n_episodes)
    returns = [np.mean([episode.reward for episode in ending]) for ending in episodes]
    lengths = np.array([np.mean([episode.length for episode in ending]) for ending in episodes])
    return Evaluation(np.array(returns), lengths if sampler._cast.is_game else lengths.astype(np.int64))


def fallback_of(players: Sequence[Any]) -> Any:
    """The `fallback_action` of the first model that has one."""
    actions = (getattr(player, "fallback_action", None) for player in players)
    return next((action for action in actions if action is not None), None)


def play(sampler: Sampler, actors: Sequence[Actor], n_episodes: int) -> list[list[Episode]]:
    """The first episodes of each environment, each as the entries of all its agents."""
    shares = [(n_episodes + env) // sampler.n_envs for env in reversed(range(sampler.n_envs))]
    found: list[list[list[Episode]]] = [[] for _ in shares]
    # An end in the rows need not be that of a whole episode (an Atari game has several lives), so count anew.
    while any(owed := [max(share - len(own), 0) for share, own in zip(shares, found, strict=True)]):
        for episode in sampler._collect(actors, Job(_STEPS_AT_ONCE, owed), keep=False).episodes:
            found[episode.env].append([episode])
    return [ending for share, own in zip(shares, found, strict=True) for ending in own[:share]]
