"""A whole run between two rounds, as the content of a file, and back."""

import contextlib
import copy
import hashlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from rollick.envs.journal import EnvSnapshot
from rollick.errors import CheckpointError, ConfigError
from rollick.experience.layout import Layout
from rollick.experience.rollout import Episode
from rollick.experience.table import Table
from rollick.experience.views import history_for
from rollick.files.codec import describe
from rollick.kernels import records
from rollick.kernels.acting import EPSILON
from rollick.persistence import agents as saving
from rollick.persistence.agents import CODEC
from rollick.spaces.tree import Array
from rollick.training.callbacks import Callback
from rollick.training.loop import Run

if TYPE_CHECKING:
    from rollick.training.model import Model


class Checkpoint(NamedTuple):
    """JSON, and the arrays that it refers to. A replay buffer's are not copies, so they hold until the next update."""

    content: dict[str, Any]
    arrays: list[Array]

    def part(self, name: str) -> Any:
        return CODEC.decode(self.content[name], self.arrays)


class Origin:
    """Where a run starts: at a snapshot, or else anew. A `Folder` finds its own, and also keeps the run.

    Attributes:
        newest: The snapshot, until it has been restored.
    """

    def __init__(self, newest: Checkpoint | None = None) -> None:
        self.newest = newest
        self.sampler_seed: int | None = None if newest is None else newest.content["seeds"]["sampler"]

    def held(self) -> contextlib.AbstractContextManager[None]:
        """The context of the whole run."""
        return contextlib.nullcontext()

    def plan(self, model: "Model", first: int, steps: int) -> int:
        """The step at which the run is to end."""
        return first + steps

    def resume(self, run: Run) -> None:
        snapshot, self.newest = self.newest, None
        if snapshot is not None:
            restore(run, snapshot)

    def conclude(self, run: Run) -> None:
        """The run has ended without an error."""


def _curve(schedule: Any) -> str:
    """A schedule is known by its values."""
    values = np.array([schedule(left / 100) for left in range(100, 0, -1)], np.float64)
    return (
        f"a schedule from {values[0]:g} to {values[-1]:g} (digest {hashlib.sha256(values.tobytes()).hexdigest()[:8]})"
    )


def _term(name: str, learner: int) -> str:
    return f"{name} of learner {learner}" if learner else name


def terms_of(run: Run) -> dict[str, Any]:
    """What makes two runs the same run, under the names that an error gives them."""
    sampler, env = run.sampler, run.model._env
    terms: dict[str, Any] = {"the environment": env if isinstance(env, str) else None, "n_envs": sampler.n_envs}
    terms |= {"the players": run.players_of_run.names}
    terms |= {"the masked agents": [agent for agent, spec in sampler.agent_groups.specs.items() if spec.masked]}
    for index, (model, _) in enumerate(run.players_of_run.learners):
        own = saving.identity(model)
        own.setdefault("subclass", None)
        for name, value in own.pop("settings").items():
            if name not in (*model._settings.placement, "n_envs"):
                is_schedule = callable(value) and name != "bound"
                own[name] = _curve(value) if is_schedule else value
        terms |= {_term(name, index): value for name, value in own.items()}
    return terms


def capture(run: Run, terms: Mapping[str, Any] | None = None) -> Checkpoint:
    """`terms` are those that the run began with, since callbacks may change settings."""
    arrays: list[Array] = []
    latest = terms_of(run)
    tables, snapshots = run.sampler.snapshot() if run.feed is None else run.feed.snapshot()
    streams = [{name: table.leaves(name) for name in table.layout.columns} for table in tables]
    content: dict[str, Any] = {
        "learners": [saving.encode(model, arrays) for model, _ in run.players_of_run.learners],
        "terms": CODEC.encode(terms or latest, arrays, lenient=True),
        "latest_terms": CODEC.encode(latest, arrays, lenient=True),
        "seeds": {
            "sampler": run.sampler.seed,
            "learners": [model._settings.seed for model, _ in run.players_of_run.learners],
        },
        "torch": _torch_setting(run),
        "streams": CODEC.encode(streams, arrays),
        "environments": CODEC.encode([snapshots[env]._asdict() for env in sorted(snapshots)], arrays),
        "training": CODEC.encode([training_state(model) for model, _ in run.players_of_run.learners], arrays),
        "loop": CODEC.encode(
            {name: getattr(run, name) for name in _COUNTS} | {"returns": {k: list(v) for k, v in run.returns.items()}},
            arrays,
        ),
        "callbacks": [],
    }
    for keeper in _keepers(run):
        try:
            content["callbacks"].append([_name(keeper), CODEC.encode(copy.deepcopy(keeper.state_dict()), arrays)])
        except TypeError as error:
            raise CheckpointError(f"The state_dict of {describe(keeper)} can't be stored: {error}.") from error
    return Checkpoint(content, arrays)


