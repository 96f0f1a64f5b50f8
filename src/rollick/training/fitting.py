"""Fitting a model's networks to logged rows: first the normaliser, then the actions, then the critic."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from rollick.engines.choice import ChosenEngine, ParameterGroup
from rollick.engines.global_state import seeded
from rollick.engines.optimisers import OptimiserSpec
from rollick.errors import ConfigError
from rollick.experience.logged_rows import LoggedRows
from rollick.experience.table import Table
from rollick.kernels.records import CLOSED
from rollick.kernels.returns import COUNT, MEAN, VARIANCE
from rollick.learning.calibration import calibrating, has_running_statistics
from rollick.learning.cloning import Labels
from rollick.learning.critics import acts_by_values, discounted_returns
from rollick.learning.dataset_source import DatasetBatch, DatasetSource
from rollick.learning.output_units import OutputUnits
from rollick.learning.pretraining_steps import GROUP, PretrainingSteps, Scales
from rollick.learning.steps import Phase
from rollick.learning.updates import completed
from rollick.seeding import Purpose, derive, generator
from rollick.spaces.spec import CENTRAL_STATE
from rollick.spaces.tree import Array
from rollick.training.parts import ModelParts

Report = Callable[[int, int, Mapping[str, float]], None]
"""Takes the gradient steps that a stage has taken, those that it will take in all, and its latest metrics."""

_LEAST_EPOCHS = 10
_LEAST_STEPS = 3000
_CLONING_CHECKS = 10
_VALUE_CHECKS = 30  # each renews the returns' bootstrapped part
_CALIBRATION_ROWS = 8192
_RESTART_ROWS = 1024
_HELD_COUNT = 1e12  # statistics of so many rows never move again


class Fitting:
    """Trains a model's policy on a table from `table_of`. The table may be replaced by a longer one between stages.

    Args:
        n_epochs: The passes over the rows in a stage. With None, enough for small and large data alike.
        learning_rate: Adam's first rate in a stage. It falls linearly.

    Attributes:
        source: The present table's minibatches.
        scales: The units of the losses, which the first table decides.
        acting_parameters: The names of the parameters that cloning trains.
    """

    source: DatasetSource
    scales: Scales
    acting_parameters: list[str]

    def __init__(self, parts: ModelParts, n_epochs: int | None, batch_size: int, learning_rate: float) -> None:
        self._parts = parts
        self._policy = parts.learner.policy
        self._n_epochs = n_epochs
        self._batch_size = batch_size
        self._learning_rate = learning_rate
        self._shuffler = generator(parts.learner.seed, Purpose.PRETRAINING, parts.progress.num_updates, 1)
        inputs = self._policy.inputs
        self._earlier_moments = inputs.moments.clone() if inputs.normalized else None
        self._steps: PretrainingSteps | None = None
        self._n_rows_seen = 0

    def take_rows(self, logged: LoggedRows, table: Table, labels: Labels, usable: Array, is_held_out: Array) -> None:
        """Train on this table of the `logged` rows from now on, and fit the normalisers to it.

        Args:
            usable: For each row, whether the policy's views can be read there.
            is_held_out: For each row, whether training leaves it out.
        """
        parts = self._parts
        policy = self._policy
        has_rewards = logged.reward is not None
        self._training_rows = np.flatnonzero(usable & ~is_held_out)
        self._held_out_rows = np.flatnonzero(usable & is_held_out)
        if not len(self._training_rows):
            raise ConfigError("No row is left to train on: each is held out, or lacks the past that the views read.")
        is_recurrent = getattr(policy, "has_recurrent_state", False)
        chunk_length = parts.settings.as_dict()["max_seq_len"] if is_recurrent else None
        key = derive(parts.learner.seed, Purpose.PRETRAINING)
        self.source = DatasetSource(policy, table, labels._asdict(), chunk_length, key)

        with parts.guard.weights:
            self._fit_normaliser(table, np.flatnonzero(usable), has_central_state=CENTRAL_STATE in logged.observed)
            if has_rewards:
                parts.learner.rewards.absorb_logged(table, table.rows()[self._n_rows_seen :], parts.settings.gamma)
            self._n_rows_seen = len(usable)
            if self._steps is None:
                self._prepare(labels, has_rewards)

    def clone(self, report: Report) -> dict[str, float]:
        """Maximise the likelihood of the teacher's actions, and keep the weights with the lowest held-out loss."""
        steps = self._steps
        assert steps is not None
        best_weights = None
        best: dict[str, float] = {}
        for done, total, metrics in self._train(
            steps.cloning, steps.action_units, self._training_rows, _CLONING_CHECKS
        ):
            metrics |= self._held_out_action_metrics()
            if metrics.get("held_out_loss", -math.inf) <= best.get("held_out_loss", math.inf):
                best = metrics
                best_weights = self._policy.copy_of_weights()
            report(done, total, best if done == total else metrics)
        if best_weights is not None:
            with self._parts.guard.weights:
                self._policy.restore_weights(best_weights)
                self.source.refresh_memory()
                self._calibrate(keeps_outputs=True)
        return best

    def fit_critic(self, report: Report) -> dict[str, float]:
        """Fit the critic to the discounted returns. Rows that aren't whole transitions have none."""
        steps = self._steps
        assert steps is not None
        table = self.source.table
        training_rows = self._training_rows[table["_state"][self._training_rows] == CLOSED]
        held_out_rows = self._held_out_rows[table["_state"][self._held_out_rows] == CLOSED]
        metrics: dict[str, float] = {}
        if not len(training_rows):
            return metrics
        self._renew_returns()
        phase = steps.value_phase(self.acting_parameters)
        for done, total, metrics in self._train(phase, steps.value_units, training_rows, _VALUE_CHECKS):
            self._renew_returns()
            metrics |= self._means(held_out_rows, lambda batch: {"held_out_value_loss": steps.value_errors(batch)})
            if acts_by_values(self._policy):
                metrics |= self._held_out_action_metrics()
            report(done, total, metrics)
        return metrics

    def _prepare(self, labels: Labels, has_rewards: bool) -> None:
        """Make the losses and their engine, for the first table."""
        parts = self._parts
        policy = self._policy
        self.scales = Scales.of(policy, labels, self._returns(is_bootstrapped=False)[1] if has_rewards else None)
        steps = PretrainingSteps(policy, copy.copy(parts.settings), parts.progress, self.scales)
        self._leave_zero()
        self._calibrate(keeps_outputs=parts.progress.num_updates > 0)
        policy.train()
        first_weights = policy.copy_of_weights()  # a pass in training mode may move a module's statistics
        self.acting_parameters = steps.acting_parameters(self.source.batch(np.resize(self._training_rows, 2)))
        policy.eval().restore_weights(first_weights)
        if not self.acting_parameters:
            raise ConfigError(
                "pretrain trains what chooses the actions, but all of that is frozen. Unfreeze some of it."
            )
        evenly_spaced = self._training_rows[:: math.ceil(len(self._training_rows) / _RESTART_ROWS)]
        steps.restart_reals(self.source.batch(evenly_spaced))
        trainable = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
        group = ParameterGroup(trainable, OptimiserSpec(torch.optim.Adam, {}))
        steps.learner.set_engine(ChosenEngine(policy.runner, {GROUP: group}))
        self._steps = steps

    def _leave_zero(self) -> None:
        """Draw weights for a policy that is zero throughout, as ARS's is at first: such hidden layers never learn."""
        policy = self._policy
        if any(parameter.any() for parameter in policy.parameters()):
            return
        with seeded(derive(self._parts.learner.seed, Purpose.WEIGHTS, 1), policy.device):
            for module in policy.modules():
                if isinstance(module, nn.Linear) and module.weight.requires_grad:
                    module.reset_parameters()

    def _calibrate(self, keeps_outputs: bool) -> None:
        """Give any batch renormalisation of the actor network the statistics of the rows."""
        policy = self._policy.eval()
        if not has_running_statistics(policy):
            return
        rows = self._shuffler.choice(self._training_rows, _CALIBRATION_ROWS)
        with torch.no_grad(), calibrating(policy, keeps_outputs):
            policy.acting_outputs(self.source.batch(rows), greedy=True)

    def _fit_normaliser(self, table: Table, rows: Array, has_central_state: bool) -> None:
        """Make the observation statistics those of any earlier training and of these rows, and hold them there."""
        if self._earlier_moments is None:
            return
        inputs = self._policy.inputs
        moments = inputs.moments
        moments.copy_(self._earlier_moments)
        moments[COUNT].floor_()  # the first guess has a tiny weight, which a large offset would make count
        inputs.absorb(table, rows)
        is_constant = moments[VARIANCE] <= (1e-7 * moments[MEAN]).square()
        moments[VARIANCE, is_constant] = 1  # or any other value that turns up later would be clipped
        moments[COUNT] = _HELD_COUNT
        for field in inputs.normalized:
            if field.view == CENTRAL_STATE and not has_central_state:  # the table holds only stand-ins
                moments[:, field.span] = self._earlier_moments[:, field.span]

    def _train(
        self, phase: Phase, units: OutputUnits, rows: Array, n_checks: int
    ) -> Iterator[tuple[int, int, dict[str, float]]]:
        """Take a stage's gradient steps. At each check, yield those done, their total, and the means since the last."""
        assert self._steps is not None
        learner = self._steps.learner
        total = math.ceil((self._n_epochs or _LEAST_EPOCHS) * len(rows) / self._batch_size)
        if self._n_epochs is None:
            total = max(total, _LEAST_STEPS)
        counts = np.diff(np.linspace(0, total, min(total, n_checks) + 1).round()).astype(int).tolist()
        done = 0
        self.source.refresh_memory()
        for check, minibatches in enumerate(self.source.epochs(rows, self._batch_size, counts, self._shuffler), 1):
            learner.settings.learning_rate = self._learning_rate * (1 - done / total)
            with self._parts.guard.weights:
                with units.divided():
                    done += completed(learner.engine.run(learner, phase, minibatches))
                self._policy.eval()
                if check % (n_checks // _CLONING_CHECKS) == 0 or done == total:  # it costs a pass over all rows
                    self.source.refresh_memory()
            yield done, total, learner.engine.tallies.take_means()

    def _returns(self, is_bootstrapped: bool) -> tuple[Array, Array]:
        """The rows that are whole transitions, and the return from each, in the units that the model learns in."""
        table = self.source.table
        rows = np.flatnonzero(table["_state"] == CLOSED)
        reward = self._parts.source.reward_scale * self._parts.learner.rewards.apply(table["reward"][rows])
        critic = self._policy if is_bootstrapped else None
        return rows, discounted_returns(table, rows, reward, self._parts.settings.gamma, critic)

    def _renew_returns(self) -> None:
        rows, returns = self._returns(is_bootstrapped=True)
        column = self.source.columns.setdefault("returns", np.zeros(self._n_rows_seen, np.float32))
        column[rows] = returns

    def _held_out_action_metrics(self) -> dict[str, float]:
        assert self._steps is not None
        means = self._means(self._held_out_rows, self._steps.action_terms)
        if "squared_error" in means:
            means["action_error"] = math.sqrt(means.pop("squared_error"))
        return {f"held_out_{name}": mean for name, mean in means.items()}

    @torch.no_grad()
    def _means(self, rows: Array, terms: Callable[[DatasetBatch], Mapping[str, Tensor]]) -> dict[str, float]:
        """The mean over these rows of each of the `terms`, which have a number for every row of a batch."""
        self._policy.eval()
        means: dict[str, float] = {}
        for batch in self.source.batches(rows):
            for name, values in terms(batch).items():
                means[name] = means.get(name, 0.0) + values.cpu().sum(dtype=torch.float64).item() / len(rows)
        return means
