"""A function as a teacher: playing it, and asking it about the states that the learner reaches (Ross et al., 2011)."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollick.envs.source import fixes_count
from rollick.errors import BadValueError, ConfigError
from rollick.experience.log_episodes import closed_rows, rows_from_table
from rollick.experience.log_table import illegal_choices
from rollick.experience.logged_rows import LoggedRows
from rollick.experience.table import Table
from rollick.experience.views import View
from rollick.sampling.actor_set import require_fit
from rollick.sampling.actors import Acting, Actor
from rollick.sampling.bounds import Steps
from rollick.sampling.sampler import Sampler
from rollick.seeding import Purpose, derive
from rollick.spaces.actions import ActionSpec
from rollick.spaces.tree import Array, numeric, path_name
from rollick.training.parts import ModelParts


class Lesson(NamedTuple):
    """Rows with the teacher's action for each, which needn't be the one that was taken.

    Attributes:
        teachers_actions: The leaves of the action space, `[rows, ...]`.
        mean_return: That of the episodes that ended in the rows, or None if none did.
    """

    rows: LoggedRows
    teachers_actions: list[Array]
    mean_return: float | None


class Teacher(Actor):
    """A user's function from one observation to an action. It is shown each episode's observations in their order.

    A function with a `reset` method has a state: that is called before each episode, and where several streams are
    played at once, each but the first gets a copy.
    """

    on_cpu = False  # so that it runs in this process, and needn't be pickled

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._has_state = callable(getattr(function, "reset", None))
        self._by_stream: dict[int, Any] = {}

    def attach(self, table: Table, views: Mapping[str, View], written: set[str]) -> Acting:
        def act(rows: Array) -> None:
            for column, values in zip(table.leaves("action"), self.answers(table, rows), strict=True):
                column[rows] = values
            table["policy_version"][rows] = 0

        return act

    def answers(self, table: Table, rows: Array) -> list[Array]:
        """The leaves of the teacher's actions for these rows, within the space's limits. Illegal ones are an error."""
        spec = table.layout.spec
        actions = []
        for row in rows.tolist():
            obs = spec.obs.nest([leaf[row].copy() for leaf in table.leaves("obs")])
            try:
                answer = self._function_for(table, row)(obs)
            except Exception as error:
                error.add_note(f"The teacher takes one observation, and was given {obs!r:.300}.")
                raise
            try:
                actions.append(_action_leaves(spec.action, answer))
            except BadValueError as error:
                raise _bad_answer(table, row, str(error)) from None
        leaves = spec.action.clip([np.stack(values) for values in zip(*actions, strict=True)])
        if spec.masked:
            for index, finding in illegal_choices(spec.action, leaves, table["mask"][rows]):
                raise _bad_answer(table, int(rows[index]), finding)
        return leaves

    def _function_for(self, table: Table, row: int) -> Callable[[Any], Any]:
        if not self._has_state:
            return self._function
        key = int(table["_key"][row])
        if key not in self._by_stream:
            self._by_stream[key] = copy.deepcopy(self._function) if self._by_stream else self._function
        function: Any = self._by_stream[key]
        if table["t"][row] == 0:
            function.reset()
        return function  # type: ignore[no-any-return]


def _action_leaves(spec: ActionSpec, answer: object) -> list[Array]:
    """One action as the leaves of its space. A single number will do for a Box of one."""
    if isinstance(answer, tuple) and len(answer) == 2 and answer[1] is None:
        raise BadValueError("it is the pair that predict returns. Take its first item")
    leaves = []
    for leaf, part in zip(spec.tree.leaves, spec.tree.pick(answer, "action"), strict=True):
        name = path_name("action", leaf.path)
        values = numeric(part, name)
        if not np.isfinite(values).all():
            raise BadValueError(f"{name} holds {values[~np.isfinite(values)].flat[0]}")
        values = leaf.coerce(values.reshape(leaf.shape) if values.size == leaf.size == 1 else values, "action")
        for (start, n_options), value in zip(leaf.categories(), values.flat, strict=False):
            if not start <= value < start + n_options:
                raise BadValueError(f"{name} holds {value}, which is outside {leaf.space}")
        leaves.append(values.astype(leaf.dtype))
    return leaves


def _bad_answer(table: Table, row: int, finding: str) -> ConfigError:
    obs = table.layout.spec.obs.nest([leaf[row] for leaf in table.leaves("obs")])
    when = f"step {table['t'][row]} of episode {table['episode'][row]}"
    return ConfigError(f"In the teacher's answer at {when}, {finding}. The observation was {obs!r:.300}.")


@contextlib.contextmanager
def sampler_for_teacher(parts: ModelParts) -> Iterator[Sampler]:
    """A sampler of the model's environment whose episodes are fresh, with only one environment if that can be had.

    A teacher may keep a state without saying so, and several environments at once would mix that up.
    """
    environments = parts.environments
    if environments.env is None:
        raise ConfigError("A function as the teacher has to be played, but the model has no environment. Call set_env.")
    own = environments.open_sampler()
    require_fit(parts.learner.policy.space_spec, own.agent_groups, range(len(own.agent_groups.agents)))
    if own.n_envs == 1 or fixes_count(environments.env) or environments.scripts_envs is not None:
        own.reset()
        yield own
        own.reset()
        own.note_idle()
        return
    seed = derive(parts.learner.seed, Purpose.PRETRAINING, parts.progress.num_updates)
    arguments = parts.settings.for_sampler()
    arguments["n_workers"] = None
    with Sampler(environments.env, 1, seed=seed, **arguments) as single:
        yield single


def play(sampler: Sampler, actor: Actor, teacher: Teacher, n_steps: int) -> Lesson:
    """At least so many steps by `actor`, which may be the teacher itself, with the teacher's action for each row."""
    rollout = sampler.collect(actor, Steps(-(-n_steps // sampler.n_envs)))
    table = rollout.tables[0]
    rows = closed_rows(table)
    if not len(rows):
        raise ConfigError(f"A round of {n_steps} steps gave no whole row. Raise n_steps.")
    logged = rows_from_table(table, rows)
    if actor is teacher:
        actions = table.layout.spec.action.tree.pick(logged.action, "action")
    else:
        actions = teacher.answers(table, rows)
    returns = [episode.reward for episode in rollout.episodes]
    return Lesson(logged, actions, float(np.mean(returns)) if returns else None)
