"""Environments in the place of data sets."""

import itertools
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningDataModule

from rollick import checks
from rollick.errors import ConfigError


class Minibatches:
    """The training loader. Lightning reads ahead, and a minibatch can't be drawn before the last one has been learnt
    from. So this only counts, and the module draws the rows and ends the epoch."""

    def __iter__(self) -> Iterator[int]:
        return itertools.count()


class Trial:
    """Episodes to play: the loader of a validation or a test, and its one batch. No `env` means the model's."""

    def __init__(self, env: Any, n_episodes: int, seed: int, deterministic: bool) -> None:
        self.env, self.n_episodes, self.seed, self.deterministic = env, n_episodes, seed, deterministic

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator["Trial"]:
        yield self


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

    def train_dataloader(self) -> Minibatches:
        return Minibatches()

    def val_dataloader(self) -> Trial:
        return self._loader(self.val, self.seed)

    def test_dataloader(self) -> Trial:
        return self._loader(self.test, self.seed + 1)

    def _loader(self, env: Any, seed: int) -> Trial:
        return Trial(self.train if env is None else env, self.n_episodes, seed, self.deterministic)


def refuse_loader(batch: Any) -> ConfigError:
    return ConfigError(
        f"An AgentModule was given the batch {batch!r:.60}, but it learns from environments. Leave out the data "
        "loaders, or pass an EnvDataModule."
    )
