"""Playing whole episodes, to see how good an agent is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollick import checks
from rollick.envs.player_map import ONE_PLAYER, PlayerMap
from rollick.errors import EnvError
from rollick.experience.rollout import Ending
from rollick.sampling.actor_set import map_players
from rollick.sampling.actors import Actor, as_actor
from rollick.sampling.sampler import Sampler
from rollick.sampling.worker import Job
from rollick.spaces.tree import Array

_LONGEST_GAME = 100_000  # in steps
_STEPS_AT_ONCE = 256  # rows are of no use here, so they are dropped this often


@dataclass(frozen=True)
class Evaluation:
    """The episodes that `evaluate` played.

    Attributes:
        returns: Each episode's return. In a game, this is the mean over the agents.
        lengths: Each episode's length. In a game, this counts the environment's steps, and not one agent's.
    """

    returns: Array
    lengths: Array

    @property
    def mean(self) -> float:
        """The mean of the returns."""
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        """The standard deviation of the returns."""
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
    fallback_action: Any = None,
) -> Evaluation:
    """Play `n_episodes` whole episodes. The model, and any run of it that is under way, stay as they are.

    Each environment owes an equal share of the episodes, so that short ones aren't favoured.

    Args:
        model: A model, its policy, or a function from a batch to its actions, or "random". For a game, it may be a dict
            with one of those for each agent.
        env: Anything that a `Sampler` takes.
        n_episodes: How many episodes to play in all.
        seed: Decides the episodes. None draws one.
        deterministic: Take the most likely action, and explore in no way.
        n_envs: How many environments to make from an id or a factory.
        fallback_action: The action that becomes legal where a mask leaves none. By default the model's.
    """
    n_episodes = checks.whole()("n_episodes", n_episodes)
    deterministic = checks.flag("deterministic", deterministic)
    players = list(model.values()) if isinstance(model, Mapping) else [model]
    fallback_action = choose_fallback_action(players, fallback_action)
    with Sampler(env, n_envs, backend="inline", seed=seed, fallback_action=fallback_action) as sampler:
        player_map = ONE_PLAYER
        if isinstance(model, Mapping):
            players, player_map = map_players(sampler.agent_groups, model)
        actors = [as_actor(player, deterministic) for player in players]
        episodes = play_episodes(sampler, actors, n_episodes, player_map)
    returns = [np.mean([ending.reward for ending in endings]) for endings in episodes]
    lengths = [endings[-1].moves for endings in episodes]
    return Evaluation(np.array(returns), np.array(lengths, np.int64))


def choose_fallback_action(players: Sequence[object], given: Any = None) -> Any:
    """The `fallback_action` that is given, or else that of the first player who has one, or else None."""
    if given is not None:
        return given
    for player in players:
        action = getattr(player, "fallback_action", None)
        if action is not None:
            return action
    return None


def equal_shares(total: int, n_shares: int) -> list[int]:
    """`total` split into whole numbers that differ by one at most, with the larger ones first."""
    return [(total + index) // n_shares for index in reversed(range(n_shares))]


def play_episodes(
    sampler: Sampler, actors: Sequence[Actor], n_episodes: int, player_map: PlayerMap = ONE_PLAYER
) -> list[list[Ending]]:
    """Play an equal share of `n_episodes` in each environment, and return each episode as its agents' endings.

    The episodes are in the order of their environments. The last ending of each has the episode's length in `moves`.
    """
    shares = equal_shares(n_episodes, sampler.n_envs)
    finished: list[list[list[Ending]]] = [[] for _ in shares]  # each environment's episodes
    running: list[list[Ending]] = [[] for _ in shares]  # the endings so far of each environment's present episode
    owed = shares
    steps_without_end = 0
    while any(owed):
        steps_without_end += _STEPS_AT_ONCE
        if sampler.agent_groups.is_game and steps_without_end > _LONGEST_GAME:
            raise EnvError(
                f"No game has ended in {_LONGEST_GAME:,} steps. Deterministic players can go round in circles, so give "
                "the game a time limit, or have them draw their actions."
            )
        job = Job(steps=_STEPS_AT_ONCE, quota=owed)
        rollout = sampler.collect_with(actors, job, keep=False, player_map=player_map)
        for ending in rollout.endings:
            running[ending.env].append(ending)
            if ending.moves is not None:  # the episode is over for all agents
                finished[ending.env].append(running[ending.env])
                running[ending.env] = []
                steps_without_end = 0
        # An end in the rows need not be that of a whole episode (an Atari game has several lives), so count anew.
        owed = [max(share - len(episodes), 0) for share, episodes in zip(shares, finished, strict=True)]
    return [episode for share, episodes in zip(shares, finished, strict=True) for episode in episodes[:share]]
