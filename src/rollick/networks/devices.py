"""Devices other than the CPU: how data gets there and back, and all calls that are particular to one kind of them.

To *wait* for a device is to stop until it has done all that it was given. Any read of a tensor's values waits.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from rollick.spaces.tree import Array

T = TypeVar("T")


class Accelerator:
    """A device that isn't the CPU. This class assumes little of it, and its subclasses know more.

    Attributes:
        has_float64: Whether it computes in float64. If not, such values are sent as float32.
        has_fused_adam: Whether torch's Adam and AdamW can take a step there in one kernel.
        has_graphs: Whether `capture` works.
        pins_memory: Whether uploads go through pinned memory, which lets the host go on while they are under way.
    """

    has_float64: ClassVar[bool] = True
    has_fused_adam: ClassVar[bool] = False
    has_graphs: ClassVar[bool] = False
    pins_memory: ClassVar[bool] = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._library: Any = torch.get_device_module(device.type)  # such as `torch.cuda`

    def type_for(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The type that values of this type have on the device."""
        if dtype == np.float64 and not self.has_float64:
            return np.dtype(np.float32)
        return computable_type(dtype)

    def staging(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> Tensor:
        """New host memory to fill, and then to give to `send`. It must not be written after that."""
        return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=self.pins_memory)

    def send(self, staged: Tensor, target: Tensor | None = None) -> Tensor:
        """Copy `staging` memory to the device, into `target` or else a new tensor. From pinned memory, none waits."""
        if target is None:
            return staged.to(self.device, non_blocking=self.pins_memory)
        return target.copy_(staged, non_blocking=self.pins_memory)

    def upload(self, array: Array) -> Tensor:
        """A copy of an array on the device."""
        staged = self.staging(array.shape, torch_type(self.type_for(array.dtype)))
        staged.numpy()[...] = array
        return self.send(staged)

    def wait(self) -> None:
        """Return once the device has done all that it was given."""
        torch.zeros((), device=self.device).item()

    def free_memory(self) -> int:
        """The bytes that new tensors can still take. It is 0 for a device that doesn't tell."""
        if not hasattr(self._library, "mem_get_info"):
            return 0
        unclaimed, _ = self._library.mem_get_info(self.device)
        cached = self._library.memory_reserved(self.device) - self._library.memory_allocated(self.device)
        return int(unclaimed + cached)

    def random_state(self) -> Tensor:
        """The state of the device's global generator."""
        state: Tensor = self._library.get_rng_state(self.device)
        return state

    def set_random_state(self, state: Tensor) -> None:
        """Take back what `random_state` gave."""
        self._library.set_rng_state(state, self.device)

    def seed(self, seed: int) -> None:
        """Seed the global generator of this device, and of no other."""
        with self._library.device(self.device):
            self._library.manual_seed(seed)

    def warming_up(self) -> contextlib.AbstractContextManager[None]:
        """The context in which a function must have run before its `capture`."""
        raise NotImplementedError

    def capture(self, function: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Call `function`, and record its operations on the device without running them.

        Returns:
            Its result, and a function that runs the operations, which fills the tensors in that result.
        """
        raise NotImplementedError


class Cuda(Accelerator):
    """A GPU that torch reaches through `torch.cuda`."""

    has_fused_adam = True
    has_graphs = True
    pins_memory = True

    @functools.cached_property
    def _capturing_stream(self) -> Any:
        """CUDA can't capture the default stream."""
        return self._library.Stream(self.device)

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        usual_stream = self._library.current_stream(self.device)
        self._capturing_stream.wait_stream(usual_stream)
        try:
            with self._library.stream(self._capturing_stream):
                yield
        finally:
            usual_stream.wait_stream(self._capturing_stream)

    def capture(self, function: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        cuda = self._library
        graph = cuda.CUDAGraph()
        self._forget_workspaces()
        try:
            # `cuda.graph` sets the stream too, but doesn't set it back if the capture fails.
            with cuda.device(self.device), cuda.stream(self._capturing_stream):
                # Other threads may be acting on the device meanwhile.
                recording = cuda.graph(graph, stream=self._capturing_stream, capture_error_mode="thread_local")
                with recording:
                    return function(), graph.replay
        finally:
            self._forget_workspaces()

    def _forget_workspaces(self) -> None:
        """Have the next matrix product get new scratch memory, which within a capture belongs to that graph alone.

        Otherwise all graphs of a stream share theirs, and torch frees it as soon as any one of them is deleted. Torch's
        own compiler makes this call before and after each capture too.
        """
        torch._C._cuda_clearCublasWorkspaces()  # noqa: SLF001


class Mps(Accelerator):
    """Apple's GPU, of which a machine has one."""

    has_float64 = False

    def free_memory(self) -> int:
        return int(self._library.recommended_max_memory() - self._library.current_allocated_memory())

    def seed(self, seed: int) -> None:
        self._library.manual_seed(seed)


ACCELERATORS: dict[str, type[Accelerator]] = {"cuda": Cuda, "mps": Mps}
"""The class for each type of device that has one of its own."""


@functools.cache
def accelerator_of(device: torch.device) -> Accelerator:
    """The accelerator that is this device, which isn't the CPU."""
    return ACCELERATORS.get(device.type, Accelerator)(device)


def computable_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type itself, or int64 for an unsigned one beyond a byte, for which torch has few operations."""
    if dtype.kind == "u" and dtype.itemsize > 1:
        return np.dtype(np.int64)
    return dtype


@functools.cache
def torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    """Torch's name for a type of NumPy's."""
    return torch.from_numpy(np.empty(0, dtype)).dtype


def to_tensor(array: Array, device: torch.device) -> Tensor:
    """An array as a tensor of a type that `device` computes in. On the CPU, the two may share their memory."""
    if device.type != "cpu":
        return accelerator_of(device).upload(array)
    if array.dtype.kind == "u":
        array = array.astype(computable_type(array.dtype), copy=False)
    return torch.from_numpy(array)


def to_arrays(tensors: Sequence[Tensor]) -> list[Array]:
    """Tensors as contiguous arrays, which may share their memory. Those of one device and type cost one wait in all."""
    arrays: dict[int, Array] = {}
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.is_cpu:
            arrays[index] = tensor.detach().contiguous().numpy()
        else:
            groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    for indices in groups.values():
        joined = torch.cat([tensors[index].detach().reshape(-1) for index in indices]).cpu().numpy()
        start = 0
        for index in indices:
            end = start + tensors[index].numel()
            arrays[index] = joined[start:end].reshape(tensors[index].shape)
            start = end
    return [arrays[index] for index in range(len(tensors))]


class _Determinism:
    """A context in which torch chooses kernels that give the same bits every time, and warns where it has none.

    The settings are global. So of contexts that overlap, as in threads, the first sets them and the last restores them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._as_found: dict[str, bool] = {}

    def __enter__(self) -> None:
        with self._lock:
            self._depth += 1
            if self._depth > 1:
                return
            self._as_found = {
                "algorithms": torch.are_deterministic_algorithms_enabled(),
                "only_warns": torch.is_deterministic_algorithms_warn_only_enabled(),
                "fills_new_tensors": torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
                "cudnn": torch.backends.cudnn.deterministic,
                "cudnn_times_kernels": torch.backends.cudnn.benchmark,
            }
            wanted = {"cudnn": True, "cudnn_times_kernels": False}
            if not self._as_found["algorithms"]:  # or else the user's own choice of these holds
                wanted |= {"algorithms": True, "only_warns": True, "fills_new_tensors": False}
            self._set(**self._as_found | wanted)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._set(**self._as_found)

    @staticmethod
    def _set(
        algorithms: bool, only_warns: bool, fills_new_tensors: bool, cudnn: bool, cudnn_times_kernels: bool
    ) -> None:
        # The public `use_deterministic_algorithms` also imports torch's compiler, and overwrites a setting of that.
        torch._C._set_deterministic_algorithms(algorithms, warn_only=only_warns)  # noqa: SLF001
        torch.utils.deterministic.fill_uninitialized_memory = fills_new_tensors  # type: ignore[attr-defined]
        torch.backends.cudnn.deterministic = cudnn
        torch.backends.cudnn.benchmark = cudnn_times_kernels


_DETERMINISM = _Determinism()
_NOTHING = contextlib.nullcontext()


def deterministic(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """The context for running networks on `device`, so that a run is a function of its seed. The CPU needs none."""
    return _NOTHING if device.type == "cpu" else _DETERMINISM
