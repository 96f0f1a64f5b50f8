"""The actor of the torch engine: it calls a policy's modules, and stores the actions that follow from their outputs."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rollick.envs.recorder import write_column
from rollick.errors import BadValueError, ConfigError
from rollick.experience.table import Table
from rollick.kernels import acting
from rollick.networks.batches import BatchReader, PolicyBatch
from rollick.networks.devices import deterministic, to_arrays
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


OutputArrays = Mapping[tuple[str, ...], Array]
"""A policy's `Outputs` on the host, under the names that `named_outputs` gives."""

RunNetworks = Callable[[Array], OutputArrays]
"""Takes the numbers of rows that wait for an action, and runs the policy on those."""


def named_outputs(outputs: Outputs) -> dict[tuple[str, ...], Tensor]:
    """Each tensor of `outputs`: a column under `("columns", name)`, and any other as float32 under `(field,)`."""
    named: dict[tuple[str, ...], Tensor] = {("outputs",): outputs.outputs.float()}
    if outputs.log_std is not None:
        named["log_std",] = outputs.log_std.float()
    if outputs.noise is not None:
        named["noise",] = outputs.noise.float()
    for name, column in outputs.columns.items():
        named["columns", name] = column
    return named


class TorchActor(PolicyActor):
    """Chooses actions by running a policy in eager torch, on any device."""

    batch_invariant = False

    def __init__(self, policy: ActingPolicy, greedy: bool) -> None:
        super().__init__(policy.action_head, greedy)
        self.policy = policy
        self.on_cpu = policy.device.type == "cpu"

    def networks_for(self, table: Table) -> RunNetworks:
        """Make the function that runs the policy on rows of `table`."""
        policy = self.policy
        read_batch = policy.batch_reader(table)
        device = policy.device

        def run(rows: Array) -> OutputArrays:
            with torch.inference_mode(), deterministic(device):
                outputs = named_outputs(policy.acting_outputs(read_batch(rows), self.greedy))
                return dict(zip(outputs, to_arrays(list(outputs.values())), strict=True))

        return run

    def attach_with(self, table: Table, acting_state: Array) -> Acting:
        policy = self.policy
        head = self.action_head.layout_in(table.layout)
        run_networks = self.networks_for(table)
        declared = set(self.columns) - WRITTEN_BY_DECIDE

        def act(rows: Array) -> int:
            if policy.training:
                policy.eval()
            arrays = run_networks(rows)
            outputs = arrays["outputs",]
            log_std = arrays.get(("log_std",), outputs)  # `decide` takes an array also where it has no use for one
            noise = arrays.get(("noise",), _NO_NOISE)
            unsound = acting.decide(table.records, rows, self.greedy, acting_state, head, outputs, log_std, noise)
            columns = {name[1]: array for name, array in arrays.items() if name[0] == "columns"}
            try:
                if columns.keys() != declared:
                    raise BadValueError(f"it returns {sorted(columns)}, but declares {sorted(declared)}")
                for name, array in columns.items():
                    write_column(table, name, rows, array, rows.shape)
            except BadValueError as error:
                raise ConfigError(f"The policy's columns don't fit: {error}.") from None
            return unsound

        return act
