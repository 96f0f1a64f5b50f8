"""Which optimiser a model has, and that optimiser on the torch engine."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollick.errors import ConfigError, RollickError
from rollick.learning.ranks import SINGLE_RANK, RankGroup

State = dict[str, dict[str, Any]]
"""An optimiser's state: for each parameter's name, its entries under torch's names."""
_MOMENTS = ("exp_avg", "exp_avg_sq", "square_avg", "momentum_buffer")


class OptimiserSpec(NamedTuple):
    """A class of torch optimiser, and its arguments apart from the parameters and the learning rate."""

    kind: type[torch.optim.Optimizer]
    options: Mapping[str, Any]


def diverged(updates: int) -> RollickError:
    """The error for a loss or gradient that isn't finite, in the step that has so many `updates` before it."""
    return RollickError(
        f"The loss or its gradient is NaN or infinite at update {updates + 1}, so training stopped before that step. "
        "Try normalize=True, smaller rewards or a lower learning_rate."
    )


class TorchOptimiser:
    """A torch optimiser that clips gradients, refuses those that aren't finite, and stores its state by name.

    Attributes:
        named: Its parameters, by their names in the policy.
        inner: Torch's own optimiser.
    """

    def __init__(self, named: Iterable[tuple[str, nn.Parameter]], spec: OptimiserSpec) -> None:
        self.named = dict(named)
        self.parameters = list(self.named.values())
        options = dict(spec.options)
        if spec.kind is torch.optim.Adam and not {"foreach", "fused", "differentiable"} & set(options):
            options["fused"] = True if self.parameters[0].device.type in ("cpu", "cuda") else None
        make: Callable[..., torch.optim.Optimizer] = spec.kind
        try:
            self.inner = make(self.parameters, lr=1.0, **options)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The optimiser can't be made with optimizer_kwargs={spec.options}: {error}") from None

    def step(
        self,
        loss: Tensor,
        rate: float,
        updates: int,
        max_norm: float = math.inf,
        only: Sequence[nn.Parameter] | None = None,
        ranks: RankGroup = SINGLE_RANK,
    ) -> None:
        """Take one step down `loss`, for all parameters or `only` some. `updates` numbers the step in an error."""
        self.inner.zero_grad()
        chosen = self.parameters if only is None else only
        trained = [parameter for parameter in chosen if parameter.requires_grad]
        if not trained:  # the user has frozen this whole network
            return
        loss_value, loss_scale = ranks.backward(loss, trained)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if not gradients:
            return
        norms = torch._foreach_norm(gradients)  # noqa: SLF001 (torch has no public name for its one call on a list)
        norm = float(torch.linalg.vector_norm(torch.stack(norms)))
        if loss_scale:
            norm /= loss_scale
            is_finite = math.isfinite(loss_value)  # a scaled gradient may overflow: the scaler leaves that step out
        else:
            is_finite = math.isfinite(norm + loss_value)
        if not is_finite:
            raise diverged(updates)
        if max_norm < norm + 1e-6 < math.inf:
            torch._foreach_mul_(gradients, max_norm / (norm + 1e-6))
        for group in self.inner.param_groups:
            group["lr"] = rate
        ranks.step(self.inner)

    def state_dict(self) -> State:
        """A copy of each parameter's moments and step count in NumPy, by the parameter's name."""
        state = {}
        for name, parameter in self.named.items():
            entries = self.inner.state.get(parameter)
            if entries:
                state[name] = {key: _to_numpy(value) for key, value in entries.items()}
        return state

    def load_state_dict(self, state: State) -> None:
        """Take back what `state_dict` gave, on either engine."""
        places = {name: place for place, name in enumerate(self.named)}
        by_place = {}
        for name, entries in state.items():
            for key, value in entries.items():
                if np.ndim(value) and key in _MOMENTS and value.shape != self.named[name].shape:
                    raise ValueError(f"the optimiser's {key} of {name} has the shape {value.shape}")
            # "count" is the fused engine's, and would go stale here.
            by_place[places[name]] = {key: _to_torch(value) for key, value in entries.items() if key != "count"}
        self.inner.load_state_dict(self.inner.state_dict() | {"state": by_place})


def _to_numpy(value: object) -> object:
    return value.detach().cpu().numpy().copy() if isinstance(value, Tensor) else value


def _to_torch(value: object) -> object:
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
