"""Environments in the place of data sets."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from rollick import checks
from rollick.errors import ConfigError
from rollick.evaluation.episodes import evaluate
from rollick.integrations.lightning.ranks import TrainerRanks
from rollick.seeding import Purpose, derive
from rollick.spaces.tree import Array
from rollick.training.model import Model


class StepCounter:
    """The training loader, which only counts.

    Lightning reads ahead, and a minibatch can't be drawn before the last one has been learnt from. So the module draws
    the rows itself, and ends the epoch.
    """

    def __iter__(self) -> Iterator[int]:
        return itertools.count()


class EpisodeLoader:
    """The episodes of a validation or a test. It is both the loader and that loader's one batch.

    With `env` None, the model's own environment is played. `n_episodes` counts those of all ranks.
    """

    def __init__(self, env: Any, *, n_episodes: int, seed: int, deterministic: bool) -> None:
        self.env = env
        self.n_episodes = n_episodes
        self.seed = seed
        self.deterministic = deterministic

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator["EpisodeLoader"]:
        yield self

    def play(self, model: Model, ranks: TrainerRanks, stage: str) -> Array:
        """Play this rank's share, and return the returns and the lengths of all ranks' episodes, `[2, episodes]`.

        `stage` is "val" or "test", for the sake of errors.
        """
        env = self._env_for(model, stage)
        n_own = len(range(ranks.rank, self.n_episodes, ranks.size))
        own = np.zeros((2, 0))
        if n_own:
            seed = self.seed if ranks.rank == 0 else derive(self.seed, Purpose.SAMPLER, ranks.rank)
            with torch.autocast(model.policy.device.type, enabled=False):
                result = evaluate(model, env, n_episodes=n_own, seed=seed, deterministic=self.deterministic)
            own = np.stack([result.returns, result.lengths])
        return np.concatenate(ranks.gather_objects(own), axis=1)

    def _env_for(self, model: Model, stage: str) -> object:
        """The environment to play. One that the model would act badly in is refused."""
        environments = model.parts.environments
        env = environments.env if self.env is None else self.env
        if env is None:
            raise ConfigError(f"There is no environment to play. Pass EnvDataModule({stage}=...).")
        if env is not environments.env:
            environments.refuse_vec_normalize(f"The {stage} environment")
        return env


class EnvDataModule(LightningDataModule):
    """The environments to train, validate and test on. Each may have any form that a model takes.

    Args:
        train: Takes the place of the model's environment.
        val: Played after every epoch of `fit`, and by `validate`. Without it, `fit` doesn't validate.
        test: Played by `test`. Without their own, `test` and `validate` play the training environment.
        n_episodes: How many episodes a validation or a test plays, over all ranks.
        seed: Decides those episodes, which are the same every time. A test's differ from a validation's.
        deterministic: Play with the most likely actions.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        *,
        n_episodes: int = 10,
        seed: int = 0,
        deterministic: bool = True,
    ) -> None:
        super().__init__()
        self.train = train
        self.val = val
        self.test = test
        self.n_episodes: int = checks.whole()("n_episodes", n_episodes)
        self.seed: int = checks.whole(0)("seed", seed)
        self.deterministic = checks.flag("deterministic", deterministic)

    def train_dataloader(self) -> StepCounter:
        """A loader that only counts, since the module draws its own minibatches."""
        return StepCounter()

    def val_dataloader(self) -> EpisodeLoader:
        """The episodes of a validation."""
        return self._loader(self.val, self.seed)

    def test_dataloader(self) -> EpisodeLoader:
        """The episodes of a test."""
        return self._loader(self.test, self.seed + 1)

    def _loader(self, env: object, seed: int) -> EpisodeLoader:
        if env is None:
            env = self.train
        return EpisodeLoader(env, n_episodes=self.n_episodes, seed=seed, deterministic=self.deterministic)


def refuse_loader(batch: object) -> ConfigError:
    """The error for a batch from a data loader that isn't the library's."""
    return ConfigError(
        f"An AgentModule was given the batch {batch!r:.60}, but it learns from environments. Leave out the data "
        "loaders, or pass an EnvDataModule."
    )
