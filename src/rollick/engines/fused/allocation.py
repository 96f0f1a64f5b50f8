"""Where each buffer lies in a program's own memory. What no later task reads is used again."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rollick.engines.fused.ops import Buffer
from rollick.engines.fused.schedule import Task
from rollick.kernels.program import ROWS, SHARED

CACHE_LINE = 16
"""In floats."""


@dataclass(eq=False, slots=True)
class Region:
    """A span of a buffer that no operand reaches beyond, and that so gets memory of its own.

    Attributes:
        low: Its first float in the buffer.
        high: The float after its last.
        users: The task of each operand that lies in it.
        start: Its first float in the memory that `base` names, or -1 while it has none.
    """

    buffer: Buffer
    low: int
    high: int
    users: list[Task]
    start: int = -1

    @property
    def base(self) -> int:
        """The part of the program's memory that the region lies in: SHARED or ROWS."""
        return ROWS if self.buffer.per_row else SHARED

    @property
    def size(self) -> int:
        """How many floats the region holds."""
        return self.high - self.low

    @property
    def room(self) -> int:
        """The region's size, rounded up to whole cache lines."""
        return math.ceil(self.size / CACHE_LINE) * CACHE_LINE

    @property
    def is_private(self) -> bool:
        """Whether only one lane touches the region, and the program's caller doesn't."""
        return self.buffer.port is None and len({user.lane for user in self.users}) == 1


class Allocation(NamedTuple):
    """The layout of a program's own memory.

    Attributes:
        regions: The region of each operand that lies there, by its task and index.
        sizes: The floats of SHARED, and those of ROWS for one row.
    """

    regions: dict[tuple[Task, int], Region]
    sizes: tuple[int, int]


def allocate(tasks: Sequence[Task], splits_buffers: bool) -> Allocation:
    """Give memory to the operands of these tasks. With `splits_buffers`, parts of a buffer may lie apart.

    A lane uses the memory of its private regions again, the latest first, since that is in its cache.
    """
    regions = _find_regions(tasks, splits_buffers)
    sizes = {SHARED: CACHE_LINE, ROWS: 0}
    free_starts: dict[tuple[int, int, int], list[int]] = defaultdict(list)  # by lane, base and room
    uses_left = {region: len(region.users) for region in regions.values()}
    private = {region for region in uses_left if region.is_private}
    for task in tasks:
        used = {index: regions[task, index] for index in range(len(task.op.operands)) if (task, index) in regions}
        for region in used.values():
            uses_left[region] -= 1
        ending = [region for region in dict.fromkeys(used.values()) if region in private and not uses_left[region]]
        for index, region in used.items():
            if region.start >= 0:
                continue
            free = free_starts[task.lane, region.base, region.room]
            overwritten = _overwritable(task, used, ending) if index == 0 and region in private else None
            if overwritten is not None:
                ending.remove(overwritten)
                region.start = overwritten.start
            elif free and region in private:
                region.start = free.pop()
            else:
                region.start = sizes[region.base]
                sizes[region.base] += region.room
        for region in ending:
            free_starts[task.lane, region.base, region.room].append(region.start)
    return Allocation(regions, (sizes[SHARED], sizes[ROWS]))


def _find_regions(tasks: Sequence[Task], splits_buffers: bool) -> dict[tuple[Task, int], Region]:
    """Join operands that overlap into regions, and return the region of each by its task and index."""
    # For each buffer: the first float, the end, the task's number and the operand's index of every use.
    uses: dict[Buffer, list[tuple[int, int, int, int]]] = defaultdict(list)
    for number, task in enumerate(tasks):
        for index, (buffer, offset, span, _) in enumerate(task.op.operands):
            if buffer.array is not None:
                continue
            if splits_buffers and buffer.port is None and not buffer.per_row:
                uses[buffer].append((offset, offset + span, number, index))
            else:
                uses[buffer].append((0, buffer.size, number, index))
    regions = {}
    for buffer, spans in uses.items():
        region = None
        for low, high, number, index in sorted(spans):
            if region is None or low >= region.high:
                region = Region(buffer, low, high, users=[])
            region.high = max(region.high, high)
            region.users.append(tasks[number])
            regions[tasks[number], index] = region
    return regions


def _overwritable(task: Task, used: dict[int, Region], ending: list[Region]) -> Region | None:
    """An input of an element-wise task that nothing reads later, and that lies just as its output does.

    `used` has the regions of the task's operands by index, and `ending` those that no later task uses.
    """
    operands = task.op.operands
    out = used[0]
    if task.op.name != "formula" or operands[0].span != out.size:
        return None
    for region in ending:
        is_read_whole = all(operands[index].span == out.size for index, other in used.items() if other is region)
        if region is not out and is_read_whole and region.size == out.size and region.base == out.base:
            return region
    return None
