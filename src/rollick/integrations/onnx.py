"""An agent as an ONNX graph that gives what `predict(deterministic=True)` does. See `docs/onnx.md`."""

import contextlib
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rollick import catalogue, checks
from rollick.errors import ConfigError, missing_extra
from rollick.files.archive import atomically
from rollick.integrations.graph import ExportedPolicy
from rollick.training.model import Model

__all__ = ["export"]
_OPSET = 18


def export(model: Model, path: str | os.PathLike[str]) -> None:
    """Write one file, with the weights in it. The first axis of every input and output is the batch, of any size.

    Inputs: "obs", or for a nested one "obs/KEY/..." for each part; "action_mask", if the model was trained with one;
    "state", for a policy with memory or views, where zeros start an episode; "reward", for a view of rewards.
    Outputs: "action" or "action/KEY/...", as the environment takes it; and "next_state".
    """
    target = Path(checks.path("path", path))
    if not isinstance(model, Model):
        raise checks.refuse("model", model, "a model, such as rollick.load('agent.zip')")
    if any(importlib.util.find_spec(name) is None for name in ("onnx", "onnxscript")):
        raise missing_extra("Export to ONNX", "onnx")
    model.parts.environments.refuse_vec_normalize("An ONNX graph")
    graph = ExportedPolicy(model.policy, model.fallback_action).eval()
    examples = graph.examples(3)
    graph(*examples)  # a fault of the policy's own shows as itself here
    try:
        with _symbolic_len(graph), _quiet():
            batch = torch.export.Dim("batch")
            shapes = (tuple({0: batch} for _ in examples),)
            program = torch.export.export(graph, examples, dynamic_shapes=shapes, strict=False)
            converted: Any = torch.onnx.export(
                program, input_names=list(graph.inputs), output_names=graph.outputs, opset_version=_OPSET, dynamo=True,
                verbose=False,
            )  # fmt: skip
    except Exception as error:
        raise ConfigError(
            "torch can't export this policy. Its modules must use only torch operations that ONNX has, and must not "
            f"branch on a tensor's values or on the batch's size. {type(error).__name__}: {str(error)[:600]}"
        ) from error
    proto = converted.model_proto
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    del proto.graph.value_info[:]
    for part in (proto.graph, *proto.graph.node, *proto.graph.input, *proto.graph.output, *proto.graph.initializer):
        del part.metadata_props[:]  # stack traces, with the paths of this machine
    proto.producer_name, proto.producer_version = "rollick", catalogue.VERSION
    with atomically(target) as file:
        file.write(proto.SerializeToString())


@contextlib.contextmanager
def _symbolic_len(root: nn.Module) -> Iterator[None]:
    """Python makes `len(tensor)` a plain int, which would fix the batch's size. So it is shadowed for a while, in the
    source files of the policy's modules."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    names = {base.__module__ for module in root.modules() for base in type(module).__mro__[:-1]}
    scopes = [vars(sys.modules[name]) for name in names if name in sys.modules and not name.startswith("torch.")]
    scopes = [scope for scope in scopes if "len" not in scope]
    try:
        for scope in scopes:
            scope["len"] = length
        yield
    finally:
        for scope in scopes:
            scope.pop("len", None)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own deprecations, and on optional packages that no policy needs."""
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
