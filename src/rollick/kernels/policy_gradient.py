"""The fused epoch of PPO and A2C. Their `_objective` is the torch definition.

The actor and the critic share nothing but the gradient's norm, so each is the task of one lane.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from rollick.kernels import optimisers
from rollick.kernels.dense import ACCUMULATE, GRADIENTS, LAST, OVERWRITE, VALUES, backward, forward, slab
from rollick.kernels.heads import HALF_LOG_TAU, Head, legal
from rollick.kernels.jit import inlined, kernel, per_row
from rollick.kernels.lanes import claim, finish, halt, proceed
from rollick.kernels.memory import load, load_number, vector
from rollick.kernels.recall import Tower, block_end, enter, leave, mirror_tower
from rollick.kernels.records import record
from rollick.kernels.views import Encoding
from rollick.spaces.tree import Array

# The columns of `report`, which has a row per minibatch. Each task's squared norm is at NORM + task.
POLICY_LOSS, ENTROPY_LOSS, APPROX_KL, CLIP_FRACTION, VALUE_LOSS, OUTCOME, NORM = range(7)
REPORT_WIDTH = NORM + 2
NOT_REACHED, STEPPED, KL_EXCEEDED, NOT_FINITE = range(4)


class Objective(NamedTuple):
    clipped: bool  # PPO's ratio, or else A2C's log-probability
    clip_range: float
    clip_range_vf: float
    ent_coef: float
    vf_coef: float
    normalize_advantage: bool
    max_kl: float


class Experience(NamedTuple):
    records: Array
    finals: Array
    rows: Array  # [N], in this epoch's order, as are the rest
    advantage: Array
    returns: Array
    old_value: Array
    opens: Array  # with memory, the first row of each run


class Towers(NamedTuple):
    weights: Array
    actor: Tower
    critic: Tower
    log_std_at: int  # after the actor's parameters
    critic_at: int  # where the critic's begin
    gradient: Array


@per_row
def _log_prob(
    at: int, head: Head, outputs: Array, log_std: Array, precision: Array, slope: Array
) -> tuple[float, float]:
    """The stored action's log-probability and the entropy. Leaves each option's log-probability in
    `outputs` and its probability in `slope`, and each real number's z-score in `outputs`."""
    log_prob = entropy = 0.0
    for c in range(len(head.choices)):
        first, count = head.choices[c, 0], head.choices[c, 1]
        top, total = np.float32(-np.inf), 0.0
        for option in range(first, first + count):
            top = max(top, outputs[option]) if legal(at, head.mask, option) else top
        for option in range(first, first + count):
            slope[option] = math.exp(outputs[option] - top) if legal(at, head.mask, option) else 0.0
            total += slope[option]
        partition, share = top + math.log(total), 1 / total
        chosen = first + int(load_number(at + head.choices[c, 2], head.choices[c, 3], 0)) - head.choices[c, 4]
        log_prob += outputs[chosen] - partition
        for option in range(first, first + count):
            log_p, p = outputs[option] - partition, slope[option] * share
            outputs[option], slope[option] = log_p, p
            entropy -= p * log_p
    first = len(outputs) - len(head.reals)
    for j in range(len(head.reals)):
        z = (load_number(at + head.reals[j, 2], head.reals[j, 3], 0) - outputs[first + j]) * precision[j]
        outputs[first + j] = z
        log_prob -= 0.5 * z * z + log_std[j] + HALF_LOG_TAU
        entropy += 0.5 + HALF_LOG_TAU + log_std[j]
    return log_prob, entropy


@per_row
def _slopes(
    at: int, head: Head, outputs: Array, precision: Array, by_log_prob: float, by_entropy: float,
    slope: Array, log_std_slope: Array,
) -> None:  # fmt: skip
    """After `_log_prob`: the loss's gradient by the outputs, from those by log-probability and entropy."""
    for c in range(len(head.choices)):
        first, count = head.choices[c, 0], head.choices[c, 1]
        chosen = first + int(load_number(at + head.choices[c, 2], head.choices[c, 3], 0)) - head.choices[c, 4]
        entropy = 0.0
        for option in range(first, first + count):
            entropy -= slope[option] * outputs[option]
        for option in range(first, first + count):
            p = slope[option]
            slope[option] = by_log_prob * ((option == chosen) - p) - by_entropy * p * (outputs[option] + entropy)
    first = len(outputs) - len(head.reals)
    for j in range(len(head.reals)):
        z = outputs[first + j]
        slope[first + j] = by_log_prob * z * precision[j]
        log_std_slope[j] += by_log_prob * (z * z - 1) + by_entropy


@inlined
def _forward(data: Experience, first: int, stop: int, encoding: Encoding, weights: Array, tower: Tower) -> Any:
    """The outputs for the next block of rows, and room for their gradient."""
    layers, memory, work = tower
    end = block_end(memory, data.opens, first, stop)
    rows, opens, n = data.rows[first:end], data.opens[first:end], end - first
    inputs = slab(layers, work, VALUES, 0, n)
    enter(data.records, data.finals, rows, opens, 0, encoding, weights, memory, inputs, False)
    forward(weights, layers, work, n, False)
    return slab(layers, work, VALUES, LAST, n), slab(layers, work, GRADIENTS, LAST, n)


