"""From what `step` and `reset` return to a record, in one call. `envs.recorder.Recorder` is the general form.

These kernels take only the commonest results: one array of the declared shape and type, plain numbers and flags, and no
mask. They only read those objects, and call nothing that could raise.
"""

from typing import NamedTuple

import numpy as np

from rollick.kernels import cpython
from rollick.kernels.attaching import Packed, id_of, unpack
from rollick.kernels.cpython import tuple_item, type_of
from rollick.kernels.jit import kernel, per_row, with_gil
from rollick.kernels.pointers import CACHE_LINE, Address, address_of, load, move, prefetch, store
from rollick.kernels.records import REWARD, TERMINATED, TRUNCATED, begin_episode, close_row, record
from rollick.spaces.spec import MASK_KEY
from rollick.spaces.tree import Array

# What became of a result.
GOES_ON = 0  # it is stored, and the episode goes on
ENDED = 1  # it is stored, and the episode has ended
UNUSUAL = 2  # nothing of it is stored: it needs the general form
UNSOUND = 3  # it is stored, but failed a check

WRITTEN = object()
"""In place of a result that the caller has written into the records."""

# The places in `(obs, reward, terminated, truncated, info)` and in `(obs, info)`.
_OBS_ITEM, _REWARD_ITEM, _TERMINATED_ITEM, _TRUNCATED_ITEM = range(4)
_STEP_LENGTH = 5
_RESET_LENGTH = 2

