"""A model's state in the forms that Lightning moves around: tensors and text, which `weights_only` loading takes."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from rollick.experience.layout import Layout
from rollick.experience.rollout import Episode
from rollick.files import archive
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array
from rollick.training import saving
from rollick.training.agent import Agent


def pack(value: Any) -> dict[str, Any]:
    arrays: list[Array] = []
    content = saving.CODEC.encode(value, arrays, lenient=True)
    return {"content": json.dumps(content), "arrays": [torch.from_numpy(array.copy()) for array in arrays]}


def unpack(packed: Mapping[str, Any]) -> Any:
    return saving.CODEC.decode(json.loads(packed["content"]), [tensor.cpu().numpy() for tensor in packed["arrays"]])


def pack_agent(model: Agent) -> dict[str, Any]:
    """What all ranks have in common."""
    return pack({"identity": saving.identity(model), "state": model._state()})


def open_agent(packed: Mapping[str, Any]) -> Agent:
    with tempfile.TemporaryDirectory() as folder:
        path, arrays = Path(folder, "agent.zip"), [tensor.cpu().numpy() for tensor in packed["arrays"]]
        archive.write(path, "agent", json.loads(packed["content"]), arrays)
        return saving.load(path)


def experience(model: Any) -> dict[str, Any]:
    """What is a rank's own."""
    own: dict[str, Any] = {"recent": [tuple(episode) for episode in model._recent]}
    if hasattr(model, "replay_buffer"):
        own |= {"replay": model.replay_buffer._state(), "credit": model._credit}
    return own


def restore_experience(model: Any, own: Mapping[str, Any]) -> None:
    model._recent.clear()
    model._recent.extend(Episode(*episode) for episode in own["recent"])
    if (replay := own.get("replay")) is not None:
        spec = Spec(model.observation_space, model.action_space, replay["masked"])
        columns = {name: model.policy.conduct.columns[name] for name in replay["extras"]}
        model.replay_buffer._restore(replay, Layout(spec, columns))
        model._credit = own["credit"]
