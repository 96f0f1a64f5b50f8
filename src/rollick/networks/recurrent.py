"""LSTM and GRU layers whose state is one stored vector per row.

In training, a batch is *runs* of consecutive rows, laid end to end. `kernels.recurrent` unrolls those on the CPU, and
defines the words drive, echo and tape. Elsewhere the runs are padded, for torch's own layers.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollick import checks
from rollick.errors import ConfigError
from rollick.kernels.program import call
from rollick.kernels.recurrent import TAPE_PARTS, scratch_floats
from rollick.networks.devices import to_tensor

_STATE_PARTS = {"lstm": 2, "gru": 1}
"""The vectors in one layer's state: its last output, and in an LSTM its cell."""


def state_width(kind: str, hidden: int, layers: int) -> int:
    """The number of floats in the state of an "lstm" or "gru" that has `layers` layers of `hidden` units."""
    return _STATE_PARTS[kind] * layers * hidden


def check_lstm_kwargs(name: str, value: object) -> dict[str, Any]:
    """Check the further arguments of an LSTM or GRU."""
    options = checks.mapping(name, value)
    if unknown := set(options) - {"bias", "dropout"}:
        raise ConfigError(f"{name} has {sorted(unknown)}, but only 'bias' and 'dropout' can be honoured.")
    checks.share(f"{name}['dropout']", options.get("dropout", 0))
    checks.flag(f"{name}['bias']", options.get("bias", True))
    return options


class Recurrent(nn.Module):
    """An LSTM or GRU whose state is one vector: each layer's last output, and then in an LSTM each layer's cell.

    Args:
        kind: "lstm" or "gru".
        inputs: The width of the input.
        hidden: The units in each layer.
        layers: The number of layers.
        options: Further arguments of `nn.LSTM` or `nn.GRU`.

    Attributes:
        rnn: Torch's module, which holds the weights.
    """

    def __init__(self, kind: str, inputs: int, hidden: int, layers: int, options: dict[str, Any]) -> None:
        super().__init__()
        self._is_lstm = kind == "lstm"
        rnn_class = nn.LSTM if self._is_lstm else nn.GRU
        self.rnn = rnn_class(inputs, hidden, layers, **options)
        self._state_shape = (_STATE_PARTS[kind], layers, hidden)

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Take one step in every row, and return the output, `[B, hidden]`, and the next state, `[B, state width]`."""
        # The cells cost a fraction of a call to the whole module, which sets up for a long sequence.
        _, n_layers, n_units = self._state_shape
        parts = state.split(n_units, dim=1)
        outputs = []
        cells = []
        all_weights: Any = self.rnn.all_weights  # for each layer, two matrices and any biases
        for layer, weights in enumerate(all_weights):
            if self._is_lstm:
                x, cell = torch.lstm_cell(x, (parts[layer], parts[n_layers + layer]), *weights)
                cells.append(cell)
            else:
                x = torch.gru_cell(x, parts[layer], *weights)
            outputs.append(x)
        return x, torch.cat(outputs + cells, dim=1)

    def forward(self, x: Tensor, state: Tensor, opens: Tensor) -> Tensor:
        """The output at every row of some runs, `[B, hidden]`.

        Args:
            x: Each row's input, `[B, inputs]`.
            state: The state before each row, `[B, state width]`. Only that of a run's first row is read.
            opens: 1 at each run's first row, and else 0, `[B]`.
        """
        states = state.unflatten(1, self._state_shape)  # [B, parts, layers, hidden]
        if _suits_kernels(x):
            return self._unroll_with_kernels(x, states, opens)
        return self._unroll_with_padding(x, states, opens)

    def _unroll_with_kernels(self, x: Tensor, states: Tensor, opens: Tensor) -> Tensor:
        for layer, (input_weight, state_weight, *biases) in enumerate(self.rnn.all_weights):
            input_bias: Tensor | None
            state_bias: Tensor
            if biases:
                input_bias, state_bias = biases
            else:
                input_bias = None
                state_bias = state_weight.new_zeros(len(state_weight))
            if layer > 0:
                x = functional.dropout(x, self.rnn.dropout, self.training)
            drive = functional.linear(x, input_weight, input_bias)
            x = _Unrolled.apply(drive, state_weight, state_bias, states[:, :, layer], opens)  # type: ignore[no-untyped-call]
        return x

    def _unroll_with_padding(self, x: Tensor, states: Tensor, opens: Tensor) -> Tensor:
        if x.is_cpu and torch.is_autocast_enabled("cpu"):  # or torch picks oneDNN, even on a CPU without bfloat16
            x = x.to(torch.get_autocast_dtype("cpu"))
        padding = _Padding(opens, x.device)
        first_states = states[padding.first_rows].permute(1, 2, 0, 3).contiguous()  # [parts, layers, runs, hidden]
        padded_input = padding.pad(x)
        padded_output, _ = self.rnn(padded_input, tuple(first_states) if self._is_lstm else first_states[0])
        return padding.unpad(padded_output)


def _suits_kernels(x: Tensor) -> bool:
    """Whether the kernels can unroll this input, which takes plain float32 on the CPU."""
    is_plain = x.device.type == "cpu" and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    # Like oneDNN's, these kernels have no second derivative, so the switch that turns those off holds for them.
    return is_plain and bool(torch.backends.mkldnn.enabled)


class _Padding:
    """Converts between runs that lie end to end, and the same runs side by side as torch's layers take them.

    Attributes:
        first_rows: The first row of each run.
    """

    def __init__(self, opens: Tensor, device: torch.device) -> None:
        first_rows = np.flatnonzero(opens.cpu().numpy())
        lengths = np.diff(first_rows, append=len(opens))
        self._n_runs = len(first_rows)
        self._longest = int(lengths.max())
        run_of_row = np.repeat(np.arange(self._n_runs), lengths)
        step_of_row = np.arange(len(opens)) - first_rows[run_of_row]
        self._padded_places = to_tensor(step_of_row * self._n_runs + run_of_row, device)
        self.first_rows = to_tensor(first_rows, device)

    def pad(self, rows: Tensor) -> Tensor:
        """Turn `[B, n]` into `[longest, runs, n]`, with zeros after the end of each run."""
        blank = rows.new_zeros(self._longest * self._n_runs, rows.shape[1])
        return blank.index_copy(0, self._padded_places, rows).view(self._longest, self._n_runs, -1)

    def unpad(self, padded: Tensor) -> Tensor:
        """Undo `pad`. Padding comes after a run's rows and is dropped here, so it reaches no output and no loss."""
        return padded.flatten(0, 1).index_select(0, self._padded_places)


