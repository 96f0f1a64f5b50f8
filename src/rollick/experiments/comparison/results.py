"""The results of a run, and of all the runs of one entrant."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollick.experiments.comparison.curves import WINDOW, Point, first_to_reach
from rollick.experiments.statistics import Interval, bootstrap_interval, interquartile_mean


@dataclass(frozen=True)
class RunResult:
    """How one entrant did on one seed.

    Attributes:
        folder: The run's folder, as `rollick train` writes it. The agent is its agent.zip.
        score: None if the run failed, or if it wasn't evaluated and ended no episode.
        error: Why the run failed, or None.
        measure: What the score is, in words.
        curve: The mean return of the latest training episodes, against steps and seconds.
        window: How many episodes a point of the curve is the mean of.
    """

    seed: int
    folder: Path
    score: float | None
    error: str | None
    measure: str | None = field(repr=False)
    curve: Sequence[Point] = field(repr=False)
    window: int = field(default=WINDOW, repr=False)


@dataclass(frozen=True, repr=False)
class EntrantResult:
    """How one entrant did on all the seeds.

    Attributes:
        origin: A few words on where its settings come from.
        steps: How many steps each run was to take.
        threshold: The return that the runs are timed to, if there is one.
        runs: One for each seed, failed ones too.
    """

    name: str
    origin: str
    steps: int
    threshold: float | None
    runs: Sequence[RunResult]

    @property
    def scores(self) -> list[float]:
        """The scores of the runs that finished."""
        return [run.score for run in self.runs if run.score is not None]

    @property
    def iqm(self) -> float | None:
        """The interquartile mean of the `scores`. None if there are none."""
        return interquartile_mean(self.scores) if self.scores else None

    @functools.cached_property
    def interval(self) -> Interval | None:
        """The 95% bootstrap interval of `iqm`. None with fewer than two scores."""
        return bootstrap_interval(self.scores)

    @property
    def n_reached(self) -> int:
        """How many runs reached the threshold."""
        return sum(self._arrival(run) is not None for run in self.runs)

    @property
    def steps_to_threshold(self) -> float | None:
        """The median over all runs. None unless more than half of them reached the threshold."""
        return _median([None if point is None else point.steps for point in map(self._arrival, self.runs)])

    @property
    def seconds_to_threshold(self) -> float | None:
        """The median over all runs. None unless more than half of them reached the threshold."""
        return _median([None if point is None else point.seconds for point in map(self._arrival, self.runs)])

    @property
    def seconds(self) -> float | None:
        """The median time of training, over the runs that finished."""
        return _median([run.curve[-1].seconds for run in self.runs if run.curve])

    def as_json(self, within: Path) -> dict[str, Any]:
        """The entrant's part of summary.json, which lies in the folder `within`."""
        return {
            "settings": self.origin,
            "steps": self.steps,
            "scores": self.scores,
            "iqm": self.iqm,
            "interval": None if self.interval is None else list(self.interval),
            "failed": sum(run.error is not None for run in self.runs),
            "reached": self.n_reached,
            "steps_to_threshold": self.steps_to_threshold,
            "seconds_to_threshold": self.seconds_to_threshold,
            "seconds": self.seconds,
            "runs": [self._run_as_json(run, within) for run in self.runs],
        }

    def __repr__(self) -> str:
        interval = self.interval and f"({self.interval.low:.6g}, {self.interval.high:.6g})"
        iqm = None if self.iqm is None else f"{self.iqm:.6g}"
        return f"EntrantResult({self.name!r}, iqm={iqm}, interval={interval}, runs={len(self.runs)})"

    def _arrival(self, run: RunResult) -> Point | None:
        return None if self.threshold is None else first_to_reach(run.curve, self.threshold)

    def _run_as_json(self, run: RunResult, within: Path) -> dict[str, Any]:
        arrival = self._arrival(run)
        return {
            "seed": run.seed,
            "folder": run.folder.relative_to(within).as_posix(),
            "score": run.score,
            "error": run.error,
            "steps": run.curve[-1].steps if run.curve else None,
            "seconds": run.curve[-1].seconds if run.curve else None,
            "steps_to_threshold": None if arrival is None else arrival.steps,
            "seconds_to_threshold": None if arrival is None else arrival.seconds,
        }


def _median(values: Sequence[float | None]) -> float | None:
    """The median of values among which None stands for "never", as it does in the answer."""
    if not values:
        return None
    median = statistics.median([math.inf if value is None else value for value in values])
    return None if median == math.inf else median
