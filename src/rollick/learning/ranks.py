"""The learners that train copies of one model in step, and whatever takes their gradient steps."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rollick.spaces.tree import Array

if TYPE_CHECKING:
    from rollick.training.model import NewRows


class RankGroup:
    """A learner on its own. Under Lightning a subclass takes its place, and all ranks must make the same calls.

    Attributes:
        rank: This learner's number.
    """

    rank = 0

    def gather(self, *numbers: float) -> Array:
        """`[learners, numbers]`"""
        return np.array([numbers], np.float64)

    def mean(self, tensor: Tensor) -> Tensor:
        """Over the learners."""
        return tensor

    def pool(self, share: "NewRows") -> "NewRows":
        """Count the steps, episodes and environments of all learners."""
        return share

    def pooling(self, statistics: Any) -> contextlib.AbstractContextManager[None]:
        """What any learner adds to `statistics.moments` meanwhile, all of them have afterwards."""
        return contextlib.nullcontext()

    def backward(self, loss: Tensor, parameters: Sequence[Tensor]) -> tuple[float, float | None]:
        """Give the parameters their mean gradients. Returns the mean loss, and the factor of any loss scaling."""
        loss.backward(inputs=parameters)
        return loss.item(), None

    def step(self, optimiser: torch.optim.Optimizer) -> None:
        optimiser.step()


SINGLE_RANK = RankGroup()
