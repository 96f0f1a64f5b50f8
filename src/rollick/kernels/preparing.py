"""Compiling every kernel at once, so that a machine's first run is the only one that waits.

A kernel that Python calls must be listed here, with example arguments of exactly the types that it is called with.
Operations are found by themselves. The kernels of `rolling` are left out, since few runs need them.
"""

import contextlib
import hashlib
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import filelock
import numpy as np
from numba.core.registry import cpu_target

from rollick.files.locks import stale_lock_advice
from rollick.kernels import acting, actions, batches, hindsight, intake, lanes, noise, records, replay, returns, views
from rollick.kernels import attaching as attaching
from rollick.kernels.attaching import OBJECT, attach
from rollick.kernels.cache import report_unwritable, unwritable_folders
from rollick.kernels.heads import HeadLayout
from rollick.kernels.instructions import OPERATIONS
from rollick.kernels.jit import cache_folder, specialised
from rollick.kernels.program import kernel_address

Job = Callable[[], object]
"""A call that compiles one kernel."""

_LONGEST_WAIT_SECONDS = 600

# Example arguments, named for their type and their number of axes, which is all that matters of them.
_RECORDS = np.zeros((1, 1, 1), np.uint8)
_U8_1D = np.zeros(1, np.uint8)
_BOOL_1D = np.zeros(1, bool)
_BOOL_2D = np.zeros((1, 1), bool)
_I64_1D = np.zeros(1, np.int64)
_I64_2D = np.zeros((1, 1), np.int64)
_I64_3D = np.zeros((1, 1, 1), np.int64)
_F32_1D = np.zeros(1, np.float32)
_F32_2D = np.zeros((1, 1), np.float32)
_F64_1D = np.zeros(1, np.float64)
_F64_2D = np.zeros((1, 1), np.float64)
_RING = replay.blank_ring()
_HEAD = HeadLayout(
    choices=_I64_2D,
    reals=_I64_2D,
    limits=_F64_2D,
    action_noise=_F64_2D,
    mask=0,
    log_prob=0,
    value=0,
    noise=0,
    squashed=False,
)
EXAMPLE_PROGRAM = acting.ActingProgram(
    records=_RECORDS,
    greedy=False,
    acting_state=_F64_1D,
    head=_HEAD,
    code=_I64_2D,
    rows=_I64_1D,
    clock=_I64_1D,
    outputs=_F32_2D,
    log_std=_F32_2D,
    noise=_F32_2D,
)
_INTAKE = intake.Intake(
    records=_RECORDS,
    cursors=_I64_1D,
    rows=_I64_1D,
    checks=_I64_2D,
    ids=_I64_1D,
    scalar=0,
    shape=_I64_1D,
    offset=0,
    nbytes=0,
    actions=_RECORDS,
    n_actions=_I64_1D,
    action_offset=0,
)
_EXCERPTS = hindsight.Excerpts(
    records=_RECORDS,
    finals=_RECORDS,
    origins=_I64_1D,
    has_new_goal=_BOOL_1D,
    weight=_F32_1D,
    goal_spans=_I64_2D,
    history=0,
    strategy=0,
    n_new_goals=0,
)


def _attached_kernels() -> Iterator[Job]:
    """A job for each kernel that is called through `attach`: what it is attached to, and then its other arguments."""
    yield partial(attach, acting.act, EXAMPLE_PROGRAM, _I64_1D)
    yield partial(attach, intake.take_step, _INTAKE, 0, OBJECT)
    yield partial(attach, intake.take_mask, _INTAKE, 0, OBJECT)
    yield partial(attach, intake.take_reset, _INTAKE, 0, OBJECT)
    yield partial(attach, actions.clip_rows, (_RECORDS, 0, _F64_2D), _I64_1D, _F32_2D)
    yield partial(attach, replay.append, (_RING, _I64_2D, 0), _I64_1D, 0, _RECORDS, _RECORDS, _I64_1D, 0)
    yield partial(attach, hindsight.draw_excerpts, (_RING, _F64_1D, replay.blank_draw(1), _EXCERPTS), 0, 0)


