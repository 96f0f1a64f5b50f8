"""Joining, padding, rearranging and indexing. Views need no rule, since they are only strides."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from rollick.engines.fused.arrays import Places, along, concatenate, padded
from rollick.engines.fused.graph import LARGEST_EXACT, UntraceableError, Value
from rollick.engines.fused.ops import FLOAT_BYTES
from rollick.engines.fused.rules.registry import Call, rule, simple_rules
from rollick.engines.fused.strides import broadcast_shape
from rollick.spaces.tree import Array

# These only move elements, and some to several places, so their gradients add up.
_REPEATING = (
    "reflection_pad1d",
    "replication_pad1d",
    "reflection_pad2d",
    "replication_pad2d",
    "upsample_nearest1d",
    "upsample_nearest2d",
)


@rule("cat")
def _cat(call: Call, values: list[Value], axis: int = 0) -> Value:
    return concatenate([value for value in values if value.size], axis)


@rule("stack")
def _stack(call: Call, values: list[Value], axis: int = 0) -> Value:
    return concatenate([value.unsqueeze(axis) for value in values], axis)


def _pad(x: Value, widths: Sequence[int], filling: float = 0) -> Value:
    """Pad with a constant. `widths` come in pairs of before and after, from the last axis on."""
    unpadded = [0] * (x.ndim - len(widths) // 2)
    before = [*unpadded, *reversed(widths[0::2])]
    after = [*unpadded, *reversed(widths[1::2])]
    return padded(x, before, after, filling)


def _repeat(x: Value, counts: Sequence[int]) -> Value:
    x = x.expand((1,) * (len(counts) - x.ndim) + x.shape)
    # Each axis gets one with a stride of 0 in front of it, and the two are then joined.
    shape = [length for pair in zip(counts, x.shape, strict=True) for length in pair]
    strides = [stride for axis_stride in x.strides for stride in (0, axis_stride)]
    return x.strided(shape, strides).reshape(*(count * n for count, n in zip(counts, x.shape, strict=True)))


def _index_select(x: Value, axis: int, index: Value) -> Value:
    moved = x.movedim(axis, 0)
    return Places(moved.shape, [index.reshape(-1)]).take(moved).movedim(0, axis)


def _index_put_along(x: Value, axis: int, index: Value, values: Value, adds: bool) -> Value:
    moved = x.movedim(axis, 0)
    return Places(moved.shape, [index.reshape(-1)]).put(moved, values.movedim(axis, 0), adds).movedim(0, axis)


def _flip(x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        x = _index_select(x, axis, x.graph.constant(np.arange(x.shape[axis])[::-1]))
    return x


def _roll(x: Value, shifts: Sequence[int], axes: Sequence[int] = ()) -> Value:
    if not axes:
        return _roll(x.reshape(-1), shifts, [0]).reshape(*x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        x = _index_select(x, axis, x.graph.constant(np.roll(np.arange(x.shape[axis]), shift)))
    return x


def _index_fill(x: Value, axis: int, index: Value, value: Value | float) -> Value:
    moved = x.movedim(axis, 0)
    return Places(moved.shape, [index.reshape(-1)], may_be_negative=True).put(moved, value).movedim(0, axis)


def _put(x: Value, index: Value, values: Value, adds: bool = False) -> Value:
    places = Places((x.size,), [index.reshape(-1)], may_be_negative=True)
    return places.put(x.reshape(-1), values.reshape(-1), adds).reshape(*x.shape)


def _sources(operation: Callable[..., torch.Tensor], shape: Sequence[int], *options: object) -> Array:
    """Where each element of the result comes from, for an operation that only moves those of a contiguous array."""
    if math.prod(shape) > LARGEST_EXACT:
        raise UntraceableError(f"it rearranges more than {LARGEST_EXACT:,} elements")
    return operation(torch.arange(math.prod(shape), dtype=torch.float32).reshape(*shape), *options).numpy()


@rule("rot90", "diagonal_copy", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle", *_REPEATING)
def _rearrange(call: Call, x: Value, *options: object) -> Value:
    sources = call.graph.constant(_sources(call.operation, x.shape, *options))
    return Places((x.size,), [sources]).take(x.reshape(-1))


@rule(*(f"{name}_backward" for name in _REPEATING))
def _repeating_backward(call: Call, grad: Value, *options: object) -> Value:
    """The gradient of one of _REPEATING. Among the options is the input for a padding, and else the input's shape."""
    forward = getattr(torch.ops.aten, call.operation.overloadpacket.__name__.removesuffix("_backward")).default
    shape = call.result.shape
    if isinstance(options[0], Value):
        _input, *forward_options = options
    else:
        output_size, _input_size, *scales = options
        forward_options = [output_size, *scales]
    sources = call.graph.constant(_sources(forward, shape, *forward_options))
    return Places((math.prod(shape),), [sources]).put(0, grad, adds=True).reshape(*shape)


def _slice_backward(grad: Value, shape: Sequence[int], axis: int, start: int, end: int, step: int) -> Value:
    if grad.shape == tuple(shape):
        return grad
    result = grad.graph.filled(shape, 0)
    taken = range(shape[axis])[start:end:step]
    grad.graph.write(result.narrow(axis, taken.start, len(taken), step), grad)
    return result


def _select_backward(grad: Value, shape: Sequence[int], axis: int, index: int) -> Value:
    start = index % shape[axis]
    return _slice_backward(grad.unsqueeze(axis), shape, axis, start, end=start + 1, step=1)


