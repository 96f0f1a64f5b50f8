"""One kind of gradient step as a program: tracing it, running it, and checking it against eager torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollick.engines.fused import checking
from rollick.engines.fused.acting import keeping_modes
from rollick.engines.fused.arrays import concatenate, squared_norm, total
from rollick.engines.fused.assembly import update_program
from rollick.engines.fused.eager import LOCK, EagerRun
from rollick.engines.fused.graph import Graph, Op, UntraceableError, Value
from rollick.engines.fused.inputs import ORDER, REPLAY, ColumnAddress, StepInputs
from rollick.engines.fused.optimiser import FusedOptimiser
from rollick.engines.fused.stretching import Stretchy
from rollick.engines.fused.tracer import CHECKING, Tracer
from rollick.engines.fused.tracing import trace_watched
from rollick.engines.fused.watch import equal
from rollick.experience.linking import CLOCK, TableLink
from rollick.kernels import batches, binding, lanes
from rollick.kernels.instructions import NOT_FINITE, STOPPED
from rollick.kernels.noise import mix
from rollick.kernels.optimisers import RATE
from rollick.kernels.program import Linked
from rollick.learning.minibatches import ListedMinibatches, Minibatches
from rollick.learning.steps import SOME_VALUE, Learner, Phase, Step, Tallies
from rollick.networks.batches import Rows
from rollick.spaces.tree import Array

HOOKS = ("train_step", "loss", "critic_loss", "actor_loss")
"""The methods of a model that the library calls in a gradient step, and that a user may override."""


class Shared(NamedTuple):
    """What all programs of an engine work on. `numbers` holds a float32 for each name that `now` was asked for."""

    optimisers: Mapping[str, FusedOptimiser]
    tallies: Tallies
    numbers: dict[str, Array]


class _EagerStep(Step):
    """A step that takes none: it works out the gradients, and keeps all that its program would use.

    Attributes:
        results: By what a message calls them.
        periods: Those that `every` was asked about.
        moving: The names that `now` was asked for.
        settings: The values of the settings that it read.
    """

    def __init__(self, learner: Learner, shared: Shared, number: int, inputs: StepInputs) -> None:
        self.results: dict[str, Any] = {}
        self.periods: set[int] = set()
        self.moving: set[str] = set()
        self.settings: dict[str, Any] = {}
        self._learner, self._shared, self._number, self._inputs = learner, shared, number, inputs

    def _keep(self, name: str, tensor: Tensor) -> Any:
        name = f"{name} (result {len(self.results) + 1})"
        self.results[name] = self._kept(tensor)
        return self.results[name]

    def _kept(self, tensor: Tensor) -> Any:
        return tensor.detach().clone()

    def note_setting(self, name: str, value: Any) -> None:
        if value is not SOME_VALUE or name not in self.settings:
            self.settings[name] = value

    def note_assignment(self, name: str) -> None:
        raise UntraceableError(f"running it changes the setting {name}")

    def now(self, name: str) -> Tensor:
        self.moving.add(name)
        number = self._shared.numbers.setdefault(name, np.zeros(16, np.float32))
        number[0] = self._learner._now(name)
        with torch._C._DisableTorchDispatch():  # so that it counts as memory from outside
            return torch.from_numpy(number)[0]

    def every(self, period: int) -> bool:
        self.periods.add(period)
        return (self._number + 1) % period == 0

    def record(self, name: str, value: Tensor) -> None:
        self._keep(f"the recorded {name}", value)

    def _gradients(self, loss: Tensor, group: str, only: Sequence[nn.Parameter] | None) -> dict[str, Any]:
        """What was kept of the gradient of each parameter that has one, by name."""
        chosen = None if only is None else set(map(id, only))
        trained = {
            name: parameter
            for name, parameter in self._shared.optimisers[group].named.items()
            if parameter.requires_grad and parameter.numel() and (chosen is None or id(parameter) in chosen)
        }
        gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True) if trained else ()
        pairs = zip(trained, gradients, strict=True)
        return {
            name: self._keep(f"the gradient of {name}", gradient) for name, gradient in pairs if gradient is not None
        }

    def minimize(self, loss: Tensor, group: str, only: Sequence[nn.Parameter] | None, clips: bool) -> None:
        self._keep("the loss", loss)
        self._gradients(loss, group, only)

    def stop_if(self, condition: Tensor) -> None:
        self._keep("the condition of a stop", condition)

    def prioritise(self, errors: Tensor) -> None:
        self._keep("the errors", errors)


class _TracedStep(_EagerStep):
    """It adds each effect to the graph, and keeps values in place of tensors."""

    @property
    def _tracer(self) -> Tracer:
        assert self._inputs.tracer is not None
        return self._inputs.tracer

    def _kept(self, tensor: Tensor) -> Value:
        return checking.keep(self._tracer.value(tensor).contiguous())

    def record(self, name: str, value: Tensor) -> None:
        graph, kept = self._tracer.graph, self._keep(f"the recorded {name}", value)
        graph.emit(Op("tally", [graph.outside(self._shared.tallies[name]).operand(), kept.operand()], []))

    def minimize(self, loss: Tensor, group: str, only: Sequence[nn.Parameter] | None, clips: bool) -> None:
        tracer, optimiser, value = self._tracer, self._shared.optimisers[group], self._keep("the loss", loss)
        gradients = self._gradients(loss, group, only)
        if not gradients:
            return
        squares = concatenate([squared_norm(gradient).reshape(1) for gradient in gradients.values()], 0)
        norm = total(squares).apply("sqrt")
        tracer.stop_if((abs(norm + value.reshape()) < math.inf).apply("eq", 0), NOT_FINITE)
        scale = tracer.graph.constant(1)
        if clips:
            scale = (tracer.value(self.now("max_grad_norm")) / (norm + 1e-6)).apply("minimum", 1)
        for name, gradient in gradients.items():
            parameter = optimiser.named[name]
            if parameter.dtype is not torch.float32 or not parameter.is_contiguous():
                raise UntraceableError(f"the parameter {name} isn't contiguous float32")
            optimiser.emit_step(name, tracer.value(parameter), gradient, scale)

    def stop_if(self, condition: Tensor) -> None:
        self._tracer.stop_if(self._keep("the condition of a stop", condition), STOPPED)

    def prioritise(self, errors: Tensor) -> None:
        self._inputs.prioritise(self._keep("the errors", errors))


class _Ready:
    """A step's program, linked, with the ports that tell it of each call's source."""

    def __init__(self, linked: Linked) -> None:
        self.linked = linked
        self._table = TableLink(linked)
        self._clock, self._order, self._replay = (linked.port(name, np.int64)[0] for name in (CLOCK, ORDER, REPLAY))
        addresses = [name for name in linked.program.ports if isinstance(name, ColumnAddress)]
        self._columns = [(port.name, linked.port(port, np.int64)[0]) for port in addresses]
        self._ring: object = None

    def run(self, threads: lanes.Threads, source: Minibatches, first: int, count: int, number: int) -> tuple[int, int]:
        """Take `count` steps from the source's minibatch `first`, after `number` others of the whole run."""
        self._table.point_at(source.table)
        if len(self._clock):
            self._clock[batches.SEED] = source.key
            self._clock[batches.STEPS_BEFORE] = number
        if isinstance(source, ListedMinibatches):
            self._order[:] = binding.address(source.order) + 8 * first * source.size
            for name, port in self._columns:
                port[0] = binding.address(source.columns[name])
        elif source.ring is not self._ring:
            self._ring = source.ring
            if len(self._replay):
                binding.pack((source.ring, source.drawn, source.terms), self._replay)
        return threads.run(self.linked.code, self.linked.program.segments, count)


