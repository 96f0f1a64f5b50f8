"""From rows to the input of a dense tower, through a stack of LSTM or GRU layers if there is one, and back.

`networks.recurrent.Recurrent` is the torch definition. Where `memory` is None, its code isn't even compiled.
"""

from typing import Any, NamedTuple

import numpy as np

from rollick.kernels import recurrent
from rollick.kernels.dense import BLOCK, learn, mirror
from rollick.kernels.jit import inlined, kernel
from rollick.kernels.memory import address_of, aligned, matrix, move, vector
from rollick.kernels.product import SLIM, affine, multiply
from rollick.kernels.records import record
from rollick.kernels.views import CONSTANT, RESULT, Encoding, encode, source
from rollick.spaces.tree import Array


class Memory(NamedTuple):
    """A stack, with room for R rows. H is a layer's width, and G that of its gates."""

    layers: Array  # as in `dense`, with two rows for each layer: for its drive, and for its echo
    state_at: int  # the byte offset of its state in a record: each layer's output, and then each LSTM layer's cell
    trained: bool  # False for a critic that only reads the actor's
    features: Array  # [R, features]
    states: Array  # [layers, 1 or 2, R, H]
    gates: Array  # [layers, R, 4H]
    values: Array  # [layers, 3, R, H]: each row's state and cell before it, and its output
    wide: Array  # [3, R, G]
    slopes: Array  # [3, R, H]
    runs: Array  # [3, R]: starts and counts as in `recurrent.Runs`, and lengths


class Tower(NamedTuple):
    """Dense layers, the `Memory` before them or None, and their `work`."""

    layers: Array
    memory: Any
    work: Array


def blank_memory(layers: Array, state_at: int, trained: bool, rows: int) -> Memory:
    depth, features, (size, gates), rows = len(layers) // 2, layers[0, 0], layers[1, :2], max(rows, 2 * SLIM)
    shapes = (
        (rows, features), (depth, 2 if gates == 4 * size else 1, rows, size), (depth, rows, 4 * size),
        (depth, 3, rows, size), (3, rows, gates), (3, rows, size),
    )  # fmt: skip
    return Memory._make((layers, state_at, trained, *(aligned(*shape) for shape in shapes), np.zeros((3, rows), "i8")))


@kernel
def block_end(memory: Any, opens: Array, first: int, stop: int) -> int:
    """Where the rows end that go through together from `first`. A run is never cut, so none may exceed the room."""
    if memory is None:
        return min(first + BLOCK, stop)
    end = min(first + len(memory.features), stop)
    while end < stop and not opens[end]:
        end -= 1
    return end


@kernel
def _opens(opens: Any, i: int) -> bool:
    if opens is None:
        return True
    return bool(opens[i])


@kernel
def _find_runs(opens: Any, n: int, runs: Array) -> None:
    starts, counts, lengths = runs[0], runs[1], runs[2]
    found, start = 0, 0
    for i in range(n):
        counts[i] = 0
        counts[i - start] += 1
        if i + 1 == n or _opens(opens, i + 1):
            place = found
            while place and lengths[place - 1] <= i - start:
                starts[place], lengths[place] = starts[place - 1], lengths[place - 1]
                place -= 1
            starts[place], lengths[place] = start, i + 1 - start
            found, start = found + 1, i + 1


@inlined
def _runs(memory: Memory) -> Any:
    return recurrent.Runs(memory.runs[0, : memory.runs[1, 0]], memory.runs[1, : memory.runs[2, 0]])


@inlined
def _tape(memory: Memory, layer: int) -> Any:
    return recurrent.Tape(memory.gates[layer], memory.values[layer, 0], memory.values[layer, 1])


@kernel
def _exchange(memory: Memory, run: int, at: int, keep: bool) -> None:
    """Copy a run's state from the record at `at`, or `keep` it there. Before an episode, `at` is 0 and it is zero."""
    depth, parts, _, size = memory.states.shape
    for layer in range(depth):
        for part in range(parts):
            state, stored = memory.states[layer, part, run], at + memory.state_at + 4 * size * (part * depth + layer)
            if keep:
                move(stored, address_of(state), 4 * size)
            elif at:
                move(address_of(state), stored, 4 * size)
            else:
                for j in range(size):
                    state[j] = 0


@kernel
def enter(
    records: Array, finals: Array, rows: Array, opens: Any, ahead: int, encoding: Encoding,
    weights: Array, memory: Any, out: Array, acting: bool,
) -> None:  # fmt: skip
    """Fill `out` `[B, width]` for `rows`, or for the states that follow them.

    `opens` `[B]` marks the first row of each run, which starts from its stored state. If it is None, all rows do.
    """
    if memory is None:
        encode(records, finals, rows, ahead, encoding, out)
    else:
        n, layers, x = len(rows), memory.layers, memory.features[: len(rows)]
        encode(records, finals, rows, ahead, encoding, x)
        _find_runs(opens, n, memory.runs)
        runs, mirrored = _runs(memory), weights.shape[1]
        for run in range(len(runs.starts)):
            _exchange(
                memory, run, source(records, finals, rows[runs.starts[run]], -1, ahead, RESULT, CONSTANT)[0], False
            )
        for layer in range(len(layers) // 2):
            own, back, gates = layers[2 * layer], layers[2 * layer + 1], layers[0, 1]
            bias = vector(weights, own[3], gates)
            affine(x, matrix(weights, mirrored + own[2], own[0], gates), bias, memory.wide[0], acting)
            x = out if 2 * layer + 2 == len(layers) else memory.values[layer, 2, :n]
            recurrent.forward(
                runs, memory.wide[0], matrix(weights, mirrored + back[2], back[0], gates),
                vector(weights, back[3], gates), memory.states[layer], memory.wide[1], _tape(memory, layer), x, acting,
            )  # fmt: skip


@kernel
def keep_states(records: Array, rows: Array, memory: Any) -> None:
    """After `enter` without `opens`, store the states that they led to."""
    if memory is not None:
        for run in range(len(rows)):
            _exchange(memory, run, record(records, rows[run]), True)


@kernel
def leave(weights: Array, memory: Any, by_out: Array, mode: int, gradient: Array) -> None:
    """After `enter`, carry the gradient by its `out` back to the stack's parameters, as `dense.backward` does."""
    if memory is not None:
        n, layers, runs, size = len(by_out), memory.layers, _runs(memory), memory.states.shape[3]
        by_drive, spare = memory.wide[0, :n], memory.wide[1]
        by_echo = by_drive if memory.states.shape[1] == 2 else memory.wide[2, :n]
        for layer in range(len(layers) // 2 - 1 if memory.trained else -1, -1, -1):
            own, back, gates = layers[2 * layer], layers[2 * layer + 1], layers[0, 1]
            for part in range(2):
                carried = vector(memory.slopes[part], 0, len(runs.starts) * size)
                for j in range(len(carried)):
                    carried[j] = 0
            recurrent.backward(
                runs, by_out, matrix(weights, back[2], gates, size), _tape(memory, layer), memory.slopes, spare,
                by_drive, by_echo,
            )  # fmt: skip
            learn(memory.values[layer, 0, :n], by_echo, back, mode, gradient, spare)
            learn(
                memory.values[layer - 1, 2, :n] if layer else memory.features[:n], by_drive, own, mode, gradient, spare
            )
            if layer:
                by_out = memory.slopes[2, :n]
                multiply(by_drive, matrix(weights, own[2], gates, size), by_out)


@kernel
def mirror_tower(weights: Array, layers: Array, memory: Any) -> None:
    mirror(weights, layers)
    if memory is not None and memory.trained:
        mirror(weights, memory.layers)
