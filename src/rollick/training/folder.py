"""A folder of checkpoints, and the loop that keeps it up to date."""

import contextlib
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from rollick.errors import CheckpointError
from rollick.files import archive
from rollick.training.checkpoints import Snapshot, capture, restore, terms_of
from rollick.training.loop import Run
from rollick.training.signals import Interrupted, Signals

_NAME = re.compile(r"checkpoint-(\d+)\.zip")
_KEPT = 2
_SECONDS = 60.0
_MOST_SHARE = 0.02  # of a run's time, so a large replay buffer is saved less often
_SLOW_ROUND_SECONDS = 0.5


class Folder:
    """
    Attributes:
        newest: The newest whole checkpoint, until it has been restored.
    """

    def __init__(self, path: Path, every: int | None) -> None:
        self.path, self._every = path, every
        self.newest: Snapshot | None = None
        self._terms: dict[str, Any] = {}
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

    def _files(self) -> list[Path]:
        found = [(int(name[1]), path) for path in self.path.iterdir() if (name := _NAME.fullmatch(path.name))]
        return [path for _, path in sorted(found, reverse=True)]

    def _read_newest(self) -> None:
        self._damaged: dict[Path, Exception] = {}
        for path in self._files():
            try:
                _, content, arrays = archive.read(path, "checkpoint")
                with archive.understanding(path):
                    self.sampler_seed = int(content["seeds"]["sampler"])
            except archive.DamagedFileError as error:
                self._damaged[path] = error
            else:
                self.newest, self._source = Snapshot(content, arrays), path
                return
        if self._damaged:
            faults = " ".join(map(str, self._damaged.values()))
            raise CheckpointError(f"No checkpoint in {self.path} is whole. {faults} To start anew, use another folder.")

    def resume(self, run: Run) -> None:
        snapshot, self.newest, self._terms = self.newest, None, terms_of(run)
        if snapshot is not None:
            restore(run, snapshot, self._source)
            self._terms, self._saved_at = snapshot.part("terms"), run.model.num_timesteps
            for path, error in self._damaged.items():  # or rotation would take it for a good one
                path.replace(aside := path.with_name(path.name + ".damaged"))
                warnings.warn(
                    f"{error} It is now {aside.name}. The run goes on from {self._source.name}.", stacklevel=2
                )

    def go(self, run: Run) -> None:
        """Take the run's rounds, saving as they are due, at the end, and on a signal.

        A signal waits for the end of a quick round. Before a slow one the run is captured, so it need not wait.
        """
        has_replay = any(hasattr(model, "replay_buffer") for model, _ in run.roster.learners)
        spare: tuple[Snapshot, int] | None = None

        def spare_holds() -> bool:
            return spare is not None and not (has_replay and run.phase != "collecting")

        with Signals(spare_holds) as signals:
            seconds = _SLOW_ROUND_SECONDS
            try:
                while not run.is_over and signals.received is None:
                    before = run.model.num_timesteps
                    spare = (capture(run, self._terms), before) if seconds >= _SLOW_ROUND_SECONDS else None
                    started = time.monotonic()
                    for _ in run.round() if signals.received is None else ():
                        pass
                    now = time.monotonic()
                    if run.phase != "between":  # a callback stopped it in the middle
                        break
                    spare, seconds = None, now - started
                    every, steps = self._every, run.model.num_timesteps
                    if now >= self._due if every is None else steps // every > before // every:
                        self._save(capture(run, self._terms), steps)
            except Interrupted:
                run.stopping = True
                if not spare_holds():
                    warnings.warn(
                        "The run was stopped in mid-round, so its last checkpoint is the newest.", stacklevel=2
                    )
                    raise
            signals.settle()
            run.stopping |= signals.received is not None
            last, spare = spare, None
            if last is not None:
                self._save(*last)
            elif run.phase == "between":
                self._save(capture(run, self._terms), run.model.num_timesteps)

    def _save(self, snapshot: Snapshot, steps: int) -> None:
        if steps == self._saved_at:
            return
        started = time.monotonic()
        archive.write(self.path / f"checkpoint-{steps:012}.zip", "checkpoint", *snapshot)
        for path in self._files()[_KEPT:]:
            path.unlink()
        now = time.monotonic()
        self._saved_at, self._due = steps, now + max(_SECONDS, (now - started) / _MOST_SHARE)
