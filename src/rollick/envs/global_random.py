"""A state of `np.random` and of `random` for each environment that draws from them, in place while it is called."""

import io
import random
import threading
import time
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.random import mtrand

from rollick.envs.code_pickling import SourcePickler
from rollick.envs.source import Factory, InstanceFactory, is_gymnasiums_own
from rollick.envs.survey import NUMPY, PYTHON
from rollick.seeding import env_seed

_P = ParamSpec("_P")
_T = TypeVar("_T")

# What a state is for. With its seed, that keeps it apart from every other, and from the environment's own generators.
_FOR_BUILDING = 1
_FOR_PLAYING = 2

_NUMPY_GLOBAL: Any = vars(mtrand)["_rand"]  # the RandomState behind the functions of `np.random`
_GENERATORS = {NUMPY: _NUMPY_GLOBAL, PYTHON: vars(random)["_inst"]}
_SMALL_BITS = np.random.PCG64(0)
_MT_WORDS = 624
_TRIAL_PATIENCE_SECONDS = 2.0
_SILENT_WAIT_SECONDS = 30.0


class _NumpyState:
    """A state of `np.random`: a bit generator, and the second of a pair of normal numbers, if that is left over."""

    def __init__(self) -> None:
        self._bits: Any = np.random.MT19937(0)
        self._spare_normal: float | None = None

    def seed(self, seed: int, purpose: int) -> None:
        np.random.RandomState(self._bits).seed([seed, purpose, 0])
        self._spare_normal = None

    def swap(self) -> None:
        """Change places with the process's state."""
        # Only `get_state` and `set_state` reach the spare number. They also copy the state of `_bit_generator`, which
        # takes ten times as long for the usual one, so a small one stands in.
        outgoing_bits = mtrand.get_bit_generator()
        _NUMPY_GLOBAL._bit_generator = _SMALL_BITS  # noqa: SLF001
        outgoing = _NUMPY_GLOBAL.get_state(legacy=False)
        mtrand.set_bit_generator(self._bits)  # this forgets the spare number
        if self._spare_normal is not None:
            _NUMPY_GLOBAL._bit_generator = _SMALL_BITS  # noqa: SLF001
            _NUMPY_GLOBAL.set_state(outgoing | {"has_gauss": 1, "gauss": self._spare_normal})
            _NUMPY_GLOBAL._bit_generator = self._bits  # noqa: SLF001
        self._bits = outgoing_bits
        self._spare_normal = outgoing["gauss"] if outgoing["has_gauss"] else None

    def get(self) -> Any:
        state = self._bits.state["state"]
        return state["key"].tobytes(), state["pos"], self._spare_normal

    def set(self, state: Any) -> None:
        key, position, self._spare_normal = state
        if not 0 <= position <= _MT_WORDS:  # NumPy would read beyond the key
            raise ValueError(f"the position of np.random's state is {position}")
        self._bits.state = {
            "bit_generator": "MT19937",
            "state": {"key": np.frombuffer(key, np.uint32), "pos": position},
        }


class _PythonState:
    """A state of the module `random`."""

    _state: tuple[Any, ...]

    def seed(self, seed: int, purpose: int) -> None:
        self._state = random.Random(f"{seed} {purpose}").getstate()

    def swap(self) -> None:
        """Change places with the process's state."""
        outgoing = random.getstate()
        random.setstate(self._state)
        self._state = outgoing

    def get(self) -> Any:
        return self._state

    def set(self, state: Any) -> None:
        random.Random(0).setstate(state)  # for its error, which must not come in the middle of a swap
        self._state = state


_STATE_CLASSES: dict[str, type[_NumpyState | _PythonState]] = {NUMPY: _NumpyState, PYTHON: _PythonState}


