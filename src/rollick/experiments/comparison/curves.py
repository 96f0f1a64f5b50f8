"""A run's learning curve: the mean return of its latest training episodes, against steps and seconds."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rollick.errors import ConfigError
from rollick.experiments.pool import Report
from rollick.files import archive
from rollick.learning.updates import Update
from rollick.training.callbacks import Callback

CURVE = "curve.csv"
"""The curve's file in a run's folder."""
WINDOW = 20
"""The most episodes that a point is the mean of. The logs' 100 would lag far behind a run of few episodes."""

_POINTS = 200  # of a whole run, at most
_REPORT_SECONDS = 0.5


class Point(NamedTuple):
    """A point of a curve.

    Attributes:
        seconds: The time of training so far, without that of starting up.
        mean_return: NaN until an episode has ended.
        is_full: Whether the mean is of a whole window of episodes.
    """

    steps: int
    seconds: float
    mean_return: float
    is_full: bool

    def as_line(self) -> str:
        """The point as a line of the curve's file."""
        return f"{self.steps},{self.seconds!r},{self.mean_return!r},{self.is_full:d}\n"


def window_for(stats_window_size: int) -> int:
    """How many episodes a point is the mean of, for a model that keeps its last `stats_window_size` episodes."""
    return min(WINDOW, stats_window_size)


def read_curve(folder: Path) -> list[Point]:
    """The points in a run's folder, without a last line that a kill has cut short."""
    path = folder / CURVE
    if not path.exists():
        return []
    try:
        rows = [line.split(",") for line in path.read_text("ascii").split("\n")[1:-1]]
        return [Point(int(steps), float(seconds), float(mean), full == "1") for steps, seconds, mean, full in rows]
    except ValueError as error:
        raise ConfigError(f"{path} is damaged: {error}. Delete its folder, to have the run made again.") from None


def first_to_reach(curve: Sequence[Point], threshold: float) -> Point | None:
    """The first point at or above `threshold`. A lucky early episode doesn't count: the window must be full."""
    return next((point for point in curve if point.is_full and point.mean_return >= threshold), None)


class CurveWriter(Callback):
    """Writes the curve of a run of `total` steps into its folder, and reports the steps taken now and then.

    It keeps nothing in checkpoints, so that `rollick train --resume` can go on with the run too.
    """

    may_edit_policy = False

    def __init__(self, folder: Path, total: int, report: Report) -> None:
        self._folder = folder
        self._total = total
        self._report = report
        self._origin = 0.0  # when training would have begun, had there been no pauses
        self._written_steps = 0
        self._next_report = 0.0

    def on_training_start(self) -> None:
        steps = self.model.num_timesteps
        earlier = read_curve(self._folder)
        kept = [point for point in earlier if point.steps <= steps]
        text = ",".join(Point._fields) + "\n" + "".join(point.as_line() for point in kept)
        with archive.atomically(self._folder / CURVE) as file:
            file.write(text.encode())
        self._origin = time.perf_counter()
        if kept:  # the few steps between the last point and the checkpoint are timed at the mean speed
            self._written_steps = kept[-1].steps
            self._origin -= kept[-1].seconds * steps / kept[-1].steps
        self._report(steps)

    def on_update(self, update: Update) -> None:
        steps = self.model.num_timesteps
        if steps * _POINTS // self._total > self._written_steps * _POINTS // self._total:
            self._write_point()
        now = time.perf_counter()
        if now >= self._next_report:
            self._next_report = now + _REPORT_SECONDS
            self._report(steps)

    def on_training_end(self) -> None:
        if self.model.num_timesteps > self._written_steps:
            self._write_point()

    def _write_point(self) -> None:
        parts = self.model.parts
        window = window_for(parts.settings.stats_window_size)
        returns = [float(episode.reward) for episode in list(parts.recent_episodes)[-window:]]
        point = Point(
            steps=self.model.num_timesteps,
            seconds=time.perf_counter() - self._origin,
            mean_return=sum(returns) / len(returns) if returns else math.nan,
            is_full=len(returns) == window,
        )
        with (self._folder / CURVE).open("ab") as file:
            file.write(point.as_line().encode())
        self._written_steps = point.steps
