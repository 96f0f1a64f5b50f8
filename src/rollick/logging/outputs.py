"""The formats that a `Logger` writes."""

import contextlib
import csv
import importlib.util
import io
import json
import math
import numbers
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rollick.errors import ConfigError, RollickError, missing_extra
from rollick.files.archive import atomically

if TYPE_CHECKING:  # these come with extras, and are slow to import
    import wandb
    from torch.utils.tensorboard import SummaryWriter

LogRow = dict[str, Any]
"""One dump in a CSV or JSON file: its step, and its metrics by name."""

STEP = "step"
"""The name of the step in CSV and JSON. A metric named "step", "step_" and so on gets one more underscore."""

SETTINGS_OF_LOG = "progress.settings.json"
"""The file beside a CSV or JSON log that says which settings its run has."""

_EXACT_WIDENINGS = 16  # how often a CSV file is rewritten for new metrics, before it gets spare columns
_LONGEST_CELL = 2**31 - 1
_CELL_LIMIT_LOCK = threading.Lock()
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+@-])")  # text that a spreadsheet would run, or that has been escaped


def printable(value: object) -> str:
    """A value as text with its control characters spelt out, so that it can't steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def column_name(metric: str) -> str:
    """The name of a metric's column in a table that has the column `STEP` too."""
    return f"{metric}_" if metric.rstrip("_") == STEP else metric


class Output(ABC):
    """One place that a `Logger` writes its metrics to.

    Attributes:
        format: The name by which users ask for this output, such as "csv".
        package: The optional package that the output needs, which is also the name of Rollick's extra for it.
        folder: Where the output's files go.
    """

    format: ClassVar[str]
    package: ClassVar[str | None] = None

    def __init__(self, folder: Path) -> None:
        self.require_installed()
        self.folder = folder

    @classmethod
    def require_installed(cls) -> None:
        """Raise an error that names the extra to install, if the output's `package` is missing."""
        if cls.package and importlib.util.find_spec(cls.package) is None:
            raise missing_extra(f"Logging to {cls.format}", cls.package)

    @abstractmethod
    def write(self, values: Mapping[str, Any], step: int) -> None:
        """Write one dump: the metrics by name, and the step that they belong to."""

    def rewind(self, step: int) -> None:
        """Take back what was written for steps after `step`, where the format allows that."""
        return

    def note_settings(self, settings: Mapping[str, Any]) -> None:
        """Store the settings of the run that is about to log, where the format has a use for them."""
        return

    def close(self) -> None:
        """Finish any writing that is under way. A later `write` opens the output again."""
        return

    def _plain(self, key: str, value: Any) -> Any:
        """The value of the metric `key` as numbers, text, and lists and dicts of those, without arrays or tensors."""
        if hasattr(value, "tolist"):
            is_one_number = math.prod(getattr(value, "shape", ())) == 1
            value = value.item() if is_one_number else value.tolist()
        if isinstance(value, list | tuple):
            return [self._plain(key, inner) for inner in value]
        if isinstance(value, Mapping):
            return {str(name): self._plain(key, inner) for name, inner in value.items()}
        if type(value).__module__ == "stable_baselines3.common.logger":
            raise ConfigError(
                f"The metric {key!r} is of the type {type(value).__name__}, which {self.format} can't hold. Record it "
                f"with exclude={self.format!r}."
            )
        if value is None or isinstance(value, int | float | str):
            return value
        return str(value)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Turn an `OSError` into an error that names the log's folder."""
        try:
            yield
        except OSError as error:
            raise RollickError(f"The log in {self.folder} can't be written: {error.strerror or error}.") from None


class Terminal(Output):
    """Prints each dump as a table of plain text."""

    format = "stdout"

    def write(self, values: Mapping[str, Any], step: int) -> None:
        cells = {}
        for key, value in sorted(values.items()):
            plain = self._plain(key, value)
            cells[printable(key)] = f"{plain:.6g}" if isinstance(plain, float) else printable(plain)
        width = max(map(len, cells), default=0)
        lines = [f"{key:<{width}}  {cell}" for key, cell in cells.items()]
        print("\n".join(lines), end="\n\n", flush=True)


