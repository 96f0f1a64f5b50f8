"""CUDA graphs: a function's operations on the device are recorded once, and then run without any Python.

A graph freezes all that was Python, as a trace of the fused engine does, and the same `Watch` guards it. What changes
from call to call comes through a `Feed`, whose answers are uploaded into the same memory before every replay.
"""

import collections
import contextlib
import gc
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import optree
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rollick.engines.device.feed import Feed, Requests
from rollick.engines.device.mirror import Mirror
from rollick.engines.device.rollback import TensorCopies
from rollick.engines.fused.graph import UntraceableError
from rollick.engines.fused.tracing import trace_watched
from rollick.engines.fused.watch import Watch
from rollick.engines.global_state import LOCK
from rollick.errors import RollickError
from rollick.networks.batches import Rows
from rollick.networks.devices import Accelerator

T = TypeVar("T")

CHECK_EVERY = 10_000
"""The replays of a graph between two checks against eager torch. Its first two are checked too."""

_CALLS_BEFORE_CAPTURE = 2  # they create an optimiser's state, and show that the shapes recur
_MOST_GRAPHS = 16  # each keeps memory of its own
_REPLAYS_FOR_A_CAPTURE = 20  # fewer don't repay it
_MOST_WASTED_CAPTURES = 20
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-5

_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")
_COPIES = ("aten::_to_copy", "aten::copy_", *_INDEXING)  # indexing uploads what it is given, even one number
_CONSTANTS = ("aten::lift_fresh", "aten::scalar_tensor")


class Result(NamedTuple, Generic[T]):
    """What a `Work` returns: tensors on the device, and what the Python code found out, such as their names."""

    tensors: list[Tensor]
    notes: T


class Work(ABC, Generic[T]):
    """One call of a function that may be captured.

    Attributes:
        rows: The rows that its batch is made of, without a feed.
        mirror: The device's copy of their table, if there is one.
    """

    rows: Rows
    mirror: Mirror | None = None

    @abstractmethod
    def __call__(self, feed: Feed) -> Result[T]:
        """Run the function. Every number that may differ in a later call must come through `feed`."""

    @abstractmethod
    def code(self) -> tuple[Mapping[str, object], list[str]]:
        """The arguments of a `Watch` on the Python that the function can reach."""

    @abstractmethod
    def copy_state(self, copies: TensorCopies) -> None:
        """Have `copies` take all that the function can change."""

    def guard(self, notes: T, watch: Watch) -> Callable[[], str | None]:
        """A function that names anything frozen which has changed since now, beyond what `watch` sees.

        Raises:
            UntraceableError: The function reads something that can't be guarded.
        """
        return lambda: None


class _OnlyTheDevice(TorchDispatchMode):
    """Refuses each operation that involves the host. A graph can't hold it, or would freeze the host's values."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._harmless: dict[int, Tensor] = {}  # the host's tensors that this very call has made from constants

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operation.name().partition(".")[0]
        inputs = _tensors_in((args, kwargs))
        reads_device = any(not tensor.is_cpu for tensor in inputs)
        if reads_device and _waits(operation, name, args):
            raise UntraceableError(f"it waits for the device's values, in {name}")
        result = operation(*args, **kwargs)

        outputs = _tensors_in(result)
        if name == "aten::lift_fresh" and reads_device:  # no mode sees the upload that came before it
            raise UntraceableError("it uploads Python's numbers, as torch.tensor and a list of indices do")
        is_copy = name in _COPIES
        if is_copy and len({tensor.device for tensor in (*inputs, *outputs)}) > 1:
            raise UntraceableError("it copies a tensor between the host and the device")
        is_constant = name in _CONSTANTS and not outputs[0].dim()
        if not is_constant and any(tensor.is_cpu and id(tensor) not in self._harmless for tensor in inputs):
            raise UntraceableError(f"it uses a tensor that is on the host, in {name}")
        if is_constant or reads_device:  # a kernel may leave a number on the host for its gradient
            self._harmless |= {id(tensor): tensor for tensor in outputs if tensor.is_cpu}
        return result


def _tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in optree.tree_leaves(nested) if isinstance(leaf, Tensor)]


def _waits(operation: Any, name: str, args: Any) -> bool:
    """Whether the host needs a tensor's values for this operation: to return them, or to know a shape."""
    if name in _INDEXING:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.data_dependent_output in operation.tags or torch.Tag.dynamic_output_shape in operation.tags


