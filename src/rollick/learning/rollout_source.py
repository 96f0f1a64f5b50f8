"""The source of actor-critic algorithms: it works out a rollout's advantages, trains on its rows, and then drops it."""

import numpy as np
import torch

from rollick.errors import ConfigError
from rollick.experience.pieces import traces
from rollick.experience.returns import advantages
from rollick.experience.rollout import Rollout, breaks
from rollick.experience.table import Table
from rollick.experience.views import history_for
from rollick.learning.epoch_source import EpochSource, Passes, rows_acted_in
from rollick.learning.epochs import Experience
from rollick.learning.settings import OnPolicySettings
from rollick.learning.updates import NewRows, Stepwise
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.devices import deterministic
from rollick.sampling.actors import Actor
from rollick.sampling.policy_actor import PolicyActor
from rollick.spaces.tree import Array

__all__ = ["Passes", "RolloutSource"]

_ROWS_AT_ONCE = 1024


class RolloutSource(EpochSource[ActorCritic]):
    """Trains an actor-critic on each rollout once it is collected, with targets by generalised advantage estimation."""

    settings: OnPolicySettings

    def learn_rows(self, new: NewRows, rows: Array) -> Stepwise[dict[str, float]]:
        policy = self.learner.policy
        table = new.table
        is_lagging = new.seen is not None
        acting_log_prob = table["log_prob"][rows]
        data = self.with_targets(table, rows, is_lagging)
        metrics = yield from self.train(data)

        if is_lagging:
            table["log_prob"][rows] = acting_log_prob  # a callback may hold the rollout
            metrics["policy_lag"] = policy.version - table["policy_version"][rows].mean()
            metrics["trace_length"] = len(rows) / np.count_nonzero(breaks(rows, table["t"]))
        metrics["explained_variance"] = _explained_variance(data)
        if policy.space_spec.action.n_reals:
            log_std = policy.log_std if policy.sde is None else policy.sde.log_std
            metrics["std"] = np.exp(self.learner.engine.read(log_std)).mean()
        return metrics

    def with_targets(self, table: Table, rows: Array, is_lagging: bool = False) -> Experience:
        """The rows with their advantages and returns. If they are lagging, an older policy may have acted in them."""
        gamma = self.settings.gamma
        gae_lambda = self.settings.gae_lambda
        reward = self.learner.rewards.apply(table["reward"][rows])
        terminated = table["terminated"][rows]
        ends = breaks(rows, table["t"]) | table["truncated"][rows]
        if is_lagging:
            value, log_prob = self.reassess(table, rows)
            next_value = self.next_values(table, rows, value, ends & ~terminated)
            log_ratio = log_prob - table["log_prob"][rows]
            advantage, returns = traces(reward, value, next_value, terminated, ends, log_ratio, gamma, gae_lambda)
            # The objective's ratio is against the present policy, or the lag would use up the trust region and every
            # update would move less. The weight corrects for the older policy that acted.
            advantage *= np.exp(np.minimum(log_ratio, 0))
            table["log_prob"][rows] = log_prob
        else:
            value = self.values(table, rows)
            next_value = self.next_values(table, rows, value, ends & ~terminated)
            advantage = advantages(reward, value, next_value, terminated, ends, gamma, gae_lambda)
            returns = advantage + value
        with np.errstate(over="ignore"):  # an infinite target stops the update with an error of ours
            return Experience(table, rows, advantage.astype(np.float32), returns.astype(np.float32), value)

    def reassess(self, table: Table, rows: Array) -> tuple[Array, Array]:
        """The present network's value of each row, and its log-probability of the row's action."""
        policy = self.learner.policy.eval()
        zeros = np.zeros(len(rows), np.float32)
        data = Experience(table, rows, advantage=zeros, returns=zeros, value=zeros)
        results = []
        with torch.no_grad(), deterministic(policy.device):
            for batch in self.epochs.batches(data, _ROWS_AT_ONCE, shuffler=None):
                distribution, value = policy(batch)
                results.append(torch.stack([value.float(), distribution.log_prob(batch.actions)]))
        values, log_probs = torch.cat(results, dim=1).cpu().numpy()
        return values, log_probs

    # Rollouts that the user collected.

    def check_rollout(self, rollout: Rollout, player: int) -> None:
        if not self._drew_own_actions(rollout.players[player].actor, *rows_acted_in(rollout, player)):
            raise ConfigError(f"{self.learner.name} learns only from its own actions. Collect with model.policy.")
        super().check_rollout(rollout, player)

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
        values_agree = np.allclose(value, self.values(table, rows), rtol=0.01, atol=0.01)
        return values_agree and np.allclose(log_prob, table["log_prob"][rows], rtol=0.01, atol=0.01)


def _explained_variance(data: Experience) -> float:
    variance = _variance(data.returns)
    if not variance:
        return np.nan
    return 1 - _variance(data.returns - data.value) / variance


def _variance(values: Array) -> float:
    """`np.var` would take as long as one of A2C's gradient steps."""
    centred = values - values.sum(dtype=np.float64) / len(values)
    return float((centred * centred).sum()) / len(values)
