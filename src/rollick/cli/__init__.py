"""The `rollick` command. Each command imports what it needs when it runs, so that `--help` answers at once."""

import os
import re
import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from rollick import catalogue
from rollick.cli import commands
from rollick.cli.output import say
from rollick.cli.setting_options import rewrite_setting_options
from rollick.errors import ConfigError, RollickError

_FAULT = 1
_BAD_INPUT = 2
_INTERRUPTED = 130
_NAMES_A_MODULE = re.compile(r"(--env=)?[\w.]+:|--import")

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
    # The present folder is importable only for `my_module:MyEnv-v0` and the like. Otherwise a folder named wandb
    # would pass for that package.
    if any(_NAMES_A_MODULE.match(token) for token in tokens):
        sys.path.append(os.getcwd())
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            status = app(rewrite_setting_options(tokens), exit_on_error=False, print_error=False)
            return int(status or 0)
        except BrokenPipeError:  # as with `| head`. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _FAULT
        except (RollickError, CycloptsError, OSError) as error:
            say(f"Error: {error}", sys.stderr)
            return _BAD_INPUT if isinstance(error, ConfigError | CycloptsError) else _FAULT
        except KeyboardInterrupt:
            say("Interrupted.", sys.stderr)
            return _INTERRUPTED


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Print a warning without its class and its place in the source, which mean nothing to a user."""
    say(f"Warning: {message}", sys.stderr)
