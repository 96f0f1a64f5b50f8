"""Learning curves, from the logs of runs."""

import importlib.util
import json
import math
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rollick.errors import ConfigError, missing_extra, suggest
from rollick.experiments.runs import SETTINGS
from rollick.learning.settings import ModelSettings
from rollick.logging.outputs import STEP, Csv, JsonLines
from rollick.spaces.tree import Array

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_POINTS = 2000
_INCIDENTAL = ("seed", "preset", *ModelSettings.placement)


@dataclass(frozen=True)
class Curve:
    """Runs that differ only in their seed. `values` is `[runs, steps]`, over the steps that all of them cover."""

    label: str
    env: str | None
    steps: Array
    values: Array

    def __str__(self) -> str:
        last = self.values[:, -1]
        spread = f" (from {last.min():.6g} to {last.max():.6g} over {len(last)} runs)" if len(last) > 1 else ""
        return f"{self.label}: {last.mean():.6g} at step {int(self.steps[-1]):,}{spread}"


def gather(paths: Sequence[Path], metric: str) -> list[Curve]:
    groups: dict[str, list[tuple[dict[str, Any], Array]]] = {}
    known: set[str] = set()
    lacking = []
    for log in _logs(paths):
        rows = (Csv if log.suffix == ".csv" else JsonLines).read(log)
        known.update(*rows)
        if len(points := _points(rows, metric, log)):
            settings = _settings(log.parent)
            essence = {name: value for name, value in settings.items() if name not in _INCIDENTAL}
            groups.setdefault(json.dumps(essence, sort_keys=True), []).append((settings, points))
        else:
            lacking.append(str(log.parent))
    if not groups:
        others = known - {metric}
        raise ConfigError(f"No log has a value of {metric!r}. {suggest(metric, others) if others else ''}".strip())
    if lacking:
        warnings.warn(f"Left out, since they have no value of {metric!r}: {', '.join(lacking)}", stacklevel=2)
    everyone, curves = [runs[0][0] for runs in groups.values()], []
    for own, runs in zip(everyone, groups.values(), strict=True):
        curves.append(_curve(_label(own, everyone), own.get("env"), [points for _, points in runs]))
        if len({str(settings.get("seed")) for settings, _ in runs}) < len(runs):
            warnings.warn(f"Some runs of {curves[-1].label} have the same seed, and count as several.", stacklevel=2)
    return curves


def _logs(paths: Sequence[Path]) -> list[Path]:
    """One for each folder."""
    found: dict[Path, Path] = {}
    for path in paths:
        logs = [path] if path.is_file() else sorted([*path.rglob(Csv.file_name), *path.rglob(JsonLines.file_name)])
        if not logs:
            raise ConfigError(f"There is no {Csv.file_name} in {path}. Give the folder of a run, or one above it.")
        for log in logs:
            found.setdefault(log.resolve() if log == path and log.stem != "progress" else log.resolve().parent, log)
    return list(found.values())


def _points(rows: list[dict[str, Any]], metric: str, log: Path) -> Array:
    """`[points, 2]`: steps that rise, and finite values."""
    try:
        points = [(row[STEP], float(row[metric])) for row in rows if row.get(metric) not in (None, "")]
    except (ValueError, TypeError):
        raise ConfigError(f"{metric!r} is not a number in {log}. Choose another --metric.") from None
    if (np.diff([step for step, _ in points]) < 0).any():
        raise ConfigError(f"The steps in {log} start again, so it holds several runs. Give each its own folder.")
    return np.array(list({step: value for step, value in points if math.isfinite(value)}.items()))


def _settings(folder: Path) -> dict[str, Any]:
    """A bare log has only its folder."""
    path = folder / SETTINGS
    if not path.is_file():
        return {"folder": str(folder)}
    try:
        return dict(json.loads(path.read_bytes()).items())
    except (ValueError, AttributeError) as error:
        raise ConfigError(f"{path} is not the settings of a run: {error}.") from None


def _label(own: dict[str, Any], everyone: list[dict[str, Any]]) -> str:
    """The algorithm, and what sets these runs apart from its others on the environment."""
    if "algo" not in own:
        return str(own.get("folder", own))
    past_opponents = [
        other for other in everyone if (other.get("algo"), other.get("env")) == (own["algo"], own.get("env"))
    ]
    names = [
        name
        for name in own
        if name not in _INCIDENTAL and any(other.get(name) != own[name] for other in past_opponents)
    ]
    apart = [f"{name}={own[name]}" for name in names]
    if len(apart) > 3 and sum(other.get("preset") == own.get("preset") for other in past_opponents) == 1:
        apart = [f"preset {own['preset']}" if own.get("preset") else "no preset"]
    where = f" on {own.get('env')}" if any(other.get("env") != own.get("env") for other in everyone) else ""
    return ", ".join([f"{own['algo']}{where}", *apart])


def _curve(label: str, env: str | None, runs: list[Array]) -> Curve:
    """No run is continued beyond its last point, and none drops out of the mean half way."""
    first, last = max(run[0, 0] for run in runs), min(run[-1, 0] for run in runs)
    if first > last:
        raise ConfigError(f"The runs of {label} have no steps in common, since one has barely begun. Leave it out.")
    if last < 0.9 * max(run[-1, 0] for run in runs):
        warnings.warn(f"The curve of {label} ends at step {int(last):,}, as its shortest run does.", stacklevel=2)
    steps = np.unique(np.concatenate([run[:, 0] for run in runs]))
    steps = steps[(first <= steps) & (steps <= last)]
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), _MOST_POINTS)).round().astype(int)]
    return Curve(label, env, steps, np.array([np.interp(steps, run[:, 0], run[:, 1]) for run in runs]))


def draw(curves: Sequence[Curve], metric: str, out: Path, title: str | None = None) -> None:
    if out.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"{out} must end in {', '.join(_SUFFIXES)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise missing_extra("Plotting", "plots")
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):  # so that text stays text
        figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
        axes, lines, labels = figure.subplots(), [], []
        for curve in curves:
            count, marker = len(curve.values), "o" if len(curve.steps) == 1 else None
            lines += axes.plot(curve.steps, curve.values.mean(0), marker=marker)
            labels.append(textwrap.fill(curve.label + (f" ({count} runs)" if count > 1 else ""), 70))
            axes.fill_between(
                curve.steps, curve.values.min(0), curve.values.max(0), color=lines[-1].get_color(), alpha=0.2, lw=0
            )
        envs = {curve.env or "" for curve in curves}
        axes.set_title(title if title is not None else envs.pop() if len(envs) == 1 else "")
        axes.set(xlabel="environment steps", ylabel="mean return" if metric == "rollout/ep_rew_mean" else metric)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        axes.legend(lines, labels, fontsize="small")
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out)
