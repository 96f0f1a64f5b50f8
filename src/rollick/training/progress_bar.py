"""The live display of a run. Where there is no terminal, it prints a line now and then."""

import time

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from rollick.learning.updates import Update
from rollick.training.callbacks import Callback

_LIVE_SECONDS = 0.2
_PLAIN_SECONDS = 5.0


class ProgressDisplay(Callback):
    """Shows the steps taken, the mean return, the speed and where the time goes."""

    may_edit_policy = False

    def __init__(self) -> None:
        self._console = Console()
        self._live: Live | None = None
        self._due_time = 0.0
        self._shown_steps = -1

    def on_training_start(self) -> None:
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = Live(console=self._console, auto_refresh=False)
            self._live.start()

    def on_update(self, update: Update) -> None:
        if time.monotonic() >= self._due_time:
            self._show()

    def on_training_end(self) -> None:
        self._show()

    def close(self) -> None:
        """Give the terminal back."""
        if self._live is not None:
            self._live.stop()

    def _show(self) -> None:
        run = self.model.parts.run
        steps = self.model.num_timesteps
        if run is None or steps == self._shown_steps:
            return
        run.record()
        metrics = self.model.logger.name_to_value
        mean_return = metrics.get("rollout/ep_rew_mean")
        return_text = "unknown" if mean_return is None else f"{mean_return:,.2f}"
        status = f"{steps:,} of {run.total:,} steps, return {return_text}, {metrics['time/fps']:,} steps/s"
        activities = ("environments", "acting", "learning")
        shares = ", ".join(f"{name} {metrics.get(f'time/share_{name}', 0):.0%}" for name in activities)
        if self._live is None:
            print(f"{status} ({shares})", flush=True)
            self._due_time = time.monotonic() + _PLAIN_SECONDS
        else:
            self._live.update(Group(ProgressBar(run.total, steps), Text(f"\n{status}\n{shares}")), refresh=True)
            self._due_time = time.monotonic() + _LIVE_SECONDS
        self._shown_steps = steps
