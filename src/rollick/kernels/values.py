"""Storing a nested Python value in a record, by a plan of its parts. `envs.intake` makes the plans.

These kernels need the global interpreter lock, and hold no references. That is safe only because no Python code can run
while they read: they accept exact built-in and NumPy types alone, and look into a dict only if its keys are plain.
Each returns False for a value that it doesn't know, of which it may have written a part.
"""

from collections import OrderedDict

import numpy as np

from rollick.kernels import cpython
from rollick.kernels.cpython import type_of
from rollick.kernels.jit import kernel, per_row
from rollick.kernels.pointers import I8, TYPE_CODES, U8, Address, address_of, load, load_number, move, store_number
from rollick.spaces.spec import MASK_KEY
from rollick.spaces.tree import Array

WRITTEN = object()
"""In place of a result that the caller has written into the records."""

_KNOWN_OBJECTS = {
    "tuple": tuple,
    "list": list,
    "dict": dict,
    "OrderedDict": OrderedDict,
    "ndarray": np.ndarray,
    "str": str,
    "int": int,
    "float": float,
    "float64": np.float64,
    "float32": np.float32,
    "False": False,
    "np.False_": np.False_,
    "True": True,
    "np.True_": np.True_,
    "mask key": MASK_KEY,
    "written": WRITTEN,
}
IDS = np.array([id(thing) for thing in _KNOWN_OBJECTS.values()], np.int64)
"""The addresses of the objects that values are compared with. They differ between processes, so aren't constants."""

# The slots of IDS.
_slot = list(_KNOWN_OBJECTS).index
ID_TUPLE = _slot("tuple")
ID_DICT = _slot("dict")
ID_MASK_KEY = _slot("mask key")
ID_WRITTEN = _slot("written")
_LIST = _slot("list")
_ORDERED_DICT = _slot("OrderedDict")
_ARRAY = _slot("ndarray")
_STR = _slot("str")
_INT = _slot("int")
_FLOATS = _slot("float")  # the first of three
_FALSES = _slot("False")  # the first of two
_TRUES = _slot("True")  # the first of two

# The families of numbers, as bits.
BOOLS = 1
INTEGERS = 2
REALS = 4
_FAMILIES = {"b": BOOLS, "i": INTEGERS, "u": INTEGERS, "f": REALS}

_NUMPY_TYPES = [np.dtype(letter) for letter in "lq?bBihLQIHfde"]  # the commonest first
NUMBER_TYPES = np.array([(id(d.type), TYPE_CODES[d], _FAMILIES[d.kind]) for d in _NUMPY_TYPES], np.int64)
"""For each of NumPy's types of number: its address, its type code and its family."""
_TYPE_ID, _TYPE_CODE, _TYPE_FAMILY = range(3)
_NO_TYPE = -1

# The columns of a plan, which is int64 `[parts, PART_SHAPE + most axes]`. Part 0 is the whole value, and each other
# comes after the dict or tuple that holds it.
PART_KIND = 0
PART_PARENT = 1  # the index of the part that holds this one
PART_KEY = 2  # in a dict, the address of the key, which is exactly a str or an int; in a tuple, the index
PART_OFFSET = 3  # from here on only for a leaf: its byte offset in a record
PART_COUNT = 4  # its elements
PART_ITEMSIZE = 5
PART_CODE = 6  # its type code
PART_TYPE = 7  # the address of the NumPy type that is copied as it is, or 0
PART_CONVERTS = 8  # the families of the other types that are taken, if their values are whole and within the limits
PART_LOWEST = 9
PART_HIGHEST = 10
PART_NDIM = 11
PART_SHAPE = 12  # the first of a column for each axis

# The kinds of part.
DICT, TUPLE, LEAF = range(3)

NOT_A_FLAG = -1
INEXACT = 2**53
"""From here on, a float64 can't hold every whole number."""


@kernel
def _is_among(thing: Address, ids: Array, first: int, count: int) -> bool:
    """Whether an object is one of the `count` that `ids` lists from slot `first`."""
    found = False
    for slot in range(first, first + count):
        found |= thing == ids[slot]
    return found


@kernel
def flag_value(ids: Array, flag: Address) -> int:
    """The value of a Python or a NumPy bool as 0 or 1, or NOT_A_FLAG for any other object."""
    if _is_among(flag, ids, first=_FALSES, count=2):
        return 0
    if _is_among(flag, ids, first=_TRUES, count=2):
        return 1
    return NOT_A_FLAG


@kernel
def number_value(ids: Array, number: Address) -> float:
    """The value of a plain float, or of an int that a float holds exactly. It is NaN for any other object."""
    kind = type_of(number)
    if _is_among(kind, ids, first=_FLOATS, count=3):
        value: float = cpython.float_value(number)
        return value
    whole = cpython.int_value(number) if kind == ids[_INT] else INEXACT
    return np.float64(whole) if -INEXACT < whole < INEXACT else np.nan


@per_row
def element_type(ids: Array, value: Address, shape_at: Address, ndim: int) -> Address:
    """The type of the elements of a plain, contiguous array of that shape, in this machine's byte order. Else 0."""
    if type_of(value) != ids[_ARRAY]:
        return 0
    dtype = load(value + cpython.ARRAY_DTYPE, np.int64)
    if load(dtype + cpython.DTYPE_BYTE_ORDER, np.uint8) == cpython.SWAPPED_BYTE_ORDER:
        return 0
    if load(value + cpython.ARRAY_NDIM, np.int32) != ndim:
        return 0
    if not load(value + cpython.ARRAY_FLAGS, np.int32) & cpython.C_CONTIGUOUS:
        return 0
    found_shape_at = load(value + cpython.ARRAY_SHAPE, np.int64)
    for axis in range(ndim):
        if load(found_shape_at + 8 * axis, np.int64) != load(shape_at + 8 * axis, np.int64):
            return 0
    kind: Address = load(dtype + cpython.DTYPE_SCALAR_TYPE, np.int64)
    return kind


