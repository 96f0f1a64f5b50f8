"""A pool's task: how it is sent and run, and the events that tell of it."""

import gc
import os
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from rollick.envs.code_pickling import pickle_with_source
from rollick.errors import ConfigError, RollickError
from rollick.sampling.backends import env_registrations
from rollick.sampling.backends.portable import pickle_for_script

Report: TypeAlias = Callable[[Any], bool]
"""What a task calls to send a value to the pool's owner. It returns False once the task has been asked to stop."""
Task: TypeAlias = Callable[[Report], Any]
"""A function that a pool calls in another process. Whatever cloudpickle can send will do."""


class Started(NamedTuple):
    """The task has begun."""

    key: Hashable


class Reported(NamedTuple):
    """The task has called `report` with `value`."""

    key: Hashable
    value: Any


class Finished(NamedTuple):
    """The task has returned `value`."""

    key: Hashable
    value: Any


class Failed(NamedTuple):
    """The task has raised, or its process has died. `error` says so in words, and `details` has any traceback."""

    key: Hashable
    error: str
    details: str = ""


class Warned(NamedTuple):
    """The task has given a warning. The pool repeats it in its owner's process, and doesn't pass the event on."""

    key: Hashable
    message: str


Event: TypeAlias = Started | Reported | Finished | Failed


class Parcel(NamedTuple):
    """A pickled task, with what it would find in the process that made it."""

    key: Hashable
    task: bytes
    registrations: bytes
    path: list[str]
    folder: str
    torch_threads: int

    @classmethod
    def of(cls, key: Hashable, task: Task) -> "Parcel":
        """Pack a task, or raise a `ConfigError` if it can't be sent."""
        import torch

        try:
            pickled = pickle_with_source(task)
        except Exception as error:
            raise ConfigError(
                f"A run can't be sent to another process: {error}. Make what can't be pickled inside a factory."
            ) from error
        path = list(map(os.fspath, sys.path))
        return cls(key, pickled, env_registrations.export(), path, os.getcwd(), torch.get_num_threads())

    def run(self, send: Callable[[bytes], object], is_stopped: Callable[[], bool]) -> bytes:
        """In a pool's process, run the task, and return its last event. All events are pickled.

        Args:
            send: Takes the earlier events to the pool.
            is_stopped: Whether the task has been asked to stop.
        """

        def report(value: object) -> bool:
            send(pickle_for_script(Reported(self.key, value)))
            return not is_stopped()

        def show_warning(message: Warning | str, *_: object, **__: object) -> None:
            send(pickle.dumps(Warned(self.key, str(message))))

        send(pickle.dumps(Started(self.key)))
        try:
            with warnings.catch_warnings():
                warnings.showwarning = show_warning
                self._prepare_process()
                return pickle_for_script(Finished(self.key, pickle.loads(self.task)(report)))
        except Exception as error:
            in_words = str(error) if isinstance(error, RollickError) else f"{type(error).__name__}: {error}"
            return pickle.dumps(Failed(self.key, in_words, traceback.format_exc()))
        finally:
            gc.collect()  # a model's parts refer to each other, and its replay buffer must go before the next is made

    def _prepare_process(self) -> None:
        import torch

        sys.path += [folder for folder in self.path if folder not in sys.path]
        if os.path.isdir(self.folder):  # another machine of a cluster may lack it
            os.chdir(self.folder)
        env_registrations.install(self.registrations)
        torch.set_num_threads(self.torch_threads)  # the last bits of torch's sums depend on their number
