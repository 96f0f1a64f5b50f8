"""What all policies share: their inputs, their settings, and the actors that they hand to a sampler."""

import dataclasses
import inspect
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.features import Features, Images
from rollick.experience.layout import RESERVED, Column, Layout
from rollick.experience.table import Table
from rollick.experience.views import Reader, View, named_views
from rollick.kernels import acting
from rollick.networks.batches import ROWS, PolicyBatch, Rows
from rollick.networks.encoders import Encoder, UserEncoder
from rollick.networks.inputs import Inputs
from rollick.networks.running import Runner
from rollick.sampling.policy_actor import ActionHead, PolicyActor
from rollick.settings import Settings, setting
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array


def factory(name: str, value: Any) -> Any:
    acts_on_tensors = inspect.isroutine(value) and str(getattr(value, "__module__", "")).startswith("torch")
    if not callable(value) or isinstance(value, nn.Module) or acts_on_tensors:
        raise checks.refuse(name, value, "a class, not a name, an instance or a function on tensors")
    return value


def architecture(*towers: str) -> checks.Check:
    """The check of a `net_arch`: a list of widths, or a dict with one for each of the `towers`."""

    def widths(name: str, value: Any) -> list[int]:
        if not isinstance(value, list | tuple):
            per_tower = f", or a dict of such lists with the keys {list(towers)}" if towers else ""
            raise checks.refuse(name, value, f"a list of widths{per_tower}")
        return [checks.whole()(f"{name}[{i}]", width) for i, width in enumerate(value)]

    def check(name: str, value: Any) -> Any:
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], Mapping):  # SB3's older form
            value = value[0]
        if isinstance(value, Mapping) and value and set(value) <= set(towers):
            return {tower: widths(f"{name}[{tower!r}]", value.get(tower, [])) for tower in towers}
        return None if value is None else widths(name, value)

    return check


@dataclasses.dataclass(kw_only=True)
class PolicySettings(Settings):
    net_arch: Any = setting(None, architecture(), "The widths of the hidden layers.")
    activation_fn: Any = setting(nn.ReLU, factory, "The class of the hidden layers' activation.")
    features_extractor_class: Any = setting(None, checks.optional(factory), "An encoder in SB3's convention.")
    features_extractor_kwargs: dict[str, Any] = setting({}, checks.mapping, "The encoder's arguments.")
    normalize_images: bool = setting(True, checks.flag, "Divide pixels by 255.")
    optimizer_class: Any = setting(None, checks.optional(factory), "A torch optimiser, in place of the algorithm's.")
    optimizer_kwargs: dict[str, Any] = setting({}, checks.mapping, "The optimiser's arguments.")

    def widths(self, tower: str, default: list[int]) -> list[int]:
        arch = default if self.net_arch is None else self.net_arch
        return arch[tower] if isinstance(arch, dict) else arch


class Blueprint(NamedTuple):
    """All that a policy is made from."""

    spec: Spec
    settings: Any  # the policy's own, parsed from `policy_kwargs`
    algorithm: Any  # the algorithm's settings
    views: Mapping[str, View]
    images: Images
    memory: str | None  # "lstm" or "gru"


class Outputs(NamedTuple):
    """What `kernels.acting.decide` takes, and further columns to store."""

    outputs: Tensor
    log_std: Tensor | None = None
    noise: Tensor | None = None
    columns: Mapping[str, Tensor] = {}


