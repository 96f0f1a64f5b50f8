"""How far a policy may be from its clone: a limit that widens with training, and narrows when the return falls."""

import dataclasses
import math
import statistics

NARROWEST = 0.01
"""The smallest limit on the KL from the clone, in nats."""

_WIDEST = 1000.0
_NEAR_CLONE = 3 * NARROWEST
_NARROWING = 10.0
_BLOCKS = 100  # in `n_steps` gradient steps, if episodes are short enough
_LEAST_BLOCKS = 5
_TOLERATED_SHARE = 0.1
_TOLERATED_DEVIATIONS = 3.0


@dataclasses.dataclass(kw_only=True)
class AnchorLimit:
    """A limit on a KL, which rises geometrically from `first` to where it means nothing in `n_steps` gradient steps.

    Episodes are judged in blocks, since a single return says little where episodes are short. The first blocks, and
    later ones that are played close to the clone, show what the clone earns. A block that falls well short of that
    sets the limit back to a tenth of the present KL. The names of the attributes are keys in stored files.

    Attributes:
        origin: The model's `num_updates` at which the limit is `first`. A setback moves it.
        block_start: The model's `num_updates` when the present block began.
        block_total, block_episodes: The sum and the number of the present block's returns.
        follows_setback: Whether the present block has episodes from before a setback, and so says nothing.
        clone_returns: The mean return of each block that shows what the clone earns.
    """

    first: float
    n_steps: int
    origin: float
    block_start: int
    block_total: float = 0.0
    block_episodes: int = 0
    follows_setback: bool = False
    clone_returns: list[float] = dataclasses.field(default_factory=list)

    def at(self, num_updates: int) -> float:
        """The limit for a model that has taken so many gradient steps."""
        share_done = min(1.0, (num_updates - self.origin) / self.n_steps)
        return max(NARROWEST, self.first * math.pow(_WIDEST / self.first, share_done))

    def is_over(self, num_updates: int) -> bool:
        """Whether a model that has taken so many gradient steps is free."""
        return num_updates >= self.origin + self.n_steps

    def note_episodes(self, total: float, n_episodes: int, num_updates: int, kl: float) -> None:
        """Take in some episodes, whose returns add up to `total`. `kl` is how far the policy is from the clone."""
        self.block_total += total
        self.block_episodes += n_episodes
        if not n_episodes or abs(num_updates - self.block_start) < self.n_steps / _BLOCKS:
            return
        mean_return = self.block_total / self.block_episodes
        self.block_start = num_updates
        self.block_total = 0.0
        self.block_episodes = 0

        limit = self.at(num_updates)
        if self.follows_setback:
            self.follows_setback = False
        elif len(self.clone_returns) < _LEAST_BLOCKS or limit <= _NEAR_CLONE:
            self.clone_returns.append(mean_return)
        elif mean_return < self._lowest_tolerated():
            narrower = max(NARROWEST, min(limit, kl) / _NARROWING)
            self.origin = num_updates - self.n_steps * math.log(narrower / self.first, _WIDEST / self.first)
            self.follows_setback = True

    def _lowest_tolerated(self) -> float:
        mean = statistics.fmean(self.clone_returns)
        return mean - max(_TOLERATED_SHARE * abs(mean), _TOLERATED_DEVIATIONS * statistics.stdev(self.clone_returns))
