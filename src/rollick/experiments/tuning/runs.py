"""One training of a search or of its confirmation, as a task for the pool."""

import dataclasses
import itertools
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollick.errors import ConfigError
from rollick.experiments import trials
from rollick.experiments.comparison.curves import window_for
from rollick.experiments.config.plan import Plan
from rollick.experiments.lineup import Learners
from rollick.experiments.pool import Report
from rollick.learning.updates import Update
from rollick.training.callbacks import Callback

LOOKS = (0.25, 0.5, 0.75)
"""The shares of a search's run at which it is scored, to see whether it is worth going on with."""

_REPORT_SECONDS = 0.2
_N_LAPS = 5  # of the trial that finds out how many steps fit into a run's seconds
_LAP_SHARE = 0.005  # of those seconds, at least
_LONG_ROLLOUT = 1000  # steps
_ENDLESS = 10**12  # steps
_MODELS_MADE = itertools.count()
_LOOK_SEEDS = 1_000_000  # added to a run's seed, so that the final score is from episodes that decided nothing


@dataclasses.dataclass(frozen=True)
class Goal:
    """What a search aims at.

    Attributes:
        score: The key of `info` whose last value is an episode's score. None stands for its return.
        minimize: Whether lower scores are better.
        threshold: If there is one, the aim is to reach this score in the least time.
        eval_episodes: How many episodes a run's score is the mean of.
    """

    score: str | None = None
    minimize: bool = False
    threshold: float | None = None
    eval_episodes: int = 20

    def merit(self, score: float) -> float:
        """The score, with its sign such that higher is better."""
        return -score if self.minimize else score

    def measure(self, player: Any, plan: Plan, n_episodes: int, seed: int) -> float:
        """The mean score of a model, or of a game's players, in the plan's environment."""
        trial = trials.evaluate(player, plan.env, n_episodes, seed, info_keys=self.info_keys(plan))
        if self.score is None:
            return trial.own.mean if trial.against_random is None else trial.against_random.score
        values = trial.result.info[self.score]
        if not np.isfinite(values).all():
            raise ConfigError(
                f"The score is info[{self.score!r}], but an episode of {plan.env.id} ended without a finite number "
                f"there. If some lack the key, give a value for those, as in info_keys={{{self.score!r}: 0.0}}."
            )
        return float(values.mean())

    def info_keys(self, plan: Plan) -> dict[str, Any] | None:
        """The keys to read, with their values for an `info` that lacks them. None stands for the model's own.

        For the score that value is NaN, unless the plan gives one. The plan's other keys stay, as views may read them.
        """
        if self.score is None:
            return None
        given = plan.settings["info_keys"]
        keys = dict(given) if isinstance(given, dict) else {}
        default = keys.get(self.score, math.nan)
        return keys | {self.score: float(default) if isinstance(default, int) else default}  # 0 would cut 0.5 to 0


class Progress(NamedTuple):
    """How far a run has come.

    Attributes:
        total: The steps that it is to take.
        steps: The steps that it has taken.
        seconds: The time that it has trained for, without its start and its evaluations.
        looks: Its scores at those of the `LOOKS` that it has passed.
    """

    total: int
    steps: int
    seconds: float
    looks: tuple[float, ...]


class Outcome(NamedTuple):
    """How a run ended.

    Attributes:
        progress: How far it came.
        score: Its final score. None if it was stopped.
        reached: Whether it ended by reaching the threshold.
        overhead: The seconds that starting, evaluating and saving took.
        agent: The content of the agent's file, if that was asked for.
    """

    progress: Progress
    score: float | None = None
    reached: bool = False
    overhead: float = 0.0
    agent: bytes | None = None


@dataclasses.dataclass(frozen=True)
class Training:
    """A task that trains and scores one agent, and reports its `Progress`.

    Attributes:
        plan: What to train, with its seed.
        goal: How to score it.
        seconds: If given, the run takes as many steps as fit into this time, and not the plan's.
        confirms: Whether it is a run of the confirmation, which takes no looks and returns its agent.
    """

    plan: Plan
    goal: Goal
    seconds: float | None
    confirms: bool

    def __call__(self, report: Report) -> Outcome:
        total = self.plan.total_timesteps if self.seconds is None else self._steps_in(self.seconds, report)
        if total is None:
            return Outcome(Progress(0, 0, 0.0, ()))
        started = time.monotonic()
        plan = self.plan
        if self.goal.threshold is not None and self.goal.score is not None:  # which training must then read too
            plan = dataclasses.replace(plan, settings=plan.settings | {"info_keys": self.goal.info_keys(plan)})
        learners = Learners.of(plan)
        if not next(_MODELS_MADE):  # the first of a process takes far longer to make than those to come
            started = time.monotonic()
        with learners.lead as model:
            watch = _Watch(self, learners, total, report)
            model.learn(total, callback=watch, players=learners.players)
        if watch.was_stopped:
            return Outcome(watch.progress)
        score = self.score_of(learners, self.goal.eval_episodes, model.seed + 1)  # as `rollick train` does
        agent = None
        if self.confirms:
            with tempfile.TemporaryDirectory() as folder:  # a cluster's machine may not see the search's folder
                model.save(Path(folder, "agent.zip"))
                agent = Path(folder, "agent.zip").read_bytes()
        overhead = time.monotonic() - started - watch.progress.seconds
        return Outcome(watch.progress, score, watch.has_reached, overhead, agent)

    def score_of(self, learners: Learners, n_episodes: int, seed: int) -> float:
        """The present score of the run's agent."""
        player = learners.players or learners.lead
        score = self.goal.measure(player, self.plan, n_episodes, seed)
        if not math.isfinite(score):
            raise FloatingPointError(f"The score is {score}.")
        return score

    def _steps_in(self, seconds: float, report: Report) -> int | None:
        """How many steps these settings take in this time, by a short trial. None if the task is stopped meanwhile.

        Schedules need a run's length beforehand, so the run itself can't go by the clock.
        """
        learners = Learners.of(self.plan)
        timer = _Timer(seconds, report)
        with learners.lead as model:
            model.learn(_ENDLESS, callback=timer, players=learners.players)
        if timer.rate is None:
            return None
        return max(1, int(float(f"{timer.rate * seconds:.2g}")))


