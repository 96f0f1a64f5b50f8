"""`pretrain`: from a data set or a teacher to a model that `learn` can go on with."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rollick import checks
from rollick.envs.vectors import vec_normalize_in
from rollick.errors import ConfigError, RollickError
from rollick.experience.dataset import Dataset
from rollick.experience.layout import Layout
from rollick.experience.log_arrays import RowName, plain_row_name
from rollick.experience.log_table import has_past, stray_observations, table_of
from rollick.experience.logged_rows import LoggedRows, concatenated
from rollick.experience.table import Table
from rollick.experience.views import history_for
from rollick.learning.anchor import Anchor
from rollick.learning.anchor_limit import NARROWEST, AnchorLimit
from rollick.learning.cloning import labels_for
from rollick.learning.critics import acts_by_values, has_critic
from rollick.learning.dataset_source import held_out_rows
from rollick.learning.replay_source import ReplaySource
from rollick.networks.devices import deterministic
from rollick.networks.targets import Target
from rollick.seeding import Purpose, generator
from rollick.spaces.spec import CENTRAL_STATE, has_mask
from rollick.spaces.tree import Array
from rollick.training.fitting import Fitting
from rollick.training.parts import ModelParts, NoSpacesError
from rollick.training.predict import common_fallback
from rollick.training.pretraining_display import PretrainingDisplay
from rollick.training.teacher import Teacher, play, sampler_for_teacher

_TEACHER_STEPS = 20_000
_TEACHER_ROUNDS = 5
_ANCHOR_STEPS = 20_000
_WIDE = 1.0  # nats: a policy gradient needs no knowledge of actions that the teacher never took
_DENSE_RATE = 3e-3
_IMAGE_RATE = 5e-4


@dataclasses.dataclass(kw_only=True)
class PretrainArguments:
    """The keywords of `Model.pretrain`, which describes them. Making this object checks them."""

    n_epochs: int | None
    batch_size: int
    learning_rate: float | None
    held_out: float
    n_steps: int | None
    n_rounds: int | None
    anchor_steps: int | None
    progress_bar: bool

    def __post_init__(self) -> None:
        count = checks.optional(checks.whole())
        self.n_epochs = count("n_epochs", self.n_epochs)
        self.batch_size = checks.whole()("batch_size", self.batch_size)
        self.learning_rate = checks.optional(checks.positive)("learning_rate", self.learning_rate)
        self.held_out = checks.real(0, 0.9)("held_out", self.held_out)
        self.n_steps = count("n_steps", self.n_steps)
        self.n_rounds = count("n_rounds", self.n_rounds)
        self.anchor_steps = checks.optional(checks.whole(0))("anchor_steps", self.anchor_steps)
        self.progress_bar = checks.flag("progress_bar", self.progress_bar)


def pretrain(parts: ModelParts, data: object, arguments: PretrainArguments, can_be_anchored: bool) -> None:
    """Clone the teacher that `data` is or describes into the model with these parts."""
    _check_call(parts, data, arguments)
    if not parts.is_built:
        raise NoSpacesError("policy")
    anchor_steps = arguments.anchor_steps
    if anchor_steps and not can_be_anchored:
        raise ConfigError(
            f"anchor_steps has no effect on {parts.kind.algorithm}, whose steps follow no loss. Leave it out."
        )
    if anchor_steps is None:
        anchor_steps = _ANCHOR_STEPS if can_be_anchored else 0
    parts.prepare_to_train()
    device = parts.learner.policy.device
    with contextlib.closing(PretrainingDisplay(arguments.progress_bar)) as display, deterministic(device):
        pretraining = _Pretraining(parts, arguments, display)
        if isinstance(data, Dataset):
            pretraining.learn_from_dataset(data)
        else:
            assert callable(data)
            pretraining.learn_from_teacher(data)
        pretraining.conclude(anchor_steps)


def _check_call(parts: ModelParts, data: object, arguments: PretrainArguments) -> None:
    if isinstance(data, Dataset):
        for name in ("n_steps", "n_rounds"):
            if getattr(arguments, name) is not None:
                raise ConfigError(f"{name} has an effect only with a function as the teacher. Leave it out.")
    elif hasattr(data, "predict"):
        raise ConfigError("To clone a model, pass a function: lambda obs: teacher.predict(obs, deterministic=True)[0]")
    elif not callable(data) or isinstance(data, type):
        raise ConfigError(
            f"pretrain takes a rollick.Dataset, or a function from one observation to an action, not {data!r:.80}. "
            "See Dataset.from_arrays, from_dataframe, from_rollout and from_minari."
        )
    if parts.run is not None:
        raise RollickError("pretrain can't be called while learn is running.")
    wrapper = vec_normalize_in(parts.environments.env)
    if wrapper is not None and (wrapper.norm_obs or wrapper.norm_reward):
        raise ConfigError(
            "pretrain can't be used under a VecNormalize, whose statistics would change under the cloned policy. Leave "
            "that wrapper out, and make the model with normalize=True."
        )


def _layout_in_training(parts: ModelParts) -> Layout:
    """That of the policy's rows. They have masks if its present environment has, whatever it was made for."""
    layout = parts.learner.policy.record_layout
    sampler = parts.environments.sampler
    if sampler is None or len(sampler.agent_groups.groups) > 1:
        return layout
    return Layout(dataclasses.replace(layout.spec, masked=sampler.agent_groups.groups[0].masked), layout.extras)


