"""The policies of DQN, Rainbow and QR-DQN: a value, or a distribution of values, for every option."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from rollick import checks
from rollick.kernels import acting
from rollick.kernels.noise import mix
from rollick.networks.batches import PolicyBatch, StreamNoise
from rollick.networks.blueprint import Blueprint, NormalizeOptions
from rollick.networks.encoders import dense_stack
from rollick.networks.memory import MemorySettings, RememberingPolicy
from rollick.networks.targets import Target
from rollick.networks.torch_actor import Outputs
from rollick.settings import setting

LayerNoise = Callable[[int, int], Tensor]
"""Takes the index of a noisy layer and a count n, and returns standard normal numbers for that layer, `[B, n]`."""


@dataclasses.dataclass(kw_only=True)
class QPolicySettings(MemorySettings):
    """The `policy_kwargs` of DQN and Rainbow."""

    layer_norm: bool = setting(False, checks.flag, "Normalise each hidden layer before its activation.")


@dataclasses.dataclass(kw_only=True)
class QuantileQSettings(QPolicySettings):
    """The `policy_kwargs` of QR-DQN."""

    n_quantiles: int = setting(200, checks.whole(), "How many quantiles of each action's return are learnt.")


class QNetworkOptions(NormalizeOptions, Protocol):
    """What a `QPolicy` reads of its algorithm's settings."""

    @property
    def dueling(self) -> bool:
        """Whether the network learns a state's value and its options' advantages apart."""

    @property
    def noisy(self) -> bool:
        """Whether the dense layers have noise on their weights."""

    @property
    def noisy_std(self) -> float:
        """The initial scale of the noise on the weights."""

    @property
    def n_atoms(self) -> int:
        """The number of values in an option's distribution (C51), or 1 for a plain value."""

    def value_range(self, images: bool, /) -> tuple[float, float]:
        """The lowest and the highest atom, whose defaults depend on whether the input has images."""


class NoisyLinear(nn.Linear):
    """A layer with learnt, factorised Gaussian noise on its weights (Fortunato et al., 2018), drawn for each row.

    Calling it gives the output without noise. `noise` gives what is added to that.
    """

    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__(inputs, outputs)
        initial_std = std / math.sqrt(inputs)
        self.weight_std = nn.Parameter(torch.full((outputs, inputs), initial_std))
        self.bias_std = nn.Parameter(torch.full((outputs,), initial_std))

    def noise(self, x: Tensor, normal: Tensor) -> Tensor:
        """What the noise adds to the output for `x`, given standard normal numbers `[B, inputs + outputs]`."""
        factors = normal.sign() * normal.abs().sqrt()
        input_factors, output_factors = factors.tensor_split([self.in_features], dim=1)
        return nn.functional.linear(x * input_factors, self.weight_std, self.bias_std) * output_factors


