"""The order that a schedule keeps between operations that touch the same memory."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rollick.engines.fused.ops import Buffer, Op, Operand
from rollick.engines.fused.schedule import best_schedule

ROWS = 256  # two blocks, so that needs are worked out


def tasks_of(accesses):
    """A task for each (first float, span, whether it writes) in one buffer."""
    buffer = Buffer(10**6)
    ops = [
        Op("copy", [Operand(buffer, first, span)], numbers=[index], written=(0,) if writes else ())
        for index, (first, span, writes) in enumerate(accesses)
    ]
    return sorted(best_schedule(ops, ROWS, most_lanes=1, n_steps=1).tasks, key=lambda task: task.op.numbers)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 8), st.booleans()), max_size=12))
def test_every_conflict_keeps_its_order(accesses):
    tasks = tasks_of(accesses)
    before = {}
    for task, (first, span, writes) in zip(tasks, accesses, strict=True):
        before[task] = set(task.needs).union(*(before[other] for other in task.needs))
        for earlier, (other_first, other_span, other_writes) in zip(before, accesses, strict=False):
            shared = set(range(first, first + span)) & set(range(other_first, other_first + other_span))
            if earlier is not task and shared and (writes or other_writes):
                assert earlier in before[task]


def test_joining_many_columns_makes_few_needs():
    n = 300
    column_writes = [(column, (ROWS - 1) * n + 1, True) for column in range(n)]
    tasks = tasks_of([*column_writes, (0, ROWS * n, False)])
    assert sum(len(task.needs) for task in tasks) == (n - 1) + n
