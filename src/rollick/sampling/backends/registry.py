"""Carrying the parent's environment registrations to a worker."""

import copy
import importlib
import pickle
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import cloudpickle
from gymnasium.envs import registration


@dataclass(frozen=True)
class _Deferred:
    """An entry point that is unpickled when it is used, so that unused ones import nothing."""

    pickled: bytes | None
    problem: str = ""

    def __call__(self, **kwargs: Any) -> Any:
        if self.pickled is None:
            raise pickle.PicklingError(f"its registration can't be sent to a worker process: {self.problem}")
        entry_point, defaults = pickle.loads(self.pickled)
        return entry_point(**(defaults | kwargs))


def export() -> bytes:
    zoo = sys.modules.get("pettingzoo")
    games = {kind: getattr(zoo, f"{kind}_registry", {}) for kind in ("aec", "parallel")}
    own = [
        (kind, spec.id, *_portable(spec.entry_point, spec.kwargs), spec.max_cycles)
        for kind, registry in games.items()
        for spec in registry.values()
        if not str(spec.entry_point).startswith("pettingzoo.")
    ]
    specs = list(map(copy.copy, registration.registry.values()))
    for spec in specs:
        spec.vector_entry_point = spec.vector_entry_point if isinstance(spec.vector_entry_point, str) else None
        spec.entry_point, spec.kwargs = _portable(spec.entry_point, spec.kwargs)
    return cloudpickle.dumps((specs, own))  # type: ignore[no-any-return]


def _portable(entry_point: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    plain = all(isinstance(value, str | int | float | tuple | None) for value in kwargs.values())
    in_main = isinstance(entry_point, str) and entry_point.startswith("__main__:")
    if plain and isinstance(entry_point, str | None) and not in_main:
        return entry_point, kwargs
    try:
        entry_point = getattr(sys.modules["__main__"], entry_point.partition(":")[2]) if in_main else entry_point
        return _Deferred(cloudpickle.dumps((_Named(entry_point), kwargs))), {}
    except Exception as error:  # reported by the worker, if it needs this environment
        return _Deferred(None, repr(error)), {}


@dataclass
class _Named:
    entry_point: Any

    def __call__(self, **kwargs: Any) -> Any:
        create = self.entry_point
        return (registration.load_env_creator(create) if isinstance(create, str) else create)(**kwargs)


def install(exported: bytes) -> None:
    specs, games = pickle.loads(exported)
    registration.registry.update({spec.id: spec for spec in specs})
    # Importing an environment's module registers it once more.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    for kind, name, entry_point, kwargs, max_cycles in games:
        importlib.import_module("pettingzoo").register(kind, name, entry_point, max_cycles=max_cycles, kwargs=kwargs)
