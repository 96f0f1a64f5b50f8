"""Which device and engine a model gets, and the change from the fused engine to torch when a trace fails."""

import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rollick.engines.device.acting import GraphRunner
from rollick.engines.device.engine import DeviceEngine
from rollick.engines.fused.acting import FusedRunner
from rollick.engines.fused.engine import FusedEngine
from rollick.engines.fused.graph import UntraceableError
from rollick.engines.fused.optimiser import FusedOptimiser, obstacle_in
from rollick.engines.optimisers import OptimiserSpec, TorchOptimiser
from rollick.engines.torch_engine import TorchEngine
from rollick.errors import ConfigError
from rollick.learning.learner import Engine, Learner
from rollick.learning.minibatches import Minibatches
from rollick.learning.steps import Phase, Tallies
from rollick.learning.updates import Stepwise
from rollick.networks.devices import accelerator_of
from rollick.networks.policy import Policy, Runner
from rollick.spaces.tree import Array

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class ParameterGroup(NamedTuple):
    """The parameters that one optimiser trains, by their names in the policy, and which optimiser that is."""

    parameters: Mapping[str, nn.Parameter]
    optimiser: OptimiserSpec


def choose_device(asked: str | torch.device, policy: Policy, cuda_graphs: bool) -> torch.device:
    """The device for the setting `device`. With "auto", a GPU is taken only for convolutions or for `cuda_graphs`."""
    suits_gpu = cuda_graphs or any(isinstance(module, _CONVOLUTIONS) for module in policy.modules())
    if asked == "auto":
        return torch.device("cuda" if suits_gpu and torch.cuda.is_available() else "cpu")
    device = torch.device(asked)
    if device.type == "cpu":
        return device
    if device.type == "cuda" and not torch.cuda.is_available():  # SB3's scripts ask for one wherever they run
        warnings.warn(f"device={asked!r} was asked for, but torch finds no GPU. The model uses the CPU.", stacklevel=5)
        return torch.device("cpu")
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        first_sentence = str(error).splitlines()[0].partition(". ")[0]
        raise ConfigError(f"device={asked!r} can't be used here: {first_sentence}. Use 'cpu'.") from None
    if not suits_gpu:
        warnings.warn(f"Dense networks usually train faster with device='cpu' than on {asked!r}.", stacklevel=5)
    return device


def choose_runner(
    asked: str, policy: Policy, optimiser: OptimiserSpec, device: torch.device, cuda_graphs: bool
) -> Runner:
    """What runs the policy, for the setting `engine`. A fused runner may yet give up, when a trace fails."""
    if cuda_graphs:
        if device.type == "cpu" or not accelerator_of(device).has_graphs:
            warnings.warn(f"cuda_graphs=True has no effect, since the model's device is {device}.", stacklevel=5)
        elif asked != "fused":  # which is refused below
            return GraphRunner(policy, f"the device is {device}")
    if asked == "torch":
        return Runner(policy, "it was asked for")
    runner = FusedRunner(policy, is_required=asked == "fused")
    obstacle = obstacle_in(optimiser)
    if obstacle is None and device.type != "cpu":
        obstacle = f"the device is {device}"
    if obstacle is not None:
        runner.give_up(obstacle)
    return runner


class ChosenEngine(Engine):
    """The engine that the policy's runner names. It goes from the fused engine to torch, and never back."""

    def __init__(self, runner: Runner, groups: Mapping[str, ParameterGroup]) -> None:
        self.tallies = Tallies()
        self._runner = runner
        self._on_device: DeviceEngine | None = None
        self._engine: FusedEngine | TorchEngine
        if isinstance(runner, FusedRunner) and runner.engine == "fused":
            fused = {name: FusedOptimiser(group.parameters.items(), group.optimiser) for name, group in groups.items()}
            self._engine = FusedEngine(runner, fused, self.tallies)
        else:
            plain = {name: TorchOptimiser(group.parameters.items(), group.optimiser) for name, group in groups.items()}
            self._engine = TorchEngine(plain, self.tallies)

    def present(self) -> FusedEngine | TorchEngine:
        """The engine in use. Once the runner has given up, the torch engine takes over the optimisers' state."""
        if self._runner.engine == "torch" and isinstance(self._engine, FusedEngine):
            self._engine = self._engine.on_torch()
        return self._engine

    @property
    def optimisers(self) -> Mapping[str, FusedOptimiser | TorchOptimiser]:
        return self.present().optimisers

    def rehearse(self, learner: Learner, examples: Iterable[tuple[Phase, Minibatches]]) -> None:
        self._runner.actor(False)  # this traces acting
        engine = self.present()
        if isinstance(engine, FusedEngine):
            try:
                for phase, minibatches in examples:
                    engine.rehearse(learner, phase, minibatches)
            except UntraceableError as error:
                self._give_up(error)

    def run(self, learner: Learner, phase: Phase, minibatches: Minibatches) -> Stepwise[int]:
        if learner.pretrained.anchor is not None:
            phase = learner.anchored(phase)
        engine = self.present()
        if isinstance(engine, FusedEngine):
            try:
                return engine.run(learner, phase, minibatches)
            except UntraceableError as error:
                self._give_up(error)
        on_device = self.on_device()
        if on_device is not None:
            return (yield from on_device.run(learner, phase, [minibatches], minibatches.n_steps))
        return (yield from self.on_torch().run(learner, phase, minibatches))

    def run_epochs(
        self, learner: Learner, phase: Phase, lists: Iterable[Minibatches], steps_per_epoch: int
    ) -> Stepwise[int]:
        on_device = self.on_device()
        if on_device is None:
            return super().run_epochs(learner, phase, lists, steps_per_epoch)
        if learner.pretrained.anchor is not None:
            phase = learner.anchored(phase)
        return on_device.run(learner, phase, lists, steps_per_epoch)

    def read(self, tensor: Tensor) -> Array:
        if tensor.is_cpu or self._on_device is None:
            return super().read(tensor)
        return self._on_device.read(tensor)

    def on_device(self) -> DeviceEngine | None:
        """What takes the torch engine's steps while the policy isn't on the CPU. Lightning moves it there and back."""
        if self._runner.engine == "fused":
            return None
        device = self._runner.policy.device
        if device.type == "cpu":
            self._on_device = None
        elif self._on_device is None or self._on_device.device != device:
            with_graphs = isinstance(self._runner, GraphRunner)
            self._on_device = DeviceEngine(self.on_torch().optimisers, self.tallies, device, with_graphs)
        return self._on_device

    def leave_fused(self, reason: str) -> None:
        """Go on with torch for this reason, whether or not the fused engine could."""
        if isinstance(self._runner, FusedRunner) and self._runner.engine == "fused":
            self._runner.give_up(reason, is_expected=True)

    def on_torch(self) -> TorchEngine:
        """The torch engine of a model that has left the fused one, or never had it."""
        engine = self.present()
        assert isinstance(engine, TorchEngine)
        return engine

    def _give_up(self, error: UntraceableError) -> None:
        assert isinstance(self._runner, FusedRunner)
        try:
            self._runner.give_up(f"the update can't be compiled: {error}")
        except ConfigError as refusal:
            if isinstance(error.__cause__, ConfigError):  # the torch engine would raise it too, so it is no way out
                raise error.__cause__ from None
            raise refusal from error.__cause__
