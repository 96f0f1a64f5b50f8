"""Learning curves, from models and from the logs of runs."""

import importlib.util
import json
import os
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from rollick import checks
from rollick.errors import ConfigError, missing_extra
from rollick.experiments.logged_runs import LoggedRun, read_runs
from rollick.learning.settings import ModelSettings
from rollick.spaces.tree import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_RETURN = "rollout/ep_rew_mean"
_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_POINTS = 2000  # of a curve
_MAX_LABEL_SETTINGS = 3  # with more differences than this, a label names the preset if that tells the curves apart
_LABEL_WIDTH = 70  # characters
_INCIDENTAL = ("seed", "preset", *ModelSettings.placement)  # runs that differ only in these share a curve
_LINE_STYLES: Final = ("-", "--", ":", "-.")  # the next one is taken whenever the colours run out
_UNLABELLED = re.compile(r"_child\d+|_nolegend_")  # Matplotlib's labels for a line that was given none
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


@dataclass(frozen=True)
class Curve:
    """A metric of runs that differ only in their seed. Its text sums up the last step.

    Attributes:
        label: The user's label or the algorithm, and the settings that set these runs apart from others'.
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


def plot(
    *runs: Any,
    metric: str = _RETURN,
    smooth: int = 1,
    title: str | None = None,
    out: str | os.PathLike[str] | None = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """Draw learning curves. Runs that differ only in their seed make one: their mean, in a band over their range.

    Args:
        runs: Models, agents' files, folders of runs or above them, results of `compare` or `tune`, or lists of these.
            In a dict, each key is the label of its runs. Other labels name the algorithm, and the settings that set
            a curve apart.
        metric: A column of the logs, or of `model.history`.
        smooth: Draw each run's moving mean over this many of its logged values, centred on each.
        title: By default the environment, where all runs have the same.
        out: A .png, .svg or .pdf file to write.
        ax: Matplotlib's axes to draw in. By default those of a new figure, which pyplot doesn't know.

    Returns:
        The figure. A notebook shows it, as the value of a cell.
    """
    path = None if out is None else Path(checks.path("out", out))
    if title is not None and not isinstance(title, str):
        raise checks.refuse("title", title, "text")
    return draw(gather(runs, metric, smooth), metric, path, title, smooth, ax)


def gather(runs: object, metric: str, smooth: int = 1) -> list[Curve]:
    """The curves of `metric` for all that `plot` takes as `runs`: one for each set with the same label and settings."""
    if not isinstance(metric, str):
        raise checks.refuse("metric", metric, f"one name, such as {_RETURN!r}")
    smooth = checks.whole()("smooth", smooth)
    groups: dict[tuple[str | None, str], list[LoggedRun]] = {}
    for run in read_runs(runs, metric):
        essential = {name: value for name, value in run.settings.items() if name not in _INCIDENTAL}
        key = (run.label, json.dumps(essential, sort_keys=True))
        groups.setdefault(key, []).append(run._replace(values=_moving_mean(run.values, smooth)))
    firsts = [group[0] for group in groups.values()]
    curves = []
    for group in groups.values():
        label = _label(group[0], firsts)
        curves.append(_curve(label, group))
        seeds = [str(run.settings.get("seed")) for run in group if run.settings]
        if len(set(seeds)) < len(seeds):
            warnings.warn(f"Some runs of {label} have the same seed, and count as several.", stacklevel=3)
    return curves


def _moving_mean(values: Array, window: int) -> Array:
    """The mean of the `window` values around each. At the ends, it is that of the ones that exist."""
    if window == 1:
        return values
    window = min(window, 2 * len(values))
    first = (window - 1) // 2
    centred = slice(first, first + len(values))
    sums = np.convolve(values, np.ones(window))[centred]
    counts = np.convolve(np.ones(len(values)), np.ones(window))[centred]
    return sums / counts


def _label(run: LoggedRun, firsts: list[LoggedRun]) -> str:
    """A curve's label: the user's or the algorithm, and how its settings differ from others with that heading.

    `firsts` has one run of every curve.
    """
    own = run.settings
    alike = [other.settings for other in firsts if other.label == run.label]
    if run.label is not None:
        heading = run.label
        peers = alike
    elif "algo" not in own:
        return str(own.get("folder", own))
    else:
        env = own.get("env")
        has_other_envs = any(other.get("env") != env for other in alike)
        heading = f"{own['algo']} on {env}" if has_other_envs else str(own["algo"])
        peers = [other for other in alike if other.get("algo") == own["algo"] and other.get("env") == env]

    if any(peer.get("algo") != own.get("algo") for peer in peers):
        heading += f", {own.get('algo', 'unknown settings')}"
        peers = [peer for peer in peers if peer.get("algo") == own.get("algo")]
    differences = [
        f"{name}={value}"
        for name, value in own.items()
        if name not in _INCIDENTAL and any(peer.get(name) != value for peer in peers)
    ]
    preset = own.get("preset")
    is_only_with_preset = [peer.get("preset") for peer in peers].count(preset) == 1
    if len(differences) > _MAX_LABEL_SETTINGS and is_only_with_preset:
        differences = [f"preset {preset}" if preset else "no preset"]
    return ", ".join([heading, *differences])


def _curve(label: str, runs: list[LoggedRun]) -> Curve:
    """The runs on the steps that all of them cover, so that none is extrapolated or drops out of the mean half way."""
    first = max(run.steps[0] for run in runs)
    last = min(run.steps[-1] for run in runs)
    if first > last:
        raise ConfigError(f"The runs of {label} have no steps in common, since one has barely begun. Leave it out.")
    if last < 0.9 * max(run.steps[-1] for run in runs):
        warnings.warn(f"The curve of {label} ends at step {int(last):,}, as its shortest run does.", stacklevel=4)
    steps = np.unique(np.concatenate([run.steps for run in runs]))
    steps = steps[(first <= steps) & (steps <= last)]
    kept = np.linspace(0, len(steps) - 1, num=min(len(steps), _MAX_POINTS))
    steps = steps[kept.round().astype(int)]
    values = np.array([np.interp(steps, run.steps, run.values) for run in runs])
    return Curve(label, runs[0].settings.get("env"), steps, values)


def draw(
    curves: Sequence[Curve],
    metric: str,
    out: Path | None,
    title: str | None = None,
    smooth: int = 1,
    axes: "Axes | None" = None,
) -> "Figure":
    """Draw the curves, which `gather` has smoothed by `smooth`. The other arguments are those of `plot`."""
    if out is not None and out.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"{out} must end in {', '.join(_SUFFIXES)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise missing_extra("Plotting", "plots")
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    from rollick.experiments.figure import ShownFigure

    if axes is None:
        axes = ShownFigure(figsize=(7, 4), dpi=150, layout="constrained").subplots()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    elif not isinstance(axes, Axes):
        raise checks.refuse("ax", axes, "one of Matplotlib's axes")
    for curve in curves:
        _draw_curve(axes, curve)
    _draw_legend(axes)

    if title is None:
        envs = {curve.env or "" for curve in curves}
        title = axes.get_title() or (envs.pop() if len(envs) == 1 else "")
    quantity = "mean return" if metric == _RETURN else metric
    if smooth > 1:
        quantity += f" (moving mean of {smooth} values)"
    axes.set_title(_drawable(title), **_AS_TEXT)
    axes.set_xlabel("environment steps")
    axes.set_ylabel(_drawable(quantity), **_AS_TEXT)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    figure = axes.figure.figure  # the outermost, if the axes are in a subfigure
    assert isinstance(figure, Figure)
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        with matplotlib.rc_context({"svg.fonttype": "none"}):  # so that text stays text
            figure.savefig(out)
    return figure


def _draw_curve(axes: "Axes", curve: Curve) -> None:
    """Draw a curve's mean, in a band from its lowest run to its highest."""
    n_runs = len(curve.values)
    label = f"{curve.label} ({n_runs} runs)" if n_runs > 1 else curve.label
    lines = [textwrap.fill(line, _LABEL_WIDTH) for line in _drawable(label).split("\n")]
    marker = "o" if len(curve.steps) == 1 else None
    (line,) = axes.plot(curve.steps, curve.values.mean(axis=0), marker=marker, label="\n".join(lines) or " ")
    colour = line.get_color()
    n_earlier = sum(other.get_color() == colour for other in axes.get_lines() if other is not line)
    if n_earlier:
        line.set_linestyle(_LINE_STYLES[n_earlier % len(_LINE_STYLES)])
    if n_runs > 1:
        lowest = curve.values.min(axis=0)
        highest = curve.values.max(axis=0)
        axes.fill_between(curve.steps, lowest, highest, color=colour, alpha=0.2, linewidth=0)


def _draw_legend(axes: "Axes") -> None:
    """List all labelled lines. The texts go in afterwards, since Matplotlib drops one that begins with "_"."""
    lines = [line for line in axes.get_lines() if not _UNLABELLED.fullmatch(str(line.get_label()))]
    legend = axes.legend(lines, ["line"] * len(lines), fontsize="small", loc="best")
    for line, text in zip(lines, legend.get_texts(), strict=True):
        text.set(text=line.get_label(), **_AS_TEXT)


def _drawable(text: str) -> str:
    """Text with the characters spelt out that no font draws and no SVG may hold: controls, surrogates, unassigned."""
    return "".join(
        ascii(char)[1:-1] if char != "\n" and unicodedata.category(char) in ("Cc", "Cs", "Cn") else char
        for char in text
    )
