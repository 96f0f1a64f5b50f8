"""Advantages for pieces of streams that arrive in any order, with gaps, and from an older policy."""

import itertools
from collections.abc import Hashable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rollick import checks
from rollick.errors import BadValueError, ConfigError
from rollick.kernels import returns
from rollick.spaces.tree import Array, numeric

_MOST_STEPS = 2**62  # so that a start and a length add up within an int64
_OPTIONAL_COLUMNS = ("log_ratio", "t")  # zero where a piece lacks them
_FOR_KERNEL: Final = ("C_CONTIGUOUS", "WRITEABLE")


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


class PieceTargets(NamedTuple):
    """What `piece_advantages` returns. The lists hold an array for each piece, in the order given."""

    advantages: list[Array]
    value_targets: list[Array]
    mean_trace_length: float
    """The rows, divided by the number of unbroken runs that they form. 0 if there are no rows."""


def piece_advantages(pieces: Iterable[Piece], gamma: float = 0.99, gae_lambda: float = 0.95) -> PieceTargets:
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
    gamma = checks.share("gamma", gamma)
    gae_lambda = checks.share("gae_lambda", gae_lambda)
    rows = PieceRows(pieces)
    if len(rows.missing):
        others = f", nor have {len(rows.missing) - 1:,} other rows" if len(rows.missing) > 1 else ""
        raise ConfigError(
            f"{rows.describe(rows.missing[0])} ends a trace without a termination, but has no finite bootstrap "
            f"value{others}. Give the value of its next observation in the piece's next_value."
        )
    advantage, value_target = traces(
        rows.reward, rows.value, rows.next_value, rows.terminated, rows.ends, rows.log_ratio, gamma, gae_lambda
    )
    dtype = np.float32 if rows.reward.dtype == rows.value.dtype == np.float32 else np.float64
    n_traces = int(np.count_nonzero(rows.ends))
    return PieceTargets(
        advantages=rows.by_piece(advantage.astype(dtype, copy=False)),
        value_targets=rows.by_piece(value_target.astype(dtype, copy=False)),
        mean_trace_length=len(rows.ends) / max(1, n_traces),
    )


def traces(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    ends: Array,
    log_ratio: Array,
    gamma: float,
    gae_lambda: float,
) -> tuple[Array, Array]:
    """The advantage and value target of `piece_advantages`, in float64, for sound `[N]` arrays in stream order.

    `ends` is true for each row that the next one doesn't continue. `next_value` is read on all but terminated rows.
    """
    # One type and layout for every caller, so that the kernel is compiled once.
    reward = np.require(reward, np.float64, _FOR_KERNEL)
    value = np.require(value, np.float64, _FOR_KERNEL)
    next_value = np.require(next_value, np.float64, _FOR_KERNEL)
    terminated = np.require(terminated, bool, _FOR_KERNEL)
    ends = np.require(ends, bool, _FOR_KERNEL)
    weight = np.minimum(log_ratio, 0, dtype=np.float64)

    shapes = {array.shape for array in (reward, value, next_value, terminated, ends, weight)}
    if len(shapes) > 1:  # the kernel doesn't check its indices
        raise ValueError(f"traces needs arrays of one shape, but got {sorted(shapes)}")

    np.exp(weight, out=weight)
    advantage, value_target = np.empty((2, len(reward)))
    returns.traces(reward, value, next_value, terminated, ends, weight, gamma, gae_lambda, advantage, value_target)
    return advantage, value_target


