"""Which optimiser a model has, and that optimiser on the torch engine."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollick.errors import ConfigError, RollickError
from rollick.learning.ranks import SINGLE_RANK, RankGroup
from rollick.networks.devices import accelerator_of

State = dict[str, dict[str, Any]]
"""An optimiser's state: for each parameter's name, its entries under torch's names."""
_MOMENTS = ("exp_avg", "exp_avg_sq", "square_avg", "momentum_buffer")
_COUNTERS = ("step", "mu_product")  # torch keeps these on the CPU, unless the optimiser is fused or capturable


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


class Gradient(NamedTuple):
    """The gradient of a `loss`: a tensor for each parameter, and their `norm`. Both carry any `loss_scale`."""

    tensors: list[Tensor]
    norm: Tensor
    loss: Tensor
    loss_scale: float | None


class TorchOptimiser:
    """A torch optimiser that clips gradients, refuses those that aren't finite, and stores its state by name.

    Attributes:
        named: Its parameters, by their names in the policy.
        inner: Torch's own optimiser.
        is_capturable: Whether its step can be a part of a CUDA graph. Its learning rate is then given as a tensor.
    """

    def __init__(self, named: Iterable[tuple[str, nn.Parameter]], spec: OptimiserSpec) -> None:
        self.named = dict(named)
        self.parameters = list(self.named.values())
        self.is_capturable = False
        self._spec = spec
        self._placement = self.parameters[0].device, False
        self.inner = self._make_inner()

    def _make_inner(self) -> torch.optim.Optimizer:
        """Torch's optimiser, with the fastest kernels that the parameters' present device has."""
        spec = self._spec
        device = self.parameters[0].device
        if device.type == "cpu":
            can_be_fused = spec.kind is torch.optim.Adam
        else:
            can_be_fused = spec.kind in (torch.optim.Adam, torch.optim.AdamW) and accelerator_of(device).has_fused_adam
        options = dict(spec.options)
        if can_be_fused and not {"foreach", "fused", "differentiable"} & set(options):
            options["fused"] = True
        make: Callable[..., torch.optim.Optimizer] = spec.kind
        try:
            return make(self.parameters, lr=1.0, **options)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The optimiser can't be made with optimizer_kwargs={spec.options}: {error}") from None

    def follow_device(self, for_graphs: bool = False) -> None:
        """Do what `fit_to_device` does, if the parameters have moved or `for_graphs` is another than it was."""
        if self._placement != (self.parameters[0].device, for_graphs):
            self.fit_to_device(for_graphs)

    def fit_to_device(self, for_graphs: bool = False) -> None:
        """Give `inner` the kernels for its parameters' present device, and put all its state where those need it."""
        inner = self.inner
        fresh = self._make_inner()
        options = {name: value for name, value in fresh.defaults.items() if name in ("fused", "capturable")}
        self.is_capturable = for_graphs and "capturable" in options
        if self.is_capturable:
            options["capturable"] = True
        for group in (inner.defaults, *inner.param_groups):
            group.update(options)
        # Torch's constructor sets the first of these with `fused`. The second is of a warning that doesn't apply.
        vars(inner)["_step_supports_amp_scaling"] = getattr(fresh, "_step_supports_amp_scaling", False)
        vars(inner)["_warned_capturable_if_run_uncaptured"] = for_graphs

        counts_on_host = not any(options.values())
        for parameter in self.parameters:
            entries = inner.state.get(parameter, {})
            for key, value in entries.items():
                if isinstance(value, Tensor):
                    entries[key] = value.to("cpu" if counts_on_host and key in _COUNTERS else parameter.device)
        self._placement = self.parameters[0].device, for_graphs

    def backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None, ranks: RankGroup) -> Gradient | None:
        """Give all parameters, or `only` some, the gradient of `loss`. None if there is nothing to train."""
        self.inner.zero_grad()
        chosen = self.parameters if only is None else only
        trained = [parameter for parameter in chosen if parameter.requires_grad]
        if not trained:  # the user has frozen this whole network
            return None
        mean_loss, loss_scale = ranks.backward(loss, trained)
        tensors = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if not tensors:
            return None
        norms = torch._foreach_norm(tensors)  # noqa: SLF001 (torch has no public name for its one call on a list)
        return Gradient(tensors, torch.linalg.vector_norm(torch.stack(norms)), mean_loss, loss_scale)

    def apply(self, rate: float | Tensor, ranks: RankGroup = SINGLE_RANK) -> None:
        """Take one step with the gradients that the parameters have."""
        for group in self.inner.param_groups:
            group["lr"] = rate
        ranks.step(self.inner)

    def apply_if_finite(self, rate: float | Tensor, gradients: list[Tensor], norm: Tensor) -> None:
        """Like `apply`, but the weights stay finite if the gradients aren't. It doesn't wait for the device."""
        if not (self.inner.defaults.get("fused") and accelerator_of(norm.device).has_fused_adam):
            for gradient in gradients:
                gradient.nan_to_num_(0, posinf=0, neginf=0)
            self.apply(rate)
            return
        # This is how torch's own `GradScaler` has a fused kernel leave a step out.
        vars(self.inner)["found_inf"] = (0 * norm.float()).nan_to_num(1)
        try:
            self.apply(rate)
        finally:
            del vars(self.inner)["found_inf"]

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
        self.follow_device()
        gradient = self.backward(loss, only, ranks)
        if gradient is None:
            return
        norm = float(gradient.norm)
        loss_value = gradient.loss.item()
        if gradient.loss_scale:
            norm /= gradient.loss_scale
            is_finite = math.isfinite(loss_value)  # a scaled gradient may overflow: the scaler leaves that step out
        else:
            is_finite = math.isfinite(norm + loss_value)
        if not is_finite:
            raise diverged(updates)
        if max_norm < norm + 1e-6 < math.inf:
            torch._foreach_mul_(gradient.tensors, max_norm / (norm + 1e-6))
        self.apply(rate, ranks)

    def state_tensors(self) -> list[Tensor]:
        """The tensors that hold the moments and step counts. A parameter gets its own in its first step."""
        values: list[object] = []
        for entries in self.inner.state.values():  # some optimisers keep a bare counter there too
            values += entries.values() if isinstance(entries, dict) else [entries]
        return [value for value in values if isinstance(value, Tensor)]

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
            kept = {key: value for key, value in entries.items() if key != "count"}
            by_place[places[name]] = {key: _to_torch(value, self.named[name]) for key, value in kept.items()}
        self.inner.load_state_dict(self.inner.state_dict() | {"state": by_place})


def _to_numpy(value: object) -> object:
    return value.detach().cpu().numpy().copy() if isinstance(value, Tensor) else value


def _to_torch(value: object, parameter: Tensor) -> object:
    """An entry of a parameter's state. A moment gets the parameter's order in memory, which fused kernels assume."""
    if not isinstance(value, np.ndarray):
        return value
    tensor = torch.from_numpy(value.copy())
    if tensor.shape != parameter.shape or parameter.is_contiguous():
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype, device="cpu").copy_(tensor)
