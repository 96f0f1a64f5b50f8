"""The plan of a run: a preset or a settings file, and then the options of the command line."""

import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollick import catalogue
from rollick.envs import source
from rollick.errors import ConfigError, suggest
from rollick.experiments.config import checking, envs, files, presets, zoo
from rollick.experiments.config.checking import step_count
from rollick.experiments.config.given import GivenValue, Layer, blaming, file_layer, options_layer, repeated
from rollick.experiments.config.players import checked_players
from rollick.experiments.config.presets import Preset
from rollick.experiments.config.sections import Section
from rollick.experiments.config.values import meaning, spelt, spelt_exactly
from rollick.learning.hindsight_settings import HerReplayBuffer
from rollick.training.model import Model

__all__ = ["DEFAULT_STEPS", "Given", "GivenValue", "Plan", "algorithm_name", "resolve", "step_count"]

Given = GivenValue  # for code that imports it from `rollick.integrations.config.plan`

DEFAULT_STEPS = 100_000
_ATARI_FRAME_STACK = 4

_Key = tuple[str | None, str]  # a group such as "policy_kwargs", or None at the top, and a name within it
_NEEDING: dict[str, list[_Key]] = {
    "use_sde": [(None, "sde_sample_freq"), ("policy_kwargs", "log_std_init"), ("policy_kwargs", "use_expln")],
    "pool_size": [(None, "pool_every"), (None, "pool_share")],
}
"""For a setting that turns something on, the presets' settings that have an effect only then."""


@dataclass
class Plan:
    """All that decides a run of `rollick train`.

    Attributes:
        env: The environment, with its arguments and wrappers.
        algorithm: The model's class.
        policy: A policy's name, such as "MlpPolicy".
        total_timesteps: How many environment steps to train for.
        settings: All settings of the algorithm, the defaults too.
        preset: The name of the preset that the settings start from, if any.
        origin: A few words on where the settings come from, for messages.
        players: In a game, who plays the agents that the model doesn't, by the names of agents or teams.
    """

    env: envs.EnvPlan
    algorithm: type[Model]
    policy: str
    total_timesteps: int
    settings: dict[str, Any]
    preset: str | None
    origin: str
    players: dict[str, str] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """The content of a flat settings file that gives this plan again."""
        run_keys = {
            "env": self.env.id,
            "algo": self.algorithm.__name__,
            "policy": self.policy,
            "preset": self.preset,
            "total_timesteps": self.total_timesteps,
            "env_kwargs": spelt_exactly(self.env.kwargs),
            "env_wrapper": [{name: spelt_exactly(arguments)} for name, arguments in self.env.wrappers],
        }
        if self.players:
            run_keys["players"] = self.players
        settings = dict(sorted(self.settings.items()))
        if isinstance(settings.get("train_freq"), tuple):
            settings["train_freq"] = list(settings["train_freq"])
        return run_keys | {name: spelt(value) for name, value in settings.items()}


def resolve(
    options: Iterable[tuple[str, object]],
    config: Path | None = None,
    entry: str | None = None,
    imports: Sequence[str] = (),
    dry_run: bool = False,
    own_env: envs.EnvPlan | None = None,
) -> Plan:
    """Combine a preset, a settings file and the command line into a plan whose every setting is checked.

    Args:
        options: Names and texts from the command line. They outrank the file, as the file does a preset that it names.
        config: A settings file. Presets are then used only on request.
        entry: The entry of a file like RL Zoo's. By default that of the environment.
        imports: Modules to import, which a file may then name.
        dry_run: An environment that has an entry in the file need not be installed.
        own_env: An environment that has a `maker`. It takes the place of any id, and has no preset of its own.
    """
    envs.import_all(imports)
    request = _read_request(options_layer(options), config, entry, imports, dry_run, own_env)
    algorithm = algorithm_name(request.get("algo"), config)
    preset = _choose_preset(request, algorithm, by_default=config is None and own_env is None)
    origin = request.origin
    if preset is not None:
        origin = f"the preset {preset.name}" + ("" if config is None else f" and {origin}")

    values = _merge(request, preset, algorithm, imports)
    env = envs.EnvPlan(
        request.env_id,
        kwargs=values.pop("env_kwargs", {}),
        wrappers=values.pop("env_wrapper", ()),
        imports=(*imports, *envs.registrars(request.env_id)),
        maker=None if own_env is None else own_env.maker,
    )
    policy = values.pop("policy")
    players = values.pop("players", {})
    total_timesteps = values.pop("total_timesteps")
    try:
        # A model without an environment checks the settings against each other, and fills in the defaults.
        settings = algorithm(policy, None, **values).parts.settings.as_dict()
    except ConfigError as error:
        if preset is None and config is None:
            raise
        remedy = "" if preset is None else " --no-preset turns it off."
        raise ConfigError(f"{error} The settings are from {origin}.{remedy}") from None
    return Plan(
        env=env,
        algorithm=algorithm,
        policy=policy,
        total_timesteps=total_timesteps,
        settings=settings | {"seed": values.get("seed")},
        preset=None if preset is None else preset.name,
        origin=origin,
        players=players,
    )


