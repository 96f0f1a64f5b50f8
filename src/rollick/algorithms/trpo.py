"""Trust region policy optimisation (Schulman et al., 2015)."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.on_policy import Experience, Minibatch, OnPolicy, OnPolicySettings, standardised
from rollick.errors import ConfigError
from rollick.settings import setting
from rollick.training.callbacks import Stepwise
from rollick.training.optimisers import Recipe, diverged


@dataclasses.dataclass(kw_only=True)
class TRPOSettings(OnPolicySettings):
    learning_rate: Any = OnPolicySettings.with_default("learning_rate", 1e-3)
    batch_size: int = setting(128, checks.whole(), "The rows in a minibatch of the critic.", live=True)
    n_critic_updates: int = setting(10, checks.whole(), "The critic's passes over each rollout.", live=True)
    target_kl: float = setting(0.01, checks.positive, "The KL that a step of the actor may reach.", live=True)
    cg_max_steps: int = setting(15, checks.whole(), "The most steps of conjugate gradients.", live=True)
    cg_damping: float = setting(0.1, checks.real(), "Added to the Fisher matrix's diagonal.", live=True)
    line_search_shrinking_factor: float = setting(
        0.8, checks.real(0, 1, above=True), "What a refused step is multiplied by.", live=True
    )
    line_search_max_iter: int = setting(10, checks.whole(), "The most tries of the line search.", live=True)
    sub_sampling_factor: int = setting(1, checks.whole(), "The actor's step uses one in this many rows.", live=True)


class TRPO(OnPolicy):
    """Trust region policy optimisation, with sb3-contrib's settings and defaults. It runs on the torch engine."""

    _algorithm = "TRPO"
    _settings_class = TRPOSettings

    def _obstacle(self) -> str | None:
        return "TRPO needs second derivatives"

    def _recipe(self) -> Recipe:
        return Recipe(torch.optim.Adam, {"eps": 1e-5})

    def _train(self, data: Experience) -> Stepwise[dict[str, float]]:
        s, shuffler = self._settings, self._shuffler()
        sample = next(self._minibatches(data, -(-len(data.rows) // s.sub_sampling_factor), shuffler))
        yield
        # Conjugate gradients and a KL of 0.01 need more digits than mixed precision has.
        with _twice_differentiable(self.policy._is_recurrent), torch.autocast(self.policy.device.type, enabled=False):
            metrics, actor = self._step_actor(sample)
        self.num_updates += 1

        # The critic's steps leave alone whatever it shares with the actor, or they would leave the trust region.
        critic = [p for p in self.policy.parameters() if p.requires_grad and not any(p is own for own in actor)]
        optimiser, rate, losses = self._optimisers["policy"], self._now("learning_rate"), []
        count = self._count_minibatches(data, s.batch_size)
        for _ in range(s.n_critic_updates):
            with self._training_modules():
                for minibatch in self._epoch(data, s.batch_size, shuffler, count):
                    yield
                    loss = (self.policy._values(minibatch.batch) - minibatch.returns).square().mean()
                    optimiser.step(loss, rate, self.num_updates, only=critic)
                    self.num_updates += 1
                    losses.append(loss.item())
        return metrics | {"value_loss": sum(losses) / len(losses)}

    def _step_actor(self, sample: Minibatch) -> tuple[dict[str, float], list[Tensor]]:
        """The natural gradient step, shortened until it gains and stays in the region. Also gives what it moves."""
        s, policy, pooled = self._settings, self.policy.eval(), self._team.mean
        advantage = standardised(sample.advantage) if s.normalize_advantage else sample.advantage
        with torch.no_grad():
            old, _ = policy(sample.batch)

        def objective_and_kl() -> tuple[Tensor, Tensor]:
            new, _ = policy(sample.batch)
            ratio = (new.log_prob(sample.choices, sample.draws) - sample.log_prob).exp()
            return (advantage * ratio).mean(), new.kl(old).mean()

        objective, kl = objective_and_kl()
        if not objective.requires_grad:
            raise ConfigError("TRPO steps the actor, but all of it is frozen. Unfreeze some of policy.actor.")
        trained = [p for p in policy.parameters() if p.requires_grad and p.numel()]
        slopes = torch.autograd.grad(objective, trained, retain_graph=True, allow_unused=True)
        actor = [p for p, slope in zip(trained, slopes, strict=True) if slope is not None]
        gradient = pooled(_flat([slope for slope in slopes if slope is not None]))
        objective = pooled(objective.detach())
        if not math.isfinite(objective.item() + gradient.norm().item()):
            raise diverged(self.num_updates)
        kl_gradient = _flat(torch.autograd.grad(kl, actor, create_graph=True))

        def fisher(vector: Tensor) -> Tensor:
            product = _flat(torch.autograd.grad(kl_gradient @ vector, actor, retain_graph=True))
            return pooled(product) + s.cg_damping * vector  # type: ignore[no-any-return]

        direction = conjugate_gradients(fisher, gradient, s.cg_max_steps)
        curvature = float(direction @ fisher(direction))
        with torch.no_grad():
            start = _flat(actor)
            for attempt in range(s.line_search_max_iter if curvature > 0 else 0):
                length = math.sqrt(2 * s.target_kl / curvature) * s.line_search_shrinking_factor**attempt
                _assign(actor, start + length * direction)
                gained, moved = pooled(torch.stack(objective_and_kl()))
                if moved < s.target_kl and gained > objective:
                    return {
                        "policy_objective": gained.item(),
                        "kl_divergence_loss": moved.item(),
                        "is_line_search_success": 1,
                    }, actor
            _assign(actor, start)
        return {"policy_objective": objective.item(), "kl_divergence_loss": 0, "is_line_search_success": 0}, actor


def conjugate_gradients(product: Callable[[Tensor], Tensor], b: Tensor, max_steps: int) -> Tensor:
    """Solve `A x = b` for a positive definite A, given the `product` of A with a vector."""
    x, residual, direction = torch.zeros_like(b), b, b
    error = residual @ residual
    for _ in range(max_steps):
        if error < 1e-10:
            break
        image = product(direction)
        length = error / (direction @ image)
        x, residual = x + length * direction, residual - length * image
        error, before = residual @ residual, error
        direction = residual + error / before * direction
    return x


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _assign(parameters: Sequence[Tensor], flat: Tensor) -> None:
    for parameter, values in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.copy_(values.view_as(parameter))


@contextlib.contextmanager
def _twice_differentiable(recurrent: bool) -> Iterator[None]:
    """Torch's fast kernels for attention and for recurrent layers have no second derivative."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    libraries: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn] if recurrent else []
    before = [library.enabled for library in libraries]
    try:
        for library in libraries:
            library.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for library, enabled in zip(libraries, before, strict=True):
            library.enabled = enabled
