"""Which optimiser a model has, and that optimiser on the torch engine."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollick.errors import ConfigError, RollickError
from rollick.learning.ranks import SINGLE_RANK

State = dict[str, dict[str, Any]]
_MOMENTS = ("exp_avg", "exp_avg_sq", "square_avg", "momentum_buffer")


class OptimiserSpec(NamedTuple):
    kind: Any
    options: Mapping[str, Any]


def diverged(updates: int) -> RollickError:
    return RollickError(
        f"The loss or its gradient is NaN or infinite at update {updates + 1}, so training stopped before that step. "
        "Try normalize=True, smaller rewards or a lower learning_rate."
    )


class TorchOptimiser:
    def __init__(self, named: Iterable[tuple[str, nn.Parameter]], spec: OptimiserSpec) -> None:
        self.named = dict(named)
        self.parameters = list(self.named.values())
        self.ranks = SINGLE_RANK
        options = dict(spec.options)
        if spec.kind is torch.optim.Adam and not {"foreach", "fused", "differentiable"} & set(options):
            options["fused"] = self.parameters[0].device.type in ("cpu", "cuda") or None
        try:
            self.inner = spec.kind(self.parameters, lr=1.0, **options)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The optimiser can't be made with optimizer_kwargs={spec.options}: {error}") from None

    def step(self, loss: Tensor, rate: float, updates: int, max_norm: float = math.inf, only: Any = None) -> None:
        """One step down `loss`, for all parameters or `only` some. `updates` numbers the step in an error."""
        self.inner.zero_grad()
        trained = [parameter for parameter in (self.parameters if only is None else only) if parameter.requires_grad]
        if not trained:  # the user has frozen this whole network
            return
        value, scale = self.ranks.backward(loss, trained)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if not gradients:
            return
        norm = float(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))) / (scale or 1)
        # Where the loss is scaled, a gradient that overflows is routine: the scaler leaves that step out.
        if not math.isfinite(value if scale else norm + value):
            raise diverged(updates)
        if max_norm < norm + 1e-6 < math.inf:
            torch._foreach_mul_(gradients, max_norm / (norm + 1e-6))
        for group in self.inner.param_groups:
            group["lr"] = rate
        self.ranks.step(self.inner)

    def state(self) -> State:
        return {
            name: {k: v.detach().cpu().numpy().copy() if isinstance(v, Tensor) else v for k, v in own.items()}
            for name, parameter in self.named.items()
            if (own := self.inner.state.get(parameter))
        }

    def restore(self, state: State) -> None:
        places = {name: place for place, name in enumerate(self.named)}
        for name, own in state.items():
            for key, value in own.items():
                if np.ndim(value) and key in _MOMENTS and value.shape != self.named[name].shape:
                    raise ValueError(f"the optimiser's {key} of {name} has the shape {value.shape}")
        tensors = {
            places[name]: {
                k: torch.from_numpy(v.copy()) if isinstance(v, np.ndarray) else v
                for k, v in own.items()
                if k != "count"  # the fused engine's; it would go stale here
            }
            for name, own in state.items()
        }
        self.inner.load_state_dict(self.inner.state_dict() | {"state": tensors})
