"""How state is saved: a saved agent and a checkpoint are lists of parts, and each part stores itself."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol


class Stateful(Protocol):
    """A part of a model or of a run that can be saved."""

    def state_dict(self) -> Any:
        """The part's state, as numbers, text and NumPy arrays in any nesting."""

    def load_state_dict(self, state: Any) -> None:
        """Take back what `state_dict` gave."""


class StateGroup:
    """Several parts as one. Their names are keys in stored files, so a name must never change."""

    def __init__(self, parts: Mapping[str, Stateful]) -> None:
        self._parts = parts

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._parts.items():
            part.load_state_dict(state[name])


class StoredNumber:
    """One numeric attribute of an object as a part. `kind` is `int` or `float`, and converts what a file holds."""

    def __init__(self, owner: object, name: str, kind: Callable[[Any], float]) -> None:
        self._owner = owner
        self._name = name
        self._kind = kind

    def state_dict(self) -> float:
        number: float = getattr(self._owner, self._name)
        return number

    def load_state_dict(self, state: float) -> None:
        setattr(self._owner, self._name, self._kind(state))
