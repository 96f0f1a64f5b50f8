"""The processes that train copies of one model in step."""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollick.learning.updates import NewRows
from rollick.spaces.tree import Array


class RankGroup:
    """A group of one rank, which is a model that trains on its own.

    Under Lightning a subclass takes its place, and all ranks must then make the same calls in the same order.

    Attributes:
        rank: This process's number in the group.
    """

    rank = 0

    def gather(self, *numbers: float) -> Array:
        """The numbers of every rank, as `[ranks, numbers]`."""
        return np.array([numbers], np.float64)

    def mean(self, tensor: Tensor) -> Tensor:
        """The mean of a tensor over the ranks."""
        return tensor

    def count_all(self, new: NewRows) -> NewRows:
        """`new` with the steps, episodes and environments of all ranks. The model's progress takes those steps in."""
        return new

    def sharing(self, statistics: object) -> contextlib.AbstractContextManager[None]:
        """A context after which every rank has what any of them added to `statistics.moments` within it."""
        return contextlib.nullcontext()

    def backward(self, loss: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, float | None]:
        """Give the parameters their mean gradients. Returns the mean loss, and the factor of any loss scaling."""
        loss.backward(inputs=parameters)
        return loss.detach(), None

    def step(self, optimiser: torch.optim.Optimizer) -> None:
        """Have a torch optimiser apply the gradients."""
        optimiser.step()


SINGLE_RANK = RankGroup()
