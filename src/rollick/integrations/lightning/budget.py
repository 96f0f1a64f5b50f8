"""How many environment steps a `fit` will take, which schedules must know in advance."""

import sys
from typing import Protocol

from lightning.pytorch import Trainer

from rollick.errors import ConfigError
from rollick.learning.ranks import RankGroup
from rollick.learning.settings import ModelSettings
from rollick.sampling.bounds import Steps
from rollick.training.parts import ModelParts

_IMPLY_A_SCHEDULE = ("exploration_fraction", "prioritized_replay")


class StepLimits(Protocol):
    """The lengths that the user gave an `AgentModule`, in environment steps of all ranks together.

    Attributes:
        total_timesteps: Where training stops. With None, only the trainer's own limits stop it.
        steps_per_epoch: The length of an epoch. With None, an epoch is one rollout.
    """

    total_timesteps: int | None
    steps_per_epoch: int | None


def planned_steps(limits: StepLimits, parts: ModelParts, trainer: Trainer, ranks: RankGroup) -> int:
    """The `num_timesteps` at which schedules end: `total_timesteps`, or what the trainer's `max_epochs` come to.

    If neither tells, a model with a schedule is refused, and any other gets a number that it will never reach.
    """
    if limits.total_timesteps is not None:
        return int(limits.total_timesteps)
    max_epochs = trainer.max_epochs or -1
    epoch_steps = _epoch_steps(limits, parts, ranks)
    cuts_epochs = _cuts_epochs(trainer)
    if max_epochs > 0 and epoch_steps and not cuts_epochs:
        return int(max_epochs * epoch_steps)

    scheduled = scheduled_settings(parts.settings)
    if scheduled:
        cause = " under limit_train_batches" if cuts_epochs else ""
        raise ConfigError(
            f"{scheduled[0]} follows the progress of training, but max_epochs doesn't tell how many steps that will "
            f"take{cause}. Pass AgentModule(model, total_timesteps=...)."
        )
    return sys.maxsize


def scheduled_settings(settings: ModelSettings) -> list[str]:
    """The names of the settings that follow the progress of training."""
    values = settings.as_dict()
    functions = [name for name, value in values.items() if callable(value) and name != "bound"]
    return functions + [name for name in _IMPLY_A_SCHEDULE if values.get(name)]


def _epoch_steps(limits: StepLimits, parts: ModelParts, ranks: RankGroup) -> int:
    """The environment steps in an epoch, which is at least one rollout of every rank. 0 if that isn't known."""
    asked = limits.steps_per_epoch or 0
    bound = parts.source.bound()
    if not isinstance(bound, Steps):
        return asked
    own_envs = parts.environments.open_sampler().n_envs
    all_envs = int(ranks.gather(own_envs).sum())
    return max(asked, bound.n * all_envs)


def _cuts_epochs(trainer: Trainer) -> bool:
    """Whether the user's `limit_train_batches` may end an epoch before its steps have been taken."""
    if getattr(trainer, "fast_dev_run", False):  # which sets a limit that isn't the user's
        return False
    limit = trainer.limit_train_batches
    takes_all = isinstance(limit, float) and limit == 1  # a float is a share, and an int is a count
    return not takes_all