class Policy(nn.Module):
    """The base of every algorithm's networks.

    A subclass may declare `columns` that it writes at every step, with their initial values, and `views` that it
    reads. Unlike the agent's views, these aren't added to the encoder's input.
    """

    settings_class: ClassVar[type[PolicySettings]]
    moving_properties: ClassVar = {"version": operator.attrgetter("version")}  # for the fused engine to watch
    head_kind: int
    columns: Mapping[str, Any] = {}
    views: Mapping[str, View] = {}

    def __init__(self, plan: Blueprint, own_columns: Mapping[str, Column]) -> None:
        super().__init__()
        self.space_spec, self._settings = plan.spec, plan.settings
        self.observation_space, self.action_space = plan.spec.observation_space, plan.spec.action_space
        columns = {name: Column.declared(name, initial) for name, initial in self.columns.items()}
        views = named_views("views", self.views)
        names = [*columns, *own_columns, *views, *plan.views]
        for name in names:
            if names.count(name) > 1 or (name in columns and name in RESERVED):
                raise ConfigError(f"The name {name!r} is used twice among the columns and views. Rename one.")
        columns = {name: dataclasses.replace(c, is_policys=True) for name, c in (columns | dict(own_columns)).items()}
        views |= plan.views
        self.record_layout = Layout(plan.spec, columns)
        for name, view in views.items():
            Reader(view, self.record_layout)
            _check_feeds_policy(name, view)
        fed = {name: view for name, view in plan.views.items() if view.use != "training"}
        features = Features(self.record_layout, fed, plan.images, self._settings.normalize_images)
        if plan.images == "grids" and not features.has_images:
            raise ConfigError(f"A Cnn policy needs an image, and {self.observation_space} has none. Use 'MlpPolicy'.")
        self.inputs = Inputs(features, plan.algorithm.normalizes("obs"))
        if plan.algorithm.normalize == "obs" and not self.inputs.normalized:
            warnings.warn(
                "normalize='obs' has no effect: discrete parts and images are never normalised.", stacklevel=2
            )
        self.action_head = ActionHead(plan.spec, columns, views, np.zeros(acting.ACTING_STATE_SIZE))
        self.action_head.acting_state[acting.KIND] = self.head_kind
        self.runner = Runner(self, "it was asked for")

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def version(self) -> int:
        """The number of updates that made these weights. Every row carries it as `policy_version`."""
        return int(self.action_head.acting_state[acting.POLICY_VERSION])

    @version.setter
    def version(self, version: int) -> None:
        self.action_head.acting_state[acting.POLICY_VERSION] = version

    @property
    def is_users_class(self) -> bool:
        return not type(self).__module__.startswith("rollick.")

    @property
    def _sees_one_image(self) -> bool:
        """Whether the built-in convolutions are the whole encoder. SB3 then adds no hidden layers by default."""
        fields = self.inputs.features.fields
        return self._settings.features_extractor_class is None and len(fields) == 1 and fields[0].is_image

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs:
        raise NotImplementedError

    def _make_encoder(self) -> Encoder | UserEncoder:
        kind, options = self._settings.features_extractor_class, self._settings.features_extractor_kwargs
        return Encoder(self.inputs, options) if kind is None else UserEncoder(self.inputs, kind, options)

    def batch_reader(self, table: Table) -> Callable[..., PolicyBatch]:
        """A function from row numbers, and `ahead`, to the policy's batch for acting on them."""
        readers, device = self.view_readers(table.layout), self.device
        return lambda rows, ahead=0: PolicyBatch(Rows(table, {ROWS: rows}, device, ROWS, ahead, self.version), readers)

    def view_readers(self, layout: Layout, training: bool = False) -> dict[str, Reader]:
        """Those of all views in a batch for acting, or for training."""
        views = {"mask": View("mask")} if layout.spec.masked else {}
        # A subclass may read the observation itself, even where the encoder takes it from a stack.
        views |= {"obs": View("obs")} if self.is_users_class else {}
        views |= self.inputs.features.views | {
            k: v for k, v in self.action_head.views.items() if training or v.for_acting
        }
        return {name: Reader(view, layout) for name, view in views.items()}

    def copy_of_weights(self) -> dict[str, Array]:
        """A copy of the `state_dict`, in NumPy."""
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def restore_weights(self, weights: Mapping[str, Array]) -> None:
        self.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        self.take_in_edits()

    def as_actor(self, deterministic: bool = False) -> PolicyActor:
        return self.runner.actor(deterministic)

    def encoded_inputs(self, batch: PolicyBatch) -> list[Tensor]:
        """The encoders' input, worked out once for a batch."""
        if not isinstance(batch, PolicyBatch):  # a plain dict will do, outside training
            return self.inputs(batch)
        encoded: list[Tensor] | None = batch.recall(self.inputs)
        if encoded is None:
            encoded = self.inputs(batch)
            batch.keep(self.inputs, encoded)
        return encoded

    def take_in_edits(self) -> None:
        """Take in whatever was done to the module from outside."""
        self.runner.refresh()


def _check_feeds_policy(name: str, view: View) -> None:
    if view.use != "training" and not view.known_before_acting:
        raise ConfigError(f"The view {name!r} feeds the policy, but {view.why_not_acting}")
    if view.use == "acting" or view.every != 1:
        raise ConfigError(
            f"The view {name!r} has use='acting' or every={view.every}, but a policy must see the same at every row, "
            "in acting and in training. Such views are for a Sampler."
        )
