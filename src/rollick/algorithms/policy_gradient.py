"""What PPO and A2C share: the weights of their terms, and fine-tuning."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from rollick import checks
from rollick.algorithms.algorithm import single
from rollick.algorithms.on_policy import TRAINING, Experience, OnPolicyAlgorithm, OnPolicySettings
from rollick.errors import ConfigError
from rollick.learning.batches import RolloutBatch
from rollick.learning.reference import Reference, blank_columns, divergence
from rollick.learning.settings import rate
from rollick.learning.steps import Phase
from rollick.networks.distributions import Distribution
from rollick.settings import setting
from rollick.training.callbacks import Stepwise


@dataclasses.dataclass(kw_only=True)
class PolicyGradientSettings(OnPolicySettings):
    ent_coef: float = setting(0.0, checks.real(-np.inf), "The weight of the entropy bonus.", live=True)
    vf_coef: float = setting(0.5, checks.real(), "The weight of the value loss.", live=True)
    max_grad_norm: float = setting(0.5, checks.limit, "The gradient is clipped to this norm.", live=True)
    reference_kl_coef: Any = setting(0.0, rate, "The weight of the KL from the policy as it first was; or a schedule.")
    value_warmup_steps: int = setting(0, checks.whole(0), "For this many first steps, only the critic is trained.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.vf_coef:
            self.require_defaults(["value_warmup_steps"], "vf_coef above 0")


def _critic_alone(model: "PolicyGradient") -> None:
    """The mode of the warm-up. All but the critic's own parts are in evaluation mode, where no buffer changes."""
    model.policy.eval()
    for part in model._critic_parts():
        part.train()


def _warm_up_step(model: "PolicyGradient", batch: RolloutBatch) -> None:
    model._only = [own for part in model._critic_parts() for own in part.parameters() if own.requires_grad]
    try:
        if not model._only:
            raise ConfigError("value_warmup_steps trains the critic, but all of it is frozen. Unfreeze policy.critic.")
        model.train_step(batch)
    finally:
        del model._only


_WARMING_UP = Phase(_warm_up_step, _critic_alone)


class PolicyGradient(OnPolicyAlgorithm):
    _reference: Reference | None = None  # made at the first update, when any pretrained weights are in place
    _warmed_steps = 0

    def train_step(self, batch: RolloutBatch) -> None:
        """One step down `loss`, with the KL from the reference added in fine-tuning."""
        loss = single("The result of loss", self.loss(batch))
        if self.reference_kl_coef:
            kl = divergence(batch, self.outputs(batch)[0], self.policy)
            self.record("reference_kl", kl)
            loss = loss + self.now("reference_kl_coef") * kl
        self.record("loss", loss)
        self._before_minimizing(batch)
        self.minimize(loss)

    def _before_minimizing(self, batch: RolloutBatch) -> None:
        return

    def _with_other_terms(
        self, policy_loss: Tensor, value_loss: Tensor, distribution: Distribution, log_prob: Tensor
    ) -> Tensor:
        """The whole loss. Where the entropy has no closed form, the actions' log-probability estimates it."""
        entropy = distribution.entropy()
        entropy_loss = log_prob.mean() if entropy is None else -entropy.mean()
        self.record("value_loss", value_loss)
        self.record("entropy_loss", entropy_loss)
        return policy_loss + self.now("ent_coef") * entropy_loss + self.now("vf_coef") * value_loss

    def _check_settings(self, has_memory: bool) -> None:
        super()._check_settings(has_memory)
        if has_memory and self._settings.reference_kl_coef and self._settings.max_reuse > 1:
            raise ConfigError(
                "The reference of reference_kl_coef keeps only its latest recurrent state, so it can't go back to a "
                "piece that max_reuse draws again. With a policy that has memory, leave max_reuse out."
            )

    def _train(self, data: Experience) -> Stepwise[dict[str, float]]:
        s = self._settings
        self._actor_is_held = self._warmed_steps < s.value_warmup_steps
        if self._actor_is_held:
            self._warmed_steps += int(self._team.gather(len(data.rows)).sum())
        if s.reference_kl_coef:
            self._reference = self._reference or Reference(self.policy)
            data = data._replace(further=self._reference.study(data.table, data.rows, self.policy.device))
        yield from self._descend(_WARMING_UP if self._actor_is_held else TRAINING, data, *self._passes(len(data.rows)))
        metrics = self._recorded_means()
        return metrics | {"reference_kl_coef": self._now("reference_kl_coef")} if s.reference_kl_coef else metrics

    def _made_up_experience(self, size: int) -> Experience:
        return super()._made_up_experience(size)._replace(further=blank_columns(self.policy, size))

    def _critic_parts(self) -> list[nn.Module]:
        """The modules that only the critic uses."""
        parts = [getattr(self.policy, name, None) for name in ("critic", "critic_encoder", "critic_memory")]
        return [part for part in parts if part is not None]

    def _state(self) -> dict[str, Any]:
        reference = None if self._reference is None else self._reference.state()
        return super()._state() | {"fine_tuning": {"reference": reference, "warmed_steps": self._warmed_steps}}

    def _restore(self, state: Mapping[str, Any]) -> None:
        super()._restore(state)
        s, tuning = self._settings, state["fine_tuning"]
        # A model that is loaded with either setting off forgets that part, so a later stage can begin anew.
        self._warmed_steps, self._reference = int(tuning["warmed_steps"]) if s.value_warmup_steps else 0, None
        if s.reference_kl_coef and tuning["reference"] is not None:
            self._reference = Reference(self.policy)
            self._reference.restore(tuning["reference"])
