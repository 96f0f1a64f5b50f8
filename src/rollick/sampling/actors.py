"""Actors: whatever chooses the actions, in the form that a worker runs."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from rollick import checks
from rollick.envs.recorder import write_column
from rollick.errors import BadValueError, ConfigError
from rollick.experience.layout import Column
from rollick.experience.table import Table
from rollick.experience.views import ActingBatch, View, acting_readers
from rollick.kernels.acting import ActingProgram
from rollick.kernels.records import SOUND, first_unsound
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array

Acting = Callable[[Array], int | None]
"""A function that writes an action, and whatever goes with it, into each of the given waiting rows.

A policy's returns SOUND, or else the index of a row for which the outputs aren't finite.
"""
NOT_FINITE = "the action is NaN or infinite, because the policy's outputs are"


class BadActionError(BadValueError):
    """An actor wrote an action that the environment can't be given, into the table's row number `row`."""

    def __init__(self, row: int, message: str | None) -> None:
        super().__init__(message)
        self.row = row


class Actor(ABC):
    """Whatever chooses actions in a sampler: a policy, a user's function, or chance.

    Attributes:
        spec: The spaces that the actor was made for, if it was made for any.
        columns: The columns that the actor is known to write, besides the action.
        views: The views that the actor reads, besides the sampler's.
        batch_invariant: Whether a row's action has the same bits in every batch.
        on_cpu: False for a policy on an accelerator, which by default acts centrally.
        changes_only_in_arrays: Whether the actor stays as it is, but for the contents of contiguous arrays.
    """

    spec: Spec | None = None
    columns: Mapping[str, Column] = {}
    views: Mapping[str, View] = {}
    batch_invariant = True
    on_cpu = True
    changes_only_in_arrays = False

    @abstractmethod
    def attach(self, table: Table, views: Mapping[str, View], written: set[str]) -> Acting:
        """Return the function that acts on `table`, for as long as the table keeps its records.

        That function adds to `written` the names of the columns that it writes and that aren't among `columns`.
        """

    def link(self, table: Table) -> tuple[ActingProgram, object] | None:
        """A new copy of the program that acts on `table`, and the owner of its memory. None if the actor is none."""
        return None

    @property
    def current(self) -> "Actor":
        """The actor that does the work at present. Only a `LiveActor` has another do it."""
        return self


class FunctionActor(Actor):
    """A user's function from an `ActingBatch` to actions, or to a mapping with "action" and further columns."""

    def __init__(self, function: Callable[[ActingBatch], Any]) -> None:
        self.function = function
        self._warned = False

    def attach(self, table: Table, views: Mapping[str, View], written: set[str]) -> Acting:
        readers = acting_readers(table.layout, views)
        action_tree = table.layout.spec.action.tree
        action_keys: Collection[str] = action_tree.template if isinstance(action_tree.template, dict) else ()

        def act(rows: Array) -> None:
            action = self.function(ActingBatch(table, rows.copy(), readers))
            extras = {}
            if isinstance(action, Mapping) and "action" in action:
                # A Dict action may itself have a part named "action".
                inner = action["action"]
                if "action" not in action_keys or (isinstance(inner, Mapping) and set(inner) == set(action_keys)):
                    extras = dict(action)
                    action = extras.pop("action")
            try:
                if isinstance(action, Mapping) and not set(action) <= set(action_keys):
                    raise BadValueError(f"it has the keys {list(action)}, and none is 'action'")
                arrays = action_tree.split(action, "action", rows.shape)
                for column, array in zip(table.leaves("action"), arrays, strict=True):
                    column[rows] = array
                if written and written != {"action", *extras}:
                    raise BadValueError(f"it has the columns {sorted(extras)}, unlike an earlier one")
                written.update(["action", *extras])
                for name, value in extras.items():
                    write_column(table, name, rows, value, rows.shape)
            except BadValueError as error:
                raise ConfigError(f"The actor's answer for a batch of {len(rows)} doesn't fit: {error}.") from None
            table["policy_version"][rows] = getattr(self.function, "version", 0)
            _require_sound_actions(table, rows)
            if table.layout.spec.masked and not self._warned and not _are_legal(table, rows):
                self._warned = True
                warnings.warn("A function chose an action that batch['mask'] rules out.", stacklevel=1)

        return act


