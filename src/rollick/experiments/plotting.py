"""Learning curves, from the logs of runs."""

import importlib.util
import json
import math
import textwrap
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rollick.errors import ConfigError, missing_extra, suggest
from rollick.experiments.runs import SETTINGS
from rollick.learning.settings import ModelSettings
from rollick.logging.outputs import STEP, Csv, JsonLines
from rollick.spaces.tree import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_POINTS = 2000  # of a curve
_MAX_LABEL_SETTINGS = 3  # with more differences than this, a label names the preset if that tells the curves apart
_LABEL_WIDTH = 70  # characters
_INCIDENTAL = ("seed", "preset", *ModelSettings.placement)  # runs that differ only in these share a curve


@dataclass(frozen=True)
class Curve:
    """A metric of runs that differ only in their seed. Its text sums up the last step.

    Attributes:
        label: The algorithm, and the settings that set these runs apart from the other curves'.
        env: The environment's id, if the runs record it.
        steps: `[steps]`, the environment steps within the range that all the runs cover.
        values: `[runs, steps]`, interpolated between each run's own points.
    """

    label: str
    env: str | None
    steps: Array
    values: Array

    def __str__(self) -> str:
        last = self.values[:, -1]
        text = f"{self.label}: {last.mean():.6g} at step {int(self.steps[-1]):,}"
        if len(last) > 1:
            text += f" (from {last.min():.6g} to {last.max():.6g} over {len(last)} runs)"
        return text


class _LoggedRun(NamedTuple):
    """A run's stored settings, and a metric's finite values at rising steps."""

    settings: dict[str, Any]
    steps: Array
    values: Array


def gather(paths: Sequence[Path], metric: str) -> list[Curve]:
    """The curves of `metric` for all logs at or below `paths`: one for each set of runs with the same settings."""
    groups: dict[str, list[_LoggedRun]] = {}
    for run in _read_runs(paths, metric):
        essential = {name: value for name, value in run.settings.items() if name not in _INCIDENTAL}
        groups.setdefault(json.dumps(essential, sort_keys=True), []).append(run)
    all_settings = [runs[0].settings for runs in groups.values()]
    curves = []
    for runs in groups.values():
        label = _label(runs[0].settings, all_settings)
        curves.append(_curve(label, runs))
        seeds = {str(run.settings.get("seed")) for run in runs}
        if len(seeds) < len(runs):
            warnings.warn(f"Some runs of {label} have the same seed, and count as several.", stacklevel=2)
    return curves


def _read_runs(paths: Sequence[Path], metric: str) -> list[_LoggedRun]:
    """The runs whose logs have a value of `metric`. A warning names the others."""
    runs = []
    columns: set[str] = set()
    lacking = []
    for log in _find_logs(paths):
        log_format = Csv if log.suffix == ".csv" else JsonLines
        rows = log_format.read(log)
        columns.update(*rows)
        by_step = _values_by_step(rows, metric, log)
        if by_step:
            steps = np.array(list(by_step), dtype=float)
            values = np.array(list(by_step.values()))
            runs.append(_LoggedRun(_read_settings(log.parent), steps, values))
        else:
            lacking.append(str(log.parent))
    if not runs:
        others = columns - {metric}
        hint = f" {suggest(metric, others)}" if others else ""
        raise ConfigError(f"No log has a value of {metric!r}.{hint}")
    if lacking:
        warnings.warn(f"Left out, since they have no value of {metric!r}: {', '.join(lacking)}", stacklevel=3)
    return runs


def _find_logs(paths: Sequence[Path]) -> list[Path]:
    """The log files at or below `paths`. A folder's CSV and JSON logs are of one run, so only the first counts."""
    by_run: dict[Path, Path] = {}
    for path in paths:
        if path.is_file():
            run = path.resolve().parent if path.stem == "progress" else path.resolve()
            by_run.setdefault(run, path)
            continue
        logs = sorted([*path.rglob(Csv.file_name), *path.rglob(JsonLines.file_name)])
        if not logs:
            raise ConfigError(f"There is no {Csv.file_name} in {path}. Give the folder of a run, or one above it.")
        for log in logs:
            by_run.setdefault(log.resolve().parent, log)
    return list(by_run.values())


def _values_by_step(rows: list[dict[str, Any]], metric: str, log: Path) -> dict[int, float]:
    """The last finite value of `metric` at each step, in rising order of steps."""
    rows = [row for row in rows if row.get(metric) not in (None, "")]
    steps = [row[STEP] for row in rows]
    try:
        values = [float(row[metric]) for row in rows]
    except (ValueError, TypeError):
        raise ConfigError(f"{metric!r} is not a number in {log}. Choose another --metric.") from None
    if (np.diff(steps) < 0).any():
        raise ConfigError(f"The steps in {log} start again, so it holds several runs. Give each its own folder.")
    return {step: value for step, value in zip(steps, values, strict=True) if math.isfinite(value)}


