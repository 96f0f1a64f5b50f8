"""Carrying out a comparison: every entrant on every seed, and then the report."""

import contextlib
import math
import shutil
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium

from rollick import checks
from rollick.envs.source import IdFactory
from rollick.errors import ConfigError, RollickError
from rollick.experiments import runs
from rollick.experiments.comparison import folders
from rollick.experiments.comparison.entrants import Entrant
from rollick.experiments.comparison.page import page
from rollick.experiments.comparison.progress import Progress, RunKey
from rollick.experiments.comparison.report import Comparison
from rollick.experiments.comparison.results import EntrantResult, RunResult
from rollick.experiments.comparison.training import ERROR, Training
from rollick.experiments.comparison.wording import counted, failure_in_words, number
from rollick.experiments.config.envs import EnvPlan
from rollick.experiments.pool import Failed, Finished, Reported, Started, open_pool
from rollick.files import archive
from rollick.logging.display import Display, duration
from rollick.logging.outputs import printable
from rollick.sampling.backends.ray import check_options
from rollick.training.signals import Signals

SUMMARY = "summary.json"
PAGE = "report.html"


@dataclass(kw_only=True)
class Arrangements:
    """How a comparison is carried out. Making this object checks it.

    Attributes:
        seeds: Those that each entrant trains on.
        threshold: The return to time the runs to. By default the one that the environment is registered with.
        out: The folder. By default a new one in runs/.
        backend, n_jobs, ray_options: The arguments of the pool.
        say: Shows messages. With None there are none, and no display of progress.
    """

    seeds: Sequence[int]
    threshold: float | None = None
    out: Path | None = None
    upkeep: runs.Upkeep = field(default_factory=runs.Upkeep)
    checkpoints: bool = True
    backend: str = "process"
    n_jobs: int | None = None
    ray_options: Mapping[str, Any] | None = None
    say: runs.Say | None = None

    def __post_init__(self) -> None:
        self.threshold = checks.optional(checks.real(-math.inf))("threshold", self.threshold)
        self.backend = checks.one_of("process", "ray")("backend", self.backend)
        self.n_jobs = checks.optional(checks.whole())("n_jobs", self.n_jobs)
        self.ray_options = check_options("ray_options", self.ray_options)
        if self.ray_options and self.backend != "ray":
            raise ConfigError("ray_options has an effect only with backend='ray'.")


def run_comparison(entrants: Mapping[str, Entrant], how: Arrangements, is_alone: bool = False) -> Comparison:
    """Make the runs that the folder lacks, write the report, and return it. It is an error if no run finishes.

    Each entrant's runs lie in a folder of its own, unless it `is_alone`.
    """
    env = _common_env(entrants)
    threshold = _registered_threshold(entrants) if how.threshold is None else how.threshold
    what = next(iter(entrants)) if is_alone else "compare"
    with folders.claimed(how.out, env, what) as folder:
        parents = {name: folder if is_alone else folder / folders.folder_name(name) for name in entrants}
        outdated = []
        for name, entrant in entrants.items():
            outdated += folders.outdated_failures(name, entrant, how.upkeep, parents[name])
        for place in outdated:
            shutil.rmtree(place)
        # Seed by seed, so that every entrant's speed is soon known.
        places = {RunKey(name, seed): parents[name] / f"seed-{seed}" for seed in how.seeds for name in entrants}
        results = {
            key: folders.finished_run(place, key.seed) for key, place in places.items() if folders.is_finished(place)
        }
        _announce(entrants, how, env, folder, n_finished=len(results))
        to_do = {key: place for key, place in places.items() if key not in results}
        if to_do:
            try:
                results |= _run_all(entrants, to_do, how, n_earlier=len(results))
            except (KeyboardInterrupt, SystemExit):
                _say(how, f"Finished runs are kept. To go on, repeat this with the same options and --out {folder}")
                raise

        by_name = {}
        for name, entrant in entrants.items():
            own_runs = [results[RunKey(name, seed)] for seed in how.seeds]
            by_name[name] = EntrantResult(name, entrant.origin, entrant.steps, threshold, own_runs)
        comparison = Comparison(env.id, folder, threshold, by_name)
        runs.write_json(folder / SUMMARY, comparison.as_json())
        with archive.atomically(folder / PAGE) as file:
            file.write(page(comparison).encode())
    if all(result.error is not None for result in results.values()):
        first = results[next(iter(places))]
        raise RollickError(f"Every run failed. This is why the first did ({first.folder / ERROR}):\n{first.error}")
    return comparison


