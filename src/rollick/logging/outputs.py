"""The formats that a `Logger` writes."""

import contextlib
import csv
import importlib.util
import io
import json
import math
import numbers
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rollick.errors import ConfigError, RollickError, missing_extra
from rollick.files.archive import atomically

STEP = "step"
"""The name of the step in CSV and JSON. A metric named "step", "step_" and so on gets one more underscore."""


def printable(value: Any) -> str:
    """Text with its control characters spelt out, so that it can't steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


class Output(ABC):
    format: ClassVar[str]
    package: ClassVar[str | None] = None  # which is the name of its extra too

    def __init__(self, folder: Path) -> None:
        self.require_installed()
        self.folder = folder

    @classmethod
    def require_installed(cls) -> None:
        if cls.package and importlib.util.find_spec(cls.package) is None:
            raise missing_extra(f"Logging to {cls.format}", cls.package)

    @abstractmethod
    def write(self, values: Mapping[str, Any], step: int) -> None: ...

    def rewind(self, step: int) -> None:
        """Take back what was written for later steps."""
        return

    def close(self) -> None:
        return

    def _plain(self, key: str, value: Any) -> Any:
        """Numbers, text, and lists and dicts of those, in place of NumPy's and torch's types."""
        if hasattr(value, "tolist"):
            value = value.item() if math.prod(getattr(value, "shape", ())) == 1 else value.tolist()
        if isinstance(value, list | tuple):
            return [self._plain(key, inner) for inner in value]
        if isinstance(value, Mapping):
            return {str(name): self._plain(key, inner) for name, inner in value.items()}
        if type(value).__module__ == "stable_baselines3.common.logger":
            raise ConfigError(
                f"The metric {key!r} is of the type {type(value).__name__}, which {self.format} can't hold. Record it "
                f"with exclude={self.format!r}."
            )
        return value if value is None or isinstance(value, int | float | str) else str(value)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RollickError(f"The log in {self.folder} can't be written: {error.strerror or error}.") from None


class Terminal(Output):
    """A table of plain text."""

    format = "stdout"

    def write(self, values: Mapping[str, Any], step: int) -> None:
        plain = [(key, self._plain(key, value)) for key, value in sorted(values.items())]
        cells = {printable(key): f"{v:.6g}" if isinstance(v, float) else printable(v) for key, v in plain}
        width = max(map(len, cells), default=0)
        print("\n".join(f"{key:<{width}}  {cell}" for key, cell in cells.items()), end="\n\n", flush=True)


class _Lines(Output):
    """A file with a row for each dump. It is opened for each, so that there is nothing to close or to lose."""

    file_name: ClassVar[str]

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.path = folder / self.file_name
        self._checked = False
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)

    @classmethod
    @abstractmethod
    def _parse(cls, text: str) -> list[dict[str, Any]]:
        """The whole rows. A run that was killed may have left a part of one."""

    @abstractmethod
    def _text(self, rows: list[dict[str, Any]]) -> str:
        """The whole file."""

    @abstractmethod
    def _append(self, row: dict[str, Any]) -> None: ...

    @classmethod
    def read(cls, path: Path) -> list[dict[str, Any]]:
        try:
            rows = cls._parse(path.read_bytes().decode("utf-8-sig") if path.exists() else "")
            return [row | {STEP: int(row[STEP])} for row in rows]
        except (ValueError, LookupError, TypeError, csv.Error):
            raise ConfigError(f"{path} is not a log as Rollick writes it. Move it, or use another folder.") from None

    def write(self, values: Mapping[str, Any], step: int) -> None:
        row = {key + "_" * (key.rstrip("_") == STEP): self._plain(key, value) for key, value in sorted(values.items())}
        with self._writing():
            if not self._checked:
                self._replace(self.read(self.path))
            self._append({STEP: step} | row)

    def rewind(self, step: int) -> None:
        with self._writing():
            rows = self.read(self.path)
            while rows and rows[-1][STEP] > step:
                rows.pop()
            self._replace(rows)

    def _replace(self, rows: list[dict[str, Any]]) -> None:
        with atomically(self.path) as file:
            file.write(self._text(rows).encode(errors="backslashreplace"))
        self._checked = True

    def _add(self, text: str) -> None:
        with self.path.open("ab") as file:
            file.write(text.encode(errors="backslashreplace"))


class Csv(_Lines):
    """A metric that is new gets a column of its own, also in the rows before."""

    format, file_name = "csv", "progress.csv"
    _columns: list[str]

    @classmethod
    def _parse(cls, text: str) -> list[dict[str, Any]]:
        rows = list(csv.DictReader(io.StringIO(text, newline="")))
        whole = text.endswith("\r\n" if "\r\n" in text else "\n") and text.count('"') % 2 == 0
        return rows if whole else rows[:-1]

    @staticmethod
    def _lines(rows: Iterable[Iterable[Any]]) -> str:
        csv.writer(text := io.StringIO()).writerows(rows)
        return text.getvalue()

    def _text(self, rows: list[dict[str, Any]]) -> str:
        self._columns = list(dict.fromkeys(key for row in rows for key in row))
        return self._lines([self._columns, *([row.get(key) for key in self._columns] for row in rows)]) if rows else ""

    def _append(self, row: dict[str, Any]) -> None:
        row = {_inert(key): _inert(value) if isinstance(value, str) else value for key, value in row.items()}
        if row.keys() <= set(self._columns):
            self._add(self._lines([[row.get(key) for key in self._columns]]))
        else:
            self._replace([*self.read(self.path), row])


def _inert(text: str) -> str:
    """A spreadsheet would run some cells as formulas, unless they start with an apostrophe."""
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@")) else text


class JsonLines(_Lines):
    """Strict JSON, which has null for a number that isn't finite."""

    format, file_name = "json", "progress.jsonl"

    @classmethod
    def _parse(cls, text: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]

    def _text(self, rows: list[dict[str, Any]]) -> str:
        return "".join(json.dumps(_finite(row)) + "\n" for row in rows)

    def _append(self, row: dict[str, Any]) -> None:
        self._add(self._text([row]))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class TensorBoard(Output):
    """Numbers are scalars, and arrays histograms. SB3's `Image`, `Figure`, `Video` and `HParam` are what they say."""

    format = package = "tensorboard"
    _writer: Any = None

    def _open(self, purge_step: int | None = None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.close()
        with self._writing():
            # TensorBoard reads files in the order of their names, which hold the time in whole seconds.
            if any(self.folder.glob(f"events.out.tfevents.{int(time.time()):010d}.*")):
                time.sleep(1 - time.time() % 1)
            self._writer = SummaryWriter(str(self.folder), purge_step=purge_step)

    def write(self, values: Mapping[str, Any], step: int) -> None:
        if self._writer is None:
            self._open()
        for key, value in values.items():
            self._add(key, value, step)
        self._writer.flush()

    def _add(self, key: str, value: Any, step: int) -> None:
        writer, kind = self._writer, type(value).__name__ if type(value).__module__.startswith("stable_") else None
        if kind == "Image":
            writer.add_image(key, value.image, step, dataformats=value.dataformats)
        elif kind == "Figure":
            writer.add_figure(key, value.figure, step, close=value.close)
        elif kind == "Video":
            writer.add_video(key, value.frames, step, value.fps)
        elif kind == "HParam":
            from torch.utils.tensorboard.summary import hparams

            for summary in hparams(dict(value.hparam_dict), dict(value.metric_dict)):
                writer.file_writer.add_summary(summary)
        elif isinstance(plain := self._plain(key, value), numbers.Real):
            writer.add_scalar(key, plain, step)
        elif hasattr(value, "shape") and isinstance(plain, list) and plain:
            writer.add_histogram(key, np.array(plain, float), step)
        elif plain is not None:
            writer.add_text(key, str(plain), step)

    def rewind(self, step: int) -> None:
        if any(self.folder.glob("events.out.tfevents.*")):
            self._open(purge_step=step + 1)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


class WeightsAndBiases(Output):
    """Writes to the run that `wandb.init` began, or else to one of its own, which the WANDB_ variables describe."""

    format = package = "wandb"
    config: Mapping[str, Any] | None = None
    _run: Any = None
    _is_own = False

    def write(self, values: Mapping[str, Any], step: int) -> None:
        import wandb

        if self._run is None:
            self._is_own = wandb.run is None
            with self._writing():
                self.folder.mkdir(parents=True, exist_ok=True)
            name = self.folder.resolve().name
            try:
                self._run = wandb.run or wandb.init(dir=self.folder, group=name, config=dict(self.config or {}))
            except wandb.Error as error:
                raise ConfigError(f"Weights & Biases can't start: {error} WANDB_MODE=offline needs no login.") from None
            # Its own step can only rise, and would drop the rows of a run that goes on from an earlier one.
            self._run.define_metric("*", step_metric="global_step")
        own = {key: value for key, value in values.items() if type(value).__module__.startswith("wandb.")}
        self._run.log({key: self._plain(key, value) for key, value in values.items()} | own | {"global_step": step})

    def close(self) -> None:
        run, self._run = self._run, None
        if run is not None and self._is_own:
            run.finish()


OUTPUTS: dict[str, type[Output]] = {
    kind.format: kind for kind in (Terminal, Csv, JsonLines, TensorBoard, WeightsAndBiases)
}
