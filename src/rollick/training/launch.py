"""From the arguments of `learn` to a run that has started, and its end."""

import contextlib
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollick import checks
from rollick.errors import ConfigError, RollickError
from rollick.logging.logger import Logger
from rollick.persistence.folder import LearnCall
from rollick.sampling.sampler import Sampler
from rollick.training.callbacks import Callback
from rollick.training.logged_settings import logged_settings
from rollick.training.loop import Run
from rollick.training.origins import FolderOrigin, Origin
from rollick.training.parts import ModelParts
from rollick.training.players import RunPlayers, Trainable


@dataclass(kw_only=True)
class RunArguments:
    """The arguments of `learn` that say what a run does. Making this object checks the optional ones."""

    total_timesteps: int
    log_interval: int | None
    callbacks: Sequence[Callback] = ()
    tb_log_name: str | None = None
    reset_num_timesteps: bool = True
    players: Mapping[Hashable, Any] | None = None

    def __post_init__(self) -> None:
        self.log_interval = checks.optional(checks.whole())("log_interval", self.log_interval)
        self.tb_log_name = checks.optional(checks.path)("tb_log_name", self.tb_log_name)
        self.reset_num_timesteps = checks.flag("reset_num_timesteps", self.reset_num_timesteps)


def folder_origin(path: str | os.PathLike[str] | None, every: int | None) -> FolderOrigin | None:
    """The origin for `learn`'s `checkpoint_dir` and `checkpoint_every`. None if there is no folder."""
    every = checks.optional(checks.whole())("checkpoint_every", every)
    if path is not None:
        return FolderOrigin(Path(checks.path("checkpoint_dir", path)), every)
    if every is not None:
        raise ConfigError("checkpoint_every has an effect only with checkpoint_dir. Give a folder.")
    return None


@contextlib.contextmanager
def running(model: Trainable, arguments: RunArguments, origin: Origin | None = None) -> Iterator[Run]:
    """A run that has started, for the caller to take the rounds of. Give an `origin` if it is to be saved."""
    is_saved = origin is not None
    origin = origin or Origin()
    lead = model.parts
    with contextlib.ExitStack() as stack:
        stack.enter_context(lead.guard.claimed("learn"))
        _require_idle(lead)
        stack.enter_context(origin.held())
        first = 0 if arguments.reset_num_timesteps else lead.progress.num_timesteps
        call = origin.plan(lead, LearnCall(first, arguments.total_timesteps))
        is_restored = origin.checkpoint is not None
        if origin.checkpoint is not None:
            model.prepare_for_checkpoint(origin.checkpoint.lead_settings())

        sampler = lead.environments.open_sampler(origin.sampler_seed if is_restored else None)
        for callback in arguments.callbacks:
            callback.before_backend_choice(sampler)
        players = RunPlayers(model, sampler.agent_groups, arguments.players, sampler.seed)
        stack.enter_context(model.around_run())
        for parts, _ in players.learning:
            stack.enter_context(parts.guard.claimed("learn"))
        _prepare_models(players, arguments.reset_num_timesteps)
        sampler.expected_steps = arguments.total_timesteps
        stack.callback(sampler.note_idle)
        run = Run(players, sampler, call.end - first, arguments.callbacks, arguments.log_interval)
        origin.resume(run)

        for parts in reversed(run.models):  # of models that share a logger, the first has its dumps
            _begin_history(parts, is_restored)
        for parts in run.models:
            stack.enter_context(_logging(parts, arguments, is_restored))
            if parts.settings.verbose:
                _print_choices(parts, sampler, is_restored)
            parts.run = run
            stack.callback(setattr, parts, "run", None)
        stack.push(lambda kind, error, traceback: run.close(error))
        has_begun_before = is_restored and not origin.is_call_done and lead.progress.num_timesteps > call.first
        run.start(is_restored=is_restored, is_saved=is_saved, has_begun_before=has_begun_before)
        yield run
        run.finish()
        origin.conclude(run)


def _require_idle(parts: ModelParts) -> None:
    if parts.run is not None:
        raise RollickError("This model's learn is already running.")


def _prepare_models(players: RunPlayers, counts_from_zero: bool) -> None:
    """Check every model before any of them is changed."""
    for parts, _ in players.learning:
        _require_idle(parts)
        parts.prepare_to_train()
    if counts_from_zero:
        for parts, _ in players.learning:
            parts.history.earlier_steps += parts.progress.num_timesteps
            parts.progress.num_timesteps = 0
            parts.recent_episodes.clear()


def _begin_history(parts: ModelParts, is_restored: bool) -> None:
    """Have a model's history and its log files take in the run that is about to start."""
    history = parts.history
    if not is_restored or not history.settings:  # a restored run's callbacks may have changed its settings
        history.settings = logged_settings(parts)
    if isinstance(parts.logger, Logger):  # and not a test's stand-in
        parts.logger.keep_dumps_in(history)
        parts.logger.note_settings(history.settings)


@contextlib.contextmanager
def _logging(parts: ModelParts, arguments: RunArguments, is_restored: bool) -> Iterator[None]:
    """A context in which a model's logger has the outputs that its settings ask for."""
    settings = parts.settings
    stem = None
    if settings.tensorboard_log is not None:
        stem = Path(settings.tensorboard_log, arguments.tb_log_name or parts.kind.algorithm)
    is_new_run = arguments.reset_num_timesteps and not is_restored
    with parts.logger.during_run(prints=bool(settings.verbose), tensorboard_stem=stem, is_new_run=is_new_run):
        if is_restored:
            parts.logger.rewind(parts.progress.num_timesteps)
        yield


def _print_choices(parts: ModelParts, sampler: Sampler, is_restored: bool) -> None:
    runner = parts.settled_runner()
    print(f"{parts.kind.algorithm} runs on the {runner.engine} engine: {runner.reason}.")
    print(f"The backend is {sampler.backend}, with n_workers={sampler.n_workers}: {sampler.backend_reason}.")
    if sampler.is_compiled:
        print("The environment is compiled.")
    if is_restored:
        print(f"The run goes on from step {parts.progress.num_timesteps:,}.")
