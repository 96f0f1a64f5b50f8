"""A model's policy as an ONNX graph that gives what `predict(deterministic=True)` does. See `docs/onnx.md`."""

import contextlib
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rollick import catalogue, checks
from rollick.envs.source import descends_from
from rollick.envs.vectors import vec_normalize_in
from rollick.errors import ConfigError, missing_extra
from rollick.files.archive import atomically
from rollick.integrations.graph import ExportedPolicy
from rollick.integrations.onnx_metadata import metadata
from rollick.training.model import Model
from rollick.training.predict import common_fallback

if TYPE_CHECKING:
    from onnx import ModelProto

__all__ = ["export"]

_OPSET = 18
_EXAMPLE_ROWS = 3
_BATCH_AXIS_NAME = "batch"
_ONLY_WATCHING = ("VecMonitor", "VecCheckNan", "VecVideoRecorder")
"""SB3's wrappers that leave observations as they are."""


def export(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model's policy to one ONNX file, with the weights in it.

    The first axis of every input and output is the batch, of any size.

    Inputs: "obs", or for a nested one "obs/KEY/..." for each part; "action_mask", if the model was trained with one;
    "state", for a policy with memory or views, where zeros start an episode; "reward", for a view of rewards.
    Outputs: "action" or "action/KEY/...", as the environment takes it; and "next_state".
    Metadata: "algorithm", and as JSON "observation_space", "action_space", "input_names" and "output_names".
    """
    target = Path(checks.path("path", path))
    if not isinstance(model, Model):
        raise checks.refuse("model", model, "a model, such as rollick.load('agent.zip')")
    if any(importlib.util.find_spec(name) is None for name in ("onnx", "onnxscript")):
        raise missing_extra("Export to ONNX", "onnx")
    spec = model.policy.space_spec
    fallback_action = common_fallback(spec, model.fallback_action)
    vec_normalize = _vec_normalize_to_export(model)
    with model.parts.guard.weights:
        graph = ExportedPolicy(model.policy, fallback_action, vec_normalize).eval()
    proto = _convert(graph)
    _tidy(proto)
    observation_space = spec.observation_space if vec_normalize is None else vec_normalize.venv.observation_space
    described = metadata(model.name_in_files, observation_space, spec.action_space, list(graph.inputs), graph.outputs)
    for key, value in described.items():
        proto.metadata_props.add(key=key, value=value)
    with atomically(target) as file:
        file.write(proto.SerializeToString())


def _vec_normalize_to_export(model: Model) -> Any:
    """SB3's `VecNormalize`, if it scales the model's observations. No wrapper around it may change them further."""
    env = model.parts.environments.env
    wrapper = vec_normalize_in(env)
    if wrapper is None or not wrapper.norm_obs:
        return None
    while env is not wrapper:
        if not descends_from(env, *_ONLY_WATCHING):
            raise ConfigError(
                f"An ONNX graph can't hold the statistics of a VecNormalize that lies within a {type(env).__name__}. "
                "Make VecNormalize the outermost wrapper, or leave it out and make the model with normalize=True."
            )
        env = env.venv
    return wrapper


def _convert(graph: ExportedPolicy) -> "ModelProto":
    """Trace the policy with a batch of any size, and translate the trace to ONNX."""
    examples = graph.examples(_EXAMPLE_ROWS)
    graph(*examples)  # a fault of the policy's own shows as itself here
    try:
        with _symbolic_len(graph), _quiet():
            batch = torch.export.Dim(_BATCH_AXIS_NAME)
            free_axes = tuple({0: batch} for _ in examples)
            # To torch, the `*values` of `forward` are one argument.
            program = torch.export.export(graph, examples, dynamic_shapes=(free_axes,), strict=False)
            converted = torch.onnx.export(
                program,
                input_names=list(graph.inputs),
                output_names=graph.outputs,
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        raise ConfigError(
            "torch can't export this policy. Its modules must use only torch operations that ONNX has, and must not "
            f"branch on a tensor's values or on the batch's size. {type(error).__name__}: {str(error)[:600]}"
        ) from error
    assert converted is not None
    return converted.model_proto


def _tidy(proto: "ModelProto") -> None:
    """Name the batch axis and the producer, and drop the exporter's notes on the inner values and their origin."""
    graph = proto.graph
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = _BATCH_AXIS_NAME
    del graph.value_info[:]
    # Their metadata holds stack traces, with the paths of this machine.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    proto.producer_name = "rollick"
    proto.producer_version = catalogue.VERSION


@contextlib.contextmanager
def _symbolic_len(root: nn.Module) -> Iterator[None]:
    """A context in which `len` is shadowed in the source files of a policy's modules.

    Python makes `len(tensor)` a plain int, which would fix the batch's size.
    """

    def length(value: Sized) -> int:
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    scopes = [scope for scope in _global_scopes(root) if "len" not in scope]
    try:
        for scope in scopes:
            scope["len"] = length
        yield
    finally:
        for scope in scopes:
            scope.pop("len", None)


def _global_scopes(root: nn.Module) -> list[dict[str, object]]:
    """The globals of each source file outside torch that defines a class of `root` or of a module within it."""
    classes = {base for module in root.modules() for base in type(module).__mro__ if base is not object}
    names = {base.__module__ for base in classes}
    return [vars(sys.modules[name]) for name in names if name in sys.modules and not name.startswith("torch.")]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A context without the exporter's remarks on its own deprecations, and on packages that no policy needs."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    finally:
        log.setLevel(level)
