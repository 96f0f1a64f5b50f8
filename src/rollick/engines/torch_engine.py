"""The torch engine: it runs each gradient step as it is written, on any device."""

import contextlib
import math
from collections.abc import Generator, Iterator, Sequence

import torch
from torch import Tensor, nn

from rollick.engines.optimisers import TorchOptimiser
from rollick.kernels.noise import mix
from rollick.learning.minibatches import Minibatches, ReplayedMinibatches
from rollick.learning.steps import Learner, Phase, Step, Tallies
from rollick.networks.batches import Rows


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators for a while, since modules draw from those, and then put them back."""
    with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


class _StoppedError(Exception):
    """Leaves a gradient step whose `stop_if` holds."""


class _TorchStep(Step):
    def __init__(self, engine: "TorchEngine", learner: Learner, source: Minibatches) -> None:
        self._engine, self._learner, self._source = engine, learner, source

    def now(self, name: str) -> Tensor:
        return torch.tensor(self._learner._now(name), dtype=torch.float32, device=self._learner.policy.device)

    def every(self, period: int) -> bool:
        return (self._learner.num_updates + 1) % period == 0

    def record(self, name: str, value: Tensor) -> None:
        self._engine.tallies[name][:2] += value.item(), 1

    def minimize(self, loss: Tensor, group: str, only: Sequence[nn.Parameter] | None, clips: bool) -> None:
        learner = self._learner
        max_norm = learner._now("max_grad_norm") if clips else math.inf
        self._engine.optimisers[group].step(loss, learner._now("learning_rate"), learner.num_updates, max_norm, only)

    def stop_if(self, condition: Tensor) -> None:
        if condition:
            raise _StoppedError

    def prioritise(self, errors: Tensor) -> None:
        assert isinstance(self._source, ReplayedMinibatches)
        self._source.prioritise(errors.detach().float().cpu().numpy())


class TorchEngine:
    def __init__(self, optimisers: dict[str, TorchOptimiser], tallies: Tallies) -> None:
        self.optimisers = optimisers
        self.tallies = tallies

    def run(self, learner: Learner, phase: Phase, source: Minibatches) -> Generator[None, None, int]:
        """Take the source's steps, up to one that stops, and return how many were completed.

        It pauses before each that counts, so that Lightning can take them one at a time.
        """
        policy, device = learner.policy, learner.policy.device
        phase.mode(learner)
        with seeded(learner._module_seed(), device):  # for dropout and the like
            for index in range(source.n_steps):
                if phase.counts:
                    yield
                key = mix(source.key, learner.num_updates + (0 if phase.counts else index))
                rows = Rows(source.table, source.minibatch(index, key), device, version=policy.version, step_key=key)
                try:
                    _TorchStep(self, learner, source).take(phase, learner, source.make_batch(rows, policy))
                except _StoppedError:
                    return index
                learner.num_updates += phase.counts
        return source.n_steps
