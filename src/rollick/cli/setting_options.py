"""Options that the parser can't declare: an algorithm's settings, and an environment's arguments one by one."""

import inspect
import re
from collections import deque

from rollick.cli import commands

_TAKES_TEXT = re.compile(
    r"env([-_]id)?|env[-_]kwargs\..*|tensorboard[-_]log"
)  # options whose value may look like an id
_ENV_KWARGS = re.compile(r"env[-_]kwargs(\..+)?")
_TAKE_SETTINGS = ("train", "compare", "tune")
_TAKE_ENV_KWARGS = ("eval", "play", "match", "check")  # and no settings
_ENV_ID = re.compile(r"[\w.:/-]+[-_]v\d+")
_PLAYER_ENTRY = re.compile(r"[^-=/][^=/]*=")
_LIST_ITEM = re.compile(r"\d+|step|episode")  # as in `--net-arch 64 64` and `--train-freq 1 episode`


def rewrite_setting_options(tokens: list[str]) -> list[str]:
    """The command line, with each such option rewritten as `--set=NAME=VALUE`."""
    if not tokens or tokens[0] not in (*_TAKE_SETTINGS, *_TAKE_ENV_KWARGS):
        return tokens
    declared = _declared_options(tokens[0])
    rewritten = []
    remaining = deque(tokens)
    while remaining:
        token = remaining.popleft()
        name, equals_sign, value = token.removeprefix("--").partition("=")
        if tokens[0] in _TAKE_SETTINGS:
            is_setting = name.replace("-", "_") not in declared
        else:
            is_setting = name != "env-kwargs" and bool(_ENV_KWARGS.fullmatch(re.sub("^no[-_]", "", name)))
        if token.startswith("--") and name == "players" and (equals_sign or remaining):
            rewritten.append(f"--players={value if equals_sign else remaining.popleft()}")
            while remaining and _PLAYER_ENTRY.match(remaining[0]):  # as in `--players hunter=learn prey=random`
                rewritten.append(f"--players={remaining.popleft()}")
        elif not token.startswith("--") or not is_setting:
            rewritten.append(token)
        elif equals_sign:
            rewritten.append(f"--set={name}={value}")
        elif name.startswith(("no-", "no_")):
            rewritten.append(f"--set={name[len('no-') :]}=false")
        else:
            rewritten.append(f"--set={name}={_take_value(name, remaining)}")
    return rewritten


def _declared_options(command: str) -> set[str]:
    """The options that the parser knows for a command, with underscores. The empty one is `--`."""
    parameters = set(inspect.signature(commands.ALL[command]).parameters)
    parameters -= {"env", "imports", "settings"}  # one is positional, and the others are `--import` and `--set`
    return parameters | {"import", "set", "help", "version", ""}


def _take_value(option: str, remaining: deque[str]) -> str:
    """Take an option's value from the front of `remaining`. Several numbers make a list, and no value means true."""
    if not remaining or not _is_value(remaining[0], option):
        return "true"
    values = [remaining.popleft()]
    if values[0].isdecimal():
        while remaining and _LIST_ITEM.fullmatch(remaining[0]):
            values.append(remaining.popleft())
    return values[0] if len(values) == 1 else f"[{', '.join(values)}]"


def _is_value(token: str, option: str) -> bool:
    """Whether the token after an option is its value, and not an option or an id as in `--normalize CartPole-v1`."""
    if token.startswith("--") or token == "-h":
        return False
    return bool(_TAKES_TEXT.fullmatch(option.lower())) or not _ENV_ID.fullmatch(token)
