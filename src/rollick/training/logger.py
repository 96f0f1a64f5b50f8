"""Metrics, and where they go."""

from collections.abc import Mapping
from typing import Any, Protocol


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

    def dump(self, step: int = 0) -> None:
        for output in self.outputs:
            output.write(self.name_to_value, step)
