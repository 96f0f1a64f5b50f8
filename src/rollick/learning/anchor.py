"""Keeping a cloned policy close to what it was, while the algorithm's critic can't be trusted yet."""

import contextlib
import copy
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rollick.learning.cloning import action_distribution
from rollick.learning.ranks import RankGroup
from rollick.learning.steps import Phase, Step
from rollick.networks.policy import Policy

_FIRST_RADIUS = 0.01
_LAST_RADIUS = 100.0
_FIRST_LOGIT = 4.0
_LOGIT_LIMIT = 10.0
_LOGIT_RATE = 0.01
_MOST_EXCESS = 10.0  # in radii, so that one odd minibatch moves the logit only a little


class AnchorTerms(NamedTuple):
    """What stays the same for as long as an anchor holds. The names are keys in stored files.

    Attributes:
        first_update: The model's `num_updates` when the anchor was made.
        n_steps: The gradient steps for which it holds.
        temperature: That of `action_distribution`.
        acting_parameters: The names of the parameters that the policy's actions depend on.
    """

    first_update: int
    n_steps: int
    temperature: float
    acting_parameters: list[str]


class Anchor:
    """A frozen copy of a policy, and a limit on KL(copy || policy) that widens with every gradient step.

    A loss that trains the policy's actions becomes `(1 - share) * loss + share * KL`. The share is a Lagrange
    multiplier: it rises while the KL is beyond the limit, and falls otherwise. So no loss's scale needs to be known.

    Attributes:
        is_active: Whether a step of a phase from `held` is under way.
    """

    def __init__(self, policy: Policy, terms: AnchorTerms) -> None:
        self.terms = terms
        self.is_active = False
        self._clone = copy.deepcopy(policy).requires_grad_(False).eval()
        # Programs read these very tensors, so they change in place.
        self._radius = torch.tensor(_FIRST_RADIUS, device=policy.device)
        self._logit = torch.tensor(_FIRST_LOGIT, device=policy.device)
        self._phases: dict[Phase, Phase] = {}

    def is_over(self, num_updates: int) -> bool:
        """Whether a model with so many gradient steps is free of the anchor."""
        return num_updates >= self.terms.first_update + self.terms.n_steps

    def held(self, phase: Phase, num_updates: int, device: torch.device) -> Phase:
        """The phase with this anchor in force, at the limit that so many gradient steps have earned."""
        if self._logit.device != device:
            self._clone.to(device)
            self._radius = self._radius.to(device)
            self._logit = self._logit.to(device)
        share_done = max(0, num_updates - self.terms.first_update) / self.terms.n_steps
        self._radius.fill_(_FIRST_RADIUS * (_LAST_RADIUS / _FIRST_RADIUS) ** share_done)

        def take_step(batch: Any) -> None:
            self.is_active = True
            try:
                phase.function(batch)
            finally:
                self.is_active = False

        if phase not in self._phases:  # the fused engine keeps its programs by this object
            self._phases[phase] = dataclasses.replace(phase, function=take_step)
        return self._phases[phase]

    def restrains(self, parameter_names: Collection[str]) -> bool:
        """Whether the present step of an optimiser that has these parameters is to be held back."""
        return self.is_active and any(name in parameter_names for name in self.terms.acting_parameters)

    def restrained(self, loss: Tensor, policy: Policy, step: Step, ranks: RankGroup) -> Tensor:
        """What to minimise in the place of `loss`. This also records the KL, and moves the multiplier."""
        with torch.no_grad():
            cloned = action_distribution(self._clone, step.batch, self.terms.temperature)
        with _as_in_acting(policy):
            kl = cloned.kl(action_distribution(policy, step.batch, self.terms.temperature)).mean()
        step.record("anchor_kl", kl.detach())
        mixed = torch.sigmoid(-self._logit) * loss + torch.sigmoid(self._logit) * kl
        with torch.no_grad():
            excess = (ranks.mean(kl.detach()) / self._radius - 1).clamp(max=_MOST_EXCESS)
            self._logit.copy_((self._logit + _LOGIT_RATE * excess).clamp(-_LOGIT_LIMIT, _LOGIT_LIMIT))
        return mixed

    def state_dict(self) -> dict[str, Any]:
        """The terms, the frozen weights and the multiplier."""
        return {"terms": self.terms._asdict(), "weights": self._clone.copy_of_weights(), "logit": self._logit.item()}

    @classmethod
    def restored(cls, policy: Policy, state: Mapping[str, Any]) -> "Anchor":
        """The anchor of `policy` that `state_dict` described."""
        anchor = cls(policy, AnchorTerms(**state["terms"]))
        anchor._clone.restore_weights(state["weights"])
        anchor._logit.fill_(state["logit"])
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