def _are_legal(table: Table, rows: Array) -> bool:
    """Whether the masks of the rows allow every choice of their actions."""
    first_option = 0
    for leaf, column in zip(table.layout.spec.action.tree.leaves, table.leaves("action"), strict=True):
        by_choice = column[rows].reshape(len(rows), -1).T
        for (start, n_options), values in zip(leaf.categories(), by_choice, strict=False):
            if not table["mask"][rows, first_option - start + values.astype(np.int64)].all():
                return False
            first_option += n_options
    return True


def _require_sound_actions(table: Table, rows: Array) -> None:
    """Raise a `BadActionError` for the first of the rows whose action fails the layout's checks."""
    unsound = first_unsound(table.records, rows, table.layout.action_checks)
    if unsound != SOUND:
        row = int(rows[unsound])
        raise BadActionError(row, table.layout.fault(table.records, row, "action"))


class RandomActor(Actor):
    """Draws uniformly from the legal options and between two limits.

    A number without limits is standard normal, and one with a single limit is half-normal from that limit.
    """

    changes_only_in_arrays = True

    def attach(self, table: Table, views: Mapping[str, View], written: set[str]) -> Acting:
        spec = table.layout.spec.action
        has_limits = np.isfinite(spec.low) & np.isfinite(spec.high)
        low = np.where(has_limits, spec.low, 0)
        width = np.where(has_limits, spec.high, 0) - low
        boxes = [leaf for leaf in spec.tree.leaves if not leaf.categories()]
        if boxes:
            # Whole numbers are rounded down, so they need one more to reach their upper limit.
            width = width + np.repeat([leaf.dtype.kind != "f" for leaf in boxes], [leaf.size for leaf in boxes])

        def act(rows: Array) -> None:
            batch = ActingBatch(table, rows, {})
            scores, uniform = np.split(batch.uniform(spec.n_options + spec.n_reals), [spec.n_options], axis=1)
            normal = batch.normal(spec.n_reals)
            one_sided = np.where(spec.low > -np.inf, spec.low + abs(normal), spec.high - abs(normal))
            unlimited = np.where(np.isinf(one_sided), normal, one_sided)
            reals = np.where(has_limits, low + width * uniform, unlimited)
            if table.layout.spec.masked:
                scores = scores * table["mask"][rows]
            # Each leaf takes its part off the front of `scores` or `reals`.
            for leaf, column in zip(spec.tree.leaves, table.leaves("action"), strict=True):
                picks = []
                for start, n_options in leaf.categories():
                    picks.append(start + scores[:, :n_options].argmax(axis=1))
                    scores = scores[:, n_options:]
                if picks:
                    values = np.stack(picks, axis=1)
                else:
                    values, reals = np.split(reals, [leaf.size], axis=1)
                if leaf.dtype.kind != "f":
                    values = np.floor(values)
                column[rows] = values.reshape(len(rows), *leaf.shape)
            table["policy_version"][rows] = 0

        return act


class ServedActor(Actor):
    """A worker's stand-in for an actor that runs centrally, and so has written the actions already."""

    def attach(self, table: Table, views: Mapping[str, View], written: set[str]) -> Acting:
        return lambda rows: None


def as_actor(actor: Any, deterministic: bool = False) -> Actor:
    """The `Actor` for what a user gave: a model, a model's policy, a function, or "random"."""
    if isinstance(actor, str) and actor == "random":
        return RandomActor()
    if isinstance(actor, Actor):
        return actor
    if hasattr(actor, "as_actor") and not isinstance(actor, type):
        policy_actor: Actor = actor.as_actor(deterministic)
        return policy_actor
    if not callable(actor) or isinstance(actor, type):
        raise checks.refuse("actor", actor, "a model's policy, a function from a batch to its actions, or 'random'")
    return FunctionActor(actor)
