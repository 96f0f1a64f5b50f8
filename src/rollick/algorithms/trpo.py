"""Trust region policy optimisation (Schulman et al., 2015)."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from rollick import checks
from rollick.algorithms.on_policy import OnPolicyAlgorithm
from rollick.engines.fused.graph import UntraceableError
from rollick.engines.optimisers import diverged
from rollick.errors import ConfigError
from rollick.learning import losses
from rollick.learning.batches import RolloutBatch
from rollick.learning.critic_settings import CriticInputSettings
from rollick.learning.epochs import Experience, Shuffler
from rollick.learning.learner import Learner
from rollick.learning.minibatches import ListedMinibatches, Minibatches
from rollick.learning.rollout_source import Passes, RolloutSource
from rollick.learning.schedules import Schedule
from rollick.learning.settings import OnPolicySettings
from rollick.learning.steps import Phase, single
from rollick.learning.updates import Stepwise
from rollick.networks.actor_critic import ActorCritic
from rollick.settings import setting
from rollick.training.attributes import absent


@dataclasses.dataclass(kw_only=True)
class TRPOSettings(OnPolicySettings, CriticInputSettings):
    """The settings of `TRPO`."""

    learning_rate: Schedule = OnPolicySettings.with_default("learning_rate", 1e-3)
    batch_size: int = setting(128, checks.whole(), "The rows in a minibatch of the critic.", live=True)
    n_critic_updates: int = setting(10, checks.whole(), "The critic's passes over each rollout.", live=True)
    target_kl: float = setting(
        0.01, checks.positive, "The largest KL between the policy before and after a step.", live=True
    )
    cg_max_steps: int = setting(15, checks.whole(), "The most iterations of the conjugate gradient method.", live=True)
    cg_damping: float = setting(0.1, checks.real(), "What is added to the Fisher matrix's diagonal.", live=True)
    line_search_shrinking_factor: float = setting(
        0.8, checks.real(0, 1, above=True), "The factor by which the line search shortens a rejected step.", live=True
    )
    line_search_max_iter: int = setting(10, checks.whole(), "The most tries of the line search.", live=True)
    sub_sampling_factor: int = setting(
        1, checks.whole(), "The actor network's step uses one in this many rows.", live=True
    )


class TRPO(OnPolicyAlgorithm, TRPOSettings):
    """Trust region policy optimisation, with sb3-contrib's settings and defaults."""

    name_in_files = "TRPO"
    called_hooks = ("critic_loss", "actor_loss")
    if TYPE_CHECKING:
        n_epochs: int = absent()
        max_grad_norm: float = absent()

    def make_source(self, learner: Learner[ActorCritic]) -> RolloutSource:
        return _TrustRegionSource(weakref.proxy(self), learner)

    def actor_loss(self, batch: RolloutBatch) -> Tensor:
        """The mean of `-advantage * ratio`. The natural gradient step makes it smaller, within the trust region."""
        distribution, _ = self.outputs(batch)
        log_ratio = distribution.log_prob(batch.actions) - batch.old_log_prob
        return -(self.normalized(batch.advantages) * log_ratio.exp()).mean()

    def critic_loss(self, batch: RolloutBatch) -> Tensor:
        """The mean squared error of the values."""
        return losses.squared_error(self.policy.state_values(batch), batch.returns)