@dataclass(frozen=True)
class _Request:
    """What the file and the command line ask for, and the environment that they name."""

    from_file: Layer
    from_options: Layer
    env_id: str
    is_atari: bool
    origin: str

    def get(self, name: str) -> GivenValue | None:
        """A setting from the command line, or else from the file."""
        return self.from_options.get(name, self.from_file.get(name))


def _read_request(
    from_options: Layer,
    config: Path | None,
    entry: str | None,
    imports: Sequence[str],
    dry_run: bool,
    own_env: envs.EnvPlan | None,
) -> _Request:
    """Read the file, if there is one. Of a file like RL Zoo's, only the environment's entry counts."""
    file = Section() if config is None else files.read(config)
    env_option = from_options.get("env")
    named_env = None if env_option is None else str(env_option.value)
    if own_env is not None:
        named_env = own_env.id

    def find_environment(given: GivenValue | None, may_be_missing: Collection[str]) -> tuple[str, bool]:
        return _find_environment(given, imports, may_be_missing) if own_env is None else (own_env.id, False)

    if config is None or not zoo.has_entries(file, entry or named_env):
        if entry:
            raise ConfigError(f"--entry {entry} needs a --config file with an entry for each environment.")
        from_file = {} if config is None else file_layer(file, config)
        env_id, is_atari = find_environment(env_option or from_file.get("env"), may_be_missing=())
        return _Request(from_file, from_options, env_id, is_atari, origin=str(config or "the defaults"))

    env_id, is_atari = find_environment(env_option, may_be_missing=file if dry_run else ())
    entry = zoo.choose(file, config, env_id, is_atari, asked=entry)
    from_file = file_layer(file[entry], config)
    if "env" in from_file:
        entry_env = str(from_file["env"].value).strip()
        if entry_env != env_id:
            raise ConfigError(
                f"{from_file['env'].where}: the entry names the environment {entry_env!r}, and the run is on "
                f"{env_id!r}. The command line names it, so leave env out of the entry."
            )
    return _Request(from_file, from_options, env_id, is_atari, origin=f"the entry {entry} of {config}")


def _find_environment(
    given: GivenValue | None, imports: Sequence[str], may_be_missing: Collection[str]
) -> tuple[str, bool]:
    """The environment's id, and whether it is Atari's. An unknown id in `may_be_missing` gives only a warning."""
    if given is None:
        raise ConfigError("Name an environment, as in `rollick train CartPole-v1`.")
    with blaming(given):
        env_id = str(given.value).strip()
        if given.where is not None and ":" in env_id:
            envs.require_allowed(env_id.rpartition(":")[0], imports)
        try:
            envs.import_all(envs.registrars(env_id))
            source.factories(env_id, None)
        except ConfigError as error:
            if env_id not in may_be_missing:
                raise
            warnings.warn(f"These settings can't be used here yet. {error}", stacklevel=2)
            return env_id, False
        return env_id, source.is_atari(env_id)


def algorithm_name(given: GivenValue | None, config: Path | None) -> type[Model]:
    """The class of the algorithm that is `given`, or else of the one that the file is named for, or else PPO."""
    if given is None:
        given = GivenValue("algo", "PPO" if config is None else _algorithm_of_file(config))
    if isinstance(given.value, type) and issubclass(given.value, Model):  # from Python
        return given.value
    with blaming(given):
        algorithm: type[Model] = catalogue.lookup(checking.known_name(given, catalogue.ALGORITHMS))
    return algorithm


