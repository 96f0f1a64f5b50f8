"""Which steps of compiled environments are compared with Python. Counters alone decide that."""

from rollick.kernels.rolling import NONE

REHEARSED_ENVS = 4
REHEARSED_STEPS = 120
"""Before training, so many random steps are compared in all, in up to so many of a worker's environments."""

_FIRST_GAP = 4
_MOST_TICKS_APART = 4096
_MOST_STEPS_APART = 32_768  # of all environments together
_CHECKS_PER_RESET = 4
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and fall in step with no episode's length


class CheckSchedule:
    """Picks a step now and then: often at first, and later one in some thousands.

    Attributes:
        n_checks: How many it has picked.
    """

    def __init__(self, n_envs: int) -> None:
        self.n_checks = 0
        self._n_envs = n_envs
        self._widest_gap = min(_MOST_TICKS_APART, max(_FIRST_GAP, _MOST_STEPS_APART // n_envs))
        self._ticks_to_next = 0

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
        return ticks, int(share * self._n_envs), due
