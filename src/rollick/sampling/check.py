"""Finding out what about an environment would hurt training."""

import contextlib
import copy
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rollick import checks
from rollick.envs.driver import DriverOptions
from rollick.envs.journal import EnvSnapshot
from rollick.envs.recorder import Final
from rollick.envs.source import descends_from, factories
from rollick.errors import EnvError
from rollick.experience.table import Table
from rollick.kernels.records import CLOSED
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.actors import RandomActor
from rollick.sampling.advice import Advice
from rollick.sampling.arguments import ACTION_LOG_LIMIT
from rollick.sampling.diagnosis import Diagnosis
from rollick.sampling.speed import compiled_speed, steps_per_second
from rollick.sampling.worker import Assignment, Job, Worker

_N_SEGMENTS = 4
_COMPARED_COLUMNS = ("obs", "reward", "terminated", "truncated")

# How long the first end of an episode is waited for, beyond `n_steps`.
_MOST_STEPS_TO_AN_END = 10_000
_MOST_SECONDS_TO_AN_END = 20
_STEPS_AT_ONCE = 100


@dataclass(frozen=True)
class Findings:
    """What `rollick.check` found out about an environment. Its text ends with the advice.

    Attributes:
        problems: A sentence for each. It is empty for a sound environment.
        exact_resume: Whether the environment came back exactly, and then went on as it had. None if it failed earlier.
        steps_per_second: With random actions, on one core, counting only the time within the environment's own
            methods. None if it failed earlier.
        notes: A sentence for each thing that is worth a look, and may well be as intended.
        advice: Its text is Python code that trains on the environment, with the remedies that need no change to the
            environment's source. None if it failed.
        compiled_steps_per_second: The same speed with `compile_env=True`, the recording of the steps included. None if
            the environment doesn't compile, or if that wasn't tried.
        compile_refusal: Why it doesn't compile, with the line and an edit that would do. That is no problem.
    """

    problems: list[str]
    exact_resume: bool | None
    steps_per_second: float | None
    notes: list[str] = field(default_factory=list)
    advice: Advice | None = None
    compiled_steps_per_second: float | None = None
    compile_refusal: str | None = None

    def report(self) -> str:
        """The findings in words, without the advice."""
        lines = [f"Problem: {problem}" for problem in self.problems] or ["No problem was found."]
        if self.exact_resume is not None:
            lines.append(f"Exact resume {'works' if self.exact_resume else 'does not work'}.")
        if self.exact_resume is False and self.compiled_steps_per_second is not None:
            lines.append("With compile_env=True, a checkpoint holds the environment's whole state, which mends that.")
        if self.steps_per_second is not None:
            lines.append(f"The environment makes {self.steps_per_second:,.0f} steps/s.")
        if self.steps_per_second is not None and self.compiled_steps_per_second is not None:
            gain = self.compiled_steps_per_second / self.steps_per_second
            lines.append(
                f"It compiles, and then makes {self.compiled_steps_per_second:,.0f} steps/s on one core, {gain:,.1f} "
                "times as many. For that, pass compile_env=True, or --compile-env."
            )
        if self.compile_refusal is not None:
            lines.append(f"It can train only in Python. {self.compile_refusal}")
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join(lines)

    def __str__(self) -> str:
        if self.advice is None:
            return self.report()
        return f"{self.report()}\n\nTo train on it:\n\n{self.advice}"

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """A notebook shows the same text as `print`."""
        printer.text(str(self))


class _Segment(NamedTuple):
    """A stretch of play that can be played again from its start.

    Attributes:
        tails: The rows that the streams went on from at its start.
        snapshots: The environments at its start. The first segment has none.
        results: The bytes of what the environments returned in it.
        restore_problems: Why environments couldn't be brought back to its start.
    """

    tails: list[Table]
    snapshots: dict[int, EnvSnapshot]
    results: list[bytes]
    restore_problems: Sequence[str]


def check(
    env: Any, n_steps: int = 1000, seed: int = 0, *, fallback_action: Any = None, compile_env: bool = True
) -> Findings:
    """Play an environment with random legal actions, and report what would hurt training, and how to train on it.

    Args:
        env: An id, a factory or an instance. A factory gives the surest answer about resuming.
        n_steps: How many steps to play. They are played about four times over, and more while no episode ends.
        seed: Decides the episodes and the actions.
        fallback_action: The action that becomes legal where a mask leaves none.
        compile_env: Whether to find out if it compiles, and what that gains. That takes a few seconds.
    """
    compile_env = checks.flag("compile_env", compile_env)
    n_steps = checks.whole()("n_steps", n_steps)
    steps = math.ceil(n_steps / _N_SEGMENTS)
    env_factories = factories(env, None)
    options = DriverOptions(checks.whole(0)("seed", seed), {}, fallback_action, ACTION_LOG_LIMIT)
    assignment = Assignment(env_factories, first=0, total=len(env_factories), options=options)
    diagnosis = Diagnosis(Advice(env, fallback_action=fallback_action))
    problems = diagnosis.problems
    try:
        first = _play(assignment, steps, _N_SEGMENTS, diagnosis=diagnosis)
        second = _play(assignment, steps, _N_SEGMENTS)
        if [segment.results for segment in first] != [segment.results for segment in second]:
            problems["seed"] = (
                "The same seed and actions gave other results, so runs can't be repeated. Call "
                "super().reset(seed=seed), and draw randomness only from self.np_random."
            )
        for segment in first[1:]:
            cause = _why_resume_differs(assignment, steps, segment)
            if cause is not None:
                problems["resume"] = (
                    f"A resume isn't exact, because of {cause}. Offer get_state() and set_state(state)."
                )
        _await_an_end(assignment, n_steps, diagnosis)
        rate = steps_per_second(assignment, n_steps)
    except EnvError as error:
        return Findings([*problems.values(), str(error)], exact_resume=None, steps_per_second=None)
    diagnosis.judge_rewards()
    findings = Findings(list(problems.values()), "resume" not in problems, rate, diagnosis.notes, diagnosis.advice)
    return _with_compiling(findings, assignment, n_steps) if compile_env else findings


