"""What a Lightning checkpoint holds of a model. It is tensors and text only, which `weights_only` loading takes."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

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
"""The name of the library's entry in a Lightning checkpoint."""


class Packed(TypedDict):
    """A value as JSON text, and the arrays that the text refers to."""

    content: str
    arrays: list[Tensor]


class PackedRank(Packed):
    """The state that is one rank's own. If `whole`, it is the rank's run, and otherwise its `checkpointed_parts`."""

    whole: bool


class CheckpointEntry(TypedDict):
    """The library's entry in a Lightning checkpoint. One that is saved for its weights only has no `ranks`."""

    agent: Packed
    ranks: NotRequired[list[PackedRank]]


def entry_of(checkpoint: Mapping[str, Any]) -> CheckpointEntry:
    """The library's entry in a Lightning checkpoint. A checkpoint without one is refused."""
    if KEY not in checkpoint:
        raise CheckpointError(
            "The checkpoint was not saved from an AgentModule. For an agent's file, use rollick.load."
        )
    entry: CheckpointEntry = checkpoint[KEY]
    return entry


def pack(value: object) -> Packed:
    """A value as tensors and text."""
    arrays: list[Array] = []
    content = CODEC.encode(value, arrays, lenient=True)
    return _from_encoded(content, arrays)


def unpack(packed: Packed) -> Any:
    """The value that `pack` was given."""
    return CODEC.decode(*_to_encoded(packed))


def pack_agent(model: Model) -> Packed:
    """What a saved agent holds of a model. All ranks have this in common."""
    return pack({"identity": model.parts.identity(), "state": model.parts.state_dict()})


def restore_agent(model: Model, packed: Packed) -> None:
    """Load what `pack_agent` returned into a model of the same algorithm and networks."""
    agent = unpack(packed)
    identity = agent["identity"]
    if identity["algorithm"] != model.name_in_files:
        raise CheckpointError(
            f"The checkpoint holds a {identity['algorithm']} agent, and the module a "
            f"{model.name_in_files}. Make the same model as in the run that saved it."
        )
    try:
        model.parts.load_state_dict(agent["state"])
    except (RuntimeError, ValueError, LookupError) as error:
        raise CheckpointError(f"The checkpoint doesn't fit the module's model: {error}") from error
    if model.parts.seed_was_drawn:
        model.parts.reseed(identity["settings"]["seed"])


def open_agent(packed: Packed) -> Model:
    """A new model from what `pack_agent` returned, made as `rollick.load` makes it from a file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "agent.zip")
        archive.write(path, "agent", *_to_encoded(packed))
        model: Model = load_agent(None, path, env=None, overrides={})
        return model


def pack_rank(model: Model, run: Run | None) -> PackedRank:
    """The state that is this rank's own. Between two rounds that is its whole run, environments included."""
    if run is not None and _can_capture(run, model):
        return {**_from_encoded(*checkpoints.capture(run)), "whole": True}
    return {**pack(model.parts.checkpointed_parts().state_dict()), "whole": False}


def whole_run(packed: PackedRank) -> Checkpoint:
    """The run of a rank that was packed whole."""
    return Checkpoint(*_to_encoded(packed))


def _can_capture(run: Run, model: Model) -> bool:
    """Whether a run is between two rounds, and the model's environments are still as it left them."""
    sampler = run.sampler
    if sampler is not model.parts.environments.sampler or sampler.actor_set.actors != run.players.actors:
        return False
    return run.activity == "between" and not sampler.is_closed


def _from_encoded(content: object, arrays: list[Array]) -> Packed:
    """The codec's JSON value and arrays as text and tensors. The tensors are copies."""
    return Packed(content=json.dumps(content), arrays=[torch.from_numpy(array.copy()) for array in arrays])


def _to_encoded(packed: Packed) -> tuple[Any, list[Array]]:
    """The JSON value and the arrays that the codec reads."""
    return json.loads(packed["content"]), [tensor.cpu().numpy() for tensor in packed["arrays"]]
