"""`Policy`, the base of every algorithm's networks, and the `Runner` that runs one outside a gradient step.

Each of the two holds the other, which is why they share a module.
"""

import dataclasses
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from rollick.errors import ConfigError
from rollick.experience.features import CENTRAL_VIEW, Features, leaves_under
from rollick.experience.layout import RESERVED, Column, Layout
from rollick.experience.table import Table
from rollick.experience.views import Reader, View, named_views
from rollick.kernels import acting
from rollick.networks.batches import ROWS, BatchReader, PolicyBatch, Rows
from rollick.networks.blueprint import Blueprint, NormalizeOptions, PolicySettings
from rollick.networks.critic_inputs import CriticOnlyEncoder
from rollick.networks.devices import deterministic, to_arrays
from rollick.networks.encoders import Encoder, UserEncoder
from rollick.networks.inputs import Inputs
from rollick.networks.sb3_inputs import SB3Inputs, is_sb3_extractor
from rollick.networks.torch_actor import Outputs, TorchActor
from rollick.sampling.policy_actor import ActionHead, LiveActor, PolicyActor
from rollick.spaces.spec import CENTRAL_STATE, Spec
from rollick.spaces.tree import Array

RowFunction = Callable[[Any, PolicyBatch], Sequence[Tensor]]
"""Takes a policy, of whichever class, and a batch. Returns `[B, ...]` tensors in which no row depends on another."""

PredictFunction = Callable[[Any, Any, Any, bool, Any, Any], tuple[Any, Any]]
"""Takes the arguments of `predict` in their order, and returns the actions and the next state."""

_ROWS_AT_ONCE = 1024


