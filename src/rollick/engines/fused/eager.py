"""Running a torch function eagerly in the way that its program runs: the ground that tracing and checking share."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rollick.engines.fused.draws import DRAWS, Noise
from rollick.engines.fused.graph import UntraceableError
from rollick.engines.fused.rewrites import REWRITES
from rollick.spaces.tree import Array

T = TypeVar("T")

LOCK = threading.RLock()
"""Held while a function is traced or checked, since that changes modes and weights for a moment."""

# Functions that read tensors without an ATen operation: any of their arguments, or those that stand in a list.
_ESCAPES = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__deepcopy__}
_ESCAPES |= {Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.apply_, Tensor.map_, Tensor.map2_}
_READERS_OF_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_INDEXERS = {Tensor.__getitem__, Tensor.__setitem__}
_SPLITTERS = {torch.tensor_split, Tensor.tensor_split}
_AUTOGRAD = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ROUNDING = 2e-6
_SUMS = frozenset({"mm", "addmm", "bmm", "mv", "convolution", "convolution_backward", "native_layer_norm", "unroll"})
_ROUNDED = frozenset({"sum", "mean", "exp", "log", "tanh", "sigmoid", "_softmax", "_log_softmax", "std", "var"})


class Signature(NamedTuple):
    """
    Attributes:
        name: The operation's, without its overload.
        rule: That of the form that returns a new tensor.
        written: The place and name of each argument that it writes.
        is_view: Whether it returns an argument's memory, without writing to it.
        is_composite: Whether torch has it only in terms of others. Such a one arrives whole in inference mode.
    """

    name: str
    rule: str
    written: tuple[tuple[int, str], ...]
    is_view: bool
    is_composite: bool


@functools.cache
def signature_of(operation: Any) -> Signature:
    name, arguments = operation.overloadpacket.__name__, operation._schema.arguments
    written = tuple((i, own.name) for i, own in enumerate(arguments) if own.alias_info and own.alias_info.is_write)
    reshapes = torch.Tag.inplace_view in operation.tags and not name.startswith(("resize", "set"))
    is_view = reshapes or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes") or operation.is_view
    has_kernel = operation.has_kernel_for_dispatch_key
    is_composite = has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU)
    return Signature(name, name.removesuffix("_") if written else name, written, is_view, is_composite)


def written_by(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call changes."""
    if signature.name == "native_batch_norm":  # its schema doesn't tell
        return [statistic for statistic in args[3:5] if statistic is not None and args[5]]
    return list(tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in signature.written]))


def tensors_in(values: Any) -> Iterator[Tensor]:
    """Those of a tensor, or of nested lists and tuples."""
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from tensors_in(value)


def storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def memory_of(tensor: Tensor) -> Array:
    """The bytes of a tensor's whole storage, in place."""
    if tensor.device.type != "cpu" or tensor.layout is not torch.strided:
        raise UntraceableError(f"it has a tensor that is {tensor.layout} on {tensor.device}")
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


def _read_unseen(function: Any, arguments: list[Any]) -> Iterator[Tensor]:
    """The tensors whose values a torch function reads without an ATen operation."""
    if function in _ESCAPES:
        yield from tensors_in(arguments)
    elif function in _SPLITTERS:
        yield from tensors_in(arguments[1:])
    elif function in _READERS_OF_LISTS:
        yield from tensors_in([argument for argument in arguments if not isinstance(argument, Tensor)])
    elif function in _INDEXERS:
        parts = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
        yield from tensors_in([part for part in parts if not isinstance(part, Tensor)])


class _Functions(TorchFunctionMode):
    """Sees the calls of torch's Python functions, before they become ATen operations."""

    def __init__(self, run: "EagerRun") -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in _read_unseen(function, [*args, *kwargs.values()]):
            self._run.escape(function.__name__, tensor)
        self._run.note_line()
        if function in _AUTOGRAD and hasattr(torch.overrides, "redispatch_function"):
            with self:  # so that hooks and custom backward functions are seen too
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        if function not in REWRITES:
            return function(*args, **kwargs)
        try:
            return REWRITES[function](*args, **kwargs)
        except NotImplementedError as error:
            raise self._run.refusal(error) from None


