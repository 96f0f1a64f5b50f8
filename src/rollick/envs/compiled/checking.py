"""Which steps of compiled environments are compared with Python. A check changes no bit of a run."""

import contextlib
from collections.abc import Iterator
from time import perf_counter

from rollick.kernels.rolling import NONE

REHEARSED_ENVS = 4
REHEARSED_STEPS = 120
"""Before training, so many random steps are compared in all, in up to so many of a worker's environments."""

_FIRST_GAP = 4
_MOST_TICKS_APART = 4096
_MOST_STEPS_APART = 32_768  # of all environments together
_CHECKS_PER_RESET = 4
_SURE_CHECKS = 5  # the first so many are made, whatever they cost
_MOST_SHARE_OF_TIME = 0.05
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and fall in step with no episode's length


class CheckSchedule:
    """Picks a step now and then: often at first, and later one in some thousands.

    It passes over a check while those before have taken too much of the time.

    Attributes:
        n_checks: How many have been due.
    """

    def __init__(self, n_envs: int) -> None:
        self.n_checks = 0
        self._n_envs = n_envs
        self._widest_gap = min(_MOST_TICKS_APART, max(_FIRST_GAP, _MOST_STEPS_APART // n_envs))
        self._ticks_to_next = 0
        self._rests_until = 0.0

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """A context for each check. The longer that takes, the longer no other is picked."""
        started = perf_counter()
        yield
        self._rests_until = max(self._rests_until, started) + (perf_counter() - started) / _MOST_SHARE_OF_TIME

    @property
    def is_resets_turn(self) -> bool:
        """Whether a reset is to be compared together with the step that was picked last."""
        return self.n_checks % _CHECKS_PER_RESET == 0

    def plan(self, ticks: int) -> tuple[int, int, int]:
        """Divide off a stretch of the next `ticks` that has one check at most.

        Returns:
            The ticks of the stretch, the environment to check, and the tick to check it at or NONE.
        """
        due = self._ticks_to_next
        if ticks <= due:
            self._ticks_to_next = due - ticks
            return ticks, 0, NONE
        self.n_checks += 1
        share = self.n_checks * _GOLDEN % 1
        usual_gap = min(self._widest_gap, _FIRST_GAP * self.n_checks**2)
        following = due + max(1, int(usual_gap * (1 + share)))
        ticks = min(ticks, following)
        self._ticks_to_next = following - ticks
        if self.n_checks > _SURE_CHECKS and perf_counter() < self._rests_until:
            return ticks, 0, NONE
        return ticks, int(share * self._n_envs), due
