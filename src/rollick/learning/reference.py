"""The frozen copy of a pretrained policy that fine-tuning stays close to."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick.experience.table import Table
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.batches import PolicyBatch
from rollick.networks.distributions import Distribution
from rollick.networks.policy import Outputs
from rollick.spaces.tree import Array

_OUTPUTS, _LOG_STD = "reference_outputs", "reference_log_std"


def blank_columns(policy: ActorCritic, n_rows: int) -> dict[str, Array]:
    """Zeros, in the shape of what `Reference.study` returns."""
    action = policy.space_spec.action
    widths = {_OUTPUTS: action.n_options + action.n_reals, _LOG_STD: action.n_reals}
    return {name: np.zeros((n_rows, width), np.float32) for name, width in widths.items()}


def divergence(batch: PolicyBatch, distribution: Distribution, policy: ActorCritic) -> Tensor:
    """The mean of KL(reference || distribution) over a batch of rows that the reference has studied."""
    outputs, log_std = batch.rows.column(_OUTPUTS), batch.rows.column(_LOG_STD)
    own = Distribution(policy.space_spec.action, outputs, log_std, batch.get("mask"), policy.action_head.squashed)
    return own.kl(distribution).mean()


def _distribution_of(outputs: Outputs) -> list[Tensor]:
    assert outputs.log_std is not None
    return [outputs.outputs.float(), outputs.log_std.float().expand(len(outputs.outputs), -1)]


def _greedy_distribution(policy: ActorCritic, batch: PolicyBatch) -> list[Tensor]:
    return _distribution_of(policy.acting_outputs(batch, greedy=True))


class Reference:
    """It has its own normalisation and its own recurrent state, so it goes on behaving as it did when it was copied."""

    def __init__(self, policy: ActorCritic) -> None:
        self.policy = copy.deepcopy(policy).requires_grad_(False).eval()
        # For each stream, by its key: the position that it goes on at, and the reference's state before that row.
        self._memories: dict[int, tuple[int, Array]] = {}

    @torch.no_grad()
    def study(self, table: Table, rows: Array, device: torch.device) -> dict[str, Array]:
        """What the reference would do in these rows, which are in rising order, as columns for `divergence`."""
        policy = self.policy.to(device)
        if not policy.has_recurrent_state:
            return dict(
                zip((_OUTPUTS, _LOG_STD), policy.runner.each_row(_greedy_distribution, table, rows), strict=True)
            )
        columns = blank_columns(policy, len(rows))
        for block, outputs in self._walk(table, rows):
            for column, values in zip(columns.values(), _distribution_of(outputs), strict=True):
                column[np.searchsorted(rows, block)] = values.cpu().numpy()
        return columns

    def _walk(self, table: Table, rows: Array) -> Iterator[tuple[Array, Outputs]]:
        """The reference's outputs for each step of all streams in turn."""
        policy, read = self.policy, self.policy.batch_reader(table)
        # The stored states are those of the policy in training. They stand in only where the reference has none:
        # at an episode's start, where they are the initial state, and after a gap.
        keys, positions, name = table["_key"], table["_position"], policy.state_column
        rows = rows[np.lexsort((positions[rows], keys[rows]))]
        _, firsts, lengths = np.unique(keys[rows], return_index=True, return_counts=True)
        for step in range(lengths.max()):
            block = rows[firsts[lengths > step] + step]
            batch, places = read(block), list(zip(keys[block].tolist(), positions[block].tolist(), strict=True))
            states = batch[f"last_{name}"].cpu().numpy()
            for i, (key, position) in enumerate(places):
                if table["t"][block[i]] and key in self._memories and self._memories[key][0] == position:
                    states[i] = self._memories[key][1]
            batch[f"last_{name}"] = torch.from_numpy(states).to(batch.device)
            result = policy.acting_outputs(batch, greedy=True)
            for (key, position), state in zip(places, result.columns[name].float().cpu().numpy(), strict=True):
                self._memories[key] = position + 1, state
            yield block, result

    def state(self) -> dict[str, Any]:
        memories = [[key, position, state.copy()] for key, (position, state) in self._memories.items()]
        return {"weights": self.policy.copy_of_weights(), "memories": memories}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.policy.restore_weights(state["weights"])
        self._memories = {key: (position, memory) for key, position, memory in state["memories"]}
