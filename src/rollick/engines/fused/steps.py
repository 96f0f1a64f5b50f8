"""One kind of gradient step as a program: tracing it, running it, and checking it against eager torch.

Throughout, `index` is a minibatch's place among those of one call, and `number` counts the run's earlier steps.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from rollick.engines.fused import checking
from rollick.engines.fused.assembly import update_program
from rollick.engines.fused.eager import EagerRun, keeping_modes
from rollick.engines.fused.graph import Graph, UntraceableError, Value
from rollick.engines.fused.inputs import ORDER, REPLAY, ColumnAddress, StepInputs
from rollick.engines.fused.recording import DryStep, SharedState, TracedStep
from rollick.engines.fused.stretching import Stretchy
from rollick.engines.fused.tracer import CHECKING, Tracer
from rollick.engines.fused.tracing import trace_watched
from rollick.engines.fused.watch import equal
from rollick.engines.global_state import LOCK
from rollick.experience.linking import CLOCK, TableLink
from rollick.kernels import attaching as attaching
from rollick.kernels import batches, lanes
from rollick.kernels.noise import mix
from rollick.kernels.optimisers import RATE
from rollick.kernels.program import LinkedProgram
from rollick.learning.learner import Learner
from rollick.learning.minibatches import ListedMinibatches, Minibatches
from rollick.learning.steps import HOOKS, SOME_VALUE, Phase, Step
from rollick.networks.batches import Rows
from rollick.spaces.tree import Array


class LinkedStep:
    """A step's program with memory of its own, and the ports that tell it where each call's minibatches are."""

    def __init__(self, linked: LinkedProgram) -> None:
        self.linked = linked
        self._table = TableLink(linked)
        self._clock = linked.port(CLOCK, np.int64)[0]
        self._order = linked.port(ORDER, np.int64)[0]
        self._replay = linked.port(REPLAY, np.int64)[0]
        addresses = [port for port in linked.program.ports if isinstance(port, ColumnAddress)]
        self._columns = [(port.name, linked.port(port, np.int64)[0]) for port in addresses]
        self._ring: object = None

    def run(
        self, threads: lanes.Threads, minibatches: Minibatches, index: int, n_steps: int, number: int
    ) -> tuple[int, int]:
        """Take `n_steps` steps from the minibatch `index` on. Returns the status, and how many were completed."""
        self._table.point_at(minibatches.table)
        if len(self._clock):
            self._clock[batches.SEED] = minibatches.key
            self._clock[batches.STEPS_BEFORE] = number
        if isinstance(minibatches, ListedMinibatches):
            order = minibatches.order
            self._order[:] = attaching.address(order) + order.itemsize * index * minibatches.size
            for name, port in self._columns:
                port[0] = attaching.address(minibatches.columns[name])
        elif minibatches.ring is not self._ring:
            self._ring = minibatches.ring
            if len(self._replay):
                attaching.pack((minibatches.ring, minibatches.drawn, minibatches.terms), self._replay)
        return threads.run(self.linked.code, self.linked.program.segments, n_steps)

    def run_for_check(self, threads: lanes.Threads, minibatches: Minibatches, index: int, number: int) -> LinkedProgram:
        """Take one step that stops at nothing and sets no priority. Returns the program, which holds the results."""
        is_checking = self.linked.port(CHECKING, np.int64)
        is_checking[:] = 1
        try:
            self.run(threads, minibatches, index, 1, number)
        finally:
            is_checking[:] = 0
        return self.linked


class StepTrace:
    """A phase's gradient step, traced for one size of minibatch and one set of answers from `every`.

    Attributes:
        watch: Tells when the Python that the trace froze has changed.
        periods: The periods that the step asks `every` about.
        moving: The names that the step asks `now` for.
        unchecked_steps: How many steps it has taken since its last check. Before the first check, infinitely many.
        has_met_other_rows: Whether a check is on other rows than those that it was traced on.
    """

    def __init__(
        self, learner: Learner, phase: Phase, shared: SharedState, minibatches: Minibatches, number: int
    ) -> None:
        self._phase = phase
        self._shared = shared
        roots = {"policy": learner.policy, "self": learner.model}
        attributes = vars(learner.model)
        hooks = [name for name in HOOKS if name not in attributes or callable(attributes[name])]
        with LOCK:
            traced, self.watch = trace_watched(lambda: self._trace(learner, minibatches, number), roots, hooks)
        if self.watch.names(learner.model, "num_updates"):
            raise UntraceableError("it reads num_updates, which changes within an update. self.every would do")
        self.graph, step = traced
        self.periods = step.periods
        self.moving = step.moving
        self.unchecked_steps = math.inf
        self.has_met_other_rows = False
        self._results: dict[str, Value] = step.results
        fields = learner.settings.fields()
        self._live_settings = [(name, value) for name, value in step.settings.items() if fields[name].metadata["live"]]
        self._watch_within_settings = self.watch.widened(step.settings)
        self._edits_seen = -1
        self._programs: dict[int, LinkedStep] = {}

    def change(self, learner: Learner, edits: int) -> str | None:
        """The name of something that has changed since the trace, or None.

        `edits` counts the chances that the user's code outside the step has had to change anything.
        """
        for name, then in self._live_settings:
            now = getattr(learner.settings, name)
            if now is then:
                continue
            is_same = now is not None if then is SOME_VALUE else equal(then, now)
            if not is_same:
                return name
        if edits == self._edits_seen and not self.watch.has_users_code:
            return None
        self._edits_seen = edits
        return self.watch.change() or self._watch_within_settings.change()

    @property
    def holds_between_edits(self) -> bool:
        """Whether the trace serves every step, for as long as no code of the user's outside the step has run."""
        return not (self.periods or self._live_settings or self.watch.has_users_code)

    def linked_for(self, size: int, n_steps: int) -> LinkedStep:
        """The program for calls of about `n_steps` minibatches of `size` rows. Longer calls repay more threads."""
        if n_steps < 4:
            typical_steps = 1
        elif n_steps < 16:
            typical_steps = 8
        else:
            typical_steps = 32
        if typical_steps not in self._programs:
            self._programs[typical_steps] = LinkedStep(LinkedProgram(update_program(self.graph, size, typical_steps)))
        return self._programs[typical_steps]

    @property
    def nbytes(self) -> int:
        """The memory of the step's programs."""
        return sum(4 * step.linked.program.sizes[0] for step in self._programs.values())

    def eager(
        self,
        learner: Learner,
        minibatches: Minibatches,
        index: int,
        number: int,
        jitter: np.random.Generator | None = None,
    ) -> tuple[dict[str, Array], list[Array]]:
        """Run the step on torch for one minibatch, and change nothing.

        Returns:
            The step's results by name, and the memory of the stored tensors that it would change. The new values of
            those tensors are the last of the results.
        """
        rows = _rows(minibatches, index, number)
        inputs = StepInputs(rows, minibatches)
        run = EagerRun(inputs, jitter)
        step = DryStep(learner, self._shared, number, inputs)
        self._call(learner, minibatches, rows, run, step)
        results = {name: tensor.float().numpy() for name, tensor in step.results.items()}
        results |= _as_results([after for _, after in run.changes])
        return results, [memory for memory, _ in run.changes]

    def check(
        self, learner: Learner, minibatches: Minibatches, index: int, number: int, run: Callable[[], LinkedProgram]
    ) -> None:
        """Hold the program to eager torch on one minibatch. `run` takes that step, and returns the program."""
        with LOCK:
            expected, changed_memory = self.eager(learner, minibatches, index, number)
            found = self._results_without_effect(run, changed_memory)
            if not all(np.isfinite(array).all() for array in expected.values()):
                return  # if that is the loss or a gradient, the step itself is about to say so
            difference = checking.mismatch(
                found, expected, lambda jitter: self.eager(learner, minibatches, index, number, jitter)[0]
            )
        if difference is not None:
            self.unchecked_steps = math.inf
            raise checking.mismatch_error("update", difference)
        self.unchecked_steps = 0

    def _results_without_effect(
        self, run: Callable[[], LinkedProgram], changed_memory: list[Array]
    ) -> dict[str, Array]:
        """The results of one step of the program with a learning rate of zero. All that it wrote is put back."""
        written = {op.operands[place].buffer for op in self.graph.ops for place in op.written}
        arrays = [buffer.array for buffer in written if buffer.array is not None]
        rules = [optimiser.rule for optimiser in self._shared.optimisers.values()]
        saved = [(array, array.copy()) for array in (*arrays, *rules)]
        try:
            for rule in rules:
                rule[RATE] = 0
            linked = run()
            found = {name: checking.read(linked, value) for name, value in self._results.items()}
            return found | _as_results([memory.copy() for memory in changed_memory])
        finally:
            for array, copy in saved:
                array[...] = copy

    def _trace(self, learner: Learner, minibatches: Minibatches, number: int) -> tuple[Graph, TracedStep]:
        graph = Graph()
        rows = _rows(minibatches, 0, number)
        inputs = StepInputs(rows, minibatches)
        inputs.tracer = Tracer(graph, inputs)
        step = TracedStep(learner, self._shared, number, inputs)
        self._call(learner, minibatches, rows, inputs.tracer, step)
        return graph, step

    def _call(self, learner: Learner, minibatches: Minibatches, rows: Rows, run: EagerRun, step: Step) -> None:
        with keeping_modes(learner.policy), torch.inference_mode(False), torch.enable_grad():
            self._phase.set_mode()
            run.call(lambda: learner.run_step(step, self._phase, minibatches.make_batch(rows, learner.policy)))


