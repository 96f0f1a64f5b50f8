"""The fused engine: it keeps a program for each kind of gradient step, and runs many steps in one call."""

import functools
import itertools
import math
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from rollick.engines.fused.acting import FusedRunner
from rollick.engines.fused.optimiser import FusedOptimiser
from rollick.engines.fused.recording import SharedState
from rollick.engines.fused.steps import LinkedStep, StepTrace, StretchyTrace
from rollick.engines.fused.stretching import RigidError, sizes_around
from rollick.engines.optimisers import diverged
from rollick.engines.torch_engine import TorchEngine
from rollick.kernels.instructions import DONE, NOT_FINITE, STOPPED
from rollick.kernels.lanes import Threads
from rollick.kernels.optimisers import RATE
from rollick.learning.learner import Learner
from rollick.learning.minibatches import ListedMinibatches, Minibatches
from rollick.learning.steps import Phase, Tallies
from rollick.networks.batches import ROWS
from rollick.sampling.policy_actor import program_error

CHECK_EVERY = 10_000
"""The gradient steps of a program between two checks against eager torch."""

_STEPS_FOR_A_TRACE = 20  # torch takes about as long for these as tracing does
_MOST_KINDS = 300
_MOST_BYTES = 1 << 29
_KINDS_ALWAYS_KEPT = 8


class _Variants:
    """The traces of one phase and size of minibatch. Each is for one set of answers from `every`.

    Attributes:
        sizes: If the traces serve a range of sizes, its first, middle and last.
        periods: All that the phase has asked `every` about.
    """

    def __init__(self, sizes: tuple[int, int, int] | None) -> None:
        self.sizes = sizes
        self.periods: list[int] = []
        self.traces: dict[tuple[bool, ...], StepTrace] = {}

    def key(self, number: int) -> tuple[bool, ...]:
        """The answers from `every` in the step that has `number` others before it."""
        return tuple([(number + 1) % period == 0 for period in self.periods])


class _Span(NamedTuple):
    """Consecutive steps of one call that one program takes."""

    trace: StepTrace
    linked: LinkedStep
    n_steps: int


class _Plan(NamedTuple):
    """The spans of a call, which hold for the very same call until the user's code has had a chance to run."""

    phase: Phase
    minibatches: Minibatches
    n_steps: int
    edits: int
    spans: list[_Span]


