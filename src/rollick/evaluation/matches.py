"""Playing two players against each other."""

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Unpack

from rollick import checks
from rollick.envs.player_map import PlayerMap
from rollick.envs.source import fixes_count
from rollick.errors import ConfigError
from rollick.evaluation.episodes import choose_fallback_action, equal_shares, play_episodes
from rollick.evaluation.keep_best import KeepBest, KeepBestOptions
from rollick.evaluation.sharing import apart_from_training
from rollick.experience.rollout import Ending
from rollick.logging.outputs import printable
from rollick.sampling.actor_set import require_agents
from rollick.sampling.actors import as_actor
from rollick.sampling.sampler import Sampler
from rollick.selfplay.opponents import opened

Outcome = Literal["wins", "draws", "losses"]

_OUTCOMES: tuple[Outcome, ...] = ("wins", "draws", "losses")
_Z = 1.959964  # leaves 2.5% of a normal distribution above it
_GAMES_PER_ENV = 64  # a match has one more environment for each this many games
_MOST_ENVS = 16


@dataclass(frozen=True)
class Outcomes:
    """How many games the first player won, drew and lost, and the mean number of steps in those games."""

    wins: int
    draws: int
    losses: int
    mean_length: float

    @property
    def games(self) -> int:
        """The number of games."""
        return self.wins + self.draws + self.losses

    @property
    def score(self) -> float:
        """The first player's share of the points, from 0 to 1, with a draw as half a win."""
        return (self.wins + self.draws / 2) / self.games

    def interval(self, outcome: Outcome) -> tuple[float, float]:
        """The 95% interval of the share of "wins", "draws" or "losses" (Wilson, 1927)."""
        count = getattr(self, checks.one_of(*_OUTCOMES)("outcome", outcome))
        n = self.games
        centre = count + _Z**2 / 2
        half_width = _Z * math.sqrt(count * (n - count) / n + _Z**2 / 4)
        low = (centre - half_width) / (n + _Z**2)
        high = (centre + half_width) / (n + _Z**2)
        return max(0.0, low), min(1.0, high)


@dataclass(frozen=True)
class Match(Outcomes):
    """The first player's outcomes over all games of a match. Printing it gives a table.

    Attributes:
        seats: For each agent that the first player acted for, the outcomes of those games.
    """

    seats: Mapping[Hashable, Outcomes]

    def __str__(self) -> str:
        rows = [["seat", "games", *_OUTCOMES, "length"]]
        rows += [_table_row(seat, outcomes) for seat, outcomes in self.seats.items()]
        rows.append(_table_row("all", self))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines)


def _table_row(name: Hashable, outcomes: Outcomes) -> list[str]:
    """The cells of one line of a printed `Match`."""
    shares = []
    for outcome in _OUTCOMES:
        share = getattr(outcomes, outcome) / outcomes.games
        low, high = outcomes.interval(outcome)
        shares.append(f"{share:.1%} ({low:.1%} to {high:.1%})")
    return [printable(name), str(outcomes.games), *shares, f"{outcomes.mean_length:.1f}"]


