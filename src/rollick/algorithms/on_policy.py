"""The on-policy source: advantages from a rollout, and epochs of minibatches of it."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.algorithm import Algorithm, in_training
from rollick.engines.fused.rehearsal import made_up_rows
from rollick.engines.optimisers import OptimiserSpec
from rollick.errors import ConfigError
from rollick.experience.pieces import traces
from rollick.experience.returns import advantages
from rollick.experience.rollout import Rollout, breaks, chunk_lengths
from rollick.experience.table import Table
from rollick.experience.views import history_for
from rollick.learning.batches import RolloutBatch
from rollick.learning.minibatches import ListedMinibatches, Minibatches
from rollick.learning.settings import ModelSettings
from rollick.learning.steps import Phase
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.batches import ROWS, PolicyBatch, Rows
from rollick.networks.distributions import Distribution
from rollick.sampling.bounds import Bound, Steps, check_bound
from rollick.sampling.sampler import check_placement
from rollick.seeding import Purpose, derive, generator
from rollick.settings import setting
from rollick.spaces.tree import Array
from rollick.training.callbacks import Stepwise, Update
from rollick.training.model import NewRows

_ROWS_AT_ONCE = 1024
_steps = functools.lru_cache(16)(Steps)  # the sampler knows a bound that it has just met by its identity
_step_key = functools.lru_cache(16)(lambda seed, rank: derive(seed, Purpose.MODULES) ^ rank)


@dataclasses.dataclass(kw_only=True)
class OnPolicySettings(ModelSettings):
    refused: ClassVar[Mapping[str, str]] = {
        **ModelSettings.refused,
        **dict.fromkeys(("rollout_buffer_class", "rollout_buffer_kwargs"), "workers write straight into the rollout"),
    }

    n_steps: int = setting(
        2048, checks.whole(), "Steps of each environment in a rollout. PPO with memory: 128.", live=True
    )
    bound: Any = setting(None, checks.optional(check_bound), "Any bound or hook, in place of n_steps.", live=True)
    gae_lambda: float = setting(0.95, checks.share, "The decay of the advantages' trace.", live=True)
    normalize_advantage: bool = setting(True, checks.flag, "Standardise advantages in each minibatch.", live=True)
    use_sde: bool = setting(False, checks.flag, "Explore with state-dependent noise (gSDE).")
    sde_sample_freq: int = setting(-1, checks.period, "Steps between draws of that noise; -1 for once a rollout.")
    max_seq_len: int = setting(32, checks.whole(), "The most steps that an LSTM or GRU is unrolled for.", live=True)
    max_staleness: int = setting(0, checks.whole(0), "Above 0, collect while learning, up to this many updates behind.")
    max_reuse: int = setting(1, checks.whole(), "Then, the most updates that one piece of experience is used in.")
    inference_deadline: float = setting(0.002, checks.real(), "Then, the seconds that a central batch waits to fill.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_placement(self.backend, {"max_staleness": self.max_staleness}, {})
        if self.max_staleness:
            self.require_defaults(["bound"], "max_staleness=0")
        else:
            self.require_defaults(["max_reuse", "inference_deadline"], "max_staleness above 0")
        if self.bound is not None:
            self.require_defaults(["n_steps"], "bound=None")
        if not self.use_sde:
            self.require_defaults(["sde_sample_freq"], "use_sde=True")

    def for_sampler(self) -> dict[str, Any]:
        return super().for_sampler() | ({"backend": "process"} if self.max_staleness and self.backend == "auto" else {})


@dataclasses.dataclass(kw_only=True)
class EpochSettings(OnPolicySettings):
    """Those that a user's own algorithm starts with."""

    batch_size: int = setting(64, checks.whole(), "The rows in a minibatch.", live=True)
    n_epochs: int = setting(10, checks.whole(), "The passes over each rollout.", live=True)
    max_grad_norm: float = setting(0.5, checks.limit, "The gradient is clipped to this norm.", live=True)


class Experience(NamedTuple):
    """The rows that an update trains on, stream by stream, with their targets."""

    table: Table
    rows: Array
    advantage: Array
    returns: Array
    value: Array
    further: Mapping[str, Array] = {}
    """Other float32 arrays with an entry for each row, which a loss may read as columns."""


