"""The charts of a comparison's page, as SVG. They need no plotting library, and no script in the browser."""

import html
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from rollick.experiments.comparison.results import EntrantResult
from rollick.experiments.comparison.wording import number
from rollick.experiments.statistics import bootstrap_interval, interquartile_mean
from rollick.logging.outputs import printable
from rollick.spaces.tree import Array

# From Okabe and Ito's palette, which colour-blind readers can tell apart. Further entrants get dashes too.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("none", "7 4", "2 3", "9 3 2 3")
_WIDTH = 560
_CURVE_HEIGHT = 350
_ROW_HEIGHT = 58
_TOP = 12
_BOTTOM = 46
_RIGHT = 30
_CURVE_POINTS = 150
_BAND_RESAMPLES = 1000


class Band(NamedTuple):
    """The interquartile mean of an entrant's curves at each `x`, and the ends of its 95% interval."""

    x: Array
    middle: Array
    low: Array
    high: Array


class _Axis:
    """Takes values to pixels, from `start` to `end`. Its `ticks` are round numbers."""

    def __init__(self, values: Sequence[float], start: float, end: float, margin: float) -> None:
        low = min(values)
        high = max(values)
        if math.isclose(low, high):
            low -= max(abs(low) / 10, 1)
            high += max(abs(high) / 10, 1)
        self._low = low - margin * (high - low)
        self._high = high + margin * (high - low)
        self._start = start
        self._end = end
        least_step = (self._high - self._low) / 7
        power = 10.0 ** math.floor(math.log10(least_step))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_step)
        self.ticks = [step * index for index in range(math.ceil(self._low / step), math.floor(self._high / step) + 1)]

    def __call__(self, value: float) -> str:
        share = (value - self._low) / (self._high - self._low)
        return f"{self._start + share * (self._end - self._start):.1f}"


def escaped(text: str) -> str:
    """Text as it must be written in HTML or SVG to stay text."""
    return html.escape(printable(text))


def band_of(entrant: EntrantResult, against: Literal["steps", "seconds"]) -> Band | None:
    """The band from where all runs have a return to where the last ends. One that has ended keeps its last value."""
    curves = [[point for point in run.curve if math.isfinite(point.mean_return)] for run in entrant.runs]
    xs = [[getattr(point, against) for point in curve] for curve in curves if curve]
    ys = [[point.mean_return for point in curve] for curve in curves if curve]
    if not xs:
        return None
    grid = np.linspace(max(x[0] for x in xs), max(x[-1] for x in xs), _CURVE_POINTS)
    columns = np.array([np.interp(grid, x, y) for x, y in zip(xs, ys, strict=True)]).T
    middle = np.array([interquartile_mean(column) for column in columns])
    ends = np.array([bootstrap_interval(column, _BAND_RESAMPLES) or (column[0], column[0]) for column in columns])
    return Band(grid, middle, ends[:, 0], ends[:, 1])


def swatch(index: int) -> str:
    """A piece of the line of the entrant with this index, for a legend."""
    return f'<svg class="swatch" viewBox="0 0 28 10"><path d="M0 5H28" stroke-width="3" {_stroke(index)}/></svg>'


