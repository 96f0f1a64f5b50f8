"""Torch functions that are written out anew for the tracer, since their own forms hide their work or read the data.

For a form that it lacks, each raises NotImplementedError with a clause that says why.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _one_hot(indices: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise NotImplementedError("it uses one_hot without num_classes, so a shape depends on the data")
    return torch.zeros(*indices.shape, num_classes, dtype=torch.int64).scatter(-1, indices[..., None], 1)


def _lstm(
    x: Tensor, state: Sequence[Tensor] | Tensor, weights: Sequence[Tensor], *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """`torch.lstm`, one cell after another. Returns the outputs, and the final hidden and cell states."""
    if isinstance(state, Tensor):
        raise NotImplementedError("it runs an LSTM on a packed sequence")
    has_biases, n_layers, dropout, training, bidirectional, batch_first = options
    n_directions = 2 if bidirectional else 1
    weights_per_cell = 4 if has_biases else 2
    if len(weights) != weights_per_cell * n_directions * n_layers:
        raise NotImplementedError("it has an LSTM with proj_size")
    if batch_first:
        x = x.transpose(0, 1)
    first_hidden, first_cell = state
    final_states = []
    for layer in range(n_layers):
        if layer:
            x = functional.dropout(x, dropout, training)
        steps = x.unbind()
        outputs = []
        for direction in range(n_directions):
            index = layer * n_directions + direction
            cell_weights = weights[index * weights_per_cell : (index + 1) * weights_per_cell]
            first_state = first_hidden[index], first_cell[index]
            output, final_state = _run_lstm_cell(steps, first_state, cell_weights, is_reversed=direction == 1)
            outputs.append(output)
            final_states.append(final_state)
        x = torch.cat(outputs, dim=2)
    final_hidden, final_cell = (torch.stack(part) for part in zip(*final_states, strict=True))
    if batch_first:
        x = x.transpose(0, 1)
    return x, final_hidden, final_cell


def _run_lstm_cell(
    steps: Sequence[Tensor], state: tuple[Tensor, Tensor], weights: Sequence[Tensor], is_reversed: bool
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """One direction of one layer: its outputs in the order of `steps`, and its final hidden and cell state."""
    outputs = []
    for step in reversed(steps) if is_reversed else steps:
        state = torch.lstm_cell(step, state, *weights)
        outputs.append(state[0])
    if is_reversed:
        outputs.reverse()
    return torch.stack(outputs), state


def _rrelu(
    x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    leak = torch.empty_like(x).uniform_(lower, upper) if training else (lower + upper) / 2
    result = torch.where(x > 0, x, x.clone() * leak)
    return x.copy_(result) if inplace else result


REWRITES: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.one_hot: _one_hot,
    torch.lstm: _lstm,
    functional.rrelu: _rrelu,
}
"""The function to call in place of each of torch's, with the same arguments."""
