"""The fused updates of SAC, TD3 and DDPG. `SAC._torch_step` and `TD3._torch_step` are the torch definitions.

The two lanes share out the rows for the targets and for the actor's gradient, and the critics for their steps.
"""

import math
from typing import NamedTuple

import numpy as np

from rollick.kernels import optimisers
from rollick.kernels.acting import LOG_STD_MAX, LOG_STD_MIN
from rollick.kernels.dense import (
    ACCUMULATE,
    BLOCK,
    GRADIENTS,
    LAST,
    OVERWRITE,
    SKIP,
    VALUES,
    backward,
    forward,
    mirror,
    move_row,
    slab,
)  # fmt: skip
from rollick.kernels.heads import HALF_LOG_TAU, Head, stored_unit
from rollick.kernels.jit import kernel
from rollick.kernels.lanes import claim, finish, halt, proceed
from rollick.kernels.noise import mix, normal
from rollick.kernels.records import record
from rollick.kernels.replay import ALPHA, Drawn, Ring, draw, prioritise
from rollick.kernels.views import Encoding, encode
from rollick.spaces.tree import Array

# The columns of `report`, which has a row of sums for each task.
CRITIC_LOSS, ACTOR_LOSS, ENT_COEF, ENT_COEF_LOSS, STEPS, LOG_PROB = range(6)
REPORT_WIDTH = 16  # so that the rows share no cache line
# The optimisers, in `rules` and `counts`.
CRITICS, ACTOR, TEMPERATURE = range(3)
# What an update's key is mixed with, for the draw and for the two kinds of action.
DRAW, NEXT_ACTION, FRESH_ACTION = range(3)


class Recipe(NamedTuple):
    stochastic: bool  # SAC, or else TD3
    tau: float
    actor_every: int
    targets_every: int
    target_noise: float
    noise_clip: float
    learns_temperature: bool
    target_entropy: float
    ent_coef: float


class Networks(NamedTuple):
    weights: Array
    actor: Array  # its parameters come first in `weights`
    target_actor: Array  # the actor itself in SAC
    critics: Array  # [critics, layers, 5]; their parameters lie end to end, and then their targets'
    targets: Array
    actor_size: int
    critic_size: int
    log_ent_coef_at: int
    gradient: Array  # [2, size]: one for each task
    work: Array  # [2 * (1 + critics), ...]: for each task, the actor's and then each critic's
    actions: Array  # [3, B, reals]: an action in [-1, 1], and in SAC the noise in it and its deviation
    values: Array  # [2 + critics, B]: log-probabilities, targets, and each critic's errors
    harshest: Array  # [B]: the critic that gives the actor's action the least value


class Batch(NamedTuple):
    ring: Ring
    drawn: Drawn
    encoding: Encoding
    head: Head


@kernel
def _choose(data: Batch, net: Networks, how: Recipe, task: int, first: int, n: int, ahead: int, key: int) -> None:
    """Fill a block of `net.actions`, and in SAC the log-probabilities, for the drawn states or those `ahead`."""
    layers, work = net.target_actor if ahead else net.actor, net.work[task * (1 + len(net.critics))]
    rows, n_reals = (data.drawn.last if ahead else data.drawn.rows)[first : first + n], net.actions.shape[2]
    encode(data.ring.records, data.ring.finals, rows, ahead, data.encoding, slab(layers, work, VALUES, 0, n))
    forward(net.weights, layers, work, n, False)
    outputs = slab(layers, work, VALUES, LAST, n)
    for i in range(n):
        own, log_prob = mix(mix(key, NEXT_ACTION if ahead else FRESH_ACTION), first + i), 0.0
        for j in range(n_reals):
            if how.stochastic:
                noise, log_std = normal(own, j), min(max(outputs[i, n_reals + j], LOG_STD_MIN), LOG_STD_MAX)
                std = math.exp(log_std)
                action = math.tanh(outputs[i, j] + std * noise)
                log_prob -= 0.5 * noise * noise + log_std + HALF_LOG_TAU + math.log(1 - action * action + 1e-6)
                net.actions[1, first + i, j], net.actions[2, first + i, j] = noise, std
            else:
                action = math.tanh(outputs[i, j])
                if ahead and how.noise_clip:
                    action += min(max(how.target_noise * normal(own, j), -how.noise_clip), how.noise_clip)
            net.actions[0, first + i, j] = min(max(action, -1.0), 1.0)
        net.values[0, first + i] = log_prob


