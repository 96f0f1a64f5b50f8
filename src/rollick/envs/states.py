"""An environment's random generators, its wrappers' state, and what it offers through `get_state` and `set_state`."""

import copy
import inspect
import random
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from rollick.envs.global_random import GlobalRandom
from rollick.envs.journal import RandomState
from rollick.envs.source import layers
from rollick.envs.survey import is_global_generator
from rollick.errors import ConfigError
from rollick.files.codec import Codec

_WRAPPER_STATE: dict[str, tuple[str, ...]] = {
    # Gymnasium
    "TimeLimit": ("_elapsed_steps",),
    "RecordEpisodeStatistics": ("episode_returns", "episode_lengths"),
    "Autoreset": ("autoreset",),
    "StickyAction": ("last_action", "is_sticky_actions", "num_repeats", "repeats_taken"),
    "DelayObservation": ("observation_queue",),
    "TimeAwareObservation": ("timesteps",),
    "FrameStackObservation": ("obs_queue", "padding_value"),
    "MaxAndSkipObservation": ("_obs_buffer",),
    "NormalizeObservation": ("obs_rms",),
    "NormalizeReward": ("return_rms", "discounted_reward"),
    "AtariPreprocessing": ("lives", "game_over", "obs_buffer"),
    **dict.fromkeys(("OrderEnforcing", "PassiveEnvChecker", "ClipReward"), ()),
    **dict.fromkeys(("ClipAction", "RescaleAction", "DiscretizeAction", "RepeatAction"), ()),
    **dict.fromkeys(("FlattenObservation", "FilterObservation", "GrayscaleObservation", "ResizeObservation"), ()),
    **dict.fromkeys(("ReshapeObservation", "RescaleObservation", "DtypeObservation", "DiscretizeObservation"), ()),
    # Stable-Baselines3
    "Monitor": ("rewards",),
    # PettingZoo
    "TerminateIllegalWrapper": ("_prev_obs", "_prev_info", "_terminated"),
    "OrderEnforcingWrapper": (),
    "AssertOutOfBoundsWrapper": (),
    "ClipOutOfBoundsWrapper": (),
}
"""The attributes that hold each common wrapper's state. An environment's own state would miss any other wrapper's."""
_LASTING_STATE: dict[str, tuple[str, ...]] = {
    "NormalizeObservation": ("obs_rms",),
    "NormalizeReward": ("return_rms", "discounted_reward"),
    "MaxAndSkipObservation": ("_obs_buffer",),
    "VecNormalize": ("obs_rms", "ret_rms"),
}
"""The attributes of common wrappers, plain or batched, that a reset leaves as they are."""
_STATISTICS = ("mean", "var", "count")  # of a RunningMeanStd
_WRAPPER_PACKAGES = ("gymnasium.", "pettingzoo.", "stable_baselines3.")
_GYMNASIUM_GENERATOR = "_np_random"  # None until its property `np_random` is first used


class Generators:
    """The generators that an unwrapped environment has as attributes once it has been reset, and its global ones."""

    def __init__(self, base: Any, global_random: GlobalRandom) -> None:
        self._base = base
        self._global_random = global_random
        self._names: list[str] | None = None
        # Gymnasium's own have just the one, and `vars` would slow every later access to their attributes.
        if type(base).__module__.startswith("gymnasium."):
            self._names = [_GYMNASIUM_GENERATOR]

    def get(self) -> RandomState:
        """Each generator's state, by the name of its attribute."""
        states = self._global_random.get() if self._global_random.used else {}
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
        self._global_random.set(states)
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
            attributes = vars(self._base).items()
            self._names = [
                name for name, held in attributes if isinstance(held, kinds) and not is_global_generator(held)
            ]
            if isinstance(self._base, gymnasium.Env) and _GYMNASIUM_GENERATOR not in self._names:
                self._names.append(_GYMNASIUM_GENERATOR)
        return self._names


