"""Actors: whatever chooses the actions, in the form that a worker runs."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollick import checks
from rollick.envs.recorder import write_column
from rollick.errors import BadValueError, ConfigError
from rollick.experience.layout import Column
from rollick.experience.table import Table
from rollick.experience.views import ActingBatch, View, acting_readers
from rollick.kernels.records import SOUND, first_unsound
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array

Acting = Callable[[Array], int | None]
"""Writes an action, and whatever goes with it, into each of the given waiting rows. A policy returns SOUND, or else the
index of a row for which its outputs aren't finite."""
NOT_FINITE = "the action is NaN or infinite, because the policy's outputs are"


class BadActionError(BadValueError):
    def __init__(self, row: int, message: str | None) -> None:
        super().__init__(message)
        self.row = row


class Actor(ABC):
    """
    Attributes:
        spec: The spaces that it was made for, if it was made for any.
        columns: The columns that it is known to write, besides the action.
        views: The views that it reads, besides the sampler's.
        batch_invariant: Whether a row's action has the same bits in every batch.
        changes_only_in_arrays: Whether all of it stays as it is, but for the contents of contiguous arrays.
    """

    spec: Spec | None = None
    columns: Mapping[str, Column] = {}
    views: Mapping[str, View] = {}
    batch_invariant = True
    on_cpu = True
    changes_only_in_arrays = False

    @abstractmethod
    def bind(self, table: Table, views: Mapping[str, View], written: set[str]) -> Acting:
        """Get ready to act on `table`, for as long as it keeps its records.

        `written` takes the names of columns that are written and aren't among `columns`.
        """

    @property
    def current(self) -> "Actor":
        """The actor that does this one's work now."""
        return self


class FunctionActor(Actor):
    """A user's function from a `ActingBatch` to actions, or to a mapping with "action" and further columns."""

    def __init__(self, function: Callable[[ActingBatch], Any]) -> None:
        self.function = function
        self._warned = False

    def bind(self, table: Table, views: Mapping[str, View], written: set[str]) -> Acting:
        readers = acting_readers(table.layout, views)
        actions = table.layout.spec.action.tree
        keys = actions.template if isinstance(actions.template, dict) else {}

        def act(rows: Array) -> None:
            result = self.function(ActingBatch(table, rows.copy(), readers))
            extras = {}
            if isinstance(result, Mapping) and "action" in result:
                # A Dict action may itself have a part named "action".
                inner = result["action"]
                if "action" not in keys or (isinstance(inner, Mapping) and set(inner) == set(keys)):
                    extras = dict(result)
                    result = extras.pop("action")
            try:
                if isinstance(result, Mapping) and not set(result) <= set(keys):
                    raise BadValueError(f"it has the keys {list(result)}, and none is 'action'")
                for column, array in zip(
                    table.leaves("action"), actions.split(result, "action", rows.shape), strict=True
                ):
                    column[rows] = array
                if written and written != {"action", *extras}:
                    raise BadValueError(f"it has the columns {sorted(extras)}, unlike an earlier one")
                written.update(["action", *extras])
                for name, value in extras.items():
                    write_column(table, name, rows, value, rows.shape)
            except BadValueError as error:
                raise ConfigError(f"The actor's answer for a batch of {len(rows)} doesn't fit: {error}.") from None
            table["policy_version"][rows] = getattr(self.function, "version", 0)
            check_actions(table, rows)
            if table.layout.spec.masked and not self._warned and not _are_legal(table, rows):
                self._warned = True
                warnings.warn("A function chose an action that batch['mask'] rules out.", stacklevel=1)

        return act


def _are_legal(table: Table, rows: Array) -> bool:
    spec, first = table.layout.spec.action, 0
    for leaf, column in zip(spec.tree.leaves, table.leaves("action"), strict=True):
        for (start, n), values in zip(leaf.categories(), column[rows].reshape(len(rows), -1).T, strict=False):
            if not table["mask"][rows, first - start + values.astype(np.int64)].all():
                return False
            first += n
    return True


def check_actions(table: Table, rows: Array) -> None:
    unsound = first_unsound(table.records, rows, table.layout.action_checks)
    if unsound != SOUND:
        row = int(rows[unsound])
        raise BadActionError(row, table.layout.fault(table.records, row, "action"))


class RandomActor(Actor):
    """Uniform over the legal options and the bounded reals, and standard normal where there are no bounds."""

    changes_only_in_arrays = True

    def bind(self, table: Table, views: Mapping[str, View], written: set[str]) -> Acting:
        spec = table.layout.spec.action
        bounded = np.isfinite(spec.low) & np.isfinite(spec.high)
        low, span = np.where(bounded, spec.low, 0), np.where(bounded, spec.high, 0) - np.where(bounded, spec.low, 0)
        boxes = [leaf for leaf in spec.tree.leaves if not leaf.categories()]
        whole = np.repeat([leaf.dtype.kind != "f" for leaf in boxes], [leaf.size for leaf in boxes]) if boxes else 0

        def act(rows: Array) -> None:
            batch = ActingBatch(table, rows, {})
            scores, reals = np.split(batch.uniform(spec.n_options + spec.n_reals), [spec.n_options], axis=1)
            normal = batch.normal(spec.n_reals)
            beyond = np.where(spec.low > -np.inf, spec.low + abs(normal), spec.high - abs(normal))
            reals = np.where(bounded, low + (span + whole) * reals, np.where(np.isinf(beyond), normal, beyond))
            if table.layout.spec.masked:
                scores = scores * table["mask"][rows]
            for leaf, column in zip(spec.tree.leaves, table.leaves("action"), strict=True):
                picks = []
                for start, n in leaf.categories():
                    picks.append(start + scores[:, :n].argmax(axis=1))
                    scores = scores[:, n:]
                values, reals = (np.stack(picks, 1), reals) if picks else np.split(reals, [leaf.size], axis=1)
                column[rows] = (values if leaf.dtype.kind == "f" else np.floor(values)).reshape(len(rows), *leaf.shape)
            table["policy_version"][rows] = 0

        return act


class ServedActor(Actor):
    """Stands in a worker for an actor that has written the actions already, from the parent."""

    def bind(self, table: Table, views: Mapping[str, View], written: set[str]) -> Acting:
        return lambda rows: None


def as_actor(actor: Any, deterministic: bool = False) -> Actor:
    """The actor for a model, a model's policy, a function, or "random"."""
    if isinstance(actor, str) and actor == "random":
        return RandomActor()
    if isinstance(actor, Actor):
        return actor
    if hasattr(actor, "as_actor") and not isinstance(actor, type):
        return actor.as_actor(deterministic)  # type: ignore[no-any-return]
    if not callable(actor) or isinstance(actor, type):
        raise checks.refuse("actor", actor, "a model's policy, a function from a batch to its actions, or 'random'")
    return FunctionActor(actor)
