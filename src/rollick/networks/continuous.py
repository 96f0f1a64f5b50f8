"""The policies of SAC, TD3 and DDPG: an actor network for real actions in [-1, 1], and critics of state and action."""

import dataclasses
import math
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from rollick import checks
from rollick.experience.layout import Column
from rollick.experience.views import View
from rollick.kernels import acting
from rollick.networks.action_noise import ActionNoise, OrnsteinUhlenbeckActionNoise, noise_table
from rollick.networks.batches import PolicyBatch, StepNoise
from rollick.networks.blueprint import Blueprint, NetArch, NormalizeOptions, PolicySettings, net_arch_check
from rollick.networks.distributions import StateDependentNoise, gaussian_log_prob, squash_correction
from rollick.networks.encoders import dense_stack
from rollick.networks.policy import Policy
from rollick.networks.targets import Target
from rollick.networks.torch_actor import Outputs
from rollick.settings import setting


@dataclasses.dataclass(kw_only=True)
class ContinuousPolicySettings(PolicySettings):
    """The `policy_kwargs` of TD3, which those of SAC and DDPG build on."""

    net_arch: NetArch = setting(
        None,
        net_arch_check("pi", "qf"),
        "The widths of the hidden layers: a list, or a dict of lists for the actor ('pi') and the critics ('qf').",
    )
    n_critics: int = setting(2, checks.whole(), "The number of critics. Targets take the least of their values.")
    share_features_extractor: bool = setting(
        False, checks.flag, "The critics use the actor's encoder, and don't train it."
    )


@dataclasses.dataclass(kw_only=True)
class OneCriticSettings(ContinuousPolicySettings):
    """The `policy_kwargs` of DDPG."""

    n_critics: int = ContinuousPolicySettings.with_default("n_critics", 1)


@dataclasses.dataclass(kw_only=True)
class SquashedSettings(ContinuousPolicySettings):
    """The `policy_kwargs` of SAC."""

    log_std_init: float = setting(
        -3.0, checks.real(-math.inf), "With use_sde: the initial log standard deviation of the noise's weights."
    )
    use_expln: bool = setting(False, checks.flag, "With use_sde: deviations above 1 grow only logarithmically.")
    clip_mean: float = setting(
        2.0, checks.real(), "With use_sde: the largest size of an action's mean before tanh; 0 for no limit."
    )


class ActionNoiseOptions(NormalizeOptions, Protocol):
    """What a `ContinuousPolicy` reads of its algorithm's settings."""

    def noise(self) -> ActionNoise | None:
        """The noise to add to actions in sampling, if any."""


class SquashedOptions(ActionNoiseOptions, Protocol):
    """What a `SquashedPolicy` reads of its algorithm's settings."""

    @property
    def use_sde(self) -> bool:
        """Whether to explore with state-dependent noise (gSDE)."""

    def sde_period(self) -> int:
        """The steps between draws of gSDE's noise, or -1 for one draw after each update."""


