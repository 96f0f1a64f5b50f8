"""Randomly composed networks and losses: against autograd, on any number of lanes, and row by row."""

import contextlib
import copy
from unittest import mock

import numpy as np
import pytest
import torch
from compiled import Compiled, CompiledByRow, assert_agrees, assert_close, with_derivatives
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions as dist
from torch import nn
from torch.nn import functional as F

from rollick.engines.fused import schedule
from rollick.engines.fused.optimiser import FusedOptimiser
from rollick.engines.optimisers import OptimiserSpec
from rollick.kernels import lanes
from rollick.kernels.instructions import DONE
from rollick.kernels.optimisers import RATE


class Block(nn.Module):
    """A function of the input and of some modules."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def _shaped(n, m, shape, inner, size):
    """`inner` sees each row in that shape, and makes `size` numbers of it."""
    into = nn.Linear(n, int(np.prod(shape))), nn.Unflatten(1, shape)
    return nn.Sequential(*into, inner, nn.Flatten(), nn.Linear(size, m))


def _overwritten(x, layer):
    y = layer(x)
    y[:, ::2] *= x[:, :1].tanh()
    y[:, -1] = x[:, 0]
    return y


def _embedded(x, layer, table):
    return layer(x) + table((x[:, :3] > 0.1).sum(1))


def _attending(x, attention):
    return attention(x, x, x)[0]


def _last_step(x, rnn):
    return rnn(x)[0][:, -1]


ACTIVATIONS = [nn.Tanh, nn.ReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.LeakyReLU, nn.Softplus, nn.PReLU, nn.Softsign]

# Each makes a block from n features to m.
BLOCKS = {
    "linear": nn.Linear,
    "no_bias": lambda n, m: nn.Linear(n, m, bias=False),
    "layer_norm": lambda n, m: nn.Sequential(nn.Linear(n, m + 4), nn.LayerNorm(m + 4), nn.Linear(m + 4, m)),
    "rms_norm": lambda n, m: nn.Sequential(nn.Linear(n, m + 4), nn.RMSNorm(m + 4), nn.Linear(m + 4, m)),
    "batch_norm": lambda n, m: nn.Sequential(nn.Linear(n, m), nn.BatchNorm1d(m, eps=0.01)),
    "group_norm": lambda n, m: _shaped(n, m, (4, 3), nn.GroupNorm(2, 4), 12),
    "residual": lambda n, m: Block(lambda x, a, b: b(x + a(x).tanh()), nn.Linear(n, n), nn.Linear(n, m)),
    "shared": lambda n, m: Block(lambda x, a, b: b(a(a(x).sin())), nn.Linear(n, n), nn.Linear(n, m)),
    "gated": lambda n, m: nn.Sequential(nn.Linear(n, 2 * m), nn.GLU()),
    "joined": lambda n, m: Block(lambda x, a: a(torch.cat([x.flip(1), x.cos()], 1)), nn.Linear(2 * n, m)),
    "dueling": lambda n, m: Block(
        lambda x, a, b: a(x) + b(x) - b(x).mean(1, keepdim=True), nn.Linear(n, 1), nn.Linear(n, m)
    ),
    "overwritten": lambda n, m: Block(_overwritten, nn.Linear(n, m)),
    "embedding": lambda n, m: Block(_embedded, nn.Linear(n, m), nn.Embedding(4, m)),
    "softmax": lambda n, m: _shaped(n, m, (3, 5), nn.Softmax(1), 15),
    "attention": lambda n, m: _shaped(
        n, m, (3, 4), Block(_attending, nn.MultiheadAttention(4, 2, batch_first=True)), 12
    ),
    "lstm": lambda n, m: _shaped(n, m, (2, 3), Block(_last_step, nn.LSTM(3, 5, batch_first=True)), 5),
    "gru": lambda n, m: _shaped(n, m, (2, 3), Block(_last_step, nn.GRU(3, 5, batch_first=True)), 5),
    "conv_1d": lambda n, m: _shaped(n, m, (2, 7), nn.Conv1d(2, 3, 3, stride=2, padding=1), 12),
    "conv_2d": lambda n, m: _shaped(n, m, (2, 4, 4), nn.Sequential(nn.Conv2d(2, 3, 3, 1, 1), nn.MaxPool2d(2)), 12),
    "avg_pool": lambda n, m: _shaped(n, m, (2, 3, 4), nn.AvgPool2d(2, 1), 12),
}


def _clipped_surrogate(y, target, action):
    choice = dist.Categorical(logits=y)
    ratio = (choice.log_prob(action) + 1).exp()
    advantage = (target[:, 0] - target[:, 0].mean()) / (target[:, 0].std() + 1e-8)
    return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean() - 0.1 * choice.entropy().mean()


# Each takes the outputs `[rows, n]`, targets of the same shape, and actions `[rows]`.
LOSSES = {
    "squared": lambda y, target, action: F.mse_loss(y, target),
    "chosen": lambda y, target, action: F.smooth_l1_loss(y.gather(1, action[:, None])[:, 0], target.max(1).values),
    "classes": lambda y, target, action: F.cross_entropy(y, action),
    "surrogate": _clipped_surrogate,
    "gaussian": lambda y, target, action: -dist.Normal(y, F.softplus(y[:, :1]) + 0.5).log_prob(target).sum(1).mean(),
    "contrastive": lambda y, target, action: -(y @ target.T).log_softmax(1).diagonal().mean(),
    "shifted": lambda y, target, action: (y[1:] - 0.9 * y[:-1].detach() - target[1:]).square().mean(),
}

WIDTHS = st.sampled_from([1, 2, 3, 5, 8, 16, 17, 37, 64, 70])
LAYERS = st.tuples(st.sampled_from(list(BLOCKS)), WIDTHS, st.sampled_from(ACTIVATIONS))
PLANS = st.tuples(WIDTHS, st.lists(LAYERS, min_size=1, max_size=3))
LOSS_NAMES = st.lists(st.sampled_from(list(LOSSES)), min_size=1, max_size=2, unique=True)
N_OUTPUTS = 3


def build(plan):
    torch.manual_seed(0)
    width, layers = plan
    network = nn.Sequential()
    for name, next_width, activation in layers:
        network.extend([BLOCKS[name](width, next_width), activation()])
        width = next_width
    return network.append(nn.Linear(width, N_OUTPUTS))


def batch_makers(plan, rows):
    return lambda: torch.randn(rows, plan[0]), lambda: torch.randn(rows, N_OUTPUTS), lambda: torch.randint(3, (rows,))


def loss_of(network, names, x, target, action):
    y = network(x)
    return sum(LOSSES[name](y, target, action) for name in names)


@settings(max_examples=60)
@given(PLANS, LOSS_NAMES, st.sampled_from([2, 7, 16, 37]), st.sampled_from([1, 2]), st.booleans())
def test_gradients_are_those_of_autograd(plan, losses, rows, order, freezes_first):
    network = build(plan)
    network[0].requires_grad_(not freezes_first)
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # its LSTM has no second derivative
        assert_agrees(
            lambda *batch: loss_of(network, losses, *batch),
            *batch_makers(plan, rows),
            order=order,
            parameters=trained,
            tolerance=3e-4,
        )


@contextlib.contextmanager
def forced_lanes(count, by_blocks):
    """Every update uses that many lanes, however little they repay, and splits all that can be split."""

    def forced(ops, rows, most_lanes, n_steps):
        if not by_blocks:
            return schedule._by_branches(schedule._tasks(ops, rows, 1, count), count)
        return schedule._in_blocks(schedule._tasks(ops, rows, count + 1, count), count + 1, count)

    with (
        mock.patch.multiple(schedule, _SIGNAL=0.0, _TRANSFER=0.0, _WORTH_SPLITTING=50.0),
        mock.patch("rollick.engines.fused.assembly.best_schedule", forced),
        mock.patch.object(lanes, "most_lanes", return_value=count),
    ):
        yield


class Training:
    """Adam's steps on one batch, as a graph that can be scheduled in many ways."""

    def __init__(self, plan, losses, rows):
        self._network, self._rows = build(plan), rows
        self._start = copy.deepcopy(self._network.state_dict())
        batch = [make() for make in batch_makers(plan, rows)]
        parameters = list(self._network.parameters())
        self._compiled = Compiled(with_derivatives(lambda: loss_of(self._network, losses, *batch), parameters, 1))
        self._optimiser = FusedOptimiser(self._network.named_parameters(), OptimiserSpec(torch.optim.Adam, {}))
        self._optimiser.rule[RATE] = 0.01
        graph, tracer = self._compiled.graph, self._compiled.tracer
        gradients = [value.contiguous() for value in self._compiled.values[1:]]
        for (name, parameter), gradient in zip(self._optimiser.named.items(), gradients, strict=True):
            self._optimiser.emit_step(name, tracer.value(parameter), gradient, graph.constant(1))

    def run(self):
        """The bytes of the weights after three steps and of the last one's results, and the number of lanes."""
        self._network.load_state_dict(self._start)
        self._optimiser.load_state_dict({})
        linked = self._compiled.link(self._rows)
        assert lanes.Threads().run(linked.code, linked.program.segments, 2) == (DONE, 2)
        arrays = [*self._compiled.run(linked), *(tensor.numpy() for tensor in self._network.state_dict().values())]
        assert all(np.isfinite(array).all() for array in arrays)
        return [array.tobytes() for array in arrays], len(linked.program.segments)