def _run_kernel(name: str, weight: Tensor, inputs: list[Tensor], widths: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Run one of `kernels.recurrent`'s operations for a layer with this recurrent `weight`.

    The last of the `inputs` is `opens`. The two results have a line for each row, and these `widths`.
    """
    n_rows = len(inputs[-1])
    n_gates, n_units = weight.shape
    first_result, second_result = (torch.empty(n_rows, width) for width in widths)
    scratch = torch.empty(scratch_floats(n_rows, n_units))
    operands = [tensor.detach().contiguous().numpy() for tensor in (first_result, second_result, scratch, *inputs)]
    call(name, operands, [n_rows, n_units, n_gates])
    return first_result, second_result


def _unroll(drive: Tensor, weight: Tensor, bias: Tensor, first: Tensor, opens: Tensor) -> tuple[Tensor, Tensor]:
    """One layer's outputs, `[B, units]`, and the tape for its gradient. `first` has the state that starts each run."""
    n_units = weight.shape[1]
    inputs = [drive, weight.T, bias, first, opens]
    return _run_kernel("unroll", weight, inputs, widths=(n_units, TAPE_PARTS * n_units))


def _unroll_backward(by_out: Tensor, weight: Tensor, tape: Tensor, opens: Tensor) -> tuple[Tensor, Tensor]:
    """From the gradient by a layer's outputs, those by its drive and by its echo, each `[B, gates]`.

    In an LSTM the two are equal, so the second is left empty.
    """
    n_gates, n_units = weight.shape
    is_lstm = n_gates == 4 * n_units
    inputs = [by_out, weight, tape, opens]
    return _run_kernel("unroll_backward", weight, inputs, widths=(n_gates, 0 if is_lstm else n_gates))


# As operations of torch's, the kernels are one step each for autograd, and for the fused engine's tracer.
_LIBRARY = torch.library.Library("rollick", "DEF")
_LIBRARY.define("unroll(Tensor drive, Tensor weight, Tensor bias, Tensor first, Tensor opens) -> (Tensor, Tensor)")
_LIBRARY.define("unroll_backward(Tensor by_out, Tensor weight, Tensor tape, Tensor opens) -> (Tensor, Tensor)")
_LIBRARY.impl("unroll", _unroll, "CPU")
_LIBRARY.impl("unroll_backward", _unroll_backward, "CPU")


class _Unrolled(torch.autograd.Function):
    """One layer over runs of rows, with its gradient. The first state is stored data, and gets no gradient."""

    @staticmethod
    def forward(ctx: Any, drive: Tensor, weight: Tensor, bias: Tensor, first: Tensor, opens: Tensor) -> Tensor:
        results: tuple[Tensor, Tensor] = torch.ops.rollick.unroll(drive, weight, bias, first, opens)
        outputs, tape = results
        ctx.save_for_backward(weight, tape, opens)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, tape, opens = ctx.saved_tensors
        by_drive, by_echo = torch.ops.rollick.unroll_backward(by_out, weight, tape, opens)
        if not by_echo.numel():  # an LSTM
            by_echo = by_drive
        n_units = weight.shape[1]
        by_weight = by_echo.T @ tape[:, :n_units]  # the tape starts with the output before each row
        by_bias = by_echo.sum(0)
        return by_drive, by_weight, by_bias, None, None
