"""A function of a policy that is traced for one row, and whose program runs for each row of any batch.

So a row's results have the same bits in every batch, and hence on every backend.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from rollick.engines.fused import checking
from rollick.engines.fused.assembly import row_program
from rollick.engines.fused.eager import EagerRun, keeping_modes
from rollick.engines.fused.graph import Graph, UntraceableError
from rollick.engines.fused.inputs import StepInputs
from rollick.engines.fused.ops import INT64_FLOATS, Op
from rollick.engines.fused.strides import Shape
from rollick.engines.fused.tracer import CHECKING, Tracer
from rollick.engines.fused.tracing import trace_watched
from rollick.engines.fused.watch import Move
from rollick.engines.global_state import LOCK
from rollick.experience.linking import CLOCK, ROW_NUMBERS, TABLE, TableLink, WritePlan
from rollick.experience.made_up import made_up_rows
from rollick.experience.table import Table
from rollick.kernels import batches, lanes
from rollick.kernels.instructions import DONE
from rollick.kernels.program import LinkedProgram, Program
from rollick.networks.batches import ROWS, PolicyBatch, Rows
from rollick.networks.policy import Policy
from rollick.sampling.policy_actor import ROWS_AT_ONCE, program_error
from rollick.spaces.tree import Array

NamedRowFunction = Callable[[Policy, PolicyBatch], Mapping[str, Tensor]]
"""Takes a policy and a batch, and returns `[rows, ...]` tensors by name. Each row may depend only on its own."""

COLUMN_PREFIX = "the column "
"""A result whose name is this and then a column's is to be stored in that column."""
CHECKED_ROWS = 3
"""How many rows a program is checked on."""


