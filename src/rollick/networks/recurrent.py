"""LSTM and GRU layers whose state is one stored vector per row."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollick.kernels import product
from rollick.kernels import recurrent as fused
from rollick.spaces.tree import Array


def state_width(kind: str, hidden: int, layers: int) -> int:
    return (2 if kind == "lstm" else 1) * layers * hidden


class Chunks:
    """Runs of consecutive rows, laid end to end.

    Attributes:
        firsts: The first row of each run, the longest run first.
    """

    def __init__(self, lengths: Array, device: torch.device) -> None:
        order = np.argsort(-lengths, kind="stable")
        self._going = np.arange(lengths.max())[:, None] < lengths[order]
        self.runs = fused.Runs((np.cumsum(lengths) - lengths)[order], self._going.sum(axis=1))
        self.firsts = torch.from_numpy(self.runs.starts).to(device)

    @functools.cached_property
    def _places(self) -> Tensor:
        step, run = np.nonzero(self._going)
        return torch.from_numpy(np.flatnonzero(self._going)[np.argsort(self.runs.starts[run] + step)]).to(self.firsts)

    def pad(self, rows: Tensor) -> Tensor:
        """From `[rows, n]` to the runs side by side, `[longest, runs, n]`."""
        blank = rows.new_zeros(self._going.size, rows.shape[1])
        return blank.index_copy(0, self._places, rows).view(*self._going.shape, -1)

    def unpad(self, padded: Tensor) -> Tensor:
        """Padding comes after a run's rows and is dropped here, so it reaches no output and no loss."""
        return padded.flatten(0, 1).index_select(0, self._places)


def _array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()


def _room(*shape: int) -> Array:
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()  # torch starts it on a cache line


class _Unrolled(torch.autograd.Function):
    """`kernels.recurrent` as a step of autograd. The first state is stored data, and gets no gradient."""

    @staticmethod
    def forward(ctx: Any, drive: Tensor, weight: Tensor, bias: Tensor | None, first: Array, runs: fused.Runs) -> Tensor:
        (n, gates), (parts, n_runs, size) = drive.shape, first.shape
        ctx.runs, ctx.tape = runs, fused.Tape(_room(n, 4 * size), _room(n, size), _room(n * (parts - 1), size))
        ctx.save_for_backward(weight)
        out, offset = _room(n, size), np.zeros(gates, np.float32) if bias is None else _array(bias)
        product.transpose(_array(weight), mirror := _room(size, gates))
        fused.forward(runs, _array(drive), mirror, offset, first.copy(), _room(n_runs, gates), ctx.tape, out, False)
        return torch.from_numpy(out)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, n_runs = _array(*ctx.saved_tensors), len(ctx.runs.starts)
        (gates, size), n = weight.shape, len(by_out)
        by_drive, by_weight = _room(n, gates), _room(gates, size)
        by_echo = by_drive if gates == 4 * size else _room(n, gates)
        room = np.zeros((2, n_runs, size), np.float32), _room(n_runs, gates)
        fused.backward(ctx.runs, _array(by_out), weight, ctx.tape, *room, by_drive, by_echo)
        product.multiply_transposed(by_echo, ctx.tape.hidden, False, by_weight)
        by_bias = torch.from_numpy(by_echo).sum(0) if ctx.needs_input_grad[2] else None
        return torch.from_numpy(by_drive), torch.from_numpy(by_weight), by_bias, None, None


def _suits_kernels(x: Tensor) -> bool:
    """Like oneDNN's, these kernels have no second derivative, so the switch that turns those off holds for them."""
    plain = x.device.type == "cpu" and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and bool(torch.backends.mkldnn.enabled)


class Recurrent(nn.Module):
    def __init__(self, kind: str, inputs: int, hidden: int, layers: int, options: dict[str, Any]) -> None:
        super().__init__()
        self.rnn = (nn.LSTM if kind == "lstm" else nn.GRU)(inputs, hidden, layers, **options)
        self._shape = (2 if kind == "lstm" else 1, layers, hidden)

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step of every row: its output, and its next state."""
        # The cells cost a fraction of a call to the whole module, which sets up for a long sequence.
        parts, layers = state.split(self._shape[2], dim=1), self._shape[1]
        hidden, cells = [], []
        all_weights: Any = self.rnn.all_weights
        for layer, weights in enumerate(all_weights):
            if self._shape[0] == 2:
                x, cell = torch.lstm_cell(x, (parts[layer], parts[layers + layer]), *weights)
                cells.append(cell)
            else:
                x = torch.gru_cell(x, parts[layer], *weights)
            hidden.append(x)
        return x, torch.cat(hidden + cells, dim=1)

    def forward(self, x: Tensor, state: Tensor, chunks: Chunks) -> Tensor:
        """The output at every row of every chunk. Only the `state` before each chunk's first row is read."""
        first = state[chunks.firsts].unflatten(1, self._shape).permute(1, 2, 0, 3).contiguous()
        if not _suits_kernels(x):
            if x.is_cpu and torch.is_autocast_enabled("cpu"):  # or torch picks oneDNN, even on a CPU without bfloat16
                x = x.to(torch.get_autocast_dtype("cpu"))
            padded, _ = self.rnn(chunks.pad(x), tuple(first) if len(first) == 2 else first[0])
            return chunks.unpad(padded)
        all_weights: Any = self.rnn.all_weights
        for layer, (of_input, of_state, *biases) in enumerate(all_weights):
            input_bias, state_bias = biases or (None, None)
            x = functional.dropout(x, self.rnn.dropout, self.training) if layer else x
            drive = functional.linear(x, of_input, input_bias)
            x = _Unrolled.apply(drive, of_state, state_bias, _array(first[:, layer]), chunks.runs)  # type: ignore[no-untyped-call]
        return x
