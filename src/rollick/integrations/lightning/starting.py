"""Starting the run of a `fit`: joining the ranks, and going on from a checkpoint."""

import contextlib

from lightning.pytorch import Trainer

from rollick.errors import CheckpointError, ConfigError
from rollick.integrations.lightning import states
from rollick.integrations.lightning.budget import StepLimits, planned_steps
from rollick.integrations.lightning.ranks import TrainerRanks
from rollick.learning.ranks import SINGLE_RANK
from rollick.persistence.folder import Checkpoint
from rollick.training.launch import RunArguments, running
from rollick.training.loop import Run
from rollick.training.model import Model
from rollick.training.origins import Origin


def start_run(
    model: Model,
    trainer: Trainer,
    ranks: TrainerRanks,
    *,
    limits: StepLimits,
    saved_ranks: list[states.PackedRank] | None,
    cleanup: contextlib.ExitStack,
) -> Run:
    """Start this rank's run. Every rank must call this.

    Args:
        saved_ranks: What the checkpoint that is resumed holds of each rank. None if there is no checkpoint.
        cleanup: Is given what ends the run and undoes the changes to the model.
    """
    is_new = saved_ranks is None and not trainer.current_epoch and not trainer.global_step
    if ranks.size > 1:
        _join_ranks(model, trainer, ranks, is_resumed=saved_ranks is not None)
    if ranks.rank > 0:
        _silence(model, cleanup)
    checkpoint = None if saved_ranks is None else _resume_rank(model, ranks, saved_ranks)

    learner = model.parts.learner
    learner.ranks = ranks
    cleanup.callback(setattr, learner, "ranks", SINGLE_RANK)

    steps_left = planned_steps(limits, model.parts, trainer, ranks)
    if not is_new:
        steps_left -= model.num_timesteps
    arguments = RunArguments(
        total_timesteps=max(steps_left, 1), log_interval=model.default_log_interval, reset_num_timesteps=is_new
    )
    return cleanup.enter_context(running(model, arguments, Origin(checkpoint)))


def _join_ranks(model: Model, trainer: Trainer, ranks: TrainerRanks, *, is_resumed: bool) -> None:
    """Give every rank the seed of rank 0 and, unless a checkpoint decides them, environments of its own from it."""
    parts = model.parts
    if getattr(parts.settings, "max_staleness", 0):
        raise ConfigError("Ranks take their steps together, which max_staleness doesn't. Leave it out with DDP.")
    seed, samplers_made = trainer.strategy.broadcast((model.seed, parts.environments.samplers_made))
    parts.reseed(seed)
    if not is_resumed:
        _open_own_environments(model, ranks, samplers_made)


def _silence(model: Model, cleanup: contextlib.ExitStack) -> None:
    """Keep a model from printing and from writing to TensorBoard, until `cleanup`."""
    for name, silent in (("verbose", 0), ("tensorboard_log", None)):
        cleanup.callback(setattr, model, name, getattr(model, name))
        setattr(model, name, silent)


def _resume_rank(model: Model, ranks: TrainerRanks, saved_ranks: list[states.PackedRank]) -> Checkpoint | None:
    """This rank's whole run, if that was saved. Otherwise its saved parts are restored, and episodes start afresh."""
    if len(saved_ranks) == ranks.size:
        saved = saved_ranks[ranks.rank]
        if saved["whole"]:
            return states.whole_run(saved)
        model.parts.checkpointed_parts().load_state_dict(states.unpack(saved))
    elif model.uses_replay:
        raise CheckpointError(
            f"The checkpoint holds the replay buffers of {len(saved_ranks)} ranks, and there are {ranks.size}. Resume "
            "on as many, or begin anew from AgentModule.load_from_checkpoint."
        )
    _open_own_environments(model, ranks, model.parts.environments.samplers_made)
    return None


def _open_own_environments(model: Model, ranks: TrainerRanks, samplers_made: int) -> None:
    """Give this rank a new sampler. The count of samplers decides its seed, so each rank takes another number."""
    environments = model.parts.environments
    model.close()
    environments.samplers_made = samplers_made + ranks.rank
    environments.open_sampler()
    environments.samplers_made = samplers_made + ranks.size
