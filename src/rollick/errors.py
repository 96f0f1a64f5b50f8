"""The errors that Rollick raises on purpose."""

import difflib
from collections.abc import Iterable


class RollickError(Exception):
    """Base of every error that Rollick raises on purpose."""


class ConfigError(RollickError, ValueError):
    """A setting, argument or space that Rollick can't honour."""


class EnvError(RollickError):
    """An environment raised, died, or returned something that it must not."""


class CheckpointError(RollickError):
    """A saved agent or checkpoint that can't be read or written."""


class BadValueError(ValueError):
    """A value that doesn't fit its column. Whoever knows its origin re-raises it as a public error."""


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence with the nearest of the `known` names, or with all of them if none is near."""
    names = sorted(known)
    lowered = {candidate.lower(): candidate for candidate in names}
    near = difflib.get_close_matches(str(name).lower(), lowered, n=1)
    if near:
        return f"Did you mean {lowered[near[0]]!r}?"
    return f"Choose from: {', '.join(names)}."


def missing_extra(what: str, extra: str) -> ConfigError:
    """The error that says that `what` needs an optional `extra` of the package, and how to install it."""
    return ConfigError(f"{what} needs the {extra!r} extra. In Rollick's folder: pip install '.[{extra}]'")
