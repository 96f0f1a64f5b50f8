"""The distribution over a whole action: categorical choices and Gaussian reals."""

import copy
import itertools
import sys

import torch
from torch import Tensor, nn

from rollick.kernels.heads import HALF_LOG_TAU
from rollick.networks.batches import PolicyBatch, StreamNoise
from rollick.spaces.actions import ActionSpec

Actions = Tensor | tuple[Tensor, Tensor]
"""Each choice's index `[B, choices]`, each real number `[B, reals]`, or for a space with both kinds that pair."""

ILLEGAL = -1e30
"""An illegal option's logit. It is finite, so that its probability of exactly zero times its log is zero too."""


def squash_correction(draws: Tensor) -> Tensor:
    """What `tanh` takes from the log-density of `draws` `[B, reals]`."""
    room = 4 * torch.sigmoid(2 * draws) * torch.sigmoid(-2 * draws)  # 1 - tanh², with its digits near the bounds
    return torch.log(room + 1e-6).sum(1)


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

    @property
    def logits(self) -> Tensor:
        """The log-probability of every option of every choice, `[B, options]`. An illegal one has about -1e30."""
        return torch.cat([self.mean[:, :0], *(block.flatten(1) for block in self.log_p)], dim=1)

    def detached(self) -> "Distribution":
        """A copy that passes on no gradient, and that later changes to the weights don't reach."""
        twin = copy.copy(self)
        twin.mean, twin.log_std = self.mean.detach(), self.log_std.detach().clone()
        twin.log_p = [block.detach() for block in self.log_p]
        return twin

    def log_prob(self, actions: Actions, reals: Tensor | None = None) -> Tensor:
        """Of a batch's `actions`, or of choices and `reals`. Real numbers are as drawn, before any squashing."""
        choices, draws = actions if isinstance(actions, tuple) else (actions, actions if reals is None else reals)
        picks = choices.split([block.shape[1] for block in self.log_p], dim=1) if self.log_p else ()
        terms = [block.gather(2, pick[..., None]).sum((1, 2)) for block, pick in zip(self.log_p, picks, strict=True)]
        if self._has_reals:
            terms.append(gaussian_log_prob(draws, self.mean, self.log_std))
        if self.squashed:
            terms.append(-squash_correction(draws))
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

    def sample(self, latent: Tensor, batch: PolicyBatch) -> Tensor:
        """Each stream has its own matrix, until the period is over or the policy has been updated."""
        draws = batch.rows.normal(self.shape[0] * self.shape[1], StreamNoise(0, self.period, by_version=True))
        matrices = draws.to(latent).unflatten(1, self.shape) * self.std()
        return torch.bmm(latent[:, None], matrices)[:, 0]
