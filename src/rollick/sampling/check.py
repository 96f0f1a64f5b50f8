"""Finding out what about an environment would hurt training."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollick import checks
from rollick.envs.driver import Options
from rollick.envs.journal import EnvSnapshot
from rollick.envs.recorder import Recorder
from rollick.envs.source import factories
from rollick.errors import EnvError
from rollick.experience.table import Table
from rollick.kernels.records import CLOSED
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.actors import RandomActor
from rollick.sampling.sampler import ACTION_LOG_LIMIT
from rollick.sampling.worker import Assignment, Job, Worker
from rollick.spaces.tree import path_name

_LEGS = 4
_LARGEST_REWARD = 1e9


@dataclass(frozen=True)
class Findings:
    """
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


class _Leg(NamedTuple):
    """Some steps: where they began, and what they wrote."""

    tails: list[Table]
    snapshots: dict[int, EnvSnapshot]
    rows: list[bytes]
    seconds: float
    steps: int
    problems: list[str]


def check(env: Any, n_steps: int = 1000, seed: int = 0, *, fallback_action: Any = None) -> Findings:
    """Play an environment with random legal actions, and report what would hurt training.

    Args:
        env: An id, a factory or an instance. A factory gives the surest answer about resuming.
        n_steps: How many steps to play. They are played about three times over.
        seed: Decides the episodes and the actions.
        fallback_action: The action that becomes legal where a mask leaves none.
    """
    steps = -(-checks.whole()("n_steps", n_steps) // _LEGS)
    made = factories(env, None)
    assignment = Assignment(
        made, 0, len(made), Options(checks.whole(0)("seed", seed), {}, fallback_action, ACTION_LOG_LIMIT)
    )
    problems: dict[Any, str] = {}
    try:
        first = _play(assignment, steps, _LEGS, problems=problems)
        second = _play(assignment, steps, _LEGS)
        if [leg.rows for leg in first] != [leg.rows for leg in second]:
            problems["seed"] = (
                "The same seed and actions gave other results, so runs can't be repeated. Call "
                "super().reset(seed=seed), and draw randomness only from self.np_random."
            )
        for leg in first[1:]:
            (again,) = _play(assignment, steps, 1, start=leg)
            if again.problems or again.rows != leg.rows:
                cause = (
                    again.problems[0]
                    if again.problems
                    else "state that outlasts an episode, which a resume can't notice"
                )
                problems["resume"] = (
                    f"A resume isn't exact, because of {cause}. Offer get_state() and set_state(state)."
                )
    except EnvError as error:
        return Findings([*problems.values(), str(error)], None, None)
    rate = sum(leg.steps for leg in second) / sum(leg.seconds for leg in second)
    return Findings(list(problems.values()), "resume" not in problems, rate)


def _play(
    assignment: Assignment, steps: int, n_legs: int, start: _Leg | None = None, problems: dict[Any, str] | None = None
) -> list[_Leg]:
    worker, legs, snapshots = Worker(assignment), [], dict[int, EnvSnapshot]()
    try:
        worker.set_actors(ActorSet([RandomActor()], [{}]))
        for _ in range(n_legs):
            tails = [table.tail() for table in (worker.tables if start is None else start.tails)]
            worker.attach([tail.copy() for tail in tails])
            for recorder in worker.driver.recorders if problems is not None else ():
                _inspect_types(recorder, problems)
            # The reset makes sure that a later leg starts in an episode that no seed began, however long episodes are.
            jobs = (
                Job(steps // 2, restore=start and start.snapshots),
                Job(reset=True),
                Job(steps - steps // 2, remember=True),
            )
            reports, rows = [worker.run(job) for job in jobs], []
            for group, table in enumerate(worker.tables):
                finals = [final for report in reports for final in report.finals[group]]
                stored = table.records.reshape(-1, table.layout.width)[table["_state"] == CLOSED]
                written = np.concatenate([stored, *(np.frombuffer(final, np.uint8)[None] for _, _, final in finals)])
                whole = Table(table.layout, written[None], 0)
                names = ("obs", "reward", "terminated", "truncated")
                rows += [leaf.tobytes() for name in names for leaf in whole.leaves(name)]
                if problems is not None:
                    _inspect_bounds(whole, problems)
            seconds = sum(report.seconds - report.acting_seconds for report in reports[::2])
            legs.append(
                _Leg(tails, copy.deepcopy(snapshots), rows, seconds, sum(r.steps for r in reports), reports[0].problems)
            )
            snapshots = {env: snapshot.after(snapshots.get(env)) for env, snapshot in enumerate(reports[-1].snapshots)}
    except BaseException as error:
        worker.close(after=error)
        raise
    worker.close()
    return legs


def _inspect_types(recorder: Recorder, problems: Any) -> None:
    """Look at observations as they come, since the table holds them converted."""
    observe, tree = recorder.observe, recorder.spec.obs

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


def _inspect_bounds(table: Table, problems: dict[Any, str]) -> None:
    if (largest := abs(table["reward"]).max(initial=0)) > _LARGEST_REWARD:
        problems["reward"] = f"A reward has the size {largest:.3g}, which is too large to learn from. Scale it."
    for leaf, values in zip(table.layout.spec.obs.leaves, table.leaves("obs"), strict=True):
        if isinstance(leaf.space, spaces.Box):
            for row, *element in np.argwhere((values < leaf.space.low) | (values > leaf.space.high))[:1].tolist():
                name, at = path_name("obs", leaf.path), tuple(element)
                problems[name, "bounds"] = (
                    f"{name} holds {values[row][at]} at {element}, outside its space's bounds of "
                    f"{leaf.space.low[at]} to {leaf.space.high[at]}."
                )
