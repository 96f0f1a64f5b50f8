"""What is compared: an algorithm's name, a settings file, a class, a dict of settings, or a factory of models."""

import collections
import dataclasses
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from rollick import catalogue, checks
from rollick.errors import ConfigError, suggest
from rollick.experiments import runs
from rollick.experiments.config.envs import EnvPlan
from rollick.experiments.config.given import GivenValue
from rollick.experiments.config.plan import DEFAULT_STEPS, Plan, algorithm_name, resolve
from rollick.experiments.lineup import Learners
from rollick.files.codec import describe
from rollick.training.model import Model

T = TypeVar("T")
Options = Sequence[tuple[str, object]]
"""Names and values of settings, as `resolve` takes them."""

_FILE_SUFFIXES = (".yaml", ".yml", ".json", ".toml")


class Entrant(Protocol):
    """A way to train, for any seed."""

    @property
    def env(self) -> EnvPlan:
        """What it trains on."""

    @property
    def steps(self) -> int:
        """How long it trains."""

    @property
    def origin(self) -> str:
        """A few words on where its settings come from."""

    def plan_for(self, seed: int) -> Plan:
        """All that decides its run with this seed."""

    def make(self, seed: int) -> tuple[Plan, Learners]:
        """The plan and the models of its run with this seed."""


@dataclass(frozen=True)
class PlannedEntrant:
    """An entrant whose settings come from text: options, a preset or a file."""

    plan: Plan

    @property
    def env(self) -> EnvPlan:
        return self.plan.env

    @property
    def steps(self) -> int:
        return self.plan.total_timesteps

    @property
    def origin(self) -> str:
        return self.plan.origin

    def plan_for(self, seed: int) -> Plan:
        return dataclasses.replace(self.plan, settings=self.plan.settings | {"seed": seed})

    def make(self, seed: int) -> tuple[Plan, Learners]:
        plan = self.plan_for(seed)
        return plan, Learners.of(plan)


@dataclass(frozen=True)
class FactoryEntrant:
    """An entrant whose models come from `factory(env=..., seed=...)`. Only a model shows what its settings are."""

    factory: Callable[..., Any]
    env: EnvPlan
    steps: int
    origin: str

    def plan_for(self, seed: int) -> Plan:
        plan, learners = self.make(seed)
        learners.lead.close()
        return plan

    def make(self, seed: int) -> tuple[Plan, Learners]:
        model = self.factory(env=self.env.given, seed=seed)
        if not isinstance(model, Model):
            raise ConfigError(f"The factory must return a model of Rollick's, and it returned {model!r:.80}.")
        if model.seed != seed:
            model.close()
            raise ConfigError(f"The factory was given seed={seed}, and its model has seed={model.seed}. Pass it on.")
        policy = model.parts.kind.policy
        plan = Plan(
            env=self.env,
            algorithm=type(model),
            policy=policy if isinstance(policy, str) else describe(policy),
            total_timesteps=self.steps,
            settings=model.parts.settings.as_dict(),
            preset=None,
            origin=self.origin,
        )
        return plan, Learners(model, further={}, players=None)


def planned(plan: Plan) -> PlannedEntrant:
    """The entrant of a plan, whose saved players are found now."""
    return PlannedEntrant(dataclasses.replace(plan, players=runs.located(plan.players)))


def from_text(
    given: str | os.PathLike[str],
    options: Options,
    imports: Sequence[str] = (),
    entry: str | None = None,
    own_env: EnvPlan | None = None,
) -> PlannedEntrant:
    """The entrant that `rollick train` would make of an algorithm's name or a settings file, with these options."""
    path = as_file(given)
    if path is None:
        plan = resolve([("algo", given), *options], imports=imports, own_env=own_env)
    else:
        plan = resolve(options, path, entry, imports, own_env=own_env)
    if plan.settings["seed"] is not None:
        warnings.warn(f"The seed in {given} isn't used, since all entrants train on the same seeds.", stacklevel=2)
    return planned(plan)