class _GameResult(NamedTuple):
    """One game, as the first player sees it."""

    own_return: float
    best_other_return: float
    length: int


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
        first: A model, its policy, a saved agent's path, a function from a batch to actions, or "random", which
            picks among the legal actions.
        second: The opponent, in any of the forms that `first` takes.
        env: A PettingZoo environment, its id or its factory.
        n_games: How many games to play, shared equally among the seats.
        seed: Decides the games. None draws one.
        deterministic: Models take their most likely action.
        seats: The agents that `first` plays. By default all.
        fallback_action: The action that becomes legal where a mask leaves none. By default a model's.
    """
    n_games = checks.whole()("n_games", n_games)
    players = [opened(first), opened(second)]
    deterministic = checks.flag("deterministic", deterministic)
    actors = [as_actor(player, deterministic) for player in players]
    fallback_action = choose_fallback_action(players, fallback_action)
    n_envs = None if fixes_count(env) else min(1 + n_games // _GAMES_PER_ENV, _MOST_ENVS)

    results: dict[Hashable, list[_GameResult]] = {}
    with (
        apart_from_training(players, env),
        Sampler(env, n_envs, backend="inline", seed=seed, fallback_action=fallback_action) as sampler,
    ):
        agents = sampler.agent_groups.agents
        seats = _checked_seats(sampler, seats, n_games)
        for seat, share in zip(seats, equal_shares(n_games, len(seats)), strict=True):
            player_map = PlayerMap(tuple(0 if agent == seat else 1 for agent in agents))
            games = play_episodes(sampler, actors, share, player_map)
            results[seat] = [_game_result(endings, agents, seat) for endings in games]

    games_differ = any(len(set(seat_results)) > 1 for seat_results in results.values())
    are_deterministic = all(getattr(actor, "greedy", False) for actor in actors)
    if n_games > len(seats) and are_deterministic and not games_differ:
        warnings.warn(
            "Both players are deterministic, and each seat's games all went the same way, so they count as one and "
            "the intervals are too narrow. Have them draw their actions: deterministic=False, or --stochastic.",
            stacklevel=2,
        )
    by_seat = {seat: _count_outcomes(seat_results) for seat, seat_results in results.items()}
    overall = _count_outcomes([result for seat_results in results.values() for result in seat_results])
    return Match(**vars(overall), seats=by_seat)


def _checked_seats(sampler: Sampler, seats: Sequence[Hashable] | None, n_games: int) -> Sequence[Hashable]:
    """The agents that the first player acts for in turn. Arguments that can't make a match are refused."""
    if len(sampler.agent_groups.agents) < 2:
        raise ConfigError("A match needs a PettingZoo game of two agents or more. For one, use evaluate.")
    if seats is None:
        seats = sampler.agent_groups.agents
    if not (isinstance(seats, list | tuple) and seats and all(seats.count(seat) == 1 for seat in seats)):
        raise checks.refuse("seats", seats, "a list of different agents")
    require_agents(sampler.agent_groups, seats, "seats")
    if n_games < len(seats):
        raise ConfigError(f"n_games={n_games} leaves some of the {len(seats)} seats without a game. Play more.")
    return seats


def _game_result(endings: list[Ending], agents: Sequence[Hashable], seat: Hashable) -> _GameResult:
    """The result of a game in which the first player had `seat`. An agent that never joined has a return of 0."""
    returns = dict.fromkeys(agents, 0.0) | {ending.agent: ending.reward for ending in endings}
    own_return = returns.pop(seat)
    return _GameResult(own_return, best_other_return=max(returns.values()), length=endings[-1].moves or 0)


def _count_outcomes(results: list[_GameResult]) -> Outcomes:
    wins = sum(result.own_return > result.best_other_return for result in results)
    losses = sum(result.own_return < result.best_other_return for result in results)
    mean_length = sum(result.length for result in results) / len(results)
    return Outcomes(wins=wins, draws=len(results) - wins - losses, losses=losses, mean_length=mean_length)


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
        **options: Unpack[KeepBestOptions],
    ) -> None:
        super().__init__(**options)
        self.env = env
        self.opponent = opened(opponent)
        self.seats = seats
        self.n_games: int = checks.whole()("n_games", n_games)
        self.seed: int = checks.whole(0)("seed", seed)
        self.deterministic = checks.flag("deterministic", deterministic)

    def on_training_start(self) -> bool:
        """Refuse an opponent, a game or seats that can't make a match, without waiting for the first score."""
        as_actor(self.opponent)
        fallback_action = choose_fallback_action([self.model, self.opponent])
        with (
            apart_from_training([self.model], self.env),
            Sampler(self.env, backend="inline", fallback_action=fallback_action) as trial,
        ):
            _checked_seats(trial, self.seats, self.n_games)
        return super().on_training_start()

    def score(self) -> float:
        """The match's score. It is logged as "eval/score", beside the shares of wins, draws and losses."""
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