def _plain_kernels() -> Iterator[Job]:
    """A job for each kernel that Python calls directly."""

    def job(kernel: Callable[..., object], *example: object) -> Job:
        return partial(specialised, kernel, *example)

    yield job(acting.decide, _RECORDS, _I64_1D, False, _F64_1D, _HEAD, _F32_2D, _F32_2D, _F32_2D)
    yield job(batches.fill_uniforms, _I64_1D, False, _F32_2D, _F32_2D)
    yield job(attaching.address, _I64_1D)
    yield job(attaching.address, _F32_1D)
    yield job(attaching.address, _F32_2D)
    yield job(hindsight.closed_slots, _RECORDS, 0, 0, 0, _I64_1D)
    yield job(hindsight.windows, _RECORDS, _I64_1D, _F64_1D, _I64_1D, _F32_1D, _F32_1D)
    yield job(lanes.work, 0, _I64_3D, _I64_2D, _I64_3D, 0)
    yield job(lanes.work_alone, _I64_2D, 0)
    yield job(noise.fill_noise, _I64_1D, _I64_1D, False, _F64_2D)
    yield job(records.begin_episode, _RECORDS, 0, _I64_2D)
    yield job(records.carry_over, _RECORDS, _I64_1D, _RECORDS, 0, _I64_1D)
    yield job(records.close_rows, _RECORDS, _I64_1D, _I64_2D)
    yield job(records.first_unsound, _RECORDS, _I64_1D, _I64_2D)
    yield job(replay.prioritise, _RING, _I64_1D, _F64_1D, 0.0)
    yield job(returns.advantages, _F64_2D, _F64_2D, _F64_2D, _BOOL_2D, _BOOL_2D, 0.0, 0.0, _F64_2D)
    yield job(returns.merge_moments, _F64_2D, 0, _F64_2D)
    yield job(returns.running_returns, _F64_1D, _I64_1D, _I64_1D, 0.0, _F64_1D, _F64_1D)
    yield job(returns.traces, _F64_1D, _F64_1D, _F64_1D, _BOOL_1D, _BOOL_1D, _F64_1D, 0.0, 0.0, _F64_1D, _F64_1D)
    yield job(views.gather, _RECORDS, _RECORDS, _I64_1D, _I64_1D, 0, 0, 0, 0, _U8_1D, _U8_1D, _BOOL_2D)
    yield partial(attaching.pack, (_RING, replay.blank_draw(1), _F64_1D), attaching.blank_room())


def _jobs() -> list[Job]:
    operations = [partial(kernel_address, name) for name in OPERATIONS]
    return [*operations, *_attached_kernels(), *_plain_kernels()]


def _compile_all() -> None:
    """Run every job, with a progress bar on a terminal, and elsewhere a line after each quarter."""
    from rich.console import Console  # it takes a while to import
    from rich.progress import track

    console = Console(stderr=True)
    jobs = _jobs()
    jobs_per_line = len(jobs) // 4 + 1
    print("Rollick is compiling its kernels, for about half a minute. Later runs reuse them.", file=sys.stderr)
    tracked = track(jobs, "Compiling", console=console, transient=True, disable=not console.is_terminal)
    for done, job in enumerate(tracked):
        if not console.is_terminal and done > 0 and done % jobs_per_line == 0:
            print(f"Compiled {done} of {len(jobs)}.", file=sys.stderr)
        job()


@cache
def prepare_kernels() -> None:
    """Compile what the cache lacks for this processor, with progress shown. Other processes wait for the first."""
    folder = cache_folder()
    if folder is None:
        _compile_all()
        return
    processor = repr(cpu_target.target_context.codegen().magic_tuple())
    marker = folder / f"complete-{hashlib.sha256(processor.encode()).hexdigest()[:16]}"
    if marker.exists():
        return
    with _turn_to_compile(marker.with_suffix(".lock")):
        if marker.exists():  # another process has compiled while this one waited
            return
        _compile_all()
        try:
            if folder not in unwritable_folders:
                marker.touch()
        except OSError as error:
            report_unwritable(folder, error)


@contextlib.contextmanager
def _turn_to_compile(lock_path: Path) -> Iterator[None]:
    """Wait for any process that is compiling. That only saves work, so a lock that can't be had is a warning."""
    lock = filelock.FileLock(lock_path)
    try:
        lock_path.parent.mkdir(exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            print(f"Rollick waits for a run that compiles its kernels.{stale_lock_advice(lock_path)}", file=sys.stderr)
            lock.acquire(timeout=_LONGEST_WAIT_SECONDS)
    except OSError as error:  # a timeout is one too
        warnings.warn(f"Rollick compiles its kernels without the lock {lock_path}: {error}", stacklevel=2)
    try:
        yield
    finally:
        lock.release()
