"""A model as a pickle, for a process that Lightning starts and never for a file."""

from typing import Any, NamedTuple

import cloudpickle
from torch import nn

from rollick.envs.code_pickling import pickle_with_source
from rollick.spaces.spec import Spec
from rollick.training.model import Model


class _BuiltState(NamedTuple):
    """What a model has once it knows its spaces. `requires_grad` has a flag for each of the policy's parameters."""

    spec: Spec
    saved_state: dict[str, Any]
    checkpointed_state: dict[str, Any]
    requires_grad: list[bool]


class _PickledModel(NamedTuple):
    """The arguments that make a model again, and its state."""

    model_class: type[Model]
    policy: str | type[nn.Module]
    settings: dict[str, Any]
    env: object
    seed_was_drawn: bool
    built: _BuiltState | None


def pickle_model(model: Model) -> bytes:
    """A model with all its state and the user's code, but without its workers."""
    parts = model.parts
    built = None
    if parts.is_built:
        built = _BuiltState(
            spec=model.policy.space_spec,
            saved_state=parts.state_dict(),
            checkpointed_state=parts.checkpointed_parts().state_dict(),
            requires_grad=[parameter.requires_grad for parameter in model.policy.parameters()],
        )
    pickled = _PickledModel(
        model_class=type(model),
        policy=parts.kind.policy,
        settings=parts.settings.as_dict(),
        env=parts.environments.env,
        seed_was_drawn=parts.seed_was_drawn,
        built=built,
    )
    return pickle_with_source(pickled)


def unpickle_model(data: bytes) -> Model:
    """The model that `pickle_model` was given. Its environments are made only when it needs them."""
    pickled: _PickledModel = cloudpickle.loads(data)
    model = pickled.model_class(pickled.policy, None, **pickled.settings)
    parts = model.parts
    parts.environments.env = pickled.env
    parts.seed_was_drawn = pickled.seed_was_drawn
    built = pickled.built
    if built is not None:
        model.build_for(built.spec)
        parts.load_state_dict(built.saved_state)
        parts.checkpointed_parts().load_state_dict(built.checkpointed_state)
        for parameter, requires_grad in zip(model.policy.parameters(), built.requires_grad, strict=True):
            parameter.requires_grad_(requires_grad)
    return model
