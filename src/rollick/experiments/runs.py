"""A run of `rollick train`, and the folder that holds its settings, versions, logs and agent."""

import contextlib
import functools
import importlib.metadata
import itertools
import json
import os
import platform
import re
import shlex
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rollick import catalogue, checks
from rollick.envs.outline import digest
from rollick.errors import ConfigError, EnvError
from rollick.experiments import trials
from rollick.experiments.config import files
from rollick.experiments.config.envs import EnvPlan, import_options
from rollick.experiments.config.plan import Plan, resolve
from rollick.experiments.config.players import WORDS, checked_players
from rollick.experiments.lineup import Learners, players_to_evaluate
from rollick.files import archive
from rollick.files.codec import describe
from rollick.logging.logger import Logger, check_formats
from rollick.logging.outputs import JsonLines, WeightsAndBiases
from rollick.persistence.agents import read_encoded_agent
from rollick.persistence.folder import checkpoints_in
from rollick.seeding import fresh_seed
from rollick.training.callbacks import Callback
from rollick.training.logged_settings import described
from rollick.training.model import Model

# What a run's folder holds, beside its logs.
SETTINGS = "settings.json"
UPKEEP = "upkeep.json"
VERSIONS = "versions.json"
CHECKPOINTS = "checkpoints"
AGENT = "agent.zip"
EVALUATION = "evaluation.json"

COMPARISON = "comparison.json"
"""The file that marks a folder of several runs."""

ENV_MAKING = "the environment's factory or arguments"
"""What messages call the things that `env_digest` stands for."""

_RECORDED_PACKAGES = ("torch", "numpy", "numba", "gymnasium", "pettingzoo", "mujoco", "ale-py", "ray")
_LOG_FILES = {"json": JsonLines.file_name, "tensorboard": "events.out.tfevents.*"}

Say = Callable[[str], None]
"""A function that shows a message to the user."""


