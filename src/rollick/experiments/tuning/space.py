"""The settings that a search may vary: the algorithm's ready space, as the user has narrowed or replaced it."""

import copy
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rollick import checks
from rollick.errors import ConfigError
from rollick.experiments.config import checking, files
from rollick.experiments.config.given import GivenValue, Layer, blaming, file_layer, options_layer, repeated
from rollick.experiments.config.plan import Plan
from rollick.experiments.config.values import meaning, spelt
from rollick.experiments.tuning.ranges import Choices, Dimension, Range
from rollick.experiments.tuning.ready import ready_space
from rollick.spaces.spec import Spec
from rollick.training.model import Model

Point = dict[str, float]
"""A coordinate for each dimension of a space, by its name."""

_REPLACE = "replace"
_NEVER_SEARCHED = ("seed", "total_timesteps", "env", "algo", "policy", "preset", "env_wrapper", "players", "info_keys")


class Key(NamedTuple):
    """Where a value belongs among the settings: under its name in a group such as "policy_kwargs", or at the top."""

    group: str | None
    name: str

    def holder(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The dict within `settings` that has this key, or would have it."""
        if self.group is None:
            return settings
        settings[self.group] = members = dict(settings.get(self.group) or {})
        return members

    def find(self, settings: Mapping[str, Any]) -> Any:
        """The value in `settings`, or None."""
        holder = settings if self.group is None else settings.get(self.group) or {}
        return holder.get(self.name)


_NEEDING = {
    "use_sde": (
        Key(None, "sde_sample_freq"),
        Key(None, "use_sde_at_warmup"),
        Key("policy_kwargs", "use_expln"),
        Key("policy_kwargs", "full_std"),
        Key("policy_kwargs", "clip_mean"),
    ),
    "noisy": (Key(None, "noisy_std"),),
    "prioritized_replay": (Key(None, "prioritized_replay_alpha"), Key(None, "prioritized_replay_beta0")),
}
"""For a setting that turns something on, the settings that are refused while it is off."""
_DISPLACED = {
    "updates_per_step": "gradient_steps",
    "gradient_steps": "updates_per_step",
    "noise_type": "action_noise",
}
"""For a setting, another that says the same in another way, and is refused beside it."""


class GivenSpace(NamedTuple):
    """What a user's file or dict says about the space.

    Attributes:
        searched: The settings with a list of choices or a range.
        fixed: The settings with one value, as options for `resolve`.
        replaces: Whether the ready space is left out.
    """

    searched: Layer
    fixed: list[tuple[str, object]]
    replaces: bool

    @classmethod
    def read(cls, given: Path | Mapping[str, object] | None) -> "GivenSpace":
        """Read a file or a dict. Its values are checked later, when the algorithm is known."""
        if isinstance(given, Path):
            layer = file_layer(files.read(given), given)
        else:
            layer = options_layer(checks.mapping("space", given).items())
        replaces = False
        if _REPLACE in layer:
            switch = layer.pop(_REPLACE)
            with blaming(switch):
                replaces = checks.flag(_REPLACE, meaning(switch.value, quoted_too=True))
        searched = {}
        fixed = []
        for name, entry in layer.items():
            with blaming(entry):
                _refuse_unsearchable(entry)
            if not isinstance(entry.value, Mapping | list | tuple):
                fixed.append((name, entry.value))
            elif isinstance(entry.value, list | tuple) and len(entry.value) == 1:
                fixed.append((name, entry.value[0]))
            else:
                searched[name] = entry
        return cls(searched, fixed, replaces)


def _refuse_unsearchable(entry: GivenValue) -> None:
    if entry.name in _NEVER_SEARCHED or entry.name.startswith("env_kwargs"):
        raise ConfigError(f"{entry.name} is the same in every run, so it has no place in a space. Give it apart.")
    if entry.name in ("policy_kwargs", "views", checking.BUFFER_GROUP):
        raise ConfigError(f"In a space, each key of {entry.name} has an entry of its own: `{entry.name}.KEY: [...]`.")
    networks = entry.value if entry.name.endswith("net_arch") and isinstance(entry.value, list | tuple) else ()
    for network in networks:
        if not isinstance(meaning(network, quoted_too=True), list | tuple | Mapping):
            raise ConfigError("In a space, net_arch is a list of networks, as in [[64, 64], [256, 256]] or [[64, 64]].")


@dataclasses.dataclass(frozen=True)
class Space:
    """The dimensions of a search, and the plan that gives all other settings.

    Attributes:
        start: The plan with the defaults.
        dimensions: What may be tried for each setting that is searched.
        pinned: The settings that the user has fixed.
    """

    start: Plan
    dimensions: dict[Key, Dimension]
    pinned: frozenset[Key]

    @classmethod
    def of(cls, start: Plan, options: Iterable[tuple[str, object]], given: GivenSpace, spec: Spec) -> "Space":
        """The space for a plan that `options` have led to, in an environment with the spaces of `spec`."""
        algorithm = start.algorithm
        pinned = frozenset(
            Key(group, part.name)
            for option in options_layer(options).values()
            for group, part in checking.split(option, algorithm)
        )
        own: dict[Key, Dimension] = {}
        entries: dict[Key, GivenValue] = {}
        for entry in given.searched.values():
            with blaming(entry):
                key = _key_of(entry.name, algorithm)
                if key in entries:
                    raise repeated(entry, entries[key])
                if key in pinned:
                    raise ConfigError(f"{entry.name} is both fixed and searched. Leave one of them out.")
                own[key] = _parse_dimension(key, entry, algorithm)
            entries[key] = entry

        space = cls(start, own, pinned)
        if not given.replaces:
            space = space.with_ready_dimensions(spec)
        for key, entry in entries.items():
            with blaming(entry):
                _require_effect(key, start, space.dimensions)
        if not space.dimensions:
            raise ConfigError("No setting is left to search. Give a space with a list of choices or a range.")
        return space

    def centre(self) -> Point:
        """The middle of the space."""
        return {key.name: dimension.centre() for key, dimension in self.dimensions.items()}

    def nearest_to_start(self) -> Point:
        """The point that is most like the defaults, which may lie outside the space."""
        return {key.name: each.nearest(key.find(self.start.settings)) for key, each in self.dimensions.items()}

    def plan_at(self, point: Point | None) -> Plan:
        """The plan with the settings at a point, or for None with the defaults. They are yet to be checked."""
        values = {} if point is None else {key: each.value_at(point[key.name]) for key, each in self.dimensions.items()}
        return dataclasses.replace(self.start, settings=self._changed(self.start.settings, values))

    def as_json(self) -> dict[str, object]:
        """The entries of a file that gives these dimensions."""
        return {key.name: dimension.as_json() for key, dimension in self.dimensions.items()}

    def _changed(self, settings: Mapping[str, Any], values: Mapping[Key, object]) -> dict[str, Any]:
        """A copy of `settings` with these `values`, and without what they leave with no effect."""
        changed = dict(settings)
        for key, value in values.items():
            key.holder(changed)[key.name] = copy.copy(value)
        unwanted = [Key(None, _DISPLACED[key.name]) for key in values if key.name in _DISPLACED]
        for switch, keys in _NEEDING.items():
            if not changed.get(switch):
                unwanted += keys
        if settings.get("use_sde") and not changed["use_sde"]:  # without gSDE it means something else, or nothing
            unwanted.append(Key("policy_kwargs", "log_std_init"))
        for key in unwanted:
            if key not in self.pinned and key.find(changed) is not None:
                del key.holder(changed)[key.name]
        return changed

    def with_ready_dimensions(self, spec: Spec) -> "Space":
        """This space, and as much of the ready one as goes with the environment and with what the user has given."""
        algorithm = self.start.algorithm
        ready = {_key_of(name, algorithm): dimension for name, dimension in ready_space(algorithm).items()}
        if not spec.action.n_reals:
            ready.pop(Key(None, "use_sde"), None)
        displaced = {Key(None, _DISPLACED[key.name]) for key in self.dimensions if key.name in _DISPLACED}
        ready = {key: each for key, each in ready.items() if key not in self.pinned | displaced}

        fixed: dict[str, Any] = {}
        for key in self.pinned:
            if (key.group or key.name) in self.start.settings:
                key.holder(fixed)[key.name] = key.find(self.start.settings)
        dimensions = {}
        for key, dimension in ready.items():
            fitting = self._fitting_part(key, dimension, fixed, ready)
            if fitting is not None:
                dimensions[key] = fitting
        searched = [*dimensions, *self.dimensions]
        dimensions = {key: each for key, each in dimensions.items() if not _switch_left_off(key, self.start, searched)}
        return dataclasses.replace(self, dimensions=dimensions | self.dimensions)

    def _fitting_part(
        self, key: Key, dimension: Dimension, fixed: Mapping[str, Any], ready: Mapping[Key, Dimension]
    ) -> Dimension | None:
        """The values of a ready dimension that the algorithm takes beside the `fixed` settings. None if too few."""
        partners = {}  # the two settings of noise are given together or not at all
        if key.name in ("noise_type", "noise_std"):
            partners = {other: each.extremes()[0] for other, each in ready.items() if other.name.startswith("noise_")}
        taken = []
        for value in dimension.extremes():
            try:
                self.start.algorithm(self.start.policy, None, **self._changed(fixed, partners | {key: value}))
            except ConfigError:
                continue
            taken.append(value)
        if len(taken) == len(dimension.extremes()):
            return dimension
        if isinstance(dimension, Choices) and len(taken) > 1:
            return Choices(tuple(taken))
        return None


def _switch_left_off(key: Key, start: Plan, searched: Collection[Key]) -> str | None:
    """The setting that `key` needs, if that is off and isn't searched."""
    for switch, keys in _NEEDING.items():
        if key in keys and not start.settings.get(switch) and Key(None, switch) not in searched:
            return switch
    return None


def _require_effect(key: Key, start: Plan, searched: Collection[Key]) -> None:
    switch = _switch_left_off(key, start, searched)
    if switch is not None:
        raise ConfigError(f"{key.name} has an effect only with {switch}. Turn that on, or search it too.")
    if key.group is None and key.name in start.algorithm.settings_class.placement:
        raise ConfigError(f"{key.name} says where a run takes place, and not what it learns. Give it one value.")


def _key_of(name: str, algorithm: type[Model]) -> Key:
    [(group, part)] = checking.split(GivenValue(name, None), algorithm)
    return Key(group, part.name)


def _parse_dimension(key: Key, entry: GivenValue, algorithm: type[Model]) -> Dimension:
    """The checked choices or range of an entry."""

    def checked(value: object) -> Any:
        given = entry._replace(name=key.name, value=value)
        if key.group is None:
            return checking.setting_value(given, algorithm)
        return checking.member_value(key.group, given, algorithm)

    if isinstance(entry.value, Mapping):
        written = Range.parse(entry.name, entry.value)
        # The setting's check says whether it is whole: 0 to 1 isn't for gamma, and 1e3 to 1e5 is for buffer_size.
        found = dataclasses.replace(written, low=checked(written.low), high=checked(written.high))
        for value in found.extremes():
            checked(value)
        return found
    assert isinstance(entry.value, list | tuple)
    values = [checked(value) for value in entry.value]
    if not values:
        raise ConfigError(f"{entry.name} has an empty list. Give its choices, or leave it out.")
    for index, value in enumerate(values):
        if value in values[:index]:
            raise ConfigError(f"{entry.name} has the choice {spelt(value)!r} twice. Keep one.")
    return Choices.of(*values)
