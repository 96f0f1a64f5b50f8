"""What goes into one update of a model, and what comes out."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from rollick.experience.table import Table
from rollick.sampling.bounds import Bound
from rollick.spaces.tree import Array

T = TypeVar("T")
Stepwise: TypeAlias = Generator[None, None, T]
"""Work that pauses before each minibatch on the torch engine, so that Lightning can take those one at a time."""


def completed(work: Stepwise[T]) -> T:
    """Do all of `work` without pausing, and return its result."""
    while True:
        try:
            next(work)
        except StopIteration as end:
            result: T = end.value
            return result


@dataclass(slots=True)
class NewRows:
    """One model's part of a rollout.

    Attributes:
        table: The table that holds the model's rows.
        streams: The streams of that table in which the model may have rows.
        player: The model's number as a player in a game. None where all rows are the model's.
        steps, episodes, n_envs: The environment steps, finished episodes and environments of the whole rollout.
        bound: The bound that the training loop collected with. None for a rollout that the user collected.
        seen: In an asynchronous run, each stream's cursor up to which an earlier update has had its rows.
    """

    table: Table
    streams: Array
    player: int | None
    steps: int
    episodes: int
    n_envs: int
    bound: Bound | None
    seen: Array | None


@dataclass(slots=True)
class Update:
    """What a model did with one rollout.

    Attributes:
        gradient_steps: The minibatch updates that it made.
        metrics: Their statistics, under SB3's names such as `"train/loss"`.
    """

    gradient_steps: int
    metrics: dict[str, float]
