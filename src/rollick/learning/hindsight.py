"""Hindsight replay (Andrychowicz et al., 2017): minibatches in which most rows have a goal that their episode achieved.

`kernels.hindsight` copies an excerpt around each drawn row, and writes the new goal into it. The environment then says
what the rewards and terminations of those steps would have been. An engine trains on the excerpts as on any table.
"""

import functools
import warnings
from collections.abc import Iterator

import numpy as np
import torch

from rollick.envs.goals import GoalAnswer, GoalSteps, judge
from rollick.errors import ConfigError
from rollick.experience.layout import Layout
from rollick.experience.replay import ReplayBuffer
from rollick.experience.table import Table
from rollick.experience.views import Reader, View, history_for
from rollick.kernels import hindsight, replay
from rollick.kernels.attaching import attach
from rollick.kernels.batches import DRAW
from rollick.kernels.jit import specialised
from rollick.kernels.noise import mix
from rollick.learning.hindsight_settings import HerReplayBuffer
from rollick.learning.minibatches import ListedMinibatches, MakeBatch
from rollick.learning.settings import OffPolicySettings
from rollick.networks.batches import LAST_ROWS, ROWS
from rollick.networks.policy import Policy
from rollick.sampling.sampler import Sampler
from rollick.spaces.spec import CENTRAL_STATE
from rollick.spaces.tree import Array

_STRATEGIES = {"future": hindsight.FUTURE, "final": hindsight.FINAL_STATE, "episode": hindsight.EPISODE}
_DEPEND_ON_GOAL = ("reward", "terminated", "truncated")  # columns, besides the goal itself
_MOST_BYTES_AT_ONCE = 1 << 20  # of excerpts, so that they are still in the cache when they are trained on
_REWARD_TOLERANCE = 1e-4  # relative and absolute; an environment may work in float64 and observe in float32


class Hindsight:
    """Makes minibatches with new goals from a replay buffer.

    Attributes:
        info_keys: The keys of `info` that the buffer must keep, for the environment's methods.
        errors: With priorities, a gradient step writes its rows' errors into this very tensor, `[B]`.
    """

    def __init__(self, options: HerReplayBuffer, settings: OffPolicySettings, policy: Policy) -> None:
        _goal_spans(policy.record_layout)  # it refuses other spaces
        _require_goal_free_columns(policy)
        self.info_keys = list(settings.info_keys) if options.copy_info_dict else []
        self.errors = torch.zeros(settings.batch_size)
        self._options = options
        self._settings = settings
        self._views = list(policy.action_head.views.values())
        self._excerpts: _ExcerptTable | None = None
        self._warned_of: set[str] = set()

    def check_settings(self) -> None:
        """Refuse to train without the `info` that was asked for. A model that only acts doesn't need it."""
        if self._options.copy_info_dict and not self.info_keys:
            raise ConfigError(
                "copy_info_dict=True needs the names of the keys of info that compute_reward reads. Make the model "
                "with info_keys=[...], or leave copy_info_dict out if it reads none."
            )

    def minibatches(
        self, buffer: ReplayBuffer, sampler: Sampler, key: int, steps: range, make_batch: MakeBatch
    ) -> Iterator[ListedMinibatches]:
        """The minibatches of the gradient steps with these numbers. Train on each list before taking the next."""
        excerpts = self._excerpts
        if excerpts is None or excerpts.ring is not buffer.ring:
            excerpts = _ExcerptTable(buffer, self._options, self._settings, self._views, make_batch)
            self._excerpts = excerpts
        for first in range(0, len(steps), excerpts.most_steps):
            some_steps = steps[first : first + excerpts.most_steps]
            rows = excerpts.draw([mix(mix(key, step), DRAW) for step in some_steps])
            self._judge_again(excerpts, rows, sampler)
            minibatches = excerpts.minibatches(len(some_steps), key)
            yield minibatches
            if self._settings.prioritized_replay:
                excerpts.prioritise(self.errors.numpy())

    def _judge_again(self, excerpts: "_ExcerptTable", rows: Array, sampler: Sampler) -> None:
        """Write the rewards and flags of those `rows` that have new goals. The others are a check of the answer."""
        table = excerpts.table
        has_new_goal = excerpts.has_new_goal(rows)
        was_terminated = table["terminated"][rows]
        ended = rows[has_new_goal & was_terminated]
        steps = excerpts.goal_steps(table, rows, self.info_keys)
        ended_steps = None
        if len(ended):
            ended_steps = excerpts.goal_steps(excerpts.ring_table, excerpts.origins_of(ended), self.info_keys)
        answer: GoalAnswer = sampler.ask({0: functools.partial(judge, steps, ended_steps)})[0]

        stored_reward = table["reward"][rows]
        reward = np.where(has_new_goal, answer.reward, stored_reward)
        self._check_rewards(answer.reward, reward)
        table["reward"][rows] = reward

        if answer.terminated is None or answer.were_ended_by_goal is None:
            if len(ended):
                self._warn_of_kept_terminations()
            return
        if (answer.terminated & ~has_new_goal & ~was_terminated).any():
            self._warn_of_false_terminations()
        table["terminated"][ended] = ~answer.were_ended_by_goal  # a crash ends the episode under any goal
        table["truncated"][ended] |= answer.were_ended_by_goal
        table["terminated"][rows[has_new_goal & answer.terminated]] = True

    def _check_rewards(self, computed: Array, expected: Array) -> None:
        differs = np.abs(computed - expected) > _REWARD_TOLERANCE * (1 + np.abs(expected))
        if differs.any():
            i = differs.argmax()
            self._warn_once(
                "rewards",
                f"compute_reward gives {computed[i]:g} for a step, under its own goal, whose reward was "
                f"{expected[i]:g}. So rows with new goals are rewarded otherwise than the rest. A wrapper that changes "
                "rewards or goals needs a compute_reward of its own. One that reads info needs info_keys=[...] and "
                "copy_info_dict=True. It must also work on a batch of steps.",
            )

    def _warn_of_kept_terminations(self) -> None:
        self._warn_once(
            "kept terminations",
            "Episodes of this environment terminate, and it has no compute_terminated(achieved_goal, desired_goal, "
            "info). So under a new goal they end where they really did, as in Stable-Baselines3, which is wrong if "
            "reaching the goal ends them. Add that method. If no ending depends on the goal, have it return False.",
        )

    def _warn_of_false_terminations(self) -> None:
        self._warn_once(
            "false terminations",
            "compute_terminated is true of a step, under its own goal, that didn't terminate. So episodes end "
            "otherwise under new goals than they really do. A wrapper that changes endings needs a compute_terminated "
            "of its own.",
        )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            warnings.warn(message, stacklevel=2)


class _ExcerptTable:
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
            goal_spans=_goal_spans(layout),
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


def _goal_spans(layout: Layout) -> Array:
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


def _require_goal_free_columns(policy: Policy) -> None:
    """Refuse a policy that reads something stored which holds the old goal, and can't be given the new one."""
    views = policy.action_head.views.values()
    if any(view.root == CENTRAL_STATE for view in views):
        raise ConfigError("Hindsight replay can't change the goals within a game's state. Leave central_critic out.")
    if any(view.root in policy.columns and view.for_acting for view in views):
        raise ConfigError(
            "Hindsight replay can't train a policy with memory, whose stored state has seen the old goal. Use "
            "frame_stack or views, which see the new one."
        )
