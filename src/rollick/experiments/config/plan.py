"""The plan of a run: a preset or a settings file, and then the options of the command line."""

import contextlib
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rollick import catalogue, checks
from rollick.envs import source
from rollick.errors import ConfigError, suggest
from rollick.experiments.config import envs, files, presets, zoo
from rollick.experiments.config.files import Bare, Section
from rollick.experiments.config.values import meaning, spelt, spelt_exactly, torch_class
from rollick.learning.schedules import LinearSchedule
from rollick.networks.names import POLICY_NAMES
from rollick.training.model import Model

DEFAULT_STEPS = 100_000
_OWN = ("env", "algo", "policy", "preset", "total_timesteps", "env_kwargs", "env_wrapper")
_SYNONYMS = {"env_id": "env", "algorithm": "algo"} | dict.fromkeys(("steps", "timesteps", "n_timesteps"), _OWN[4])
_GROUPS = ("policy_kwargs", "env_kwargs", "views")  # whose keys can be given one by one, as `group.key`
_TEXT = ("tensorboard_log",)
_OF_SDE = {("", "sde_sample_freq"), ("policy_kwargs", "log_std_init")}  # in a preset, these go when gSDE does


class GivenValue(NamedTuple):
    """A setting as someone wrote it. `where` is None on the command line."""

    name: str
    value: Any
    where: str | None = None


@dataclass
class Plan:
    """
    Attributes:
        settings: All settings of the algorithm, the defaults too.
        origin: A few words on where they come from.
    """

    env: envs.EnvPlan
    algorithm: type[Model]
    policy: str
    total_timesteps: int
    settings: dict[str, Any]
    preset: str | None
    origin: str

    def as_json(self) -> dict[str, Any]:
        """A flat settings file that gives this plan again."""
        own = {
            "env": self.env.id,
            "algo": self.algorithm.__name__,
            "policy": self.policy,
            "preset": self.preset,
            "total_timesteps": self.total_timesteps,
            "env_kwargs": spelt_exactly(self.env.kwargs),
            "env_wrapper": [{name: spelt_exactly(arguments)} for name, arguments in self.env.wrappers],
        }
        settings = dict(sorted(self.settings.items()))
        if isinstance(settings.get("train_freq"), tuple):
            settings["train_freq"] = list(settings["train_freq"])
        return own | {name: spelt(value) for name, value in settings.items()}


def resolve(
    options: Iterable[tuple[str, Any]],
    config: Path | None = None,
    entry: str | None = None,
    imports: Sequence[str] = (),
    dry_run: bool = False,
) -> Plan:
    """
    Args:
        options: Names and texts from the command line. They outrank the file, as the file does a preset that it names.
        config: A settings file. Presets are then used only on request.
        entry: The entry of a file like RL Zoo's. By default that of the environment.
        imports: Modules to import, which a file may then name.
        dry_run: An environment that has an entry in the file need not be installed.
    """
    envs.import_all(imports)
    typed = _by_name(GivenValue(name, Bare(value) if isinstance(value, str) else value) for name, value in options)
    file = Section() if config is None else files.read(config)
    has_entries = zoo.has_entries(file, entry or (str(typed["env"].value) if "env" in typed else None))
    if entry and not has_entries:
        raise ConfigError(f"--entry {entry} needs a --config file with an entry for each environment.")
    filed = {} if has_entries else _by_name(_listed(file, config))
    env_id, is_atari = _environment(filed | typed, imports, file if dry_run and has_entries else ())
    origin = "the defaults" if config is None else str(config)
    if config is not None and has_entries:
        entry = zoo.choose(file, config, env_id, is_atari, entry)
        filed, origin = _by_name(_listed(file[entry], config)), f"the entry {entry} of {config}"
        if "env" in filed and (other := str(filed["env"].value).strip()) != env_id:
            raise ConfigError(
                f"{filed['env'].where}: the entry names the environment {other!r}, and the run is on {env_id!r}. The "
                "command line names it, so leave env out of the entry."
            )

    algorithm = algorithm_name((filed | typed).get("algo"), config)
    preset = _preset((filed | typed).get("preset"), algorithm, "Atari" if is_atari else env_id, config is None)
    found: dict[str, Any] = {"policy": "CnnPolicy" if is_atari else "MlpPolicy", "total_timesteps": DEFAULT_STEPS}
    if preset is not None:
        found = {"policy": preset.policy, "total_timesteps": preset.total_timesteps, **preset.settings}
        origin = f"the preset {preset.name}" + ("" if config is None else f" and {origin}")
    stated: set[tuple[str, str]] = set()
    for layer in (filed, typed):
        seen: dict[tuple[str, str], GivenValue] = {}
        for given in layer.values():
            for group, part in _parts(given, algorithm):
                with _blaming(part):
                    if (group, part.name) in seen:
                        raise _repeated(part, seen[group, part.name])
                    seen[group, part.name] = part
                    stated.add((group, part.name))
                    if group:
                        found.setdefault(group, {})[part.name] = _member(group, part, algorithm)
                    elif part.name == "env_wrapper":
                        found[part.name] = envs.parse_wrappers(_foreign(part.value), imports, is_atari)
                    elif part.name not in ("env", "algo", "preset", "optimize_memory_usage"):
                        found[part.name] = _setting(part, algorithm)
                    elif part.name == "optimize_memory_usage":  # either way the run is the same, and takes the less
                        checks.flag(part.name, meaning(part.value, quoted_too=True))
    if preset is not None and preset.settings.get("use_sde") and not found["use_sde"]:
        for group, name in _OF_SDE - stated:
            (found.get(group, {}) if group else found).pop(name, None)

    modules = (*imports, *envs.registrars(env_id))
    env = envs.EnvPlan(env_id, found.pop("env_kwargs", {}), found.pop("env_wrapper", ()), modules)
    policy, steps = found.pop("policy"), found.pop("total_timesteps")
    if is_atari and found.get("frame_stack") is None:
        found["frame_stack"] = 4
    try:
        settings = algorithm(policy, None, **found)._settings.as_dict() | {"seed": found.get("seed")}
    except ConfigError as error:
        if preset is None and config is None:
            raise
        off = "" if preset is None else " --no-preset turns it off."
        raise ConfigError(f"{error} The settings are from {origin}.{off}") from None
    return Plan(env, algorithm, policy, steps, settings, preset and preset.name, origin)


