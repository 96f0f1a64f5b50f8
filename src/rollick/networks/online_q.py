"""The policy of PQN: a value for every option, from one network that has no target."""

import dataclasses
import math

from torch import Tensor, nn

from rollick.experience.layout import Column
from rollick.kernels import acting
from rollick.networks.batches import PolicyBatch
from rollick.networks.blueprint import Blueprint, NormalizeOptions
from rollick.networks.encoders import Encoder, dense_stack
from rollick.networks.memory import RememberingPolicy
from rollick.networks.q_policy import QPolicySettings
from rollick.networks.torch_actor import Outputs


@dataclasses.dataclass(kw_only=True)
class OnlineQSettings(QPolicySettings):
    """The `policy_kwargs` of PQN."""

    layer_norm: bool = QPolicySettings.with_default("layer_norm", True)


class OnlineQPolicy(RememberingPolicy):
    """An encoder and dense layers, with LayerNorm throughout. It takes the legal option with the highest value.

    Attributes:
        encoder: The module that turns the inputs into features, with any LSTM or GRU.
        q_net: The layers from features to each option's value, `[B, options]`.
    """

    settings_class = OnlineQSettings
    head_kind = acting.VALUES_OF_OPTIONS
    has_distribution = False

    def __init__(self, plan: Blueprint[OnlineQSettings, NormalizeOptions]) -> None:
        super().__init__(plan, own_columns={"value": Column.flat("f4")}, n_encoders=1)
        settings = plan.settings
        self.encoder = self.make_encoder(index=0)
        if settings.layer_norm:
            for encoder in [module for module in self.encoder.modules() if isinstance(module, Encoder)]:
                _normalise_convolutions(encoder)

        hidden_widths = settings.hidden_widths("qf", default=[] if self._sees_one_image else [256, 256])
        widths = [self.encoder.features_dim, *hidden_widths, plan.spec.action.n_options]
        norms = [nn.LayerNorm] if settings.layer_norm else []
        self.q_net = dense_stack(widths, settings.activation_fn, before_activation=norms)

    def q_values(self, batch: PolicyBatch) -> Tensor:
        """The value of every option, legal or not, `[B, options]`."""
        values: Tensor = self.q_net(self.encoder(self.encoded_inputs(batch))).float()
        return values

    def state_values(self, batch: PolicyBatch) -> Tensor:
        """The value of each row's best legal option, `[B]`."""
        return _best_value(self.q_values(batch), batch.get("mask"))

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs:
        encoded = self.acting_inputs(batch)
        values = self.q_net(self.encoder(encoded)).float()
        columns = {"value": _best_value(values, batch.get("mask"))}
        return Outputs(values, columns=columns | self.state_after(encoded, self.encoder))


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
