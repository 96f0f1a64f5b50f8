"""A policy on the fused engine: it is traced for one row, and its program runs for each row of any batch.

So a row's results have the same bits in every batch, and hence on every backend.
"""

import contextlib
import functools
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollick.engines.fused import checking
from rollick.engines.fused.assembly import row_program
from rollick.engines.fused.eager import LOCK, EagerRun
from rollick.engines.fused.graph import Graph, Op, UntraceableError
from rollick.engines.fused.inputs import StepInputs
from rollick.engines.fused.rehearsal import made_up_rows
from rollick.engines.fused.tracer import CHECKING, Tracer
from rollick.engines.fused.tracing import trace_watched
from rollick.engines.fused.watch import Move
from rollick.errors import ConfigError
from rollick.experience.linking import CLOCK, ROW_NUMBERS, TABLE, TableLink, WritePlan
from rollick.experience.table import Table
from rollick.kernels import batches, lanes
from rollick.kernels.instructions import DONE
from rollick.kernels.program import Linked, Program
from rollick.networks.batches import ROWS, PolicyBatch, Rows
from rollick.networks.policy import Policy
from rollick.networks.running import WRITTEN_BY_DECIDE, RowFunction, Runner, TorchActor
from rollick.sampling.policy_actor import LOG_STD, NOISE, OUTPUTS, ROWS_AT_ONCE, FusedActor, PolicyActor, failure
from rollick.spaces.tree import Array

Named = Callable[[Any, PolicyBatch], Mapping[str, Tensor]]

_COLUMN = "the column "  # how the names of results begin that are to be stored
_CHECKED_ROWS = 3
_LARGE_CONVOLUTIONS = 2e6
"""Multiply-adds for one row. Beyond this, torch's own convolutions are faster."""
_MANY_TRACES = 20


@contextlib.contextmanager
def keeping_modes(policy: nn.Module) -> Iterator[None]:
    """Afterwards, each module is in training or evaluation mode as it was before."""
    modes = [(module, module.training) for module in policy.modules()]
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _acting_results(greedy: bool, policy: Policy, batch: PolicyBatch) -> dict[str, Tensor]:
    outputs, log_std, noise, columns = policy.acting_outputs(batch, greedy)
    declared = {name: own for name, own in policy.action_head.columns.items() if name not in WRITTEN_BY_DECIDE}
    if columns.keys() != declared.keys():
        raise UntraceableError(f"it returns the columns {sorted(columns)}, but declares {sorted(declared)}")
    for name, tensor in columns.items():
        tree = declared[name].tree
        leaf = tree.leaves[0]
        holds_it = leaf.dtype.char in "fd" or torch.from_numpy(np.zeros(0, leaf.dtype)).dtype == tensor.dtype
        if not (tree.is_flat and holds_it and leaf.dtype != np.float16 and tensor.shape == (len(outputs), *leaf.shape)):
            raise UntraceableError(f"its column {name!r} isn't one array of the declared shape and type")
    results = {OUTPUTS: outputs} | {f"{_COLUMN}{name}": tensor for name, tensor in columns.items()}
    if log_std is not None and log_std.numel():
        results[LOG_STD] = log_std.expand(len(outputs), -1)
    return results if noise is None else results | {NOISE: noise}


def _numbered_results(function: RowFunction, policy: Policy, batch: PolicyBatch) -> dict[str, Tensor]:
    return {f"result {index}": tensor for index, tensor in enumerate(function(policy, batch))}


