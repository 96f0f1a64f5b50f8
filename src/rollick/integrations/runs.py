"""A run of `rollick train`, and the folder that holds its settings, versions, logs and agent."""

import contextlib
import importlib.metadata
import itertools
import json
import platform
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import rollick
from rollick.errors import ConfigError
from rollick.files.archive import atomically
from rollick.integrations import trials
from rollick.integrations.config.envs import EnvPlan
from rollick.integrations.config.plan import Plan, resolve
from rollick.seeding import fresh_seed
from rollick.training.logger import Logger, check_formats
from rollick.training.outputs import WeightsAndBiases

SETTINGS, VERSIONS, AGENT = "settings.json", "versions.json", "agent.zip"
_PACKAGES = ("torch", "numpy", "numba", "gymnasium", "pettingzoo", "mujoco", "ale-py", "ray")


def train(plan: Plan, out: Path | None, formats: Sequence[str], n_episodes: int, say: Callable[[str], None]) -> Path:
    """Train, save the agent, evaluate it, and return its path. Bad input leaves no folder behind."""
    formats = check_formats(["csv", *formats])
    if out is not None:
        _require_unused(out)
    if plan.settings["seed"] is None:
        plan.settings["seed"] = fresh_seed()
    with plan.algorithm(plan.policy, plan.env.given, **plan.settings) as model:
        folder = _new_folder(plan, out)
        say(f"Training {plan.algorithm.__name__} on {plan.env.id} for {plan.total_timesteps:,} steps, in {folder}.")
        say(f"Seed {model.seed}. Settings from {plan.origin}." + (" --no-preset turns it off." if plan.preset else ""))
        say(f"It runs on the {model.engine} engine: {model.engine_reason}.")
        with contextlib.closing(Logger(folder, formats)) as logger:
            for output in logger.outputs:
                if isinstance(output, WeightsAndBiases):
                    output.config = plan.as_json()
            model.set_logger(logger)
            model.learn(plan.total_timesteps, progress_bar=True)
        model.save(folder / AGENT)
    if n_episodes:
        try:
            trial = trials.evaluate(model, plan.env, n_episodes, seed=model.seed + 1)
        except BaseException:
            say(f"The evaluation didn't finish. The agent is saved as {folder / AGENT}")
            raise
        _write(folder / "evaluation.json", trial.as_json())
        say(str(trial))
    return folder / AGENT


def find_agent(given: Path) -> tuple[Path, Path | None]:
    """The file of an agent, and the folder of its run if it has one. `given` is either."""
    if given.is_dir():
        if not (given / AGENT).is_file():
            raise ConfigError(f"{given} holds no {AGENT}. Give the folder of a finished run, or an agent's file.")
        given /= AGENT
    elif not given.is_file() and not (given := given.with_name(f"{given.name}.zip")).is_file():
        raise ConfigError(f"There is no {given.with_suffix('')}. Give a run's folder, or an agent's file.")
    return given, given.parent if is_run(given.parent) else None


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
        raise ConfigError(f"{folder} holds a run already. Give another --out.")
    if blocking := next((parent for parent in folder.parents if parent.is_file()), None):
        raise ConfigError(f"{folder} can't be made, since {blocking} is a file. Give another --out.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and is not an empty folder. Give another --out.")


def _quoted(folder: Path) -> str:
    return shlex.quote(str(folder))


def _new_folder(plan: Plan, out: Path | None) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", plan.env.id) + f"_{plan.algorithm.__name__}"
    for folder in (Path("runs", f"{stem}_{n}") for n in itertools.count(1)) if out is None else [out]:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):  # of two runs that start at once, one gets the folder
            folder.mkdir(exist_ok=out is not None)
            (folder / SETTINGS).touch(exist_ok=False)
            _write(folder / SETTINGS, plan.as_json())
            _write(folder / VERSIONS, _versions())
            return folder
    raise ConfigError(f"Another run has just taken {out}. Give another --out.")


def _versions() -> dict[str, str]:
    found = {"rollick": rollick.__version__, "python": platform.python_version(), "platform": platform.platform()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _write(path: Path, content: Any) -> None:
    with atomically(path) as file:
        file.write(json.dumps(content, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