def _read_settings(folder: Path) -> dict[str, Any]:
    """A run's stored settings. For a log without any, the name of its folder stands in."""
    path = folder / SETTINGS
    if not path.is_file():
        return {"folder": str(folder)}
    try:
        return dict(json.loads(path.read_bytes()).items())
    except (ValueError, AttributeError) as error:
        raise ConfigError(f"{path} is not the settings of a run: {error}.") from None


def _label(own: dict[str, Any], all_settings: list[dict[str, Any]]) -> str:
    """A curve's label: the algorithm, and how its settings differ from that algorithm's others on the environment."""
    if "algo" not in own:
        return str(own.get("folder", own))
    algo = own["algo"]
    env = own.get("env")
    preset = own.get("preset")
    peers = [other for other in all_settings if other.get("algo") == algo and other.get("env") == env]
    differences = [
        f"{name}={value}"
        for name, value in own.items()
        if name not in _INCIDENTAL and any(peer.get(name) != value for peer in peers)
    ]
    is_only_with_preset = [peer.get("preset") for peer in peers].count(preset) == 1
    if len(differences) > _MAX_LABEL_SETTINGS and is_only_with_preset:
        differences = [f"preset {preset}" if preset else "no preset"]
    has_other_envs = any(other.get("env") != env for other in all_settings)
    heading = f"{algo} on {env}" if has_other_envs else str(algo)
    return ", ".join([heading, *differences])


def _curve(label: str, runs: list[_LoggedRun]) -> Curve:
    """The runs on the steps that all of them cover, so that none is extrapolated or drops out of the mean half way."""
    first = max(run.steps[0] for run in runs)
    last = min(run.steps[-1] for run in runs)
    if first > last:
        raise ConfigError(f"The runs of {label} have no steps in common, since one has barely begun. Leave it out.")
    if last < 0.9 * max(run.steps[-1] for run in runs):
        warnings.warn(f"The curve of {label} ends at step {int(last):,}, as its shortest run does.", stacklevel=2)
    steps = np.unique(np.concatenate([run.steps for run in runs]))
    steps = steps[(first <= steps) & (steps <= last)]
    kept = np.linspace(0, len(steps) - 1, num=min(len(steps), _MAX_POINTS))
    steps = steps[kept.round().astype(int)]
    values = np.array([np.interp(steps, run.steps, run.values) for run in runs])
    return Curve(label, runs[0].settings.get("env"), steps, values)


def draw(curves: Sequence[Curve], metric: str, out: Path, title: str | None = None) -> None:
    """Write a plot of the curves to a .png, .svg or .pdf file. By default its title is the environment of them all."""
    if out.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"{out} must end in {', '.join(_SUFFIXES)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise missing_extra("Plotting", "plots")
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    if title is None:
        envs = {curve.env or "" for curve in curves}
        title = envs.pop() if len(envs) == 1 else ""
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):  # so that text stays text
        figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
        axes = figure.subplots()
        _draw_curves(axes, curves)
        axes.set_title(_drawable(title))
        axes.set_xlabel("environment steps")
        axes.set_ylabel("mean return" if metric == "rollout/ep_rew_mean" else _drawable(metric))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out)


def _draw_curves(axes: "Axes", curves: Sequence[Curve]) -> None:
    """Draw each curve's mean in a band from its lowest run to its highest, and the legend."""
    lines = []
    labels = []
    for curve in curves:
        marker = "o" if len(curve.steps) == 1 else None
        (line,) = axes.plot(curve.steps, curve.values.mean(axis=0), marker=marker)
        lowest = curve.values.min(axis=0)
        highest = curve.values.max(axis=0)
        axes.fill_between(curve.steps, lowest, highest, color=line.get_color(), alpha=0.2, linewidth=0)
        n_runs = len(curve.values)
        label = f"{curve.label} ({n_runs} runs)" if n_runs > 1 else curve.label
        lines.append(line)
        labels.append(textwrap.fill(_drawable(label), _LABEL_WIDTH))
    axes.legend(lines, labels, fontsize="small")


def _drawable(text: str) -> str:
    """Text with the characters spelt out that no font draws and no SVG may hold: controls, surrogates, unassigned."""
    return "".join(
        ascii(char)[1:-1] if char != "\n" and unicodedata.category(char) in ("Cc", "Cs", "Cn") else char
        for char in text
    )
