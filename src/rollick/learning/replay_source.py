"""The off-policy source: it appends each rollout to a replay buffer, and trains on draws from that."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Protocol

import numpy as np

from rollick.envs.vectors import vec_normalize_in
from rollick.errors import ConfigError
from rollick.experience.made_up import made_up_rows
from rollick.experience.replay import ReplayBuffer
from rollick.experience.table import Table
from rollick.kernels import replay
from rollick.learning.batches import ReplayBatch
from rollick.learning.chunks import ChunkedMinibatches, add_unroll
from rollick.learning.excerpts import listed_columns
from rollick.learning.hindsight import Hindsight
from rollick.learning.learner import Learner
from rollick.learning.minibatches import ListedMinibatches, Minibatches, ReplayedMinibatches
from rollick.learning.ranks import SINGLE_RANK
from rollick.learning.settings import OffPolicySettings
from rollick.learning.sizes import require_room_for_minibatch
from rollick.learning.source import Source
from rollick.learning.state import Stateful, StoredNumber
from rollick.learning.steps import Phase
from rollick.learning.stored_replay import StoredBuffer
from rollick.learning.updates import NewRows, Stepwise, Update
from rollick.networks.batches import Rows
from rollick.networks.policy import Policy
from rollick.sampling.bounds import Bound, Episodes, Steps
from rollick.sampling.sampler import Sampler
from rollick.seeding import Purpose, derive
from rollick.spaces.tree import Array


def has_moving_statistics(env: object) -> bool:
    """Whether `env` has a `VecNormalize` of SB3's that normalises something, by statistics that it still updates."""
    return _is_normalised(env) and bool(vec_normalize_in(env).training)


def _is_normalised(env: object) -> bool:
    wrapper = vec_normalize_in(env)
    return wrapper is not None and bool(wrapper.norm_obs or wrapper.norm_reward)


class OutsideNormaliser(Protocol):
    """A wrapper of the environments that normalises by statistics which change.

    Replay then stores what the wrapper was given, and each draw is normalised by the latest statistics.
    """

    def raw_copy(self, table: Table) -> Table:
        """A copy of the latest rollout's table, with the observations and rewards from before normalisation."""

    def take_statistics(self, terms: Array) -> None:
        """Have `normalise`, and the reward terms of a draw, follow the wrapper's present statistics."""

    def normalise(self, batch: ReplayBatch) -> None:
        """Normalise all observations of a batch of raw rows."""


