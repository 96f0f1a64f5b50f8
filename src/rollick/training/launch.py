"""From the arguments of `learn` to a run that has started, and its end."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollick import checks
from rollick.compat.callbacks import Adapter
from rollick.errors import ConfigError, RollickError
from rollick.persistence import agents as saving
from rollick.persistence.folder import Folder
from rollick.training.callbacks import Callback
from rollick.training.checkpoints import Origin
from rollick.training.loop import Run
from rollick.training.players import RunPlayers

if TYPE_CHECKING:
    from rollick.training.model import Model


def checkpoint_folder(path: Any, every: Any) -> Folder | None:
    every = checks.optional(checks.whole())("checkpoint_every", every)
    if path is None and every is not None:
        raise ConfigError("checkpoint_every has an effect only with checkpoint_dir. Give a folder.")
    return None if path is None else Folder(Path(checks.path("checkpoint_dir", path)), every)


@contextlib.contextmanager
def running(
    model: "Model",
    total_timesteps: int,
    callback: Any = None,
    log_interval: int | None = -1,
    tb_log_name: str | None = None,
    reset_num_timesteps: bool = True,
    progress_bar: bool = False,
    players: Any = None,
    origin: Origin | None = None,
) -> Iterator[Run]:
    """A run that has started, for the caller to take the rounds of. Give an `origin` if it is to be captured."""
    checkpoints, origin = origin is not None, origin or Origin()
    steps, callbacks = checks.whole()("total_timesteps", total_timesteps), as_callbacks(callback)
    interval = model.default_log_interval if log_interval == -1 else log_interval
    interval = checks.optional(checks.whole())("log_interval", interval)
    fresh = checks.flag("reset_num_timesteps", reset_num_timesteps)
    with contextlib.ExitStack() as stack:
        _require_idle(model)
        if checks.flag("progress_bar", progress_bar):
            from rollick.training.progress_bar import Progress  # rich takes a while to import

            callbacks.append(stack.enter_context(contextlib.closing(Progress())))
        first = 0 if fresh else model.num_timesteps
        stack.enter_context(origin.held())
        total = origin.plan(model, first, steps)
        resumes = origin.newest is not None
        sampler = model._open_sampler(origin.sampler_seed if resumes else None)
        for own in callbacks:
            own._prepare(sampler)
        players_of_run = RunPlayers(model, sampler.agent_groups, players, sampler.seed)
        learners = [learner for learner, _ in players_of_run.learners]
        for learner in learners:
            _require_idle(learner)
            saving.require_code(learner)
            learner._ready_to_update()
        for learner in learners if fresh else ():
            learner.num_timesteps = 0
            learner._recent.clear()
        sampler.expected_steps = steps
        run = Run(players_of_run, sampler, total - first, callbacks, interval)
        origin.resume(run)
        for learner in learners:
            settings, name = learner._settings, learner.algorithm_name
            stack.enter_context(learner.logger.during_run(settings, name, tb_log_name, fresh and not resumes))
            if resumes:
                learner.logger.rewind(learner.num_timesteps)
            if settings.verbose:
                print(f"{name} runs on the {learner.engine} engine: {learner.engine_reason}.")
                print(
                    f"The backend is {sampler.backend}, with n_workers={sampler.n_workers}: {sampler.backend_reason}."
                )
                if resumes:
                    print(f"The run goes on from step {learner.num_timesteps:,}.")
            learner._run = run
            stack.callback(setattr, learner, "_run", None)
        stack.push(lambda kind, error, traceback: run.close(error))
        run.start(checkpoints)
        yield run
        run.finish()
        origin.conclude(run)


def as_callbacks(given: Any) -> list[Callback]:
    callbacks = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for i, callback in enumerate(callbacks):
        if any(base.__module__ == "stable_baselines3.common.callbacks" for base in type(callback).__mro__):
            callbacks[i] = Adapter(callback)
        elif not isinstance(callback, Callback):
            wanted = "an instance of a subclass of rollick.Callback or of SB3's BaseCallback, or a list of those"
            raise checks.refuse("callback", callback, wanted)
    return callbacks


def _require_idle(model: "Model") -> None:
    if model._run is not None:
        raise RollickError("This model's learn is already running.")
