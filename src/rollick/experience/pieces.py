"""Advantages for pieces of streams that arrive in any order, with gaps, and from an older policy."""

import itertools
from collections.abc import Hashable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rollick import checks
from rollick.errors import BadValueError, ConfigError
from rollick.kernels import returns
from rollick.spaces.tree import Array, numeric

_MOST_STEPS = 2**62  # so that a start and a length add up within an int64


@dataclass(frozen=True, eq=False)
class Piece:
    """T rows that follow each other in one stream. They may span episodes. Each column is `[T]`.

    Attributes:
        stream: Any hashable name, such as `(trajectory.env, trajectory.agent)`.
        start: The step of the first row: the number of rows of this stream before it.
        reward: What followed each row's action.
        value: The value of each row's observation.
        terminated: The episode ended, and nothing follows. It wins over `truncated`.
        truncated: The episode was stopped. The row bootstraps, and the trace ends.
        next_value: The value of each row's true next observation, or one number, for the last row's. It is read
            only where a trace ends without a termination. NaN stands for a value that isn't known.
        log_ratio: Each action's log-probability now, less the one that it was taken with. None means no lag.
        t: The rows' `t` column. Give it if a `Reset` may have left a gap, where the trace must end too.
    """

    stream: Hashable
    start: int
    _: KW_ONLY
    reward: ArrayLike
    value: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike
    next_value: ArrayLike | None = None
    log_ratio: ArrayLike | None = None
    t: ArrayLike | None = None


class Targets(NamedTuple):
    """What `piece_advantages` returns. The lists hold an array for each piece, in the order given."""

    advantages: list[Array]
    value_targets: list[Array]
    mean_trace_length: float
    """The rows, divided by the number of unbroken runs that they form. 0 if there are no rows."""


def piece_advantages(pieces: Iterable[Piece], gamma: float = 0.99, gae_lambda: float = 0.95) -> Targets:
    """Advantages and V-trace value targets (Espeholt et al., 2018) for pieces of any streams, in any order.

        delta[t] = reward[t] + gamma * next_value[t] * (not terminated[t]) - value[t]
        advantage[t] = delta[t] + gamma * gae_lambda * (value_target - value)[t + 1] * (row t + 1 continues row t)
        value_target[t] = value[t] + min(1, exp(log_ratio[t])) * advantage[t]

    A row is continued by the stream's next step, in whichever piece that is, and then `next_value[t]` is that step's
    value. The advantage leaves out its own row's ratio, which PPO's surrogate applies. With no lag, it is `gae`'s.

    Returns:
        Arrays of float32 if all rewards and values are, and of float64 otherwise.

    Raises:
        ConfigError: Pieces overlap, a number is NaN, or a bootstrap value is missing. It names the stream and step.
    """
    gamma, gae_lambda = checks.share("gamma", gamma), checks.share("gae_lambda", gae_lambda)
    rows = PieceRows(pieces)
    if len(rows.missing):
        others = f", nor have {len(rows.missing) - 1:,} other rows" if len(rows.missing) > 1 else ""
        raise ConfigError(
            f"{rows.place(rows.missing[0])} ends a trace without a termination, but has no finite bootstrap "
            f"value{others}. Give the value of its next observation in the piece's next_value."
        )
    both = traces(
        rows.reward, rows.value, rows.next_value, rows.terminated, rows.ends, rows.log_ratio, gamma, gae_lambda
    )
    dtype = np.float32 if rows.reward.dtype == rows.value.dtype == np.float32 else np.float64
    advantages, value_targets = (rows.by_piece(column.astype(dtype, copy=False)) for column in both)
    return Targets(advantages, value_targets, len(rows.ends) / max(1, int(np.count_nonzero(rows.ends))))


def traces(
    reward: Array, value: Array, next_value: Array, terminated: Array, ends: Array, log_ratio: Array,
    gamma: float, gae_lambda: float,
) -> tuple[Array, Array]:  # fmt: skip
    """The advantage and value target of `piece_advantages`, in float64, for sound `[N]` arrays in stream order.

    `ends` is true for each row that the next one doesn't continue. `next_value` is read on all but terminated rows.
    """
    # One type and layout for every caller, so that the kernel is compiled once.
    r, v, after = (np.require(x, np.float64, ("C", "W")) for x in (reward, value, next_value))
    dead, last = (np.require(x, bool, ("C", "W")) for x in (terminated, ends))
    weight = np.minimum(log_ratio, 0, dtype=np.float64)
    if len(shapes := {x.shape for x in (r, v, after, dead, last, weight)}) > 1:  # the kernel checks no bounds
        raise ValueError(f"traces needs arrays of one shape, but got {sorted(shapes)}")
    advantage, value_target = np.empty((2, len(r)))
    returns.traces(r, v, after, dead, last, np.exp(weight, out=weight), gamma, gae_lambda, advantage, value_target)
    return advantage, value_target


