"""One run of a comparison, as a pool's task."""

import math
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rollick.errors import RollickError
from rollick.experiments import runs
from rollick.experiments.comparison.curves import CurveWriter, read_curve
from rollick.experiments.comparison.entrants import Entrant
from rollick.experiments.pool import Report
from rollick.experiments.trials import Trial
from rollick.files import archive
from rollick.persistence.folder import checkpoints_in

RESULT = "result.json"
"""The file that a run writes last, and that marks it as finished."""
ERROR = "error.txt"
"""The file that says why a run failed."""
ENV_DIGEST = "env.txt"
"""The file with the digest of the environment's factory and arguments."""
_LABEL = "label.txt"  # the entrant's name, for `rollick plot`


@dataclass(frozen=True)
class Training:
    """Trains an entrant on a seed, evaluates it, and fills the run's folder. It reports the steps that it has taken.

    Attributes:
        name: The entrant's name.
        folder: The run's folder, as an absolute path. If it holds a checkpoint, the run goes on from there.
        env_digest: That of the entrant's environment, as the process that checks it on a later call finds it.
        checkpoints: Whether to write checkpoints.
        shares_files: Whether the task can reach `folder`. Otherwise it returns its files, for `store`.
    """

    name: str
    entrant: Entrant
    seed: int
    folder: Path
    env_digest: str
    upkeep: runs.Upkeep
    checkpoints: bool
    shares_files: bool

    def __call__(self, report: Report) -> dict[str, bytes]:
        if self.shares_files:
            self._train_in(self.folder, self.checkpoints, report)
            return {}
        with tempfile.TemporaryDirectory(prefix="rollick-") as temporary:
            folder = Path(temporary, "run")
            self._train_in(folder, checkpoints=False, report=report)
            files = [path for path in folder.rglob("*") if path.is_file()]
            return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

    def store(self, files: dict[str, bytes]) -> None:
        """Write the files that the task has returned into the run's folder."""
        if files and self.folder.exists():
            shutil.rmtree(self.folder)
        for name in sorted(files, key=lambda name: name == RESULT):
            with archive.atomically(self.folder / name) as file:
                file.write(files[name])

    def _train_in(self, folder: Path, checkpoints: bool, report: Report) -> None:
        resumes = checkpoints and can_go_on(folder)
        if folder.exists() and not resumes:
            shutil.rmtree(folder)
        (folder / ERROR).unlink(missing_ok=True)
        plan, learners = self.entrant.make(self.seed)
        with archive.atomically(folder / ENV_DIGEST) as file:
            file.write(self.env_digest.encode())
        watcher = CurveWriter(folder, plan.total_timesteps, report)
        _, trial = runs.carry_out(plan, learners, folder, resumes, checkpoints, self.upkeep, lambda _: None, watcher)
        score, measure = _score(trial, folder)
        if score is not None and not math.isfinite(score):
            raise RollickError(f"Its score is {score}.")
        (folder / _LABEL).write_text(self.name, "utf-8", errors="backslashreplace")
        runs.write_json(folder / RESULT, {"score": score, "measure": measure, "steps": plan.total_timesteps})


def can_go_on(folder: Path) -> bool:
    """Whether the folder holds a run with a checkpoint."""
    return runs.is_run(folder) and bool(checkpoints_in(folder / runs.CHECKPOINTS))


def _score(trial: Trial | None, folder: Path) -> tuple[float | None, str]:
    """A run's score, and what that is in words. Without an evaluation, a run in which no episode ended has none."""
    if trial is None:
        last = read_curve(folder)[-1].mean_return
        return (None if math.isnan(last) else last), "the mean return of the last training episodes"
    if trial.against_random is not None:  # in self-play one seat's gain is another's loss
        return trial.against_random.score, "the share of the points against a random player"
    count = len(trial.own.returns)
    episodes = "1 episode" if count == 1 else f"{count} episodes"
    return float(trial.own.returns.mean()), f"the mean return of {episodes} after training"
