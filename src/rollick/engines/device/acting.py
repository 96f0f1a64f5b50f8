"""Acting by CUDA graphs: one for each size of batch that recurs."""

import threading
from collections.abc import Mapping
from typing import Any

import torch

from rollick.engines.device.feed import Feed, form_of
from rollick.engines.device.graphs import Graphs, Result, Work
from rollick.engines.device.rollback import TensorCopies
from rollick.engines.fused.survey import Survey
from rollick.experience.table import Table
from rollick.experience.views import Reader
from rollick.networks.batches import ROWS, PolicyBatch, Rows
from rollick.networks.devices import accelerator_of, deterministic, to_arrays
from rollick.networks.policy import Policy, Runner
from rollick.networks.torch_actor import OutputArrays, RunNetworks, TorchActor, named_outputs
from rollick.sampling.policy_actor import PolicyActor
from rollick.spaces.tree import Array


class _Acting(Work[list[tuple[str, ...]]]):
    """One call of a policy's `acting_outputs`. Its notes are the names of its tensors."""

    def __init__(self, policy: Policy, greedy: bool, rows: Rows, readers: Mapping[str, Reader]) -> None:
        self.rows = rows
        self._policy = policy
        self._greedy = greedy
        self._readers = readers

    def __call__(self, feed: Feed) -> Result[list[tuple[str, ...]]]:
        outputs = named_outputs(self._policy.acting_outputs(PolicyBatch(feed.rows(), self._readers), self._greedy))
        return Result(list(outputs.values()), list(outputs))

    def code(self) -> tuple[Mapping[str, object], list[str]]:
        return {"policy": self._policy}, []

    def copy_state(self, copies: TensorCopies) -> None:
        # The weights are left out: acting doesn't change them, and another thread may be training them.
        tensors = Survey(*self.code()).tensors
        copies.take(tensor for tensor in tensors if not isinstance(tensor, torch.nn.Parameter))


class _GraphActor(TorchActor):
    """The actor of a `GraphRunner`."""

    policy: Policy

    def networks_for(self, table: Table) -> RunNetworks:
        policy = self.policy
        run_eagerly = super().networks_for(table)
        readers = policy.view_readers(table.layout)
        device = policy.device

        def run(numbers: Array) -> OutputArrays:
            runner = policy.runner
            assert isinstance(runner, GraphRunner)
            if runner.graphs is None or not runner.graphs.is_in_use or not len(numbers):
                return run_eagerly(numbers)
            work = _Acting(policy, self.greedy, Rows(table, {ROWS: numbers}, device, version=policy.version), readers)
            kind = self.greedy, len(numbers), form_of(table.layout)
            with runner.lock, torch.inference_mode(False), torch.no_grad(), deterministic(device):
                result = runner.graphs.run(kind, work, runner.edits)
                if result is not None:
                    return dict(zip(result.notes, to_arrays(result.tensors), strict=True))
            return run_eagerly(numbers)

        return run


class GraphRunner(Runner):
    """The runner of a policy whose model has `cuda_graphs=True`.

    Attributes:
        graphs: Those of acting. None on a device without graphs, and in a copy of the policy, which acts eagerly.
        lock: Held while a graph's memory is in use.
    """

    graphs: Graphs[list[tuple[str, ...]]] | None = None

    def __init__(self, policy: Policy, reason: str) -> None:
        super().__init__(policy, reason)
        self.lock = threading.Lock()
        self._is_copy = False
        self.forget_actors()

    def __getstate__(self) -> Mapping[str, Any]:
        return {**super().__getstate__(), "graphs": None, "lock": None, "_is_copy": True}

    def forget_actors(self) -> None:
        super().forget_actors()
        device = self.policy.device
        self.graphs = None
        if not self._is_copy and device.type != "cpu" and accelerator_of(device).has_graphs:
            self.graphs = Graphs(accelerator_of(device), "Acting")

    def _make_actor(self, greedy: bool) -> PolicyActor:
        return _GraphActor(self.policy, greedy)