class _RowFile(Output):
    """A file with a row for each dump. It is opened for each, so that there is nothing to close or to lose.

    Attributes:
        file_name: The name of the file within the log's folder.
        path: The file's whole path.
    """

    file_name: ClassVar[str]

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.path = folder / self.file_name
        self._ends_with_whole_row = False  # unknown, until this object has written the file once
        self._settings_text = ""  # as it was last written
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)

    @classmethod
    @abstractmethod
    def _parse(cls, text: str) -> list[LogRow]:
        """The complete rows in a file's text. A run that was killed may have left a part of one, which is dropped."""

    @abstractmethod
    def _text(self, rows: list[LogRow]) -> str:
        """The text of a file that has these rows."""

    @abstractmethod
    def _append(self, row: LogRow) -> None:
        """Add one row to the end of the file."""

    @classmethod
    def read(cls, path: Path) -> list[LogRow]:
        """The rows of a log in this format, each with its step as an int. A missing file has none."""
        try:
            text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
            return [row | {STEP: int(row[STEP])} for row in cls._parse(text)]
        except (ValueError, LookupError, TypeError, csv.Error):
            raise ConfigError(f"{path} is not a log as Rollick writes it. Move it, or use another folder.") from None

    def write(self, values: Mapping[str, Any], step: int) -> None:
        row: LogRow = {STEP: step}
        for key, value in sorted(values.items()):
            row[column_name(key)] = self._plain(key, value)
        with self._writing():
            if not self._ends_with_whole_row:
                self._rewrite(self.read(self.path))
            self._append(row)

    def rewind(self, step: int) -> None:
        with self._writing():
            rows = self.read(self.path)
            while rows and rows[-1][STEP] > step:
                rows.pop()
            self._rewrite(rows)

    def note_settings(self, settings: Mapping[str, Any]) -> None:
        text = json.dumps(settings, indent=2) + "\n"
        if text != self._settings_text:
            with self._writing(), atomically(self.folder / SETTINGS_OF_LOG) as file:
                file.write(text.encode())
            self._settings_text = text

    def _rewrite(self, rows: list[LogRow]) -> None:
        """Replace the file, in one step, by one that has these rows."""
        with atomically(self.path) as file:
            file.write(_encoded(self._text(rows)))
        self._ends_with_whole_row = True

    def _append_text(self, text: str) -> None:
        with self.path.open("ab") as file:
            file.write(_encoded(text))


def _encoded(text: str) -> bytes:
    """UTF-8, with any lone surrogate spelt out."""
    return text.encode(errors="backslashreplace")


