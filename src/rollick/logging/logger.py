"""Metrics, and where they go."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partialmethod
from pathlib import Path
from typing import Any

from rollick import checks
from rollick.errors import ConfigError
from rollick.logging.outputs import OUTPUTS, Output, TensorBoard, Terminal, printable

_DEBUG, _INFO, _WARN, _ERROR = 10, 20, 30, 40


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


class Logger:
    """Gathers metrics, and writes them to its outputs. Files that exist are added to.

    Args:
        folder: Where the files go.
        formats: Any of "stdout", "csv", "json", "tensorboard" and "wandb". With a folder, by default the first two.

    Attributes:
        name_to_value: The latest value of every metric.
        outputs: Objects with a `write(values, step)`. You may append your own.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, formats: Iterable[str] | None = None) -> None:
        self.dir = checks.optional(checks.path)("folder", folder)
        self.name_to_value = _Latest()
        self._level = _INFO
        self._counts: dict[str, int] = {}
        self._excluded: dict[str, tuple[str, ...]] = {}
        names = check_formats(formats) if formats is not None else ["stdout", "csv"] if self.dir else []
        if self.dir is None and (needy := [name for name in names if name != "stdout"]):
            raise ConfigError(f"The format {needy[0]!r} needs a folder, as in Logger('logs', {names}).")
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
        if value is not None:
            count = self._counts.get(key, 0) + 1
            total = float(value) + (self.name_to_value[key] * (count - 1) if count > 1 else 0)
            self.record(key, total / count, exclude)
            self._counts[key] = count

    def dump(self, step: int = 0) -> None:
        """Write the metrics that were set since the last call."""
        step = checks.whole(0)("step", step)
        values, self.name_to_value.fresh, self._counts = self.name_to_value.fresh, {}, {}
        for output in self.outputs:
            name = getattr(output, "format", None)
            if kept := {key: value for key, value in values.items() if name not in self._excluded.get(key, ())}:
                output.write(kept, step)

    def log(self, *words: Any, level: int = _INFO) -> None:
        """As in SB3, print a line if "stdout" is among the outputs, and `level` is at least that of `set_level`."""
        for output in self.outputs if level >= self._level else ():
            if isinstance(output, Terminal):
                print("\n".join(map(printable, " ".join(map(str, words)).split("\n"))), flush=True)
            elif isinstance(output, _ToSB3):
                output.theirs.log(*words, level=level)

    debug = partialmethod(log, level=_DEBUG)
    info = partialmethod(log, level=_INFO)
    warn = partialmethod(log, level=_WARN)
    error = partialmethod(log, level=_ERROR)

    def set_level(self, level: int) -> None:
        """The least level that `log` prints: 10 for `debug`, 20 for `info`, 30 for `warn` and 40 for `error`."""
        self._level = checks.whole(0)("level", level)
        for output in self.outputs:
            if isinstance(output, _ToSB3):
                output.theirs.set_level(level)

    def get_dir(self) -> str | None:
        return self.dir  # type: ignore[no-any-return]

    def close(self) -> None:
        """Finish what TensorBoard and Weights & Biases have under way. The other files are whole after each `dump`."""
        for output in self.outputs:
            if isinstance(output, Output):
                output.close()

    def rewind(self, step: int) -> None:
        """A run goes on from `step`, so what it had written beyond that is about to be written again."""
        for output in self.outputs:
            if isinstance(output, Output):
                output.rewind(step)

    @contextlib.contextmanager
    def during_run(self, settings: Any, algorithm: str, name: str | None, fresh: bool) -> Iterator[None]:
        """Add the outputs that an agent's settings ask for, for one call of `learn`."""
        name = checks.optional(checks.path)("tb_log_name", name)
        added: list[Output] = []
        folder = self.dir
        # As in SB3, a logger of its own decides alone what is printed.
        if settings.verbose and not any(isinstance(output, Terminal | _ToSB3) for output in self.outputs):
            added.append(Terminal(Path()))
        if settings.tensorboard_log is not None:
            numbered = _numbered(Path(settings.tensorboard_log, name or algorithm), fresh)
            added.append(TensorBoard(numbered))
            self.dir = folder or str(numbered)
        self.outputs += added
        try:
            yield
        finally:
            self.outputs, self.dir = [output for output in self.outputs if output not in added], folder
            for output in added:
                output.close()


def check_formats(formats: Iterable[str]) -> list[str]:
    names = [formats] if isinstance(formats, str) else formats
    checked = list(dict.fromkeys(checks.one_of(*OUTPUTS)("formats", name) for name in names))
    for name in checked:
        OUTPUTS[name].require_installed()
    return checked


def _numbered(stem: Path, fresh: bool) -> Path:
    """SB3's folder of a run: `PPO_1`, `PPO_2` and so on, or the last of those for a run that goes on."""
    names = os.listdir(stem.parent) if stem.parent.is_dir() else []
    numbers = [int(match[1]) for name in names if (match := re.fullmatch(rf"{re.escape(stem.name)}_([0-9]+)", name))]
    return stem.with_name(f"{stem.name}_{max(numbers, default=0) + fresh}")


class _ToSB3:
    def __init__(self, theirs: Any, excluded: Mapping[str, tuple[str, ...]]) -> None:
        self.theirs, self._excluded = theirs, excluded

    def write(self, values: Mapping[str, Any], step: int) -> None:
        for key, value in values.items():
            self.theirs.record(key, value, self._excluded.get(key))
        self.theirs.dump(step)


def as_logger(given: Any) -> Logger:
    if isinstance(given, Logger):
        return given
    ancestors = {f"{base.__module__}.{base.__name__}" for base in type(given).__mro__}
    if "stable_baselines3.common.logger.Logger" not in ancestors:
        raise checks.refuse("logger", given, "a rollick.Logger, or one of Stable-Baselines3")
    logger = Logger(given.get_dir(), [])
    logger._level = given.level
    logger.outputs.append(_ToSB3(given, logger._excluded))
    return logger
