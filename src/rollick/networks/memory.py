"""Memory for the policies that learn from replay. It lies within their encoders, so no loss has to know of it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.layout import Column
from rollick.experience.views import View
from rollick.networks.batches import PolicyBatch
from rollick.networks.blueprint import Blueprint, NormalizeOptions, PolicySettings
from rollick.networks.encoders import Encoder, UserEncoder
from rollick.networks.policy import Policy
from rollick.networks.recurrent import Recurrent, check_lstm_kwargs, state_width
from rollick.settings import setting


@dataclasses.dataclass(kw_only=True)
class MemorySettings(PolicySettings):
    """The `policy_kwargs` that DQN, SAC and their kin all take."""

    refused: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("max_seq_len", "burn_in"), "it is a setting of the algorithm"),
        **dict.fromkeys(("shared_lstm", "enable_critic_lstm"), "off-policy, each encoder has a memory of its own"),
    }

    lstm_hidden_size: int = setting(64, checks.whole(), "The number of units in each LSTM or GRU layer.")
    n_lstm_layers: int = setting(1, checks.whole(), "The number of LSTM or GRU layers.")
    lstm_kwargs: dict[str, Any] = setting(
        {}, check_lstm_kwargs, "The arguments `bias` and `dropout` of the LSTM or GRU."
    )


class History(list[Tensor]):
    """The input of a `RecurrentEncoder`: as a list, what `Inputs` made of S steps.

    Attributes:
        state: The state of all the policy's memories before each step, `[S, width]`.
        opens: If the steps are runs laid end to end, 1 at each run's first, `[S]`. None if each step stands alone.
        places: The steps whose features are wanted, `[B]`, or None for all.
        next_states: If each step stands alone, the state after it of each encoder that has run, by its `index`.
    """

    def __init__(self, encoded: list[Tensor], state: Tensor, opens: Tensor | None, places: Tensor | None) -> None:
        super().__init__(encoded)
        self.state = state
        self.opens = opens
        self.places = places
        self.next_states: dict[int, Tensor] = {}


def joined(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    """One input for an encoder, with the rows of a replayed batch and then those of its next states."""
    if isinstance(first, History) and isinstance(second, History):
        assert first.places is not None
        assert second.places is not None
        return History(first, first.state, first.opens, torch.cat([first.places, second.places]))
    return [torch.cat(parts) for parts in zip(first, second, strict=True)]


class RecurrentEncoder(nn.Module):
    """An encoder with an LSTM or GRU after it. The features are the encoder's own, and beside them the memory's.

    Attributes:
        present: The encoder of one step.
        index: Which of the equal parts of the policy's state is this memory's.
        features_dim: The width of the features.
    """

    def __init__(self, present: Encoder | UserEncoder, kind: str, settings: MemorySettings, index: int) -> None:
        super().__init__()
        n_units = settings.lstm_hidden_size
        self.present = present
        self.memory = Recurrent(kind, present.features_dim, n_units, settings.n_lstm_layers, settings.lstm_kwargs)
        self.index = index
        self.features_dim = present.features_dim + n_units
        self._state_width = state_width(kind, n_units, settings.n_lstm_layers)

    def forward(self, history: list[Tensor]) -> Tensor:
        """The features, `[B, features_dim]`."""
        if not isinstance(history, History):
            raise ConfigError("A network with memory needs the state too. Give it policy.encoded_inputs(batch).")
        present = self.present(list(history))
        state = history.state.narrow(1, self.index * self._state_width, self._state_width)
        if history.opens is None:
            remembered, history.next_states[self.index] = self.memory.step(present, state)
        else:
            remembered = self.memory(present, state, history.opens)
        features = torch.cat([present, remembered], dim=1)
        return features if history.places is None else features.index_select(0, history.places)


class RememberingPolicy(Policy):
    """The base of a policy whose encoders each have an LSTM or GRU, if its name asks for one.

    In acting, every memory takes a step, and the row stores their state. In training, each is unrolled over the
    batch's runs from the states that were stored. A target network starts from the state of its online one.

    Args:
        n_encoders: How many encoders the subclass makes with `make_encoder`, not counting copies in targets.

    Attributes:
        state_column: With memory, the name of the column in which each row stores the state after its step.
    """

    _settings: MemorySettings
    _memory_kind: str | None = None

    def __init__(
        self, plan: Blueprint[MemorySettings, NormalizeOptions], own_columns: Mapping[str, Column], n_encoders: int
    ) -> None:
        settings = plan.settings
        self._memory_kind = plan.memory
        if plan.memory is None:
            names = ("lstm_hidden_size", "n_lstm_layers", "lstm_kwargs")
            settings.require_defaults(names, "a policy with memory, such as 'MlpLstmPolicy'")
        else:
            width = n_encoders * state_width(plan.memory, settings.lstm_hidden_size, settings.n_lstm_layers)
            self.state_column = f"state_{width}"  # so that policies with states of other widths can play in one game
            self.columns = {**self.columns, self.state_column: np.zeros(width, np.float32)}
            self.views = {**self.views, f"last_{self.state_column}": View(self.state_column, -1)}
        super().__init__(plan, own_columns)

    @property
    def has_recurrent_state(self) -> bool:
        """Whether the policy has an LSTM or GRU, which is trained on runs of consecutive rows."""
        return self._memory_kind is not None

    def make_encoder(self, index: int) -> Encoder | UserEncoder | RecurrentEncoder:
        """A new encoder with weights of its own. `index` counts the policy's encoders from 0."""
        encoder = self._make_encoder()
        if self._memory_kind is None:
            return encoder
        return RecurrentEncoder(encoder, self._memory_kind, self._settings, index)

    def encoded_inputs(self, batch: PolicyBatch) -> list[Tensor]:
        """The encoders' input. With memory it is a `History`, which for a replayed batch covers all its runs."""
        if self._memory_kind is None:
            return super().encoded_inputs(batch)
        steps, places = getattr(batch, "unroll", None) or (batch, None)  # a plain dict lacks these attributes
        opens = getattr(steps, "opens", None)
        return History(super().encoded_inputs(steps), steps[f"last_{self.state_column}"], opens, places)

    def acting_inputs(self, batch: PolicyBatch) -> list[Tensor]:
        """The encoders' input for rows that wait for an action."""
        return self.inputs(batch) if self._memory_kind is None else self.encoded_inputs(batch)

    def state_after(self, encoded: list[Tensor], *encoders: nn.Module) -> dict[str, Tensor]:
        """The columns that rows store of the memories in `encoders`. Those that haven't read `encoded` yet now do."""
        if not isinstance(encoded, History) or encoded.opens is not None:  # runs are for training
            return {}
        for encoder in encoders:
            if encoder.index not in encoded.next_states:
                encoder(encoded)
        states = [encoded.next_states[index] for index in sorted(encoded.next_states)]
        return {self.state_column: torch.cat(states, dim=1)}
