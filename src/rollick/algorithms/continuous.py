"""What SAC, TD3 and DDPG share: real actions within bounds, action noise, and one fused kernel."""

import copy
import dataclasses
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.off_policy import OffPolicy, OffPolicySettings, Transitions
from rollick.errors import ConfigError
from rollick.experience.table import Table
from rollick.kernels import acting, dense
from rollick.kernels import continuous as fused
from rollick.kernels.jit import specialised
from rollick.kernels.lanes import Lanes
from rollick.kernels.memory import aligned
from rollick.kernels.noise import fill_noise, mix
from rollick.networks.action_noise import Noise, NormalActionNoise, OrnsteinUhlenbeckActionNoise, check_noise
from rollick.settings import setting
from rollick.spaces.spec import Spec
from rollick.training.agent import Share, unfit_actions
from rollick.training.callbacks import Stepwise, Update
from rollick.training.optimisers import diverged

_NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}


@dataclasses.dataclass(kw_only=True)
class ContinuousSettings(OffPolicySettings):
    action_noise: Any = setting(None, check_noise, "A NormalActionNoise or an OrnsteinUhlenbeckActionNoise.")
    noise_type: str | None = setting(None, checks.optional(checks.one_of(*_NOISES)), "The same, by name.")
    noise_std: float | None = setting(None, checks.optional(checks.real()), "The deviation of that noise.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.noise_type is None) != (self.noise_std is None) or (self.noise_type and self.action_noise):
            raise ConfigError("Give either action_noise, or both noise_type and noise_std.")

    def noise(self) -> Noise | None:
        return self.action_noise if self.noise_type is None else _NOISES[self.noise_type](0.0, self.noise_std)  # type: ignore[no-any-return]


class Continuous(OffPolicy):
    @abstractmethod
    def _fused_recipe(self) -> fused.Recipe: ...

    def _check_spec(self, spec: Spec) -> None:
        if spec.action.n_options or any(leaf.dtype.kind != "f" for leaf in spec.action.tree.leaves):
            raise unfit_actions(self._algorithm, "a Box action space of floats", spec)
        if not spec.action.bounded:
            raise unfit_actions(self._algorithm, "finite bounds on its actions", spec)

    def _set_up(self) -> None:
        super()._set_up()
        policy, flat = self.policy, self.policy._flat
        self._add_optimiser("critic", policy._critic_parameters())
        self._add_optimiser("actor", policy._actor_parameters())
        if flat is not None:
            n, size = policy._settings.n_critics, self._settings.batch_size
            self._networks = fused.Networks(
                weights=flat.weights,
                actor=flat.towers[0],
                target_actor=flat.towers[-1 if hasattr(policy, "actor_target") else 0],
                critics=np.stack(flat.towers[1 : 1 + n]),
                targets=np.stack(flat.towers[1 + n : 1 + 2 * n]),
                actor_size=flat.spans[0][1],
                critic_size=flat.spans[1][1] - flat.spans[1][0],
                log_ent_coef_at=flat.spans[-1][0],
                gradient=aligned(*flat.weights.shape),
                work=dense.workspace(*flat.towers, copies=2 * (1 + n)),
                actions=np.zeros((3, size, policy._spec.action.n_reals)),
                values=np.zeros((2 + n, size)),
                harshest=np.zeros(size, np.int64),
            )
            self._lanes = Lanes()
            self._kernel: Any = None

    def _set_exploration(self) -> None:
        self.policy._conduct.knobs[acting.EPSILON] = self._warming_up

    def _update(self, table: Table, share: Share) -> Stepwise[Update]:
        columns = self.policy._conduct.columns
        if "noise" in columns and "noise" not in table.layout.extras:  # another actor's rows, which had no such noise
            table = copy.copy(table)
            table.include({"noise": columns["noise"]})
        return super()._update(table, share)

    def _unit_actions(self, drawn: Transitions) -> Tensor:
        """The stored actions, as the environment got them, mapped from their bounds to [-1, 1]."""
        action = self.policy._spec.action
        low, high = (torch.from_numpy(bound).to(drawn.reals) for bound in (action.low, action.high))
        return torch.where(high > low, 2 * (drawn.reals.clamp(low, high) - low) / (high - low) - 1, 0)

    def _normal(self, key: int, purpose: int, like: Tensor) -> Tensor:
        """The noise that the fused kernel draws too."""
        out = np.empty(like.shape)
        fill_noise(np.full(len(like), mix(key, purpose)), np.arange(len(like)), True, out)
        return torch.from_numpy(out).to(like)

    def _train_fused(self, n_updates: int) -> dict[str, float]:
        buffer, policy, rate, net = self.replay_buffer, self.policy, self._now("learning_rate"), self._networks
        layout, how, optimisers = buffer._table.layout, self._fused_recipe(), list(self._optimisers.values())
        rules, counts = np.array([o.set(rate) for o in optimisers]), np.array([o.count for o in optimisers])
        data = fused.Batch(buffer._ring, self._drawn, policy._encoding(layout), policy._head(layout))
        report = np.zeros((2, fused.REPORT_WIDTH))
        arguments = (
            data, buffer._terms, net, how, self._moments, rules, counts, buffer._key, self.num_updates, n_updates,
            report,
        )  # fmt: skip
        self._kernel = self._kernel or specialised(fused.update, 0, self._lanes.board, *arguments)
        self._lanes.run(self._kernel, 3 * n_updates * len(data.drawn.rows) * net.weights.shape[1], *arguments)
        sums = report.sum(axis=0).tolist()
        actor_steps = counts[fused.ACTOR] - optimisers[fused.ACTOR].count
        counts[fused.CRITICS] = self.num_updates = self.num_updates + int(sums[fused.STEPS])
        for optimiser, count in zip(optimisers, counts.tolist(), strict=True):
            optimiser.count = count
        if sums[fused.STEPS] < n_updates:
            raise diverged(self.num_updates)
        metrics = {"train/critic_loss": sums[fused.CRITIC_LOSS] / n_updates, "train/learning_rate": rate}
        if actor_steps:
            metrics["train/actor_loss"] = sums[fused.ACTOR_LOSS] / int(actor_steps)
        if how.stochastic:
            metrics["train/ent_coef"] = sums[fused.ENT_COEF] / n_updates
        if how.learns_temperature:
            metrics["train/ent_coef_loss"] = sums[fused.ENT_COEF_LOSS] / n_updates
        return metrics