class _Graph(Generic[T]):
    """The graph of one kind of work. Making it changes nothing, and doesn't do that work.

    Raises:
        UntraceableError: The work can't be captured.
    """

    def __init__(self, accelerator: Accelerator, work: Work[T]) -> None:
        self.n_replays = 0
        self._accelerator = accelerator
        self._requests = Requests(accelerator)
        self._edits_seen = -1
        with LOCK:
            notes, self._watch = trace_watched(lambda: self._rehearse(work), *work.code())
            self._guard = work.guard(notes, self._watch)
            self._answers = self._requests.answer(work.rows)
            gc.collect()  # autograd's nodes of earlier steps are tied to the stream that those ran on
            try:
                self._result, self._replay = accelerator.capture(lambda: work(self._feed(work, self._answers)))
            except RuntimeError as error:  # it may have left torch's generator unusable, so the run can't go on
                raise RollickError(
                    f"Capturing a CUDA graph failed. Use cuda_graphs=False. The cause: {error}"
                ) from error

    def _feed(self, work: Work[T], answers: Tensor) -> Feed:
        return Feed(work.rows, self._requests, answers, work.mirror)

    @contextlib.contextmanager
    def _undone(self, work: Work[T]) -> Iterator[None]:
        copies = TensorCopies(self._accelerator.device)
        work.copy_state(copies)
        try:
            yield
        finally:
            copies.restore()

    def _rehearse(self, work: Work[T]) -> T:
        """Do the work twice without effect: to learn its requests, and then to see that it needs the host no more."""
        for context in (contextlib.nullcontext(), _OnlyTheDevice()):
            feed = self._feed(work, self._requests.answer(work.rows))
            with self._undone(work), self._accelerator.warming_up(), context:
                notes = work(feed).notes
        return notes

    def change(self, edits: int) -> str | None:
        """The name of something that has changed since the capture, or None. `edits` is the policy's count of those."""
        change = self._guard()
        if change is None and (edits != self._edits_seen or self._watch.has_users_code):
            change = self._watch.change()
        self._edits_seen = edits
        return change

    def run(self, work: Work[T]) -> Result[T]:
        """Do the work by a replay. The next one overwrites the result's tensors."""
        self._requests.answer(work.rows, target=self._answers)
        expected = None
        if self.n_replays < 2 or self.n_replays % CHECK_EVERY == 0:
            with LOCK, self._undone(work):
                expected = [tensor.clone() for tensor in work(self._feed(work, self._answers)).tensors]
        self._replay()
        self.n_replays += 1
        if expected is not None and not _agree(self._result.tensors, expected):
            raise RollickError(
                "A CUDA graph doesn't agree with eager torch. Either the captured code reads something in Python that "
                "has changed unseen, such as the time, or this is a fault in Rollick. Use cuda_graphs=False."
            )
        return self._result


def _agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return False
    return all(
        torch.allclose(one.float(), other.float(), _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, equal_nan=True)
        for one, other in zip(found, expected, strict=True)
    )


class Graphs(Generic[T]):
    """A graph for each kind of work that recurs, captured again when the Python behind it has changed.

    Args:
        what: What a warning calls the work.

    Attributes:
        n_captures, n_replays: How many of each there have been.
        is_in_use: False once the work has turned out to be unfit for graphs.
    """

    def __init__(self, accelerator: Accelerator, what: str) -> None:
        self.n_captures = 0
        self.n_replays = 0
        self.is_in_use = True
        self._accelerator = accelerator
        self._what = what
        self._graphs: dict[Hashable, _Graph[T]] = {}
        self._eager_calls: collections.Counter[Hashable] = collections.Counter()
        self._wasted_captures = 0  # in a row

    def run(self, kind: Hashable, work: Work[T], edits: int) -> Result[T] | None:
        """Do the work by the graph of its `kind`. With None, nothing was done, and the caller must do it eagerly."""
        if kind in self._graphs:
            self._drop_if_changed(kind, edits)
        graph = self._graphs.get(kind) or self._capture(kind, work)
        if graph is None:
            return None
        self.n_replays += 1
        return graph.run(work)

    def give_up(self, reason: str) -> None:
        """Do without graphs from now on, and warn that this is because of the clause `reason`."""
        if self.is_in_use:
            self.is_in_use = False
            self._graphs = {}
            warnings.warn(f"{self._what} runs without CUDA graphs, since {reason}.", stacklevel=1)

    def start_anew(self) -> None:
        """Have the kinds that aren't captured yet run eagerly again before they are."""
        self._eager_calls.clear()

    def _drop_if_changed(self, kind: Hashable, edits: int) -> None:
        change = self._graphs[kind].change(edits)
        if change is None:
            return
        was_wasted = self._graphs.pop(kind).n_replays < _REPLAYS_FOR_A_CAPTURE
        self._wasted_captures = self._wasted_captures + 1 if was_wasted else 0
        if self._wasted_captures == _MOST_WASTED_CAPTURES:
            self.give_up(
                f"{change} changes so often that capturing costs more than it saves. Keep a number that moves in a "
                "tensor and change that in place, or read it with self.now in a loss"
            )

    def _capture(self, kind: Hashable, work: Work[T]) -> _Graph[T] | None:
        self._eager_calls[kind] += 1
        if not self.is_in_use or self._eager_calls[kind] <= _CALLS_BEFORE_CAPTURE or len(self._graphs) >= _MOST_GRAPHS:
            return None
        del self._eager_calls[kind]
        try:
            self._graphs[kind] = _Graph(self._accelerator, work)
        except UntraceableError as error:
            self.give_up(str(error))
            return None
        self.n_captures += 1
        return self._graphs[kind]
