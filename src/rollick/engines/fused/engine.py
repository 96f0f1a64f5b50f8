"""The fused engine: it keeps a program for each kind of gradient step, and runs many steps in one call."""

import functools
import itertools
import math
from collections.abc import Hashable
from dataclasses import replace

from rollick.engines.fused.acting import FusedRunner
from rollick.engines.fused.optimiser import FusedOptimiser
from rollick.engines.fused.steps import Shared, StepTrace, StretchyTrace, checking_run
from rollick.engines.fused.stretching import RigidError, sizes_around
from rollick.engines.optimisers import diverged
from rollick.engines.torch_engine import TorchEngine
from rollick.kernels.instructions import DONE, NOT_FINITE, STOPPED
from rollick.kernels.lanes import Threads
from rollick.kernels.optimisers import RATE
from rollick.learning.minibatches import ListedMinibatches, Minibatches
from rollick.learning.steps import Learner, Phase, Tallies
from rollick.networks.batches import ROWS
from rollick.sampling.policy_actor import failure

CHECK_EVERY = 10_000
"""The gradient steps of a program between two checks against eager torch."""

_STEPS_FOR_A_TRACE = 20  # torch takes about as long for these as tracing does
_MOST_KINDS, _MOST_BYTES = 300, 1 << 29


class _Variants:
    """The traces of one phase and size of minibatch, by which of the `periods` end at their step.

    Attributes:
        sizes: If they serve a range of sizes, its first, middle and last.
    """

    def __init__(self, sizes: tuple[int, int, int] | None) -> None:
        self.sizes = sizes
        self.periods: list[int] = []
        self.traces: dict[tuple[bool, ...], StepTrace] = {}

    def key(self, number: int) -> tuple[bool, ...]:
        return tuple([(number + 1) % period == 0 for period in self.periods])


class FusedEngine:
    def __init__(self, runner: FusedRunner, optimisers: dict[str, FusedOptimiser], tallies: Tallies) -> None:
        self.optimisers = optimisers
        self.tallies = tallies
        self._runner = runner
        self._shared = Shared(optimisers, tallies, {})
        self._variants: dict[Hashable, _Variants] = {}
        self._rigid: set[Hashable] = set()  # the phases and ranges in which each size needs its own trace
        self._threads = Threads()

    def on_torch(self) -> TorchEngine:
        """The engine that goes on from here with torch."""
        return TorchEngine({name: own.on_torch() for name, own in self.optimisers.items()}, self.tallies)

    def rehearse(self, learner: Learner, phase: Phase, source: Minibatches) -> None:
        """Trace a phase on made-up rows: its first step, and one at which all its periods end.

        Raises:
            UntraceableError: It can't be compiled.
        """
        source = replace(source, size_varies=False) if isinstance(source, ListedMinibatches) else source
        variants = self._variants_for(learner, phase, source)
        self._traced(learner, phase, source, variants, 0)
        self._traced(learner, phase, source, variants, math.lcm(*variants.periods) - 1)
        for trace in variants.traces.values():
            trace.has_met_other_rows = True

    def run(self, learner: Learner, phase: Phase, source: Minibatches) -> int:
        """Take the source's steps, up to one that stops, and return how many were completed.

        Raises:
            UntraceableError: The phase can't be compiled. No step has been taken then.
        """
        start, rate, done = learner.num_updates, learner._now("learning_rate"), 0
        spans = self._spans(learner, phase, source)
        self._runner.has_learnt = True
        self._runner.keep_actors_true()
        for optimiser in self.optimisers.values():
            optimiser.rule[RATE] = rate
        for trace, count in spans:
            for name in trace.moving:
                self._shared.numbers[name][0] = learner._now(name)
            ready = trace.ready(source.size, count)
            # What a trace froze by mistake would go unseen on the rows that it was made on.
            if trace.unchecked_steps >= (CHECK_EVERY if trace.has_met_other_rows else 1):
                trace.has_met_other_rows |= trace.unchecked_steps < math.inf
                run = functools.partial(checking_run, ready, self._threads, source, done, start + done)
                trace.check(learner, source, done, start + done, run)
                self._runner.check(source.table, source.minibatch(done, 0)[ROWS])
            status, completed = ready.run(self._threads, source, done, count, start + done)
            trace.unchecked_steps += completed
            done += completed
            if phase.counts:
                learner.num_updates = start + done
            if status == STOPPED:
                break
            if status == NOT_FINITE:
                raise diverged(learner.num_updates)
            if status != DONE:
                trace.eager(learner, source, done, start + done)  # torch's own error says more
                raise failure(status)
        return done

    def _spans(self, learner: Learner, phase: Phase, source: Minibatches) -> list[tuple[StepTrace, int]]:
        """The traces for the source's steps in turn, each with how many it takes."""
        variants, start = self._variants_for(learner, phase, source), learner.num_updates
        if not variants.periods and variants.traces:
            return [(variants.traces[()], source.n_steps)]
        while True:
            periods = variants.periods
            try:
                if max(periods, default=1) == 1:
                    spans = [(self._traced(learner, phase, source, variants, start), source.n_steps)]
                else:
                    numbers = range(start, start + source.n_steps)
                    traces = [self._traced(learner, phase, source, variants, number) for number in numbers]
                    spans = [(trace, len(list(same))) for trace, same in itertools.groupby(traces)]
            except RigidError:
                self._rigid.add((phase, variants.sizes))
                return self._spans(learner, phase, source)
            if variants.periods is periods:  # or else a trace has found a further one
                return spans

    def _variants_for(self, learner: Learner, phase: Phase, source: Minibatches) -> _Variants:
        """Those that still hold."""
        sizes = sizes_around(source.size) if source.size_varies else None
        if sizes is not None and (phase, sizes) in self._rigid:
            sizes = None
        key = phase, sizes or source.size, source.table.layout.spec.masked
        variants = self._variants.pop(key, None)
        if variants is not None:
            for trace in variants.traces.values():
                if change := trace.change(learner, self._runner.edits):
                    learner._ready_to_update()
                    self._runner.note_change(key, change, learner.num_updates / _STEPS_FOR_A_TRACE)
                    variants = None
                    break
        if variants is None:
            variants = _Variants(sizes)
            self._make_room()
        self._variants[key] = variants  # the latest used comes last
        return variants

    def _make_room(self) -> None:
        """Forget the programs that have gone unused for longest. Sizes of minibatch may vary without end."""
        sizes = {key: sum(trace.nbytes for trace in own.traces.values()) for key, own in self._variants.items()}
        while len(sizes) > _MOST_KINDS or (len(sizes) > 8 and sum(sizes.values()) > _MOST_BYTES):
            oldest = next(iter(sizes))
            del sizes[oldest], self._variants[oldest]

    def _traced(
        self, learner: Learner, phase: Phase, source: Minibatches, variants: _Variants, number: int
    ) -> StepTrace:
        """The trace for the step that has `number` others before it."""
        trace = variants.traces.get(variants.key(number))
        if trace is None:
            if variants.sizes is not None and isinstance(source, ListedMinibatches):
                trace = StretchyTrace(learner, phase, self._shared, source, number, variants.sizes)
            else:
                trace = StepTrace(learner, phase, self._shared, source, number)
            if not trace.periods <= set(variants.periods):
                variants.periods, variants.traces = sorted({*variants.periods, *trace.periods}), {}
            variants.traces[variants.key(number)] = trace
        return trace
