"""Each engine's optimiser. Their states have torch's names, so that either can go on from the other's."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollick import checks
from rollick.errors import ConfigError, RollickError
from rollick.kernels import optimisers
from rollick.networks.flat import FlatWeights
from rollick.spaces.tree import Array
from rollick.training.team import ALONE

State = dict[str, dict[str, Any]]


class Recipe(NamedTuple):
    kind: Any
    options: Mapping[str, Any]

    def obstacle(self) -> str | None:
        """Why the fused engine can't take these steps."""
        known = {torch.optim.Adam: "betas", torch.optim.RMSprop: "alpha"}
        if self.kind not in known:
            return "the optimiser is neither Adam nor RMSprop"
        other = set(self.options) - {"eps", "weight_decay", known[self.kind]}
        return f"the optimiser has the options {sorted(other)}" if other else None


def diverged(updates: int) -> RollickError:
    return RollickError(
        f"The loss or its gradient is NaN or infinite at update {updates + 1}, so training stopped before that step. "
        "Try normalize=True, smaller rewards or a lower learning_rate."
    )


class TorchOptimiser:
    def __init__(self, named: Iterable[tuple[str, nn.Parameter]], recipe: Recipe) -> None:
        self.named = dict(named)
        self.parameters = list(self.named.values())
        self.team = ALONE
        options = dict(recipe.options)
        if recipe.kind is torch.optim.Adam and not {"foreach", "fused", "differentiable"} & set(options):
            options["fused"] = self.parameters[0].device.type in ("cpu", "cuda") or None
        try:
            self.inner = recipe.kind(self.parameters, lr=1.0, **options)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The optimiser can't be made with optimizer_kwargs={recipe.options}: {error}") from None

    def step(self, loss: Tensor, rate: float, updates: int, max_norm: float = math.inf, only: Any = None) -> None:
        """One step down `loss`, for all parameters or `only` some. `updates` numbers the step in an error."""
        self.inner.zero_grad()
        trained = [parameter for parameter in (self.parameters if only is None else only) if parameter.requires_grad]
        if not trained:  # the user has frozen this whole network
            return
        value, scale = self.team.backward(loss, trained)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = float(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))) / (scale or 1)
        # Where the loss is scaled, a gradient that overflows is routine: the scaler leaves that step out.
        if not math.isfinite(value if scale else norm + value):
            raise diverged(updates)
        if max_norm < norm + 1e-6 < math.inf:
            torch._foreach_mul_(gradients, max_norm / (norm + 1e-6))
        for group in self.inner.param_groups:
            group["lr"] = rate
        self.team.step(self.inner)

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


_MOMENTS = {"exp_avg": 0, "exp_avg_sq": 1, "square_avg": 1}


class FusedOptimiser:
    """What `kernels.optimisers.step` needs for some of a policy's parameters.

    Attributes:
        count: The steps taken.
    """

    def __init__(
        self, named: Iterable[tuple[str, nn.Parameter]], recipe: Recipe, flat: FlatWeights, moments: Array
    ) -> None:
        self._named, self._recipe = list(named), recipe
        places = {id(parameter): first for parameter, first in flat.places}
        self._places = {name: (places[id(p)], tuple(p.shape)) for name, p in self._named if p.numel()}
        self.moments, self.count = moments, 0
        adam, options = recipe.kind is torch.optim.Adam, recipe.options
        self._keys = ("exp_avg", "exp_avg_sq") if adam else ("square_avg",)
        betas = options.get("betas", (0.9, 0.999)) if adam else (0.0, options.get("alpha", 0.99))
        if not (isinstance(betas, list | tuple) and len(betas) == 2):
            raise checks.refuse("betas", betas, "two numbers")
        self.rule = np.zeros(optimisers.MAX_NORM + 1)
        self.rule[optimisers.KIND] = optimisers.ADAM if adam else optimisers.RMSPROP
        for place, beta in zip((optimisers.BETA1, optimisers.BETA2), betas, strict=True):
            self.rule[place] = checks.real(0, 1 - 1e-9)("betas" if adam else "alpha", beta)
        self.rule[optimisers.EPSILON] = checks.positive("eps", options.get("eps", 1e-8))
        self.rule[optimisers.DECAY] = checks.real()("weight_decay", options.get("weight_decay", 0.0))

    def set(self, rate: float, max_norm: float = math.inf) -> Array:
        """The rule for the next steps."""
        self.rule[optimisers.RATE], self.rule[optimisers.MAX_NORM] = rate, max_norm
        return self.rule

    def on_torch(self) -> TorchOptimiser:
        """The optimiser that goes on from here on the torch engine."""
        optimiser = TorchOptimiser(self._named, self._recipe)
        optimiser.restore(self.state())
        return optimiser

    def _window(self, name: str, key: str) -> Array:
        first, shape = self._places[name]
        return self.moments[_MOMENTS[key], first : first + math.prod(shape)].reshape(shape)

    def state(self) -> State:
        step = {"step": np.array(self.count, np.float32), "count": self.count}  # float32 is exact only up to 2^24
        names = self._places if self.count else ()
        return {name: step | {key: self._window(name, key).copy() for key in self._keys} for name in names}

    def restore(self, state: State) -> None:
        self.count = 0
        for name in self._places:
            for key in self._keys:
                window = self._window(name, key)
                window[...] = state[name][key].reshape(window.shape) if name in state else 0
            if name in state:
                step = int(state[name]["step"])
                self.count = max(step, state[name].get("count", 0))
