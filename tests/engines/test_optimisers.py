"""The fused engine's optimisers against `torch.optim`."""

import copy

import pytest
import torch
from compiled import OutsideRandomSource, assert_close
from torch import nn
from torch.optim import SGD, Adam, AdamW, RAdam, RMSprop

from rollick.engines.fused.assembly import update_program
from rollick.engines.fused.graph import Graph
from rollick.engines.fused.optimiser import FusedOptimiser, obstacle_in
from rollick.engines.fused.tracer import Tracer
from rollick.engines.optimisers import OptimiserSpec, TorchOptimiser
from rollick.errors import ConfigError
from rollick.kernels import lanes
from rollick.kernels.instructions import DONE
from rollick.kernels.optimisers import RATE
from rollick.kernels.program import LinkedProgram

SPECS = [
    OptimiserSpec(Adam, {}),
    OptimiserSpec(Adam, {"betas": (0.5, 0.9), "eps": 1e-2, "weight_decay": 0.3}),
    OptimiserSpec(Adam, {"betas": (0.0, 0.0), "eps": 1e-2, "amsgrad": False, "foreach": True}),
    OptimiserSpec(Adam, {"weight_decay": 0.3, "decoupled_weight_decay": True}),
    OptimiserSpec(AdamW, {}),
    OptimiserSpec(AdamW, {"betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.5}),
    OptimiserSpec(RAdam, {}),
    OptimiserSpec(RAdam, {"betas": (0.7, 0.9), "eps": 1e-2, "weight_decay": 0.3}),
    OptimiserSpec(RAdam, {"weight_decay": 0.3, "decoupled_weight_decay": True}),
    OptimiserSpec(RAdam, {"betas": (0.9, 0.5)}),  # its variance is never tractable
    OptimiserSpec(RMSprop, {}),
    OptimiserSpec(RMSprop, {"alpha": 0.8, "eps": 1e-2, "weight_decay": 0.3}),
    OptimiserSpec(RMSprop, {"momentum": 0.7, "centered": False}),
    OptimiserSpec(SGD, {}),
    OptimiserSpec(SGD, {"weight_decay": 0.3, "dampening": 0.5}),
    OptimiserSpec(SGD, {"momentum": 0.9}),
    OptimiserSpec(SGD, {"momentum": 0.8, "dampening": 0.4, "weight_decay": 0.1}),
    OptimiserSpec(SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
]
each_spec = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: f"{spec.kind.__name__}{spec.options}")


class Race:
    """Two copies of a network that get the same batches. `torch.optim` trains one, and the test the other."""

    def __init__(self, spec):
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(5, 19), nn.Tanh(), nn.Linear(19, 3))
        self.fused = FusedOptimiser(self.network.named_parameters(), spec)
        self._twin = copy.deepcopy(self.network)
        self._reference = spec.kind(self._twin.parameters(), lr=1.0, **spec.options)
        self._x = torch.randn(16, 5)
        self._steps = 0

    def freeze_first_layer(self, is_frozen):
        for network in (self.network, self._twin):
            network[0].requires_grad_(not is_frozen)

    def _loss(self, network):
        return (network(self._x) - self._x[:, :3].sin()).square().mean()

    def _reference_step(self, scale=1.0):
        """Draw a batch, step the twin, and return the learning rate, which falls."""
        self._steps += 1
        self._x.normal_()
        rate = self._reference.param_groups[0]["lr"] = 0.03 / self._steps**0.5
        self._reference.zero_grad()
        (self._loss(self._twin) * scale).backward()
        self._reference.step()
        return rate

    def fused_steps(self, count, scale=1.0):
        graph = Graph()
        tracer = Tracer(graph, OutsideRandomSource())
        trained = {name: parameter for name, parameter in self.fused.named.items() if parameter.requires_grad}
        gradients = tracer.call(lambda: torch.autograd.grad(self._loss(self.network), list(trained.values())))
        values = [tracer.value(gradient).contiguous() for gradient in gradients]
        for (name, parameter), gradient in zip(trained.items(), values, strict=True):
            self.fused.emit_step(name, tracer.value(parameter), gradient, graph.constant(scale))
        linked = LinkedProgram(update_program(graph, 16, 1))
        for _ in range(count):
            self.fused.rule[RATE] = self._reference_step(scale)
            assert lanes.Threads().run(linked.code, linked.program.segments, 1) == (DONE, 1)
        self._assert_level()

    def torch_steps(self, count):
        """Carry the state to the torch engine, take steps there, and carry it back."""
        optimiser = self.fused.on_torch()
        for _ in range(count):
            rate = self._reference_step()
            optimiser.step(self._loss(self.network), rate, self._steps)
        self.fused.load_state_dict(optimiser.state_dict())
        self._assert_level()

    def _assert_level(self):
        for found, expected in zip(self.network.parameters(), self._twin.parameters(), strict=True):
            assert_close(found.detach().numpy(), expected)


@each_spec
def test_steps_are_those_of_torch(spec):
    race = Race(spec)
    race.fused_steps(15)
    race.fused_steps(10, scale=0.1)


@each_spec
def test_a_frozen_parameter_neither_decays_nor_counts_steps(spec):
    race = Race(spec)
    before = race.network[0].weight.clone()
    race.freeze_first_layer(True)
    race.fused_steps(6)
    assert torch.equal(race.network[0].weight, before)
    assert set(race.fused.state_dict()) == {"2.weight", "2.bias"}
    race.torch_steps(1)
    for is_frozen in (False, True, False):
        race.freeze_first_layer(is_frozen)
        race.fused_steps(4)


@each_spec
def test_state_goes_to_the_torch_engine_and_back(spec):
    race = Race(spec)
    for _ in range(2):
        race.torch_steps(3)
        race.fused_steps(4)


@pytest.mark.parametrize("spec", SPECS[::3], ids=lambda spec: spec.kind.__name__)
def test_a_restored_optimiser_goes_on_with_the_same_bits(spec):
    weights = []
    for is_restored in (False, True):
        race = Race(spec)
        race.fused_steps(7)
        if is_restored:
            state, race.fused = race.fused.state_dict(), FusedOptimiser(race.network.named_parameters(), spec)
            race.fused.load_state_dict(state)
        race.fused_steps(3)
        weights.append(nn.utils.parameters_to_vector(race.network.parameters()))
    assert torch.equal(*weights)


@each_spec
def test_these_options_are_no_obstacle(spec):
    assert obstacle_in(spec) is None


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (OptimiserSpec(Adam, {"amsgrad": True}), "amsgrad"),
        (OptimiserSpec(SGD, {"maximize": True}), "maximize"),
        (OptimiserSpec(RMSprop, {"centered": True}), "centered"),
        (OptimiserSpec(torch.optim.Adagrad, {}), "none of"),
        (OptimiserSpec(type("Mine", (Adam,), {}), {}), "none of"),
    ],
)
def test_what_the_kernel_would_ignore_is_an_obstacle(spec, words):
    assert words in obstacle_in(spec)


