"""Code of the user's that runs at fixed points of training."""

import difflib
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rollick.errors import ConfigError
from rollick.experience.rollout import Episode, Rollout

if TYPE_CHECKING:
    from rollick.training.model import Model


@dataclass(slots=True)
class Update:
    """What a model did with one rollout.

    Attributes:
        gradient_steps: The minibatch updates that it made.
        metrics: Their statistics, under SB3's names such as `"train/loss"`.
    """

    gradient_steps: int
    metrics: dict[str, float]


T = TypeVar("T")
Stepwise: TypeAlias = Generator[None, None, T]
"""Work that pauses before each minibatch on the torch engine, so that Lightning can take those one at a time."""


def completed(work: Stepwise[T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


class Callback:
    """Override the events that you need. One that returns False stops training.

    Attributes:
        model: The model whose `learn` is running.
    """

    model: "Model"

    def __init_subclass__(cls) -> None:
        """A misspelt event would never be called."""
        events = [name for name in vars(Callback) if name.startswith("on_")]
        others = [base for base in cls.__mro__ if not issubclass(base, Callback)]  # which may have events of their own
        for name, value in vars(cls).items():
            if name in events or not callable(value) or any(hasattr(base, name) for base in others):
                continue
            if name in ("_init_callback", "init_callback"):
                near = ["on_training_start"]
            elif name.startswith("on_"):
                near = difflib.get_close_matches(name, events, n=1, cutoff=0)
            else:  # a private method may be a helper of the event that it is named after
                near = difflib.get_close_matches(name[1:], events, n=1, cutoff=0.8) if name.startswith("_on_") else []
                near = [event for event in near if getattr(cls, event) is getattr(Callback, event)]
            if near:
                raise ConfigError(
                    f"{cls.__name__}.{name} is no event, so nothing calls it. Name it {near[0]}, or if it is a helper "
                    "of yours, something that doesn't look like an event."
                )

    def on_training_start(self) -> bool | None:
        """After any checkpoint has been restored."""
        return None

    def on_rollout_start(self) -> bool | None:
        return None

    def on_step(self, rollout: Rollout) -> bool | None:
        """After every step of the environments, with the rollout so far. Overriding this slows collection."""
        return None

    def on_episode_end(self, episode: Episode) -> bool | None:
        """For each episode that a rollout finished, in the order of their ends."""
        return None

    def on_rollout_end(self, rollout: Rollout) -> bool | None:
        """Before the update, which sees any edits to the rollout."""
        return None

    def on_update(self, update: Update) -> bool | None:
        return None

    def on_training_end(self) -> None:
        """Not after an error."""

    def state_dict(self) -> Mapping[str, Any]:
        """What a checkpoint must keep: numbers, text and NumPy arrays, in any nesting."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""

    def _prepare(self, sampler: Any) -> None:
        """Before the sampler has chosen its backend."""


def listeners(callbacks: list[Callback], event: str) -> list[Callable[..., Any]]:
    """The methods that override an event. The loop calls only those."""
    methods = [getattr(callback, event) for callback in callbacks]
    return [method for method in methods if getattr(method, "__func__", None) is not getattr(Callback, event)]
