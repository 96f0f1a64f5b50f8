"""An environment that text describes: an id, its arguments and its wrappers."""

import contextlib
import importlib
import importlib.util
import inspect
import re
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium

from rollick import checks
from rollick.envs import source
from rollick.errors import ConfigError, EnvError, RollickError, suggest
from rollick.experiments.config.values import meaning
from rollick.files.codec import describe

# Packages, and how the ids that they register start. RL Zoo imports these by itself, so its files name no module.
_REGISTRARS = {
    "minigrid": "(MiniGrid|BabyAI)-",
    "pybullet_envs_gymnasium": r"\w+Bullet(Duck)?Env-",
    "gymnasium_robotics": "Fetch[A-Z]",
    "highway_env": "(highway|parking|merge|roundabout)-",
}
KNOWN_PACKAGES = ("ale_py", "gymnasium", "mpe2", "pettingzoo", *_REGISTRARS)
"""The packages that a settings file may have imported, without `--import`."""

ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"


class _Equivalent(NamedTuple):
    """Gymnasium's wrapper for one of RL Zoo's own, and its names for the Zoo's arguments where they differ."""

    name: str
    argument_names: dict[str, str]


_EQUIVALENTS = {
    "rl_zoo3.wrappers.FrameSkip": _Equivalent("gymnasium.wrappers.RepeatAction", {"skip": "num_repeats"}),
    "rl_zoo3.wrappers.YAMLCompatResizeObservation": _Equivalent("gymnasium.wrappers.ResizeObservation", {}),
}
_REMEDIES = {"rl_zoo3.wrappers.HistoryWrapper": "Use frame_stack, and a view of past actions."}
_WRAPPER_SUBMODULE = re.compile(r"^gymnasium\.wrappers\.(?!vector\.)\w+\.")

Wrapper = tuple[str, dict[str, Any]]
"""The full name of a wrapper's class, and its arguments."""


@dataclass(frozen=True)
class EnvPlan:
    """An environment's description, which makes an instance when it is called.

    Attributes:
        id: A Gymnasium or PettingZoo id.
        kwargs: The environment's arguments.
        wrappers: Gymnasium wrappers, the innermost first.
        imports: Modules to import first, in whichever process makes the instance.
        maker: A class or a factory of the user's that makes the instance. `id` is then only a name for it.
    """

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[Wrapper, ...] = ()
    imports: tuple[str, ...] = ()
    maker: Callable[..., Any] | None = None

    @classmethod
    def of(cls, env: object) -> "EnvPlan":
        """The plan for an id, a class or a factory. One instance of those two is made, to find its name."""
        if isinstance(env, str):
            import_all(registrars(env))
            source.IdFactory.find(env)
            return cls(env, imports=tuple(registrars(env)))
        if source.is_env(env) or not callable(env):
            raise checks.refuse("env", env, "an id, a class or a factory, since each run makes its own instances")
        instance = cls(describe(env), maker=env).build()
        if not source.is_env(instance):
            raise ConfigError(f"The factory {describe(env)} returned {instance!r:.80}, which is no environment.")
        with contextlib.closing(instance):
            *_, innermost = source.layers(instance)
            name = getattr(getattr(innermost, "spec", None), "id", None) or type(innermost).__name__
        return cls(name, maker=env)

    def __call__(self, **kwargs: object) -> Any:
        """A new, wrapped instance. `kwargs` outrank the plan's own."""
        for module in self.imports:
            importlib.import_module(module)
        make = self.maker or source.IdFactory.find(self.id)
        env = make(**(self.kwargs | kwargs))
        for name, arguments in self.wrappers:
            env = _wrapper_class(name)(env, **arguments)
        return env

    @property
    def given(self) -> Callable[..., Any] | str:
        """The `env` argument for a model: the id or the maker where that says it all, and otherwise this plan."""
        if self.kwargs or self.wrappers:
            return self
        return self.maker or self.id

    @property
    def is_atari(self) -> bool:
        """Whether this is an Atari game that is made by its id."""
        return self.maker is None and source.is_atari(self.id)

    def build(self, **kwargs: object) -> Any:
        """A new instance. What the environment raises becomes an `EnvError`, as it does in a sampler."""
        try:
            return self(**kwargs)
        except RollickError:
            raise
        except Exception as error:
            raise EnvError(f"{self.id} raised while being built:\n\n{traceback.format_exc()}") from error


