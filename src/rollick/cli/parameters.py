"""The types of the commands' options, and how each is read from its text."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, Token
from cyclopts.validators import Number


def expand_home(text: str) -> Path:
    """The path with the home folder for a leading `~`, which a shell leaves in `--out=~/run` and within quotes."""
    return Path(os.path.expanduser(text))


def _as_path(kind: object, tokens: Sequence[Token]) -> Path:
    return expand_home(tokens[0].value)


def _as_whole(kind: object, tokens: Sequence[Token]) -> int:
    """A whole number. The parser's own conversion would round 2.5, and read 1.000 as 1."""
    from rollick.experiments.config.checking import whole_number

    return whole_number(tokens[0].keyword or "the number", tokens[0].value)


UserPath = Annotated[Path, Parameter(converter=_as_path)]
Whole = Annotated[int, Parameter(converter=_as_whole)]
Count = Annotated[Whole, Parameter(validator=Number(gte=1))]
Imports = Annotated[list[str] | None, Parameter(name="--import")]
Several = Annotated[list[str] | None, Parameter(consume_multiple=True)]
Players = list[str] | None
"""The values of `--players`, each `AGENT=PLAYER`."""
Settings = Annotated[list[str] | None, Parameter(name="--set", show=False, allow_leading_hyphen=True)]
"""`NAME=VALUE` for each option that `rewrite_setting_options` has rewritten."""


def named_values(settings: list[str] | None) -> list[tuple[str, str]]:
    """Each `NAME=VALUE` as a pair."""
    parts = [setting.partition("=") for setting in settings or ()]
    return [(name, value) for name, _, value in parts]
