"""From what `step` and `reset` return to a record, in one call. `envs.recorder.Recorder` is the general form.

These kernels take only the common results: observations and flat masks that `kernels.values` knows, and plain numbers
and flags. They only read those objects, and call nothing that could raise. Whatever is wrong with a result, they leave
it to the general form, so the errors are the same.
"""

from typing import NamedTuple

import numpy as np

from rollick.kernels import cpython, values
from rollick.kernels.attaching import Packed, id_of, unpack
from rollick.kernels.cpython import tuple_item, type_of
from rollick.kernels.jit import per_row, with_gil
from rollick.kernels.pointers import CACHE_LINE, Address, address_of, load, move, prefetch, store
from rollick.kernels.records import REWARD, TERMINATED, TRUNCATED, begin_episode, close_row, record
from rollick.kernels.values import IDS as IDS
from rollick.kernels.values import WRITTEN as WRITTEN
from rollick.spaces.tree import Array

# What became of a result.
GOES_ON = 0  # it is stored, and the episode goes on
ENDED = 1  # it is stored, and the episode has ended
UNUSUAL = 2  # it needs the general form, which overwrites whatever of it is stored
UNSOUND = 3  # the caller has written it, and it failed a check
NEEDS_MASK = 4  # it is stored, and `take_mask` must be given what `action_masks()` returns

# Where masks come from. An environment that has a method may still give its mask in `info`.
NO_MASK, MASK_IN_OBS, MASK_IN_INFO, MASK_BY_METHOD = range(4)

# The places in `(obs, reward, terminated, truncated, info)` and in `(obs, info)`.
_OBS_ITEM, _REWARD_ITEM, _TERMINATED_ITEM, _TRUNCATED_ITEM = range(4)
_STEP_LENGTH = 5
_RESET_LENGTH = 2


class Intake(NamedTuple):
    """What the kernels are attached to: a table, and what its observations look like.

    An observation that is one bare array is described by `scalar`, `shape`, `offset` and `nbytes`, and any other by
    `plan`. With neither, every result is unusual.

    Attributes:
        records: The table's records.
        cursors: int64 `[streams]`: the index of each stream's waiting row.
        rows: int64 `[streams]`: the number of the row at each cursor.
        checks: The checks of an observation, as in `kernels.records`.
        ids: IDS.
        actions: uint8 `[streams, room, bytes]`: the actions that were taken since the journals were last written.
        n_actions: int64 `[streams]`: how many of those each stream has.
        action_offset: The action's byte offset in a record.
        scalar: The `id` of the type of a bare array's elements, or 0.
        shape: int64 `[axes]`: a bare array's shape.
        offset: A bare array's byte offset in a record.
        nbytes: A bare array's bytes.
        plan: The parts of any other observation, as in `kernels.values`. A mask in it is a leaf twice.
        found: int64 `[parts]`: room for the kernels.
        number_types: `values.NUMBER_TYPES`.
        mask_source: Where masks come from.
        mask: For a mask that isn't in the observation, its row of a plan.
    """

    records: Array
    cursors: Array
    rows: Array
    checks: Array
    ids: Array
    actions: Array
    n_actions: Array
    action_offset: int
    scalar: int
    shape: Array
    offset: int
    nbytes: int
    plan: Array = np.zeros((0, values.PART_SHAPE), np.int64)
    found: Array = np.zeros(0, np.int64)
    number_types: Array = values.NUMBER_TYPES
    mask_source: int = NO_MASK
    mask: Array = np.zeros(0, np.int64)


@per_row
def _is_result(ids: Array, result: Address, length: int) -> bool:
    """Whether `result` is a tuple of that length whose last item is a dict."""
    if type_of(result) != ids[values.ID_TUPLE] or cpython.tuple_length(result) != length:
        return False
    return bool(type_of(tuple_item(result, length - 1)) == ids[values.ID_DICT])


@per_row
def _store_observation(intake: Intake, at: Address, obs: Address, info: Address) -> int:
    """Store an observation and its mask in the record at `at`. Returns GOES_ON, UNUSUAL or NEEDS_MASK."""
    ids = intake.ids
    # This comes first: a key's `__eq__` may run in it, and could change whatever had been checked before.
    mask = cpython.dict_item(info, ids[values.ID_MASK_KEY])

    if intake.scalar:
        if values.element_type(ids, obs, address_of(intake.shape), len(intake.shape)) != intake.scalar:
            return UNUSUAL
        move(at + intake.offset, load(obs + cpython.ARRAY_DATA, np.int64), intake.nbytes)
    elif not (len(intake.plan) and values.store_nested(ids, intake.number_types, intake.plan, intake.found, at, obs)):
        return UNUSUAL

    if intake.mask_source == NO_MASK:
        return UNUSUAL if mask else GOES_ON
    if intake.mask_source == MASK_IN_OBS:
        return GOES_ON
    if mask:
        return GOES_ON if values.store_leaf(ids, intake.number_types, intake.mask, at, mask) else UNUSUAL
    return NEEDS_MASK if intake.mask_source == MASK_BY_METHOD else UNUSUAL