class ReplaySource(Source):
    """Owns the replay buffer, and keeps the ratio of gradient steps to environment steps.

    Attributes:
        drawn: The rows of the latest minibatch, and their n-step terms.
        credit: The fraction of a gradient step that is owed.
        normaliser: While `learn` runs under an `OutsideNormaliser`, that.
        last_normaliser: That of the latest training, which the traces are made for.
        holds_raw_rows: Whether the buffer was filled under an `OutsideNormaliser`.
        find_sampler: Gives the sampler whose environments hindsight replay asks for rewards. The model sets it.
    """

    find_sampler: Callable[[], Sampler]

    def __init__(self, learner: Learner) -> None:
        settings = learner.settings_as(OffPolicySettings)
        self.learner = learner
        self.settings = settings
        self.buffer = ReplayBuffer(
            settings.buffer_size,
            n_steps=settings.n_steps,
            gamma=settings.gamma,
            views=learner.policy.action_head.views,
            prioritized=settings.prioritized_replay,
            alpha=settings.prioritized_replay_alpha,
            seed=settings.seed,
        )
        self.buffer.require_room(learner.policy.record_layout)
        options = settings.hindsight()
        self._hindsight: Hindsight | None = None
        if options is not None:
            self._hindsight = Hindsight(options, settings, learner.policy, lambda: self.find_sampler())
        self._has_memory = getattr(learner.policy, "has_recurrent_state", False)
        self._minibatches_class = ChunkedMinibatches if self._has_memory else ReplayedMinibatches
        self.drawn = self._blank_draw()
        self.credit = 0.0
        self.normaliser: OutsideNormaliser | None = None
        self.holds_raw_rows = False
        self._last_draws: ReplayedMinibatches | None = None  # an engine knows a call that it has met by this object
        self._training = self._new_phase()
        self.last_normaliser: OutsideNormaliser | None = None
        self._bound: Steps | Episodes
        if isinstance(settings.train_freq, int):
            self._bound = Steps(settings.train_freq)
        else:
            self._bound = Episodes(settings.train_freq[0])

    def _blank_draw(self) -> replay.ReplayDraw:
        """The arrays of a minibatch, once it is clear that one fits the RAM."""
        settings = self.settings
        policy = self.learner.policy
        require_room_for_minibatch(policy, settings.batch_size)
        if not self._has_memory:
            return replay.blank_draw(settings.batch_size)
        n_chunks = math.ceil(settings.batch_size / settings.max_seq_len)
        n_states = settings.batch_size + n_chunks * (settings.burn_in + settings.n_steps)
        require_room_for_minibatch(policy, n_states, remedy="Lower batch_size or burn_in")
        return replay.blank_draw(settings.batch_size, settings.max_seq_len, settings.burn_in, settings.n_steps)

    @property
    def is_warming_up(self) -> bool:
        """Whether the model is in its first `learning_starts` steps, and has never trained."""
        progress = self.learner.progress
        return progress.num_updates == 0 and progress.num_timesteps < self.settings.learning_starts

    def bound(self) -> Bound:
        return self._bound

    def update(self, new: NewRows) -> Stepwise[Update]:
        learner = self.learner
        progress = learner.progress
        action_head = learner.policy.action_head
        table = new.table
        if self.normaliser is not None or self.holds_raw_rows:
            table = self._raw_rows(table)
        kept: Collection[str] = action_head.columns
        if self._hindsight is not None:
            table = self._hindsight.fit_to_store(table, self.buffer)
            kept = [*kept, *self._hindsight.info_keys]
        self.buffer.add_rows(table, new.streams, new.player, kept)
        if self.settings.normalize:
            self._update_statistics(new)
        if learner.ranks is not SINGLE_RANK:
            new = learner.ranks.count_all(new)
        self.count_environment_steps(new.steps, new.n_envs)

        n_steps = self._steps_due(new)
        if not n_steps:
            return Update(0, {})
        steps_before = progress.num_updates
        self._set_terms()
        if self._hindsight is None:
            yield from learner.engine.run(learner, self._training, self._draws(n_steps))
        else:
            yield from self._train_in_hindsight(self._hindsight, n_steps)
        action_head.count_update()

        metrics = self.recorded_means()
        metrics["train/learning_rate"] = learner.now("learning_rate")
        metrics["train/n_updates"] = progress.num_updates
        return Update(progress.num_updates - steps_before, metrics)

    def count_environment_steps(self, steps: int, n_envs: int) -> None:
        """Do what goes by environment steps. It is called for each rollout, before the gradient steps."""
        return

    def recorded_means(self) -> dict[str, float]:
        """The means of what the gradient steps have recorded since the last call, by their names in the log."""
        return self.learner.engine.tallies.take_means(prefix="train/")

    def check_env(self, env: object) -> None:
        if self.normaliser is None and has_moving_statistics(env):
            raise ConfigError(
                f"{self.learner.name} can train under a VecNormalize whose statistics change only in learn, where it "
                "sees the raw values. Call that, or leave the wrapper out and make the model with normalize=True."
            )
        if self._hindsight is not None:
            self._hindsight.prepare_to_train()
            if self.normaliser is None and _is_normalised(env):
                raise ConfigError(
                    "Hindsight replay needs raw goals and rewards, and a VecNormalize that isn't training hides them. "
                    "Set its training to True, or leave it out and make the model with normalize=True."
                )
        if self.normaliser is not self.last_normaliser:  # its batches are made otherwise, so traces must be too
            self.last_normaliser = self.normaliser
            self._training = self._new_phase()
            self.buffer.terms[replay.REWARD_FACTOR] = 1
            self.buffer.terms[replay.REWARD_LIMIT] = np.inf

    def _raw_rows(self, table: Table) -> Table:
        """What to store of a table, where the environment or the buffer is one of an `OutsideNormaliser`."""
        if len(self.buffer) and self.holds_raw_rows != (self.normaliser is not None):
            held = "raw values from under a VecNormalize" if self.holds_raw_rows else "values as they were observed"
            raise ConfigError(
                f"The replay buffer holds {held}, and these rows can't be mixed with those. Keep the environment as it "
                "was, or empty the buffer with replay_buffer.reset()."
            )
        self.holds_raw_rows = self.normaliser is not None
        return table if self.normaliser is None else self.normaliser.raw_copy(table)

    def _new_phase(self) -> Phase:
        return Phase(self._step, set_mode=lambda: self.learner.policy.train())

    def _make_batch(self, rows: Rows, policy: Policy) -> ReplayBatch:
        batch = ReplayBatch(rows, policy)
        if self._has_memory:
            add_unroll(batch, policy)
        if self.normaliser is not None:
            self.normaliser.normalise(batch)
        return batch

    def _step(self, batch: ReplayBatch) -> None:
        self.learner.model.train_step(batch)
        if self.settings.prioritized_replay:
            if batch.given_errors is None:
                raise ConfigError(
                    "prioritized_replay needs each row's error. Have the loss call batch.set_errors(errors)."
                )
            if self._hindsight is None:
                self.learner.present_step("set_errors").prioritise(batch.given_errors)
            else:  # the engine sees only copies of the rows
                self._hindsight.errors.copy_(batch.given_errors)

    def _update_statistics(self, new: NewRows) -> None:
        """Merge the new rows into the normalisers of rewards and of observations."""
        ranks = self.learner.ranks
        rewards = self.learner.rewards
        inputs = self.learner.policy.inputs
        rows = new.table.rows(new.player)
        with ranks.sharing(rewards), ranks.sharing(inputs):
            rewards.absorb(new.table, rows, self.settings.gamma)
            inputs.absorb(new.table, rows)
            if self._hindsight is not None:
                self._hindsight.absorb_goals(new.table, rows)

    def _steps_due(self, new: NewRows) -> int:
        """How many gradient steps to take after these rows."""
        settings = self.settings
        ranks = self.learner.ranks
        has_rows = len(self.buffer) > 0
        if ranks is not SINGLE_RANK:
            has_rows = bool(ranks.gather(len(self.buffer)).all())
        if not has_rows or self.learner.progress.num_timesteps <= settings.learning_starts:
            return 0

        if settings.updates_per_step is not None:
            self.credit += new.steps * settings.updates_per_step
        elif settings.gradient_steps == -1:
            self.credit += new.steps
        elif new.bound is None or new.bound is self._bound:
            self.credit += settings.gradient_steps
        else:  # the rollout is as long as another model in the game wanted it
            done = new.steps if isinstance(self._bound, Steps) else new.episodes
            self.credit += settings.gradient_steps * done / (self._bound.n * new.n_envs)
        due = int(self.credit + 1e-9)  # so that ten times 0.1 is one
        self.credit -= due
        return due

    def _set_terms(self) -> None:
        """Have draws use the present discount, importance weights and reward scale."""
        settings = self.settings
        learner = self.learner
        buffer = self.buffer
        buffer.terms[replay.GAMMA] = settings.gamma
        if settings.prioritized_replay:
            buffer.terms[replay.BETA] = 1 - (1 - settings.prioritized_replay_beta0) * learner.progress.remaining
        if settings.normalize:
            buffer.terms[replay.REWARD_FACTOR] = learner.rewards.factor
            buffer.terms[replay.REWARD_LIMIT] = learner.rewards.limit
        if self.normaliser is not None:
            self.normaliser.take_statistics(buffer.terms)
        if self._has_memory or self._hindsight is not None:  # their arrays have no room for a buffer's own number
            buffer.terms[replay.N_STEPS] = settings.n_steps

    def _draws(self, n_steps: int) -> ReplayedMinibatches:
        """So many minibatches from the buffer."""
        buffer = self.buffer
        draws = self._last_draws
        if draws is None or draws.ring is not buffer.ring:
            assert buffer.table is not None
            assert buffer.ring is not None
            draws = self._minibatches_class(
                buffer.table, buffer.ring, buffer.terms, self.drawn, n_steps=0, key=0, make_batch=self._make_batch
            )
            self._last_draws = draws
        draws.n_steps = n_steps
        draws.most_moved = buffer.most_moved
        draws.key = buffer.key ^ self.learner.ranks.rank
        return draws

    def _train_in_hindsight(self, hindsight: Hindsight, n_steps: int) -> Stepwise[None]:
        learner = self.learner
        first = learner.progress.num_updates
        steps = range(first, first + n_steps)
        key = self.buffer.key ^ learner.ranks.rank
        for minibatches in hindsight.minibatches(self.buffer, key, steps, self._make_batch):
            n_completed = yield from learner.engine.run(learner, self._training, minibatches)
            if n_completed < minibatches.n_steps:
                return

    def rehearsals(self, n_envs: int) -> Iterator[tuple[Phase, Minibatches]]:
        policy = self.learner.policy
        table, rows = made_up_rows(policy.record_layout, 2, policy.space_spec.masked)
        if self._hindsight is not None:
            size = self.settings.batch_size
            order = np.arange(size) % len(rows)
            yield self._training, ListedMinibatches(table, listed_columns(rows), order, size, 0, self._make_batch)
            return
        counts = np.zeros(3, np.int64)
        counts[replay.SIZE] = 2
        counts[replay.FILLED] = 1
        ring = replay.blank_ring()._replace(
            records=table.records, finals=table.finals, cursors=table.cursors, counts=counts
        )
        terms = self.buffer.terms.copy()
        terms[replay.N_STEPS] = 1
        minibatches = self._minibatches_class(
            table, ring, terms, self.drawn, n_steps=1, key=0, make_batch=self._make_batch
        )
        yield self._training, minibatches

    def reseed(self, seed: int) -> None:
        self.buffer.key = derive(seed, Purpose.REPLAY)

    def checkpointed_parts(self) -> dict[str, Stateful]:
        return {
            "replay": StoredBuffer(self, self.learner.policy),
            "credit": StoredNumber(self, "credit", float),
        }
