"""Rows from outside a sampler, as plain arrays that know no space yet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from rollick.spaces.tree import Array


@dataclass(frozen=True, eq=False)
class LoggedRows:
    """N rows in the order of time. A *piece* is a run of consecutive rows of one episode.

    A nested value is an array, or dicts and tuples of arrays, each with a row for every row.

    Attributes:
        observed: What was known before each action, by the name of its column: "obs", and any "mask" or
            "central_state". Each is nested.
        action: The actions, nested.
        reward: `[N]`, or None if the rewards aren't known.
        terminated, truncated: bool `[N]`.
        t: int64 `[N]`: how many rows of its episode came before each row. They needn't be among these.
        is_last: bool `[N]`: whether a row is the last of its piece.
        finals: Like `observed`, with one row for what followed each piece. None if that isn't known.
    """

    observed: dict[str, Any]
    action: Any
    reward: Array | None
    terminated: Array
    truncated: Array
    t: Array
    is_last: Array
    finals: dict[str, Any] | None

    def __len__(self) -> int:
        return len(self.t)


def places_in_pieces(is_last: Array) -> Array:
    """For each row, how many rows of its piece come before it."""
    lengths = np.diff(np.flatnonzero(is_last), prepend=-1)
    places: Array = np.arange(len(is_last)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return places


def each_array(function: Callable[..., Array], *values: Any) -> Any:
    """The nested value whose arrays are `function` of those of `values`, which are nested alike. None stays None."""
    return optree.tree_map(function, *values)


def selected(value: Any, index: Array | slice) -> Any:
    """Some rows of a nested value."""
    return each_array(lambda array: array[index], value)


def concatenated(parts: Sequence[LoggedRows]) -> LoggedRows:
    """The rows of all parts, which must have the same columns, one after another."""
    fields = each_array(lambda *arrays: np.concatenate(arrays), *map(vars, parts))
    return LoggedRows(**fields)
