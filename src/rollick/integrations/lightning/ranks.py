"""A Lightning trainer's ranks as a `RankGroup`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from rollick.learning.progress import Progress
from rollick.learning.ranks import RankGroup
from rollick.learning.updates import NewRows
from rollick.spaces.tree import Array


class TrainerRanks(RankGroup):
    """
    Attributes:
        loss: That of the latest gradient step.
    """

    def __init__(self, module: LightningModule, progress: Progress) -> None:
        self._module = module
        self._progress = progress
        self._strategy = module.trainer.strategy
        self.rank, self.size = module.trainer.global_rank, module.trainer.world_size
        self.loss: Tensor | None = None

    def gather(self, *numbers: float) -> Array:
        own = super().gather(*numbers)
        return own if self.size == 1 else self._stack(torch.from_numpy(own[0])).numpy()

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def mean(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else self._strategy.reduce(tensor.clone(), reduce_op="sum") / self.size

    def count_all(self, new: NewRows) -> NewRows:
        steps, episodes, n_envs = map(int, self.gather(new.steps, new.episodes, new.n_envs).sum(axis=0))
        self._progress.advance(steps - new.steps)
        return dataclasses.replace(new, steps=steps, episodes=episodes, n_envs=n_envs)

    @contextlib.contextmanager
    def sharing(self, statistics: Any) -> Iterator[None]:
        if self.size == 1 or not hasattr(statistics, "moments"):
            yield
            return
        moments = torch.as_tensor(statistics.moments)  # the same memory
        before = moments.clone()
        moments.zero_()
        try:
            yield
            count, mean, variance = torch.cat([before[None], self._stack(moments)]).unbind(1)
        finally:
            moments.copy_(before)
        total = count.sum(0)
        centre = (count * mean).sum(0) / total
        moments.copy_(torch.stack([total, centre, (count * (variance + (mean - centre) ** 2)).sum(0) / total]))

    def backward(self, loss: Tensor, parameters: Sequence[Tensor]) -> tuple[float, float | None]:
        # DDP's own reduction wants every parameter in every backward pass. Actors and critics take turns, so
        # the gradients are averaged here.
        strategy = self._strategy
        with strategy.block_backward_sync() if isinstance(strategy, DDPStrategy) else contextlib.nullcontext():
            self._module.manual_backward(loss, inputs=parameters)
        self.loss = loss.detach()
        if self.size > 1:
            parts = [self.loss.float().clone(), *(p.grad for p in parameters if p.grad is not None)]
            means = self.mean(torch.cat([part.reshape(-1) for part in parts]))
            for part, values in zip(parts, means.split([part.numel() for part in parts]), strict=True):
                part.copy_(values.view(part.shape))
            self.loss = parts[0]
        scaler = getattr(strategy.precision_plugin, "scaler", None)
        return self.loss.item(), None if scaler is None else scaler.get_scale()

    def step(self, optimiser: torch.optim.Optimizer) -> None:
        wrapped: Any = self._module.optimizers()
        next(own for own in (wrapped if isinstance(wrapped, list) else [wrapped]) if own.optimizer is optimiser).step()

    def _stack(self, tensor: Tensor) -> Tensor:
        return self._strategy.all_gather(tensor.to(self._strategy.root_device)).to(tensor.device)
