"""The parts that a model consists of. The library works on these, and users on the model."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rollick.errors import ConfigError
from rollick.experience.rollout import Episode, Rollout
from rollick.learning.learner import Learner
from rollick.learning.policy_state import ExplorationRates, FrozenParameters, Weights
from rollick.learning.progress import Progress
from rollick.learning.settings import ModelSettings
from rollick.learning.source import Source
from rollick.learning.state import Stateful, StateGroup, StoredNumber
from rollick.learning.updates import Stepwise, Update
from rollick.logging.history import History
from rollick.logging.logger import Logger
from rollick.networks.policy import Runner
from rollick.persistence.agents import Identity, require_code
from rollick.sampling.bounds import Bound
from rollick.sampling.sampler import Sampler
from rollick.seeding import fresh_seed
from rollick.selfplay.pool import Pool
from rollick.training.environments import Environments
from rollick.training.guard import ThreadGuard
from rollick.training.predict import Predictor, lone_predictor
from rollick.training.rollouts import check_edits, new_rows


class NoSpacesError(ConfigError, AttributeError):
    """Something that needs networks was asked of a model that doesn't know its spaces yet."""

    def __init__(self, name: str) -> None:
        super().__init__(f"The model has no {name} before it has an environment. Give it env=...")
        self._name = name

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return NoSpacesError, (self._name,)


class ModelKind(NamedTuple):
    """What a model's class and `policy` argument say about it.

    Attributes:
        algorithm: The name of the algorithm, which a saved agent holds.
        subclass: The name of the user's class, if that changes how the model is trained.
        policy: The policy's name or class, as it was given.
        uses_replay: Whether the model has a replay buffer, and so can learn from rollouts of any bound.
    """

    algorithm: str
    subclass: str | None
    policy: Any
    uses_replay: bool


class ActiveRun(Protocol):
    """A call of `learn` that is under way, as its models and callbacks see it.

    Attributes:
        total: The `num_timesteps` at which it ends.
        stopping: Set from any thread, it ends the run after the present update.
    """

    total: int
    stopping: bool
    sampler: Sampler

    def record(self) -> None:
        """Bring the loggers' metrics of episodes and time up to date."""


class RecentEpisodes(collections.deque[Episode]):
    """A model's latest episodes, which the logged means cover."""

    def state_dict(self) -> list[tuple[Any, ...]]:
        """The fields of each episode, followed by its `info` if it has any."""
        return [(*episode, episode.info) if episode.info else tuple(episode) for episode in self]

    def load_state_dict(self, state: Iterable[Sequence[Any]]) -> None:
        """Take back what `state_dict` gave."""
        self.clear()
        n_fields = len(Episode._fields)
        for stored in state:
            episode = Episode(*stored[:n_fields])
            if len(stored) > n_fields:
                episode.info.update(stored[n_fields])
            self.append(episode)


