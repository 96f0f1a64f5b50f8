"""One metric of many runs, read from whatever holds it: models, folders of logs, or the results of experiments."""

import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollick import checks
from rollick.errors import ConfigError, suggest
from rollick.experiments.comparison.training import ERROR
from rollick.experiments.runs import SETTINGS, is_run
from rollick.experiments.tuning.ledger import confirmed_agents, is_search
from rollick.logging.history import History
from rollick.logging.outputs import SETTINGS_OF_LOG, STEP, Csv, JsonLines, LogRow
from rollick.persistence.agents import read_history
from rollick.spaces.tree import Array
from rollick.training.logged_settings import logged_settings
from rollick.training.model import Model

LABEL = "label.txt"
"""A file in a run's folder that holds the label of its curve."""

_AGENT_SUFFIX = ".zip"


class LoggedRun(NamedTuple):
    """A metric's finite values at rising steps, with what is known of the run.

    Attributes:
        label: The label that the user gave it, if any.
        settings: Its settings. For a log that has neither those nor a label, the name of its folder stands in.
    """

    label: str | None
    settings: dict[str, Any]
    steps: Array
    values: Array


class _Found(NamedTuple):
    """A model, an agent's file or a log file, and the label that it was given under."""

    label: str | None
    holder: Model | Path

    @property
    def name(self) -> str:
        """What messages call it."""
        if not isinstance(self.holder, Path):
            return repr(self.holder)
        return str(self.holder if self.holder.suffix == _AGENT_SUFFIX else self.holder.parent)

    @property
    def key(self) -> object:
        """It is equal for the same run. A folder's CSV and JSON logs are of one run."""
        if not isinstance(self.holder, Path):
            return self.label, id(self.holder)
        path = self.holder.resolve()
        return self.label, path.parent if path.stem == "progress" else path


def read_runs(given: object, metric: str) -> list[LoggedRun]:
    """The runs in `given` that have a value of `metric`. A warning names the others."""
    distinct: dict[object, _Found] = {}
    for found in _find(given, label=None):
        distinct.setdefault(found.key, found)
    if not distinct:
        raise ConfigError("There is nothing to plot. Give models, folders of runs, or results of compare or tune.")

    runs = []
    all_columns: set[str] = set()
    lacking = []
    entrants: dict[tuple[str | None, Path], dict[str, Any]] = {}
    for found in distinct.values():
        history = _history_of(found.holder)
        columns, points = _read_points(found.holder, history, metric)
        all_columns |= columns
        by_step = _values_by_step(points, metric, found)
        if by_step:
            label, settings = _read_description(found, history)
            if settings and isinstance(found.holder, Path) and (found.holder.parent / LABEL).is_file():
                # The seeds of a comparison's entrant belong together, even if a factory makes their settings differ.
                first = entrants.setdefault((label, found.holder.resolve().parent.parent), settings)
                settings = first | {"seed": settings.get("seed")}
            runs.append(LoggedRun(label, settings, np.array(list(by_step), float), np.array(list(by_step.values()))))
        else:
            lacking.append(found.name)
    if not runs:
        others = all_columns - {metric, STEP}
        hint = suggest(metric, others) if others else "Nothing has been logged yet: learn does that."
        raise ConfigError(f"No log has a value of {metric!r}. {hint}")
    if lacking:
        warnings.warn(f"Left out, since they have no value of {metric!r}: {', '.join(lacking)}", stacklevel=4)
    return runs