def _with_compiling(findings: Findings, assignment: Assignment, n_steps: int) -> Findings:
    """The findings, with whether the environment compiles and how fast it is then."""
    try:
        compilation, rate = compiled_speed(assignment, n_steps)
    except EnvError as error:
        return replace(findings, compile_refusal=f"Compiled, it failed: {error}")
    notes = list(findings.notes)
    if compilation.left_out:
        notes.append(f"Compiled, it leaves out what nothing in training reads: {'; '.join(compilation.left_out)}.")
    return replace(findings, notes=notes, compiled_steps_per_second=rate, compile_refusal=compilation.refusal)


@contextlib.contextmanager
def _random_worker(assignment: Assignment) -> Iterator[Worker]:
    """A new worker that takes random actions."""
    worker = Worker(assignment)
    try:
        worker.set_actors(ActorSet([RandomActor()], [{}]))
        yield worker
    except BaseException as error:
        worker.close(after=error)
        raise
    worker.close()


def _why_resume_differs(assignment: Assignment, steps: int, segment: _Segment) -> str | None:
    """Play a segment again in new environments. None if it comes out the same, and else the cause."""
    (again,) = _play(assignment, steps, n_segments=1, start=segment)
    if again.restore_problems:
        return again.restore_problems[0]
    if again.results != segment.results:
        return "state that outlasts an episode, which a resume can't notice"
    return None


def _play(
    assignment: Assignment,
    steps: int,
    n_segments: int,
    start: _Segment | None = None,
    diagnosis: Diagnosis | None = None,
) -> list[_Segment]:
    """Play segments of `steps` steps each in a new worker, from the seed or from where `start` began.

    A `diagnosis` is shown the environments, and all that they return.
    """
    segments = []
    snapshots: dict[int, EnvSnapshot] = {}
    with _random_worker(assignment) as worker:
        for _ in range(n_segments):
            tails = [table.tail() for table in (worker.tables if start is None else start.tails)]
            worker.attach([tail.copy() for tail in tails])
            if diagnosis is not None:
                for recorder in worker.driver.recorders:
                    diagnosis.watch(recorder)

            restore = None if start is None else start.snapshots
            first_half = copy.deepcopy(worker.run(Job(steps // 2, restore=restore)))  # or the next job overwrites it
            # The reset makes a later segment start in an episode that no seed began, however long episodes are.
            reset = copy.deepcopy(worker.run(Job(reset=True)))
            second_half = worker.run(Job(steps - steps // 2, take_snapshots=True))

            results = []
            for group, table in enumerate(worker.tables):
                finals = first_half.finals[group] + reset.finals[group] + second_half.finals[group]
                written = _written_records(table, finals)
                results += [leaf.tobytes() for name in _COMPARED_COLUMNS for leaf in written.leaves(name)]
                if diagnosis is not None:
                    diagnosis.inspect_rows(written)
            segments.append(_Segment(tails, copy.deepcopy(snapshots), results, first_half.problems))
            snapshots = {env: news.after(snapshots.get(env)) for env, news in enumerate(second_half.snapshots)}
        if diagnosis is not None:  # last, since this calls methods that the other plays don't
            for env in worker.envs:
                diagnosis.inspect_env(env, worker.agent_groups.groups)
    return segments


def _await_an_end(assignment: Assignment, n_steps: int, diagnosis: Diagnosis) -> None:
    """Play without a forced reset until an episode ends, and tell `diagnosis` if none does. It watches any turns."""
    with _random_worker(assignment) as worker, contextlib.ExitStack() as stack:
        for env in worker.envs:
            if descends_from(env, "AECEnv"):
                stack.enter_context(diagnosis.watching_turns(env))
        if all(getattr(getattr(env, "spec", None), "max_episode_steps", None) for env in worker.envs):
            return
        deadline = time.monotonic() + _MOST_SECONDS_TO_AN_END
        steps = 0
        while steps < n_steps or (steps < _MOST_STEPS_TO_AN_END and time.monotonic() < deadline):
            worker.attach([table.tail() for table in worker.tables])
            report = worker.run(Job(_STEPS_AT_ONCE))
            steps += _STEPS_AT_ONCE
            for table, finals in zip(worker.tables, report.finals, strict=True):
                diagnosis.inspect_rows(_written_records(table, finals))
            if any(ending.moves is not None for ending in report.endings):
                return
    diagnosis.note_endless(steps)


def _written_records(table: Table, finals: list[Final]) -> Table:
    """The table's closed rows and the final observations, as the one stream of a new table."""
    closed = table.records.reshape(-1, table.layout.width)[table["_state"] == CLOSED]
    final_records = [np.frombuffer(record, np.uint8)[None] for _, _, record in finals]
    return Table(table.layout, np.concatenate([closed, *final_records])[None], history=0)
