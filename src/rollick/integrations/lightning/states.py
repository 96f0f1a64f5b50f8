"""A model's state in the forms that Lightning moves around: tensors and text in files, pickles to processes."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from rollick.errors import CheckpointError
from rollick.files import archive
from rollick.persistence.agents import load_agent
from rollick.persistence.folder import Checkpoint
from rollick.persistence.values import CODEC
from rollick.spaces.tree import Array
from rollick.training import checkpoints
from rollick.training.loop import Run
from rollick.training.model import Model

KEY = "rollick"


def own_part(checkpoint: Mapping[str, Any]) -> Any:
    if KEY not in checkpoint:
        raise CheckpointError(
            "The checkpoint was not saved from an AgentModule. For an agent's file, use rollick.load."
        )
    return checkpoint[KEY]


def pack(value: Any) -> dict[str, Any]:
    """As tensors and text, which `weights_only` loading takes."""
    arrays: list[Array] = []
    return _packed(CODEC.encode(value, arrays, lenient=True), arrays)


def unpack(packed: Mapping[str, Any]) -> Any:
    return CODEC.decode(*_opened(packed))


def pack_agent(model: Model) -> dict[str, Any]:
    """What all ranks have in common."""
    return pack({"identity": model.parts.identity(), "state": model.parts.state_dict()})


def restore_agent(model: Model, packed: Mapping[str, Any]) -> None:
    agent = unpack(packed)
    if agent["identity"]["algorithm"] != model.algorithm_name:
        raise CheckpointError(
            f"The checkpoint holds a {agent['identity']['algorithm']} agent, and the module a "
            f"{model.algorithm_name}. Make the same model as in the run that saved it."
        )
    try:
        model.parts.load_state_dict(agent["state"])
    except (RuntimeError, ValueError, LookupError) as error:
        raise CheckpointError(f"The checkpoint doesn't fit the module's model: {error}") from error
    if model.parts.seed_was_drawn:
        model.parts.reseed(agent["identity"]["settings"]["seed"])


def open_agent(packed: Mapping[str, Any]) -> Model:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "agent.zip")
        archive.write(path, "agent", *_opened(packed))
        model: Model = load_agent(None, path, env=None, overrides={})
        return model


def pack_rank(model: Model, run: Run | None) -> dict[str, Any]:
    """What is a rank's own. Between two rounds that is its whole run, environments included."""
    sampler = model.parts.environments.sampler
    is_latest = run is not None and run.sampler is sampler and sampler.actor_set.actors == run.players.actors
    if run is not None and is_latest and run.activity == "between" and not run.sampler.is_closed:
        return _packed(*checkpoints.capture(run)) | {"whole": True}
    return pack(model.parts.checkpointed_parts().state_dict()) | {"whole": False}


def snapshot(packed: Mapping[str, Any]) -> Checkpoint:
    """The run of a rank that was packed whole."""
    return Checkpoint(*_opened(packed))


def pickled(model: Model) -> bytes:
    """For a process that Lightning starts, and never for a file. It has the user's code too, but no workers."""
    built = None
    if model.parts.is_built:
        trained = [parameter.requires_grad for parameter in model.policy.parameters()]
        built = (
            model.policy.space_spec,
            model.parts.state_dict(),
            model.parts.checkpointed_parts().state_dict(),
            trained,
        )
    made = (
        type(model),
        model.parts.kind.policy,
        model.parts.settings.as_dict(),
        model.parts.environments.env,
        model.parts.seed_was_drawn,
    )
    return bytes(cloudpickle.dumps((*made, built)))


def unpickled(data: bytes) -> Model:
    kind, policy, settings, env, drawn, built = cloudpickle.loads(data)
    model: Model = kind(policy, None, **settings)
    model.parts.environments.env, model.parts.seed_was_drawn = env, drawn
    if built is not None:
        spec, state, training, trained = built
        model.build_for(spec)
        model.parts.load_state_dict(state)
        model.parts.checkpointed_parts().load_state_dict(training)
        for parameter, is_trained in zip(model.policy.parameters(), trained, strict=True):
            parameter.requires_grad_(is_trained)
    return model


def _packed(content: Any, arrays: list[Array]) -> dict[str, Any]:
    return {"content": json.dumps(content), "arrays": [torch.from_numpy(array.copy()) for array in arrays]}


def _opened(packed: Mapping[str, Any]) -> tuple[Any, list[Array]]:
    return json.loads(packed["content"]), [tensor.cpu().numpy() for tensor in packed["arrays"]]
