"""The tracer: it runs a torch function once, gradients included, and builds the graph of all that it computes.

It follows torch's memory. Each storage stands for a value of the graph, so a view is only other strides, and an
operation in place gives the storage a new value. A storage that was there before is memory from outside, such as a
weight, which the program reads where it lies. What depends on neither that nor the batch is a constant.
"""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributions import constraints
from torch.nn import functional

from rollick.engines.fused.arrays import total
from rollick.engines.fused.draws import RandomSource
from rollick.engines.fused.eager import (
    EagerRun,
    Signature,
    is_zero_tensor,
    memory_of,
    storage_key,
    tensors_in,
    written_by,
)
from rollick.engines.fused.graph import LARGEST_EXACT, Graph, UntraceableError, Value
from rollick.engines.fused.ops import INT64_FLOATS, Op
from rollick.engines.fused.origins import LineKeeper
from rollick.engines.fused.rules import RULES, Call
from rollick.engines.fused.strides import Shape
from rollick.kernels.instructions import INVALID
from rollick.kernels.pointers import TYPE_CODES

T = TypeVar("T")

CHECKING = "checking"
"""The port of an int64 that is set while a program is being checked. The program then stops at nothing."""

_BLANKS = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
# These read only the shape and type of their arguments.
_FACTORIES = _BLANKS | {"lift_fresh", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
# These only move elements, so they are exact in any type.
_MOVES = frozenset({"clone", "_to_copy", "cat", "stack", "index", "gather", "index_select"})
_WRAPPING = (torch.uint8, torch.int8, torch.int16)  # arithmetic in these overflows, and that in floats wouldn't
# Torch casts what these store to the type of their result.
_CASTING = frozenset(
    {"masked_fill", "index_fill", "constant_pad_nd", "scatter", "scatter_add", "index_add", "index_put"}
    | {"_index_put_impl", "put", "hardtanh", "threshold", "pow", "sum", "nansum", "cumsum"}
)
# The rules of these are right only for floats.
_FOR_FLOATS = frozenset({"addmm", "addmv", "baddbmm", "addcmul", "avg_pool2d"})
# Torch's functions that branch on data only to raise an error.
_VALIDATORS = (type(constraints.positive_definite).check.__code__, functional.gaussian_nll_loss.__code__)
_AS_NUMBER = "it turns a tensor into a Python number, as a branch on data or .item() does"


class _Geometry(NamedTuple):
    """Where a tensor's elements lie in its storage."""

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
    """Runs a function on torch, and adds what each ATen operation does to a graph, by way of its rule.

    `set_value` gives the inputs their values, `call` runs the function, and `value` finds what its results stand for.

    Args:
        graph: The graph to add to.
        source: Where random numbers come from. It sees to it that the program has them too.
    """

    def __init__(self, graph: Graph, source: RandomSource) -> None:
        super().__init__(source)
        self.graph = graph
        # These three go by `storage_key`.
        self._held: dict[int, _Held] = {}
        self._constants: set[int] = set()
        self._assertions: set[int] = set()  # the results of torch's own tests of arguments
        self._lines = LineKeeper()

    def call(self, function: Callable[[], T]) -> T:
        self._lines.outermost = inspect.currentframe()
        try:
            return super().call(function)
        finally:
            self._lines.outermost = None  # a frame keeps all its callers alive, and with them the model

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

    def set_value(self, tensor: Tensor, value: Value) -> None:
        """Have a new tensor stand for `value`."""
        if value.buffer.is_outside:  # that memory may change while the tensor doesn't
            value = self.graph.filled(value.shape, value)
        key = storage_key(tensor)
        self.own(tensor)
        self._constants.discard(key)
        self._held[key] = _Held(_Geometry.of(tensor), tensor.dtype, value.expand(tuple(tensor.shape)))

    def value(self, tensor: Tensor) -> Value:
        """The value of the graph that a tensor stands for at this point of the trace."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # noqa: SLF001 (no public form)
            value = self._value(tensor)
        return Value(self.graph, value.buffer, value.offset, value.shape, value.strides, tensor.dtype)

    def stop_if(self, condition: Value, status: int) -> None:
        """End the program's call with `status` if a single float isn't zero. Later effects wait for this."""
        operands = [condition.operand(), self.graph.port(CHECKING, INT64_FLOATS).operand()]
        self.graph.emit(Op("stop", operands, [status], written=()))

    def _is_constant(self, tensor: Tensor) -> bool:
        return not tensor.numel() or is_zero_tensor(tensor) or storage_key(tensor) in self._constants

    def _value(self, tensor: Tensor) -> Value:
        if is_zero_tensor(tensor):
            return self.graph.constant(0).expand(tuple(tensor.shape))
        if self._is_constant(tensor):
            _require_exact(tensor)
            return self.graph.constant(tensor.detach().float().numpy())
        geometry = _Geometry.of(tensor)
        held = self._held.get(storage_key(tensor))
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
        """The whole storage of a tensor from outside, as a vector of floats."""
        memory = self.graph.outside(memory_of(tensor))
        if tensor.dtype is torch.float32:
            return memory
        _require_exact(tensor)
        if tensor.dtype is torch.bfloat16 or tensor.dtype.is_complex:
            raise UntraceableError(f"it reads a stored tensor of {tensor.dtype}")
        code = TYPE_CODES[torch.empty(0, dtype=tensor.dtype).numpy().dtype]
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        return self.graph.compute("convert", (size,), [memory.operand()], [size, code], cost=size)

    def _with_values(self, argument: Any) -> Any:
        """An operation's argument with a value in place of each tensor."""
        if isinstance(argument, Tensor):
            return self.value(argument)
        if isinstance(argument, list | tuple):
            return [self._with_values(inner) for inner in argument]
        return argument

    def perform(self, operation: OpOverload, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return self._perform(operation, signature, args, kwargs)
        except UntraceableError as error:
            raise self.refusal(error) from None

    def _perform(self, operation: OpOverload, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Deal with the operations that need no rule or can't have one, and hand the others to their rules."""
        name = signature.name
        if torch.Tag.nondeterministic_seeded in operation.tags and signature.rule not in RULES:
            raise UntraceableError(f"it draws random numbers with {name}, or from a generator of its own")
        if name in _FACTORIES or all(map(self._is_constant, tensors_in([args, list(kwargs.values())]))):
            result = operation(*args, **kwargs)
            self._note_constants(result, are_blank=name in _BLANKS)
            return result
        if name == "_local_scalar_dense":
            return self._read_number(args[0])
        if name == "is_same_size":
            return operation(*args)
        if name == "_linalg_check_errors":
            self.stop_if(total(self.value(args[0])), INVALID)
            return operation(*args, **kwargs)
        if name == "add_" and self._counts_steps(args, kwargs):
            counter, step = args
            self.graph.emit(Op("count", [self.graph.outside(memory_of(counter)).operand()], [step]))
            return operation(*args, **kwargs)
        if signature.rule not in RULES:
            raise UntraceableError(f"the compiler lacks the operation {operation.overloadpacket}")
        return self._perform_by_rule(operation, signature, args, kwargs)

    def _note_constants(self, result: object, are_blank: bool) -> None:
        """Count the tensors of a result as constants. Blank ones are zeroed, so that every trace is the same."""
        for tensor in tensors_in(result):
            if not is_zero_tensor(tensor):
                if are_blank:
                    tensor.zero_()
                self._constants.add(storage_key(tensor))

    def _perform_by_rule(
        self, operation: OpOverload, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Call an operation on torch, and have what it returns and writes stand for the values of its rule."""
        # The arguments are read first, since the operation may change them.
        written_names = {name for _, name in signature.written}
        rule_args = self._with_values(args)
        rule_kwargs = {name: self._with_values(value) for name, value in kwargs.items() if name not in written_names}
        targets = written_by(signature, args, kwargs)
        for target in targets:
            self._make_variable(target)

        shapes = [target.shape for target in targets]
        result = operation(*args, **kwargs)
        if shapes != [target.shape for target in targets]:
            raise UntraceableError(f"it has {signature.name} resize the tensor in out=")
        outputs = _as_list(result)
        if not any(output is not None and output.numel() for output in outputs):
            return result
        _require_supported_types(signature, args, outputs)

        values = _apply_rule(signature.rule, Call(self.graph, operation, result), rule_args, rule_kwargs)
        new_tensors = [] if signature.written else outputs  # what writes to its arguments only returns those
        for tensor, value in zip(new_tensors, values, strict=False):
            if tensor is not None and tensor.numel():
                self.set_value(tensor, value)
        for tensor, value in zip(targets, values[len(new_tensors) :], strict=True):
            self._assign(tensor, value)
        if signature.name == "_is_all_true":
            self._assertions.add(storage_key(result))
        return result

    def _read_number(self, tensor: Tensor) -> float:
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
        is_outside = not self.owns(counter) and counter.untyped_storage().nbytes() == 8
        return is_outside and counter.dtype is torch.int64 and type(step) is int and not (kwargs or args[2:])

    def _make_variable(self, tensor: Tensor) -> None:
        """If a tensor's storage is a constant, make it an ordinary value, so that it can be written to."""
        if tensor.numel() and storage_key(tensor) in self._constants:
            whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
            self.set_value(whole, self._value(whole))

    def _assign(self, tensor: Tensor, value: Value) -> None:
        """Store `value` in an existing tensor, which may be a view of a part of its storage."""
        key = storage_key(tensor)
        geometry = _Geometry.of(tensor)
        held = self._held.get(key)
        if held is None:
            if self.graph.by_row or tensor.dtype is not torch.float32:
                when = " in acting" if self.graph.by_row else ""
                raise UntraceableError(f"it changes a stored tensor of {tensor.dtype}{when}")
            self.graph.write(self._value(tensor), value)
        elif tensor.numel() == held.value.size:
            self.set_value(tensor, value)
        else:
            whole = self.graph.blank((held.value.size,)).strided(held.geometry.shape, held.geometry.strides)
            self.graph.write(whole, held.value)
            self.graph.write(whole.strided(geometry.shape, geometry.strides, geometry.offset), value)
            self._held[key] = held._replace(value=whole)


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _apply_rule(name: str, call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Value]:
    """The values that the rule of this name gives for a call."""
    try:
        values = _as_list(RULES[name](call, *args, **kwargs))
    except (TypeError, IndexError, ZeroDivisionError) as error:  # the last two: an axis of a tensor that has none
        raise UntraceableError(f"the compiler lacks this form of {call.operation}: {error}") from error
    if name not in _CASTING or call.result.is_floating_point():
        return values
    if call.result.dtype is torch.bool:
        return [values[0].apply("ne", 0)]
    return [values[0].apply("trunc")]


def _require_supported_types(signature: Signature, args: Sequence[Any], outputs: list[Tensor | None]) -> None:
    """Refuse a call whose outputs have a type in which float32 would give other results."""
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


def _require_exact(tensor: Tensor) -> None:
    """Refuse a tensor with whole numbers that float32 would round."""
    if tensor.dtype in (torch.int64, torch.int32) and np.abs(tensor.numpy()).max(initial=0) > LARGEST_EXACT:
        raise UntraceableError(f"it has whole numbers beyond {LARGEST_EXACT:,}, which float32 can't hold")
