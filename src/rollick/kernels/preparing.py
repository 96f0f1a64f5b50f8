"""Compiling every kernel at once, so that a machine's first run is the only one that waits."""

import functools
import hashlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import filelock
import numpy as np
from numba.core.registry import cpu_target

from rollick.kernels import acting, actions, batches, binding, intake, lanes, noise, records, replay, returns, views
from rollick.kernels.heads import HeadLayout
from rollick.kernels.instructions import OPERATIONS
from rollick.kernels.jit import cache_folder, specialised
from rollick.kernels.program import kernel_address


def _jobs() -> Iterator[Callable[[], object]]:
    """One for each kernel that Python calls, with arguments of the types that it is called with."""
    table, flags, ints, grid = (np.zeros((1,) * n, kind) for n, kind in ((3, "u1"), (2, "?"), (1, "i8"), (2, "i8")))
    doubles, matrix, singles, raw = np.zeros(1), np.zeros((1, 1)), np.zeros((1, 1), "f4"), np.zeros(1, "u1")
    cube, ring, drawn = np.zeros((1, 1, 1), "i8"), replay.blank_ring(), replay.blank_draw(1)
    head = HeadLayout(grid, grid, matrix, matrix, 0, 0, 0, 0, False)
    taking = intake.Intake(table, ints, ints, grid, ints, 0, ints, 0, 0, table, ints, 0)
    bound: list[Any] = [
        (
            acting.act,
            acting.ActingProgram(table, False, doubles, head, grid, ints, ints, singles, singles, singles),
            ints,
        ),
        (intake.take_step, taking, 0, binding.OBJECT),
        (intake.take_reset, taking, 0, binding.OBJECT),
        (actions.clip_rows, (table, 0, matrix), ints, singles),
        (replay.append, (ring, grid, 0), ints, 0, table, table, ints, 0),
    ]
    plain: list[Any] = [
        (acting.decide, table, ints, False, doubles, head, singles, singles, singles),
        (batches.fill_uniforms, ints, False, singles, singles),
        *((binding.address, array) for array in (ints, singles[0], singles)),
        (lanes.work, 0, cube, grid, cube, 0),
        (lanes.work_alone, grid, 0),
        (noise.fill_noise, ints, ints, False, matrix),
        (records.begin_episode, table, 0, grid),
        (records.carry_over, table, ints, table, 0, ints),
        (records.close_rows, table, ints, grid),
        (records.first_unsound, table, ints, grid),
        (replay.prioritise, ring, ints, doubles, 0.0),
        (returns.advantages, matrix, matrix, matrix, flags, flags, 0.0, 0.0, matrix),
        (returns.merge_moments, matrix, 0, matrix),
        (returns.running_returns, doubles, ints, ints, 0.0, doubles, doubles),
        (returns.traces, doubles, doubles, doubles, flags[0], flags[0], doubles, 0.0, 0.0, doubles, doubles),
        (views.gather, table, table, ints, ints, 0, 0, 0, 0, raw, raw, flags),
    ]
    yield from (functools.partial(kernel_address, name) for name in OPERATIONS)
    yield from (functools.partial(binding.bind, *arguments) for arguments in bound)
    yield from (functools.partial(specialised, *arguments) for arguments in plain)
    yield functools.partial(binding.pack, (ring, drawn, doubles), binding.blank_room())


def _compile_all() -> None:
    from rich.console import Console  # it takes a while to import
    from rich.progress import track

    console, jobs = Console(stderr=True), list(_jobs())
    print("Rollick is compiling its kernels, for about half a minute. Later runs reuse them.", file=sys.stderr)
    for done, job in enumerate(
        track(jobs, "Compiling", console=console, transient=True, disable=not console.is_terminal)
    ):
        if not console.is_terminal and done and done % (len(jobs) // 4 + 1) == 0:
            print(f"Compiled {done} of {len(jobs)}.", file=sys.stderr)
        job()


@functools.cache
def prepare_kernels() -> None:
    """Compile what the cache lacks for this processor, with progress shown. Other processes wait for the first."""
    folder = cache_folder()
    if folder is None:
        _compile_all()
        return
    processor = repr(cpu_target.target_context.codegen().magic_tuple())
    mark = folder / f"complete-{hashlib.sha256(processor.encode()).hexdigest()[:16]}"
    if not mark.exists():
        folder.mkdir(exist_ok=True)
        with filelock.FileLock(f"{mark}.lock"):
            if not mark.exists():
                _compile_all()
                mark.touch()
