"""The progress of one run."""

from rollick.learning.updates import Update
from rollick.logging.display import Display, duration
from rollick.training.callbacks import Callback


class ProgressDisplay(Callback):
    """Shows the steps taken, the mean return, the speed, the time left, and where the time goes."""

    may_edit_policy = False

    def __init__(self) -> None:
        self._display = Display()
        self._shown_steps = -1

    def on_update(self, update: Update) -> None:
        if self._display.is_due:
            self._show(is_last=False)

    def on_training_end(self) -> None:
        self._show(is_last=True)

    def close(self) -> None:
        """Give the terminal back."""
        self._display.close()

    def _show(self, is_last: bool) -> None:
        run = self.model.parts.run
        steps = self.model.num_timesteps
        if run is None or steps == self._shown_steps:
            return
        run.record()
        metrics = self.model.logger.name_to_value
        mean_return = metrics.get("rollout/ep_rew_mean")
        return_text = "unknown" if mean_return is None else f"{mean_return:,.2f}"
        speed = metrics["time/fps"]
        status = f"{steps:,} of {run.total:,} steps, return {return_text}, {speed:,} steps/s"
        if speed and steps < run.total and not is_last:
            status += f", {duration((run.total - steps) / speed)} left"
        activities = ("environments", "acting", "learning")
        shares = ", ".join(f"{name} {metrics.get(f'time/share_{name}', 0):.0%}" for name in activities)
        self._display.show(steps / run.total, status, shares)
        self._shown_steps = steps
