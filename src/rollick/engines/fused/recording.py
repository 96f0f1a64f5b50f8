"""Gradient steps that change nothing: one keeps torch's results for a check, and one adds its effects to a graph."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollick.engines.fused import checking
from rollick.engines.fused.arrays import concatenate, squared_norm, total
from rollick.engines.fused.graph import UntraceableError, Value
from rollick.engines.fused.inputs import StepInputs
from rollick.engines.fused.ops import Op
from rollick.engines.fused.optimiser import FusedOptimiser
from rollick.engines.fused.tracer import Tracer
from rollick.kernels.instructions import NOT_FINITE, STOPPED
from rollick.learning.learner import Learner
from rollick.learning.steps import SOME_VALUE, Step, Tallies
from rollick.spaces.tree import Array


class SharedState(NamedTuple):
    """What all programs of an engine work on. `numbers` holds a float32 for each name that `now` was asked for."""

    optimisers: Mapping[str, FusedOptimiser]
    tallies: Tallies
    numbers: dict[str, Array]


class DryStep(Step):
    """A step that works out the gradients and applies none. It keeps every tensor that its program would use.

    Args:
        number: How many gradient steps came before this one.

    Attributes:
        results: The kept tensors, by what a message calls them.
        periods: The periods that `every` was asked about.
        moving: The names that `now` was asked for.
        settings: The values of the settings that the step read.
    """

    def __init__(self, learner: Learner, shared: SharedState, number: int, inputs: StepInputs) -> None:
        self.results: dict[str, Any] = {}
        self.periods: set[int] = set()
        self.moving: set[str] = set()
        self.settings: dict[str, object] = {}
        self._learner = learner
        self._shared = shared
        self._number = number
        self._inputs = inputs

    def note_setting(self, name: str, value: object) -> None:
        if value is not SOME_VALUE or name not in self.settings:
            self.settings[name] = value

    def note_assignment(self, name: str) -> None:
        raise UntraceableError(f"running it changes the setting {name}")

    def now(self, name: str) -> Tensor:
        self.moving.add(name)
        number = self._shared.numbers.setdefault(name, np.zeros(16, np.float32))
        number[0] = self._learner.now(name)
        with torch._C._DisableTorchDispatch():  # noqa: SLF001 (so that it counts as memory from outside)
            return torch.from_numpy(number)[0]

    def every(self, period: int) -> bool:
        self.periods.add(period)
        return (self._number + 1) % period == 0

    def record(self, name: str, value: Tensor) -> None:
        self._keep(f"the recorded {name}", value)

    def minimize(self, loss: Tensor, group: str, clips: bool) -> None:
        self._keep("the loss", loss)
        self._gradients(loss, group)

    def stop_if(self, condition: Tensor) -> None:
        self._keep("the condition of a stop", condition)

    def prioritise(self, errors: Tensor) -> None:
        self._keep("the errors", errors)

    def _keep(self, name: str, tensor: Tensor) -> Any:
        """Add a tensor to `results`, and return the form that it is kept in."""
        name = f"{name} (result {len(self.results) + 1})"
        self.results[name] = self._kept_form(tensor)
        return self.results[name]

    def _kept_form(self, tensor: Tensor) -> Tensor | Value:
        return tensor.detach().clone()

    def _gradients(self, loss: Tensor, group: str) -> dict[str, Any]:
        """Keep the gradient of each of the group's parameters that has one, and return those by name."""
        allowed = None if self.only is None else set(map(id, self.only))
        trained = {
            name: parameter
            for name, parameter in self._shared.optimisers[group].named.items()
            if parameter.requires_grad and parameter.numel() and (allowed is None or id(parameter) in allowed)
        }
        if not trained:
            return {}
        gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        kept = {}
        for name, gradient in zip(trained, gradients, strict=True):
            if gradient is not None:
                kept[name] = self._keep(f"the gradient of {name}", gradient)
        return kept


class TracedStep(DryStep):
    """A step that adds each of its effects to the tracer's graph. It keeps the graph's values in place of tensors."""

    @property
    def _tracer(self) -> Tracer:
        assert self._inputs.tracer is not None
        return self._inputs.tracer

    def _kept_form(self, tensor: Tensor) -> Value:
        return checking.keep(self._tracer.value(tensor).contiguous())

    def record(self, name: str, value: Tensor) -> None:
        graph = self._tracer.graph
        kept = self._keep(f"the recorded {name}", value)
        tally = graph.outside(self._shared.tallies[name])
        graph.emit(Op("tally", [tally.operand(), kept.operand()], []))

    def minimize(self, loss: Tensor, group: str, clips: bool) -> None:
        tracer = self._tracer
        optimiser = self._shared.optimisers[group]
        loss_value = self._keep("the loss", loss)
        gradients = self._gradients(loss, group)
        if not gradients:
            return
        squares = concatenate([squared_norm(gradient).reshape(1) for gradient in gradients.values()], 0)
        norm = total(squares).apply("sqrt")
        is_finite = abs(norm + loss_value.reshape()) < math.inf
        tracer.stop_if(is_finite.apply("eq", 0), NOT_FINITE)
        scale = tracer.graph.constant(1)
        if clips:
            scale = (tracer.value(self.now("max_grad_norm")) / (norm + 1e-6)).apply("minimum", 1)
        for name, gradient in gradients.items():
            parameter = optimiser.named[name]
            if parameter.dtype is not torch.float32 or not parameter.is_contiguous():
                raise UntraceableError(f"the parameter {name} isn't contiguous float32")
            optimiser.emit_step(name, tracer.value(parameter), gradient, scale)

    def stop_if(self, condition: Tensor) -> None:
        self._tracer.stop_if(self._keep("the condition of a stop", condition), STOPPED)

    def prioritise(self, errors: Tensor) -> None:
        self._inputs.prioritise(self._keep("the errors", errors))
