"""Metrics, and where they go."""

import contextlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import partialmethod
from pathlib import Path
from typing import Any

from rollick import checks
from rollick.errors import ConfigError
from rollick.logging.history import History
from rollick.logging.outputs import OUTPUTS, Output, TensorBoard, Terminal, printable

_DEBUG = 10
_INFO = 20
_WARN = 30
_ERROR = 40


class _Latest(dict[str, Any]):
    """The latest value of each name. Those that have not been written yet are in `fresh` too."""

    def __init__(self) -> None:
        super().__init__()
        self.fresh: dict[str, Any] = {}

    def __missing__(self, key: str) -> Any:
        raise KeyError(f"No metric {key!r} has been recorded yet. For SB3's 0.0 in its place, use get({key!r}, 0.0).")

    def __setitem__(self, key: str, value: Any) -> None:
        dict.__setitem__(self, key, value)
        self.fresh[key] = value

    def update(self, values: Mapping[str, Any]) -> None:  # type: ignore[override]
        dict.update(self, values)
        self.fresh.update(values)

    def __reduce__(self) -> Any:
        return _Latest, (), vars(self), None, iter(self.items())


class Relay(ABC):
    """An output that passes metrics and messages on to another library's logger, which decides what is printed."""

    @abstractmethod
    def write(self, values: Mapping[str, Any], step: int) -> None:
        """Pass on the metrics of one `dump`."""

    @abstractmethod
    def log(self, *words: object, level: int) -> None:
        """Pass on a message."""

    @abstractmethod
    def set_level(self, level: int) -> None:
        """Pass on the least level of message to print."""


