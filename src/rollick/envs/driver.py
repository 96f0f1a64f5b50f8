"""A driver steps a worker's environments and writes their streams. This is what all kinds share."""

import math
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from rollick.envs.recorder import InfoKeys, Recorder
from rollick.errors import BadValueError, ConfigError, EnvError, RollickError
from rollick.experience.rollout import Episode
from rollick.experience.table import Table
from rollick.spaces.cast import Cast
from rollick.spaces.tree import Array

Act = Callable[[int, int, Array], None]
"""Has a player (second argument) write its actions into waiting rows of a group's (first) table."""

IDLE = -1


@dataclass(frozen=True)
class Options:
    seed: int
    info_keys: InfoKeys
    fallback_action: Any


def failure(env: int | str, when: str, error: Exception) -> RollickError:
    """The public error for something that went wrong in an environment."""
    if isinstance(error, ConfigError):
        return error
    if isinstance(error, BadValueError):
        return EnvError(f"Environment {env}, {when}: {error}.".replace("....", "..."))
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    own = "".join(traceback.format_exception(type(error), error, frames))
    return EnvError(f"Environment {env} raised {type(error).__name__} {when}:\n\n{own.rstrip()}")


class Driver(ABC):
    """Subclasses reset their environments when they are made, since only then are the masks known.

    Attributes:
        pulse: The index of the environment being called (or IDLE), and a count that rises between two calls
            to the same one. A parent process reads them to tell which environment hung or crashed.
    """

    cast: Cast

    def __init__(self, first: int, options: Options, pulse: memoryview) -> None:
        self.first, self.options, self.pulse = first, options, pulse
        self.recorders: list[Recorder] = []
        self.episodes: list[tuple[int, Episode]] = []  # each with the step of this run that ended it
        self.steps = 0
        self.cancelled = False
        self.quota: list[float] = []  # the episode ends that each environment still owes
        self.tick = 0

    def attach(self, tables: Sequence[Table]) -> None:
        self.recorders = [Recorder(t, self.options.info_keys, self.options.fallback_action) for t in tables]

    def run(self, act: Act, steps: float, quota: Sequence[float] | None) -> None:
        """Step each environment `steps` times, or until it has met its `quota` of episode ends."""
        self.quota = [math.inf] * self.cast.n_envs if quota is None else list(quota)
        self.tick = 0
        while self.tick < steps and max(self.quota) > 0 and not self.cancelled:
            room = math.inf
            for recorder in self.recorders:
                if recorder.table.room() == 0:
                    recorder.table.resize(2 * recorder.table.capacity + 14)
                room = min(room, recorder.table.room())
            self._play(act, int(min(room, steps - self.tick)))

    def log(self, recorder: Recorder, row: int, env: int, agent: Hashable, info: Any, monitored: bool) -> None:
        """Finish the episode whose last observation is in `row`."""
        recorder.keep_final(row)
        episode = recorder.episode(row, self.first + env, agent, info, monitored)
        if episode is not None:
            self.episodes.append((self.tick, episode))

    @abstractmethod
    def begin(self) -> None:
        """Write the observations of the first reset."""

    @abstractmethod
    def reset(self) -> None:
        """Give up the running episodes, and start fresh ones."""

    @abstractmethod
    def _play(self, act: Act, steps: int) -> None:
        """Take up to `steps` steps, for which the tables have room. Keep `tick`, `steps` and cursors true."""
