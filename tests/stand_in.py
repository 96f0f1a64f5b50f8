"""A stand-in for a GPU: the torch device "standin", whose tensors compute on the CPU.

Like a GPU, it refuses to mix its tensors with the host's. It counts uploads and waits, has a random generator of its
own, and can refuse float64 as MPS does. Its graphs record operations with all their Python arguments, as CUDA's do.
Rollick drives it through `Cuda`, so `Library` has what that class uses of `torch.cuda`.

Importing this module changes torch for good, so only a process of its own may do that.
"""

import collections
import contextlib
import functools
import types
import warnings

import torch
from torch import nn
from torch.utils import backend_registration

from rollick.networks import devices

aten = torch.ops.aten
NAME = "standin"

counts = collections.Counter()
"""Of "waits", "uploads", "bytes" uploaded, and graphs' "replays"."""
state = types.SimpleNamespace(has_float64=True, free_memory=1 << 30, recording=None, warns_of_waits=False)
state.has_workspace = False
_generator = torch.Generator()


class Graph:
    def __init__(self):
        self.calls = []
        self.overwritten = []

    def replay(self):
        counts["replays"] += 1
        with torch.no_grad():
            for operation, args, kwargs, results in self.calls:
                for result, new in zip(results, _tensors(_compute(operation, args, kwargs)), strict=True):
                    if result.untyped_storage().data_ptr() != new.untyped_storage().data_ptr():
                        result.copy_(new)


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        state.has_workspace = True  # work on a stream leaves it one


class Library(backend_registration._DummyBackendModule):
    CUDAGraph = Graph
    Stream = current_stream = Stream
    device = stream = contextlib.nullcontext

    def manual_seed(self, seed):
        _generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, new_state, device=None):
        _generator.set_state(new_state)

    def mem_get_info(self, device):
        return state.free_memory, 1 << 40

    def memory_reserved(self, device):
        return 0

    memory_allocated = memory_reserved

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def set_sync_debug_mode(self, mode):
        state.warns_of_waits = mode == "warn"

    def synchronize(self, device=None):
        pass

    @contextlib.contextmanager
    def graph(self, graph, stream, capture_error_mode):
        """Operations do run, for the sake of their shapes, and are then undone."""
        assert not state.has_workspace, "Torch would free this graph's cuBLAS workspace along with any other graph."
        random_state = _generator.get_state()
        state.recording = graph
        try:
            yield
        finally:
            state.recording = None
            _generator.set_state(random_state)
            for tensor, before in reversed(graph.overwritten):
                tensor.copy_(before)
            graph.overwritten = []


backend_registration._setup_privateuseone_for_python_backend(NAME, Library())
DEVICE = torch.device(NAME, 0)


class StandIn(devices.Cuda):
    has_float64 = property(lambda self: state.has_float64)

    def staging(self, shape, dtype=torch.uint8):
        staged = torch.empty(tuple(shape), dtype=dtype)  # this torch may be built without pinned memory
        staged.stands_for_pinned = True
        return staged

    def _forget_workspaces(self):
        state.has_workspace = False


devices.ACCELERATORS[NAME] = StandIn


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64 and not state.has_float64:
            raise TypeError("The device has no float64.")
        with _outside_inference_mode():
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
            )
        tensor.values_ = values
        return tensor

    def __repr__(self):
        return f"OnDevice({self.values_})"

    def __deepcopy__(self, memo):
        copied = self.detach().clone()
        memo[id(self)] = nn.Parameter(copied, self.requires_grad) if isinstance(self, nn.Parameter) else copied
        return memo[id(self)]

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


