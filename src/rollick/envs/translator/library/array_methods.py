"""The methods of arrays and of NumPy's numbers, other than operators and indexing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollick.envs.translator.library import array_algebra as algebra
from rollick.envs.translator.library import array_creation as creation
from rollick.envs.translator.library import array_elementwise as elementwise
from rollick.envs.translator.library import array_indexing as indexing
from rollick.envs.translator.library import array_joining as joining
from rollick.envs.translator.library import array_reductions as reductions
from rollick.envs.translator.library import array_searching as searching
from rollick.envs.translator.library import array_shapes as shapes
from rollick.envs.translator.library import array_sorting as sorting
from rollick.envs.translator.library.array_conversion import NUMBERS, ONE_ELEMENT_IS_A_NUMBER, as_array
from rollick.envs.translator.library.array_layout import checked_position, whole
from rollick.envs.translator.library.array_primitives import element, set_element
from rollick.envs.translator.library.registry import has_effects, methods_of
from rollick.spaces.tree import Array

_EMPTY_IS_FALSE = np.lib.NumpyVersion(np.__version__) < "2.2.0"


def _python_number(number: Any) -> Any:
    if isinstance(number, np.bool_):
        return bool(number)
    return float(number) if isinstance(number, np.floating) else int(number)


def _only_element(a: Array) -> Any:
    if a.ndim > 0 and not (ONE_ELEMENT_IS_A_NUMBER and a.size == 1):
        raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
    return element(a, 0)


class _Flat:
    """What `a.flat` gives: the elements in C order, to loop over and to index with one number."""

    def __init__(self, a: Array) -> None:
        self.array = a

    def __len__(self) -> int:
        return self.array.size

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, (int, np.integer)):
            return element(self.array, checked_position(key, self.array.size))
        return shapes.flatten(self.array)[key]

    @has_effects
    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, (int, np.integer)) and isinstance(value, NUMBERS):
            set_element(self.array, checked_position(key, self.array.size), self.array.dtype.type(value))
        else:
            indexing.put(self.array, np.arange(self.array.size)[key], value)

    def __array__(self) -> Array:
        return shapes.ravel(self.array)


@methods_of(np.ndarray)
class _ArrayMethods:
    all = reductions.all_true
    any = reductions.any_true
    argmax = reductions.argmax
    argmin = reductions.argmin
    argsort = sorting.argsort
    astype = creation.astype
    copy = creation.copy
    cumprod = reductions.cumprod
    cumsum = reductions.cumsum
    diagonal = shapes.diagonal
    dot = algebra.dot
    flatten = shapes.flatten
    max = reductions.greatest
    mean = reductions.mean
    min = reductions.least
    nonzero = searching.nonzero
    prod = reductions.product
    put = indexing.put
    ravel = shapes.ravel
    repeat = joining.repeat
    round = elementwise.rounded
    clip = elementwise.clip
    searchsorted = searching.searchsorted
    sort = sorting.sort_in_place
    squeeze = shapes.squeeze
    std = reductions.deviation
    sum = reductions.total
    swapaxes = shapes.swapaxes
    take = indexing.take
    trace = algebra.trace
    var = reductions.variance
    __copy__ = creation.copy

    @property
    def T(self: Any) -> Array:
        return shapes.transpose(self)

    @property
    def flat(self: Any) -> _Flat:
        return _Flat(self)

    @property
    def nbytes(self: Any) -> Any:
        return self.size * self.itemsize

    def reshape(self: Any, *shape: Any, order: str = "C") -> Array:
        return shapes.reshape(self, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self: Any, *axes: Any) -> Array:
        if len(axes) == 0:
            return shapes.transpose(self)
        return shapes.transpose(self, axes if isinstance(axes[0], NUMBERS) else axes[0])

    @has_effects
    def fill(self: Any, value: Any) -> None:
        indexing.assign(self, value if isinstance(value, NUMBERS) else _only_element(as_array(value)))

    def item(self: Any, *index: Any) -> Any:
        if len(index) == 0:
            if self.size != 1:
                raise ValueError("can only convert an array of size 1 to a Python scalar")
            return _python_number(element(self, 0))
        if len(index) > 1:
            return self[index].item()
        if isinstance(index[0], tuple):
            return self[index[0]].item()
        return _python_number(element(self, checked_position(whole(index[0]), self.size)))

    def tolist(self: Any) -> Any:
        if self.ndim == 0:
            return _python_number(element(self, 0))
        return [self[position].tolist() for position in range(self.shape[0])]

    def __deepcopy__(self: Any, memo: Any) -> Array:
        return creation.copy(self)

    def __len__(self: Any) -> Any:
        if self.ndim == 0:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __contains__(self: Any, value: Any) -> bool:
        if isinstance(value, NUMBERS):
            return searching.holds(self, value)
        return bool(np.any(self == value))

    def __bool__(self: Any) -> bool:
        if _EMPTY_IS_FALSE and self.size == 0:
            return False
        if self.size != 1:
            raise ValueError("The truth value of an array without exactly one element is ambiguous. Use any() or all()")
        return bool(element(self, 0))

    def __float__(self: Any) -> float:
        return float(_only_element(self))

    def __int__(self: Any) -> int:
        return int(_only_element(self))

    def __index__(self: Any) -> int:
        return whole(self)


def _as_array_method(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return getattr(as_array(self), name)(*arguments, **keywords)

    return method


@methods_of(np.generic)
class _NumberMethods:
    item = _python_number
    tolist = _python_number
    clip = elementwise.clip
    round = elementwise.rounded
    flatten = _as_array_method("flatten")
    ravel = _as_array_method("ravel")
    reshape = _as_array_method("reshape")
    repeat = _as_array_method("repeat")
    sum = _as_array_method("sum")
    mean = _as_array_method("mean")
    __getitem__ = _as_array_method("__getitem__")

    @property
    def dtype(self) -> Any:
        return np.dtype(type(self))

    @property
    def shape(self) -> tuple[()]:
        return ()

    @property
    def ndim(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return 1

    def astype(self: Any, dtype: Any, *, copy: bool = True) -> Any:
        """A number can't change, so whether it is copied makes no difference."""
        return np.dtype(dtype).type(self)

    def copy(self: Any) -> Any:
        return self

    squeeze = copy
    max = copy
    min = copy

    def any(self: Any) -> Any:
        return np.bool_(self)

    all = any

    def is_integer(self: Any) -> bool:
        return bool(np.isfinite(self) and np.floor(self) == self)

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        return int(elementwise.rounded(self)) if ndigits is None else elementwise.rounded(self, ndigits)
