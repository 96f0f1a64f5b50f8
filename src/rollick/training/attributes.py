"""A model's settings as its keywords and attributes: at run time, for `help`, and for type checkers.

An algorithm names its dataclass of settings among its bases, as in `class PPO(OnPolicyAlgorithm, PPOSettings)`. So a
type checker takes each setting for a keyword and an attribute of the model (PEP 681). At run time `HasSettings` takes
that base out again: the model holds one object of the dataclass, and a descriptor forwards each setting to it.
"""

import dataclasses
import functools
import inspect
import textwrap
from abc import ABC
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeVar, dataclass_transform

from rollick.errors import ConfigError
from rollick.settings import Settings, default_of
from rollick.training.parts import ModelParts

_Given = TypeVar("_Given", contravariant=True)
_Known = TypeVar("_Known", covariant=True)

_FORWARDED = ("policy", "logger", "num_timesteps", "num_updates", "replay_buffer")
_OF_THE_SAMPLER = ("n_envs", "backend", "n_workers")


def positional(*, default: object, alias: str, kw_only: Literal[False]) -> Any:
    """Tells a type checker of the constructor's argument `alias`, which may be given by position."""


def absent(*, init: Literal[False] = False) -> Any:
    """Tells a type checker that an algorithm lacks a setting that its base class has."""


class Resolved(Protocol[_Given, _Known]):
    """Tells a type checker of a setting that is given as one type, and reads as another once the model has chosen."""

    def __get__(self, model: object, owner: type) -> _Known: ...

    def __set__(self, model: object, value: _Given) -> None: ...


def watched(*names: str) -> dict[str, Callable[[object], object]]:
    """The `moving_properties` for these properties of a model. One that a model lacks so far reads as None."""

    def read(name: str, model: object) -> object:
        return getattr(model, name, None)

    return {name: functools.partial(read, name) for name in names}


class _Signature:
    """A model class's `__signature__`: its constructor's, with every setting. None for a constructor of the user's."""

    def __get__(self, model: object, owner: type["HasSettings"]) -> inspect.Signature | None:
        constructor = inspect.getattr_static(owner, "__init__")
        if not constructor.__module__.startswith("rollick."):
            return None
        _, policy, env, _ = inspect.signature(constructor).parameters.values()
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default_of(field), annotation=field.type)
            for name, field in owner.settings_class.fields().items()
        ]
        return inspect.Signature([policy, env, *keywords])


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(positional, absent))
class HasSettings(ABC):
    """The base of models. It makes a base that is a dataclass of settings the class's `settings_class`."""

    settings_class: ClassVar[type[Settings]]
    __signature__ = _Signature()

    def __init_subclass__(cls, **options: Any) -> None:
        for base in cls.__bases__:
            if issubclass(base, Settings):
                cls.settings_class = base
                cls.__bases__ = tuple(other for other in cls.__bases__ if other is not base)
        super().__init_subclass__(**options)
        if "settings_class" in vars(cls):
            expose_settings(cls)
        for name in _FORWARDED:
            value = inspect.getattr_static(cls, name, property())
            if not hasattr(value, "__get__"):
                forwarded = (vars(base).get(name) for base in cls.__mro__)
                descriptor = next((found for found in forwarded if hasattr(found, "__set__")), None)
                if descriptor is not None:
                    setattr(cls, name, _ClassValue(value, descriptor))

    if not TYPE_CHECKING:

        def __class_getitem__(cls, policy_class):
            """A model's type argument is for type checkers. A real `Generic` base would clash with a user's own."""
            return cls


def expose_settings(kind: type[HasSettings]) -> None:
    """Give a class an attribute for each setting of its own `settings_class`, and list those in its docstring."""
    fields = kind.settings_class.fields()
    for name, field in fields.items():
        setattr(kind, name, _SettingAttribute(field))
    kind.__doc__ = _with_settings(kind.__doc__, fields)


class _ClassValue:
    """A value in a user's class under a name such as `logger`. A model's own attribute of that name comes first."""

    def __init__(self, value: object, descriptor: Any) -> None:
        self._value = value
        self._descriptor = descriptor

    def __get__(self, model: object, owner: type) -> Any:
        if model is None or "parts" not in vars(model):
            return self._value
        return self._descriptor.__get__(model, owner)

    def __set__(self, model: object, value: object) -> None:
        self._descriptor.__set__(model, value)


class SettingsReader:
    """A model's settings, whatever a user's class keeps under their names. A gradient step notes each that it reads."""

    def __init__(self, parts: ModelParts) -> None:
        self._parts = parts

    def __getattr__(self, name: str) -> Any:
        return _read_setting(self._parts, name)


def _read_setting(parts: ModelParts, name: str) -> Any:
    value = getattr(parts.settings, name)
    if parts.is_built and parts.learner.step is not None:
        parts.learner.step.note_setting(name, value)
    return value


def _with_settings(docstring: str | None, fields: dict[str, dataclasses.Field[Any]]) -> str:
    """A class's docstring, followed by each setting with its default and its meaning."""
    lines = [inspect.cleandoc(docstring or ""), "", "Settings:"]
    for name, field in fields.items():
        entry = f"{name}={default_of(field)!r}: {field.metadata['help']}"
        lines.append(textwrap.fill(entry, 100, initial_indent=" " * 4, subsequent_indent=" " * 8))
    return "\n".join(lines).strip()


class _SettingAttribute:
    """One setting as an attribute of a model. For a value such as "auto", it tells what came of that, once known."""

    def __init__(self, field: dataclasses.Field[Any]) -> None:
        self._name = field.name
        self.__doc__ = f"{field.metadata['help']} The default is {default_of(field)!r}."

    def __get__(self, model: Any, owner: type) -> Any:
        if model is None:
            return self
        name = self._name
        parts: ModelParts = model.parts
        if name in _OF_THE_SAMPLER and parts.environments.sampler is not None:
            return getattr(parts.environments.sampler, name)
        if name == "engine" and parts.is_built:
            return parts.settled_runner().engine
        if name == "device" and parts.is_built:
            return parts.learner.policy.device
        return _read_setting(parts, name)

    def __set__(self, model: Any, value: object) -> None:
        name = self._name
        parts: ModelParts = model.parts
        field = parts.settings.fields().get(name)
        if field is None or not field.metadata["live"]:
            raise ConfigError(f"{name} is fixed once a model is made. Pass it to the constructor, or to load.")
        if parts.is_built and parts.learner.step is not None:
            parts.learner.step.note_assignment(name)
        changes: dict[str, Any] = {name: value}
        checked = dataclasses.replace(parts.settings, **changes)
        setattr(parts.settings, name, getattr(checked, name))
