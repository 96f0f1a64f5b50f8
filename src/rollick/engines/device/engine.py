"""Gradient steps on a device, with one wait for all of them.

The host gives the device a *stretch* of steps, and only then reads their reports. If one of them should have halted, at
a `stop_if` or at a gradient that isn't finite, the stretch is undone and taken again up to that very point. So the
result is that of a step that looks at each value at once, whatever the step goes on to change.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollick.engines.device.feed import Feed, Requests, form_of
from rollick.engines.device.graphs import Graphs, Result, Work
from rollick.engines.device.mirror import Mirror
from rollick.engines.device.rollback import Rollback, TensorCopies, code_of
from rollick.engines.device.steps import DeviceStep, Entry, HaltedError, Report, Topic, halts
from rollick.engines.fused.graph import UntraceableError
from rollick.engines.fused.watch import Watch, equal
from rollick.engines.global_state import seeded
from rollick.engines.optimisers import TorchOptimiser, diverged
from rollick.errors import RollickError
from rollick.kernels.noise import mix
from rollick.learning.learner import Learner
from rollick.learning.minibatches import Minibatches, ReplayedMinibatches
from rollick.learning.ranks import SINGLE_RANK
from rollick.learning.steps import SOME_VALUE, Phase, Tallies
from rollick.learning.updates import Stepwise
from rollick.networks.batches import Rows
from rollick.networks.devices import accelerator_of, deterministic, to_arrays
from rollick.seeding import Purpose, derive
from rollick.spaces.tree import Array

_MOST_KINDS = 300  # sizes of minibatch may vary without end


class _Turn(NamedTuple):
    """One step that is to be taken: on the minibatch at `place` in a list, whose table may be on the device."""

    minibatches: Minibatches
    place: int
    mirror: Mirror | None


class _Halt(NamedTuple):
    """Where a stretch should have ended: in which of its steps, and at which entry of that step's report."""

    step: int
    entry: int
    topic: Topic


class _StepNotes(NamedTuple):
    """What a captured step has told of itself. `DeviceStep` describes the last two."""

    entries: list[Entry]
    settings: dict[str, object]
    assigned: set[str]


