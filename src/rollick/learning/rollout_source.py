"""The on-policy source: it works out a rollout's advantages, trains on epochs of its rows, and then drops it."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollick.errors import ConfigError
from rollick.experience.made_up import made_up_rows
from rollick.experience.pieces import traces
from rollick.experience.returns import advantages
from rollick.experience.rollout import Rollout, breaks
from rollick.experience.table import Table
from rollick.experience.views import history_for
from rollick.learning.epochs import Epochs, Experience, Shuffler
from rollick.learning.learner import Learner
from rollick.learning.minibatches import Minibatches
from rollick.learning.settings import OnPolicySettings
from rollick.learning.sizes import require_room_for_minibatch
from rollick.learning.source import Source
from rollick.learning.steps import Phase
from rollick.learning.updates import NewRows, Stepwise, Update
from rollick.machine import require_memory
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.batches import PolicyBatch
from rollick.sampling.actors import Actor
from rollick.sampling.bounds import Bound, Steps
from rollick.sampling.policy_actor import PolicyActor
from rollick.spaces.tree import Array

_ROWS_AT_ONCE = 1024
_GUESSED_ROWS = 64  # of a rollout whose bound isn't a number of steps


class Passes(NamedTuple):
    """How an update goes through a rollout: so many epochs, in minibatches of so many rows."""

    n_epochs: int
    batch_size: int


class RolloutSource(Source):
    """Trains on each rollout once it is collected, with targets by generalised advantage estimation.

    The training loop calls `update`. It is a generator only so that Lightning can pause it before each minibatch.

    Args:
        passes: Takes the number of rows in a rollout, and says how to go through them.
        logged_settings: Settings whose present values are among an update's metrics, unless they are None.
    """

    def __init__(
        self,
        learner: Learner[ActorCritic],
        passes: Callable[[int], Passes],
        logged_settings: Sequence[str] = (),
    ) -> None:
        self.learner = learner
        self.settings = learner.settings_as(OnPolicySettings)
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
        is_lagging = new.seen is not None
        unseen_rows = _unseen(new, rows)  # statistics take in each row once, however often it is trained on

        with learner.ranks.sharing(learner.rewards):
            learner.rewards.absorb(table, unseen_rows, self.settings.gamma)
        acting_log_prob = table["log_prob"][rows]
        data = self.with_targets(table, rows, is_lagging)
        metrics = yield from self.train(data)
        self.update_observation_statistics(table, unseen_rows)

        if is_lagging:
            table["log_prob"][rows] = acting_log_prob  # a callback may hold the rollout
            metrics["policy_lag"] = learner.policy.version - table["policy_version"][rows].mean()
            metrics["trace_length"] = len(rows) / np.count_nonzero(breaks(rows, table["t"]))
        learner.policy.action_head.count_update()
        metrics |= self._summary(data)
        gradient_steps = learner.progress.num_updates - steps_before
        return Update(gradient_steps, {f"train/{name}": float(value) for name, value in metrics.items()})

    def with_targets(self, table: Table, rows: Array, is_lagging: bool = False) -> Experience:
        """The rows with their advantages and returns. If they are lagging, an older policy may have acted in them."""
        gamma = self.settings.gamma
        gae_lambda = self.settings.gae_lambda
        reward = self.learner.rewards.apply(table["reward"][rows])
        terminated = table["terminated"][rows]
        ends = breaks(rows, table["t"]) | table["truncated"][rows]
        if is_lagging:
            value, log_prob = self.reassess(table, rows)
            next_value = self._next_values(table, rows, value, ends & ~terminated)
            log_ratio = log_prob - table["log_prob"][rows]
            advantage, returns = traces(reward, value, next_value, terminated, ends, log_ratio, gamma, gae_lambda)
            # The objective's ratio is against the present policy, or the lag would use up the trust region and every
            # update would move less. The weight corrects for the older policy that acted.
            advantage *= np.exp(np.minimum(log_ratio, 0))
            table["log_prob"][rows] = log_prob
        else:
            value = self._values(table, rows)
            next_value = self._next_values(table, rows, value, ends & ~terminated)
            advantage = advantages(reward, value, next_value, terminated, ends, gamma, gae_lambda)
            returns = advantage + value
        with np.errstate(over="ignore"):  # an infinite target stops the update with an error of ours
            return Experience(table, rows, advantage.astype(np.float32), returns.astype(np.float32), value)

    def train(self, data: Experience) -> Stepwise[dict[str, float]]:
        """Take the update's gradient steps, and return the means of what they recorded."""
        yield from self.run_epochs(self.training, data)
        return self.learner.engine.tallies.take_means()

    def run_epochs(self, phase: Phase, data: Experience, shuffler: Shuffler = None) -> Stepwise[None]:
        """Take a step of `phase` on each minibatch of each epoch, up to one that stops."""
        n_epochs, batch_size = self.passes(len(data.rows))
        if shuffler is None and batch_size < len(data.rows):
            shuffler = self.epochs.shuffler()
        for minibatches in self.epochs.several(data, n_epochs, batch_size, shuffler):
            n_completed = yield from self.learner.engine.run(self.learner, phase, minibatches)
            if n_completed < minibatches.n_steps:
                return

    def update_observation_statistics(self, table: Table, rows: Array) -> None:
        """Merge rows into the policy's normaliser. That follows the gradient steps, so that their first ratio is 1."""
        inputs = self.learner.policy.inputs
        with self.learner.ranks.sharing(inputs):
            inputs.absorb(table, rows)

    def reassess(self, table: Table, rows: Array) -> tuple[Array, Array]:
        """The present network's value of each row, and its log-probability of the row's action."""
        policy = self.learner.policy.eval()
        zeros = np.zeros(len(rows), np.float32)
        data = Experience(table, rows, advantage=zeros, returns=zeros, value=zeros)
        results = []
        with torch.no_grad():
            for batch in self.epochs.batches(data, _ROWS_AT_ONCE, shuffler=None):
                distribution, value = policy(batch)
                results.append(torch.stack([value.float(), distribution.log_prob(batch.actions)]))
        values, log_probs = torch.cat(results, dim=1).cpu().numpy()
        return values, log_probs

    def _values(self, table: Table, rows: Array) -> Array:
        """Each row's value. The actor stored it, unless the critic sees more than acting has."""
        policy = self.learner.policy
        if "value" in policy.action_head.columns:
            return table["value"][rows]
        return policy.runner.each_row(_state_values, table, rows)[0]

    def _next_values(self, table: Table, rows: Array, value: Array, is_last: Array) -> Array:
        """The value of the state after each row. The actor stored it, except after a row that `is_last` of its run."""
        next_value = np.concatenate([value[1:], value[:1]])
        last_rows = rows[is_last]
        if len(last_rows):
            next_value[is_last] = self.learner.policy.runner.each_row(_state_values, table, last_rows, ahead=1)[0]
        return next_value

    def _summary(self, data: Experience) -> dict[str, float]:
        """The metrics of an update that its steps don't record."""
        learner = self.learner
        policy = learner.policy
        metrics = {"n_updates": learner.progress.num_updates, "explained_variance": _explained_variance(data)}
        for name in self._logged_settings:
            if getattr(self.settings, name) is not None:
                metrics[name] = learner.now(name)
        if policy.space_spec.action.n_reals:
            log_std = policy.log_std if policy.sde is None else policy.sde.log_std
            metrics["std"] = np.exp(log_std.detach().cpu().numpy()).mean()
        return metrics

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

    # Rollouts that the user collected.

    def check_rollout(self, rollout: Rollout, player: int) -> None:
        name = self.learner.name
        version = self.learner.policy.version
        table = rollout.tables[rollout.players[player].group]
        if rollout.agent_groups.is_game:
            rows = table.rows(player)
            rows = rows[rows % table.capacity > table.history]  # a first row may have been open at the last cut
        else:
            rows = table.rows()
        if not self._drew_own_actions(rollout.players[player].actor, table, rows):
            raise ConfigError(f"{name} learns only from its own actions. Collect with model.policy.")
        versions = set(table["policy_version"][rows].tolist())
        if versions - {version}:
            raise ConfigError(
                f"The rollout is of policy version {min(versions)}, and the model is at {version}. "
                f"{name} learns only from its present policy, so collect anew after every update."
            )

    def _drew_own_actions(self, actor: Actor, table: Table, rows: Array) -> bool:
        """Whether `actor` drew the rows' actions from this model's policy, or from a copy of it."""
        head = self.learner.policy.action_head
        if not isinstance(actor, PolicyActor) or actor.greedy:
            return False
        if actor.action_head is head:
            return True
        if actor.columns != head.columns or table.history < history_for(head.views.values()) or not len(rows):
            return False
        value, log_prob = self.reassess(table, rows)
        values_agree = np.allclose(value, self._values(table, rows), rtol=0.01, atol=0.01)
        return values_agree and np.allclose(log_prob, table["log_prob"][rows], rtol=0.01, atol=0.01)


def _unseen(new: NewRows, rows: Array) -> Array:
    """Those of `rows` that no earlier update has had."""
    if new.seen is None:
        return rows
    streams, places = np.divmod(rows, new.table.capacity)
    unseen: Array = rows[places >= new.seen[streams]]
    return unseen


def _state_values(policy: ActorCritic, batch: PolicyBatch) -> list[Tensor]:
    return [policy.state_values(batch)]


def _explained_variance(data: Experience) -> float:
    variance = _variance(data.returns)
    if not variance:
        return np.nan
    return 1 - _variance(data.returns - data.value) / variance


def _variance(values: Array) -> float:
    """`np.var` would take as long as one of A2C's gradient steps."""
    centred = values - values.sum(dtype=np.float64) / len(values)
    return float((centred * centred).sum()) / len(values)
