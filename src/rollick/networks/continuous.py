"""The policies of SAC, TD3 and DDPG: an actor of real actions in [-1, 1], and critics of state and action."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from rollick import checks
from rollick.experience.layout import Column
from rollick.experience.views import View
from rollick.kernels import acting
from rollick.networks.action_noise import OrnsteinUhlenbeckActionNoise, noise_table
from rollick.networks.batches import PolicyBatch, StepNoise
from rollick.networks.distributions import StateDependentNoise, gaussian_log_prob, squash_correction
from rollick.networks.encoders import dense_stack
from rollick.networks.policy import Blueprint, Outputs, Policy, PolicySettings, architecture
from rollick.networks.targets import Target
from rollick.settings import setting


@dataclasses.dataclass(kw_only=True)
class ContinuousPolicySettings(PolicySettings):
    net_arch: Any = setting(None, architecture("pi", "qf"), "Hidden widths, or a dict of them for 'pi' and 'qf'.")
    n_critics: int = setting(2, checks.whole(), "The critics, of which targets take the least.")
    share_features_extractor: bool = setting(False, checks.flag, "Critics use the actor's encoder, and don't train it.")


@dataclasses.dataclass(kw_only=True)
class OneCriticSettings(ContinuousPolicySettings):
    n_critics: int = ContinuousPolicySettings.with_default("n_critics", 1)


@dataclasses.dataclass(kw_only=True)
class SquashedSettings(ContinuousPolicySettings):
    log_std_init: float = setting(-3.0, checks.real(-math.inf), "The first log deviation of gSDE.")
    use_expln: bool = setting(False, checks.flag, "gSDE's deviations grow logarithmically above 1.")
    clip_mean: float = setting(2.0, checks.real(), "With gSDE, the mean is clipped to this; 0 for no clipping.")


class ActorNetwork(nn.Module):
    def __init__(self, encoder: nn.Module, layers: nn.Sequential) -> None:
        super().__init__()
        self.encoder, self.layers = encoder, layers

    def forward(self, encoded: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The outputs, and the last hidden layer."""
        latent, (*hidden, last) = self.encoder(encoded), self.layers
        for layer in hidden:
            latent = layer(latent)
        return last(latent).float(), latent


class Critics(nn.Module):
    def __init__(self, encoder: nn.Module, towers: list[nn.Sequential], trains_encoder: bool) -> None:
        super().__init__()
        self.encoder, self.towers, self.trains_encoder = encoder, nn.ModuleList(towers), trains_encoder

    def forward(self, encoded: list[Tensor], action: Tensor, count: int | None = None) -> Tensor:
        """`[critics, B]`, of all critics or of the first `count`."""
        with torch.set_grad_enabled(self.trains_encoder and torch.is_grad_enabled()):
            features = self.encoder(encoded)
        inputs = torch.cat([features, action], dim=1)
        return torch.stack([tower(inputs)[:, 0].float() for tower in list(self.towers)[:count]])


class ContinuousPolicy(Policy):
    def __init__(self, plan: Blueprint, outputs_per_real: int, default_widths: list[int]) -> None:
        s, n_reals, noise = plan.settings, plan.spec.action.n_reals, plan.algorithm.noise()
        wanders = isinstance(noise, OrnsteinUhlenbeckActionNoise)
        self.views = {"last_noise": View("noise", -1)} if wanders else {}
        super().__init__(plan, {"noise": Column.flat("f4", (n_reals,))} if wanders else {})
        self.action_head.squashed = True
        self.action_head.action_noise = None if noise is None else noise_table(noise, n_reals)
        encoder = self._make_encoder()
        pi, qf = (s.widths(tower, [256, 256] if self._sees_one_image else default_widths) for tower in ("pi", "qf"))
        self.actor = ActorNetwork(
            encoder, dense_stack([encoder.features_dim, *pi, outputs_per_real * n_reals], s.activation_fn)
        )
        towers = [dense_stack([encoder.features_dim + n_reals, *qf, 1], s.activation_fn) for _ in range(s.n_critics)]
        shared = s.share_features_extractor
        self.critic = Critics(encoder if shared else self._make_encoder(), towers, trains_encoder=not shared)
        self.critic_target = Target(self.critic, self.inputs)

    def actor_parameters(self) -> list[nn.Parameter]:
        return list(self.actor.parameters())

    def critic_parameters(self) -> list[nn.Parameter]:
        return list((self.critic if self.critic.trains_encoder else self.critic.towers).parameters())

    def q_values(self, batch: PolicyBatch, actions: Tensor, target: bool = False) -> Tensor:
        """Each critic's value of `actions` in [-1, 1], `[critics, B]`: by the online critics, or by their targets."""
        critics = self.critic_target.net if target else self.critic
        return critics(self.encoded_inputs(batch), actions)  # type: ignore[no-any-return]


