"""From a policy's name to its class."""

from typing import Any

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
