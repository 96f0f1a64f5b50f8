"""The frozen copy of a pretrained policy that fine-tuning stays close to."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollick.experience.table import Table
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.batches import PolicyBatch
from rollick.networks.devices import deterministic, to_arrays, to_tensor
from rollick.networks.distributions import Distribution
from rollick.networks.policy import Policy
from rollick.networks.torch_actor import Outputs
from rollick.spaces.tree import Array

_OUTPUTS = "reference_outputs"
_LOG_STD = "reference_log_std"


def blank_columns(policy: ActorCritic, n_rows: int) -> dict[str, Array]:
    """Zeros, in the shape of what `Reference.columns_for` returns."""
    action = policy.space_spec.action
    widths = {_OUTPUTS: action.n_options + action.n_reals, _LOG_STD: action.n_reals}
    return {name: np.zeros((n_rows, width), np.float32) for name, width in widths.items()}


def divergence(batch: PolicyBatch, distribution: Distribution, policy: Policy) -> Tensor:
    """The mean of KL(reference || distribution), over a batch that has the columns of `Reference.columns_for`."""
    outputs = batch.rows.column(_OUTPUTS)
    log_std = batch.rows.column(_LOG_STD)
    reference = Distribution(policy.space_spec.action, outputs, log_std, batch.get("mask"), policy.action_head.squashed)
    return reference.kl(distribution).mean()


def _distribution_of(outputs: Outputs) -> list[Tensor]:
    """The actor network's outputs and the log deviations, each with a row for every row of the batch."""
    assert outputs.log_std is not None
    return [outputs.outputs.float(), outputs.log_std.float().expand(len(outputs.outputs), -1)]


def _greedy_distribution(policy: ActorCritic, batch: PolicyBatch) -> list[Tensor]:
    return _distribution_of(policy.acting_outputs(batch, greedy=True))


class _StreamState(NamedTuple):
    """The reference's recurrent state before the row at `position` of a stream."""

    position: int
    state: Array


class Reference:
    """A frozen copy of a policy.

    The copy has its own normalisation and its own recurrent state, so it goes on behaving as it did when it was made.
    """

    def __init__(self, policy: ActorCritic) -> None:
        self.policy = copy.deepcopy(policy).requires_grad_(False).eval()
        self._streams: dict[int, _StreamState] = {}  # by the stream's key

    @torch.no_grad()
    def columns_for(self, table: Table, rows: Array, device: torch.device) -> dict[str, Array]:
        """What the reference would do in these rows, which are in rising order, as columns for `divergence`."""
        policy = self.policy.to(device)
        if not policy.has_recurrent_state:
            outputs, log_std = policy.runner.each_row(_greedy_distribution, table, rows)
            return {_OUTPUTS: outputs, _LOG_STD: log_std}
        columns = blank_columns(policy, len(rows))
        with deterministic(device):
            for block, results in self._unroll(table, rows):
                for column, values in zip(columns.values(), to_arrays(_distribution_of(results)), strict=True):
                    column[np.searchsorted(rows, block)] = values
        return columns

    def _unroll(self, table: Table, rows: Array) -> Iterator[tuple[Array, Outputs]]:
        """The first row of every stream with the reference's outputs for those, then the second rows, and so on."""
        read = self.policy.batch_reader(table)
        keys = table["_key"]
        rows = rows[np.lexsort((table["_position"][rows], keys[rows]))]
        _, firsts, lengths = np.unique(keys[rows], return_index=True, return_counts=True)
        for step in range(lengths.max()):
            block = rows[firsts[lengths > step] + step]
            yield block, self._step(table, block, read(block))

    def _step(self, table: Table, rows: Array, batch: PolicyBatch) -> Outputs:
        """The outputs for one row of each of some streams, whose recurrent states move on."""
        column = self.policy.state_column
        keys = table["_key"][rows].tolist()
        positions = table["_position"][rows].tolist()
        # The stored states are those of the policy in training. They stand in only where the reference has none:
        # at an episode's start, where they are the initial state, and after a gap.
        states = batch[f"last_{column}"].cpu().numpy()
        for index, (key, position) in enumerate(zip(keys, positions, strict=True)):
            kept = self._streams.get(key)
            if table["t"][rows[index]] > 0 and kept is not None and kept.position == position:
                states[index] = kept.state
        batch[f"last_{column}"] = to_tensor(states, batch.device)

        outputs = self.policy.acting_outputs(batch, greedy=True)
        new_states = outputs.columns[column].float().cpu().numpy()
        for key, position, state in zip(keys, positions, new_states, strict=True):
            self._streams[key] = _StreamState(position + 1, state)
        return outputs

    def state_dict(self) -> dict[str, Any]:
        """The reference's weights, and its recurrent state in each stream."""
        streams = [[key, kept.position, kept.state.copy()] for key, kept in self._streams.items()]
        return {"weights": self.policy.copy_of_weights(), "memories": streams}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        self.policy.restore_weights(state["weights"])
        self._streams = {key: _StreamState(position, values) for key, position, values in state["memories"]}
