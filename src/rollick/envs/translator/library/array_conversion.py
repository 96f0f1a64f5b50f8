"""Turning numbers and nested sequences into arrays, with the dtype and shape that NumPy would find."""

from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from rollick.envs.translator.library.array_layout import Shape, require_c_order
from rollick.envs.translator.library.array_primitives import element, new_array, set_element, view
from rollick.envs.translator.library.registry import replaces, unsupported
from rollick.envs.translator.refusals import LimitError
from rollick.spaces.tree import Array

F = TypeVar("F", bound=Callable[..., Any])
DType = np.dtype[Any]

NUMBERS = (int, float, np.number, np.bool_)
SEQUENCES = (tuple, list, deque, range)
BOOL = np.dtype(np.bool_)
INT = np.dtype(np.int64)
FLOAT = np.dtype(np.float64)

ONE_ELEMENT_IS_A_NUMBER = np.lib.NumpyVersion(np.__version__) < "2.4.0"
"""Whether an array with axes and one element passes for a number, as in `a[0] = np.ones(1)` and `float(np.ones(1))`."""


def dtype_of(value: Any) -> DType:
    """The dtype of an array, or of an array made from a number."""
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype
    if isinstance(value, bool):
        return BOOL
    return INT if isinstance(value, int) else FLOAT


def promotion_key(value: Any) -> Any:
    """A constant that `np.result_type` treats like the value. Python's numbers adapt to the other operand's dtype."""
    if type(value) is int:
        return 0
    if type(value) is float:
        return 0.0
    return dtype_of(value)


def float_dtype(dtype: DType) -> DType:
    """The dtype of a mean of such numbers."""
    return dtype if dtype.kind == "f" else FLOAT


def is_foreign(value: Any) -> bool:
    """Whether the value is an object that makes its own array, as a pandas Series does."""
    return not isinstance(value, (np.ndarray, np.generic)) and hasattr(value, "__array__")


def zero_of(value: Any) -> Any:
    """A zero with the dtype of `np.array(value)`. That of a list may be known only while the environment runs."""
    if isinstance(value, (NUMBERS, np.ndarray)):
        return dtype_of(value).type(0)
    if is_foreign(value):
        return zero_of(value.__array__())
    _require_sequence(value)
    return np.float64(0) if len(value) == 0 else common_zero(value)


def common_zero(items: Any) -> Any:
    """As `zero_of`, for a sequence that isn't empty."""
    zero = zero_of(items[0])
    for item in items:
        zero = _promoted(zero, zero_of(item))
    return zero


def _promoted(first: Any, second: Any) -> Any:
    return np.promote_types(first.dtype, second.dtype).type(0)


def adaptable_zero(items: Any) -> Any:
    """A zero of `np.result_type(*items)`, in which Python's numbers adapt. Of those alone, it is a Python number."""
    zero = _own_zero(items[0])
    for item in items:
        zero = _adapted(zero, _own_zero(item))
    return zero


def _own_zero(value: Any) -> Any:
    return type(value)(0) if type(value) in (int, float) else zero_of(value)


def _adapted(first: Any, second: Any) -> Any:
    if type(first) in (int, float) and type(second) in (int, float):
        return first + second
    return np.result_type(promotion_key(first), promotion_key(second)).type(0)


@replaces(np.shape)
def shape_of(a: Any) -> Any:
    """The shape of `np.array(a)`, judged by the first item at each depth."""
    if isinstance(a, NUMBERS):
        return ()
    if isinstance(a, np.ndarray):
        return a.shape
    if is_foreign(a):
        return shape_of(a.__array__())
    _require_sequence(a)
    if len(a) == 0:
        return (0,)
    return (len(a), *shape_of(a[0]))


def _require_sequence(value: Any) -> None:
    if value is None:
        # Raised only if it happens, since attributes are often None until the first reset.
        raise LimitError("None stands in place of an array or a number. Give it a value first, such as np.nan.")
    if not isinstance(value, SEQUENCES):
        unsupported("an array of anything but numbers", "Use numbers, or keep the values in a list.")


def converted(a: Array, dtype: DType) -> Array:
    """A copy in C order with the given dtype."""
    out = new_array(a.shape, dtype)
    for position in range(a.size):
        set_element(out, position, element(a, position))
    return out


