"""A model's settings as its keywords and attributes: at run time, for `help`, and for type checkers.

An algorithm names its dataclass of settings among its bases, as in `class PPO(OnPolicyAlgorithm, PPOSettings)`. So a
type checker takes each setting for a keyword and an attribute of the model (PEP 681). At run time `ModelType` takes
that base out again: the model holds one object of the dataclass, and a descriptor forwards each setting to it.
"""

import dataclasses
import functools
import inspect
import textwrap
from abc import ABCMeta
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar, dataclass_transform

from rollick.errors import ConfigError
from rollick.settings import Settings, default_of
from rollick.training.parts import ModelParts

_Given = TypeVar("_Given", contravariant=True)
_Known = TypeVar("_Known", covariant=True)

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


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(positional, absent))
class ModelType(ABCMeta):
    """The metaclass of models. It makes a base that is a dataclass of settings the class's `settings_class`."""

    settings_class: type[Settings]

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> "ModelType":
        for base in bases:
            if issubclass(base, Settings):
                namespace["settings_class"] = base
        bases = tuple(base for base in bases if not issubclass(base, Settings))
        cls = super().__new__(mcs, name, bases, namespace, **options)
        if "settings_class" in vars(cls):
            fields = cls.settings_class.fields()
            for setting_name, field in fields.items():
                setattr(cls, setting_name, _SettingAttribute(field))
            cls.__doc__ = _with_settings(cls.__doc__, fields)
        return cls

    @property
    def __signature__(cls) -> inspect.Signature | None:
        """The constructor's signature with every setting in it. None for a constructor of the user's."""
        constructor = inspect.getattr_static(cls, "__init__")
        if not constructor.__module__.startswith("rollick."):
            return None
        _, policy, env, _ = inspect.signature(constructor).parameters.values()
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default_of(field), annotation=field.type)
            for name, field in cls.settings_class.fields().items()
        ]
        return inspect.Signature([policy, env, *keywords])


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
        if not parts.is_built:
            return getattr(parts.settings, name)
        if name == "engine":
            return parts.settled_runner().engine
        if name == "device":
            return parts.learner.policy.device
        value = getattr(parts.settings, name)
        if parts.learner.step is not None:
            parts.learner.step.note_setting(name, value)
        return value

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