def _algorithm_of_file(config: Path) -> str:
    """The algorithm that a file's name starts with, or else "PPO". RL Zoo's files say in no other way which it is."""
    first_word = re.split(r"[^a-z0-9]", config.stem.lower())[0]
    if first_word == "her":
        raise ConfigError(
            f"By its name, {config} is for hindsight replay, which goes with any off-policy algorithm. Name one, as in "
            "--algo tqc."
        )
    return next((name for name in catalogue.ALGORITHMS if name.lower() == first_word), "PPO")


def _choose_preset(request: _Request, algorithm: type[Model], by_default: bool) -> Preset | None:
    """The preset that is asked for. If nothing is asked, `by_default` says whether the environment's own is used."""
    owner = algorithm.__name__
    own_name = "Atari" if request.is_atari else request.env_id
    given = request.get("preset")
    if given is None:
        return presets.find(owner, own_name) if by_default else None
    with blaming(given):
        asked = meaning(given.value, quoted_too=True)
        if asked is None or asked is False:
            return None
        name = own_name if asked is True else str(asked)
        preset = presets.find(owner, name)
        if preset is None:
            others = presets.names(owner)
            hint = suggest(name, others) if others else "It has none."
            raise ConfigError(f"{owner} has no preset {name!r}. {hint}")
        return preset


def _merge(request: _Request, preset: Preset | None, algorithm: type[Model], imports: Sequence[str]) -> dict[str, Any]:
    """The preset's values with the file's over them, and the command line's over those, each checked by itself."""
    values: dict[str, Any]
    if preset is None:
        values = {"policy": "CnnPolicy" if request.is_atari else "MlpPolicy", "total_timesteps": DEFAULT_STEPS}
    else:
        values = {"policy": preset.policy, "total_timesteps": preset.total_timesteps, **preset.settings}

    stated: set[_Key] = set()
    for layer in (request.from_file, request.from_options):
        stated |= _apply(layer, values, algorithm, imports, request.is_atari)

    if HerReplayBuffer.fields().keys() & values.get(checking.BUFFER_GROUP, {}).keys():
        values.setdefault("replay_buffer_class", HerReplayBuffer)
    if values.get("players") and (None, "pool_size") not in stated:
        values["pool_size"] = 0  # a preset's pool is for self-play
    if preset is not None:
        _drop_what_is_turned_off(preset, values, stated)
    if request.is_atari and values.get("frame_stack") is None:
        values["frame_stack"] = _ATARI_FRAME_STACK
    return values


def _drop_what_is_turned_off(preset: Preset, values: dict[str, Any], stated: Collection[_Key]) -> None:
    """Take out of `values` the preset's settings for something that it has on and the user has turned off."""
    for switch, keys in _NEEDING.items():
        if preset.settings.get(switch) and not values[switch]:
            for group, name in set(keys).difference(stated):
                holder = values if group is None else values.get(group, {})
                holder.pop(name, None)


def _apply(
    layer: Layer, values: dict[str, Any], algorithm: type[Model], imports: Sequence[str], is_atari: bool
) -> set[_Key]:
    """Check a layer's settings, write them into `values`, and return their keys."""
    seen: dict[_Key, GivenValue] = {}
    for setting in layer.values():
        for group, given in checking.split(setting, algorithm):
            name = given.name
            with blaming(given):
                if (group, name) in seen:
                    raise repeated(given, seen[group, name])
                seen[group, name] = given
                if group is not None:
                    values.setdefault(group, {})[name] = checking.member_value(group, given, algorithm)
                elif name == "env_wrapper":
                    values[name] = envs.parse_wrappers(meaning(given.value, quoted_too=False), imports, is_atari)
                elif name == "players":
                    values[name] = checked_players(given.value)
                elif name == "optimize_memory_usage" or (name in zoo.UNUSED and algorithm.uses_replay):
                    checking.check_unused(given)
                elif name not in ("env", "algo", "preset"):  # those have been read already
                    values[name] = checking.setting_value(given, algorithm)
    return set(seen)