@inlined
def _backward(net: Towers, tower: Tower, n: int, mode: int) -> None:
    layers, memory, work = tower
    backward(net.weights, layers, work, n, mode, net.gradient, memory is not None)
    leave(net.weights, memory, slab(layers, work, GRADIENTS, 0, n), mode, net.gradient)


@kernel
def _actor_gradient(
    data: Experience, start: int, stop: int, encoding: Encoding, head: Head, net: Towers, goal: Objective, report: Array
) -> None:
    size, n_reals = stop - start, len(head.reals)
    centre, spread = 0.0, 1.0
    if goal.normalize_advantage and size > 1:
        squares = 0.0
        for i in range(start, stop):
            centre += data.advantage[i]
        centre /= size
        for i in range(start, stop):
            squares += (data.advantage[i] - centre) ** 2
        spread = math.sqrt(squares / (size - 1)) + 1e-8
    log_std, log_std_slope = vector(net.weights, net.log_std_at, n_reals), vector(net.gradient, net.log_std_at, n_reals)
    precision = vector(net.weights, net.weights.shape[1] + net.log_std_at, n_reals)  # the mirror has room
    for j in range(n_reals):
        log_std_slope[j], precision[j] = 0, math.exp(-log_std[j])
    gain = entropies = kl = clips = 0.0
    scale, share, first = 1 / spread, 1 / size, start
    while first < stop:
        outputs, slopes = _forward(data, first, stop, encoding, net.weights, net.actor)
        for i in range(len(outputs)):
            at = record(data.records, data.rows[first + i])
            log_prob, entropy = _log_prob(at, head, outputs[i], log_std, precision, slopes[i])
            pull = advantage = (data.advantage[first + i] - centre) * scale
            if goal.clipped:
                log_ratio = log_prob - load(at + head.log_prob, np.float32)
                ratio = math.exp(log_ratio)
                held = min(max(ratio, 1 - goal.clip_range), 1 + goal.clip_range)
                pull = 0.0 if advantage * held < advantage * ratio else advantage * ratio
                gain += min(advantage * ratio, advantage * held)
                kl += ratio - 1 - log_ratio
                clips += held != ratio
            else:
                gain += advantage * log_prob
            entropies += entropy
            _slopes(at, head, outputs[i], precision, -pull * share, -goal.ent_coef * share, slopes[i], log_std_slope)
        _backward(net, net.actor, len(outputs), OVERWRITE if first == start else ACCUMULATE)
        first += len(outputs)
    report[POLICY_LOSS], report[ENTROPY_LOSS] = -gain / size, -entropies / size
    report[APPROX_KL], report[CLIP_FRACTION] = kl / size, clips / size


@kernel
def _critic_gradient(
    data: Experience, start: int, stop: int, encoding: Encoding, net: Towers, goal: Objective, report: Array
) -> None:
    size, first, squares = stop - start, start, 0.0
    while first < stop:
        values, slopes = _forward(data, first, stop, encoding, net.weights, net.critic)
        for i in range(len(values)):
            change = float(values[i, 0]) - data.old_value[first + i]
            held = min(max(change, -goal.clip_range_vf), goal.clip_range_vf)
            error = data.old_value[first + i] + held - data.returns[first + i]
            squares += error * error
            slopes[i, 0] = 2 * goal.vf_coef * error / size if held == change else 0.0
        _backward(net, net.critic, len(values), OVERWRITE if first == start else ACCUMULATE)
        first += len(values)
    report[VALUE_LOSS] = squares / size


@kernel
def epoch(
    lane: int, board: Array, data: Experience, batch_size: int, encoding: Encoding, head: Head, net: Towers,
    goal: Objective, moments: Array, rule: Array, steps_before: int, report: Array,
) -> None:  # fmt: skip
    """One optimiser step for each minibatch of `data`, until one has too large a KL or isn't finite."""
    spans = (0, net.critic_at, len(net.gradient))
    for batch in range(len(report)):
        start, stop, result = batch * batch_size, min((batch + 1) * batch_size, len(data.rows)), report[batch]
        for task in (lane, 1 - lane):
            if claim(board, 2 * batch, task):
                if task == 0:
                    _actor_gradient(data, start, stop, encoding, head, net, goal, result)
                else:
                    _critic_gradient(data, start, stop, encoding, net, goal, result)
                result[NORM + task] = optimisers.squared_norm(net.gradient, spans[task], spans[task + 1])
                finish(board)
        if not proceed(board, 2 * batch):
            return
        for task in (lane, 1 - lane):
            if claim(board, 2 * batch + 1, task):
                norm = math.sqrt(result[NORM] + result[NORM + 1])
                finite = abs(norm + result[POLICY_LOSS] + result[VALUE_LOSS]) < np.inf
                result[OUTCOME] = (
                    NOT_FINITE if not finite else KL_EXCEEDED if result[APPROX_KL] > goal.max_kl else STEPPED
                )
                if result[OUTCOME] == STEPPED:
                    count = steps_before + batch + 1
                    optimisers.step(net.weights, net.gradient, moments, spans[task], spans[task + 1], rule, count, norm)
                    if task == 0:
                        mirror_tower(net.weights, net.actor.layers, net.actor.memory)
                    else:
                        mirror_tower(net.weights, net.critic.layers, net.critic.memory)
                else:
                    halt(board)
                finish(board)
        if not proceed(board, 2 * batch + 1):
            return