@pytest.mark.parametrize(
    "spec",
    [
        OptimiserSpec(Adam, {"betas": (0.9, 1.0)}),
        OptimiserSpec(Adam, {"betas": 0.9}),
        OptimiserSpec(AdamW, {"weight_decay": -1}),
        OptimiserSpec(RMSprop, {"eps": -1e-8}),
        OptimiserSpec(SGD, {"momentum": -0.1}),
        OptimiserSpec(SGD, {"nesterov": True}),
    ],
)
def test_options_that_torch_rejects_are_errors(spec):
    with pytest.raises((ValueError, TypeError)):
        spec.kind([nn.Parameter(torch.ones(1))], **spec.options)
    with pytest.raises(ConfigError):
        FusedOptimiser([], spec)


def test_a_weight_that_is_not_contiguous_goes_on_from_loaded_moments():
    def trained(reloads):
        weight = nn.Parameter(torch.arange(6.0).reshape(2, 3).T)
        optimiser = TorchOptimiser([("weight", weight)], OptimiserSpec(Adam, {}))
        for updates in range(2):
            optimiser.step(weight.square().sum(), rate=0.1, updates=updates)
            if reloads:
                optimiser.load_state_dict(optimiser.state_dict())
        return weight

    assert torch.equal(trained(reloads=True), trained(reloads=False))
