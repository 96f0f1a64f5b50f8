"""Groups of settings. Each setting is declared once, with its default, its check and its help."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self, TypeVar

from rollick.checks import Check
from rollick.errors import ConfigError, suggest

T = TypeVar("T")


def setting(default: T, check: Check, help: str, *, live: bool = False) -> T:
    """Declare a field of a `Settings`. A `live` one is read at every update, so it may be changed later."""
    metadata = {"check": check, "help": help, "live": live}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


def default_of(field: dataclasses.Field[T]) -> T:
    """The default of a field that `setting` declared."""
    assert field.default_factory is not dataclasses.MISSING
    return field.default_factory()


@dataclasses.dataclass(kw_only=True)
class Settings:
    """The base of a dataclass of settings. Making one checks every value."""

    refused: ClassVar[Mapping[str, str]] = {}
    """Names that other libraries know and that have no meaning here, each with the reason."""
    idle_values: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """For some `refused` names, the values that ask for nothing, and so pass."""
    harmless: ClassVar[frozenset[str]] = frozenset()
    """The `refused` names whose other values change no result either, and so are only a warning."""

    def __post_init__(self) -> None:
        for name, field in self.fields().items():
            setattr(self, name, field.metadata["check"](name, getattr(self, name)))

    @classmethod
    @functools.cache
    def fields(cls) -> dict[str, dataclasses.Field[Any]]:
        """The declaration of each setting. Its `metadata` holds "check", "help" and "live"."""
        return {field.name: field for field in dataclasses.fields(cls)}

    @classmethod
    def with_default(cls, name: str, default: T) -> T:
        """Declare one of these settings again in a subclass, with another default."""
        return setting(default, **cls.fields()[name].metadata)

    @classmethod
    def parse(cls, given: Mapping[str, Any], owner: str) -> Self:
        """The settings that a user gave, with defaults for the rest. Errors call whoever takes them `owner`."""
        known = cls.fields()
        given = {name: value for name, value in given.items() if not cls._passes_unused(name, value, owner)}
        for name in given:
            if name in cls.refused:
                raise ConfigError(f"{owner} does not take {name!r}: {cls.refused[name]}.")
            if name not in known:
                raise ConfigError(f"{owner} has no setting {name!r}. {suggest(name, known)}")
        return cls(**{**cls.implied(given), **given})

    @classmethod
    def _passes_unused(cls, name: str, value: object, owner: str) -> bool:
        """Whether a setting of another library's can be left out without changing any result. That may warn."""
        if any(type(value) is type(idle) and value == idle for idle in cls.idle_values.get(name, ())):
            return True
        if name in cls.harmless:
            warnings.warn(f"{owner} ignores {name}={value!r:.80}: {cls.refused[name]}.", stacklevel=5)
        return name in cls.harmless

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that depend on which other settings are `given`."""
        return {}

    def require_defaults(self, names: Iterable[str], needed: str) -> None:
        """Refuse settings that would have no effect, because what they need is missing."""
        for name in names:
            value = getattr(self, name)
            if value != default_of(self.fields()[name]):
                raise ConfigError(f"{name}={value!r} has an effect only with {needed}. Leave it out.")

    def as_dict(self) -> dict[str, Any]:
        """The value of every setting, by its name."""
        return {name: getattr(self, name) for name in self.fields()}