@per_row
def _advance(intake: Intake, stream: int, if_unsound: int) -> int:
    """Close a stream's row, which is written, and move on to the next. Returns GOES_ON, ENDED or `if_unsound`."""
    row = intake.rows[stream]
    at = record(intake.records, row)
    if not close_row(intake.records, row, intake.checks):
        return if_unsound
    kept_action = intake.actions[stream, intake.n_actions[stream]]
    move(address_of(kept_action), at + intake.action_offset, len(kept_action))
    intake.n_actions[stream] += 1
    intake.rows[stream] += 1
    intake.cursors[stream] += 1
    return ENDED if load(at + TERMINATED, np.uint8) or load(at + TRUNCATED, np.uint8) else GOES_ON


@with_gil
def take_step(packed: Packed, stream: int, returned: object) -> int:
    """Close a stream's row with what `step` returned, and move on to the next row if the result is sound.

    The kernel is attached to an `Intake`. Returns GOES_ON, ENDED, UNUSUAL, UNSOUND or NEEDS_MASK.
    """
    intake = unpack(packed)
    ids = intake.ids
    result = id_of(returned)
    row = intake.rows[stream]
    for line in range(2):  # the next step writes there, and the memory may have been with another core since
        prefetch(record(intake.records, row + 2) + CACHE_LINE * line)

    if_unsound = UNSOUND
    if result != ids[values.ID_WRITTEN]:
        if not _is_result(ids, result, _STEP_LENGTH):
            return UNUSUAL
        reward = values.number_value(ids, tuple_item(result, _REWARD_ITEM))
        terminated = values.flag_value(ids, tuple_item(result, _TERMINATED_ITEM))
        truncated = values.flag_value(ids, tuple_item(result, _TRUNCATED_ITEM))
        if reward != reward or terminated == values.NOT_A_FLAG or truncated == values.NOT_A_FLAG:
            return UNUSUAL
        next_at = record(intake.records, row + 1)
        info = tuple_item(result, _STEP_LENGTH - 1)
        outcome = _store_observation(intake, next_at, tuple_item(result, _OBS_ITEM), info)
        if outcome == UNUSUAL:
            return UNUSUAL
        at = record(intake.records, row)
        store(at + REWARD, np.float64, reward)
        store(at + TERMINATED, np.uint8, terminated)
        store(at + TRUNCATED, np.uint8, truncated)
        if outcome == NEEDS_MASK:
            if not terminated:
                return NEEDS_MASK
            for option in range(intake.mask[values.PART_COUNT]):  # a terminal state isn't asked, and allows all
                store(next_at + intake.mask[values.PART_OFFSET] + option, np.uint8, 1)
        if_unsound = UNUSUAL  # the general form may mend a mask with the fallback action
    return _advance(intake, stream, if_unsound)


@with_gil
def take_mask(packed: Packed, stream: int, mask: object) -> int:
    """Finish a step that NEEDS_MASK with what `action_masks()` returned.

    The kernel is attached to an `Intake`. Returns GOES_ON, ENDED or UNUSUAL.
    """
    intake = unpack(packed)
    next_at = record(intake.records, intake.rows[stream] + 1)
    if not values.store_leaf(intake.ids, intake.number_types, intake.mask, next_at, id_of(mask)):
        return UNUSUAL
    return _advance(intake, stream, UNUSUAL)


@with_gil
def take_reset(packed: Packed, stream: int, returned: object) -> int:
    """Begin an episode in a stream's row with what `reset` returned.

    The kernel is attached to an `Intake`. Returns GOES_ON or UNUSUAL.
    """
    intake = unpack(packed)
    result = id_of(returned)
    if not _is_result(intake.ids, result, _RESET_LENGTH):
        return UNUSUAL
    row = intake.rows[stream]
    info = tuple_item(result, _RESET_LENGTH - 1)
    if _store_observation(intake, record(intake.records, row), tuple_item(result, _OBS_ITEM), info) != GOES_ON:
        return UNUSUAL
    return GOES_ON if begin_episode(intake.records, row, intake.checks) else UNUSUAL