def _outside_inference_mode():
    """A wrapper can't be a view in that mode."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()


@functools.cache
def _tags(operation):
    return {tag.name for tag in operation.tags}


def _map(function, values):
    """A list or tuple like `values`, with `function` applied to the tensors in it and in its lists."""
    mapped = []
    for value in values:
        if isinstance(value, torch.Tensor):
            value = function(value)
        elif type(value) is list or type(value) is tuple:
            value = _map(function, value)
        mapped.append(value)
    return type(values)(mapped)


def _tensors(value):
    found = []
    _map(found.append, [value])
    return found


def _wait():
    if state.recording is not None:
        raise RuntimeError("The host can't wait for the device during a capture.")
    counts["waits"] += 1
    if state.warns_of_waits:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)


def _upload(tensor, non_blocking=False):
    if not tensor.numel():
        return
    if tensor.dtype == torch.float64 and not state.has_float64:
        raise TypeError("The device has no float64.")
    if state.recording is not None:
        raise RuntimeError("A capture would freeze this upload.")
    counts["uploads"] += 1
    counts["bytes"] += tensor.nbytes
    if not (non_blocking and hasattr(tensor, "stands_for_pinned")):
        _wait()


def _compute(operation, args, kwargs):
    if "nondeterministic_seeded" not in _tags(operation):
        return operation(*args, **kwargs)
    of_host = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        return operation(*args, **kwargs)
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_host)


def _dispatch(operation, args, kwargs):
    if operation is aten._thnn_fused_lstm_cell.default:
        return _lstm_cell(*args)
    if torch.is_inference_mode_enabled() and operation._can_decompose():  # autograd would have done that
        return operation.decompose(*args, **kwargs)
    target = kwargs.get("device")
    stays_on_device = target is None or target.type == NAME
    if target is not None:
        kwargs = kwargs | {"device": torch.device("cpu")}
    inputs = _tensors([*args, *kwargs.values()])
    of_host = [tensor for tensor in inputs if not isinstance(tensor, OnDevice)]
    by_values = {id(tensor.values_): tensor for tensor in inputs if isinstance(tensor, OnDevice)}

    if operation is aten.copy_.default:
        if not isinstance(args[0], OnDevice):
            _wait()
        elif of_host:
            _upload(args[1], non_blocking=args[2:] == (True,))
    elif operation is aten._to_copy.default:
        if not stays_on_device:
            _wait()
    elif any(tensor.dim() for tensor in of_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}.")
    elif operation.__name__.startswith(("index.", "index_put")):
        if any(index is not None and index.dtype == torch.bool for index in args[1]):
            _wait()
    elif {"data_dependent_output", "dynamic_output_shape"} & _tags(operation):
        _wait()

    def unwrap(tensor):
        if isinstance(tensor, OnDevice):
            return tensor.values_
        return tensor if state.recording is None else tensor.clone()  # a graph freezes the host's numbers

    args = _map(unwrap, args)
    kwargs = dict(zip(kwargs, _map(unwrap, list(kwargs.values())), strict=True))
    if state.recording is not None:
        for place, argument in enumerate(operation._schema.arguments):
            is_statistic = argument.name.startswith("running_")  # batch norm writes these unannounced
            if is_statistic or (argument.alias_info is not None and argument.alias_info.is_write):
                written = _tensors(args[place] if place < len(args) else kwargs.get(argument.name))
                state.recording.overwritten += [(tensor, tensor.clone()) for tensor in written]
    with _outside_inference_mode():
        result = _compute(operation, args, kwargs)
    if state.recording is not None and not operation.is_view:
        state.recording.calls.append((operation, args, kwargs, _tensors(result)))

    def wrap(values):
        if "inplace_view" in _tags(operation):  # such as `squeeze_`: the wrapper needs the new shape too
            with torch._C._DisableTorchDispatch():
                aten.as_strided_.default.redispatch(_CPU, by_values[id(values)], values.shape, values.stride())
        if id(values) in by_values and operation._schema.is_mutable:
            return by_values[id(values)]
        is_hosts = any(values is tensor for tensor in of_host)
        return OnDevice(values) if stays_on_device and not is_hosts else values

    return _map(wrap, [result])[0]


_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_library = torch.library.Library("aten", "IMPL")


def _register(operation):
    """Have a function that makes a tensor out of nothing come to `_dispatch` too."""
    _library.impl(operation, lambda *args, **kwargs: _dispatch(operation, args, kwargs), "PrivateUse1")


for _factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start):
    _register(_factory)
_register(aten.arange.start_step)


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=...)` copies in this way."""
    _upload(source, non_blocking)
    target.values_.copy_(source)
    return target


def _lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    gates = from_input + from_state if input_bias is None else from_input + input_bias + from_state + state_bias
    let_in, keep, candidate, let_out = gates.chunk(4, dim=1)
    cell = keep.sigmoid() * cell + let_in.sigmoid() * candidate.tanh()
    return let_out.sigmoid() * cell.tanh(), cell, gates


_library.impl("_copy_from", _copy_from, "PrivateUse1")
_library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")  # the CPU has no such kernel


def _apply_by_swapping(module, *args, apply=nn.Module._apply, **kwargs):
    """A parameter that moves to a GPU stays the same object. For a subclass, torch has to be told to keep it so."""
    was_swapping = torch.__future__.get_swap_module_params_on_conversion()
    parameter = next(module.parameters(), None)
    moves = (
        parameter is not None
        and args[0](parameter.detach()[:0] if parameter.dim() else parameter).device != parameter.device
    )
    torch.__future__.set_swap_module_params_on_conversion(moves)
    try:
        return apply(module, *args, **kwargs)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(was_swapping)


nn.Module._apply = _apply_by_swapping
