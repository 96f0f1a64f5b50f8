"""Finding out what about an environment would hurt training."""

import copy
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from rollick import checks
from rollick.envs.driver import DriverOptions
from rollick.envs.journal import EnvSnapshot
from rollick.envs.recorder import Final, Recorder
from rollick.envs.source import factories
from rollick.errors import EnvError
from rollick.experience.table import Table
from rollick.kernels.records import CLOSED
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.actors import RandomActor
from rollick.sampling.arguments import ACTION_LOG_LIMIT
from rollick.sampling.worker import Assignment, Job, Worker
from rollick.spaces.tree import path_name

_N_SEGMENTS = 4
_LARGEST_REWARD = 1e9
_COMPARED_COLUMNS = ("obs", "reward", "terminated", "truncated")

_Problems: TypeAlias = dict[Hashable, str]
"""A sentence for each problem, under a key that keeps it from being reported twice."""


@dataclass(frozen=True)
class Findings:
    """What `rollick.check` found out about an environment.

    Attributes:
        problems: A sentence for each. It is empty for a sound environment.
        exact_resume: Whether the environment came back exactly, and then went on as it had. None if it failed earlier.
        steps_per_second: With random actions, on one core. None if it failed earlier.
    """

    problems: list[str]
    exact_resume: bool | None
    steps_per_second: float | None

    def __str__(self) -> str:
        lines = [f"Problem: {problem}" for problem in self.problems] or ["No problem was found."]
        if self.exact_resume is not None:
            lines.append(f"Exact resume {'works' if self.exact_resume else 'does not work'}.")
        if self.steps_per_second is not None:
            lines.append(f"The environment makes {self.steps_per_second:,.0f} steps/s.")
        return "\n".join(lines)


class _Segment(NamedTuple):
    """A stretch of play that can be played again from its start.

    Attributes:
        tails: The rows that the streams went on from at its start.
        snapshots: The environments at its start. The first segment has none.
        results: The bytes of what the environments returned in it.
        seconds: The time that its steps took, without the acting.
        steps: The steps of all environments.
        restore_problems: Why environments couldn't be brought back to its start.
    """

    tails: list[Table]
    snapshots: dict[int, EnvSnapshot]
    results: list[bytes]
    seconds: float
    steps: int
    restore_problems: Sequence[str]


def check(env: Any, n_steps: int = 1000, seed: int = 0, *, fallback_action: Any = None) -> Findings:
    """Play an environment with random legal actions, and report what would hurt training.

    Args:
        env: An id, a factory or an instance. A factory gives the surest answer about resuming.
        n_steps: How many steps to play. They are played about three times over.
        seed: Decides the episodes and the actions.
        fallback_action: The action that becomes legal where a mask leaves none.
    """
    steps = math.ceil(checks.whole()("n_steps", n_steps) / _N_SEGMENTS)
    env_factories = factories(env, None)
    options = DriverOptions(checks.whole(0)("seed", seed), {}, fallback_action, ACTION_LOG_LIMIT)
    assignment = Assignment(env_factories, first=0, total=len(env_factories), options=options)
    problems: _Problems = {}
    try:
        first = _play(assignment, steps, _N_SEGMENTS, problems=problems)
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
    except EnvError as error:
        return Findings([*problems.values(), str(error)], exact_resume=None, steps_per_second=None)
    rate = sum(segment.steps for segment in second) / sum(segment.seconds for segment in second)
    return Findings(list(problems.values()), exact_resume="resume" not in problems, steps_per_second=rate)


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
    problems: _Problems | None = None,
) -> list[_Segment]:
    """Play segments of `steps` steps each in a new worker, from the seed or from where `start` began.

    If `problems` is given, the observations and rewards are inspected, and what is wrong is added to it.
    """
    worker = Worker(assignment)
    segments = []
    snapshots: dict[int, EnvSnapshot] = {}
    try:
        worker.set_actors(ActorSet([RandomActor()], [{}]))
        for _ in range(n_segments):
            tails = [table.tail() for table in (worker.tables if start is None else start.tails)]
            worker.attach([tail.copy() for tail in tails])
            if problems is not None:
                for recorder in worker.driver.recorders:
                    _inspect_types(recorder, problems)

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
                if problems is not None:
                    _inspect_limits(written, problems)
            segments.append(
                _Segment(
                    tails=tails,
                    snapshots=copy.deepcopy(snapshots),
                    results=results,
                    seconds=sum(half.seconds - half.acting_seconds for half in (first_half, second_half)),
                    steps=first_half.steps + reset.steps + second_half.steps,
                    restore_problems=first_half.problems,
                )
            )
            snapshots = {env: news.after(snapshots.get(env)) for env, news in enumerate(second_half.snapshots)}
    except BaseException as error:
        worker.close(after=error)
        raise
    worker.close()
    return segments


def _written_records(table: Table, finals: list[Final]) -> Table:
    """The table's closed rows and the final observations, as the one stream of a new table."""
    closed = table.records.reshape(-1, table.layout.width)[table["_state"] == CLOSED]
    final_records = [np.frombuffer(record, np.uint8)[None] for _, _, record in finals]
    return Table(table.layout, np.concatenate([closed, *final_records])[None], history=0)


def _inspect_types(recorder: Recorder, problems: _Problems) -> None:
    """Have the recorder check the types of observations as they come, since the table holds them converted."""
    observe = recorder.observe
    tree = recorder.spec.obs

    def inspecting(row: int, obs: Any, *rest: Any, **options: Any) -> None:
        observe(row, obs, *rest, **options)
        for leaf, part in zip(tree.leaves, tree.pick(obs, "obs"), strict=True):
            found = np.asarray(part).dtype
            if found != leaf.dtype and not (found.kind in "iub" and leaf.categories()):
                name = path_name("obs", leaf.path)
                problems[name, "type"] = (
                    f"{name} has the type {found}, but its space says {leaf.dtype}. It is converted."
                )

    recorder.observe = inspecting  # type: ignore[method-assign]


def _inspect_limits(table: Table, problems: _Problems) -> None:
    """Look for rewards that are too large, and for observations outside their space's limits."""
    largest = abs(table["reward"]).max(initial=0)
    if largest > _LARGEST_REWARD:
        problems["reward"] = f"A reward has the size {largest:.3g}, which is too large to learn from. Scale it."
    for leaf, values in zip(table.layout.spec.obs.leaves, table.leaves("obs"), strict=True):
        if not isinstance(leaf.space, spaces.Box):
            continue
        outside = np.argwhere((values < leaf.space.low) | (values > leaf.space.high))
        if len(outside):
            row, *element = outside[0].tolist()
            name = path_name("obs", leaf.path)
            at = tuple(element)
            problems[name, "limits"] = (
                f"{name} holds {values[row][at]} at {element}, outside its space's bounds of "
                f"{leaf.space.low[at]} to {leaf.space.high[at]}."
            )
