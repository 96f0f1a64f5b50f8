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


def _lstm(x: Tensor, state: Any, weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`torch.lstm`, one cell after another."""
    if isinstance(state, Tensor):
        raise NotImplementedError("it runs an LSTM on a packed sequence")
    has_biases, n_layers, dropout, training, bidirectional, batch_first = options
    directions, per_cell = 1 + bidirectional, 4 if has_biases else 2
    if len(weights) != per_cell * directions * n_layers:
        raise NotImplementedError("it has an LSTM with proj_size")
    x = x.transpose(0, 1) if batch_first else x
    finals = []
    for layer in range(n_layers):
        steps, outputs = (functional.dropout(x, dropout, training) if layer else x).unbind(), []
        for direction in range(directions):
            cell = layer * directions + direction
            own, seen = (state[0][cell], state[1][cell]), []
            for step in steps[::-1] if direction else steps:
                own = torch.lstm_cell(step, own, *weights[cell * per_cell : (cell + 1) * per_cell])
                seen.append(own[0])
            outputs.append(torch.stack(seen[::-1] if direction else seen))
            finals.append(own)
        x = torch.cat(outputs, dim=2)
    hidden, cells = (torch.stack(part) for part in zip(*finals, strict=True))
    return x.transpose(0, 1) if batch_first else x, hidden, cells


def _rrelu(
    x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    leak = torch.empty_like(x).uniform_(lower, upper) if training else (lower + upper) / 2
    result = torch.where(x > 0, x, x.clone() * leak)
    return x.copy_(result) if inplace else result


REWRITES: dict[Any, Callable[..., Any]] = {functional.one_hot: _one_hot, torch.lstm: _lstm, functional.rrelu: _rrelu}
