"""A Lightning trainer's ranks as a `RankGroup`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import TypeVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from rollick.learning.progress import Progress
from rollick.learning.ranks import RankGroup
from rollick.learning.updates import NewRows
from rollick.spaces.tree import Array

T = TypeVar("T")

_SUMMED_METRICS = ("time/episodes",)


class TrainerRanks(RankGroup):
    """The processes of a trainer, of which there may be only one. Gradient steps go through Lightning's hooks.

    Attributes:
        size: How many ranks there are.
        loss: The loss of the latest gradient step, as the mean over the ranks.
    """

    def __init__(self, module: LightningModule, progress: Progress) -> None:
        self.rank = module.trainer.global_rank
        self.size = module.trainer.world_size
        self.loss: Tensor | None = None
        self._module = module
        self._progress = progress
        self._strategy = module.trainer.strategy

    def gather(self, *numbers: float) -> Array:
        own = super().gather(*numbers)
        if self.size == 1:
            return own
        return self._gather_tensor(torch.from_numpy(own[0])).numpy()

    def gather_objects(self, value: T) -> list[T]:
        """The value of every rank, in their order. It must be picklable."""
        values = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def merge_metrics(self, metrics: Mapping[str, object]) -> dict[str, float]:
        """Each metric that is a number, by name: its mean over the ranks that have it, or for episodes the sum."""
        own = {name: float(value) for name, value in metrics.items() if isinstance(value, Real)}
        by_rank = self.gather_objects(own)
        merged = {}
        for name in sorted(set().union(*by_rank)):
            values = [of_rank[name] for of_rank in by_rank if name in of_rank]
            merged[name] = sum(values)
            if name not in _SUMMED_METRICS:
                merged[name] /= len(values)
        return merged

    def mean(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        return self._strategy.reduce(tensor.clone(), reduce_op="sum") / self.size

    def count_all(self, new: NewRows) -> NewRows:
        totals = self.gather(new.steps, new.episodes, new.n_envs).sum(axis=0)
        steps, episodes, n_envs = map(int, totals)
        self._progress.advance(steps - new.steps)
        return dataclasses.replace(new, steps=steps, episodes=episodes, n_envs=n_envs)

    @contextlib.contextmanager
    def sharing(self, statistics: object) -> Iterator[None]:
        if self.size == 1 or not hasattr(statistics, "moments"):
            yield
            return
        moments = torch.as_tensor(statistics.moments)  # not a copy
        before = moments.clone()
        moments.zero_()  # so that they come to hold only what this rank adds
        try:
            yield
            added_by_rank = self._gather_tensor(moments)
        finally:
            moments.copy_(before)
        moments.copy_(_pooled_moments(torch.cat([before[None], added_by_rank])))

    def backward(self, loss: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, float | None]:
        with self._without_ddp_reduction():
            self._module.manual_backward(loss, inputs=parameters)
        self.loss = loss.detach()
        if self.size > 1:
            self.loss = self.loss.float().clone()
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            self._average_in_place([self.loss, *gradients])
        scaler = getattr(self._strategy.precision_plugin, "scaler", None)
        scale = None if scaler is None else scaler.get_scale()
        return self.loss, scale

    def step(self, optimiser: torch.optim.Optimizer) -> None:
        # Only Lightning's wrapper of an optimiser calls the hooks, and counts `global_step`.
        wrappers = self._module.optimizers()
        if not isinstance(wrappers, list):
            wrappers = [wrappers]
        wrapper = next(wrapper for wrapper in wrappers if wrapper.optimizer is optimiser)
        wrapper.step()

    def _without_ddp_reduction(self) -> contextlib.AbstractContextManager[object]:
        """A context in which DDP leaves the gradients as they are.

        Its reduction wants every parameter in every backward pass, but actor networks and critics take turns.
        """
        if isinstance(self._strategy, DDPStrategy):
            return self._strategy.block_backward_sync()
        return contextlib.nullcontext()

    def _average_in_place(self, tensors: Sequence[Tensor]) -> None:
        """Give each tensor its mean over the ranks, in one exchange."""
        means = self.mean(torch.cat([tensor.reshape(-1) for tensor in tensors]))
        sizes = [tensor.numel() for tensor in tensors]
        for tensor, values in zip(tensors, means.split(sizes), strict=True):
            tensor.copy_(values.view(tensor.shape))

    def _gather_tensor(self, tensor: Tensor) -> Tensor:
        """The tensor of every rank, along a new first axis."""
        gathered = self._strategy.all_gather(tensor.to(self._strategy.root_device))
        return gathered.to(tensor.device)


def _pooled_moments(groups: Tensor) -> Tensor:
    """The count, mean and variance of all rows, `[3, features]`, from those of groups, `[groups, 3, features]`."""
    counts, means, variances = groups.unbind(1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count
    variance = (counts * (variances + (means - mean) ** 2)).sum(0) / count
    return torch.stack([count, mean, variance])
