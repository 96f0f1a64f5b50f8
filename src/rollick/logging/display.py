"""A display of progress. In a terminal it is a live bar, and elsewhere a line now and then."""

import time

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from rollick.logging.outputs import printable

_LIVE_SECONDS = 0.2
_PLAIN_SECONDS = 5.0


class Display:
    """Shows a status, from the first call of `show` until `close`. Names in it stay text."""

    def __init__(self) -> None:
        self._console = Console()
        self._is_live = self._console.is_terminal and not self._console.is_dumb_terminal
        self._live: Live | None = None
        self._due_time = 0.0

    @property
    def is_due(self) -> bool:
        """Whether it is time for the next `show`."""
        return time.monotonic() >= self._due_time

    def show(self, share_done: float, status: str, details: str) -> None:
        """Show how much of the work is done, from 0 to 1, and a line each of `status` and `details`."""
        status = printable(status)
        details = printable(details)
        if not self._is_live:
            print(f"{status} ({details})" if details else status, flush=True)
            self._due_time = time.monotonic() + _PLAIN_SECONDS
            return
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False)
            self._live.start()
        self._live.update(Group(ProgressBar(1.0, share_done), Text(f"\n{status}\n{details}".rstrip())), refresh=True)
        self._due_time = time.monotonic() + _LIVE_SECONDS

    def close(self) -> None:
        """Give the terminal back."""
        if self._live is not None:
            self._live.stop()


def duration(seconds: float) -> str:
    """A time in words, such as "40 s", "3 min 05 s" or "2 h 10 min"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours:,} h {minutes:02} min"
    if minutes:
        return f"{minutes} min {seconds:02} s"
    return f"{seconds} s"
