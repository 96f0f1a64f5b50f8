"""The fused engine's optimiser. Its state has torch's names, so that either engine can go on from the other's."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rollick import checks
from rollick.engines.fused.graph import Op, Value
from rollick.engines.optimisers import OptimiserSpec, State, TorchOptimiser
from rollick.errors import ConfigError
from rollick.kernels import optimisers as kernels
from rollick.kernels.pointers import aligned
from rollick.spaces.tree import Array

_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "decoupled_weight_decay": False}
# For each class: the kernel's kind, and the options that it honours, with torch's defaults.
_KINDS: dict[Any, tuple[int, dict[str, Any]]] = {
    torch.optim.Adam: (kernels.ADAM, _ADAM),
    torch.optim.AdamW: (kernels.ADAM, {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}),
    torch.optim.RAdam: (kernels.RADAM, _ADAM),
    torch.optim.RMSprop: (kernels.RMSPROP, {"alpha": 0.99, "eps": 1e-8, "weight_decay": 0.0, "momentum": 0.0}),
    torch.optim.SGD: (kernels.SGD, {"momentum": 0.0, "dampening": 0.0, "weight_decay": 0.0, "nesterov": False}),
}
_OFF_BY_DEFAULT = ("amsgrad", "centered", "maximize")
_OF_TORCH_ALONE = ("foreach", "fused")  # they choose among torch's implementations


def obstacle_in(spec: OptimiserSpec) -> str | None:
    """Why the fused engine can't take these steps."""
    if spec.kind not in _KINDS:
        return f"the optimiser is none of {', '.join(kind.__name__ for kind in _KINDS)}"
    used = {name for name, value in spec.options.items() if not (name in _OFF_BY_DEFAULT and value is False)}
    other = used - {*_KINDS[spec.kind][1], *_OF_TORCH_ALONE}
    return f"the optimiser has the options {sorted(other)}" if other else None


def _rule(spec: OptimiserSpec) -> Array:
    kind, defaults = _KINDS[spec.kind]
    options, rule = defaults | dict(spec.options), np.zeros(kernels.RULE_SIZE)
    share = checks.real(0, 1 - 1e-9)
    if "betas" in options:
        if not (isinstance(options["betas"], list | tuple) and len(options["betas"]) == 2):
            raise checks.refuse("betas", options["betas"], "two numbers")
        rule[[kernels.BETA1, kernels.BETA2]] = [share("betas", beta) for beta in options["betas"]]
    else:
        rule[kernels.BETA1] = checks.real()("momentum", options["momentum"])
        rule[kernels.BETA2] = share("alpha", options.get("alpha", 0))
    is_decoupled = spec.kind is torch.optim.AdamW or options.get("decoupled_weight_decay")
    rule[kernels.SHRINK if is_decoupled else kernels.DECAY] = checks.real()("weight_decay", options["weight_decay"])
    rule[kernels.KIND] = kind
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


class FusedOptimiser:
    """
    Attributes:
        named: Its parameters, by their names in the policy.
        rule: As in `kernels.optimisers`. The engine writes the learning rate there.
    """

    def __init__(self, named: Iterable[tuple[str, nn.Parameter]], spec: OptimiserSpec) -> None:
        self.named = dict(named)
        self.rule = _rule(spec)
        self._spec = spec
        self._moments = {
            name: _Moments(aligned(*parameter.shape), aligned(*parameter.shape), aligned(16).view(np.int64)[:1])
            for name, parameter in self.named.items()
            if parameter.numel()
        }
        kind = self.rule[kernels.KIND]
        self._keys = {"exp_avg": "mean", "exp_avg_sq": "square"} if kind in (kernels.ADAM, kernels.RADAM) else {}
        if kind == kernels.RMSPROP:
            self._keys["square_avg"] = "square"
        if kind in (kernels.RMSPROP, kernels.SGD) and self.rule[kernels.BETA1]:
            self._keys["momentum_buffer"] = "mean"

    def emit_step(self, name: str, weight: Value, gradient: Value, scale: Value) -> None:
        """Add one parameter's step to a graph. Both arrays are contiguous."""
        graph = weight.graph
        mean, square, count = map(graph.outside, self._moments[name])
        shared = [value.operand() for value in (scale, graph.outside(self.rule), count)]
        operands = [*(value.operand(1) for value in (weight, mean, square, gradient)), *shared]
        graph.emit(Op("descend", operands, [weight.size], (0, 1, 2), 60 + 0.5 * weight.size, axis=0))
        graph.emit(Op("count", [count.operand()], [1]))

    def on_torch(self) -> TorchOptimiser:
        """The optimiser that goes on from here on the torch engine."""
        optimiser = TorchOptimiser(self.named.items(), self._spec)
        optimiser.restore(self.state())
        return optimiser

    def state(self) -> State:
        state = {}
        for name, moments in self._moments.items():
            if count := moments.steps.item():
                state[name] = {"step": np.array(count, np.float32), "count": count}  # float32 is exact up to 2^24
                state[name] |= {key: getattr(moments, part).copy() for key, part in self._keys.items()}
        return state

    def restore(self, state: State) -> None:
        for name, moments in self._moments.items():
            for array in moments:
                array.fill(0)
            if own := state.get(name):
                moments.steps[0] = max(int(own.get("step", 1)), own.get("count", 0))  # torch's SGD counts no steps
                for key, part in self._keys.items():
                    getattr(moments, part)[...] = own[key].reshape(moments.mean.shape)
