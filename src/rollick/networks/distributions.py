"""The distribution over a whole action: categorical choices and Gaussian reals. `kernels.heads` is the fused form."""

import itertools
import sys

import numpy as np
import torch
from torch import Tensor, nn

from rollick.experience.table import Table
from rollick.kernels.heads import HALF_LOG_TAU
from rollick.kernels.noise import mix
from rollick.networks.inputs import Tensors
from rollick.spaces.actions import ActionSpec
from rollick.spaces.tree import Array

ILLEGAL = -1e30
"""An illegal option's logit. It is finite, so that its probability of exactly zero times its log is zero too."""


def stored_actions(spec: ActionSpec, table: Table, rows: Array) -> tuple[Array, Array]:
    """The index of each choice, `[B, choices]`, and each real number, `[B, reals]`."""
    choices: list[Array] = [np.empty((len(rows), 0), np.int64)]
    reals: list[Array] = [np.empty((len(rows), 0), np.float32)]
    for leaf, column in zip(spec.tree.leaves, table.leaves("action"), strict=True):
        values = column[rows].reshape(len(rows), -1)
        if categories := leaf.categories():
            choices.append(values.astype(np.int64) - [start for start, _ in categories])
        else:
            reals.append(values.astype(np.float32))
    return np.concatenate(choices, axis=1), np.concatenate(reals, axis=1)


def squash_correction(draws: Tensor) -> Tensor:
    """What `tanh` takes from the log-density of `draws` `[B, reals]`."""
    return torch.log(1 - torch.tanh(draws) ** 2 + 1e-6).sum(1)


def gaussian_log_prob(draws: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    return -(0.5 * ((draws - mean) * torch.exp(-log_std)) ** 2 + log_std + HALF_LOG_TAU).sum(1)


class Distribution:
    """Independent parts, from `outputs` `[B, options + reals]`, `log_std` `[B or 1, reals]` and `mask`.

    Every method returns one number per row.
    """

    def __init__(self, spec: ActionSpec, outputs: Tensor, log_std: Tensor, mask: Tensor | None, squashed: bool) -> None:
        logits, self.mean = outputs.float().split([spec.n_options, spec.n_reals], dim=1)
        self.log_std, self.squashed, self._has_reals = log_std.expand_as(self.mean), squashed, spec.n_reals > 0
        logits = logits if mask is None else logits.masked_fill(~mask, ILLEGAL)
        # Neighbouring choices of one size are handled together, as [B, choices, options].
        runs = [(len(list(run)), n) for n, run in itertools.groupby(n for _, n in spec.choices)]
        blocks = logits.split([count * n for count, n in runs], dim=1) if runs else ()
        self.log_p = [block.unflatten(1, run).log_softmax(2) for block, run in zip(blocks, runs, strict=True)]

    def log_prob(self, choices: Tensor, draws: Tensor) -> Tensor:
        """`draws` are the Gaussian numbers, before any squashing."""
        picks = choices.split([block.shape[1] for block in self.log_p], dim=1) if self.log_p else ()
        terms = [block.gather(2, pick[..., None]).sum((1, 2)) for block, pick in zip(self.log_p, picks, strict=True)]
        if self._has_reals:
            terms.append(gaussian_log_prob(draws, self.mean, self.log_std))
        if self.squashed:  # in double, as in acting: near the bounds, single precision leaves no digit right
            terms.append(-squash_correction(draws.cpu().double()).to(draws))
        return _total(terms)

    def entropy(self) -> Tensor | None:
        """None where there is no closed form."""
        terms = [-(block.exp() * block).sum((1, 2)) for block in self.log_p]
        if self._has_reals:
            terms.append((0.5 + HALF_LOG_TAU + self.log_std).sum(1))
        return None if self.squashed else _total(terms)

    def kl(self, other: "Distribution") -> Tensor:
        """KL(self || other), which squashing doesn't change.

        The reals enter with their mean, not their sum: sb3-contrib's TRPO settings are tuned to that.
        """
        terms = [(p.exp() * (p - q)).sum((1, 2)) for p, q in zip(self.log_p, other.log_p, strict=True)]
        if self._has_reals:
            log_ratio, z = self.log_std - other.log_std, (self.mean - other.mean) * torch.exp(-other.log_std)
            terms.append((0.5 * (torch.exp(2 * log_ratio) + z**2 - 1) - log_ratio).mean(1))
        return _total(terms)


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


class StateDependentNoise(nn.Module):
    """gSDE (Raffin et al., 2021): noise is the last hidden layer times a random matrix that is kept for a while."""

    def __init__(self, latent: int, reals: int, log_std_init: float, full_std: bool, expln: bool, period: int) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((latent, reals if full_std else 1), log_std_init))
        self.shape, self.expln = (latent, reals), expln
        self.period = period if period > 0 else sys.maxsize

    def std(self) -> Tensor:
        x = self.log_std
        if not self.expln:
            return x.exp().expand(self.shape)
        return torch.where(x > 0, torch.log1p(x.clamp(min=0) + 1e-6) + 1, x.clamp(max=0).exp()).expand(self.shape)

    def forward(self, latent: Tensor) -> Tensor:
        """The log deviation of the noise, `[B, reals]`."""
        return 0.5 * torch.log(latent**2 @ self.std() ** 2 + 1e-6)

    def sample(self, latent: Tensor, batch: Tensors, version: int) -> Tensor:
        """Each stream has its own matrix, until the period is over or the policy has been updated."""
        draws = batch.source._noise(self.shape[0] * self.shape[1], True, self.period, mix(version, 0))
        matrices = torch.from_numpy(draws).to(latent).unflatten(1, self.shape) * self.std()
        return torch.bmm(latent[:, None], matrices)[:, 0]
