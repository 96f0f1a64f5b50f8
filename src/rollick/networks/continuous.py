"""The policies of SAC, TD3 and their kin: an actor network for real actions in [-1, 1], and critics of those."""

import dataclasses
import functools
import math
from typing import ClassVar, Protocol, Self, cast

import torch
from torch import Tensor, nn

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.layout import Column
from rollick.experience.views import View
from rollick.kernels import acting
from rollick.networks.action_noise import ActionNoise, OrnsteinUhlenbeckActionNoise, noise_table
from rollick.networks.batches import PolicyBatch, StepNoise
from rollick.networks.blueprint import Blueprint, NetArch, NormalizeOptions, net_arch_check
from rollick.networks.critic_inputs import CriticOnlyEncoder
from rollick.networks.distributions import StateDependentNoise, gaussian_log_prob, squash_correction
from rollick.networks.encoders import LayerOfWidth, dense_stack
from rollick.networks.memory import MemorySettings, RememberingPolicy, joined
from rollick.networks.renorm import LONGEST_WARMUP, BatchRenorm, batch_statistics
from rollick.networks.targets import Target
from rollick.networks.torch_actor import Outputs
from rollick.settings import setting


def _dropout_rate(name: str, value: object) -> float:
    rate = 0.0 if value is None else checks.share(name, value)
    if rate == 1:
        raise checks.refuse(name, value, "below 1")
    return rate


def _warmup_steps(name: str, value: object) -> int:
    steps = checks.whole(0)(name, value)
    if steps > LONGEST_WARMUP:
        raise checks.refuse(name, value, f"at most {LONGEST_WARMUP:,}")
    return steps


@dataclasses.dataclass(kw_only=True)
class ContinuousPolicySettings(MemorySettings):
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
    layer_norm: bool = setting(False, checks.flag, "Normalise each hidden layer of the critics before its activation.")
    dropout_rate: float = setting(
        0.0,
        _dropout_rate,
        "The dropout rate of the critics' hidden layers in training. It applies to the target critics too.",
    )

    def before_critic_activations(self) -> list[LayerOfWidth]:
        """The layers between each hidden layer of a critic and its activation, as in DroQ (Hiraoka et al., 2022)."""
        layers: list[LayerOfWidth] = []
        if self.dropout_rate:
            layers.append(lambda _: nn.Dropout(self.dropout_rate))
        if self.layer_norm:
            layers.append(nn.LayerNorm)
        return layers

    def before_linear_layers(self) -> list[LayerOfWidth]:
        """The layers before each linear layer of the actor network and the critics."""
        return []

    def outputs_per_critic(self) -> int:
        """The width of a critic's last layer."""
        return 1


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
        2.0,
        checks.real(),
        "With use_sde: an action's mean is clipped to plus or minus this before tanh. 0 is no limit.",
    )


@dataclasses.dataclass(kw_only=True)
class QuantileCriticSettings(SquashedSettings):
    """The `policy_kwargs` of TQC."""

    n_critics: int = setting(2, checks.whole(), "The number of critics. Targets pool their quantiles.")
    n_quantiles: int = setting(25, checks.whole(), "How many quantiles of the return each critic learns.")

    def outputs_per_critic(self) -> int:
        return self.n_quantiles


