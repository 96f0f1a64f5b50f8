"""Carrying the parent's Gymnasium and PettingZoo registrations to a worker in another process."""

import copy
import importlib
import pickle
import sys
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium.envs import registration

from rollick.envs.code_pickling import pickle_with_source
from rollick.envs.global_random import pickle_without_generators


@dataclass
class _EntryPoint:
    """A callable for an entry point that may be a "module:name" string."""

    entry_point: Any

    def __call__(self, **kwargs: Any) -> Any:
        create = self.entry_point
        if isinstance(create, str):
            create = registration.load_env_creator(create)
        return create(**kwargs)


@dataclass(frozen=True)
class _DeferredEntryPoint:
    """An entry point that is unpickled when it is used, so that unused ones import nothing.

    If it couldn't be pickled, `problem` says why.
    """

    pickled: bytes | None
    problem: str = ""

    def __call__(self, **kwargs: Any) -> Any:
        if self.pickled is None:
            raise pickle.PicklingError(f"its registration can't be sent to a worker process: {self.problem}")
        entry_point, defaults = pickle.loads(self.pickled)
        return entry_point(**(defaults | kwargs))


class _GameRegistration(NamedTuple):
    """The arguments of `pettingzoo.register`."""

    kind: str  # "aec" or "parallel"
    id: str
    entry_point: Any
    kwargs: dict[str, Any]
    max_cycles: int | None


def export() -> bytes:
    """This process's registrations, pickled for `install`."""
    return pickle_with_source((_gymnasium_specs(), _own_games()))


def install(exported: bytes) -> None:
    """Register in this process what `export` found in another."""
    specs, games = pickle.loads(exported)
    registration.registry.update({spec.id: spec for spec in specs})
    # Importing an environment's module registers it once more.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    for game in games:
        pettingzoo = importlib.import_module("pettingzoo")
        pettingzoo.register(game.kind, game.id, game.entry_point, max_cycles=game.max_cycles, kwargs=game.kwargs)


def _gymnasium_specs() -> list[registration.EnvSpec]:
    specs = [copy.copy(spec) for spec in registration.registry.values()]
    for spec in specs:
        if not isinstance(spec.vector_entry_point, str):
            spec.vector_entry_point = None
        spec.entry_point, spec.kwargs = _portable(spec.entry_point, spec.kwargs)
    return specs


def _own_games() -> list[_GameRegistration]:
    """The registered games that don't come with PettingZoo."""
    pettingzoo = sys.modules.get("pettingzoo")
    games = []
    for kind in ("aec", "parallel"):
        for spec in getattr(pettingzoo, f"{kind}_registry", {}).values():
            if not str(spec.entry_point).startswith("pettingzoo."):
                entry_point, kwargs = _portable(spec.entry_point, spec.kwargs)
                games.append(_GameRegistration(kind, spec.id, entry_point, kwargs, spec.max_cycles))
    return games


def _portable(entry_point: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """An entry point and its arguments, in a form that can always be pickled and that imports nothing when loaded."""
    has_plain_kwargs = all(isinstance(value, str | int | float | tuple | None) for value in kwargs.values())
    in_main = isinstance(entry_point, str) and entry_point.startswith("__main__:")
    if has_plain_kwargs and isinstance(entry_point, str | None) and not in_main:
        return entry_point, kwargs
    try:
        if in_main:  # a worker never imports the user's script
            entry_point = getattr(sys.modules["__main__"], entry_point.removeprefix("__main__:"))
        return _DeferredEntryPoint(pickle_without_generators((_EntryPoint(entry_point), kwargs))), {}
    except Exception as error:  # reported by the worker, if it needs this environment
        return _DeferredEntryPoint(None, repr(error)), {}