class DeterministicPolicy(ContinuousPolicy):
    settings_class = ContinuousPolicySettings
    head_kind = acting.UNSQUASHED

    def __init__(self, plan: Blueprint) -> None:
        super().__init__(plan, 1, [400, 300])
        self.actor_target = Target(self.actor, self.inputs)

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs:
        return Outputs(self.actor(self.inputs(batch))[0])

    def action(self, batch: PolicyBatch, target: bool = False) -> Tensor:
        """Each row's action in [-1, 1], `[B, reals]`: by the online actor, or by its target."""
        actor = self.actor_target.net if target else self.actor
        return actor(self.encoded_inputs(batch))[0].tanh()  # type: ignore[no-any-return]


class OneCriticPolicy(DeterministicPolicy):
    settings_class = OneCriticSettings


class SquashedPolicy(ContinuousPolicy):
    """A Gaussian through tanh."""

    settings_class = SquashedSettings

    def __init__(self, plan: Blueprint) -> None:
        s, use_sde, n_reals = plan.settings, plan.algorithm.use_sde, plan.spec.action.n_reals
        self.head_kind = acting.DISTRIBUTION if use_sde else acting.MEAN_AND_SPREAD
        super().__init__(plan, 1 if use_sde else 2, [256, 256])
        self.sde = None
        if use_sde:
            latent: Any = self.actor.layers[-1].in_features
            self.sde = StateDependentNoise(
                latent, n_reals, s.log_std_init, True, s.use_expln, plan.algorithm.sde_period()
            )
        else:
            s.require_defaults(("log_std_init", "use_expln", "clip_mean"), "use_sde=True")
        self.log_ent_coef = nn.Parameter(torch.zeros(1))

    def actor_parameters(self) -> list[nn.Parameter]:
        return [*self.actor.parameters(), *([] if self.sde is None else self.sde.parameters())]

    def _clipped(self, mean: Tensor) -> Tensor:
        return mean.clamp(-self._settings.clip_mean, self._settings.clip_mean) if self._settings.clip_mean else mean

    def sample(self, batch: PolicyBatch) -> tuple[Tensor, Tensor]:
        """A reparameterised action in [-1, 1] for each row, and its log-probability. Every call draws anew."""
        outputs, latent = self.actor(self.encoded_inputs(batch))
        if self.sde is None:
            normal = batch.rows.normal(self.space_spec.action.n_reals, StepNoise(next(batch.rows.purposes)))
            mean, log_std = outputs.chunk(2, dim=1)
            log_std = log_std.clamp(acting.LOG_STD_MIN, acting.LOG_STD_MAX)
            draw = mean + log_std.exp() * normal
            log_prob = gaussian_log_prob(normal, torch.zeros_like(normal), torch.zeros_like(normal)) - log_std.sum(1)
        else:
            mean, std = self._clipped(outputs), self.sde.std()
            draw = mean + latent @ (std * torch.randn_like(std))
            log_prob = gaussian_log_prob(draw, mean, self.sde(latent))
        return draw.tanh(), log_prob - squash_correction(draw)

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs:
        outputs, latent = self.actor(self.inputs(batch))
        if self.sde is None:
            return Outputs(outputs)
        return Outputs(self._clipped(outputs), self.sde(latent), self.sde.sample(latent, batch))
