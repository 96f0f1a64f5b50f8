"""Processes that are forked from a server which has imported the libraries and has run nothing.

Importing torch takes longer than many a measurement. Where there is no `fork`, each process is a fresh interpreter.
"""

import functools
import gc
import multiprocessing
import traceback

from rollick.catalogue import ALGORITHMS, HOMES

_PRELOADED = [
    *(f"rollick.{HOMES[name]}" for name in ALGORITHMS),
    "stable_baselines3",
    "sb3_contrib",
    "torch._dynamo",  # torch's optimisers import it when they are first used
    "gymnasium.envs.box2d",
    "gymnasium.envs.classic_control",
    "gymnasium.envs.mujoco",
]
_SECONDS_TO_END = 10

CONTEXT = multiprocessing.get_context(
    "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
)
CONTEXT.set_forkserver_preload(_PRELOADED)


class MeasurementError(Exception):
    """A measurement failed or is missing. Those that don't depend on it can go on."""


def _serve(pipe, make):
    gc.freeze()  # or else a collection would walk through the modules of libraries that this process doesn't use
    try:
        served = make()
        while request := pipe.recv():
            method, arguments = request
            pipe.send((getattr(served, method)(*arguments), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))


class Forked:
    """The object that `make()` returns, in a process of its own. Leaving the `with` block ends that process.

    Args:
        patience: The seconds to wait for an answer, or None to wait for ever.
    """

    def __init__(self, make, patience=None):
        self._patience = patience
        self._pipe, their_pipe = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_serve, args=(their_pipe, make))
        self._process.start()
        their_pipe.close()

    def begin(self, method, *arguments):
        """Have the process call a method, and don't wait for it."""
        self._pipe.send((method, arguments))

    def answer(self):
        """What the method that was begun returns. Any failure of the process is a `MeasurementError`."""
        if not self._pipe.poll(self._patience):
            raise MeasurementError(f"There was no answer within {self._patience} s.")
        try:
            result, failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(_SECONDS_TO_END)
            raise MeasurementError(f"The process ended with the code {self._process.exitcode}.") from None
        if failure:
            raise MeasurementError(failure)
        return result

    def call(self, method, *arguments):
        self.begin(method, *arguments)
        return self.answer()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        if error is None:
            self._pipe.send(None)
            self._process.join(_SECONDS_TO_END)
        self._process.kill()
        self._process.join()
        self._pipe.close()


def call(function, *arguments, patience=None):
    """Call a function in a process of its own."""
    with Forked(functools.partial(functools.partial, function), patience) as process:
        return process.call("__call__", *arguments)