class ModelParts:
    """The owners of a model's state. As a whole it is a saved agent, which `state_dict` gives.

    The learner, the source and the predictor exist once the model knows its spaces.

    Attributes:
        seed_was_drawn: Whether the user gave no seed, so that a checkpoint's may take its place.
        history: What the logger has written for this model.
        pool: In self-play, the past versions of the policy.
        run: The call of `learn` that is under way, if one is.
        last_checkpoint: The folder and the step of the checkpoint that this very object made or read last.
    """

    source: Source

    def __init__(self, kind: ModelKind, settings: ModelSettings) -> None:
        self.kind = kind
        self.settings = settings
        self.seed_was_drawn = settings.seed is None
        if self.seed_was_drawn:
            settings.seed = fresh_seed()
        self.guard = ThreadGuard()
        self.progress = Progress()
        self.environments = Environments(settings)
        self.logger = Logger()
        self.history = History()
        self.recent_episodes = RecentEpisodes(maxlen=settings.stats_window_size)
        self.pool: Pool | None = None
        self.run: ActiveRun | None = None
        self.last_checkpoint: tuple[Path, int] | None = None
        self._learner: Learner | None = None
        self._predictor: Predictor | None = None
        self._has_rehearsed = False

    @property
    def is_built(self) -> bool:
        """Whether the model knows its spaces, and so has networks."""
        return self._learner is not None

    @property
    def learner(self) -> Learner:
        """The policy, with its engine."""
        if self._learner is None:
            raise NoSpacesError("policy")
        return self._learner

    @learner.setter
    def learner(self, learner: Learner | None) -> None:
        self._learner = learner
        self._predictor = None
        self._has_rehearsed = False

    @property
    def predictor(self) -> Predictor:
        """What `predict` calls."""
        if self._predictor is None:
            raise NoSpacesError("predictor")
        return self._predictor

    def make_predictor(self) -> None:
        """Make `predict` start anew, with the present seed and device."""
        policy = self.learner.policy
        seed = self.learner.seed
        fallback_action = self.settings.fallback_action
        self._predictor = Predictor(policy, seed, self.guard.weights, fallback_action)
        policy.runner.predictor = self._predictor
        policy.runner.make_predictor = functools.partial(lone_predictor, seed=seed, fallback_action=fallback_action)

    def reseed(self, seed: int) -> None:
        """Become the model that was made with this seed, but for the weights and the environments."""
        self.settings.seed = seed
        self.make_predictor()
        self.source.reseed(seed)

    # Training.

    def settled_runner(self) -> Runner:
        """The policy's runner, once it is known whether the fused engine can take this model.

        Finding that out waits until it is needed, since a subclass's constructor may yet set what its loss reads.
        """
        learner = self.learner
        with self.guard.weights:
            if not self._has_rehearsed and learner.step is None:
                self.source.check_sizes(self._n_envs())
                learner.engine.rehearse(learner, self.source.rehearsals(self._n_envs()))
                self._has_rehearsed = True
        return learner.policy.runner

    def _n_envs(self) -> int:
        sampler = self.environments.sampler
        if sampler is not None:
            return sampler.n_envs
        return self.settings.n_envs or 1

    def prepare_to_train(self) -> None:
        """Refuse a model that can't be trained as it is, take in edits to its policy, and settle its engine."""
        require_code(self.settings)
        self.source.check_env(self.environments.env)
        with self.guard.weights:
            self.learner.take_in_edits()
        self.settled_runner()

    def learn_from(
        self, rollout: Rollout, player: int = 0, bound: Bound | None = None, may_be_edited: bool = True
    ) -> Stepwise[Update]:
        """Make one update from a player's rows in a rollout, which the training loop collected up to `bound`."""
        new = new_rows(rollout, player, bound)
        if may_be_edited:
            check_edits(new.table, self.learner.policy.action_head.views)
        with self.guard.weights:
            if self.learner.pretrained.anchor is not None:
                self.learner.note_episodes(rollout.endings, player)
            update = yield from self.source.update(new)
            self.source.set_exploration()
        return update

    # What is stored.

    def identity(self) -> Identity:
        """What the model is, as opposed to what it has learnt."""
        spec = self.learner.policy.space_spec
        identity = Identity(
            algorithm=self.kind.algorithm,
            policy=self.kind.policy,
            observation_space=spec.observation_space,
            action_space=spec.action_space,
            masked=spec.masked,
            settings=self.settings.as_dict(),
        )
        if self.kind.subclass is not None:
            identity["subclass"] = self.kind.subclass
        if spec.state_space is not None:
            identity["state_space"] = spec.state_space
        return identity

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that the model has learnt."""
        with self.guard.weights:
            return self._saved_parts().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        # A file may lack the steps that a target network goes by. They are then those of its last call of `learn`.
        state = {"steps_seen": state["counters"]["num_timesteps"], "pretrained": None, **state}
        with self.guard.weights:
            self._saved_parts().load_state_dict(state)
            self.source.set_exploration()
        self.source.check_restored()

    def _saved_parts(self) -> StateGroup:
        learner = self.learner
        counters = {
            "num_timesteps": StoredNumber(self.progress, "num_timesteps", int),
            "num_updates": StoredNumber(self.progress, "num_updates", int),
            "progress": StoredNumber(self.progress, "remaining", float),
            "samplers_made": StoredNumber(self.environments, "samplers_made", int),
            "version": StoredNumber(learner.policy, "version", int),
        }
        parts: dict[str, Stateful] = {
            "weights": Weights(learner.policy),
            "optimisers": StateGroup(learner.engine.optimisers),
            "rewards": learner.rewards,
            "pretrained": learner.pretrained,
            "counters": StateGroup(counters),
        }
        return StateGroup({**parts, **self.source.saved_parts()})

    def checkpointed_parts(self) -> StateGroup:
        """The parts that a checkpoint holds of this model, and a saved agent doesn't."""
        policy = self.learner.policy
        parts: dict[str, Stateful] = {
            "recent": self.recent_episodes,
            "pool": _NoPool() if self.pool is None else self.pool,
            "epsilon": ExplorationRates(policy),
            "frozen": FrozenParameters(policy),
        }
        return StateGroup({**parts, **self.source.checkpointed_parts()})


class _NoPool:
    """Stands for the pool of a model that has none."""

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: object) -> None:
        return