class Upkeep(NamedTuple):
    """A run's options for logs, evaluation and checkpoints. None changes the agent, so they aren't among its settings.

    Attributes:
        formats: The formats to log in, beside CSV.
        eval_episodes: How many episodes the final evaluation plays. 0 skips it.
        checkpoint_every: Environment steps between checkpoints. None leaves that to the clock.
    """

    formats: Sequence[str] = ()
    eval_episodes: int = 20
    checkpoint_every: int | None = None

    @classmethod
    def of(cls, folder: Path) -> "Upkeep":
        """The options stored in a run's folder. Without any, the defaults, and the formats of the logs it has."""
        path = folder / UPKEEP
        if not path.exists():
            return cls([name for name, pattern in _LOG_FILES.items() if any(folder.glob(pattern))])
        try:
            return cls().changed(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{path} can't be used: {error}") from None

    def changed(self, formats: Sequence[str], eval_episodes: int | None, checkpoint_every: int | None) -> "Upkeep":
        """A checked copy, with `formats` added and with each number that isn't None in place of its own."""
        all_formats = check_formats([*self.formats, *formats])
        if eval_episodes is None:
            eval_episodes = self.eval_episodes
        else:
            eval_episodes = checks.whole(low=0)("eval_episodes", eval_episodes)
        if checkpoint_every is None:
            checkpoint_every = self.checkpoint_every
        else:
            checkpoint_every = checks.whole()("checkpoint_every", checkpoint_every)
        return Upkeep(all_formats, eval_episodes, checkpoint_every)


def train(plan: Plan, out: Path | None, resumes: bool, checkpoints: bool, upkeep: Upkeep, say: Say) -> Path:
    """Train a model, save it, evaluate it, and return the agent's file. Bad input leaves no folder behind.

    Args:
        plan: What to train. If it has no seed, one is drawn and written into it.
        out: The run's folder. By default a new one in runs/.
        resumes: Whether `out` holds a run to go on with. Otherwise it must be new or empty.
        checkpoints: Whether to write checkpoints.
        upkeep: The options for logs, evaluation and checkpoints.
        say: Shows messages to the user.
    """
    if out is not None and not resumes:
        require_unused(out, plan.env)
    if plan.settings["seed"] is None:
        plan.settings["seed"] = fresh_seed()
    plan.players = located(plan.players)
    folder, _ = carry_out(plan, Learners.of(plan), out, resumes, checkpoints, upkeep, say)
    return folder / AGENT


def carry_out(
    plan: Plan,
    learners: Learners,
    out: Path | None,
    resumes: bool,
    checkpoints: bool,
    upkeep: Upkeep,
    say: Say,
    watcher: Callback | None = None,
) -> tuple[Path, trials.Trial | None]:
    """The work of `train`, for models that have been made. Returns the run's folder, and any evaluation.

    A `watcher` takes the place of the display of progress.
    """
    with learners.lead as model:
        folder = out if out is not None and resumes else _new_folder(plan, upkeep, out)
        say(f"Training {plan.algorithm.__name__} on {plan.env.id} for {plan.total_timesteps:,} steps, in {folder}.")
        preset_hint = " --no-preset turns it off." if plan.preset and not resumes else ""
        say(f"Seed {model.seed}. Settings from {plan.origin}.{preset_hint}")
        say(f"It runs on the {model.engine} engine: {model.engine_reason}.")
        with contextlib.closing(_open_logger(folder, plan, upkeep)) as logger:
            model.set_logger(logger)
            callbacks = [] if watcher is None else [watcher]
            if resumes:
                callbacks.append(_Resumption(plan, upkeep, folder, say))
            try:
                model.learn(
                    plan.total_timesteps,
                    callback=callbacks,
                    progress_bar=watcher is None,
                    players=learners.players,
                    checkpoint_dir=folder / CHECKPOINTS if checkpoints else None,
                    checkpoint_every=upkeep.checkpoint_every,
                )
            except (KeyboardInterrupt, SystemExit, EnvError):
                if checkpoints_in(folder / CHECKPOINTS):
                    say(f"To go on from the last checkpoint: rollick train {_resume_options(folder, plan.env)}")
                raise
        for name, further in learners.further.items():
            further.save(folder / name)
            say(f"Saved a further learner as {folder / name}")
        model.save(folder / AGENT)
    if not upkeep.eval_episodes:
        return folder, None
    return folder, _evaluate(learners, plan.env, upkeep.eval_episodes, folder, say)


def _open_logger(folder: Path, plan: Plan, upkeep: Upkeep) -> Logger:
    logger = Logger(folder, ["csv", *upkeep.formats])
    for output in logger.outputs:
        if isinstance(output, WeightsAndBiases):
            output.config = plan.as_json()
    return logger


def _evaluate(learners: Learners, env: EnvPlan, n_episodes: int, folder: Path, say: Say) -> trials.Trial:
    """Evaluate the trained model, and store and report the result."""
    try:
        lead = learners.lead
        trial = trials.evaluate(learners.players or lead, env, n_episodes, seed=lead.seed + 1, scored=lead)
    except BaseException:
        say(f"The evaluation didn't finish. The agent is saved as {folder / AGENT}")
        raise
    write_json(folder / EVALUATION, trial.as_json())
    say(str(trial))
    return trial


class _Resumption(Callback):
    """Brings the folder in line with the checkpoint, once no other run can be writing to it."""

    def __init__(self, plan: Plan, upkeep: Upkeep, folder: Path, say: Say) -> None:
        self._plan = plan
        self._upkeep = upkeep
        self._folder = folder
        self._say = say

    def on_training_start(self) -> None:
        write_json(self._folder / UPKEEP, self._upkeep._asdict())
        done = self.model.num_timesteps
        if done >= self._plan.total_timesteps:
            self._say(f"The run has taken {done:,} steps already. A higher --steps takes it further.")
            return
        self._say(f"It goes on from step {done:,}." if done else "It has no checkpoint yet, so it starts anew.")
        self.model.logger.rewind(done)
        (self._folder / EVALUATION).unlink(missing_ok=True)
        write_json(self._folder / SETTINGS, self._plan.as_json())


def resumed_plan(folder: Path, options: Sequence[tuple[str, object]], imports: Sequence[str]) -> Plan:
    """The plan for going on with the run in `folder`. `options` may change only its length and where it takes place."""
    if (folder / COMPARISON).exists():
        raise ConfigError(f"{folder} holds several runs. To go on with them, repeat their command with --out {folder}.")
    if not is_run(folder):
        raise ConfigError(f"{folder} is not the folder of a run, since it lacks {SETTINGS} or {VERSIONS}.")
    if (folder / AGENT).exists() and not checkpoints_in(folder / CHECKPOINTS):
        raise ConfigError(f"{folder} has an agent but no checkpoint to go on from. Start a new run.")
    env_option = [(name, value) for name, value in options if name == "env"]  # so that its module needs no --import
    before = resolve(env_option, folder / SETTINGS, imports=imports).as_json()
    before["env"] = files.read(folder / SETTINGS).get("env")  # the stored id, which that option has outranked
    plan = resolve(options, folder / SETTINGS, imports=imports)
    plan.players = located(plan.players)
    changeable = ("total_timesteps", *plan.algorithm.settings_class.placement)
    for name, value in plan.as_json().items():
        if name not in changeable and value != before.get(name):
            new_run = shlex.join(["--config", str(folder / SETTINGS), *import_options(plan.env)])
            raise ConfigError(
                f"The run in {folder} has {name}={before.get(name)!r}, and can't go on with {value!r}. Leave that out, "
                f"or start a new run with {new_run}."
            )
    if plan.total_timesteps < before["total_timesteps"] and checkpoints_in(folder / CHECKPOINTS):
        raise ConfigError(
            f"The run in {folder} is one of {before['total_timesteps']:,} steps, and a resume can't shorten it to "
            f"{plan.total_timesteps:,}. Leave --steps out, or raise it."
        )
    plan.origin = str(folder / SETTINGS)
    return plan


def _newest_sound_checkpoint(folder: Path) -> Path | None:
    """A run's newest checkpoint that isn't damaged, or else its oldest, whose fault `load` then reports."""
    paths = checkpoints_in(folder / CHECKPOINTS)
    for path in paths[:-1]:
        try:
            read_encoded_agent(path)
        except archive.DamagedFileError as error:
            warnings.warn(f"{error} An older checkpoint is tried.", stacklevel=2)
        else:
            return path
    return paths[-1] if paths else None


def find_agent(given: Path) -> tuple[Path, Path | None]:
    """The file of an agent, and the folder of its run if it has one. `given` is such a file or such a folder."""
    if given.is_dir():
        path = given / AGENT if (given / AGENT).is_file() else _newest_sound_checkpoint(given)
        if path is None:
            raise ConfigError(f"{given} holds no {AGENT} and no checkpoint. Give a run's folder, or an agent's file.")
        if path.name != AGENT:
            warnings.warn(f"The run hasn't finished, so its checkpoint {path.name} is used.", stacklevel=2)
    else:
        path = archive.locate(given)
        if not path.is_file():
            raise ConfigError(f"There is no {given}. Give a run's folder, or an agent's file.")
    folder = path.parent
    if folder.name == CHECKPOINTS:
        folder = folder.parent
    return path, (folder if is_run(folder) else None)


def located(players: Mapping[str, str]) -> dict[str, str]:
    """The entries of `--players`, with the absolute path of its file for each saved agent or run."""
    return {
        name: player if player in WORDS else str(find_agent(Path(os.path.expanduser(player)))[0].resolve())
        for name, player in players.items()
    }


def find_players(
    model: Model, path: Path, folder: Path | None, env: EnvPlan, given: Mapping[str, str]
) -> Model | dict[Hashable, Any]:
    """Who plays when the `model` from `path` is evaluated: the players of the run in `folder`, or those `given`."""
    of_run = {} if folder is None else checked_players(files.read(folder / SETTINGS).get("players", {}))
    return players_to_evaluate(model, path, (folder or path.parent) / AGENT, env, of_run, located(given))


def find_env(
    folder: Path | None,
    env: str | None,
    kwargs: str | None,
    imports: Sequence[str],
    single_kwargs: Sequence[tuple[str, str]] = (),
) -> EnvPlan:
    """The environment of the run in `folder`, with its arguments and wrappers.

    `env` takes the place of its id, and is needed without a folder. `kwargs`, such as "dict(g=9.81)", adds arguments.
    So do `single_kwargs`, such as `("env_kwargs.g", "9.81")`.
    """
    if folder is None and env is None:
        raise ConfigError("Name the environment too, since only the folder of a run records it.")
    options = {"env": env, "env_kwargs": kwargs, "preset": False}
    given = [(name, value) for name, value in options.items() if value is not None]
    config = None if folder is None else folder / SETTINGS
    return resolve([*given, *single_kwargs], config, imports=imports).env


def env_digest(env: EnvPlan) -> str:
    """A few characters that tell apart environments of one name, whose factories or arguments differ.

    No settings file can hold a factory or an object. A function is known by its code and the numbers that it reads.
    """
    maker = env.maker
    arguments: list[object] = [env.kwargs]
    while isinstance(maker, functools.partial):
        arguments += [maker.args, maker.keywords]
        maker = maker.func
    return digest(json.dumps(described([maker, *arguments]), sort_keys=True))


def is_run(folder: Path) -> bool:
    """Whether `folder` is one that `rollick train` has made."""
    return (folder / SETTINGS).is_file() and (folder / VERSIONS).is_file()


def require_unused(folder: Path, env: EnvPlan) -> None:
    """Refuse a folder for a new run, unless it is empty or can be made."""
    if (folder / SETTINGS).exists():
        raise ConfigError(
            f"{folder} holds a run already. Give another --out, or go on with {_resume_options(folder, env)}."
        )
    for parent in folder.parents:
        if parent.is_file():
            raise ConfigError(f"{folder} can't be made, since {parent} is a file. Give another --out.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and is not an empty folder. Give another --out.")


def _resume_options(folder: Path, env: EnvPlan) -> str:
    """The options that go on with the run in `folder`, as they must be typed in a shell."""
    return shlex.join(["--resume", str(folder), *import_options(env)])


def _new_folder(plan: Plan, upkeep: Upkeep, out: Path | None) -> Path:
    """Claim `out`, or else the next free runs/ENV_ALGO_N, and store the run's settings, options and versions there."""
    candidates = default_folders(plan.env, plan.algorithm.__name__) if out is None else [out]
    for folder in candidates:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):  # of two runs that start at once, one gets the folder
            folder.mkdir(exist_ok=out is not None)
            (folder / SETTINGS).touch(exist_ok=False)
            write_json(folder / SETTINGS, plan.as_json())
            write_json(folder / UPKEEP, upkeep._asdict())
            write_json(folder / VERSIONS, _versions())
            return folder
    raise ConfigError(f"Another run has just taken {out}. Give another --out.")


def default_folders(env: EnvPlan, what: str) -> Iterator[Path]:
    """The folders runs/ENV_WHAT_1, runs/ENV_WHAT_2 and so on."""
    stem = re.sub(r"[^\w.-]+", "-", f"{env.id}_{what}")
    return (Path("runs", f"{stem}_{number}") for number in itertools.count(1))


def _versions() -> dict[str, str]:
    found = {"rollick": catalogue.VERSION, "python": platform.python_version(), "platform": platform.platform()}
    for package in _RECORDED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def write_json(path: Path, content: object) -> None:
    """Write a JSON file, wholly or not at all. An object that JSON can't hold is named."""
    text = json.dumps(content, indent=2, ensure_ascii=False, default=describe) + "\n"
    with archive.atomically(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # a lone surrogate, from a path, becomes JSON's escape
