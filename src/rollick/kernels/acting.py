"""Acting for a batch of waiting rows, straight into their records."""

import math
from typing import NamedTuple

import numpy as np

from rollick.kernels import batches
from rollick.kernels.attaching import Packed, unpack
from rollick.kernels.heads import (
    ABSENT,
    NOISE_DT,
    NOISE_MEAN,
    NOISE_START,
    NOISE_STD,
    NOISE_THETA,
    HeadLayout,
    choose_by_value,
    draw_choices,
    draw_reals,
    from_unit,
    store_real,
    stored_unit,
)
from rollick.kernels.instructions import DONE
from rollick.kernels.jit import kernel
from rollick.kernels.lanes import interpret
from rollick.kernels.noise import mix, normal, uniform
from rollick.kernels.pointers import load, store
from rollick.kernels.records import KEY, POSITION, SOUND, VERSION, record
from rollick.kernels.views import locate
from rollick.spaces.tree import Array

# The kinds of a network's outputs.
DISTRIBUTION = 0  # the options' logits, then the reals' means
MEAN_AND_LOG_STD = 1  # the reals' means, then their log standard deviations
VALUES_OF_OPTIONS = 2  # the value of each option of a single choice
UNSQUASHED = 3  # the reals, before tanh

# The slots of `acting_state`, which is float64 `[ACTING_STATE_SIZE]`.
KIND = 0  # of the outputs
POLICY_VERSION = 1
EPSILON = 2  # the chance of a uniform action
ACTING_STATE_SIZE = 3

# The limits of the log standard deviations of MEAN_AND_SPREAD.
LOG_STD_MIN = -20.0
LOG_STD_MAX = 2.0

_ACTION_NOISE = -1  # what a row's key is mixed with for its action noise


@kernel
def _add_action_noise(records: Array, row: int, head: HeadLayout, key: int) -> None:
    """Add Gaussian or Ornstein-Uhlenbeck noise to a row's stored reals, on the scale where their limits are ±1."""
    at = record(records, row)
    previous_row = locate(records, row, shift=-1)
    settings = head.action_noise
    for j in range(settings.shape[1]):
        noise = settings[NOISE_MEAN, j] + settings[NOISE_STD, j] * normal(key, j)
        if head.noise != ABSENT:  # the state of the process is a column, so it starts anew with each episode
            if previous_row < 0:
                previous = settings[NOISE_START, j]
            else:
                previous = load(record(records, previous_row) + head.noise + 4 * j, np.float32)
            drift = settings[NOISE_THETA, j] * (settings[NOISE_MEAN, j] - previous)
            dt = settings[NOISE_DT, j]
            noise = previous + drift * dt + (noise - settings[NOISE_MEAN, j]) * math.sqrt(dt)
            store(at + head.noise + 4 * j, np.float32, noise)
        unit = min(max(stored_unit(at, head, j) + noise, -1.0), 1.0)
        store_real(at, head, j, from_unit(head, j, unit))


