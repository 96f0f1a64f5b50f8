"""An environment that text describes: an id, its arguments and its wrappers."""

import importlib
import importlib.util
import inspect
import re
import traceback
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium

from rollick import checks
from rollick.envs import source
from rollick.errors import ConfigError, EnvError, RollickError, suggest
from rollick.experiments.config.values import meaning

_REGISTRARS = {  # which RL Zoo imports by itself, so that its files name their ids without a module
    "minigrid": "(MiniGrid|BabyAI)-",
    "pybullet_envs_gymnasium": r"\w+Bullet(Duck)?Env-",
    "gymnasium_robotics": "Fetch[A-Z]",
    "highway_env": "(highway|parking|merge|roundabout)-",
}
KNOWN_PACKAGES = ("ale_py", "gymnasium", "mpe2", "pettingzoo", *_REGISTRARS)
"""Those that a file may have imported by naming them."""

ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
_EQUIVALENTS = {  # of RL Zoo's own wrappers, with the names of their arguments
    "rl_zoo3.wrappers.FrameSkip": ("gymnasium.wrappers.RepeatAction", {"skip": "num_repeats"}),
    "rl_zoo3.wrappers.YAMLCompatResizeObservation": ("gymnasium.wrappers.ResizeObservation", {}),
}
_REMEDIES = {"rl_zoo3.wrappers.HistoryWrapper": "Use frame_stack, and a view of past actions."}

Wrapper = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class EnvPlan:
    """The factory of a described environment."""

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[Wrapper, ...] = ()
    imports: tuple[str, ...] = ()

    def __call__(self, **kwargs: Any) -> Any:
        for module in self.imports:
            importlib.import_module(module)
        env = source.make(self.id, **(self.kwargs | kwargs))
        for name, arguments in self.wrappers:
            env = _wrapper_class(name)(env, **arguments)
        return env

    @property
    def given(self) -> Any:
        """What a model is handed: the id itself, where that says it all."""
        return self if self.kwargs or self.wrappers else self.id

    def build(self, **kwargs: Any) -> Any:
        """An instance. What the environment raises is an `EnvError`, as it is in a sampler."""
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
    for module in modules:
        try:
            importlib.import_module(module)
        except (ImportError, ValueError, TypeError) as error:
            raise ConfigError(f"The module {module!r} can't be imported: {error}") from None


def require_allowed(module: str, imports: Collection[str]) -> None:
    """Importing runs code, so a file alone can't ask for that."""
    if not any(f"{module}.".startswith(f"{allowed}.") for allowed in (*KNOWN_PACKAGES, *imports)) or "__" in module:
        raise ConfigError(f"A file alone can't have {module!r} imported. If you trust it, add --import {module}.")


def parse_wrappers(given: Any, imports: Collection[str], is_atari: bool) -> tuple[Wrapper, ...]:
    """RL Zoo's `env_wrapper`: a class's full name, or a list of names and of `{name: arguments}`."""
    wrappers = []
    for entry in [] if given in (None, "none") else given if isinstance(given, list) else [given]:
        entry = {entry: {}} if isinstance(entry, str) else entry
        if not isinstance(entry, Mapping) or len(entry) != 1:
            raise checks.refuse("env_wrapper", entry, "a class's full name, or one such name with its arguments")
        ((name, arguments),) = entry.items()
        arguments = meaning(arguments, quoted_too=True) if isinstance(arguments, str) else arguments
        arguments = checks.mapping(name, arguments)
        if name == ATARI_WRAPPER:
            if arguments or not is_atari:
                raise ConfigError(
                    f"{name} is honoured only for Atari ids and without arguments, as they get it anyway."
                )
            continue
        name, renamed = _EQUIVALENTS.get(name, (name, {}))
        name = re.sub(
            r"^gymnasium\.wrappers\.(?!vector\.)\w+\.", "gymnasium.wrappers.", name
        )  # their modules have moved
        if name in _REMEDIES and "rl_zoo3" not in imports:
            raise ConfigError(f"The wrapper {name} is RL Zoo's own. {_REMEDIES[name]}")
        if "." not in name:
            raise ConfigError(f"The wrapper {name!r} needs its full name, as in 'gymnasium.wrappers.TimeLimit'.")
        require_allowed(name.rpartition(".")[0], imports)
        # YAML has no tuples, and a shape must be one.
        arguments = {
            renamed.get(key, key): tuple(value) if key == "shape" and isinstance(value, list) else value
            for key, value in arguments.items()
        }
        try:
            inspect.signature(_wrapper_class(name)).bind(None, **arguments)
        except TypeError as error:
            raise ConfigError(f"The arguments of the wrapper {name} don't fit: {error}.") from None
        wrappers.append((name, arguments))
    return tuple(wrappers)


def _wrapper_class(name: str) -> Any:
    home, _, short = name.rpartition(".")
    import_all([home])
    module = importlib.import_module(home)
    kind = getattr(module, short, None)
    if not (isinstance(kind, type) and issubclass(kind, gymnasium.Wrapper)):
        others = [other for other in dir(module) if other[0].isupper() and other != short]
        raise ConfigError(f"{home} has no Gymnasium wrapper {short!r}. {suggest(short, others)}")
    return kind