def _find(given: object, label: str | None) -> Iterator[_Found]:
    """The models and log files in any nesting of lists, dicts by label, and results."""
    if isinstance(given, Model):
        yield _Found(label, given)
    elif hasattr(given, "runs_by_label"):
        yield from _find(given.runs_by_label(), label)
    elif isinstance(given, str | os.PathLike):
        path = Path(checks.path("runs", given))
        if is_search(path):
            yield from _find(confirmed_agents(path), label)
        else:
            yield from (_Found(label, log) for log in _find_logs(path))
    elif isinstance(given, Mapping):
        for own_label, inner in given.items():
            found = list(_find(inner, str(own_label) if label is None else f"{label}, {own_label}"))
            if not found:
                warnings.warn(f"Left out, since it has no runs: {own_label}", stacklevel=2)
            yield from found
    elif isinstance(given, list | tuple | Iterator | type({}.values())):
        for inner in given:
            yield from _find(inner, label)
    else:
        raise ConfigError(
            f"{given!r:.60} can't be plotted. Give models, folders of runs, or results of compare or tune, "
            "in a list or in a dict by label if you like."
        )


def _find_logs(path: Path) -> list[Path]:
    """The log files at or below `path`. Those of runs below it that have failed are left out, with a warning."""
    if path.is_file():
        return [path]
    logs = sorted([*path.rglob(Csv.file_name), *path.rglob(JsonLines.file_name)])
    if not logs:
        raise ConfigError(f"There is no {Csv.file_name} in {path}. Give the folder of a run, or one above it.")
    failed = {log.parent for log in logs if is_run(log.parent) and (log.parent / ERROR).is_file()} - {path}
    if failed:
        warnings.warn(f"Left out, since they have failed: {', '.join(sorted(map(str, failed)))}", stacklevel=2)
    return [log for log in logs if log.parent not in failed]


def _history_of(holder: Model | Path) -> History | None:
    """The history of a model or of an agent's file. None for a log file."""
    if isinstance(holder, Model):
        return holder.parts.history
    return read_history(holder) if holder.suffix == _AGENT_SUFFIX else None


def _read_points(holder: Model | Path, history: History | None, metric: str) -> tuple[set[str], list[tuple[int, Any]]]:
    """The names of all columns, and the step and the cell of each row that has a value of `metric`."""
    if history is None:
        assert isinstance(holder, Path)
        log_format = Csv if holder.suffix == ".csv" else JsonLines
        rows: list[LogRow] = log_format.read(holder)
        points = [(row[STEP], row[metric]) for row in rows if row.get(metric) not in (None, "")]
        return {name for row in rows for name in row}, points
    columns = history.columns()
    cells = zip(columns[STEP].tolist(), columns[metric].tolist(), strict=True) if metric in columns else ()
    return set(columns), [(step, cell) for step, cell in cells if isinstance(cell, str) or not math.isnan(cell)]


def _values_by_step(points: list[tuple[int, Any]], metric: str, found: _Found) -> dict[int, float]:
    """The last finite value at each step, in rising order of steps."""
    place = found.holder if isinstance(found.holder, Path) else found.name
    steps = [step for step, _ in points]
    try:
        values = [float(cell) for _, cell in points]
    except (ValueError, TypeError):
        raise ConfigError(f"{metric!r} is not a number in {place}. Choose another metric.") from None
    if (np.diff(steps) < 0).any():
        if isinstance(found.holder, Model):
            raise ConfigError(f"The steps of {metric!r} go back in {place}. Dump it at the model's num_timesteps.")
        raise ConfigError(f"The steps in {place} start again, so it holds several runs. Give each its own folder.")
    return {step: value for step, value in zip(steps, values, strict=True) if math.isfinite(value)}


def _read_description(found: _Found, history: History | None) -> tuple[str | None, dict[str, Any]]:
    """A run's label and settings."""
    label, holder = found
    if isinstance(holder, Model):
        return label, holder.parts.history.settings or logged_settings(holder.parts)
    if history is not None:
        return label, history.settings
    folder = holder.parent
    if label is None and (folder / LABEL).is_file():
        label = (folder / LABEL).read_bytes().decode(errors="backslashreplace").removesuffix("\n")
    for path in (folder / SETTINGS, folder / SETTINGS_OF_LOG):
        if path.is_file():
            try:
                return label, dict(json.loads(path.read_bytes()).items())
            except (ValueError, AttributeError) as error:
                raise ConfigError(f"{path} is not the settings of a run: {error}.") from None
    return label, {"folder": str(folder)} if label is None else {}
