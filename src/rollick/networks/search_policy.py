"""The policy of ARS: dense layers that act without noise, and explore by trying other weights."""

import dataclasses
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor, nn

from rollick import checks
from rollick.errors import ConfigError
from rollick.kernels import acting
from rollick.networks.batches import PolicyBatch, Rows, StreamNoise
from rollick.networks.blueprint import Blueprint, NetArch, NormalizeOptions, PolicySettings
from rollick.networks.distributions import ILLEGAL
from rollick.networks.encoders import dense_stack
from rollick.networks.policy import Policy
from rollick.networks.torch_actor import Outputs
from rollick.settings import setting

# A policy isn't told which stream a row is of. But noise that is never drawn anew is the same in all rows of a stream,
# on any worker, and so marks that stream.
_MARK = StreamNoise(salt=1, period=1 << 62)
_MARK_SIZE = 4


@dataclasses.dataclass(kw_only=True)
class SearchSettings(PolicySettings):
    """The `policy_kwargs` of ARS."""

    with_bias: bool = setting(True, checks.flag, "The layers have biases. For LinearPolicy, False by default.")
    squash_output: bool = setting(
        True, checks.flag, "Keep Box actions within limits by tanh, not clipping. For LinearPolicy, False by default."
    )


@dataclasses.dataclass(kw_only=True)
class LinearSettings(SearchSettings):
    """The `policy_kwargs` of ARS with "LinearPolicy"."""

    net_arch: NetArch = SearchSettings.with_default("net_arch", [])
    with_bias: bool = SearchSettings.with_default("with_bias", False)
    squash_output: bool = SearchSettings.with_default("squash_output", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_defaults(["net_arch", "activation_fn"], "hidden layers, as in 'MlpPolicy'")


class SearchOptions(NormalizeOptions, Protocol):
    """What a `SearchPolicy` reads of its algorithm's settings."""

    @property
    def zero_policy(self) -> bool:
        """Whether all weights start at zero."""


class SearchPolicy(Policy):
    """Dense layers from the inputs to an action. It takes each choice's best legal option, and adds no noise to reals.

    In training, each stream acts with weights of its own: those of `actor`, plus the offset that `try_offsets` gave it.
    So all environments can try different candidates in one batch.

    Attributes:
        encoder: The module that lays the inputs side by side. It has no weights.
        actor: The layers from features to `[B, options + reals]`: a score for each option, and then the reals.
        marks: What tells the streams apart, `[streams, 4]`.
        offsets: What each stream adds to the weights, `[streams, weights]`. Between rollouts it is zero.
    """

    settings_class = SearchSettings
    head_kind = acting.DISTRIBUTION
    has_distribution = False

    def __init__(self, plan: Blueprint[SearchSettings, SearchOptions]) -> None:
        super().__init__(plan, own_columns={})
        settings = plan.settings
        action = plan.spec.action
        self.action_head.squashed = settings.squash_output and action.n_reals > 0
        if self.action_head.squashed and not action.has_finite_limits:
            raise ConfigError(
                f"squash_output needs finite bounds, and {action.space} lacks some. Set it to False in policy_kwargs."
            )

        def make_linear(n_inputs: int, n_outputs: int) -> nn.Linear:
            return nn.Linear(n_inputs, n_outputs, bias=settings.with_bias)

        self.encoder = self._make_encoder()
        hidden_widths = settings.hidden_widths("pi", default=[64, 64])
        widths = [self.encoder.features_dim, *hidden_widths, action.n_options + action.n_reals]
        self.actor = dense_stack(widths, settings.activation_fn, make_linear)
        searched = set(self.searched_parameters())
        for name, parameter in self.named_parameters():
            if parameter not in searched:
                raise ConfigError(
                    f"ARS searches only the weights of dense layers, and {name} is none. Use 'MlpPolicy', with an "
                    "activation and a features extractor that have no weights."
                )
            if plan.algorithm.zero_policy:
                nn.init.zeros_(parameter)
        n_weights = sum(parameter.numel() for parameter in searched)
        # These are no buffers, since they are neither saved nor the same on all ranks.
        self.marks = torch.zeros(1, _MARK_SIZE)
        self.offsets = torch.zeros(1, n_weights)

    def searched_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that a row of `offsets` is for, in its order."""
        for layer in self.actor:
            if isinstance(layer, nn.Linear):
                yield from layer.parameters()

    def forward(self, batch: PolicyBatch, offsets: Tensor | None = None) -> Tensor:
        """The options' scores and then the reals before any squashing, `[B, options + reals]`.

        `offsets`, `[B or 1, weights]`, are added to the weights for each row.
        """
        x: Tensor = self.encoder(self.inputs(batch))
        if offsets is None:
            return self.actor(x)  # type: ignore[no-any-return]
        parts = iter(offsets.split([parameter.numel() for parameter in self.searched_parameters()], dim=1))
        for layer in self.actor:
            output = layer(x)
            if isinstance(layer, nn.Linear):
                weight_offsets = next(parts).unflatten(1, layer.weight.shape)
                output = output + (weight_offsets @ x[:, :, None])[:, :, 0]
                if layer.bias is not None:
                    output = output + next(parts)
            x = output
        return x

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs:
        action = self.space_spec.action
        outputs = self(batch, None if greedy else self._offsets_of(batch.rows)).float()
        scores, reals = outputs.tensor_split([action.n_options], dim=1)
        if action.n_options and not greedy:
            outputs = torch.cat([self._only_best(scores, batch.get("mask")), reals], dim=1)
        if not action.n_reals:
            return Outputs(outputs)
        zeros = torch.zeros_like(reals)
        return Outputs(outputs, log_std=zeros, noise=zeros)

    def _only_best(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        """Logits from which a draw always takes each choice's best legal option. A NaN among `scores` stays one."""
        legal_scores = scores if mask is None else scores.masked_fill(~mask, ILLEGAL)
        is_worse = []
        for choice in legal_scores.split([count for _, count in self.space_spec.action.choices], dim=1):
            options = torch.arange(choice.shape[1], device=choice.device)
            is_worse.append(options != choice.argmax(1, keepdim=True))
        return scores + ILLEGAL * torch.cat(is_worse, dim=1)

    def _offsets_of(self, rows: Rows) -> Tensor:
        """The offsets of each row's stream, `[B or 1, weights]`."""
        offsets = self.offsets.to(rows.device)
        if len(offsets) == 1:
            return offsets
        distances = (rows.normal(_MARK_SIZE, _MARK)[:, None] - self.marks.to(rows.device)).square().sum(2)
        return offsets.index_select(0, distances.argmin(1))

    def try_offsets(self, streams: Rows, offsets: Tensor) -> None:
        """Have each stream act with its row of `offsets`, `[streams, weights]`. `streams` has one row of each."""
        marks = streams.normal(_MARK_SIZE, _MARK)
        if (marks.shape, marks.device) != (self.marks.shape, self.marks.device):
            self.marks = torch.zeros_like(marks)
            self.offsets = marks.new_zeros(offsets.shape)
            self.take_in_edits()
        self.marks.copy_(marks)
        self.offsets.copy_(offsets)

    def drop_offsets(self) -> None:
        """Have every stream act with the policy's own weights."""
        self.offsets.zero_()


class LinearPolicy(SearchPolicy):
    """A `SearchPolicy` that is one matrix."""

    settings_class = LinearSettings
