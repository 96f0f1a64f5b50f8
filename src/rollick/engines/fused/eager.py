"""Running a torch function eagerly in the way that its program runs: the ground that tracing and checking share."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rollick.engines.fused.draws import DRAWS, RandomSource
from rollick.engines.fused.graph import UntraceableError
from rollick.engines.fused.rewrites import REWRITES
from rollick.spaces.tree import Array

T = TypeVar("T")

# Functions that read tensors without an ATen operation: any of their arguments, or those that stand in a list.
_ESCAPES = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__deepcopy__}
_ESCAPES |= {Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.apply_, Tensor.map_, Tensor.map2_}
_READERS_OF_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_INDEXERS = {Tensor.__getitem__, Tensor.__setitem__}
_SPLITTERS = {torch.tensor_split, Tensor.tensor_split}
_AUTOGRAD = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")

# A jittered run moves the results of these: sums by a share of their typical size, and the others of their own.
_SUMS = frozenset({"mm", "addmm", "bmm", "mv", "convolution", "convolution_backward", "native_layer_norm", "unroll"})
_ROUNDED = frozenset({"sum", "mean", "exp", "log", "tanh", "sigmoid", "_softmax", "_log_softmax", "std", "var"})
_JITTER_SHARE = 2e-6


@contextlib.contextmanager
def keeping_modes(policy: nn.Module) -> Iterator[None]:
    """A context after which each module is in training or evaluation mode as it was before."""
    modes = [(module, module.training) for module in policy.modules()]
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


class Signature(NamedTuple):
    """What tracing has to know about an ATen operation.

    Attributes:
        name: The operation's name, without its overload.
        rule: The name of its form that returns a new tensor, under which its rule is found.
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
def signature_of(operation: OpOverload) -> Signature:
    """Read an ATen operation's schema and tags."""
    name = operation.overloadpacket.__name__
    arguments = operation._schema.arguments  # noqa: SLF001 (torch has no public form)
    written = tuple(
        (place, argument.name)
        for place, argument in enumerate(arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    reshapes_in_place = torch.Tag.inplace_view in operation.tags and not name.startswith(("resize", "set"))
    has_kernel = operation.has_kernel_for_dispatch_key
    return Signature(
        name=name,
        rule=name.removesuffix("_") if written else name,
        written=written,
        is_view=reshapes_in_place or name in _UNMARKED_VIEWS or operation.is_view,
        is_composite=has_kernel(_COMPOSITE) and not has_kernel(torch.DispatchKey.CPU),
    )


def written_by(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call changes."""
    if signature.name == "native_batch_norm":  # its schema doesn't tell
        _x, _weight, _bias, running_mean, running_variance, training, *_ = args
        return list(tensors_in([running_mean, running_variance])) if training else []
    arguments = [args[place] if place < len(args) else kwargs.get(name) for place, name in signature.written]
    return list(tensors_in(arguments))


def tensors_in(values: object) -> Iterator[Tensor]:
    """The tensors in nested lists and tuples, or a single tensor itself."""
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from tensors_in(value)


def storage_key(tensor: Tensor) -> int:
    """A number that is the same for all tensors that share a storage, for as long as that lives."""
    key: int = tensor.untyped_storage()._cdata  # noqa: SLF001 (torch has no public form)
    return key


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether a tensor is autograd's stand-in for a gradient that it knows is zero. Such a one has no storage."""
    return tensor._is_zerotensor()  # noqa: SLF001 (torch has no public form)


def memory_of(tensor: Tensor) -> Array:
    """The bytes of a tensor's whole storage, in place."""
    if tensor.device.type != "cpu" or tensor.layout is not torch.strided:
        raise UntraceableError(f"it has a tensor that is {tensor.layout} on {tensor.device}")
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


def _read_unseen(function: Callable[..., Any], arguments: list[Any]) -> Iterator[Tensor]:
    """The tensors whose values a torch function reads without an ATen operation."""
    if function in _ESCAPES:
        yield from tensors_in(arguments)
    elif function in _SPLITTERS:
        yield from tensors_in(arguments[1:])
    elif function in _READERS_OF_LISTS:
        yield from tensors_in([argument for argument in arguments if not isinstance(argument, Tensor)])
    elif function in _INDEXERS:
        index = arguments[1]
        parts = index if isinstance(index, tuple) else (index,)
        yield from tensors_in([part for part in parts if not isinstance(part, Tensor)])


class _FunctionMode(TorchFunctionMode):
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


class _SavedStorage(NamedTuple):
    """The bytes of a storage from outside, in place, and a copy from before the function wrote to them."""

    memory: Array
    before: Array
    dtype: torch.dtype


class EagerRun(TorchDispatchMode):
    """Runs a function on torch, with the random numbers of its program, and then undoes what it wrote.

    Args:
        source: Where random numbers come from.
        jitter: If given, results that round are moved at random, by about as much as another order of summation would.

    Attributes:
        changes: For each tensor from outside that the function wrote: its memory, and a copy of what it was left as.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports its own compiler, which takes seconds

    def __init__(self, source: RandomSource, jitter: np.random.Generator | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.changes: list[tuple[Array, Array]] = []
        self._source = source
        self._jitter = jitter
        self._made: dict[int, Tensor] = {}  # kept alive, so that no other storage takes their keys
        self._saved: dict[int, _SavedStorage] = {}

    def call(self, function: Callable[[], T]) -> T:
        """Return what `function` does under this run, and put back the tensors from outside that it wrote."""
        try:
            with torch.autocast("cpu", enabled=False), _FunctionMode(self), self:
                return function()
        finally:
            for memory, before, dtype in self._saved.values():
                if dtype is torch.float32:
                    floats = memory.view(np.float32)
                    self.changes.append((floats, floats.copy()))
                memory[:] = before

    def own(self, tensor: Tensor) -> None:
        """Count a tensor as made within the function."""
        self._made[storage_key(tensor)] = tensor

    def owns(self, tensor: Tensor) -> bool:
        """Whether a tensor's storage was made within the function."""
        return storage_key(tensor) in self._made

    def refusal(self, reason: object) -> UntraceableError:
        """The error for a function that can't be compiled."""
        return UntraceableError(str(reason))

    def escape(self, how: str, tensor: Tensor) -> None:
        """Called before the torch function named `how` takes a tensor's values out of torch. Tracers refuse that."""

    def note_line(self) -> None:
        """Called before each torch function, so that a tracer can note the user's line."""

    def __torch_dispatch__(self, operation: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature = signature_of(operation)
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():  # noqa: SLF001 (torch has no public form)
            if signature.is_composite:
                with self:
                    return operation._op_dk(_COMPOSITE, *args, **kwargs)  # noqa: SLF001 (likewise)
            if signature.is_view and signature.name != "lift_fresh":
                return operation(*args, **kwargs)
            if _has_no_values(args, kwargs):
                return operation(*args, **kwargs)
            if signature.name in DRAWS and kwargs.get("generator") is None:
                return self._draw(signature.name, args, kwargs)
            for tensor in written_by(signature, args, kwargs):
                self._save(tensor)
            result = self.perform(operation, signature, args, kwargs)
            if not signature.written:
                for tensor in tensors_in(result):
                    if not is_zero_tensor(tensor):
                        self.own(tensor)
            return result

    def _save(self, tensor: Tensor) -> None:
        """Keep a copy of a storage from outside, before the first write to it."""
        key = storage_key(tensor)
        if key not in self._made and key not in self._saved:
            memory = memory_of(tensor)
            self._saved[key] = _SavedStorage(memory, memory.copy(), tensor.dtype)

    def _draw(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call the stand-in for a random operation. The operations that it is made of come back to this mode."""
        options = {key: value for key, value in kwargs.items() if value is not None}
        out = options.pop("out", None)
        with self:
            result = DRAWS[name](self._source, *args, **options)
            if out is None:
                return result
            if out.shape != result.shape:
                raise self.refusal(f"it has {name} resize the tensor in out=")
            return out.copy_(result)

    def perform(self, operation: OpOverload, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call an operation that is no view and draws nothing, and return its result."""
        result = operation(*args, **kwargs)
        if self._jitter is None or signature.name not in _SUMS | _ROUNDED:
            return result
        for tensor in tensors_in(result):
            if tensor.dtype is not torch.float32 or not tensor.numel():
                continue
            values = tensor.detach().numpy()
            if signature.name in ("sum", "mean"):  # its terms may cancel
                size = operation(args[0].detach().abs().float(), *args[1:], **kwargs).numpy()
            elif signature.name in _SUMS:
                size = abs(values).mean()
            else:
                size = abs(values)
            values += np.nan_to_num(size, posinf=0) * _JITTER_SHARE * self._jitter.normal(size=values.shape)
        return result
