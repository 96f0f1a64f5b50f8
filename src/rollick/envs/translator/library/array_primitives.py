"""What the translator itself knows of arrays. All other array code is written in terms of this.

Besides the functions here, it knows:

- `a.shape`, `a.strides`, `a.ndim`, `a.size`, `a.dtype` and `a.itemsize`;
- `a[i, j]` with a whole number for every axis, to read and to assign a number;
- on numbers: all operators, the common ufuncs, and conversions such as `np.float32(x)` and `dtype.type(x)`.

The bodies below say what each function means. They are never translated.
"""

from typing import Any

import numpy as np

from rollick.spaces.tree import Array


def new_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A new array of zeros in C order. The dtype is a constant, and the sizes are Python ints that aren't negative."""
    return np.zeros(shape, dtype)


def view(array: Array, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """A view that starts `offset` bytes after the array's first element. Nothing checks that it stays inside."""
    first = np.lib.stride_tricks.as_strided(array, (2,), (offset,))[1:]
    return np.lib.stride_tricks.as_strided(first, shape, strides)


def element(array: Array, position: int) -> Any:
    """The element at a position in C order. Nothing checks that `0 <= position < array.size`."""
    return array.flat[position]


def set_element(array: Array, position: int, number: Any) -> None:
    """Assign the element at an unchecked position in C order. The number is converted as by `astype`."""
    array.flat[position] = np.asarray(number).astype(array.dtype)


def same_memory(a: Array, b: Array) -> bool:
    """Whether two arrays may overlap, since they are views of one allocation."""
    return np.may_share_memory(a, b)
