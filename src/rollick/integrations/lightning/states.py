"""A model's state in the forms that Lightning moves around: tensors and text, which `weights_only` loading takes."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from rollick.files import archive
from rollick.spaces.tree import Array
from rollick.training import checkpoints, saving
from rollick.training.agent import Agent
from rollick.training.loop import Run


def pack(value: Any) -> dict[str, Any]:
    arrays: list[Array] = []
    return _packed(saving.CODEC.encode(value, arrays, lenient=True), arrays)


def unpack(packed: Mapping[str, Any]) -> Any:
    return saving.CODEC.decode(*_opened(packed))


def pack_agent(model: Agent) -> dict[str, Any]:
    """What all ranks have in common."""
    return pack({"identity": saving.identity(model), "state": model._state()})


def open_agent(packed: Mapping[str, Any]) -> Agent:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "agent.zip")
        archive.write(path, "agent", *_opened(packed))
        return saving.load(path)


def pack_rank(model: Agent, run: Run | None) -> dict[str, Any]:
    """What is a rank's own. Between two rounds that is its whole run, environments included."""
    sampler = model._sampler
    is_latest = run is not None and run.sampler is sampler and sampler._lineup.actors == run.roster.actors
    if run is not None and is_latest and run.phase == "between" and not run.sampler._closed:
        return _packed(*checkpoints.capture(run)) | {"whole": True}
    return pack(checkpoints.training_state(model)) | {"whole": False}


def snapshot(packed: Mapping[str, Any]) -> checkpoints.Snapshot:
    """The run of a rank that was packed whole."""
    return checkpoints.Snapshot(*_opened(packed))


def _packed(content: Any, arrays: list[Array]) -> dict[str, Any]:
    return {"content": json.dumps(content), "arrays": [torch.from_numpy(array.copy()) for array in arrays]}


def _opened(packed: Mapping[str, Any]) -> tuple[Any, list[Array]]:
    return json.loads(packed["content"]), [tensor.cpu().numpy() for tensor in packed["arrays"]]
