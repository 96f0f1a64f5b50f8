"""What a comparison found: the entrants' figures, which of them the seeds tell apart, and all that in words."""

import collections
import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rollick.errors import ConfigError, suggest
from rollick.experiments import statistics
from rollick.experiments.comparison.curves import WINDOW
from rollick.experiments.comparison.results import EntrantResult
from rollick.experiments.comparison.wording import aligned, counted, failure_in_words, number
from rollick.logging.outputs import printable

_FEWEST_SEEDS_TO_TELL = 4
_FEWEST_SEEDS_FOR_INTERVAL = 10  # with these it holds the true value about 94% of the time, and with five 89%
_NOTHING = "-"


class Pair(NamedTuple):
    """Two entrants, of which the `first` beats the `second` with a `probability` of at least a half."""

    first: str
    second: str
    probability: float
    p_value: float
    can_tell_apart: bool

    def __str__(self) -> str:
        first = printable(self.first)
        second = printable(self.second)
        chance = f"a run of {first} beats one of {second} with probability {self.probability:.2f}"
        if self.can_tell_apart:
            return f"{first} is better than {second}: {chance} (p = {self.p_value:.2g})."
        return f"These seeds can't tell {first} and {second} apart: {chance} (p = {self.p_value:.2g})."


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Printing it gives the table, and says which entrants the seeds tell apart.

    Attributes:
        env: The environment's id, or else the name of its class.
        folder: Holds summary.json, report.html, and a folder for each run.
        threshold: The return that the runs are timed to, if there is one.
        entrants: The result of each entrant, by its name.
    """

    env: str
    folder: Path
    threshold: float | None
    entrants: Mapping[str, EntrantResult]

    def probability(self, first: str, second: str) -> float:
        """The chance that a run of `first` scores above one of `second`. A tie counts half, and a failure is lowest."""
        return statistics.probability_of_beating(self._ranked_scores(first), self._ranked_scores(second))

    def can_tell_apart(self, first: str, second: str) -> bool:
        """Whether the two entrants' scores differ, by the Mann-Whitney test at the 5% level."""
        return statistics.can_tell_apart(self._ranked_scores(first), self._ranked_scores(second))

    def runs_by_label(self) -> dict[str, list[Path]]:
        """The folders of the finished runs, for each entrant that has any. This is what `rollick.plot` draws."""
        folders = {name: [run.folder for run in each.runs if run.error is None] for name, each in self.entrants.items()}
        return {name: finished for name, finished in folders.items() if finished}

    def as_json(self) -> dict[str, Any]:
        """The content of summary.json."""
        return {
            "env": self.env,
            "score": self.measure,
            "threshold": self.threshold,
            "entrants": {entrant.name: entrant.as_json(self.folder) for entrant in self.ranked},
            "pairs": [pair._asdict() | {"verdict": str(pair)} for pair in self.pairs],
            "notes": self.notes(),
        }

    def __repr__(self) -> str:
        paragraphs = [[self.legend()], aligned(self.table()), [str(pair) for pair in self.pairs], self.notes()]
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)

    # The rest is internal to the library.

    @functools.cached_property
    def ranked(self) -> list[EntrantResult]:
        """The entrants, from the highest interquartile mean down."""
        return sorted(self.entrants.values(), key=lambda entrant: math.inf if entrant.iqm is None else -entrant.iqm)

    @functools.cached_property
    def pairs(self) -> list[Pair]:
        """Every two entrants that have scores."""
        pairs = []
        for first, second in itertools.combinations([each.name for each in self.ranked if each.scores], 2):
            if self.probability(first, second) < 0.5:
                first, second = second, first
            p_value = statistics.rank_test(self._ranked_scores(first), self._ranked_scores(second))
            probability = self.probability(first, second)
            pairs.append(Pair(first, second, probability, p_value, self.can_tell_apart(first, second)))
        return pairs

    @property
    def measure(self) -> str | None:
        """What a run's score is, in words. None if no run has finished."""
        return next((run.measure for each in self.ranked for run in each.runs if run.measure is not None), None)

    def averaged_episodes(self) -> str:
        """The episodes that a point of a curve is the mean of, such as "last 20 training episodes (5 for small)"."""
        windows = [(each.name, run.window) for each in self.ranked for run in each.runs if run.curve]
        widest = max((window for _, window in windows), default=WINDOW)
        text = f"last {counted(widest, 'training episode')}"
        narrower = [f"{window} for {printable(name)}" for name, window in dict.fromkeys(windows) if window < widest]
        return f"{text} ({', '.join(narrower)})" if narrower else text

    def legend(self) -> str:
        """What the table's figures are."""
        text = f"On {printable(self.env)}, a run's score is {self.measure}." if self.measure else "No run finished."
        text += " IQM is the interquartile mean over the seeds."
        if self.threshold is not None:
            text += f"\nA run reaches {self.threshold:g} when the mean of its {self.averaged_episodes()} does."
            text += " Steps and seconds are medians."
        return text

    def table(self) -> list[list[str]]:
        """The cells of the table: its head, and a row for each of the `ranked` entrants."""
        head = ["entrant", "runs", "IQM", "95% interval", "steps", "seconds"]
        if self.threshold is not None:
            head += [f"reached {self.threshold:g}", "at step", "at second"]
        return [head, *map(self._row, self.ranked)]

    def notes(self) -> list[str]:
        """What a reader must know to judge the figures."""
        notes = []
        for entrant in self.ranked:
            notes += _notes_on_runs(entrant)
        if any(entrant.scores and len(entrant.scores) < len(entrant.runs) for entrant in self.ranked):
            notes.append("An IQM covers only runs with a score. In a probability, a failed run loses to any other.")
        if self.pairs and len(self.ranked[0].runs) < _FEWEST_SEEDS_TO_TELL:
            notes.append(f"It takes at least {_FEWEST_SEEDS_TO_TELL} seeds to tell any two entrants apart.")
        if any(1 < len(entrant.scores) < _FEWEST_SEEDS_FOR_INTERVAL for entrant in self.ranked):
            notes.append(f"With fewer than {_FEWEST_SEEDS_FOR_INTERVAL} seeds, an interval tends to be too narrow.")
        if len({entrant.steps for entrant in self.ranked}) > 1:
            notes.append("The entrants trained for different numbers of steps. --steps gives them all the same.")
        if self.threshold is None:
            notes.append("With --threshold RETURN, the report also gives the steps and the seconds to that return.")
        return notes

    def _row(self, entrant: EntrantResult) -> list[str]:
        n_runs = len(entrant.runs)
        n_scored = len(entrant.scores)
        interval = entrant.interval
        row = [
            printable(entrant.name),
            str(n_runs) if n_scored == n_runs else f"{n_scored} of {n_runs}",
            _NOTHING if entrant.iqm is None else number(entrant.iqm),
            _NOTHING if interval is None else f"{number(interval.low)} to {number(interval.high)}",
            f"{entrant.steps:,}",
            _cell(entrant.seconds, ",.1f"),
        ]
        if self.threshold is not None:
            row.append(f"{entrant.n_reached} of {n_runs}")
            row.append(_cell(entrant.steps_to_threshold, ",.0f"))
            row.append(_cell(entrant.seconds_to_threshold, ",.1f"))
        return row

    def _ranked_scores(self, name: str) -> list[float]:
        """An entrant's scores, with the lowest possible for each failed run. Leaving those out would flatter it."""
        if name not in self.entrants:
            raise ConfigError(f"There is no entrant {name!r}. {suggest(name, self.entrants)}")
        entrant = self.entrants[name]
        scores = entrant.scores + [-math.inf for run in entrant.runs if run.error is not None]
        if not scores:
            raise ConfigError(f"No run of {name} has a score.")
        return scores


def _cell(value: float | None, form: str) -> str:
    return _NOTHING if value is None else format(value, form)


def _notes_on_runs(entrant: EntrantResult) -> list[str]:
    """A sentence for each way in which some of an entrant's runs came to no score."""
    name = printable(entrant.name)
    seeds_by_error = collections.defaultdict(list)
    for run in entrant.runs:
        if run.error is not None:
            seeds_by_error[failure_in_words(run.error)].append(str(run.seed))
    notes = []
    for error, seeds in seeds_by_error.items():
        notes.append(f"{name} failed on {'seed' if len(seeds) == 1 else 'seeds'} {', '.join(seeds)}: {error}")
    n_unscored = sum(run.score is None and run.error is None for run in entrant.runs)
    if n_unscored:
        notes.append(
            f"{name} has {counted(n_unscored, 'run')} with no score: no episode ended, and none was evaluated."
        )
    return notes
