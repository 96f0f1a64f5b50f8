"""How far a comparison's runs have come, and how long the rest will take."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rollick.logging.display import duration


class RunKey(NamedTuple):
    """Which run of a comparison this is."""

    name: str
    seed: int


@dataclass
class _Run:
    total: int
    steps: int = 0
    first_steps: int | None = None  # where it began to train, which is above 0 after a resume
    started: float = 0.0
    seconds: float = 0.0  # from `started` to the latest news
    is_over: bool = False

    @property
    def steps_left(self) -> int:
        return 0 if self.is_over else max(self.total - self.steps, 0)


class Progress:
    """Follows the runs that are still to do.

    Args:
        totals: The steps of each of them.
        n_earlier: How many others an earlier call has finished.
    """

    def __init__(self, totals: Mapping[RunKey, int], n_earlier: int, clock: Callable[[], float] = time.monotonic):
        self._runs = {key: _Run(total) for key, total in totals.items()}
        self._n_earlier = n_earlier
        self._clock = clock

    def note_start(self, key: RunKey) -> None:
        """A run has been taken up."""
        self._runs[key].started = self._clock()

    def note_steps(self, key: RunKey, steps: int) -> None:
        """A run has come to this step."""
        run = self._runs[key]
        if run.first_steps is None:
            run.first_steps = steps
        run.steps = steps
        run.seconds = self._clock() - run.started

    def note_end(self, key: RunKey, has_finished: bool) -> None:
        """A run has finished or failed."""
        if has_finished:
            self.note_steps(key, self._runs[key].total)
        self._runs[key].is_over = True

    @property
    def share_done(self) -> float:
        """The share of the steps that have been taken, or that a failure has made needless."""
        runs = self._runs.values()
        return 1 - sum(run.steps_left for run in runs) / sum(run.total for run in runs)

    def seconds_left(self, n_jobs: int) -> float | None:
        """The time until the last run ends, if each goes at its entrant's speed so far. None until a speed is known."""
        overall = self._seconds_per_step(None)
        if overall is None:
            return None
        speeds = {name: self._seconds_per_step(name) or overall for name in {key.name for key in self._runs}}
        busy_until = [0.0] * n_jobs
        for key, run in self._runs.items():  # in the order in which they start, each where there is room first
            busy_until[busy_until.index(min(busy_until))] += run.steps_left * speeds[key.name]
        return max(busy_until)

    def status(self, n_jobs: int) -> str:
        """The runs that are done, and the time left."""
        n_done = self._n_earlier + sum(run.is_over for run in self._runs.values())
        text = f"{n_done} of {self._n_earlier + len(self._runs)} runs done"
        seconds = self.seconds_left(n_jobs)
        return f"{text}, about {duration(seconds)} left" if seconds else text

    def details(self, most: int = 4) -> str:
        """How far the first few runs that are under way have come."""
        under_way = [(key, run) for key, run in self._runs.items() if run.started and not run.is_over]
        texts = [f"{key.name} seed {key.seed}: {1 - run.steps_left / run.total:.0%}" for key, run in under_way]
        if len(texts) > most:
            texts[most:] = [f"{len(texts) - most} more"]
        return ", ".join(texts)

    def _seconds_per_step(self, name: str | None) -> float | None:
        """Of an entrant's runs, or of all. None if they have taken no step."""
        timed = [run for key, run in self._runs.items() if name in (None, key.name) and run.first_steps is not None]
        steps = sum(run.steps - (run.first_steps or 0) for run in timed)
        return sum(run.seconds for run in timed) / steps if steps > 0 else None
