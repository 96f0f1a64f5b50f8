"""What an engine asks of a model, and what a gradient step may ask of its engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from rollick.networks.batches import PolicyBatch
from rollick.networks.policy import Policy
from rollick.spaces.tree import Array

SOME_VALUE = object()
"""For `Step.note_setting`: the step only knows that the setting isn't None."""


class Step(ABC):
    """One gradient step under way, or being traced."""

    batch: PolicyBatch

    def take(self, phase: "Phase", learner: "Learner", batch: PolicyBatch) -> None:
        """Run the phase's function on a batch, as this step."""
        self.batch, learner._step = batch, self
        try:
            with learner._methods_uncovered():
                phase.function(learner, batch)
        finally:
            learner._step = None

    @abstractmethod
    def now(self, name: str) -> Tensor:
        """One of the model's numbers that may change from update to update."""

    @abstractmethod
    def every(self, period: int) -> bool:
        """Whether this step's number, counted from 1, is a multiple of `period`."""

    @abstractmethod
    def record(self, name: str, value: Tensor) -> None:
        """Take a single number into the mean of that name."""

    @abstractmethod
    def minimize(self, loss: Tensor, group: str, only: Sequence[nn.Parameter] | None, clips: bool) -> None:
        """One step of a group's optimiser, for all its parameters or `only` some. `clips` goes by `max_grad_norm`."""

    @abstractmethod
    def stop_if(self, condition: Tensor) -> None:
        """If a single truth value holds, end this step here, and take no further one."""

    @abstractmethod
    def prioritise(self, errors: Tensor) -> None:
        """Set the priorities of the drawn rows."""

    def note_setting(self, name: str, value: Any) -> None:
        """The step has read a setting as a plain Python value."""
        return

    def note_assignment(self, name: str) -> None:
        """The step is about to change a setting."""
        return


class Learner(Protocol):
    """A model, as its engine sees it. `_step` is set while one of its gradient steps runs."""

    policy: Policy
    num_updates: int
    _step: Step | None
    _settings: Any

    def _now(self, name: str) -> float: ...

    def _ready_to_update(self) -> None: ...

    def _methods_uncovered(self) -> AbstractContextManager[None]: ...

    def _module_seed(self) -> int: ...


class Phase(NamedTuple):
    """One kind of gradient step.

    Attributes:
        function: Takes the model and a batch.
        mode: Takes the model, and puts its modules in training or evaluation mode.
        counts: Whether each step adds one to `num_updates`.
    """

    function: Callable[[Any, Any], None]
    mode: Callable[[Any], object]
    counts: bool = True


class Tallies(dict[str, Array]):
    """For each recorded name, float64 that start with a sum and a count. Each has a cache line to itself."""

    def __missing__(self, name: str) -> Array:
        self[name] = np.zeros(16)
        return self[name]

    def take_means(self) -> dict[str, float]:
        """The means since the last call."""
        means = {}
        for name, tally in self.items():
            if count := tally.item(1):
                means[name] = tally.item(0) / count
                tally.fill(0)
        return means
