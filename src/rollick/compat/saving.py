"""SB3's further arguments of `save` and `load`, and the warning for a `load` that is called on a model."""

import functools
import importlib.metadata
import platform
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

from rollick import catalogue, checks
from rollick.logging.history import History
from rollick.persistence.agents import Identity
from rollick.training.parts import ModelParts

_ALWAYS_STORED = ("policy", "observation_space", "action_space", "num_timesteps", "num_updates")
"""The attributes that every saved agent holds, beside the settings."""


class ReducedAgent:
    """A model's saved agent without some of its settings, which then have their defaults in the loaded model."""

    def __init__(self, parts: ModelParts, left_out: Collection[str]) -> None:
        self._parts = parts
        self._left_out = left_out
        self.state_dict = parts.state_dict
        self.load_state_dict = parts.load_state_dict
        self.history = History() if "history" in left_out else parts.history

    def identity(self) -> Identity:
        """The model's algorithm, policy and spaces, and the remaining settings."""
        identity = self._parts.identity()
        for name in self._left_out:
            identity["settings"].pop(name, None)
        return identity


def settings_to_leave_out(parts: ModelParts, exclude: object, include: object) -> set[str]:
    """The settings that `save` leaves out for these arguments. It warns of each wish that can't be met."""
    included = _names("include", include)
    excluded = _names("exclude", exclude) - included
    fields = parts.settings.fields()
    stored = {*fields, *_ALWAYS_STORED, "history"}
    optional = {name for name, field in fields.items() if field.metadata["live"]} | {
        *parts.settings.placement,
        "history",
    }

    if lacking := sorted(included - stored):
        remedy = " Use save_replay_buffer for the buffer." if "replay_buffer" in lacking else ""
        message = f"A saved agent holds only settings, weights, optimisers and counters, so save leaves out {lacking}."
        warnings.warn(message + remedy, stacklevel=3)
    if needed := sorted((excluded & stored) - optional):
        warnings.warn(f"save keeps {needed} despite exclude, since load makes the model from them.", stacklevel=3)
    return excluded & optional


def _names(argument: str, given: object) -> set[str]:
    if given is None:
        return set()
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise checks.refuse(argument, given, "a list of names")
    return set(names)


def describe_system() -> str:
    """The operating system, and the versions of Python and of the packages that a model depends on."""
    versions = {"OS": platform.platform(), "Python": platform.python_version(), "rollick": catalogue.VERSION}
    versions |= {name: importlib.metadata.version(name) for name in ("torch", "numpy", "numba", "gymnasium")}
    return "\n".join(f"- {name}: {version}" for name, version in versions.items())


class ModelMaker(classmethod):  # type: ignore[type-arg]
    """A class method that makes a new model. Called on a model, it warns that this one stays as it is."""

    def __get__(self, model: object, owner: type | None = None, /) -> Callable[..., Any]:
        make: Callable[..., Any] = super().__get__(model, owner)
        if model is None:
            return make

        @functools.wraps(make)
        def make_with_warning(*args: Any, **kwargs: Any) -> Any:
            name = make.__name__
            warnings.warn(
                f"{name} returns a new model, and leaves the one that it is called on as it is. Write `model = "
                f"{type(model).__name__}.{name}(...)`, or for new weights in this one `model.set_parameters(...)`.",
                stacklevel=2,
            )
            return make(*args, **kwargs)

        return make_with_warning
