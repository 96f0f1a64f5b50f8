"""All that a model has logged, kept in memory as columns."""

import numbers
from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollick.errors import suggest
from rollick.logging.outputs import STEP, column_name
from rollick.spaces.tree import Array

_CLOCK_METRICS = (
    "time/fps",
    "time/time_elapsed",
    "time/share_environments",
    "time/share_acting",
    "time/share_learning",
)


class Columns(dict[str, Array]):
    """Logged metrics by name, as arrays of equal length. `pandas.DataFrame` takes it as it is."""

    def __missing__(self, name: str) -> Array:
        raise KeyError(f"No metric {name!r} has been logged. {suggest(name, list(self))}")

    def __repr__(self) -> str:
        n_rows = len(self.get(STEP, ()))
        return f"<history of {n_rows:,} {'row' if n_rows == 1 else 'rows'}, with the columns {list(self)}>"


class _Metric:
    """The values of one metric, and the rows that have them. So a metric that is seldom logged takes little room."""

    def __init__(self) -> None:
        self.rows = array("q")
        self.numbers = array("d")
        self.texts: dict[int, str] = {}  # by row


class History:
    """A row for each `dump` of a model's logger, with those of its metrics that are one number or text.

    Attributes:
        earlier_steps: The steps that the model took before its `num_timesteps` last began again at zero.
        settings: What the latest call of `learn` began with, as JSON's types. Plots group runs by it.
    """

    def __init__(self) -> None:
        self.earlier_steps = 0
        self.settings: dict[str, Any] = {}
        self._steps = array("q")
        self._metrics: dict[str, _Metric] = {}

    def add(self, values: Mapping[str, Any], step: int) -> None:
        """Add the row of one dump."""
        row = len(self._steps)
        for name, value in values.items():
            if type(value) is not float and type(value) is not int:
                value = _number_or_text(value)
                if value is None:
                    continue
            metric = self._metrics.get(name)
            if metric is None:
                metric = self._metrics[name] = _Metric()
            if isinstance(value, str):
                metric.texts[row] = value
            else:
                metric.numbers.append(value)
                metric.rows.append(row)
        self._steps.append(self.earlier_steps + step)  # last, since that is what shows the row to another thread

    def latest(self, name: str) -> float | None:
        """The last number that was logged under a name, if any was."""
        metric = self._metrics.get(name)
        return metric.numbers[-1] if metric is not None and metric.numbers else None

    def columns(self) -> Columns:
        """A copy of the rows so far: "step", and then the metrics in the order of their names."""
        state = self.state_dict()
        columns = Columns({STEP: state["steps"]})
        for name, metric in state["metrics"].items():
            column = np.full(len(state["steps"]), np.nan, object if metric["texts"] else float)
            column[metric["rows"]] = metric["numbers"]
            for row, text in metric["texts"].items():
                column[row] = text
            columns[column_name(name)] = column
        return columns

    def state_dict(self, with_clock: bool = True) -> dict[str, Any]:
        """A copy of all rows. Without the metrics that depend on the clock, equal runs give equal files."""
        steps = np.array(self._steps[:], np.int64)
        metrics = {}
        for name, metric in sorted(self._metrics.copy().items()):
            if with_clock or name not in _CLOCK_METRICS:
                rows = np.array(metric.rows[:], np.int64)
                rows = rows[rows < len(steps)]  # another thread may be adding one
                texts = {row: text for row, text in metric.texts.copy().items() if row < len(steps)}
                metrics[name] = {"rows": rows, "numbers": np.array(metric.numbers[: len(rows)]), "texts": texts}
        return {"earlier_steps": self.earlier_steps, "settings": self.settings, "steps": steps, "metrics": metrics}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        steps = array("q", np.asarray(state["steps"], np.int64).tobytes())
        metrics = {}
        for name, stored in state["metrics"].items():
            metric = metrics[str(name)] = _Metric()
            metric.rows.frombytes(np.asarray(stored["rows"], np.int64).tobytes())
            metric.numbers.frombytes(np.asarray(stored["numbers"], float).tobytes())
            metric.texts = {int(row): str(text) for row, text in stored["texts"].items()}
            rows = np.append(metric.rows, list(metric.texts))
            if len(metric.rows) != len(metric.numbers) or ((rows < 0) | (rows >= len(steps))).any():
                raise ValueError(f"the values of {name!r} don't fit the rows of its history")
        self.earlier_steps = int(state["earlier_steps"])
        self.settings = dict(state["settings"])
        self._steps = steps
        self._metrics = metrics


def _number_or_text(value: Any) -> float | str | None:
    """A logged value as a cell. None for one that has no place in a table, such as an array or an image."""
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and hasattr(value, "item") and all(size == 1 for size in shape):
        value = value.item()
    if isinstance(value, numbers.Real):
        return float(value)
    return str(value) if isinstance(value, str) else None
