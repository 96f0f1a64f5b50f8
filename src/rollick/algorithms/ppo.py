"""Proximal policy optimisation (Schulman et al., 2017)."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from rollick import checks
from rollick.algorithms.on_policy import Experience, Minibatch, standardised
from rollick.algorithms.policy_gradient import PolicyGradient, PolicyGradientSettings
from rollick.kernels.policy_gradient import Objective
from rollick.networks.distributions import Distribution
from rollick.settings import setting
from rollick.training.building import resolve_policy
from rollick.training.callbacks import Stepwise
from rollick.training.optimisers import Recipe

_width = checks.scheduled(checks.positive)


@dataclasses.dataclass(kw_only=True)
class PPOSettings(PolicyGradientSettings):
    batch_size: int = setting(64, checks.whole(), "The rows in a minibatch. With memory: 128.", live=True)
    n_epochs: int = setting(10, checks.whole(), "The passes over each rollout.", live=True)
    clip_range: Any = setting(0.2, _width, "How far the probability ratio may leave 1; or a schedule.", live=True)
    clip_range_vf: Any = setting(None, checks.optional(_width), "How far a value may move; or a schedule.", live=True)
    target_kl: float | None = setting(
        None, checks.optional(checks.positive), "An update ends when the KL passes 1.5 times this.", live=True
    )


class PPO(PolicyGradient):
    """Proximal policy optimisation, with SB3's settings and defaults. With an LSTM or GRU, `n_steps` and `batch_size`
    are 128 by default, as in sb3-contrib."""

    _algorithm = "PPO"
    _settings_class = PPOSettings

    def __init__(self, policy: str | type[nn.Module] = "MlpPolicy", env: Any = None, **settings: Any) -> None:
        if resolve_policy(policy, self._policy_class)[2] is not None:  # the defaults of sb3-contrib's RecurrentPPO
            settings = {"batch_size": 128} | ({"n_steps": 128} if settings.get("bound") is None else {}) | settings
        super().__init__(policy, env, **settings)

    def _recipe(self) -> Recipe:
        return Recipe(torch.optim.Adam, {"eps": 1e-5})

    def _train(self, data: Experience) -> Stepwise[dict[str, float]]:
        s = self._settings
        goal = Objective(
            clipped=True,
            clip_range=self._now("clip_range"),
            clip_range_vf=math.inf if s.clip_range_vf is None else self._now("clip_range_vf"),
            ent_coef=s.ent_coef,
            vf_coef=s.vf_coef,
            normalize_advantage=s.normalize_advantage,
            max_kl=math.inf if s.target_kl is None else 1.5 * s.target_kl,
        )
        metrics = yield from self._descend(data, goal, s.n_epochs, s.batch_size)
        metrics["policy_gradient_loss"], metrics["clip_range"] = metrics.pop("policy_loss"), goal.clip_range
        return metrics if s.clip_range_vf is None else metrics | {"clip_range_vf": goal.clip_range_vf}

    def _objective(
        self, minibatch: Minibatch, distribution: Distribution, value: Tensor, goal: Objective
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`kernels.policy_gradient.epoch` is the fused form."""
        log_prob, entropy = distribution.log_prob(minibatch.choices, minibatch.draws), distribution.entropy()
        advantage = standardised(minibatch.advantage) if goal.normalize_advantage else minibatch.advantage

        log_ratio = log_prob - minibatch.log_prob
        ratio = log_ratio.exp()
        held = ratio.clamp(1 - goal.clip_range, 1 + goal.clip_range)
        policy_loss = -torch.min(advantage * ratio, advantage * held).mean()
        if goal.clip_range_vf < math.inf:
            value = minibatch.value + (value - minibatch.value).clamp(-goal.clip_range_vf, goal.clip_range_vf)
        value_loss = (value - minibatch.returns).square().mean()
        entropy_loss = log_prob.mean() if entropy is None else -entropy.mean()

        loss = policy_loss + goal.ent_coef * entropy_loss + goal.vf_coef * value_loss
        with torch.no_grad():
            drift = {"approx_kl": (ratio - 1 - log_ratio).mean(), "clip_fraction": (held != ratio).float().mean()}
        return loss, drift | {"policy_loss": policy_loss, "value_loss": value_loss, "entropy_loss": entropy_loss}
