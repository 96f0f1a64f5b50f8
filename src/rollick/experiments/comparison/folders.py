"""The folder of a comparison: claiming it, and finding in it the runs of an earlier call."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from rollick.errors import ConfigError
from rollick.experiments import runs
from rollick.experiments.comparison.curves import read_curve, window_for
from rollick.experiments.comparison.entrants import Entrant
from rollick.experiments.comparison.results import RunResult
from rollick.experiments.comparison.training import ENV_DIGEST, ERROR, RESULT, can_go_on
from rollick.experiments.config.envs import EnvPlan
from rollick.experiments.config.plan import Plan
from rollick.files import archive
from rollick.files.codec import describe
from rollick.files.locks import stale_lock_advice

_PLAIN_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,39}", re.ASCII)


@contextlib.contextmanager
def claimed(out: Path | None, env: EnvPlan, what: str) -> Iterator[Path]:
    """A context with the folder `out`, or else a new runs/ENV_WHAT_N, which no other comparison can use meanwhile."""
    folder = _new_folder(env, what) if out is None else out
    marker = folder / runs.COMPARISON
    if not marker.exists():
        if runs.is_run(folder):
            raise ConfigError(f"{folder} holds a single run. Give another --out.")
        runs.require_unused(folder, env)
        folder.mkdir(parents=True, exist_ok=True)
        marker.write_text('{"format": 1}\n')
    lock_path = folder / ".lock"
    lock = filelock.FileLock(lock_path)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        advice = stale_lock_advice(lock_path)
        raise ConfigError(f"Other runs are writing to {folder}. Stop them, or give another --out.{advice}") from None
    try:
        yield folder
    finally:
        lock.release()


def folder_name(entrant_name: str) -> str:
    """The name of an entrant's folder, which is safe on every system whatever the entrant is called."""
    if _PLAIN_NAME.fullmatch(entrant_name):
        return entrant_name
    digest = hashlib.sha256(entrant_name.encode(errors="backslashreplace")).hexdigest()[:8]
    plain = re.sub(r"[^A-Za-z0-9]+", "-", entrant_name)[:30].strip("-")
    return f"{plain or 'entrant'}.{digest}"


def outdated_failures(name: str, entrant: Entrant, upkeep: runs.Upkeep, parent: Path) -> list[Path]:
    """The failed runs in an entrant's folder, `parent`, that had other settings and so must start anew.

    Raises:
        ConfigError: A finished or an interrupted run had other settings.
    """
    outdated = []
    plan = None
    further = {"eval_episodes": upkeep.eval_episodes, runs.ENV_MAKING: runs.env_digest(entrant.env)}
    for folder in sorted(parent.glob("seed-*")):
        if not (is_finished(folder) or can_go_on(folder)):
            continue
        stored = _description(folder)
        if plan is not None and _difference(stored, plan, further) is None:
            continue
        plan = entrant.plan_for(stored["seed"])  # a factory's may depend on the seed, but takes a while to find
        difference = _difference(stored, plan, further)
        if difference is None:
            continue
        if is_finished(folder) or not (folder / ERROR).exists():
            key, wanted = difference
            raise ConfigError(
                f"The run in {folder} has {key}={stored.get(key)!r}, and now {name} has {wanted!r}. Give another "
                "--out, or delete the runs that are to be made again."
            )
        outdated.append(folder)
    return outdated


def _description(folder: Path) -> dict[str, Any]:
    """A run's settings, and what else decides its score."""
    stored = _read_json(folder / runs.SETTINGS) | {"eval_episodes": runs.Upkeep.of(folder).eval_episodes}
    if (folder / ENV_DIGEST).is_file():
        stored[runs.ENV_MAKING] = (folder / ENV_DIGEST).read_text(errors="backslashreplace")
    if is_finished(folder):  # `rollick train --resume` may have taken the run further since it was scored
        stored["total_timesteps"] = _read_json(folder / RESULT, needed=("steps",))["steps"]
    return stored


def _difference(stored: dict[str, Any], plan: Plan, further: dict[str, Any]) -> tuple[str, object] | None:
    """The first key whose `stored` value isn't that of the plan or of `further`, and the value that is wanted."""
    wanted = json.loads(json.dumps(plan.as_json(), default=describe)) | further
    incidental = {"seed", "preset", *plan.algorithm.settings_class.placement}
    for key in sorted((stored.keys() | wanted.keys()) - incidental):
        if stored.get(key) != wanted.get(key):
            return key, wanted.get(key)
    return None


def is_finished(folder: Path) -> bool:
    """Whether a run has been trained and scored."""
    return (folder / RESULT).exists()


def finished_run(folder: Path, seed: int) -> RunResult:
    """The result of a run that `is_finished`."""
    result = _read_json(folder / RESULT, needed=("score", "measure"))
    settings = _read_json(folder / runs.SETTINGS, needed=("stats_window_size",))
    return RunResult(
        seed,
        folder,
        result["score"],
        error=None,
        measure=result["measure"],
        curve=read_curve(folder),
        window=window_for(settings["stats_window_size"]),
    )


def failed_run(folder: Path, seed: int, error: str, details: str) -> RunResult:
    """Note in a run's folder that it has failed, and return its result."""
    with archive.atomically(folder / ERROR) as file:
        file.write(f"{error}\n\n{details}".encode(errors="backslashreplace"))
    return RunResult(seed, folder, score=None, error=error, measure=None, curve=[])


def _read_json(path: Path, needed: Sequence[str] = ("seed",)) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        content = None
    if not isinstance(content, dict) or not content.keys() >= set(needed):
        raise ConfigError(f"{path} is missing or damaged. Delete its folder, to have the run made again.")
    return content


def _new_folder(env: EnvPlan, what: str) -> Path:
    candidates = runs.default_folders(env, what)
    while True:
        folder = next(candidates)
        with contextlib.suppress(FileExistsError):  # of two that start at once, one gets the folder
            folder.mkdir(parents=True)
            return folder
