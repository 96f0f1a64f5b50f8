"""How far a collection goes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.rollout import Rollout


@dataclass(frozen=True)
class _Count:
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
    """`n` more steps of every environment."""


@dataclass(frozen=True)
class Episodes(_Count):
    """`n` more episode ends in every environment."""


@dataclass(frozen=True)
class Reset:
    """A hook's answer that gives up the running episodes and starts fresh ones."""


Hook: TypeAlias = Callable[[Rollout], Steps | Episodes | Reset | None]
Bound: TypeAlias = Steps | Episodes | Hook


def check_bound(name: str, value: Any) -> Any:
    if isinstance(value, type) or not (isinstance(value, Steps | Episodes) or callable(value)):
        raise checks.refuse(name, value, "Steps(n), Episodes(n), or a function of the rollout so far")
    return value