class StepTrace:
    """A phase's gradient step, for one size of minibatch and one set of answers from `every`.

    Attributes:
        watch: Tells when the Python that it froze has changed.
        periods, moving: As in `_EagerStep`.
        unchecked_steps: How many it has taken since its last check. Before the first, infinitely many.
        has_met_other_rows: Whether a check is on other rows than those that it was traced on.
    """

    def __init__(self, learner: Learner, phase: Phase, shared: Shared, source: Minibatches, number: int) -> None:
        self._phase, self._shared = phase, shared
        roots = {"policy": learner.policy, "self": learner}
        hooks = [name for name in HOOKS if callable(vars(learner).get(name, callable))]
        with LOCK:
            (self._graph, step), self.watch = trace_watched(lambda: self._trace(learner, source, number), roots, hooks)
        if self.watch.names(learner, "num_updates"):
            raise UntraceableError("it reads num_updates, which changes within an update. self.every would do")
        self._results: dict[str, Value] = step.results
        self.periods, self.moving, self._settings = step.periods, step.moving, step.settings
        self._within_settings = self.watch.widened(step.settings)
        self._edits_seen = -1
        self.unchecked_steps = math.inf
        self.has_met_other_rows = False
        self._programs: dict[int, _Ready] = {}

    def change(self, learner: Learner, edits: int) -> str | None:
        """What has changed since the trace. `edits` counts the chances that the user's other code has had."""
        for name, value in self._settings.items():
            now = getattr(learner._settings, name)
            if not (now is not None if value is SOME_VALUE else equal(value, now)):
                return name
        if edits == self._edits_seen and not self.watch.has_users_code:
            return None
        self._edits_seen = edits
        return self.watch.change() or self._within_settings.change()

    def _call(self, learner: Learner, source: Minibatches, rows: Rows, run: EagerRun, step: Step) -> None:
        with keeping_modes(learner.policy), torch.inference_mode(False), torch.enable_grad():
            self._phase.mode(learner)
            run.call(lambda: step.take(self._phase, learner, source.make_batch(rows, learner.policy)))

    def _trace(self, learner: Learner, source: Minibatches, number: int) -> tuple[Graph, _EagerStep]:
        graph, rows = Graph(), _rows(source, 0, number)
        inputs = StepInputs(rows, source)
        inputs.tracer = Tracer(graph, inputs)
        step = _TracedStep(learner, self._shared, number, inputs)
        self._call(learner, source, rows, inputs.tracer, step)
        return graph, step

    def ready(self, rows: int, n_steps: int) -> _Ready:
        """The program for calls of about that many steps. Longer calls repay more threads."""
        scale = 1 if n_steps < 4 else 8 if n_steps < 16 else 32
        if scale not in self._programs:
            self._programs[scale] = _Ready(Linked(update_program(self._graph, rows, scale)))
        return self._programs[scale]

    @property
    def nbytes(self) -> int:
        return sum(4 * ready.linked.program.sizes[0] for ready in self._programs.values())

    def eager(
        self, learner: Learner, source: Minibatches, index: int, number: int, jitter: np.random.Generator | None = None
    ) -> tuple[dict[str, Array], list[Array]]:
        """Torch's results for one minibatch, and the memory that the last of them stand for. It changes nothing."""
        rows = _rows(source, index, number)
        inputs = StepInputs(rows, source)
        run, step = EagerRun(inputs, jitter), _EagerStep(learner, self._shared, number, inputs)
        self._call(learner, source, rows, run, step)
        results = {name: tensor.float().numpy() for name, tensor in step.results.items()}
        return results | _stored([after for _, after in run.changes]), [memory for memory, _ in run.changes]

    def check(self, learner: Learner, source: Minibatches, index: int, number: int, run: Callable[[], Linked]) -> None:
        """Hold the program to eager torch on one minibatch, with a learning rate of zero, and undo all that it did.

        `run` takes that one step, and returns the program that took it.
        """
        written = {op.operands[i].buffer for op in self._graph.ops for i in op.written}
        arrays = [buffer.array for buffer in written if buffer.array is not None]
        rules = [optimiser.rule for optimiser in self._shared.optimisers.values()]
        with LOCK:
            expected, memories = self.eager(learner, source, index, number)
            saved = [(array, array.copy()) for array in (*arrays, *rules)]
            try:
                for rule in rules:
                    rule[RATE] = 0
                linked = run()
                found = {name: checking.read(linked, value) for name, value in self._results.items()}
                found |= _stored([memory.copy() for memory in memories])
            finally:
                for array, copy in saved:
                    array[...] = copy
            if not all(np.isfinite(array).all() for array in expected.values()):
                return  # if that is the loss or a gradient, the step itself is about to say so
            self.unchecked_steps = 0
            difference = checking.mismatch(
                found, expected, lambda jitter: self.eager(learner, source, index, number, jitter)[0]
            )
        if difference is not None:
            self.unchecked_steps = math.inf
            raise checking.mismatch_error("update", difference)