class StretchyTrace(StepTrace):
    """A phase's gradient step for all sizes of minibatch from the first of `sizes` to the last.

    Raises:
        RigidError: One program can't serve them all.
    """

    def __init__(
        self,
        learner: Learner,
        phase: Phase,
        shared: SharedState,
        minibatches: ListedMinibatches,
        number: int,
        sizes: tuple[int, int, int],
    ) -> None:
        resized = [replace(minibatches, order=np.resize(minibatches.order, size), size=size) for size in sizes]
        smaller_graphs = [StepTrace(learner, phase, shared, smaller, number).graph for smaller in resized[:-1]]
        super().__init__(learner, phase, shared, resized[-1], number)
        self._stretchy = Stretchy([*smaller_graphs, self.graph], sizes)
        self._programs[0] = LinkedStep(self._stretchy.linked)

    def linked_for(self, size: int, n_steps: int) -> LinkedStep:
        self._stretchy.fit(size)
        return self._programs[0]


def _as_results(arrays: list[Array]) -> dict[str, Array]:
    return {f"stored tensor {index + 1} that it changes": array for index, array in enumerate(arrays)}


def _rows(minibatches: Minibatches, index: int, number: int) -> Rows:
    key = mix(minibatches.key, number)
    return Rows(minibatches.table, minibatches.minibatch(index, key), torch.device("cpu"), step_key=key)
