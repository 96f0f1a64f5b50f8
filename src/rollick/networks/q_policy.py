"""The policy of DQN and Rainbow: a value, or a distribution of values, for every option."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rollick.kernels import acting
from rollick.kernels.noise import mix
from rollick.networks.batches import PolicyBatch, StreamNoise
from rollick.networks.encoders import dense_stack
from rollick.networks.policy import Blueprint, Outputs, Policy, PolicySettings
from rollick.networks.targets import Target

LayerNoise = Callable[[int, int], Tensor] | None
"""Gives a noisy layer, by its index, that many standard normal numbers for each row. None turns noise off."""


class NoisyLinear(nn.Linear):
    """A layer with learnt, factorised Gaussian noise on its weights (Fortunato et al., 2018), drawn for each row."""

    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_std = nn.Parameter(torch.full((outputs, inputs), std / math.sqrt(inputs)))
        self.bias_std = nn.Parameter(torch.full((outputs,), std / math.sqrt(inputs)))

    def noise(self, x: Tensor, normal: Tensor) -> Tensor:
        before, after = (normal.sign() * normal.abs().sqrt()).tensor_split([self.in_features], dim=1)
        return nn.functional.linear(x * before, self.weight_std, self.bias_std) * after


class QNetwork(nn.Module):
    def __init__(self, encoder: nn.Module, layers: nn.Sequential, n_options: int, n_atoms: int) -> None:
        super().__init__()
        self.encoder, self.layers, self.n_options, self.n_atoms = encoder, layers, n_options, n_atoms

    def forward(self, encoded: list[Tensor], mask: Tensor | None, noise: LayerNoise) -> Tensor:
        """`[B, options, atoms]`: each option's value, or the logits of its distribution."""
        x = self.encoder(encoded)
        for index, layer in enumerate(self.layers):
            if isinstance(layer, NoisyLinear) and noise is not None:
                x = layer(x) + layer.noise(x, noise(index, layer.in_features + layer.out_features).to(x))
            else:
                x = layer(x)
        outputs: Tensor = x.float().unflatten(1, (-1, self.n_atoms))
        if outputs.shape[1] == self.n_options:
            return outputs
        advantage, value = outputs[:, :-1], outputs[:, -1:]  # dueling (Wang et al., 2016)
        if mask is None:
            return value + advantage - advantage.mean(1, keepdim=True)
        return value + advantage - (advantage * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None]


class QPolicy(Policy):
    settings_class = PolicySettings
    head_kind = acting.VALUES_OF_OPTIONS
    support: Tensor

    def __init__(self, plan: Blueprint) -> None:
        super().__init__(plan, {})
        s, n_options, encoder = plan.algorithm, plan.spec.action.n_options, self._make_encoder()
        sizes = [encoder.features_dim, *self._settings.widths("", [] if self._sees_one_image else [64, 64])]
        linear: Any = functools.partial(NoisyLinear, std=s.noisy_std) if s.noisy else nn.Linear
        layers = dense_stack([*sizes, (n_options + s.dueling) * s.n_atoms], self._settings.activation_fn, linear)
        self.q_net = QNetwork(encoder, layers, n_options, s.n_atoms)
        self.q_net_target = Target(self.q_net, self.inputs)
        if s.n_atoms > 1:
            low, high = s.value_range(self.inputs.features.has_images)
            self.register_buffer("support", torch.linspace(low, high, s.n_atoms))

    def expected_values(self, outputs: Tensor) -> Tensor:
        """The options' values, `[B, options]`, from a `QNetwork`'s outputs."""
        return outputs[..., 0] if outputs.shape[2] == 1 else outputs.softmax(2) @ self.support

    def network_outputs(self, batch: PolicyBatch, target: bool) -> Tensor:
        """A `QNetwork`'s, in training. Noisy layers draw anew at every call."""

        def noise(layer: int, n: int) -> Tensor:
            return torch.randn(len(batch.rows), n, device=batch.device)

        network = self.q_net_target.net if target else self.q_net
        return network(self.encoded_inputs(batch), batch.get("mask"), noise)  # type: ignore[no-any-return]

    def q_values(self, batch: PolicyBatch, target: bool = False) -> Tensor:
        """The value of every option, legal or not, `[B, options]`: by the online network, or by the target."""
        return self.expected_values(self.network_outputs(batch, target))

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs:
        def noise(layer: int, n: int) -> Tensor:
            return batch.rows.normal(n, StreamNoise(mix(0, layer)))

        return Outputs(
            self.expected_values(self.q_net(self.inputs(batch), batch.get("mask"), None if greedy else noise))
        )
