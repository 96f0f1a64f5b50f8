"""Taking a run's rounds while saving it: when a checkpoint is due, at the end, and on a signal."""

import contextlib
import time
import warnings
from typing import NamedTuple

from rollick.persistence.folder import Checkpoint
from rollick.training.checkpoints import undo_update
from rollick.training.loop import Run
from rollick.training.origins import FolderOrigin
from rollick.training.signals import Interrupted, Signals

_SLOW_ROUND_SECONDS = 0.5
_PATIENCE_SECONDS = 10.0


class _Spare(NamedTuple):
    """A checkpoint that is kept in memory, with the step and the time that it was captured at."""

    checkpoint: Checkpoint
    steps: int
    time: float


class SavingLoop:
    """Takes all rounds of a run, and keeps its folder up to date.

    A signal waits for the end of a quick round. Before a slow round a spare checkpoint is captured, so that a signal
    need not wait. A spare stays good until replay is added to, so without replay there is always a recent one.
    """

    def __init__(self, run: Run, origin: FolderOrigin) -> None:
        self._run = run
        self._origin = origin
        self._progress = run.lead.progress
        self._has_replay = any(parts.kind.uses_replay for parts in run.models)
        self._spare: _Spare | None = None
        self._steps_before = self._progress.num_timesteps  # at the start of the present round
        self._is_saving = False

    def take_all_rounds(self) -> None:
        """Take rounds until the run is over or a signal comes, and save where it stopped."""
        with Signals(self._may_interrupt) as signals:
            with contextlib.suppress(Interrupted):
                self._take_rounds(signals)
            signals.settle()
            if signals.received is not None:
                self._run.stopping = True
            self._save_last(signals)

    def _take_rounds(self, signals: Signals) -> None:
        run = self._run
        round_started = 0.0
        now = time.monotonic()
        while not run.is_over and signals.received is None:
            self._steps_before = self._progress.num_timesteps
            if self._needs_spare(now, round_started):
                self._spare = _Spare(self._origin.capture(run), self._steps_before, now)
            round_started = time.monotonic()
            if signals.received is None:
                for _ in run.round():
                    pass
            now = time.monotonic()
            is_due = self._origin.is_due(self._steps_before, self._progress.num_timesteps, now)
            if is_due and run.activity == "between" and not signals.raised:
                self._is_saving = True
                self._save_present()
                self._is_saving = False

    def _needs_spare(self, now: float, round_started: float) -> bool:
        """With replay, whether the last round was slow. Without, whether the spare has grown old."""
        if self._has_replay:
            return now - round_started >= _SLOW_ROUND_SECONDS
        return self._spare is None or now - self._spare.time >= _SLOW_ROUND_SECONDS

    def _usable_spare(self) -> _Spare | None:
        """The spare, unless the replay buffer that it refers to has changed."""
        spare = self._spare
        if spare is None or not self._has_replay:
            return spare
        if self._run.activity == "collecting" and spare.steps == self._steps_before:
            return spare
        return None

    def _may_interrupt(self, seconds_waited: float) -> bool:
        """Whether a signal is to end the present round at once."""
        activity = self._run.activity
        spare = self._usable_spare()
        if spare is None:
            return activity == "collecting" and seconds_waited >= _PATIENCE_SECONDS
        if self._is_saving or activity == "between":
            return False
        return spare.steps == self._steps_before or seconds_waited >= 1

    def _save_present(self) -> None:
        self._origin.save(self._run, self._origin.capture(self._run), self._progress.num_timesteps)

    def _save_last(self, signals: Signals) -> None:
        spare = self._usable_spare()
        if self._run.activity == "between" and not signals.raised:
            self._save_present()
        elif spare is not None:
            self._origin.save(self._run, spare.checkpoint, spare.steps)
            if signals.raised:
                undo_update(self._run, spare.checkpoint)
        else:
            saved_at = self._origin.saved_at
            newest = f"is that of step {saved_at:,}" if saved_at >= 0 else "doesn't exist"
            warnings.warn(f"The run was stopped within a round, so the newest checkpoint {newest}.", stacklevel=3)
