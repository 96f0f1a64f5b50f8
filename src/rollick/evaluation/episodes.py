"""Playing whole episodes, to see how good an agent is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollick import checks
from rollick.envs.player_map import ONE_PLAYER, PlayerMap
from rollick.errors import EnvError
from rollick.experience.rollout import Ending
from rollick.sampling.actor_set import seat
from rollick.sampling.actors import Actor, as_actor
from rollick.sampling.sampler import Sampler
from rollick.sampling.worker import Job
from rollick.spaces.tree import Array

_LONGEST_GAME = 100_000
_STEPS_AT_ONCE = 256  # rows are of no use here, so they are dropped this often


@dataclass(frozen=True)
class Evaluation:
    """The return and the length of each episode. In a game: the mean over the agents, and the environment's steps."""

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
    fallback_action = fallback_of(list(model.values()) if isinstance(model, Mapping) else [model], fallback_action)
    with Sampler(env, n_envs, backend="inline", seed=seed, fallback_action=fallback_action) as sampler:
        players, player_map = seat(sampler.agent_groups, model) if isinstance(model, Mapping) else ([model], ONE_PLAYER)
        played = play(sampler, [as_actor(player, deterministic) for player in players], n_episodes, player_map)
    returns = [np.mean([ending.episode.reward for ending in endings]) for endings in played]
    lengths = np.array([endings[-1].moves for endings in played], np.int64)
    return Evaluation(np.array(returns), lengths)


def fallback_of(players: Sequence[Any], given: Any) -> Any:
    """The `fallback_action` that is given, or else that of the first model that has one."""
    actions = (given, *(getattr(player, "fallback_action", None) for player in players))
    return next((action for action in actions if action is not None), None)


def play(
    sampler: Sampler, actors: Sequence[Actor], n_episodes: int, player_map: PlayerMap = ONE_PLAYER
) -> list[list[Ending]]:
    """The first episodes of each environment, each as the endings of all its agents."""
    shares = [(n_episodes + env) // sampler.n_envs for env in reversed(range(sampler.n_envs))]
    found: list[list[list[Ending]]] = [[[]] for _ in shares]  # the last of each is still running
    idle = 0
    # An end in the rows need not be that of a whole episode (an Atari game has several lives), so count anew.
    while any(owed := [max(share + 1 - len(own), 0) for share, own in zip(shares, found, strict=True)]):
        idle += _STEPS_AT_ONCE
        if sampler.agent_groups.is_game and idle > _LONGEST_GAME:
            raise EnvError(
                f"No game has ended in {_LONGEST_GAME:,} steps. Deterministic players can go round in circles, so give "
                "the game a time limit, or have them draw their actions."
            )
        for ending in sampler.collect_with(actors, Job(_STEPS_AT_ONCE, owed), False, player_map=player_map).endings:
            found[ending.episode.env][-1].append(ending)
            if ending.moves is not None:
                found[ending.episode.env].append([])
                idle = 0
    return [endings for share, own in zip(shares, found, strict=True) for endings in own[:share]]