@kernel
def _judge(
    data: Batch, net: Networks, layers: Array, work: Array, first: int, n: int, ahead: int, stored: bool
) -> None:
    """Run a critic on a block of states, with their `stored` actions or with those in `net.actions`."""
    rows, n_reals = (data.drawn.last if ahead else data.drawn.rows)[first : first + n], net.actions.shape[2]
    inputs = slab(layers, work, VALUES, 0, n)
    encode(data.ring.records, data.ring.finals, rows, ahead, data.encoding, inputs)
    for i in range(n):
        for j in range(n_reals):
            at = record(data.ring.records, rows[i])
            action = stored_unit(at, data.head, j) if stored else net.actions[0, first + i, j]
            inputs[i, inputs.shape[1] - n_reals + j] = action
    forward(net.weights, layers, work, n, False)


@kernel
def _least(net: Networks, task: int, count: int, n: int, i: int) -> tuple[int, float]:
    """Which of the first `count` critics gave row `i` the least value, and that value."""
    best, least = 0, np.inf
    for c in range(count):
        value = slab(net.critics[c], net.work[task * (1 + len(net.critics)) + 1 + c], VALUES, LAST, n)[i, 0]
        if value < least or value != value:
            best, least = c, value
    return best, least


@kernel
def _half(size: int, task: int) -> tuple[int, int]:
    return ((size + 1) // 2, size) if task else (0, (size + 1) // 2)


@kernel
def _targets(data: Batch, net: Networks, how: Recipe, task: int, key: int, ent_coef: float) -> None:
    start, stop = _half(len(data.drawn.rows), task)
    for first in range(start, stop, BLOCK):
        n = min(BLOCK, stop - first)
        _choose(data, net, how, task, first, n, 1, key)
        for c in range(len(net.targets)):
            _judge(data, net, net.targets[c], net.work[task * (1 + len(net.critics)) + 1 + c], first, n, 1, False)
        for i in range(first, first + n):
            value = _least(net, task, len(net.targets), n, i - first)[1] - ent_coef * net.values[0, i]
            net.values[1, i] = data.drawn.reward[i] + data.drawn.discount[i] * value


@kernel
def _step(
    net: Networks, gradient: Array, first: int, size: int, loss: float, moments: Array, rule: Array, count: int
) -> bool:
    """An optimiser's step, unless the loss or the gradient isn't finite."""
    finite = abs(optimisers.squared_norm(gradient, first, first + size) + loss) < np.inf
    if finite:
        optimisers.step(net.weights, gradient, moments, first, first + size, rule, count, 0.0)
    return bool(finite)


@kernel
def _critic_gradient(data: Batch, net: Networks, how: Recipe, task: int, c: int) -> float:
    layers, work, size = net.critics[c], net.work[task * (1 + len(net.critics)) + 1], len(data.drawn.rows)
    loss, factor = 0.0, (0.5 if how.stochastic else 1.0) / size
    for first in range(0, size, BLOCK):
        n = min(BLOCK, size - first)
        _judge(data, net, layers, work, first, n, 0, True)
        values, slopes = slab(layers, work, VALUES, LAST, n), slab(layers, work, GRADIENTS, LAST, n)
        for i in range(n):
            error = net.values[2 + c, first + i] = values[i, 0] - net.values[1, first + i]
            slopes[i, 0] = 2 * factor * data.drawn.weight[first + i] * error
            loss += factor * data.drawn.weight[first + i] * error * error
        backward(net.weights, layers, work, n, ACCUMULATE if first else OVERWRITE, net.gradient[task], False)
    return loss


@kernel
def _back_to_actions(net: Networks, c: int, work: Array, harshest: Array, slope: float, by_action: Array) -> None:
    """Fill those rows of `by_action` whose value was critic `c`'s. The others don't pass back through it."""
    layers, n_reals, n = net.critics[c], net.actions.shape[2], 0
    for i in range(len(harshest)):
        if harshest[i] == c:
            move_row(layers, work, i, n)
            slab(layers, work, GRADIENTS, LAST, n + 1)[n, 0] = slope
            n += 1
    backward(net.weights, layers, work, n, SKIP, net.gradient[0], True)
    by_input, n = slab(layers, work, GRADIENTS, 0, n), 0
    for i in range(len(harshest)):
        if harshest[i] == c:
            for j in range(n_reals):
                by_action[i, j] = by_input[n, by_input.shape[1] - n_reals + j]
            n += 1


@kernel
def _actor_gradient(
    data: Batch, net: Networks, how: Recipe, task: int, key: int, ent_coef: float, report: Array
) -> None:
    size, n_reals, base = len(data.drawn.rows), net.actions.shape[2], task * (1 + len(net.critics))
    (start, stop), judges = _half(size, task), len(net.critics) if how.stochastic else 1
    report[LOG_PROB] = 0
    for first in range(start, stop, BLOCK):
        n = min(BLOCK, stop - first)
        _choose(data, net, how, task, first, n, 0, key)
        for c in range(judges):
            _judge(data, net, net.critics[c], net.work[base + 1 + c], first, n, 0, False)
        for i in range(n):
            net.harshest[first + i], least = _least(net, task, judges, n, i)
            report[ACTOR_LOSS] += (ent_coef * net.values[0, first + i] - least) / size
            report[LOG_PROB] += net.values[0, first + i] / size
        outputs, slopes = (
            slab(net.actor, net.work[base], VALUES, LAST, n),
            slab(net.actor, net.work[base], GRADIENTS, LAST, n),
        )
        for c in range(judges):
            _back_to_actions(net, c, net.work[base + 1 + c], net.harshest[first : first + n], -1 / size, slopes)
        for i in range(n):
            for j in range(n_reals):
                action = net.actions[0, first + i, j]
                room = 1 - action * action
                slope = slopes[i, j] = room * (slopes[i, j] + ent_coef / size * 2 * action / (room + 1e-6))
                if how.stochastic:
                    slope = slope * net.actions[1, first + i, j] * net.actions[2, first + i, j] - ent_coef / size
                    slopes[i, n_reals + j] = slope if LOG_STD_MIN <= outputs[i, n_reals + j] <= LOG_STD_MAX else 0
        mode = OVERWRITE if first == start else ACCUMULATE
        backward(net.weights, net.actor, net.work[base], n, mode, net.gradient[task], False)


@kernel
def _step_actor(
    data: Batch, net: Networks, how: Recipe, moments: Array, rules: Array, counts: Array, report: Array
) -> bool:
    gradient, at = net.gradient[0], net.log_ent_coef_at
    for i in range(net.actor_size if len(data.drawn.rows) > 1 else 0):
        gradient[i] += net.gradient[1, i]
    loss = report[0, ACTOR_LOSS] + report[1, ACTOR_LOSS]
    if not _step(net, gradient, 0, net.actor_size, loss, moments, rules[ACTOR], counts[ACTOR] + 1):
        return False
    counts[ACTOR] += 1
    mirror(net.weights, net.actor)
    if not how.stochastic:
        optimisers.polyak(net.weights, 0, net.target_actor[0, 2], net.actor_size, how.tau)
    elif how.learns_temperature:
        gradient[at] = -(report[0, LOG_PROB] + report[1, LOG_PROB] + how.target_entropy)
        report[0, ENT_COEF_LOSS] += net.weights[0, at] * gradient[at]
        counts[TEMPERATURE] += 1
        return _step(net, gradient, at, 1, 0.0, moments, rules[TEMPERATURE], counts[TEMPERATURE])
    return True


@kernel
def _follow_critics(data: Batch, net: Networks, how: Recipe, terms: Array, count: int) -> None:
    if count % how.targets_every == 0:
        span = len(net.critics) * net.critic_size
        optimisers.polyak(net.weights, net.critics[0, 0, 2], net.targets[0, 0, 2], span, how.tau)
    for i in range(len(data.drawn.rows)):
        net.values[1, i] = 0
        for c in range(len(net.critics)):
            net.values[1, i] += abs(net.values[2 + c, i]) / len(net.critics)
    prioritise(data.ring, data.drawn.rows, net.values[1], terms[ALPHA])


@kernel
def update(
    lane: int, board: Array, data: Batch, terms: Array, net: Networks, how: Recipe, moments: Array, rules: Array,
    counts: Array, key: int, steps_before: int, n_updates: int, report: Array,
) -> None:  # fmt: skip
    """Take gradient steps, up to one that isn't finite. `counts` holds the steps of the actor and the temperature."""
    for phase in range(5 * n_updates):
        count, stage = steps_before + phase // 5 + 1, phase % 5
        own, moves_actor = mix(key, count - 1), count % how.actor_every == 0
        for task in (lane, 1 - lane):
            if not claim(board, phase, task):
                continue
            sound, ent_coef = True, how.ent_coef
            if how.learns_temperature and stage < 4:
                ent_coef = math.exp(net.weights[0, net.log_ent_coef_at])
            if stage == 0 and task == 0:
                draw(data.ring, mix(own, DRAW), terms, data.drawn)
                report[0, ENT_COEF] += ent_coef
            elif stage == 1:
                _targets(data, net, how, task, own, ent_coef)
            elif stage == 2:
                for c in range(task, len(net.critics), 2):
                    loss, first = _critic_gradient(data, net, how, task, c), net.critics[c, 0, 2]
                    sound &= _step(
                        net, net.gradient[task], first, net.critic_size, loss, moments, rules[CRITICS], count
                    )
                    mirror(net.weights, net.critics[c])
                    report[task, CRITIC_LOSS] += loss
            elif stage == 3 and moves_actor:
                _actor_gradient(data, net, how, task, own, ent_coef, report[task])
            elif stage == 4 and task == 0:
                sound = not moves_actor or _step_actor(data, net, how, moments, rules, counts, report)
                report[0, STEPS] += sound
            elif stage == 4:
                _follow_critics(data, net, how, terms, count)
            if not sound:
                halt(board)
            finish(board)
        if not proceed(board, phase):
            return
