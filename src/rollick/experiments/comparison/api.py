"""`rollick.compare`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollick import checks
from rollick.errors import ConfigError
from rollick.experiments.comparison.entrants import from_python, named
from rollick.experiments.comparison.report import Comparison
from rollick.experiments.comparison.running import Arrangements, run_comparison
from rollick.experiments.config.envs import EnvPlan
from rollick.experiments.runs import Upkeep


def compare(
    env: Any,
    entrants: Sequence[Any] | Mapping[str, Any],
    *,
    steps: float | None = None,
    seeds: int | Iterable[int] = 5,
    threshold: float | None = None,
    out: str | os.PathLike[str] | None = None,
    eval_episodes: int = 20,
    checkpoints: bool = True,
    n_jobs: int | None = None,
    backend: str = "process",
    ray_options: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    **settings: Any,
) -> Comparison:
    """Train each entrant on each seed, on all cores, and report how they compare.

    Each run has the bits that it would have alone. One that raises or diverges is recorded, and the others go on.

    Args:
        env: An id, an environment's class, or a function that makes one.
        entrants: A list, or a dict by name. An entrant is an algorithm's name or a settings file, which mean what they
            do on the command line, presets included; an algorithm's class; a dict of settings, with "algo" and
            optionally "steps"; or a function with the arguments `env` and `seed` that returns a model.
        steps: The environment steps of each run. By default the preset's or the file's, or else 100,000.
        seeds: How many, counted from 0, or the seeds themselves.
        threshold: The return to give the steps and seconds to. By default the id's `reward_threshold`, if it has one.
        out: The folder for the runs, summary.json and report.html. By default a new one in runs/. If it holds runs of
            an earlier call, finished ones are kept and interrupted ones go on.
        eval_episodes: How many episodes a run's score is the mean of. With 0, its last training episodes count.
        checkpoints: Write them, so that an interrupted run needn't start anew.
        n_jobs: How many runs at once. By default one for each core.
        backend: Where the runs go: to "process"es of this machine, or to a "ray" cluster as tasks.
        ray_options: The Ray cluster's address, and each run's resources.
        progress_bar: Show the runs' progress, and the time left.
        **settings: Settings for all entrants, such as `n_envs=8`, `env_kwargs={"size": 5}` or `preset=False`.
    """
    if "seed" in settings:
        raise ConfigError("compare has seeds, and no seed. Give a number of seeds, or a list of them.")
    if "total_timesteps" in settings:
        raise ConfigError("The length of compare's runs is called steps.")
    how = Arrangements(
        seeds=_checked_seeds(seeds),
        threshold=threshold,
        out=None if out is None else Path(checks.path("out", out)),
        upkeep=Upkeep(eval_episodes=checks.whole(low=0)("eval_episodes", eval_episodes)),
        checkpoints=checks.flag("checkpoints", checkpoints),
        backend=backend,
        n_jobs=n_jobs,
        ray_options=ray_options,
        say=print if checks.flag("progress_bar", progress_bar) else None,
    )
    n_steps = checks.optional(checks.whole())("steps", steps)
    env_plan = EnvPlan.of(env)
    by_name = {name: from_python(given, env_plan, n_steps, settings) for name, given in _by_name(entrants).items()}
    return run_comparison(by_name, how)


def _checked_seeds(seeds: object) -> list[int]:
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        return list(range(checks.whole()("seeds", seeds)))
    listed = [checks.whole(low=0)("seed", seed) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise checks.refuse("seeds", listed, "a number of seeds, or a list of different ones")
    return listed


def _by_name(entrants: object) -> dict[str, object]:
    if not isinstance(entrants, Mapping | list | tuple) or not entrants:
        raise checks.refuse("entrants", entrants, "a list of entrants, or a dict of them by name")
    by_name = checks.mapping("entrants", entrants) if isinstance(entrants, Mapping) else named(entrants)
    if len({name.casefold() for name in by_name}) < len(by_name):  # their folders would be one on some systems
        raise ConfigError(f"The entrants' names {list(by_name)} must differ in more than their letter case.")
    return by_name