class DeviceEngine:
    """Runs gradient steps in torch, on a device that isn't the CPU.

    Attributes:
        graphs: Those of the steps, if they are to be captured.
        periods: All that each phase has asked `every` about.
    """

    def __init__(
        self, optimisers: dict[str, TorchOptimiser], tallies: Tallies, device: torch.device, with_graphs: bool
    ) -> None:
        self.device = device
        self.optimisers = optimisers
        self.periods: dict[Phase, set[int]] = {}
        self.rollback = Rollback(device, optimisers.values())
        self._accelerator = accelerator_of(device)
        self._tallies = tallies
        self._mirror = Mirror(self._accelerator)
        self._requests: dict[Hashable, Requests] = {}  # by the kind of step
        self._read_with_reports: dict[Tensor, Array | None] = {}
        self.graphs: Graphs[_StepNotes] | None = None
        if with_graphs and self._accelerator.has_graphs:
            self.graphs = Graphs(self._accelerator, "The gradient step")

    def read(self, tensor: Tensor) -> Array:
        """A tensor's values right after some steps. From the second call on, they come with the steps' reports."""
        values = self._read_with_reports.get(tensor)
        self._read_with_reports[tensor] = None
        return to_arrays([tensor])[0] if values is None else values

    def run(self, learner: Learner, phase: Phase, lists: Iterable[Minibatches], steps_per_epoch: int) -> Stepwise[int]:
        """Take a step on each minibatch of the lists, up to one that stops, and return how many were completed.

        All lists must be of one table. A phase that can stop waits for the device after every `steps_per_epoch`.
        """
        turns = []
        for minibatches in lists:
            mirror = self._mirror if self._mirror.follow(minibatches) else None
            turns += [_Turn(minibatches, place, mirror) for place in range(minibatches.n_steps)]
        is_under_lightning = learner.ranks is not SINGLE_RANK
        self._prepare_graphs(is_under_lightning, getattr(learner.policy, "has_recurrent_state", False))
        phase.set_mode()
        with seeded(derive(learner.seed, Purpose.MODULES, learner.progress.num_updates), self.device):
            done = 0
            while done < len(turns):
                self._read_with_reports = dict.fromkeys(self._read_with_reports)
                if is_under_lightning or not self.rollback.is_complete:
                    if phase.counts:
                        yield  # Lightning may now save the weights, so they must never be ahead of what is known
                    with deterministic(self.device):
                        n_completed, halted_at = self._take_with_waits(learner, phase, turns[done])
                else:
                    with deterministic(self.device):
                        n_completed, halted_at = self._take_stretch(learner, phase, turns[done:], steps_per_epoch)
                done += n_completed
                if halted_at is Topic.GRADIENT:
                    raise diverged(learner.progress.num_updates)
                if halted_at is Topic.STOP:
                    break
        return done

    def _prepare_graphs(self, is_under_lightning: bool, has_recurrent_state: bool) -> None:
        graphs = self.graphs
        if graphs is not None and is_under_lightning:
            graphs.give_up("Lightning's hooks take part in it")
        if graphs is not None and has_recurrent_state:
            graphs.give_up("the sequences that an LSTM or GRU trains on vary in length")
        for optimiser in self.optimisers.values():
            optimiser.follow_device(for_graphs=graphs is not None and graphs.is_in_use)
            if graphs is not None and not optimiser.is_capturable:
                graphs.give_up(f"torch can't capture the step of {type(optimiser.inner).__name__}")

    # Taking steps.

    def _take_stretch(
        self, learner: Learner, phase: Phase, turns: Sequence[_Turn], steps_per_epoch: int
    ) -> tuple[int, Topic | None]:
        """Take the first of these steps with one wait. Returns how many were completed, and why the next one halted."""
        self.rollback.mark(learner, phase)
        reports: list[Report] = []
        try:
            self._take_until_read(learner, phase, turns, steps_per_epoch, reports)
        except BaseException as error:
            halt = self._settle(learner, phase, turns, reports)
            if halt is None or not isinstance(error, Exception):
                raise
            return halt.step, halt.topic  # the error is of work that has been undone
        halt = self._settle(learner, phase, turns, reports)
        return (len(reports), None) if halt is None else (halt.step, halt.topic)

    def _take_until_read(
        self, learner: Learner, phase: Phase, turns: Sequence[_Turn], steps_per_epoch: int, reports: list[Report]
    ) -> None:
        """Take steps until the host has to know their results, and add their reports to `reports`."""
        topics: set[Topic] = set()
        for turn in turns:
            self._take_unread(learner, phase, turn, reports)
            topics.update(entry.topic for entry in reports[-1].entries)
            decides_next_draw = Topic.ERRORS in topics
            if decides_next_draw or (Topic.STOP in topics and len(reports) % steps_per_epoch == 0):
                return

    def _settle(self, learner: Learner, phase: Phase, turns: Sequence[_Turn], reports: list[Report]) -> _Halt | None:
        """Read a stretch's reports. If it should have halted, bring the learner to that point."""
        halt = self._read_reports(turns, reports)
        if halt is None:
            return None
        self._read_with_reports = dict.fromkeys(self._read_with_reports)
        self.rollback.go_back(learner)
        if self.graphs is not None:
            self.graphs.start_anew()  # an optimiser may have lost the state that its first step created
        phase.set_mode()
        for turn in turns[: halt.step]:
            self._take_unread(learner, phase, turn, reports=[])
        step = DeviceStep(learner, self.optimisers, self.device, halt_at=halt.entry)
        try:
            self._call(learner, phase, turns[halt.step], step)
        except HaltedError:
            return halt
        raise RollickError(
            f"A gradient step on {self.device} had to be repeated up to where it halts, and took another course. Have "
            "it depend only on the batch, the model and torch's random numbers, or use device='cpu'."
        )

    def _take_unread(self, learner: Learner, phase: Phase, turn: _Turn, reports: list[Report]) -> None:
        """Take one step without waiting. Its report is added to `reports`, even if an error ends it."""
        result = self._replay(learner, phase, turn)
        if result is not None:
            reports.append(Report(result.notes.entries, result.tensors[0].clone() if result.tensors else None))
        else:
            step = DeviceStep(learner, self.optimisers, self.device)
            try:
                self._call(learner, phase, turn, step)
            finally:
                reports.append(step.take_report())
        if phase.counts:
            learner.progress.num_updates += 1

    def _take_with_waits(self, learner: Learner, phase: Phase, turn: _Turn) -> tuple[int, Topic | None]:
        """Like `_take_stretch`, for one step that waits wherever it may halt, and so is never undone."""

        def read(report: Report) -> None:
            halt = self._read_reports([turn], [report])
            if halt is not None:
                raise HaltedError(halt.topic)

        step = DeviceStep(learner, self.optimisers, self.device, read_at_once=read)
        try:
            self._call(learner, phase, turn, step)
            read(step.take_report())
        except HaltedError as halted:
            return 0, halted.topic
        finally:
            self._read_with_reports = dict.fromkeys(self._read_with_reports)  # the step went on after its last read
        if phase.counts:
            learner.progress.num_updates += 1
        return 1, None

    def _call(self, learner: Learner, phase: Phase, turn: _Turn, step: DeviceStep) -> None:
        """Run a step's Python."""
        rows = self._rows(learner, phase, turn)
        kind = _kind_of(phase, turn)
        if kind not in self._requests:
            if len(self._requests) >= _MOST_KINDS:
                self._requests.clear()
            self._requests[kind] = Requests(self._accelerator)
        requests = self._requests[kind]
        feed = Feed(rows, requests, requests.answer(rows), turn.mirror)
        learner.run_step(step, phase, turn.minibatches.make_batch(feed.rows(), learner.policy))
        self.periods.setdefault(phase, set()).update(step.periods)

    def _replay(self, learner: Learner, phase: Phase, turn: _Turn) -> Result[_StepNotes] | None:
        """Take a step by its graph. With None, it has none, and hasn't been taken."""
        if self.graphs is None or not self.graphs.is_in_use or turn.minibatches.size_varies:
            return None
        number = learner.progress.num_updates + 1
        answers = tuple((period, number % period == 0) for period in sorted(self.periods.get(phase, ())))
        work = _StepWork(self, learner, phase, turn, self._rows(learner, phase, turn))
        return self.graphs.run((_kind_of(phase, turn), answers), work, learner.policy.runner.edits)

    def _rows(self, learner: Learner, phase: Phase, turn: _Turn) -> Rows:
        number = learner.progress.num_updates
        if not phase.counts:
            number += turn.place
        key = mix(turn.minibatches.key, number)
        columns = turn.minibatches.minibatch(turn.place, key)
        return Rows(turn.minibatches.table, columns, self.device, version=learner.policy.version, step_key=key)

    # Reading reports.

    def _read_reports(self, turns: Sequence[_Turn], reports: list[Report]) -> _Halt | None:
        """Wait for the device, and act on each entry up to the first at which a step should have halted."""
        tensors = [report.numbers for report in reports if report.numbers is not None]
        if not tensors:
            return None
        further = list(self._read_with_reports)
        joined, *values = to_arrays([torch.cat(tensors), *further])
        self._read_with_reports = dict(zip(further, values, strict=True))

        all_numbers = joined.tolist()
        end = 0
        for step, report in enumerate(reports):
            for index, entry in enumerate(report.entries):
                end += entry.size
                numbers = all_numbers[end - entry.size : end]
                if halts(entry, numbers):
                    return _Halt(step, index, entry.topic)
                if entry.topic is Topic.METRIC:
                    self._tallies.add(entry.name, numbers[0])
                elif entry.topic is Topic.ERRORS:
                    minibatches = turns[step].minibatches
                    assert isinstance(minibatches, ReplayedMinibatches)
                    minibatches.prioritise(np.array(numbers))
        return None