class Policy(nn.Module):
    """The base of every algorithm's networks. A subclass makes its modules, and defines `acting_outputs`.

    Args:
        plan: The spaces and the settings.
        own_columns: The columns that this kind of policy always stores, such as "value".

    Attributes:
        settings_class: The class that parses `policy_kwargs`.
        head_kind: What the networks' outputs mean: one of the kinds in `kernels.acting`, such as `DISTRIBUTION`.
        has_distribution: Whether the networks give a distribution of actions. If not, exploration is the algorithm's.
        columns: What a subclass writes at every step: the name and the initial value of each column.
        views: What a subclass reads from its batch. Unlike the model's `views`, these aren't fed to the encoder.
        space_spec: The environment's spaces. They have a central state only if the critic reads it.
        record_layout: The layout of a row that has the policy's columns.
        inputs: The module that turns a batch into the encoders' input.
        action_head: How outputs become stored actions. The policy shares it with its actors.
        runner: What makes the policy's actors, on either engine.
    """

    settings_class: ClassVar[type[PolicySettings]]
    moving_properties: ClassVar = {"version": operator.attrgetter("version")}  # for the fused engine to watch
    head_kind: int
    has_distribution: ClassVar[bool] = True
    columns: Mapping[str, Any] = {}
    views: Mapping[str, View] = {}

    def __init__(self, plan: Blueprint[PolicySettings, NormalizeOptions], own_columns: Mapping[str, Column]) -> None:
        super().__init__()
        self.space_spec = spec = _spec_to_read(plan)
        self._settings = plan.settings
        self.observation_space = plan.spec.observation_space
        self.action_space = plan.spec.action_space

        declared_columns = {name: Column.declared(name, initial) for name, initial in self.columns.items()}
        declared_views = named_views("views", self.views)
        if spec.state is not None:
            declared_views = {**declared_views, CENTRAL_STATE: CENTRAL_VIEW}
        _check_names(declared_columns, other_names=[*own_columns, *declared_views, *plan.views])
        columns = {
            name: dataclasses.replace(column, written_by_policy=True)
            for name, column in {**declared_columns, **own_columns}.items()
        }
        views = {**declared_views, **plan.views}
        self.record_layout = Layout(spec, columns)
        for name, view in views.items():
            _check_view(name, view, self.record_layout)

        self.inputs = _make_inputs(plan, self.record_layout)
        self.action_head = ActionHead(spec, columns, views, np.zeros(acting.ACTING_STATE_SIZE))
        self.action_head.acting_state[acting.KIND] = self.head_kind
        self.runner = Runner(self, reason="it was asked for")

    @property
    def device(self) -> torch.device:
        """The device that the weights are on."""
        return next(self.parameters()).device

    @property
    def version(self) -> int:
        """The number of updates that made these weights. Every row carries it as `policy_version`."""
        return int(self.action_head.acting_state[acting.POLICY_VERSION])

    @version.setter
    def version(self, version: int) -> None:
        self.action_head.acting_state[acting.POLICY_VERSION] = version

    @property
    def optimizer(self) -> Any:
        """Whatever the user has assigned. Unlike in SB3, the engine has the optimisers, and never reads this."""
        if "optimizer" not in vars(self):
            raise AttributeError("optimizer")
        return vars(self)["optimizer"]

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        warnings.warn(
            "Training doesn't use policy.optimizer, as it would in Stable-Baselines3. Put optimizer_class and "
            "optimizer_kwargs in policy_kwargs, and assign model.learning_rate to change the rate.",
            stacklevel=3,  # beyond `nn.Module.__setattr__`
        )
        vars(self)["optimizer"] = optimizer

    @property
    def is_users_class(self) -> bool:
        """Whether the policy's class is defined outside Rollick."""
        return not type(self).__module__.startswith("rollick.")

    @property
    def _sees_one_image(self) -> bool:
        """Whether the built-in convolutions are the whole encoder. SB3's default `net_arch` is then another."""
        fields = [*self.inputs.features.fields, *self.inputs.features.critic_fields]
        return self._settings.features_extractor_class is None and len(fields) == 1 and fields[0].is_image

    def _make_encoder(self) -> Encoder | UserEncoder:
        """A new encoder with weights of its own: the user's features extractor, or else the built-in one."""
        extractor_class = self._settings.features_extractor_class
        options = self._settings.features_extractor_kwargs
        if extractor_class is None:
            return Encoder(self.inputs, options)
        return UserEncoder(self.inputs, extractor_class, options)

    def _make_critic_only_encoder(self) -> CriticOnlyEncoder | None:
        """A new encoder of `self.inputs.for_critic(batch)`. None if the critic sees only what the actor does."""
        fields = self.inputs.features.critic_fields
        return CriticOnlyEncoder(fields) if fields else None

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs:
        """Run the networks for rows that wait for an action. With `greedy`, the actions will have no noise."""
        raise NotImplementedError

    def encoded_inputs(self, batch: PolicyBatch) -> list[Tensor]:
        """The encoders' input, `self.inputs(batch)`. It is worked out once for a batch, however many read it."""
        if not isinstance(batch, PolicyBatch):  # a plain dict will do, outside training
            return self.inputs(batch)
        encoded: list[Tensor] | None = batch.recall(self.inputs)
        if encoded is None:
            encoded = self.inputs(batch)
            batch.keep(self.inputs, encoded)
        return encoded

    def view_readers(self, layout: Layout, training: bool = False) -> dict[str, Reader]:
        """A reader for each entry of the policy's batch. With `training`, the views for training alone are included."""
        views = {}
        if layout.spec.masked:
            views["mask"] = View("mask")
        if self.is_users_class:  # it may read the observation itself, even where the encoder takes it from a stack
            views["obs"] = View("obs")
        views |= self.inputs.features.views
        views |= {name: view for name, view in self.action_head.views.items() if training or view.for_acting}
        return {name: Reader(view, layout) for name, view in views.items()}

    def batch_reader(self, table: Table) -> BatchReader:
        """Make the function that reads rows of `table` as the policy's batch for acting."""
        readers = self.view_readers(table.layout)
        device = self.device

        def read_batch(rows: Array, ahead: int = 0) -> PolicyBatch:
            return PolicyBatch(Rows(table, {ROWS: rows}, device, ahead=ahead, version=self.version), readers)

        return read_batch

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
        *,
        reward: Any = None,
    ) -> tuple[Any, Any]:
        """The model's `predict`, but as in SB3 a policy of DQN, TD3 or DDPG never explores. A copy has it too."""
        runner = self.runner
        if runner.predictor is None:
            if runner.make_predictor is None:
                raise ConfigError("Only a policy that a model has made can predict. Use model.policy, or a copy of it.")
            runner.predictor = runner.make_predictor(self)
        greedy = bool(deterministic) or not self.has_distribution
        return runner.predictor(observation, state, episode_start, greedy, action_masks, reward)

    def as_actor(self, deterministic: bool = False) -> PolicyActor:
        """The policy in the form that a sampler runs. The actor reads the policy's own weights, and has no copy."""
        return self.runner.actor(deterministic)

    def copy_of_weights(self) -> dict[str, Array]:
        """A copy of the `state_dict`, in NumPy."""
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def restore_weights(self, weights: Mapping[str, Array]) -> None:
        """Load weights that `copy_of_weights` returned."""
        self.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        self.take_in_edits()

    def take_in_edits(self) -> None:
        """Make the actors follow any change to the policy's modules, hooks or attributes since the last call."""
        self.runner.refresh()


