"""Settings that a user's algorithm declares as attributes of its class."""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

from rollick import checks, settings
from rollick.errors import ConfigError

T = TypeVar("T")
SettingsT = TypeVar("SettingsT", bound=settings.Settings)


def setting(default: T, help: str = "", *, check: Callable[[Any], bool] | None = None, live: bool = True) -> T:
    """Declare a setting in the body of an algorithm's class, as in `beta = rollick.setting(0.1, "The weight of ...")`.

    It becomes an argument of the constructor and of `load`, and an attribute of the model, and it is saved. Under the
    name of a setting that the base class has, it only gives that one another default.

    Args:
        default: Its type says which values pass. In place of a float, a schedule does too.
        help: What it means.
        check: Tells whether a value is allowed. It isn't asked about a schedule.
        live: Whether it may be changed once the model is made. Give False for one that `build` reads.
    """
    of_type: checks.Check = checks.anything
    if isinstance(default, bool):
        of_type = checks.flag
    elif isinstance(default, int):
        of_type = checks.whole(-(2**63))
    elif isinstance(default, float):
        of_type = checks.scheduled(checks.real(-math.inf, infinite=True))

    def checked(name: str, value: Any) -> Any:
        if value is default and isinstance(default, dict | list | set):
            value = copy.deepcopy(default)  # or else all models would share it
        value = of_type(name, value)
        if check is not None and not callable(value) and not check(value):
            raise ConfigError(f"{name}={value!r:.80} fails the check of that setting. {help}".strip())
        return value

    return settings.setting(default, checked, help, live=live)


def with_own_settings(algorithm: type, base: type[SettingsT], reserved: set[str]) -> type[SettingsT] | None:
    """A subclass of `base` with the settings that a class's body declares, or None if it declares none.

    No new setting may have a `reserved` name.
    """
    fields = []
    for name, field in vars(algorithm).items():
        if not isinstance(field, dataclasses.Field):
            continue
        if name in base.fields():
            field = base.with_default(name, settings.default_of(field))
        elif name in reserved or name in base.refused or name.startswith("_"):
            raise ConfigError(f"{algorithm.__name__} declares the setting {name!r}, but that name is taken. Rename it.")
        fields.append((name, Any, field))
    if not fields:
        return None
    made = dataclasses.make_dataclass(f"{algorithm.__name__}Settings", fields, bases=(base,), kw_only=True)
    # Pickle finds the class by these.
    made.__module__ = algorithm.__module__
    made.__qualname__ = f"{algorithm.__qualname__}.settings_class"
    return made
