"""Deep Q-learning (Mnih et al., 2015), with each part of Rainbow (Hessel et al., 2018) as an option."""

import dataclasses
import math
import operator
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollick import checks
from rollick.algorithms.off_policy import OffPolicyAlgorithm, OffPolicySettings
from rollick.errors import ConfigError
from rollick.kernels import acting
from rollick.learning.batches import ReplayBatch
from rollick.networks.q_policy import QPolicy
from rollick.settings import setting
from rollick.spaces.spec import Spec
from rollick.training.model import NewRows, unfit_actions

_edge = checks.optional(checks.real(-math.inf))


@dataclasses.dataclass(kw_only=True)
class DQNSettings(OffPolicySettings):
    learning_rate: Any = OffPolicySettings.with_default("learning_rate", 1e-4)
    batch_size: int = OffPolicySettings.with_default("batch_size", 32)
    tau: float = OffPolicySettings.with_default("tau", 1.0)
    train_freq: Any = OffPolicySettings.with_default("train_freq", 4)
    target_update_interval: int = setting(
        10_000, checks.whole(), "Environment steps between target updates.", live=True
    )
    exploration_fraction: float = setting(
        0.1, checks.real(), "The share of training over which epsilon falls.", live=True
    )
    exploration_initial_eps: float = setting(1.0, checks.share, "The first chance of a random action.", live=True)
    exploration_final_eps: float = setting(0.05, checks.share, "The last chance of a random action.", live=True)
    max_grad_norm: float = setting(10.0, checks.limit, "The gradient is clipped to this norm.", live=True)
    double_q: bool = setting(False, checks.flag, "The online network picks the action that the target values.")
    dueling: bool = setting(False, checks.flag, "Learn a state's value and its options' advantages.")
    noisy: bool = setting(False, checks.flag, "Explore through noise on the dense layers' weights.")
    noisy_std: float = setting(0.5, checks.positive, "The first scale of that noise.")
    n_atoms: int = setting(1, checks.whole(), "Above 1, learn a distribution over this many values (C51).")
    v_min: float | None = setting(None, _edge, "Its lowest value. By default -1 / (1 - gamma), and -10 for images.")
    v_max: float | None = setting(None, _edge, "Its highest value. By default 1 / (1 - gamma), and 10 for images.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.noisy:
            self.require_defaults(["noisy_std"], "noisy=True")
        if self.n_atoms == 1:
            self.require_defaults(["v_min", "v_max"], "n_atoms above 1")

    def value_range(self, images: bool) -> tuple[float, float]:
        reach = 10.0 if images else 1 / (1 - self.gamma) if self.gamma < 1 else math.inf
        low, high = -reach if self.v_min is None else self.v_min, reach if self.v_max is None else self.v_max
        if not -math.inf < low < high < math.inf:
            raise ConfigError(f"The values would range from {low:g} to {high:g}. Give a finite v_min below v_max.")
        return low, high


class DQN(OffPolicyAlgorithm):
    """Deep Q-learning, with SB3's settings and defaults.

    Attributes:
        exploration_rate: The present chance of a random action. If you set it, that holds until the next update.
    """

    algorithm_name = "DQN"
    settings_class = DQNSettings
    policy_base = QPolicy
    moving_properties: ClassVar = {"exploration_rate": operator.attrgetter("exploration_rate")}  # as in `Policy`

    def _check_spec(self, spec: Spec) -> None:
        if not isinstance(spec.action_space, spaces.Discrete):
            raise unfit_actions(self.algorithm_name, "a Discrete action space", spec)

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        return {"q_net": super().parameter_groups()["policy"]}

    def _set_up(self) -> None:
        super()._set_up()
        self._warned_of_range = False
        self._steps_seen = 0  # unlike `num_timesteps`, it goes on from one `learn` to the next

    @property
    def exploration_rate(self) -> float:
        return float(self.policy.action_head.acting_state[acting.EPSILON])

    @exploration_rate.setter
    def exploration_rate(self, rate: float) -> None:
        self.policy.action_head.acting_state[acting.EPSILON] = self.policy.runner.epsilon = checks.share(
            "exploration_rate", rate
        )

    def _set_exploration(self) -> None:
        s, done, policy = self._settings, 1 - self._progress, self.policy
        first, last = s.exploration_initial_eps, s.exploration_final_eps
        rate = last if done >= s.exploration_fraction else first + done * (last - first) / s.exploration_fraction
        policy.runner.epsilon = rate
        rate = 1.0 if self._warming_up else rate
        self.logger.name_to_value["rollout/exploration_rate"] = policy.action_head.acting_state[acting.EPSILON] = rate

    def _after_steps(self, share: NewRows) -> None:
        s, n_envs = self._settings, share.n_envs
        interval = (s.target_update_interval // n_envs or 1) * n_envs
        before, self._steps_seen = self._steps_seen, self._steps_seen + share.steps
        if due := self._steps_seen // interval - before // interval:
            self.policy.q_net_target.follow(self.policy.q_net, 1 - (1 - s.tau) ** due)

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"steps_seen": self._steps_seen}

    def _restore(self, state: Mapping[str, Any]) -> None:
        super()._restore(state)
        self._steps_seen, s = int(state.get("steps_seen", self.num_timesteps)), self._settings
        if s.n_atoms > 1:
            ends = self.policy.support[[0, -1]].tolist()
            if any(
                given is not None and np.float32(given) != end
                for given, end in zip((s.v_min, s.v_max), ends, strict=True)
            ):
                raise ValueError(f"its distributions were learnt for v_min={ends[0]:g} and v_max={ends[1]:g}")

    def loss(self, batch: ReplayBatch) -> Tensor:
        """The Huber loss between each row's value and `reward + discount * Q_target(next, best legal option)`.

        With `double_q` the online network says which option is best. With `n_atoms` above 1, the loss is the KL from
        the projected distribution of that target (Bellemare et al., 2017).
        """
        policy = self.policy
        with torch.no_grad():
            outputs, mask = policy.network_outputs(batch.next, target=True), batch.next.get("mask")
            ranks = policy.q_values(batch.next) if self.double_q else policy.expected_values(outputs)
            best = (ranks if mask is None else ranks.masked_fill(~mask, -math.inf)).argmax(1, keepdim=True)
            following = _of_option(outputs, best)
        chosen = _of_option(policy.network_outputs(batch, target=False), batch.actions)

        if self.n_atoms == 1:
            errors = chosen[:, 0] - (batch.rewards + batch.discounts * following[:, 0])
            losses = torch.nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none")
        else:
            self._record_range(batch.rewards + batch.discounts * policy.expected_values(following[:, None])[:, 0])
            target = project(following.softmax(1), batch.rewards, batch.discounts, policy.support)
            errors = losses = torch.nn.functional.kl_div(chosen.log_softmax(1), target, reduction="none").sum(1)
        batch.set_errors(errors)
        return (batch.weights * losses).mean()

    def _record_range(self, targets: Tensor) -> None:
        support = self.policy.support
        self.record("_outside", ((targets < support[0] - 1e-3) | (targets > support[-1] + 1e-3)).float().mean())
        self.record("_lowest", targets.min())
        self.record("_highest", targets.max())

    def _recorded_means(self) -> dict[str, float]:
        means = super()._recorded_means()
        if "_outside" in means:
            outside, lowest, highest = (means.pop(name) for name in ("_outside", "_lowest", "_highest"))
            if outside > 0.25 and not self._warned_of_range:
                self._warned_of_range = True
                low, high = self.policy.support[[0, -1]].tolist()
                warnings.warn(
                    f"Targets from {lowest:.4g} to {highest:.4g} are being clipped to the distribution's range, "
                    f"{low:g} to {high:g}. Widen v_min and v_max.",
                    stacklevel=2,
                )
        return means


def _of_option(outputs: Tensor, options: Any) -> Tensor:
    """`[B, atoms]`, from `outputs` `[B, options, atoms]` and one option for each row, `[B, 1]`."""
    return outputs.gather(1, options[:, :, None].expand(-1, 1, outputs.shape[2]))[:, 0]


def project(probabilities: Tensor, reward: Tensor, discount: Tensor, support: Tensor) -> Tensor:
    """The distribution `[B, atoms]` of `reward + discount * value`, with each atom's mass shared between its two
    neighbours on the `support` (Bellemare et al., 2017)."""
    moved = (reward[:, None] + discount[:, None] * support).clamp(support[0], support[-1])
    place = (moved - support[0]) / (support[-1] - support[0]) * (len(support) - 1)
    below = place.floor().clamp(max=len(support) - 2)
    upper = probabilities * (place - below)
    return (
        torch.zeros_like(upper)
        .scatter_add(1, below.long(), probabilities - upper)
        .scatter_add(1, below.long() + 1, upper)
    )
