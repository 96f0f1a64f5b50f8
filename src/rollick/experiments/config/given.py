"""Settings as someone wrote them, in a file or on the command line, and where each one stands."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from rollick.errors import ConfigError
from rollick.experiments.config.sections import Bare, Place, Section

SYNONYMS = {
    "env_id": "env",
    "algorithm": "algo",
    "model_class": "algo",
    "steps": "total_timesteps",
    "timesteps": "total_timesteps",
    "n_timesteps": "total_timesteps",
}
"""Other names that a key may be written with."""


class GivenValue(NamedTuple):
    """A setting as someone wrote it, before its text is read. `where` is None on the command line."""

    name: str
    value: object
    where: Place | None = None


Layer = dict[str, GivenValue]
"""The settings of one source, a file or the command line, by their standard names."""


def options_layer(options: Iterable[tuple[str, object]]) -> Layer:
    """The command line's pairs of name and value. A shell takes quotes away, so all their text is `Bare`."""
    return _by_name(GivenValue(name, Bare(value) if isinstance(value, str) else value) for name, value in options)


def file_layer(section: Section, path: Path) -> Layer:
    """The settings at the top of a file, or of one of its entries."""
    return _by_name(given_in(section, path))


def given_in(section: Section, path: Path) -> list[GivenValue]:
    """Each key of a file's mapping, as it was written, with its value and its place."""
    return [GivenValue(str(name), value, Place(path, section.lines.get(name))) for name, value in section.items()]


def plain_name(name: str) -> str:
    """A key in small letters, with underscores for hyphens."""
    return name.strip().lower().replace("-", "_")


@contextlib.contextmanager
def blaming(given: GivenValue) -> Iterator[None]:
    """Put the place of a setting before the message of any `ConfigError` from within."""
    try:
        yield
    except (ConfigError, OverflowError) as error:
        message = str(error) if isinstance(error, ConfigError) else f"{given.name} is too large a number."
        if given.where is None:
            raise ConfigError(message) from None
        raise given.where.error(message) from None


def repeated(given: GivenValue, first: GivenValue) -> ConfigError:
    """The error for a setting that its layer has already, as `first`."""
    also = ""
    if first.where is not None and first.where.line is not None:
        also = f" It stands in line {first.where.line} too."
    return ConfigError(f"{given.name!r} is repeated.{also} Keep one.")


def _by_name(written: Iterable[GivenValue]) -> Layer:
    """The settings under their standard names, which must differ. In `group.key`, the key keeps its letter case."""
    layer: Layer = {}
    for given in written:
        name, dot, key = given.name.partition(".")
        name = plain_name(name)
        given = given._replace(name=SYNONYMS.get(name, name) + dot + key.replace("-", "_"))
        if given.name in layer:
            with blaming(given):
                raise repeated(given, layer[given.name])
        layer[given.name] = given
    return layer
