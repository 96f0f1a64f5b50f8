"""The off-policy source: the replay buffer, the ratio of updates to steps, and drawn minibatches."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from rollick import checks
from rollick.algorithms.algorithm import Algorithm, in_training
from rollick.engines.fused.rehearsal import made_up_rows
from rollick.engines.optimisers import OptimiserSpec
from rollick.envs.vectors import vec_normalize_in
from rollick.errors import ConfigError
from rollick.experience.replay import ReplayBuffer
from rollick.experience.table import Table
from rollick.kernels import replay
from rollick.learning.batches import ReplayBatch
from rollick.learning.minibatches import Minibatches, ReplayedMinibatches
from rollick.learning.ranks import SINGLE_RANK
from rollick.learning.settings import ModelSettings
from rollick.learning.steps import Phase
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.policy import Policy
from rollick.sampling.bounds import Bound, Episodes, Steps
from rollick.seeding import Purpose, derive
from rollick.settings import setting
from rollick.training.callbacks import Stepwise, Update
from rollick.training.model import NewRows


def _frequency(name: str, value: Any) -> int | tuple[int, str]:
    if not isinstance(value, list | tuple):
        return checks.whole()(name, value)  # type: ignore[no-any-return]
    if len(value) != 2:
        raise checks.refuse(name, value, "a number of steps, or a pair such as (1, 'episode')")
    count, unit = checks.whole()(f"{name}[0]", value[0]), checks.one_of("step", "episode")(f"{name}[1]", value[1])
    return count if unit == "step" else (count, unit)


@dataclasses.dataclass(kw_only=True)
class OffPolicySettings(ModelSettings):
    refused: ClassVar[Mapping[str, str]] = {
        **ModelSettings.refused,
        **dict.fromkeys(("replay_buffer_class", "replay_buffer_kwargs"), "there is one buffer, which has all options"),
        "optimize_memory_usage": "each observation is always stored once",
        "max_seq_len": "memory is for PPO, A2C and TRPO",
        **dict.fromkeys(("max_staleness", "max_reuse"), "asynchronous training is for PPO, A2C and TRPO"),
        "bound": "train_freq says how long a rollout is",
    }

    buffer_size: int = setting(1_000_000, checks.whole(), "The rows that the replay buffer holds.")
    learning_starts: int = setting(100, checks.whole(0), "Steps of random actions before the first update.", live=True)
    batch_size: int = setting(256, checks.whole(), "The rows in a minibatch.")
    tau: float = setting(0.005, checks.share, "How far a target network moves toward its online one.", live=True)
    train_freq: Any = setting(1, _frequency, "Steps of each environment in a rollout, or (n, 'episode').")
    gradient_steps: int = setting(1, checks.whole(-1), "Updates after each rollout; -1 for one a step.", live=True)
    updates_per_step: float | None = setting(
        None, checks.optional(checks.real()), "Updates for each step, in place of gradient_steps.", live=True
    )
    n_steps: int = setting(1, checks.whole(), "The most rewards that a target sums up before it bootstraps.")
    prioritized_replay: bool = setting(False, checks.flag, "Draw rows by the size of their last error.")
    prioritized_replay_alpha: float = setting(0.6, checks.real(), "The power of the error that a priority is.")
    prioritized_replay_beta0: float = setting(0.4, checks.share, "The importance weights' power; it rises to 1.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.updates_per_step is not None:
            self.require_defaults(["gradient_steps"], "updates_per_step=None")
        if not self.prioritized_replay:
            self.require_defaults(["prioritized_replay_alpha", "prioritized_replay_beta0"], "prioritized_replay=True")


def _train_step(model: "OffPolicyAlgorithm", batch: ReplayBatch) -> None:
    model.train_step(batch)
    if model.prioritized_replay:
        if not batch._errors:
            raise ConfigError("prioritized_replay needs each row's error. Have the loss call batch.set_errors(errors).")
        model._in_step("set_errors").prioritise(batch._errors[0])


_TRAINING = Phase(_train_step, in_training)


class OffPolicyAlgorithm(Algorithm):
    """The base of an algorithm that learns from a replay buffer. Define `loss(self, batch)`, or `train_step`.

    The policy is an `ActorCritic`, whose distribution chooses the actions, and a batch is a `ReplayBatch`. The settings
    are those that DQN, SAC and TD3 share.

    Attributes:
        replay_buffer: The `ReplayBuffer`. It is part of a checkpoint, and not of a saved agent.
    """

    settings_class: ClassVar[type[OffPolicySettings]] = OffPolicySettings
    policy_base: ClassVar[type[Policy]] = ActorCritic
    default_log_interval = 4
    uses_replay = True

    def _after_steps(self, share: NewRows) -> None:
        """What goes by environment steps, before the gradient steps."""
        return

    def _check_settings(self, has_memory: bool) -> None:
        if has_memory:
            raise ConfigError(
                f"{self.algorithm_name} can't train a policy with memory. Use frame_stack or views with it, or else "
                "PPO, A2C or TRPO."
            )

    def _ready_to_update(self) -> None:
        wrapper = vec_normalize_in(self._env)
        if wrapper is not None and wrapper.training and (wrapper.norm_obs or wrapper.norm_reward):
            raise ConfigError(
                f"{self.algorithm_name} can't train under a VecNormalize whose statistics change: the replay buffer "
                "would hold values that older ones had scaled. Leave that wrapper out and make the model with "
                "normalize=True, or freeze it with training=False."
            )
        super()._ready_to_update()

    def _recipe(self) -> OptimiserSpec:
        return OptimiserSpec(torch.optim.Adam, {})

    def _set_up(self) -> None:
        super()._set_up()
        s, views = self._settings, self.policy.action_head.views
        self.replay_buffer = ReplayBuffer(
            s.buffer_size, n_steps=s.n_steps, gamma=s.gamma, views=views, prioritized=s.prioritized_replay,
            alpha=s.prioritized_replay_alpha, seed=s.seed,
        )  # fmt: skip
        self.replay_buffer.require_room(self.policy.record_layout)
        self._drawn = replay.blank_draw(s.batch_size)
        self._credit = 0.0  # the fraction of an update that is owed
        self._own_bound = Steps(s.train_freq) if isinstance(s.train_freq, int) else Episodes(s.train_freq[0])

    def _reseed(self, seed: int) -> None:
        super()._reseed(seed)
        self.replay_buffer.key = derive(seed, Purpose.REPLAY)

    def _bound(self) -> Bound:
        return self._own_bound

    def _log_count(self, rounds: int, episodes: int) -> int:
        return episodes

    @property
    def _warming_up(self) -> bool:
        return self.num_updates == 0 and self.num_timesteps < self._settings.learning_starts

    def _update(self, table: Table, share: NewRows) -> Stepwise[Update]:
        s, buffer, team, policy = self._settings, self.replay_buffer, self._team, self.policy
        action_head = policy.action_head
        buffer.add_rows(table, share.streams, share.player, action_head.columns)
        if s.normalize:
            rows = table.rows(share.player)
            with team.pooling(self._rewards), team.pooling(policy.inputs):
                self._rewards.absorb(table, rows, s.gamma)
                policy.inputs.absorb(table, rows)
        share = team.pool(share)
        self._after_steps(share)
        has_rows = len(buffer) if team is SINGLE_RANK else team.gather(len(buffer)).all()
        n_updates = self._updates_due(share) if self.num_timesteps > s.learning_starts and has_rows else 0
        if not n_updates:
            return Update(0, {})
        terms = buffer.terms
        terms[replay.GAMMA] = s.gamma
        if s.prioritized_replay:
            terms[replay.BETA] = 1 - (1 - s.prioritized_replay_beta0) * self._progress
        if s.normalize:
            terms[replay.REWARD_FACTOR], terms[replay.REWARD_LIMIT] = self._rewards.factor, self._rewards.limit
        before, key = self.num_updates, buffer.key ^ team.rank
        yield from self._take_steps(
            _TRAINING, ReplayedMinibatches(buffer.table, buffer.ring, terms, self._drawn, n_updates, key, ReplayBatch)
        )
        action_head.count_update()
        metrics = {f"train/{name}": mean for name, mean in self._recorded_means().items()}
        metrics["train/learning_rate"] = self._now("learning_rate")
        metrics["train/n_updates"] = self.num_updates
        return Update(self.num_updates - before, metrics)

    def _updates_due(self, share: NewRows) -> int:
        s, bound = self._settings, self._own_bound
        if s.updates_per_step is not None or s.gradient_steps == -1:
            self._credit += share.steps * (1 if s.updates_per_step is None else s.updates_per_step)
        elif share.bound is None or share.bound is bound:
            self._credit += s.gradient_steps
        else:  # the rollout is as long as another learner wanted it
            done = share.steps if isinstance(bound, Steps) else share.episodes
            self._credit += s.gradient_steps * done / (bound.n * share.n_envs)
        due = int(self._credit + 1e-9)  # so that ten times 0.1 is one
        self._credit -= due
        return due

    def _rehearsals(self) -> Iterator[tuple[Phase, Minibatches]]:
        table, _ = made_up_rows(self.policy.record_layout, 2, self.policy.space_spec.masked)
        counts = np.zeros(3, np.int64)
        counts[[replay.SIZE, replay.FILLED]] = 2, 1
        ring = replay.blank_ring()._replace(records=table.records, finals=table.finals, counts=counts)
        terms = self.replay_buffer.terms.copy()
        terms[replay.N_STEPS] = 1
        yield _TRAINING, ReplayedMinibatches(table, ring, terms, self._drawn, 1, 0, ReplayBatch)