def from_python(given: object, env: EnvPlan, steps: int | None, shared: Mapping[str, Any]) -> Entrant:
    """The entrant for one of `compare`'s `entrants`. The `shared` settings are for all of them."""
    if isinstance(given, str | os.PathLike):
        options: dict[str, object] = dict(shared)
        if steps is not None:
            options["steps"] = steps
        if env.maker is not None:
            return from_text(given, list(options.items()), own_env=env)
        return from_text(given, [("env", env.id), *options.items()])

    settings = dict(shared)
    if settings.pop("preset", None):
        raise ConfigError("A preset is only for an entrant that is an algorithm's name or a file.")
    if isinstance(given, Mapping):
        settings |= checks.mapping("entrant", given)
        steps = checks.optional(checks.whole())("steps", settings.pop("steps", steps))
        given = _algorithm(settings.pop("algo", "PPO"))
    if "seed" in settings:
        raise ConfigError("An entrant can't have a seed, since all train on the same seeds. Give those as seeds=.")
    env = dataclasses.replace(env, kwargs=checks.mapping("env_kwargs", settings.pop("env_kwargs", None)))
    if isinstance(given, Model) or not callable(given):
        wanted = "an algorithm's name or class, a settings file, a dict of settings, or a function of env and seed"
        raise checks.refuse("entrant", given, wanted)

    factory = functools.partial(given, **settings)
    if isinstance(given, type) and issubclass(given, Model):
        factory(env=None, seed=0)  # a model without an environment checks its settings
        origin = f"the defaults of {given.__name__}" + (f", except {', '.join(settings)}" if settings else "")
        return FactoryEntrant(factory, env, steps or DEFAULT_STEPS, origin)
    try:
        inspect.signature(given).bind(env=None, seed=0, **settings)
    except TypeError as error:
        keywords = ", ".join(["env", "seed", *settings])
        raise ConfigError(f"The entrant {describe(given)} is called with the keywords {keywords}: {error}.") from None
    return FactoryEntrant(factory, env, steps or DEFAULT_STEPS, origin="a factory")


def named(entrants: Sequence[T]) -> dict[str, T]:
    """The entrants by the names that they have of themselves. A file's is its stem, or else its whole path."""
    names = [_own_name(given) for given in entrants]
    counts = collections.Counter(name.casefold() for name in names)
    by_name: dict[str, T] = {}
    for name, given in zip(names, entrants, strict=True):
        if counts[name.casefold()] > 1 and isinstance(given, str | os.PathLike) and as_file(given):
            name = str(given)
        if name.casefold() in map(str.casefold, by_name):
            raise ConfigError(f"Two entrants are called {name!r}. Leave one out, or in Python name them in a dict.")
        by_name[name] = given
    return by_name


def _own_name(given: object) -> str:
    if isinstance(given, str | os.PathLike):
        path = as_file(given)
        return _algorithm(given).__name__ if path is None else path.stem
    if isinstance(given, Mapping):
        return _algorithm(given.get("algo", "PPO")).__name__
    if isinstance(given, functools.partial):
        return _own_name(given.func)
    return str(getattr(given, "__name__", type(given).__name__))


def as_file(given: str | os.PathLike[str]) -> Path | None:
    """The path of an entrant that is a settings file. None for an algorithm's name."""
    if isinstance(given, str) and given.strip().lower() in map(str.lower, catalogue.ALGORITHMS):
        return None
    path = Path(os.path.expanduser(given))
    if isinstance(given, str) and path.suffix.lower() not in _FILE_SUFFIXES and not path.is_file():
        hint = suggest(given, catalogue.ALGORITHMS)
        raise ConfigError(f"The entrant {given!r} is neither an algorithm nor a settings file. {hint}")
    return path


def _algorithm(given: object) -> type[Model]:
    if isinstance(given, type) and issubclass(given, Model):
        return given
    return algorithm_name(GivenValue("algo", given), None)
