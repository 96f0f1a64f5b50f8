"""A whole run between two rounds, as the content of a file, and back."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rollick.envs.journal import Memory
from rollick.errors import CheckpointError
from rollick.experience.layout import Layout
from rollick.experience.rollout import Episode
from rollick.experience.table import Table
from rollick.experience.views import history_for
from rollick.files.codec import describe
from rollick.kernels import records
from rollick.spaces.tree import Array
from rollick.training import saving
from rollick.training.loop import Run
from rollick.training.saving import CODEC

if TYPE_CHECKING:
    from rollick.training.agent import Agent


class Snapshot(NamedTuple):
    """JSON, and the arrays that it refers to. A replay buffer's are not copies, so they hold until the next update."""

    content: dict[str, Any]
    arrays: list[Array]

    def part(self, name: str) -> Any:
        return CODEC.decode(self.content[name], self.arrays)


def terms_of(run: Run) -> dict[str, Any]:
    """What makes two runs the same run, under the names that an error gives them."""
    sampler, env = run.sampler, run.model._env
    terms: dict[str, Any] = {"the environment": env if isinstance(env, str) else None, "n_envs": sampler.n_envs}
    terms |= {"the players": run.roster.names}
    terms |= {"the masked agents": [agent for agent, spec in sampler._cast.specs.items() if spec.masked]}
    for index, (model, _) in enumerate(run.roster.learners):
        own = saving.identity(model)
        for name, value in own.pop("settings").items():
            if name not in (*model._settings.placement, "n_envs"):
                is_schedule = callable(value) and name != "bound"
                own[name] = {share: float(value(share)) for share in (1.0, 0.5, 0.01)} if is_schedule else value
        terms |= {f"{name} of learner {index}" if index else name: value for name, value in own.items()}
    return terms


def capture(run: Run, terms: Mapping[str, Any] | None = None) -> Snapshot:
    """`terms` are those that the run began with, since callbacks may change settings."""
    arrays: list[Array] = []
    tables, memories = run.sampler._whereabouts() if run.feed is None else run.feed.whereabouts()
    streams = [{name: table.leaves(name) for name in table.layout.columns} for table in tables]
    content: dict[str, Any] = {
        "learners": [saving.encode(model, arrays) for model, _ in run.roster.learners],
        "terms": CODEC.encode(terms or terms_of(run), arrays, lenient=True),
        "seeds": {"sampler": run.sampler.seed, "learners": [model._settings.seed for model, _ in run.roster.learners]},
        "sampler": {"workers": _workers(run)},
        "streams": CODEC.encode(streams, arrays),
        "environments": CODEC.encode([memories[env]._asdict() for env in sorted(memories)], arrays),
        "training": CODEC.encode([_training_state(model) for model, _ in run.roster.learners], arrays),
        "loop": CODEC.encode(
            {name: getattr(run, name) for name in _COUNTS} | {"returns": {k: list(v) for k, v in run.returns.items()}},
            arrays,
        ),
        "callbacks": [],
    }
    for keeper in _keepers(run):
        try:
            if state := copy.deepcopy(keeper.state_dict()):
                content["callbacks"].append([describe(keeper), CODEC.encode(state, arrays)])
        except TypeError as error:
            raise CheckpointError(f"The state_dict of {describe(keeper)} can't be stored: {error}.") from error
    return Snapshot(content, arrays)


def restore(run: Run, snapshot: Snapshot, source: object = "The checkpoint") -> None:
    """Put a run that has not started where the snapshot's was. `source` names the snapshot in errors."""
    with _fitting(source):
        began, learners = snapshot.part("terms"), CODEC.decode(snapshot.content["learners"], snapshot.arrays)
        _require_same(run, began, learners, source)
        tables = _tables(run, snapshot.part("streams"))
        memories = [Memory(**stored) for stored in snapshot.part("environments")]
        if len(memories) != run.sampler._whole.total:
            raise ValueError(f"it has {len(memories)} environments or batches, not {run.sampler._whole.total}")
        for (model, _), saved, training in zip(run.roster.learners, learners, snapshot.part("training"), strict=True):
            for name, value in saved["identity"]["settings"].items():
                changeable = model._settings.fields()[name].metadata["live"] and name not in model._settings.placement
                if changeable and not any(saving.missing_in(value, name)):
                    setattr(model._settings, name, value)
            model._restore(saved["state"])
            _restore_training(model, training)
        loop = snapshot.part("loop")
        for name in _COUNTS:
            setattr(run, name, int(loop[name]))
        for agent, returns in loop["returns"].items():
            run.returns[agent].extend(returns)
        states, workers = snapshot.part("callbacks"), snapshot.content["sampler"]["workers"]
    run.sampler._go_back(tables, dict(enumerate(memories)))
    if workers != _workers(run):
        warnings.warn(
            f"This resume isn't exact: the torch engine acted on {workers}, and now on {_workers(run)}.", stacklevel=2
        )
    keepers = _keepers(run)
    for name, state in states:
        keeper = next((keeper for keeper in keepers if describe(keeper) == name), None)
        if keeper is None:
            warnings.warn(f"{source} holds the state of a {name}, and this run has none to take it.", stacklevel=2)
        else:
            keepers.remove(keeper)
            keeper.load_state_dict(state)


