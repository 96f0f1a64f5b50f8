"""The frozen copy of a pretrained policy that fine-tuning stays close to."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick.experience.table import Table
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.distributions import Distribution
from rollick.networks.inputs import Tensors
from rollick.networks.policy import Outputs
from rollick.spaces.tree import Array

_ROWS_AT_ONCE = 1024


class Reference:
    """It has its own normalisation and its own recurrent state, so it goes on behaving as it did when it was copied."""

    def __init__(self, policy: ActorCritic) -> None:
        self.policy = copy.deepcopy(policy).requires_grad_(False).eval()
        # For each stream, by its key: the position that it goes on at, and the reference's state before that row.
        self._memories: dict[int, tuple[int, Array]] = {}

    @torch.no_grad()
    def study(self, table: Table, rows: Array, device: torch.device) -> None:
        """Work out what the reference would do in these rows, once for all epochs."""
        self.policy.to(device)
        blocks, results = zip(*self._walk(table, rows), strict=True)
        self._places = np.zeros(len(table["t"]), np.int64)
        self._places[np.concatenate(blocks)] = np.arange(len(rows))
        self._outputs = torch.cat([result.outputs.float() for result in results])
        spreads: list[Any] = [result.log_std for result in results]
        self._log_std = torch.cat([x.float().expand(len(b), -1) for x, b in zip(spreads, blocks, strict=True)])

    def divergence(self, batch: Tensors, distribution: Distribution) -> Tensor:
        """The mean of KL(reference || distribution) over a batch of the studied rows."""
        places, policy = torch.from_numpy(self._places[batch.source._rows]).to(batch.device), self.policy
        outputs, log_std = self._outputs[places], self._log_std[places]
        own = Distribution(policy._spec.action, outputs, log_std, batch.get("mask"), policy._conduct.squashed)
        return own.kl(distribution).mean()

    def _walk(self, table: Table, rows: Array) -> Iterator[tuple[Array, Outputs]]:
        policy, read = self.policy, self.policy._reader(table)
        if not policy._is_recurrent:
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                block = rows[first : first + _ROWS_AT_ONCE]
                yield block, policy._act(read(block), greedy=True)
            return
        # The stored states are those of the policy in training. They stand in only where the reference has none:
        # at an episode's start, where they are the initial state, and after a gap.
        keys, positions, name = table["_key"], table["_position"], policy._state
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
            result = policy._act(batch, greedy=True)
            for (key, position), state in zip(places, result.columns[name].float().cpu().numpy(), strict=True):
                self._memories[key] = position + 1, state
            yield block, result

    def state(self) -> dict[str, Any]:
        memories = [[key, position, state.copy()] for key, (position, state) in self._memories.items()]
        return {"weights": self.policy._weights(), "memories": memories}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.policy._set_weights(state["weights"])
        self._memories = {key: (position, memory) for key, position, memory in state["memories"]}
