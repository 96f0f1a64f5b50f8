"""Bounds: how far a collection goes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.rollout import Rollout


@dataclass(frozen=True)
class _Count:
    """A bound that is a whole number, 1 or more."""

    n: int

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "n", checks.whole()("n", self.n))
        except ConfigError:
            raise ConfigError(
                f"{type(self).__name__}({self.n!r}) is no bound. Give a whole number, 1 or more."
            ) from None


@dataclass(frozen=True)
class Steps(_Count):
    """The bound of `n` more steps of every environment."""


@dataclass(frozen=True)
class Episodes(_Count):
    """The bound of `n` more episode ends in every environment."""


@dataclass(frozen=True)
class Reset:
    """A hook's answer that gives up the running episodes and starts fresh ones."""


Hook: TypeAlias = Callable[[Rollout], Steps | Episodes | Reset | None]
"""A function that is shown the rollout so far, and answers with how to go on. None ends the collection."""
Bound: TypeAlias = Steps | Episodes | Hook


def check_bound(name: str, value: Any) -> Bound:
    """Return `value` if it is a bound, and else raise a `ConfigError` for the argument `name`."""
    if isinstance(value, type) or not (isinstance(value, Steps | Episodes) or callable(value)):
        raise checks.refuse(name, value, "Steps(n), Episodes(n), or a function of the rollout so far")
    bound: Bound = value
    return bound