class _NaturalGradient:
    """The four kinds of step that update the actor network, and what they hand on to each other.

    The vectors have room for every weight of the policy, and those of `parameters` come first.

    Attributes:
        parameters: Those that the objective depends on.
        start: Their weights before the update.
        direction: The solution so far of `Fisher @ direction = gradient`.
        residual, probe: The residual of conjugate gradients, and their next direction.
        objective: The surrogate at the start.
        curvature: `direction @ Fisher @ direction`.
        length: The next multiple of the direction that the line search tries.
        tried: The surrogate and the KL at the latest try.
    """

    def __init__(self, model: TRPO) -> None:
        self._model = model
        self.parameters: list[Tensor] = []
        self._allocate()

    def follow_device(self) -> None:
        """Move the vectors to the policy's device, if it has another."""
        if self.start.device != self._model.policy.device:
            self._allocate()

    def tensors(self) -> list[Tensor]:
        """All that the steps hand on to each other."""
        vectors = [self.start, self.direction, self.residual, self.probe]
        return [*vectors, self.objective, self.curvature, self.length, self.tried]

    def _allocate(self) -> None:
        device = self._model.policy.device
        size = sum(parameter.numel() for parameter in self._model.policy.parameters())
        self.start = torch.zeros(size, device=device)
        self.direction = torch.zeros(size, device=device)
        self.residual = torch.zeros(size, device=device)
        self.probe = torch.zeros(size, device=device)
        self.objective = torch.zeros((), device=device)
        self.curvature = torch.zeros((), device=device)
        self.length = torch.zeros((), device=device)
        self.tried = torch.zeros(2, device=device)

    def begin(self, batch: RolloutBatch) -> None:
        """Find the objective's gradient, and start conjugate gradients from zero."""
        model = self._model
        objective = -single("The result of actor_loss", model.actor_loss(batch))
        if not objective.requires_grad:
            raise ConfigError("TRPO steps the actor, but all of it is frozen. Unfreeze some of policy.actor.")
        trained = [
            parameter for parameter in model.policy.parameters() if parameter.requires_grad and parameter.numel()
        ]
        grads = torch.autograd.grad(objective, trained, allow_unused=True)
        self.parameters = [parameter for parameter, grad in zip(trained, grads, strict=True) if grad is not None]
        gradient = self._mean_over_ranks(_flat([grad for grad in grads if grad is not None]))
        with torch.no_grad():
            size = len(gradient)
            self.objective.copy_(self._mean_over_ranks(objective.detach()))
            self.start[:size] = _flat(self.parameters)
            self.direction.zero_()
            self.residual[:size] = gradient
            self.probe[:size] = gradient
            self.curvature.copy_(gradient @ gradient)  # until `measure`, it tells whether the gradient is finite

    def solve(self, batch: RolloutBatch) -> None:
        """Take one step of conjugate gradients."""
        direction = self._in_use(self.direction)
        residual = self._in_use(self.residual)
        probe = self._in_use(self.probe)
        error = residual @ residual
        self._model.stop_if(error < 1e-10)
        image = self._fisher_times(probe, batch)
        length = error / (probe @ image)
        direction += length * probe
        residual -= length * image
        probe.copy_(residual + residual @ residual / error * probe)

    def measure(self, batch: RolloutBatch) -> None:
        """Find the length at which the KL's quadratic model reaches `target_kl`."""
        direction = self._in_use(self.direction)
        self.curvature.copy_(direction @ self._fisher_times(direction, batch))
        self.length.copy_((2 * self._model.now("target_kl") / self.curvature.clamp(min=1e-30)).sqrt())

    @torch.no_grad()
    def try_length(self, batch: RolloutBatch) -> None:
        """Make one try of the line search. Stop at a step that gains within the region, and else take that back."""
        model = self._model
        start = self._in_use(self.start)
        direction = self._in_use(self.direction)
        old_distribution = model.policy(batch)[0].detached()
        _assign(self.parameters, start + self.length * direction)
        objective = -model.actor_loss(batch).reshape(())
        kl = model.policy(batch)[0].kl(old_distribution).mean()
        self.tried.copy_(self._mean_over_ranks(torch.stack([objective, kl])))
        model.stop_if((self.tried[1] < model.now("target_kl")) & (self.tried[0] > self.objective))
        _assign(self.parameters, start)
        self.length *= model.now("line_search_shrinking_factor")

    def _fisher_times(self, vector: Tensor, batch: RolloutBatch) -> Tensor:
        """The damped Fisher matrix times a vector, by the second derivative of the KL from the policy as it is."""
        distribution = self._model.policy(batch)[0]
        kl = distribution.kl(distribution.detached()).mean()
        grads = torch.autograd.grad(kl, self.parameters, create_graph=True, allow_unused=True)
        pairs = zip(grads, _unflat(vector, self.parameters), strict=True)
        used_grads, used_parts = zip(*[(grad, part) for grad, part in pairs if grad is not None], strict=True)
        products = torch.autograd.grad(used_grads, self.parameters, used_parts, materialize_grads=True)
        return self._mean_over_ranks(_flat(products)) + self._model.now("cg_damping") * vector

    def _in_use(self, vector: Tensor) -> Tensor:
        return vector[: sum(parameter.numel() for parameter in self.parameters)]

    def _mean_over_ranks(self, tensor: Tensor) -> Tensor:
        return self._model.parts.learner.ranks.mean(tensor)


