"""Taking back gradient steps: all that they change is copied beforehand."""

import copy
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from rollick.engines.fused.survey import Survey
from rollick.engines.fused.watch import Watch
from rollick.engines.global_state import RandomState
from rollick.engines.optimisers import TorchOptimiser
from rollick.learning.learner import Learner
from rollick.learning.steps import HOOKS, Phase


class TensorCopies:
    """Copies of tensors, of optimisers' state and of the generators' states. Taking them never waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: list[Tensor] = []
        self._pairs: list[tuple[list[Tensor], list[Tensor]]] = []  # originals and copies, by device and type

    @torch.no_grad()
    def take(self, tensors: Iterable[Tensor], optimisers: Collection[TorchOptimiser] = ()) -> None:
        """Copy the present values. The memory of the last call is used again, if that had the same tensors."""
        self._random_state = RandomState(self._device)
        self._entries = [(optimiser.inner, _with_same_tensors(optimiser.inner.state)) for optimiser in optimisers]
        self._groups = [(group, dict(group)) for optimiser in optimisers for group in optimiser.inner.param_groups]
        tensors = [*tensors, *(tensor for optimiser in optimisers for tensor in optimiser.state_tensors())]
        if list(map(id, tensors)) != list(map(id, self._tensors)):
            self._allocate(tensors)
        for originals, copies in self._pairs:
            torch._foreach_copy_(copies, originals)

    @torch.no_grad()
    def restore(self) -> None:
        """Put everything back as it was at `take`, in the tensors that it was in."""
        self._random_state.restore()
        for optimiser, entries in self._entries:
            optimiser.state.clear()
            optimiser.state.update(entries)
        for group, options in self._groups:
            group.update(options)
        for originals, copies in self._pairs:
            torch._foreach_copy_(originals, copies)

    def _allocate(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._pairs = []  # first, so that their memory is free
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for tensor in dict.fromkeys(tensors):
            if _can_be_written(tensor):
                groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        self._pairs = [(group, list(map(torch.empty_like, group))) for group in groups.values()]


def _can_be_written(tensor: Tensor) -> bool:
    """Whether a step can change a tensor in place. An expanded one changes only with the tensor that it is of."""
    if tensor.layout is not torch.strided or tensor.is_inference() or tensor.grad_fn is not None:
        return False
    return all(stride or size <= 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _with_same_tensors(state: Any) -> Any:
    """A deep copy of an optimiser's state, or of a part of it, that holds the very same tensors."""
    if isinstance(state, dict):
        return {key: _with_same_tensors(value) for key, value in state.items()}
    return state if isinstance(state, Tensor) else copy.deepcopy(state)


def code_of(learner: Learner) -> tuple[Mapping[str, object], list[str]]:
    """The arguments of a `Watch` on all the Python that a learner's gradient steps can reach."""
    attributes = vars(learner.model)
    hooks = [name for name in HOOKS if name not in attributes or callable(attributes[name])]
    return {"policy": learner.policy, "self": learner.model}, hooks


class Rollback:
    """Brings a learner back to a mark: its tensors, optimisers, counter and settings, and the user's own attributes.

    Attributes:
        is_complete: False once a step was seen to change something that can't be put back.
    """

    def __init__(self, device: torch.device, optimisers: Collection[TorchOptimiser]) -> None:
        self.is_complete = True
        self._device = device
        self._optimisers = optimisers
        self._copies = TensorCopies(device)
        self._watch: Watch | None = None
        self._reachable: list[Tensor] = []
        self._edits_seen = -1

    def tensors(self, phase: Phase) -> list[Tensor]:
        """All tensors that a step can change, apart from the optimisers'. It holds from one `mark` to the next."""
        return [*self._reachable, *phase.changed()]

    def mark(self, learner: Learner, phase: Phase) -> None:
        """Make the present the state to go back to, from steps of this phase."""
        watch = self._watch
        edits = learner.policy.runner.edits
        may_have_changed = watch is None or watch.has_users_code or edits != self._edits_seen
        if may_have_changed and (watch is None or watch.change() or watch.drew_numbers()):
            self._watch = Watch(*code_of(learner))
            found = Survey(*code_of(learner)).tensors
            self._reachable = [*found, *learner.policy.parameters(), *learner.policy.buffers()]
            self._copies = TensorCopies(self._device)  # a tensor may have another shape by now
        self._edits_seen = edits
        self._num_updates = learner.progress.num_updates
        self._settings = dict(vars(learner.settings))
        self._copies.take(self.tensors(phase), self._optimisers)

    def go_back(self, learner: Learner) -> None:
        """Undo all steps since `mark`."""
        watch = self._watch
        assert watch is not None
        learner.progress.num_updates = self._num_updates
        vars(learner.settings).update(self._settings)
        if watch.has_users_code:
            watch.undo()
        self._copies.restore()
        change = watch.change() if watch.has_users_code else None
        if change is not None:
            self.is_complete = False
            warnings.warn(
                f"A gradient step changes {change}, which couldn't be put back when steps on {self._device} were "
                "undone. From now on the model waits for the device in every step. Keep that value in a tensor.",
                stacklevel=1,
            )