class RowTrace:
    """A function of a policy and a batch, compiled. Each of its named results has a port.

    Attributes:
        storing_program: It also stores the results that are columns in each row's record.
    """

    def __init__(self, policy: Policy, function: Named, ahead: int) -> None:
        self._policy, self._function, self._ahead = policy, function, ahead
        self.edits_seen = -1
        table, rows = made_up_rows(policy.record_layout, _CHECKED_ROWS, masked=policy.space_spec.action.n_options > 0)
        with LOCK:
            (graph, self._shapes), self.watch = trace_watched(lambda: self._trace(table, rows[:1]), {"policy": policy})
        self.convolution_work = graph.convolution_work
        self.storing_program = row_program(self._with_storing(graph))
        self._link_to(row_program(graph))

    def _link_to(self, program: Program) -> None:
        self._linked = Linked(program, ROWS_AT_ONCE)
        self._link = TableLink(self._linked)
        self._numbers = self._linked.port(ROW_NUMBERS, np.int64)
        self._ports = {name: self._linked.port(name) for name in self._shapes}

    def change(self) -> str | None:
        """What has changed since the trace. Weights that were only given other memory are followed there."""
        moves: list[Move] = []
        change = self.watch.change(moves)
        if moves and change is None:
            arrays = {address: tensor.detach().numpy().reshape(-1) for address, tensor in moves}
            self.storing_program = self.storing_program.moved(arrays)
            self._link_to(self._linked.program.moved(arrays))
        return change

    def _call(self, run: EagerRun, rows: Rows) -> Mapping[str, Tensor]:
        policy = self._policy
        with keeping_modes(policy), torch.inference_mode(False), torch.no_grad():
            readers = policy.eval().view_readers(rows.table.layout)
            return run.call(lambda: self._function(policy, PolicyBatch(rows, readers)))

    def _rows(self, table: Table, numbers: Array) -> Rows:
        return Rows(table, {ROWS: numbers}, torch.device("cpu"), ahead=self._ahead, version=self._policy.version)

    def _trace(self, table: Table, numbers: Array) -> tuple[Graph, dict[str, tuple[int, ...]]]:
        graph, rows = Graph(by_row=True), self._rows(table, numbers)
        inputs = StepInputs(rows, None)
        inputs.tracer = tracer = Tracer(graph, inputs)
        results = self._call(tracer, rows)
        for name, tensor in results.items():
            graph.write(graph.port(name, tensor.numel(), per_row=True), tracer.value(tensor).reshape(-1))
        return graph, {name: tuple(tensor.shape[1:]) for name, tensor in results.items()}

    def _with_storing(self, graph: Graph) -> Graph:
        graph = graph.fork()
        for name, shape in self._shapes.items():
            if name.startswith(_COLUMN) and (size := int(np.prod(shape))):
                plan = graph.port(WritePlan(name.removeprefix(_COLUMN), 0), 2 * batches.WRITE_PLAN_SIZE)
                values = plan, graph.port(name, size), graph.port(ROW_NUMBERS, 2, per_row=True)
                operands = [value.operand() for value in (*values, graph.port(TABLE, 2 * batches.TABLE_SIZE))]
                graph.emit(Op("write", operands, [size], written=()))
        return graph

    def run(self, table: Table, rows: Array) -> dict[str, Array]:
        self._link.point_at(table)
        code = self._linked.code
        results = {name: np.empty((len(rows), *shape), np.float32) for name, shape in self._shapes.items()}
        for first in range(0, len(rows), ROWS_AT_ONCE):
            block = rows[first : first + ROWS_AT_ONCE]
            if self._numbers.size:
                self._numbers[: len(block), 0] = block
            if (status := lanes.interpret(code, 0, len(code), len(block), 0)) != DONE:
                raise failure(status)
            for name, result in results.items():
                if result.size:
                    result[first : first + len(block)] = self._ports[name][: len(block)].reshape(-1, *result.shape[1:])
        return results

    def mismatch(self, table: Table, rows: Array) -> str | None:
        """How the program differs from eager torch on a batch of these rows, if it does."""

        def eager(jitter: np.random.Generator | None = None) -> dict[str, Array]:
            own = self._rows(table, rows)
            results = self._call(EagerRun(StepInputs(own, None), jitter), own)
            return {name: tensor.detach().float().numpy() for name, tensor in results.items()}

        with LOCK:
            expected = eager()
            self._linked.port(CLOCK, np.int64)[:, batches.VERSION :] = self._policy.version
            self._linked.port(CHECKING, np.int64)[:] = 1
            found = self.run(table, rows)
            self._linked.port(CHECKING, np.int64)[:] = 0
            return checking.mismatch(found, expected, eager)

    def require_separate_rows(self) -> None:
        """Check it on made-up rows, one by one and then together."""
        table, rows = made_up_rows(
            self._policy.record_layout, _CHECKED_ROWS, self._policy.space_spec.action.n_options > 0
        )
        if self.mismatch(table, rows) is None:
            return
        for row in rows:
            if difference := self.mismatch(table, row[None]):
                raise checking.mismatch_error("policy", difference)
        raise UntraceableError("a row's results depend on the other rows of its batch")