class StretchyTrace(StepTrace):
    """A phase's gradient step for all sizes of minibatch from the first of `sizes` to the last.

    Raises:
        RigidError: The step can't serve them all.
    """

    def __init__(
        self,
        learner: Learner,
        phase: Phase,
        shared: Shared,
        source: ListedMinibatches,
        number: int,
        sizes: tuple[int, int, int],
    ) -> None:
        *smaller, largest = (replace(source, order=np.resize(source.order, size), size=size) for size in sizes)
        graphs = [StepTrace(learner, phase, shared, own, number)._graph for own in smaller]
        super().__init__(learner, phase, shared, largest, number)
        self._stretchy = Stretchy([*graphs, self._graph], sizes)
        self._programs[0] = _Ready(self._stretchy.linked)

    def ready(self, rows: int, n_steps: int) -> _Ready:
        self._stretchy.fit(rows)
        return self._programs[0]


def checking_run(ready: _Ready, threads: lanes.Threads, source: Minibatches, index: int, number: int) -> Linked:
    """Take one step that stops at nothing, and sets no priority."""
    flag = ready.linked.port(CHECKING, np.int64)
    flag[:] = 1
    try:
        ready.run(threads, source, index, 1, number)
    finally:
        flag[:] = 0
    return ready.linked


def _stored(arrays: list[Array]) -> dict[str, Array]:
    return {f"stored tensor {index + 1} that it changes": array for index, array in enumerate(arrays)}


def _rows(source: Minibatches, index: int, number: int) -> Rows:
    key = mix(source.key, number)
    return Rows(source.table, source.minibatch(index, key), torch.device("cpu"), step_key=key)
