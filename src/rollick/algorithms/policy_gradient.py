"""Epochs of minibatch steps on one loss, on either engine. PPO and A2C differ only in that loss."""

import dataclasses
from abc import abstractmethod

import numpy as np
from torch import Tensor

from rollick import checks
from rollick.algorithms.on_policy import Experience, Minibatch, OnPolicy, OnPolicySettings
from rollick.kernels import policy_gradient as fused
from rollick.kernels.lanes import Lanes
from rollick.kernels.memory import aligned
from rollick.settings import setting
from rollick.spaces.tree import Array
from rollick.training.callbacks import Stepwise
from rollick.training.optimisers import diverged

STATISTICS = {
    "policy_loss": fused.POLICY_LOSS,
    "entropy_loss": fused.ENTROPY_LOSS,
    "approx_kl": fused.APPROX_KL,
    "clip_fraction": fused.CLIP_FRACTION,
    "value_loss": fused.VALUE_LOSS,
}


@dataclasses.dataclass(kw_only=True)
class PolicyGradientSettings(OnPolicySettings):
    ent_coef: float = setting(0.0, checks.real(-np.inf), "The weight of the entropy bonus.", live=True)
    vf_coef: float = setting(0.5, checks.real(), "The weight of the value loss.", live=True)
    max_grad_norm: float = setting(0.5, checks.limit, "The gradient is clipped to this norm.", live=True)


class PolicyGradient(OnPolicy):
    @abstractmethod
    def _loss(self, minibatch: Minibatch, goal: fused.Objective) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and its `STATISTICS`."""

    def _set_up(self) -> None:
        super()._set_up()
        if (flat := self.policy.flat) is not None:
            self._lanes = Lanes()
            self._towers = fused.Towers(
                flat.weights,
                flat.towers[0],
                flat.towers[1],
                flat.spans[1][0],
                aligned(flat.weights.shape[1]),
                self._work,
            )

    def _descend(
        self, data: Experience, goal: fused.Objective, n_epochs: int, batch_size: int
    ) -> Stepwise[dict[str, float]]:
        """Make the epochs, up to a minibatch whose KL is too large. Returns the means of the statistics."""
        shuffler = self._shuffler() if batch_size < len(data.rows) else None
        reports = np.zeros((n_epochs, -(-len(data.rows) // batch_size), fused.REPORT_WIDTH))
        for report in reports:
            if self.policy.flat is None:
                yield from self._torch_epoch(data, goal, batch_size, shuffler, report)
            else:
                self._fused_epoch(data, goal, batch_size, shuffler, report)
            if report[-1, fused.OUTCOME] != fused.STEPPED:
                break
        means = reports[reports[..., fused.OUTCOME] != fused.NOT_REACHED].mean(axis=0).tolist()
        metrics = {name: means[column] for name, column in STATISTICS.items()}
        loss = metrics["policy_loss"] + goal.ent_coef * metrics["entropy_loss"] + goal.vf_coef * metrics["value_loss"]
        return metrics | {"loss": loss}

    def _torch_epoch(
        self, data: Experience, goal: fused.Objective, size: int, shuffler: np.random.Generator | None, report: Array
    ) -> Stepwise[None]:
        optimiser, rate = self._optimisers["policy"], self._now("learning_rate")
        with self._training_modules():
            for minibatch, result in zip(self._minibatches(data, size, shuffler), report, strict=True):
                yield
                loss, statistics = self._loss(minibatch, goal)
                for name, value in statistics.items():
                    result[STATISTICS[name]] = value.item()
                if goal.max_kl < result[fused.APPROX_KL] < np.inf:
                    result[fused.OUTCOME] = fused.KL_EXCEEDED
                    return
                optimiser.step(loss, rate, self.num_updates, self._settings.max_grad_norm)
                result[fused.OUTCOME] = fused.STEPPED
                self.num_updates += 1

    def _fused_epoch(
        self, data: Experience, goal: fused.Objective, size: int, shuffler: np.random.Generator | None, report: Array
    ) -> None:
        table, policy, optimiser = data.table, self.policy, self._optimisers["policy"]
        order = slice(None) if shuffler is None else shuffler.permutation(len(data.rows))
        shuffled = fused.Experience(table.records, table.finals, *(column[order] for column in data[1:]))
        rule = optimiser.set(self._now("learning_rate"), self._settings.max_grad_norm)
        self._lanes.run(
            fused.epoch, 3 * len(data.rows) * len(self._towers.gradient), shuffled, size, policy.encoding(table.layout),
            policy.head(table.layout), self._towers, goal, optimiser.moments, rule, optimiser.count, report,
        )  # fmt: skip
        outcomes = report[:, fused.OUTCOME].tolist()
        optimiser.count += outcomes.count(fused.STEPPED)
        self.num_updates += outcomes.count(fused.STEPPED)
        if fused.NOT_FINITE in outcomes:
            raise diverged(self.num_updates)