class Csv(_RowFile):
    """Writes a CSV file. A metric that is new gets a column of its own, which is empty in the rows before.

    A new column changes every row. So where new metrics keep coming, as with one for each level, the file gets as
    many spare columns as it has named ones. They have blank names, and naming one rewrites only the header, in place.
    """

    format = "csv"
    file_name = "progress.csv"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._columns: dict[str, int] = {}  # each name's place
        self._n_spare = 0
        self._header = b""  # as it was last written
        self._widenings = 0

    @classmethod
    def _parse(cls, text: str) -> list[LogRow]:
        with _long_cells():
            header, *lines = [line for line in csv.reader(io.StringIO(text, newline="")) if line] or [[]]
        line_end = "\r\n" if "\r\n" in text else "\n"
        ends_within_quotes = text.count('"') % 2 == 1
        if ends_within_quotes or not text.endswith(line_end):
            lines = lines[:-1]
        if any(len(line) > len(header) for line in lines):
            raise ValueError("a row is longer than the header")
        names = [_unescape_formula(name) for name in header]
        return [
            {name: cell for name, cell in zip(names, line, strict=False) if cell or name.strip()}  # no spare columns
            for line in lines
        ]

    def _text(self, rows: list[LogRow]) -> str:
        names = dict.fromkeys(name for row in rows for name in row)
        self._columns = {name: place for place, name in enumerate(names)}
        self._n_spare = len(names) if self._widenings > _EXACT_WIDENINGS else 0
        header = self._header_line(list(names), self._n_spare)
        if self._n_spare:
            header = _padded(header, size=2 * len(_encoded(header)))
        self._header = _encoded(header)
        if not rows:
            return ""
        return header + "".join(map(self._line, rows))

    def _append(self, row: LogRow) -> None:
        row = {_encoded(name).decode(): _escape_formula(value) for name, value in row.items()}
        new_names = [name for name in row if name not in self._columns]
        if not new_names or self._name_spare_columns(new_names):
            self._append_text(self._line(row))
        else:
            self._widenings += 1
            self._rewrite([*self.read(self.path), row])

    def close(self) -> None:
        """Take the spare columns out of the file."""
        if self._n_spare:
            self._widenings = 0
            with self._writing():
                self._rewrite(self.read(self.path))

    def _name_spare_columns(self, new_names: list[str]) -> bool:
        """Give these names to spare columns. False if the header has no room for them, or someone has changed it."""
        n_spare = self._n_spare - len(new_names)
        if n_spare < 1:  # the last one holds the header's padding
            return False
        line = self._header_line([*self._columns, *new_names], n_spare)
        header = _encoded(_padded(line, size=len(self._header)))
        if len(header) > len(self._header):
            return False
        with self.path.open("r+b") as file:
            if file.read(len(header)) != self._header:
                return False
            file.seek(0)
            file.write(header)
        for name in new_names:
            self._columns[name] = len(self._columns)
        self._n_spare = n_spare
        self._header = header
        return True

    @staticmethod
    def _header_line(names: list[str], n_spare: int) -> str:
        return _csv_line([*map(_escape_formula, names), *[""] * n_spare])

    def _line(self, row: LogRow) -> str:
        cells = [None] * (len(self._columns) + self._n_spare)
        for name, value in row.items():
            cells[self._columns[name]] = value
        return _csv_line(cells)


