"""An environment's random generators, and the state that it offers through `get_state` and `set_state`."""

import copy
import inspect
import random
from typing import Any

import gymnasium
import numpy as np

from rollick.envs.journal import RandomState
from rollick.errors import ConfigError
from rollick.files.codec import Codec

_WRAPPER_STATE: dict[str, tuple[str, ...]] = {
    # Gymnasium
    "TimeLimit": ("_elapsed_steps",),
    "RecordEpisodeStatistics": ("episode_returns", "episode_lengths"),
    "OrderEnforcing": (),
    "PassiveEnvChecker": (),
    "ClipAction": (),
    "RescaleAction": (),
    "FlattenObservation": (),
    # Stable-Baselines3
    "Monitor": ("rewards",),
    # PettingZoo
    "TerminateIllegalWrapper": ("_prev_obs", "_prev_info", "_terminated"),
    "OrderEnforcingWrapper": (),
    "AssertOutOfBoundsWrapper": (),
    "ClipOutOfBoundsWrapper": (),
}
"""The attributes that hold each common wrapper's state. An environment's own state would miss any other wrapper's."""
_WRAPPER_PACKAGES = ("gymnasium.", "pettingzoo.", "stable_baselines3.")
_GYMNASIUM_GENERATOR = "_np_random"  # None until its property `np_random` is first used


class Generators:
    """The random generators that an unwrapped environment has as attributes, once it has been reset."""

    def __init__(self, base: Any) -> None:
        self._base = base
        self._names: list[str] | None = None
        # Gymnasium's own have just the one, and `vars` would slow every later access to their attributes.
        if type(base).__module__.startswith("gymnasium."):
            self._names = [_GYMNASIUM_GENERATOR]

    def get(self) -> RandomState:
        """Each generator's state, by the name of its attribute."""
        states: dict[str, Any] = {}
        for name in self._attribute_names():
            generator = getattr(self._base, name, None)
            if isinstance(generator, np.random.Generator):
                states[name] = generator.bit_generator.state
            elif isinstance(generator, np.random.RandomState):
                states[name] = generator.get_state(legacy=False)
            elif type(generator) is random.Random:
                states[name] = generator.getstate()
        return states

    def set(self, states: RandomState) -> None:
        """Put the generators into the states that `get` gave."""
        for name in states.keys() & self._attribute_names():
            generator = self._base.np_random if name == _GYMNASIUM_GENERATOR else getattr(self._base, name)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = states[name]
            elif isinstance(generator, random.Random):
                generator.setstate(states[name])
            else:
                generator.set_state(states[name])

    def _attribute_names(self) -> list[str]:
        """The attributes that hold generators. They are looked for once, at the first call."""
        if self._names is None:
            kinds = np.random.Generator | np.random.RandomState | random.Random
            self._names = [name for name, value in vars(self._base).items() if isinstance(value, kinds)]
            if isinstance(self._base, gymnasium.Env) and _GYMNASIUM_GENERATOR not in self._names:
                self._names.append(_GYMNASIUM_GENERATOR)
        return self._names


def _has_state_methods(layer: object) -> bool:
    return all(callable(getattr(type(layer), name, None)) for name in ("get_state", "set_state"))


def _is_known_wrapper(layer: object) -> bool:
    """Whether `_WRAPPER_STATE` lists all the state of `layer`. Vector wrappers of the same names have other state."""
    kind = type(layer)
    if kind.__name__ not in _WRAPPER_STATE:
        return False
    return kind.__module__.startswith(_WRAPPER_PACKAGES) and ".vector." not in kind.__module__


def _layers_with_state(env: Any) -> list[Any]:
    """The layers from the outermost to the one with `get_state` and `set_state`.

    Empty if there is no such layer under known wrappers alone.
    """
    layers = [env]
    while not _has_state_methods(layers[-1]):
        if not _is_known_wrapper(layers[-1]):
            return []
        layers.append(layers[-1].env)
    try:
        inspect.signature(layers[-1].get_state).bind()
        inspect.signature(layers[-1].set_state).bind(None)
    except TypeError:  # the names mean something else there, as MuJoCo's `set_state(qpos, qvel)` does
        return []
    return layers


class OwnState:
    """The state that an environment offers through `get_state` and `set_state`, with that of the wrappers around it.

    Attributes:
        is_offered: Whether the environment has those methods, under known wrappers alone. `get` and `set` need that.
    """

    def __init__(self, env: Any) -> None:
        self._layers = _layers_with_state(env)
        self.is_offered = bool(self._layers)

    def get(self) -> list[Any]:
        """A copy of the states of the environment and its wrappers. One that can't be stored is a `ConfigError`."""
        *wrappers, inner = self._layers
        wrapper_states = []
        for wrapper in wrappers:
            names = _WRAPPER_STATE[type(wrapper).__name__]
            wrapper_states.append({name: getattr(wrapper, name) for name in names})
        state = copy.deepcopy([inner.get_state(), wrapper_states])
        _fingerprint(state)  # for its error
        return state

    def set(self, state: list[Any]) -> bool:
        """Go back to a state that `get` gave. Returns whether `get` then gives the same state again."""
        *wrappers, inner = self._layers
        inner_state, wrapper_states = copy.deepcopy(state)
        inner.set_state(inner_state)
        for wrapper, values in zip(wrappers, wrapper_states, strict=True):
            for name in _WRAPPER_STATE[type(wrapper).__name__]:
                setattr(wrapper, name, values[name])
        return stored_alike(self.get(), state)


def stored_alike(first: object, second: object) -> bool:
    """Whether two nested values would be stored alike. One that can't be stored is a `ConfigError`."""
    return _fingerprint(first) == _fingerprint(second)


def _fingerprint(state: object) -> tuple[Any, list[bytes]]:
    try:
        return Codec().fingerprint(state)
    except TypeError as error:
        raise ConfigError(f"What the environment's get_state() returns can't be stored: {error}.") from None
