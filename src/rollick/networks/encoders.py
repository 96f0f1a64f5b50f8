"""Encoders turn a policy's inputs into one vector of features per row."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollick import checks
from rollick.errors import ConfigError
from rollick.networks.inputs import Inputs, input_space

_SMALLEST_NATURE_IMAGE = 36


def dense_stack(sizes: Sequence[int], activation: Callable[[], nn.Module], linear: Any = nn.Linear) -> nn.Sequential:
    """A linear layer from each size to the next, with the activation between them."""
    layers = [layer for a, b in itertools.pairwise(sizes) for layer in (linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def convolutions(shape: Any, features: int) -> nn.Sequential:
    """The network of Mnih et al. (2015). For an image too small for that, such as a board, two 3x3 layers."""
    if min(shape[1:]) >= _SMALLEST_NATURE_IMAGE:
        filters = [nn.Conv2d(shape[0], 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
    else:
        filters = [nn.Conv2d(shape[0], 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1)]
    body = nn.Sequential(*(layer for conv in filters for layer in (conv, nn.ReLU(inplace=True))), nn.Flatten())
    with torch.no_grad():
        flat = body(torch.zeros(1, *shape)).shape[1]
    return body.extend([nn.Linear(flat, features), nn.ReLU()])


class Encoder(nn.Module):
    """A convolutional network for each image, with all else passed through beside them."""

    def __init__(self, inputs: Inputs, options: dict[str, Any]) -> None:
        super().__init__()
        fields = inputs.features.fields
        # SB3's names: `features_dim` for a lone image, and `cnn_output_dim` for those among other inputs.
        name, default = ("features_dim", 512) if len(fields) == 1 else ("cnn_output_dim", 256)
        if unknown := set(options) - ({name} if inputs.features.has_images else set()):
            takes = f"takes only {name!r}" if inputs.features.has_images else "has no image, and so takes none"
            raise ConfigError(f"features_extractor_kwargs has {sorted(unknown)}, but the built-in encoder {takes}.")
        size = checks.whole()(name, options.get(name, default))
        self.features_dim: int = sum(size if field.is_image else field.width for field in fields)
        parts = [convolutions(input_space(f).shape, size) if f.is_image else nn.Identity() for f in fields]
        self.parts = nn.ModuleList(parts)
        self._passes = not inputs.features.has_images

    def forward(self, encoded: list[Tensor]) -> Tensor:
        if not self._passes:
            encoded = [part(x) for part, x in zip(self.parts, encoded, strict=True)]
        return encoded[0] if len(encoded) == 1 else torch.cat(encoded, dim=1)


class UserEncoder(nn.Module):
    """A features extractor in SB3's convention: made from a space, and with a `features_dim`."""

    def __init__(self, inputs: Inputs, kind: Callable[..., nn.Module], options: dict[str, Any]) -> None:
        super().__init__()
        self.extractor = kind(inputs.space, **options)
        self._nested = inputs.nested
        size = getattr(self.extractor, "features_dim", None)
        self.features_dim: int = checks.whole()(f"{type(self.extractor).__name__}.features_dim", size)

    def forward(self, encoded: list[Tensor]) -> Tensor:
        features: Tensor = self.extractor(self._nested(encoded))
        if features.shape != (len(encoded[0]), self.features_dim):
            raise ConfigError(
                f"{type(self.extractor).__name__} returned the shape {tuple(features.shape)} for {len(encoded[0])} "
                f"rows, but its features_dim is {self.features_dim}."
            )
        return features
