"""Logged rows as a table, once they have been checked against a policy's spaces.

The table has one stream, so a row has the number that it has in the data. A row is CLOSED if it is a whole transition.
One whose next observation isn't known, or whose views lack their past, is only KEPT.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollick.errors import BadValueError, ConfigError
from rollick.experience.layout import Layout
from rollick.experience.log_arrays import RowName, arrays_in, bad_row, require_all
from rollick.experience.logged_rows import LoggedRows, places_in_pieces
from rollick.experience.table import Table
from rollick.kernels import records
from rollick.spaces.actions import ActionSpec
from rollick.spaces.spec import CENTRAL_STATE, MASK_KEY, has_mask
from rollick.spaces.tree import Array, Leaf, Tree, path_name

_STREAM_KEY = -1  # no sampler's stream has a negative key


def has_past(logged: LoggedRows, history: int) -> Array:
    """For each row, whether the data has the earlier rows of its episode, as far as `history` steps back."""
    known: Array = places_in_pieces(logged.is_last) >= np.minimum(logged.t, history)
    return known


def table_of(logged: LoggedRows, layout: Layout, history: int, row_name: RowName, fallback: Array | None) -> Table:
    """The rows as records of `layout`. Whatever doesn't fit its spaces is a `ConfigError` with the row and the key.

    Args:
        history: How many steps the policy's views look back.
        fallback: The mask of the action that is legal where a mask leaves none, if there is one.
    """
    n_rows = len(logged)
    spec = layout.spec
    table = Table.empty(layout, streams=1, capacity=n_rows + 1, history=0)
    table.cursors[0] = n_rows
    _write_observed(table, logged.observed, n_rows, row_name, fallback)
    _write_leaves(table, "action", logged.action, n_rows, row_name)
    _require_sound(table, n_rows, "action", row_name)
    _require_within_limits(table, n_rows, row_name)
    if spec.masked:
        for fault in illegal_choices(spec.action, [leaf[:n_rows] for leaf in table.leaves("action")], table["mask"]):
            raise bad_row(row_name, *fault)
    _require_sound(table, n_rows, "obs", row_name)

    piece = np.cumsum(logged.is_last) - logged.is_last
    header = {
        "reward": 0 if logged.reward is None else logged.reward,
        "terminated": logged.terminated,
        "truncated": logged.truncated,
        "t": logged.t,
        "episode": piece,
        "_position": np.arange(n_rows) + piece,  # it skips a step between pieces, which makes that a gap
        "_key": _STREAM_KEY,
        "_final": records.NO_FINAL,
    }
    for name, values in header.items():
        table[name][:n_rows] = values
    _write_finals(table, logged, row_name, fallback)
    has_next = ~logged.is_last | (table["_final"][:n_rows] >= 0)
    table["_state"][:n_rows] = np.where(has_next & has_past(logged, history), records.CLOSED, records.KEPT)
    return table


def illegal_choices(spec: ActionSpec, leaves: list[Array], masks: Array) -> list[tuple[int, str]]:
    """For each choice that a mask rules out in some row: the first such row, and that in words. They are sorted."""
    faults = []
    first_option = 0
    for leaf, values in zip(spec.tree.leaves, leaves, strict=True):
        by_choice = values.reshape(len(values), leaf.size).T
        for (start, n_options), chosen in zip(leaf.categories(), by_choice, strict=False):
            is_legal = masks[np.arange(len(chosen)), first_option - start + chosen.astype(np.int64)]
            if not is_legal.all():
                row = int(np.argmin(is_legal))
                finding = f"{path_name('action', leaf.path)} holds {chosen[row]}, which is illegal by that row's mask"
                faults.append((row, finding))
            first_option += n_options
    return sorted(faults)


def stray_observations(table: Table, row_name: RowName) -> Iterator[str]:
    """For each Box of the observation, the first row beyond its limits in words. Environments give such rows too."""
    n_rows = int(table.cursors[0])
    for leaf, column in zip(table.layout.spec.obs.leaves, table.leaves("obs"), strict=True):
        try:
            _require_in_box(leaf, column[:n_rows], "obs", row_name)
        except ConfigError as error:
            yield str(error)


def spread(table: Table, n_streams: int, history: int) -> Table:
    """The rows of a table from `table_of` as equal runs in so many streams, each with the `history` rows before it."""
    n_rows = int(table.cursors[0])
    edges = np.arange(n_streams + 1) * n_rows // n_streams
    counts = np.diff(edges)
    rows = edges[:-1, None] + np.arange(-history, counts.max() + 1)
    rows[(rows < 0) | (rows > n_rows)] = n_rows  # that record is empty
    streams = Table(table.layout, table.records[0][rows], history, cursors=history + counts)
    streams.finals = table.finals
    streams.n_finals = table.n_finals
    return streams


def _write_observed(
    table: Table, observed: Mapping[str, Any], n_rows: int, row_name: RowName, fallback: Array | None, prefix: str = ""
) -> None:
    """Write what was known before each action. Errors put `prefix` before the name of a column."""
    spec = table.layout.spec
    _write_leaves(table, "obs", observed["obs"], n_rows, row_name, prefix)
    if spec.state is not None and CENTRAL_STATE in observed:
        _write_leaves(table, CENTRAL_STATE, observed[CENTRAL_STATE], n_rows, row_name, prefix)
    elif spec.state is not None:
        for leaf, column in zip(spec.state.leaves, table.leaves(CENTRAL_STATE), strict=True):
            column[:] = leaf.blank()
    mask = observed.get("mask")
    if not spec.masked:
        if mask is not None:
            raise ConfigError("The data has action masks, but the model's environment has none. Leave them out.")
        return
    if mask is None and has_mask(spec.observation_space):
        mask = spec.obs.nest([leaf[:n_rows] for leaf in table.leaves("obs")])[MASK_KEY]
    if mask is None:
        table["mask"][:n_rows] = True
        return
    try:
        flat = spec.action.flat_mask(mask, f"{prefix}mask", (n_rows,))
    except BadValueError as error:
        raise ConfigError(f"In the data, {error}.") from None
    table["mask"][:n_rows] = flat if fallback is None else spec.action.with_fallback(flat, fallback)


def _write_finals(table: Table, logged: LoggedRows, row_name: RowName, fallback: Array | None) -> None:
    """Give the last row of each piece its next observation. After a termination none is needed, so its own will do."""
    if logged.finals is None:
        last_rows = np.flatnonzero(logged.terminated)
        table.finals = np.ascontiguousarray(table.records[:, last_rows])
    else:
        last_rows = np.flatnonzero(logged.is_last)
        finals = Table.empty(table.layout, streams=1, capacity=len(last_rows), history=0)

        def final_name(index: int) -> str:
            return row_name(int(last_rows[index]))

        _write_observed(finals, logged.finals, len(last_rows), final_name, fallback, prefix="next_")
        if table.layout.spec.masked:
            finals["mask"][:] = table.layout.spec.action.with_fallback(finals["mask"])
        _require_sound(finals, len(last_rows), "obs", final_name, prefix="next_")
        table.finals = finals.records
    table.n_finals = len(last_rows)
    table["_final"][last_rows] = np.arange(len(last_rows))


def _write_leaves(table: Table, column: str, value: Any, n_rows: int, row_name: RowName, prefix: str = "") -> None:
    """Write a nested value into a column. Only its shape may be adapted, and no whole number may change."""
    tree = table.layout.columns[column].tree
    root = prefix + column
    for leaf, stored, given in zip(tree.leaves, table.leaves(column), _leaf_arrays(tree, value, root), strict=True):
        name = path_name(root, leaf.path)
        is_flattened = given.ndim <= 2 and given[0].size == leaf.size
        if given.shape[1:] != leaf.shape and not is_flattened:
            raise bad_row(
                row_name, 0, f"{name} has shape {given.shape[1:]}, but its space {leaf.space} has {leaf.shape}"
            )
        given = given.reshape(n_rows, *leaf.shape)
        with np.errstate(invalid="ignore", over="ignore"):
            stored[:n_rows] = given
        is_kept = np.isfinite(stored[:n_rows]) if leaf.dtype.kind == "f" else stored[:n_rows] == given
        require_all(is_kept, given, name, row_name, f", which its space {leaf.space} can't hold")


def _leaf_arrays(tree: Tree, value: Any, root: str) -> list[Array]:
    """The array of each of the tree's leaves. A tuple of single numbers may stand for a vector."""
    given = dict(arrays_in(value))
    arrays = []
    for leaf in tree.leaves:
        elements = [(*leaf.path, index) for index in range(leaf.size)] if leaf.path not in given else []
        if elements and all(path in given and given[path].ndim == 1 for path in elements):
            given[leaf.path] = np.stack([given.pop(path) for path in elements], axis=1)
        if leaf.path not in given:
            found = ", ".join(path_name(root, path) for path, _ in arrays_in(value))
            raise ConfigError(f"The data has no array for {path_name(root, leaf.path)}. It has {found:.200}.")
        arrays.append(given.pop(leaf.path))
    if given:
        name = path_name(root, next(iter(given)))
        raise ConfigError(f"The data has {name}, which the model's space lacks. Leave it out.")
    return arrays


def _require_sound(table: Table, n_rows: int, column: str, row_name: RowName, prefix: str = "") -> None:
    """Refuse values of "obs" or "action" that kernels can't take, such as an option that doesn't exist."""
    layout = table.layout
    checks = layout.checks if column == "obs" else layout.action_checks
    row = records.first_unsound(table.records, np.arange(n_rows), checks)
    if row != records.SOUND:
        raise bad_row(row_name, row, f"{prefix}{layout.fault(table.records, row, column)}")


def _require_within_limits(table: Table, n_rows: int, row_name: RowName) -> None:
    for leaf, column in zip(table.layout.spec.action.tree.leaves, table.leaves("action"), strict=True):
        _require_in_box(leaf, column[:n_rows], "action", row_name)


def _require_in_box(leaf: Leaf, values: Array, root: str, row_name: RowName) -> None:
    box = leaf.space
    if isinstance(box, spaces.Box):
        is_within = (values >= box.low) & (values <= box.high)
        require_all(is_within, values, path_name(root, leaf.path), row_name, f", which is outside {box}")
