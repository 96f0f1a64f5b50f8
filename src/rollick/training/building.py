"""From a policy's name and settings to a module on its device and engine."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.features import Images
from rollick.networks.policy import Policy

_ENCODERS: dict[str, Images] = {"Mlp": "none", "Cnn": "grids", "MultiInput": "pixels"}
POLICY_NAMES: dict[str, tuple[Images, str | None]] = {
    f"{encoder}{memory}Policy": (images, memory.lower() or None)
    for encoder, images in _ENCODERS.items()
    for memory in ("", "Lstm", "Gru")
}


def resolve_policy(policy: Any, base: type[Policy]) -> tuple[type[Policy], Images, str | None]:
    """The class of a policy, what it treats as an image, and its kind of memory."""
    if isinstance(policy, type) and issubclass(policy, base):
        return policy, "pixels", None
    if isinstance(policy, type) and policy.__module__.startswith(("stable_baselines3.", "sb3_contrib.")):
        encoder = next((encoder for encoder in _ENCODERS if encoder in policy.__name__), "Mlp")
        name = f"{encoder}{'Lstm' * ('Recurrent' in policy.__name__)}Policy"
        raise ConfigError(f"{policy.__name__} is a class of Stable-Baselines3's. Pass the name {name!r} in its place.")
    if not isinstance(policy, str):
        raise checks.refuse("policy", policy, f"a name such as 'MlpPolicy', or a subclass of {base.__name__}")
    return (base, *POLICY_NAMES[checks.one_of(*POLICY_NAMES)("policy", policy)])


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators for a while, since modules draw from those, and then put them back."""
    with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def choose_device(asked: str, policy: Policy) -> torch.device:
    heavy = any(isinstance(module, torch.nn.modules.conv._ConvNd) for module in policy.modules())
    if asked == "auto":
        return torch.device("cuda" if heavy and torch.cuda.is_available() else "cpu")
    device = torch.device(asked)
    if device.type != "cpu":
        try:
            torch.zeros(1, device=device).cpu()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ConfigError(
                f"device={asked!r} can't be used here: {str(error).splitlines()[0]:.200}. Use 'cpu'."
            ) from None
        if policy._obstacle() is None:
            warnings.warn(f"Dense networks usually train faster with device='cpu' than on {asked!r}.", stacklevel=5)
    return device


def choose_engine(asked: str, obstacle: str | None) -> tuple[str, str]:
    """The engine, and the reason for it."""
    if asked == "fused" and obstacle:
        raise ConfigError(f"engine='fused' can't be used, since {obstacle}. Use engine='auto' or 'torch'.")
    if asked != "auto":
        return asked, "it was asked for"
    return (
        ("torch", obstacle)
        if obstacle
        else ("fused", "the networks are built-in ones without convolutions, on the CPU")
    )
