"""Keeping a cloned policy close to what it was, while the algorithm's critic can't be trusted yet."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollick.learning.anchor_limit import AnchorLimit
from rollick.learning.cloning import action_distribution
from rollick.learning.ranks import RankGroup
from rollick.learning.steps import Phase, Step
from rollick.networks.policy import Policy

_FIRST_LOGIT = 4.0
_LOGIT_LIMIT = 10.0
_LOGIT_RATE = 0.01
_MOST_EXCESS = 10.0  # in limits, so that one odd minibatch moves the logit only a little
_KL_RATE = 0.05


class Anchor:
    """A frozen copy of a policy, which the policy is held close to: KL(copy || policy) stays within a limit.

    A loss that trains the policy's actions becomes `(1 - share) * loss + share * KL`. The share is a Lagrange
    multiplier: it rises while the KL is beyond the limit, and falls otherwise. So no loss's scale needs to be known.

    Args:
        temperature: That of `action_distribution`.
        acting_parameters: The names of the parameters that the policy's actions depend on.
    """

    def __init__(self, policy: Policy, limit: AnchorLimit, temperature: float, acting_parameters: list[str]) -> None:
        self.limit = limit
        self._temperature = temperature
        self._acting_parameters = acting_parameters
        self._clone = copy.deepcopy(policy).requires_grad_(False).eval()
        # Programs read these very tensors, so they change in place.
        self._present_limit = torch.tensor(limit.first, device=policy.device)
        self._logit = torch.tensor(_FIRST_LOGIT, device=policy.device)
        self._recent_kl = torch.tensor(0.0, device=policy.device)
        self._phases: dict[Phase, Phase] = {}
        self._is_in_force = False

    def note_returns(self, returns: Sequence[float], num_updates: int, ranks: RankGroup) -> None:
        """Take in the returns of a rollout's episodes, by which the limit may narrow. All ranks must call this."""
        total, n_episodes = ranks.gather(sum(returns), len(returns)).sum(axis=0).tolist()
        self.limit.note_episodes(total, int(n_episodes), num_updates, self._recent_kl.item())

    def held(self, phase: Phase, num_updates: int, device: torch.device) -> Phase:
        """The phase with this anchor in force, at the limit of a model that has taken so many gradient steps."""
        if self._logit.device != device:
            self._clone.to(device)
            self._present_limit = self._present_limit.to(device)
            self._logit = self._logit.to(device)
            self._recent_kl = self._recent_kl.to(device)
        self._present_limit.fill_(self.limit.at(num_updates))

        def take_step(batch: Any) -> None:
            self._is_in_force = True
            try:
                phase.function(batch)
            finally:
                self._is_in_force = False

        def changed() -> list[Tensor]:
            return [*phase.changed(), self._logit, self._recent_kl]

        if phase not in self._phases:  # the fused engine keeps its programs by this object
            self._phases[phase] = dataclasses.replace(phase, function=take_step, changed=changed)
        return self._phases[phase]

    def restrains(self, named: Mapping[str, nn.Parameter], step: Step) -> bool:
        """Whether the step of an optimiser that has these parameters is to be held back."""
        acting = {named[name] for name in self._acting_parameters if name in named}
        if step.only is not None:
            acting &= set(step.only)
        return self._is_in_force and bool(acting)

    def restrained(self, loss: Tensor, policy: Policy, step: Step, ranks: RankGroup) -> Tensor:
        """What to minimise in the place of `loss`. This also records the KL, and moves the multiplier."""
        with torch.no_grad():
            cloned = action_distribution(self._clone, step.batch, self._temperature)
        with _as_in_acting(policy):
            kl = cloned.kl(action_distribution(policy, step.batch, self._temperature)).mean()
        mixed = torch.sigmoid(-self._logit) * loss + torch.sigmoid(self._logit) * kl

        with torch.no_grad():
            step.record("anchor_kl", kl.detach())
            step.record("anchor_limit", self._present_limit.clone())
            mean_kl = ranks.mean(kl.detach())
            excess = (mean_kl / self._present_limit - 1).clamp(max=_MOST_EXCESS)
            self._logit.copy_((self._logit + _LOGIT_RATE * excess).clamp(-_LOGIT_LIMIT, _LOGIT_LIMIT))
            self._recent_kl.lerp_(mean_kl, _KL_RATE)
        return mixed

    def state_dict(self) -> dict[str, Any]:
        """The frozen weights, the limit and the multiplier."""
        return {
            "weights": self._clone.copy_of_weights(),
            "limit": dataclasses.asdict(self.limit),
            "temperature": self._temperature,
            "acting_parameters": self._acting_parameters,
            "logit": self._logit.item(),
            "recent_kl": self._recent_kl.item(),
        }

    @classmethod
    def restored(cls, policy: Policy, state: Mapping[str, Any]) -> "Anchor":
        """The anchor of `policy` that `state_dict` described."""
        limit = AnchorLimit(**copy.deepcopy(state["limit"]))
        anchor = cls(policy, limit, state["temperature"], list(state["acting_parameters"]))
        anchor._clone.restore_weights(state["weights"])
        anchor._logit.fill_(state["logit"])
        anchor._recent_kl.fill_(state["recent_kl"])
        return anchor


@contextlib.contextmanager
def _as_in_acting(policy: Policy) -> Iterator[None]:
    """A context without dropout or batch statistics. Recurrent layers keep their mode, as cuDNN's gradient needs."""
    training = [module for module in policy.modules() if module.training and not isinstance(module, nn.RNNBase)]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
