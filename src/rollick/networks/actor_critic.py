"""The policy of PPO, A2C and TRPO: encoder, memory, and then a dense actor and a dense critic."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.layout import Column
from rollick.experience.views import View
from rollick.kernels import acting
from rollick.networks.batches import PolicyBatch
from rollick.networks.distributions import Distribution, StateDependentNoise
from rollick.networks.encoders import dense_stack
from rollick.networks.policy import Blueprint, Outputs, Policy, PolicySettings, architecture, factory
from rollick.networks.recurrent import Recurrent, state_width
from rollick.settings import setting

Pair = tuple[Tensor, Tensor]
"""What enters the actor, and what enters the critic."""


@dataclasses.dataclass(kw_only=True)
class ActorCriticSettings(PolicySettings):
    refused: ClassVar[Mapping[str, str]] = dict.fromkeys(("max_seq_len", "use_sde"), "it is a setting of the algorithm")

    net_arch: Any = setting(None, architecture("pi", "vf"), "Hidden widths, or a dict of them for 'pi' and 'vf'.")
    activation_fn: Any = setting(nn.Tanh, factory, "The class of the hidden layers' activation.")
    ortho_init: bool = setting(True, checks.flag, "Initialise orthogonally.")
    share_features_extractor: bool = setting(True, checks.flag, "One encoder serves actor and critic.")
    log_std_init: float = setting(0.0, checks.real(-math.inf), "The first log deviation of real actions.")
    full_std: bool = setting(True, checks.flag, "gSDE has a deviation for every feature and action.")
    use_expln: bool = setting(False, checks.flag, "gSDE's deviations grow logarithmically above 1.")
    squash_output: bool = setting(False, checks.flag, "Bring real actions within their bounds by tanh.")
    lstm_hidden_size: int = setting(256, checks.whole(), "The width of an LSTM or GRU.")
    n_lstm_layers: int = setting(1, checks.whole(), "Its layers.")
    shared_lstm: bool = setting(False, checks.flag, "The critic reads the actor's memory, and doesn't train it.")
    enable_critic_lstm: bool = setting(True, checks.flag, "The critic has a memory of its own.")
    lstm_kwargs: dict[str, Any] = setting({}, checks.mapping, "`bias` and `dropout` of the LSTM or GRU.")


class ActorCritic(Policy):
    """The base of a custom policy for PPO, A2C and TRPO: override `build_memory` and `remember`."""

    settings_class = ActorCriticSettings
    head_kind = acting.DISTRIBUTION

    def __init__(self, plan: Blueprint) -> None:
        settings, action, use_sde = plan.settings, plan.spec.action, getattr(plan.algorithm, "use_sde", False)
        _check(plan)
        columns = {"value": Column.flat("f4"), "log_prob": Column.flat("f4")}
        whole = any(leaf.dtype.kind != "f" and not leaf.categories() for leaf in action.tree.leaves)
        if settings.squash_output or whole:  # the action no longer tells which number was drawn
            columns["draw"] = Column.flat("f4", (action.n_reals,))
        self._recurrent = plan.memory
        if plan.memory:
            width = state_width(plan.memory, settings.lstm_hidden_size, settings.n_lstm_layers)
            width *= 2 if settings.enable_critic_lstm else 1
            self.state_column = f"state_{width}"  # so that policies with states of other widths can play in one game
            self.columns = {self.state_column: np.zeros(width, np.float32)}
            self.views = {f"last_{self.state_column}": View(self.state_column, -1)}
        super().__init__(plan, columns)
        self.action_head.squashed = settings.squash_output

        self.encoder = self._make_encoder()
        self.critic_encoder = None if settings.share_features_extractor else self._make_encoder()
        width = self.build_memory(self.encoder.features_dim)
        pi, vf = ([width, *settings.widths(t, [] if self._sees_one_image else [64, 64])] for t in ("pi", "vf"))
        self.actor = dense_stack([*pi, action.n_options + action.n_reals], settings.activation_fn)
        self.critic = dense_stack([*vf, 1], settings.activation_fn)
        self.log_std = nn.Parameter(torch.full((0 if use_sde else action.n_reals,), settings.log_std_init))
        self.sde = None
        if use_sde:
            spread = (settings.log_std_init, settings.full_std, settings.use_expln, plan.algorithm.sde_sample_freq)
            self.sde = StateDependentNoise(pi[-1], action.n_reals, *spread)
        if settings.ortho_init:
            self._initialise_orthogonally()

    def _initialise_orthogonally(self) -> None:
        gains = {self.actor[-1]: 0.01, self.critic[-1]: 1.0}
        for part in (self.encoder, self.critic_encoder, self.actor, self.critic):
            for module in () if part is None else part.modules():
                if isinstance(module, nn.Linear | nn.Conv2d):
                    nn.init.orthogonal_(module.weight, gains.get(module, math.sqrt(2)))
                    if module.bias is not None:
                        nn.init.zeros_(module.bias)

    def build_memory(self, n_features: int) -> int:
        """Make the modules that `remember` uses, and return the width of the features that it gives."""
        if self._recurrent is None:
            return n_features
        s = self._settings
        shape = (self._recurrent, n_features, s.lstm_hidden_size, s.n_lstm_layers, s.lstm_kwargs)
        self.memory = Recurrent(*shape)
        if not s.shared_lstm:
            self.critic_memory = Recurrent(*shape) if s.enable_critic_lstm else nn.Linear(*shape[1:3])
        return int(s.lstm_hidden_size)

    def remember(self, features: Pair, batch: PolicyBatch) -> tuple[Pair, dict[str, Tensor]]:
        """Turn the encoder's features into those of the heads, and give the declared columns' values.

        `batch` holds `"obs"`, `"mask"` and every view. In training the columns are not used.
        """
        if self._recurrent is None:
            return features, {}
        critic = getattr(self, "critic_memory", None)
        memories = [self.memory, critic] if isinstance(critic, Recurrent) else [self.memory]
        jobs = zip(memories, features, batch[f"last_{self.state_column}"].chunk(len(memories), dim=1), strict=False)
        if getattr(batch, "opens", None) is None:
            outputs, states = zip(*(memory.step(x, state) for memory, x, state in jobs), strict=True)
            columns = {self.state_column: torch.cat(states, dim=1)}
        else:
            outputs, columns = tuple(memory(x, state, batch.opens) for memory, x, state in jobs), {}
        if len(outputs) == 2:
            return (outputs[0], outputs[1]), columns
        return (outputs[0], outputs[0].detach() if critic is None else critic(features[1])), columns

    @property
    def n_features(self) -> int:
        """The width of what `features` returns."""
        return self.encoder.features_dim

    def features(self, batch: PolicyBatch) -> Tensor:
        """What the encoder makes of each row, `[B, n_features]`, for further networks to read."""
        return self.encoder(self.encoded_inputs(batch))  # type: ignore[no-any-return]

    def _trunk(self, batch: PolicyBatch) -> tuple[Pair, dict[str, Tensor]]:
        encoded = self.inputs(batch)
        features = self.encoder(encoded)
        return self.remember(
            (features, features if self.critic_encoder is None else self.critic_encoder(encoded)), batch
        )

    def state_values(self, batch: PolicyBatch) -> Tensor:
        return self.critic(self._trunk(batch)[0][1])[:, 0]  # type: ignore[no-any-return]

    def _heads(self, batch: PolicyBatch) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Tensor]]:
        (latent, features), columns = self._trunk(batch)
        *hidden, last = self.actor
        for layer in hidden:
            latent = layer(latent)
        log_std = self.log_std[None] if self.sde is None else self.sde(latent.detach())
        return last(latent), log_std, self.critic(features)[:, 0], latent, columns

    def forward(self, batch: PolicyBatch) -> tuple[Distribution, Tensor]:
        """The distribution of each row's action, and each row's value."""
        outputs, log_std, values, _, _ = self._heads(batch)
        return Distribution(
            self.space_spec.action, outputs, log_std, batch.get("mask"), self.action_head.squashed
        ), values

    def __call__(self, batch: PolicyBatch) -> tuple[Distribution, Tensor]:
        outputs: tuple[Distribution, Tensor] = super().__call__(batch)
        if isinstance(batch, PolicyBatch) and torch.is_grad_enabled():  # for a loss and its further terms to share
            batch.keep(self, outputs)
        return outputs

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs:
        outputs, log_std, values, latent, columns = self._heads(batch)
        noise = None if self.sde is None or greedy else self.sde.sample(latent, batch)
        return Outputs(outputs, log_std, noise, columns | {"value": values.float()})

    @property
    def has_recurrent_state(self) -> bool:
        return self._recurrent is not None


def _check(plan: Blueprint) -> None:
    settings, action, use_sde = plan.settings, plan.spec.action, getattr(plan.algorithm, "use_sde", False)
    for name, wanted in (("use_sde", use_sde), ("squash_output", settings.squash_output)):
        if wanted and not action.n_reals:
            raise ConfigError(f"{name} is for Box actions, and {action.space} has none. Leave it out.")
    if settings.squash_output and not action.bounded:
        raise ConfigError(f"squash_output needs finite bounds, and {action.space} lacks some. Leave it out.")
    if not use_sde:
        settings.require_defaults(("full_std", "use_expln"), "use_sde=True")
    if plan.memory is None:
        names = ("lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm", "lstm_kwargs")
        settings.require_defaults(names, "a policy with memory, such as 'MlpLstmPolicy'")
    if unknown := set(settings.lstm_kwargs) - {"bias", "dropout"}:
        raise ConfigError(f"lstm_kwargs has {sorted(unknown)}, but only 'bias' and 'dropout' can be honoured.")
    checks.share("lstm_kwargs['dropout']", settings.lstm_kwargs.get("dropout", 0))
    checks.flag("lstm_kwargs['bias']", settings.lstm_kwargs.get("bias", True))
    if settings.log_std_init and not action.n_reals:
        warnings.warn(f"log_std_init has no effect, since {action.space} has no Box actions.", stacklevel=2)
    if settings.shared_lstm and (settings.enable_critic_lstm or not settings.share_features_extractor):
        raise ConfigError("shared_lstm=True needs enable_critic_lstm=False and share_features_extractor=True.")
