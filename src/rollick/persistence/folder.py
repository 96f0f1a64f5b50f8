"""A folder of checkpoints: its lock, the newest whole checkpoint, and keeping only the last few."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from rollick.errors import CheckpointError
from rollick.files import archive
from rollick.files.codec import arrays_in
from rollick.files.locks import stale_lock_advice
from rollick.persistence.values import CODEC
from rollick.spaces.tree import Array

_NAME = re.compile(r"checkpoint-(\d+)\.zip")
_KEPT = 2


class Checkpoint(NamedTuple):
    """A whole run between two rounds, as JSON and the arrays that the JSON refers to.

    A replay buffer's arrays are not copies, so a checkpoint in memory is good only until the next update. In one
    that was read from a folder they are `StoredArray`s, which go from the file straight into the buffer.
    """

    content: dict[str, Any]
    arrays: list[Array]

    def part(self, name: str) -> Any:
        """One entry of the content, with its arrays in place."""
        return CODEC.decode(self.content[name], self.arrays)

    def lead_settings(self) -> dict[str, Any]:
        """The settings of the model whose `learn` was called."""
        settings: dict[str, Any] = CODEC.decode(self.content["learners"][0]["identity"]["settings"], self.arrays)
        return settings


class LearnCall(NamedTuple):
    """A call of `learn`: the step that it began at, and the steps that it asked for."""

    first: int
    steps: int

    @property
    def end(self) -> int:
        """The step at which the call is done."""
        return self.first + self.steps


class FoundCheckpoint(NamedTuple):
    """A checkpoint from a folder, with the first model's counters and the calls of `learn` that led to it."""

    checkpoint: Checkpoint
    path: Path
    sampler_seed: int
    calls: list[LearnCall]
    num_timesteps: int
    num_updates: int


def checkpoints_in(folder: Path) -> list[Path]:
    """The paths of a folder's checkpoints, the newest first."""
    if not folder.is_dir():
        return []
    found = []
    for path in folder.iterdir():
        match = _NAME.fullmatch(path.name)
        if match:
            found.append((int(match[1]), path))
    return [path for _, path in sorted(found, reverse=True)]


class CheckpointFolder:
    """The folder that one run keeps its checkpoints in."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._damaged: dict[Path, Exception] = {}

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """A context in which no other run can use the folder. With flock, the lock ends with the process."""
        lock_path = self.path / ".lock"
        lock = filelock.FileLock(lock_path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise CheckpointError(
                f"Another run is writing to {self.path}. Stop it, or use another folder.{stale_lock_advice(lock_path)}"
            ) from None
        except OSError as error:
            raise CheckpointError(f"{self.path} can't serve as checkpoint_dir: {error}.") from None
        try:
            for partial in self.path.glob(f".checkpoint-*{archive.PARTIAL}"):
                partial.unlink()
            yield
        finally:
            lock.release()

    def read_newest(self) -> FoundCheckpoint | None:
        """The newest checkpoint that is whole. None if there is no checkpoint, and an error if all are damaged."""
        self._damaged = {}
        for path in checkpoints_in(self.path):
            try:
                return _read(path)
            except archive.DamagedFileError as error:
                self._damaged[path] = error
        if self._damaged:
            faults = " ".join(map(str, self._damaged.values()))
            raise CheckpointError(f"No checkpoint in {self.path} is whole. {faults} To start anew, use another folder.")
        return None

    def set_damaged_aside(self, used: Path) -> None:
        """Rename the files that `read_newest` passed over for `used`, or they would count among those kept."""
        for path, error in self._damaged.items():
            aside = path.with_name(path.name + ".damaged")
            path.replace(aside)
            warnings.warn(f"{error} It is now {aside.name}. The run goes on from {used.name}.", stacklevel=3)

    def write(self, checkpoint: Checkpoint, num_timesteps: int) -> None:
        """Add the checkpoint of this step, and delete all but the newest two."""
        path = self.path / f"checkpoint-{num_timesteps:012}.zip"
        n_of_agents = 1 + max(arrays_in(checkpoint.content["learners"]), default=-1)  # which is all that `load` reads
        archive.write(path, "checkpoint", checkpoint.content, checkpoint.arrays, n_apart=n_of_agents)
        for older in checkpoints_in(self.path)[_KEPT:]:
            older.unlink()


def _all_but_replay(kind: str, content: Any) -> set[int]:
    """The indices of a checkpoint's arrays that aren't of a replay buffer."""
    return arrays_in(content) - arrays_in([training.get("replay") for training in content["training"]])


def _read(path: Path) -> FoundCheckpoint:
    _, content, arrays = archive.read(path, "checkpoint", wanted=_all_but_replay)
    with archive.reporting_damage(path):
        counters = content["learners"][0]["state"]["counters"]
        return FoundCheckpoint(
            Checkpoint(content, arrays),
            path,
            sampler_seed=int(content["seeds"]["sampler"]),
            calls=[LearnCall(int(first), int(steps)) for first, steps in content["calls"]],
            num_timesteps=int(counters["num_timesteps"]),
            num_updates=int(counters["num_updates"]),
        )
