"""Carrying the parent's environment registrations to a worker."""

import copy
import pickle
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import cloudpickle
from gymnasium.envs import registration


@dataclass
class _Deferred:
    """An entry point that is unpickled when it is used, so that unused ones import nothing."""

    pickled: bytes | None
    problem: str = ""

    def __call__(self, **kwargs: Any) -> Any:
        if self.pickled is None:
            raise pickle.PicklingError(f"its registration can't be sent to a worker process: {self.problem}")
        entry_point, defaults = pickle.loads(self.pickled)
        return entry_point(**(defaults | kwargs))


def export() -> list[registration.EnvSpec]:
    specs = []
    for spec in map(copy.copy, registration.registry.values()):
        entry_point: Any = spec.entry_point
        spec.vector_entry_point = spec.vector_entry_point if isinstance(spec.vector_entry_point, str) else None
        plain = all(isinstance(value, str | int | float | tuple | None) for value in spec.kwargs.values())
        if not (plain and isinstance(entry_point, str | None) and not str(entry_point).startswith("__main__:")):
            try:
                if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
                    entry_point = getattr(sys.modules["__main__"], entry_point.partition(":")[2])
                spec.entry_point = _Deferred(cloudpickle.dumps((_Named(entry_point), spec.kwargs)))
            except Exception as error:  # reported by the worker, if it needs this environment
                spec.entry_point = _Deferred(None, repr(error))
            spec.kwargs = {}
        specs.append(spec)
    return specs


@dataclass
class _Named:
    entry_point: Any

    def __call__(self, **kwargs: Any) -> Any:
        create = self.entry_point
        return (registration.load_env_creator(create) if isinstance(create, str) else create)(**kwargs)


def install(specs: list[registration.EnvSpec]) -> None:
    registration.registry.update({spec.id: spec for spec in specs})
    # Importing an environment's module registers it once more.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
