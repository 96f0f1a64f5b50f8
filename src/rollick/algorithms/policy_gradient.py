"""Epochs of minibatch steps on one loss, on either engine. PPO and A2C differ only in that loss."""

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from rollick import checks
from rollick.algorithms.on_policy import Experience, Minibatch, OnPolicy, OnPolicySettings
from rollick.algorithms.reference import Reference
from rollick.errors import ConfigError
from rollick.kernels import policy_gradient as fused
from rollick.kernels.lanes import Lanes
from rollick.networks.distributions import Distribution
from rollick.settings import setting
from rollick.spaces.tree import Array
from rollick.training.callbacks import Stepwise
from rollick.training.optimisers import diverged
from rollick.training.settings import rate

STATISTICS = {
    "policy_loss": fused.POLICY_LOSS,
    "entropy_loss": fused.ENTROPY_LOSS,
    "approx_kl": fused.APPROX_KL,
    "clip_fraction": fused.CLIP_FRACTION,
    "value_loss": fused.VALUE_LOSS,
}
_REFERENCE_KL = fused.REPORT_WIDTH  # a further column of the torch engine's reports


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


class PolicyGradient(OnPolicy):
    _reference: Reference | None = None  # made at the first update, when any pretrained weights are in place
    _warmed_steps = 0

    @abstractmethod
    def _objective(
        self, minibatch: Minibatch, distribution: Distribution, value: Tensor, goal: fused.Objective
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The algorithm's loss for the policy's outputs, and its `STATISTICS`."""

    def _loss(self, minibatch: Minibatch, goal: fused.Objective) -> tuple[Tensor, dict[str, Tensor]]:
        distribution, value = self.policy(minibatch.batch)
        loss, statistics = self._objective(minibatch, distribution, value, goal)
        if self._reference is None:
            return loss, statistics
        kl = self._reference.divergence(minibatch.batch, distribution)
        return loss + self._now("reference_kl_coef") * kl, statistics | {"reference_kl": kl}

    def _check_settings(self, has_memory: bool) -> None:
        super()._check_settings(has_memory)
        if has_memory and self._settings.reference_kl_coef and self._settings.max_reuse > 1:
            raise ConfigError(
                "The reference of reference_kl_coef keeps only its latest recurrent state, so it can't go back to a "
                "piece that max_reuse draws again. With a policy that has memory, leave max_reuse out."
            )

    def _obstacle(self) -> str | None:
        s = self._settings
        return "the policy is being fine-tuned" if s.reference_kl_coef or s.value_warmup_steps else None

    def _set_up(self) -> None:
        super()._set_up()
        self._lanes = Lanes()

    def _descend(
        self, data: Experience, goal: fused.Objective, n_epochs: int, batch_size: int
    ) -> Stepwise[dict[str, float]]:
        """Make the epochs, up to a minibatch whose KL is too large. Returns the means of the statistics."""
        shuffler = self._shuffler() if batch_size < len(data.rows) else None
        width = fused.REPORT_WIDTH + (self.policy._flat is None)
        reports = np.zeros((n_epochs, self._count_minibatches(data, batch_size), width))
        self._prepare_fine_tuning(data)
        for report in reports:
            if self.policy._flat is None:
                yield from self._torch_epoch(data, goal, batch_size, shuffler, report)
            else:
                self._fused_epoch(data, goal, batch_size, shuffler, report)
            if report[-1, fused.OUTCOME] != fused.STEPPED:
                break
        means = reports[reports[..., fused.OUTCOME] != fused.NOT_REACHED].mean(axis=0).tolist()
        metrics = {name: means[column] for name, column in STATISTICS.items()}
        loss = metrics["policy_loss"] + goal.ent_coef * metrics["entropy_loss"] + goal.vf_coef * metrics["value_loss"]
        if self._reference is not None:
            metrics |= {"reference_kl": means[_REFERENCE_KL], "reference_kl_coef": self._now("reference_kl_coef")}
            loss += metrics["reference_kl_coef"] * metrics["reference_kl"]
        return metrics | {"loss": loss}

    def _torch_epoch(
        self, data: Experience, goal: fused.Objective, size: int, shuffler: np.random.Generator | None, report: Array
    ) -> Stepwise[None]:
        optimiser, rate = self._optimisers["policy"], self._now("learning_rate")
        with self._training_modules():
            only = self._hold_actor() if self._actor_is_held else None
            for minibatch, result in zip(self._epoch(data, size, shuffler, len(report)), report, strict=True):
                yield
                loss, statistics = self._loss(minibatch, goal)
                if goal.max_kl < np.inf:
                    statistics["approx_kl"] = self._team.mean(statistics["approx_kl"])
                for name, value in statistics.items():
                    result[STATISTICS.get(name, _REFERENCE_KL)] = value.item()
                if goal.max_kl < result[fused.APPROX_KL] < np.inf:
                    result[fused.OUTCOME] = fused.KL_EXCEEDED
                    return
                optimiser.step(loss, rate, self.num_updates, self._settings.max_grad_norm, only)
                result[fused.OUTCOME] = fused.STEPPED
                self.num_updates += 1

    def _fused_epoch(
        self, data: Experience, goal: fused.Objective, size: int, shuffler: np.random.Generator | None, report: Array
    ) -> None:
        table, policy, optimiser = data.table, self.policy, self._optimisers["policy"]
        order, opens = self._order(data, size, shuffler)
        net = self._towers_for(table.layout, opens)
        rows, advantage, returns, value = (column[order] for column in data[1:])
        opens = np.zeros(0, bool) if opens is None else opens
        shuffled = fused.Experience(table.records, table.finals, rows, advantage, returns, value, opens)
        rule = optimiser.set(self._now("learning_rate"), self._settings.max_grad_norm)
        self._lanes.run(
            fused.epoch, 3 * len(data.rows) * len(net.gradient), shuffled, size, policy._encoding(table.layout),
            policy._head(table.layout), net, goal, optimiser.moments, rule, optimiser.count, report,
        )  # fmt: skip
        outcomes = report[:, fused.OUTCOME].tolist()
        optimiser.count += outcomes.count(fused.STEPPED)
        self.num_updates += outcomes.count(fused.STEPPED)
        if fused.NOT_FINITE in outcomes:
            raise diverged(self.num_updates)

    # Fine-tuning.

    def _prepare_fine_tuning(self, data: Experience) -> None:
        s = self._settings
        self._actor_is_held = self._warmed_steps < s.value_warmup_steps
        if self._actor_is_held:
            self._warmed_steps += int(self._team.gather(len(data.rows)).sum())
        if s.reference_kl_coef:
            self._reference = self._reference or Reference(self.policy)
            self._reference.study(data.table, data.rows, self.policy.device)

    def _hold_actor(self) -> list[nn.Parameter]:
        """The parameters that only the critic uses. All else is put in evaluation mode, where no buffer changes."""
        policy = self.policy.eval()
        parts = [getattr(policy, name, None) for name in ("critic", "critic_encoder", "critic_memory")]
        own = [p for part in parts if part is not None for p in part.train().parameters() if p.requires_grad]
        if not own:
            raise ConfigError("value_warmup_steps trains the critic, but all of it is frozen. Unfreeze policy.critic.")
        return own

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