def _listed(section: Section, path: Path | None) -> Iterator[GivenValue]:
    return (GivenValue(str(name), value, f"{path}, line {section.lines[name]}") for name, value in section.items())


@contextlib.contextmanager
def _blaming(given: GivenValue) -> Iterator[None]:
    try:
        yield
    except (ConfigError, OverflowError) as error:
        message = error if isinstance(error, ConfigError) else f"{given.name} is too large a number."
        raise ConfigError(f"{given.where}: {message}" if given.where else message) from None


def _repeated(given: GivenValue, first: GivenValue) -> ConfigError:
    also = "" if first.where is None else f" It stands in {first.where.rpartition(', ')[2]} too."
    return ConfigError(f"{given.name!r} is repeated.{also} Keep one.")


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _by_name(listed: Iterable[GivenValue]) -> dict[str, GivenValue]:
    found: dict[str, GivenValue] = {}
    for given in listed:
        name, dot, key = given.name.partition(".")
        given = given._replace(name=_SYNONYMS.get(_plain(name), _plain(name)) + dot + key.replace("-", "_"))
        if given.name in found:
            with _blaming(given):
                raise _repeated(given, found[given.name])
        found[given.name] = given
    return found


def _name(given: GivenValue, known: Iterable[str]) -> str:
    """One of the `known` names, in any letter case."""
    cases = {name.lower(): name for name in known}
    value = str(given.value).strip()
    return checks.one_of(*cases.values())(given.name, cases.get(value.lower(), value))  # type: ignore[no-any-return]


def _environment(given: Mapping[str, GivenValue], imports: Sequence[str], excused: Collection[str]) -> tuple[str, bool]:
    if "env" not in given:
        raise ConfigError("Name an environment, as in `rollick train CartPole-v1`.")
    with _blaming(given["env"]):
        env_id = str(given["env"].value).strip()
        if given["env"].where is not None and ":" in env_id:
            envs.require_allowed(env_id.rpartition(":")[0], imports)
        try:
            envs.import_all(envs.registrars(env_id))
            source.factories(env_id, None)
        except ConfigError as error:
            if env_id not in excused:
                raise
            warnings.warn(f"These settings can't be used here yet. {error}", stacklevel=2)
            return env_id, False
        return env_id, source.is_atari(env_id)


def algorithm_name(given: GivenValue | None, config: Path | None) -> type[Model]:
    """RL Zoo's files say by their name alone which algorithm they are for."""
    if given is None:
        stem = "" if config is None else re.split(r"[^a-z0-9]", config.stem.lower())[0]
        if stem in zoo.ABSENT:
            raise ConfigError(
                f"By its name, {config} is for the algorithm {stem!r}, which Rollick lacks. To use its settings with "
                "another, give --algo."
            )
        given = GivenValue("algo", next((name for name in catalogue.ALGORITHMS if name.lower() == stem), "PPO"))
    with _blaming(given):
        return catalogue.lookup(_name(given, catalogue.ALGORITHMS))  # type: ignore[no-any-return]


