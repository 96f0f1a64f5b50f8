"""From a graph's operations to lanes, one for each thread.

Large operations are split into parts, by rows where they have some. A block of rows then goes through many operations
while it is in the cache. No split here changes a bit: sums aren't divided, and parts keep the order of whatever memory
they share.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rollick.engines.fused.ops import Buffer, MultiplyNumbers, Op, Operand

# Rough nanoseconds.
_OVERHEAD = 25.0  # of any instruction
_SIGNAL = 1000.0  # for one core to learn that another is done
_HANDOVER = 600.0  # of a lane's own time, for each result that it takes over
_TRANSFER = 0.5  # for a float to move between two cores' caches
_WORTH_SPLITTING = 3000.0  # for each part of an operation that has no rows
_WAKING = 30_000.0  # for a sleeping thread to start

_BLOCK_ROWS = 128  # so many stay in the cache
_FEWEST_ROWS = 16  # of a block that is made for the sake of a further lane
_MOST_BLOCKS = 16  # unless there are more lanes; each costs time to schedule
_UNCACHED = 1.25  # how much longer whole operations take than their estimates, where blocks would stay in the cache
_WORTH_A_LANE = 0.88  # more lanes must bring the time down to this share


@dataclass(eq=False, slots=True)
class Task:
    """An operation, or a part of one.

    Attributes:
        block: The block of rows that it works on, if it was split by rows.
        needs: The tasks that must be done first, each with the floats that this takes over from it.
        lane: The lane that runs it.
        place: Its index in its lane.
        end: The estimated nanoseconds from the start of a step until it is done.
    """

    op: Op
    block: int | None = None
    needs: "dict[Task, int]" = field(default_factory=dict)
    lane: int = 0
    place: int = 0
    end: float = 0.0


class Schedule(NamedTuple):
    """Which lane runs which tasks, and in what order.

    Attributes:
        tasks: In an order in which one thread could run them all.
        nanoseconds: The estimated time of one step.
    """

    tasks: list[Task]
    n_lanes: int
    nanoseconds: float


def needed(ops: Sequence[Op]) -> list[Op]:
    """The operations that have an effect or write to a port, and all that they depend on."""
    live: set[Buffer] = set()
    kept = []
    for op in reversed(ops):
        if op.has_effect or any(buffer in live or buffer.port is not None for buffer in op.written_buffers):
            kept.append(op)
            live.update(operand.buffer for operand in op.operands)
    return kept[::-1]


def in_sequence(ops: Sequence[Op]) -> Schedule:
    """The schedule that runs whole operations in their order, on one lane."""
    nanoseconds = sum(op.cost + _OVERHEAD for op in ops)
    return Schedule([Task(op) for op in ops], n_lanes=1, nanoseconds=nanoseconds)


def blocks_in(rows: int) -> int:
    """How many blocks a minibatch is cut into for the cache's sake. It is a power of two, which lanes share evenly."""
    most = max(1, min(rows // _BLOCK_ROWS, _MOST_BLOCKS))
    return 1 << (most.bit_length() - 1)


def block_edges(rows: int, n_blocks: int) -> list[int]:
    """The first row of each block, and then `rows`."""
    return [rows * block // n_blocks for block in range(n_blocks + 1)]


def sums_over_rows(op: Op, rows: int) -> bool:
    """Whether an operation looks like a weight's or a bias's gradient: a product that sums over the rows."""
    if op.name != "multiply":
        return False
    numbers = MultiplyNumbers(*op.numbers)
    return numbers.k % rows == 0 and (numbers.a_row == 1 or numbers.m == 1)


def best_schedule(ops: Sequence[Op], rows: int, most_lanes: int, n_steps: int) -> Schedule:
    """The quickest schedule by the estimates, for calls of about `n_steps` steps on minibatches of that many rows."""
    n_blocks = blocks_in(rows)
    if n_blocks > 1:
        tasks = _tasks(ops, rows, n_blocks, n_lanes=1)
        best = _in_blocks(tasks, n_blocks, n_lanes=1)
    else:
        best = in_sequence(ops)
    best_time = best.nanoseconds
    n_lanes = 1
    while n_lanes < most_lanes and best_time * n_steps > 2 * _WAKING:
        n_lanes = min(2 * n_lanes, most_lanes)
        found = _best_on_lanes(ops, rows, n_blocks, n_lanes)
        with_waking = found.nanoseconds + _WAKING * (n_lanes - 1) / n_steps
        if with_waking > _WORTH_A_LANE * best_time:
            break
        best = found
        best_time = with_waking
    return best


def _best_on_lanes(ops: Sequence[Op], rows: int, n_blocks: int, n_lanes: int) -> Schedule:
    """The quicker of sharing out branches, and sharing out about `n_blocks` blocks of rows."""
    branches = _by_branches(_tasks(ops, rows, n_blocks=1, n_lanes=1), n_lanes)
    if n_blocks > 1:
        branches = branches._replace(nanoseconds=_UNCACHED * branches.nanoseconds)
    candidates = [branches]
    n_blocks = n_lanes * max(1, n_blocks // n_lanes)
    if rows >= _FEWEST_ROWS * n_blocks:
        candidates.append(_in_blocks(_tasks(ops, rows, n_blocks, n_lanes), n_blocks, n_lanes))
    return min(candidates, key=lambda schedule: schedule.nanoseconds)


def _parts(op: Op, edges: Sequence[int]) -> list[Op]:
    """`op` for each span between these points of its axis."""
    assert op.axis is not None
    length = op.numbers[op.axis]
    parts = []
    for low, high in itertools.pairwise(edges):
        numbers = op.numbers.copy()
        numbers[op.axis] = high - low
        if op.first is not None:
            numbers[op.first] += low
        operands = [
            Operand(buffer, offset + low * step, span - (length - high + low) * step, step)
            for buffer, offset, span, step in op.operands
        ]
        parts.append(Op(op.name, operands, numbers, written=op.written, cost=op.cost * (high - low) / length))
    return parts


def _tasks(ops: Sequence[Op], rows: int, n_blocks: int, n_lanes: int) -> list[Task]:
    """The operations, split into blocks of rows or else among the lanes, with their needs."""
    tasks: list[Task] = []
    row_edges = block_edges(rows, n_blocks)
    for op in ops:
        works_on_weights = op.has_effect or sums_over_rows(op, rows)
        length = 0 if op.axis is None else op.numbers[op.axis]
        n_parts = min(n_lanes, length // 8, int(op.cost / _WORTH_SPLITTING))
        if n_blocks > 1 and op.last_row is not None:
            tasks.append(Task(replace(op), block=bisect.bisect_right(row_edges, op.last_row) - 1))
        elif n_blocks > 1 and length and length % rows == 0 and not works_on_weights:
            edges = [edge * (length // rows) for edge in row_edges]
            tasks += [Task(part, block) for block, part in enumerate(_parts(op, edges))]
        elif n_parts > 1:
            unit = 16 if length >= 32 * n_parts else 4  # so that parts share no cache line
            edges = [length * part // n_parts // unit * unit for part in range(n_parts)]
            tasks += map(Task, _parts(op, [*edges, length]))
        else:
            tasks.append(Task(replace(op)))
    _order_by_memory(tasks)
    _order_by_stops(tasks)
    return tasks


class _Access(NamedTuple):
    """A task's use of the floats of a buffer from `first` to before `end`."""

    first: int
    end: int
    task: Task


def _order_by_memory(tasks: Sequence[Task]) -> None:
    """Add the needs by which tasks that touch the same floats keep their order, unless both only read."""
    # For each buffer: all reads so far, and in the order of their floats the last write to each. That one needs the
    # earlier writes itself. With those too, joining n columns would make n² needs, since their spans all overlap.
    reads: dict[Buffer, list[_Access]] = defaultdict(list)
    writes: dict[Buffer, list[_Access]] = defaultdict(list)
    for task in tasks:
        needs = task.needs
        for index, (buffer, low, span, _) in enumerate(task.op.operands):
            if buffer.is_constant:
                continue
            high = low + span
            last_writes = writes[buffer]
            start = bisect.bisect_right(last_writes, low, key=lambda write: write.end)
            stop = bisect.bisect_left(last_writes, high, key=lambda write: write.first)
            overlapped = last_writes[start:stop]
            for first, end, writer in overlapped:
                if writer is not task:
                    needs[writer] = needs.get(writer, 0) + min(high, end) - max(low, first)
            if index not in task.op.written:
                reads[buffer].append(_Access(low, high, task))
                continue
            for first, end, reader in reads[buffer]:
                if first < high and low < end and reader is not task:
                    needs.setdefault(reader, 0)
            before = [write._replace(end=low) for write in overlapped[:1] if write.first < low]
            after = [write._replace(first=high) for write in overlapped[-1:] if high < write.end]
            last_writes[start:stop] = [*before, _Access(low, high, task), *after]


def _order_by_stops(tasks: Sequence[Task]) -> None:
    """Add the needs by which no effect passes a stop, in either direction."""
    effects: list[Task] = []  # the last stop, and the effects since
    for task in tasks:
        if task.op.name == "stop":
            task.needs = dict.fromkeys(effects, 0) | task.needs
            effects = [task]
        elif task.op.has_effect:
            if effects and effects[0].op.name == "stop":
                task.needs.setdefault(effects[0], 0)
            effects.append(task)


def _by_branches(tasks: list[Task], n_lanes: int) -> Schedule:
    """Share out whole operations, with the longest remaining chain first (Topcuoglu et al., 2002)."""
    remaining = dict.fromkeys(tasks, 0.0)
    for task in reversed(tasks):
        remaining[task] += task.op.cost + _OVERHEAD
        for other in task.needs:
            remaining[other] = max(remaining[other], remaining[task])
    return _placed(sorted(tasks, key=lambda task: -remaining[task]), n_blocks=1, n_lanes=n_lanes)


def _in_blocks(tasks: list[Task], n_blocks: int, n_lanes: int) -> Schedule:
    """Each block goes on for as long as it needs nothing of another's. The tasks without a block come in between."""
    levels: dict[Task, int] = {}  # even for tasks without a block, and odd for the others
    for task in tasks:
        level = 0
        for other in task.needs:
            is_other_block = other.block is not None and other.block != task.block
            level = max(level, levels[other] + 1 if is_other_block else levels[other])
        parity = 0 if task.block is None else 1
        levels[task] = level if level % 2 == parity else level + 1
    _postpone(tasks, levels)
    return _placed(sorted(tasks, key=lambda task: (levels[task], task.block or 0)), n_blocks, n_lanes)


def _postpone(tasks: list[Task], levels: dict[Task, int]) -> None:
    """Raise each task's level as far as those that need it allow, so that its result is fresh when they read it."""
    latest = dict.fromkeys(tasks, max(levels.values(), default=0))
    for task in reversed(tasks):
        levels[task] = latest[task] - (latest[task] - levels[task]) % 2
        for other in task.needs:
            is_other_block = other.block is not None and other.block != task.block
            latest[other] = min(latest[other], levels[task] - 1 if is_other_block else levels[task])


def _placed(tasks: list[Task], n_blocks: int, n_lanes: int) -> Schedule:
    """Give each task in turn the lane of its block, or else the one on which it would end first."""
    free_at = [0.0] * n_lanes
    lengths = [0] * n_lanes
    fetched: set[tuple[Task, int]] = set()  # the results that a lane has taken over already
    for task in tasks:
        lanes = range(n_lanes) if task.block is None else [task.block * n_lanes // n_blocks]
        options = []
        for lane in lanes:
            start = free_at[lane]
            transfer = 0.0
            for other, floats in task.needs.items():
                if other.lane != lane and (other, lane) not in fetched:
                    start = max(start, other.end + _SIGNAL)
                    transfer += _HANDOVER + floats * _TRANSFER
            end = start + transfer + task.op.cost + _OVERHEAD
            options.append((end + transfer, end, lane))  # a transfer counts twice, since results tend to move back
        _, task.end, task.lane = min(options)
        fetched.update((other, task.lane) for other in task.needs)
        task.place = lengths[task.lane]
        free_at[task.lane] = task.end
        lengths[task.lane] += 1
    last_signal = _SIGNAL if n_lanes > 1 else 0.0
    return Schedule(tasks, n_lanes, max(free_at) + last_signal)
