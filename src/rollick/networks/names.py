"""From a policy's name, such as "CnnLstmPolicy", to its class and the choices that the name stands for."""

from typing import NamedTuple

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.features import Images
from rollick.networks.policy import Policy
from rollick.networks.search_policy import LinearPolicy, SearchPolicy

_ENCODERS: dict[str, Images] = {"Mlp": "none", "Cnn": "grids", "MultiInput": "pixels"}
_MEMORIES = {"": None, "Lstm": "lstm", "Gru": "gru"}
_LINEAR = "LinearPolicy"

POLICY_NAMES: dict[str, tuple[Images, str | None]] = {
    f"{encoder_name}{memory_name}Policy": (images, memory)
    for encoder_name, images in _ENCODERS.items()
    for memory_name, memory in _MEMORIES.items()
}
"""The policy names of every algorithm, each with the `images` and the `memory` of its `ResolvedPolicy`."""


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


def names_for(base: type[Policy]) -> list[str]:
    """The names that stand for a policy of this kind."""
    if base is SearchPolicy:
        return ["MlpPolicy", "MultiInputPolicy", _LINEAR]
    return list(POLICY_NAMES)


def resolve_policy(policy: object, base: type[Policy]) -> ResolvedPolicy:
    """Check a model's argument `policy`: a name, or a subclass of `base`, which is the algorithm's kind of policy."""
    if isinstance(policy, type) and issubclass(policy, base):
        return ResolvedPolicy(policy, images="pixels", memory=None)
    if not isinstance(policy, str):
        raise checks.refuse("policy", policy, f"a name such as 'MlpPolicy', or a subclass of {base.__name__}")
    if policy in POLICY_NAMES and policy not in names_for(base):
        raise ConfigError(
            f"ARS searches only dense layers, so it can't have a {policy}. Use 'MlpPolicy' or 'LinearPolicy', with "
            "frame_stack in place of memory."
        )
    checks.one_of(*names_for(base))("policy", policy)
    if policy == _LINEAR:
        return ResolvedPolicy(LinearPolicy, images="none", memory=None)
    images, memory = POLICY_NAMES[policy]
    return ResolvedPolicy(base, images, memory)
