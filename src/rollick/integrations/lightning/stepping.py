"""The library's own loop, resumed for one minibatch at every `training_step`."""

import contextlib
import sys
import warnings
from collections.abc import Iterator

import torch

from rollick.engines.global_state import RandomState
from rollick.integrations.lightning.budget import StepLimits, scheduled_settings
from rollick.learning.ranks import RankGroup
from rollick.learning.updates import Stepwise
from rollick.training.loop import Run


class SteppedRun:
    """The run of one `fit`, taken a minibatch at a time and divided into epochs.

    A round of `Run` is a generator that pauses before each minibatch. Between two calls of `take_minibatch`, either a
    round is paused there or an epoch has just ended.

    Attributes:
        run: The library's run, which has started.
    """

    def __init__(self, run: Run, limits: StepLimits, ranks: RankGroup, device: torch.device) -> None:
        self.run = run
        self._progress = run.lead.progress
        self._limits = limits
        self._ranks = ranks
        self._device = device
        self._round: Stepwise[None] | None = None  # the one that is paused
        self._epoch_start = 0  # the `num_timesteps` at which the latest epoch began
        self._any_rank_stops = False
        self._random_state = RandomState(device)

    @property
    def is_between_epochs(self) -> bool:
        """Whether the next minibatch is the first of an epoch."""
        return self._round is None

    @property
    def is_over(self) -> bool:
        """Whether `total_timesteps` have been taken, or any rank was told to stop."""
        total = self._limits.total_timesteps or sys.maxsize
        return self._any_rank_stops or self._progress.num_timesteps >= total

    def take_minibatch(self) -> None:
        """Learn from the next minibatch, if the epoch has one. Then collect up to the one after, or the epoch's end."""
        with self._own_random_state():
            if self.is_between_epochs:
                self._begin_epoch()
            self._resume_round()
            if self._round is None and not self._epoch_is_over():
                self._collect()

    def drop_update(self) -> None:
        """Give up the rest of a paused update. `max_steps` and the like can end training in the middle of one."""
        if self._round is not None:
            with self._own_random_state():
                self._round.close()
            self.run.lead.learner.policy.action_head.count_update()
            self._round = None

    def _begin_epoch(self) -> None:
        """Note where the epoch starts, and collect up to its first minibatch."""
        self._epoch_start = self._progress.num_timesteps
        if self._epoch_start >= self.run.total:
            self._warn_of_ended_schedules()
        self._collect()

    def _warn_of_ended_schedules(self) -> None:
        scheduled = scheduled_settings(self.run.lead.settings)
        if scheduled:
            warnings.warn(
                f"{scheduled[0]} has reached its end before the last epoch, since rollouts are longer than "
                "steps_per_epoch. Raise that, or pass AgentModule(model, total_timesteps=...).",
                stacklevel=1,
            )

    def _collect(self) -> None:
        """Take rollouts until one has a minibatch, or the epoch is over. Acting is always in full precision."""
        with torch.autocast(self._device.type, enabled=False):
            while True:
                self._round = self.run.round()
                self._resume_round()
                if self._round is not None or self._epoch_is_over():
                    return

    def _resume_round(self) -> None:
        """Take the round, if there is one, to its next pause. At its end the ranks agree on whether to stop."""
        if self._round is None:
            return
        has_ended = next(self._round, StopIteration) is StopIteration
        if has_ended:
            self._round = None
            self._any_rank_stops = bool(self._ranks.gather(self.run.stopping).any())

    def _epoch_is_over(self) -> bool:
        """Whether the round that has just ended was the epoch's last."""
        length = self._limits.steps_per_epoch
        if length is None or self.is_over:
            return True
        return self._progress.num_timesteps // length > self._epoch_start // length

    @contextlib.contextmanager
    def _own_random_state(self) -> Iterator[None]:
        """A context in which torch's generators go on from where the run left them.

        An update seeds them, and pauses. Whatever runs in the pause must not see or use that state.
        """
        outer = RandomState(self._device)
        self._random_state.restore()
        try:
            yield
        finally:
            self._random_state = RandomState(self._device)
            outer.restore()