class _TrustRegionSource(RolloutSource):
    """Each update is one natural gradient step of the actor network, and then epochs of the critic."""

    settings: TRPOSettings

    def __init__(self, model: TRPO, learner: Learner[ActorCritic]) -> None:
        settings = learner.settings_as(TRPOSettings)
        super().__init__(learner, passes=lambda n_rows: Passes(settings.n_critic_updates, settings.batch_size))
        self._model = model
        self._search = _NaturalGradient(model)
        self._begin = self._actor_phase(self._search.begin)
        self._solve = self._actor_phase(self._search.solve)
        self._measure = self._actor_phase(self._search.measure)
        self._try_length = self._actor_phase(self._search.try_length)
        self._critic = Phase(self._step_critic, self.training.set_mode, trained=self._critic_parameters)

    def train(self, data: Experience) -> Stepwise[dict[str, float]]:
        shuffler = self.epochs.shuffler()
        yield  # Lightning counts the actor network's step as one minibatch
        metrics = yield from self._step_actor(self._actor_minibatch(data, shuffler))
        self.learner.progress.num_updates += 1
        yield from self.run_epochs(self._critic, data, shuffler)
        return metrics | self.learner.engine.tallies.take_means()

    def _step_actor(self, minibatch: ListedMinibatches) -> Stepwise[dict[str, float]]:
        """Take the natural gradient step, shortened until it gains and stays in the region. Returns its metrics."""
        search = self._search
        search.follow_device()

        def repeat(phase: Phase, count: int, steps_per_wait: int = 1) -> Stepwise[int]:
            repeated = dataclasses.replace(minibatch, order=np.tile(minibatch.order, count))
            return self.learner.engine.run_epochs(self.learner, phase, [repeated], steps_per_wait)

        yield from repeat(self._begin, 1)
        first_objective, squared_norm = torch.stack([search.objective, search.curvature]).tolist()
        if not math.isfinite(first_objective + squared_norm):
            raise diverged(self.learner.progress.num_updates)
        yield from repeat(self._solve, self.settings.cg_max_steps, steps_per_wait=self.settings.cg_max_steps)
        yield from repeat(self._measure, 1)
        if search.curvature.item() > 0:
            most_tries = self.settings.line_search_max_iter
            failed_tries = yield from repeat(self._try_length, most_tries)
            if failed_tries < most_tries:
                objective, kl = search.tried.tolist()
                return {"policy_objective": objective, "kl_divergence_loss": kl, "is_line_search_success": 1}
        return {"policy_objective": first_objective, "kl_divergence_loss": 0, "is_line_search_success": 0}

    def _step_critic(self, batch: RolloutBatch) -> None:
        loss = single("The result of critic_loss", self._model.critic_loss(batch))
        self._model.record("value_loss", loss)
        self._model.minimize(loss, "policy")

    def _critic_parameters(self) -> list[nn.Parameter]:
        """Those that the actor network doesn't use. A step on shared ones would take it out of the trust region."""
        of_actor = set(self._search.parameters)
        return [parameter for parameter in self.learner.policy.parameters() if parameter not in of_actor]

    def _actor_minibatch(self, data: Experience, shuffler: Shuffler) -> ListedMinibatches:
        """The rows of the actor network's step, as one minibatch."""
        size = math.ceil(len(data.rows) / self.settings.sub_sampling_factor)
        minibatches = next(self.epochs.one(data, size, shuffler))
        return dataclasses.replace(minibatches, order=minibatches.order[:size])

    def _actor_phase(self, function: Callable[[RolloutBatch], None]) -> Phase:
        def step(batch: RolloutBatch) -> None:
            # Conjugate gradients and a KL of 0.01 need more digits than mixed precision has.
            full_precision = torch.autocast(batch.device.type, enabled=False)
            with _twice_differentiable(self.learner.policy.has_recurrent_state), full_precision:
                function(batch)

        return Phase(step, set_mode=lambda: self.learner.policy.eval(), counts=False, changed=self._search.tensors)

    def rehearsals(self, n_envs: int) -> Iterator[tuple[Phase, Minibatches]]:
        if self.learner.policy.has_recurrent_state:
            raise UntraceableError("TRPO needs the second derivative of an LSTM or GRU, which the compiler lacks")
        minibatch = self._actor_minibatch(self.made_up_experience(self.usual_rows(n_envs)), shuffler=None)
        for phase in (self._begin, self._solve, self._measure, self._try_length):
            yield phase, minibatch
        for _, minibatches in super().rehearsals(n_envs):
            yield self._critic, minibatches


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unflat(flat: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `_flat`: views of `flat` in the shapes of the parameters."""
    parts = flat.split([parameter.numel() for parameter in parameters])
    return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]


def _assign(parameters: Sequence[Tensor], flat: Tensor) -> None:
    for parameter, values in zip(parameters, _unflat(flat, parameters), strict=True):
        parameter.copy_(values)


@contextlib.contextmanager
def _twice_differentiable(is_recurrent: bool) -> Iterator[None]:
    """A context without torch's fast kernels for attention and for recurrent layers, which lack second derivatives."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    libraries: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn] if is_recurrent else []
    were_enabled = [library.enabled for library in libraries]
    try:
        for library in libraries:
            library.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for library, was_enabled in zip(libraries, were_enabled, strict=True):
            library.enabled = was_enabled
