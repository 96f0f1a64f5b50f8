"""The progress of pretraining: a bar on a terminal, and elsewhere a line now and then."""

import time
from collections.abc import Mapping

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

_PLAIN_SECONDS = 5.0


class PretrainingDisplay:
    """Shows how far a stage has come, and leaves a line for each that is done. Unless it `is_shown`, it is silent."""

    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._console = Console()
        self._live: Live | None = None
        self._due_time = time.monotonic() + _PLAIN_SECONDS

    def show(self, stage: str, done: int, total: int, metrics: Mapping[str, float]) -> None:
        """Show that so many of a stage's steps are `done`, and its latest metrics."""
        if not self._is_shown:
            return
        figures = "".join(f", {name.replace('_', ' ')} {value:.4g}" for name, value in metrics.items())
        line = f"{stage}: {done:,} of {total:,} steps{figures}".replace("held out", "held-out")
        if done < total and self._console.is_terminal and not self._console.is_dumb_terminal:
            if self._live is None:
                self._live = Live(console=self._console, auto_refresh=False, transient=True)
                self._live.start()
            self._live.update(Group(ProgressBar(total, done), Text(f"\n{line}")), refresh=True)
        elif done == total or time.monotonic() >= self._due_time:
            self.close()
            print(line, flush=True)
            self._due_time = time.monotonic() + _PLAIN_SECONDS

    def close(self) -> None:
        """Give the terminal back."""
        if self._live is not None:
            self._live.stop()
            self._live = None
