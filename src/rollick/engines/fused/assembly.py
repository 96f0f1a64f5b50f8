"""From a graph to a program: its instructions with their addresses, and the segments of each lane."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from rollick.engines.fused.allocation import CACHE_LINE, Allocation, allocate
from rollick.engines.fused.graph import Graph
from rollick.engines.fused.ops import FLOAT_BYTES, Buffer, DotsNumbers, ElementwiseNumbers, Op, Operand
from rollick.engines.fused.partial_sums import with_partial_sums
from rollick.engines.fused.schedule import Schedule, Task, best_schedule, in_sequence, needed
from rollick.kernels import lanes
from rollick.kernels.instructions import FIRST_NUMBER, FIRST_OPERAND, KERNEL, MOST_OPERANDS, REPEATS, WORDS
from rollick.kernels.pointers import aligned
from rollick.kernels.program import FIRST_ARRAY, ROWS, SHARED, Port, Program
from rollick.spaces.tree import Array


def update_program(graph: Graph, rows: int, n_steps: int) -> Program:
    """The program of a gradient step on that many rows, with as many lanes as repay it in calls of `n_steps`."""
    ops = with_partial_sums(needed(graph.ops), rows)
    return _assemble(best_schedule(ops, rows, lanes.most_lanes(), n_steps))


def plain_program(ops: Sequence[Op]) -> Program:
    """The program with an instruction for each operation, in their order, and with no buffer split."""
    return _assemble(in_sequence(ops), splits_buffers=False)


def row_program(graph: Graph) -> Program:
    """The program that does for each of any number of rows what the graph does for one."""
    ops = needed(graph.fork().ops)
    repeated = set()
    for op in _spread_per_row(ops):
        numbers = _numbers_for_all_rows(op)
        if numbers is None:
            repeated.add(op)
        else:
            op.numbers = list(numbers)
    return _assemble(in_sequence(ops), repeated)


def _spread_per_row(ops: Sequence[Op]) -> set[Op]:
    """Mark every buffer that depends on the row as `per_row`, and return the operations that touch such buffers."""
    found: set[Op] = set()
    while True:
        new = [op for op in ops if op not in found and any(operand.buffer.per_row for operand in op.operands)]
        if not new:
            return found
        found.update(new)
        for op in new:
            for buffer in op.written_buffers:
                buffer.per_row = not buffer.is_outside


def _numbers_for_all_rows(op: Op) -> tuple[int, ...] | None:
    """The numbers with which one call of an operation does all rows with the same bits, or None if there are none."""
    if op.name == "dots":
        dots = DotsNumbers(*op.numbers)
        out, a, b, bias = (operand.buffer for operand in op.operands)
        if dots.m == 1 and not (b.per_row or bias.per_row):
            return dots._replace(m=0, out_row=out.size, a_row=a.size)
    if op.name in ("formula", "special"):
        numbers = ElementwiseNumbers(*op.numbers)
        steps = []
        for buffer, _, span, step in op.operands:
            if buffer.per_row and buffer.size == span == numbers.size:  # each row's floats follow the last row's
                steps.append(1)
            elif not (buffer.per_row or step):  # one float serves all rows
                steps.append(0)
            else:
                return None
        _, a_step, b_step, c_step = steps
        return numbers._replace(size=0, size_per_row=numbers.size, a_step=a_step, b_step=b_step, c_step=c_step)
    return None


def _waits(lane_tasks: list[Task]) -> dict[Task, dict[int, Task]]:
    """For each task of a lane, the task that it waits for on each other lane, unless an earlier wait covers that."""
    waits: dict[Task, dict[int, Task]] = {}
    reached: dict[int, int] = {}  # for each other lane, the last place that has been waited for
    for task in lane_tasks:
        waits[task] = {}
        for other in task.needs:
            if other.lane != task.lane and other.place > reached.get(other.lane, -1):
                reached[other.lane] = other.place
                waits[task][other.lane] = other
    return waits


def _cut(lane_tasks: list[Task], waits: dict[Task, dict[int, Task]], awaited: set[Task]) -> list[list[Task]]:
    """A lane's segments, at least one. A task that waits starts a segment, and one that is waited for ends it."""
    segments: list[list[Task]] = [[]]
    for task in lane_tasks:
        current = segments[-1]
        if current and (waits[task] or current[-1] in awaited):
            segments.append([task])
        else:
            current.append(task)
    return segments


