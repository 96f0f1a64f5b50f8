"""The policy of PPO, A2C and TRPO.

A batch of B rows goes through these steps, which `ActorCritic.forward` takes in this order:

    inputs     stored values as floats: one-hot, scaled or normalised
    encoder    features, `[B, n_features]`; flat inputs pass through, and images go through convolutions
    remember   an LSTM, a GRU or a subclass's own step; by default nothing
    actor      dense layers: the logit of every discrete option, and the mean of every real action
    critic     dense layers beside the actor's: the value of the state

With `central_critic` or `critic_only_keys`, what only the critic sees joins its features in the last step.

Training calls `forward`, for a `Distribution` and the values. Sampling calls `acting_outputs`, and a kernel draws the
actions from what that returns.
"""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, cast

import numpy as np
import torch
from torch import Tensor, nn

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.layout import Column
from rollick.experience.views import View
from rollick.kernels import acting
from rollick.networks.batches import PolicyBatch
from rollick.networks.blueprint import (
    Activation,
    Blueprint,
    NetArch,
    NormalizeOptions,
    PolicySettings,
    check_factory,
    net_arch_check,
)
from rollick.networks.distributions import Distribution, StateDependentNoise
from rollick.networks.encoders import dense_stack
from rollick.networks.policy import Policy, critic_sees_more
from rollick.networks.recurrent import Recurrent, check_lstm_kwargs, state_width
from rollick.networks.torch_actor import Outputs
from rollick.settings import setting
from rollick.spaces.actions import ActionSpec

FeaturePair = tuple[Tensor, Tensor]
"""The features for the actor network and those for the critic, each `[B, width]`. Often they are one tensor."""


@dataclasses.dataclass(kw_only=True)
class ActorCriticSettings(PolicySettings):
    """The `policy_kwargs` of PPO, A2C and TRPO."""

    refused: ClassVar[Mapping[str, str]] = dict.fromkeys(("max_seq_len", "use_sde"), "it is a setting of the algorithm")

    net_arch: NetArch = setting(
        None,
        net_arch_check("pi", "vf"),
        "The widths of the hidden layers: a list, or a dict of lists for the actor ('pi') and the critic ('vf').",
    )
    activation_fn: Activation = setting(nn.Tanh, check_factory, "The class of the hidden layers' activation.")
    ortho_init: bool = setting(True, checks.flag, "Start with orthogonal weights and zero biases.")
    share_features_extractor: bool = setting(True, checks.flag, "The actor and the critic share one encoder.")
    log_std_init: float = setting(0.0, checks.real(-math.inf), "The initial log standard deviation of Box actions.")
    full_std: bool = setting(
        True, checks.flag, "With use_sde: learn a deviation for each feature and action, not one for each feature."
    )
    use_expln: bool = setting(False, checks.flag, "With use_sde: deviations above 1 grow only logarithmically.")
    squash_output: bool = setting(False, checks.flag, "Keep Box actions within their limits by tanh, not by clipping.")
    lstm_hidden_size: int = setting(256, checks.whole(), "The number of units in each LSTM or GRU layer.")
    n_lstm_layers: int = setting(1, checks.whole(), "The number of LSTM or GRU layers.")
    shared_lstm: bool = setting(False, checks.flag, "The critic reads the actor's LSTM or GRU, and doesn't train it.")
    enable_critic_lstm: bool = setting(True, checks.flag, "The critic has an LSTM or GRU of its own.")
    lstm_kwargs: dict[str, Any] = setting(
        {}, check_lstm_kwargs, "The arguments `bias` and `dropout` of the LSTM or GRU."
    )


class SdeOptions(Protocol):
    """What an `ActorCritic` reads of its algorithm's settings if they have `use_sde=True`."""

    @property
    def sde_sample_freq(self) -> int:
        """The steps between draws of gSDE's noise, or -1 for one draw after each update."""


