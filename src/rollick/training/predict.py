"""`predict`: the policy's own actor, on a table that holds just the window that its views need."""

import threading
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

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
from rollick.spaces.spec import MASK_KEY, has_mask
from rollick.spaces.tree import Array, numeric


class Predictor:
    def __init__(self, policy: Policy, seed: int, fallback_action: Any = None) -> None:
        self._policy = policy
        self._spec = policy.space_spec
        self._fallback_action = fallback_action
        parts = self._spec.action.tree.template
        is_one_action = (
            isinstance(parts, dict) and isinstance(fallback_action, Mapping) and set(fallback_action) == set(parts)
        )
        if isinstance(fallback_action, Mapping) and not is_one_action:
            self._fallback_action = None  # it is by agent, and predict isn't told which agent it acts for
        # There is always room for a mask, since a policy that was trained without one obeys it all the same.
        self._layout = Layout(
            replace(policy.space_spec, masked=policy.space_spec.action.n_options > 0), policy.action_head.columns
        )
        views = [view for view in policy.action_head.views.values() if view.for_acting]
        counts = any(view.root in ("t", "episode") for view in views)  # these go on from the row before
        self._history = max(history_for(views), int(counts))
        self._needs_state = counts or history_for(view for view in views if view.root != "noise") > 0
        self._reads_reward = any(view.root == "reward" for view in views)
        self._key, self._rows_served = derive(seed, Purpose.PREDICT), 0
        self._table = Table.empty(self._layout, 0, 1, 0)
        self._acting: dict[bool, Acting] = {}
        self._acting_state = policy.action_head.acting_state.copy()  # those of collection may be set for a warm-up
        self._warned: set[str] = set()
        self._lock = threading.Lock()

    def __call__(
        self, obs: Any, state: Any, episode_start: Any, deterministic: bool, masks: Any, reward: Any
    ) -> tuple[Any, Array | None]:
        with self._lock:
            try:
                batch, leaves, masks = self._unpack(obs, masks)
                table = self._table_for(batch[0] if batch else 1)
                rows = table.waiting_rows()
                for column, leaf in zip(table.leaves("obs"), leaves, strict=True):
                    column[rows] = leaf
                self._write_masks(table, rows, masks, batch)
                self._continue(table, rows, state, episode_start, reward)
                if len(rows) and self._actor(deterministic)(rows) != records.SOUND:
                    raise BadValueError(NOT_FINITE)
            except BadValueError as error:
                raise ConfigError(f"predict can't act: {error}.") from None
            actions = self._spec.action.clip([column[rows] for column in table.leaves("action")])
            action = self._spec.action.tree.nest(actions if batch else [leaf[0] for leaf in actions])
            return action, table.records[:, 1:].copy() if self._history else None

    def _actor(self, deterministic: bool) -> Acting:
        actor = self._policy.as_actor(deterministic)  # this also takes in edits to the weights
        self._acting_state[acting.EPSILON], self._acting_state[acting.POLICY_VERSION] = (
            self._policy.runner.epsilon,
            self._policy.version,
        )
        if deterministic not in self._acting:
            self._acting[deterministic] = actor.bind_with(self._table, self._acting_state)
        return self._acting[deterministic]

    def _unpack(self, obs: Any, masks: Any) -> tuple[tuple[int, ...], list[Array], Any]:
        """The batch's shape (empty for a single observation), the observation's leaves, and the mask."""
        if isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict) and self._spec.obs.is_flat:
            raise BadValueError("it was given the pair that reset() returns. Write `obs, info = env.reset()`")
        leaves, nested = self._spec.obs.leaves, has_mask(self._spec.observation_space) and isinstance(obs, Mapping)
        absent = nested and MASK_KEY not in obs
        if absent:
            obs = {**obs, MASK_KEY: self._spec.observation_space[MASK_KEY].sample()}  # type: ignore[index]
        elif nested and masks is None:
            masks = obs[MASK_KEY]
        parts = self._spec.obs.pick(obs, "obs")
        known = [not (absent and leaf.path[0] == MASK_KEY) for leaf in leaves]
        first = known.index(True)
        shape = numeric(parts[first], "obs", leaves[first].path).shape
        batch = shape[:1] if len(shape) > len(leaves[first].shape) else ()
        arrays = [
            leaf.coerce(part, "obs", batch) if given else np.ones((), leaf.dtype)
            for leaf, part, given in zip(leaves, parts, known, strict=True)
        ]
        return batch, arrays, masks

    def _table_for(self, n: int) -> Table:
        if len(self._table.records) != n:
            self._table, self._acting = Table.empty(self._layout, n, self._history + 1, self._history), {}
        return self._table

    def _write_masks(self, table: Table, rows: Array, masks: Any, batch: tuple[int, ...]) -> None:
        if masks is not None:
            flat = self._spec.action.flat_mask(masks, "action_masks", batch)
            if self._fallback_action is not None:
                flat = self._spec.action.opened(flat, self._spec.action.mask_of(self._fallback_action))
            table["mask"][rows] = flat
        elif self._layout.spec.masked:
            table["mask"][rows] = True
            if self._spec.masked:
                self._warn("action mask", "so it may choose an illegal action. Pass action_masks=...")

    def _continue(self, table: Table, rows: Array, state: Any, episode_start: Any, reward: Any) -> None:
        """Put the window behind the new rows, and make those the next of their episodes or the first."""
        n, checks = len(rows), self._layout.checks
        starts = np.zeros(n, bool) if episode_start is None else _per_row(episode_start, "episode_start", n) != 0
        if state is None:
            if self._needs_state and not starts.all():
                self._warn(
                    "state",
                    "so it acts as at an episode's start. Pass the state that the last call returned, and "
                    "episode_start=True with an episode's first observation.",
                )
            table["episode"][rows] = table["t"][rows] = 0
            starts[:] = True
        else:
            window = table.records[:, :-1]
            if not (isinstance(state, np.ndarray) and (state.shape, state.dtype) == (window.shape, window.dtype)):
                raise BadValueError(f"state is not what this model's last call returned for a batch of {n}")
            if reward is None and self._reads_reward and not starts.all():
                self._warn("last reward", "so it takes that as zero. Pass reward=...")
            if self._history:
                window[:], table["_final"][:] = state, -1
                table["reward"][rows - 1] = 0 if reward is None else _per_row(reward, "reward", n)
                records.close_rows(table.records, rows - 1, checks)
        for row in rows[starts].tolist():
            records.begin_episode(table.records, row, checks)
        unsound = records.first_unsound(table.records, rows, checks)
        if unsound != records.SOUND:
            fault = str(self._layout.fault(table.records, int(rows[unsound])))
            raise BadValueError(f"in row {unsound}, {fault.partition('. Mend')[0]}")
        table["_key"][rows] = mix(self._key, self._rows_served) ^ np.arange(n)
        self._rows_served += n

    def _warn(self, missing: str, consequence: str) -> None:
        if missing not in self._warned:
            self._warned.add(missing)
            message = f"predict was called without the {missing} that the model was trained with, {consequence}"
            warnings.warn(message, stacklevel=5)


def _per_row(value: Any, name: str, n: int) -> Array:
    array = numeric(value, name)
    if array.shape not in ((), (n,)) or not np.isfinite(array).all():
        raise BadValueError(f"{name} is {value!r:.80}, but one finite number or {n} were expected")
    return np.broadcast_to(array, n)
