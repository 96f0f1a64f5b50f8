"""`piece_advantages` as a Ray actor, for pieces that come from several producers."""

import bisect
import dataclasses
import operator
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from rollick import checks
from rollick.errors import ConfigError, missing_extra
from rollick.experience.pieces import Piece, PieceRows, piece_advantages
from rollick.spaces.tree import Array

try:
    import ray
except ImportError as error:
    raise missing_extra("AdvantageActor", "ray") from error

__all__ = ["AdvantageActor"]

PieceKey = tuple[Hashable, int]
"""A piece's `stream` and `start`, by which it is known."""

_start_of = operator.attrgetter("start")


class Advantages:
    """Gathers pieces of trajectories, and computes their advantages and value targets across the joins between them.

    This is the class behind the Ray actor. It holds its pieces until `reset`. A refused call changes nothing.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all pieces and targets."""
        self._streams: dict[Hashable, list[Piece]] = {}  # each in the order of its steps
        self._targets: dict[PieceKey, tuple[Array, Array]] = {}  # advantages, and value targets

    def add(self, pieces: Piece | Iterable[Piece]) -> None:
        """Take one piece or several. Those without rows are left out, as they have no targets."""
        if isinstance(pieces, Piece):
            pieces = [pieces]
        checked = PieceRows(pieces).pieces
        new = [piece for piece in checked if _n_rows(piece)]
        neighbours: set[Piece] = set()
        for piece in new:
            held, index = self._find(piece.stream, piece.start)
            neighbours.update(held[max(index, 0) : index + 2])
        PieceRows([*neighbours, *new])  # refuses an overlap
        for piece in new:
            held = self._streams.setdefault(piece.stream, [])
            bisect.insort(held, piece, key=_start_of)

    def missing(self) -> dict[PieceKey, list[int]]:
        """For each `(stream, start)` whose piece still needs bootstrap values, the steps that need one."""
        rows = PieceRows(self._all_pieces())
        steps: dict[PieceKey, list[int]] = {}
        for piece, step in map(rows.locate, rows.missing.tolist()):
            steps.setdefault((piece.stream, piece.start), []).append(step)
        return steps

    def bootstrap(self, stream: Hashable, step: int, value: float) -> None:
        """Give the value of the observation that follows a step."""
        step = checks.whole(0)("step", step)
        value = checks.real(-np.inf)(f"For step {step} of stream {stream!r}, value", value)
        held, index = self._find(stream, step)
        if index < 0 or step >= held[index].start + _n_rows(held[index]):
            raise ConfigError(f"No piece holds step {step} of stream {stream!r}. Add it before its bootstrap value.")
        piece = held[index]
        values = np.full(_n_rows(piece), np.nan)
        if piece.next_value is not None:
            known = np.asarray(piece.next_value)  # of every row, or of the last
            values[-known.size :] = known
        values[step - int(piece.start)] = value
        held[index] = dataclasses.replace(piece, next_value=values)

    def compute(self, gamma: float = 0.99, gae_lambda: float = 0.95) -> float:
        """Compute the targets of all pieces held, and return the mean trace length."""
        pieces = self._all_pieces()
        targets = piece_advantages(pieces, gamma, gae_lambda)
        pairs = zip(targets.advantages, targets.value_targets, strict=True)
        self._targets = {(piece.stream, piece.start): pair for piece, pair in zip(pieces, pairs, strict=True)}
        return targets.mean_trace_length

    def targets(self, stream: Hashable, start: int) -> tuple[Array, Array]:
        """A piece's advantages and value targets, as of the last `compute`."""
        held, index = self._find(stream, checks.whole(0)("start", start))
        if index < 0 or held[index].start != start:
            raise ConfigError(f"No piece starts at step {start} of stream {stream!r}. Add it, and call compute.")
        if (stream, start) not in self._targets:
            raise ConfigError(f"The piece at step {start} of stream {stream!r} has no targets yet. Call compute.")
        return self._targets[stream, start]

    def _all_pieces(self) -> list[Piece]:
        return [piece for held in self._streams.values() for piece in held]

    def _find(self, stream: Hashable, step: int) -> tuple[list[Piece], int]:
        """A stream's pieces, and the index of the last that starts at `step` or before, or else -1."""
        try:
            held = self._streams.get(stream, [])
        except TypeError:
            raise checks.refuse("stream", stream, "a hashable name, such as a number, a string or a tuple") from None
        return held, bisect.bisect_right(held, step, key=_start_of) - 1


def _n_rows(piece: Piece) -> int:
    return np.asarray(piece.reward).size


AdvantageActor: Any = ray.remote(Advantages)
"""The Ray actor with the methods of `Advantages`. Start one with `AdvantageActor.remote()`, after `ray.init`."""
