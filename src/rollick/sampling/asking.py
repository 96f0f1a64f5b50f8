"""Reaching the environments of a sampler from the script: requests, their answers, and the changes that they make."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from rollick.envs.driver import IDLE, PULSE_ENV, Driver, cause_of, env_error
from rollick.envs.requests import EnvRequest, carry_out
from rollick.envs.source import Factory
from rollick.errors import ConfigError

Request: TypeAlias = EnvRequest | Callable[[Any], Any]
"""What is asked of one environment. A function is called with the environment, and no snapshot records its effects."""

_MOST_CHANGES = 10_000


class Reading(functools.partial[Any]):
    """A request's function that changes nothing in the environment. A compiled one then needn't take its state back."""


class UnsendableError(ConfigError):
    """A request or its answer can't travel between this process and a worker's."""


class Answers(NamedTuple):
    """The answers to some requests by the index of their environment, up to the first that failed with `error`."""

    values: dict[int, Any]
    error: Exception | None = None

    @classmethod
    def joined(cls, parts: Iterable["Answers"]) -> "Answers":
        """The answers of several workers as one, with the first of their errors."""
        values: dict[int, Any] = {}
        error = None
        for part in parts:
            values |= part.values
            error = error or part.error
        return cls(values, error)


def answer_all(driver: Driver, requests: Mapping[int, Request]) -> Answers:
    """Carry out requests to a driver's environments, which are given by their index in the sampler."""
    values = {}
    try:
        for env, request in requests.items():
            if isinstance(request, EnvRequest):
                values[env] = driver.answer(env - driver.first, request)
            else:
                values[env] = _call(driver, env, request)
    except Exception as error:  # the environments are still between two steps, so training can go on
        return Answers(values, error)
    return Answers(values)


def _call(driver: Driver, env: int, function: Callable[[Any], Any]) -> Any:
    if isinstance(function, Reading):
        driver.show(env - driver.first)
    else:
        driver.fetch(env - driver.first)
    driver.note_call(env - driver.first)
    try:
        return function(driver.envs[env - driver.first])
    except Exception as error:
        raise env_error(env, "in a call from the script", error) from cause_of(error)
    finally:
        driver.pulse[PULSE_ENV] = IDLE


@dataclass(eq=False)
class ChangedFactory:
    """A factory, with the changes that the script made to its environment. Every later one from it gets them too.

    Attributes:
        changes: Requests of the kinds "set_attr" and "env_method", oldest first.
        is_shortened: Whether there were so many that only the latest of each name were kept.
    """

    factory: Factory
    changes: list[EnvRequest] = field(default_factory=list)
    is_shortened: bool = False

    def add(self, change: EnvRequest) -> None:
        """Note one more change. A value that nothing can have read since it was set is dropped."""
        if change.kind == "set_attr":
            for place in reversed(range(len(self.changes))):
                if self.changes[place].kind != "set_attr":
                    break
                if self.changes[place].name == change.name:
                    del self.changes[place]
                    break
        self.changes.append(change)
        if len(self.changes) > _MOST_CHANGES:
            latest = {(change.kind, change.name): place for place, change in enumerate(self.changes)}
            self.changes = [self.changes[place] for place in sorted(latest.values())]
            self.is_shortened = True

    def to_repeat(self) -> list[EnvRequest]:
        """The changes, with a warning if some are missing."""
        if self.is_shortened:
            warnings.warn(
                f"The environments were changed over {_MOST_CHANGES:,} times, and new ones get only the latest calls "
                "of each method. Set their state again if earlier calls matter.",
                stacklevel=2,
            )
        return list(self.changes)

    def __call__(self) -> Any:
        """Make an environment, and change it. A sampler makes the changes itself, so that snapshots hold them."""
        env = self.factory()
        if any(change.kind == "env_method" for change in self.changes):
            env.reset(seed=0)  # a method may need an episode
        for change in self.to_repeat():
            carry_out(env, change)
        return env
