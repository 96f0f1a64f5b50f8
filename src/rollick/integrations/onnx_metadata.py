"""What an ONNX file says of itself, so that a program that has only the file can use it."""

import json
import math
from collections.abc import Sequence
from typing import Any

from gymnasium import spaces

from rollick.spaces.tree import Array, Space


def metadata(
    algorithm: str, observation_space: Space, action_space: Space, inputs: Sequence[str], outputs: Sequence[str]
) -> dict[str, str]:
    """The file's `metadata_props`. Every value but the algorithm's name is strict JSON."""
    values = {
        "observation_space": _space_as_json(observation_space),
        "action_space": _space_as_json(action_space),
        "input_names": list(inputs),
        "output_names": list(outputs),
    }
    return {"algorithm": algorithm} | {key: json.dumps(value, allow_nan=False) for key, value in values.items()}


def _space_as_json(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {str(key): _space_as_json(part) for key, part in space.spaces.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [_space_as_json(part) for part in space.spaces]}
    layout = {"shape": [int(size) for size in space.shape or ()], "dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **layout, "low": _bound(space.low), "high": _bound(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", **layout, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", **layout, "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    assert isinstance(space, spaces.MultiBinary)  # no model has any other space
    return {"type": "MultiBinary", **layout}


def _bound(bound: Array) -> Any:
    """Nested lists, or one value where all elements have the same. None stands for no bound."""
    is_uniform = bound.size > 0 and (bound == bound.flat[0]).all()
    return _without_infinity(bound.flat[0].item() if is_uniform else bound.tolist())


def _without_infinity(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_infinity(inner) for inner in value]
    return value if math.isfinite(value) else None
