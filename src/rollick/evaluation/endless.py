"""Speaking up when an evaluation may never finish."""

import time
import warnings

from rollick.errors import EnvError

_LONGEST_EPISODE = 100_000  # in steps
_LONGEST_WAIT = 300  # in seconds, since a slow environment would take hours to get that far


class EndlessWatch:
    """Watches the steps and the time since an episode last ended. It warns once, and gives up on a game."""

    def __init__(self, is_game: bool = False) -> None:
        self._is_game = is_game
        self._has_warned = False
        self.note_end()

    def note_end(self) -> None:
        """Note the end of an episode that the evaluation was waiting for."""
        self._steps = 0
        self._deadline = time.monotonic() + _LONGEST_WAIT

    def note_steps(self, steps: int) -> None:
        """Note that each environment has been stepped so many more times."""
        self._steps += steps
        is_long = self._steps > _LONGEST_EPISODE
        if is_long and self._is_game:
            raise EnvError(
                f"No game has ended in {_LONGEST_EPISODE:,} steps. Deterministic players can go round in circles, so "
                "give the game a time limit, or have them draw their actions."
            )
        if not self._has_warned and (is_long or time.monotonic() > self._deadline):
            self._has_warned = True
            warnings.warn(
                f"No episode has ended in the evaluation's last {self._steps:,} steps, and it goes on until all have. "
                "If they never do, stop it, and give the environment a limit: gymnasium.wrappers.TimeLimit(env, 1000).",
                stacklevel=2,
            )