def curves_chart(entrants: Sequence[EntrantResult], against: Literal["steps", "seconds"]) -> str | None:
    """The entrants' curves in their bands, with a line at the threshold. None if no episode of training ended."""
    bands = {index: band for index, entrant in enumerate(entrants) if (band := band_of(entrant, against)) is not None}
    if not bands:
        return None
    threshold = entrants[0].threshold
    heights = [float(end) for band in bands.values() for end in (band.low.min(), band.high.max())]
    left = 72
    floor = _CURVE_HEIGHT - _BOTTOM
    x = _Axis([0, *(float(band.x[-1]) for band in bands.values())], left, _WIDTH - _RIGHT, margin=0)
    y = _Axis(heights if threshold is None else [*heights, threshold], floor, _TOP, margin=0.04)

    def path(xs: Array, ys: Array) -> str:
        return " ".join(f"{x(across)},{y(up)}" for across, up in zip(xs, ys, strict=True))

    shapes = _x_marks(x, floor, "environment steps" if against == "steps" else "seconds of training")
    for tick in y.ticks:
        shapes.append(f'<path class="grid" d="M{left} {y(tick)}H{_WIDTH - _RIGHT}"/>')
        shapes.append(f'<text x="{left - 6}" y="{y(tick)}" dy="4" text-anchor="end">{_tick(tick)}</text>')
    shapes.append(f'<text transform="translate(14 {floor / 2}) rotate(-90)" text-anchor="middle">return</text>')
    for index, band in bands.items():
        outline = f"{path(band.x, band.high)} {path(band.x[::-1], band.low[::-1])}"
        shapes.append(f'<polygon points="{outline}" fill="{_colour(index)}" opacity="0.16"/>')
    if threshold is not None:
        line = f"M{left} {y(threshold)}H{_WIDTH - _RIGHT}"
        shapes.append(f'<path class="threshold" d="{line}"><title>threshold {threshold:g}</title></path>')
    for index, band in bands.items():
        title = f"<title>{escaped(entrants[index].name)}</title>"
        points = path(band.x, band.middle)
        shapes.append(f'<polyline points="{points}" fill="none" stroke-width="2" {_stroke(index)}>{title}</polyline>')
        shapes.append(f'<circle cx="{x(band.x[-1])}" cy="{y(band.middle[-1])}" r="3" fill="{_colour(index)}"/>')
    return _svg(shapes, _CURVE_HEIGHT, f"Return against {against}")


def scores_chart(entrants: Sequence[EntrantResult]) -> str | None:
    """A row for each entrant: its runs' scores, and their interquartile mean in its interval. None without scores."""
    scores = [score for entrant in entrants for score in entrant.scores]
    if not scores:
        return None
    floor = _TOP + _ROW_HEIGHT * len(entrants)
    x = _Axis(scores, _RIGHT, _WIDTH - _RIGHT, margin=0.04)
    shapes = _x_marks(x, floor, "score")
    for index, entrant in enumerate(entrants):
        level = _TOP + _ROW_HEIGHT * index + 34
        colour = _colour(index)
        shapes.append(f'<text class="name" x="{_RIGHT}" y="{level - 16}">{escaped(entrant.name)}</text>')
        if entrant.interval is not None:
            bar = f"M{x(entrant.interval.low)} {level}H{x(entrant.interval.high)}"
            shapes.append(f'<path d="{bar}" stroke="{colour}" stroke-width="16" opacity="0.25"/>')
        if entrant.iqm is not None:
            shapes.append(f'<path d="M{x(entrant.iqm)} {level - 11}v22" stroke="{colour}" stroke-width="3"/>')
        for run in entrant.runs:
            if run.score is not None:
                title = f"<title>seed {run.seed}: {number(run.score)}</title>"
                place = f'cx="{x(run.score)}" cy="{level}"'
                shapes.append(f'<circle {place} r="4" fill="{colour}" stroke="#fff" opacity="0.8">{title}</circle>')
    return _svg(shapes, floor + _BOTTOM, "The score of each run")


def _x_marks(x: _Axis, floor: int, label: str) -> list[str]:
    shapes = [f'<text x="{_WIDTH / 2}" y="{floor + 38}" text-anchor="middle">{label}</text>']
    for tick in x.ticks:
        shapes.append(f'<path class="grid" d="M{x(tick)} {_TOP}V{floor}"/>')
        shapes.append(f'<text x="{x(tick)}" y="{floor + 18}" text-anchor="middle">{_tick(tick)}</text>')
    return shapes


def _tick(value: float) -> str:
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size and value % (size / 10) == 0:
            return f"{value / size:g}{unit}"
    return f"{value:,.10g}"


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _stroke(index: int) -> str:
    return f'stroke="{_colour(index)}" stroke-dasharray="{_DASHES[index // len(_COLOURS) % len(_DASHES)]}"'


def _svg(shapes: Sequence[str], height: int, label: str) -> str:
    return "\n".join([f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{label}">', *shapes, "</svg>"])
