"""Deep Q-learning (Mnih et al., 2015), with each part of Rainbow (Hessel et al., 2018) as an option."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollick import checks
from rollick.algorithms.off_policy import OffPolicyAlgorithm
from rollick.algorithms.spaces import unfit_actions
from rollick.errors import ConfigError
from rollick.kernels.acting import EPSILON
from rollick.learning.batches import ReplayBatch
from rollick.learning.learner import Learner
from rollick.learning.losses import projected_distribution
from rollick.learning.replay_source import ReplaySource
from rollick.learning.schedules import Schedule
from rollick.learning.settings import OffPolicySettings
from rollick.learning.state import Stateful, StoredNumber
from rollick.logging.logger import Logger
from rollick.networks.q_policy import QPolicy
from rollick.settings import setting
from rollick.spaces.spec import Spec
from rollick.training.attributes import watched

_optional_number = checks.optional(checks.real(-math.inf))


@dataclasses.dataclass(kw_only=True)
class QLearningSettings(OffPolicySettings):
    """The settings that DQN and QR-DQN share."""

    learning_rate: Schedule = OffPolicySettings.with_default("learning_rate", 1e-4)
    batch_size: int = OffPolicySettings.with_default("batch_size", 32)
    tau: float = OffPolicySettings.with_default("tau", 1.0)
    train_freq: int | tuple[int, str] = OffPolicySettings.with_default("train_freq", 4)
    target_update_interval: int = setting(
        10_000, checks.whole(), "The environment steps between target updates.", live=True
    )
    exploration_fraction: float = setting(
        0.1, checks.real(), "The share of training over which the chance of a random action falls.", live=True
    )
    exploration_initial_eps: float = setting(
        1.0, checks.share, "The chance of a random action at the start.", live=True
    )
    exploration_final_eps: float = setting(
        0.05, checks.share, "The chance of a random action once it has stopped falling.", live=True
    )
    max_grad_norm: float = setting(10.0, checks.limit, "The gradient is clipped to this norm.", live=True)
    double_q: bool = setting(False, checks.flag, "The online network picks the action that the target network values.")
    dueling: bool = setting(
        False, checks.flag, "Use a dueling network, which learns a state's value and each action's advantage."
    )
    noisy: bool = setting(False, checks.flag, "Explore through noise on the dense layers' weights.")
    noisy_std: float = setting(0.5, checks.positive, "With noisy=True: the initial scale of the weights' noise.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.noisy:
            self.require_defaults(["noisy_std"], "noisy=True")


@dataclasses.dataclass(kw_only=True)
class DQNSettings(QLearningSettings):
    """The settings of `DQN`."""

    n_atoms: int = setting(1, checks.whole(), "Above 1, learn a distribution over this many values (C51).")
    v_min: float | None = setting(
        None, _optional_number, "The lowest of the n_atoms values. By default -1 / (1 - gamma), and -10 for images."
    )
    v_max: float | None = setting(
        None, _optional_number, "The highest of the n_atoms values. By default 1 / (1 - gamma), and 10 for images."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_atoms == 1:
            self.require_defaults(["v_min", "v_max"], "n_atoms above 1")

    def value_range(self, images: bool) -> tuple[float, float]:
        """The lowest and the highest of the `n_atoms` values, for a policy that sees `images` or doesn't."""
        if images:
            reach = 10.0
        elif self.gamma < 1:
            reach = 1 / (1 - self.gamma)
        else:
            reach = math.inf
        low = -reach if self.v_min is None else self.v_min
        high = reach if self.v_max is None else self.v_max
        if not -math.inf < low < high < math.inf:
            raise ConfigError(f"The values would range from {low:g} to {high:g}. Give a finite v_min below v_max.")
        return low, high