class QNetwork(nn.Module):
    """An encoder and dense layers, with `n_atoms` outputs for each option.

    If the last layer has `n_atoms` outputs beyond those, they are the state's value in a dueling network (Wang et al.,
    2016), and the others are advantages.
    """

    def __init__(self, encoder: nn.Module, layers: nn.Sequential, n_options: int, n_atoms: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.layers = layers
        self.n_options = n_options
        self.n_atoms = n_atoms

    def forward(self, encoded: list[Tensor], mask: Tensor | None, noise: LayerNoise | None) -> Tensor:
        """Each option's value, the logits of its distribution, or its quantiles: `[B, options, atoms]`.

        Args:
            encoded: The encoder's input.
            mask: True for each legal option, `[B, options]`. Dueling centres the advantages on the legal ones.
            noise: The source of the noisy layers' random numbers, or None to turn their noise off.
        """
        x = self.encoder(encoded)
        for index, layer in enumerate(self.layers):
            if isinstance(layer, NoisyLinear) and noise is not None:
                noiseless = layer(x)
                normal = noise(index, layer.in_features + layer.out_features).to(x)
                x = noiseless + layer.noise(x, normal)
            else:
                x = layer(x)
        outputs: Tensor = x.float().unflatten(1, (-1, self.n_atoms))
        is_dueling = outputs.shape[1] != self.n_options
        if not is_dueling:
            return outputs

        advantages = outputs[:, :-1]
        state_value = outputs[:, -1:]
        uncentred = state_value + advantages
        if mask is None:
            return uncentred - advantages.mean(1, keepdim=True)
        legal_total = (advantages * mask[..., None]).sum(1, keepdim=True)
        n_legal = mask.sum(1)[:, None, None]
        return uncentred - legal_total / n_legal


class QPolicy(RememberingPolicy):
    """The policy of DQN and Rainbow. It takes the legal option with the highest value.

    Attributes:
        q_net: The online network.
        q_net_target: The target network, which lags behind `q_net`.
        support: With more than one atom, the value that each stands for, `[atoms]`.
    """

    settings_class = QPolicySettings
    head_kind = acting.VALUES_OF_OPTIONS
    has_distribution = False
    support: Tensor

    def __init__(self, plan: Blueprint[QPolicySettings, QNetworkOptions]) -> None:
        super().__init__(plan, own_columns={}, n_encoders=1)
        options = plan.algorithm
        n_options = plan.spec.action.n_options
        encoder = self.make_encoder(0)
        n_atoms = self._make_atoms(options)

        hidden_widths = plan.settings.hidden_widths("qf", default=[] if self._sees_one_image else [64, 64])
        if not hidden_widths:
            plan.settings.require_defaults(["layer_norm"], "hidden layers in net_arch")
        n_estimates = n_options + 1 if options.dueling else n_options
        widths = [encoder.features_dim, *hidden_widths, n_estimates * n_atoms]
        make_linear: Callable[[int, int], nn.Module] = nn.Linear
        if options.noisy:
            make_linear = functools.partial(NoisyLinear, std=options.noisy_std)
        norms = [nn.LayerNorm] if plan.settings.layer_norm else []
        layers = dense_stack(widths, plan.settings.activation_fn, make_linear, before_activation=norms)

        self.q_net = QNetwork(encoder, layers, n_options, n_atoms)
        self.q_net_target = Target(self.q_net, self.inputs)

    def _make_atoms(self, options: QNetworkOptions) -> int:
        """Make the `support` if there is to be one, and return the number of outputs for each option."""
        if options.n_atoms > 1:
            low, high = options.value_range(self.inputs.features.has_images)
            self.register_buffer("support", torch.linspace(low, high, options.n_atoms))
        return options.n_atoms

    def expected_values(self, outputs: Tensor) -> Tensor:
        """The options' values, `[B, options]`, from a `QNetwork`'s outputs, `[B, options, atoms]`."""
        if outputs.shape[2] == 1:
            return outputs[..., 0]
        return outputs.softmax(2) @ self.support

    def network_outputs(self, batch: PolicyBatch, target: bool) -> Tensor:
        """The online or the target network's outputs for a loss, `[B, options, atoms]`. Each call draws new noise."""

        def noise(layer: int, n: int) -> Tensor:
            return torch.randn(len(batch.rows), n, device=batch.device)

        network = self.q_net_target.net if target else self.q_net
        outputs: Tensor = network(self.encoded_inputs(batch), batch.get("mask"), noise)
        return outputs

    def q_values(self, batch: PolicyBatch, target: bool = False) -> Tensor:
        """The value of every option, legal or not, `[B, options]`: by the online network, or by the target."""
        return self.expected_values(self.network_outputs(batch, target))

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs:
        def noise(layer: int, n: int) -> Tensor:
            return batch.rows.normal(n, StreamNoise(salt=mix(0, layer)))

        encoded = self.acting_inputs(batch)
        outputs = self.q_net(encoded, batch.get("mask"), None if greedy else noise)
        return Outputs(self.expected_values(outputs), columns=self.state_after(encoded))


class QuantileQPolicy(QPolicy):
    """The policy of QR-DQN. The atoms of its networks are quantiles of the return, and a value is their mean."""

    settings_class = QuantileQSettings
    _settings: QuantileQSettings

    def _make_atoms(self, options: QNetworkOptions) -> int:
        return self._settings.n_quantiles

    def expected_values(self, outputs: Tensor) -> Tensor:
        return outputs.mean(2)