class ActorCritic(Policy):
    """An encoder, an optional memory, and then a dense actor network and a dense critic.

    It is also the base of a custom policy for PPO, A2C and TRPO: override `build_memory` and `remember`.

    Attributes:
        encoder: The module that turns the inputs into features.
        critic_encoder: The critic's own encoder, or None if it shares `encoder`.
        critic_only_encoder: The encoder of what only the critic sees, or None if there is no such thing. With one,
            acting doesn't run the critic and stores no "value", which the update then works out.
        actor: The layers from features to `[B, options + reals]`: all logits, and then all means.
        critic: The layers from features to the value, `[B, 1]`.
        log_std: The log standard deviation of each real action, which is the same in every state. Empty with gSDE.
        sde: The state-dependent noise (gSDE) that takes the place of `log_std`, or None.
        state_column: With an LSTM or GRU, the name of the column in which each row stores its recurrent state.
    """

    settings_class = ActorCriticSettings
    head_kind = acting.DISTRIBUTION
    _settings: ActorCriticSettings

    def __init__(self, plan: Blueprint[ActorCriticSettings, NormalizeOptions]) -> None:
        settings = plan.settings
        action = plan.spec.action
        use_sde = getattr(plan.algorithm, "use_sde", False)  # the settings of an off-policy algorithm lack it
        _check_action_settings(settings, action, use_sde)
        _check_memory_settings(settings, has_memory=plan.memory is not None)

        self._memory_kind = plan.memory
        if plan.memory is not None:
            self._declare_recurrent_state(plan.memory, settings)
        super().__init__(plan, _acting_columns(settings, action, stores_value=not critic_sees_more(plan)))
        self.action_head.squashed = settings.squash_output

        # Modules draw their first weights as they are made, so this order decides what a seed gives.
        self.encoder = self._make_encoder()
        self.critic_encoder = None if settings.share_features_extractor else self._make_encoder()
        n_features = self.build_memory(self.encoder.features_dim)
        self.critic_only_encoder = self._make_critic_only_encoder()
        n_critic_only = 0 if self.critic_only_encoder is None else self.critic_only_encoder.features_dim
        default_widths = [] if self._sees_one_image else [64, 64]
        actor_widths = [n_features, *settings.hidden_widths("pi", default_widths)]
        critic_widths = [n_features + n_critic_only, *settings.hidden_widths("vf", default_widths)]
        self.actor = dense_stack([*actor_widths, action.n_options + action.n_reals], settings.activation_fn)
        self.critic = dense_stack([*critic_widths, 1], settings.activation_fn)

        n_log_stds = 0 if use_sde else action.n_reals
        self.log_std = nn.Parameter(torch.full((n_log_stds,), settings.log_std_init))
        self.sde: StateDependentNoise | None = None
        if use_sde:
            self.sde = StateDependentNoise(
                n_latent=actor_widths[-1],
                n_reals=action.n_reals,
                log_std_init=settings.log_std_init,
                full_std=settings.full_std,
                use_expln=settings.use_expln,
                period=cast(SdeOptions, plan.algorithm).sde_sample_freq,
            )
        if settings.ortho_init:
            self._initialise_orthogonally()

    def forward(self, batch: PolicyBatch) -> tuple[Distribution, Tensor]:
        """The distribution of each row's action, and each row's value, `[B]`."""
        (actor_features, critic_features), _ = self._run_trunk(batch)
        outputs, log_std, _ = self._run_actor_network(actor_features)
        values = self._run_critic(critic_features, batch)
        return self._distribution(outputs, log_std, batch), values

    def __call__(self, batch: PolicyBatch) -> tuple[Distribution, Tensor]:
        """Run `forward`. In training the batch keeps the result, for a loss and its further terms to share."""
        result: tuple[Distribution, Tensor] = super().__call__(batch)
        if isinstance(batch, PolicyBatch) and torch.is_grad_enabled():
            batch.keep(self, result)
        return result

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs:
        (actor_features, critic_features), columns = self._run_trunk(batch)
        outputs, log_std, latent = self._run_actor_network(actor_features)
        if self.critic_only_encoder is None:
            columns = columns | {"value": self._run_critic(critic_features, batch).float()}
        noise = None
        if self.sde is not None and not greedy:
            noise = self.sde.sample(latent, batch)
        return Outputs(outputs, log_std, noise, columns)

    def action_distribution(self, batch: PolicyBatch) -> Distribution:
        """The distribution of each row's action, without running the critic."""
        (actor_features, _), _ = self._run_trunk(batch)
        outputs, log_std, _ = self._run_actor_network(actor_features)
        return self._distribution(outputs, log_std, batch)

    def state_values(self, batch: PolicyBatch) -> Tensor:
        """Each row's value, `[B]`, without running the actor network."""
        (_, critic_features), _ = self._run_trunk(batch)
        return self._run_critic(critic_features, batch)

    @property
    def n_features(self) -> int:
        """The width of what `features` returns."""
        return self.encoder.features_dim

    def features(self, batch: PolicyBatch) -> Tensor:
        """What the encoder makes of each row, `[B, n_features]`, for further networks to read."""
        features: Tensor = self.encoder(self.encoded_inputs(batch))
        return features

    def _run_trunk(self, batch: PolicyBatch) -> tuple[FeaturePair, dict[str, Tensor]]:
        """Take a batch through the inputs, the encoders and `remember`, and return what `remember` does."""
        encoded = self.inputs(batch)
        actor_features = self.encoder(encoded)
        critic_features = actor_features if self.critic_encoder is None else self.critic_encoder(encoded)
        return self.remember((actor_features, critic_features), batch)

    def _run_actor_network(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits and means; the log standard deviation, `[B or 1, reals]`; and the last hidden layer, for gSDE."""
        *hidden_layers, last_layer = self.actor
        latent = features
        for layer in hidden_layers:
            latent = layer(latent)
        log_std = self.log_std[None] if self.sde is None else self.sde(latent.detach())
        return last_layer(latent), log_std, latent

    def _distribution(self, outputs: Tensor, log_std: Tensor, batch: PolicyBatch) -> Distribution:
        return Distribution(self.space_spec.action, outputs, log_std, batch.get("mask"), self.action_head.squashed)

    def _run_critic(self, features: Tensor, batch: PolicyBatch) -> Tensor:
        """The values, `[B]`, from the trunk's features and from what only the critic sees of the batch."""
        if self.critic_only_encoder is not None:
            features = self.critic_only_encoder(features, self.inputs.for_critic(batch))
        values: Tensor = self.critic(features)[:, 0]
        return values

    def _initialise_orthogonally(self) -> None:
        """Give the dense and convolutional layers SB3's first weights. What `build_memory` made is left as it is."""
        # The actor network's small gain makes the first policy nearly uniform.
        last_layer_gains = {self.actor[-1]: 0.01, self.critic[-1]: 1.0}
        for part in (self.encoder, self.critic_encoder, self.critic_only_encoder, self.actor, self.critic):
            if part is None:
                continue
            for module in part.modules():
                if isinstance(module, nn.Linear | nn.Conv2d):
                    nn.init.orthogonal_(module.weight, gain=last_layer_gains.get(module, math.sqrt(2)))
                    if module.bias is not None:
                        nn.init.zeros_(module.bias)

    # The rest of the class is about memory. Without an LSTM or GRU, features pass through it unchanged.

    @property
    def has_recurrent_state(self) -> bool:
        """Whether the policy has the built-in LSTM or GRU, which is trained on runs of consecutive rows."""
        return self._memory_kind is not None

    def _declare_recurrent_state(self, kind: str, settings: ActorCriticSettings) -> None:
        """Have each row store the state after its step, and read the state that the row before it stored."""
        n_memories = 2 if settings.enable_critic_lstm else 1
        width = n_memories * state_width(kind, settings.lstm_hidden_size, settings.n_lstm_layers)
        self.state_column = f"state_{width}"  # so that policies with states of other widths can play in one game
        self.columns = {self.state_column: np.zeros(width, np.float32)}
        self.views = {f"last_{self.state_column}": View(self.state_column, -1)}

    def build_memory(self, n_features: int) -> int:
        """Make the modules that `remember` uses, and return the width of the features that it gives.

        Args:
            n_features: The width of the encoder's features, which `remember` is given.
        """
        kind = self._memory_kind
        if kind is None:
            return n_features
        settings = self._settings
        width = settings.lstm_hidden_size
        self.memory = Recurrent(kind, n_features, width, settings.n_lstm_layers, settings.lstm_kwargs)
        self.critic_memory: Recurrent | nn.Linear
        if settings.enable_critic_lstm:
            self.critic_memory = Recurrent(kind, n_features, width, settings.n_lstm_layers, settings.lstm_kwargs)
        elif not settings.shared_lstm:
            self.critic_memory = nn.Linear(n_features, width)
        return width

    def remember(self, features: FeaturePair, batch: PolicyBatch) -> tuple[FeaturePair, dict[str, Tensor]]:
        """Turn the encoder's features into those that the actor network and the critic take.

        Args:
            features: The actor network's features and the critic's, each `[B, n_features]`.
            batch: The rows' `"obs"`, their `"mask"` where there is one, and every view.

        Returns:
            The new pair of features, and a value for each of the declared `columns`. Training ignores those values.
        """
        if self._memory_kind is None:
            return features, {}

        memories = [self.memory]
        critic_memory = getattr(self, "critic_memory", None)
        if isinstance(critic_memory, Recurrent):
            memories.append(critic_memory)
        states = batch[f"last_{self.state_column}"].chunk(len(memories), dim=1)
        opens = getattr(batch, "opens", None)  # a plain dict lacks it

        if opens is None:  # in acting, each row is one step of a stream of its own
            steps = [memory.step(features[i], states[i]) for i, memory in enumerate(memories)]
            outputs, next_states = zip(*steps, strict=True)
            columns = {self.state_column: torch.cat(next_states, dim=1)}
        else:  # in training, the rows are runs of consecutive steps
            outputs = tuple(memory(features[i], states[i], opens) for i, memory in enumerate(memories))
            columns = {}

        actor_features = outputs[0]
        if len(outputs) == 2:
            critic_features = outputs[1]
        elif critic_memory is None:  # `shared_lstm`
            critic_features = actor_features.detach()
        else:  # a linear layer stands in for the critic's memory
            critic_features = critic_memory(features[1])
        return (actor_features, critic_features), columns


def _acting_columns(settings: ActorCriticSettings, action: ActionSpec, stores_value: bool) -> dict[str, Column]:
    """What each row stores beside its action, for the update to read."""
    columns = {"value": Column.flat("f4"), "log_prob": Column.flat("f4")}
    if not stores_value:
        del columns["value"]
    has_integer_box = any(leaf.dtype.kind != "f" and not leaf.categories() for leaf in action.tree.leaves)
    if settings.squash_output or has_integer_box:  # a squashed or rounded action doesn't tell which number was drawn
        columns["draw"] = Column.flat("f4", (action.n_reals,))
    return columns


def _check_action_settings(settings: ActorCriticSettings, action: ActionSpec, use_sde: bool) -> None:
    """Refuse settings of the distribution that don't suit the action space, or that would have no effect."""
    for name, is_set in (("use_sde", use_sde), ("squash_output", settings.squash_output)):
        if is_set and not action.n_reals:
            raise ConfigError(f"{name} is for Box actions, and {action.space} has none. Leave it out.")
    if settings.squash_output and not action.has_finite_limits:
        raise ConfigError(f"squash_output needs finite bounds, and {action.space} lacks some. Leave it out.")
    if not use_sde:
        settings.require_defaults(("full_std", "use_expln"), "use_sde=True")
    if settings.log_std_init and not action.n_reals:
        warnings.warn(f"log_std_init has no effect, since {action.space} has no Box actions.", stacklevel=2)


def _check_memory_settings(settings: ActorCriticSettings, has_memory: bool) -> None:
    """Refuse settings of the LSTM or GRU that contradict each other, or that would have no effect."""
    if not has_memory:
        names = ("lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm", "lstm_kwargs")
        settings.require_defaults(names, "a policy with memory, such as 'MlpLstmPolicy'")
    if settings.shared_lstm and (settings.enable_critic_lstm or not settings.share_features_extractor):
        raise ConfigError("shared_lstm=True needs enable_critic_lstm=False and share_features_extractor=True.")
