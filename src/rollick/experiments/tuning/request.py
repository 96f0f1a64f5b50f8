"""What a user asks of a search, from Python or from the command line."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollick import checks
from rollick.errors import ConfigError


@dataclasses.dataclass(kw_only=True)
class Request:
    """The arguments of `tune`, or the options of the command.

    Attributes:
        options: The names and values of what `rollick train` takes too, such as the algorithm and fixed settings.
        say: Shows messages. With None, no progress is shown either.
        python_env: The `env` of a call from Python. The command's is among the `options`.
        started: The reading of `time.monotonic` from which the time counts.
    """

    options: list[tuple[str, Any]]
    minutes: float
    steps: int | None
    space: Mapping[str, Any] | Path | None
    score: str | None
    minimize: bool
    threshold: float | None
    seeds: int
    seed: int | None
    config: Path | None
    out: Path | None
    eval_episodes: int
    say: Callable[[str], None] | None
    entry: str | None = None
    imports: Sequence[str] = ()
    python_env: Any = None
    started: float = dataclasses.field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.minutes = checks.positive("minutes", self.minutes)
        if self.score is not None and (not isinstance(self.score, str) or not self.score):
            raise checks.refuse("score", self.score, "a key of the environment's info")
        self.minimize = checks.flag("minimize", self.minimize)
        if self.minimize and self.score is None:
            raise ConfigError("minimize is for a score from info, since training raises the return. Give score too.")
        self.threshold = checks.optional(checks.real(-math.inf))("threshold", self.threshold)
        self.seeds = checks.whole()("seeds", self.seeds)
        self.seed = checks.optional(checks.whole(0))("seed", self.seed)
        self.eval_episodes = checks.whole()("eval_episodes", self.eval_episodes)
