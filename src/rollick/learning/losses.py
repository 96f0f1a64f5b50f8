"""The terms of the algorithms' losses, as pure functions of tensors. B is the number of rows in a minibatch."""

import torch
from torch import Tensor


def standardised(advantage: Tensor) -> Tensor:
    """The advantages `[B]` with mean 0 and deviation 1. A single one stays as it is."""
    if len(advantage) <= 1:
        return advantage
    return (advantage - advantage.mean()) / (advantage.std() + 1e-8)


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip_range: Tensor) -> tuple[Tensor, Tensor]:
    """PPO's policy loss (Schulman et al., 2017, equation 7), and the share of rows whose ratio is clipped.

    The loss is the mean of `-min(ratio * advantage, clip(ratio, 1 - clip_range, 1 + clip_range) * advantage)`.

    Args:
        ratio: `[B]`, each action's probability now over its probability when it was taken.
        advantage: `[B]`.
        clip_range: One number.
    """
    clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
    loss = -torch.min(advantage * ratio, advantage * clipped).mean()
    return loss, (clipped != ratio).float().mean()


def squared_error(value: Tensor, target: Tensor) -> Tensor:
    """The mean of `(value - target)^2`. Both are `[B]`."""
    return (value - target).square().mean()


def negative_entropy(entropy: Tensor | None, log_prob: Tensor) -> Tensor:
    """The mean of `-entropy`, which is `[B]`.

    Where the entropy has no closed form, it is None, and the mean of the actions' `log_prob` estimates the result.
    """
    if entropy is None:
        return log_prob.mean()
    return -entropy.mean()


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(old policy || new policy) that is never negative: the mean of `ratio - 1 - log(ratio)`.

    `log_ratio` is `[B]`: each action's log-probability now, less that when it was taken.
    """
    return (log_ratio.exp() - 1 - log_ratio).mean()


def projected_distribution(probabilities: Tensor, reward: Tensor, discount: Tensor, support: Tensor) -> Tensor:
    """The distribution `[B, atoms]` of `reward + discount * value` (Bellemare et al., 2017, algorithm 1).

    Each atom is moved, and its mass is then shared between its two neighbours on the support.

    Args:
        probabilities: `[B, atoms]`, the distribution of the value.
        reward, discount: `[B]`.
        support: `[atoms]`, the atoms' values, evenly spaced and rising.
    """
    moved = (reward[:, None] + discount[:, None] * support).clamp(support[0], support[-1])
    place = (moved - support[0]) / (support[-1] - support[0]) * (len(support) - 1)
    below = place.floor().clamp(max=len(support) - 2)
    upper_mass = probabilities * (place - below)
    projected = torch.zeros_like(upper_mass)
    projected = projected.scatter_add(1, below.long(), probabilities - upper_mass)
    return projected.scatter_add(1, below.long() + 1, upper_mass)


def quantile_huber(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Each quantile's Huber loss in quantile regression (Dabney et al., 2018, equation 10), `[B, critics, N]`.

    That is the mean over the targets of `|level - (error < 0)| * huber(error)`, where the error is `target - quantile`
    and quantile i has the level `(i + 1/2) / N`.

    Args:
        quantiles: `[B, critics, N]`.
        targets: `[B, M]`, equally likely values of the return.
    """
    n_quantiles = quantiles.shape[2]
    levels = (torch.arange(n_quantiles, device=quantiles.device) + 0.5) / n_quantiles
    # The weight is `1/2 + (level - 1/2) * sign(error)`, so the levels can wait until the targets are summed over.
    tilts = levels - 0.5
    with torch.no_grad():
        errors = targets[:, None, None] - quantiles[..., None]  # [B, critics, N, M]
        clipped = errors.clamp(-1, 1)
        sizes = clipped.abs()
        rest = torch.lerp(clipped, errors, 2.0)  # `2 * errors - clipped`. Huber's loss is half of `clipped * rest`
        losses = 0.5 * (0.5 * (clipped * rest).mean(3) + tilts * (sizes * rest).mean(3))
        slopes = 0.5 * clipped.mean(3) + tilts * sizes.mean(3)
    # The second term is zero, and has the loss's gradient. Autograd would go through all pairs several times more.
    return losses + slopes * (quantiles.detach() - quantiles)