class Runner:
    """Makes a policy's actors, and runs it on rows of a table. The fused engine has a subclass that compiles both.

    Attributes:
        engine: "torch" or "fused".
        reason: Why the policy runs on that engine, as a clause to follow "since".
        edits: How often the user's code has had a chance to change the policy.
        epsilon: The chance of a uniform action in `predict`. A warm-up doesn't raise it.
        predictor: What `predict` calls. It is the model's, and a copy of the policy starts without one.
        make_predictor: Makes a predictor for such a copy.
    """

    engine = "torch"
    predictor: PredictFunction | None = None
    make_predictor: Callable[[Policy], PredictFunction] | None = None

    def __init__(self, policy: Policy, reason: str) -> None:
        self.policy = policy
        self.reason = reason
        self.edits = 0
        self.epsilon = 0.0
        self._actors: dict[bool, LiveActor] = {}  # by whether they are greedy

    def __getstate__(self) -> Mapping[str, Any]:
        return vars(self) | {"_actors": {}, "predictor": None}

    def actor(self, greedy: bool) -> LiveActor:
        """The policy as it is now, in the form that a sampler runs. Later calls return the same object."""
        self.refresh()
        if greedy not in self._actors:
            self._actors[greedy] = LiveActor(self._make_actor(greedy))
        return self._actors[greedy]

    def refresh(self) -> None:
        """Note that the user's code may have changed the policy."""
        self.edits += 1

    def forget_actors(self) -> None:
        """Have `actor` make new actors. Call it after the policy has moved to another device."""
        self._actors = {}

    def _make_actor(self, greedy: bool) -> PolicyActor:
        return TorchActor(self.policy, greedy)

    def each_row(self, function: RowFunction, table: Table, rows: Array, ahead: int = 0) -> list[Array]:
        """Apply `function` to at least one row, without gradients, and return each of its results in float32.

        With `ahead=1`, the function is given the states that follow the rows.
        """
        read_batch = self.policy.eval().batch_reader(table)
        blocks = []
        with torch.no_grad(), deterministic(self.policy.device):
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                batch = read_batch(rows[first : first + _ROWS_AT_ONCE], ahead)
                blocks.append([result.float() for result in function(self.policy, batch)])
            return to_arrays([torch.cat(parts) for parts in zip(*blocks, strict=True)])


def critic_sees_more(plan: Blueprint[PolicySettings, NormalizeOptions]) -> bool:
    """Whether the algorithm's settings give the critic inputs that the actor network lacks."""
    return bool(getattr(plan.algorithm, "central_critic", False) or getattr(plan.algorithm, "critic_only_keys", ()))


def _spec_to_read(plan: Blueprint[PolicySettings, NormalizeOptions]) -> Spec:
    """The environment's spaces, without a central state that is recorded only for another learner."""
    if not getattr(plan.algorithm, "central_critic", False):  # an algorithm without a critic lacks the setting
        return dataclasses.replace(plan.spec, state_space=None)
    if plan.spec.state_space is None:
        raise ConfigError(
            "central_critic=True needs a game's central state, and these spaces come without one. An agent that was "
            "saved without a central critic can't be given one."
        )
    return plan.spec


def _make_inputs(plan: Blueprint[PolicySettings, NormalizeOptions], layout: Layout) -> Inputs:
    """The module that prepares the observation and the model's views for an encoder."""
    encoder_views = {name: view for name, view in plan.views.items() if view.use != "training"}
    critic_only = leaves_under(plan.spec.obs, getattr(plan.algorithm, "critic_only_keys", ()))
    features = Features(layout, encoder_views, plan.images, plan.settings.normalize_images, critic_only)
    takes_sb3s_inputs = plan.settings.extractor_inputs == "sb3"
    takes_any_space = takes_sb3s_inputs or is_sb3_extractor(plan.settings.features_extractor_class)
    if plan.images == "grids" and not features.has_images and not takes_any_space:
        raise ConfigError(f"A Cnn policy needs an image, and {plan.spec.observation_space} has none. Use 'MlpPolicy'.")
    normalize = plan.algorithm.normalizes("obs")
    inputs = SB3Inputs(features, normalize, layout) if takes_sb3s_inputs else Inputs(features, normalize)
    if plan.algorithm.normalize == "obs" and not inputs.normalized:
        warnings.warn("normalize='obs' has no effect: discrete parts and images are never normalised.", stacklevel=3)
    return inputs


def _check_names(declared_columns: Mapping[str, Column], other_names: list[str]) -> None:
    """Refuse a name that two columns or views share, and a declared column with the name of a built-in one."""
    names = [*declared_columns, *other_names]
    for name in names:
        hides_built_in = name in declared_columns and name in RESERVED
        if names.count(name) > 1 or hides_built_in:
            raise ConfigError(f"The name {name!r} is used twice among the columns and views. Rename one.")


def _check_view(name: str, view: View, layout: Layout) -> None:
    """Refuse a view that a policy can't read, or that would differ between acting and training."""
    Reader(view, layout)  # it refuses an unknown column
    if view.use != "training" and not view.known_before_acting:
        raise ConfigError(f"The view {name!r} feeds the policy, but {view.why_not_acting}")
    if view.use == "acting" or view.every != 1:
        raise ConfigError(
            f"The view {name!r} has use='acting' or every={view.every}, but a policy must see the same at every row, "
            "in acting and in training. Such views are for a Sampler."
        )
