"""From what `step` and `reset` return to a record, in one call. `envs.recorder.Recorder` is the general form.

These kernels take only the commonest results: one array of the declared shape and type, plain numbers and flags, and no
mask. They only read those objects, and call nothing that could raise.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rollick.kernels.binding import id_of, unpack
from rollick.kernels.jit import kernel, per_row, with_gil
from rollick.kernels.pointers import address_of, intrinsic, load, move, prefetch, store
from rollick.kernels.records import REWARD, TERMINATED, TRUNCATED, begin_episode, close_row, record
from rollick.spaces.spec import MASK_KEY
from rollick.spaces.tree import Array

# What became of a result. Nothing of an UNUSUAL one is taken.
GOES_ON, ENDED, UNUSUAL, UNSOUND = range(4)
WRITTEN = object()
"""In place of a result that the caller has written into the records."""

# Where an object has its type, and an array its fields. NumPy's C macros fix those for every version of its ABI.
_TYPE = object.__basicsize__ - 8
_DATA, _AXES, _SHAPE, _DTYPE, _FLAGS = (object.__basicsize__ + offset for offset in (0, 8, 16, 40, 48))
_SCALAR, _BYTE_ORDER = object.__basicsize__, object.__basicsize__ + 10  # of a dtype
_CONTIGUOUS, _SWAPPED = 1, ord(np.dtype(float).newbyteorder().byteorder)

_KINDS = (tuple, dict, np.ndarray, int, float, np.float64, np.float32)
_TUPLE, _DICT, _ARRAY, _INT, _FLOATS, _NO, _YES, _MASK_KEY, _WRITTEN = 0, 1, 2, 3, 4, 7, 9, 11, 12
IDS = np.array(list(map(id, (*_KINDS, False, np.False_, True, np.True_, MASK_KEY, WRITTEN))), np.int64)
"""They differ between processes, so compiled code can't hold them."""


class Intake(NamedTuple):
    records: Array
    cursors: Array
    rows: Array  # [streams]: the number of the row at each cursor
    checks: Array
    ids: Array
    scalar: int  # the `id` of the type of the observation's elements, or 0 if every result is unusual
    shape: Array
    offset: int
    nbytes: int
    actions: Array  # [streams, room, bytes]: those taken since the journals were last written
    n_actions: Array  # [streams]
    action_offset: int


def _from_python(name: str, form: str) -> Any:
    """A function of CPython's that takes a tuple of its arguments. `form` has a letter for its result, and for each
    of those: an Object, which is an integer to us, a Number or a Float."""
    kinds = [{"O": cgutils.voidptr_t, "N": cgutils.intp_t, "F": ir.DoubleType()}[letter] for letter in form]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(cgutils.unpack_tuple(builder, args[0]), form[1:], strict=True)
        values = [builder.inttoptr(value, cgutils.voidptr_t) if letter == "O" else value for value, letter in pairs]
        result = builder.call(
            cgutils.get_or_insert_function(builder.module, ir.FunctionType(kinds[0], kinds[1:]), name), values
        )
        return builder.ptrtoint(result, cgutils.intp_t) if form[0] == "O" else result

    returns, takes = types.float64 if form[0] == "F" else types.int64, types.UniTuple(types.int64, len(form) - 1)
    return intrinsic(lambda typing, arguments: (returns(takes), generate))


_length, _item = _from_python("PyTuple_Size", "NO"), _from_python("PyTuple_GetItem", "OON")
_look_up, _as_float = _from_python("PyDict_GetItem", "OOO"), _from_python("PyFloat_AsDouble", "FO")
_as_int = _from_python("PyNumber_AsSsize_t", "NOO")  # given no exception to raise, it clips


@kernel
def _type(thing: int) -> int:
    return load(thing + _TYPE, np.int64)  # type: ignore[no-any-return]


