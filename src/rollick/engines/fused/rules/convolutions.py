"""Convolutions and pooling. A convolution is one matrix product with a copy of its windows, with channels last."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rollick.engines.fused.arrays import along, concatenate, matmul, padded, reduce, total
from rollick.engines.fused.graph import Shape, Value
from rollick.engines.fused.rules.registry import Call, rule


def _each(numbers: Sequence[int], rank: int) -> list[int]:
    return list(numbers) * (rank // len(numbers))


class _Windows(NamedTuple):
    """How a kernel moves over an image. Each field has a number for each spatial axis."""

    image: Shape
    kernel: Shape
    counts: Shape
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def margins(self) -> tuple[list[int], list[int]]:
        """What a batch with channels last needs before and after each axis, for every window to lie inside it."""
        after = [
            max(0, (count - 1) * stride + (kernel - 1) * dilation + 1 - padding - size)
            for size, kernel, count, stride, padding, dilation in zip(*self, strict=True)
        ]
        return [0, *self.padding, 0], [0, *after, 0]

    def of(self, images: Value) -> Value:
        """`[batch, *counts, *kernel, channels]`, from images with those margins."""
        first, *spatial, last = images.strides
        steps = [own * step for steps in (self.stride, self.dilation) for own, step in zip(spatial, steps, strict=True)]
        return images.strided((images.shape[0], *self.counts, *self.kernel, images.shape[-1]), (first, *steps, last))

    def matrix(self, x: Value) -> Value:
        """A row for each window of `x` `[batch, channels, *image]`."""
        images = padded(x.movedim(1, -1), *self.margins(), 0).contiguous()
        return self.of(images).contiguous().reshape(x.shape[0] * math.prod(self.counts), -1)

    def convolve(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        result = matmul(self.matrix(x), _filters(weight).transposed, bias)
        return result.reshape(x.shape[0], *self.counts, -1).movedim(-1, 1)

    def spread(self, y: Value, weight: Value) -> Value:
        """The transpose of `convolve`."""
        (before, after), shape = self.margins(), (y.shape[0], *self.image, weight.shape[1])
        images = y.graph.filled([sum(lengths) for lengths in zip(before, shape, after, strict=True)], 0)
        windows = self.of(images)
        y.graph.write(windows, matmul(_pixels(y), _filters(weight)).reshape(*windows.shape), adds=True)
        return padded(images, [-n for n in before], [-n for n in after], 0).movedim(-1, 1)

    def by_weight(self, x: Value, slope: Value) -> Value:
        return (
            matmul(_pixels(slope).transposed, self.matrix(x)).reshape(slope.shape[1], *self.kernel, -1).movedim(-1, 1)
        )


def _filters(weight: Value) -> Value:
    return weight.movedim(1, -1).contiguous().reshape(weight.shape[0], -1)


def _pixels(y: Value) -> Value:
    return y.movedim(1, -1).contiguous().reshape(-1, y.shape[1])


def _groups(value: Value, axis: int, count: int) -> list[Value]:
    size = value.shape[axis] // count
    return [value.narrow(axis, group * size, size) for group in range(count)]


def _windows(image: Sequence[int], kernel: Sequence[int], counts: Sequence[int], *steps: Sequence[int]) -> _Windows:
    """`steps` are the stride, the padding and the dilation, as torch takes them."""
    rank = len(image)
    return _Windows(tuple(image), tuple(_each(kernel, rank)), tuple(counts), *(_each(own, rank) for own in steps))


@rule("convolution")
def _convolution(
    call: Call, x: Value, weight: Value, bias: Value | None, stride: list[int], padding: list[int],
    dilation: list[int], is_transposed: bool, output_padding: list[int], groups: int,
) -> Value:  # fmt: skip
    image, counts = (call.result.shape, x.shape) if is_transposed else (x.shape, call.result.shape)
    windows = _windows(image[2:], weight.shape[2:], counts[2:], stride, padding, dilation)
    call.graph.convolution_work += x.shape[0] * math.prod(windows.counts) * weight.size
    if groups == 1 and not is_transposed:
        return windows.convolve(x, weight, bias)
    forward = windows.spread if is_transposed else windows.convolve
    result = concatenate(list(map(forward, _groups(x, 1, groups), _groups(weight, 0, groups))), 1)
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.ndim - 2))


@rule("convolution_backward")
def _convolution_backward(
    call: Call, slope: Value, x: Value, weight: Value, bias_shape: Any, stride: list[int], padding: list[int],
    dilation: list[int], is_transposed: bool, output_padding: list[int], groups: int, wanted: Any,
) -> tuple[Value, Value, Value]:  # fmt: skip
    images, results = (slope, x) if is_transposed else (x, slope)
    windows = _windows(images.shape[2:], weight.shape[2:], results.shape[2:], stride, padding, dilation)
    backward = windows.convolve if is_transposed else windows.spread
    by_input = concatenate(list(map(backward, _groups(slope, 1, groups), _groups(weight, 0, groups))), 1)
    by_weight = concatenate(list(map(windows.by_weight, _groups(images, 1, groups), _groups(results, 1, groups))), 0)
    return by_input, by_weight, total(_pixels(slope), 0)


def _planes(x: Value) -> Value:
    """`[planes, pixels]`"""
    return x.reshape(-1, x.shape[-2] * x.shape[-1])


def _largest_of(x: Value, pixels: Any, shape: Shape) -> tuple[Value, Value]:
    """The largest of each window, and its pixel. `pixels` `[windows, size]` numbers those of each within a plane."""
    planes, table = _planes(x), x.graph.constant(pixels)
    index = table.reshape(1, -1).expand((planes.shape[0], pixels.size))
    windows = along(planes.shape, 1, index).take(planes).reshape(-1, *pixels.shape)
    best = reduce("argmax", windows, 2) + x.graph.constant(np.arange(len(pixels)) * pixels.shape[1])
    chosen = along((pixels.size,), 0, best.reshape(-1)).take(table.reshape(-1))
    return reduce("max", windows, 2).reshape(*shape), chosen.reshape(*shape)


def _pixels_of(rows: list[Sequence[int]], columns: list[Sequence[int]], width: int) -> Any:
    """The windows that pair each list of rows with each of columns. A short one repeats its last entry."""
    even = [
        np.array([[*own, *[own[-1]] * (max(map(len, axis)) - len(own))] for own in axis]) for axis in (rows, columns)
    ]
    return (even[0][:, None, :, None] * width + even[1][None, :, None, :]).reshape(len(rows) * len(columns), -1)


@rule("max_pool2d_with_indices")
def _max_pool(
    call: Call, x: Value, kernel: list[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,), ceil_mode: bool = False,
) -> tuple[Value, Value]:  # fmt: skip
    shape = tuple(call.result[0].shape)
    windows = _windows(x.shape[-2:], kernel, shape[-2:], stride or kernel, padding, dilation)
    rows, columns = (
        [[p for p in range(i * step - pad, i * step - pad + k * gap, gap) if 0 <= p < size] for i in range(count)]
        for size, k, count, step, pad, gap in zip(*windows, strict=True)
    )
    return _largest_of(x, _pixels_of(list(rows), list(columns), x.shape[-1]), shape)


@rule("adaptive_max_pool2d")
def _adaptive_max_pool(call: Call, x: Value, counts: list[int]) -> tuple[Value, Value]:
    rows, columns = (
        [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        for size, count in zip(x.shape[-2:], counts, strict=True)
    )
    return _largest_of(x, _pixels_of(list(rows), list(columns), x.shape[-1]), tuple(call.result[0].shape))


@rule("max_pool2d_with_indices_backward", "adaptive_max_pool2d_backward")
def _max_pool_backward(call: Call, slope: Value, x: Value, *options: Any) -> Value:
    places = along((x.size // math.prod(x.shape[-2:]), math.prod(x.shape[-2:])), 1, _planes(options[-1]))
    return places.put(0, _planes(slope), adds=True).reshape(*x.shape)


@rule(
    *(f"{name}{end}" for end in ("", "_backward") for name in ("avg_pool2d", "_adaptive_avg_pool2d")),
)
def _separable(call: Call, x: Value, *options: Any) -> Value:
    """An operation that is one matrix applied to each plane's rows and another to its columns.

    The two are found by giving the operation single lines of ones.
    """
    height, width = x.shape[-2:]
    lines = torch.zeros(height + width, 1, height, width)
    lines[range(height), 0, range(height), :] = 1
    lines[range(height, height + width), 0, :, range(width)] = 1
    others = [torch.zeros(len(lines), 1, *own.shape[-2:]) if isinstance(own, Value) else own for own in options]
    answers = call.operation(lines, *others)[:, 0].numpy()
    whole = answers[:height].sum(0)
    row, column = np.unravel_index(whole.argmax(), whole.shape)
    down, across = answers[:height, :, column] / whole[row, column], answers[height:, row, :]
    wide = matmul(x.reshape(-1, width), x.graph.constant(across)).reshape(-1, height, across.shape[1])
    result = matmul(wide.transposed.reshape(-1, height), x.graph.constant(down))
    return result.reshape(*x.shape[:-2], across.shape[1], down.shape[1]).transposed
