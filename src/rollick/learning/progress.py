"""How far a model's training has come."""

from dataclasses import dataclass


@dataclass(slots=True)
class Progress:
    """A model's counters.

    Attributes:
        num_timesteps: The environment steps taken.
        num_updates: The gradient steps taken.
        remaining: The share of training that remains, from 1 to 0. Schedules are called with this.
        total: The `num_timesteps` at which the latest call of `learn` ends.
    """

    num_timesteps: int = 0
    num_updates: int = 0
    remaining: float = 1.0
    total: int = 0

    def advance(self, steps: int) -> None:
        """Count further environment steps toward `total`."""
        self.num_timesteps += steps
        if self.num_timesteps < self.total:
            self.remaining = 1 - self.num_timesteps / self.total
        else:
            self.remaining = 0.0
