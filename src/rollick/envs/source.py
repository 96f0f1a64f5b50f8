"""The `env` argument, in any of its forms, as a list of factories."""

import importlib
import importlib.util
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs import registration

from rollick import checks
from rollick.envs import atari
from rollick.errors import ConfigError, missing_extra, suggest

Factory = Callable[[], Any]
"""A function that returns an environment."""

_PETTINGZOO_FAMILIES = ("atari", "butterfly", "classic", "mpe", "sisl")


def descends_from(value: object, *names: str) -> bool:
    """`isinstance` by class name, so that no optional package has to be imported."""
    return any(base.__name__ in names for base in type(value).__mro__)


def is_batched(env: object) -> bool:
    """Whether `env` is a vector environment of Gymnasium, SB3 or EnvPool."""
    return isinstance(env, gymnasium.vector.VectorEnv) or descends_from(env, "VecEnv", "EnvPoolMixin")


def is_game(env: object) -> bool:
    """Whether `env` is a PettingZoo environment, turn-based or parallel."""
    return descends_from(env, "AECEnv", "ParallelEnv")


def is_env(env: object) -> bool:
    """Whether `env` is an instance of any kind of environment that Rollick can step."""
    return isinstance(env, gymnasium.Env) or is_batched(env) or is_game(env)


def layers(env: Any) -> Iterator[Any]:
    """An environment's wrappers from the outermost in, and then the environment itself. It may be of any kind."""
    while env is not None:
        yield env
        if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
            env = env.env
        elif descends_from(env, "VecEnvWrapper"):
            env = env.venv
        elif descends_from(env, "aec_to_parallel_wrapper", "turn_based_aec_to_parallel_wrapper"):
            env = env.aec_env
        elif getattr(env, "unwrapped", env) is not env:
            env = getattr(env, "env", env.unwrapped)
        else:
            return


@dataclass(frozen=True)
class IdFactory:
    """The factory of a Gymnasium or PettingZoo id."""

    id: str
    is_atari: bool = False
    game: str | None = None  # "aec" or "parallel", for one of PettingZoo's

    @classmethod
    def find(cls, name: str) -> "IdFactory":
        """The factory of an id, which may be written "module:Env-v0". An unknown id is a `ConfigError`."""
        _import_registering_modules(name)
        env_id = name.rpartition(":")[2]
        spec = _gymnasium_spec(env_id)
        if spec is not None:
            return cls(spec.id, is_atari=str(spec.entry_point).startswith("ale_py"))

        games = _pettingzoo_ids(name, env_id)
        # PettingZoo's modules are named "tictactoe_v3", and its ids "classic/tictactoe-v3".
        wanted = re.sub(r"_v(\d+)$", r"-v\1", env_id)
        found = [known for known in games if wanted in (known, known.rpartition("/")[2])]
        if len(found) == 1:
            return cls(found[0], game=games[found[0]])

        hint = suggest(env_id, [*registration.registry, *games])
        if not hint.startswith("Did"):  # no id is near, and there are too many to list
            hint = "gymnasium.pprint_registry() lists those that are."
        raise ConfigError(
            f"No environment {name!r} is registered. {hint} For one that a module registers, write 'module:Env-v0'."
        )

    def __call__(self, **kwargs: Any) -> Any:
        """Make a new environment, with `kwargs` as its arguments."""
        if self.game is not None:
            return importlib.import_module("pettingzoo").make(self.game, self.id, **kwargs)
        if self.is_atari:
            return atari.make(self.id, **kwargs)
        return gymnasium.make(self.id, **kwargs)


def make(env_id: str, /, **kwargs: Any) -> Any:
    """Make the environment of a Gymnasium or PettingZoo id."""
    return IdFactory.find(env_id)(**kwargs)


def is_gymnasiums_own(factory: Factory) -> bool:
    """Whether a factory is known to make one of the environments that come with Gymnasium."""
    spec = registration.registry.get(factory.id) if isinstance(factory, IdFactory) else None
    return spec is not None and str(spec.entry_point).startswith("gymnasium.envs.")