class _Pretraining:
    """One call of `pretrain`. Rows come in one lesson or in several, and each is followed by cloning on all so far."""

    def __init__(self, parts: ModelParts, arguments: PretrainArguments, display: PretrainingDisplay) -> None:
        self._parts = parts
        self._policy = parts.learner.policy
        self._layout = _layout_in_training(parts)
        self._arguments = arguments
        self._display = display
        usual_rate = _IMAGE_RATE if self._policy.inputs.features.has_images else _DENSE_RATE
        self._fitting = Fitting(parts, arguments.n_epochs, arguments.batch_size, arguments.learning_rate or usual_rate)
        self._splitter = generator(parts.learner.seed, Purpose.PRETRAINING, parts.progress.num_updates, 0)
        self._history = history_for(view for view in self._policy.action_head.views.values() if view.root != "noise")
        self._is_held_out = np.zeros(0, bool)
        self._uses_rewards = False
        self._lacks_final_observations = False
        for column in ("log_prob", "policy_version"):
            self._refuse_inputs_from(column, "Leave that view out")

    def learn_from_dataset(self, data: Dataset) -> None:
        """Clone the actions of a data set."""
        logged = data.rows
        spec = self._layout.spec
        if logged.reward is None:
            self._refuse_inputs_from("reward", "Give the data its rewards")
        table = self._table_of(logged, data.row_name)
        for doubt in self._doubts_about(data, table):
            warnings.warn(doubt, stacklevel=4)
        if spec.state is not None and CENTRAL_STATE not in logged.observed and logged.reward is not None:
            warnings.warn(
                "The critic reads the game's central state, which the data lacks, so its rewards go unused. Collect "
                "with Sampler(..., central_state=True), or give a function as the teacher.",
                stacklevel=4,
            )
            logged = dataclasses.replace(logged, reward=None)
        self._clone("Cloning", logged, table, [leaf[: len(logged)] for leaf in table.leaves("action")])

    def _refuse_inputs_from(self, column: str, advice: str) -> None:
        """Refuse a policy that acts on a column that the rows lack. It would be cloned on zeros."""
        for name, view in self._policy.action_head.views.items():
            if view.root == column and view.for_acting:
                raise ConfigError(
                    f"The policy's view {name!r} reads {column}, which the teacher's rows lack. {advice}."
                )

    def _doubts_about(self, data: Dataset, table: Table) -> Iterator[str]:
        """What is allowed in a data set, but may well be a mistake."""
        logged = data.rows
        spec = self._layout.spec
        if data.spec is None or data.spec.observation_space != spec.observation_space:
            for finding in stray_observations(table, data.row_name):
                yield f"{finding} Check the order and the units of the data's columns."
        counts_steps = any(view.root == "t" for view in self._policy.action_head.views.values())
        if not data.knows_episodes and (logged.reward is not None or self._history or counts_steps):
            yield (
                "The data doesn't say where its episodes end, so returns, views and memory take it as one episode. "
                "Give it terminated and truncated, or episode."
            )
        breaks_off = logged.is_last & ~logged.terminated & ~logged.truncated
        if self._history and breaks_off[:-1].sum() > len(logged) / 2:
            yield "Most rows of the data don't follow the row before them, so views and memory see no past. Sort them."
        if spec.masked and "mask" not in logged.observed and not has_mask(spec.observation_space):
            yield "The environment has action masks and the data has none, so every action counts as legal in it."

    def learn_from_teacher(self, function: Callable[[Any], Any]) -> None:
        """Play the teacher and clone it. In each further round the clone plays, and the teacher corrects it."""
        n_rounds = self._arguments.n_rounds or _TEACHER_ROUNDS
        n_steps = -(-(self._arguments.n_steps or _TEACHER_STEPS) // n_rounds)
        teacher = Teacher(function)
        lessons = []
        with sampler_for_teacher(self._parts) as sampler:
            for number in range(1, n_rounds + 1):
                who = "teacher" if number == 1 else "clone"
                stage = f"Round {number} of {n_rounds}"
                if number == 2:  # the teacher's episodes lack the past that the policy's views and memory read
                    sampler.reset()
                self._display.show(f"{stage}, the {who} plays", 0, n_steps, {})
                lesson = play(sampler, teacher if number == 1 else self._policy.as_actor(), teacher, n_steps)
                metrics = {} if lesson.mean_return is None else {f"{who}_return": lesson.mean_return}
                self._display.show(f"{stage}, the {who} plays", n_steps, n_steps, metrics)
                self._record(metrics)

                lessons.append(lesson)
                logged = concatenated([each.rows for each in lessons])
                by_leaf = zip(*(each.teachers_actions for each in lessons), strict=True)
                actions = [np.concatenate(leaves) for leaves in by_leaf]
                self._clone(f"{stage}, cloning", logged, self._table_of(logged, plain_row_name), actions)

    def conclude(self, anchor_steps: int) -> None:
        """Fit the critic, and leave the model with all that lets `learn` go on from the clone."""
        parts = self._parts
        policy = self._policy
        fitting = self._fitting
        if self._uses_rewards and has_critic(policy, parts.kind.uses_replay):
            self._record(fitting.fit_critic(functools.partial(self._display.show, "Fitting the critic")))
        with parts.guard.weights:
            for name, module in policy.named_children():
                online = getattr(policy, name.removesuffix("_target"))
                if isinstance(module, Target) and online is not module:
                    module.follow(online, tau=1.0)
            parts.learner.pretrained.anchor = self._anchor(anchor_steps) if anchor_steps else None
            if self._uses_rewards and isinstance(parts.source, ReplaySource) and self._suits_replay(parts.source):
                parts.learner.pretrained.replay_start.add(parts.source.buffer, fitting.source.table, self._n_streams())
            policy.take_in_edits()

    def _suits_replay(self, source: ReplaySource) -> bool:
        """Whether the rows have all that the source reads. If not, this warns."""
        hindsight = source.settings.hindsight()
        if hindsight is not None and hindsight.copy_info_dict:
            lack = "the keys of info that compute_reward is to get"
        elif hindsight is not None and self._lacks_final_observations:
            lack = "the goal that each episode's last step achieved. Give it next_obs"
        else:
            return True
        warnings.warn(f"The replay buffer isn't filled, since the data lacks {lack}.", stacklevel=5)
        return False

    def _anchor(self, n_steps: int) -> Anchor:
        """The anchor to the policy as it is. It starts narrow where the policy is to follow a Q function."""
        follows_q = self._parts.kind.uses_replay or acts_by_values(self._policy)
        now = self._parts.progress.num_updates
        limit = AnchorLimit(first=NARROWEST if follows_q else _WIDE, n_steps=n_steps, origin=now, block_start=now)
        return Anchor(self._policy, limit, self._fitting.scales.temperature, self._fitting.acting_parameters)

    def _table_of(self, logged: LoggedRows, row_name: RowName) -> Table:
        policy = self._policy
        spec = self._layout.spec
        fallback = common_fallback(spec, self._parts.settings.fallback_action)
        fallback_mask = None if fallback is None or not spec.masked else spec.action.mask_of(fallback)
        table = table_of(logged, self._layout, self._history, row_name, fallback_mask)
        if "draw" in table.layout.extras:
            table["draw"][:] = labels_for(policy, table.leaves("action")).reals
        return table

    def _clone(self, stage: str, logged: LoggedRows, table: Table, teachers_actions: list[Array]) -> None:
        """Clone on rows that begin with those of the last call, which stay held out if they were."""
        parts = self._parts
        new_rows = logged.is_last[len(self._is_held_out) :]
        newly_held_out = held_out_rows(new_rows, self._arguments.held_out, self._splitter)
        self._is_held_out = np.concatenate([self._is_held_out, newly_held_out])
        self._uses_rewards = logged.reward is not None
        self._lacks_final_observations = logged.finals is None and bool(logged.terminated.any())
        labels = labels_for(self._policy, teachers_actions)
        self._fitting.take_rows(logged, table, labels, has_past(logged, self._history), self._is_held_out)
        self._record(self._fitting.clone(functools.partial(self._display.show, stage)))
        with parts.guard.weights:
            self._policy.action_head.count_update()
            parts.learner.pretrained.is_cloned = True
            parts.source.set_exploration()

    def _record(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._parts.logger.record(f"pretrain/{name}", value)

    def _n_streams(self) -> int:
        """How many streams the model plays, as far as that is known before `learn`."""
        sampler = self._parts.environments.sampler
        if sampler is None:
            return self._parts.settings.n_envs or 1
        return sampler.n_envs * len(sampler.agent_groups.agents)
