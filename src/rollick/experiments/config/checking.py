"""From one setting as it was written to its checked value, by the algorithm's own declarations."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import optree

from rollick import catalogue, checks
from rollick.errors import ConfigError, suggest
from rollick.experiments.config import zoo
from rollick.experiments.config.given import SYNONYMS, GivenValue, blaming, given_in, plain_name
from rollick.experiments.config.sections import POINT_BEFORE_THOUSANDS, Section
from rollick.experiments.config.values import NONE_WORDS, meaning, torch_class
from rollick.learning.hindsight_settings import HerReplayBuffer
from rollick.learning.schedules import LinearSchedule
from rollick.networks.names import names_for
from rollick.training.model import Model

_RUN_KEYS = ("env", "algo", "policy", "preset", "total_timesteps", "env_kwargs", "env_wrapper", "players")
_GROUPS = ("policy_kwargs", "env_kwargs", "views")  # their keys can be given one by one, as `group.key`
BUFFER_GROUP = "replay_buffer_kwargs"
"""A further such group, of off-policy algorithms."""
_TEXT_SETTINGS = ("tensorboard_log",)  # text even where it looks like a number
_LAYER_WIDTHS = re.compile(r"\s*[1-9]\d*(\s*,\s*[1-9]\d*)*\s*")  # "64" or "64, 64", without brackets
_SCALED_COUNT = re.compile(r"(?P<number>\d+(?:\.\d+)?)(?P<unit>[km])")
_EXPONENTS = {"k": "e3", "m": "e6"}


class Part(NamedTuple):
    """A single value, and the group that it is a key of, such as "policy_kwargs". At the top that is None."""

    group: str | None
    given: GivenValue


def split(given: GivenValue, algorithm: type[Model]) -> list[Part]:
    """The single values that a setting holds: one for each key of a group, and otherwise the setting itself."""
    group, _, key = given.name.partition(".")
    if group not in _GROUPS and not (group == BUFFER_GROUP and algorithm.uses_replay):
        is_of_model = given.name in algorithm.settings_class.fields()
        if not is_of_model and given.name in _policy_fields(algorithm):
            return [Part("policy_kwargs", given)]
        if algorithm.uses_replay and given.name in HerReplayBuffer.fields():
            return [Part(BUFFER_GROUP, given)]
        return [Part(None, given)]
    members = [given._replace(name=key)] if key else _members(group, given)
    if group in ("policy_kwargs", BUFFER_GROUP):
        members = [member._replace(name=plain_name(member.name)) for member in members]
    elif group == "env_kwargs":  # an environment's own names may have capitals
        members = [member._replace(name=member.name.replace("-", "_")) for member in members]
    return [Part(group, member) for member in members]


def _members(group: str, given: GivenValue) -> list[GivenValue]:
    """The keys of a whole group, which is a mapping in a file or text such as "dict(a=1)"."""
    if isinstance(given.value, Section) and given.where is not None:
        return given_in(given.value, given.where.path)
    with blaming(given):
        members = checks.mapping(group, meaning(given.value, quoted_too=True))
    return [GivenValue(name, value, given.where) for name, value in members.items()]


def member_value(group: str, given: GivenValue, algorithm: type[Model]) -> object:
    """The checked value of one key of `policy_kwargs`, `env_kwargs`, `views` or `replay_buffer_kwargs`."""
    name = given.name
    value = given.value
    if group == "env_kwargs":
        return meaning(value, quoted_too=False)
    if name == "net_arch" and isinstance(value, str) and _LAYER_WIDTHS.fullmatch(value):
        value = f"[{value}]"
    value = meaning(value, quoted_too=True)
    if group == "views":
        return _checked(algorithm.settings_class.fields()["views"], {name: value})[name]
    if group == BUFFER_GROUP:
        _refuse_point_in_count(name, given.value, _checked(algorithm.settings_class.fields()[group], {name: value}))
        return value
    if name not in _policy_fields(algorithm):
        algorithm.policy_base.settings_class.parse({name: value}, group)  # which raises, with the nearest name
    if isinstance(value, str) and name.endswith(("_fn", "_class")):
        value = torch_class(value)
    checked = _checked(_policy_fields(algorithm)[name], value)
    _refuse_point_in_count(name, given.value, checked)
    return checked


def setting_value(given: GivenValue, algorithm: type[Model]) -> object:
    """The checked value of `policy`, of `total_timesteps`, or of one of the algorithm's settings."""
    name = given.name
    if name == "policy":
        return known_name(given, names_for(algorithm.policy_base))
    refused = {**zoo.REFUSED, **algorithm.settings_class.refused}
    if name in refused:
        raise ConfigError(f"{algorithm.__name__} does not take {name!r}: {refused[name]}.")
    if name == "total_timesteps":
        return step_count(name, given.value)
    fields = algorithm.settings_class.fields()
    if name not in fields:
        raise _unknown_setting(name, algorithm)
    if name in _TEXT_SETTINGS and isinstance(given.value, str) and given.value.lower() not in NONE_WORDS:
        return str(given.value)
    value = meaning(given.value, quoted_too=True)
    if name in ("info_keys", "critic_only_keys") and isinstance(value, str):  # as in `--info-keys cost,speed`
        value = [key.strip() for key in value.split(",")]
    if name == "replay_buffer_class" and isinstance(value, str):
        value = known_name(given, [HerReplayBuffer.__name__])
    if isinstance(value, LinearSchedule):
        for progress_remaining in (1, 0):
            checks.real()(f"{name}({progress_remaining})", value(progress_remaining))
    checked = _checked(fields[name], value)
    _refuse_point_in_count(name, given.value, checked)
    return checked


