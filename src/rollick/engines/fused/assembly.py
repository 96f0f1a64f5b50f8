"""From a schedule to a program: memory for every buffer, the instructions, and the segments of each lane."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollick.engines.fused.graph import Buffer, Graph, Op, Operand
from rollick.engines.fused.schedule import Schedule, Task, best_schedule, in_sequence, needed
from rollick.kernels import lanes
from rollick.kernels.instructions import FIRST_NUMBER, MOST_OPERANDS, REPEATS, WORDS
from rollick.kernels.pointers import aligned
from rollick.kernels.program import FIRST_ARRAY, ROWS, SHARED, Port, Program
from rollick.spaces.tree import Array

_LINE = 16  # floats


def update_program(graph: Graph, rows: int, n_steps: int) -> Program:
    """The program of a gradient step on that many rows, with as many lanes as repay it in calls of `n_steps`."""
    return _assemble(best_schedule(needed(graph.ops), rows, lanes.most_lanes(), n_steps), set())


def plain_program(ops: Sequence[Op]) -> Program:
    """An instruction for each operation, in their order, and every buffer in one piece."""
    return _assemble(in_sequence(ops), set(), splits_buffers=False)


def row_program(graph: Graph) -> Program:
    """The program that does for each of any number of rows what the graph does for one."""
    ops = needed(graph.fork().ops)
    repeated: set[Op] = set()
    while pending := [op for op in ops if op not in repeated and any(own.buffer.per_row for own in op.operands)]:
        repeated.update(pending)
        for op in pending:
            for index in op.written:
                op.operands[index].buffer.per_row = not op.operands[index].buffer.is_outside
    return _assemble(in_sequence(ops), {op for op in repeated if not _take_all_rows(op)})


def _take_all_rows(op: Op) -> bool:
    """Have one call of an operation do all rows, if it can with the same bits. Tells whether it can."""
    if op.name == "dots" and op.numbers[0] == 1 and not any(own.buffer.per_row for own in op.operands[2:]):
        out, a = op.operands[:2]
        op.numbers[0], op.numbers[3], op.numbers[4] = 0, out.buffer.size, a.buffer.size
        return True
    if op.name in ("formula", "special"):
        size = op.numbers[1]
        whole = [own.buffer.per_row and own.buffer.size == own.span == size for own in op.operands]
        if all(
            is_whole or not (own.buffer.per_row or own.step) for own, is_whole in zip(op.operands, whole, strict=True)
        ):
            op.numbers[1:] = [0, size, *map(int, whole[1:])]
            return True
    return False


@dataclass(eq=False, slots=True)
class _Piece:
    """A span of a buffer that no operand reaches beyond, and that so gets memory of its own."""

    buffer: Buffer
    low: int
    high: int
    users: list[Task]
    start: int = -1

    @property
    def room(self) -> int:
        return -(-(self.high - self.low) // _LINE) * _LINE


def _pieces(tasks: Sequence[Task], splits_buffers: bool) -> dict[tuple[Task, int], _Piece]:
    """The piece of each operand, by its task and index, that lies in the program's own memory."""
    uses: dict[Buffer, list[tuple[int, int, int, int]]] = defaultdict(list)
    for number, task in enumerate(tasks):
        for index, (buffer, offset, span, _) in enumerate(task.op.operands):
            if buffer.array is None:
                is_whole = buffer.port is not None or buffer.per_row or not splits_buffers
                uses[buffer].append(
                    (0, buffer.size, number, index) if is_whole else (offset, offset + span, number, index)
                )
    pieces = {}
    for buffer, spans in uses.items():
        piece = None
        for low, high, number, index in sorted(spans):
            if piece is None or low >= piece.high:
                piece = _Piece(buffer, low, high, [])
            piece.high = max(piece.high, high)
            piece.users.append(tasks[number])
            pieces[tasks[number], index] = piece
    return pieces


def _allocate(tasks: Sequence[Task], pieces: dict[tuple[Task, int], _Piece]) -> tuple[int, int]:
    """Give each piece its start, and return the sizes of SHARED and ROWS.

    A lane uses the memory of pieces again that only it has touched, the latest first, since that is in its cache.
    """
    sizes = [_LINE, 0]
    free: dict[tuple[int, bool, int], list[int]] = defaultdict(list)
    uses_left = {piece: len(piece.users) for piece in pieces.values()}
    private = {
        piece for piece in uses_left if piece.buffer.port is None and len({user.lane for user in piece.users}) == 1
    }
    for task in tasks:
        own = [(index, pieces[task, index]) for index in range(len(task.op.operands)) if (task, index) in pieces]
        for _, piece in own:
            uses_left[piece] -= 1
        ending = [
            piece for piece in dict.fromkeys(piece for _, piece in own) if piece in private and not uses_left[piece]
        ]
        for index, piece in own:
            if piece.start >= 0:
                continue
            per_row, pool = piece.buffer.per_row, free[task.lane, piece.buffer.per_row, piece.room]
            spent = _overwritable(task, piece, own, ending) if piece in private and index == 0 else None
            if spent is not None:
                ending.remove(spent)
                piece.start = spent.start
            elif pool and piece in private:
                piece.start = pool.pop()
            else:
                piece.start = sizes[per_row]
                sizes[per_row] += piece.room
        for piece in ending:
            free[task.lane, piece.buffer.per_row, piece.room].append(piece.start)
    return sizes[SHARED], sizes[ROWS]


