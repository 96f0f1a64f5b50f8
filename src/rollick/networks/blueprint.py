"""What a policy is made from: the spaces, its own settings, and a few of its algorithm's."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import nn

from rollick import checks
from rollick.experience.features import Images
from rollick.experience.views import View
from rollick.settings import Settings, setting
from rollick.spaces.spec import Spec

NetArch = list[int] | dict[str, list[int]] | None
"""The widths of the hidden layers: one list for all networks, a list for each by its name, or None for the default."""

Activation = Callable[[], nn.Module]
"""The class of an activation, such as `nn.ReLU`."""


def check_factory(name: str, value: Any) -> Any:
    """Check a setting that is called to make an object: `nn.ReLU` passes, but `nn.ReLU()` and `torch.relu` don't."""
    acts_on_tensors = inspect.isroutine(value) and str(getattr(value, "__module__", "")).startswith("torch")
    if not callable(value) or isinstance(value, nn.Module) or acts_on_tensors:
        raise checks.refuse(name, value, "a class, not a name, an instance or a function on tensors")
    return value


def net_arch_check(*networks: str) -> checks.Check:
    """Make the check of a `net_arch`: a list of widths, or a dict of such lists whose keys are among `networks`."""

    def check_widths(name: str, value: Any) -> list[int]:
        if not isinstance(value, list | tuple):
            per_network = f", or a dict of such lists with the keys {list(networks)}" if networks else ""
            raise checks.refuse(name, value, f"a list of widths{per_network}")
        return [checks.whole()(f"{name}[{i}]", width) for i, width in enumerate(value)]

    def check(name: str, value: Any) -> NetArch:
        if value is None:
            return None
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], Mapping):  # SB3's older form
            value = value[0]
        if isinstance(value, Mapping) and value and set(value) <= set(networks):
            return {network: check_widths(f"{name}[{network!r}]", value.get(network, [])) for network in networks}
        return check_widths(name, value)

    return check


@dataclasses.dataclass(kw_only=True)
class PolicySettings(Settings):
    """The `policy_kwargs` that every policy takes."""

    net_arch: NetArch = setting(None, net_arch_check(), "The widths of the hidden layers, as a list.")
    activation_fn: Activation = setting(nn.ReLU, check_factory, "The class of the hidden layers' activation.")
    features_extractor_class: Callable[..., nn.Module] | None = setting(
        None,
        checks.optional(check_factory),
        "The class of an encoder in SB3's convention, to replace the built-in one.",
    )
    features_extractor_kwargs: dict[str, Any] = setting({}, checks.mapping, "The encoder's keyword arguments.")
    extractor_inputs: str | None = setting(
        None,
        checks.optional(checks.one_of("sb3", "rollick")),
        "The form of the extractor's input, 'sb3' or 'rollick'. By default 'sb3' only for a subclass of SB3's base.",
    )
    normalize_images: bool = setting(True, checks.flag, "Divide pixel values by 255.")
    optimizer_class: type[torch.optim.Optimizer] | None = setting(
        None, checks.optional(check_factory), "The class of a torch optimiser, to replace the algorithm's default."
    )
    optimizer_kwargs: dict[str, Any] = setting({}, checks.mapping, "The optimiser's keyword arguments.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.features_extractor_class is None:
            self.require_defaults(["extractor_inputs"], "a features_extractor_class")

    def hidden_widths(self, network: str, default: list[int]) -> list[int]:
        """The widths that `net_arch` gives the network "pi", "vf" or "qf", or `default` if `net_arch` is None."""
        if self.net_arch is None:
            return default
        if isinstance(self.net_arch, dict):
            return self.net_arch[network]
        return self.net_arch


class NormalizeOptions(Protocol):
    """What every policy reads of its algorithm's settings."""

    @property
    def normalize(self) -> bool | str:
        """The setting as it was given: True, False, "obs" or "reward"."""

    def normalizes(self, what: str, /) -> bool:
        """Whether "obs", or "reward", is normalised."""


OwnSettings = TypeVar("OwnSettings", bound=PolicySettings, covariant=True)
AlgorithmOptions = TypeVar("AlgorithmOptions", bound=NormalizeOptions, covariant=True)


class Blueprint(NamedTuple, Generic[OwnSettings, AlgorithmOptions]):
    """The one argument of a policy's constructor.

    Attributes:
        spec: The environment's spaces.
        settings: The policy's own settings: `policy_kwargs`, parsed by its `settings_class`.
        algorithm: The algorithm's settings. Each kind of policy has a protocol for the few that it reads.
        views: The model's `views`, with `frame_stack` among them. The encoder sees them beside the observation.
        images: Which parts of the input go through convolutions.
        memory: "lstm" or "gru", or None for a policy without a recurrent layer.
    """

    spec: Spec
    settings: OwnSettings
    algorithm: AlgorithmOptions
    views: Mapping[str, View]
    images: Images
    memory: str | None