def standardised(advantage: Tensor) -> Tensor:
    return (advantage - advantage.mean()) / (advantage.std() + 1e-8) if len(advantage) > 1 else advantage


def _variance(values: Array) -> float:
    """NumPy's own takes as long as A2C's gradient step."""
    centred = values - values.sum(dtype=np.float64) / len(values)
    return float((centred * centred).sum()) / len(values)


def _train_step(model: Algorithm, batch: RolloutBatch) -> None:
    model.train_step(batch)


def _values(policy: ActorCritic, batch: PolicyBatch) -> list[Tensor]:
    return [policy.state_values(batch)]


TRAINING = Phase(_train_step, in_training)


class OnPolicyAlgorithm(Algorithm):
    """The base of an algorithm that learns from each rollout and then drops it. Define `loss(self, batch)`.

    The policy is an `ActorCritic`, and a batch is a `RolloutBatch`. Each rollout is passed through `n_epochs` times, in
    minibatches of `batch_size` rows, with Adam and `max_grad_norm`. The other settings are those that PPO, A2C and TRPO
    share.
    """

    settings_class: ClassVar[type[OnPolicySettings]] = EpochSettings
    policy_base = ActorCritic
    _actor_is_held = False  # the present update must leave the policy's actions as they are

    def outputs(self, batch: RolloutBatch) -> tuple[Distribution, Tensor]:
        """`self.policy(batch)`, or its last result if that was worked out with the present weights."""
        return batch.recall(self.policy) or self.policy(batch)  # type: ignore[no-any-return]

    def normalized(self, advantages: Tensor) -> Tensor:
        """The advantages with mean 0 and deviation 1 if `normalize_advantage` is on, and else as they are."""
        return standardised(advantages) if self.normalize_advantage else advantages

    def _recipe(self) -> OptimiserSpec:
        return OptimiserSpec(torch.optim.Adam, {"eps": 1e-5})

    def _passes(self, n_rows: int) -> tuple[int, int]:
        """The epochs of an update on that many rows, and the rows in a minibatch."""
        return self._settings.n_epochs, self._settings.batch_size

    def _train(self, data: Experience) -> Stepwise[dict[str, float]]:
        """Take the gradient steps, and return their metrics."""
        yield from self._descend(TRAINING, data, *self._passes(len(data.rows)))
        return self._recorded_means()

    def _descend(
        self, phase: Phase, data: Experience, n_epochs: int, size: int, shuffler: np.random.Generator | None = None
    ) -> Stepwise[None]:
        """Make the epochs, up to a step that stops."""
        if shuffler is None and size < len(data.rows):
            shuffler = self._shuffler()
        for source in self._epochs(data, n_epochs, size, shuffler):
            if (yield from self._take_steps(phase, source)) < source.n_steps:
                return

    def _made_up_experience(self, size: int) -> Experience:
        """As many rows as a minibatch of that size has at most, to trace a step on."""
        table, rows = made_up_rows(self.policy.record_layout, size, self.policy.space_spec.masked)
        return Experience(table, rows, *np.random.default_rng(0).standard_normal((3, size), np.float32))

    def _usual_rows(self) -> int:
        """Those of a rollout, as far as the settings tell."""
        bound = self._bound()
        return int(bound.n * (self.n_envs or 1)) if isinstance(bound, Steps) else 64

    def _rehearsals(self) -> Iterator[tuple[Phase, Minibatches]]:
        size = min(self._usual_rows(), self._passes(self._usual_rows())[1])
        yield TRAINING, next(self._sources(self._made_up_experience(size), size, None))

    def _check_settings(self, has_memory: bool) -> None:
        if not has_memory:
            self._settings.require_defaults(["max_seq_len"], "a policy with memory, such as 'MlpLstmPolicy'")

    def _bound(self) -> Bound:
        return _steps(self._settings.n_steps) if self._settings.bound is None else self._settings.bound

    def _check_rollout(self, rollout: Rollout, player: int) -> None:
        (actor, group, _), needed, is_game = (
            rollout.players[player],
            self.policy.action_head,
            rollout.agent_groups.is_game,
        )
        table = rollout.tables[group]
        rows = table.rows(player if is_game else None)
        if is_game:  # a trajectory's first row may have been open at the last cut
            rows = rows[rows % table.capacity > table.history]
        is_own = getattr(actor, "conduct", None) is needed
        if (
            not is_own
            and actor.columns == needed.columns
            and table.history >= history_for(needed.views.values())
            and len(rows)
        ):
            value, log_prob = self._reassess(table, rows)  # a copy of the policy will do
            pairs = (value, table["value"][rows]), (log_prob, table["log_prob"][rows])
            is_own = all(np.allclose(*pair, rtol=0.01, atol=0.01) for pair in pairs)
        if not is_own or actor.greedy:
            raise ConfigError(f"{self.algorithm_name} learns only from its own actions. Collect with model.policy.")
        versions = set(table["policy_version"][rows].tolist())
        if versions - {self.policy.version}:
            raise ConfigError(
                f"The rollout is of policy version {min(versions)}, and the model is at {self.policy.version}. "
                f"{self.algorithm_name} learns only from its present policy, so collect anew after every update."
            )

    def _update(self, table: Table, share: NewRows) -> Stepwise[Update]:
        rows, before = table.rows(share.player), self.num_updates
        self._team.pool(share)
        if not self._team.gather(len(rows)).all():
            return Update(0, {})
        # Statistics take in each row once, however often it is drawn.
        new = rows if share.seen is None else rows[rows % table.capacity >= share.seen[rows // table.capacity]]
        with self._team.pooling(self._rewards):
            self._rewards.absorb(table, new, self._settings.gamma)
        behaviour = table["log_prob"][rows]
        data = self._with_targets(table, rows, lagging=share.seen is not None)
        metrics = yield from self._train(data)
        if share.seen is not None:
            table["log_prob"][rows] = behaviour  # a callback may hold the rollout
            metrics["policy_lag"] = self.policy.version - table["policy_version"][rows].mean()
            metrics["trace_length"] = len(rows) / np.count_nonzero(breaks(rows, table["t"]))
        if not self._actor_is_held:
            with self._team.pooling(self.policy.inputs):
                self.policy.inputs.absorb(table, new)
        self.policy.action_head.count_update()
        variance = _variance(data.returns)
        metrics |= {"explained_variance": 1 - _variance(data.returns - data.value) / variance if variance else np.nan}
        metrics |= {"learning_rate": self._now("learning_rate"), "n_updates": self.num_updates}
        if self.policy.space_spec.action.n_reals:
            log_std = self.policy.log_std if self.policy.sde is None else self.policy.sde.log_std
            metrics["std"] = np.exp(log_std.detach().cpu().numpy()).mean()
        return Update(self.num_updates - before, {f"train/{name}": float(value) for name, value in metrics.items()})

    def _with_targets(self, table: Table, rows: Array, lagging: bool = False) -> Experience:
        s = self._settings
        reward, value = self._rewards.apply(table["reward"][rows]), table["value"][rows]
        if lagging:
            value, log_prob = self._reassess(table, rows)
        terminated, ends = table["terminated"][rows], breaks(rows, table["t"]) | table["truncated"][rows]
        # The actor stored the value of every state that it acted in. Only those that end a run are left to compute.
        next_value, unseen = np.concatenate([value[1:], value[:1]]), ends & ~terminated
        if len(last := rows[unseen]):
            next_value[unseen] = self.policy.runner.each_row(_values, table, last, ahead=1)[0]
        if lagging:
            log_ratio = log_prob - table["log_prob"][rows]
            advantage, returns = traces(reward, value, next_value, terminated, ends, log_ratio, s.gamma, s.gae_lambda)
            # The objective's ratio is against the present policy, or the lag would use up the trust region and every
            # update would move less. The weight corrects for the older policy that acted.
            advantage *= np.exp(np.minimum(log_ratio, 0))
            table["log_prob"][rows] = log_prob
        else:
            advantage = advantages(reward, value, next_value, terminated, ends, s.gamma, s.gae_lambda)
            returns = advantage + value
        with np.errstate(over="ignore"):  # an infinite target stops the update with an error of ours
            return Experience(table, rows, advantage.astype(np.float32), returns.astype(np.float32), value)

    def _reassess(self, table: Table, rows: Array) -> tuple[Array, Array]:
        """The present network's value of each row, and its log-probability of the row's action."""
        blank, results = np.zeros(len(rows), np.float32), []
        self.policy.eval()
        with torch.no_grad():
            for batch in self._minibatches(Experience(table, rows, blank, blank, blank), _ROWS_AT_ONCE, None):
                distribution, value = self.policy(batch)
                results.append(torch.stack([value.float(), distribution.log_prob(batch.actions)]))
        value, log_prob = torch.cat(results, dim=1).cpu().numpy()
        return value, log_prob

    def _shuffler(self) -> np.random.Generator:
        return generator(self._settings.seed, Purpose.MINIBATCHES, self.policy.version)

    def _epochs(
        self, data: Experience, n_epochs: int, size: int, shuffler: np.random.Generator | None
    ) -> Iterator[ListedMinibatches]:
        """Learners that train in step all take as many minibatches as the one with most rows, by going round again."""
        n, own = len(data.rows), -(-len(data.rows) // size)
        count = int(self._team.gather(own).max())
        if count == own and (n % size == 0 or n < size) and not self.policy.has_recurrent_state:
            orders = [self._order(data, size, shuffler)[0] for _ in range(n_epochs)]
            yield self._listed(data, np.concatenate(orders), min(size, n), None)  # they all go in one call
            return
        for _ in range(n_epochs):
            left = count
            while left:
                for source in self._sources(data, size, shuffler):
                    source.order = source.order[: left * source.size]
                    left -= source.n_steps
                    if source.n_steps:
                        yield source

    def _sources(
        self, data: Experience, size: int, shuffler: np.random.Generator | None
    ) -> Iterator[ListedMinibatches]:
        """One epoch: its full minibatches, and then any smaller one."""
        order, opens = self._order(data, size, shuffler)
        by_entry = None
        if opens is not None:
            by_entry = np.empty(len(order), np.float32)
            by_entry[order] = opens
        full = len(order) - len(order) % size
        for part in (order[:full], order[full:]):
            if len(part):
                yield self._listed(data, part, min(size, len(part)), by_entry)

    def _listed(self, data: Experience, order: Array, size: int, opens: Array | None) -> ListedMinibatches:
        columns = {ROWS: data.rows, "advantage": data.advantage, "returns": data.returns, "value": data.value}
        columns |= data.further
        if opens is not None:
            columns["opens"] = opens
        s, bound = self._settings, self._bound()
        is_regular = isinstance(bound, Steps) and len(data.rows) % bound.n == 0
        varies = not is_regular and size != getattr(s, "batch_size", None)
        return ListedMinibatches(
            data.table, columns, order, size, _step_key(s.seed, self._team.rank), RolloutBatch, varies
        )

    def _order(self, data: Experience, size: int, shuffler: np.random.Generator | None) -> tuple[Array, Array | None]:
        """An epoch's order of the rows. A recurrent policy gets whole chunks in random order, cut where a minibatch is
        full, and the second array marks the row that opens each."""
        n = len(data.rows)
        if not self.policy.has_recurrent_state:
            return np.arange(n) if shuffler is None else shuffler.permutation(n), None
        lengths = chunk_lengths(data.rows, data.table["t"], self._settings.max_seq_len)
        chunks = np.arange(len(lengths)) if shuffler is None else shuffler.permutation(len(lengths))
        starts, lengths = (np.cumsum(lengths) - lengths)[chunks], lengths[chunks]
        within = np.arange(n) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        return np.repeat(starts, lengths) + within, (within == 0) | (np.arange(n) % size == 0)

    def _minibatches(self, data: Experience, size: int, shuffler: np.random.Generator | None) -> Iterator[RolloutBatch]:
        """One epoch, outside any gradient step."""
        for source in self._sources(data, size, shuffler):
            for index in range(source.n_steps):
                yield RolloutBatch(Rows(data.table, source.minibatch(index, 0), self.policy.device), self.policy)
