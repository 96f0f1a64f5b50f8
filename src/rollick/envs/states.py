"""An environment's random generators, and the state that it offers through `get_state` and `set_state`."""

import copy
import inspect
import random
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from rollick.errors import ConfigError
from rollick.files.codec import Codec

_WRAPPER_STATE = {
    "TimeLimit": ("_elapsed_steps",),
    "RecordEpisodeStatistics": ("episode_returns", "episode_lengths"),
    "Monitor": ("rewards",),
    **dict.fromkeys(("OrderEnforcing", "PassiveEnvChecker", "ClipAction", "RescaleAction", "FlattenObservation"), ()),
    **dict.fromkeys(("OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "ClipOutOfBoundsWrapper"), ()),
    "TerminateIllegalWrapper": ("_prev_obs", "_prev_info", "_terminated"),
}
"""What the common wrappers remember. An environment's own state would miss what any other wrapper does."""


class Generators:
    """The random generators that an unwrapped environment has as attributes, once it has been reset."""

    def __init__(self, base: Any) -> None:
        self._base = base
        # Gymnasium's own have just the one, and `vars` would slow every later access to their attributes.
        self._names = ["_np_random"] if type(base).__module__.startswith("gymnasium.") else None

    def get(self) -> Mapping[str, Any]:
        states: dict[str, Any] = {}
        for name in self._find():
            generator = getattr(self._base, name, None)
            if isinstance(generator, np.random.Generator):
                states[name] = generator.bit_generator.state
            elif isinstance(generator, np.random.RandomState):
                states[name] = generator.get_state(legacy=False)
            elif type(generator) is random.Random:
                states[name] = generator.getstate()
        return states

    def set(self, states: Mapping[str, Any]) -> None:
        for name in states.keys() & self._find():
            generator = self._base.np_random if name == "_np_random" else getattr(self._base, name)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = states[name]
            else:
                (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(states[name])

    def _find(self) -> list[str]:
        if self._names is None:
            kinds = np.random.Generator | np.random.RandomState | random.Random
            self._names = [name for name, value in vars(self._base).items() if isinstance(value, kinds)]
            self._names += ["_np_random"] * (isinstance(self._base, gymnasium.Env) and "_np_random" not in self._names)
        return self._names


def _keeper(env: Any) -> list[Any]:
    """The layers from the outermost to the one that has both methods; empty if there is none under known wrappers."""
    layers = [env]
    while not all(callable(getattr(type(layers[-1]), name, None)) for name in ("get_state", "set_state")):
        kind = type(layers[-1])
        libraries = ("gymnasium.", "pettingzoo.", "stable_baselines3.")
        if (
            kind.__name__ not in _WRAPPER_STATE
            or not kind.__module__.startswith(libraries)
            or ".vector." in kind.__module__
        ):
            return []
        layers.append(layers[-1].env)
    try:
        inspect.signature(layers[-1].get_state).bind()
        inspect.signature(layers[-1].set_state).bind(None)
    except TypeError:  # the names mean something else there, as MuJoCo's `set_state(qpos, qvel)` does
        return []
    return layers


class OwnState:
    def __init__(self, env: Any) -> None:
        self._layers = _keeper(env)
        self.is_offered = bool(self._layers)

    def get(self) -> Any:
        *wrappers, keeper = self._layers
        kept = [{name: getattr(layer, name) for name in _WRAPPER_STATE[type(layer).__name__]} for layer in wrappers]
        state = copy.deepcopy([keeper.get_state(), kept])
        _flat(state)
        return state

    def set(self, state: Any) -> bool:
        """Whether the environment then gives the same state back."""
        *wrappers, keeper = self._layers
        own, kept = copy.deepcopy(state)
        keeper.set_state(own)
        for layer, values in zip(wrappers, kept, strict=True):
            for name in _WRAPPER_STATE[type(layer).__name__]:
                setattr(layer, name, values[name])
        return same(self.get(), state)


def same(first: Any, second: Any) -> bool:
    return _flat(first) == _flat(second)


def _flat(state: Any) -> tuple[Any, list[bytes]]:
    try:
        return Codec().fingerprint(state)
    except TypeError as error:
        raise ConfigError(f"What the environment's get_state() returns can't be stored: {error}.") from None