@dataclasses.dataclass(kw_only=True)
class RenormalisedSettings(SquashedSettings):
    """The `policy_kwargs` of CrossQ."""

    batch_norm: bool = setting(True, checks.flag, "Put batch renormalisation before each linear layer.")
    batch_norm_momentum: float = setting(0.01, checks.share, "How far the running statistics move toward a batch's.")
    batch_norm_eps: float = setting(0.001, checks.positive, "What batch renormalisation adds to a variance.")
    renorm_warmup_steps: int = setting(
        100_000,
        _warmup_steps,
        "In a network's first gradient steps, this many, batch renormalisation is plain batch norm.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.net_arch is None:
            self.net_arch = {"pi": [256, 256], "qf": [1024, 1024]}
        if not self.batch_norm:
            self.require_defaults(["batch_norm_momentum", "batch_norm_eps", "renorm_warmup_steps"], "batch_norm=True")

    def before_linear_layers(self) -> list[LayerOfWidth]:
        if not self.batch_norm:
            return []
        renorm = functools.partial(
            BatchRenorm,
            momentum=self.batch_norm_momentum,
            eps=self.batch_norm_eps,
            warmup_steps=self.renorm_warmup_steps,
        )
        return [renorm]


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
        critic_only_encoder: The encoder of what the actor network doesn't see, or None if there is no such thing.
    """

    def __init__(
        self,
        encoder: nn.Module,
        towers: list[nn.Sequential],
        trains_encoder: bool,
        critic_only_encoder: CriticOnlyEncoder | None = None,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.towers = nn.ModuleList(towers)
        self.trains_encoder = trains_encoder
        self.critic_only_encoder = critic_only_encoder

    def forward(
        self, encoded: list[Tensor], action: Tensor, count: int | None = None, critic_only: list[Tensor] | None = None
    ) -> Tensor:
        """The value of `action` `[B, reals]` by each critic, or by the first `count` of them: `[critics, B]`."""
        with torch.set_grad_enabled(self.trains_encoder and torch.is_grad_enabled()):
            features = self.encoder(encoded)
        if self.critic_only_encoder is not None:
            features = self.critic_only_encoder(features, critic_only)
        inputs = torch.cat([features, action], dim=1)
        return self._stack([tower(inputs) for tower in list(self.towers)[:count]])

    def _stack(self, outputs: list[Tensor]) -> Tensor:
        return torch.stack([of_tower[:, 0].float() for of_tower in outputs])


class QuantileCritics(Critics):
    """Critics whose towers each give several quantiles of the return. They return `[B, critics, quantiles]`."""

    def _stack(self, outputs: list[Tensor]) -> Tensor:
        return torch.stack(outputs, dim=1).float()


class ContinuousPolicy(RememberingPolicy):
    """What the policies of SAC, TD3 and their kin share: an actor network, critics, and the critics' targets.

    Args:
        outputs_per_real: The actor network's outputs for each real action: 1, or 2 with a log standard deviation.
        default_widths: The hidden layers' widths without a `net_arch`, unless the input is one image.
    """

    critics_class: ClassVar[type[Critics]] = Critics
    has_critic_target: ClassVar[bool] = True
    _targets_have_dropout = False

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
        super().__init__(plan, own_columns, n_encoders=1 if settings.share_features_extractor else 2)
        self.action_head.squashed = True
        self.action_head.action_noise = None if noise is None else noise_table(noise, n_reals)

        # Modules draw their first weights as they are made, so this order decides what a seed gives.
        encoder = self.make_encoder(0)
        if self._sees_one_image:
            default_widths = [256, 256]
        actor_layers = _actor_layers(settings, encoder.features_dim, default_widths, outputs_per_real * n_reals)
        self.actor = ActorNetwork(encoder, actor_layers)
        critic_only = self._make_critic_only_encoder()
        n_critic_inputs = encoder.features_dim + n_reals + (0 if critic_only is None else critic_only.features_dim)
        towers = [_tower(settings, n_critic_inputs, default_widths) for _ in range(settings.n_critics)]
        has_own_encoder = not settings.share_features_extractor
        critic_encoder = self.make_encoder(1) if has_own_encoder else encoder
        self.critic = self.critics_class(critic_encoder, towers, has_own_encoder, critic_only)
        if self.has_critic_target:
            self.critic_target = Target(self.critic, self.inputs)
            self._targets_have_dropout = settings.dropout_rate > 0

    def train(self, mode: bool = True) -> Self:
        """Set training or evaluation mode. Of the targets, only the dropout of `dropout_rate` follows that."""
        super().train(mode)
        if self._targets_have_dropout:
            for module in self.critic_target.get_submodule("net.towers").modules():
                if isinstance(module, nn.Dropout):
                    module.train(mode)
        return self

    def actor_parameters(self) -> list[nn.Parameter]:
        """The parameters that the actor's loss trains."""
        return list(self.actor.parameters())

    def critic_parameters(self) -> list[nn.Parameter]:
        """The parameters that the critics' loss trains. An encoder that the actor network shares isn't among them."""
        shared = set() if self.critic.trains_encoder else set(self.critic.encoder.parameters())
        return [parameter for parameter in self.critic.parameters() if parameter not in shared]

    def q_values(self, batch: PolicyBatch, actions: Tensor, target: bool = False, count: int | None = None) -> Tensor:
        """Each critic's value of `actions` in [-1, 1], `[critics, B]`: by the online critics, or by their targets."""
        return self._run_critics(batch, actions, target, count)

    def _run_critics(self, batch: PolicyBatch, actions: Tensor, target: bool, count: int | None = None) -> Tensor:
        if target and not self.has_critic_target:
            raise ConfigError("This policy has no target networks. Leave out target=True.")
        critics = self.critic_target.net if target else self.critic
        outputs: Tensor = critics(self.encoded_inputs(batch), actions, count, self._critic_only_inputs(batch))
        return outputs

    def _critic_only_inputs(self, batch: PolicyBatch) -> list[Tensor]:
        return [] if self.critic.critic_only_encoder is None else self.inputs.for_critic(batch)

    def _run_actor_to_act(self, batch: PolicyBatch) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The actor network's two results for rows that wait for an action, and the columns that those store."""
        encoded = self.acting_inputs(batch)
        outputs, latent = self.actor(encoded)
        return outputs, latent, self.state_after(encoded, self.critic.encoder)


def _actor_layers(
    settings: ContinuousPolicySettings, n_inputs: int, default_widths: list[int], n_outputs: int
) -> nn.Sequential:
    hidden_widths = settings.hidden_widths("pi", default_widths)
    before_linear = settings.before_linear_layers() if hidden_widths else []  # as in sb3-contrib's CrossQ
    return dense_stack([n_inputs, *hidden_widths, n_outputs], settings.activation_fn, before_linear=before_linear)


def _tower(settings: ContinuousPolicySettings, n_inputs: int, default_widths: list[int]) -> nn.Sequential:
    """The dense layers of one critic."""
    hidden_widths = settings.hidden_widths("qf", default_widths)
    if not hidden_widths:
        settings.require_defaults(["layer_norm", "dropout_rate"], "hidden layers in the critics")
    return dense_stack(
        [n_inputs, *hidden_widths, settings.outputs_per_critic()],
        settings.activation_fn,
        before_linear=settings.before_linear_layers(),
        before_activation=settings.before_critic_activations(),
    )


class DeterministicPolicy(ContinuousPolicy):
    """The policy of TD3: the action is the tanh of the actor network's output, and that network has a target too."""

    settings_class = ContinuousPolicySettings
    has_distribution = False
    head_kind = acting.UNSQUASHED

    def __init__(self, plan: Blueprint[ContinuousPolicySettings, ActionNoiseOptions]) -> None:
        super().__init__(plan, outputs_per_real=1, default_widths=[400, 300])
        self.actor_target = Target(self.actor, self.inputs)

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs:
        outputs, _, columns = self._run_actor_to_act(batch)
        return Outputs(outputs, columns=columns)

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
        outputs, latent, columns = self._run_actor_to_act(batch)
        if self.sde is None:
            return Outputs(outputs, columns=columns)
        mean = self._clip_mean(outputs)
        log_std = self.sde(latent)
        noise = None if greedy else self.sde.sample(latent, batch)
        return Outputs(mean, log_std, noise, columns)


class QuantileCriticPolicy(SquashedPolicy):
    """The policy of TQC, which is SAC's with critics that give quantiles. A critic's value is their mean."""

    settings_class = QuantileCriticSettings
    critics_class = QuantileCritics

    def quantiles(self, batch: PolicyBatch, actions: Tensor, target: bool = False) -> Tensor:
        """The quantiles for `actions` in [-1, 1], `[B, critics, quantiles]`: by the critics, or by their targets."""
        return self._run_critics(batch, actions, target)

    def q_values(self, batch: PolicyBatch, actions: Tensor, target: bool = False, count: int | None = None) -> Tensor:
        return self._run_critics(batch, actions, target, count).mean(2).T


class RenormalisedPolicy(SquashedPolicy):
    """The policy of CrossQ, which is SAC's with batch renormalisation and without target networks."""

    settings_class = RenormalisedSettings
    has_critic_target = False

    def joint_q_values(
        self, batch: PolicyBatch, actions: Tensor, following: PolicyBatch, next_actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The `q_values` of a replayed batch and of its next states, both normalised by the statistics of the two."""
        encoded = joined(self.encoded_inputs(batch), self.encoded_inputs(following))
        critic_only = joined(self._critic_only_inputs(batch), self._critic_only_inputs(following))
        with batch_statistics(self.critic):
            both = self.critic(encoded, torch.cat([actions, next_actions]), critic_only=critic_only)
        values, next_values = both.chunk(2, dim=1)
        return values, next_values
