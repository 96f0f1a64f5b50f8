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
    """The training loader. Lightning reads ahead, and a minibatch can't be drawn before the last one has been learnt
    from. So this only counts, and the module draws the rows and ends the epoch."""

    def __iter__(self) -> Iterator[int]:
        return itertools.count()


class EpisodeLoader:
    """Episodes to play: the loader of a validation or a test, and its one batch. No `env` means the model's."""

    def __init__(self, env: Any, n_episodes: int, seed: int, deterministic: bool) -> None:
        self.env, self.n_episodes, self.seed, self.deterministic = env, n_episodes, seed, deterministic

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator["EpisodeLoader"]:
        yield self

    def play(self, model: Model, ranks: TrainerRanks, stage: str) -> Array:
        """`[2, episodes]`: the returns and the lengths, of which each rank plays its share."""
        env = model.parts.environments.env if self.env is None else self.env
        if env is None:
            raise ConfigError(f"There is no environment to play. Pass EnvDataModule({stage}=...).")
        if env is not model.parts.environments.env:
            model.parts.environments.refuse_vec_normalize(f"The {stage} environment")
        episodes = np.zeros((2, 0))
        if owed := (self.n_episodes + ranks.size - 1 - ranks.rank) // ranks.size:
            seed = derive(self.seed, Purpose.SAMPLER, ranks.rank) if ranks.rank else self.seed
            with torch.autocast(model.policy.device.type, enabled=False):
                result = evaluate(model, env, owed, seed, deterministic=self.deterministic)
            episodes = np.stack([result.returns, result.lengths])
        return np.concatenate(ranks.gather_objects(episodes), axis=1)


class EnvDataModule(LightningDataModule):
    """Each environment may have any form that a model takes.

    Args:
        train: Takes the place of the model's environment.
        val: Played after every epoch of `fit`, and by `validate`. Without it, `fit` doesn't validate.
        test: Played by `test`. It and `validate` otherwise play the training environment.
        n_episodes: How many episodes they play, over all ranks.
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
        self.train, self.val, self.test = train, val, test
        self.n_episodes: int = checks.whole()("n_episodes", n_episodes)
        self.seed: int = checks.whole(0)("seed", seed)
        self.deterministic = checks.flag("deterministic", deterministic)

    def train_dataloader(self) -> StepCounter:
        return StepCounter()

    def val_dataloader(self) -> EpisodeLoader:
        return self._loader(self.val, self.seed)

    def test_dataloader(self) -> EpisodeLoader:
        return self._loader(self.test, self.seed + 1)

    def _loader(self, env: Any, seed: int) -> EpisodeLoader:
        return EpisodeLoader(self.train if env is None else env, self.n_episodes, seed, self.deterministic)


def refuse_loader(batch: Any) -> ConfigError:
    return ConfigError(
        f"An AgentModule was given the batch {batch!r:.60}, but it learns from environments. Leave out the data "
        "loaders, or pass an EnvDataModule."
    )
