"""Hindsight replay (Andrychowicz et al., 2017): minibatches in which most rows have a goal that their episode achieved.

An `ExcerptTable` has a copy of the steps around each drawn row, with the new goal written in. The environment then says
what the rewards and terminations of those steps would have been. An engine trains on the excerpts as on any table.
"""

import copy
import warnings
import weakref
from collections.abc import Callable, Iterator

import numpy as np
import torch

from rollick.envs.goals import GoalAnswer, judge, require_compute_reward
from rollick.errors import ConfigError
from rollick.experience.features import InputField
from rollick.experience.replay import ReplayBuffer
from rollick.experience.table import Table
from rollick.kernels.batches import DRAW
from rollick.kernels.noise import mix
from rollick.learning.excerpts import ExcerptTable, goal_spans
from rollick.learning.hindsight_settings import HerReplayBuffer
from rollick.learning.minibatches import ListedMinibatches, MakeBatch
from rollick.learning.settings import OffPolicySettings
from rollick.networks.policy import Policy
from rollick.sampling.asking import Reading
from rollick.sampling.fingerprints import fingerprint
from rollick.sampling.sampler import Sampler
from rollick.spaces.spec import CENTRAL_STATE
from rollick.spaces.tree import Array

_REWARD_TOLERANCE = 1e-4  # relative and absolute; an environment may work in float64 and observe in float32


class Hindsight:
    """Makes minibatches with new goals from a replay buffer.

    Args:
        find_sampler: Gives the sampler whose first environment judges steps under new goals.

    Attributes:
        info_keys: The keys of `info` that the buffer must keep, for the environment's methods.
        errors: With priorities, a gradient step writes its rows' errors into this very tensor, `[B]`.
    """

    def __init__(
        self, options: HerReplayBuffer, settings: OffPolicySettings, policy: Policy, find_sampler: Callable[[], Sampler]
    ) -> None:
        goal_spans(policy.record_layout)  # it refuses other spaces
        _require_goal_free_columns(policy)
        self.info_keys = list(settings.info_keys) if options.copy_info_dict else []
        self.errors = torch.zeros(settings.batch_size)
        self._options = options
        self._settings = settings
        self._views = list(policy.action_head.views.values())
        self._inputs = policy.inputs
        self._normalised_goals = _normalised_goals(policy) if options.n_sampled_goal else []
        self._excerpts: ExcerptTable | None = None
        self._find_sampler = find_sampler
        self._last_sampler: weakref.ref[Sampler] | None = None  # weak, so that a dropped model's workers stop at once
        self._has_asked = False
        self._warned_of: set[str] = set()

    def prepare_to_train(self) -> None:
        """Refuse to train without the `info` that was asked for. A model that only acts doesn't need it."""
        self._last_sampler = None  # the model may be about to learn in another's game
        if self._options.copy_info_dict and not self.info_keys:
            raise ConfigError(
                "copy_info_dict=True needs the names of the keys of info that compute_reward reads. Make the model "
                "with info_keys=[...], or leave copy_info_dict out if it reads none."
            )

    def fit_to_store(self, table: Table, buffer: ReplayBuffer) -> Table:
        """A rollout's table, with the buffer's types for `info`. A key's first values may have been whole numbers."""
        self._sampler()  # so that an unfit environment is refused before the warm-up
        keys = self.info_keys
        stored = buffer.table
        for holder, what in ((table, "rollout"), (stored, "replay buffer")):
            if holder is not None and not holder.layout.extras.keys() >= set(keys):
                raise ConfigError(f"compute_reward is to get the keys {keys} of info, but the {what} lacks some.")
        if stored is None or all(table.layout.extras[key] == stored.layout.extras[key] for key in keys):
            return table
        buffer.widen({key: table.layout.extras[key] for key in keys})
        table = copy.copy(table)
        table.include({key: stored.layout.extras[key] for key in keys})
        return table

    def absorb_goals(self, table: Table, rows: Array) -> None:
        """Merge what these rows have achieved into the statistics that desired goals are normalised by.

        Most goals in a minibatch are achieved ones. By the statistics of a goal that never moves, all would be clipped.
        """
        if len(rows):
            for field, achieved_leaf in self._normalised_goals:
                self._inputs.absorb_values(field, table.leaves("obs")[achieved_leaf][rows])

    def minibatches(
        self, buffer: ReplayBuffer, key: int, steps: range, make_batch: MakeBatch
    ) -> Iterator[ListedMinibatches]:
        """The minibatches of the gradient steps with these numbers. Train on each list before taking the next."""
        excerpts = self._excerpts
        if excerpts is None or excerpts.ring is not buffer.ring:
            excerpts = ExcerptTable(buffer, self._options, self._settings, self._views, make_batch)
            self._excerpts = excerpts
        for first in range(0, len(steps), excerpts.most_steps):
            some_steps = steps[first : first + excerpts.most_steps]
            rows = excerpts.draw([mix(mix(key, step), DRAW) for step in some_steps])
            self._judge_again(excerpts, rows)
            minibatches = excerpts.minibatches(len(some_steps), key)
            yield minibatches
            if self._settings.prioritized_replay:
                excerpts.prioritise(self.errors.numpy())

    def _sampler(self) -> Sampler:
        """The sampler to ask. A new one is refused if its environment has no `compute_reward`."""
        sampler = None if self._last_sampler is None else self._last_sampler()
        if sampler is None or sampler.is_closed:
            sampler = self._find_sampler()
            sampler.ask({0: Reading(require_compute_reward)})
            self._last_sampler = weakref.ref(sampler)
        return sampler

    def _judge_again(self, excerpts: ExcerptTable, rows: Array) -> None:
        """Write the rewards and flags of those `rows` that have new goals. The others are a check of the answer."""
        table = excerpts.table
        has_new_goal = excerpts.has_new_goal(rows)
        was_terminated = table["terminated"][rows]
        ended = rows[has_new_goal & was_terminated]
        steps = excerpts.goal_steps(table, rows, self.info_keys)
        ended_steps = None
        if len(ended):
            ended_steps = excerpts.goal_steps(excerpts.ring_table, excerpts.origins_of(ended), self.info_keys)
        answer = self._ask(Reading(judge, steps, ended_steps))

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

    def _ask(self, question: Reading) -> GoalAnswer:
        """The first environment's answer. The first question is also a check that answering changes nothing."""
        sampler = self._sampler()
        before = None if self._has_asked else sampler.ask({0: Reading(fingerprint)})
        answer: GoalAnswer = sampler.ask({0: question})[0]
        self._has_asked = True
        if before is not None and sampler.ask({0: Reading(fingerprint)}) != before:
            self._warn_once(
                "changes",
                "compute_reward or compute_terminated changed the environment's attributes, or drew from its random "
                "generator. Hindsight replay calls them with other goals in the middle of an episode, which that "
                "disturbs. Move such work to step, or give a wrapper methods of those names that change nothing.",
            )
        return answer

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


def _normalised_goals(policy: Policy) -> list[tuple[InputField, int]]:
    """Each normalised input that is a leaf of the desired goal, with the index of the achieved goal's same leaf."""
    inputs = policy.inputs
    paths = [leaf.path for leaf in policy.space_spec.obs.leaves]
    return [
        (field, paths.index(("achieved_goal", *field.leaf.path[1:])))
        for field in inputs.normalized
        if inputs.features.views[field.view].root == "obs" and field.leaf.path[0] == "desired_goal"
    ]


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
