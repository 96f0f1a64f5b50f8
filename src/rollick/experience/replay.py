"""The replay buffer."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np

from rollick import checks
from rollick.errors import BadValueError, ConfigError
from rollick.experience.layout import RESERVED, Layout
from rollick.experience.rollout import Rollout
from rollick.experience.table import Table
from rollick.experience.views import Reader, View, history_for, named_views, readable
from rollick.kernels import replay
from rollick.kernels.binding import bind
from rollick.kernels.noise import mix
from rollick.kernels.records import CLOSED, HEADER_BYTES, WAITING
from rollick.machine import require_memory
from rollick.seeding import Purpose, derive, fresh_seed
from rollick.spaces.tree import Array, numeric

DEFAULT_ALPHA = 0.6


class ReplayBuffer:
    """The newest rows of every stream, each observation stored once. It takes its shape from the first rollout.

    Args:
        capacity: How many rows it holds, over all streams.
        n_steps: The most rewards that a drawn row sums up before it bootstraps.
        gamma: The discount of those.
        views: Views to gather for each drawn row, and under "next_" + name for the state that follows it.
        prioritized: Draw rows in proportion to their priorities (Schaul et al., 2016).
        alpha: The power of the error that a priority is.
        seed: Decides the draws. None draws one.
    """

    moving_properties: ClassVar = {"len": len}  # for the fused engine to watch

    def __init__(
        self,
        capacity: int,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        views: Mapping[str, View] | None = None,
        prioritized: bool = False,
        alpha: float = DEFAULT_ALPHA,
        seed: int | None = None,
    ) -> None:
        self.capacity: int = checks.whole()("capacity", capacity)
        self._views = named_views("views", views)
        for name, view in self._views.items():
            if view.every != 1 or view.use == "acting":
                raise ConfigError(
                    f"The view {name!r} has use='acting' or every={view.every}, but a replay buffer reads its views "
                    "at any row, for training. Leave those arguments out."
                )
        self._prioritized = checks.flag("prioritized", prioritized)
        n_steps, gamma = checks.whole()("n_steps", n_steps), checks.share("gamma", gamma)
        self.terms = np.array([n_steps, gamma, 1, np.inf, checks.real()("alpha", alpha), 1])
        if alpha != DEFAULT_ALPHA and not prioritized:
            raise ConfigError(f"alpha={alpha!r} has an effect only with prioritized=True. Leave it out.")
        self.key = derive(fresh_seed() if seed is None else checks.whole(0)("seed", seed), Purpose.REPLAY)
        self._draws = 0
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_source": None, "_append": None}

    def reset(self) -> None:
        """Forget all rows. The next rollout gives the buffer its shape anew."""
        self.table: Any = None
        self.ring: Any = None
        self._source: Layout | None = None  # of the rows that `_append` is bound for
        self._append: Any = None

    def __len__(self) -> int:
        """The rows that can be drawn."""
        return 0 if self.ring is None else self.ring.counts.item(replay.SIZE)

    @property
    def nbytes(self) -> int:
        """The memory set aside so far. The system gives it as rows arrive, and each episode's end adds a row."""
        return 0 if self.ring is None else sum(part.nbytes for part in self.ring[:-1])

    def add(self, rollout: Rollout) -> None:
        """Append a rollout's rows. Rollouts that follow each other in a sampler join up."""
        if not isinstance(rollout, Rollout):
            raise checks.refuse("rollout", rollout, "what Sampler.collect returns")
        if len(rollout.tables) > 1:
            raise ConfigError("The rollout's agents have different spaces, and a buffer holds one kind of row.")
        table = rollout.tables[0]
        kept = rollout.extra_columns if self.ring is None else self.table.layout.extras
        if lacking := [name for name in kept if name not in rollout.extra_columns]:
            raise ConfigError(f"The replay buffer keeps the columns {lacking}, which the rollout's actor didn't write.")
        if self.ring is None:
            self._require_distinct_names({*RESERVED, *kept})
        self.add_rows(table, np.arange(len(table.records)), None, rollout.extra_columns)

    def sample(self, batch_size: int, beta: float = 1.0) -> dict[str, Any]:
        """Draw rows, with replacement.

        Returns:
            The stored columns and the views, with a row for each draw. Of the n-step window from that row,
            "reward" is the discounted sum, and "next_obs", "next_mask", "terminated" and "truncated" are those of
            the last row. So the target is `reward + discount * V(next_obs)`: "discount" is 0 after a termination.
            "weight" is the importance weight for `beta`, at most 1, and "index" is for `update_priorities`.
        """
        drawn = replay.blank_draw(checks.whole()("batch_size", batch_size))
        terms = self.terms.copy()  # a model scales the rewards of its own draws, and these stay raw
        terms[[replay.BETA, replay.REWARD_FACTOR, replay.REWARD_LIMIT]] = checks.share("beta", beta), 1, np.inf
        if not len(self):
            raise ConfigError("The replay buffer is empty. Add a rollout first.")
        replay.draw(self.ring, mix(self.key, self._draws), terms, drawn)
        self._draws += 1
        table, batch = self.table, {}
        for name in readable(table.layout):
            of_last = name in ("next_obs", "next_mask", "terminated", "truncated")
            batch[name] = Reader(View(name), table.layout).read(table, drawn.last if of_last else drawn.rows)[0]
        if "next_mask" in batch:
            batch["next_mask"] = table.layout.spec.action.opened(batch["next_mask"])
        for name, view in self._views.items():
            reader = Reader(view, table.layout)
            batch[name], batch[f"{name}_valid"] = reader.read(table, drawn.rows)
            if view.known_before_acting:
                batch[f"next_{name}"], batch[f"next_{name}_valid"] = reader.read(table, drawn.last, ahead=1)
        reward, discount, weight = (column.astype(np.float32) for column in drawn[2:])
        return batch | {"reward": reward, "discount": discount, "weight": weight, "index": drawn.rows}

    def update_priorities(self, index: Any, errors: Any) -> None:
        """Set the priorities of drawn rows from their errors. Call it before the next `add`."""
        if not self._prioritized or self.ring is None:
            raise ConfigError("There are no priorities to update. Make the buffer with prioritized=True, and add rows.")
        try:
            rows, errors = numeric(index, "index"), numeric(errors, "errors")
        except BadValueError as error:
            raise ConfigError(f"The priorities can't be set: {error}.") from None
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or not ((rows >= 0) & (rows < len(self.table["t"]))).all():
            raise checks.refuse("index", index, "the 'index' of a sample")
        if errors.shape != rows.shape or not np.isfinite(errors).all():
            raise ConfigError(f"errors must be {len(rows)} finite numbers, one for each index, but is {errors!r:.80}.")
        replay.prioritise(self.ring, rows.astype(np.int64), errors.astype(np.float64), self.terms[replay.ALPHA])

    # The rest is for the library's own algorithms.

    def require_room(self, layout: Layout, finals: int = 0) -> None:
        nbytes = self.capacity * (layout.width + 32 * self._prioritized) + finals * layout.width
        what = f"A replay buffer of {self.capacity:,} rows" + f" and {finals:,} final observations" * bool(finals)
        require_memory(nbytes, what, "Lower buffer_size, or the capacity")

    def _allocate(self, layout: Layout, streams: int) -> None:
        self.require_room(layout)
        for view in self._views.values():
            Reader(view, layout)
        history = history_for(self._views.values())
        slots = max(self.capacity // streams, 1) + history + 1
        self.table = table = Table.empty(layout, streams, slots, 0)
        tree = np.zeros(2 << (streams * slots - 1).bit_length() if self._prioritized else 0)
        tree[:1] = 1
        counts, free = np.zeros(3, np.int64), np.zeros(0, np.int64)
        self.ring = replay.Ring(table.records, table.finals, table.cursors, counts, free, tree, history)

    def add_rows(self, table: Table, streams: Array, player: int | None, extras: Collection[str]) -> None:
        """Append one player's rows in some of a table's streams. The first call says which `extras` are kept."""
        if self.ring is None:
            kept = {name: column for name, column in table.layout.extras.items() if name in extras}
            self._allocate(Layout(table.layout.spec, kept), len(streams))
        if len(streams) != len(self.ring.cursors):
            raise ConfigError(
                f"The replay buffer has a ring for each of {len(self.ring.cursors)} streams, but the rollout has "
                f"{len(streams)}. Keep the number of environments and of the model's seats in a game, or empty it "
                "first with replay_buffer.reset()."
            )
        if table.n_finals and table.n_finals > self.ring.counts.item(replay.N_FREE):
            self._grow_finals(table.n_finals)
        if table.history < self.ring.history:
            self._require_past(table, streams)
        rows = streams, -1 if player is None else player, table.records, table.finals, table.cursors, table.history
        if self._source is not table.layout:
            self._copying, self._source, self._append = self._spans(table.layout), table.layout, None
        if self._append is None:
            self._append = bind(replay.append, (self.ring, *self._copying), *rows)
        self._append(*rows)

    def _spans(self, source: Layout) -> tuple[Array, int]:
        own: Layout = self.table.layout
        own.spec.require(source.spec, "The rollout", "A replay buffer holds one kind of row.")
        spans = [[0, 0, HEADER_BYTES]]
        for name in ["obs", "action", *(["mask"] if own.spec.masked else []), *own.extras]:
            if source.columns.get(name) != own.columns[name]:
                raise ConfigError(
                    f"The replay buffer keeps the column {name!r}, which the rollout lacks or has in another type."
                )
            leaves = zip(own.columns[name].tree.leaves, own.offsets[name], source.offsets[name], strict=True)
            spans += [[here, there, leaf.nbytes] for leaf, here, there in leaves]
        here, _, nbytes = spans[len(own.spec.obs.leaves)]
        return np.array(spans, np.int64), here + nbytes - HEADER_BYTES

    def _require_distinct_names(self, columns: set[str]) -> None:
        names = [*columns, "discount", "weight", "index"]
        for name, view in self._views.items():
            names += [name, f"{name}_valid"] + [f"next_{name}", f"next_{name}_valid"] * view.known_before_acting
        for name in names:
            if names.count(name) > 1:
                raise ConfigError(f"A sample would have two entries named {name!r}. Rename the view or the column.")

    def _grow_finals(self, needed: int) -> None:
        ring, had = self.ring, self.ring.finals.shape[1]
        added = max(needed, had // 2, 16)
        self.require_room(self.table.layout, had + added)
        self.table.finals = np.concatenate([ring.finals, np.zeros((1, added, ring.finals.shape[2]), np.uint8)], axis=1)
        free = np.concatenate([np.arange(had, had + added), ring.free])
        ring.counts[replay.N_FREE] += added
        self.ring, self._append = ring._replace(finals=self.table.finals, free=free), None

    def _require_past(self, table: Table, streams: Array) -> None:
        first, awaited = streams * table.capacity + table.history, self.table.waiting_rows()
        joins = self.table["_state"][awaited] == WAITING
        for name in ("_key", "_position", "t"):
            joins &= self.table[name][awaited] == table[name][first]
        if (~joins & (table["t"][first] > table.history) & (table["_state"][first] == CLOSED)).any():
            raise ConfigError(
                "The rollout begins in the middle of an episode whose earlier steps the buffer's views need. Give the "
                "Sampler the same views, or add every rollout in order."
            )

    def state_dict(self) -> dict[str, Any] | None:
        """Windows on the ring, not copies."""
        if self.ring is None:
            return None
        ring, layout = self.ring, self.table.layout
        used = [stream[: ring.counts[replay.FILLED]] for stream in ring.records]
        own = {"records": used, "extras": list(layout.extras), "masked": layout.spec.masked, "draws": self._draws}
        return dict(ring._asdict()) | own

    def restore(self, state: Mapping[str, Any], layout: Layout) -> None:
        """Take back what `state_dict` gave. If that isn't sound, the buffer is left empty."""
        self.reset()
        self._allocate(layout, len(state["records"]))
        table, ring = self.table, self.ring
        self.reset()
        ring.cursors[:], ring.counts[:], ring.tree[:] = state["cursors"], state["counts"], state["tree"]
        if state["history"] != ring.history:
            raise ValueError("the replay buffer was filled for other views")
        for stream, used in zip(ring.records, state["records"], strict=True):
            stream[: ring.counts[replay.FILLED]] = used
        table.finals = np.array(state["finals"], np.uint8).reshape(1, -1, layout.width)
        ring = ring._replace(finals=table.finals, free=np.array(state["free"], np.int64))
        _check_restored(table, ring)
        self.table, self.ring, self._draws = table, ring, int(state["draws"])


def _check_restored(table: Table, ring: replay.Ring) -> None:
    """Kernels follow these numbers without checking bounds."""
    (size, filled, n_free), n_finals = ring.counts, ring.finals.shape[1]
    state, final = (table[name].reshape(len(ring.records), -1)[:, :filled] for name in ("_state", "_final"))
    slots = np.concatenate([final[(state > 0) & (final >= 0)], ring.free[:n_free]])
    leaves = ring.tree[len(ring.tree) // 2 :]
    sound = (
        0 <= filled <= table.capacity
        and size == (state == CLOSED).sum()
        and ((ring.cursors >= 0) & (ring.cursors < max(filled, 1))).all()
        and n_free >= 0
        and ring.free.shape == (n_finals,)
        and np.array_equal(np.sort(slots), np.arange(n_finals))
        and (table["_state"][np.flatnonzero(leaves)] == CLOSED).all()
        and np.array_equal(ring.tree[1 : len(leaves)], ring.tree[2::2] + ring.tree[3::2])
        and (ring.tree >= 0).all()
        and (not len(leaves) or not size or ring.tree[1] > 0)
    )
    if not sound:
        raise ValueError("the replay buffer's counts don't match its rows")