def adopt_seeds(snapshot: Snapshot, learners: list["Agent"]) -> None:
    """A model that drew its own seed takes the run's."""
    for model, seed in zip(learners, snapshot.content["seeds"]["learners"], strict=False):
        if model._seed_was_drawn:
            model._reseed(seed)


_COUNTS = ("rounds", "episodes", "logged")


@contextlib.contextmanager
def _fitting(source: object) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{source} doesn't fit this run: {type(error).__name__}: {error}") from error


def _keepers(run: Run) -> list[Any]:
    return [keeper for keeper in (*run.callbacks, run.roster.bound()) if hasattr(keeper, "state_dict")]


def _workers(run: Run) -> str | None:
    """Where the batches are formed, if that can change the bits of an action."""
    sampler = run.sampler
    if all(actor.batch_invariant for actor in run.roster.actors):
        return None
    return "central batches" if sampler._central is not None else f"{sampler.n_workers} {sampler.backend} workers"


def _comparable(value: Any) -> Any:
    arrays: list[Array] = []
    return CODEC.encode(value, arrays, lenient=True), [array.tobytes() for array in arrays]


def _require_same(run: Run, began: Mapping[str, Any], learners: list[Any], source: object) -> None:
    # The model that was interrupted has the settings as callbacks left them, and a new one as they began.
    latest = {
        f"{name} of learner {index}" if index else name: value
        for index, saved in enumerate(learners)
        for name, value in saved["identity"]["settings"].items()
    }
    differences = [
        f"{name} was {began[name]!r:.200} and is now {value!r:.200}"
        for name, value in terms_of(run).items()
        if name in began
        and not (name == "the environment" and None in (value, began[name]))
        and _comparable(value) not in (_comparable(began[name]), _comparable(latest.get(name, began[name])))
    ]
    if differences:
        raise CheckpointError(
            f"{source} is of another run: {'; '.join(differences)}. Use the same settings, or another checkpoint_dir."
        )


def _tables(run: Run, stored: list[dict[str, list[Array]]]) -> list[Table]:
    assert run.sampler._storage is not None
    tables = []
    for present, columns in zip(run.sampler._storage.tables, stored, strict=True):
        streams = len(present.records)
        history = len(columns["t"][0]) // streams - 1
        if history < max(history_for(actor.views.values()) for actor in run.roster.actors):
            raise ValueError(f"it holds only {history} earlier steps of each stream")
        table = Table.empty(present.layout, streams, history + 1, history)
        for name in table.layout.columns.keys() & columns.keys():
            for leaf, values in zip(table.leaves(name), columns[name], strict=True):
                np.copyto(leaf, values.reshape(leaf.shape), casting="safe")
        table["_final"][:] = -1
        rows = table.waiting_rows()
        _require_sound(
            table, rows[table["_state"][rows] == records.WAITING], rows[table["_state"][rows] == records.OPEN]
        )
        tables.append(table)
    return tables


def _require_sound(table: Table, observed: Array, acted: Array) -> None:
    """Kernels trust their rows."""
    for rows, rules in ((observed, table.layout.checks), (acted, table.layout.action_checks)):
        if records.first_unsound(table.records, rows, rules) != records.SOUND:
            raise ValueError("a stored row is outside its space")


def _training_state(model: Any) -> dict[str, Any]:
    """What a run needs of a learner, and a saved agent doesn't."""
    state = {"recent": list(map(tuple, model._recent)), "pool": model._pool and model._pool.state()}
    if hasattr(model, "replay_buffer"):
        state |= {"replay": model.replay_buffer._state(), "credit": model._credit}
    return state


def _restore_training(model: Any, state: Mapping[str, Any]) -> None:
    model._recent.clear()
    model._recent.extend(Episode(*fields) for fields in state["recent"])
    if model._pool is not None:
        model._pool.restore(state["pool"])
    if hasattr(model, "replay_buffer"):
        buffer, replay, model._credit = model.replay_buffer, state["replay"], float(state["credit"])
        if replay is None:
            buffer.reset()
            return
        columns = {name: model.policy.conduct.columns[name] for name in replay["extras"]}
        buffer._restore(replay, Layout(replace(model.policy.spec, masked=replay["masked"]), columns))
        closed = np.flatnonzero(buffer._table["_state"] == records.CLOSED)
        _require_sound(buffer._table, closed[:0], closed)
