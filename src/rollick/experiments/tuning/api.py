"""`rollick.tune`, and what it shares with the command."""

import contextlib
import importlib.util
import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollick import checks
from rollick.errors import missing_extra
from rollick.experiments.pool import Pool, open_pool
from rollick.experiments.tuning.request import Request

if TYPE_CHECKING:
    from rollick.experiments.tuning.results import Tuning


def tune(
    env: Any,
    algo: Any = None,
    *,
    minutes: float = 10.0,
    steps: float | None = None,
    space: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    score: str | None = None,
    minimize: bool = False,
    threshold: float | None = None,
    seeds: int = 5,
    seed: int | None = None,
    config: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    eval_episodes: int = 20,
    n_jobs: int | None = None,
    backend: str = "process",
    ray_options: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    **settings: Any,
) -> "Tuning":
    """Search for good settings on all cores, and confirm the best few and the defaults on fresh seeds.

    Args:
        env: An id, an environment's class, or a function that makes one.
        algo: An algorithm's name, which starts from the environment's preset if there is one, or its class. By default
            that of `config`, or else PPO.
        minutes: The time for all of it, the confirmation included.
        steps: The environment steps of each run. By default every run gets the same time.
        space: A dict or a file that narrows the algorithm's ready space, or with `replace` takes its place. A setting
            has a list of choices, a range such as `{"low": 1e-4, "high": 1e-2, "log": True}`, or one value.
        score: A key of `info`, whose value at an episode's end counts in place of the return.
        minimize: Lower scores are better.
        threshold: Aim at the least time to this score, and not at the best score.
        seeds: How many fresh seeds each finalist is confirmed on.
        seed: Decides the runs' seeds and the search's draws. By default one is drawn.
        config: A settings file to start from, in place of the defaults.
        out: The folder for best.yaml, agent.zip and summary.json. By default a new one in runs/. If it holds an
            earlier search, that goes on.
        eval_episodes: How many episodes a run's score is the mean of.
        n_jobs: How many runs at once. By default one for each core.
        backend: Where the runs go: to "process"es of this machine, or to a "ray" cluster as tasks.
        ray_options: The Ray cluster's address, and each run's resources.
        progress_bar: Show the progress, and the time left.
        **settings: Settings that are fixed, and so not searched, such as `n_envs=8` or `compile_env="auto"`.
            `preset=False`, `policy` and `env_kwargs` pass too.
    """
    request = Request(
        options=list(settings.items()) + ([] if algo is None else [("algo", algo)]),
        minutes=minutes,
        steps=checks.optional(checks.whole())("steps", steps),
        space=_as_path("space", space) if isinstance(space, str | os.PathLike) else space,
        score=score,
        minimize=minimize,
        threshold=threshold,
        seeds=seeds,
        seed=seed,
        config=None if config is None else _as_path("config", config),
        out=None if out is None else _as_path("out", out),
        eval_episodes=eval_episodes,
        say=print if checks.flag("progress_bar", progress_bar) else None,
        python_env=env,
    )
    if env is None:
        raise checks.refuse("env", env, "an id, a class or a factory")
    return carry_out(request, backend, n_jobs, ray_options)


def _as_path(name: str, given: object) -> Path:
    return Path(os.path.expanduser(checks.path(name, given)))


def carry_out(request: Request, backend: str, n_jobs: int | None, ray_options: Mapping[str, Any] | None) -> "Tuning":
    """Search, confirm, and write the results."""
    _require_optuna()
    with open_pool(backend, n_jobs, ray_options) as pool:  # first, so that its processes import while this one does
        return _tune_in(pool, request)


def searched_space(request: Request) -> dict[str, object]:
    """The entries of a file that gives the space of this request."""
    _require_optuna()
    from rollick.experiments.tuning import problem

    space, _ = problem.understand(request)
    return space.as_json()


def _require_optuna() -> None:
    if importlib.util.find_spec("optuna") is None:
        raise missing_extra("Tuning", "tune")


def _tune_in(pool: Pool, request: Request) -> "Tuning":
    from rollick.experiments.comparison.wording import counted
    from rollick.experiments.runs import default_folders
    from rollick.experiments.tuning import ledger, problem, results, schedule
    from rollick.files.codec import describe
    from rollick.logging.display import Display, duration
    from rollick.seeding import fresh_seed

    say = request.say or (lambda message: None)
    space, goal = problem.understand(request)
    plan = space.start
    folder = request.out or ledger.first_free(default_folders(plan.env, f"{plan.algorithm.__name__}_tuning"))
    with ledger.claimed(folder):
        earlier = ledger.stored_state(folder)
        seed = plan.settings["seed"]
        if seed is None:
            seed = fresh_seed() if earlier is None else earlier.seed
        described = problem.described(request, space, goal) | {"seed": seed}
        run_seconds = schedule.run_seconds(request.minutes, pool.n_jobs) if request.steps is None else None
        state = ledger.State(json.loads(json.dumps(described, default=describe)), seed, request.minutes, run_seconds)
        book = ledger.Ledger(folder, state)
        if book.state.seconds is not None:
            say(f"The search in {folder} is over. More --minutes take it further.")
            return results.conclude(space, goal, book, book.state.seconds)

        length = f"{request.steps:,} steps" if request.steps else f"about {book.state.run_seconds:,.1f} s of training"
        say(f"Tuning {plan.algorithm.__name__} on {plan.env.id} for {duration(60 * request.minutes)}, in {folder}.")
        say(f"Seed {seed}. It starts from {plan.origin}, with {counted(pool.n_jobs, 'run')} at once, each of {length}.")
        say(f"It searches {', '.join(space.as_json())}.")
        if book.records:
            say(f"It goes on after {counted(len(book.records), 'run')} and {duration(book.seconds_before)}.")
        work = schedule.Schedule(space, goal, book, pool, request.seeds, request.started)
        with contextlib.ExitStack() as stack:
            display = None if request.say is None else stack.enter_context(contextlib.closing(Display()))
            try:
                work.run(display)
            except KeyboardInterrupt:
                say(f"To go on, repeat the command with --out {shlex.quote(str(folder))}")
                raise
        pool.close()
        tuning = results.conclude(space, goal, book, work.clock())
        book.state.seconds = tuning.seconds
        book.save_state()
        return tuning
