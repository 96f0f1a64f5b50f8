"""What an SB3 callback finds in `self.locals`, and what becomes of its edits there."""

import warnings
from typing import Any

import numpy as np
import torch

from rollick.errors import RollickError

_MAY_BE_ABSENT = (
    "rollout_buffer", "obs_tensor", "buffer_actions", "n_rollout_steps", "num_collected_steps",
    "num_collected_episodes", "infos", "values", "log_probs",
)  # fmt: skip
"""The names in SB3's `locals` at a step that Rollick gives in some runs only, or never."""
_READ_FROM_INFO = ("TimeLimit.truncated", "terminal_observation", "episode", "is_success")
"""The keys of an info that SB3 reads after its callbacks."""


class CallbackLocals(dict[str, Any]):
    """The `self.locals` of an SB3 callback.

    A name that SB3 has and Rollick lacks is an error even for `get`, or the callback would carry on without the value.

    Attributes:
        has_stepped: Whether a step has been taken. Before that, SB3 lacks those names too.
    """

    has_stepped = False

    def __missing__(self, name: str) -> Any:
        raise _MissingLocalError(
            f"self.locals has no {name!r} here, only {sorted(self)}. 'infos' needs Gymnasium environments or a VecEnv, "
            "and the inline or thread backend. For all else, a rollick.Callback is given the whole rollout."
        )

    def get(self, name: str, default: Any = None) -> Any:
        """The value of `name`, or `default` if SB3 would have no such name either."""
        if name in self or (self.has_stepped and name in _MAY_BE_ABSENT):
            return self[name]
        return default


class _MissingLocalError(RollickError, KeyError):
    __str__ = RollickError.__str__  # a KeyError would put the message in quotes


class EditWatch:
    """Finds a callback's edits to its `locals`, and warns once for each name whose edit has no effect."""

    def __init__(self, watched: CallbackLocals) -> None:
        self._locals = watched
        self._given: dict[str, tuple[object, object]] = {}  # each value, with its contents at the time
        self._warned: set[str] = set()
        self.note(watched)

    def note(self, values: dict[str, Any]) -> None:
        """Remember values that the callback is about to be given."""
        for name, value in values.items():
            self._given[name] = value, _contents(name, value)

    def take_edit(self, name: str) -> bool:
        """Whether the value that was given as `name` has been edited in place. That edit then draws no warning."""
        value, before = self._given[name]
        now = _contents(name, value)
        self._given[name] = value, now
        return now != before

    def warn_of_edits(self) -> None:
        """Warn of each value that has been replaced, or edited in place."""
        for name, (value, before) in self._given.items():
            if name in self._warned:
                continue
            if dict.get(self._locals, name) is not value or _contents(name, value) != before:
                self._warned.add(name)
                warnings.warn(
                    f"A callback changed self.locals[{name!r}], which has no effect on training. Only 'rewards' "
                    "counts, if _on_step edits it in place, and off-policy not under a VecNormalize. Wrap the "
                    "environment, or edit the rollout in a rollick.Callback's on_rollout_end.",
                    stacklevel=2,
                )


def _contents(name: str, value: object) -> object:
    """Something that compares equal for as long as an edit in place hasn't changed what SB3 would train on."""
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, torch.Tensor):
        return value.numpy().tobytes()
    if name == "infos" and isinstance(value, list | tuple):
        return [id(info.get(key)) for info in value for key in _READ_FROM_INFO]
    if name in ("new_obs", "actions", "clipped_actions") and isinstance(value, dict | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [_contents(name, part) for part in parts]
    return None
