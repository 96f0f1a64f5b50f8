"""The policy of PQN: a value for every option, from one network that has no target."""

import dataclasses
import math

import numpy as np
from torch import Tensor, nn

from rollick import checks
from rollick.experience.layout import Column
from rollick.experience.views import View
from rollick.kernels import acting
from rollick.networks.batches import PolicyBatch
from rollick.networks.blueprint import Blueprint, NormalizeOptions, PolicySettings
from rollick.networks.encoders import Encoder
from rollick.networks.policy import Policy
from rollick.networks.recurrent import Recurrent, state_width
from rollick.networks.torch_actor import Outputs
from rollick.settings import setting


@dataclasses.dataclass(kw_only=True)
class OnlineQSettings(PolicySettings):
    """The `policy_kwargs` of PQN."""

    layer_norm: bool = setting(True, checks.flag, "Normalise each hidden layer's outputs before the activation.")
    lstm_hidden_size: int = setting(256, checks.whole(), "The number of units in each LSTM or GRU layer.")
    n_lstm_layers: int = setting(1, checks.whole(), "The number of LSTM or GRU layers.")


class OnlineQPolicy(Policy):
    """An encoder, an optional memory, and dense layers with LayerNorm. It takes the legal option of the highest value.

    Attributes:
        encoder: The module that turns the inputs into features.
        memory: The LSTM or GRU, or None.
        q_net: The layers from features to each option's value, `[B, options]`.
        state_column: With memory, the name of the column in which each row stores its recurrent state.
    """

    settings_class = OnlineQSettings
    head_kind = acting.VALUES_OF_OPTIONS
    has_distribution = False

    def __init__(self, plan: Blueprint[OnlineQSettings, NormalizeOptions]) -> None:
        settings = plan.settings
        if plan.memory is None:
            names = ("lstm_hidden_size", "n_lstm_layers")
            settings.require_defaults(names, "a policy with memory, such as 'MlpLstmPolicy'")
        else:
            n_floats = state_width(plan.memory, settings.lstm_hidden_size, settings.n_lstm_layers)
            self.state_column = f"state_{n_floats}"
            self.columns = {self.state_column: np.zeros(n_floats, np.float32)}
            self.views = {f"last_{self.state_column}": View(self.state_column, -1)}
        super().__init__(plan, own_columns={"value": Column.flat("f4")})

        self.encoder = self._make_encoder()
        if settings.layer_norm and isinstance(self.encoder, Encoder):
            _normalise_convolutions(self.encoder)
        width = self.encoder.features_dim
        self.memory: Recurrent | None = None
        if plan.memory is not None:
            self.memory = Recurrent(plan.memory, width, settings.lstm_hidden_size, settings.n_lstm_layers, {})
            width = settings.lstm_hidden_size

        self.q_net = nn.Sequential()
        for hidden_width in settings.hidden_widths("qf", default=[] if self._sees_one_image else [256, 256]):
            self.q_net.append(nn.Linear(width, hidden_width))
            if settings.layer_norm:
                self.q_net.append(nn.LayerNorm(hidden_width))
            self.q_net.append(settings.activation_fn())
            width = hidden_width
        self.q_net.append(nn.Linear(width, plan.spec.action.n_options))

    @property
    def has_recurrent_state(self) -> bool:
        """Whether the policy has an LSTM or GRU, which is trained on runs of consecutive rows."""
        return self.memory is not None

    def q_values(self, batch: PolicyBatch) -> Tensor:
        """The value of every option, legal or not, `[B, options]`."""
        values, _ = self._run(batch)
        return values

    def state_values(self, batch: PolicyBatch) -> Tensor:
        """The value of each row's best legal option, `[B]`."""
        return _best_value(self.q_values(batch), batch.get("mask"))

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs:
        values, columns = self._run(batch)
        return Outputs(values, columns=columns | {"value": _best_value(values, batch.get("mask"))})

    def _run(self, batch: PolicyBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """The options' values, and in acting the recurrent state to store, if there is one."""
        features = self.encoder(self.inputs(batch))
        columns = {}
        if self.memory is not None:
            state = batch[f"last_{self.state_column}"]
            if batch.opens is None:  # in acting, each row is one step of a stream of its own
                features, columns[self.state_column] = self.memory.step(features, state)
            else:
                features = self.memory(features, state, batch.opens)
        return self.q_net(features).float(), columns


def _normalise_convolutions(encoder: Encoder) -> None:
    """Put a LayerNorm after each layer of the networks for images. One group of channels is a LayerNorm too."""
    for part in encoder.parts:
        if isinstance(part, nn.Sequential):
            for index, layer in reversed(list(enumerate(part))):
                if isinstance(layer, nn.Conv2d):
                    part.insert(index + 1, nn.GroupNorm(1, layer.out_channels))
                elif isinstance(layer, nn.Linear):
                    part.insert(index + 1, nn.LayerNorm(layer.out_features))


def _best_value(values: Tensor, mask: Tensor | None) -> Tensor:
    """The highest of `values` `[B, options]` that `mask` allows, `[B]`. A final state with no legal option has all."""
    if mask is not None:
        values = values.masked_fill(~mask & mask.any(1, keepdim=True), -math.inf)
    return values.amax(1)
