"""Playing two players against each other."""

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rollick import checks
from rollick.envs.player_map import PlayerMap
from rollick.envs.source import fixes_count
from rollick.errors import ConfigError
from rollick.evaluation.episodes import fallback_of, play
from rollick.evaluation.keep_best import KeepBest
from rollick.experience.rollout import Ending
from rollick.logging.outputs import printable
from rollick.sampling.actor_set import require_agents
from rollick.sampling.actors import as_actor
from rollick.sampling.sampler import Sampler
from rollick.selfplay.opponents import opened

_OUTCOMES: tuple[Literal["wins", "draws", "losses"], ...] = ("wins", "draws", "losses")
_Z = 1.959964  # leaves 2.5% of a normal distribution above it


@dataclass(frozen=True)
class Tally:
    """The first player's results, and the mean number of steps in those games."""

    wins: int
    draws: int
    losses: int
    mean_length: float

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses

    @property
    def score(self) -> float:
        """From 0 to 1, with a draw as half a win."""
        return (self.wins + self.draws / 2) / self.games

    def interval(self, outcome: Literal["wins", "draws", "losses"]) -> tuple[float, float]:
        """The 95% interval of an outcome's share (Wilson, 1927)."""
        count, n = getattr(self, checks.one_of(*_OUTCOMES)("outcome", outcome)), self.games
        centre, reach = count + _Z**2 / 2, _Z * math.sqrt(count * (n - count) / n + _Z**2 / 4)
        return max(0.0, (centre - reach) / (n + _Z**2)), min(1.0, (centre + reach) / (n + _Z**2))


@dataclass(frozen=True)
class Match(Tally):
    """The tally over all games. `seats` has one for each agent that the first player was."""

    seats: Mapping[Hashable, Tally]

    def __str__(self) -> str:
        rows = [["seat", "games", *_OUTCOMES, "length"]]
        for name, tally in (*self.seats.items(), ("all", self)):
            shares = [
                "{:.1%} ({:.1%} to {:.1%})".format(getattr(tally, outcome) / tally.games, *tally.interval(outcome))
                for outcome in _OUTCOMES
            ]
            rows.append([printable(name), str(tally.games), *shares, f"{tally.mean_length:.1f}"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def match(
    first: Any,
    second: Any,
    env: Any,
    n_games: int = 100,
    seed: int | None = None,
    *,
    deterministic: bool = True,
    seats: Sequence[Hashable] | None = None,
    fallback_action: Any = None,
) -> Match:
    """Play games in which `first` takes each seat in turn, and `second` all the others.

    A game is won if the first player's return is above that of every other agent, and drawn if it equals the best.

    Args:
        first: A model, its policy, a saved agent's path, a function from a batch to actions, or "random".
        second: The same. "random" picks among the legal actions.
        env: A PettingZoo environment, its id or its factory.
        n_games: How many games to play, shared equally among the seats.
        seed: Decides the games. None draws one.
        deterministic: Models take their most likely action.
        seats: The agents that `first` plays. By default all.
        fallback_action: The action that becomes legal where a mask leaves none. By default a model's.
    """
    n_games, players = checks.whole()("n_games", n_games), [opened(first), opened(second)]
    actors = [as_actor(player, checks.flag("deterministic", deterministic)) for player in players]
    n_envs = None if fixes_count(env) else min(1 + n_games // 64, 16)
    with Sampler(
        env, n_envs, backend="inline", seed=seed, fallback_action=fallback_of(players, fallback_action)
    ) as sampler:
        agents, seats = sampler.agent_groups.agents, _seats(sampler, seats, n_games)
        results = {}
        for index, name in enumerate(seats):
            player_map = PlayerMap(tuple(int(agent != name) for agent in agents))
            games = play(sampler, actors, (n_games + len(seats) - 1 - index) // len(seats), player_map)
            results[name] = [_result(endings, agents, name) for endings in games]
    varies = any(len(set(own)) > 1 for own in results.values())
    if n_games > len(seats) and not varies and all(getattr(actor, "greedy", False) for actor in actors):
        warnings.warn(
            "Both players are deterministic, and each seat's games all went the same way, so they count as one and "
            "the intervals are too narrow. Have them draw their actions: deterministic=False, or --stochastic.",
            stacklevel=2,
        )
    whole = _tally([result for own in results.values() for result in own])
    return Match(**vars(whole), seats={name: _tally(own) for name, own in results.items()})


def _seats(sampler: Sampler, seats: Any, n_games: int) -> Sequence[Hashable]:
    if len(sampler.agent_groups.agents) < 2:
        raise ConfigError("A match needs a PettingZoo game of two agents or more. For one, use evaluate.")
    seats = sampler.agent_groups.agents if seats is None else seats
    if not (isinstance(seats, list | tuple) and seats and all(seats.count(seat) == 1 for seat in seats)):
        raise checks.refuse("seats", seats, "a list of different agents")
    require_agents(sampler.agent_groups, seats, "seats")
    if n_games < len(seats):
        raise ConfigError(f"n_games={n_games} leaves some of the {len(seats)} seats without a game. Play more.")
    return seats


class _Result(NamedTuple):
    own: float
    best_other: float
    length: int


def _result(endings: list[Ending], agents: Sequence[Hashable], seat: Hashable) -> _Result:
    """An agent that never joined has a return of 0."""
    returns = dict.fromkeys(agents, 0.0) | {ending.episode.agent: ending.episode.reward for ending in endings}
    return _Result(returns.pop(seat), max(returns.values()), endings[-1].moves or 0)


def _tally(results: list[_Result]) -> Tally:
    wins, losses = sum(r.own > r.best_other for r in results), sum(r.own < r.best_other for r in results)
    return Tally(wins, len(results) - wins - losses, losses, sum(r.length for r in results) / len(results))


class Matcher(KeepBest):
    """A callback that scores the model by a match against `opponent`: from 0 to 1, with a draw as half a win.

    The arguments are those of `rollick.match`, and then those of `KeepBest`.
    """

    def __init__(
        self,
        env: Any,
        opponent: Any = "random",
        n_games: int = 100,
        seed: int = 0,
        *,
        deterministic: bool = True,
        seats: Sequence[Hashable] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.env, self.opponent, self.seats = env, opened(opponent), seats
        self.n_games: int = checks.whole()("n_games", n_games)
        self.seed: int = checks.whole(0)("seed", seed)
        self.deterministic = checks.flag("deterministic", deterministic)

    def on_training_start(self) -> bool:
        as_actor(self.opponent)  # bad arguments are refused now, and not at the first score
        with Sampler(
            self.env, backend="inline", fallback_action=fallback_of([self.model, self.opponent], None)
        ) as game:
            _seats(game, self.seats, self.n_games)
        return super().on_training_start()

    def score(self) -> float:
        result = match(
            self.model,
            self.opponent,
            self.env,
            self.n_games,
            self.seed,
            deterministic=self.deterministic,
            seats=self.seats,
        )
        for outcome in _OUTCOMES:
            self.model.logger.record(f"eval/{outcome}", getattr(result, outcome) / result.games)
        self.model.logger.record("eval/score", result.score)
        return result.score
