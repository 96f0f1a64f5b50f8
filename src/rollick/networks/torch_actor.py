"""The actor of the torch engine: it calls a policy's modules, and stores the actions that follow from their outputs."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rollick.envs.recorder import write_column
from rollick.errors import BadValueError, ConfigError
from rollick.experience.table import Table
from rollick.kernels import acting
from rollick.networks.batches import BatchReader, PolicyBatch
from rollick.sampling.actors import Acting
from rollick.sampling.policy_actor import ActionHead, PolicyActor
from rollick.spaces.tree import Array

WRITTEN_BY_DECIDE = frozenset({"log_prob", "draw", "noise"})
"""The columns that `kernels.acting.decide` fills. A policy returns the values of all its other columns."""

_NO_NOISE = np.zeros((1, 0), np.float32)


class Outputs(NamedTuple):
    """A policy's results for a batch of rows, from which `kernels.acting.decide` chooses the actions.

    Attributes:
        outputs: The last layer's outputs, `[B, width]`. The policy's `head_kind` says what they mean.
        log_std: The log standard deviation of the real actions, `[B or 1, reals]`, unless `outputs` holds it.
        noise: What is added to the means, `[B, reals]`. With None, `decide` draws Gaussian noise itself.
        columns: Further values to store in the rows, by the name of their column.
    """

    outputs: Tensor
    log_std: Tensor | None = None
    noise: Tensor | None = None
    columns: Mapping[str, Tensor] = {}


class ActingPolicy(Protocol):
    """The part of `Policy` that a `TorchActor` uses. `Policy` documents each member."""

    action_head: ActionHead
    training: bool

    @property
    def device(self) -> torch.device: ...

    def eval(self) -> object: ...

    def batch_reader(self, table: Table) -> BatchReader: ...

    def acting_outputs(self, batch: PolicyBatch, greedy: bool) -> Outputs: ...


def to_float32_array(tensor: Tensor) -> Array:
    """A tensor's values as a contiguous float32 array, as kernels take them. The two may share their memory."""
    return tensor.detach().float().cpu().contiguous().numpy()


class TorchActor(PolicyActor):
    """Chooses actions by running a policy in eager torch, on any device."""

    batch_invariant = False

    def __init__(self, policy: ActingPolicy, greedy: bool) -> None:
        super().__init__(policy.action_head, greedy)
        self.policy = policy
        self.on_cpu = policy.device.type == "cpu"

    def attach_with(self, table: Table, acting_state: Array) -> Acting:
        policy = self.policy
        head = self.action_head.layout_in(table.layout)
        read_batch = policy.batch_reader(table)
        declared = set(self.columns) - WRITTEN_BY_DECIDE

        def act(rows: Array) -> int:
            if policy.training:
                policy.eval()
            with torch.inference_mode():
                outputs, log_std, noise, columns = policy.acting_outputs(read_batch(rows), self.greedy)
                output_array = to_float32_array(outputs)
                # `decide` takes an array also where it has no use for a log deviation.
                log_std_array = output_array if log_std is None else to_float32_array(log_std)
                noise_array = _NO_NOISE if noise is None else to_float32_array(noise)
            unsound = acting.decide(
                table.records, rows, self.greedy, acting_state, head, output_array, log_std_array, noise_array
            )
            try:
                if columns.keys() != declared:
                    raise BadValueError(f"it returns {sorted(columns)}, but declares {sorted(declared)}")
                for name, value in columns.items():
                    write_column(table, name, rows, value.detach().cpu().numpy(), rows.shape)
            except BadValueError as error:
                raise ConfigError(f"The policy's columns don't fit: {error}.") from None
            return unsound

        return act