def _csv_line(cells: Iterable[Any]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue()


def _padded(line: str, size: int) -> str:
    """A CSV line with spaces in its last cell, so that it has at least `size` bytes."""
    return line.removesuffix("\r\n") + " " * (size - len(_encoded(line))) + "\r\n"


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    """A context in which `csv` reads cells of any length. Its limit belongs to the whole process."""
    with _CELL_LIMIT_LOCK:
        limit = csv.field_size_limit(_LONGEST_CELL)
        try:
            yield
        finally:
            csv.field_size_limit(limit)


def _escape_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula.

    Text that looks escaped gets one more, so that no two texts become the same.
    """
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


class JsonLines(_RowFile):
    """Writes a line of strict JSON for each dump, with null for a number that isn't finite."""

    format = "json"
    file_name = "progress.jsonl"

    @classmethod
    def _parse(cls, text: str) -> list[LogRow]:
        *whole_lines, _ = text.split("\n")
        return [json.loads(line) for line in whole_lines if line.strip()]

    def _text(self, rows: list[LogRow]) -> str:
        return "".join(json.dumps(_finite(row)) + "\n" for row in rows)

    def _append(self, row: LogRow) -> None:
        self._append_text(self._text([row]))


def _finite(value: Any) -> Any:
    """A nested value with None in the place of every NaN and infinity."""
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class TensorBoard(Output):
    """Writes TensorBoard's event files: a number as a scalar, an array as a histogram, and other values as text.

    SB3's `Image`, `Figure`, `Video` and `HParam` are written as TensorBoard's kinds of those names.
    """

    format = "tensorboard"
    package = "tensorboard"
    _writer: "SummaryWriter | None" = None

    def _open(self) -> "SummaryWriter":
        """Start a new event file."""
        from torch.utils.tensorboard import SummaryWriter

        self.close()
        with self._writing():
            # TensorBoard reads files in the order of their names, which hold the time in whole seconds.
            if any(self.folder.glob(f"events.out.tfevents.{int(time.time()):010d}.*")):
                time.sleep(1 - time.time() % 1)
            self._writer = SummaryWriter(str(self.folder))
        return self._writer

    def write(self, values: Mapping[str, Any], step: int) -> None:
        writer = self._writer or self._open()
        for key, value in values.items():
            self._add_metric(writer, key, value, step)
        writer.flush()

    def _add_metric(self, writer: "SummaryWriter", key: str, value: Any, step: int) -> None:
        sb3_class = type(value).__name__ if type(value).__module__.startswith("stable_") else None
        if sb3_class == "Image":
            writer.add_image(key, value.image, step, dataformats=value.dataformats)
        elif sb3_class == "Figure":
            writer.add_figure(key, value.figure, step, close=value.close)
        elif sb3_class == "Video":
            writer.add_video(key, value.frames, step, value.fps)
        elif sb3_class == "HParam":
            from torch.utils.tensorboard.summary import hparams

            assert writer.file_writer is not None  # only a closed writer has none
            for summary in hparams(dict(value.hparam_dict), dict(value.metric_dict)):
                writer.file_writer.add_summary(summary)
        else:
            self._add_plain(writer, key, value, step)

    def _add_plain(self, writer: "SummaryWriter", key: str, value: Any, step: int) -> None:
        """Write a metric that is none of SB3's kinds."""
        plain = self._plain(key, value)
        if isinstance(plain, numbers.Real):
            writer.add_scalar(key, plain, step)
        elif hasattr(value, "shape") and isinstance(plain, list) and plain:
            writer.add_histogram(key, np.array(plain, float), step)
        elif plain is not None:
            writer.add_text(key, str(plain), step)

    def rewind(self, step: int) -> None:
        if not any(self.folder.glob("events.out.tfevents.*")):
            return
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]

        file_writer = self._open().file_writer
        assert file_writer is not None  # only a closed writer has none
        # A session's start hides all that came before it from its step on. But TensorBoard takes the first start that
        # it finds in a folder for the run's own, and hides nothing then.
        for _ in range(2):
            file_writer.add_event(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))
        file_writer.flush()

    def close(self) -> None:
        writer = self._writer
        self._writer = None
        if writer is not None:
            writer.close()


class WeightsAndBiases(Output):
    """Writes to the run that `wandb.init` began, or else to one of its own, which the WANDB_ variables describe.

    Attributes:
        config: The settings that a run of its own is started with.
    """

    format = "wandb"
    package = "wandb"
    config: Mapping[str, Any] | None = None
    _run: "wandb.Run | None" = None
    _started_run = False

    def _open(self) -> "wandb.Run":
        """Join the user's run, or start one."""
        import wandb

        self._started_run = wandb.run is None
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
        group = self.folder.resolve().name
        try:
            self._run = wandb.run or wandb.init(dir=self.folder, group=group, config=dict(self.config or {}))
        except wandb.Error as error:
            raise ConfigError(f"Weights & Biases can't start: {error} WANDB_MODE=offline needs no login.") from None
        # The service's own step can only rise, and would drop the rows of a run that goes on from an earlier one.
        self._run.define_metric("*", step_metric="global_step")
        return self._run

    def write(self, values: Mapping[str, Any], step: int) -> None:
        run = self._open() if self._run is None else self._run
        row = {}
        for key, value in values.items():
            is_wandb_type = type(value).__module__.startswith("wandb.")  # such as its images and tables
            row[key] = value if is_wandb_type else self._plain(key, value)
        run.log(row | {"global_step": step})

    def close(self) -> None:
        run = self._run
        self._run = None
        if run is not None and self._started_run:
            run.finish()


OUTPUTS: dict[str, type[Output]] = {
    output.format: output for output in (Terminal, Csv, JsonLines, TensorBoard, WeightsAndBiases)
}
"""Every kind of output, by the name of its format."""
