"""The distribution over a whole action: categorical choices and Gaussian reals.

A *choice* is one element of a discrete space, and has several *options*. A *real* is one element of a Box.
"""

import copy
import itertools
import sys
from typing import Self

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
    """`sum(log(1 - tanh(draws)²))`, `[B]`: what squashing by tanh takes from the log-density of `[B, reals]` draws."""
    slope = 4 * torch.sigmoid(2 * draws) * torch.sigmoid(-2 * draws)  # 1 - tanh², but precise also where tanh nears ±1
    return torch.log(slope + 1e-6).sum(1)


def gaussian_log_prob(draws: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """The log-density `[B]` of `draws` under independent Gaussians. Each argument is `[B, reals]`."""
    standardised = (draws - mean) * torch.exp(-log_std)
    return -(0.5 * standardised**2 + log_std + HALF_LOG_TAU).sum(1)


class Distribution:
    """The distribution of each row's action: a categorical for each choice and a Gaussian for each real, independently.

    Args:
        spec: The action space.
        outputs: The logit of every option, and then the mean of every real, `[B, options + reals]`.
        log_std: The reals' log standard deviations, `[B or 1, reals]`.
        mask: True for each legal option, `[B, options]`, or None if all are legal.
        squashed: Whether the reals go through tanh after they are drawn.

    Attributes:
        mean: The Gaussians' means, `[B, reals]`.
        log_std: The Gaussians' log standard deviations, `[B, reals]`.
        log_p: The options' log-probabilities. Neighbouring choices of one size share a block, `[B, choices, options]`.
    """

    def __init__(self, spec: ActionSpec, outputs: Tensor, log_std: Tensor, mask: Tensor | None, squashed: bool) -> None:
        logits, self.mean = outputs.float().split([spec.n_options, spec.n_reals], dim=1)
        self.log_std = log_std.expand_as(self.mean)
        self.squashed = squashed
        self._has_reals = spec.n_reals > 0
        if mask is not None:
            logits = logits.masked_fill(~mask, ILLEGAL)
        self.log_p = _log_softmax_in_blocks(spec, logits)

    @property
    def logits(self) -> Tensor:
        """The log-probability of every option of every choice, `[B, options]`. An illegal one has about -1e30."""
        no_options = self.mean[:, :0]  # it gives the result its shape in a space without choices
        return torch.cat([no_options, *(block.flatten(1) for block in self.log_p)], dim=1)

    def detached(self) -> Self:
        """A copy that passes on no gradient, and that later changes to the weights don't reach."""
        frozen = copy.copy(self)
        frozen.mean = self.mean.detach()
        frozen.log_std = self.log_std.detach().clone()  # it may be a view of a parameter
        frozen.log_p = [block.detach() for block in self.log_p]
        return frozen

    def log_prob(self, actions: Actions, reals: Tensor | None = None) -> Tensor:
        """The log-probability of each row's action, `[B]`. Real numbers are as drawn, before any squashing.

        Args:
            actions: A batch's `actions`, or only the choices if `reals` is given.
            reals: The real numbers, `[B, reals]`, if `actions` doesn't hold them.
        """
        if isinstance(actions, tuple):
            choices, draws = actions
        else:
            choices = actions
            draws = actions if reals is None else reals
        terms = []
        if self.log_p:
            choices_by_block = choices.split([block.shape[1] for block in self.log_p], dim=1)
            for block, chosen in zip(self.log_p, choices_by_block, strict=True):
                terms.append(block.gather(2, chosen[..., None]).sum((1, 2)))
        if self._has_reals:
            terms.append(gaussian_log_prob(draws, self.mean, self.log_std))
        if self.squashed:
            terms.append(-squash_correction(draws))
        return _total(terms)

    def entropy(self) -> Tensor | None:
        """Each row's entropy, `[B]`. It is None for a squashed distribution, whose entropy has no closed form."""
        terms = [-(block.exp() * block).sum((1, 2)) for block in self.log_p]
        if self._has_reals:
            terms.append((0.5 + HALF_LOG_TAU + self.log_std).sum(1))
        return None if self.squashed else _total(terms)

    def kl(self, other: "Distribution") -> Tensor:
        """Each row's KL(self || other), `[B]`, which squashing doesn't change.

        The reals enter with their mean, not their sum: sb3-contrib's TRPO settings are tuned to that.
        """
        terms = []
        for log_p, log_q in zip(self.log_p, other.log_p, strict=True):
            terms.append((log_p.exp() * (log_p - log_q)).sum((1, 2)))
        if self._has_reals:
            log_std_ratio = self.log_std - other.log_std
            distance = (self.mean - other.mean) * torch.exp(-other.log_std)
            terms.append((0.5 * (torch.exp(2 * log_std_ratio) + distance**2 - 1) - log_std_ratio).mean(1))
        return _total(terms)


def _log_softmax_in_blocks(spec: ActionSpec, logits: Tensor) -> list[Tensor]:
    """Normalise `[B, options]` logits within each choice. Neighbouring choices of one size take one operation."""
    sizes = [n_options for _, n_options in spec.choices]
    if not sizes:
        return []
    shapes = [(len(list(neighbours)), n_options) for n_options, neighbours in itertools.groupby(sizes)]
    blocks = logits.split([n_choices * n_options for n_choices, n_options in shapes], dim=1)
    return [block.unflatten(1, shape).log_softmax(2) for block, shape in zip(blocks, shapes, strict=True)]


def _total(terms: list[Tensor]) -> Tensor:
    """The sum of at least one term, without the addition of 0 that `sum` would start with."""
    return sum(terms[1:], terms[0])


class StateDependentNoise(nn.Module):
    """gSDE (Raffin et al., 2021): noise is the last hidden layer times a random matrix that is kept for a while.

    Args:
        n_latent: The width of the actor network's last hidden layer.
        n_reals: The number of real actions.
        log_std_init: The initial log standard deviation of the matrix's entries.
        full_std: Whether each entry has a deviation of its own. Otherwise those of one hidden unit share one.
        use_expln: Whether deviations above 1 grow logarithmically with `log_std`, and not exponentially.
        period: The steps for which a matrix is kept, or -1 to keep it until the policy's next update.
    """

    def __init__(
        self, *, n_latent: int, n_reals: int, log_std_init: float, full_std: bool, use_expln: bool, period: int
    ) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((n_latent, n_reals if full_std else 1), log_std_init))
        self.shape = (n_latent, n_reals)
        self.use_expln = use_expln
        self.period = period if period > 0 else sys.maxsize

    def std(self) -> Tensor:
        """The standard deviation of each entry of the matrix, `[n_latent, reals]`."""
        log_std = self.log_std
        if not self.use_expln:
            return log_std.exp().expand(self.shape)
        is_above_one = log_std > 0
        logarithmic = torch.log1p(log_std.clamp(min=0) + 1e-6) + 1
        exponential = log_std.clamp(max=0).exp()
        return torch.where(is_above_one, logarithmic, exponential).expand(self.shape)

    def forward(self, latent: Tensor) -> Tensor:
        """The log standard deviation of the noise, `[B, reals]`, for the last hidden layer `[B, n_latent]`."""
        variance = latent**2 @ self.std() ** 2
        return 0.5 * torch.log(variance + 1e-6)

    def sample(self, latent: Tensor, batch: PolicyBatch) -> Tensor:
        """The noise for acting, `[B, reals]`. A stream keeps its matrix until the period ends or an update comes."""
        n_latent, n_reals = self.shape
        normal = batch.rows.normal(n_latent * n_reals, StreamNoise(salt=0, period=self.period, by_version=True))
        matrices = normal.to(latent).unflatten(1, self.shape) * self.std()
        return torch.bmm(latent[:, None], matrices)[:, 0]