def assert_same_bits_on_any_lanes(training, counts):
    with mock.patch("rollick.engines.fused.assembly.best_schedule", lambda ops, *_: schedule.in_sequence(ops)):
        expected, _ = training.run()
    for count, by_blocks in counts:
        with forced_lanes(count, by_blocks):
            assert training.run() == (expected, count), (count, by_blocks)


@settings(max_examples=12)
@given(PLANS, LOSS_NAMES, st.sampled_from([37, 64, 128, 300]))
def test_bits_are_the_same_on_any_number_of_lanes(plan, losses, rows):
    counts = [(1, True), (2, True), (2, False), (3, True), (3, False), (8, True), (8, False)]
    assert_same_bits_on_any_lanes(Training(plan, losses, rows), counts)


@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_has_the_same_bits_on_three_lanes(name):
    """A width equals the number of rows, so that axes are taken for the rows that are not."""
    training = Training((37, [(name, 37, nn.Tanh)]), ["surrogate"], 37)
    assert_same_bits_on_any_lanes(training, [(3, True), (3, False)])


def test_the_scheduler_takes_the_lanes_that_repay_it_and_keeps_the_bits(monkeypatch):
    training, results = Training((64, [("linear", 256, nn.Tanh), ("residual", 256, nn.ELU)]), ["surrogate"], 1024), {}
    for most in (1, 2, 3, 8):
        monkeypatch.setattr(lanes, "most_lanes", lambda most=most: most)
        bits, used = training.run()
        results[used] = bits
    assert {1, 2, 3} < set(results)
    assert all(bits == results[1] for bits in results.values())


def assert_rows_are_independent(plan):
    network, x = build(plan).eval(), torch.randn(35, plan[0])
    compiled = CompiledByRow(network, torch.zeros(plan[0]))
    together = compiled.run(x)
    assert_close(together, network(x), 1e-4)
    for rows in ([4], [34, 0], [5, 4, 3], list(range(8)), list(range(34, 17, -1))):
        assert compiled.run(x[rows], spare_rows=len(rows) % 3).tobytes() == together[rows].tobytes()


@settings(max_examples=40)
@given(PLANS)
def test_a_row_has_the_same_bits_in_any_batch(plan):
    assert_rows_are_independent(plan)


@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_gives_a_row_the_same_bits_in_any_batch(name):
    assert_rows_are_independent((17, [(name, 9, nn.GELU)]))
