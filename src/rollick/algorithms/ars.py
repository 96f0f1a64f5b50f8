"""Augmented random search (Mania et al., 2018): try weights on both sides of the present, and move to the better."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.algorithm import Algorithm
from rollick.engines.optimisers import OptimiserSpec
from rollick.errors import ConfigError
from rollick.experience.made_up import made_up_rows
from rollick.experience.rollout import Rollout
from rollick.experience.table import Table
from rollick.learning.candidates import CandidateTrials
from rollick.learning.learner import Learner
from rollick.learning.minibatches import ListedMinibatches, Minibatches
from rollick.learning.schedules import Schedule
from rollick.learning.settings import ModelSettings
from rollick.learning.source import Source
from rollick.learning.steps import Phase
from rollick.learning.updates import NewRows, Stepwise, Update
from rollick.machine import require_memory
from rollick.networks.batches import ROWS, PolicyBatch, Rows
from rollick.networks.policy import Policy
from rollick.networks.search_policy import SearchPolicy
from rollick.sampling.bounds import Bound
from rollick.seeding import Purpose, derive, generator
from rollick.settings import setting
from rollick.spaces.tree import Array


@dataclasses.dataclass(kw_only=True)
class ARSSettings(ModelSettings):
    """The settings of `ARS`."""

    refused: ClassVar[Mapping[str, str]] = {
        **ModelSettings.refused,
        **dict.fromkeys(("n_steps", "bound"), "a rollout is n_eval_episodes whole episodes of each candidate"),
    }

    learning_rate: Schedule = ModelSettings.with_default("learning_rate", 0.02)
    gamma: float = ModelSettings.with_default("gamma", 1.0)
    n_delta: int = setting(
        8,
        checks.whole(),
        "How many random directions an update tries. Each gives two candidates, plus and minus.",
        live=True,
    )
    n_top: int | None = setting(
        None,
        checks.optional(checks.whole()),
        "How many of the best directions an update uses. With None, it uses all.",
        live=True,
    )
    delta_std: Schedule = setting(
        0.05,
        checks.scheduled(checks.positive),
        "The standard deviation of the noise on a candidate's weights. It may be a schedule.",
        live=True,
    )
    zero_policy: bool = setting(True, checks.flag, "Start with all weights at zero.")
    alive_bonus_offset: float = setting(
        0.0, checks.real(-math.inf), "What is added to each reward, to cancel a bonus for staying alive.", live=True
    )
    n_eval_episodes: int = setting(1, checks.whole(), "The episodes that each candidate plays.", live=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_top is not None and self.n_top > self.n_delta:
            raise ConfigError(f"n_top={self.n_top} is more than the n_delta={self.n_delta} directions. Lower n_top.")
        if self.normalize == "reward":
            raise ConfigError("ARS always divides returns by their deviation. Leave out normalize='reward'.")
        if self.pool_size:
            raise ConfigError(
                "ARS compares candidates' returns, which other opponents would blur. Leave out pool_size."
            )

    def normalizes(self, what: str) -> bool:
        return what == "obs" and super().normalizes(what)  # the loss scales the returns


class DirectionBatch(PolicyBatch):
    """What the loss of ARS is given. Its B rows are the `n_top` directions whose better candidate did best."""

    def __init__(self, rows: Rows, policy: Policy) -> None:
        super().__init__(rows, readers={})

    @functools.cached_property
    def directions(self) -> Tensor:
        """`[B, weights]`: standard normal numbers. The candidates were `delta_std` times these from the weights."""
        return self.rows.column("direction")

    @functools.cached_property
    def plus_returns(self) -> Tensor:
        """`[B]`: the return of the candidate along each direction, added up over its episodes."""
        return self.rows.column("plus")

    @functools.cached_property
    def minus_returns(self) -> Tensor:
        """`[B]`: that of the candidate against each direction."""
        return self.rows.column("minus")


class ARS(Algorithm[SearchPolicy], ARSSettings):
    """Augmented random search, with sb3-contrib's settings and defaults. It needs only the returns of whole episodes.

    The policy is "MlpPolicy" or "LinearPolicy". With `n_envs` above 1, the environments play different candidates.
    """

    name_in_files = "ARS"
    policy_base = SearchPolicy

    def default_optimiser(self, asked: type[torch.optim.Optimizer] | None) -> OptimiserSpec:
        return OptimiserSpec(torch.optim.SGD, {})

    def make_source(self, learner: Learner[SearchPolicy]) -> Source:
        return _DirectionSource(learner)

    def loss(self, batch: DirectionBatch) -> Tensor:
        """A linear function of the weights, down which one step of SGD is the update of ARS (the paper's algorithm 2):

        weights += learning_rate * sum((plus_return - minus_return) * direction) / (n_top * deviation of the returns)
        """
        return_std = torch.cat([batch.plus_returns, batch.minus_returns]).std()
        scale = 1 / (len(batch.directions) * return_std + 1e-6)
        self.record("return_std", return_std)
        self.record("step_size", self.now("learning_rate") * scale)
        with torch.autocast(batch.device.type, enabled=False):  # returns need more digits than mixed precision has
            ascent = scale * ((batch.plus_returns - batch.minus_returns) @ batch.directions)
        weights = torch.cat([parameter.reshape(-1) for parameter in self.policy.searched_parameters()])
        return -(ascent * weights).sum()

    @contextlib.contextmanager
    def around_run(self) -> Iterator[None]:
        source = self.parts.source
        assert isinstance(source, _DirectionSource)
        with super().around_run(), contextlib.ExitStack() as stack:
            stack.callback(source.trials.end)  # an error or a callback may end the run while candidates play
            yield


class _DirectionSource(Source):
    """Draws directions, has the candidates along and against each play, and makes one minibatch of the best.

    Attributes:
        trials: The hook that is the bound of every rollout.
    """

    def __init__(self, learner: Learner[SearchPolicy]) -> None:
        self.learner = learner
        self.settings = learner.settings_as(ARSSettings)
        self.trials = CandidateTrials(learner.policy, self._draw_candidates)
        self._training = Phase(lambda batch: learner.model.train_step(batch), set_mode=lambda: learner.policy.train())
        self._n_weights = learner.policy.offsets.shape[1]
        self._directions = np.zeros((0, self._n_weights), np.float32)  # of the latest rollout
        self._delta_std = 0.0

    def check_sizes(self, n_envs: int) -> None:
        n_candidates = 2 * self.settings.n_delta
        nbytes = 4 * self._n_weights * (2 * n_candidates + 2 * n_envs)
        require_memory(nbytes, f"The weights of {n_candidates:,} candidates", "Lower n_delta or net_arch")

    def bound(self) -> Bound:
        return self.trials

    def _draw_candidates(self) -> tuple[Array, int]:
        """The offsets of this update's candidates, first along each direction and then against, and their episodes."""
        learner = self.learner
        random = generator(learner.seed, Purpose.MINIBATCHES, learner.policy.version, learner.ranks.rank)
        self._directions = random.standard_normal((self.settings.n_delta, self._n_weights), np.float32)
        parameters = list(learner.policy.searched_parameters())
        is_trained = [parameter.requires_grad for parameter in parameters]
        self._directions *= np.repeat(is_trained, [parameter.numel() for parameter in parameters])
        self._delta_std = learner.now("delta_std")
        offsets = self._delta_std * self._directions
        return np.concatenate([offsets, -offsets]), self.settings.n_eval_episodes

    def update(self, new: NewRows) -> Stepwise[Update]:
        learner = self.learner
        table = new.table
        rows = table.rows(new.player)
        learner.ranks.count_all(new)
        if not learner.ranks.gather(len(rows)).all():
            return Update(0, {})

        plus, minus = self._returns(table).reshape(2, -1)
        best = np.argsort(-np.maximum(plus, minus), kind="stable")[: self.settings.n_top]
        minibatch = self._minibatch(table, rows, self._directions[best], plus[best], minus[best])
        gradient_steps = yield from learner.engine.run(learner, self._training, minibatch)
        with learner.ranks.sharing(learner.policy.inputs):
            learner.policy.inputs.absorb(table, rows)
        learner.policy.action_head.count_update()

        metrics = learner.engine.tallies.take_means(prefix="train/")
        metrics["train/iterations"] = learner.progress.num_updates
        metrics["train/delta_std"] = self._delta_std
        metrics["train/learning_rate"] = learner.now("learning_rate")
        if "train/return_std" in metrics:
            metrics["rollout/return_std"] = metrics.pop("train/return_std")  # where sb3-contrib has it
        return Update(gradient_steps, metrics)

    def _returns(self, table: Table) -> Array:
        """Each candidate's return, added up over its episodes and its agents."""
        returns = np.zeros(2 * len(self._directions))
        for candidate, rows in self.trials.episodes(table):
            rewards = table["reward"][rows] + self.settings.alive_bonus_offset
            returns[candidate] += (rewards * self.settings.gamma ** np.arange(len(rows))).sum()
        return returns

    def _minibatch(self, table: Table, rows: Array, directions: Array, plus: Array, minus: Array) -> ListedMinibatches:
        """The directions as one minibatch. The fused engine checks the policy on the `rows` that come with it."""
        size = len(directions)
        with np.errstate(over="ignore"):  # an infinite return stops the update with an error of ours
            columns = {"direction": directions, "plus": plus.astype(np.float32), "minus": minus.astype(np.float32)}
        columns[ROWS] = np.resize(rows, size)
        key = derive(self.learner.seed, Purpose.MODULES) ^ self.learner.ranks.rank
        return ListedMinibatches(table, columns, np.arange(size), size, key, DirectionBatch)

    def rehearsals(self, n_envs: int) -> Iterator[tuple[Phase, Minibatches]]:
        policy = self.learner.policy
        size = self.settings.n_top or self.settings.n_delta
        table, rows = made_up_rows(policy.record_layout, size, policy.space_spec.masked)
        random = np.random.default_rng(0)
        directions = random.standard_normal((size, self._n_weights), np.float32)
        plus, minus = random.standard_normal((2, size))
        yield self._training, self._minibatch(table, rows, directions, plus, minus)

    def check_rollout(self, rollout: Rollout, player: int) -> None:
        raise ConfigError("ARS learns from the episodes of candidates that it draws itself. Call learn, not update.")