class PieceRows:
    """The checked rows of some pieces, laid end to end by stream and step.

    Attributes:
        pieces: The pieces, in that order.
        ends: True for each row that no row continues.
        missing: The numbers of the rows that need a bootstrap value and have none.
    """

    def __init__(self, pieces: Iterable[Piece]) -> None:
        if not isinstance(pieces, Iterable):
            raise ConfigError(f"pieces must be a list of rollick.Piece, not a {type(pieces).__name__}.")
        given = list(pieces)
        numbers: dict[Hashable, int] = {}
        keys = np.array([_key(piece, numbers) for piece in given], np.int64).reshape(-1, 3)
        self._order = np.lexsort((keys[:, 1], keys[:, 0]))
        self.pieces = [given[i] for i in self._order.tolist()]
        streams, starts, lengths = keys[self._order].T
        self._lengths: list[int] = lengths.tolist()
        self._edges = np.concatenate([[0], np.cumsum(lengths)])

        self.reward, self.value, self.log_ratio = (self._column(name) for name in ("reward", "value", "log_ratio"))
        for name in ("reward", "value"):
            self._require(np.isfinite(getattr(self, name)), f"a {name} that is NaN or infinite")
        self._require(~np.isnan(self.log_ratio), "a log_ratio that is NaN")
        self.terminated = self._flags("terminated")
        self.ends = self.terminated | self._flags("truncated")
        self._end_at_gaps(streams, starts, lengths)
        self._end_at_resets()

        self.next_value = np.full(len(self.ends), np.nan)
        for piece, (first, stop) in zip(self.pieces, itertools.pairwise(self._edges.tolist()), strict=True):
            if piece.next_value is not None and first < stop:
                values = _numbers(piece, "next_value", (stop - first,), ())
                self.next_value[first if values.ndim else stop - 1 : stop] = values
        last = np.flatnonzero(self.ends)
        bootstraps = self.next_value[last]
        self.next_value[:-1] = self.value[1:]
        self.next_value[last] = bootstraps
        self.missing = last[~self.terminated[last] & ~np.isfinite(bootstraps)]

    def locate(self, row: int) -> tuple[Piece, int]:
        """A row's piece and step."""
        index = int(np.searchsorted(self._edges, row, side="right")) - 1
        return self.pieces[index], int(self.pieces[index].start + row - self._edges[index])

    def place(self, row: int) -> str:
        piece, step = self.locate(row)
        return f"Step {step} of stream {piece.stream!r}"

    def by_piece(self, column: Array) -> list[Array]:
        """Windows on a column, in the order that the pieces were given."""
        rank = np.argsort(self._order)
        return [column[a:b] for a, b in zip(self._edges[rank].tolist(), self._edges[rank + 1].tolist(), strict=True)]

    def _require(self, sound: Array, fault: str) -> None:
        if not sound.all():
            raise ConfigError(f"{self.place(int(np.argmin(sound)))} has {fault}.")

    def _column(self, name: str) -> Array:
        """One column of all pieces. An optional one that a piece lacks is zero."""
        parts = [getattr(piece, name) for piece in self.pieces]
        if name in ("log_ratio", "t"):
            zeros = np.zeros(max(self._lengths, default=0), np.int8)
            parts = [zeros[:n] if part is None else part for part, n in zip(parts, self._lengths, strict=True)]
        for i, (part, n) in enumerate(zip(parts, self._lengths, strict=True)):
            if type(part) is not np.ndarray or part.shape != (n,) or part.dtype.kind not in "biuf":
                parts[i] = _numbers(self.pieces[i], name, (n,))
        return np.concatenate(parts) if parts else np.zeros(0)

    def _flags(self, name: str) -> Array:
        column = self._column(name)
        if column.dtype != bool:
            self._require((column == 0) | (column == 1), f"a {name} flag that is neither 0 nor 1")
        return column.astype(bool, copy=False)

    def _end_at_gaps(self, streams: Array, starts: Array, lengths: Array) -> None:
        filled = np.flatnonzero(lengths)
        before, after = filled[:-1], filled[1:]
        gaps = np.where(streams[before] == streams[after], starts[after] - starts[before] - lengths[before], 1)
        for i in np.flatnonzero(gaps < 0)[:1]:
            one, other = (f"{starts[k]} to {starts[k] + lengths[k] - 1}" for k in (before[i], after[i]))
            how = f"the piece of steps {one} is a duplicate" if one == other else f"steps {one} overlap steps {other}"
            raise ConfigError(f"{self.place(self._edges[after[i]])} is given twice: {how}. Give each step once.")
        self.ends[self._edges[before[gaps > 0] + 1] - 1] = True
        self.ends[-1:] = True

    def _end_at_resets(self) -> None:
        timed = [piece.t is not None for piece in self.pieces]
        if any(timed):
            t, known = self._column("t"), np.repeat(timed, self._lengths)
            self._require(np.isfinite(t), "a t that is NaN or infinite")
            self.ends[:-1] |= (t[1:] != t[:-1] + 1) & known[1:] & known[:-1]


def _key(piece: Any, numbers: dict[Hashable, int]) -> tuple[int, int, int]:
    """The number of a piece's stream, its start, and its length."""
    if not isinstance(piece, Piece):
        raise ConfigError(f"pieces must be a list of rollick.Piece, but one is a {type(piece).__name__}.")
    try:
        stream = numbers.setdefault(piece.stream, len(numbers))
    except TypeError:
        raise checks.refuse("stream", piece.stream, "a hashable name, such as a number, a string or a tuple") from None
    start, reward = piece.start, piece.reward
    if type(start) is not int or not 0 <= start < _MOST_STEPS:
        name = f"In a piece of stream {piece.stream!r}, start"
        if (start := checks.whole(0)(name, start)) >= _MOST_STEPS:
            raise checks.refuse(name, start, "below 2**62")
    return stream, start, (reward if type(reward) is np.ndarray else _numbers(piece, "reward")).size


def _numbers(piece: Piece, name: str, *shapes: tuple[int, ...]) -> Array:
    """A piece's column, which must have one of the `shapes`, if any are given."""
    try:
        array = numeric(getattr(piece, name), name)
        if shapes and array.shape not in shapes:
            raise BadValueError(f"{name} has shape {array.shape}, not {' or '.join(map(str, shapes))}")
    except BadValueError as error:
        raise ConfigError(f"The piece at step {piece.start} of stream {piece.stream!r}: {error}.") from None
    return array
