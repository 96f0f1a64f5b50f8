"""Pointing a linked program at a table. A program knows views and columns by name, so any layout will do."""

from typing import NamedTuple

import numpy as np

from rollick.experience.layout import Layout
from rollick.experience.table import Table
from rollick.experience.views import Reader, View
from rollick.kernels import batches
from rollick.kernels.pointers import TYPE_CODES
from rollick.kernels.program import LinkedProgram
from rollick.spaces.tree import Array

# The ports that every program may have. `kernels.batches` says what the first two hold.
TABLE = "table"
CLOCK = "clock"
ROW_NUMBERS = "rows"


class ReadPlan(NamedTuple):
    """The name of the port that tells a program how to read one leaf of a view from a table."""

    view: View
    leaf: int


class WritePlan(NamedTuple):
    """The name of the port that tells a program where to write one leaf of a column in a table."""

    column: str
    leaf: int


class TableLink:
    """Keeps a linked program pointed at a table, which may move or be replaced between calls."""

    def __init__(self, linked: LinkedProgram) -> None:
        self._linked = linked
        self._port = linked.port(TABLE, np.int64)[0]
        self._records: Array | None = None
        self._finals: Array | None = None
        self._layout: Layout | None = None

    def point_at(self, table: Table) -> None:
        """Make the program's next runs read and write `table`. Nothing is done if its storage is the same as before."""
        if table.records is self._records and table.finals is self._finals:
            return
        records = self._records = table.records
        finals = self._finals = table.finals
        if len(self._port):
            streams, capacity, width = records.shape
            self._port[:] = records.ctypes.data, streams, capacity, width, finals.ctypes.data, finals.shape[1]
        if table.layout is not self._layout:
            self._layout = table.layout
            for name in self._linked.program.ports:
                if isinstance(name, ReadPlan | WritePlan):
                    self._linked.port(name, np.int64)[0] = _plan(name, table.layout)


def _plan(name: ReadPlan | WritePlan, layout: Layout) -> list[int]:
    """The numbers for a plan's port, in the order that `kernels.batches` gives."""
    if isinstance(name, WritePlan):
        dtype = layout.columns[name.column].tree.leaves[name.leaf].dtype
        return [layout.offsets[name.column][name.leaf], TYPE_CODES[dtype], dtype.itemsize]
    if name.view == View("mask") and not layout.spec.masked:
        return [batches.ABSENT, 0, 0, 0, 0]  # with no type, timing or padding, and the one shift 0
    reader = Reader(name.view, layout, only=name.leaf)
    code = TYPE_CODES[reader.column.tree.leaves[name.leaf].dtype]
    return [reader.offsets[name.leaf], code, reader.timing, reader.padding, *reader.shifts.tolist()]
