"""The commands that train: `train`, `compare` and `tune`."""

import json
import time
from typing import TYPE_CHECKING

from rollick.cli.output import say
from rollick.cli.parameters import (
    Count,
    Imports,
    Players,
    Settings,
    Several,
    UserPath,
    Whole,
    named_values,
)
from rollick.errors import ConfigError

if TYPE_CHECKING:
    from rollick.experiments.comparison.report import Comparison


def train(
    env: str | None = None,
    /,
    *,
    algo: str | None = None,
    steps: str | None = None,
    seed: str | None = None,
    seeds: Count | None = None,
    config: UserPath | None = None,
    entry: str | None = None,
    preset: str | None = None,
    players: Players = None,
    out: UserPath | None = None,
    resume: UserPath | None = None,
    checkpoint_every: str | None = None,
    no_checkpoints: bool = False,
    log: list[str] | None = None,
    eval_episodes: Whole | None = None,
    threshold: float | None = None,
    jobs: Count | None = None,
    dry_run: bool = False,
    imports: Imports = None,
    settings: Settings = None,
) -> None:
    """Train an agent, evaluate it, and save it.

    Every setting of the algorithm is an option too, as in `--n-envs 8 --learning-rate lin_3e-4 --net-arch 256 256
    --normalize`. `--dry-run` lists them.

    Args:
        env: A Gymnasium or PettingZoo id. `module:Env-v0` imports the module first.
        algo: PPO (the default), A2C, TRPO, ARS, DQN, Rainbow, QRDQN, PQN, SAC, TQC, CrossQ, TD3 or DDPG.
        steps: How many environment steps to take. By default the preset's or the file's, or else 100k.
        seed: Decides the whole run. By default one is drawn.
        seeds: Make this many runs on all cores, with the seeds from --seed or 0 up, and report as `rollick compare`
            does. The same --out goes on with them. With --backend ray they are Ray tasks.
        config: A YAML, TOML or JSON file of settings, or one of RL Zoo's. It takes the place of the preset.
        entry: Which entry of a Zoo file to use. By default that of the environment.
        preset: Start from another environment's tuned settings. --no-preset starts from the defaults.
        players: In a game, AGENT=PLAYER for the agents that the model doesn't play: random, a run's folder, an agent's
            file, or learn for a further model with the same settings. `prey` stands for every prey_N.
        out: The run's folder, which must be new or empty. By default a new one in runs/.
        resume: Go on with the run in this folder, from its last checkpoint. It keeps all its options but --import.
        checkpoint_every: Steps between checkpoints. By default there is one a minute, one on Ctrl-C and one at the end.
        no_checkpoints: Write none. The run can't be resumed then.
        log: Log to stdout, json, tensorboard or wandb too, beside CSV. May be repeated.
        eval_episodes: How many episodes the final evaluation plays. By default 20.
        threshold: With --seeds, the return to report the steps and seconds to. By default the environment's own.
        jobs: With --seeds, how many runs at once. By default one for each core.
        dry_run: Print the resolved settings as JSON, and train nothing.
        imports: Import this module first, and let the settings file name its wrappers. May be repeated.
    """
    from rollick.experiments import runs
    from rollick.experiments.comparison.options import PoolOptions
    from rollick.experiments.config.plan import resolve, step_count

    options = _run_options(
        {"env": env, "algo": algo, "steps": steps, "seed": seed, "preset": preset}, players, settings
    )
    formats = [name for listed in log or () for name in listed.split(",")]
    checkpoint_steps = None if checkpoint_every is None else step_count("--checkpoint-every", checkpoint_every)
    if no_checkpoints and (resume or checkpoint_steps):
        raise ConfigError("--no-checkpoints goes with neither --resume nor --checkpoint-every.")
    if resume and (config or entry or out):
        raise ConfigError("A resumed run has its settings and its folder, so leave out --config, --entry and --out.")
    if seeds is None and (threshold is not None or jobs):
        raise ConfigError("--threshold and --jobs have an effect only with --seeds.")
    if seeds and resume:
        raise ConfigError(f"To go on with several seeds, repeat their command with --out {resume}, without --resume.")
    pool = PoolOptions.among(options) if seeds else None
    if pool is not None:
        options = list(pool.rest)

    if resume is None:
        plan = resolve(options, config, entry, imports=imports or (), dry_run=dry_run)
        upkeep = runs.Upkeep()
    else:
        plan = runs.resumed_plan(resume, options, imports or ())
        upkeep = runs.Upkeep.of(resume)
    upkeep = upkeep.changed(formats, eval_episodes=eval_episodes, checkpoint_every=checkpoint_steps)
    if dry_run:
        print(json.dumps(plan.as_json(), indent=2))
        return
    if seeds and pool is not None:
        from rollick.experiments.comparison.entrants import planned
        from rollick.experiments.comparison.running import Arrangements, run_comparison

        first_seed = plan.settings["seed"] or 0
        how = Arrangements(
            seeds=range(first_seed, first_seed + seeds),
            threshold=threshold,
            out=out,
            upkeep=upkeep,
            checkpoints=not no_checkpoints,
            backend=pool.backend,
            n_jobs=jobs,
            ray_options=pool.ray_options,
            say=say,
        )
        _report(run_comparison({plan.algorithm.__name__: planned(plan)}, how, is_alone=True))
        return
    path = runs.train(
        plan, out=resume or out, resumes=resume is not None, checkpoints=not no_checkpoints, upkeep=upkeep, say=say
    )
    say(f"Saved the agent as {path}")


