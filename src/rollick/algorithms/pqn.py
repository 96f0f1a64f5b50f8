"""Parallelised Q-network (Gallici et al., 2025): Q-learning on fresh rollouts, without replay or a target network."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollick import checks
from rollick.algorithms.algorithm import Algorithm
from rollick.algorithms.dqn import DQNSettings
from rollick.algorithms.on_policy import EpochSettings
from rollick.algorithms.spaces import unfit_actions
from rollick.engines.optimisers import OptimiserSpec
from rollick.errors import ConfigError
from rollick.experience.returns import advantages
from rollick.experience.rollout import Rollout, breaks
from rollick.kernels.acting import EPSILON
from rollick.learning import losses
from rollick.learning.batches import RolloutBatch
from rollick.learning.epoch_source import EpochSource, Passes
from rollick.learning.epochs import Experience
from rollick.learning.learner import Learner
from rollick.learning.settings import RolloutSettings
from rollick.learning.updates import NewRows, Stepwise
from rollick.logging.logger import Logger
from rollick.networks.online_q import OnlineQPolicy
from rollick.sampling.policy_actor import PolicyActor
from rollick.settings import setting
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array
from rollick.training.attributes import watched


@dataclasses.dataclass(kw_only=True)
class PQNSettings(RolloutSettings):
    """The settings of `PQN`."""

    refused: ClassVar[Mapping[str, str]] = {
        **RolloutSettings.refused,
        **dict.fromkeys(("max_staleness", "max_reuse"), "asynchronous training is for PPO, A2C and TRPO"),
        **dict.fromkeys(("buffer_size", "learning_starts", "train_freq"), "it has no replay, and learns every n_steps"),
        **dict.fromkeys(("target_update_interval", "tau"), "it has no target network"),
    }

    n_steps: int = RolloutSettings.with_default("n_steps", 64)
    batch_size: int = EpochSettings.with_default("batch_size", 128)
    n_epochs: int = EpochSettings.with_default("n_epochs", 4)
    max_grad_norm: float = EpochSettings.with_default("max_grad_norm", 10.0)
    q_lambda: float = setting(
        0.95, checks.share, "The lambda of the Q(lambda) targets. 0 gives one-step targets.", live=True
    )
    reward_scale: float = setting(1.0, checks.positive, "What rewards, and so all values, are multiplied by.")
    exploration_fraction: float = DQNSettings.with_default("exploration_fraction", 0.2)
    exploration_initial_eps: float = DQNSettings.with_default("exploration_initial_eps", 1.0)
    exploration_final_eps: float = DQNSettings.with_default("exploration_final_eps", 0.05)


class PQN(Algorithm[OnlineQPolicy], PQNSettings):
    """Q-learning on each rollout, with Q(lambda) targets. LayerNorm and many environments keep it stable.

    It is made for 16 environments or more, as in `PQN("MlpPolicy", env, n_envs=32)`.
    """

    name_in_files = "PQN"
    policy_base = OnlineQPolicy
    moving_properties = Algorithm.moving_properties | watched("exploration_rate")

    @property
    def exploration_rate(self) -> float:
        """The present chance of a random action. If you set it, that holds until the next update."""
        return self.policy.runner.epsilon

    @exploration_rate.setter
    def exploration_rate(self, rate: float) -> None:
        _explore_at(self.policy, checks.share("exploration_rate", rate))

    def check_spaces(self, spec: Spec) -> None:
        if not isinstance(spec.action_space, spaces.Discrete):
            raise unfit_actions(self.name_in_files, "a Discrete action space", spec)

    def default_optimiser(self, asked: type[torch.optim.Optimizer] | None) -> OptimiserSpec:
        return OptimiserSpec(torch.optim.RAdam, {})

    def make_source(self, learner: Learner[OnlineQPolicy]) -> EpochSource[OnlineQPolicy]:
        parts = self.parts
        return _QLambdaSource(learner, logger=lambda: parts.logger)

    def loss(self, batch: RolloutBatch) -> Tensor:
        """Half the mean squared error between the value of each row's action and its target, `batch.returns`."""
        assert isinstance(batch.actions, Tensor)
        chosen = self.policy.q_values(batch).gather(1, batch.actions)[:, 0]
        self.record("q_value", chosen.mean())
        return 0.5 * losses.squared_error(chosen, batch.returns)


class _QLambdaSource(EpochSource[OnlineQPolicy]):
    """Rollouts with the targets of Q(lambda) (Peng and Williams, 1996), collected with a falling chance of any action.

        target[t] = reward[t] + gamma * ((1 - q_lambda) * value[t + 1] + q_lambda * target[t + 1])

    A state's value is that of its best legal option. With such values, the target is `value` plus the generalised
    advantage estimate, so episodes and rollouts end as they do there.
    """

    settings: PQNSettings

    def __init__(self, learner: Learner[OnlineQPolicy], logger: Callable[[], Logger]) -> None:
        settings = learner.settings_as(PQNSettings)
        super().__init__(learner, passes=lambda n_rows: Passes(settings.n_epochs, settings.batch_size))
        self._logger = logger

    @property
    def reward_scale(self) -> float:
        return self.settings.reward_scale

    def check_sizes(self, n_envs: int) -> None:
        super().check_sizes(n_envs)
        settings = self.settings
        if n_envs == 1 and settings.bound is None and settings.n_steps < settings.batch_size:
            warnings.warn(
                f"PQN has one environment, whose {settings.n_steps} steps don't fill a minibatch, so it will learn "
                "badly. Give it n_envs=16 or more.",
                stacklevel=2,
            )

    def learn_rows(self, new: NewRows, rows: Array) -> Stepwise[dict[str, float]]:
        settings = self.settings
        table = new.table
        reward = self.reward_scale * self.learner.rewards.apply(table["reward"][rows])
        terminated = table["terminated"][rows]
        ends = breaks(rows, table["t"]) | table["truncated"][rows]
        value = self.values(table, rows)
        next_value = self.next_values(table, rows, value, ends & ~terminated)
        gain = advantages(reward, value, next_value, terminated, ends, settings.gamma, settings.q_lambda)
        with np.errstate(over="ignore"):  # an infinite target stops the update with an error of ours
            data = Experience(table, rows, gain.astype(np.float32), (gain + value).astype(np.float32), value)
        return (yield from self.train(data))

    def set_exploration(self) -> None:
        settings = self.settings
        done = 1 - self.learner.progress.remaining
        rate = settings.exploration_final_eps
        if done < settings.exploration_fraction:
            first = self.learner.pretrained.first_epsilon(settings.exploration_initial_eps, rate)
            rate += (first - rate) * (1 - done / settings.exploration_fraction)
        _explore_at(self.learner.policy, rate)
        self._logger().name_to_value["rollout/exploration_rate"] = rate

    def check_rollout(self, rollout: Rollout, player: int) -> None:
        actor = rollout.players[player].actor
        if not isinstance(actor, PolicyActor) or actor.action_head is not self.learner.policy.action_head:
            raise ConfigError("PQN needs the values that its own policy stores as it acts. Collect with model.policy.")
        super().check_rollout(rollout, player)


def _explore_at(policy: OnlineQPolicy, rate: float) -> None:
    """Set the chance of a random action, in collection and in `predict`."""
    policy.action_head.acting_state[EPSILON] = rate
    policy.runner.epsilon = rate
