"""The tracer: it runs a torch function once, gradients included, and builds the graph of all that it computes.

It follows torch's memory. Each storage stands for a value of the graph, so a view is only other strides, and an
operation in place gives the storage a new value. A storage that was there before is memory from outside, such as a
weight, which the program reads where it lies. What depends on neither that nor the batch is a constant.
"""

import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn import functional

from rollick.engines.fused.arrays import total
from rollick.engines.fused.draws import Noise
from rollick.engines.fused.eager import EagerRun, Signature, memory_of, storage_key, tensors_in, written_by
from rollick.engines.fused.graph import LARGEST_EXACT, Graph, Op, Shape, UntraceableError, Value
from rollick.engines.fused.origins import LineKeeper
from rollick.engines.fused.rules import RULES, Call
from rollick.kernels.instructions import INVALID
from rollick.kernels.pointers import TYPE_CODES

T = TypeVar("T")

CHECKING = "checking"
"""The port of an int64 that is set while a program is being checked. The program then stops at nothing."""

_BLANKS = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
# These read only the shape and type of their arguments.
_FACTORIES = _BLANKS | {"lift_fresh", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_MOVES = frozenset({"clone", "_to_copy", "cat", "stack", "index", "gather", "index_select"})
_WRAPPING = (torch.uint8, torch.int8, torch.int16)
# Torch casts what these store to the type of their result. The rules of the others would need floats to be right.
_CASTING = frozenset(
    {"masked_fill", "index_fill", "constant_pad_nd", "scatter", "scatter_add", "index_add", "index_put"}
    | {"_index_put_impl", "put", "hardtanh", "threshold", "pow", "sum", "nansum", "cumsum"}
)
_FOR_FLOATS = frozenset({"addmm", "addmv", "baddbmm", "addcmul", "avg_pool2d"})
# Torch's functions that branch on data only to raise an error.
_VALIDATORS = (type(constraints.positive_definite).check.__code__, functional.gaussian_nll_loss.__code__)
_AS_NUMBER = "it turns a tensor into a Python number, as a branch on data or .item() does"


class _Geometry(NamedTuple):
    offset: int
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, tensor: Tensor) -> "_Geometry":
        return cls(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


class _Held(NamedTuple):
    """What a storage holds: the value of the tensor with that geometry, which covers it. Its own layout is free."""

    geometry: _Geometry
    dtype: torch.dtype
    value: Value


class Tracer(EagerRun):
    def __init__(self, graph: Graph, noise: Noise) -> None:
        super().__init__(noise)
        self.graph = graph
        self._held: dict[int, _Held] = {}
        self._constants: set[int] = set()
        self._assertions: set[int] = set()
        self._lines = LineKeeper()

    def call(self, function: Callable[[], T]) -> T:
        self._lines.outermost = sys._getframe()
        return super().call(function)

    def refusal(self, reason: object) -> UntraceableError:
        return UntraceableError(f"{reason}{self._lines.place()}")

    def note_line(self) -> None:
        self._lines.note()

    def escape(self, how: str, tensor: Tensor) -> None:
        if self._is_constant(tensor):
            return
        if how in ("__float__", "__int__", "__index__"):
            raise self.refusal(_AS_NUMBER)
        if how in ("tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__"):
            raise self.refusal("it makes a tensor from a list of tensors, where torch.stack would do")
        raise self.refusal(f"it takes a tensor's values out of torch with {how}")

    def bind(self, tensor: Tensor, value: Value) -> None:
        """Have a new tensor stand for `value`."""
        if value.buffer.is_outside:  # that memory may change while the tensor doesn't
            value = self.graph.filled(value.shape, value)
        key = storage_key(tensor)
        self.own(tensor)
        self._constants.discard(key)
        self._held[key] = _Held(_Geometry.of(tensor), tensor.dtype, value.expand(tuple(tensor.shape)))

    def value(self, tensor: Tensor) -> Value:
        """What a tensor stands for now."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            value = self._value(tensor)
        return Value(self.graph, value.buffer, value.offset, value.shape, value.strides, tensor.dtype)

    def stop_if(self, condition: Value, status: int) -> None:
        """End the program's call with `status` if a single float isn't zero. Later effects wait for this."""
        operands = [condition.operand(), self.graph.port(CHECKING, 2).operand()]
        self.graph.emit(Op("stop", operands, [status], written=()))

    def _is_constant(self, tensor: Tensor) -> bool:
        return not tensor.numel() or tensor._is_zerotensor() or storage_key(tensor) in self._constants

    def _value(self, tensor: Tensor) -> Value:
        if tensor._is_zerotensor():
            return self.graph.constant(0).expand(tuple(tensor.shape))
        if self._is_constant(tensor):
            _require_exact(tensor)
            return self.graph.constant(tensor.detach().float().numpy())
        geometry, held = _Geometry.of(tensor), self._held.get(storage_key(tensor))
        if held is None:
            whole = self._outside(tensor)
        elif held.dtype is not tensor.dtype:
            raise UntraceableError(f"it views {held.dtype} as {tensor.dtype}")
        elif held.geometry == geometry:
            return held.value
        elif held.value.is_uniform:
            return held.value.strided(geometry.shape, [0] * len(geometry.shape))
        else:
            whole = held.value.laid_out(held.geometry.strides)
        return whole.strided(geometry.shape, geometry.strides, geometry.offset)

    def _outside(self, tensor: Tensor) -> Value:
        memory = self.graph.outside(memory_of(tensor))
        if tensor.dtype is torch.float32:
            return memory
        _require_exact(tensor)
        if tensor.dtype is torch.bfloat16 or tensor.dtype.is_complex:
            raise UntraceableError(f"it reads a stored tensor of {tensor.dtype}")
        code = TYPE_CODES[torch.empty(0, dtype=tensor.dtype).numpy().dtype]
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        return self.graph.compute("convert", (size,), [memory.operand()], [size, code], size)

    def _lowered(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self.value(argument)
        if isinstance(argument, list | tuple):
            return [self._lowered(inner) for inner in argument]
        return argument

    def perform(self, operation: Any, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return self._perform(operation, signature, args, kwargs)
        except UntraceableError as error:
            raise self.refusal(error) from None

    def _perform(self, operation: Any, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, targets = signature.name, written_by(signature, args, kwargs)
        if torch.Tag.nondeterministic_seeded in operation.tags and signature.rule not in RULES:
            raise UntraceableError(f"it draws random numbers with {name}, or from a generator of its own")
        if name in _FACTORIES or all(map(self._is_constant, tensors_in([args, list(kwargs.values())]))):
            result = operation(*args, **kwargs)
            for tensor in tensors_in(result):
                if not tensor._is_zerotensor():
                    self._constants.add(storage_key(tensor.zero_() if name in _BLANKS else tensor))
            return result
        if name == "_local_scalar_dense":
            return self._read_number(args[0])
        if name == "is_same_size":
            return operation(*args)
        if name == "_linalg_check_errors":
            self.stop_if(total(self.value(args[0])), INVALID)
            return operation(*args, **kwargs)
        if name == "add_" and self._counts_steps(args, kwargs):
            self.graph.emit(Op("count", [self.graph.outside(memory_of(args[0])).operand()], [args[1]]))
            return operation(*args, **kwargs)
        if signature.rule not in RULES:
            raise UntraceableError(f"the compiler lacks the operation {operation.overloadpacket}")
        # The arguments are read first, since the operation may change them.
        written = {key for _, key in signature.written}
        values, options = self._lowered(args), {k: self._lowered(v) for k, v in kwargs.items() if k not in written}
        for target in targets:
            self._make_variable(target)
        shapes = [target.shape for target in targets]
        result = operation(*args, **kwargs)
        if shapes != [target.shape for target in targets]:
            raise UntraceableError(f"it has {name} resize the tensor in out=")
        outputs = list(result) if isinstance(result, list | tuple) else [result]
        if not any(output is not None and output.numel() for output in outputs):
            return result
        self._check_types(signature, args, outputs)
        try:
            lowered = RULES[signature.rule](Call(self.graph, operation, result), *values, **options)
        except (TypeError, IndexError, ZeroDivisionError) as error:  # the last two: an axis of a tensor that has none
            raise UntraceableError(f"the compiler lacks this form of {operation}: {error}") from error
        lowered = list(lowered) if isinstance(lowered, list | tuple) else [lowered]
        if signature.rule in _CASTING and not result.is_floating_point():
            lowered = [lowered[0].apply("ne", 0) if result.dtype is torch.bool else lowered[0].apply("trunc")]
        if signature.written:
            outputs = []
        for tensor, value in zip(outputs, lowered, strict=False):
            if tensor is not None and tensor.numel():
                self.bind(tensor, value)
        for tensor, value in zip(targets, lowered[len(outputs) :], strict=True):
            self._assign(tensor, value)
        if name == "_is_all_true":
            self._assertions.add(storage_key(result))
        return result

    def _read_number(self, tensor: Tensor) -> Any:
        """Only the tests by which torch validates arguments, as `torch.distributions` do, may leave torch."""
        if storage_key(tensor) in self._assertions:
            self.stop_if(self.value(tensor).apply("eq", 0), INVALID)
        elif any(frame.f_code in _VALIDATORS for frame, _ in traceback.walk_stack(None)):
            self.stop_if(self.value(tensor).apply("ne", tensor.item()), INVALID)
        else:
            raise UntraceableError(_AS_NUMBER)
        return tensor.item()

    def _counts_steps(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether a call of `add_` moves a counter from outside on, as batch norm does."""
        counter, step = args[:2]
        is_outside = storage_key(counter) not in self._made and counter.untyped_storage().nbytes() == 8
        return is_outside and counter.dtype is torch.int64 and type(step) is int and not (kwargs or args[2:])

    def _check_types(self, signature: Signature, args: Sequence[Any], outputs: list[Tensor | None]) -> None:
        given = {tensor.dtype for tensor in tensors_in(args)}
        for output in outputs:
            if output is None or output.dtype in (torch.float32, torch.bool):
                continue
            is_moved = signature.rule in _MOVES and given <= {output.dtype, torch.int64}
            is_inexact = output.dtype.is_floating_point or output.dtype.is_complex or output.dtype in _WRAPPING
            if is_inexact and not is_moved and given != {torch.bool}:
                raise UntraceableError(f"it computes {signature.name} in {output.dtype}, and programs in float32")
            if signature.rule in _FOR_FLOATS:
                raise UntraceableError(f"it uses {signature.name} on whole numbers")
            _require_exact(output)

    def _make_variable(self, tensor: Tensor) -> None:
        """Before a constant's storage is written with what isn't constant."""
        if tensor.numel() and storage_key(tensor) in self._constants:
            whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
            self.bind(whole, self._value(whole))

    def _assign(self, tensor: Tensor, value: Value) -> None:
        key, geometry = storage_key(tensor), _Geometry.of(tensor)
        held = self._held.get(key)
        if held is None:
            if self.graph.by_row or tensor.dtype is not torch.float32:
                raise UntraceableError(
                    f"it changes a stored tensor of {tensor.dtype}{' in acting' * self.graph.by_row}"
                )
            self.graph.write(self._value(tensor), value)
        elif tensor.numel() == held.value.size:
            self.bind(tensor, value)
        else:
            whole = self.graph.blank((held.value.size,)).strided(held.geometry.shape, held.geometry.strides)
            self.graph.write(whole, held.value)
            self.graph.write(whole.strided(geometry.shape, geometry.strides, geometry.offset), value)
            self._held[key] = held._replace(value=whole)


def _require_exact(tensor: Tensor) -> None:
    if tensor.dtype in (torch.int64, torch.int32) and np.abs(tensor.numpy()).max(initial=0) > LARGEST_EXACT:
        raise UntraceableError(f"it has whole numbers beyond {LARGEST_EXACT:,}, which float32 can't hold")
