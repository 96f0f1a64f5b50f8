"""LSTM and GRU layers whose state is one stored vector per row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollick.kernels.program import call
from rollick.kernels.recurrent import TAPE_PARTS, room_for


def state_width(kind: str, hidden: int, layers: int) -> int:
    return (2 if kind == "lstm" else 1) * layers * hidden


class _Padding:
    """Runs of consecutive rows that lie end to end, and the same runs side by side.

    Attributes:
        firsts: The first row of each run.
    """

    def __init__(self, opens: Tensor) -> None:
        starts = np.flatnonzero(opens.cpu().numpy())
        lengths = np.diff(starts, append=len(opens))
        runs = np.repeat(np.arange(len(starts)), lengths)
        self._shape = int(lengths.max()), len(starts)
        self._places = torch.from_numpy((np.arange(len(opens)) - starts[runs]) * len(starts) + runs).to(opens.device)
        self.firsts = torch.from_numpy(starts).to(opens.device)

    def pad(self, rows: Tensor) -> Tensor:
        """From `[rows, n]` to the runs side by side, `[longest, runs, n]`."""
        blank = rows.new_zeros(self._shape[0] * self._shape[1], rows.shape[1])
        return blank.index_copy(0, self._places, rows).view(*self._shape, -1)

    def unpad(self, padded: Tensor) -> Tensor:
        """Padding comes after a run's rows and is dropped here, so it reaches no output and no loss."""
        return padded.flatten(0, 1).index_select(0, self._places)


def _run_kernel(name: str, widths: tuple[int, int], weight: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """One of `kernels.recurrent`'s operations: two results with these widths, as long as the last input."""
    n, (gates, size) = len(inputs[-1]), weight.shape
    first, second, room = (torch.empty(shape) for shape in ((n, widths[0]), (n, widths[1]), (room_for(n, size),)))
    call(name, [tensor.detach().contiguous().numpy() for tensor in (first, second, room, *inputs)], [n, size, gates])
    return first, second


def _unroll(drive: Tensor, weight: Tensor, bias: Tensor, first: Tensor, opens: Tensor) -> tuple[Tensor, Tensor]:
    size = weight.shape[1]
    return _run_kernel("unroll", (size, TAPE_PARTS * size), weight, drive, weight.T, bias, first, opens)


def _unroll_backward(by_out: Tensor, weight: Tensor, tape: Tensor, opens: Tensor) -> tuple[Tensor, Tensor]:
    gates, size = weight.shape
    return _run_kernel(
        "unroll_backward", (gates, 0 if gates == 4 * size else gates), weight, by_out, weight, tape, opens
    )


# As operations of torch's, the kernels are one step each for autograd, and for the fused engine's tracer.
_LIBRARY = torch.library.Library("rollick", "DEF")
_LIBRARY.define("unroll(Tensor drive, Tensor weight, Tensor bias, Tensor first, Tensor opens) -> (Tensor, Tensor)")
_LIBRARY.define("unroll_backward(Tensor by_out, Tensor weight, Tensor tape, Tensor opens) -> (Tensor, Tensor)")
_LIBRARY.impl("unroll", _unroll, "CPU")
_LIBRARY.impl("unroll_backward", _unroll_backward, "CPU")


class _Unrolled(torch.autograd.Function):
    """One layer over runs of rows. The first state is stored data, and gets no gradient."""

    @staticmethod
    def forward(ctx: Any, drive: Tensor, weight: Tensor, bias: Tensor, first: Tensor, opens: Tensor) -> Tensor:
        out, tape = torch.ops.rollick.unroll(drive, weight, bias, first, opens)
        ctx.save_for_backward(weight, tape, opens)
        return out  # type: ignore[no-any-return]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, tape, opens = ctx.saved_tensors
        by_drive, by_echo = torch.ops.rollick.unroll_backward(by_out, weight, tape, opens)
        by_echo = by_echo if by_echo.numel() else by_drive
        return by_drive, by_echo.T @ tape[:, : weight.shape[1]], by_echo.sum(0), None, None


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

    def forward(self, x: Tensor, state: Tensor, opens: Tensor) -> Tensor:
        """The output at every row. `opens` is 1 at each run's first row, and only there is `state` read."""
        states = state.unflatten(1, self._shape)
        if not _suits_kernels(x):
            if x.is_cpu and torch.is_autocast_enabled("cpu"):  # or torch picks oneDNN, even on a CPU without bfloat16
                x = x.to(torch.get_autocast_dtype("cpu"))
            padding = _Padding(opens)
            first = states[padding.firsts].permute(1, 2, 0, 3).contiguous()
            padded, _ = self.rnn(padding.pad(x), tuple(first) if len(first) == 2 else first[0])
            return padding.unpad(padded)
        all_weights: Any = self.rnn.all_weights
        for layer, (of_input, of_state, *biases) in enumerate(all_weights):
            input_bias, state_bias = biases or (None, of_state.new_zeros(len(of_state)))
            x = functional.dropout(x, self.rnn.dropout, self.training) if layer else x
            drive = functional.linear(x, of_input, input_bias)
            x = _Unrolled.apply(drive, of_state, state_bias, states[:, :, layer], opens)  # type: ignore[no-untyped-call]
        return x