def _import_registering_modules(name: str) -> None:
    """Import the module that `name` has before a colon, and the Atari emulator if the id looks like one of its own."""
    module, _, env_id = name.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ConfigError(f"The module of the environment {name!r} can't be imported: {cause}") from error
    looks_like_atari = env_id.startswith("ALE/") or "NoFrameskip" in env_id
    if looks_like_atari and env_id not in registration.registry:
        if importlib.util.find_spec("ale_py") is None:
            raise missing_extra(f"The environment {name!r}", "atari")
        importlib.import_module("ale_py")


def _gymnasium_spec(env_id: str) -> registration.EnvSpec | None:
    """Gymnasium's entry for an id, or for the latest version of an id that names none."""
    if env_id in registration.registry:
        return registration.registry[env_id]
    versions = [spec for spec in registration.registry.values() if spec.id.rpartition("-v")[0] == env_id]
    return max(versions, key=lambda spec: spec.version or 0, default=None)


def _pettingzoo_ids(name: str, env_id: str) -> dict[str, str]:
    """PettingZoo's ids, each with its interface: the parallel one where it has both."""
    if importlib.util.find_spec("pettingzoo") is None:
        if env_id.partition("/")[0] in _PETTINGZOO_FAMILIES:
            raise missing_extra(f"The environment {name!r}", "pettingzoo")
        return {}
    zoo = importlib.import_module("pettingzoo")
    return dict.fromkeys(zoo.aec_registry, "aec") | dict.fromkeys(zoo.parallel_registry, "parallel")


@dataclass(frozen=True, eq=False)
class InstanceFactory:
    """The factory of an instance that the user built, and that stays theirs to close."""

    env: Any

    def __call__(self) -> Any:
        """The same instance at every call."""
        return self.env


def factories(env: object, n_envs: int | None) -> list[Factory]:
    """One factory per environment. A batched environment has one for all its members.

    Args:
        env: An id, an instance, a function that makes one, or a list of these.
        n_envs: How many environments are wanted. None means as many as `env` holds, or else one.
    """
    n_envs = checks.optional(checks.whole())("n_envs", n_envs)
    if isinstance(env, list | tuple):
        made = [_factory(entry) for entry in env]
        if not made or n_envs not in (None, len(made)):
            raise ConfigError(
                f"The list has {len(made)} environments, but n_envs is {n_envs}. Give one entry per environment."
            )
        instances = [id(factory.env.unwrapped) for factory in made if isinstance(factory, InstanceFactory)]
        if len(set(instances)) < len(instances):
            raise ConfigError("The list holds one environment instance twice. Give separate instances.")
        return made
    if is_env(env):
        size = batch_size(env) if is_batched(env) else 1
        if n_envs not in (None, size):
            raise ConfigError(
                f"n_envs={n_envs}, but the instance given holds {size}, and it can't be copied safely. Give an "
                "id or a function that makes the environment."
            )
        return [InstanceFactory(env)]
    return [_factory(env)] * (n_envs or 1)


def fixes_count(env: object) -> bool:
    """Whether `env` itself says how many environments there are."""
    return isinstance(env, list | tuple) or is_env(env)


def is_atari(env: object) -> bool:
    """Whether `env` is made by id as an Atari game, whose frames are then left for a view to stack."""
    first = env[0] if isinstance(env, list | tuple) else env
    return isinstance(first, str) and IdFactory.find(first).is_atari


def batch_size(env: Any) -> int:
    """The number of members of a batched environment."""
    if descends_from(env, "EnvPoolMixin"):
        return len(env)
    return int(env.num_envs)


def _factory(env: object) -> Factory:
    if isinstance(env, str):
        return IdFactory.find(env)
    if is_env(env):
        return InstanceFactory(env)
    if callable(env):
        return env
    raise checks.refuse(
        "env", env, "an id, a Gymnasium, SB3 or PettingZoo environment, a function that makes one, or a list of these"
    )