@replaces(np.array)
def array(object: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "K", ndmin: int = 0) -> Array:
    require_c_order(order)
    if ndmin > 0:
        return with_leading_axes(array(object, dtype, copy=copy), ndmin)
    if not copy:
        return as_array(object, dtype, copy=copy)
    if is_foreign(object):
        return array(object.__array__(), dtype)
    if isinstance(object, np.ndarray):
        return converted(object, object.dtype if dtype is None else np.dtype(dtype))
    if isinstance(object, NUMBERS):
        return _filled(object, (), dtype_of(object) if dtype is None else np.dtype(dtype))
    _require_sequence(object)
    if len(object) == 0:
        return new_array((0,), np.dtype(dtype))
    zero = common_zero(object) if dtype is None else np.dtype(dtype).type(0)
    return _nested(object, (len(object),), object[0], zero)


def _nested(value: Any, outer: Shape, first: Any, zero: Any) -> Array:
    """The array of a sequence whose shape begins with `outer`, and whose first item at that depth is `first`.

    An empty list has no items to give further axes, so each number of axes has a branch of its own.
    """
    if not isinstance(first, SEQUENCES):
        return _filled(value, outer + shape_of(first), zero.dtype)
    if len(first) == 0:
        return _filled(value, (*outer, 0), zero.dtype)
    return _nested(value, (*outer, len(first)), first[0], zero)


def _filled(value: Any, shape: Shape, dtype: DType) -> Array:
    out = new_array(shape, dtype)
    _fill(out, value)
    return out


def _fill(out: Array, value: Any) -> None:
    if is_foreign(value):
        _fill(out, value.__array__())
    elif isinstance(value, NUMBERS):
        if out.ndim > 0:
            raise ValueError("setting an array element with a sequence: the parts differ in shape")
        out[()] = value
    elif isinstance(value, np.ndarray):
        if value.shape != out.shape:
            raise ValueError("setting an array element with a sequence: the parts differ in shape")
        for position in range(value.size):
            set_element(out, position, element(value, position))
    else:
        _require_sequence(value)
        if out.ndim == 0 or len(value) != out.shape[0]:
            raise ValueError("setting an array element with a sequence: the parts differ in shape")
        for position, item in enumerate(value):
            if out.ndim == 1 and isinstance(item, NUMBERS):
                out[position] = item
            else:
                _fill(view(out, position * out.strides[0], out.shape[1:], out.strides[1:]), item)


@replaces(np.asarray, np.asanyarray)
def as_array(a: Any, dtype: Any = None, *, copy: bool | None = None) -> Array:
    """The value itself if it is an array of that dtype, and else a new array."""
    if is_foreign(a):
        return as_array(a.__array__(), dtype, copy=copy)
    if not copy and isinstance(a, np.ndarray) and (dtype is None or a.dtype == np.dtype(dtype)):
        return a
    if copy is not None and not copy:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return array(a, dtype)


def operand(value: Any) -> Any:
    """A number as it is, and anything else as an array."""
    if isinstance(value, NUMBERS):
        return value
    return as_array(value)


def with_leading_axes(a: Array, ndim: int) -> Array:
    """The array with axes of size 1 in front, up to `ndim` axes."""
    if a.ndim >= ndim:
        return a
    extra = ndim - a.ndim
    return view(a, 0, (1,) * extra + a.shape, (0,) * extra + a.strides)


def scalar_or_array(a: Array) -> Any:
    """The number in an array without axes, as most NumPy functions return it. Any other array as it is."""
    return element(a, 0) if a.ndim == 0 else a


@replaces(np.generic)
def _convert(cls: type, value: Any) -> Any:
    if value is None:
        _require_sequence(value)
    if isinstance(value, str):
        return cls(float(value) if issubclass(cls, np.floating) else int(value))
    return scalar_or_array(as_array(value, cls))


def takes_array(*originals: Any) -> Callable[[F], F]:
    """Like `replaces`, for a function that wants its first argument as an array.

    As in NumPy, an object with a method of the function's name is asked to do the work.
    """
    name = originals[0].__name__
    delegates = hasattr(np.ndarray, name) and name not in ("copy", "sort", "ravel", "dot", "trace", "diagonal")
    reduces = name in ("sum", "prod", "mean", "std", "var", "min", "max", "any", "all")

    def register(function: F) -> F:
        @replaces(*originals)
        def call(a: Any, *arguments: Any, **keywords: Any) -> Any:
            if delegates and is_foreign(a) and hasattr(a, name):
                if reduces and len(arguments) == 0 and "axis" not in keywords:
                    return call(a, None, **keywords)  # pandas has another default
                if name in ("std", "var") and "ddof" not in keywords:
                    return getattr(a, name)(*arguments, ddof=0, **keywords)  # pandas has another default
                return getattr(a, name)(*arguments, **keywords)
            return function(as_array(a), *arguments, **keywords)

        return function

    return register
