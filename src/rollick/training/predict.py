"""`predict`: the policy's own actor, on a table that holds just the window that its views need."""

import contextlib
import threading
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rollick.errors import BadValueError, ConfigError
from rollick.experience.layout import Layout
from rollick.experience.table import Table
from rollick.experience.views import history_for
from rollick.kernels import acting, records
from rollick.kernels.noise import mix
from rollick.networks.policy import Policy
from rollick.sampling.actors import NOT_FINITE, Acting
from rollick.seeding import Purpose, derive
from rollick.spaces.spec import MASK_KEY, Spec
from rollick.spaces.tree import Array, numeric

_USERS_STACKLEVEL = 6  # `_warn`, a step of `_write_rows`, that itself, its caller, the model's method, the user's line


class ActedRows(NamedTuple):
    """Rows of a table that hold a user's observations and their actions, with what `predict` returns for them.

    `has_critic_inputs` is false if the rows lack something that the critic sees, so that it can't value them.
    """

    table: Table
    rows: Array
    is_batch: bool
    action: Any
    state: Array | None
    has_critic_inputs: bool = True


class Predictor:
    """Chooses actions for the observations that a user hands to `Model.predict`. Any thread may call it.

    Each observation of a batch has a stream in a table: a window of the rows that the policy's views look back on, and
    then the row to act on. The `state` that goes out and comes back in is a copy of the next call's windows.

    Args:
        seed: Decides the actions that are sampled.
        lock: Held during each call, so that no update or other call comes between.
        fallback_action: The model's setting, which says what to do where a mask allows nothing.
    """

    def __init__(
        self, policy: Policy, seed: int, lock: contextlib.AbstractContextManager[bool], fallback_action: object = None
    ) -> None:
        spec = policy.space_spec
        self._policy = policy
        self._spec = spec
        self._fallback_action = common_fallback(spec, fallback_action)
        self._mask_leaves = [index for index, leaf in enumerate(spec.obs.leaves) if leaf.path[:1] == (MASK_KEY,)]
        # There is always room for a mask, since a policy that was trained without one obeys it all the same.
        acting_spec = replace(spec, masked=spec.action.n_options > 0, state_space=None)
        self._layout = Layout(acting_spec, policy.action_head.columns)
        self._critic_only = policy.inputs.features.critic_only

        views = [view for view in policy.action_head.views.values() if view.for_acting]
        reads_counters = any(view.root in ("t", "episode") for view in views)
        self._history = history_for(views)  # the rows in a window
        if reads_counters:  # these go on from the row before
            self._history = max(self._history, 1)
        self._needs_state = reads_counters or history_for(view for view in views if view.root != "noise") > 0
        self._reads_reward = any(view.root == "reward" for view in views)

        self._key = derive(seed, Purpose.PREDICT)
        self._rows_served = 0
        self._table = Table.empty(self._layout, streams=0, capacity=1, history=0)
        self._attached: dict[bool, Acting] = {}  # the actors that are attached to the table, by `deterministic`
        self._acting_state = policy.action_head.acting_state.copy()  # that of collection may be set for a warm-up
        self._warned: set[str] = set()
        self._lock = lock

    def __call__(
        self, obs: object, state: object, episode_start: object, deterministic: bool, masks: object, reward: object
    ) -> tuple[Any, Array | None]:
        """The actions, and the state for the next call. `Model.predict` describes the arguments."""
        with self._lock:
            try:
                batch_shape, rows = self._write_rows(obs, state, episode_start, masks, reward)
                self._act(self._table, rows, deterministic)
            except BadValueError as error:
                raise ConfigError(f"predict can't act: {error}.") from None
            self._rows_served += len(rows)
            return self._results(batch_shape, rows)

    def preview(
        self,
        obs: object,
        state: object,
        episode_start: object,
        deterministic: bool,
        masks: object,
        reward: object,
        action: object,
    ) -> ActedRows:
        """The rows that a call would act on, with the given `action` or else its own. Later calls aren't affected.

        The result is good for as long as the caller holds the lock.
        """
        try:
            batch_shape, rows = self._write_rows(obs, state, episode_start, masks, reward)
            self._act(self._table, rows, deterministic)
            if action is not None:
                self._write_actions(rows, action, batch_shape)
        except BadValueError as error:
            raise ConfigError(f"inspect can't go on: {error}.") from None
        has_critic_inputs = self._spec.state_space is None and not self._left_out(obs)
        return ActedRows(self._table, rows, bool(batch_shape), *self._results(batch_shape, rows), has_critic_inputs)

    def _write_rows(
        self, obs: object, state: object, episode_start: object, masks: object, reward: object
    ) -> tuple[tuple[int, ...], Array]:
        """Put the observations, with their masks and history, into the table. Returns the batch's shape and rows."""
        batch_shape, leaves, masks = self._read_observation(obs, masks)
        n_rows = batch_shape[0] if batch_shape else 1
        if len(self._table.records) != n_rows:
            self._resize_table(n_rows)
        table = self._table
        rows = table.waiting_rows()
        for column, leaf in zip(table.leaves("obs"), leaves, strict=True):
            column[rows] = leaf
        self._write_masks(table, rows, masks, batch_shape)
        self._write_history(table, rows, state, episode_start, reward)
        return batch_shape, rows

    def _write_actions(self, rows: Array, action: object, batch_shape: tuple[int, ...]) -> None:
        """Put the user's actions in the place of the policy's."""
        table = self._table
        leaves = self._spec.action.tree.split(action, "action", batch_shape)
        for column, leaf in zip(table.leaves("action"), leaves, strict=True):
            column[rows] = leaf
        unsound = records.first_unsound(table.records, rows, self._layout.action_checks)
        if unsound != records.SOUND:
            raise BadValueError(f"in row {unsound}, {self._layout.fault(table.records, int(rows[unsound]), 'action')}")

    def _results(self, batch_shape: tuple[int, ...], rows: Array) -> tuple[Any, Array | None]:
        """The rows' actions within their limits, and the state for the next call."""
        table = self._table
        action_spec = self._spec.action
        actions = action_spec.clip([column[rows] for column in table.leaves("action")])
        if not batch_shape:
            actions = [leaf[0] for leaf in actions]
        next_state = table.records[:, 1:].copy() if self._history else None
        return action_spec.tree.nest(actions), next_state

    def _read_observation(self, obs: object, masks: object) -> tuple[tuple[int, ...], list[Array], object]:
        """The batch's shape (empty for a single observation), the observation's leaves, and the masks to obey."""
        tree = self._spec.obs
        if isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict) and tree.is_flat:
            raise BadValueError("it was given the pair that reset() returns. Write `obs, info = env.reset()`")

        leaves = tree.leaves
        stand_ins = {index: leaves[index].blank() for index in self._left_out(obs)}
        if self._mask_leaves and isinstance(obs, Mapping):
            if MASK_KEY not in obs:
                stand_ins |= {index: np.ones((), leaves[index].dtype) for index in self._mask_leaves}
            elif masks is None:
                masks = obs[MASK_KEY]

        values = {index: leaf.pick(obs, "obs") for index, leaf in enumerate(leaves) if index not in stand_ins}
        first = min(values)
        shape = numeric(values[first], "obs", leaves[first].path).shape
        is_batch = len(shape) > len(leaves[first].shape)
        batch_shape = shape[:1] if is_batch else ()
        arrays = [
            leaf.coerce(values[index], "obs", batch_shape) if index in values else stand_ins[index]
            for index, leaf in enumerate(leaves)
        ]
        return batch_shape, arrays, masks

    def _left_out(self, obs: object) -> list[int]:
        """The indices of the leaves that only the critic sees, and that `obs` lacks."""
        left_out = []
        for index in self._critic_only:
            try:
                self._spec.obs.leaves[index].pick(obs, "obs")
            except BadValueError:
                left_out.append(index)
        return left_out

    def _resize_table(self, n_streams: int) -> None:
        self._table = Table.empty(self._layout, n_streams, capacity=self._history + 1, history=self._history)
        self._attached = {}

    def _write_masks(self, table: Table, rows: Array, masks: object, batch_shape: tuple[int, ...]) -> None:
        """Give the new rows their masks. Without any, every action is legal."""
        if masks is not None:
            action_spec = self._spec.action
            flat = action_spec.flat_mask(masks, "action_masks", batch_shape)
            if self._fallback_action is not None:
                flat = action_spec.with_fallback(flat, action_spec.mask_of(self._fallback_action))
            table["mask"][rows] = flat
        elif self._layout.spec.masked:
            table["mask"][rows] = True
            if self._spec.masked:
                self._warn("action mask", "so it may choose an illegal action. Pass action_masks=...")

    def _write_history(self, table: Table, rows: Array, state: object, episode_start: object, reward: object) -> None:
        """Put the windows of `state` behind the new rows, and make each row the next of its episode or the first."""
        n_rows = len(rows)
        checks = self._layout.checks
        if episode_start is None:
            starts = np.zeros(n_rows, bool)
        else:
            starts = _per_row(episode_start, "episode_start", n_rows) != 0

        if state is None:
            if self._needs_state and not starts.all():
                self._warn(
                    "state",
                    "so it acts as at an episode's start. Pass the state that the last call returned, and "
                    "episode_start=True with an episode's first observation.",
                )
            table["episode"][rows] = 0
            table["t"][rows] = 0
            starts[:] = True
        else:
            windows = table.records[:, :-1]
            if not isinstance(state, np.ndarray) or state.shape != windows.shape or state.dtype != windows.dtype:
                raise BadValueError(f"state is not what this model's last call returned for a batch of {n_rows}")
            if reward is None and self._reads_reward and not starts.all():
                self._warn("last reward", "so it takes that as zero. Pass reward=...")
            if self._history:
                windows[:] = state
                table["_final"][:] = records.NO_FINAL
                previous_rows = rows - 1
                table["reward"][previous_rows] = 0 if reward is None else _per_row(reward, "reward", n_rows)
                records.close_rows(table.records, previous_rows, checks)

        for row in rows[starts].tolist():
            records.begin_episode(table.records, row, checks)

    def _act(self, table: Table, rows: Array, deterministic: bool) -> None:
        """Check the new rows, give each a random key of its own, and have the policy write their actions."""
        n_rows = len(rows)
        unsound = records.first_unsound(table.records, rows, self._layout.checks)
        if unsound != records.SOUND:
            fault = str(self._layout.fault(table.records, int(rows[unsound])))
            finding, _, _ = fault.partition(". Mend")  # the advice that follows is for an environment's author
            raise BadValueError(f"in row {unsound}, {finding}")
        table["_key"][rows] = mix(self._key, self._rows_served) ^ np.arange(n_rows)
        if not n_rows:
            return

        policy = self._policy
        actor = policy.as_actor(deterministic)  # this also takes in edits to the weights
        self._acting_state[acting.EPSILON] = policy.runner.epsilon
        self._acting_state[acting.POLICY_VERSION] = policy.version
        if deterministic not in self._attached:
            self._attached[deterministic] = actor.attach_with(table, self._acting_state)
        if self._attached[deterministic](rows) != records.SOUND:
            raise BadValueError(NOT_FINITE)

    def _warn(self, missing: str, consequence: str) -> None:
        """Warn once of each missing argument, at the user's line. Only a step of `_write_rows` itself may call this."""
        if missing not in self._warned:
            self._warned.add(missing)
            message = f"predict was called without the {missing} that the model was trained with, {consequence}"
            warnings.warn(message, stacklevel=_USERS_STACKLEVEL)


def lone_predictor(policy: Policy, seed: int, fallback_action: object) -> Predictor:
    """The predictor of a policy that no model trains."""
    return Predictor(policy, seed, threading.RLock(), fallback_action)


def common_fallback(spec: Spec, fallback_action: object) -> object:
    """The fallback action, or None if it is given by agent: `predict` isn't told which agent it acts for."""
    if not isinstance(fallback_action, Mapping):
        return fallback_action
    template = spec.action.tree.template
    is_one_action = isinstance(template, dict) and set(fallback_action) == set(template)
    return fallback_action if is_one_action else None


def _per_row(value: object, name: str, n_rows: int) -> Array:
    """An argument that is one finite number, or one for each row, as `[n_rows]`."""
    array = numeric(value, name)
    if array.shape not in ((), (n_rows,)) or not np.isfinite(array).all():
        raise BadValueError(f"{name} is {value!r:.80}, but one finite number or {n_rows} were expected")
    return np.broadcast_to(array, n_rows)
