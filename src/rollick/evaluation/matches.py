"""Playing two players against each other."""

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Unpack

from rollick import checks
from rollick.envs.source import fixes_count
from rollick.evaluation.episodes import choose_fallback_action, equal_shares, mean_return, play_episodes
from rollick.evaluation.keep_best import KeepBest, KeepBestOptions
from rollick.evaluation.seats import Seat, Side, choose_seats, seated
from rollick.evaluation.sharing import apart_from_training
from rollick.experience.rollout import Ending
from rollick.logging.outputs import printable
from rollick.sampling.sampler import Sampler
from rollick.selfplay.opponents import opened

Outcome = Literal["wins", "draws", "losses"]

_OUTCOMES: tuple[Outcome, ...] = ("wins", "draws", "losses")
_Z = 1.959964  # leaves 2.5% of a normal distribution above it
_GAMES_PER_ENV = 64  # a match has one more environment for each this many games
_MOST_ENVS = 16


@dataclass(frozen=True)
class Outcomes:
    """How many games the first player won, drew and lost, and the mean number of steps in those games.

    Attributes:
        mean_return: The mean return of the agents that the first player acted for.
        opponent_return: The mean return of the other agents.
    """

    wins: int
    draws: int
    losses: int
    mean_length: float
    mean_return: float = field(default=math.nan, kw_only=True, compare=False)
    opponent_return: float = field(default=math.nan, kw_only=True, compare=False)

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
        seats: For each agent or team that the first player acted for, the outcomes of those games.
    """

    seats: Mapping[Hashable, Outcomes]

    def __str__(self) -> str:
        rows = [["seat", "games", *_OUTCOMES, "length", "return", "opponent's"]]
        rows += [_table_row(seat, outcomes) for seat, outcomes in self.seats.items()]
        rows.append(_table_row("all", self))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """A notebook shows the same text as `print`."""
        printer.text(str(self))


def _table_row(name: Hashable, outcomes: Outcomes) -> list[str]:
    """The cells of one line of a printed `Match`."""
    shares = []
    for outcome in _OUTCOMES:
        share = getattr(outcomes, outcome) / outcomes.games
        low, high = outcomes.interval(outcome)
        shares.append(f"{share:.1%} ({low:.1%} to {high:.1%})")
    means = [f"{outcomes.mean_length:.1f}", f"{outcomes.mean_return:.4g}", f"{outcomes.opponent_return:.4g}"]
    return [printable(name), str(outcomes.games), *shares, *means]


class _GameResult(NamedTuple):
    """One game, as the first player sees it. It is won if `own_return` is above `return_to_beat`."""

    own_return: float
    opponent_return: float
    return_to_beat: float
    length: int


def match(
    first: Any,
    second: Any,
    env: Any,
    n_games: int = 100,
    seed: int | None = None,
    *,
    deterministic: bool = True,
    seats: Sequence[Any] | None = None,
    fallback_action: Any = None,
) -> Match:
    """Play games in which `first` takes each seat in turn, and `second` all the others.

    A game is won if the first player's return is above that of every other agent, and drawn if it equals the best.
    Where a seat is a team, the mean return of its agents is compared with the mean return of all others.

    Args:
        first: A model, its policy, a saved agent's path, a function from a batch to actions, or "random", which
            picks among the legal actions. For a team, it may be a dict with one of those for each of its agents.
        second: The opponent, in any of the forms that `first` takes.
        env: A PettingZoo environment, its id or its factory.
        n_games: How many games to play, shared equally among the seats.
        seed: Decides the games. None draws one.
        deterministic: Models take their most likely action.
        seats: What `first` plays in turn: agents, or teams. A team is a list of agents, or "adversary" for all
            "adversary_N". By default it is every agent. If a side is a dict, or a model whose spaces only some
            agents have, it is the one team that this leaves to `first`.
        fallback_action: The action that becomes legal where a mask leaves none. By default a model's.
    """
    n_games = checks.whole()("n_games", n_games)
    deterministic = checks.flag("deterministic", deterministic)
    sides = Side(first, deterministic), Side(second, deterministic)
    players = [player for side in sides for player in side.players]
    fallback_action = choose_fallback_action(players, fallback_action)
    n_envs = None if fixes_count(env) else min(1 + n_games // _GAMES_PER_ENV, _MOST_ENVS)

    results: dict[Hashable, list[_GameResult]] = {}
    with (
        apart_from_training(players, env),
        Sampler(env, n_envs, backend="inline", seed=seed, fallback_action=fallback_action) as sampler,
    ):
        agents = sampler.agent_groups.agents
        chosen = choose_seats(sampler.agent_groups, *sides, seats, n_games)
        for seat, share in zip(chosen, equal_shares(n_games, len(chosen)), strict=True):
            actors, player_map = seated(sampler.agent_groups, *sides, seat)
            games = play_episodes(sampler, actors, share, player_map)
            results[seat.name] = [_game_result(endings, agents, seat) for endings in games]

    games_differ = any(len(set(seat_results)) > 1 for seat_results in results.values())
    are_deterministic = all(getattr(actor, "greedy", False) for side in sides for actor in side.actors)
    if n_games > len(chosen) and are_deterministic and not games_differ:
        warnings.warn(
            "Both players are deterministic, and each seat's games all went the same way, so they count as one and "
            "the intervals are too narrow. Have them draw their actions: deterministic=False, or --stochastic.",
            stacklevel=2,
        )
    by_seat = {seat: _count_outcomes(seat_results) for seat, seat_results in results.items()}
    overall = _count_outcomes([result for seat_results in results.values() for result in seat_results])
    return Match(**vars(overall), seats=by_seat)


def _game_result(endings: list[Ending], agents: Sequence[Hashable], seat: Seat) -> _GameResult:
    """The result of a game in which the first player had `seat`. An agent that never joined has a return of 0."""
    others = [agent for agent in agents if agent not in seat.agents]
    opponent_return = mean_return(endings, others)
    return_to_beat = opponent_return if seat.is_team else max(mean_return(endings, [agent]) for agent in others)
    return _GameResult(mean_return(endings, seat.agents), opponent_return, return_to_beat, endings[-1].moves or 0)


def _count_outcomes(results: list[_GameResult]) -> Outcomes:
    wins = sum(result.own_return > result.return_to_beat for result in results)
    losses = sum(result.own_return < result.return_to_beat for result in results)
    n_games = len(results)
    return Outcomes(
        wins=wins,
        draws=n_games - wins - losses,
        losses=losses,
        mean_length=sum(result.length for result in results) / n_games,
        mean_return=sum(result.own_return for result in results) / n_games,
        opponent_return=sum(result.opponent_return for result in results) / n_games,
    )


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
        seats: Sequence[Any] | None = None,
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
        own = Side(self.model, self.deterministic)
        opponent = Side(self.opponent, self.deterministic)
        fallback_action = choose_fallback_action([self.model, *opponent.players])
        with (
            apart_from_training([self.model], self.env),
            Sampler(self.env, backend="inline", fallback_action=fallback_action) as trial,
        ):
            choose_seats(trial.agent_groups, own, opponent, self.seats, self.n_games)
        return super().on_training_start()

    def score(self) -> float:
        """The match's score. It is logged as "eval/score", beside the shares of the outcomes and both returns."""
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
        self.model.logger.record("eval/mean_return", result.mean_return)
        self.model.logger.record("eval/opponent_return", result.opponent_return)
        self.model.logger.record("eval/score", result.score)
        return result.score
