"""Encoders turn a policy's inputs into one vector of features per row."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.features import Features
from rollick.networks.inputs import Inputs, image_shape

_SMALLEST_NATURE_IMAGE = 36
"""The least height and width, in pixels, that the convolutions of Mnih et al. (2015) fit."""

LayerOfWidth = Callable[[int], nn.Module]
"""Makes a layer that keeps the width which it is given, as `nn.LayerNorm` does."""


def dense_stack(
    widths: Sequence[int],
    activation: Callable[[], nn.Module],
    make_linear: Callable[[int, int], nn.Module] = nn.Linear,
    before_linear: Sequence[LayerOfWidth] = (),
    before_activation: Sequence[LayerOfWidth] = (),
) -> nn.Sequential:
    """A linear layer from each width to the next, with the activation between them and none after the last.

    Further layers, such as normalisations, may come before each linear layer and before each activation.
    """
    layers: list[nn.Module] = []
    for n_inputs, n_outputs in itertools.pairwise(widths):
        layers += [make(n_inputs) for make in before_linear]
        layers.append(make_linear(n_inputs, n_outputs))
        layers += [make(n_outputs) for make in before_activation]
        layers.append(activation())
    return nn.Sequential(*layers[: -1 - len(before_activation)])


def convolutions(shape: tuple[int, int, int], n_features: int) -> nn.Sequential:
    """A network from images of the shape `(channels, height, width)` to `n_features` numbers.

    It is that of Mnih et al. (2015). For an image too small for that, such as a board, it has two 3x3 layers.
    """
    channels, height, width = shape
    if min(height, width) >= _SMALLEST_NATURE_IMAGE:
        layers = [
            nn.Conv2d(channels, 32, kernel_size=8, stride=4),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.Conv2d(64, 64, kernel_size=3),
        ]
    else:
        layers = [
            nn.Conv2d(channels, 32, kernel_size=3, padding=1),
            nn.Conv2d(32, 32, kernel_size=3, padding=1),
        ]
    network = nn.Sequential()
    for layer in layers:
        network.extend([layer, nn.ReLU(inplace=True)])
    network.append(nn.Flatten())
    with torch.no_grad():
        n_flattened = network(torch.zeros(1, *shape)).shape[1]
    return network.extend([nn.Linear(n_flattened, n_features), nn.ReLU()])


class Encoder(nn.Module):
    """The built-in encoder: a convolutional network for each image, with all else passed through beside them.

    Args:
        inputs: The module whose results the encoder takes.
        options: The setting `features_extractor_kwargs`.

    Attributes:
        features_dim: The width of the features.
        parts: A module for each field of the input.
    """

    def __init__(self, inputs: Inputs, options: dict[str, Any]) -> None:
        super().__init__()
        n_image_features = _features_per_image(inputs.features, options)
        self.features_dim = 0
        self.parts = nn.ModuleList()
        for field in inputs.features.fields:
            if field.is_image:
                self.parts.append(convolutions(image_shape(field), n_image_features))
                self.features_dim += n_image_features
            else:
                self.parts.append(nn.Identity())
                self.features_dim += field.width
        self._has_images = inputs.features.has_images

    def forward(self, encoded: list[Tensor]) -> Tensor:
        """The features, `[B, features_dim]`, of what `Inputs` returned."""
        if self._has_images:
            encoded = [part(x) for part, x in zip(self.parts, encoded, strict=True)]
        return encoded[0] if len(encoded) == 1 else torch.cat(encoded, dim=1)


def _features_per_image(features: Features, options: dict[str, Any]) -> int:
    """Check the built-in encoder's `features_extractor_kwargs`, and return the width that they give an image."""
    # SB3 has one name and default for a lone image, and another for images among other inputs.
    if len(features.fields) == 1:
        name = "features_dim"
        default = 512
    else:
        name = "cnn_output_dim"
        default = 256
    known = {name} if features.has_images else set()
    if unknown := set(options) - known:
        takes = f"takes only {name!r}" if features.has_images else "has no image, and so takes none"
        raise ConfigError(f"features_extractor_kwargs has {sorted(unknown)}, but the built-in encoder {takes}.")
    width: int = checks.whole()(name, options.get(name, default))
    return width


class UserEncoder(nn.Module):
    """Wraps a features extractor in SB3's convention: a module that is made from a space, and has a `features_dim`.

    Args:
        inputs: The module whose results the encoder takes.
        extractor_class: The setting `features_extractor_class`.
        options: The setting `features_extractor_kwargs`.
    """

    def __init__(self, inputs: Inputs, extractor_class: Callable[..., nn.Module], options: dict[str, Any]) -> None:
        super().__init__()
        self.extractor = extractor_class(inputs.space, **options)
        self._nested = inputs.nested
        claimed_width = getattr(self.extractor, "features_dim", None)
        self.features_dim: int = checks.whole()(f"{type(self.extractor).__name__}.features_dim", claimed_width)

    def forward(self, encoded: list[Tensor]) -> Tensor:
        """The features, `[B, features_dim]`, of what `Inputs` returned."""
        features: Tensor = self.extractor(self._nested(encoded))
        n_rows = len(encoded[0])
        if features.shape != (n_rows, self.features_dim):
            raise ConfigError(
                f"{type(self.extractor).__name__} returned the shape {tuple(features.shape)} for {n_rows} "
                f"rows, but its features_dim is {self.features_dim}."
            )
        return features
