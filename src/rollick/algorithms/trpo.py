"""Trust region policy optimisation (Schulman et al., 2015)."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.algorithm import in_training, single
from rollick.algorithms.on_policy import Experience, OnPolicyAlgorithm, OnPolicySettings
from rollick.engines.fused.graph import UntraceableError
from rollick.engines.optimisers import diverged
from rollick.errors import ConfigError
from rollick.learning.batches import RolloutBatch
from rollick.learning.minibatches import ListedMinibatches, Minibatches
from rollick.learning.steps import Phase
from rollick.settings import setting
from rollick.training.callbacks import Stepwise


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


class _Search:
    """What the steps of the actor's update hand on to each other. The vectors have an entry for every weight.

    Attributes:
        actor: The parameters that the objective depends on.
        start: The weights before the update.
        direction: The solution so far of `Fisher @ direction = gradient`.
        residual, probe: Conjugate gradients' residual, and their next direction.
        objective: The surrogate at the start.
        curvature: `direction @ Fisher @ direction`.
        length: The next multiple of the direction that the line search tries.
        tried: The surrogate and the KL at the latest try.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        size, device = sum(parameter.numel() for parameter in parameters), parameters[0].device
        self.actor: list[Tensor] = []
        self.start, self.direction, self.residual, self.probe = (torch.zeros(size, device=device) for _ in range(4))
        self.objective, self.curvature, self.length = (torch.zeros((), device=device) for _ in range(3))
        self.tried = torch.zeros(2, device=device)


def _in_evaluation(model: "TRPO") -> None:
    model.policy.eval()


def _actor_phase(method: Callable[["TRPO", RolloutBatch], None]) -> Phase:
    def step(model: "TRPO", batch: RolloutBatch) -> None:
        # Conjugate gradients and a KL of 0.01 need more digits than mixed precision has.
        with _twice_differentiable(model.policy.has_recurrent_state), torch.autocast(batch.device.type, enabled=False):
            method(model, batch)

    return Phase(step, _in_evaluation, counts=False)


