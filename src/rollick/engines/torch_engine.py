"""The torch engine: it runs each gradient step as it is written. On a GPU, `engines.device` takes its place."""

import math

import torch
from torch import Tensor

from rollick.engines.global_state import seeded
from rollick.engines.optimisers import TorchOptimiser
from rollick.kernels.noise import mix
from rollick.learning.learner import Learner
from rollick.learning.minibatches import Minibatches, ReplayedMinibatches
from rollick.learning.steps import Phase, Step, Tallies
from rollick.learning.updates import Stepwise
from rollick.networks.batches import Rows
from rollick.seeding import Purpose, derive


class _StoppedError(Exception):
    """Leaves a gradient step whose `stop_if` holds."""


class _TorchStep(Step):
    """A step whose every effect takes place at once."""

    def __init__(self, engine: "TorchEngine", learner: Learner, minibatches: Minibatches) -> None:
        self._engine = engine
        self._learner = learner
        self._minibatches = minibatches

    def now(self, name: str) -> Tensor:
        return torch.tensor(self._learner.now(name), dtype=torch.float32)

    def every(self, period: int) -> bool:
        return (self._learner.progress.num_updates + 1) % period == 0

    def record(self, name: str, value: Tensor) -> None:
        self._engine.tallies.add(name, value.item())

    def minimize(self, loss: Tensor, group: str, clips: bool) -> None:
        learner = self._learner
        self._engine.optimisers[group].step(
            loss,
            rate=learner.now("learning_rate"),
            updates=learner.progress.num_updates,
            max_norm=learner.now("max_grad_norm") if clips else math.inf,
            only=self.only,
            ranks=learner.ranks,
        )

    def stop_if(self, condition: Tensor) -> None:
        if condition:
            raise _StoppedError

    def prioritise(self, errors: Tensor) -> None:
        assert isinstance(self._minibatches, ReplayedMinibatches)
        self._minibatches.prioritise(errors.detach().float().numpy())


class TorchEngine:
    """Runs gradient steps in eager torch, on the CPU."""

    def __init__(self, optimisers: dict[str, TorchOptimiser], tallies: Tallies) -> None:
        self.optimisers = optimisers
        self.tallies = tallies

    def run(self, learner: Learner, phase: Phase, minibatches: Minibatches) -> Stepwise[int]:
        """Take a step on each minibatch, up to one that stops, and return how many were completed.

        It pauses before each step that counts, so that Lightning can take them one at a time.
        """
        policy = learner.policy
        progress = learner.progress
        device = policy.device
        phase.set_mode()
        with seeded(derive(learner.seed, Purpose.MODULES, progress.num_updates), device):  # for dropout and the like
            for index in range(minibatches.n_steps):
                if phase.counts:
                    yield
                number = progress.num_updates if phase.counts else progress.num_updates + index
                key = mix(minibatches.key, number)
                columns = minibatches.minibatch(index, key)
                rows = Rows(minibatches.table, columns, device, version=policy.version, step_key=key)
                try:
                    learner.run_step(
                        _TorchStep(self, learner, minibatches), phase, minibatches.make_batch(rows, policy)
                    )
                except _StoppedError:
                    return index
                if phase.counts:
                    progress.num_updates += 1
        return minibatches.n_steps