_KNOWN_OBJECTS = {
    "tuple": tuple,
    "dict": dict,
    "ndarray": np.ndarray,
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
"""The addresses of the objects that results are compared with. They differ between processes, so aren't constants."""

# The slots of IDS.
_slot = list(_KNOWN_OBJECTS).index
_TUPLE = _slot("tuple")
_DICT = _slot("dict")
_ARRAY = _slot("ndarray")
_INT = _slot("int")
_FLOATS = _slot("float")  # the first of three
_FALSES = _slot("False")  # the first of two
_TRUES = _slot("True")  # the first of two
_MASK_KEY = _slot("mask key")
_WRITTEN = _slot("written")

_NOT_A_FLAG = -1
_INEXACT = 2**53  # from here on, a float64 can't hold every whole number


class Intake(NamedTuple):
    """What `take_step` and `take_reset` are attached to: a table, and what its observations look like.

    Attributes:
        records: The table's records.
        cursors: int64 `[streams]`: the index of each stream's waiting row.
        rows: int64 `[streams]`: the number of the row at each cursor.
        checks: The checks of an observation, as in `kernels.records`.
        ids: IDS.
        scalar: The `id` of the type of the observation's elements, or 0 if every result is unusual.
        shape: int64 `[axes]`: the observation's shape.
        offset: The observation's byte offset in a record.
        nbytes: The observation's bytes.
        actions: uint8 `[streams, room, bytes]`: the actions that were taken since the journals were last written.
        n_actions: int64 `[streams]`: how many of those each stream has.
        action_offset: The action's byte offset in a record.
    """

    records: Array
    cursors: Array
    rows: Array
    checks: Array
    ids: Array
    scalar: int
    shape: Array
    offset: int
    nbytes: int
    actions: Array
    n_actions: Array
    action_offset: int


@per_row
def _is_usual(intake: Intake, result: Address, length: int) -> bool:
    """Whether `result` is a tuple of that length, from a fitting observation to an info without a mask."""
    ids = intake.ids
    if type_of(result) != ids[_TUPLE] or cpython.tuple_length(result) != length:
        return False
    obs = tuple_item(result, _OBS_ITEM)
    info = tuple_item(result, length - 1)
    if type_of(obs) != ids[_ARRAY]:
        return False
    dtype = load(obs + cpython.ARRAY_DTYPE, np.int64)
    if load(dtype + cpython.DTYPE_SCALAR_TYPE, np.int64) != intake.scalar:
        return False
    if load(dtype + cpython.DTYPE_BYTE_ORDER, np.uint8) == cpython.SWAPPED_BYTE_ORDER:
        return False
    if load(obs + cpython.ARRAY_NDIM, np.int32) != len(intake.shape):
        return False
    if not load(obs + cpython.ARRAY_FLAGS, np.int32) & cpython.C_CONTIGUOUS:
        return False
    for axis in range(len(intake.shape)):
        shape_at = load(obs + cpython.ARRAY_SHAPE, np.int64)
        if load(shape_at + 8 * axis, np.int64) != intake.shape[axis]:
            return False
    return bool(type_of(info) == ids[_DICT] and not cpython.dict_item(info, ids[_MASK_KEY]))


@per_row
def _store_observation(intake: Intake, row: int, result: Address) -> None:
    """Copy the observation of a usual result into a row."""
    target = record(intake.records, row) + intake.offset
    obs = tuple_item(result, _OBS_ITEM)
    move(target, load(obs + cpython.ARRAY_DATA, np.int64), intake.nbytes)


@kernel
def _is_among(thing: Address, ids: Array, first: int, count: int) -> bool:
    """Whether an object is one of the `count` that `ids` lists from slot `first`."""
    found = False
    for slot in range(first, first + count):
        found |= thing == ids[slot]
    return found


@kernel
def _flag_value(ids: Array, flag: Address) -> int:
    """The value of a Python or a NumPy bool as 0 or 1, or _NOT_A_FLAG for any other object."""
    if _is_among(flag, ids, first=_FALSES, count=2):
        return 0
    if _is_among(flag, ids, first=_TRUES, count=2):
        return 1
    return _NOT_A_FLAG


@kernel
def _number_value(ids: Array, number: Address) -> float:
    """The value of a plain float, or of an int that a float holds exactly. It is NaN for any other object."""
    kind = type_of(number)
    if _is_among(kind, ids, first=_FLOATS, count=3):
        value: float = cpython.float_value(number)
        return value
    whole = cpython.int_value(number) if kind == ids[_INT] else _INEXACT
    return np.float64(whole) if -_INEXACT < whole < _INEXACT else np.nan


@with_gil
def take_step(packed: Packed, stream: int, returned: object) -> int:
    """Close a stream's row with what `step` returned, and move on to the next row unless the result is unsound.

    The kernel is attached to an `Intake`. Returns GOES_ON, ENDED, UNUSUAL or UNSOUND.
    """
    intake = unpack(packed)
    result = id_of(returned)
    row = intake.rows[stream]
    at = record(intake.records, row)
    for line in range(2):  # the next step writes there, and the memory may have been with another core since
        prefetch(record(intake.records, row + 2) + CACHE_LINE * line)
    if result != intake.ids[_WRITTEN]:
        if not _is_usual(intake, result, _STEP_LENGTH):
            return UNUSUAL
        reward = _number_value(intake.ids, tuple_item(result, _REWARD_ITEM))
        terminated = _flag_value(intake.ids, tuple_item(result, _TERMINATED_ITEM))
        truncated = _flag_value(intake.ids, tuple_item(result, _TRUNCATED_ITEM))
        if reward != reward or terminated == _NOT_A_FLAG or truncated == _NOT_A_FLAG:
            return UNUSUAL
        store(at + REWARD, np.float64, reward)
        store(at + TERMINATED, np.uint8, terminated)
        store(at + TRUNCATED, np.uint8, truncated)
        _store_observation(intake, row + 1, result)
    if not close_row(intake.records, row, intake.checks):
        return UNSOUND
    kept_action = intake.actions[stream, intake.n_actions[stream]]
    move(address_of(kept_action), at + intake.action_offset, len(kept_action))
    intake.n_actions[stream] += 1
    intake.rows[stream] += 1
    intake.cursors[stream] += 1
    return ENDED if load(at + TERMINATED, np.uint8) or load(at + TRUNCATED, np.uint8) else GOES_ON


@with_gil
def take_reset(packed: Packed, stream: int, returned: object) -> int:
    """Begin an episode in a stream's row with what `reset` returned.

    The kernel is attached to an `Intake`. Returns GOES_ON, UNUSUAL or UNSOUND.
    """
    intake = unpack(packed)
    result = id_of(returned)
    if not _is_usual(intake, result, _RESET_LENGTH):
        return UNUSUAL
    _store_observation(intake, intake.rows[stream], result)
    return GOES_ON if begin_episode(intake.records, intake.rows[stream], intake.checks) else UNSOUND
