"""A gradient step on a device. It reads no value there: what the host must know goes into a report, for later."""

import enum
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollick.engines.device.feed import Feed
from rollick.engines.optimisers import TorchOptimiser
from rollick.learning.learner import Learner
from rollick.learning.steps import SOME_VALUE, Step
from rollick.networks.devices import to_tensor


class Topic(enum.Enum):
    """What an entry of a report holds."""

    METRIC = enum.auto()  # a recorded number
    GRADIENT = enum.auto()  # a loss and its gradient's norm, which must be finite for the optimiser's step to count
    STOP = enum.auto()  # the condition of a `stop_if`
    ERRORS = enum.auto()  # each row's error, for prioritised replay


class Entry(NamedTuple):
    """One entry of a report, which takes `size` of its numbers. A metric has a `name`."""

    topic: Topic
    size: int
    name: str = ""


class Report(NamedTuple):
    """What a step has for the host, in the order of the step. `numbers` is float32, or None without entries."""

    entries: list[Entry]
    numbers: Tensor | None


class HaltedError(Exception):
    """Leaves a step at a `stop_if` that holds, or before an optimiser's step on a gradient that isn't finite."""

    def __init__(self, topic: Topic) -> None:
        super().__init__(topic.name)
        self.topic = topic


class DeviceStep(Step):
    """A step that goes on past `stop_if` and `minimize` as if all were well, unless it is told otherwise.

    Args:
        graph_feed: In a step that may be captured, the feed that moving numbers come through.
        halt_at: The index of the entry at which the step is known to halt.
        read_at_once: Is given the report so far wherever the step may halt, and raises `HaltedError` if it must.

    Attributes:
        periods: The periods that `every` was asked about.
        settings: The values of the settings that the step read as plain Python.
        assigned: The settings that the step has changed.
    """

    def __init__(
        self,
        learner: Learner,
        optimisers: Mapping[str, TorchOptimiser],
        device: torch.device,
        *,
        graph_feed: Feed | None = None,
        halt_at: int | None = None,
        read_at_once: Callable[[Report], None] | None = None,
    ) -> None:
        self.periods: set[int] = set()
        self.settings: dict[str, object] = {}
        self.assigned: set[str] = set()
        self._learner = learner
        self._optimisers = optimisers
        self._device = device
        self._graph_feed = graph_feed
        self._halt_at = halt_at
        self._read_at_once = read_at_once
        self._entries: list[Entry] = []
        self._numbers: list[Tensor] = []

    def take_report(self) -> Report:
        """The entries since the last call."""
        report = Report(self._entries, torch.cat(self._numbers) if self._numbers else None)
        self._entries = []
        self._numbers = []
        return report

    def note_setting(self, name: str, value: object) -> None:
        if value is not SOME_VALUE or name not in self.settings:
            self.settings[name] = value

    def note_assignment(self, name: str) -> None:
        self.assigned.add(name)

    def now(self, name: str) -> Tensor:
        learner = self._learner
        if self._graph_feed is None:
            return torch.full((), learner.now(name), dtype=torch.float32, device=self._device)
        if name in learner.settings.fields():
            self.note_setting(name, SOME_VALUE)
        return self._graph_feed.from_host(name, lambda: torch.tensor(learner.now(name), dtype=torch.float32))

    def every(self, period: int) -> bool:
        self.periods.add(period)
        return (self._learner.progress.num_updates + 1) % period == 0

    def record(self, name: str, value: Tensor) -> None:
        self._report(Topic.METRIC, value, name)

    def stop_if(self, condition: Tensor) -> None:
        self._report(Topic.STOP, condition != 0)

    def prioritise(self, errors: Tensor) -> None:
        self._report(Topic.ERRORS, errors)

    def minimize(self, loss: Tensor, group: str, clips: bool) -> None:
        learner = self._learner
        optimiser = self._optimisers[group]
        gradient = optimiser.backward(loss, self.only, learner.ranks)
        if gradient is None:
            return
        norm = gradient.norm
        if gradient.loss_scale:  # a scaled gradient may overflow: the scaler leaves that step out
            norm = (norm / gradient.loss_scale).nan_to_num(0, posinf=0)
        checked = torch.stack([gradient.loss.float(), norm.float()])
        self._report(Topic.GRADIENT, checked)

        if clips:
            factor = (self.now("max_grad_norm") / (norm + 1e-6)).clamp(max=1)
            torch._foreach_mul_(gradient.tensors, factor)
        # A graph's rate is a float32, so the rate is one without graphs too.
        rate = self.now("learning_rate") if optimiser.is_capturable else float(np.float32(learner.now("learning_rate")))
        if self._read_at_once is not None:
            optimiser.apply(rate, learner.ranks)
        else:
            # The host will undo this step if it isn't finite. Until then, later ones must not meet NaN in the weights:
            # as an index or a probability, that would end the process.
            optimiser.apply_if_finite(rate, gradient.tensors, norm)

    def _report(self, topic: Topic, value: Tensor, name: str = "") -> None:
        if len(self._entries) == self._halt_at:
            raise HaltedError(topic)
        numbers = value.detach().to(torch.float32, copy=True).reshape(-1)  # the step may yet change `value`
        if numbers.is_cpu:
            numbers = to_tensor(numbers.numpy(), self._device)
        self._entries.append(Entry(topic, len(numbers), name))
        self._numbers.append(numbers)
        if self._read_at_once is not None and topic in (Topic.GRADIENT, Topic.STOP):
            self._read_at_once(self.take_report())


def halts(entry: Entry, numbers: list[float]) -> bool:
    """Whether a step must end at this entry, which has these numbers."""
    if entry.topic is Topic.STOP:
        return bool(numbers[0])
    return entry.topic is Topic.GRADIENT and not math.isfinite(sum(numbers))