def _kind_of(phase: Phase, turn: _Turn) -> Hashable:
    """A value that is equal for steps whose batches are made alike."""
    minibatches = turn.minibatches
    columns = tuple((name, column.shape[1:]) for name, column in minibatches.columns.items())
    return phase, minibatches.size, form_of(minibatches.table.layout), columns, turn.mirror


class _StepWork(Work[_StepNotes]):
    """A gradient step that may be captured. Its one tensor, if it has any, holds the numbers of its report."""

    def __init__(self, engine: DeviceEngine, learner: Learner, phase: Phase, turn: _Turn, rows: Rows) -> None:
        self.rows = rows
        self.mirror = turn.mirror
        self._engine = engine
        self._learner = learner
        self._phase = phase
        self._make_batch = turn.minibatches.make_batch

    def __call__(self, feed: Feed) -> Result[_StepNotes]:
        engine = self._engine
        learner = self._learner
        step = DeviceStep(learner, engine.optimisers, engine.device, graph_feed=feed)
        settings = dict(vars(learner.settings))
        try:
            learner.run_step(step, self._phase, self._make_batch(feed.rows(), learner.policy))
        finally:
            vars(learner.settings).update(settings)  # a step that changes any is refused
        engine.periods.setdefault(self._phase, set()).update(step.periods)
        entries, numbers = step.take_report()
        return Result([] if numbers is None else [numbers], _StepNotes(entries, step.settings, step.assigned))

    def code(self) -> tuple[Mapping[str, object], list[str]]:
        return code_of(self._learner)

    def copy_state(self, copies: TensorCopies) -> None:
        copies.take(self._engine.rollback.tensors(self._phase), self._engine.optimisers.values())

    def guard(self, notes: _StepNotes, watch: Watch) -> Callable[[], str | None]:
        if notes.assigned:
            raise UntraceableError(f"running it changes the setting {min(notes.assigned)}")
        if watch.names(self._learner.model, "num_updates"):
            raise UntraceableError("it reads num_updates, which changes within an update. self.every would do")
        optimisers = self._engine.optimisers.values()
        frozen = _Frozen(
            settings=notes.settings,
            within_settings=watch.widened(notes.settings),
            mirror_generation=None if self.mirror is None else self.mirror.generation,
            optimiser_state=[tensor for optimiser in optimisers for tensor in optimiser.state_tensors()],
        )
        return functools.partial(_change_since, frozen, self._learner, optimisers, self.mirror)


class _Frozen(NamedTuple):
    """What a step's graph has frozen, beyond the Python that its `Watch` covers."""

    settings: dict[str, object]
    within_settings: Watch
    mirror_generation: int | None
    optimiser_state: list[Tensor]


def _change_since(
    frozen: _Frozen, learner: Learner, optimisers: Iterable[TorchOptimiser], mirror: Mirror | None
) -> str | None:
    for name, then in frozen.settings.items():
        now = getattr(learner.settings, name)
        is_same = now is not None if then is SOME_VALUE else equal(then, now)
        if not is_same:
            return name
    if mirror is not None and mirror.generation != frozen.mirror_generation:
        return "the size of the table on the device"
    present = {id(tensor) for optimiser in optimisers for tensor in optimiser.state_tensors()}
    if not present.issuperset(map(id, frozen.optimiser_state)):
        return "the optimiser's state"
    return frozen.within_settings.change()
