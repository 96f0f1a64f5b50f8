"""A folder of checkpoints, and the loop that keeps it up to date."""

import contextlib
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from rollick.errors import CheckpointError
from rollick.files import archive
from rollick.training.checkpoints import Checkpoint, Origin, capture, restore, terms_of, undo
from rollick.training.loop import Run
from rollick.training.signals import Interrupted, Signals

if TYPE_CHECKING:
    from rollick.training.model import Model

_NAME = re.compile(r"checkpoint-(\d+)\.zip")
_KEPT = 2
_SECONDS = 60.0
_MOST_SHARE = 0.02  # of a run's time, so a large replay buffer is saved less often
_SLOW_ROUND_SECONDS = 0.5
_PATIENCE_SECONDS = 10.0


def checkpoints_in(folder: Path) -> list[Path]:
    """The newest first."""
    paths = folder.iterdir() if folder.is_dir() else ()
    found = [(int(name[1]), path) for path in paths if (name := _NAME.fullmatch(path.name))]
    return [path for _, path in sorted(found, reverse=True)]


class Folder(Origin):
    """A run goes on from the newest checkpoint that is whole."""

    def __init__(self, path: Path, every: int | None) -> None:
        super().__init__()
        self.path, self._every = path, every
        self._terms: dict[str, Any] = {}
        self._calls: list[tuple[int, int]] = []
        self._passes_to: int | None = None  # where the next call began, if this one was done before
        self._callbacks: Any = None  # their states, as last saved
        self._saved_at, self._due = -1, time.monotonic() + _SECONDS

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """The system releases the lock when the process ends, however it ends."""
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise CheckpointError(f"Another run is writing to {self.path}. Stop it, or use another folder.") from None
        except OSError as error:
            raise CheckpointError(f"{self.path} can't serve as checkpoint_dir: {error}.") from None
        try:
            for partial in self.path.glob(f".checkpoint-*{archive.PARTIAL}"):
                partial.unlink()
            self._read_newest()
            yield
        finally:
            lock.release()

    def _read_newest(self) -> None:
        self._damaged: dict[Path, Exception] = {}
        for path in checkpoints_in(self.path):
            try:
                _, content, arrays = archive.read(path, "checkpoint")
                with archive.understanding(path):
                    self.sampler_seed = int(content["seeds"]["sampler"])
                    self._calls = [(int(first), int(steps)) for first, steps in content["calls"]]
                    counters = content["learners"][0]["state"]["counters"]
                    self._saved_at, self._updates = int(counters["num_timesteps"]), int(counters["num_updates"])
            except archive.DamagedFileError as error:
                self._damaged[path] = error
            else:
                self.newest, self._source = Checkpoint(content, arrays), path
                return
        if self._damaged:
            faults = " ".join(map(str, self._damaged.values()))
            raise CheckpointError(f"No checkpoint in {self.path} is whole. {faults} To start anew, use another folder.")

    def plan(self, model: "Model", first: int, steps: int) -> int:
        """Where a call of `learn` that asks for `steps` more from step `first` is to end.

        A checkpoint lists such pairs for the calls that have led to it. So a script that makes several calls can be run
        again: those that are done pass, and the one that was cut goes on.
        """
        if self.newest is None:
            self._calls = [(first, steps)]
            return first + steps
        *done, (last_first, last_steps) = calls = self._calls
        reached, is_own = self._saved_at, model._checkpointed == (self.path.resolve(), self._saved_at)
        finished = reached >= last_first + last_steps
        if (first, steps) in done:
            self._passes_to = calls[done.index((first, steps)) + 1][0]
        elif not finished and first > last_first and steps == last_steps:  # the model that was cut repeats its call
            first = last_first
        elif first + steps < last_first + last_steps or (first > reached and finished and not is_own):
            raise CheckpointError(
                f"{self.path} holds a run to step {last_first + last_steps:,}, and this call is from step {first:,} to "
                f"{first + steps:,}. Repeat the run's own call, ask for more steps, or use another checkpoint_dir."
            )
        elif first >= reached and finished:
            self._calls = [*calls, (first, steps)]
            if is_own:  # it is where the checkpoint is, or further
                self._terms, self.newest = self.newest.part("terms"), None
        else:
            self._calls = [call for call in calls if call[0] < first] + [(first, steps)]
        if self.newest is not None and finished and is_own and model.num_updates > self._updates:
            warnings.warn(f"The model goes back to its checkpoint in {self.path}, and has trained since.", stacklevel=2)
        return first + steps

    def resume(self, run: Run) -> None:
        snapshot, self.newest, self._terms = self.newest, None, self._terms or terms_of(run)
        if snapshot is not None:
            restore(run, snapshot, self._source)
            self._terms = snapshot.part("terms")
            run.model._checkpointed = self.path.resolve(), self._saved_at
            for path, error in self._damaged.items():  # or rotation would take it for a good one
                path.replace(aside := path.with_name(path.name + ".damaged"))
                warnings.warn(
                    f"{error} It is now {aside.name}. The run goes on from {self._source.name}.", stacklevel=2
                )

    def go(self, run: Run) -> None:
        """Take the run's rounds, saving as they are due, at the end, and on a signal.

        A signal waits for the end of a quick round. Before a slow one the run is captured, so it need not wait. Such a
        spare stays good until replay is added to, so without replay there is always a recent one.
        """
        has_replay = any(model.uses_replay for model, _ in run.players_of_run.learners)
        spare: Checkpoint | None = None
        spare_steps, spare_time, saving = -1, 0.0, False

        def spare_holds() -> bool:
            return spare is not None and not (has_replay and (run.phase != "collecting" or spare_steps != before))

        def may_interrupt(waited: float) -> bool:
            if spare_holds():
                return not saving and run.phase != "between" and (spare_steps == before or waited >= 1)
            return run.phase == "collecting" and waited >= _PATIENCE_SECONDS

        with Signals(may_interrupt) as signals:
            started, now, before = 0.0, time.monotonic(), run.model.num_timesteps
            with contextlib.suppress(Interrupted):
                while not run.is_over and signals.received is None:
                    before = run.model.num_timesteps
                    if now - (started if has_replay else spare_time) >= _SLOW_ROUND_SECONDS:
                        spare, spare_steps, spare_time = self._capture(run), before, now
                    started = time.monotonic()
                    for _ in run.round() if signals.received is None else ():
                        pass
                    now, every, steps = time.monotonic(), self._every, run.model.num_timesteps
                    is_due = now >= self._due if every is None else steps // every > before // every
                    if is_due and run.phase == "between" and not signals.raised:
                        saving = True
                        self._save(run, self._capture(run), steps)
                        saving = False
            signals.settle()
            run.stopping |= signals.received is not None
            if run.phase == "between" and not signals.raised:
                self._save(run, self._capture(run), run.model.num_timesteps)
            elif spare is not None and spare_holds():
                self._save(run, spare, spare_steps)
                if signals.raised:
                    undo(run, spare)
            else:
                newest = f"is that of step {self._saved_at:,}" if self._saved_at >= 0 else "doesn't exist"
                warnings.warn(f"The run was stopped within a round, so the newest checkpoint {newest}.", stacklevel=2)

    def conclude(self, run: Run) -> None:
        """After the callbacks' `on_training_end`, in which one may have scored the model once more."""
        if self._passes_to is not None:
            for model, _ in run.players_of_run.learners:
                model.num_timesteps += self._passes_to - self._saved_at
        elif self._callbacks and run.total <= run.model.num_timesteps == self._saved_at and not run.sampler.is_closed:
            snapshot = self._capture(run)
            if snapshot.content["callbacks"] != self._callbacks:
                self._saved_at = -1
                self._save(run, snapshot, run.model.num_timesteps)

    def _capture(self, run: Run) -> Checkpoint:
        snapshot = capture(run, self._terms)
        snapshot.content["calls"] = self._calls
        return snapshot

    def _save(self, run: Run, snapshot: Checkpoint, steps: int) -> None:
        if steps <= self._saved_at:
            return
        started = time.monotonic()
        archive.write(self.path / f"checkpoint-{steps:012}.zip", "checkpoint", *snapshot)
        for path in checkpoints_in(self.path)[_KEPT:]:
            path.unlink()
        now = time.monotonic()
        self._saved_at, self._due = steps, now + max(_SECONDS, (now - started) / _MOST_SHARE)
        self._callbacks, run.model._checkpointed = snapshot.content["callbacks"], (self.path.resolve(), steps)