def _preset(given: GivenValue | None, algorithm: type[Model], env_id: str, by_default: bool) -> presets.Preset | None:
    owner = algorithm.__name__
    if given is None:
        return presets.find(owner, env_id) if by_default else None
    with _blaming(given):
        asked = meaning(given.value, quoted_too=True)
        if asked is None or asked is False:
            return None
        name = env_id if asked is True else str(asked)
        if (preset := presets.find(owner, name)) is None:
            others = presets.names(owner)
            raise ConfigError(f"{owner} has no preset {name!r}. {suggest(name, others) if others else 'It has none.'}")
        return preset


def _parts(given: GivenValue, algorithm: type[Model]) -> list[tuple[str, GivenValue]]:
    """The single values that a setting holds, each with its group, or "" for none."""
    group, _, key = given.name.partition(".")
    if group not in _GROUPS:
        own = given.name in algorithm.settings_class.fields()
        return [("policy_kwargs" if not own and given.name in _policy_fields(algorithm) else "", given)]
    if key:
        parts = [given._replace(name=key)]
    elif isinstance(given.value, Section):
        parts = list(_listed(given.value, Path(str(given.where).rpartition(", ")[0])))
    else:
        with _blaming(given):
            members = checks.mapping(group, meaning(given.value, quoted_too=True))
            if not all(isinstance(name, str) for name in members):
                raise checks.refuse(group, members, "a mapping whose keys are names")
        parts = [GivenValue(name, value, given.where) for name, value in members.items()]
    if group == "policy_kwargs":
        parts = [part._replace(name=_plain(part.name)) for part in parts]
    elif group == "env_kwargs":  # an environment's own names may have capitals
        parts = [part._replace(name=part.name.replace("-", "_")) for part in parts]
    return [(group, part) for part in parts]


def _policy_fields(algorithm: type[Model]) -> dict[str, Any]:
    return algorithm.policy_base.settings_class.fields()


def _foreign(value: Any) -> Any:
    return meaning(value, quoted_too=False)


def _member(group: str, given: GivenValue, algorithm: type[Model]) -> Any:
    name, value = given.name, given.value
    if group == "env_kwargs":
        return _foreign(value)
    if name == "net_arch" and isinstance(value, str) and re.fullmatch(r"\s*[1-9]\d*(\s*,\s*[1-9]\d*)*\s*", value):
        value = f"[{value}]"
    value = meaning(value, quoted_too=True)
    if group == "views":
        return algorithm.settings_class.fields()["views"].metadata["check"](group, {name: value})[name]
    if name not in _policy_fields(algorithm):
        algorithm.policy_base.settings_class.parse({name: value}, group)
    if isinstance(value, str) and name.endswith(("_fn", "_class")):
        value = torch_class(value)
    return _policy_fields(algorithm)[name].metadata["check"](name, value)


def _setting(given: GivenValue, algorithm: type[Model]) -> Any:
    name, owner, declared = given.name, algorithm.__name__, algorithm.settings_class
    if name == "policy":
        return _name(given, POLICY_NAMES)
    if reason := {**zoo.REFUSED, **declared.refused}.get(name):
        raise ConfigError(f"{owner} does not take {name!r}: {reason}.")
    if name != "total_timesteps" and name not in declared.fields():
        takers = [other for other in catalogue.ALGORITHMS if name in catalogue.lookup(other).settings_class.fields()]
        known = [*declared.fields(), *_policy_fields(algorithm), *_OWN, *_SYNONYMS]
        hint = f"It is one of {', '.join(takers)}, which --algo picks." if takers else suggest(name, known)
        raise ConfigError(f"{owner} has no setting {name!r}. {hint}")
    value = given.value
    if name == "total_timesteps":
        return step_count(name, value)
    if name in _TEXT and isinstance(value, str) and value.lower() not in ("", "~", "null", "none"):
        return str(value)
    value = meaning(value, quoted_too=True)
    for progress in (1, 0) if isinstance(value, LinearSchedule) else ():
        checks.real()(f"{name}({progress})", value(progress))
    return declared.fields()[name].metadata["check"](name, value)


def step_count(name: str, value: Any) -> int:
    """A number of steps, which may be written as 100k or 1.5M."""
    if scaled := re.fullmatch(r"(\d+(?:\.\d+)?)([km])", str(value).strip().lower()):
        value = scaled[1] + {"k": "e3", "m": "e6"}[scaled[2]]
    return checks.whole()(name, meaning(value, quoted_too=True))  # type: ignore[no-any-return]
