"""Code of the user's that runs at fixed points of training."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.rollout import Episode, Rollout
from rollick.learning.updates import Update
from rollick.sampling.sampler import Sampler

if TYPE_CHECKING:
    from rollick.algorithms.algorithm import Algorithm


class Callback:
    """Override the events that you need. One that returns False stops training.

    Attributes:
        model: The model whose `learn` is running.
    """

    model: "Algorithm"

    def __init_subclass__(cls) -> None:
        """Refuse a method that looks like a misspelt event, since it would never be called."""
        other_bases = [base for base in cls.__mro__ if not issubclass(base, Callback)]  # they may have events too
        for name, value in vars(cls).items():
            if not callable(value) or any(hasattr(base, name) for base in other_bases):
                continue
            event = _event_meant_by(name, cls)
            if event is not None:
                raise ConfigError(
                    f"{cls.__name__}.{name} is no event, so nothing calls it. Name it {event}, or if it is a helper "
                    "of yours, something that doesn't look like an event."
                )

    def on_training_start(self) -> bool | None:
        """Called when `learn` starts, after any checkpoint has been restored."""
        return None

    def on_rollout_start(self) -> bool | None:
        """Called before each rollout is collected."""
        return None

    def on_step(self, rollout: Rollout) -> bool | None:
        """Called after every step of the environments, with the rollout so far. Overriding this slows collection."""
        return None

    def on_episode_end(self, episode: Episode) -> bool | None:
        """Called for each episode that a rollout finished, in the order of their ends."""
        return None

    def on_rollout_end(self, rollout: Rollout) -> bool | None:
        """Called with each whole rollout. The update that follows sees any edits to it."""
        return None

    def on_update(self, update: Update) -> bool | None:
        """Called after the model has learnt from a rollout."""
        return None

    def on_training_end(self) -> None:
        """Called when `learn` ends without an error."""

    def state_dict(self) -> Mapping[str, Any]:
        """What a checkpoint must keep of this callback: numbers, text and NumPy arrays, in any nesting."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""

    # The rest is internal to the library.

    may_edit_policy = True

    def before_backend_choice(self, sampler: Sampler) -> None:
        """Called with the run's sampler, before "auto" has chosen a backend."""


EVENTS = tuple(name for name in vars(Callback) if name.startswith("on_"))
"""The names of a callback's events."""


def _event_meant_by(name: str, kind: type[Callback]) -> str | None:
    """The event that a method of this name was likely meant to be, if it isn't an event itself."""
    if name in EVENTS:
        return None
    if name in ("_init_callback", "init_callback"):
        return "on_training_start"
    if name.startswith("on_"):
        return difflib.get_close_matches(name, EVENTS, n=1, cutoff=0)[0]
    if name.startswith("_on_"):
        for event in difflib.get_close_matches(name[1:], EVENTS, n=1, cutoff=0.8):
            if getattr(kind, event) is getattr(Callback, event):  # or else it is a helper of that event
                return event
    return None


def listed_callbacks(given: object) -> list[Any]:
    """The `callback` argument of `learn` as a list."""
    if given is None:
        return []
    if isinstance(given, list | tuple):
        return list(given)
    return [given]


def check_callback(given: object) -> Callback:
    """Refuse anything but a `Callback`."""
    if not isinstance(given, Callback):
        wanted = "an instance of a subclass of rollick.Callback or of SB3's BaseCallback, or a list of those"
        raise checks.refuse("callback", given, wanted)
    return given


def listeners(callbacks: Sequence[Callback], event: str) -> list[Callable[..., Any]]:
    """The callbacks' methods that override an event. The loop calls only those."""
    methods = [getattr(callback, event) for callback in callbacks]
    return [method for method in methods if getattr(method, "__func__", None) is not getattr(Callback, event)]