def _state_of(wrapper: object, names: Sequence[str]) -> dict[str, Any]:
    """Copies of those of these attributes that a wrapper has, as plain data."""
    return {name: _as_plain(getattr(wrapper, name)) for name in names if hasattr(wrapper, name)}


def _as_plain(value: Any) -> Any:
    if type(value).__name__ == "RunningMeanStd":
        return {name: copy.copy(getattr(value, name)) for name in _STATISTICS}
    if isinstance(value, dict):
        return {key: _as_plain(inner) for key, inner in value.items()}
    return copy.deepcopy(list(value) if isinstance(value, deque) else value)


def _set_state_of(wrapper: object, names: Sequence[str], state: Mapping[str, Any]) -> None:
    """Put back what `_state_of` gave."""
    for name in state.keys() & names:
        setattr(wrapper, name, _like(getattr(wrapper, name, None), copy.deepcopy(state[name])))


def _like(present: Any, plain: Any) -> Any:
    """What `_as_plain` gave, in the form of the `present` value. Statistics change in place: they may be shared."""
    if type(present).__name__ == "RunningMeanStd":
        for name in _STATISTICS:
            setattr(present, name, plain[name])
        return present
    if isinstance(present, dict) and isinstance(plain, dict):
        return {key: _like(present.get(key), inner) for key, inner in plain.items()}
    return deque(plain, present.maxlen) if isinstance(present, deque) else plain


class LastingState:
    """The state of common wrappers that outlasts an episode, such as a normaliser's. Repeating one can't bring it back.

    Attributes:
        wrappers: Those of an environment's wrappers that have such state, each with the names of its attributes.
    """

    def __init__(self, env: object) -> None:
        self.wrappers = [
            (layer, _LASTING_STATE[base.__name__])
            for layer in layers(env)
            for base in type(layer).__mro__
            if base.__name__ in _LASTING_STATE and base.__module__.startswith(_WRAPPER_PACKAGES)
        ]

    def get(self) -> list[dict[str, Any]]:
        """A copy of each wrapper's state."""
        return [_state_of(wrapper, names) for wrapper, names in self.wrappers]

    def set(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Go back to what `get` gave. Nothing is set if that was of other wrappers."""
        if len(states) == len(self.wrappers):
            for (wrapper, names), state in zip(self.wrappers, states, strict=True):
                _set_state_of(wrapper, names, state)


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
    found = [env]
    while not _has_state_methods(found[-1]):
        if not _is_known_wrapper(found[-1]):
            return []
        found.append(found[-1].env)
    try:
        inspect.signature(found[-1].get_state).bind()
        inspect.signature(found[-1].set_state).bind(None)
    except TypeError:  # the names mean something else there, as MuJoCo's `set_state(qpos, qvel)` does
        return []
    return found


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
        wrapper_states = [_state_of(wrapper, _WRAPPER_STATE[type(wrapper).__name__]) for wrapper in wrappers]
        state = [copy.deepcopy(inner.get_state()), wrapper_states]
        _fingerprint(state)  # for its error
        return state

    def set(self, state: list[Any]) -> bool:
        """Go back to a state that `get` gave. Returns whether `get` then gives the same state again."""
        *wrappers, inner = self._layers
        inner_state, wrapper_states = state
        inner.set_state(copy.deepcopy(inner_state))
        for wrapper, values in zip(wrappers, wrapper_states, strict=True):
            _set_state_of(wrapper, _WRAPPER_STATE[type(wrapper).__name__], values)
        return stored_alike(self.get(), state)


def stored_alike(first: object, second: object) -> bool:
    """Whether two nested values would be stored alike. One that can't be stored is a `ConfigError`."""
    return _fingerprint(first) == _fingerprint(second)


def _fingerprint(state: object) -> tuple[Any, list[bytes]]:
    try:
        return Codec().fingerprint(state)
    except TypeError as error:
        raise ConfigError(f"What the environment's get_state() returns can't be stored: {error}.") from None
