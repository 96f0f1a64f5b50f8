"""The encoder of what only a critic sees: the `critic_only_keys` of the observation, and a game's central state.

Its features join the critic's others after the encoder and the memory. So acting never needs them, and a critic with
memory values the agent's own history together with the present state.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rollick.experience.features import InputField
from rollick.networks.encoders import convolutions
from rollick.networks.inputs import image_shape

_FEATURES_PER_IMAGE = 256


class CriticOnlyEncoder(nn.Module):
    """A convolutional network for each image among these fields, with all else passed through beside them.

    Attributes:
        features_dim: The width of the features.
        parts: A module for each field.
    """

    def __init__(self, fields: Sequence[InputField]) -> None:
        super().__init__()
        self.features_dim = sum(_FEATURES_PER_IMAGE if field.is_image else field.width for field in fields)
        self.parts = nn.ModuleList(
            convolutions(image_shape(field), _FEATURES_PER_IMAGE) if field.is_image else nn.Identity()
            for field in fields
        )

    def forward(self, features: Tensor, encoded: list[Tensor]) -> Tensor:
        """The critic's other `features` `[B, n]`, followed by those of what `Inputs.for_critic` returned."""
        own_features = [part(x) for part, x in zip(self.parts, encoded, strict=True)]
        return torch.cat([features, *own_features], dim=1)
