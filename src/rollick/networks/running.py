"""Running a policy on rows of a table, with torch. The fused engine has a subclass that compiles it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rollick.envs.recorder import write_column
from rollick.errors import BadValueError, ConfigError
from rollick.experience.table import Table
from rollick.kernels import acting
from rollick.networks.batches import PolicyBatch
from rollick.sampling.actors import Acting
from rollick.sampling.policy_actor import LiveActor, PolicyActor
from rollick.spaces.tree import Array

if TYPE_CHECKING:
    from rollick.networks.policy import Policy

RowFunction = Callable[[Any, PolicyBatch], Sequence[Tensor]]
"""Takes a policy and a batch, and returns `[rows, ...]` tensors in which each row depends on its own alone."""

WRITTEN_BY_DECIDE = frozenset({"log_prob", "draw", "noise"})
_ROWS_AT_ONCE = 1024
_NO_NOISE = np.zeros((1, 0), np.float32)


def _floats(tensor: Tensor) -> Array:
    return tensor.detach().float().cpu().contiguous().numpy()


class TorchActor(PolicyActor):
    batch_invariant = False

    def __init__(self, policy: "Policy", greedy: bool) -> None:
        super().__init__(policy.action_head, greedy)
        self.policy = policy
        self.on_cpu = policy.device.type == "cpu"

    def bind_with(self, table: Table, acting_state: Array) -> Acting:
        policy, head, read = self.policy, self.action_head.layout_in(table.layout), self.policy.batch_reader(table)
        expected = set(self.columns) - WRITTEN_BY_DECIDE

        def act(rows: Array) -> int:
            if policy.training:
                policy.eval()
            with torch.inference_mode():
                outputs, log_std, noise, columns = policy.acting_outputs(read(rows), self.greedy)
                scores = _floats(outputs)
                spread = scores if log_std is None else _floats(log_std)
                offsets = _NO_NOISE if noise is None else _floats(noise)
            unsound = acting.decide(table.records, rows, self.greedy, acting_state, head, scores, spread, offsets)
            try:
                if columns.keys() != expected:
                    raise BadValueError(f"it returns {sorted(columns)}, but declares {sorted(expected)}")
                for name, value in columns.items():
                    write_column(table, name, rows, value.detach().cpu().numpy(), rows.shape)
            except BadValueError as error:
                raise ConfigError(f"The policy's columns don't fit: {error}.") from None
            return unsound

        return act


class Runner:
    """
    Attributes:
        engine: "torch" or "fused".
        reason: Why it is that one.
        edits: How often the user's code has had a chance to change the policy.
        epsilon: The chance of a uniform action in `predict`. A warm-up doesn't raise it.
    """

    engine = "torch"

    def __init__(self, policy: "Policy", reason: str) -> None:
        self.policy = policy
        self.reason = reason
        self.edits = 0
        self.epsilon = 0.0
        self._actors: dict[bool, LiveActor] = {}

    def __getstate__(self) -> Mapping[str, Any]:
        return vars(self) | {"_actors": {}}

    def actor(self, greedy: bool) -> LiveActor:
        """The policy as it is now, in the form that a sampler runs."""
        self.refresh()
        if greedy not in self._actors:
            self._actors[greedy] = LiveActor(self._make_actor(greedy))
        return self._actors[greedy]

    def refresh(self) -> None:
        """Take in whatever was done to the policy from outside."""
        self.edits += 1

    def forget_actors(self) -> None:
        """After the policy has moved to another device."""
        self._actors = {}

    def _make_actor(self, greedy: bool) -> PolicyActor:
        return TorchActor(self.policy, greedy)

    def each_row(self, function: RowFunction, table: Table, rows: Array, ahead: int = 0) -> list[Array]:
        """A function's results in float32 for some rows, at least one, or for the states that follow them."""
        read, blocks = self.policy.eval().batch_reader(table), []
        with torch.no_grad():
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                batch = read(rows[first : first + _ROWS_AT_ONCE], ahead)
                blocks.append([_floats(result) for result in function(self.policy, batch)])
        return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]
