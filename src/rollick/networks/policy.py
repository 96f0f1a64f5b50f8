"""What all policies share: their inputs, their settings, and the actors that they hand to a sampler."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollick import checks
from rollick.envs.recorder import write_column
from rollick.errors import BadValueError, ConfigError
from rollick.experience.features import Features, Images
from rollick.experience.layout import RESERVED, Column, Layout
from rollick.experience.table import Table
from rollick.experience.views import Batch, Reader, View, named_views
from rollick.kernels import acting
from rollick.kernels.heads import Head
from rollick.kernels.views import Encoding
from rollick.networks.encoders import Encoder, UserEncoder
from rollick.networks.flat import ACTIVATIONS, FlatWeights, Part
from rollick.networks.inputs import Inputs, Tensors
from rollick.sampling.actors import Acting
from rollick.sampling.fused import Conduct, FusedActor, Network, PolicyActor, Stack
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

    _settings_class: ClassVar[type[PolicySettings]]
    _kind: int
    columns: Mapping[str, Any] = {}
    views: Mapping[str, View] = {}
    _epsilon = 0.0
    """The chance of a uniform action in `predict`. A warm-up doesn't raise it."""

    def __init__(self, plan: Blueprint, own_columns: Mapping[str, Column]) -> None:
        super().__init__()
        self._spec, self._settings = plan.spec, plan.settings
        self.observation_space, self.action_space = plan.spec.observation_space, plan.spec.action_space
        columns = {name: Column.declared(name, initial) for name, initial in self.columns.items()}
        views = named_views("views", self.views)
        names = [*columns, *own_columns, *views, *plan.views]
        for name in names:
            if names.count(name) > 1 or (name in columns and name in RESERVED):
                raise ConfigError(f"The name {name!r} is used twice among the columns and views. Rename one.")
        columns = {name: dataclasses.replace(c, is_policys=True) for name, c in (columns | dict(own_columns)).items()}
        views |= plan.views
        self._layout = Layout(plan.spec, columns)
        for name, view in views.items():
            Reader(view, self._layout)
            _check_feeds_policy(name, view)
        fed = {name: view for name, view in plan.views.items() if view.use != "training"}
        features = Features(self._layout, fed, plan.images, self._settings.normalize_images)
        if plan.images == "grids" and not features.has_images:
            raise ConfigError(f"A Cnn policy needs an image, and {self.observation_space} has none. Use 'MlpPolicy'.")
        self.inputs = Inputs(features, plan.algorithm.normalizes("obs"))
        if plan.algorithm.normalize == "obs" and not self.inputs.normalized:
            warnings.warn(
                "normalize='obs' has no effect: discrete parts and images are never normalised.", stacklevel=2
            )
        self._conduct = Conduct(plan.spec, columns, views, np.zeros(acting.N_KNOBS))
        self._conduct.knobs[acting.KIND] = self._kind
        self._flat: FlatWeights | None = None
        self._actors: dict[bool, PolicyActor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_actors": {}}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def version(self) -> int:
        """The number of updates that made these weights. Every row carries it as `policy_version`."""
        return int(self._conduct.knobs[acting.POLICY_VERSION])

    @version.setter
    def version(self, version: int) -> None:
        self._conduct.knobs[acting.POLICY_VERSION] = version

    @property
    def _is_custom(self) -> bool:
        return not type(self).__module__.startswith("rollick.")

    @property
    def _sees_one_image(self) -> bool:
        """Whether the built-in convolutions are the whole encoder. SB3 then adds no hidden layers by default."""
        fields = self.inputs.features.fields
        return self._settings.features_extractor_class is None and len(fields) == 1 and fields[0].is_image

    def _act(self, batch: Tensors, greedy: bool) -> Outputs:
        raise NotImplementedError

    def _make_encoder(self) -> Encoder | UserEncoder:
        kind, options = self._settings.features_extractor_class, self._settings.features_extractor_kwargs
        return Encoder(self.inputs, options) if kind is None else UserEncoder(self.inputs, kind, options)

    def _reader(self, table: Table, training: bool = False) -> Callable[..., Tensors]:
        """A function from row numbers (and `ahead` and `lengths`) to the policy's batch for them."""
        views = {"mask": View("mask")} if table.layout.spec.masked else {}
        # A subclass may read the observation itself, even where the encoder takes it from a stack.
        views |= {"obs": View("obs")} if self._is_custom else {}
        views |= self.inputs.features.views | {
            k: v for k, v in self._conduct.views.items() if training or v._for_acting
        }
        readers, device = {name: Reader(view, table.layout) for name, view in views.items()}, self.device
        return lambda rows, ahead=0, lengths=None: Tensors(Batch(table, rows, readers, ahead), device, lengths)

    def _weights(self) -> dict[str, Array]:
        """A copy of the `state_dict`, in NumPy."""
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def _set_weights(self, weights: Mapping[str, Array]) -> None:
        self.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        self._sync()

    def _as_actor(self, deterministic: bool = False) -> PolicyActor:
        self._sync()
        if deterministic not in self._actors:
            self._actors[deterministic] = (
                TorchActor(self, deterministic)
                if self._flat is None
                else FusedActor(self._conduct, deterministic, self.inputs.features, self._network(self._flat))
            )
        return self._actors[deterministic]

    # The fused engine.

    def _obstacle(self) -> str | None:
        """Why the fused engine can't run this policy."""
        fields = self.inputs.features.fields
        reasons = {
            "the policy is a class of the user's": self._is_custom,
            "the features extractor is the user's": self._settings.features_extractor_class is not None,
            "the policy has convolutions": self.inputs.features.has_images,
            "the activation is neither Tanh nor ReLU": self._settings.activation_fn not in ACTIVATIONS,
            "an input is float16": any(field.leaf.dtype == np.float16 for field in fields),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _flat_parts(self) -> Sequence[Part]:
        """All parameters, in the order that the algorithm's kernel expects."""
        raise NotImplementedError

    def _encoding(self, layout: Layout) -> Encoding:
        return self.inputs.features.encoding(layout)

    def _head(self, layout: Layout) -> Head:
        return self._conduct.head(layout)

    def _network(self, flat: FlatWeights) -> Network:
        return Network(flat.weights, Stack(flat.towers[0]))

    def _fuse(self) -> None:
        self._flat, self._actors = FlatWeights(self._flat_parts()), {}

    def _sync(self) -> None:
        """Let the kernels see what was done to the module since they last ran."""
        if self._flat is not None:
            self._flat.sync()
            self.inputs.publish()


def _check_feeds_policy(name: str, view: View) -> None:
    if view.use != "training" and not view._known_before_acting:
        raise ConfigError(f"The view {name!r} feeds the policy, but {view._why_not_acting}")
    if view.use == "acting" or view.every != 1:
        raise ConfigError(
            f"The view {name!r} has use='acting' or every={view.every}, but a policy must see the same at every row, "
            "in acting and in training. Such views are for a Sampler."
        )


_NO_NOISE = np.zeros((1, 0), np.float32)


def _floats(tensor: Tensor) -> Array:
    return tensor.detach().float().cpu().contiguous().numpy()


class TorchActor(PolicyActor):
    batch_invariant = False

    def __init__(self, policy: Policy, greedy: bool) -> None:
        super().__init__(policy._conduct, greedy)
        self.policy = policy
        self.on_cpu = policy.device.type == "cpu"

    def bind(self, table: Table, views: Mapping[str, View], written: set[str]) -> Acting:
        policy, head, read = self.policy, self.conduct.head(table.layout), self.policy._reader(table)
        expected = set(self.columns) - {"log_prob", "draw", "noise"}  # those three are `decide`'s

        def act(rows: Array) -> int:
            if policy.training:
                policy.eval()
            with torch.inference_mode():
                outputs, log_std, noise, columns = policy._act(read(rows), self.greedy)
                scores = _floats(outputs)
                spread = scores if log_std is None else _floats(log_std)
                offsets = _NO_NOISE if noise is None else _floats(noise)
            unsound = acting.decide(table.records, rows, self.greedy, self.conduct.knobs, head, scores, spread, offsets)
            try:
                if columns.keys() != expected:
                    raise BadValueError(f"it returns {sorted(columns)}, but declares {sorted(expected)}")
                for name, value in columns.items():
                    write_column(table, name, rows, value.detach().cpu().numpy(), rows.shape)
            except BadValueError as error:
                raise ConfigError(f"The policy's columns don't fit: {error}.") from None
            return unsound

        return act