@kernel
def decide(
    records: Array,
    rows: Array,
    greedy: bool,
    acting_state: Array,
    head: HeadLayout,
    outputs: Array,
    log_std: Array,
    noise: Array,
) -> int:
    """Turn a network's outputs into actions, and store those in their rows with the policy's version.

    Args:
        records: The records that `rows` numbers.
        rows: int64 `[B]`.
        greedy: Whether to take the most likely or the best action, with no exploration.
        acting_state: float64 `[ACTING_STATE_SIZE]`.
        head: Where the parts of an action lie.
        outputs: float32 `[B, width]`. Log standard deviations among them are clipped in place.
        log_std: float32 `[B or 1, reals]`, for outputs of the kind DISTRIBUTION.
        noise: float32 `[B or 1, reals]`: what to add to the means. With no columns, that is drawn here.

    Returns:
        The index in `rows` of the first whose outputs aren't finite, or SOUND.
    """
    n_reals = len(head.reals)
    epsilon = 0.0 if greedy else acting_state[EPSILON]
    for i in range(len(rows)):
        at = record(records, rows[i])
        output = outputs[i]
        key = mix(load(at + KEY, np.int64), load(at + POSITION, np.int64))
        store(at + VERSION, np.int64, np.int64(acting_state[POLICY_VERSION]))
        checksum = 0.0  # it depends on the outputs, and isn't finite if they aren't
        if acting_state[KIND] == VALUES_OF_OPTIONS:
            checksum = choose_by_value(at, head, output, key, epsilon)
        elif epsilon or acting_state[KIND] == UNSQUASHED:  # for reals, any epsilon makes every action uniform
            for j in range(n_reals):
                unit = 2 * uniform(key, j) - 1 if epsilon else math.tanh(output[j])
                store_real(at, head, j, from_unit(head, j, unit))
                checksum += output[j]
        else:
            mean = output[len(output) - n_reals :]
            row_log_std = log_std[min(i, len(log_std) - 1)]
            if acting_state[KIND] == MEAN_AND_LOG_STD:
                mean = output[:n_reals]
                row_log_std = output[n_reals:]
                for j in range(n_reals):
                    row_log_std[j] = min(max(row_log_std[j], LOG_STD_MIN), LOG_STD_MAX)
            log_prob = draw_choices(at, head, output, key, greedy)
            row_noise = noise[min(i, len(noise) - 1)]
            log_prob += draw_reals(at, head, mean, row_log_std, row_noise, key, greedy)
            if head.log_prob != ABSENT:
                store(at + head.log_prob, np.float32, log_prob)
            checksum = log_prob
        if not abs(checksum) < np.inf:
            return i
        if head.action_noise.shape[1] and not greedy:
            _add_action_noise(records, rows[i], head, mix(key, _ACTION_NOISE))
    return SOUND


class ActingProgram(NamedTuple):
    """What `act` is attached to: a policy's linked program with its ports, and the records that it acts in.

    Attributes:
        records: The records of the rows to act for.
        greedy: Whether to take the most likely or the best action, with no exploration.
        acting_state: float64 `[ACTING_STATE_SIZE]`.
        head: Where the parts of an action lie.
        code: The instructions of the linked program.
        rows: Its port for the numbers of the rows: int64 `[capacity]`, for as many rows as it takes at a time.
        clock: Its port for the clock of `kernels.batches`.
        outputs: Its port for the network's outputs: float32 `[capacity, width]`.
        log_std: Its port for the log standard deviations: float32 `[capacity or 1, reals]`.
        noise: Its port for what to add to the means: float32 `[capacity or 1, reals or 0]`.
    """

    records: Array
    greedy: bool
    acting_state: Array
    head: HeadLayout
    code: Array
    rows: Array
    clock: Array
    outputs: Array
    log_std: Array
    noise: Array


@kernel
def act(packed: Packed, rows: Array) -> int:
    """Run a policy's program for `rows` `[B]`, and store their actions. The kernel is attached to an `ActingProgram`.

    Returns SOUND, or the index in `rows` of the first whose outputs aren't finite. If the program ended early with a
    status, it returns `SOUND - 1 - status`.
    """
    program = unpack(packed)
    capacity = len(program.rows)
    program.clock[batches.VERSION] = np.int64(program.acting_state[POLICY_VERSION])
    for first in range(0, len(rows), capacity):
        n_rows = min(capacity, len(rows) - first)
        for i in range(n_rows):
            program.rows[i] = rows[first + i]
        status = interpret(program.code, first=0, end=len(program.code), n_rows=n_rows, step=0)
        if status != DONE:
            return SOUND - 1 - status
        unsound = decide(
            program.records,
            program.rows[:n_rows],
            program.greedy,
            program.acting_state,
            program.head,
            program.outputs,
            program.log_std,
            program.noise,
        )
        if unsound != SOUND:
            return first + unsound
    return SOUND