class RowTrace:
    """A function of a policy and a batch, compiled. Each of its named results has a port.

    Args:
        ahead: With 1, views are read as they will be one step later.

    Attributes:
        storing_program: The program for acting, which also stores the results that are columns in each row's record.
        watch: Tells when the Python that the trace froze has changed.
        convolution_work: The multiply-adds of the convolutions for one row.
        edits_seen: For its runner: the count of `Runner.edits` at which that last asked for a `change`.

    Raises:
        UntraceableError: The function can't be compiled.
    """

    def __init__(self, policy: Policy, function: NamedRowFunction, ahead: int) -> None:
        self._policy = policy
        self._function = function
        self._ahead = ahead
        self.edits_seen = -1
        table, rows = self._made_up_rows()
        with LOCK:
            (graph, self._shapes), self.watch = trace_watched(lambda: self._trace(table, rows[:1]), {"policy": policy})
        self.convolution_work = graph.convolution_work
        self.storing_program = row_program(self._with_storing(graph))
        self._link_to(row_program(graph))

    def _made_up_rows(self) -> tuple[Table, Array]:
        has_options = self._policy.space_spec.action.n_options > 0
        return made_up_rows(self._policy.record_layout, CHECKED_ROWS, masked=has_options)

    def _link_to(self, program: Program) -> None:
        """Make this the program that `run` runs."""
        self._linked = LinkedProgram(program, ROWS_AT_ONCE)
        self._table_link = TableLink(self._linked)
        self._row_numbers = self._linked.port(ROW_NUMBERS, np.int64)
        self._ports = {name: self._linked.port(name) for name in self._shapes}

    def change(self) -> str | None:
        """The name of what has changed since the trace. Weights that were only given other memory are followed."""
        moves: list[Move] = []
        change = self.watch.change(moves)
        if moves and change is None:
            arrays = {address: tensor.detach().numpy().reshape(-1) for address, tensor in moves}
            self.storing_program = self.storing_program.moved(arrays)
            self._link_to(self._linked.program.moved(arrays))
        return change

    def _call(self, run: EagerRun, rows: Rows) -> Mapping[str, Tensor]:
        """Call the function under a tracer or another eager run, in evaluation mode."""
        policy = self._policy
        with keeping_modes(policy), torch.inference_mode(False), torch.no_grad():
            readers = policy.eval().view_readers(rows.table.layout)
            return run.call(lambda: self._function(policy, PolicyBatch(rows, readers)))

    def _rows(self, table: Table, numbers: Array) -> Rows:
        return Rows(table, {ROWS: numbers}, torch.device("cpu"), ahead=self._ahead, version=self._policy.version)

    def _trace(self, table: Table, numbers: Array) -> tuple[Graph, dict[str, Shape]]:
        """The graph that writes each result to its port, and the shape that each result has for one row."""
        graph = Graph(by_row=True)
        rows = self._rows(table, numbers)
        inputs = StepInputs(rows, source=None)
        tracer = Tracer(graph, inputs)
        inputs.tracer = tracer
        results = self._call(tracer, rows)
        for name, tensor in results.items():
            graph.write(graph.port(name, tensor.numel(), per_row=True), tracer.value(tensor).reshape(-1))
        return graph, {name: tuple(tensor.shape[1:]) for name, tensor in results.items()}

    def _with_storing(self, graph: Graph) -> Graph:
        """A fork of the graph that goes on to store the results that are columns."""
        graph = graph.fork()
        for name, shape in self._shapes.items():
            size = math.prod(shape)
            if name.startswith(COLUMN_PREFIX) and size:
                plan = WritePlan(name.removeprefix(COLUMN_PREFIX), leaf=0)
                ports = [
                    graph.port(plan, INT64_FLOATS * batches.WRITE_PLAN_SIZE),
                    graph.port(name, size),
                    graph.port(ROW_NUMBERS, INT64_FLOATS, per_row=True),
                    graph.port(TABLE, INT64_FLOATS * batches.TABLE_SIZE),
                ]
                graph.emit(Op("write", [port.operand() for port in ports], [size], written=()))
        return graph

    def run(self, table: Table, rows: Array) -> dict[str, Array]:
        """The function's results for these rows of a table, as float32 `[rows, ...]`. Nothing is stored."""
        self._table_link.point_at(table)
        code = self._linked.code
        results = {name: np.empty((len(rows), *shape), np.float32) for name, shape in self._shapes.items()}
        for first in range(0, len(rows), ROWS_AT_ONCE):
            block = rows[first : first + ROWS_AT_ONCE]
            count = len(block)
            if self._row_numbers.size:
                self._row_numbers[:count, 0] = block
            status = lanes.interpret(code, 0, len(code), count, 0)
            if status != DONE:
                raise program_error(status)
            for name, result in results.items():
                if result.size:
                    result[first : first + count] = self._ports[name][:count].reshape(-1, *result.shape[1:])
        return results

    def mismatch(self, table: Table, rows: Array) -> str | None:
        """How the program differs from eager torch on a batch of these rows, in words, or None if it doesn't."""

        def eager(jitter: np.random.Generator | None = None) -> dict[str, Array]:
            batch_rows = self._rows(table, rows)
            results = self._call(EagerRun(StepInputs(batch_rows, source=None), jitter), batch_rows)
            return {name: tensor.detach().float().numpy() for name, tensor in results.items()}

        with LOCK:
            expected = eager()
            self._linked.port(CLOCK, np.int64)[:, batches.VERSION :] = self._policy.version
            self._linked.port(CHECKING, np.int64)[:] = 1
            found = self.run(table, rows)
            self._linked.port(CHECKING, np.int64)[:] = 0
            return checking.mismatch(found, expected, eager)

    def require_separate_rows(self) -> None:
        """Check the program against eager torch on made-up rows: together, and if that fails one by one.

        Raises:
            UntraceableError: It agrees only one by one, so the function mixes the rows of a batch.
            RollickError: It doesn't agree even then.
        """
        table, rows = self._made_up_rows()
        if self.mismatch(table, rows) is None:
            return
        for row in rows:
            if difference := self.mismatch(table, row[None]):
                raise checking.mismatch_error("policy", difference)
        raise UntraceableError("a row's results depend on the other rows of its batch")