def _segment_table(tasks_by_lane: list[list[Task]]) -> Array:
    """The array `segments` that `kernels.lanes` describes. The lanes' instructions follow one another in the code."""
    waits: dict[Task, dict[int, Task]] = {}
    for tasks in tasks_by_lane:
        waits |= _waits(tasks)
    awaited = {other for others in waits.values() for other in others.values()}
    segments_by_lane = [_cut(tasks, waits, awaited) for tasks in tasks_by_lane]
    segments_until = {}  # how many segments of its lane are done once a task is
    for segments in segments_by_lane:
        for count, segment in enumerate(segments, start=1):
            segments_until.update(dict.fromkeys(segment, count))

    n_lanes = len(tasks_by_lane)
    table = np.zeros((n_lanes, max(map(len, segments_by_lane)) + 1, lanes.WAITS + n_lanes), np.int64)
    first = 0
    for rows, segments in zip(table, segments_by_lane, strict=True):
        rows[-1, 0] = len(segments)
        for row, segment in zip(rows, segments, strict=False):
            row[lanes.FIRST] = first
            first += len(segment)
            row[lanes.END] = first
            if segment:
                for lane, other in waits[segment[0]].items():
                    row[lanes.WAITS + lane] = segments_until[other]
    return table


def _pack_constants(tasks: Sequence[Task]) -> tuple[Array, dict[Buffer, int]]:
    """All constants in one array, and the start of each."""
    buffers = (operand.buffer for task in tasks for operand in task.op.operands if operand.buffer.is_constant)
    starts = {}
    size = 0
    for buffer in dict.fromkeys(buffers):
        if buffer.size >= CACHE_LINE:
            size += -size % CACHE_LINE
        starts[buffer] = size
        size += buffer.size
    array = aligned(size)
    for buffer, start in starts.items():
        array[start : start + buffer.size] = buffer.array
    return array, starts


class _Address(NamedTuple):
    """Where an operand lies, in floats. `base` and `start` are as in `Program`, and `row_step` is for ROWS alone."""

    base: int
    offset: int
    start: int = 0
    row_step: int = 0


class _AddressMap:
    """Finds the addresses of a program's operands, and lists the arrays that they lie in.

    Attributes:
        arrays: The constants, and then the memory from outside that has been asked about.
    """

    def __init__(self, tasks: Sequence[Task], allocation: Allocation) -> None:
        constants, self._constant_starts = _pack_constants(tasks)
        self.arrays = [constants]
        self._regions = allocation.regions
        self._outside_bases: dict[Buffer, int] = {}

    def find(self, task: Task, index: int) -> _Address:
        """The address of a task's operand."""
        buffer, offset, _, _ = task.op.operands[index]
        if buffer.is_constant:
            return _Address(FIRST_ARRAY, self._constant_starts[buffer] + offset)
        if buffer.array is not None:
            if buffer not in self._outside_bases:
                self._outside_bases[buffer] = FIRST_ARRAY + len(self.arrays)
                self.arrays.append(buffer.array)
            return _Address(self._outside_bases[buffer], offset)
        region = self._regions[task, index]
        if buffer.per_row:
            return _Address(ROWS, offset, start=region.start, row_step=buffer.size)
        return _Address(SHARED, region.start + offset - region.low)


def _require_inside(op: Op, operand: Operand) -> None:
    """Kernels check no bounds, so every operand is held to its buffer here."""
    buffer, offset, span, _ = operand
    if not 0 <= offset <= offset + span <= buffer.size:
        raise AssertionError(f"An operand of {op.name} spans {(offset, span)} in a buffer of {buffer.size}.")


def _assemble(schedule: Schedule, repeated: Collection[Op] = (), splits_buffers: bool = True) -> Program:
    """The program of a schedule. The `repeated` operations are called once for each row."""
    allocation = allocate(schedule.tasks, splits_buffers)
    addresses = _AddressMap(schedule.tasks, allocation)
    tasks_by_lane = [[task for task in schedule.tasks if task.lane == lane] for lane in range(schedule.n_lanes)]
    kernels: dict[str, int] = {}
    code = np.zeros((len(schedule.tasks), WORDS), np.int64)
    bases = np.full((len(schedule.tasks), MOST_OPERANDS), SHARED, np.int64)
    starts = np.zeros_like(bases)
    for number, task in enumerate(itertools.chain.from_iterable(tasks_by_lane)):
        op = task.op
        words = code[number]
        words[KERNEL] = kernels.setdefault(op.name, len(kernels))
        words[REPEATS] = op in repeated
        words[FIRST_NUMBER : FIRST_NUMBER + len(op.numbers)] = op.numbers
        for index, operand in enumerate(op.operands[: op.n_passed]):
            _require_inside(op, operand)
            address = addresses.find(task, index)
            bases[number, index] = address.base
            starts[number, index] = FLOAT_BYTES * address.start
            words[FIRST_OPERAND + 2 * index] = FLOAT_BYTES * address.offset
            words[FIRST_OPERAND + 2 * index + 1] = FLOAT_BYTES * address.row_step
    ports = {
        region.buffer.port: Port(region.base, region.start, region.buffer.size)
        for region in allocation.regions.values()
        if region.buffer.port is not None
    }
    return Program(
        operations=list(kernels),
        code=code,
        bases=bases,
        starts=starts,
        segments=_segment_table(tasks_by_lane),
        sizes=allocation.sizes,
        arrays=addresses.arrays,
        ports=ports,
    )
