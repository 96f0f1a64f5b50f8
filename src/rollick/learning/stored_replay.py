"""A replay buffer as a part of a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from rollick.experience.layout import Column, Layout
from rollick.experience.replay import ReplayBuffer
from rollick.kernels import records
from rollick.networks.policy import Policy
from rollick.spaces.tree import Leaf, Tree


class HasBuffer(Protocol):
    """The source that owns a buffer. `holds_raw_rows` says whether that was filled under a normalising wrapper."""

    buffer: ReplayBuffer
    holds_raw_rows: bool


class StoredBuffer:
    """Stores a source's buffer. The layout of its rows follows from the policy, but for any columns from `info`."""

    def __init__(self, source: HasBuffer, policy: Policy) -> None:
        self._source = source
        self._buffer = source.buffer
        self._policy = policy

    def state_dict(self) -> Mapping[str, Any] | None:
        """The buffer's state, or None before any rows."""
        state = self._buffer.state_dict()
        if state is None:
            return None
        if self._source.holds_raw_rows:
            state["raw"] = True
        assert self._buffer.table is not None
        extras = self._buffer.table.layout.extras
        info = {
            name: _form_of(column) for name, column in extras.items() if name not in self._policy.action_head.columns
        }
        if info:
            state["info"] = info
        return state

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Take back what `state_dict` gave."""
        if state is None:
            self._buffer.reset()
            return
        self._source.holds_raw_rows = state.get("raw", False)
        known = {name: _column_of(form) for name, form in state.get("info", {}).items()}
        known |= self._policy.action_head.columns
        spec = replace(self._policy.space_spec, masked=state["masked"])
        self._buffer.restore(state, Layout(spec, {name: known[name] for name in state["extras"]}))
        table = self._buffer.table
        assert table is not None
        # Kernels trust their rows.
        closed = np.flatnonzero(table["_state"] == records.CLOSED)
        if records.first_unsound(table.records, closed, table.layout.action_checks) != records.SOUND:
            raise ValueError("a stored row is outside its space")


def _form_of(column: Column) -> dict[str, Any]:
    """A column's nesting, shapes and types as plain data."""
    leaves = [[list(leaf.path), list(leaf.shape), leaf.dtype.name] for leaf in column.tree.leaves]
    return {"template": column.tree.template, "leaves": leaves}


def _column_of(form: Mapping[str, Any]) -> Column:
    """The column that `_form_of` described."""
    leaves = [Leaf(tuple(path), tuple(shape), np.dtype(dtype)) for path, shape, dtype in form["leaves"]]
    return Column(Tree(leaves, form["template"]))