def _has_no_values(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call is on the meta device, where autograd works out the shape of a gradient that it knows is zero."""
    is_meta = bool(args) and isinstance(args[0], Tensor) and args[0].is_meta
    return is_meta or kwargs.get("device") == torch.device("meta")


class EagerRun(TorchDispatchMode):
    """Runs a function on torch, with the random numbers of its program, and then undoes what it wrote.

    Args:
        noise: Where random numbers come from.
        jitter: If given, results that round are moved at random, by about as much as another order of summation would.

    Attributes:
        changes: For each tensor from outside that the function wrote: its memory, and a copy of what it was left as.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports its own compiler, which takes seconds

    def __init__(self, noise: Noise, jitter: np.random.Generator | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.noise = noise
        self.changes: list[tuple[Array, Array]] = []
        self._jitter = jitter
        self._made: dict[int, Tensor] = {}  # kept alive, so that no other storage takes their keys
        self._before: dict[int, tuple[Array, Array, torch.dtype]] = {}

    def call(self, function: Callable[[], T]) -> T:
        try:
            with torch.autocast("cpu", enabled=False), _Functions(self), self:
                return function()
        finally:
            for memory, before, dtype in self._before.values():
                if dtype is torch.float32:
                    self.changes.append((memory.view(np.float32), memory.view(np.float32).copy()))
                memory[:] = before

    def own(self, tensor: Tensor) -> None:
        """Count a tensor as made within the function."""
        self._made[storage_key(tensor)] = tensor

    def refusal(self, reason: object) -> UntraceableError:
        """The error for a function that can't be compiled."""
        return UntraceableError(str(reason))

    def escape(self, how: str, tensor: Tensor) -> None:
        """A tensor's values are about to leave torch."""

    def note_line(self) -> None:
        """A torch function is about to be called."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, kwargs = signature_of(operation), kwargs or {}
        with torch._C.DisableTorchFunction():
            if signature.is_composite:
                with self:
                    return operation._op_dk(_COMPOSITE, *args, **kwargs)
            if signature.is_view and signature.name != "lift_fresh":
                return operation(*args, **kwargs)
            if _has_no_values(args, kwargs):
                return operation(*args, **kwargs)
            if signature.name in DRAWS and kwargs.get("generator") is None:
                return self._draw(signature.name, args, kwargs)
            for tensor in written_by(signature, args, kwargs):
                key = storage_key(tensor)
                if key not in self._made and key not in self._before:
                    self._before[key] = memory_of(tensor), memory_of(tensor).copy(), tensor.dtype
            result = self.perform(operation, signature, args, kwargs)
            if not signature.written:
                for tensor in tensors_in(result):
                    if not tensor._is_zerotensor():
                        self.own(tensor)
            return result

    def _draw(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        options = {key: value for key, value in kwargs.items() if value is not None}
        out = options.pop("out", None)
        with self:
            result = DRAWS[name](self.noise, *args, **options)
            if out is None:
                return result
            if out.shape != result.shape:
                raise self.refusal(f"it has {name} resize the tensor in out=")
            return out.copy_(result)

    def perform(self, operation: Any, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call an operation that is no view."""
        result = operation(*args, **kwargs)
        if self._jitter is not None and signature.name in _SUMS | _ROUNDED:
            for tensor in tensors_in(result):
                if tensor.dtype is torch.float32 and tensor.numel():
                    values = tensor.detach().numpy()
                    size = abs(values).mean() if signature.name in _SUMS else abs(values)
                    if signature.name in ("sum", "mean"):  # its terms may cancel
                        size = operation(args[0].detach().abs().float(), *args[1:], **kwargs).numpy()
                    values += np.nan_to_num(size, posinf=0) * _ROUNDING * self._jitter.normal(size=values.shape)
        return result
