"""The table of commands. A command's signature gives its options, and its docstring gives its help."""

from collections.abc import Callable

from rollick.cli import agents, checking, plotting, training

ALL: dict[str, Callable[..., int | None]] = {
    "train": training.train,
    "compare": training.compare,
    "tune": training.tune,
    "eval": agents.evaluate,
    "play": agents.play,
    "plot": plotting.plot,
    "export": agents.export,
    "match": agents.match,
    "check": checking.check,
}
"""The commands by name, in the order of `--help`. One that returns a number gives the exit status."""
