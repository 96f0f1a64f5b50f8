"""Draws from those distributions of `scipy.stats` that shift and scale one draw of NumPy's."""

import importlib
from typing import Any, NamedTuple

import numpy as np

from rollick.envs.translator.library.primitives import evaluated
from rollick.envs.translator.library.random_numpy import GLOBAL_STATE, generator_for
from rollick.envs.translator.library.random_shapes import are_numbers, as_shape
from rollick.envs.translator.library.registry import has_effects, stands_in_for, unsupported

# The parameters of each distribution, in their order.
_CONTINUOUS = {
    **dict.fromkeys(("norm", "uniform", "expon", "laplace", "logistic"), ()),
    **{"gamma": ("a",), "beta": ("a", "b"), "lognorm": ("s",), "triang": ("c",), "t": ("df",), "chi2": ("df",)},
}
_DISCRETE = {
    **{"poisson": ("mu",), "binom": ("n", "p"), "nbinom": ("n", "p"), "geom": ("p",), "bernoulli": ("p",)},
    "randint": ("low", "high"),
}


def _module() -> Any:
    return importlib.import_module("scipy.stats")


@evaluated
def _is_discrete(name: str) -> bool:
    return name in _DISCRETE


@evaluated
def _parameters_of(name: str) -> tuple[str, ...]:
    return (*_DISCRETE[name], "loc") if name in _DISCRETE else (*_CONTINUOUS[name], "loc", "scale")


def _bound(names: tuple[str, ...], arguments: Any, keywords: Any) -> Any:
    """The value of each parameter."""
    if len(arguments) > len(names):
        raise TypeError("a distribution was given too many arguments")
    for name in keywords.keys():  # noqa: SIM118
        if name not in names[len(arguments) :]:
            raise TypeError("a distribution was given an unexpected argument")
    return (*arguments, *tuple(_named(name, keywords) for name in names[len(arguments) :]))


def _named(name: str, keywords: Any) -> Any:
    if name in keywords:
        return keywords[name]
    if name == "loc" or name == "scale":
        return int(name == "scale")
    if name == "size":
        return None
    raise TypeError("a distribution lacks an argument")


def _require(condition: Any) -> None:
    if not np.all(condition):
        raise ValueError("Domain error in arguments.")


@has_effects
def _continuous(name: str, rng: Any, shapes: Any, size: Any) -> Any:
    if name == "triang":
        _require((shapes[0] >= 0) & (shapes[0] <= 1))
        return rng.triangular(0, shapes[0], 1, size)
    for shape in shapes:
        _require(shape > 0)
    if name == "norm":
        return rng.standard_normal(size)
    if name == "lognorm":
        return np.exp(shapes[0] * rng.standard_normal(size))
    return getattr(rng, _method_of(name))(*shapes, size=size)


@has_effects
def _discrete(name: str, rng: Any, shapes: Any, size: Any) -> Any:
    if name == "bernoulli":
        return rng.binomial(1, shapes[0], size)
    if name == "binom":
        _require(shapes[0] == np.floor(shapes[0]))
    if name != "randint":
        return getattr(rng, _method_of(name))(*shapes, size=size)
    low, high = shapes
    if not are_numbers(shapes):
        unsupported("scipy.stats.randint with arrays of bounds", "Use the generator's own `integers`.")
    _require(low == int(low) and high == int(high))
    return rng.randint(low, high, size, np.int64) if rng.is_legacy else rng.integers(low, high, size)


@evaluated
def _method_of(name: str) -> str:
    """NumPy's name for a distribution."""
    continuous = {"expon": "standard_exponential", "gamma": "standard_gamma", "t": "standard_t", "chi2": "chisquare"}
    return (continuous | {"binom": "binomial", "nbinom": "negative_binomial", "geom": "geometric"}).get(name, name)


def _operand(value: Any) -> Any:
    """A parameter as SciPy holds it. It converts Python's numbers to NumPy's, which counts beside a float32."""
    if isinstance(value, (int, float)):
        return np.float64(value) if isinstance(value, float) else np.int64(value)
    return value if isinstance(value, np.generic) else np.asarray(value)


@has_effects
def _draws(name: str, parameters: Any, size: Any, random_state: Any) -> Any:
    values = tuple(_operand(parameter) for parameter in parameters)
    shape = np.broadcast_shapes(*tuple(np.shape(value) for value in values)) if size is None else as_shape(size)
    numpy_size = shape if len(shape) > 0 else None
    rng = generator_for(random_state)
    if _is_discrete(name):
        counts = _discrete(name, rng, values[:-1], numpy_size) + values[-1]
        return int(counts) if numpy_size is None else counts.astype(np.int64)
    loc, scale = values[-2:]
    _require(scale >= 0)
    if np.all(scale == 0):
        return loc * np.ones(shape)
    draws = _continuous(name, rng, values[:-2], numpy_size)
    return (np.float64(draws) if numpy_size is None else draws) * scale + loc


@stands_in_for("scipy.rv_generic")
class Distribution(NamedTuple):
    """A family of distributions, such as `scipy.stats.norm`."""

    name: str

    @classmethod
    def of(cls, original: Any) -> "Distribution":
        name = original.name
        if name not in _CONTINUOUS | _DISCRETE or type(original) is not type(getattr(_module(), name)):
            unsupported(f"the distribution {name} of SciPy", "Draw with a method of self.np_random.")
        if original.random_state is not GLOBAL_STATE:
            unsupported("a distribution that has a generator of its own", "Pass that to `rvs` as random_state.")
        return cls(name)

    def restore(self, original: Any | None) -> Any:
        return getattr(_module(), self.name) if original is None else original

    @has_effects
    def rvs(self, *arguments: Any, random_state: Any = None, **keywords: Any) -> Any:
        values = _bound((*_parameters_of(self.name), "size"), arguments, keywords)
        return _draws(self.name, values[:-1], values[-1], random_state)

    def __call__(self, *arguments: Any, **keywords: Any) -> "Frozen":
        return Frozen(self.name, _bound(_parameters_of(self.name), arguments, keywords))


@stands_in_for("scipy.rv_frozen")
class Frozen(NamedTuple):
    """A distribution with its parameters, such as `scipy.stats.norm(0, 2)`."""

    name: str
    parameters: tuple[Any, ...]

    @classmethod
    def of(cls, original: Any) -> "Frozen":
        return Distribution.of(original.dist)(*original.args, **original.kwds)

    def restore(self, original: Any | None) -> Any:
        return getattr(_module(), self.name)(*self.parameters) if original is None else original

    @has_effects
    def rvs(self, size: Any = None, random_state: Any = None) -> Any:
        return _draws(self.name, self.parameters, size, random_state)