def check_unused(given: GivenValue) -> None:
    """Check one of the `zoo.UNUSED` keys."""
    zoo.UNUSED[given.name](given.name, meaning(given.value, quoted_too=True))


def known_name(given: GivenValue, known: Iterable[str]) -> str:
    """The one of the `known` names that a setting's value is, in any letter case."""
    by_small_letters = {name.lower(): name for name in known}
    value = str(given.value).strip()
    check = checks.one_of(*by_small_letters.values())
    name: str = check(given.name, by_small_letters.get(value.lower(), value))
    return name


def step_count(name: str, value: object) -> int:
    """The number of steps that the option `name` gives, which may be written as 100k or 1.5M."""
    if scaled := _SCALED_COUNT.fullmatch(str(value).strip().lower()):
        value = scaled["number"] + _EXPONENTS[scaled["unit"]]
    return whole_number(name, value, low=1)


def whole_number(name: str, value: object, low: int = 0) -> int:
    """The whole number, from `low` up, that the option `name` gives."""
    number: int = checks.whole(low)(name, meaning(value, quoted_too=True))
    _refuse_point_in_count(name, value, number)
    return number


def _refuse_point_in_count(name: str, written: object, checked: Any) -> None:
    """Refuse a number such as 100.000 that was taken for the whole number 100. A real number may be written so."""
    counts = [leaf for leaf in optree.tree_leaves(checked) if type(leaf) is int]
    for found in POINT_BEFORE_THOUSANDS.finditer(str(written)):
        if int(found[1]) in counts:
            raise ConfigError(
                f"{name} has {found[0]}, which could mean {found[1]} or {found[1]}000. Write the one that you mean, "
                "without a point."
            )


def _unknown_setting(name: str, algorithm: type[Model]) -> ConfigError:
    """The error for a key that the algorithm lacks. It names the algorithms that have it, or else the nearest key."""
    setting = BUFFER_GROUP if name in HerReplayBuffer.fields() else name
    owners = [other for other in catalogue.ALGORITHMS if setting in catalogue.lookup(other).settings_class.fields()]
    if owners:
        hint = f"It is one of {', '.join(owners)}, which --algo picks."
    else:
        hint = suggest(name, [*algorithm.settings_class.fields(), *_policy_fields(algorithm), *_RUN_KEYS, *SYNONYMS])
    return ConfigError(f"{algorithm.__name__} has no setting {name!r}. {hint}")


def _policy_fields(algorithm: type[Model]) -> dict[str, dataclasses.Field[Any]]:
    return algorithm.policy_base.settings_class.fields()


def _checked(field: dataclasses.Field[Any], value: object) -> Any:
    return field.metadata["check"](field.name, value)
