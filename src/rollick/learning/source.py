"""The interface of a batch source."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from rollick.experience.rollout import Rollout
from rollick.learning.minibatches import Minibatches
from rollick.learning.state import Stateful
from rollick.learning.steps import Phase
from rollick.learning.updates import NewRows, Stepwise, Update
from rollick.sampling.bounds import Bound


class Source(ABC):
    """Decides which rows a model trains on, in which order and with which targets. It knows no loss."""

    @property
    def reward_scale(self) -> float:
        """What the targets multiply rewards by, after any normalisation. Values are on that scale."""
        return 1.0

    @abstractmethod
    def bound(self) -> Bound:
        """How far the next rollout is to go."""

    @abstractmethod
    def update(self, new: NewRows) -> Stepwise[Update]:
        """Take in the model's rows of a rollout, and have the engine take the gradient steps that are due."""

    @abstractmethod
    def rehearsals(self, n_envs: int) -> Iterator[tuple[Phase, Minibatches]]:
        """Each kind of gradient step that an update takes, with made-up rows to trace it on."""

    def check_sizes(self, n_envs: int) -> None:
        """Refuse settings with which an update for so many environments couldn't fit this machine's RAM."""
        return

    def check_env(self, env: object) -> None:
        """Refuse an environment, as the user gave it, that this source can't learn from."""
        return

    def check_rollout(self, rollout: Rollout, player: int) -> None:
        """Refuse a rollout of the user's that this source can't learn from."""
        return

    def set_exploration(self) -> None:
        """Tell the policy how much to explore, at the model's present progress."""
        return

    def reseed(self, seed: int) -> None:
        """Draw from now on as a source of a model with this seed does."""
        return

    def saved_parts(self) -> dict[str, Stateful]:
        """The source's own parts of a saved agent, by their keys in the file."""
        return {}

    def checkpointed_parts(self) -> dict[str, Stateful]:
        """The parts that a checkpoint holds and a saved agent doesn't, by their keys in the file."""
        return {}

    def check_restored(self) -> None:
        """Raise a `ValueError` if the state that was just loaded doesn't fit the settings."""
        return
