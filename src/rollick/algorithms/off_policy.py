"""The base of algorithms that learn from a replay buffer."""

import contextlib
import functools
from collections.abc import Iterator
from typing import ClassVar

from typing_extensions import TypeVar

from rollick.algorithms.algorithm import Algorithm
from rollick.compat.vec_normalize import VecNormalizeReplay
from rollick.envs.vectors import vec_normalize_in
from rollick.errors import ConfigError
from rollick.experience.replay import ReplayBuffer
from rollick.learning.learner import Learner
from rollick.learning.replay_source import ReplaySource, has_moving_statistics
from rollick.learning.settings import OffPolicySettings
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.memory import RememberingPolicy
from rollick.networks.policy import Policy
from rollick.sampling.sampler import Sampler
from rollick.spaces.spec import Spec
from rollick.training.attributes import watched
from rollick.training.parts import ModelParts, NoSpacesError

PolicyT = TypeVar("PolicyT", bound=Policy, default=ActorCritic, covariant=True)


class OffPolicyAlgorithm(Algorithm[PolicyT], OffPolicySettings):
    """The base of an algorithm that learns from a replay buffer. Define `loss(self, batch)`, or `train_step`.

    The policy is an `ActorCritic`, whose distribution chooses the actions, and a batch is a `ReplayBatch`.
    """

    policy_base: ClassVar[type[Policy]] = ActorCritic
    uses_replay = True
    default_log_interval = 4
    moving_properties = Algorithm.moving_properties | watched("replay_buffer")

    @property
    def replay_buffer(self) -> ReplayBuffer:
        """The replay buffer. It is part of a checkpoint, and not of a saved agent."""
        return self._replay_source().buffer

    @replay_buffer.setter
    def replay_buffer(self, buffer: ReplayBuffer) -> None:
        if "parts" in vars(self) and self.parts.is_built:
            self._replay_source().buffer = buffer

    @replay_buffer.deleter
    def replay_buffer(self) -> None:
        self.replay_buffer.reset()  # scripts delete it to free its memory

    def make_source(self, learner: Learner[PolicyT]) -> ReplaySource:
        return ReplaySource(learner)

    def check_settings_for(self, has_memory: bool) -> None:
        if has_memory and not issubclass(self.policy_base, RememberingPolicy):
            raise ConfigError(
                f"{self.name_in_files} can't train a policy with memory, since ActorCritic isn't unrolled over replay. "
                "Use frame_stack or views, or derive the algorithm from DQN, SAC or one of their kin."
            )
        super().check_settings_for(has_memory)

    def build_for(self, spec: Spec) -> None:
        super().build_for(spec)
        source = self.parts.source
        if isinstance(source, ReplaySource):
            source.find_sampler = functools.partial(_sampler_of, self.parts)

    @contextlib.contextmanager
    def around_run(self) -> Iterator[None]:
        source = self._replay_source()
        env = self.parts.environments.env
        wrapper = vec_normalize_in(env)
        if wrapper is None or not (has_moving_statistics(env) or (source.holds_raw_rows and len(source.buffer))):
            yield
            return
        normaliser = source.last_normaliser
        if not isinstance(normaliser, VecNormalizeReplay) or normaliser.wrapper is not env:
            normaliser = VecNormalizeReplay(env, wrapper, self.parts.settings, self.policy)
        source.normaliser = normaliser
        try:
            with normaliser.recording():
                yield
        finally:
            source.normaliser = None

    def _replay_source(self) -> ReplaySource:
        source = getattr(self.parts, "source", None)
        if not isinstance(source, ReplaySource):
            raise NoSpacesError("replay_buffer")
        return source


def _sampler_of(parts: ModelParts) -> Sampler:
    """The sampler of the run that a model learns in, or outside a run the model's own."""
    if parts.run is not None:
        return parts.run.sampler
    return parts.environments.open_sampler()
