"""Where a run's environments are, as two entries of a checkpoint: each stream's last rows, and the snapshots."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollick.envs.changes import Change
from rollick.envs.journal import EnvSnapshot
from rollick.experience.table import Table
from rollick.experience.views import history_for
from rollick.kernels import records
from rollick.spaces.tree import Array
from rollick.training.loop import Run

Columns = Mapping[str, Sequence[Array]]
"""A table's leaves, by the name of their column."""


class SamplerPosition(NamedTuple):
    """The rows that a sampler's streams go on from, and what brings each environment back there."""

    tables: list[Table]
    snapshots: dict[int, EnvSnapshot]

    @classmethod
    def of(cls, run: Run) -> "SamplerPosition":
        """The position of a run that is between two rounds."""
        return cls(*(run.collector or run.sampler).snapshot())

    def stored_streams(self) -> list[Columns]:
        """The checkpoint's entry "streams"."""
        return [{name: table.leaves(name) for name in table.layout.columns} for table in self.tables]

    def stored_environments(self) -> list[dict[str, Any]]:
        """The checkpoint's entry "environments". Warns of changes to them that it can't hold."""
        environments = [_without_pickles(self.snapshots[env]._asdict()) for env in sorted(self.snapshots)]
        lost = {
            str(Change.unpack(change).request)
            for stored in environments
            for change in stored["changes"]
            if "arguments" not in change
        }
        if lost:
            warnings.warn(
                f"A checkpoint can't hold the arguments of {' and '.join(sorted(lost))}, so a resume lacks that. "
                "Pass only numbers, text and arrays, in lists, tuples and dicts, or make the call again on resuming.",
                stacklevel=1,
            )
        return environments

    @classmethod
    def read(cls, run: Run, streams: Sequence[Columns], environments: Sequence[Mapping[str, Any]]) -> "SamplerPosition":
        """The position that those two entries hold. A `ValueError` says that they don't fit the run."""
        sampler = run.sampler
        assert sampler.storage is not None
        needed_history = max(history_for(actor.views.values()) for actor in run.players.actors)
        tables = [
            _table_like(present, columns, needed_history)
            for present, columns in zip(sampler.storage.tables, streams, strict=True)
        ]
        if len(environments) != sampler.n_factories:
            raise ValueError(f"it has {len(environments)} environments or batches, not {sampler.n_factories}")
        snapshots = {env: EnvSnapshot(**_without_pickles(stored)) for env, stored in enumerate(environments)}
        for snapshot in snapshots.values():
            for packed in snapshot.changes or ():
                Change.unpack(packed).require_sound()
        return cls(tables, snapshots)


def _without_pickles(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A snapshot's fields, less the pickled arguments of its changes: those are neither written to files nor read."""
    changes = [{key: change[key] for key in change if key != "pickled"} for change in stored.get("changes", ())]
    return {**stored, "changes": changes}


def _table_like(present: Table, columns: Columns, needed_history: int) -> Table:
    """A table with the layout and the streams of `present`, and the stored rows."""
    n_streams = len(present.records)
    history = len(columns["t"][0]) // n_streams - 1
    if history < needed_history:
        raise ValueError(f"it holds only {history} earlier steps of each stream")
    table = Table.empty(present.layout, n_streams, history + 1, history)
    for name in table.layout.columns.keys() & columns.keys():
        for leaf, values in zip(table.leaves(name), columns[name], strict=True):
            np.copyto(leaf, values.reshape(leaf.shape), casting="safe")
    table["_final"][:] = records.NO_FINAL

    # Kernels trust their rows.
    rows = table.waiting_rows()
    for state, rules in ((records.WAITING, table.layout.checks), (records.OPEN, table.layout.action_checks)):
        if records.first_unsound(table.records, rows[table["_state"][rows] == state], rules) != records.SOUND:
            raise ValueError("a stored row is outside its space")
    return table
