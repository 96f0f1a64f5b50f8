"""From a graph's operations to lanes, one for each thread.

Large operations are split into parts, by rows where they have some. A block of rows then goes through many operations
while it is in the cache. No split changes a bit: sums are never divided, and parts keep the order of whatever memory
they share.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rollick.engines.fused.graph import Buffer, Op, Operand

# Rough nanoseconds.
_OVERHEAD = 25.0  # of any instruction
_SIGNAL = 500.0  # for one core to learn that another is done
_HANDOVER = 300.0  # of a lane's own time, for each result that it takes over
_TRANSFER = 0.25  # for a float to move between two cores' caches
_WORTH_SPLITTING = 3000.0  # for each part of an operation that has no rows
_WAKING = 30_000.0  # for a sleeping thread to start

_BLOCK_ROWS, _FEWEST_ROWS = 128, 16
_MOST_BLOCKS = 16  # unless there are more lanes; each costs time to schedule
_WORTH_A_LANE = 0.88  # more lanes must bring the time down to this share


@dataclass(eq=False, slots=True)
class Task:
    """An operation, or a part of one.

    Attributes:
        block: The block of rows that it works on.
        needs: The tasks that must be done first, each with the floats that this takes over from it.
        place: Its index in its lane.
    """

    op: Op
    block: int | None = None
    needs: "dict[Task, int]" = field(default_factory=dict)
    lane: int = 0
    place: int = 0
    end: float = 0.0


class Schedule(NamedTuple):
    """`tasks` are in an order in which one thread could run them all."""

    tasks: list[Task]
    n_lanes: int
    nanoseconds: float


def needed(ops: Sequence[Op]) -> list[Op]:
    """Those that have an effect or write to a port, and all that they depend on."""
    live: set[Buffer] = set()
    kept = []
    for op in reversed(ops):
        written = [op.operands[index].buffer for index in op.written]
        if op.has_effect or any(buffer in live or buffer.port is not None for buffer in written):
            kept.append(op)
            live.update(operand.buffer for operand in op.operands)
    return kept[::-1]


def in_sequence(ops: Sequence[Op]) -> Schedule:
    return Schedule([Task(op) for op in ops], 1, sum(op.cost + _OVERHEAD for op in ops))


def best_schedule(ops: Sequence[Op], rows: int, most_lanes: int, n_steps: int) -> Schedule:
    """The quickest that the estimates find, for calls of about `n_steps` steps on minibatches of that many rows."""
    n_blocks = min(rows // _BLOCK_ROWS, _MOST_BLOCKS)
    best = _in_blocks(_tasks(ops, rows, n_blocks, 1), n_blocks, 1) if n_blocks > 1 else in_sequence(ops)
    seconds, n_lanes = best.nanoseconds, 1
    while n_lanes < most_lanes and seconds * n_steps > 2 * _WAKING:
        n_lanes = min(2 * n_lanes, most_lanes)
        candidates = [_by_branches(_tasks(ops, rows, 1, 1), n_lanes)]
        n_blocks = n_lanes * max(1, min(rows // _BLOCK_ROWS, _MOST_BLOCKS) // n_lanes)
        if rows >= _FEWEST_ROWS * n_blocks:
            candidates.append(_in_blocks(_tasks(ops, rows, n_blocks, n_lanes), n_blocks, n_lanes))
        found = min(candidates, key=lambda schedule: schedule.nanoseconds)
        with_waking = found.nanoseconds + _WAKING * (n_lanes - 1) / n_steps
        if with_waking > _WORTH_A_LANE * seconds:
            break
        best, seconds = found, with_waking
    return best


def _parts(op: Op, edges: Sequence[int]) -> list[Op]:
    """`op` for each span between these points of its axis."""
    assert op.axis is not None
    length, parts = op.numbers[op.axis], []
    for low, high in itertools.pairwise(edges):
        numbers = op.numbers.copy()
        numbers[op.axis] = high - low
        if op.first is not None:
            numbers[op.first] += low
        operands = [
            Operand(buffer, offset + low * step, span - (length - high + low) * step, step)
            for buffer, offset, span, step in op.operands
        ]
        parts.append(Op(op.name, operands, numbers, op.written, op.cost * (high - low) / length))
    return parts


def _tasks(ops: Sequence[Op], rows: int, n_blocks: int, n_lanes: int) -> list[Task]:
    """The operations, split into blocks of rows or else among the lanes, with their needs."""
    tasks: list[Task] = []
    for op in ops:
        length = 0 if op.axis is None else op.numbers[op.axis]
        count = min(n_lanes, length // 8, int(op.cost / _WORTH_SPLITTING))
        of_weights = op.has_effect or (op.name == "multiply" and op.numbers[3] % rows == 0 and op.numbers[7] == 1)
        if n_blocks > 1 and length and length % rows == 0 and not of_weights:
            edges = [rows * block // n_blocks * (length // rows) for block in range(n_blocks + 1)]
            tasks += [Task(part, block) for block, part in enumerate(_parts(op, edges))]
        elif count > 1:
            unit = 16 if length >= 32 * count else 4  # so that parts share no cache line
            edges = [length * part // count // unit * unit for part in range(count)]
            tasks += map(Task, _parts(op, [*edges, length]))
        else:
            tasks.append(Task(replace(op)))
    _find_needs(tasks)
    return tasks


def _find_needs(tasks: Sequence[Task]) -> None:
    """Tasks that touch the same floats keep their order unless both only read, and no effect passes a stop."""
    writes: dict[Buffer, list[tuple[int, int, Task]]] = defaultdict(list)
    reads: dict[Buffer, list[tuple[int, int, Task]]] = defaultdict(list)
    effects: list[Task] = []  # the last stop, and those since
    for task in tasks:
        op, needs = task.op, task.needs
        for index, (buffer, low, span, _) in enumerate(op.operands):
            if buffer.is_constant:
                continue
            high, is_written = low + span, index in op.written
            for first, end, other in writes[buffer]:
                if first < high and low < end and other is not task:
                    needs[other] = needs.get(other, 0) + min(high, end) - max(low, first)
            for first, end, other in reads[buffer] if is_written else ():
                if first < high and low < end and other is not task:
                    needs.setdefault(other, 0)
            (writes if is_written else reads)[buffer].append((low, high, task))
        if op.name == "stop":
            task.needs, effects = dict.fromkeys(effects, 0) | needs, [task]
        elif op.has_effect:
            if effects and effects[0].op.name == "stop":
                needs.setdefault(effects[0], 0)
            effects.append(task)


def _by_branches(tasks: list[Task], n_lanes: int) -> Schedule:
    """Whole operations, with the longest remaining chain first (Topcuoglu et al., 2002)."""
    remaining = dict.fromkeys(tasks, 0.0)
    for task in reversed(tasks):
        remaining[task] += task.op.cost + _OVERHEAD
        for other in task.needs:
            remaining[other] = max(remaining[other], remaining[task])
    return _placed(sorted(tasks, key=lambda task: -remaining[task]), 1, n_lanes)


def _in_blocks(tasks: list[Task], n_blocks: int, n_lanes: int) -> Schedule:
    """Each block goes on for as long as it needs nothing of another's. The tasks without a block come in between."""
    stages: dict[Task, int] = {}  # even for tasks without a block, and odd for the others
    for task in tasks:
        parity = task.block is not None
        crosses = (other.block is not None and other.block != task.block for other in task.needs)
        stage = max((stages[other] + cross for other, cross in zip(task.needs, crosses, strict=True)), default=0)
        stages[task] = stage + (stage % 2 != parity)
    return _placed(sorted(tasks, key=lambda task: (stages[task], task.block or 0)), n_blocks, n_lanes)


def _placed(tasks: list[Task], n_blocks: int, n_lanes: int) -> Schedule:
    """Give each task in turn the lane of its block, or else the one on which it would end first."""
    free_at, lengths = [0.0] * n_lanes, [0] * n_lanes
    fetched: set[tuple[Task, int]] = set()  # the results that a lane has taken over already
    for task in tasks:
        lanes = range(n_lanes) if task.block is None else [task.block * n_lanes // n_blocks]
        options = []
        for lane in lanes:
            start, moving = free_at[lane], 0.0
            for other, floats in task.needs.items():
                if other.lane != lane and (other, lane) not in fetched:
                    start = max(start, other.end + _SIGNAL)
                    moving += _HANDOVER + floats * _TRANSFER
            end = start + moving + task.op.cost + _OVERHEAD
            options.append((end + moving, end, lane))  # moving data counts twice, since results tend to move back
        _, task.end, task.lane = min(options)
        fetched.update((other, task.lane) for other in task.needs)
        task.place = lengths[task.lane]
        free_at[task.lane] = task.end
        lengths[task.lane] += 1
    return Schedule(tasks, n_lanes, max(free_at) + _SIGNAL * (n_lanes > 1))
