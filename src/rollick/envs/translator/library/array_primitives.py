"""What the translator itself knows of arrays. All other array code is written in terms of this.

Besides the functions here, it knows:

- `a.shape`, `a.strides`, `a.ndim`, `a.size`, `a.dtype` and `a.itemsize`;
- `a[i, j]` with a whole number for every axis, to read and to assign a number;
- on numbers: all operators, the common ufuncs, and conversions such as `np.float32(x)` and `dtype.type(x)`.

The bodies below say what each function means. They are never translated, and `argsort_addresses` runs only in Python.
"""

import ctypes
import importlib
from typing import Any

import numpy as np

from rollick.spaces.tree import Array

# Places in NumPy 2's binary interface, as its headers `__multiarray_api.h` and `ndarraytypes.h` give them.
_GET_ARR_FUNCS = 365
_QUICK_ARGSORT = 36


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


def argsort_addresses() -> Array:
    """The address of the C function behind `np.argsort` for each `dtype.num`, or 0. It needs no interpreter lock."""
    get_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    capsule = vars(importlib.import_module("numpy._core._multiarray_umath"))["_ARRAY_API"]
    interface = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    functions_of = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object)(interface[_GET_ARR_FUNCS])
    return np.array([functions_of(np.dtype(code))[_QUICK_ARGSORT] for code in "?bBhHiIlLqQfd"], np.int64)


def call_argsort(address: int, values: Array, order: Array) -> int:
    """Have one of the `argsort_addresses` sort the positions in `order`, for two new vectors. Returns 0 on success."""
    order[:] = np.argsort(values)
    return 0
