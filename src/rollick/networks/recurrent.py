"""LSTM and GRU layers whose state is one stored vector per row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollick.spaces.tree import Array


def state_width(kind: str, hidden: int, layers: int) -> int:
    return (2 if kind == "lstm" else 1) * layers * hidden


class Chunks:
    """Moves rows between runs laid end to end, `[rows, n]`, and runs side by side, `[longest, runs, n]`."""

    def __init__(self, lengths: Array, device: torch.device) -> None:
        starts = np.cumsum(lengths) - lengths
        run = np.repeat(np.arange(len(lengths)), lengths)
        self.shape = (int(lengths.max()), len(lengths))
        self.starts = torch.from_numpy(starts).to(device)
        self._places = torch.from_numpy((np.arange(len(run)) - starts[run]) * len(lengths) + run).to(device)

    def pad(self, rows: Tensor) -> Tensor:
        blank = rows.new_zeros(self.shape[0] * self.shape[1], rows.shape[1])
        return blank.index_copy(0, self._places, rows).view(*self.shape, -1)

    def unpad(self, padded: Tensor) -> Tensor:
        """Padding comes after a run's rows and is dropped here, so it reaches no output and no loss."""
        return padded.flatten(0, 1).index_select(0, self._places)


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
        first = state[chunks.starts].unflatten(1, self._shape).permute(1, 2, 0, 3).contiguous()
        padded, _ = self.rnn(chunks.pad(x), tuple(first) if len(first) == 2 else first[0])
        return chunks.unpad(padded)
