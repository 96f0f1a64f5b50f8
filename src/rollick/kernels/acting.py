"""Acting for a batch of waiting rows, straight into their records."""

import math
from typing import Any, NamedTuple

import numpy as np

from rollick.kernels import batches
from rollick.kernels.binding import unpack
from rollick.kernels.heads import (
    ABSENT,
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

# What a network's outputs are: a distribution's logits and means; means and then log deviations; the options'
# values; or an action before tanh.
DISTRIBUTION, MEAN_AND_SPREAD, VALUES_OF_OPTIONS, UNSQUASHED = range(4)
# `acting_state` is a float64 array of these. EPSILON is the chance of a uniform action.
KIND, POLICY_VERSION, EPSILON = range(3)
ACTING_STATE_SIZE = 3
LOG_STD_MIN, LOG_STD_MAX = -20.0, 2.0


@kernel
def _add_action_noise(records: Array, row: int, head: HeadLayout, key: int) -> None:
    at, before, noise = record(records, row), locate(records, row, -1), head.action_noise
    for j in range(noise.shape[1]):
        offset = noise[0, j] + noise[1, j] * normal(key, j)
        if head.noise != ABSENT:  # the state of the process is a column, so it starts anew with each episode
            last = noise[2, j] if before < 0 else load(record(records, before) + head.noise + 4 * j, np.float32)
            pull, dt = noise[3, j] * (noise[0, j] - last), noise[4, j]
            offset = last + pull * dt + (offset - noise[0, j]) * math.sqrt(dt)
            store(at + head.noise + 4 * j, np.float32, offset)
        store_real(at, head, j, from_unit(head, j, min(max(stored_unit(at, head, j) + offset, -1.0), 1.0)))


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
    """Store actions for `outputs` `[B, width]`, `log_std` `[B or 1, reals]` and `noise` `[B or 1, reals or 0]`.

    Returns the index of a row whose outputs aren't finite, or SOUND.
    """
    n_reals, epsilon = len(head.reals), 0.0 if greedy else acting_state[EPSILON]
    for i in range(len(rows)):
        at, own, witness = record(records, rows[i]), outputs[i], 0.0
        key = mix(load(at + KEY, np.int64), load(at + POSITION, np.int64))
        store(at + VERSION, np.int64, np.int64(acting_state[POLICY_VERSION]))
        if acting_state[KIND] == VALUES_OF_OPTIONS:
            witness = choose_by_value(at, head, own, key, epsilon)
        elif epsilon or acting_state[KIND] == UNSQUASHED:
            for j in range(n_reals):
                store_real(at, head, j, from_unit(head, j, 2 * uniform(key, j) - 1 if epsilon else math.tanh(own[j])))
                witness += own[j]
        else:
            mean, spread = own[len(own) - n_reals :], log_std[min(i, len(log_std) - 1)]
            if acting_state[KIND] == MEAN_AND_SPREAD:
                mean, spread = own[:n_reals], own[n_reals:]
                for j in range(n_reals):
                    spread[j] = min(max(spread[j], LOG_STD_MIN), LOG_STD_MAX)
            witness = draw_choices(at, head, own, key, greedy)
            witness += draw_reals(at, head, mean, spread, noise[min(i, len(noise) - 1)], key, greedy)
            if head.log_prob != ABSENT:
                store(at + head.log_prob, np.float32, witness)
        if not abs(witness) < np.inf:
            return i
        if head.action_noise.shape[1] and not greedy:
            _add_action_noise(records, rows[i], head, mix(key, -1))
    return SOUND


class ActingProgram(NamedTuple):
    """What `act` is bound to. All from `code` on belong to one linked program, whose ports have a line for each row."""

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
def act(packed: Any, rows: Array) -> int:
    """Run a policy's program for `rows`, and `decide` on its outputs.

    Returns what `decide` does, or if the program ended early, SOUND less one less its status.
    """
    records, greedy, acting_state, head, code, block, clock, outputs, log_std, noise = unpack(packed)
    clock[batches.VERSION] = np.int64(acting_state[POLICY_VERSION])
    for first in range(0, len(rows), len(block)):
        n = min(len(block), len(rows) - first)
        for i in range(n):
            block[i] = rows[first + i]
        status = interpret(code, 0, len(code), n, 0)
        if status != DONE:
            return SOUND - 1 - status
        unsound = decide(records, block[:n], greedy, acting_state, head, outputs, log_std, noise)
        if unsound != SOUND:
            return first + unsound
    return SOUND