class FusedEngine:
    """Traces each kind of gradient step when it first meets it, and again when the Python behind it has changed."""

    def __init__(self, runner: FusedRunner, optimisers: dict[str, FusedOptimiser], tallies: Tallies) -> None:
        self.optimisers = optimisers
        self.tallies = tallies
        self._runner = runner
        self._shared = SharedState(optimisers, tallies, numbers={})
        self._variants: dict[Hashable, _Variants] = {}  # the latest used comes last
        self._rigid: set[Hashable] = set()  # the phases and ranges in which each size needs its own trace
        self._threads = Threads()
        self._last_plan: _Plan | None = None

    def on_torch(self) -> TorchEngine:
        """The engine that goes on from here with torch."""
        return TorchEngine({name: optimiser.on_torch() for name, optimiser in self.optimisers.items()}, self.tallies)

    def rehearse(self, learner: Learner, phase: Phase, minibatches: Minibatches) -> None:
        """Trace a phase on made-up rows: its first step, and one at which all its periods end.

        Raises:
            UntraceableError: It can't be compiled.
        """
        if isinstance(minibatches, ListedMinibatches):
            minibatches = replace(minibatches, size_varies=False)
        variants = self._variants_for(learner, phase, minibatches)
        self._traced(learner, phase, minibatches, variants, 0)
        self._traced(learner, phase, minibatches, variants, math.lcm(*variants.periods) - 1)
        for trace in variants.traces.values():
            trace.has_met_other_rows = True

    def run(self, learner: Learner, phase: Phase, minibatches: Minibatches) -> int:
        """Take a step on each minibatch, up to one that stops, and return how many were completed.

        Raises:
            UntraceableError: The phase can't be compiled. No step has been taken then.
        """
        progress = learner.progress
        start = progress.num_updates
        rate = learner.now("learning_rate")
        plan = self._last_plan
        # A round of one small step is so short that planning each anew would take a twentieth of its time.
        if (
            plan is not None
            and plan.minibatches is minibatches
            and plan.phase is phase
            and plan.n_steps == minibatches.n_steps
            and plan.edits == self._runner.edits
        ):
            spans = plan.spans
        else:
            spans = self._plan(learner, phase, minibatches)
        for optimiser in self.optimisers.values():
            optimiser.rule[RATE] = rate

        done = 0
        for trace, linked, n_steps in spans:
            for name in trace.moving:
                self._shared.numbers[name][0] = learner.now(name)
            # What a trace froze by mistake would go unseen on the rows that it was made on.
            if trace.unchecked_steps >= (CHECK_EVERY if trace.has_met_other_rows else 1):
                self._check(learner, trace, linked, minibatches, done, start + done)
            status, n_completed = linked.run(self._threads, minibatches, done, n_steps, start + done)
            trace.unchecked_steps += n_completed
            done += n_completed
            if phase.counts:
                progress.num_updates = start + done
            if status == DONE:
                continue
            if status == STOPPED:
                break
            if status == NOT_FINITE:
                raise diverged(progress.num_updates)
            trace.eager(learner, minibatches, done, start + done)  # torch's own error says more
            raise program_error(status)
        return done

    def _plan(self, learner: Learner, phase: Phase, minibatches: Minibatches) -> list[_Span]:
        """The spans of a call. Whatever has changed is traced again, the actors included."""
        runner = self._runner
        self._last_plan = None
        traces = self._traces_for(learner, phase, minibatches)
        runner.has_learnt = True
        runner.keep_actors_true()
        spans = [_Span(trace, trace.linked_for(minibatches.size, n_steps), n_steps) for trace, n_steps in traces]
        if len(spans) == 1 and spans[0].trace.holds_between_edits and not runner.watches_users_code:
            self._last_plan = _Plan(phase, minibatches, minibatches.n_steps, runner.edits, spans)
        return spans

    def _check(
        self, learner: Learner, trace: StepTrace, linked: LinkedStep, minibatches: Minibatches, index: int, number: int
    ) -> None:
        """Hold the step's program, and the policy's, to eager torch on the minibatch with this index."""
        if trace.unchecked_steps < math.inf:
            trace.has_met_other_rows = True
        run = functools.partial(linked.run_for_check, self._threads, minibatches, index, number)
        trace.check(learner, minibatches, index, number, run)
        self._runner.check(minibatches.table, minibatches.minibatch(index, step_key=0)[ROWS])

    def _traces_for(self, learner: Learner, phase: Phase, minibatches: Minibatches) -> list[tuple[StepTrace, int]]:
        """The traces for the minibatches in turn, each with how many steps it takes."""
        variants = self._variants_for(learner, phase, minibatches)
        if not variants.periods and variants.traces:
            return [(variants.traces[()], minibatches.n_steps)]
        while True:
            periods = variants.periods
            try:
                spans = self._traces_by_period(learner, phase, minibatches, variants)
            except RigidError:
                self._rigid.add((phase, variants.sizes))
                return self._traces_for(learner, phase, minibatches)
            if variants.periods is periods:  # or else a trace has found a further one
                return spans

    def _traces_by_period(
        self, learner: Learner, phase: Phase, minibatches: Minibatches, variants: _Variants
    ) -> list[tuple[StepTrace, int]]:
        start = learner.progress.num_updates
        if max(variants.periods, default=1) == 1:
            return [(self._traced(learner, phase, minibatches, variants, start), minibatches.n_steps)]
        numbers = range(start, start + minibatches.n_steps)
        traces = [self._traced(learner, phase, minibatches, variants, number) for number in numbers]
        return [(trace, len(list(repeats))) for trace, repeats in itertools.groupby(traces)]

    def _variants_for(self, learner: Learner, phase: Phase, minibatches: Minibatches) -> _Variants:
        """The traces for this phase and size of minibatch. They are dropped if their Python has changed."""
        sizes = sizes_around(minibatches.size) if minibatches.size_varies else None
        if sizes is not None and (phase, sizes) in self._rigid:
            sizes = None
        key = phase, sizes or minibatches.size, minibatches.table.layout.spec.masked
        variants = self._variants.pop(key, None)
        if variants is not None:
            for trace in variants.traces.values():
                change = trace.change(learner, self._runner.edits)
                if change is not None:
                    learner.take_in_edits()
                    self._runner.note_change(key, change, learner.progress.num_updates / _STEPS_FOR_A_TRACE)
                    variants = None
                    break
        if variants is None:
            variants = _Variants(sizes)
            self._make_room()
        self._variants[key] = variants
        return variants

    def _make_room(self) -> None:
        """Forget the programs that have gone unused for longest, since sizes of minibatch may vary without end."""
        nbytes = {key: sum(trace.nbytes for trace in kind.traces.values()) for key, kind in self._variants.items()}
        while len(nbytes) > _MOST_KINDS or (len(nbytes) > _KINDS_ALWAYS_KEPT and sum(nbytes.values()) > _MOST_BYTES):
            oldest = next(iter(nbytes))
            del nbytes[oldest]
            del self._variants[oldest]

    def _traced(
        self, learner: Learner, phase: Phase, minibatches: Minibatches, variants: _Variants, number: int
    ) -> StepTrace:
        """The trace for the step that has `number` others before it."""
        trace = variants.traces.get(variants.key(number))
        if trace is not None:
            return trace
        if variants.sizes is not None and isinstance(minibatches, ListedMinibatches):
            trace = StretchyTrace(learner, phase, self._shared, minibatches, number, variants.sizes)
        else:
            trace = StepTrace(learner, phase, self._shared, minibatches, number)
        if not trace.periods <= set(variants.periods):
            variants.periods = sorted({*variants.periods, *trace.periods})
            variants.traces = {}
        variants.traces[variants.key(number)] = trace
        return trace
