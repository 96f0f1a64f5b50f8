"""Ctrl-C and SIGTERM, put off until a checkpoint is safe."""

import signal
import threading
from collections.abc import Callable
from typing import Any, Self

PATIENCE_SECONDS = 10.0


class Interrupted(BaseException):
    """Unwinds a round, up to the loop that saves."""


class Signals:
    """A signal raises `Interrupted` if `may_interrupt()`, or if it is the second, or once our patience has run out.
    Otherwise it is only noted in `received`. On leaving, it goes to the handler that was there before."""

    def __init__(self, may_interrupt: Callable[[], bool]) -> None:
        self.received: int | None = None
        self._may_interrupt = may_interrupt
        self._before: dict[int, Any] = {}
        self._timer: threading.Timer | None = None

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._before[number] = signal.signal(number, self._handle)
        return self

    def _handle(self, number: int, frame: Any) -> None:
        again, self.received = self.received is not None, number
        if again or self._may_interrupt():
            raise Interrupted
        self._timer = threading.Timer(PATIENCE_SECONDS, _signal_main_thread, [number])
        self._timer.daemon = True
        self._timer.start()

    def settle(self) -> None:
        """The round is over, and saving may take as long as it needs."""
        if self._timer is not None:
            self._timer.cancel()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        self.settle()
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self.received is not None and isinstance(error, Interrupted | None):
            try:
                if not callable(handler := self._before[self.received]):
                    raise SystemExit(128 + self.received)
                handler(self.received, None)
            except BaseException as ending:
                raise ending from None
        return isinstance(error, Interrupted)


def _signal_main_thread(number: int) -> None:
    """Only a signal to that very thread wakes it from a system call."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)
