"""The table that hindsight replay trains on: copies of the surroundings of drawn rows, most of them with new goals."""

import numpy as np

from rollick.envs.goals import GoalSteps
from rollick.errors import ConfigError
from rollick.experience.layout import Layout
from rollick.experience.replay import ReplayBuffer
from rollick.experience.table import Table
from rollick.experience.views import Reader, View, history_for
from rollick.kernels import hindsight, replay
from rollick.kernels.attaching import attach
from rollick.kernels.jit import specialised
from rollick.learning.hindsight_settings import HerReplayBuffer
from rollick.learning.minibatches import ListedMinibatches, MakeBatch
from rollick.learning.settings import OffPolicySettings
from rollick.networks.batches import LAST_ROWS, ROWS
from rollick.spaces.tree import Array

_STRATEGIES = {"future": hindsight.FUTURE, "final": hindsight.FINAL_STATE, "episode": hindsight.EPISODE}
_DEPEND_ON_GOAL = ("reward", "terminated", "truncated")  # columns, besides the goal itself
_MOST_BYTES_AT_ONCE = 1 << 20  # of excerpts, so that they are still in the cache when they are trained on


class ExcerptTable:
    """The excerpts of up to `most_steps` minibatches from one ring.

    Attributes:
        ring: The ring that they are drawn from.
        ring_table: Its rows by column.
        table: The excerpts' rows by column. Each excerpt is a stream.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        options: HerReplayBuffer,
        settings: OffPolicySettings,
        views: list[View],
        make_batch: MakeBatch,
    ) -> None:
        assert buffer.ring is not None
        assert buffer.table is not None
        self.ring = buffer.ring
        self.ring_table = buffer.table
        self._terms = buffer.terms
        layout = buffer.table.layout
        size = settings.batch_size

        # An excerpt has the past that views read, the window, the future that they read, and the state after all that.
        history = history_for(views)
        future = max([0, *(int(Reader(view, layout).shifts.max()) + 1 for view in views if not view.for_acting)])
        n_slots = history + settings.n_steps + future + 1
        self._judged_slots = history, history + settings.n_steps
        if any(view.root in _DEPEND_ON_GOAL for view in views):
            self._judged_slots = 0, n_slots - 1

        self.most_steps = max(1, _MOST_BYTES_AT_ONCE // (size * n_slots * layout.width))
        if settings.prioritized_replay:  # each draw depends on the step before it
            self.most_steps = 1
        count = self.most_steps * size
        self.table = Table.empty(layout, count, n_slots, history=0)
        self.table.finals = np.zeros((1, count, layout.width), np.uint8)
        self._arrays = hindsight.Excerpts(
            records=self.table.records,
            finals=self.table.finals,
            origins=np.zeros(count, np.int64),
            has_new_goal=np.zeros(count, bool),
            weight=np.zeros(count, np.float32),
            goal_spans=goal_spans(layout),
            history=history,
            strategy=_STRATEGIES[options.goal_selection_strategy],
            n_new_goals=size * options.n_sampled_goal // (options.n_sampled_goal + 1),
        )
        values = (self.ring, self._terms, replay.blank_draw(size), self._arrays)
        self._draw = attach(hindsight.draw_excerpts, values, 0, 0)
        self._judged_rows = np.zeros(count * n_slots, np.int64)
        self._achieved = Reader(View(("obs", "achieved_goal")), layout)
        self._desired = Reader(View(("obs", "desired_goal")), layout)

        self._order = np.arange(count)
        columns = listed_columns(self._order * n_slots + history) | {"weight": self._arrays.weight}
        self._minibatches = ListedMinibatches(self.table, columns, self._order, size, key=0, make_batch=make_batch)
        self._window_columns = columns[LAST_ROWS], columns["reward"], columns["discount"]
        self._windows = specialised(
            hindsight.windows, self.table.records, self._order, self._terms, *self._window_columns
        )

    def draw(self, keys: list[int]) -> Array:
        """Draw a minibatch for each key. Returns the rows whose rewards or flags a loss may read."""
        size = self._minibatches.size
        for index, key in enumerate(keys):
            self._draw(key, index * size)
        count = hindsight.closed_slots(self.table.records, len(keys) * size, *self._judged_slots, self._judged_rows)
        return self._judged_rows[:count]

    def has_new_goal(self, rows: Array) -> Array:
        """Whether each of these rows is in an excerpt with a new goal."""
        flags: Array = self._arrays.has_new_goal[rows // self.table.capacity]
        return flags

    def origins_of(self, rows: Array) -> Array:
        """The rows of the ring that these are copies of."""
        excerpts, slots = np.divmod(rows, self.table.capacity)
        capacity = self.ring_table.capacity
        streams, indices = np.divmod(self._arrays.origins[excerpts], capacity)
        origins: Array = streams * capacity + (indices + slots - self._arrays.history) % capacity
        return origins

    def goal_steps(self, table: Table, rows: Array, info_keys: list[str]) -> GoalSteps:
        """What the environment's methods are given of these rows, which are of `table` or of `ring_table`."""
        achieved, _ = self._achieved.read(table, rows, ahead=1)
        desired, _ = self._desired.read(table, rows, ahead=1)
        info = {}
        for key in info_keys:
            info[key] = table.layout.columns[key].tree.nest([leaf[rows] for leaf in table.leaves(key)])
        return GoalSteps(len(rows), achieved, desired, info)

    def minibatches(self, n_steps: int, key: int) -> ListedMinibatches:
        """The first so many minibatches, with the windows of the rewards and flags as they are now."""
        minibatches = self._minibatches  # an engine knows a call that it has met by this object
        minibatches.key = key
        minibatches.order = self._order[: n_steps * minibatches.size]
        rows = minibatches.columns[ROWS][: len(minibatches.order)]
        self._windows(self.table.records, rows, self._terms, *self._window_columns)
        return minibatches

    def prioritise(self, errors: Array) -> None:
        """Set the priorities of the rows that the only minibatch was drawn from."""
        replay.prioritise(self.ring, self._arrays.origins, errors.astype(np.float64), self._terms[replay.ALPHA])