class PieceRows:
    """The checked rows of some pieces, laid end to end by stream and step. Each column is `[N]`.

    Attributes:
        pieces: The pieces, in that order.
        reward, value, log_ratio, terminated: The pieces' columns, joined.
        ends: True for each row that no row continues.
        next_value: The following row's value, or where a trace ends, the bootstrap value. NaN if that isn't known.
        missing: The numbers of the rows that need a bootstrap value and have none.
    """

    def __init__(self, pieces: Iterable[Piece]) -> None:
        if not isinstance(pieces, Iterable):
            raise ConfigError(f"pieces must be a list of rollick.Piece, not a {type(pieces).__name__}.")
        given = list(pieces)
        stream_numbers: dict[Hashable, int] = {}
        extents = np.array([_extent(piece, stream_numbers) for piece in given], np.int64).reshape(-1, 3)
        given_streams, given_starts, _ = extents.T
        self._order = np.lexsort((given_starts, given_streams))
        self.pieces = [given[i] for i in self._order.tolist()]
        streams, starts, lengths = extents[self._order].T
        self._lengths: list[int] = lengths.tolist()
        self._edges = np.concatenate([[0], np.cumsum(lengths)])  # piece i has the rows from edge i up to edge i + 1

        self.reward = self._column("reward")
        self.value = self._column("value")
        self.log_ratio = self._column("log_ratio")
        self._require(np.isfinite(self.reward), "a reward that is NaN or infinite")
        self._require(np.isfinite(self.value), "a value that is NaN or infinite")
        self._require(~np.isnan(self.log_ratio), "a log_ratio that is NaN")

        self.terminated = self._flags("terminated")
        self.ends = self.terminated | self._flags("truncated")
        self._end_at_gaps(streams, starts, lengths)
        self._end_at_resets()

        self.next_value = self._given_next_values()
        last_rows = np.flatnonzero(self.ends)
        bootstraps = self.next_value[last_rows]
        self.next_value[:-1] = self.value[1:]
        self.next_value[last_rows] = bootstraps
        self.missing = last_rows[~self.terminated[last_rows] & ~np.isfinite(bootstraps)]

    def locate(self, row: int) -> tuple[Piece, int]:
        """The piece that a row came from, and the row's step in its stream."""
        index = int(np.searchsorted(self._edges, row, side="right")) - 1
        piece = self.pieces[index]
        return piece, int(piece.start + row - self._edges[index])

    def describe(self, row: int) -> str:
        """A row's step and stream, in words that start a sentence."""
        piece, step = self.locate(row)
        return f"Step {step} of stream {piece.stream!r}"

    def by_piece(self, column: Array) -> list[Array]:
        """A column `[N]` as one slice for each piece, uncopied, in the order that the pieces were given."""
        sorted_places = np.argsort(self._order)
        firsts = self._edges[sorted_places].tolist()
        stops = self._edges[sorted_places + 1].tolist()
        return [column[first:stop] for first, stop in zip(firsts, stops, strict=True)]

    def _require(self, sound: Array, fault: str) -> None:
        """Raise a `ConfigError` that says that the first row that isn't `sound` has the `fault`."""
        if not sound.all():
            raise ConfigError(f"{self.describe(int(np.argmin(sound)))} has {fault}.")

    def _column(self, name: str) -> Array:
        """One column of all pieces, joined."""
        parts = [getattr(piece, name) for piece in self.pieces]
        if name in _OPTIONAL_COLUMNS:
            zeros = np.zeros(max(self._lengths, default=0), np.int8)
            parts = [zeros[:n] if part is None else part for part, n in zip(parts, self._lengths, strict=True)]
        for i, (part, n) in enumerate(zip(parts, self._lengths, strict=True)):
            if type(part) is not np.ndarray or part.shape != (n,) or part.dtype.kind not in "biuf":
                parts[i] = _numbers(self.pieces[i], name, (n,))
        return np.concatenate(parts) if parts else np.zeros(0)

    def _flags(self, name: str) -> Array:
        """One column of all pieces, joined, as booleans."""
        column = self._column(name)
        if column.dtype != bool:
            self._require((column == 0) | (column == 1), f"a {name} flag that is neither 0 nor 1")
        return column.astype(bool, copy=False)

    def _given_next_values(self) -> Array:
        """Each row's `next_value` as its piece gives it, and NaN where that gives none."""
        next_value = np.full(len(self.ends), np.nan)
        for piece, (first, stop) in zip(self.pieces, itertools.pairwise(self._edges.tolist()), strict=True):
            if piece.next_value is None or first == stop:
                continue
            values = _numbers(piece, "next_value", (stop - first,), ())
            if values.ndim:
                next_value[first:stop] = values
            else:
                next_value[stop - 1] = values
        return next_value

    def _end_at_gaps(self, streams: Array, starts: Array, lengths: Array) -> None:
        """End the trace at each piece that no other continues, and refuse pieces that overlap."""
        filled = np.flatnonzero(lengths)
        before = filled[:-1]
        after = filled[1:]
        steps_between = starts[after] - starts[before] - lengths[before]
        gaps = np.where(streams[before] == streams[after], steps_between, 1)
        overlaps = np.flatnonzero(gaps < 0)
        if len(overlaps):
            raise self._overlap_error(before[overlaps[0]], after[overlaps[0]], starts)
        self.ends[self._edges[before[gaps > 0] + 1] - 1] = True
        self.ends[-1:] = True

    def _overlap_error(self, earlier: int, later: int, starts: Array) -> ConfigError:
        """The error for two pieces, given by their indices, that share a step."""

        def steps_of(index: int) -> str:
            return f"{starts[index]} to {starts[index] + self._lengths[index] - 1}"

        if steps_of(earlier) == steps_of(later):
            how = f"the piece of steps {steps_of(earlier)} is a duplicate"
        else:
            how = f"steps {steps_of(earlier)} overlap steps {steps_of(later)}"
        return ConfigError(f"{self.describe(self._edges[later])} is given twice: {how}. Give each step once.")

    def _end_at_resets(self) -> None:
        """End the trace wherever `t` is known for a row and the next, and doesn't rise by one."""
        has_t = [piece.t is not None for piece in self.pieces]
        if any(has_t):
            t = self._column("t")
            known = np.repeat(has_t, self._lengths)
            self._require(np.isfinite(t), "a t that is NaN or infinite")
            self.ends[:-1] |= (t[1:] != t[:-1] + 1) & known[1:] & known[:-1]


def _extent(piece: object, stream_numbers: dict[Hashable, int]) -> tuple[int, int, int]:
    """The number of a piece's stream, its start, and its length. A new stream is added to `stream_numbers`."""
    if not isinstance(piece, Piece):
        raise ConfigError(f"pieces must be a list of rollick.Piece, but one is a {type(piece).__name__}.")
    try:
        stream = stream_numbers.setdefault(piece.stream, len(stream_numbers))
    except TypeError:
        raise checks.refuse("stream", piece.stream, "a hashable name, such as a number, a string or a tuple") from None
    start = piece.start
    if type(start) is not int or not 0 <= start < _MOST_STEPS:
        name = f"In a piece of stream {piece.stream!r}, start"
        start = checks.whole(0)(name, start)
        if start >= _MOST_STEPS:
            raise checks.refuse(name, start, "below 2**62")
    reward = piece.reward
    if type(reward) is not np.ndarray:
        reward = _numbers(piece, "reward")
    return stream, start, reward.size


def _numbers(piece: Piece, name: str, *shapes: tuple[int, ...]) -> Array:
    """A piece's column as an array, which must have one of the `shapes`, if any are given."""
    try:
        array = numeric(getattr(piece, name), name)
        if shapes and array.shape not in shapes:
            raise BadValueError(f"{name} has shape {array.shape}, not {' or '.join(map(str, shapes))}")
    except BadValueError as error:
        raise ConfigError(f"The piece at step {piece.start} of stream {piece.stream!r}: {error}.") from None
    return array