def restore(run: Run, snapshot: Checkpoint, source: object = "The checkpoint") -> None:
    """Put a run that has not started where the snapshot's was. `source` names the snapshot in errors."""
    with _fitting(source):
        for (model, _), seed in zip(run.players_of_run.learners, snapshot.content["seeds"]["learners"], strict=False):
            if model._seed_was_drawn:
                model._reseed(seed)
        began, learners = snapshot.part("terms"), CODEC.decode(snapshot.content["learners"], snapshot.arrays)
        _require_same(run, began, snapshot.part("latest_terms"), learners, source)
        tables = _tables(run, snapshot.part("streams"))
        snapshots = [EnvSnapshot(**stored) for stored in snapshot.part("environments")]
        if len(snapshots) != run.sampler.n_factories:
            raise ValueError(f"it has {len(snapshots)} environments or batches, not {run.sampler.n_factories}")
        for (model, _), saved, training in zip(
            run.players_of_run.learners, learners, snapshot.part("training"), strict=True
        ):
            for name, value in saved["identity"]["settings"].items():
                changeable = model._settings.fields()[name].metadata["live"] and name not in model._settings.placement
                if changeable and not any(saving.missing_in(value, name)):
                    setattr(model._settings, name, value)
            model._restore(saved["state"])
            restore_training(model, training)
        loop = snapshot.part("loop")
        for name in _COUNTS:
            setattr(run, name, int(loop[name]))
        for agent, returns in loop["returns"].items():
            run.returns[agent].extend(returns)
        states, workers = snapshot.part("callbacks"), snapshot.content["torch"]
    run.sampler.restore(tables, dict(enumerate(snapshots)))
    run.restored = True
    if workers != _torch_setting(run):
        before, now = (
            f"the torch engine with {own}" if own else "the fused engine" for own in (workers, _torch_setting(run))
        )
        warnings.warn(f"This resume isn't exact: it ran on {before}, and now on {now}.", stacklevel=2)
    keepers = _keepers(run)
    for name, state in states:
        keeper = next((keeper for keeper in keepers if _name(keeper) == name), None)
        if keeper is not None:
            keepers.remove(keeper)
            with _fitting(f"{source}, in the state of {name},"):
                keeper.load_state_dict(state)
        elif state:
            warnings.warn(f"{source} holds the state of a {name}, and this run has none to take it.", stacklevel=2)


def undo(run: Run, snapshot: Checkpoint) -> None:
    """Take the learners back from the middle of an update to what they had learnt at the snapshot."""
    for (model, _), saved in zip(run.players_of_run.learners, snapshot.part("learners"), strict=True):
        model._restore(saved["state"])


_METHODS = ("state_dict", "load_state_dict")
_COUNTS = ("rounds", "episodes", "logged")


@contextlib.contextmanager
def _fitting(source: object) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{source} doesn't fit this run: {type(error).__name__}: {error}") from error


def _keepers(run: Run) -> list[Any]:
    """The callbacks and the hook that have a state."""
    keepers = []
    for keeper in (*run.callbacks, run.players_of_run.bound()):
        gives, takes = (getattr(type(keeper), name, None) not in (None, getattr(Callback, name)) for name in _METHODS)
        if gives != takes:
            raise ConfigError(f"{describe(keeper)} has only one of {' and '.join(_METHODS)}. A resume needs both.")
        keepers += [keeper] * gives
    return keepers


