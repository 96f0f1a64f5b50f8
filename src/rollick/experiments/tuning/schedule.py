"""Keeping the pool busy with the search and then with the confirmation, so that both end in time."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Sequence

from rollick.errors import ConfigError, RollickError
from rollick.experiments.comparison.wording import counted
from rollick.experiments.config.values import spelt
from rollick.experiments.pool import Event, Failed, Finished, Pool, Reported
from rollick.experiments.tuning import search
from rollick.experiments.tuning.ledger import DEFAULTS, Ending, Ledger, Record
from rollick.experiments.tuning.runs import Goal, Outcome, Progress, Training
from rollick.experiments.tuning.space import Point, Space
from rollick.logging.display import Display, duration

FRESH_SEEDS = 100
"""The confirmation's seeds start this far above the search's."""

_RUNS_IN_ALL = 56  # of full length: about 20 for the confirmation, and the rest for some 40 candidates
_FEWEST_RUNS_A_JOB = 10  # so that many cores give a wider search, and not only longer runs
_SAFETY = 1.1  # on the time that the confirmation is expected to take
_MOST_RESERVED = 0.5  # of the time, for the confirmation
_FEWEST_SEEDS = 3  # finalists are dropped before each gets fewer seeds than this
_LONGEST_RUN = 0.125  # of the time, for each of up to two jobs, so that three seeds fit into the confirmation
_LONGEST_DEFAULT_RUN = 0.45  # of the time, since the defaults run once in the search and once more to be confirmed
_SLOWEST = 5  # times the median run
_CLOSING_SECONDS = 8.0
_CANDIDATES_A_RERUN = 5
_HOPELESS = 6  # runs, if all have failed


def run_seconds(minutes: float, n_jobs: int) -> float:
    """How long each run trains, where no number of steps is given."""
    return 60 * minutes / max(_RUNS_IN_ALL / n_jobs, _FEWEST_RUNS_A_JOB)


@dataclasses.dataclass
class _Run:
    """A run in the pool.

    Attributes:
        may_be_pruned: True for the first run of any settings but the defaults.
        stopped: Why it has been told to stop, if it has.
    """

    candidate: int
    confirms: bool
    seed: int
    point: Point | None
    may_be_pruned: bool = False
    progress: Progress = Progress(0, 0, 0.0, ())
    stopped: Ending | None = None

    @property
    def key(self) -> tuple[int, int]:
        return self.candidate, self.seed


class Schedule:
    """Runs a search and its confirmation, from wherever the ledger has got to.

    Args:
        n_seeds: How many fresh seeds each finalist is to get.
        started: The reading of `time.monotonic` from which this call's time counts.
    """

    def __init__(self, space: Space, goal: Goal, ledger: Ledger, pool: Pool, n_seeds: int, started: float) -> None:
        self._space = space
        self._goal = goal
        self._ledger = ledger
        self._state = ledger.state
        self._pool = pool
        self._n_seeds = n_seeds
        self._started = started
        self._budget = 60 * ledger.state.minutes
        self._running: dict[object, _Run] = {}
        self._searched = ledger.searched()
        self._is_exhausted = False

    def clock(self) -> float:
        """The seconds spent so far, those of earlier calls included."""
        return self._ledger.seconds_before + time.monotonic() - self._started

    def run(self, display: Display | None) -> None:
        """Return when the confirmation is over, or the time is. The pool may then still have runs."""
        while self._time_left() > 0:
            self._stop_late_runs()
            while len(self._running) < self._pool.n_jobs and (run := self._next_run()) is not None:
                self._submit(run)
            if self._state.finalists is not None and not self._confirming() and self._next_confirmation() is None:
                return
            for event in self._pool.wait():
                self._handle(event)
            if display is not None and display.is_due:
                self._show(display)
        if self._state.finalists is None:
            self._choose_finalists()

    # What runs next.

    def _next_run(self) -> _Run | None:
        if self._state.finalists is None:
            run = self._next_in_search()
            if run is not None:
                return run
            if all(run.confirms or run.stopped for run in self._running.values()):
                self._choose_finalists()
        return self._next_confirmation()

    def _next_in_search(self) -> _Run | None:
        seed = self._state.seed
        busy = {run.candidate: run for run in self._running.values() if not run.confirms}
        known = self._searched.keys() | busy.keys()
        if DEFAULTS not in known:
            return _Run(DEFAULTS, confirms=False, seed=seed, point=None)
        usual_cost = self._usual_cost()
        spare = self._time_left() - self._reserve() - usual_cost
        if spare <= 0:
            return None

        n_reruns = sum(len(runs) - 1 for runs in self._searched.values()) + len(self._searched.keys() & busy.keys())
        is_closing = spare < usual_cost * search.N_LEADERS / self._pool.n_jobs
        rerun = None
        leader = search.promising(self._searched, self._goal, busy)
        if leader is not None:
            runs = self._searched[leader]
            rerun = _Run(leader, confirms=False, seed=seed + len(runs), point=runs[0].point)
        is_rerun_due = is_closing or (n_reruns + 1) * _CANDIDATES_A_RERUN < len(self._searched)
        if self._is_exhausted or (rerun is not None and is_rerun_due):
            return rerun

        candidate = max(known) + 1
        points = [run.point for run in busy.values() if run.point is not None]
        point = search.propose(self._space, self._searched, points, self._goal, seed=(seed, candidate))
        if point is None:
            self._is_exhausted = True
            return rerun
        return _Run(candidate, confirms=False, seed=seed, point=point, may_be_pruned=True)

    def _choose_finalists(self) -> None:
        finalists = search.leaders(self._searched, self._goal)
        n_seeds = min(self._n_seeds, _FEWEST_SEEDS)
        while len(finalists) > 1 and self._confirmation_time(finalists, n_seeds) > max(self._time_left(), 0):
            finalists.pop()
        self._state.finalists = finalists
        self._ledger.save_state()

    def _next_confirmation(self) -> _Run | None:
        """Seed by seed, so that all have had the same if the time runs out. The defaults may start early."""
        if DEFAULTS not in self._searched:
            return None
        candidates = [DEFAULTS, *(self._state.finalists or ())]
        first_seed = self._state.seed + FRESH_SEEDS
        ended = {(record.candidate, record.seed) for record in self._ledger.records if record.confirms}
        for seed, candidate in itertools.product(range(first_seed, first_seed + self._n_seeds), candidates):
            if (candidate, seed) not in ended and (candidate, seed) not in self._running:
                return _Run(candidate, confirms=True, seed=seed, point=self._searched[candidate][0].point)
        return None

    def _confirming(self) -> bool:
        return any(run.confirms for run in self._running.values())

    def _submit(self, run: _Run) -> None:
        plan = self._space.plan_at(run.point)
        plan.settings["seed"] = run.seed
        seconds = self._state.run_seconds
        totals = [record.total for record in self._ledger.records if record.candidate == run.candidate and record.total]
        if totals:  # the first run has settled the length
            plan.total_timesteps = totals[0]
            seconds = None
        self._pool.submit(run.key, Training(plan, self._goal, seconds, run.confirms))
        self._running[run.key] = run

    # What becomes of a run.

    def _handle(self, event: Event) -> None:
        run = self._running[event.key]
        if isinstance(event, Reported):
            has_new_look = len(event.value.looks) > len(run.progress.looks)
            run.progress = event.value
            self._judge(run, has_new_look)
        elif isinstance(event, Finished):
            outcome: Outcome = event.value
            ending = run.stopped if run.stopped and outcome.score is None else "finished"
            self._record(run, ending, outcome)
        elif isinstance(event, Failed):
            self._record(run, "failed", Outcome(run.progress), event.error, event.details)
            self._give_up_if_all_fail()

    def _judge(self, run: _Run, has_new_look: bool) -> None:
        progress = run.progress
        if run.confirms or run.stopped:
            return
        if run.candidate == DEFAULTS and self._takes_over(progress, _LONGEST_DEFAULT_RUN * self._budget):
            raise ConfigError(
                f"With the defaults, a run of {progress.total:,} steps takes about {duration(_whole_time(progress))}, "
                f"so {duration(self._budget)} can't hold a search and its confirmation. Give more --minutes or fewer "
                "--steps. Without --steps, the runs are made to fit."
            )
        if not run.may_be_pruned:
            return
        is_behind = has_new_look and search.is_behind(progress, self._searched, self._goal)
        if is_behind or search.is_outrun(progress, self._searched):
            self._stop(run, "pruned")
        elif self._takes_over(progress, self._longest_run()):
            self._stop(run, "too slow")

    def _takes_over(self, progress: Progress, seconds: float) -> bool:
        """Whether a run will train for longer than this. The start of a run says little of its speed."""
        if self._goal.threshold is not None:  # it may end at any step
            return progress.seconds > seconds
        return progress.seconds > seconds / 4 and _whole_time(progress) > seconds

    def _longest_run(self) -> float:
        finished = [record for record in self._ledger.records if record.ending == "finished"]
        longest = _LONGEST_RUN * min(self._pool.n_jobs, 2) * self._budget
        if len(finished) >= search.N_LEADERS and self._goal.threshold is None:
            longest = min(longest, _SLOWEST * self._usual_cost())
        return longest

    def _stop_late_runs(self) -> None:
        if self._state.finalists is None and self._time_left() < self._reserve() / _SAFETY:
            for run in self._running.values():
                if not (run.confirms or run.stopped or run.candidate == DEFAULTS):
                    self._stop(run, "out of time")

    def _stop(self, run: _Run, ending: Ending) -> None:
        run.stopped = ending
        self._pool.stop(run.key)

    def _record(self, run: _Run, ending: Ending, outcome: Outcome, error: str = "", details: str = "") -> None:
        del self._running[run.key]
        settings = self._space.plan_at(run.point).settings
        record = Record(
            candidate=run.candidate,
            confirms=run.confirms,
            seed=run.seed,
            point=run.point,
            settings={key.name: spelt(key.find(settings)) for key in self._space.dimensions},
            ending=ending,
            clock=self.clock(),
            total=outcome.progress.total,
            steps=outcome.progress.steps,
            seconds=outcome.progress.seconds,
            overhead=outcome.overhead,
            looks=list(outcome.progress.looks),
            score=outcome.score,
            reached=outcome.reached,
            error=error,
            details=details,
        )
        self._ledger.add(record, outcome.agent)
        self._searched = self._ledger.searched()

    def _give_up_if_all_fail(self) -> None:
        records = self._ledger.records
        has_trained = any(run.progress.looks for run in self._running.values())
        if len(records) >= _HOPELESS and all(record.ending == "failed" for record in records) and not has_trained:
            self._ledger.forget_all()
            raise RollickError(f"The first {len(records)} runs have all failed. The first: {records[0].error}")

    # Time.

    def _time_left(self) -> float:
        """The seconds that runs may still take. The rest is for the results, and for Python's start and exit."""
        return self._budget - min(0.08 * self._budget, _CLOSING_SECONDS) - self.clock()

    def _usual_cost(self) -> float:
        """The seconds for which a whole run takes up a job."""
        costs = [record.seconds + record.overhead for record in self._ledger.records if record.ending == "finished"]
        return statistics.median(costs or [self._state.run_seconds or 0.0])

    def _cost_of(self, candidate: int) -> float:
        """The seconds for which a run of this candidate takes up a job."""
        finished = [run for run in self._searched.get(candidate, ()) if run.ending == "finished"]
        if not finished:
            return self._usual_cost()
        return max(run.seconds for run in finished) + min(run.overhead for run in finished)

    def _confirmation_time(self, finalists: Sequence[int], n_seeds: int, n_unknown: int = 0) -> float:
        """How long the rest of the confirmation takes, if `n_unknown` further finalists are yet to be found."""
        costs = [self._usual_cost()] * (n_unknown * n_seeds)
        for candidate in (DEFAULTS, *finalists):
            n_ended = len(self._ledger.runs_of(candidate, confirming=True))
            costs += [self._cost_of(candidate)] * (n_seeds - n_ended)
        longest = max(costs, default=0.0)
        return max(longest, sum(costs) / self._pool.n_jobs + longest / 2)

    def _reserve(self) -> float:
        """The seconds that the search leaves to the confirmation."""
        leaders = search.leaders(self._searched, self._goal)
        needed = self._confirmation_time(leaders, self._n_seeds, n_unknown=search.N_LEADERS - len(leaders))
        return min(_SAFETY * needed, _MOST_RESERVED * self._budget)

    def _show(self, display: Display) -> None:
        """Show the counts and the time left, but no score: the search's best is partly luck."""
        left = max(self._time_left(), 0.0)
        finalists = self._state.finalists
        records = self._ledger.records
        if finalists is None:
            status = f"Searching: {counted(len(self._searched), 'candidate')} tried"
        else:
            left = min(left, self._confirmation_time(finalists, self._n_seeds))
            candidates = (DEFAULTS, *finalists)
            n_ended = sum(record.confirms and record.candidate in candidates for record in records)
            status = f"Confirming: {n_ended} of {self._n_seeds * len(candidates)} runs done"
        n_stopped = sum(record.ending not in ("finished", "failed") for record in records)
        n_failed = sum(record.ending == "failed" for record in records)
        details = f"{counted(len(records), 'run')} in all, {n_stopped:,} stopped early, {n_failed:,} failed"
        display.show(self.clock() / (self.clock() + left), f"{status}, {duration(left)} left", details)


def _whole_time(progress: Progress) -> float:
    """The seconds that a run will have trained for at its end, at its speed so far."""
    return progress.seconds * progress.total / max(progress.steps, 1)
