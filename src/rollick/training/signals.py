"""Ctrl-C and SIGTERM, put off until a checkpoint is safe."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Self, TypeAlias

from rollick.errors import EnvError

_Handler: TypeAlias = Callable[[int, FrameType | None], object] | int | None

_SECONDS_BETWEEN_REMINDERS = 1.0
_SIGNAL_EXIT_BASE = 128  # a shell adds the signal's number to this, for a process that the signal ended


class Interrupted(BaseException):
    """Unwinds a round, up to the loop that saves."""


class Signals:
    """A context that puts off SIGINT and SIGTERM. On leaving it, a signal that came goes to the earlier handler.

    Args:
        may_interrupt: Is called with the seconds since the first signal: when that comes, and then once a second. If
            it returns True, or at a second signal, `Interrupted` is raised.

    Attributes:
        received: The number of the latest signal, if one has come.
        raised: Whether `Interrupted` was raised. A bare `except` in the user's code may have swallowed it.
    """

    def __init__(self, may_interrupt: Callable[[float], bool]) -> None:
        self.received: int | None = None
        self.raised = False
        self._may_interrupt = may_interrupt
        self._earlier_handlers: dict[int, _Handler] = {}
        self._first_time = 0.0  # when the first signal came
        self._timer: threading.Timer | None = None
        self._is_reminder = False  # whether the next signal is the timer's, and so not a second one

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self.settle()
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        if self.received is not None and isinstance(error, Interrupted | EnvError | None):
            cause = error if isinstance(error, EnvError) else None
            try:
                self._pass_on(self.received)
            except BaseException as ending:
                raise ending from cause
        return isinstance(error, Interrupted)

    def settle(self) -> None:
        """Stop asking `may_interrupt`, once the round is over. Saving may then take as long as it needs."""
        self._may_interrupt = lambda seconds_waited: False
        while self._timer is not None:  # its last reminder may start another
            timer = self._timer
            self._timer = None
            timer.cancel()
            timer.join()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """Note a signal, and either raise `Interrupted` or have a reminder sent later."""
        is_second_signal = self.received is not None and not self._is_reminder
        self._is_reminder = False
        self.received = number
        if not self._first_time:
            self._first_time = time.monotonic()
        if is_second_signal or self._may_interrupt(time.monotonic() - self._first_time):
            self.raised = True
            raise Interrupted
        self._timer = threading.Timer(_SECONDS_BETWEEN_REMINDERS, self._remind, args=[number])
        self._timer.daemon = True
        self._timer.start()

    def _remind(self, number: int) -> None:
        """Send the signal again. Only one that is sent to the main thread itself wakes that from a system call."""
        self._is_reminder = True
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        else:
            signal.raise_signal(number)

    def _pass_on(self, number: int) -> None:
        """Call the signal's earlier handler. In place of the system's default one, exit."""
        handler = self._earlier_handlers[number]
        if not callable(handler):
            raise SystemExit(_SIGNAL_EXIT_BASE + number)
        handler(number, None)
