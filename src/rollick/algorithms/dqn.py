"""Deep Q-learning (Mnih et al., 2015), with each part of Rainbow (Hessel et al., 2018) as an option."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollick import checks
from rollick.algorithms.off_policy import OffPolicy, OffPolicySettings, Transitions
from rollick.errors import ConfigError
from rollick.kernels import acting, dense, optimisers, q_learning
from rollick.kernels.binding import bind
from rollick.kernels.memory import aligned
from rollick.networks.q_policy import QPolicy
from rollick.settings import setting
from rollick.spaces.spec import Spec
from rollick.training.agent import Share, unfit_actions
from rollick.training.optimisers import diverged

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


class DQN(OffPolicy):
    """Deep Q-learning, with SB3's settings and defaults.

    Attributes:
        exploration_rate: The present chance of a random action. If you set it, that holds until the next update.
    """

    _algorithm = "DQN"
    _settings_class = DQNSettings
    _policy_class = QPolicy

    def _check_spec(self, spec: Spec) -> None:
        if not isinstance(spec.action_space, spaces.Discrete):
            raise unfit_actions(self._algorithm, "a Discrete action space", spec)

    def _obstacle(self) -> str | None:
        s = self._settings
        return "the network is noisy" if s.noisy else "the values are distributions" if s.n_atoms > 1 else None

    def _set_up(self) -> None:
        super()._set_up()
        self._add_optimiser("q_net", self.policy.q_net.parameters())
        self._bound_ring: Any = None
        self._warned_of_range = False
        self._steps_seen = 0  # unlike `num_timesteps`, it goes on from one `learn` to the next
        if (flat := self.policy._flat) is not None:
            work, errors = dense.workspace(*flat.towers, copies=2), np.zeros(self._settings.batch_size)
            self._networks = q_learning.Networks(
                flat.weights, flat.towers[0], flat.towers[1], aligned(flat.spans[0][1]), work, errors
            )

    @property
    def exploration_rate(self) -> float:
        return float(self.policy._conduct.knobs[acting.EPSILON])

    @exploration_rate.setter
    def exploration_rate(self, rate: float) -> None:
        self.policy._conduct.knobs[acting.EPSILON] = self.policy._epsilon = checks.share("exploration_rate", rate)

    def _set_exploration(self) -> None:
        s, done, policy = self._settings, 1 - self._progress, self.policy
        first, last = s.exploration_initial_eps, s.exploration_final_eps
        rate = last if done >= s.exploration_fraction else first + done * (last - first) / s.exploration_fraction
        policy.__dict__["_epsilon"] = rate  # a module's own way to set it takes as long as a step
        rate = 1.0 if self._warming_up else rate
        self.logger.name_to_value["rollout/exploration_rate"] = policy._conduct.knobs[acting.EPSILON] = rate

    def _after_steps(self, share: Share) -> None:
        s, n_envs = self._settings, share.n_envs
        interval = (s.target_update_interval // n_envs or 1) * n_envs
        before, self._steps_seen = self._steps_seen, self._steps_seen + share.steps
        if due := self._steps_seen // interval - before // interval:
            tau, policy = 1 - (1 - s.tau) ** due, self.policy
            if policy._flat is None:
                policy.q_net_target.follow(policy.q_net, tau)
            else:
                optimisers.polyak(policy._flat.weights, 0, policy._flat.spans[1][0], policy._flat.spans[0][1], tau)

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

    def _train_fused(self, n_updates: int) -> dict[str, float]:
        buffer, optimiser, rate = self.replay_buffer, self._optimisers["q_net"], self._now("learning_rate")
        if self._bound_ring is not buffer._ring:
            layout, policy, self._bound_ring = buffer._table.layout, self.policy, buffer._ring
            learner = q_learning.Learner(
                buffer._ring, self._drawn, buffer._terms, policy._encoding(layout), policy._head(layout),
                self._networks, self._settings.double_q, optimiser.moments, optimiser.rule,
            )  # fmt: skip
            self._kernel = bind(q_learning.update, learner, 0, 0, 0)
        optimiser.set(rate, self._settings.max_grad_norm)
        done, losses = self._kernel(buffer._key, self.num_updates, n_updates)
        optimiser.count = self.num_updates = self.num_updates + done
        if done < n_updates:
            raise diverged(self.num_updates)
        return {"train/loss": losses / done, "train/learning_rate": rate}

    def _torch_step(self, drawn: Transitions, key: int) -> tuple[Tensor, dict[str, float]]:
        loss, errors = self._loss(drawn)
        self._optimisers["q_net"].step(loss, self._now("learning_rate"), self.num_updates, self._settings.max_grad_norm)
        return errors, {"loss": loss.item()}

    def _loss(self, drawn: Transitions) -> tuple[Tensor, Tensor]:
        """The loss, and each row's error. `kernels.q_learning.update` is the fused form."""
        policy, everyone = self.policy, torch.arange(len(drawn.reward), device=drawn.reward.device)

        def noise(layer: int, n: int) -> Tensor:
            return torch.randn(len(everyone), n, device=everyone.device)

        with torch.no_grad():
            encoded, mask = policy.inputs(drawn.following), drawn.following.get("mask")
            outputs = policy.q_net_target.net(encoded, mask, noise)
            ranks = policy._expectation(policy.q_net(encoded, mask, noise) if self._settings.double_q else outputs)
            following = outputs[everyone, (ranks if mask is None else ranks.masked_fill(~mask, -math.inf)).argmax(1)]
        chosen = policy.q_net(policy.inputs(drawn.batch), drawn.batch.get("mask"), noise)[everyone, drawn.choices[:, 0]]

        if self._settings.n_atoms == 1:
            errors = chosen[:, 0] - (drawn.reward + drawn.discount * following[:, 0])
            losses = torch.nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none")
        else:
            self._check_range(drawn.reward + drawn.discount * policy._expectation(following[:, None])[:, 0])
            target = project(following.softmax(1), drawn.reward, drawn.discount, policy.support)
            errors = losses = torch.nn.functional.kl_div(chosen.log_softmax(1), target, reduction="none").sum(1)
        return (drawn.weight * losses).mean(), errors

    def _check_range(self, targets: Tensor) -> None:
        low, high = self.policy.support[[0, -1]].tolist()
        outside = ((targets < low - 1e-3) | (targets > high + 1e-3)).float().mean()
        if outside > 0.25 and not self._warned_of_range:
            self._warned_of_range = True
            warnings.warn(
                f"Targets from {targets.min():.4g} to {targets.max():.4g} are being clipped to the distribution's "
                f"range, {low:g} to {high:g}. Widen v_min and v_max.",
                stacklevel=2,
            )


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
