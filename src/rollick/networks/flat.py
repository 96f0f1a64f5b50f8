"""One flat array that a policy's parameters are views of, so that kernels and torch work on the same numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from rollick.errors import ConfigError
from rollick.kernels import dense
from rollick.kernels.memory import aligned
from rollick.spaces.tree import Array

ACTIVATIONS: dict[Any, int] = {nn.Tanh: dense.TANH, nn.ReLU: dense.RELU}
Part = nn.Sequential | nn.RNNBase | nn.Parameter


class FlatWeights:
    """
    Attributes:
        weights: `[2, size]`, as `kernels.dense` describes.
        places: Each parameter, with its first place in a row of `weights`.
        towers: The `layers` of each stack of dense or recurrent layers.
        spans: Each part's first place, and the first after it.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self.places: list[tuple[nn.Parameter, int]] = []
        self.towers: list[Array] = []
        self.spans: list[tuple[int, int]] = []
        self._size = 0
        for part in parts:
            first = self._size
            if isinstance(part, nn.Parameter):
                self._place(part)
            else:
                self.towers.append(self._place_layers(part))
            self.spans.append((first, self._size))
        self.weights = aligned(2, self._size)
        self._all_layers = np.concatenate(self.towers)
        self.sync()

    def _place(self, parameter: Any) -> int:
        first = self._size
        self.places.append((parameter, first))
        self._size += parameter.numel() + -parameter.numel() % 16  # each starts on a cache line
        return first

    def _place_layer(self, weight: Any, bias: Any) -> list[int]:
        return [weight.shape[1], weight.shape[0], self._place(weight), self._place(bias), dense.LINEAR]

    def _place_layers(self, stack: nn.Sequential | nn.RNNBase) -> Array:
        if isinstance(stack, nn.RNNBase):  # each layer has two weights, and then their two biases
            return np.array([self._place_layer(*own[i::2]) for own in stack.all_weights for i in (0, 1)], np.int64)
        layers = []
        for module in stack:
            if isinstance(module, nn.Linear):
                layers.append(self._place_layer(module.weight, module.bias))
            else:
                layers[-1][-1] = ACTIVATIONS[type(module)]
        return np.array(layers, np.int64)

    def sync(self) -> None:
        """Take in whatever was done to the parameters from outside: edits, new data, or a copy of the policy."""
        base = self.weights.ctypes.data
        for parameter, first in self.places:
            if parameter.data_ptr() != base + 4 * first and parameter.numel():
                if parameter.device.type != "cpu" or parameter.dtype != torch.float32:
                    raise ConfigError(
                        f"The policy's weights are now {parameter.dtype} on {parameter.device}, but the fused engine "
                        "needs float32 on the CPU. Make the model with device=... or engine='torch'."
                    )
                window = torch.from_numpy(self.weights[0, first : first + parameter.numel()]).view(parameter.shape)
                parameter.data = window.copy_(parameter.detach())
        dense.mirror(self.weights, self._all_layers)
