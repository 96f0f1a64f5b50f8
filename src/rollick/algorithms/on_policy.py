"""What PPO, A2C and TRPO share: advantages from a rollout, and minibatches of it."""

import dataclasses
import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.layout import Layout
from rollick.experience.pieces import traces
from rollick.experience.returns import advantages
from rollick.experience.rollout import Rollout, breaks, chunk_lengths
from rollick.experience.table import Table
from rollick.experience.views import history_for
from rollick.kernels import acting, dense
from rollick.kernels.memory import aligned
from rollick.kernels.policy_gradient import Towers
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.distributions import stored_actions
from rollick.networks.inputs import Tensors
from rollick.sampling.bounds import Bound, Steps, check_bound
from rollick.sampling.sampler import check_placement
from rollick.seeding import Purpose, generator
from rollick.settings import setting
from rollick.spaces.tree import Array
from rollick.training.agent import Agent, Share
from rollick.training.callbacks import Stepwise, Update
from rollick.training.settings import AgentSettings
from rollick.training.team import ALONE

_ROWS_AT_ONCE = 1024
_steps = functools.lru_cache(16)(Steps)  # the sampler knows a bound that it has just met by its identity


@dataclasses.dataclass(kw_only=True)
class OnPolicySettings(AgentSettings):
    refused: ClassVar[Mapping[str, str]] = {
        **AgentSettings.refused,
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


class Experience(NamedTuple):
    """The rows that an update trains on, stream by stream, with their targets."""

    table: Table
    rows: Array
    advantage: Array
    returns: Array
    value: Array


class Minibatch(NamedTuple):
    batch: Tensors
    choices: Tensor
    draws: Tensor
    log_prob: Tensor  # as the actor computed it, like `value`
    value: Tensor
    advantage: Tensor
    returns: Tensor


def standardised(advantage: Tensor) -> Tensor:
    return (advantage - advantage.mean()) / (advantage.std() + 1e-8) if len(advantage) > 1 else advantage


class OnPolicy(Agent):
    _policy_class = ActorCritic
    _team = ALONE
    _actor_is_held = False  # the present update must leave the policy's actions as they are

    @abstractmethod
    def _train(self, data: Experience) -> Stepwise[dict[str, float]]:
        """Take the gradient steps, and return their metrics."""

    def _check_settings(self, has_memory: bool) -> None:
        if not has_memory:
            self._settings.require_defaults(["max_seq_len"], "a policy with memory, such as 'MlpLstmPolicy'")

    def _bound(self) -> Bound:
        return _steps(self._settings.n_steps) if self._settings.bound is None else self._settings.bound

    def _check_rollout(self, rollout: Rollout, player: int) -> None:
        (actor, group, _), needed, is_game = rollout._players[player], self.policy._conduct, rollout._cast.is_game
        table = rollout._tables[group]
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
            raise ConfigError(f"{self._algorithm} learns only from its own actions. Collect with model.policy.")
        versions = set(table["policy_version"][rows].tolist())
        if versions - {self.policy.version}:
            raise ConfigError(
                f"The rollout is of policy version {min(versions)}, and the model is at {self.policy.version}. "
                f"{self._algorithm} learns only from its present policy, so collect anew after every update."
            )

    def _update(self, table: Table, share: Share) -> Stepwise[Update]:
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
        self.policy._conduct.count_update()
        variance = data.returns.var()
        metrics |= {"explained_variance": 1 - (data.returns - data.value).var() / variance if variance else np.nan}
        metrics |= {"learning_rate": self._now("learning_rate"), "n_updates": self.num_updates}
        if self.policy._spec.action.n_reals:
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
        next_value, unseen = np.roll(value, -1), ends & ~terminated
        next_value[unseen] = self._next_values(table, rows[unseen])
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
            for part in self._minibatches(Experience(table, rows, blank, blank, blank), _ROWS_AT_ONCE, None):
                distribution, value = self.policy(part.batch)
                results.append(torch.stack([value.float(), distribution.log_prob(part.choices, part.draws)]))
        value, log_prob = torch.cat(results, dim=1).cpu().numpy()
        return value, log_prob

    def _next_values(self, table: Table, rows: Array) -> Array:
        policy, out = self.policy, np.empty((len(rows), 1), np.float32)
        if policy._flat is not None:
            critic, encoding = self._towers_for(table.layout).critic, policy._encoding(table.layout)
            acting.evaluate(table.records, table.finals, rows, 1, encoding, policy._flat.weights, critic, out)
            return out[:, 0]
        read = policy.eval()._reader(table)
        with torch.no_grad():
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                block = slice(first, first + _ROWS_AT_ONCE)
                out[block, 0] = policy._values(read(rows[block], ahead=1)).float().cpu().numpy()
        return out[:, 0]

    def _set_up(self) -> None:
        self._add_optimiser("policy", self.policy.parameters())
        self._towers: tuple[Layout, int, Towers] | None = None

    def _towers_for(self, layout: Layout, opens: Array | None = None) -> Towers:
        """The fused engine's networks, with room for a block of rows. It holds any whole chunk that `opens` marks."""
        rows = dense.BLOCK if self._towers is None else self._towers[1]
        if opens is not None:  # the room decides the order of summation, so it must follow from the rows alone
            longest = int(np.diff(np.flatnonzero(opens), append=len(opens)).max())
            rows = max(2 * dense.BLOCK, 1 << (longest - 1).bit_length())
        if self._towers is None or self._towers[:2] != (layout, rows):
            weights, actor, critic, *places = self.policy._network(self.policy._flat)
            towers = actor.tower(layout, rows), critic.tower(layout, rows)
            self._towers = layout, rows, Towers(weights, *towers, places[0], places[1], aligned(weights.shape[1]))
        return self._towers[2]

    def _shuffler(self) -> np.random.Generator:
        return generator(self._settings.seed, Purpose.MINIBATCHES, self.policy.version)

    def _count_minibatches(self, data: Experience, size: int) -> int:
        """Those of an epoch. Learners that train in step all take as many as the one with the most rows."""
        return int(self._team.gather(-(-len(data.rows) // size)).max())

    def _epoch(
        self, data: Experience, size: int, shuffler: np.random.Generator | None, count: int
    ) -> Iterator[Minibatch]:
        """`count` minibatches. A learner with too few rows for that goes round again."""
        passes = (self._minibatches(data, size, shuffler) for _ in range(count))
        return itertools.islice(itertools.chain.from_iterable(passes), count)

    def _order(self, data: Experience, size: int, shuffler: np.random.Generator | None) -> tuple[Array, Array | None]:
        """An epoch's order of the rows. A recurrent policy gets whole chunks in random order, cut where a minibatch is
        full, and the second array marks the row that opens each."""
        n = len(data.rows)
        if not self.policy._is_recurrent:
            return np.arange(n) if shuffler is None else shuffler.permutation(n), None
        lengths = chunk_lengths(data.rows, data.table["t"], self._settings.max_seq_len)
        chunks = np.arange(len(lengths)) if shuffler is None else shuffler.permutation(len(lengths))
        starts, lengths = (np.cumsum(lengths) - lengths)[chunks], lengths[chunks]
        within = np.arange(n) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        return np.repeat(starts, lengths) + within, (within == 0) | (np.arange(n) % size == 0)

    def _minibatches(self, data: Experience, size: int, shuffler: np.random.Generator | None) -> Iterator[Minibatch]:
        """One epoch."""
        table, n, policy = data.table, len(data.rows), self.policy
        order, opens = self._order(data, size, shuffler)
        read = policy._reader(table, training=True)
        choices, draws = stored_actions(policy._spec.action, table, data.rows)
        draws = table["draw"][data.rows] if "draw" in policy._conduct.columns else draws
        stored = (choices, draws, table["log_prob"][data.rows], data.value, data.advantage, data.returns)
        columns = [torch.from_numpy(column[order]).to(policy.device) for column in stored]
        for first in range(0, n, size):
            span = slice(first, min(first + size, n))
            runs = None if opens is None else np.diff(np.flatnonzero(opens[span]), append=span.stop - first)
            yield Minibatch(read(data.rows[order[span]], lengths=runs), *(column[span] for column in columns))