def _unfold_backward(grad: Value, shape: Sequence[int], axis: int, size: int, step: int) -> Value:
    result = grad.graph.filled(shape, 0)
    starts = result.narrow(axis, 0, grad.shape[axis % len(shape)], step)
    windows = starts.strided((*starts.shape, size), (*starts.strides, result.strides[axis]))
    grad.graph.write(windows, grad, adds=True)
    return result


def _with_diagonal(values: Value, shape: Sequence[int], offset: int, first: int, second: int) -> Value:
    """Zeros of this shape, with `values` on a diagonal of the axes `first` and `second`."""
    result = values.graph.filled(shape, 0)
    others = [axis for axis in range(len(shape)) if axis not in (first % len(shape), second % len(shape))]
    strides = (*result.permute(others).strides, result.strides[first] + result.strides[second])
    shift = offset * result.strides[second] if offset >= 0 else -offset * result.strides[first]
    values.graph.write(result.strided(values.shape, strides, shift), values)
    return result


@rule("diag_embed")
def _diag_embed(call: Call, x: Value, offset: int = 0, first: int = -2, second: int = -1) -> Value:
    return _with_diagonal(x, call.result.shape, offset, first, second)


def _scatter(x: Value, axis: int, index: Value, source: Value | float, adds: bool = False) -> Value:
    if isinstance(source, Value):
        source = source.strided(index.shape, source.strides)
    return along(x.shape, axis, index).put(x, source, adds)


def _embedding_backward(grad: Value, index: Value, size: int, padding: int, scales_by_frequency: bool) -> Value:
    if scales_by_frequency:
        raise UntraceableError("it has an embedding with scale_grad_by_freq")
    if padding >= 0:
        grad = index.apply("ne", padding).unsqueeze(-1).choose(grad, 0)
    return Places((size, grad.shape[-1]), [index]).put(0, grad, adds=True)


def _without_masks(indices: Sequence[Value | None]) -> list[Value | None]:
    """The same indices, with each mask replaced by the places at which it is true."""
    plain: list[Value | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            plain.append(index)
        elif index.buffer.is_constant and index.buffer.array is not None and index.ndim:
            strides = [FLOAT_BYTES * stride for stride in index.strides]
            mask = as_strided(index.buffer.array[index.offset :], index.shape, strides)
            plain += map(index.graph.constant, mask.nonzero())
        else:
            raise UntraceableError("it indexes with a mask, so a shape depends on the data. torch.where would do")
    return plain


class _TensorIndexing:
    """Torch's indexing with tensors, as `Places` in a view that has the indexed axes in front.

    Attributes:
        order: The axes of `x`, as the view has them.
        array: That view.
        result_order: The axes of `places.shape`, in the order that torch's result has.
    """

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        indices = _without_masks(indices)
        indexed = [axis for axis, index in enumerate(indices) if index is not None]
        given = [index for index in indices if index is not None]
        self.order = indexed + [axis for axis in range(x.ndim) if axis not in indexed]
        self.array = x.permute(self.order)
        self.places = Places(self.array.shape, given, may_be_negative=True)
        # Where the indexed axes are neighbours, their result takes their place.
        rank = len(broadcast_shape([index.shape for index in given]))
        before = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
        self.result_order = [*range(rank, rank + before), *range(rank), *range(rank + before, len(self.places.shape))]


def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    indexing = _TensorIndexing(x, indices)
    return indexing.places.take(indexing.array).permute(indexing.result_order)


def _index_put(x: Value, indices: Sequence[Value | None], values: Value, adds: bool = False, *options: object) -> Value:
    mask = indices[-1]
    # With one mask and one number, as in `x[mask] = 0`, no shape depends on the data.
    if mask is not None and mask.dtype is torch.bool and not any(indices[:-1]) and values.size == 1:
        later_axes = x.ndim - (len(indices) - 1) - mask.ndim
        mask = mask.reshape(*mask.shape, *[1] * later_axes)
        number = values.reshape()
        return mask.choose(number + x if adds else number, x)
    indexing = _TensorIndexing(x, indices)
    shape = [indexing.places.shape[axis] for axis in indexing.result_order]
    extra_axes = max(0, values.ndim - len(shape))  # they all have a length of 1
    values = values.reshape(*values.shape[extra_axes:]).expand(shape).unpermute(indexing.result_order)
    return indexing.places.put(indexing.array, values, adds).unpermute(indexing.order)


simple_rules(
    constant_pad_nd=_pad,
    repeat=_repeat,
    flip=_flip,
    roll=_roll,
    tril=lambda x, diagonal=0: x.graph.constant(np.tril(np.ones(x.shape[-2:]), diagonal)).choose(x, 0),
    triu=lambda x, diagonal=0: x.graph.constant(np.triu(np.ones(x.shape[-2:]), diagonal)).choose(x, 0),
    slice_backward=_slice_backward,
    select_backward=_select_backward,
    unfold_backward=_unfold_backward,
    diagonal_backward=_with_diagonal,
    gather=lambda x, axis, index, sparse_grad=False: along(x.shape, axis, index).take(x),
    scatter=_scatter,
    scatter_add=lambda x, axis, index, source: _scatter(x, axis, index, source, adds=True),
    index_select=_index_select,
    index_add=lambda x, axis, index, values, alpha=1: _index_put_along(x, axis, index, values * alpha, adds=True),
    index_fill=_index_fill,
    take=lambda x, index: Places((x.size,), [index], may_be_negative=True).take(x.reshape(-1)),
    put=_put,
    index_copy=lambda x, axis, index, values: _index_put_along(x, axis, index, values, adds=False),
    embedding=lambda weight, index, *options: Places(weight.shape, [index]).take(weight),
    embedding_dense_backward=_embedding_backward,
    index=_index,
    index_put=_index_put,
    _index_put_impl=_index_put,
)