class _Timer(Callback):
    """Measures the steps a second of a run that is to last `seconds`, from its first gradient step on.

    The rate is the median of several laps, since one may hold a pause, such as the tracing of a delayed update.
    """

    may_edit_policy = False

    def __init__(self, seconds: float, report: Report) -> None:
        self.rate: float | None = None
        self._seconds = seconds
        self._report = report
        self._report_time = 0.0
        self._lap_start = 0.0
        self._steps_before_lap = 0
        self._laps: list[tuple[int, float]] = []  # the steps and the seconds of each
        self._has_learnt = False

    def on_training_start(self) -> None:
        self._lap_start = time.monotonic()

    def on_update(self, update: Update) -> bool:
        now = time.monotonic()
        steps = self.model.num_timesteps - self._steps_before_lap
        seconds = now - self._lap_start
        if self._has_learnt:
            if seconds >= _LAP_SHARE * self._seconds:
                self._laps.append((steps, seconds))
                self._start_lap(now)
                if self._has_enough_laps():
                    self.rate = statistics.median_high(count / duration for count, duration in self._laps)
        elif self.model.num_updates:  # the warm-up is faster, and the first update slower
            self._has_learnt = True
            self._start_lap(now)
        elif seconds >= self._seconds:  # the whole run will be warm-up
            self.rate = steps / seconds
        if self.rate is not None or now < self._report_time:
            return self.rate is None
        self._report_time = now + _REPORT_SECONDS
        return self._report(Progress(0, 0, 0.0, ()))

    def _start_lap(self, now: float) -> None:
        self._lap_start = now
        self._steps_before_lap = self.model.num_timesteps

    def _has_enough_laps(self) -> bool:
        """Two laps will do if they are long because the rollouts are."""
        long_lap = 2 * _LAP_SHARE * self._seconds
        are_long = all(steps >= _LONG_ROLLOUT and seconds >= long_lap for steps, seconds in self._laps)
        return len(self._laps) >= (2 if are_long else _N_LAPS)


class _Watch(Callback):
    """Times a run, scores it along the way, and ends it at the threshold or when it is told to."""

    may_edit_policy = False

    def __init__(self, training: Training, learners: Learners, total: int, report: Report) -> None:
        self.progress = Progress(total, 0, 0.0, ())
        self.was_stopped = False
        self.has_reached = False
        self._training = training
        self._learners = learners
        self._report = report
        self._report_time = 0.0
        self._resumed = 0.0

    def on_training_start(self) -> None:
        self._resumed = time.monotonic()

    def on_update(self, update: Update) -> bool:
        total, _, seconds, looks = self.progress
        seconds += time.monotonic() - self._resumed
        steps = self.model.num_timesteps
        self.has_reached = self._is_at_threshold()
        goes_on = steps < total and not self.has_reached
        n_new_looks = 0
        if goes_on and not self._training.confirms:
            n_new_looks = sum(steps >= share * total for share in LOOKS) - len(looks)
        if n_new_looks:
            n_episodes = math.ceil(self._training.goal.eval_episodes / 2)
            score = self._training.score_of(self._learners, n_episodes, self.model.seed + _LOOK_SEEDS)
            looks += (score,) * n_new_looks
        self.progress = Progress(total, steps, seconds, looks)
        if goes_on and (n_new_looks or time.monotonic() >= self._report_time):
            self.was_stopped = not self._report(self.progress)
            self._report_time = time.monotonic() + _REPORT_SECONDS
        self._resumed = time.monotonic()
        return goes_on and not self.was_stopped

    def _is_at_threshold(self) -> bool:
        """Whether the last episodes of training reach the threshold, by the rule that a comparison has too."""
        goal = self._training.goal
        if goal.threshold is None:
            return False
        parts = self.model.parts
        window = window_for(parts.settings.stats_window_size)
        episodes = list(itertools.islice(reversed(parts.recent_episodes), window))
        scores = [episode.reward if goal.score is None else episode.info[goal.score] for episode in episodes]
        return len(scores) == window and goal.merit(math.fsum(scores) / window) >= goal.merit(goal.threshold)