class TRPO(OnPolicyAlgorithm):
    """Trust region policy optimisation, with sb3-contrib's settings and defaults."""

    algorithm_name = "TRPO"
    settings_class = TRPOSettings
    _search: _Search | None = None
    _called_hooks = ("critic_loss", "actor_loss")

    def actor_loss(self, batch: RolloutBatch) -> Tensor:
        """The mean of `-advantage * ratio`. The natural gradient step makes it smaller, within the trust region."""
        log_ratio = self.outputs(batch)[0].log_prob(batch.actions) - batch.old_log_prob
        return -(self.normalized(batch.advantages) * log_ratio.exp()).mean()

    def critic_loss(self, batch: RolloutBatch) -> Tensor:
        """The mean squared error of the values."""
        return (self.policy.state_values(batch) - batch.returns).square().mean()  # type: ignore[no-any-return]

    def _searching(self) -> _Search:
        if self._search is None or self._search.start.device != self.policy.device:
            self._search = _Search(self._parameters)
        return self._search

    def _begin(self, batch: RolloutBatch) -> None:
        """Find the gradient, and start conjugate gradients from zero."""
        search, objective = self._searching(), -single("The result of actor_loss", self.actor_loss(batch))
        if not objective.requires_grad:
            raise ConfigError("TRPO steps the actor, but all of it is frozen. Unfreeze some of policy.actor.")
        trained = [parameter for parameter in self._parameters if parameter.requires_grad and parameter.numel()]
        slopes = torch.autograd.grad(objective, trained, allow_unused=True)
        search.actor = [parameter for parameter, slope in zip(trained, slopes, strict=True) if slope is not None]
        gradient = self._team.mean(_flat([slope for slope in slopes if slope is not None]))
        with torch.no_grad():
            size = len(gradient)
            search.objective.copy_(self._team.mean(objective.detach()))
            search.start[:size] = _flat(search.actor)
            search.direction.zero_()
            search.residual[:size] = search.probe[:size] = gradient
            search.curvature.copy_(gradient @ gradient)  # for now, it tells whether that is finite

    def _fisher_times(self, vector: Tensor, batch: RolloutBatch) -> Tensor:
        """By the second derivative of the KL from the policy as it is, with damping."""
        actor, new = self._searching().actor, self.policy(batch)[0]
        slopes = torch.autograd.grad(new.kl(new.detached()).mean(), actor, create_graph=True, allow_unused=True)
        pairs = [(slope, part) for slope, part in zip(slopes, _parts(vector, actor), strict=True) if slope is not None]
        products = torch.autograd.grad(
            [slope for slope, _ in pairs], actor, [part for _, part in pairs], materialize_grads=True
        )
        return self._team.mean(_flat(products)) + self.now("cg_damping") * vector

    def _vectors(self, *names: str) -> list[Tensor]:
        search = self._searching()
        return [getattr(search, name)[: sum(parameter.numel() for parameter in search.actor)] for name in names]

    def _solve(self, batch: RolloutBatch) -> None:
        """One step of conjugate gradients."""
        direction, residual, probe = self._vectors("direction", "residual", "probe")
        error = residual @ residual
        self.stop_if(error < 1e-10)
        image = self._fisher_times(probe, batch)
        length = error / (probe @ image)
        direction += length * probe
        residual -= length * image
        probe.copy_(residual + residual @ residual / error * probe)

    def _measure(self, batch: RolloutBatch) -> None:
        """Find the length at which the KL's quadratic model reaches `target_kl`."""
        search, (direction,) = self._searching(), self._vectors("direction")
        search.curvature.copy_(direction @ self._fisher_times(direction, batch))
        search.length.copy_((2 * self.now("target_kl") / search.curvature.clamp(min=1e-30)).sqrt())

    @torch.no_grad()
    def _try(self, batch: RolloutBatch) -> None:
        """One try of the line search. It stops at a step that gains within the region, and else takes that back."""
        search, (start, direction) = self._searching(), self._vectors("start", "direction")
        old = self.policy(batch)[0].detached()
        _assign(search.actor, start + search.length * direction)
        gained, moved = -self.actor_loss(batch).reshape(()), self.policy(batch)[0].kl(old).mean()
        search.tried.copy_(self._team.mean(torch.stack([gained, moved])))
        self.stop_if((search.tried[1] < self.now("target_kl")) & (search.tried[0] > search.objective))
        _assign(search.actor, start)
        search.length *= self.now("line_search_shrinking_factor")

    def _step_critic(self, batch: RolloutBatch) -> None:
        """It leaves alone whatever the critic shares with the actor, or the actor would leave the trust region."""
        actor, loss = set(self._searching().actor), single("The result of critic_loss", self.critic_loss(batch))
        self.record("value_loss", loss)
        self._in_step("minimize").minimize(loss, "policy", [own for own in self._parameters if own not in actor], False)

    _BEGIN, _SOLVE, _MEASURE, _TRY = map(_actor_phase, (_begin, _solve, _measure, _try))
    _CRITIC = Phase(_step_critic, in_training)

    def _sample(self, data: Experience, shuffler: np.random.Generator | None) -> ListedMinibatches:
        """The rows of the actor's update, as one minibatch."""
        size = -(-len(data.rows) // self._settings.sub_sampling_factor)
        source = next(self._sources(data, size, shuffler))
        return dataclasses.replace(source, order=source.order[:size])

    def _rehearsals(self) -> Iterator[tuple[Phase, Minibatches]]:
        if self.policy.has_recurrent_state:
            raise UntraceableError("TRPO needs the second derivative of an LSTM or GRU, which the compiler lacks")
        self._searching()
        sample = self._sample(self._made_up_experience(self._usual_rows()), None)
        yield from ((phase, sample) for phase in (self._BEGIN, self._SOLVE, self._MEASURE, self._TRY))
        size = min(self._usual_rows(), self._settings.batch_size)
        yield self._CRITIC, next(self._sources(self._made_up_experience(size), size, None))

    def _train(self, data: Experience) -> Stepwise[dict[str, float]]:
        s, shuffler = self._settings, self._shuffler()
        yield
        metrics = yield from self._step_actor(self._sample(data, shuffler))
        self.num_updates += 1
        yield from self._descend(self._CRITIC, data, s.n_critic_updates, s.batch_size, shuffler)
        return metrics | self._recorded_means()

    def _step_actor(self, sample: ListedMinibatches) -> Stepwise[dict[str, float]]:
        """The natural gradient step, shortened until it gains and stays in the region."""
        s, search = self._settings, self._searching()

        def repeat(phase: Phase, count: int) -> Stepwise[int]:
            return self._take_steps(phase, dataclasses.replace(sample, order=np.tile(sample.order, count)))

        yield from repeat(self._BEGIN, 1)
        if not math.isfinite(search.objective.item() + search.curvature.item()):
            raise diverged(self.num_updates)
        yield from repeat(self._SOLVE, s.cg_max_steps)
        yield from repeat(self._MEASURE, 1)
        if (
            search.curvature.item() > 0
            and (yield from repeat(self._TRY, s.line_search_max_iter)) < s.line_search_max_iter
        ):
            gained, moved = search.tried.tolist()
            return {"policy_objective": gained, "kl_divergence_loss": moved, "is_line_search_success": 1}
        return {"policy_objective": search.objective.item(), "kl_divergence_loss": 0, "is_line_search_success": 0}


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _parts(flat: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `_flat`."""
    parts = flat.split([parameter.numel() for parameter in parameters])
    return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]


def _assign(parameters: Sequence[Tensor], flat: Tensor) -> None:
    for parameter, values in zip(parameters, _parts(flat, parameters), strict=True):
        parameter.copy_(values)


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
