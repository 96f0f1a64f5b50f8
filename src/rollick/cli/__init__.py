"""The `rollick` command. Each command imports what it needs when it runs, so that `--help` answers at once."""

import inspect
import os
import re
import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from rollick import catalogue
from rollick.cli import commands
from rollick.errors import ConfigError, RollickError

app = App(
    name="rollick",
    help="Train reinforcement-learning agents, and look at what they do.",
    version=catalogue.VERSION,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
for _order, (_name, _command) in enumerate(commands.ALL.items()):
    app.command(_command, name=_name, sort_key=_order)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 2 for bad input, 1 for other faults, and 130 after Ctrl-C."""
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    # Only for `my_module:MyEnv-v0` and the like. Otherwise a folder named wandb would pass for that package.
    if any(re.match(r"(--env=)?[\w.]+:|--import", token) for token in tokens):
        sys.path.append(os.getcwd())
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: commands.say(f"Warning: {message}", sys.stderr)
        try:
            return int(app(_with_settings(tokens), exit_on_error=False, print_error=False) or 0)
        except BrokenPipeError:  # as with `| head`. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (RollickError, CycloptsError, OSError) as error:
            commands.say(f"Error: {error}", sys.stderr)
            return 2 if isinstance(error, ConfigError | CycloptsError) else 1
        except KeyboardInterrupt:
            commands.say("Interrupted.", sys.stderr)
            return 130


def _is_env(option: str, following: str) -> bool:
    """Whether the token after an option is the environment's id, as in `--normalize CartPole-v1`, and not its value."""
    takes_text = re.fullmatch(r"env([-_]id)?|env[-_]kwargs\..*|tensorboard[-_]log", option.lower())
    return not takes_text and bool(re.fullmatch(r"[\w.:/-]+[-_]v\d+", following))


def _with_settings(tokens: list[str]) -> list[str]:
    """Rewrite each option that `train` doesn't declare as `--set NAME=VALUE`. Which exist depends on the algorithm."""
    if tokens[:1] != ["train"]:
        return tokens
    declared = {*inspect.signature(commands.train).parameters, "help", "version", "import", "set", ""}
    declared -= {"env", "imports", "settings"}
    result, rest = [], tokens[::-1]
    while rest:
        token = rest.pop()
        name, has_value, value = token.removeprefix("--").partition("=")
        if not token.startswith("--") or name.replace("-", "_") in declared:
            result.append(token)
            continue
        if not has_value and name.startswith(("no-", "no_")):
            name, value = name[3:], "false"
        elif not has_value and (not rest or rest[-1].startswith("--") or rest[-1] == "-h" or _is_env(name, rest[-1])):
            value = "true"
        elif not has_value:
            values = [rest.pop()]
            while rest and values[0].isdecimal() and re.fullmatch(r"\d+|step|episode", rest[-1]):  # --net-arch 64 64
                values.append(rest.pop())
            value = values[0] if len(values) == 1 else f"[{', '.join(values)}]"
        result.append(f"--set={name}={value}")
    return result