class Logger:
    """Gathers metrics, and writes them to its outputs. Files that exist are added to.

    Args:
        folder: Where the files go.
        formats: Any of "stdout", "csv", "json", "tensorboard" and "wandb". With a folder, by default the first two.

    Attributes:
        name_to_value: The latest value of every metric.
        outputs: Objects with a `write(values, step)`. You may append your own.
    """

    _model_history: History | None = None

    def __init__(self, folder: str | os.PathLike[str] | None = None, formats: Iterable[str] | None = None) -> None:
        self.dir = checks.optional(checks.path)("folder", folder)
        self.name_to_value = _Latest()
        self._level = _INFO
        self._counts: dict[str, int] = {}  # of the values in each mean
        self._excluded: dict[str, tuple[str, ...]] = {}
        if formats is None:
            formats = ["stdout", "csv"] if self.dir else []
        names = check_formats(formats)
        file_formats = [name for name in names if name != "stdout"]
        if self.dir is None and file_formats:
            raise ConfigError(f"The format {file_formats[0]!r} needs a folder, as in Logger('logs', {names}).")
        self.outputs: list[Any] = [OUTPUTS[name](Path(self.dir or ".")) for name in names]

    def record(self, key: str, value: Any, exclude: str | Iterable[str] | None = None) -> None:
        """Set a metric. The next `dump` writes it, to all formats but those in `exclude`."""
        if not isinstance(key, str):
            raise checks.refuse("key", key, "text, such as 'train/loss'")
        if exclude is None:
            self._excluded.pop(key, None)
        else:
            names = (exclude,) if isinstance(exclude, str) else exclude
            self._excluded[key] = tuple(checks.one_of(*OUTPUTS, "log")("exclude", name) for name in names)
        self._counts.pop(key, None)
        self.name_to_value[key] = value

    def record_mean(self, key: str, value: float | None, exclude: str | Iterable[str] | None = None) -> None:
        """Like `record`, but the metric is the mean of the values since the last `dump`. None is no value."""
        if value is None:
            return
        earlier = self._counts.get(key, 0)
        total = float(value)
        if earlier:
            total += self.name_to_value[key] * earlier
        self.record(key, total / (earlier + 1), exclude)
        self._counts[key] = earlier + 1

    def dump(self, step: int = 0) -> None:
        """Write the metrics that were set since the last call."""
        step = checks.whole(0)("step", step)
        values = self.name_to_value.fresh
        self.name_to_value.fresh = {}
        self._counts = {}
        if values and self._model_history is not None:
            self._model_history.add(values, step)
        for output in self.outputs:
            name = getattr(output, "format", None)
            kept = {key: value for key, value in values.items() if name not in self._excluded.get(key, ())}
            if kept:
                output.write(kept, step)

    def log(self, *words: object, level: int = _INFO) -> None:
        """As in SB3, print a line if "stdout" is among the outputs, and `level` is at least that of `set_level`."""
        if level < self._level:
            return
        for output in self.outputs:
            if isinstance(output, Terminal):
                lines = " ".join(map(str, words)).split("\n")
                print("\n".join(map(printable, lines)), flush=True)
            elif isinstance(output, Relay):
                output.log(*words, level=level)

    debug = partialmethod(log, level=_DEBUG)
    info = partialmethod(log, level=_INFO)
    warn = partialmethod(log, level=_WARN)
    error = partialmethod(log, level=_ERROR)

    def set_level(self, level: int) -> None:
        """Set the least level that `log` prints: 10 for `debug`, 20 for `info`, 30 for `warn` and 40 for `error`."""
        self._level = checks.whole(0)("level", level)
        for output in self.outputs:
            if isinstance(output, Relay):
                output.set_level(level)

    def get_dir(self) -> str | None:
        """The folder that the files go to, if there is one."""
        return self.dir

    def close(self) -> None:
        """Finish what TensorBoard and Weights & Biases have under way, and drop any spare columns from the CSV file.

        CSV and JSON files are whole after each `dump`.
        """
        for output in self.outputs:
            if isinstance(output, Output):
                output.close()

    # The rest is internal to the library.

    def keep_dumps_in(self, history: History) -> None:
        """Add each dump from now on to this history, and to no other."""
        self._model_history = history

    def note_settings(self, settings: Mapping[str, Any]) -> None:
        """Store beside the log files the settings of the run that is about to write to them."""
        for output in self.outputs:
            if isinstance(output, Output):
                output.note_settings(settings)

    def formats_excluded_for(self, key: str) -> tuple[str, ...] | None:
        """The `exclude` that a metric was last recorded with."""
        return self._excluded.get(key)

    def rewind(self, step: int) -> None:
        """Take back what was written for steps after `step`, since a run that goes on from there writes it again."""
        for output in self.outputs:
            if isinstance(output, Output):
                output.rewind(step)

    @contextlib.contextmanager
    def during_run(self, prints: bool, tensorboard_stem: Path | None, is_new_run: bool) -> Iterator[None]:
        """Add outputs for one call of `learn`.

        Args:
            prints: Whether to print the metrics. As in SB3, an output that prints already decides that alone.
            tensorboard_stem: The path of TensorBoard's folder, without its number. None adds no such output.
            is_new_run: Whether that folder gets the next number, or else the last one.
        """
        added: list[Output] = []
        own_folder = self.dir
        if prints and not any(isinstance(output, Terminal | Relay) for output in self.outputs):
            added.append(Terminal(Path()))
        if tensorboard_stem is not None:
            folder = _numbered(tensorboard_stem, is_new_run)
            added.append(TensorBoard(folder))
            self.dir = own_folder or str(folder)
        self.outputs += added
        try:
            yield
        finally:
            self.outputs = [output for output in self.outputs if output not in added]
            self.dir = own_folder
            for output in added:
                output.close()


def check_formats(formats: Iterable[str]) -> list[str]:
    """The names of log formats without repeats. One that is unknown, or whose package is missing, is an error."""
    names = [formats] if isinstance(formats, str) else formats
    checked = list(dict.fromkeys(checks.one_of(*OUTPUTS)("formats", name) for name in names))
    for name in checked:
        OUTPUTS[name].require_installed()
    return checked


def _numbered(stem: Path, is_new_run: bool) -> Path:
    """SB3's folder of a run: `PPO_1`, `PPO_2` and so on, or the last of those for a run that goes on."""
    names = os.listdir(stem.parent) if stem.parent.is_dir() else []
    matches = [re.fullmatch(rf"{re.escape(stem.name)}_([0-9]+)", name) for name in names]
    number = max((int(match[1]) for match in matches if match), default=0)
    if is_new_run:
        number += 1
    return stem.with_name(f"{stem.name}_{number}")