class ActorNetwork(nn.Module):
    """An encoder and dense layers, which lead from a state to the parameters of its action."""

    def __init__(self, encoder: nn.Module, layers: nn.Sequential) -> None:
        super().__init__()
        self.encoder = encoder
        self.layers = layers

    def forward(self, encoded: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The last layer's outputs in float32, and the last hidden layer, which gSDE reads. Each is `[B, width]`."""
        latent = self.encoder(encoded)
        *hidden_layers, last_layer = self.layers
        for layer in hidden_layers:
            latent = layer(latent)
        return last_layer(latent).float(), latent


class Critics(nn.Module):
    """Several estimates of an action's value, which share an encoder.

    Attributes:
        towers: Each critic's dense layers, from the features and the action to one value.
        trains_encoder: Whether gradients reach the encoder. They don't if it is the actor network's.
    """

    def __init__(self, encoder: nn.Module, towers: list[nn.Sequential], trains_encoder: bool) -> None:
        super().__init__()
        self.encoder = encoder
        self.towers = nn.ModuleList(towers)
        self.trains_encoder = trains_encoder

    def forward(self, encoded: list[Tensor], action: Tensor, count: int | None = None) -> Tensor:
        """The value of `action` `[B, reals]` by each critic, or by the first `count` of them: `[critics, B]`."""
        with torch.set_grad_enabled(self.trains_encoder and torch.is_grad_enabled()):
            features = self.encoder(encoded)
        inputs = torch.cat([features, action], dim=1)
        towers = list(self.towers)[:count]
        return torch.stack([tower(inputs)[:, 0].float() for tower in towers])


class ContinuousPolicy(Policy):
    """What the policies of SAC, TD3 and DDPG share: an actor network, critics, and the critics' targets.

    Args:
        outputs_per_real: The actor network's outputs for each real action: 1, or 2 with a log standard deviation.
        default_widths: The hidden layers' widths without a `net_arch`, unless the input is one image.
    """

    def __init__(
        self,
        plan: Blueprint[ContinuousPolicySettings, ActionNoiseOptions],
        outputs_per_real: int,
        default_widths: list[int],
    ) -> None:
        settings = plan.settings
        n_reals = plan.spec.action.n_reals
        noise = plan.algorithm.noise()
        own_columns = {}
        if isinstance(noise, OrnsteinUhlenbeckActionNoise):  # each step's noise follows from the last, so rows store it
            own_columns["noise"] = Column.flat("f4", (n_reals,))
            self.views = {**self.views, "last_noise": View("noise", -1)}
        super().__init__(plan, own_columns)
        self.action_head.squashed = True
        self.action_head.action_noise = None if noise is None else noise_table(noise, n_reals)

        # Modules draw their first weights as they are made, so this order decides what a seed gives.
        encoder = self._make_encoder()
        if self._sees_one_image:
            default_widths = [256, 256]
        actor_widths = [encoder.features_dim, *settings.hidden_widths("pi", default_widths), outputs_per_real * n_reals]
        critic_widths = [encoder.features_dim + n_reals, *settings.hidden_widths("qf", default_widths), 1]
        self.actor = ActorNetwork(encoder, dense_stack(actor_widths, settings.activation_fn))
        towers = [dense_stack(critic_widths, settings.activation_fn) for _ in range(settings.n_critics)]
        if settings.share_features_extractor:
            self.critic = Critics(encoder, towers, trains_encoder=False)
        else:
            self.critic = Critics(self._make_encoder(), towers, trains_encoder=True)
        self.critic_target = Target(self.critic, self.inputs)

    def actor_parameters(self) -> list[nn.Parameter]:
        """The parameters that the actor's loss trains."""
        return list(self.actor.parameters())

    def critic_parameters(self) -> list[nn.Parameter]:
        """The parameters that the critics' loss trains. An encoder that the actor network shares isn't among them."""
        trained = self.critic if self.critic.trains_encoder else self.critic.towers
        return list(trained.parameters())

    def q_values(self, batch: PolicyBatch, actions: Tensor, target: bool = False) -> Tensor:
        """Each critic's value of `actions` in [-1, 1], `[critics, B]`: by the online critics, or by their targets."""
        critics = self.critic_target.net if target else self.critic
        values: Tensor = critics(self.encoded_inputs(batch), actions)
        return values


class DeterministicPolicy(ContinuousPolicy):
    """The policy of TD3: the action is the tanh of the actor network's output, and that network has a target too."""

    settings_class = ContinuousPolicySettings
    has_distribution = False
    head_kind = acting.UNSQUASHED

    def __init__(self, plan: Blueprint[ContinuousPolicySettings, ActionNoiseOptions]) -> None:
        super().__init__(plan, outputs_per_real=1, default_widths=[400, 300])
        self.actor_target = Target(self.actor, self.inputs)

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs:
        outputs, _ = self.actor(self.inputs(batch))
        return Outputs(outputs)

    def action(self, batch: PolicyBatch, target: bool = False) -> Tensor:
        """Each row's action in [-1, 1], `[B, reals]`: by the online actor network, or by its target."""
        network = self.actor_target.net if target else self.actor
        outputs, _ = network(self.encoded_inputs(batch))
        action: Tensor = outputs.tanh()
        return action


class OneCriticPolicy(DeterministicPolicy):
    """The policy of DDPG, which is TD3's with one critic by default."""

    settings_class = OneCriticSettings


class SquashedPolicy(ContinuousPolicy):
    """The policy of SAC: the action is the tanh of a draw from a Gaussian.

    Attributes:
        sde: The state-dependent noise (gSDE), or None if the actor network gives the log standard deviation too.
        log_ent_coef: The log of the entropy's weight, `[1]`, for SAC to learn.
    """

    settings_class = SquashedSettings
    _settings: SquashedSettings

    def __init__(self, plan: Blueprint[SquashedSettings, SquashedOptions]) -> None:
        settings = plan.settings
        use_sde = plan.algorithm.use_sde
        self.head_kind = acting.DISTRIBUTION if use_sde else acting.MEAN_AND_LOG_STD
        super().__init__(plan, outputs_per_real=1 if use_sde else 2, default_widths=[256, 256])
        self.sde: StateDependentNoise | None = None
        if use_sde:
            last_layer = cast(nn.Linear, self.actor.layers[-1])
            self.sde = StateDependentNoise(
                n_latent=last_layer.in_features,
                n_reals=plan.spec.action.n_reals,
                log_std_init=settings.log_std_init,
                full_std=True,
                use_expln=settings.use_expln,
                period=plan.algorithm.sde_period(),
            )
        else:
            settings.require_defaults(("log_std_init", "use_expln", "clip_mean"), "use_sde=True")
        self.log_ent_coef = nn.Parameter(torch.zeros(1))

    def actor_parameters(self) -> list[nn.Parameter]:
        parameters = super().actor_parameters()
        if self.sde is not None:
            parameters += self.sde.parameters()
        return parameters

    def _clip_mean(self, mean: Tensor) -> Tensor:
        limit = self._settings.clip_mean
        return mean.clamp(-limit, limit) if limit else mean

    def sample(self, batch: PolicyBatch) -> tuple[Tensor, Tensor]:
        """A reparameterised action in [-1, 1], `[B, reals]`, and its log-probability, `[B]`. Every call draws anew."""
        outputs, latent = self.actor(self.encoded_inputs(batch))
        if self.sde is None:
            normal = batch.rows.normal(self.space_spec.action.n_reals, StepNoise(next(batch.rows.purposes)))
            mean, log_std = outputs.chunk(2, dim=1)
            log_std = log_std.clamp(acting.LOG_STD_MIN, acting.LOG_STD_MAX)
            draw = mean + log_std.exp() * normal
            # The density of `draw` is that of the standard normal number, divided by the deviation.
            log_prob = gaussian_log_prob(normal, mean=torch.zeros_like(normal), log_std=torch.zeros_like(normal))
            log_prob = log_prob - log_std.sum(1)
        else:
            mean = self._clip_mean(outputs)
            std = self.sde.std()
            draw = mean + latent @ (std * torch.randn_like(std))
            log_prob = gaussian_log_prob(draw, mean, log_std=self.sde(latent))
        return draw.tanh(), log_prob - squash_correction(draw)

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs:
        outputs, latent = self.actor(self.inputs(batch))
        if self.sde is None:
            return Outputs(outputs)
        mean = self._clip_mean(outputs)
        log_std = self.sde(latent)
        noise = self.sde.sample(latent, batch)
        return Outputs(mean, log_std, noise)
