"""A model's settings in JSON's types, for its `repr`, and so that a plot can tell which runs belong together."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import numbers
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollick.envs.outline import digest
from rollick.settings import default_of
from rollick.training.parts import ModelParts

_DEEPEST = 6
_LONGEST_VALUE = 200  # characters in a model's repr


def logged_settings(parts: ModelParts) -> dict[str, Any]:
    """The algorithm, the environment, and the settings that decide a run, by the names of a settings file."""
    settings = parts.settings.as_dict()
    essential = {name: value for name, value in settings.items() if name not in parts.settings.placement}
    if parts.environments.sampler is not None:
        essential["n_envs"] = parts.environments.sampler.n_envs
    heading = {"algo": parts.kind.subclass or parts.kind.algorithm, "policy": parts.kind.policy}
    return {name: described(value) for name, value in (heading | parts.environments.outline | essential).items()}


def summary(class_name: str, parts: ModelParts) -> str:
    """A model's `repr`: its policy, its environment, the settings that aren't defaults, and how far it has got."""
    arguments = [repr(described(parts.kind.policy))]
    env = parts.environments.outline.get("env") or parts.history.settings.get("env")
    if env is not None:
        arguments.append(repr(env))
    for name, field in parts.settings.fields().items():
        value = getattr(parts.settings, name)
        text = described(value)
        if text != described(default_of(field)):
            shown = repr(text) if isinstance(value, str) else str(text)
            arguments.append(f"{name}={shown if len(shown) <= _LONGEST_VALUE else shown[:_LONGEST_VALUE] + '...'}")
    progress = f"{parts.history.earlier_steps + parts.progress.num_timesteps:,} steps"
    mean_return = parts.history.latest("rollout/ep_rew_mean")
    if mean_return is not None:
        progress += f", mean return {mean_return:.4g} in training"
    return f"<{class_name}({', '.join(arguments)}): {progress}>"


def described(value: Any, depth: int = 0) -> Any:
    """A setting in JSON's types. Code and objects become text that is the same in every process."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, type):
        return value.__name__
    if depth >= _DEEPEST:
        return "..."
    if isinstance(value, list | tuple):
        return [described(inner, depth + 1) for inner in value]
    if isinstance(value, Mapping):
        return {str(key): described(inner, depth + 1) for key, inner in value.items()}
    if isinstance(value, functools.partial):
        arguments = dict(enumerate(value.args)) | value.keywords
        return _with_numbers(described(value.func, depth + 1), arguments)
    if dataclasses.is_dataclass(value):
        given = [field.name for field in dataclasses.fields(value) if field.init]
        listed = ", ".join(f"{name}={described(getattr(value, name, None), depth + 1)}" for name in given)
        return f"{type(value).__name__}({listed})"
    if isinstance(value, types.FunctionType):
        return _described_function(value)
    return _with_numbers(type(value).__name__, getattr(value, "__dict__", {}))


def _described_function(function: types.FunctionType) -> str:
    """A function's name, a digest of its code, and the numbers that it takes from outside. It isn't called."""
    code = function.__code__
    constants = [constant for constant in code.co_consts if isinstance(constant, int | float | str)]
    read = {name: function.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            read[name] = cell.cell_contents
    for name, parameter in inspect.signature(function).parameters.items():
        read[name] = parameter.default
    return _with_numbers(function.__name__ + digest(repr((code.co_code, code.co_names, constants))), read)


def _with_numbers(name: str, variables: Mapping[Any, Any]) -> str:
    """`name`, and in brackets the public ones of `variables` that are numbers or short arrays of those."""
    listed = []
    for key, value in variables.items():
        is_short_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size <= 100
        if (isinstance(value, numbers.Real) or is_short_array) and not str(key).startswith("_") and key != "seed":
            listed.append(f"{key}={described(value)}")
    return f"{name}({', '.join(listed)})" if listed else name