def _run_all(
    entrants: Mapping[str, Entrant], places: Mapping[RunKey, Path], how: Arrangements, n_earlier: int
) -> dict[RunKey, RunResult]:
    """Make a run in each of the `places`, as many at once as the pool takes."""
    results: dict[RunKey, RunResult] = {}
    progress = Progress({key: entrants[key.name].steps for key in places}, n_earlier)
    with (
        Signals(may_interrupt=lambda seconds_waited: True),  # so that SIGTERM too leaves the runs time to save
        contextlib.closing(Display()) as display,
        open_pool(how.backend, how.n_jobs, how.ray_options, n_tasks=len(places)) as pool,
    ):
        digests = {name: runs.env_digest(entrant.env) for name, entrant in entrants.items()}
        tasks = {}
        for key, place in places.items():
            tasks[key] = Training(
                name=key.name,
                entrant=entrants[key.name],
                seed=key.seed,
                folder=place.absolute(),
                env_digest=digests[key.name],
                upkeep=how.upkeep,
                checkpoints=how.checkpoints,
                shares_files=pool.shares_files,
            )
            pool.submit(key, tasks[key])
        while pool.n_unfinished:
            for event in pool.wait():
                assert isinstance(event.key, RunKey)
                key = event.key
                if isinstance(event, Started):
                    progress.note_start(key)
                elif isinstance(event, Reported):
                    progress.note_steps(key, event.value)
                else:
                    results[key] = _conclude(event, tasks[key], places[key], how)
                    progress.note_end(key, has_finished=isinstance(event, Finished))
            if how.say is not None and (display.is_due or not pool.n_unfinished):
                display.show(progress.share_done, progress.status(pool.n_jobs), progress.details())
    return results


def _conclude(event: Finished | Failed, task: Training, folder: Path, how: Arrangements) -> RunResult:
    """Store and announce how a run has ended."""
    run_name = f"{printable(task.name)}, seed {task.seed}"
    if isinstance(event, Failed):
        warnings.warn(f"{run_name} failed: {failure_in_words(event.error)} See {folder / ERROR}", stacklevel=5)
        return folders.failed_run(folder, task.seed, event.error, event.details)
    task.store(event.value)
    result = folders.finished_run(folder, task.seed)
    score = "no score" if result.score is None else f"score {number(result.score)}"
    _say(how, f"{run_name}: {score}, after {duration(result.curve[-1].seconds)} of training.")
    return result


def _announce(entrants: Mapping[str, Entrant], how: Arrangements, env: EnvPlan, folder: Path, n_finished: int) -> None:
    _say(how, f"Training on {env.id} with {counted(len(how.seeds), 'seed')}, in {folder}.")
    for name, entrant in entrants.items():
        _say(how, f"{printable(name)}: {entrant.steps:,} steps. Settings from {entrant.origin}.")
    if n_finished:
        _say(how, f"The folder has {counted(n_finished, 'finished run')} already.")


def _say(how: Arrangements, message: str) -> None:
    if how.say is not None:
        how.say(message)


def _common_env(entrants: Mapping[str, Entrant]) -> EnvPlan:
    """The first entrant's environment. Scores of another can't be compared with its own."""
    (first_name, first), *others = entrants.items()
    for name, entrant in others:
        if entrant.env.id != first.env.id:
            raise ConfigError(
                f"{first_name} is for {first.env.id}, and {name} for {entrant.env.id}. Name one environment for all."
            )
        if repr((entrant.env.kwargs, entrant.env.wrappers)) != repr((first.env.kwargs, first.env.wrappers)):
            warnings.warn(
                f"{first_name} and {name} give the environment different arguments or wrappers. Each is scored with "
                "its own, so make sure that their returns mean the same.",
                stacklevel=4,
            )
    return first.env


def _registered_threshold(entrants: Mapping[str, Entrant]) -> float | None:
    """Gymnasium's `reward_threshold`, if all entrants have the environment just as it is registered."""
    envs = [entrant.env for entrant in entrants.values()]
    if not all(isinstance(env.given, str) for env in envs):
        return None
    spec = gymnasium.registry.get(IdFactory.find(envs[0].id).id)
    return None if spec is None or spec.reward_threshold is None else float(spec.reward_threshold)
