"""SB3's policy classes in place of their names, and the inputs of an extractor that was written for SB3."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from gymnasium import spaces

from rollick.errors import ConfigError
from rollick.networks.sb3_inputs import SB3Inputs, is_sb3_extractor
from rollick.spaces.spec import Spec
from rollick.training.parts import ModelParts

T = TypeVar("T")

POLICY_MODULES = {
    *(f"stable_baselines3.{name}.policies" for name in ("common", "dqn", "sac", "td3")),
    *(f"sb3_contrib.common.{name}.policies" for name in ("recurrent", "maskable")),
    *(f"sb3_contrib.{name}.policies" for name in ("ars", "crossq", "qrdqn", "tqc")),
}
"""The modules of those of SB3's policy classes that Rollick has an equal of."""
EXTRACTOR_INPUTS = "extractor_inputs"
"""The key in `policy_kwargs` that says whose spaces and axes an extractor gets."""


def name_for_class(policy: T) -> T | str:
    """The name, such as "CnnPolicy", that one of SB3's policy classes stands for. Anything else comes back as it is."""
    if not isinstance(policy, type):
        return policy
    if not any(base.__module__ in POLICY_MODULES for base in policy.__mro__):
        return policy
    class_name = policy.__name__
    if policy.__module__ not in POLICY_MODULES or class_name == "BasePolicy" or not class_name.endswith("Policy"):
        raise ConfigError(
            f"{policy.__module__}.{class_name} derives from a policy of Stable-Baselines3, whose code can't run here. "
            "Pass a name such as 'MlpPolicy' with policy_kwargs=..., or a subclass of rollick.ActorCritic."
        )
    if class_name == "ARSLinearPolicy":
        return "LinearPolicy"
    encoder = next((name for name in ("Cnn", "MultiInput") if name in class_name), "Mlp")
    memory = "Lstm" if "Recurrent" in class_name else ""
    return f"{encoder}{memory}Policy"


@contextlib.contextmanager
def choosing_extractor_inputs(parts: ModelParts, spec: Spec) -> Iterator[None]:
    """A context in which to make a new model's networks, so that an extractor of SB3's kind gets SB3's inputs.

    SB3 takes no Tuple and no nested Dict, so for those the inputs stay Rollick's.

    Afterwards `policy_kwargs` hold the choice only if it is "sb3" and makes a difference. So a file without it means
    Rollick's inputs, whenever it was written, and the settings of such a run are those that its checkpoints hold.
    """
    settings = parts.settings
    given = settings.policy_kwargs
    others = {name: value for name, value in given.items() if name != EXTRACTOR_INPUTS}
    is_nested = any(len(leaf.path) > 1 for leaf in spec.obs.leaves)
    sb3_takes_space = not is_nested and not isinstance(spec.observation_space, spaces.Tuple)
    is_for_sb3 = sb3_takes_space and is_sb3_extractor(given.get("features_extractor_class"))
    if is_for_sb3 and given.get(EXTRACTOR_INPUTS) is None:
        settings.policy_kwargs = others | {EXTRACTOR_INPUTS: "sb3"}
    try:
        yield
    except BaseException as error:
        if settings.policy_kwargs is not given and not isinstance(error, ConfigError):
            error.add_note(
                "An extractor that derives from SB3's base class is given SB3's spaces and axes. If it was written for "
                f"Rollick's, add {EXTRACTOR_INPUTS!r}: 'rollick' to policy_kwargs."
            )
        settings.policy_kwargs = given
        raise
    inputs = parts.learner.policy.inputs
    differs = isinstance(inputs, SB3Inputs) and not inputs.is_like_plain_inputs
    settings.policy_kwargs = others | {EXTRACTOR_INPUTS: "sb3"} if differs else others
