"""Replay in chunks, for a policy with memory: the minibatches, and the steps that a memory runs over for each."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from rollick.experience.views import Reader
from rollick.kernels.batches import DRAW
from rollick.kernels.chunks import draw_chunks
from rollick.kernels.noise import mix
from rollick.learning.batches import ReplayBatch
from rollick.learning.minibatches import ReplayedMinibatches
from rollick.networks.batches import PolicyBatch, Rows, Unroll
from rollick.networks.policy import Policy
from rollick.spaces.tree import Array


class ChunkedMinibatches(ReplayedMinibatches):
    """Draws from a replay ring whose rows come in chunks of consecutive steps."""

    @property
    def columns(self) -> dict[str, Array]:
        chunks = self.drawn.chunks
        return super().columns | {
            "steps": chunks.steps,
            "step_is_after": chunks.is_after,
            "step_opens": chunks.opens,
            "place": chunks.place,
            "next_place": chunks.next_place,
        }

    def minibatch(self, index: int, step_key: int) -> dict[str, Array]:
        draw_chunks(self.ring, mix(step_key, DRAW), self.terms, self.drawn)
        return self.columns


class _StepRows(Rows):
    """The states of some chunks. Each is a row's own, or else the one that follows that row."""

    def leaves(self, reader: Reader) -> dict[int, Tensor]:
        own = super().leaves(reader)
        after = Rows.leaves(replace(self, ahead=1), reader)
        return {index: self._choose(own[index], after[index]) for index in own}

    def validity(self, reader: Reader) -> Tensor:
        return self._choose(super().validity(reader), Rows.validity(replace(self, ahead=1), reader))

    def _choose(self, own: Tensor, after: Tensor) -> Tensor:
        """Each state's entry of the two. Unlike `torch.where`, moving entries can be compiled for any type."""
        places = torch.arange(len(self), device=self.device) + len(self) * self.column("step_is_after").long()
        return torch.cat([own, after]).index_select(0, places)


class _Steps(PolicyBatch):
    """The states of some chunks as runs, for a memory to be unrolled over."""

    @functools.cached_property
    def opens(self) -> Tensor:
        return self.rows.column_on_host("step_opens")


def add_unroll(batch: ReplayBatch, policy: Policy) -> None:
    """Give a batch from `ChunkedMinibatches`, and its `next`, the steps that lead to them."""
    rows = batch.rows
    step_rows = _StepRows(**vars(replace(rows, numbers="steps")))
    steps = _Steps(step_rows, policy.view_readers(rows.table.layout, training=True))
    batch.unroll = Unroll(steps, rows.column("place").long())
    batch.next.unroll = Unroll(steps, rows.column("next_place").long())
