"""The LSTM and GRU kernels, against torch's own modules."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollick.networks.recurrent import Recurrent, state_width


def opens_of(lengths):
    return torch.tensor([float(step == 0) for length in lengths for step in range(length)])


def run_by_run(memory, x, state, lengths):
    """Torch's own module, on each run alone."""
    rnn = memory.rnn
    outputs = []
    for rows, states in zip(x.split(lengths), state.split(lengths), strict=True):
        first = states[0].view(-1, rnn.num_layers, rnn.hidden_size)
        outputs.append(rnn(rows, tuple(first) if rnn.mode == "LSTM" else first[0])[0])
    return torch.cat(outputs)


@pytest.mark.parametrize("kernels", [True, False])
@given(
    kind=st.sampled_from(["lstm", "gru"]),
    hidden=st.sampled_from([1, 5, 16, 37, 64, 70]),
    layers=st.integers(1, 3),
    bias=st.booleans(),
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=11),
)
def test_outputs_and_gradients_are_those_of_torch_on_each_run_alone(kernels, kind, hidden, layers, bias, lengths):
    torch.manual_seed(0)
    memory = Recurrent(kind, 3, hidden, layers, {"bias": bias})
    x = (3 * torch.randn(sum(lengths), 3)).requires_grad_()
    state = torch.randn(len(x), state_width(kind, hidden, layers))
    output_gradient = torch.randn(len(x), hidden)
    stored = state.clone()
    inputs = [x, *memory.parameters()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.mkldnn, "enabled", kernels)
        found = memory(x, state, opens_of(lengths))
    assert ("Unrolled" in found.grad_fn.name()) == kernels
    assert torch.equal(state, stored)
    expected = run_by_run(memory, x, state, lengths)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    gradients = [torch.autograd.grad(output, inputs, output_gradient) for output in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_dropout_acts_between_layers_and_only_in_training(kind):
    torch.manual_seed(0)
    memory = Recurrent(kind, 3, 8, 2, {"dropout": 1.0})
    x = torch.randn(6, 3)
    state = torch.randn(6, state_width(kind, 8, 2))
    for training in (True, False):
        memory.train(training)
        torch.testing.assert_close(memory(x, state, opens_of([4, 2])), run_by_run(memory, x, state, [4, 2]))
