"""Convolutions and pooling. A convolution is one matrix product with a copy of its windows, with channels last."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rollick.engines.fused.arrays import along, concatenate, matmul, padded, reduce, total
from rollick.engines.fused.graph import Value
from rollick.engines.fused.rules.registry import Call, rule
from rollick.engines.fused.strides import Shape
from rollick.spaces.tree import Array


def _per_axis(numbers: Sequence[int], rank: int) -> Shape:
    """A number for each spatial axis. Torch may give one for all."""
    return tuple(numbers) * (rank // len(numbers))


class _Windows(NamedTuple):
    """How a kernel moves over an image. Each field has a number for each spatial axis.

    Attributes:
        counts: How many windows there are, which is the size of a convolution's result.
    """

    image: Shape
    kernel: Shape
    counts: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    def margins(self) -> tuple[list[int], list[int]]:
        """What a batch with channels last needs before and after each axis, for every window to lie inside it."""
        after = [
            max(0, (count - 1) * stride + (kernel - 1) * dilation + 1 - padding - size)
            for size, kernel, count, stride, padding, dilation in zip(*self, strict=True)
        ]
        return [0, *self.padding, 0], [0, *after, 0]

    def view(self, images: Value) -> Value:
        """The windows as `[batch, *counts, *kernel, channels]`, from images with channels last and with `margins`."""
        batch_stride, *pixel_strides, channel_stride = images.strides
        between_windows = [stride * step for stride, step in zip(pixel_strides, self.stride, strict=True)]
        within_window = [stride * step for stride, step in zip(pixel_strides, self.dilation, strict=True)]
        shape = (images.shape[0], *self.counts, *self.kernel, images.shape[-1])
        return images.strided(shape, (batch_stride, *between_windows, *within_window, channel_stride))

    def matrix(self, x: Value) -> Value:
        """A row for each window of `x` `[batch, channels, *image]`."""
        before, after = self.margins()
        images = padded(x.movedim(1, -1), before, after, filling=0).contiguous()
        return self.view(images).contiguous().reshape(x.shape[0] * math.prod(self.counts), -1)

    def convolve(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        """The convolution of `[batch, channels, *image]`, as `[batch, filters, *counts]`."""
        result = matmul(self.matrix(x), _filter_rows(weight).transposed, bias)
        return result.reshape(x.shape[0], *self.counts, -1).movedim(-1, 1)

    def convolve_transposed(self, y: Value, weight: Value) -> Value:
        """The transpose of `convolve`, from `[batch, filters, *counts]` to `[batch, channels, *image]`."""
        before, after = self.margins()
        shape = (y.shape[0], *self.image, weight.shape[1])
        images = y.graph.filled([sum(lengths) for lengths in zip(before, shape, after, strict=True)], 0)
        windows = self.view(images)
        y.graph.write(windows, matmul(_pixel_rows(y), _filter_rows(weight)).reshape(*windows.shape), adds=True)
        return padded(images, [-n for n in before], [-n for n in after], filling=0).movedim(-1, 1)

    def weight_gradient(self, x: Value, grad: Value) -> Value:
        """The gradient by the weight of `convolve`, from its input and the gradient by its result."""
        rows = matmul(_pixel_rows(grad).transposed, self.matrix(x))
        return rows.reshape(grad.shape[1], *self.kernel, -1).movedim(-1, 1)

    def covered(self, axis: int) -> list[list[int]]:
        """For each window along a spatial axis, the pixels of the image that it covers."""
        reach = self.kernel[axis] * self.dilation[axis]
        windows = []
        for index in range(self.counts[axis]):
            start = index * self.stride[axis] - self.padding[axis]
            pixels = range(start, start + reach, self.dilation[axis])
            windows.append([pixel for pixel in pixels if 0 <= pixel < self.image[axis]])
        return windows


def _filter_rows(weight: Value) -> Value:
    """`[filters, channels, *kernel]` as a matrix with a row for each filter, and channels last."""
    return weight.movedim(1, -1).contiguous().reshape(weight.shape[0], -1)


def _pixel_rows(y: Value) -> Value:
    """`[batch, channels, ...]` as a matrix with a row for each pixel."""
    return y.movedim(1, -1).contiguous().reshape(-1, y.shape[1])


def _groups(value: Value, axis: int, count: int) -> list[Value]:
    """`count` equal parts of a value along an axis."""
    size = value.shape[axis] // count
    return [value.narrow(axis, group * size, size) for group in range(count)]


def _windows(image: Sequence[int], kernel: Sequence[int], counts: Sequence[int], *steps: Sequence[int]) -> _Windows:
    """The windows for a kernel. `steps` are the stride, the padding and the dilation, as torch takes them."""
    rank = len(image)
    return _Windows(tuple(image), _per_axis(kernel, rank), tuple(counts), *(_per_axis(step, rank) for step in steps))


@rule("convolution")
def _convolution(
    call: Call, x: Value, weight: Value, bias: Value | None, stride: list[int], padding: list[int],
    dilation: list[int], is_transposed: bool, output_padding: list[int], groups: int,
) -> Value:  # fmt: skip
    # A transposed convolution has its windows in the result.
    image = call.result.shape if is_transposed else x.shape
    counts = x.shape if is_transposed else call.result.shape
    windows = _windows(image[2:], weight.shape[2:], counts[2:], stride, padding, dilation)
    call.graph.convolution_work += x.shape[0] * math.prod(windows.counts) * weight.size
    if groups == 1 and not is_transposed:
        return windows.convolve(x, weight, bias)
    forward = windows.convolve_transposed if is_transposed else windows.convolve
    result = concatenate(list(map(forward, _groups(x, 1, groups), _groups(weight, 0, groups))), 1)
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.ndim - 2))


@rule("convolution_backward")
def _convolution_backward(
    call: Call, grad: Value, x: Value, weight: Value, bias_shape: object, stride: list[int], padding: list[int],
    dilation: list[int], is_transposed: bool, output_padding: list[int], groups: int, wanted: object,
) -> tuple[Value, Value, Value]:  # fmt: skip
    images = grad if is_transposed else x
    results = x if is_transposed else grad
    windows = _windows(images.shape[2:], weight.shape[2:], results.shape[2:], stride, padding, dilation)
    backward = windows.convolve if is_transposed else windows.convolve_transposed
    input_parts = map(backward, _groups(grad, 1, groups), _groups(weight, 0, groups))
    grad_input = concatenate(list(input_parts), 1)
    weight_parts = map(windows.weight_gradient, _groups(images, 1, groups), _groups(results, 1, groups))
    grad_weight = concatenate(list(weight_parts), 0)
    return grad_input, grad_weight, total(_pixel_rows(grad), 0)


def _planes(x: Value) -> Value:
    """`[..., height, width]` as `[planes, pixels]`."""
    return x.reshape(-1, x.shape[-2] * x.shape[-1])


def _largest_of(x: Value, pixels: Array, shape: Shape) -> tuple[Value, Value]:
    """The largest of each window, and its pixel. `pixels` `[windows, size]` numbers those of each within a plane."""
    n_windows, window_size = pixels.shape
    planes = _planes(x)
    table = x.graph.constant(pixels)
    index = table.reshape(1, -1).expand((planes.shape[0], pixels.size))
    windows = along(planes.shape, 1, index).take(planes).reshape(-1, n_windows, window_size)
    best = reduce("argmax", windows, 2) + x.graph.constant(np.arange(n_windows) * window_size)
    chosen = along((pixels.size,), 0, best.reshape(-1)).take(table.reshape(-1))
    return reduce("max", windows, 2).reshape(*shape), chosen.reshape(*shape)


def _evened(windows: Sequence[Sequence[int]]) -> Array:
    """The windows along one axis as `[windows, size]`. A short one repeats its last pixel."""
    size = max(map(len, windows))
    return np.array([[*window] + [window[-1]] * (size - len(window)) for window in windows])


def _pixels_of(rows: Sequence[Sequence[int]], columns: Sequence[Sequence[int]], width: int) -> Array:
    """The pixels `[windows, size]` of the windows that pair each list of rows with each list of columns."""
    pixels: Array = _evened(rows)[:, None, :, None] * width + _evened(columns)[None, :, None, :]
    return pixels.reshape(len(rows) * len(columns), -1)


@rule("max_pool2d_with_indices")
def _max_pool(
    call: Call, x: Value, kernel: list[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,), ceil_mode: bool = False,
) -> tuple[Value, Value]:  # fmt: skip
    shape = tuple(call.result[0].shape)
    windows = _windows(x.shape[-2:], kernel, shape[-2:], stride or kernel, padding, dilation)
    return _largest_of(x, _pixels_of(windows.covered(0), windows.covered(1), x.shape[-1]), shape)


def _adaptive_windows(size: int, count: int) -> list[range]:
    """The pixels of each of `count` windows that together cover an axis. Neighbours may share one."""
    return [range(index * size // count, math.ceil((index + 1) * size / count)) for index in range(count)]


@rule("adaptive_max_pool2d")
def _adaptive_max_pool(call: Call, x: Value, counts: list[int]) -> tuple[Value, Value]:
    height, width = x.shape[-2:]
    n_rows, n_columns = counts
    pixels = _pixels_of(_adaptive_windows(height, n_rows), _adaptive_windows(width, n_columns), width)
    return _largest_of(x, pixels, tuple(call.result[0].shape))


@rule("max_pool2d_with_indices_backward", "adaptive_max_pool2d_backward")
def _max_pool_backward(call: Call, grad: Value, x: Value, *options: Any) -> Value:
    chosen_pixels = options[-1]
    area = math.prod(x.shape[-2:])
    places = along((x.size // area, area), 1, _planes(chosen_pixels))
    return places.put(0, _planes(grad), adds=True).reshape(*x.shape)


@rule("avg_pool2d", "avg_pool2d_backward", "_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward")
def _separable(call: Call, x: Value, *options: object) -> Value:
    """An operation that is one matrix applied to each plane's rows and another to its columns."""
    height, width = x.shape[-2:]
    down, across = _separable_matrices(call, height, width, options)
    wide = matmul(x.reshape(-1, width), x.graph.constant(across)).reshape(-1, height, across.shape[1])
    result = matmul(wide.transposed.reshape(-1, height), x.graph.constant(down))
    return result.reshape(*x.shape[:-2], across.shape[1], down.shape[1]).transposed


def _separable_matrices(call: Call, height: int, width: int, options: Sequence[object]) -> tuple[Array, Array]:
    """`[height, new height]` and `[width, new width]`, found by giving the operation single lines of ones."""
    lines = torch.zeros(height + width, 1, height, width)
    lines[range(height), 0, range(height), :] = 1
    lines[range(height, height + width), 0, :, range(width)] = 1
    # A backward operation is also given the input, of which it reads only the shape.
    options = [
        torch.zeros(len(lines), 1, *option.shape[-2:]) if isinstance(option, Value) else option for option in options
    ]
    answers = call.operation(lines, *options)[:, 0].numpy()
    to_rows = answers[:height]
    to_columns = answers[height:]
    to_all_ones = to_rows.sum(0)
    row, column = np.unravel_index(to_all_ones.argmax(), to_all_ones.shape)
    return to_rows[:, :, column] / to_all_ones[row, column], to_columns[:, row, :]
