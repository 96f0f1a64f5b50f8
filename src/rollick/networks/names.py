"""From a policy's name, such as "CnnLstmPolicy", to its class and the choices that the name stands for."""

from typing import NamedTuple

from rollick import checks
from rollick.experience.features import Images
from rollick.networks.policy import Policy

_ENCODERS: dict[str, Images] = {"Mlp": "none", "Cnn": "grids", "MultiInput": "pixels"}
_MEMORIES = {"": None, "Lstm": "lstm", "Gru": "gru"}

POLICY_NAMES: dict[str, tuple[Images, str | None]] = {
    f"{encoder_name}{memory_name}Policy": (images, memory)
    for encoder_name, images in _ENCODERS.items()
    for memory_name, memory in _MEMORIES.items()
}
"""Every policy name, with the `images` and the `memory` of its `ResolvedPolicy`."""


class ResolvedPolicy(NamedTuple):
    """What a model's argument `policy` stands for.

    Attributes:
        policy_class: The class to make.
        images: Which parts of the input go through convolutions.
        memory: "lstm" or "gru", or None for no recurrent layer.
    """

    policy_class: type[Policy]
    images: Images
    memory: str | None


def resolve_policy(policy: object, base: type[Policy]) -> ResolvedPolicy:
    """Check a model's argument `policy`: a name, or a subclass of `base`, which is the algorithm's kind of policy."""
    if isinstance(policy, type) and issubclass(policy, base):
        return ResolvedPolicy(policy, images="pixels", memory=None)
    if not isinstance(policy, str):
        raise checks.refuse("policy", policy, f"a name such as 'MlpPolicy', or a subclass of {base.__name__}")
    checks.one_of(*POLICY_NAMES)("policy", policy)
    images, memory = POLICY_NAMES[policy]
    return ResolvedPolicy(base, images, memory)
