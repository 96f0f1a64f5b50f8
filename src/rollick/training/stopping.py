"""Callbacks that end training early. To end it by an evaluation's score, see `KeepBest`."""

import collections
import math
import time
from collections.abc import Mapping
from typing import Any

from rollick import checks
from rollick.experience.rollout import Episode
from rollick.learning.updates import Update
from rollick.training.callbacks import Callback


class StopOnReward(Callback):
    """Stops when the last `n_episodes` episodes of training have a mean return of at least `threshold`."""

    def __init__(self, threshold: float, n_episodes: int = 100) -> None:
        self.threshold: float = checks.real(-math.inf)("threshold", threshold)
        self.n_episodes: int = checks.whole()("n_episodes", n_episodes)
        self._returns: collections.deque[float] = collections.deque(maxlen=self.n_episodes)
        self._reached = False
        self._ended = False

    def on_training_start(self) -> bool:
        if self._ended:  # this is another run, and no checkpoint has been loaded since the last
            self._returns.clear()
            self._reached = False
            self._ended = False
        return not self._reached

    def on_episode_end(self, episode: Episode) -> bool:
        self._returns.append(episode.reward)
        has_enough = len(self._returns) == self.n_episodes
        if has_enough and math.fsum(self._returns) / self.n_episodes >= self.threshold:
            self._reached = True
        return not self._reached

    def on_training_end(self) -> None:
        self._ended = True

    def state_dict(self) -> Mapping[str, Any]:
        return {"returns": list(self._returns), "reached": self._reached}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._returns = collections.deque(state["returns"], maxlen=self.n_episodes)
        self._reached = bool(state["reached"])
        self._ended = False


class StopOnTime(Callback):
    """Stops at the first update after `seconds` of wall time.

    Args:
        seconds: Counted from the start of each `learn`, which suits a job with a time limit that is started again.
        cumulative: Count the time of earlier calls too, and that before the checkpoint that a run resumes from.
    """

    def __init__(self, seconds: float, *, cumulative: bool = False) -> None:
        self.seconds: float = checks.positive("seconds", seconds)
        self.cumulative = checks.flag("cumulative", cumulative)
        self._elapsed = 0.0
        self._origin = 0.0  # the time at which `_elapsed` was 0, had there been no pauses

    def on_training_start(self) -> bool:
        if not self.cumulative:
            self._elapsed = 0.0
        self._origin = time.monotonic() - self._elapsed
        return self._elapsed < self.seconds

    def on_update(self, update: Update) -> bool:
        self._elapsed = time.monotonic() - self._origin
        return self._elapsed < self.seconds

    def state_dict(self) -> Mapping[str, Any]:
        return {"elapsed": self._elapsed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._elapsed = float(state["elapsed"])
