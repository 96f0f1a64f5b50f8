"""What to try next, what to try again, and which runs to stop early. All of it follows from the records."""

import itertools
import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import optuna

from rollick.experiments.tuning.ledger import DEFAULTS, Record
from rollick.experiments.tuning.ranges import Choices
from rollick.experiments.tuning.runs import Goal, Progress
from rollick.experiments.tuning.space import Point, Space

N_LEADERS = 3
"""How many of the best candidates get more seeds, and at most go on to the confirmation."""
MOST_SEEDS = 3
"""How many runs a candidate may get in the search."""

_N_RANDOM = 6  # candidates that are known before the tree-structured Parzen estimator takes over
_MOST_DRAWS = 20  # of Optuna's, for one point that is new
_FEWEST_RIVALS = 3  # for a run to be pruned
_MOST_AHEAD = (0.6, 0.5, 0.75)  # at each look, the share of rivals that may be ahead of a run that goes on
_PLATEAU = 0.75  # a run goes on if more than this share of its rivals have its very score
_PATIENCE = 3  # a run is pruned when it has taken this many times the best candidate's time to the threshold

Runs = Mapping[int, Sequence[Record]]
"""The runs of the search, by their candidates' numbers."""


def standing(runs: Sequence[Record], goal: Goal) -> tuple[float, ...]:
    """A key that sorts candidates from worst to best: the failed, those that were stopped, and then the finished.

    The finished go by how often and then how soon they reached a threshold, by their mean score, and last by their
    scores along the way, which tell apart those that all end at the highest score.
    """
    if any(run.ending == "failed" for run in runs):
        return (0,)
    finished = [run for run in runs if run.score is not None]
    if not finished:
        looks = runs[0].looks
        return (1, len(looks), goal.merit(looks[-1]) if looks else 0.0)
    times = [run.seconds for run in finished if run.reached]
    scores = [goal.merit(run.score) for run in finished if run.score is not None]
    along_the_way = [goal.merit(look) for run in finished for look in run.looks]
    return (
        2,
        len(times) / len(finished),
        -statistics.fmean(times or [0.0]),
        statistics.fmean(scores),
        statistics.fmean(along_the_way or scores),
    )


def leaders(searched: Runs, goal: Goal) -> list[int]:
    """The best few candidates that have finished and never failed, the best first. The defaults aren't among them."""
    standings = {candidate: standing(runs, goal) for candidate, runs in searched.items() if candidate != DEFAULTS}
    finished = [candidate for candidate, key in standings.items() if key[0] == 2]
    return sorted(finished, key=standings.__getitem__, reverse=True)[:N_LEADERS]


def promising(searched: Runs, goal: Goal, running: Collection[int]) -> int | None:
    """The leader that most needs another seed, if any does. One that is no better than the worst run needs none."""
    looks = [goal.merit(look) for runs in searched.values() for run in runs for look in run.looks]
    scores = [goal.merit(run.score) for runs in searched.values() for run in runs if run.score is not None]
    worst = min(looks + scores, default=math.inf)
    eligible = [
        candidate
        for candidate in leaders(searched, goal)
        if candidate not in running
        and len(searched[candidate]) < MOST_SEEDS
        and any(run.reached or (run.score is not None and goal.merit(run.score) > worst) for run in searched[candidate])
    ]
    return min(eligible, key=lambda candidate: len(searched[candidate]), default=None)


def is_behind(progress: Progress, searched: Runs, goal: Goal) -> bool:
    """Whether too many candidates had a better score at the run's latest look.

    A tie counts half. So where rewards are sparse and nearly all runs have the same score, they go on, and once many
    have left that plateau, those that are still on it stop. A pruner that compares with a quantile can't do both.
    """
    if not progress.looks:
        return False
    index = len(progress.looks) - 1
    own = goal.merit(progress.looks[index])
    rivals = [goal.merit(runs[0].looks[index]) for runs in searched.values() if len(runs[0].looks) > index]
    if len(rivals) < _FEWEST_RIVALS:
        return False
    n_ahead = sum(rival > own for rival in rivals) + sum(rival == own for rival in rivals) / 2
    is_plateau = rivals.count(own) > _PLATEAU * len(rivals)
    return not is_plateau and n_ahead / len(rivals) > _MOST_AHEAD[index]


def is_outrun(progress: Progress, searched: Runs) -> bool:
    """Whether a run has taken far longer than a candidate that has always reached the threshold."""
    times = [
        statistics.fmean(run.seconds for run in runs) for runs in searched.values() if all(run.reached for run in runs)
    ]
    return progress.seconds > _PATIENCE * min(times, default=math.inf)


def propose(space: Space, searched: Runs, running: Collection[Point], goal: Goal, seed: Sequence[int]) -> Point | None:
    """New settings to try: first the centre of the space, then Optuna's. None if a small space has none left.

    Args:
        running: The points of the candidates that have no record yet.
        seed: Decides the draws.
    """
    points = {candidate: runs[0].point for candidate, runs in searched.items()}
    tried = [space.plan_at(point).settings for point in (None, *points.values(), *running)]

    def is_new(point: Point) -> bool:
        return space.plan_at(point).settings not in tried

    if is_new(space.centre()):
        return space.centre()

    random = np.random.default_rng(seed)
    standings = {candidate: standing(runs, goal) for candidate, runs in searched.items()}
    # Optuna would take the earliest of equals for the best, and so stay near the defaults on a plateau.
    order = sorted(searched, key=lambda candidate: (standings[candidate], random.random()))
    finished = [key for key in standings.values() if key[0] == 2]
    is_informed = len(searched) >= _N_RANDOM and len(set(finished)) > 1
    distributions = {key.name: dimension.distribution() for key, dimension in space.dimensions.items()}
    sampler_seed = int(random.integers(2**31))
    samplers: list[optuna.samplers.BaseSampler] = [optuna.samplers.RandomSampler(sampler_seed)]
    if is_informed:
        samplers.insert(0, optuna.samplers.TPESampler(n_startup_trials=0, multivariate=True, seed=sampler_seed))

    # A further seed changes a candidate's standing, and Optuna's finished trials can't change. So the study is made
    # anew, with ranks for values, which are all that its estimator goes by.
    with _quiet_optuna():
        study = optuna.create_study(direction="maximize")
        for rank, candidate in enumerate(order):
            point = points[candidate] or space.nearest_to_start()
            study.add_trial(optuna.trial.create_trial(params=point, distributions=distributions, value=rank))
        for study.sampler in samplers:
            for _ in range(_MOST_DRAWS):
                point = study.ask(distributions).params
                if is_new(point):
                    return point
    return next(filter(is_new, _all_points(space)), None)


def _all_points(space: Space) -> Iterator[Point]:
    """Every point of a space of choices, and of a range its ends and its centre."""
    axes = [
        range(len(dimension.values))
        if isinstance(dimension, Choices)
        else (dimension.low, dimension.centre(), dimension.high)
        for dimension in space.dimensions.values()
    ]
    for coordinates in itertools.product(*axes):
        yield {key.name: coordinate for key, coordinate in zip(space.dimensions, coordinates, strict=True)}


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    """Keep Optuna from announcing each study."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
