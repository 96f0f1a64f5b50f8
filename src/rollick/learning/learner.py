"""The learner: a policy with all that its gradient steps need. Batch sources and engines meet here."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Generic, Protocol

from torch import Tensor, nn
from typing_extensions import TypeVar

from rollick import checks
from rollick.errors import ConfigError, RollickError
from rollick.experience.rollout import Ending
from rollick.learning.minibatches import Minibatches
from rollick.learning.pretrained import Pretrained
from rollick.learning.progress import Progress
from rollick.learning.ranks import SINGLE_RANK
from rollick.learning.rewards import RewardScale
from rollick.learning.settings import ModelSettings
from rollick.learning.state import Stateful
from rollick.learning.steps import Phase, Step, Tallies, methods_uncovered
from rollick.learning.updates import Stepwise
from rollick.networks.batches import PolicyBatch
from rollick.networks.policy import Policy
from rollick.spaces.tree import Array

MEASURES_OF_PROGRESS = ("num_timesteps", "progress_remaining")
"""The names that `now` takes besides those of settings."""

PolicyT = TypeVar("PolicyT", bound=Policy, default=Policy, covariant=True)
SettingsT = TypeVar("SettingsT", bound=ModelSettings)


class HasTrainStep(Protocol):
    """A model, as its learner sees it."""

    def train_step(self, batch: Any) -> None:
        """Make one gradient step on a batch."""


class Optimiser(Stateful, Protocol):
    """An optimiser of either engine. `named` holds its parameters, by their names in the policy."""

    named: dict[str, nn.Parameter]


class Engine(ABC):
    """Runs gradient steps, and owns the optimisers. It knows no algorithm.

    Attributes:
        tallies: What the steps have recorded.
    """

    tallies: Tallies

    @property
    @abstractmethod
    def optimisers(self) -> Mapping[str, Optimiser]:
        """The optimisers, by the names of their groups of parameters."""

    @abstractmethod
    def rehearse(self, learner: "Learner", examples: Iterable[tuple[Phase, Minibatches]]) -> None:
        """Find out on made-up rows how these kinds of step can be run. Nothing is trained."""

    @abstractmethod
    def run(self, learner: "Learner", phase: Phase, minibatches: Minibatches) -> Stepwise[int]:
        """Take a step on each minibatch, up to one that stops. Returns how many were completed."""

    def run_epochs(
        self, learner: "Learner", phase: Phase, lists: Iterable[Minibatches], steps_per_epoch: int
    ) -> Stepwise[int]:
        """Like `run`, for several lists of one table. A device looks for a stop after every `steps_per_epoch`."""
        done = 0
        for minibatches in lists:
            n_completed = yield from self.run(learner, phase, minibatches)
            done += n_completed
            if n_completed < minibatches.n_steps:
                break
        return done

    def read(self, tensor: Tensor) -> Array:
        """The values of a tensor that steps have just changed. A device sends them along with its other results."""
        return tensor.detach().cpu().numpy()


class Learner(Generic[PolicyT]):
    """One model's policy, with its engine, its reward statistics and the gradient step that is under way.

    Attributes:
        name: The algorithm's name, for messages.
        engine: It is set once the policy has all its networks.
        pretrained: What `pretrain` has left for later training.
        ranks: The processes that train copies of this model in step.
        step: The gradient step that is under way, if one is.
    """

    engine: Engine

    def __init__(
        self, model: HasTrainStep, name: str, settings: ModelSettings, progress: Progress, policy: PolicyT
    ) -> None:
        self._model = weakref.ref(model)  # so that a model which is dropped stops its workers at once
        self.name = name
        self.settings = settings
        self.progress = progress
        self.policy = policy
        self.rewards = RewardScale(settings.normalizes("reward"))
        self.pretrained = Pretrained(policy)
        self.ranks = SINGLE_RANK
        self.step: Step | None = None
        self._optimised: list[object] = []

    def set_engine(self, engine: Engine) -> None:
        """Take the engine whose optimisers have the policy's present parameters."""
        self.engine = engine
        self._optimised = list(self.policy.parameters())

    @property
    def model(self) -> HasTrainStep:
        """The object whose methods are the losses. The fused engine watches it for changes."""
        model = self._model()
        assert model is not None
        return model

    @property
    def seed(self) -> int:
        """The model's seed, given or drawn."""
        assert self.settings.seed is not None
        return self.settings.seed

    def settings_as(self, kind: type[SettingsT]) -> SettingsT:
        """The model's settings, for code that needs those of a particular class."""
        assert isinstance(self.settings, kind)
        return self.settings

    def now(self, name: str) -> float:
        """A setting's value at the present progress, or one of the `MEASURES_OF_PROGRESS`."""
        if name == "num_timesteps":
            return self.progress.num_timesteps
        if name == "progress_remaining":
            return self.progress.remaining
        value: float = getattr(self.settings, name)
        if callable(value):
            remaining = self.progress.remaining
            value = checks.real()(f"{name}({remaining:g})", value(remaining))
        return value

    def take_in_edits(self) -> None:
        """Take in what the user's code did to the policy, and refuse changes that the optimisers would miss."""
        if list(map(id, self.policy.parameters())) != list(map(id, self._optimised)):
            raise ConfigError(
                "Parameters of the policy were added or replaced, and the optimiser would miss them. Copy values into "
                "the existing ones, or build the module in a policy class."
            )
        self.policy.take_in_edits()

    def anchored(self, phase: Phase) -> Phase:
        """The phase that an engine runs in the place of `phase` while there is an anchor. A spent one is dropped."""
        anchor = self.pretrained.anchor
        if anchor is None or anchor.limit.is_over(self.progress.num_updates):
            self.pretrained.anchor = None
            return phase
        return anchor.held(phase, self.progress.num_updates, self.policy.device)

    def note_episodes(self, endings: Iterable[Ending], player: int) -> None:
        """Tell the anchor, if there is one, of a player's episodes that ended in a rollout."""
        if self.pretrained.anchor is not None:
            returns = [ending.reward for ending in endings if ending.player == player]
            self.pretrained.anchor.note_returns(returns, self.progress.num_updates, self.ranks)

    def run_step(self, step: Step, phase: Phase, batch: PolicyBatch) -> None:
        """Call a phase's function on a batch. Meanwhile, the model's `record`, `minimize` and so on go to `step`."""
        step.batch = batch
        if phase.trained is not None:
            step.only = phase.trained()
        self.step = step
        try:
            with methods_uncovered(self.model):
                phase.function(batch)
        finally:
            self.step = None

    def present_step(self, caller: str) -> Step:
        """The gradient step that is under way. Outside one, it is an error that names the method `caller`."""
        if self.step is None:
            raise RollickError(f"{caller} is for train_step, while the model runs that. Call learn or update.")
        return self.step
