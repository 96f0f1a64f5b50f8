"""The live display of a run. Where there is no terminal, it prints a line now and then."""

import time

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from rollick.training.callbacks import Callback, Update

_LIVE_SECONDS, _PLAIN_SECONDS = 0.2, 5.0


class Progress(Callback):
    _reads_only = True

    def __init__(self) -> None:
        self._console = Console()
        self._live: Live | None = None
        self._due = 0.0
        self._shown = -1

    def on_training_start(self) -> None:
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = Live(console=self._console, auto_refresh=False)
            self._live.start()

    def on_update(self, update: Update) -> None:
        if time.monotonic() >= self._due:
            self._show()

    def on_training_end(self) -> None:
        self._show()

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()

    def _show(self) -> None:
        run, done = self.model._run, self.model.num_timesteps
        if run is None or done == self._shown:
            return
        run.record()
        values = self.model.logger.name_to_value
        mean = values.get("rollout/ep_rew_mean")
        status = f"{done:,} of {run.total:,} steps, return {'unknown' if mean is None else f'{mean:,.2f}'}"
        status += f", {values['time/fps']:,} steps/s"
        parts = ("environments", "acting", "learning")
        shares = ", ".join(f"{part} {values.get(f'time/share_{part}', 0):.0%}" for part in parts)
        if self._live is None:
            print(f"{status} ({shares})", flush=True)
        else:
            self._live.update(Group(ProgressBar(run.total, done), Text(f"\n{status}\n{shares}")), refresh=True)
        self._due, self._shown = time.monotonic() + (_PLAIN_SECONDS if self._live is None else _LIVE_SECONDS), done