class DQN(OffPolicyAlgorithm[QPolicy], DQNSettings):
    """Deep Q-learning, with SB3's settings and defaults."""

    name_in_files = "DQN"
    policy_base = QPolicy
    moving_properties = OffPolicyAlgorithm.moving_properties | watched("exploration_rate")

    @property
    def exploration_rate(self) -> float:
        """The present chance of a random action. If you set it, that holds until the next update."""
        return float(self.policy.action_head.acting_state[EPSILON])

    @exploration_rate.setter
    def exploration_rate(self, rate: float) -> None:
        rate = checks.share("exploration_rate", rate)
        self.policy.action_head.acting_state[EPSILON] = rate
        self.policy.runner.epsilon = rate

    def check_spaces(self, spec: Spec) -> None:
        if not isinstance(spec.action_space, spaces.Discrete):
            raise unfit_actions(self.name_in_files, "a Discrete action space", spec)

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        return {"q_net": super().parameter_groups()["policy"]}

    def make_source(self, learner: Learner[QPolicy]) -> ReplaySource:
        parts = self.parts
        return _DQNSource(learner, logger=lambda: parts.logger)

    def loss(self, batch: ReplayBatch) -> Tensor:
        """The Huber loss between each row's value and `reward + discount * Q_target(next, best legal option)`.

        With `double_q` the online network says which option is best. With `n_atoms` above 1, the loss is the KL from
        the projected distribution of that target (Bellemare et al., 2017).
        """
        policy = self.policy
        chosen, following = self._taken_and_best_next(batch)
        if self._settings.n_atoms == 1:
            errors = chosen[:, 0] - (batch.rewards + batch.discounts * following[:, 0])
            losses = torch.nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none")
        else:
            self._record_range(batch.rewards + batch.discounts * policy.expected_values(following[:, None])[:, 0])
            target = projected_distribution(following.softmax(1), batch.rewards, batch.discounts, policy.support)
            losses = torch.nn.functional.kl_div(chosen.log_softmax(1), target, reduction="none").sum(1)
            errors = losses
        batch.set_errors(errors)
        return (batch.weights * losses).mean()

    def _taken_and_best_next(self, batch: ReplayBatch) -> tuple[Tensor, Tensor]:
        """The outputs for each row's action, and the target network's for the best legal option next: `[B, atoms]`."""
        policy = self.policy
        with torch.no_grad():
            target_outputs = policy.network_outputs(batch.next, target=True)
            next_values = (
                policy.q_values(batch.next) if self._settings.double_q else policy.expected_values(target_outputs)
            )
            if "mask" in batch.next:
                next_values = next_values.masked_fill(~batch.next["mask"], -math.inf)
            following = _of_option(target_outputs, next_values.argmax(1, keepdim=True))
        outputs = policy.network_outputs(batch, target=False)
        assert isinstance(batch.actions, Tensor)
        return _of_option(outputs, batch.actions), following

    def _record_range(self, targets: Tensor) -> None:
        """Record what `_DQNSource` needs to warn of targets beyond the distribution's range. It isn't logged."""
        support = self.policy.support
        is_outside = (targets < support[0] - 1e-3) | (targets > support[-1] + 1e-3)
        self.record("_outside", is_outside.float().mean())
        self.record("_lowest", targets.min())
        self.record("_highest", targets.max())


class _DQNSource(ReplaySource):
    """Replay, with all that goes by environment steps in DQN: the chance of a random action, and the target network.

    Attributes:
        steps_seen: Unlike `num_timesteps`, it goes on from one call of `learn` to the next.
    """

    learner: Learner[QPolicy]
    settings: QLearningSettings

    def __init__(self, learner: Learner[QPolicy], logger: Callable[[], Logger]) -> None:
        super().__init__(learner)
        self.steps_seen = 0
        self._logger = logger
        self._has_warned_of_range = False

    def set_exploration(self) -> None:
        settings = self.settings
        policy = self.learner.policy
        done = 1 - self.learner.progress.remaining
        rate = settings.exploration_final_eps
        if done < settings.exploration_fraction:
            first = self.learner.pretrained.first_epsilon(settings.exploration_initial_eps, rate)
            rate = first + done * (rate - first) / settings.exploration_fraction
        policy.runner.epsilon = rate  # that of `predict`
        if self.is_warming_up:
            rate = 1.0
        policy.action_head.acting_state[EPSILON] = rate
        self._logger().name_to_value["rollout/exploration_rate"] = rate

    def count_environment_steps(self, steps: int, n_envs: int) -> None:
        interval = (self.settings.target_update_interval // n_envs or 1) * n_envs
        before = self.steps_seen
        self.steps_seen += steps
        n_due = self.steps_seen // interval - before // interval
        if n_due:
            policy = self.learner.policy
            policy.q_net_target.follow(policy.q_net, 1 - (1 - self.settings.tau) ** n_due)

    def recorded_means(self) -> dict[str, float]:
        means = self.learner.engine.tallies.take_means(prefix="train/")
        if "train/_outside" not in means:
            return means
        share_outside = means.pop("train/_outside")
        lowest = means.pop("train/_lowest")
        highest = means.pop("train/_highest")
        if share_outside > 0.25 and not self._has_warned_of_range:
            self._has_warned_of_range = True
            low, high = self._value_range()
            warnings.warn(
                f"Targets from {lowest:.4g} to {highest:.4g} are being clipped to the distribution's range, "
                f"{low:g} to {high:g}. Widen v_min and v_max.",
                stacklevel=2,
            )
        return means

    def saved_parts(self) -> dict[str, Stateful]:
        return {"steps_seen": StoredNumber(self, "steps_seen", int)}

    def check_restored(self) -> None:
        if not isinstance(self.settings, DQNSettings) or self.settings.n_atoms == 1:
            return
        low, high = self._value_range()
        for given, learnt in ((self.settings.v_min, low), (self.settings.v_max, high)):
            if given is not None and np.float32(given) != learnt:
                raise ValueError(f"its distributions were learnt for v_min={low:g} and v_max={high:g}")

    def _value_range(self) -> tuple[float, float]:
        support = self.learner.policy.support
        return support[0].item(), support[-1].item()


def _of_option(outputs: Tensor, options: Tensor) -> Tensor:
    """`[B, atoms]`, from `outputs` `[B, options, atoms]` and one option for each row, `[B, 1]`."""
    return outputs.gather(1, options[:, :, None].expand(-1, 1, outputs.shape[2]))[:, 0]
