"""Arithmetic on shapes and strides. Strides count floats."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]

VECTOR_LENGTH = 8
"""The shortest innermost loop of a copy that gains from vector instructions."""


def contiguous_strides(shape: Sequence[int]) -> Shape:
    """The strides of an array of this shape in row-major order, without gaps."""
    strides = []
    size = 1
    for length in reversed(shape):
        strides.append(size)
        size *= length
    return tuple(reversed(strides))


def broadcast_shape(shapes: Iterable[Shape]) -> Shape:
    """The shape that these shapes broadcast to. Torch has already checked that they do."""
    from_last = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(0 if 0 in lengths else max(lengths) for lengths in from_last)[::-1]


def merged_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """(length, *strides) of each axis longer than 1, with neighbours joined where all the lists of strides allow."""
    axes: list[tuple[int, ...]] = []
    for length, *axis_strides in zip(shape, *strides, strict=True):
        if length == 1:
            continue
        if axes:
            outer_length, *outer_strides = axes[-1]
            if outer_strides == [length * stride for stride in axis_strides]:
                axes.pop()
                length *= outer_length
        axes.append((length, *axis_strides))
    return axes


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """The strides that show the same memory in `new_shape`, or None if that takes a copy."""
    runs = merged_axes(shape, strides)
    new_strides = []
    left = 1  # the length of the current run that no new axis has taken yet
    stride = 0
    for length in reversed(new_shape):
        if left == 1 and runs:
            left, stride = runs.pop()
        if not length or left % length:
            return None
        new_strides.append(stride)
        left //= length
        stride *= length
    return tuple(reversed(new_strides))


class CopyLoop(NamedTuple):
    """One of the nested loops of a copy."""

    length: int
    target_stride: int
    source_stride: int


def loop_order(loops: Sequence[CopyLoop]) -> list[int]:
    """The indices of a copy's loops in their quickest order, outermost first. They come by falling target stride."""
    order = list(range(len(loops)))
    if loops[-1].length < VECTOR_LENGTH:  # then the longest one is innermost, which makes the fewest loops
        longest = max(order, key=lambda index: loops[index].length)
        order.append(order.pop(longest))
    elif loops[-1].source_stride > 1:  # a transposition, if the source is contiguous along another axis
        contiguous = [index for index in order if loops[index].source_stride == 1]
        if contiguous:
            order.insert(-1, order.pop(contiguous[0]))
    return order
