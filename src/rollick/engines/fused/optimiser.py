"""The fused engine's optimiser. Its state has torch's names, so that either engine can go on from the other's."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rollick import checks
from rollick.engines.fused.graph import Value
from rollick.engines.fused.ops import Op
from rollick.engines.optimisers import OptimiserSpec, State, TorchOptimiser
from rollick.errors import ConfigError
from rollick.kernels import optimisers as kernels
from rollick.kernels.pointers import aligned
from rollick.spaces.tree import Array


class _Kind(NamedTuple):
    """The kernel's code for one of torch's optimisers, and the options that it honours, with torch's defaults."""

    code: int
    defaults: dict[str, Any]


_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "decoupled_weight_decay": False}
_KINDS: dict[type[torch.optim.Optimizer], _Kind] = {
    torch.optim.Adam: _Kind(kernels.ADAM, _ADAM),
    torch.optim.AdamW: _Kind(kernels.ADAM, {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}),
    torch.optim.RAdam: _Kind(kernels.RADAM, _ADAM),
    torch.optim.RMSprop: _Kind(kernels.RMSPROP, {"alpha": 0.99, "eps": 1e-8, "weight_decay": 0.0, "momentum": 0.0}),
    torch.optim.SGD: _Kind(kernels.SGD, {"momentum": 0.0, "dampening": 0.0, "weight_decay": 0.0, "nesterov": False}),
}
_OFF_BY_DEFAULT = ("amsgrad", "centered", "maximize")
_OF_TORCH_ALONE = ("foreach", "fused")  # they choose among torch's implementations


def obstacle_in(spec: OptimiserSpec) -> str | None:
    """Why the fused engine can't take this optimiser's steps, as a clause, or None if it can."""
    if spec.kind not in _KINDS:
        return f"the optimiser is none of {', '.join(kind.__name__ for kind in _KINDS)}"
    used = {name for name, value in spec.options.items() if not (name in _OFF_BY_DEFAULT and value is False)}
    other = used - {*_KINDS[spec.kind].defaults, *_OF_TORCH_ALONE}
    return f"the optimiser has the options {sorted(other)}" if other else None


def _rule(spec: OptimiserSpec) -> Array:
    """Check the options, and put them in the array that `kernels.optimisers` reads."""
    kind = _KINDS[spec.kind]
    options = kind.defaults | dict(spec.options)
    rule = np.zeros(kernels.RULE_SIZE)
    share = checks.real(0, 1 - 1e-9)
    if "betas" in options:
        if not (isinstance(options["betas"], list | tuple) and len(options["betas"]) == 2):
            raise checks.refuse("betas", options["betas"], "two numbers")
        rule[[kernels.BETA1, kernels.BETA2]] = [share("betas", beta) for beta in options["betas"]]
    else:
        rule[kernels.BETA1] = checks.real()("momentum", options["momentum"])
        rule[kernels.BETA2] = share("alpha", options.get("alpha", 0))
    is_decoupled = spec.kind is torch.optim.AdamW or options.get("decoupled_weight_decay")
    decay = kernels.SHRINK if is_decoupled else kernels.DECAY
    rule[decay] = checks.real()("weight_decay", options["weight_decay"])
    rule[kernels.KIND] = kind.code
    rule[kernels.EPSILON] = checks.real()("eps", options.get("eps", 0))
    rule[kernels.DAMPENING] = checks.real()("dampening", options.get("dampening", 0))
    rule[kernels.NESTEROV] = checks.flag("nesterov", options.get("nesterov", False))
    if rule[kernels.NESTEROV] and (rule[kernels.DAMPENING] or not rule[kernels.BETA1]):
        raise ConfigError("SGD with nesterov=True needs a momentum above 0, and no dampening.")
    return rule


class _Moments(NamedTuple):
    """One parameter's running means of the gradient and of its square, and its steps as an int64."""

    mean: Array
    square: Array
    steps: Array

    @classmethod
    def zeros(cls, shape: Sequence[int]) -> "_Moments":
        """The moments of a parameter that has taken no step."""
        steps = aligned(16).view(np.int64)[:1]  # with a cache line of its own
        return cls(mean=aligned(*shape), square=aligned(*shape), steps=steps)


def _state_keys(rule: Array) -> dict[str, str]:
    """For each moment that torch's optimiser would keep: its key in torch's state, and its field in `_Moments`."""
    kind = rule[kernels.KIND]
    if kind in (kernels.ADAM, kernels.RADAM):
        return {"exp_avg": "mean", "exp_avg_sq": "square"}
    keys = {}
    if kind == kernels.RMSPROP:
        keys["square_avg"] = "square"
    if rule[kernels.BETA1]:
        keys["momentum_buffer"] = "mean"
    return keys


class FusedOptimiser:
    """The moments of some parameters, and the operations by which a program steps them.

    Attributes:
        named: The parameters, by their names in the policy.
        rule: The options, as in `kernels.optimisers`. The engine writes the learning rate there.
    """

    def __init__(self, named: Iterable[tuple[str, nn.Parameter]], spec: OptimiserSpec) -> None:
        self.named = dict(named)
        self.rule = _rule(spec)
        self._spec = spec
        self._moments = {
            name: _Moments.zeros(parameter.shape) for name, parameter in self.named.items() if parameter.numel()
        }
        self._keys = _state_keys(self.rule)

    def emit_step(self, name: str, weight: Value, gradient: Value, scale: Value) -> None:
        """Add the step of the parameter `name` to the graph of its `weight`.

        `weight` and `gradient` are contiguous. `scale` is a single float that the gradient is multiplied by.
        """
        graph = weight.graph
        mean, square, steps = map(graph.outside, self._moments[name])
        operands = [value.operand(step=1) for value in (weight, mean, square, gradient)]
        operands += [value.operand() for value in (scale, graph.outside(self.rule), steps)]
        graph.emit(Op("descend", operands, [weight.size], written=(0, 1, 2), cost=60 + 0.5 * weight.size, axis=0))
        graph.emit(Op("count", [steps.operand()], numbers=[1]))

    def on_torch(self) -> TorchOptimiser:
        """The optimiser that goes on from here on the torch engine."""
        optimiser = TorchOptimiser(self.named.items(), self._spec)
        optimiser.load_state_dict(self.state_dict())
        return optimiser

    def state_dict(self) -> State:
        """A copy of the steps and moments of each parameter that has taken a step, under torch's keys."""
        state = {}
        for name, moments in self._moments.items():
            count = moments.steps.item()
            if count:
                state[name] = {"step": np.array(count, np.float32), "count": count}  # float32 is exact up to 2^24
                state[name] |= {key: getattr(moments, field).copy() for key, field in self._keys.items()}
        return state

    def load_state_dict(self, state: State) -> None:
        """Go on from either engine's `state_dict()`. A parameter that it lacks starts afresh."""
        for name, moments in self._moments.items():
            for array in moments:
                array.fill(0)
            saved = state.get(name)
            if saved:
                moments.steps[0] = max(int(saved.get("step", 1)), saved.get("count", 0))  # torch's SGD counts no steps
                for key, field in self._keys.items():
                    getattr(moments, field)[...] = saved[key].reshape(moments.mean.shape)
