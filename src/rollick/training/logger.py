"""Metrics, and where they go."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from rollick import checks


class Output(Protocol):
    def write(self, values: Mapping[str, Any], step: int) -> None: ...


class Terminal:
    """A table of plain text."""

    def write(self, values: Mapping[str, Any], step: int) -> None:
        cells = {printable(k): f"{v:.4g}" if isinstance(v, float) else printable(v) for k, v in sorted(values.items())}
        width = max(map(len, cells), default=0)
        print("\n".join(f"{key:<{width}}  {cell}" for key, cell in cells.items()), end="\n\n", flush=True)


def printable(value: Any) -> str:
    """Text with its control characters spelt out, so that it can't steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


class Logger:
    """
    Attributes:
        name_to_value: The latest value of every metric.
    """

    def __init__(self) -> None:
        self.name_to_value: dict[str, Any] = {}
        self.outputs: list[Output] = []

    def record(self, key: str, value: Any) -> None:
        """Set a metric. It is written with the next `dump`."""
        self.name_to_value[key] = value

    @contextlib.contextmanager
    def during_run(self, settings: Any, algorithm: str, name: str | None, fresh: bool) -> Iterator[None]:
        """Add the outputs that an agent's settings ask for, for one call of `learn`."""
        outputs = self.outputs
        self.outputs = [*outputs, Terminal()] if settings.verbose else outputs
        try:
            yield
        finally:
            self.outputs = outputs

    def dump(self, step: int = 0) -> None:
        for output in self.outputs:
            output.write(self.name_to_value, step)


def as_logger(given: Any) -> Logger:
    if not isinstance(given, Logger):
        raise checks.refuse("logger", given, "a Logger")
    return given
