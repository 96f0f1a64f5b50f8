"""What the sources have in common that go through each rollout in epochs of minibatches, and then drop it."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from rollick.errors import ConfigError
from rollick.experience.made_up import made_up_rows
from rollick.experience.rollout import Rollout
from rollick.experience.table import Table
from rollick.learning.epochs import Epochs, Experience, Shuffler, ValuingPolicy
from rollick.learning.learner import Learner
from rollick.learning.minibatches import Minibatches
from rollick.learning.settings import RolloutSettings
from rollick.learning.sizes import require_room_for_minibatch
from rollick.learning.source import Source
from rollick.learning.steps import Phase
from rollick.learning.updates import NewRows, Stepwise, Update
from rollick.machine import require_memory
from rollick.networks.batches import PolicyBatch
from rollick.sampling.bounds import Bound, Steps
from rollick.spaces.tree import Array

ValuingPolicyT = TypeVar("ValuingPolicyT", bound=ValuingPolicy)

_GUESSED_ROWS = 64  # of a rollout whose bound isn't a number of steps


class Passes(NamedTuple):
    """How an update goes through a rollout: so many epochs, in minibatches of so many rows."""

    n_epochs: int
    batch_size: int


class EpochSource(Source, Generic[ValuingPolicyT]):
    """Trains on each rollout once it is collected. A subclass works out the rows' targets, in `learn_rows`.

    The training loop calls `update`. It is a generator only so that Lightning can pause it before each minibatch.

    Args:
        passes: Takes the number of rows in a rollout, and says how to go through them.
        logged_settings: Settings whose present values are among an update's metrics, unless they are None.
    """

    def __init__(
        self,
        learner: Learner[ValuingPolicyT],
        passes: Callable[[int], Passes],
        logged_settings: Sequence[str] = (),
    ) -> None:
        self.learner = learner
        self.settings = learner.settings_as(RolloutSettings)
        self.epochs = Epochs(learner)
        self.passes = passes
        self.training = Phase(lambda batch: learner.model.train_step(batch), set_mode=lambda: learner.policy.train())
        self._logged_settings = ("learning_rate", *logged_settings)

    def check_sizes(self, n_envs: int) -> None:
        n_rows = self.usual_rows(n_envs)
        nbytes = n_rows * self.learner.policy.record_layout.width
        require_memory(nbytes, f"A rollout of {n_rows:,} rows", "Lower n_steps or n_envs")
        n_epochs, batch_size = self.passes(n_rows)
        require_room_for_minibatch(self.learner.policy, min(n_rows, batch_size))
        require_memory(8 * n_epochs * n_rows, f"The order of the rows in {n_epochs:,} epochs", "Take fewer epochs")

    def bound(self) -> Bound:
        return self.settings.rollout_bound()

    def update(self, new: NewRows) -> Stepwise[Update]:
        learner = self.learner
        table = new.table
        rows = table.rows(new.player)
        learner.ranks.count_all(new)
        if not learner.ranks.gather(len(rows)).all():
            return Update(0, {})
        steps_before = learner.progress.num_updates
        unseen_rows = _unseen(new, rows)  # statistics take in each row once, however often it is trained on

        with learner.ranks.sharing(learner.rewards):
            learner.rewards.absorb(table, unseen_rows, self.settings.gamma)
        metrics = yield from self.learn_rows(new, rows)
        self.update_observation_statistics(table, unseen_rows)
        learner.policy.action_head.count_update()

        metrics["n_updates"] = learner.progress.num_updates
        for name in self._logged_settings:
            if getattr(self.settings, name) is not None:
                metrics[name] = learner.now(name)
        gradient_steps = learner.progress.num_updates - steps_before
        return Update(gradient_steps, {f"train/{name}": float(value) for name, value in metrics.items()})

    @abstractmethod
    def learn_rows(self, new: NewRows, rows: Array) -> Stepwise[dict[str, float]]:
        """Work out the targets of these rows of `new.table`, `train` on them, and return the metrics."""

    def train(self, data: Experience) -> Stepwise[dict[str, float]]:
        """Take the update's gradient steps, and return the means of what they recorded."""
        yield from self.run_epochs(self.training, data)
        return self.learner.engine.tallies.take_means()

    def run_epochs(self, phase: Phase, data: Experience, shuffler: Shuffler = None) -> Stepwise[None]:
        """Take a step of `phase` on each minibatch of each epoch, up to one that stops."""
        n_epochs, batch_size = self.passes(len(data.rows))
        if shuffler is None and batch_size < len(data.rows):
            shuffler = self.epochs.shuffler()
        lists = self.epochs.several(data, n_epochs, batch_size, shuffler)
        yield from self.learner.engine.run_epochs(self.learner, phase, lists, math.ceil(len(data.rows) / batch_size))

    def update_observation_statistics(self, table: Table, rows: Array) -> None:
        """Merge rows into the policy's normaliser. That follows the gradient steps, so that their first ratio is 1."""
        inputs = self.learner.policy.inputs
        with self.learner.ranks.sharing(inputs):
            inputs.absorb(table, rows)

    def values(self, table: Table, rows: Array) -> Array:
        """Each row's value. The actor stored it, unless the critic sees more than acting has."""
        policy = self.learner.policy
        if "value" in policy.action_head.columns:
            return table["value"][rows]
        return policy.runner.each_row(_state_values, table, rows)[0]

    def next_values(self, table: Table, rows: Array, value: Array, is_last: Array) -> Array:
        """The value of the state after each row. The actor stored it, except after a row that `is_last` of its run."""
        next_value = np.concatenate([value[1:], value[:1]])
        last_rows = rows[is_last]
        if len(last_rows):
            next_value[is_last] = self.learner.policy.runner.each_row(_state_values, table, last_rows, ahead=1)[0]
        return next_value

    def check_rollout(self, rollout: Rollout, player: int) -> None:
        version = self.learner.policy.version
        table, rows = rows_acted_in(rollout, player)
        versions = set(table["policy_version"][rows].tolist())
        if versions - {version}:
            raise ConfigError(
                f"The rollout is of policy version {min(versions)}, and the model is at {version}. "
                f"{self.learner.name} learns only from its present policy, so collect anew after every update."
            )

    # Made-up rows, for the fused engine to trace a step on before there are real ones.

    def rehearsals(self, n_envs: int) -> Iterator[tuple[Phase, Minibatches]]:
        n_rows = self.usual_rows(n_envs)
        size = min(n_rows, self.passes(n_rows).batch_size)
        yield self.training, next(self.epochs.one(self.made_up_experience(size), size, shuffler=None))

    def usual_rows(self, n_envs: int) -> int:
        """The number of rows in a rollout, as far as the settings tell."""
        bound = self.bound()
        if isinstance(bound, Steps):
            return bound.n * n_envs
        return _GUESSED_ROWS

    def made_up_experience(self, n_rows: int) -> Experience:
        """So many made-up rows, with random targets."""
        policy = self.learner.policy
        table, rows = made_up_rows(policy.record_layout, n_rows, policy.space_spec.masked)
        advantage, returns, value = np.random.default_rng(0).standard_normal((3, n_rows), np.float32)
        return Experience(table, rows, advantage, returns, value)


def rows_acted_in(rollout: Rollout, player: int) -> tuple[Table, Array]:
    """A player's table, and those of its rows whose actions were surely chosen during this rollout."""
    table = rollout.tables[rollout.players[player].group]
    if not rollout.agent_groups.is_game:
        return table, table.rows()
    rows = table.rows(player)
    return table, rows[rows % table.capacity > table.history]  # a first row may have been open at the last cut


def _unseen(new: NewRows, rows: Array) -> Array:
    """Those of `rows` that no earlier update has had."""
    if new.seen is None:
        return rows
    streams, places = np.divmod(rows, new.table.capacity)
    unseen: Array = rows[places >= new.seen[streams]]
    return unseen


def _state_values(policy: ValuingPolicy, batch: PolicyBatch) -> list[Tensor]:
    return [policy.state_values(batch)]
