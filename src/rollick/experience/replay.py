"""The replay buffer."""

import collections
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from rollick import checks
from rollick.errors import BadValueError, ConfigError
from rollick.experience.layout import RESERVED, Column, Layout
from rollick.experience.ring import empty_ring, plan_copy, require_consistent, require_past
from rollick.experience.rollout import Rollout
from rollick.experience.table import Table
from rollick.experience.views import Reader, View, history_for, named_views, readable
from rollick.files.archive import StoredArray, copy_into
from rollick.kernels import replay
from rollick.kernels.attaching import attach
from rollick.kernels.noise import mix
from rollick.machine import require_memory
from rollick.seeding import Purpose, derive, fresh_seed
from rollick.spaces.spec import CENTRAL_STATE
from rollick.spaces.tree import Array, numeric

DEFAULT_ALPHA = 0.6

_ANY_PLAYER = -1  # to `kernels.replay.append`
_PRIORITY_BYTES = 32  # the most that the sum tree takes for a row
_OF_LAST_ROW = ("next_obs", "next_mask", "terminated", "truncated")  # of a drawn row's n-step window


class ReplayBuffer:
    """The newest rows of every stream, each observation stored once. It takes its shape from the first rollout.

    Args:
        capacity: How many rows it holds, over all streams.
        n_steps: The most rewards that a drawn row sums up before it bootstraps.
        gamma: The discount of the rewards in that sum.
        views: Views to gather for each drawn row, and under "next_" + name for the state that follows it.
        prioritized: Draw rows in proportion to their priorities (Schaul et al., 2016).
        alpha: The power of the error that a priority is.
        seed: Decides the draws. None draws one.

    Attributes:
        terms: The numbers that `kernels.replay` draws by, at the indices that it names.
        key: Decides the draws, together with their count.
        table: The stored rows by column. None until rows are added.
        ring: The same storage as kernels take it. None until rows are added.
        most_moved: No cursor of the ring has moved on by more slots than this, in all.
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
        self.terms = np.zeros(6)
        self.terms[replay.N_STEPS] = checks.whole()("n_steps", n_steps)
        self.terms[replay.GAMMA] = checks.share("gamma", gamma)
        self.terms[replay.REWARD_FACTOR] = 1
        self.terms[replay.REWARD_LIMIT] = np.inf
        self.terms[replay.ALPHA] = checks.real()("alpha", alpha)
        self.terms[replay.BETA] = 1
        if alpha != DEFAULT_ALPHA and not prioritized:
            raise ConfigError(f"alpha={alpha!r} has an effect only with prioritized=True. Leave it out.")
        run_seed = fresh_seed() if seed is None else checks.whole(0)("seed", seed)
        self.key = derive(run_seed, Purpose.REPLAY)
        self._draws = 0
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_source": None, "_append": None}

    def reset(self) -> None:
        """Forget all rows. The next rollout gives the buffer its shape anew."""
        self.table: Table | None = None
        self.ring: replay.Ring | None = None
        self.most_moved = 0
        # The kernel that appends rows, attached to the ring, and the layout of the rows that it is prepared for.
        self._append: Callable[..., None] | None = None
        self._source: Layout | None = None

    def __len__(self) -> int:
        """The number of rows that can be drawn."""
        return 0 if self.ring is None else self.ring.counts.item(replay.SIZE)

    @property
    def nbytes(self) -> int:
        """The memory set aside so far. The system gives it as rows arrive, and each episode's end adds a row."""
        if self.ring is None:
            return 0
        return sum(part.nbytes for part in self.ring if isinstance(part, np.ndarray))

    def add(self, rollout: Rollout) -> None:
        """Append a rollout's rows. Rollouts that follow each other in a sampler join up."""
        if not isinstance(rollout, Rollout):
            raise checks.refuse("rollout", rollout, "what Sampler.collect returns")
        if len(rollout.tables) > 1:
            raise ConfigError("The rollout's agents have different spaces, and a buffer holds one kind of row.")
        if self.table is None:
            self._require_distinct_names({*RESERVED, *rollout.extra_columns})
        else:
            written = set(rollout.extra_columns)
            lacking = [name for name in self.table.layout.extras if name not in written]
            if lacking:
                raise ConfigError(
                    f"The replay buffer keeps the columns {lacking}, which the rollout's actor didn't write."
                )
        table = rollout.tables[0]
        self.add_rows(table, streams=np.arange(len(table.records)), player=None, extras=rollout.extra_columns)

    def sample(self, batch_size: int, beta: float = 1.0) -> dict[str, Any]:
        """Draw rows, with replacement.

        Returns:
            The stored columns and the views, with a row for each draw. Of the n-step window from that row,
            "reward" is the discounted sum, and "next_obs", "next_mask", "terminated" and "truncated" are those of
            the last row. So the target is `reward + discount * V(next_obs)`: "discount" is 0 after a termination.
            "weight" is the importance weight for `beta`, at most 1, and "index" is for `update_priorities`.
        """
        batch_size = checks.whole()("batch_size", batch_size)
        terms = self.terms.copy()
        terms[replay.BETA] = checks.share("beta", beta)
        # A model scales and clips the rewards of its own draws, and these stay raw.
        terms[replay.REWARD_FACTOR] = 1
        terms[replay.REWARD_LIMIT] = np.inf
        table = self.table
        if table is None or self.ring is None or not len(self):
            raise ConfigError("The replay buffer is empty. Add a rollout first.")
        readers = {name: Reader(view, table.layout) for name, view in self._views.items()}
        _require_room_for_sample(batch_size, table.layout, readers.values())
        drawn = replay.blank_draw(batch_size)
        replay.draw(self.ring, mix(self.key, self._draws), terms, drawn)
        self._draws += 1

        batch = {}
        for name in readable(table.layout):
            rows = drawn.last if name in _OF_LAST_ROW else drawn.rows
            batch[name], _ = Reader(View(name), table.layout).read(table, rows)
        if "next_mask" in batch:
            batch["next_mask"] = table.layout.spec.action.with_fallback(batch["next_mask"])
        for name, reader in readers.items():
            batch[name], batch[f"{name}_valid"] = reader.read(table, drawn.rows)
            if reader.view.known_before_acting:
                batch[f"next_{name}"], batch[f"next_{name}_valid"] = reader.read(table, drawn.last, ahead=1)
        batch["reward"] = drawn.reward.astype(np.float32)
        batch["discount"] = drawn.discount.astype(np.float32)
        batch["weight"] = drawn.weight.astype(np.float32)
        batch["index"] = drawn.rows
        return batch

    def update_priorities(self, index: ArrayLike, errors: ArrayLike) -> None:
        """Set the priorities of drawn rows from their errors. Call it before the next `add`."""
        if not self._prioritized or self.table is None or self.ring is None:
            raise ConfigError("There are no priorities to update. Make the buffer with prioritized=True, and add rows.")
        try:
            rows = numeric(index, "index")
            errors = numeric(errors, "errors")
        except BadValueError as error:
            raise ConfigError(f"The priorities can't be set: {error}.") from None
        n_slots = len(self.table["t"])
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or not ((rows >= 0) & (rows < n_slots)).all():
            raise checks.refuse("index", index, "the 'index' of a sample")
        if errors.shape != rows.shape or not np.isfinite(errors).all():
            raise ConfigError(f"errors must be {len(rows)} finite numbers, one for each index, but is {errors!r:.80}.")
        replay.prioritise(self.ring, rows.astype(np.int64), errors.astype(np.float64), self.terms[replay.ALPHA])

    # The rest is for the library's own algorithms.

    def require_room(self, layout: Layout, finals: int = 0) -> None:
        """Raise a `ConfigError` if a full buffer of such records, with `finals` final observations, exceeds the RAM."""
        row_bytes = layout.width
        if self._prioritized:
            row_bytes += _PRIORITY_BYTES
        what = f"A replay buffer of {self.capacity:,} rows"
        if finals:
            what += f" and {finals:,} final observations"
        require_memory(self.capacity * row_bytes + finals * layout.width, what, "Lower buffer_size, or the capacity")

    def add_rows(self, table: Table, streams: Array, player: int | None, extras: Collection[str]) -> None:
        """Append one player's rows, or with None all rows, in some of a table's streams.

        The first call gives the buffer its shape, and says which `extras` are kept.
        """
        ring = self.ring
        if ring is None:
            wanted = set(extras)
            kept = {name: column for name, column in table.layout.extras.items() if name in wanted}
            spec = table.layout.spec
            if not any(view.root == CENTRAL_STATE for view in self._views.values()):  # it is for another learner
                spec = replace(spec, state_space=None)
            self.table, ring = self._allocate(Layout(spec, kept), len(streams))
            self.ring = ring
        if len(streams) != len(ring.cursors):
            raise ConfigError(
                f"The replay buffer has a ring for each of {len(ring.cursors)} streams, but the rollout has "
                f"{len(streams)}. Keep the number of environments and of the model's seats in a game, or empty it "
                "first with replay_buffer.reset()."
            )
        own_table = self.table
        assert own_table is not None
        if table.n_finals and table.n_finals > ring.counts.item(replay.N_FREE):
            ring = self.ring = self._with_more_finals(own_table, ring, needed=table.n_finals)
            self._append = None
        if table.history < ring.history:
            require_past(own_table, table, streams)

        if player is None:
            player = _ANY_PLAYER
        arguments = streams, player, table.records, table.finals, table.cursors, table.history
        if self._append is None or self._source is not table.layout:
            plan = plan_copy(table.layout, own_table.layout)
            self._append = attach(replay.append, (ring, plan.spans, plan.obs_bytes), *arguments)
            self._source = table.layout
        self._append(*arguments)
        self.most_moved += table.capacity * (ring.history + 2)  # a row may bring a gap and its past along

    def widen(self, columns: Mapping[str, Column]) -> None:
        """Give columns that the buffer keeps types which also hold the values of these."""
        table = self.table
        assert table is not None
        assert self.ring is not None
        table.include(columns)
        if table.records is not self.ring.records:
            self.ring = self.ring._replace(records=table.records, finals=table.finals)
            self._append = None

    def state_dict(self) -> dict[str, Any] | None:
        """The buffer's state for a checkpoint, or None before any rows. Its arrays are the ring's own, not copies."""
        if self.table is None or self.ring is None:
            return None
        filled = self.ring.counts[replay.FILLED]
        return {
            **self.ring._asdict(),
            "records": [stream[:filled] for stream in self.ring.records],
            "extras": list(self.table.layout.extras),
            "masked": self.table.layout.spec.masked,
            "draws": self._draws,
        }

    def restore(self, state: Mapping[str, Any], layout: Layout) -> None:
        """Take back what `state_dict` gave, for records of `layout`. If that isn't sound, the buffer is left empty.

        The state's arrays may be `StoredArray`s. They then overwrite the present rows, so as to be in memory once.
        """
        earlier = self.ring
        self.reset()
        table, ring = self._allocate(layout, len(state["records"]))
        if state["history"] != ring.history:
            raise ValueError("the replay buffer was filled for other views")
        filled = state["records"][0].shape[0]
        is_in_file = isinstance(state["records"][0], StoredArray)
        if is_in_file and earlier is not None and earlier.records.shape == ring.records.shape:
            # An engine may still hold those records, so new ones would be a second copy.
            earlier.records[:, filled : earlier.counts[replay.FILLED]] = 0
            table.adopt(earlier.records, layout)
        n_finals = state["finals"].shape[1]
        self.require_room(layout, n_finals)
        table.finals = np.zeros((1, n_finals, layout.width), np.uint8)
        ring = ring._replace(records=table.records, finals=table.finals, free=np.zeros(n_finals, np.int64))

        pairs = [(getattr(ring, name), state[name]) for name in ("finals", "cursors", "counts", "free", "tree")]
        copy_into([*pairs, *zip(ring.records[:, :filled], state["records"], strict=True)])
        require_consistent(table, ring, filled)

        self._draws = int(state["draws"])
        self.table = table
        self.ring = ring

    def _allocate(self, layout: Layout, streams: int) -> tuple[Table, replay.Ring]:
        """New storage for records of `layout`, once it is clear that they fit in memory and serve the views."""
        self.require_room(layout)
        for view in self._views.values():
            Reader(view, layout)  # this refuses a view of a column that the layout lacks
        history = history_for(self._views.values())
        return empty_ring(layout, streams, self.capacity, history, prioritized=self._prioritized)

    def _with_more_finals(self, table: Table, ring: replay.Ring, needed: int) -> replay.Ring:
        """The ring with at least `needed` more free slots for final observations. Its `table` is given them too."""
        had = ring.finals.shape[1]
        added = max(needed, had // 2, 16)
        self.require_room(table.layout, finals=had + added)
        spare = np.zeros((1, added, table.layout.width), np.uint8)
        table.finals = np.concatenate([ring.finals, spare], axis=1)
        free = np.concatenate([np.arange(had, had + added), ring.free])
        ring.counts[replay.N_FREE] += added
        return ring._replace(finals=table.finals, free=free)

    def _require_distinct_names(self, columns: set[str]) -> None:
        """Refuse views whose entries in a sample would have the name of one of `columns`, or of another entry."""
        names = [*columns, "discount", "weight", "index"]
        for name, view in self._views.items():
            names += [name, f"{name}_valid"]
            if view.known_before_acting:
                names += [f"next_{name}", f"next_{name}_valid"]
        for name, count in collections.Counter(names).items():
            if count > 1:
                raise ConfigError(f"A sample would have two entries named {name!r}. Rename the view or the column.")


def _require_room_for_sample(batch_size: int, layout: Layout, readers: Iterable[Reader]) -> None:
    row_bytes = 2 * layout.width  # a row, and the observation after it
    for reader in readers:
        n_reads = 2 if reader.view.known_before_acting else 1
        row_bytes += n_reads * reader.row_bytes
    require_memory(batch_size * row_bytes, f"A sample of {batch_size:,} rows", "Lower batch_size")
