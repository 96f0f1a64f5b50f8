"""A run of `rollick train`, and the folder that holds its settings, versions, logs and agent."""

import contextlib
import importlib.metadata
import itertools
import json
import platform
import re
import shlex
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rollick import catalogue, checks
from rollick.errors import ConfigError, EnvError
from rollick.experiments import trials
from rollick.experiments.config import files
from rollick.experiments.config.envs import EnvPlan
from rollick.experiments.config.plan import Plan, resolve
from rollick.files import archive
from rollick.logging.logger import Logger, check_formats
from rollick.logging.outputs import JsonLines, WeightsAndBiases
from rollick.persistence.folder import checkpoints_in
from rollick.seeding import fresh_seed
from rollick.training.callbacks import Callback

SETTINGS, VERSIONS, AGENT, EVALUATION = "settings.json", "versions.json", "agent.zip", "evaluation.json"
UPKEEP, CHECKPOINTS = "upkeep.json", "checkpoints"
_PACKAGES = ("torch", "numpy", "numba", "gymnasium", "pettingzoo", "mujoco", "ale-py", "ray")
_LOG_FILES = {"json": JsonLines.file_name, "tensorboard": "events.out.tfevents.*"}

Say = Callable[[str], None]


class Upkeep(NamedTuple):
    """What is done beside training. None of it changes the agent, so it is stored apart from the settings."""

    formats: Sequence[str] = ()
    eval_episodes: int = 20
    checkpoint_every: int | None = None

    @classmethod
    def of(cls, folder: Path) -> "Upkeep":
        """That of a run. One that has no record of it goes on with the logs that it has."""
        path = folder / UPKEEP
        if not path.exists():
            return cls([name for name, pattern in _LOG_FILES.items() if any(folder.glob(pattern))])
        try:
            return cls().changed(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{path} can't be used: {error}") from None

    def changed(self, formats: Sequence[str], eval_episodes: int | None, checkpoint_every: int | None) -> "Upkeep":
        """With more formats, and with the numbers that aren't None."""
        return Upkeep(
            check_formats([*self.formats, *formats]),
            self.eval_episodes if eval_episodes is None else checks.whole(0)("eval_episodes", eval_episodes),
            checks.optional(checks.whole())("checkpoint_every", checkpoint_every) or self.checkpoint_every,
        )


def train(plan: Plan, out: Path | None, resumes: bool, checkpoints: bool, upkeep: Upkeep, say: Say) -> Path:
    """Train, save the agent, evaluate it, and return its path. Bad input leaves no folder behind."""
    if out is not None and not resumes:
        _require_unused(out)
    if plan.settings["seed"] is None:
        plan.settings["seed"] = fresh_seed()
    with plan.algorithm(plan.policy, plan.env.given, **plan.settings) as model:
        folder = out if out is not None and resumes else _new_folder(plan, upkeep, out)
        say(f"Training {plan.algorithm.__name__} on {plan.env.id} for {plan.total_timesteps:,} steps, in {folder}.")
        switch = " --no-preset turns it off." if plan.preset and not resumes else ""
        say(f"Seed {model.seed}. Settings from {plan.origin}.{switch}")
        say(f"It runs on the {model.engine} engine: {model.engine_reason}.")
        with contextlib.closing(Logger(folder, ["csv", *upkeep.formats])) as logger:
            for output in logger.outputs:
                if isinstance(output, WeightsAndBiases):
                    output.config = plan.as_json()
            model.set_logger(logger)
            try:
                model.learn(
                    plan.total_timesteps,
                    _Resumption(plan, upkeep, folder, say) if resumes else None,
                    progress_bar=True,
                    checkpoint_dir=folder / CHECKPOINTS if checkpoints else None,
                    checkpoint_every=upkeep.checkpoint_every,
                )
            except (KeyboardInterrupt, SystemExit, EnvError):
                if checkpoints_in(folder / CHECKPOINTS):
                    say(f"To go on from the last checkpoint: rollick train --resume {_quoted(folder)}")
                raise
        model.save(folder / AGENT)
    if upkeep.eval_episodes:
        try:
            trial = trials.evaluate(model, plan.env, upkeep.eval_episodes, seed=model.seed + 1)
        except BaseException:
            say(f"The evaluation didn't finish. The agent is saved as {folder / AGENT}")
            raise
        _write(folder / EVALUATION, trial.as_json())
        say(str(trial))
    return folder / AGENT


class _Resumption(Callback):
    """Brings the folder in line with the checkpoint, once no other run can be writing to it."""

    def __init__(self, plan: Plan, upkeep: Upkeep, folder: Path, say: Say) -> None:
        self._plan, self._upkeep, self._folder, self._say = plan, upkeep, folder, say

    def on_training_start(self) -> None:
        _write(self._folder / UPKEEP, self._upkeep._asdict())
        done = self.model.num_timesteps
        if done >= self._plan.total_timesteps:
            self._say(f"The run has taken {done:,} steps already. A higher --steps takes it further.")
            return
        self._say(f"It goes on from step {done:,}." if done else "It has no checkpoint yet, so it starts anew.")
        self.model.logger.rewind(done)
        (self._folder / EVALUATION).unlink(missing_ok=True)
        _write(self._folder / SETTINGS, self._plan.as_json())


def resumed_plan(folder: Path, options: Sequence[tuple[str, Any]], imports: Sequence[str]) -> Plan:
    """The plan of a run. `options` may change its length and where it takes place."""
    if not is_run(folder):
        raise ConfigError(f"{folder} is not the folder of a run, since it lacks {SETTINGS} or {VERSIONS}.")
    if (folder / AGENT).exists() and not checkpoints_in(folder / CHECKPOINTS):
        raise ConfigError(f"{folder} has an agent but no checkpoint to go on from. Start a new run.")
    named = [option for option in options if option[0] == "env"]  # so that its module needs no --import
    before = resolve(named, folder / SETTINGS, imports=imports).as_json()
    before["env"] = files.read(folder / SETTINGS).get("env")
    plan = resolve(options, folder / SETTINGS, imports=imports)
    free = ("total_timesteps", *plan.algorithm.settings_class.placement)
    for name, value in plan.as_json().items():
        if name not in free and value != before.get(name):
            raise ConfigError(
                f"The run in {folder} has {name}={before.get(name)!r}, and can't go on with {value!r}. Leave that out, "
                f"or start a new run with --config {_quoted(folder / SETTINGS)}."
            )
    if plan.total_timesteps < before["total_timesteps"] and checkpoints_in(folder / CHECKPOINTS):
        raise ConfigError(
            f"The run in {folder} is one of {before['total_timesteps']:,} steps, and a resume can't shorten it to "
            f"{plan.total_timesteps:,}. Leave --steps out, or raise it."
        )
    plan.origin = str(folder / SETTINGS)
    return plan


def _whole_checkpoint(folder: Path) -> Path | None:
    """The newest that isn't damaged, or else the oldest, whose fault `load` then reports."""
    paths = checkpoints_in(folder / CHECKPOINTS)
    for path in paths[:-1]:
        try:
            archive.read(path, "checkpoint")
        except archive.DamagedFileError as error:
            warnings.warn(f"{error} An older checkpoint is tried.", stacklevel=2)
        else:
            return path
    return paths[-1] if paths else None


def find_agent(given: Path) -> tuple[Path, Path | None]:
    """The file of an agent, and the folder of its run if it has one. `given` is either."""
    if given.is_dir():
        path = given / AGENT if (given / AGENT).is_file() else _whole_checkpoint(given)
        if path is None:
            raise ConfigError(f"{given} holds no {AGENT} and no checkpoint. Give a run's folder, or an agent's file.")
        if path.name != AGENT:
            warnings.warn(f"The run hasn't finished, so its checkpoint {path.name} is used.", stacklevel=2)
    elif not (path := archive.located(given)).is_file():
        raise ConfigError(f"There is no {given}. Give a run's folder, or an agent's file.")
    folder = path.parent.parent if path.parent.name == CHECKPOINTS else path.parent
    return path, folder if is_run(folder) else None


def find_env(folder: Path | None, env: str | None, kwargs: str | None, imports: Sequence[str]) -> EnvPlan:
    """The environment of a run, with its arguments and wrappers. `env` takes the place of its id."""
    if folder is None and env is None:
        raise ConfigError("Name the environment too, since only the folder of a run records it.")
    options = [(name, value) for name, value in (("env", env), ("env_kwargs", kwargs)) if value is not None]
    return resolve([*options, ("preset", False)], folder and folder / SETTINGS, imports=imports).env


def is_run(folder: Path) -> bool:
    return (folder / SETTINGS).is_file() and (folder / VERSIONS).is_file()


def _require_unused(folder: Path) -> None:
    if (folder / SETTINGS).exists():
        raise ConfigError(
            f"{folder} holds a run already. Give another --out, or go on with --resume {_quoted(folder)}."
        )
    if blocking := next((parent for parent in folder.parents if parent.is_file()), None):
        raise ConfigError(f"{folder} can't be made, since {blocking} is a file. Give another --out.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and is not an empty folder. Give another --out.")


def _quoted(folder: Path) -> str:
    return shlex.quote(str(folder))


def _new_folder(plan: Plan, upkeep: Upkeep, out: Path | None) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", plan.env.id) + f"_{plan.algorithm.__name__}"
    for folder in (Path("runs", f"{stem}_{n}") for n in itertools.count(1)) if out is None else [out]:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):  # of two runs that start at once, one gets the folder
            folder.mkdir(exist_ok=out is not None)
            (folder / SETTINGS).touch(exist_ok=False)
            _write(folder / SETTINGS, plan.as_json())
            _write(folder / UPKEEP, upkeep._asdict())
            _write(folder / VERSIONS, _versions())
            return folder
    raise ConfigError(f"Another run has just taken {out}. Give another --out.")


def _versions() -> dict[str, str]:
    found = {"rollick": catalogue.VERSION, "python": platform.python_version(), "platform": platform.platform()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _write(path: Path, content: Any) -> None:
    with archive.atomically(path) as file:
        file.write(json.dumps(content, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
