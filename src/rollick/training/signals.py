"""Ctrl-C and SIGTERM, put off until a checkpoint is safe."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from rollick.errors import EnvError


class Interrupted(BaseException):
    """Unwinds a round, up to the loop that saves."""


class Signals:
    """A signal is noted in `received`, and `may_interrupt(seconds since)` is asked then and once a second. If it
    agrees, or at a second signal, `Interrupted` is raised. On leaving, the signal goes to the earlier handler.

    Attributes:
        raised: Whether `Interrupted` was raised. A bare `except` in the user's code may have swallowed it.
    """

    def __init__(self, may_interrupt: Callable[[float], bool]) -> None:
        self.received: int | None = None
        self.raised = self._reminded = False
        self._may_interrupt = may_interrupt
        self._before: dict[int, Any] = {}
        self._timer: threading.Timer | None = None
        self._since = 0.0

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._before[number] = signal.signal(number, self._handle)
        return self

    def _handle(self, number: int, frame: Any) -> None:
        insists, self._reminded = self.received is not None and not self._reminded, False
        self.received, self._since = number, self._since or time.monotonic()
        if insists or self._may_interrupt(time.monotonic() - self._since):
            self.raised = True
            raise Interrupted
        self._timer = threading.Timer(1.0, self._remind, [number])
        self._timer.daemon = True
        self._timer.start()

    def _remind(self, number: int) -> None:
        """Only a signal to the main thread itself wakes it from a system call."""
        self._reminded = True
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        else:
            signal.raise_signal(number)

    def settle(self) -> None:
        """The round is over, and saving may take as long as it needs."""
        self._may_interrupt = lambda waited: False
        while (timer := self._timer) is not None:  # its last reminder may start another
            self._timer = None
            timer.cancel()
            timer.join()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        self.settle()
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self.received is not None and isinstance(error, Interrupted | EnvError | None):
            try:
                if not callable(handler := self._before[self.received]):
                    raise SystemExit(128 + self.received)
                handler(self.received, None)
            except BaseException as ending:
                raise ending from error if isinstance(error, EnvError) else None
        return isinstance(error, Interrupted)
