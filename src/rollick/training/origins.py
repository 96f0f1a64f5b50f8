"""Where a run starts: anew, at a given checkpoint, or at the newest in a folder that it then keeps up to date."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from rollick.errors import CheckpointError
from rollick.persistence.folder import Checkpoint, CheckpointFolder, FoundCheckpoint, LearnCall
from rollick.persistence.terms import Terms
from rollick.training.checkpoints import capture, restore, terms_of
from rollick.training.loop import Run
from rollick.training.parts import ModelParts

_SECONDS_BETWEEN_SAVES = 60.0
_MOST_SHARE = 0.02  # of a run's time goes to saving, so a large replay buffer is saved less often


class Origin:
    """The start of a run that may be saved: at `checkpoint`, or anew.

    Attributes:
        checkpoint: The checkpoint to go on from, until it has been restored.
        sampler_seed: The seed of that checkpoint's sampler.
    """

    def __init__(self, checkpoint: Checkpoint | None = None) -> None:
        self.checkpoint = checkpoint
        self.sampler_seed: int | None = None if checkpoint is None else checkpoint.content["seeds"]["sampler"]

    @property
    def is_call_done(self) -> bool:
        """Whether the checkpoint is from a later call of `learn` than the planned one, which so has nothing to do."""
        return False

    def held(self) -> contextlib.AbstractContextManager[None]:
        """The context of the whole run."""
        return contextlib.nullcontext()

    def plan(self, lead: ModelParts, call: LearnCall) -> LearnCall:
        """The call of `learn` that the run is to carry out, when the user has made `call`."""
        return call

    def resume(self, run: Run) -> None:
        """Restore the checkpoint, if there is one, into a run that has not started."""
        checkpoint = self.checkpoint
        self.checkpoint = None
        if checkpoint is not None:
            restore(run, checkpoint)

    def conclude(self, run: Run) -> None:
        """Called when the run has ended without an error, after the callbacks' `on_training_end`."""


class FolderOrigin(Origin):
    """A run that goes on from the newest whole checkpoint in a folder, and saves further ones there.

    A checkpoint lists the calls of `learn` that have led to it. So a script that makes several calls can be run again:
    those that are done pass, and the one that was cut goes on.

    Args:
        every: The environment steps between checkpoints. With None, the time decides.

    Attributes:
        saved_at: The step of the newest checkpoint, or -1.
    """

    def __init__(self, path: Path, every: int | None) -> None:
        super().__init__()
        self.saved_at = -1
        self._folder = CheckpointFolder(path)
        self._every = every
        self._found: FoundCheckpoint | None = None
        self._first_terms: Terms = {}
        self._calls: list[LearnCall] = []
        self._next_call_begins: int | None = None  # known if the present call was done before
        self._saved_callbacks: object = None
        self._due_time = time.monotonic() + _SECONDS_BETWEEN_SAVES

    @property
    def is_call_done(self) -> bool:
        return self._next_call_begins is not None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._folder.locked():
            self._found = self._folder.read_newest()
            if self._found is not None:
                self.checkpoint = self._found.checkpoint
                self.sampler_seed = self._found.sampler_seed
                self.saved_at = self._found.num_timesteps
                self._calls = self._found.calls
            yield

    def plan(self, lead: ModelParts, call: LearnCall) -> LearnCall:
        found = self._found
        if found is None:
            self._calls = [call]
            return call
        *done, last = found.calls
        is_finished = found.num_timesteps >= last.end
        is_models_own = lead.last_checkpoint == self._mark()
        if call in done:
            self._next_call_begins = found.calls[done.index(call) + 1].first
        elif not is_finished and call.first > last.first and call.steps == last.steps:
            call = last  # the model that was cut repeats its call
        elif call.end < last.end or (call.first > found.num_timesteps and is_finished and not is_models_own):
            raise CheckpointError(
                f"{self._folder.path} holds a run to step {last.end:,}, and this call is from step {call.first:,} to "
                f"{call.end:,}. Repeat the run's own call, ask for more steps, or use another checkpoint_dir."
            )
        elif call.first >= found.num_timesteps and is_finished:
            self._calls = [*found.calls, call]
            if is_models_own:  # the model is where the checkpoint is, or further
                self._first_terms = found.checkpoint.part("terms")
                self.checkpoint = None
        else:
            self._calls = [*(earlier for earlier in found.calls if earlier.first < call.first), call]

        has_trained_since = lead.progress.num_updates > found.num_updates
        if self.checkpoint is not None and is_finished and is_models_own and has_trained_since:
            message = f"The model goes back to its checkpoint in {self._folder.path}, and has trained since."
            warnings.warn(message, stacklevel=2)
        return call

    def resume(self, run: Run) -> None:
        found = self._found
        is_resumed = self.checkpoint is not None
        self._found = None  # its arrays may be large
        self.checkpoint = None
        if found is not None and is_resumed:
            # Until its last call, the script makes its changes to the environments again by itself.
            restore(run, found.checkpoint, found.path, with_envs=not self.is_call_done)
            self._first_terms = found.checkpoint.part("terms")
            run.lead.last_checkpoint = self._mark()
            self._folder.set_damaged_aside(found.path)
        elif not self._first_terms:
            self._first_terms = terms_of(run)

    def conclude(self, run: Run) -> None:
        if self._next_call_begins is not None:
            for parts in run.models:
                parts.progress.num_timesteps += self._next_call_begins - self.saved_at
            return
        steps = run.lead.progress.num_timesteps
        if self._saved_callbacks and run.total <= steps == self.saved_at and not run.sampler.is_closed:
            checkpoint = self.capture(run)
            if checkpoint.content["callbacks"] != self._saved_callbacks:  # one may have scored the model at the end
                self.saved_at = -1
                self.save(run, checkpoint, steps)

    def is_due(self, steps_before: int, steps: int, now: float) -> bool:
        """Whether to save after a round that went from `steps_before` to `steps`, and ended at the time `now`."""
        if self._every is None:
            return now >= self._due_time
        return steps // self._every > steps_before // self._every

    def capture(self, run: Run) -> Checkpoint:
        """The checkpoint of a run that is between two rounds."""
        checkpoint = capture(run, self._first_terms)
        checkpoint.content["calls"] = self._calls
        return checkpoint

    def save(self, run: Run, checkpoint: Checkpoint, steps: int) -> None:
        """Write the checkpoint of this step, unless the folder has one as recent."""
        if steps <= self.saved_at:
            return
        started = time.monotonic()
        self._folder.write(checkpoint, steps)
        now = time.monotonic()
        self.saved_at = steps
        self._due_time = now + max(_SECONDS_BETWEEN_SAVES, (now - started) / _MOST_SHARE)
        self._saved_callbacks = checkpoint.content["callbacks"]
        run.lead.last_checkpoint = self._mark()

    def _mark(self) -> tuple[Path, int]:
        """What `ModelParts.last_checkpoint` holds for the newest checkpoint."""
        return self._folder.path.resolve(), self.saved_at