def _name(keeper: Any) -> str:
    return describe(getattr(keeper, "theirs", keeper))  # SB3's callbacks are inside an adapter


def _torch_setting(run: Run) -> str | None:
    """What decides the last bits on the torch engine, apart from the settings."""
    sampler = run.sampler
    if all(actor.batch_invariant for actor in run.players_of_run.actors):
        return None
    batches = "central batches" if sampler.acts_centrally else f"{sampler.n_workers} {sampler.backend} workers"
    return f"{batches} and {torch.get_num_threads()} threads on {run.model.device.type}"


def _comparable(value: Any) -> Any:
    return CODEC.fingerprint(value, lenient=True)


def _require_same(
    run: Run, began: Mapping[str, Any], latest: Mapping[str, Any], learners: list[Any], source: object
) -> None:
    # The model that was interrupted has the settings as callbacks left them, and a new one as they began.
    terms = terms_of(run)
    for index, saved in enumerate(learners):
        for name, value in saved["identity"]["settings"].items():
            key = _term(name, index)
            was_changed = key in latest and _comparable(latest[key]) != _comparable(began[key])
            if (
                was_changed
                and any(saving.missing_in(value, name))
                and _comparable(terms[key]) != _comparable(latest[key])
            ):
                raise CheckpointError(
                    f"In {source}, {key} had been set to a function, and files hold no code. Pass it as {name}=..."
                )
    differences = [
        f"{name} was {began[name]!r:.200} and is now {value!r:.200}"
        for name, value in terms.items()
        if name in began
        and not (name == "the environment" and None in (value, began[name]))
        and _comparable(value) not in (_comparable(began[name]), _comparable(latest.get(name, began[name])))
    ]
    if differences:
        raise CheckpointError(
            f"{source} is of another run: {'; '.join(differences)}. Use the same settings, or another checkpoint_dir."
        )


def _tables(run: Run, stored: list[dict[str, list[Array]]]) -> list[Table]:
    assert run.sampler.storage is not None
    tables = []
    for present, columns in zip(run.sampler.storage.tables, stored, strict=True):
        streams = len(present.records)
        history = len(columns["t"][0]) // streams - 1
        if history < max(history_for(actor.views.values()) for actor in run.players_of_run.actors):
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


def training_state(model: Any) -> dict[str, Any]:
    """What a run needs of a learner, and a saved agent doesn't."""
    state = {"recent": list(map(tuple, model._recent)), "pool": model._pool and model._pool.state()}
    state["epsilon"] = [float(model.policy.action_head.acting_state[EPSILON]), float(model.policy.runner.epsilon)]
    state["frozen"] = [name for name, parameter in model.policy.named_parameters() if not parameter.requires_grad]
    if model.uses_replay:
        state |= {"replay": model.replay_buffer.state_dict(), "credit": model._credit}
    return state


def restore_training(model: Any, state: Mapping[str, Any]) -> None:
    model._recent.clear()
    model._recent.extend(Episode(*fields) for fields in state["recent"])
    model.policy.action_head.acting_state[EPSILON], model.policy.runner.epsilon = state["epsilon"]
    for name, parameter in model.policy.named_parameters():
        parameter.requires_grad_(name not in state["frozen"])
    model.policy.take_in_edits()
    if model._pool is not None:
        model._pool.restore(state["pool"])
    if model.uses_replay:
        buffer, replay, model._credit = model.replay_buffer, state["replay"], float(state["credit"])
        if replay is None:
            buffer.reset()
            return
        columns = {name: model.policy.action_head.columns[name] for name in replay["extras"]}
        buffer.restore(replay, Layout(replace(model.policy.space_spec, masked=replay["masked"]), columns))
        closed = np.flatnonzero(buffer.table["_state"] == records.CLOSED)
        _require_sound(buffer.table, closed[:0], closed)