@per_row
def _is_usual(intake: Intake, result: int, length: int) -> bool:
    """Whether `result` is a tuple of that length, from a fitting observation to an info without a mask."""
    ids = intake.ids
    if _type(result) != ids[_TUPLE] or _length((result,)) != length:
        return False
    obs, info = _item((result, 0)), _item((result, length - 1))
    if _type(obs) != ids[_ARRAY]:
        return False
    dtype = load(obs + _DTYPE, np.int64)
    if load(dtype + _SCALAR, np.int64) != intake.scalar or load(dtype + _BYTE_ORDER, np.uint8) == _SWAPPED:
        return False
    if load(obs + _AXES, np.int32) != len(intake.shape) or not load(obs + _FLAGS, np.int32) & _CONTIGUOUS:
        return False
    for axis in range(len(intake.shape)):
        if load(load(obs + _SHAPE, np.int64) + 8 * axis, np.int64) != intake.shape[axis]:
            return False
    return bool(_type(info) == ids[_DICT] and not _look_up((info, ids[_MASK_KEY])))


@per_row
def _observe(intake: Intake, row: int, result: int) -> None:
    move(record(intake.records, row) + intake.offset, load(_item((result, 0)) + _DATA, np.int64), intake.nbytes)


@kernel
def _is_among(thing: int, ids: Array, first: int, count: int) -> bool:
    found = False
    for known in range(first, first + count):
        found |= thing == ids[known]
    return found


@kernel
def _flag(ids: Array, flag: int) -> int:
    """0 or 1, or -1 for what isn't a bool."""
    return 0 if _is_among(flag, ids, _NO, 2) else 1 if _is_among(flag, ids, _YES, 2) else -1


@kernel
def _number(ids: Array, number: int) -> float:
    """NaN for what isn't plainly a number."""
    kind = _type(number)
    if _is_among(kind, ids, _FLOATS, 3):
        return _as_float((number,))  # type: ignore[no-any-return]
    whole = _as_int((number, 0)) if kind == ids[_INT] else 2**53
    return np.float64(whole) if -(2**53) < whole < 2**53 else np.nan


@with_gil
def take_step(packed: Any, stream: int, returned: Any) -> int:
    """Close a stream's row with what `step` returned, and move on to the next row unless that is unsound."""
    intake, result = unpack(packed), id_of(returned)
    row = intake.rows[stream]
    at = record(intake.records, row)
    for line in range(2):  # the next step writes there, and the memory may have been with another core since
        prefetch(record(intake.records, row + 2) + 64 * line)
    if result != intake.ids[_WRITTEN]:
        if not _is_usual(intake, result, 5):
            return UNUSUAL
        reward = _number(intake.ids, _item((result, 1)))
        terminated, truncated = _flag(intake.ids, _item((result, 2))), _flag(intake.ids, _item((result, 3)))
        if reward != reward or terminated < 0 or truncated < 0:
            return UNUSUAL
        store(at + REWARD, np.float64, reward)
        store(at + TERMINATED, np.uint8, terminated)
        store(at + TRUNCATED, np.uint8, truncated)
        _observe(intake, row + 1, result)
    if not close_row(intake.records, row, intake.checks):
        return UNSOUND
    kept = intake.actions[stream, intake.n_actions[stream]]
    move(address_of(kept), at + intake.action_offset, len(kept))
    intake.n_actions[stream] += 1
    intake.rows[stream] += 1
    intake.cursors[stream] += 1
    return ENDED if load(at + TERMINATED, np.uint8) or load(at + TRUNCATED, np.uint8) else GOES_ON


@with_gil
def take_reset(packed: Any, stream: int, returned: Any) -> int:
    """Begin an episode in a stream's row with what `reset` returned."""
    intake, result = unpack(packed), id_of(returned)
    if not _is_usual(intake, result, 2):
        return UNUSUAL
    _observe(intake, intake.rows[stream], result)
    return GOES_ON if begin_episode(intake.records, intake.rows[stream], intake.checks) else UNSOUND