def compare(
    env: str | None = None,
    /,
    *,
    algo: Several = None,
    config: Several = None,
    seeds: Count = 5,
    seed: Whole = 0,
    steps: str | None = None,
    threshold: float | None = None,
    entry: str | None = None,
    preset: str | None = None,
    players: Players = None,
    out: UserPath | None = None,
    jobs: Count | None = None,
    no_checkpoints: bool = False,
    log: list[str] | None = None,
    eval_episodes: Whole | None = None,
    dry_run: bool = False,
    imports: Imports = None,
    settings: Settings = None,
) -> None:
    """Train several algorithms or settings files on several seeds, and report which is better.

    Any setting, such as `--n-envs 8`, applies to all entrants. With `--backend ray` the runs are Ray tasks, and
    `--ray-options "dict(address='auto')"` names the cluster.

    Args:
        env: A Gymnasium or PettingZoo id. By default the one that the settings files name.
        algo: Entrants that are algorithms, each with its preset: `--algo ppo a2c dqn`.
        config: Entrants that are settings files: `--config small.yaml large.yaml`.
        seeds: How many runs each entrant gets.
        seed: The first of their seeds.
        steps: How many environment steps each run takes. By default its preset's or its file's, or else 100k.
        threshold: The return to report the steps and seconds to. By default the environment's own, if it has one.
        entry: Which entry of a Zoo file to use. By default that of the environment.
        preset: Start from another environment's tuned settings. --no-preset starts from the defaults.
        players: In a game, AGENT=PLAYER for the agents that the entrants don't play, as in `rollick train`.
        out: The folder, by default a new one in runs/. Finished runs in it are kept, and interrupted ones go on.
        jobs: How many runs at once. By default one for each core.
        no_checkpoints: Write none. An interrupted run then starts anew.
        log: Log to stdout, json, tensorboard or wandb too, beside CSV. May be repeated.
        eval_episodes: How many episodes a run's score is the mean of. By default 20.
        dry_run: Print each entrant's resolved settings as JSON, and train nothing.
        imports: Import this module first, and let settings files name its wrappers. May be repeated.
    """
    from rollick.experiments import runs
    from rollick.experiments.comparison.options import PoolOptions, entrants_of
    from rollick.experiments.comparison.running import Arrangements, run_comparison

    pool = PoolOptions.among(_run_options({"env": env, "steps": steps, "preset": preset}, players, settings))
    formats = [name for listed in log or () for name in listed.split(",")]
    how = Arrangements(
        seeds=range(seed, seed + seeds),
        threshold=threshold,
        out=out,
        upkeep=runs.Upkeep().changed(formats, eval_episodes=eval_episodes, checkpoint_every=None),
        checkpoints=not no_checkpoints,
        backend=pool.backend,
        n_jobs=jobs,
        ray_options=pool.ray_options,
        say=say,
    )
    entrants = entrants_of([*(algo or ()), *(config or ())], pool.rest, imports or (), entry)
    if dry_run:
        print(json.dumps({name: entrant.plan.as_json() for name, entrant in entrants.items()}, indent=2))
        return
    _report(run_comparison(entrants, how))