class FusedRunner(Runner):
    """Runs a policy as programs for as long as it can be traced, and from then on with torch.

    Args:
        is_required: Whether the user asked for this engine, so that what it can't run is an error.
    """

    engine = "fused"

    def __init__(self, policy: Policy, is_required: bool) -> None:
        super().__init__(policy, "it was asked for" if is_required else "the networks and losses compile, on the CPU")
        self._is_required = is_required
        self._traces: dict[Hashable, RowTrace] = {}
        self._retraces: dict[Hashable, deque[float]] = {}
        self.has_learnt = False

    def __getstate__(self) -> Mapping[str, Any]:
        return {**super().__getstate__(), "_traces": {}, "_retraces": {}}

    def give_up(self, reason: str, is_expected: bool = False) -> None:
        """Go on with torch. Unless that `is_expected`, a model that has learnt on this engine warns of it."""
        if self._is_required:
            raise ConfigError(f"engine='fused' can't be used, since {reason}. Use engine='auto' or 'torch'.")
        if self.has_learnt and not is_expected:
            warnings.warn(f"The model goes on with the torch engine, which is slower, since {reason}.", stacklevel=2)
        self.engine, self.reason, self._traces = "torch", reason, {}
        for greedy, actor in self._actors.items():
            actor.hand_over(TorchActor(self.policy, greedy))

    def note_change(self, key: Hashable, change: str, work: float) -> None:
        """The program with this key is to be traced again, because of this change.

        `work` measures all that programs like it have done so far, in units that each repay about one trace.

        Raises:
            UntraceableError: It changes so often that torch is faster.
        """
        history = self._retraces.setdefault(key, deque(maxlen=_MANY_TRACES))
        is_first_time = len(history) == _MANY_TRACES - 1
        history.append(work)
        advice = "Keep a number that moves in a tensor and change that in place, or read it with self.now in a loss"
        if len(history) == _MANY_TRACES and work - history[0] < _MANY_TRACES / 2 and not self._is_required:
            raise UntraceableError(f"{change} changes so often that tracing costs more than it saves. {advice}")
        if is_first_time:
            message = (
                f"The model has been traced {_MANY_TRACES} times, the last because {change} had changed. {advice}."
            )
            warnings.warn(message, stacklevel=2)

    def refresh(self) -> None:
        super().refresh()
        self.keep_actors_true()

    def keep_actors_true(self) -> None:
        """Trace again those actors whose Python has changed. Without a `refresh`, only the user's code can have."""
        for greedy, actor in self._actors.items():
            if self.engine == "torch":
                return
            is_stale = greedy not in self._traces or self._is_stale(greedy)
            if is_stale or self._traces[greedy].storing_program is not getattr(actor.current, "program", None):
                actor.hand_over(self._make_actor(greedy))

    def _is_stale(self, key: Hashable) -> bool:
        trace = self._traces[key]
        if trace.edits_seen == self.edits and not trace.watch.has_users_code:
            return False
        trace.edits_seen = self.edits
        if (change := trace.change()) is not None:
            del self._traces[key]
            try:
                self.note_change(key, change, self.policy.version)
            except UntraceableError as error:
                self.give_up(str(error))
        return change is not None

    def _traced(self, key: Hashable, function: Named, ahead: int) -> RowTrace | None:
        """None if the policy has to run on torch."""
        is_stale = key not in self._traces or self._is_stale(key)
        if self.engine == "fused" and is_stale:
            try:
                trace = RowTrace(self.policy, function, ahead)
                if trace.convolution_work > _LARGE_CONVOLUTIONS and not self._is_required:
                    self.give_up("torch is faster for convolutions this large")
                    return None
                trace.require_separate_rows()
            except UntraceableError as error:
                self.give_up(f"the policy can't be compiled: {error}")
            else:
                self._traces[key] = trace
        return self._traces.get(key)

    def _make_actor(self, greedy: bool) -> PolicyActor:
        trace = self._traced(greedy, functools.partial(_acting_results, greedy), 0)
        if trace is None:
            return super()._make_actor(greedy)
        return FusedActor(self.policy.action_head, greedy, trace.storing_program)

    def each_row(self, function: RowFunction, table: Table, rows: Array, ahead: int = 0) -> list[Array]:
        trace = self._traced((function, ahead), functools.partial(_numbered_results, function), ahead)
        return (
            super().each_row(function, table, rows, ahead) if trace is None else list(trace.run(table, rows).values())
        )

    def check(self, table: Table, rows: Array) -> None:
        """Hold every program that is in use to eager torch, on the first of these real rows."""
        for key, trace in list(self._traces.items()):
            is_current = key in self._traces and (isinstance(key, bool) or not self._is_stale(key))
            if is_current and (difference := trace.mismatch(table, rows[:_CHECKED_ROWS])):
                raise checking.mismatch_error("policy", difference)
