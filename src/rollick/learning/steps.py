"""One gradient step: the kinds that an algorithm defines, and what a step may ask of the engine that runs it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from rollick.errors import ConfigError
from rollick.networks.batches import PolicyBatch
from rollick.spaces.tree import Array

HOOKS = ("train_step", "loss", "critic_loss", "actor_loss")
"""The methods of a model that the library calls in a gradient step, and that a user may override."""
SOME_VALUE = object()
"""For `Step.note_setting`: the step knows only that the setting isn't None."""

_STEP_METHODS = frozenset(
    {*HOOKS, "now", "record", "minimize", "every", "stop_if", "outputs", "normalized", "entropy_weight"}
)


@dataclass(frozen=True, eq=False)
class Phase:
    """One kind of gradient step. The fused engine keeps its programs by this object, so make each only once.

    Attributes:
        function: Takes a batch, and makes the step.
        set_mode: Puts the policy's modules in training or evaluation mode.
        counts: Whether each step adds one to `num_updates`.
        trained: Gives the only parameters that the step may train. Without it, all may be trained.
        changed: Gives the tensors outside the policy that the step changes in place, for a device to undo it.
    """

    function: Callable[[Any], None]
    set_mode: Callable[[], object]
    counts: bool = True
    trained: Callable[[], Sequence[nn.Parameter]] | None = None
    changed: Callable[[], Sequence[Tensor]] = tuple


class Step(ABC):
    """One gradient step that is under way, or being traced. Each engine has a subclass.

    Attributes:
        batch: The minibatch of the step.
        only: The only parameters that `minimize` may train, or None for all.
    """

    batch: PolicyBatch
    only: Sequence[nn.Parameter] | None = None

    @abstractmethod
    def now(self, name: str) -> Tensor:
        """The present value of a number that may change from update to update, as a tensor."""

    @abstractmethod
    def every(self, period: int) -> bool:
        """Whether this step's number, counted from 1, is a multiple of `period`."""

    @abstractmethod
    def record(self, name: str, value: Tensor) -> None:
        """Take a single number into the mean of that name."""

    @abstractmethod
    def minimize(self, loss: Tensor, group: str, clips: bool) -> None:
        """Take one step of a group's optimiser. If it `clips`, the gradient's norm is at most `max_grad_norm`."""

    @abstractmethod
    def stop_if(self, condition: Tensor) -> None:
        """If a single truth value holds, end this step here, and take no further one."""

    @abstractmethod
    def prioritise(self, errors: Tensor) -> None:
        """Set the priorities of the rows that were drawn from replay, by their errors."""

    def note_setting(self, name: str, value: object) -> None:
        """Note that the step has read a setting as a plain Python value."""
        return

    def note_assignment(self, name: str) -> None:
        """Note that the step is about to change a setting."""
        return


class Tallies(dict[str, Array]):
    """For each recorded name, a float64 array that starts with a sum and a count."""

    SUM = 0
    COUNT = 1

    def __missing__(self, name: str) -> Array:
        self[name] = np.zeros(16)  # a cache line to itself, since threads write to different tallies
        return self[name]

    def add(self, name: str, value: float) -> None:
        """Take a number into the mean of that name."""
        tally = self[name]
        tally[self.SUM] += value
        tally[self.COUNT] += 1

    def take_means(self, prefix: str = "") -> dict[str, float]:
        """The mean of each name that was recorded since the last call, with `prefix` before the name."""
        means = {}
        for name, tally in self.items():
            count = tally.item(self.COUNT)
            if count:
                means[prefix + name] = tally.item(self.SUM) / count
                tally.fill(0)
        return means


def single(what: str, value: object) -> Tensor:
    """A tensor of one number, without axes. `what` names the value in the error for anything else."""
    if not isinstance(value, Tensor):
        found = f"is {value!r:.80}"
    elif value.numel() != 1:
        found = f"has the shape {tuple(value.shape)}"
    else:
        return value.reshape(())
    raise ConfigError(f"{what} must be a tensor of one number, but it {found}. Take its mean, or its sum.")


@contextlib.contextmanager
def methods_uncovered(model: object) -> Iterator[None]:
    """Set aside any data that a script keeps on the model under the name of a method, such as `model.loss = 0.3`."""
    attributes = vars(model)
    hidden = [name for name in _STEP_METHODS & attributes.keys() if not callable(attributes[name])]
    data = {name: attributes.pop(name) for name in hidden}
    try:
        yield
    finally:
        attributes.update(data)