@kernel
def _find_type(number_types: Array, kind: Address, families: int) -> int:
    """The row of `number_types` that has a type, if that is of one of the `families`. Else _NO_TYPE."""
    for row in range(len(number_types)):
        if number_types[row, _TYPE_ID] == kind:
            return row if number_types[row, _TYPE_FAMILY] & families else _NO_TYPE
    return _NO_TYPE


@kernel
def _scalar_value(ids: Array, number_types: Array, scalar: Address, families: int) -> float:
    """The value of a Python or a NumPy number of one of the `families`. It is NaN for any other object."""
    flag = flag_value(ids, scalar)
    if flag != NOT_A_FLAG:
        return np.float64(flag) if families & BOOLS else np.nan
    kind = type_of(scalar)
    if kind == ids[_INT]:
        return number_value(ids, scalar) if families & INTEGERS else np.nan
    row = _find_type(number_types, kind, families)
    if row == _NO_TYPE:
        return np.nan
    return load_number(scalar + cpython.SCALAR_VALUE, number_types[row, _TYPE_CODE], 0)


@per_row
def _store_whole(leaf: Array, at: Address, index: int, number: float) -> bool:
    """Store one element of a leaf in the record at `at`, if the number is whole and within the leaf's limits."""
    if not (leaf[PART_LOWEST] <= number <= leaf[PART_HIGHEST] and number == np.int64(number)):
        return False
    store_number(at + leaf[PART_OFFSET] + index * leaf[PART_ITEMSIZE], leaf[PART_CODE], number)
    return True


@kernel
def _convert_array(number_types: Array, leaf: Array, at: Address, kind: Address, elements_at: Address) -> bool:
    """Store an array that has a leaf's shape, and whose elements have the other type `kind`."""
    row = _find_type(number_types, kind, leaf[PART_CONVERTS])
    if row == _NO_TYPE:
        return False
    code = number_types[row, _TYPE_CODE]
    count = leaf[PART_COUNT]
    if code in (U8, I8):
        bits = 0
        for i in range(count):
            bits |= load(elements_at + i, np.uint8)
        if bits <= 1 and leaf[PART_ITEMSIZE] == 1:  # the usual mask, which may be long
            move(at + leaf[PART_OFFSET], elements_at, count)
            return True
        if bits > 1 and number_types[row, _TYPE_FAMILY] == BOOLS:  # a view of other bytes, which NumPy reads as 1
            return False
    stored = True
    for i in range(count):
        stored &= _store_whole(leaf, at, i, load_number(elements_at, code, i))
    return stored


@kernel
def store_leaf(ids: Array, number_types: Array, leaf: Array, at: Address, value: Address) -> bool:
    """Store an array, a number or a list of numbers in the record at `at`. `leaf` is its row of a plan."""
    ndim = leaf[PART_NDIM]
    count = leaf[PART_COUNT]
    kind = type_of(value)
    if kind == ids[_ARRAY]:
        kind = element_type(ids, value, address_of(leaf) + 8 * PART_SHAPE, ndim)
        if not kind:
            return False
        elements_at = load(value + cpython.ARRAY_DATA, np.int64)
        if kind != leaf[PART_TYPE]:
            return _convert_array(number_types, leaf, at, kind, elements_at)
        move(at + leaf[PART_OFFSET], elements_at, count * leaf[PART_ITEMSIZE])
        return True
    if ndim == 0 and kind == leaf[PART_TYPE]:
        move(at + leaf[PART_OFFSET], value + cpython.SCALAR_VALUE, leaf[PART_ITEMSIZE])
        return True
    if ndim == 0:
        return _store_whole(leaf, at, 0, _scalar_value(ids, number_types, value, leaf[PART_CONVERTS]))
    if ndim != 1 or kind != ids[_LIST] or cpython.list_length(value) != count:
        return False
    for i in range(count):
        number = _scalar_value(ids, number_types, cpython.list_item(value, i), leaf[PART_CONVERTS])
        if not _store_whole(leaf, at, i, number):
            return False
    return True


@kernel
def _is_plain_dict(ids: Array, value: Address) -> bool:
    """Whether an object is a dict in which a look-up runs no Python code: each key is exactly a str or an int."""
    if type_of(value) != ids[ID_DICT] and type_of(value) != ids[_ORDERED_DICT]:
        return False
    key, position = cpython.next_key(value, 0)
    while key:
        if type_of(key) != ids[_STR] and type_of(key) != ids[_INT]:
            return False
        key, position = cpython.next_key(value, position)
    return True


@kernel
def store_nested(ids: Array, number_types: Array, plan: Array, found: Array, at: Address, whole: Address) -> bool:
    """Store the value `whole` in the record at `at`. `found`, int64 `[parts]`, is room for its parts' addresses."""
    for index in range(len(plan)):
        part = plan[index]
        parent = part[PART_PARENT]
        if index == 0:
            value = whole
        elif plan[parent, PART_KIND] == DICT:
            value = cpython.dict_item(found[parent], part[PART_KEY])
        elif part[PART_KEY] < cpython.tuple_length(found[parent]):
            value = cpython.tuple_item(found[parent], part[PART_KEY])
        else:
            value = 0
        if not value:
            return False
        found[index] = value

        if part[PART_KIND] == DICT:
            fits = _is_plain_dict(ids, value)
        elif part[PART_KIND] == TUPLE:
            fits = type_of(value) == ids[ID_TUPLE]
        else:
            fits = store_leaf(ids, number_types, part, at, value)
        if not fits:
            return False
    return True