class _Turns:
    """The right to have states in place. A process has only one of each generator, so its threads take turns.

    Attributes:
        n_forgone: How many calls have gone without their turn.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._began = time.monotonic()
        self.n_forgone = 0

    def take(self, is_needed: bool) -> bool:
        """Wait for a turn. One that isn't needed is forgone behind a long one, which may be waiting for this thread."""
        is_announced = False
        while not self._lock.acquire(timeout=0.05):
            seconds = time.monotonic() - self._began
            if not is_needed and seconds > _TRIAL_PATIENCE_SECONDS:
                self.n_forgone += 1
                return False
            if seconds > _SILENT_WAIT_SECONDS and not is_announced:
                is_announced = True
                warnings.warn(
                    "Environments that draw from np.random or random take turns on threads, and one has had its turn "
                    f"for {seconds:.0f} s. If they wait for each other, use backend='process', or self.np_random.",
                    stacklevel=2,
                )
        self._began = time.monotonic()
        return True

    def end(self) -> None:
        self._lock.release()


_TURNS = _Turns()


class GlobalRandom:
    """One environment's own states of the global generators.

    It has those that its code mentions. It may also draw through another library, so until the end of its first step
    it is on trial: it gets both, and keeps each that it has touched.

    Attributes:
        used: The names of the generators that it keeps.
        is_active: Whether calls to the environment must go through `call` and `step`.
    """

    def __init__(self, mentioned: Collection[str], on_trial: bool, seed: int, purpose: int = _FOR_PLAYING) -> None:
        self.used = set(mentioned)
        self._purpose = purpose
        self._states = {name: kind() for name, kind in _STATE_CLASSES.items() if on_trial or name in mentioned}
        self.is_active = bool(self._states)
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Start the states anew, for a reset with this seed."""
        for state in self._states.values():
            state.seed(seed, self._purpose)

    def get(self) -> dict[str, Any]:
        """The state of each generator that is used, by its name."""
        return {name: state.get() for name, state in self._states.items() if name in self.used}

    def set(self, states: Mapping[str, Any]) -> None:
        """Go back to what `get` gave. Other names are passed over."""
        self.keep(states)
        for name in self.used & states.keys():
            self._states[name].set(states[name])

    def keep(self, names: Collection[str]) -> None:
        """Count those as used that are among `names`, whatever the trial shows."""
        self.used.update(name for name in self._states if name in names)

    def call(self, function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Call a function with the environment's states in place of the process's."""
        if not self.is_active or not _TURNS.take(is_needed=bool(self.used)):
            return function(*args, **kwargs)
        try:
            on_trial = {name: state.get() for name, state in self._states.items() if name not in self.used}
            n_forgone = _TURNS.n_forgone
            self._swap()
            try:
                result = function(*args, **kwargs)
            finally:
                self._swap()
        finally:
            _TURNS.end()
        for name, before in on_trial.items():
            if self._states[name].get() != before:
                self.used.add(name)
                if _TURNS.n_forgone != n_forgone:
                    warnings.warn(
                        f"Slow environments drew from {name} in several threads, so this run can't be repeated. "
                        "Use backend='process', or draw from self.np_random.",
                        stacklevel=2,
                    )
        return result

    def step(self, function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """`call` a function that steps the environment, which ends the trial."""
        result = self.call(function, *args, **kwargs)
        if len(self._states) > len(self.used):
            self._states = {name: state for name, state in self._states.items() if name in self.used}
            self.is_active = bool(self._states)
        return result

    def _swap(self) -> None:
        for state in self._states.values():
            state.swap()


def build(factory: Factory, seed: int, index: int) -> Any:
    """Make environment number `index` of a run. What it draws from the global generators meanwhile follows the seed."""
    if isinstance(factory, InstanceFactory) or is_gymnasiums_own(factory):
        return factory()
    return GlobalRandom((), on_trial=True, seed=env_seed(seed, index), purpose=_FOR_BUILDING).call(factory)


def pickle_without_generators(value: object) -> bytes:
    """Pickle an environment's code so that it draws from the global generators of the process that loads it.

    After `from random import choice`, a pickle would otherwise hold a copy of the generator that `choice` is bound to.
    """
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(SourcePickler):
    def reducer_override(self, value: object) -> Any:
        for name, generator in _GENERATORS.items():
            if value is generator:
                return _generator_called, (name,)
        return super().reducer_override(value)


def _generator_called(name: str) -> object:
    return _GENERATORS[name]