def listed_columns(rows: Array) -> dict[str, Array]:
    """New columns for a `ReplayBatch` of these rows, in the types of `ListedMinibatches`. Each window is one row."""
    numbers = {name: np.ones(len(rows), np.float32) for name in ("reward", "discount", "weight")}
    return {ROWS: rows, LAST_ROWS: rows.copy(), **numbers}


def goal_spans(layout: Layout) -> Array:
    """The `goal_spans` of `Excerpts`. Observations that lack two goals of one form are a `ConfigError`."""
    forms = {}
    offsets = {}
    for name in ("desired_goal", "achieved_goal"):
        found = {
            leaf.path[1:]: (leaf, offset)
            for leaf, offset in zip(layout.spec.obs.leaves, layout.offsets["obs"], strict=True)
            if leaf.path[:1] == (name,)
        }
        if not found:
            raise ConfigError(
                "Hindsight replay needs a Dict of observations with the keys 'achieved_goal' and 'desired_goal', but "
                f"{layout.spec.observation_space!r:.200} has no {name!r}."
            )
        forms[name] = {path: (leaf.shape, leaf.dtype, leaf.categories()) for path, (leaf, _) in found.items()}
        offsets[name] = found
    if forms["desired_goal"] != forms["achieved_goal"]:
        raise ConfigError(
            "Hindsight replay puts an achieved goal in the place of the desired one, but their spaces differ in "
            f"{layout.spec.observation_space!r:.400}. Give the two the same shape and type."
        )
    achieved = offsets["achieved_goal"]
    spans = [[offset, achieved[path][1], leaf.nbytes] for path, (leaf, offset) in offsets["desired_goal"].items()]
    return np.array(spans, np.int64)