def registrars(env_id: str) -> list[str]:
    """The installed packages that have to be imported for the id to be known."""
    return [name for name, ids in _REGISTRARS.items() if re.match(ids, env_id) and importlib.util.find_spec(name)]


def import_all(modules: Collection[str]) -> None:
    """Import the modules, or raise a `ConfigError` that names the one that failed."""
    for module in modules:
        try:
            importlib.import_module(module)
        except (ImportError, ValueError, TypeError) as error:
            raise ConfigError(f"The module {module!r} can't be imported: {error}") from None


def import_options(env: EnvPlan) -> list[str]:
    """The `--import` options that a command needs, to take this environment from a settings file."""
    options = []
    for module in dict.fromkeys([*env.imports, env.id.rpartition(":")[0]]):
        if module and module.partition(".")[0] not in KNOWN_PACKAGES:
            options += ["--import", module]
    return options


def require_allowed(module: str, imports: Collection[str]) -> None:
    """Refuse a module that a file names, unless it lies in a known package or in `imports`. Importing runs code."""
    is_allowed = any(f"{module}.".startswith(f"{package}.") for package in (*KNOWN_PACKAGES, *imports))
    if not is_allowed or "__" in module:  # importing a package's `__main__` would run its program
        raise ConfigError(f"A file alone can't have {module!r} imported. If you trust it, add --import {module}.")


def parse_wrappers(given: object, imports: Collection[str], is_atari: bool) -> tuple[Wrapper, ...]:
    """The checked wrappers of `env_wrapper`: a class's full name, or a list of names and of `{name: arguments}`."""
    if given in (None, "none"):
        return ()
    entries = given if isinstance(given, list) else [given]
    wrappers = []
    for entry in entries:
        name, arguments = _name_and_arguments(entry)
        if name != ATARI_WRAPPER:
            wrappers.append(_checked_wrapper(name, arguments, imports))
        elif arguments or not is_atari:
            raise ConfigError(f"{name} is honoured only for Atari ids and without arguments, as they get it anyway.")
    return tuple(wrappers)


def _name_and_arguments(entry: object) -> Wrapper:
    """One entry of `env_wrapper`, whose arguments may be a mapping or text such as "dict(skip=2)"."""
    if isinstance(entry, str):
        return entry, {}
    if not isinstance(entry, Mapping) or len(entry) != 1:
        raise checks.refuse("env_wrapper", entry, "a class's full name, or one such name with its arguments")
    name, arguments = next(iter(entry.items()))
    if isinstance(arguments, str):
        arguments = meaning(arguments, quoted_too=True)
    return name, checks.mapping(name, arguments)


def _checked_wrapper(name: str, arguments: dict[str, Any], imports: Collection[str]) -> Wrapper:
    """The wrapper under Gymnasium's present names, once it is known to be allowed and to take the arguments."""
    if name in _EQUIVALENTS:
        name, argument_names = _EQUIVALENTS[name]
        arguments = {argument_names.get(key, key): value for key, value in arguments.items()}
    name = _WRAPPER_SUBMODULE.sub("gymnasium.wrappers.", name)  # older files name modules that Gymnasium has moved
    if name in _REMEDIES and "rl_zoo3" not in imports:
        raise ConfigError(f"The wrapper {name} is RL Zoo's own. {_REMEDIES[name]}")
    if "." not in name:
        raise ConfigError(f"The wrapper {name!r} needs its full name, as in 'gymnasium.wrappers.TimeLimit'.")
    require_allowed(name.rpartition(".")[0], imports)
    if isinstance(arguments.get("shape"), list):  # YAML has no tuples, and a shape must be one
        arguments = arguments | {"shape": tuple(arguments["shape"])}
    try:
        inspect.signature(_wrapper_class(name)).bind(None, **arguments)
    except TypeError as error:
        raise ConfigError(f"The arguments of the wrapper {name} don't fit: {error}.") from None
    return name, arguments


def _wrapper_class(name: str) -> type[gymnasium.Wrapper[Any, Any, Any, Any]]:
    """The Gymnasium wrapper with this full name, whose module is imported."""
    module_name, _, class_name = name.rpartition(".")
    import_all([module_name])
    module = importlib.import_module(module_name)
    kind = getattr(module, class_name, None)
    if not (isinstance(kind, type) and issubclass(kind, gymnasium.Wrapper)):
        others = [other for other in dir(module) if other[0].isupper() and other != class_name]
        raise ConfigError(f"{module_name} has no Gymnasium wrapper {class_name!r}. {suggest(class_name, others)}")
    return kind