def _overwritable(task: Task, out: _Piece, own: list[tuple[int, _Piece]], ending: list[_Piece]) -> _Piece | None:
    """An input of an element-wise task that nothing reads later, and that lies just as its output does."""
    operands, size = task.op.operands, out.high - out.low
    if task.op.name != "formula" or operands[0].span != size:
        return None
    for piece in ending:
        fits = all(operands[index].span == size for index, other in own if other is piece)
        if piece is not out and fits and piece.high - piece.low == size and piece.buffer.per_row == out.buffer.per_row:
            return piece
    return None


def _segments(by_lane: list[list[Task]]) -> Array:
    """As in `kernels.lanes`. A segment starts with a task that waits, and ends with one that is waited for."""
    waits: dict[Task, dict[int, Task]] = {}
    for tasks in by_lane:
        reached: dict[int, int] = {}
        for task in tasks:
            waits[task] = {}
            for other in task.needs:
                if other.lane != task.lane and other.place > reached.get(other.lane, -1):
                    reached[other.lane] = other.place
                    waits[task][other.lane] = other
    awaited = {other for own in waits.values() for other in own.values()}
    groups: list[list[list[Task]]] = [[[]] for _ in by_lane]
    number = {}
    for tasks, own in zip(by_lane, groups, strict=True):
        for task in tasks:
            if own[-1] and (waits[task] or own[-1][-1] in awaited):
                own.append([])
            own[-1].append(task)
            number[task] = len(own)
    segments, first = np.zeros((len(by_lane), max(map(len, groups)) + 1, lanes.WAITS + len(by_lane)), np.int64), 0
    for table, own in zip(segments, groups, strict=True):
        table[-1, 0] = len(own)
        for row, group in zip(table, own, strict=False):
            row[lanes.FIRST], row[lanes.END] = first, first + len(group)
            first += len(group)
            for lane, other in waits[group[0]].items() if group else ():
                row[lanes.WAITS + lane] = number[other]
    return segments


def _constants(tasks: Sequence[Task]) -> tuple[Array, dict[Buffer, int]]:
    """All constants in one array, and the start of each."""
    starts, size = {}, 0
    for buffer in dict.fromkeys(own.buffer for task in tasks for own in task.op.operands if own.buffer.is_constant):
        starts[buffer] = size + -size % _LINE if buffer.size >= _LINE else size
        size = starts[buffer] + buffer.size
    array = aligned(size)
    for buffer, start in starts.items():
        array[start : start + buffer.size] = buffer.array
    return array, starts


def _require_inside(op: Op, operand: Operand) -> None:
    """Kernels check no bounds, so every operand is held to its buffer here."""
    if not 0 <= operand.offset <= operand.offset + operand.span <= operand.buffer.size:
        raise AssertionError(f"An operand of {op.name} spans {operand[1:3]} in a buffer of {operand.buffer.size}.")


def _assemble(schedule: Schedule, repeated: set[Op], splits_buffers: bool = True) -> Program:
    pieces = _pieces(schedule.tasks, splits_buffers)
    sizes = _allocate(schedule.tasks, pieces)
    constants, constant_starts = _constants(schedule.tasks)
    by_lane = [[task for task in schedule.tasks if task.lane == lane] for lane in range(schedule.n_lanes)]
    operations: dict[str, int] = {}
    arrays: dict[Buffer, int] = {}
    code, bases, starts = [], [], []
    for task in (task for tasks in by_lane for task in tasks):
        op = task.op
        words = [operations.setdefault(op.name, len(operations))] + [0] * (WORDS - 1)
        words[REPEATS] = op in repeated
        words[FIRST_NUMBER : FIRST_NUMBER + len(op.numbers)] = op.numbers
        bases.append([SHARED] * MOST_OPERANDS)
        starts.append([0] * MOST_OPERANDS)
        for index, operand in enumerate(op.operands):
            _require_inside(op, operand)
            buffer, offset, row_step = operand.buffer, operand.offset, 0
            if buffer.is_constant:
                bases[-1][index] = FIRST_ARRAY
                offset += constant_starts[buffer]
            elif buffer.array is not None:
                bases[-1][index] = FIRST_ARRAY + 1 + arrays.setdefault(buffer, len(arrays))
            elif buffer.per_row:
                bases[-1][index], starts[-1][index], row_step = ROWS, 4 * pieces[task, index].start, buffer.size
            else:
                offset += pieces[task, index].start - pieces[task, index].low
            words[2 + 2 * index : 4 + 2 * index] = 4 * offset, 4 * row_step
        code.append(words)
    ports = {
        piece.buffer.port: Port(ROWS if piece.buffer.per_row else SHARED, piece.start, piece.buffer.size)
        for piece in pieces.values()
        if piece.buffer.port is not None
    }
    return Program(
        operations=list(operations),
        code=np.array(code, np.int64).reshape(-1, WORDS),
        bases=np.array(bases, np.int64).reshape(-1, MOST_OPERANDS),
        starts=np.array(starts, np.int64).reshape(-1, MOST_OPERANDS),
        segments=_segments(by_lane),
        sizes=sizes,
        arrays=[constants, *(buffer.array for buffer in arrays if buffer.array is not None)],
        ports=ports,
    )