def tune(
    env: str | None = None,
    /,
    *,
    algo: str | None = None,
    minutes: float = 10.0,
    steps: str | None = None,
    space: UserPath | None = None,
    score: str | None = None,
    minimize: bool = False,
    threshold: float | None = None,
    seeds: Count = 5,
    seed: Whole | None = None,
    config: UserPath | None = None,
    entry: str | None = None,
    preset: str | None = None,
    players: Players = None,
    out: UserPath | None = None,
    jobs: Count | None = None,
    eval_episodes: Count = 20,
    dry_run: bool = False,
    imports: Imports = None,
    settings: Settings = None,
) -> None:
    """Search for good settings, and confirm the best few and the defaults on fresh seeds.

    Any setting that is given, such as `--n-envs 8` or `--compile-env auto`, is fixed and not searched. With
    `--backend ray` the runs are Ray tasks.

    Args:
        env: A Gymnasium or PettingZoo id. `module:Env-v0` imports the module first.
        algo: Any algorithm of `rollick train`. By default PPO.
        minutes: The time for all of it, the confirmation included.
        steps: How many environment steps each run takes. By default every run gets the same time.
        space: A YAML, TOML or JSON file that narrows or replaces the algorithm's ready search space.
        score: A key of the environment's info, whose value at an episode's end counts in place of the return.
        minimize: Lower values of that key are better.
        threshold: Aim at the least time to this score, and not at the best score.
        seeds: How many fresh seeds each finalist is confirmed on.
        seed: Decides the runs' seeds and the search's draws. By default one is drawn.
        config: A settings file to start from, in place of the preset or the defaults.
        entry: Which entry of a Zoo file to use. By default that of the environment.
        preset: Start from another environment's tuned settings. --no-preset starts from the defaults.
        players: In a game, AGENT=PLAYER for the agents that the model doesn't play: random, or a saved agent.
        out: The folder, by default a new one in runs/. If it holds an earlier search, that goes on.
        jobs: How many runs at once. By default one for each core.
        eval_episodes: How many episodes a run's score is the mean of.
        dry_run: Print the search space as JSON, in the form that --space takes, and train nothing.
        imports: Import this module first, and let the settings file name its wrappers. May be repeated.
    """
    started = time.monotonic()  # the imports count too
    from rollick.experiments.comparison.options import PoolOptions
    from rollick.experiments.config.checking import step_count
    from rollick.experiments.tuning import api
    from rollick.experiments.tuning.request import Request

    pool = PoolOptions.among(_run_options({"env": env, "algo": algo, "preset": preset}, players, settings))
    request = Request(
        options=list(pool.rest),
        minutes=minutes,
        steps=None if steps is None else step_count("--steps", steps),
        space=space,
        score=score,
        minimize=minimize,
        threshold=threshold,
        seeds=seeds,
        seed=seed,
        config=config,
        entry=entry,
        imports=imports or (),
        out=out,
        eval_episodes=eval_episodes,
        say=say,
        started=started,
    )
    if dry_run:
        print(json.dumps(api.searched_space(request), indent=2))
    else:
        say(f"\n{api.carry_out(request, pool.backend, jobs, pool.ray_options)}")


def _run_options(named: dict[str, str | None], players: Players, settings: Settings) -> list[tuple[str, object]]:
    """The options that decide a run, as names and values. Those of the `named` that weren't given are left out."""
    from rollick.experiments.config.players import parse_players

    options: list[tuple[str, object]] = [(name, value) for name, value in named.items() if value is not None]
    if players:
        options.append(("players", parse_players(players)))
    return [*options, *named_values(settings)]


def _report(comparison: "Comparison") -> None:
    from rollick.experiments.comparison.running import PAGE, SUMMARY

    say(f"\n{comparison}\n")
    say(f"Saved the report as {comparison.folder / PAGE}, and its figures as {comparison.folder / SUMMARY}")
