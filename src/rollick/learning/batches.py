"""What a loss is given. Each attribute is read when it is first used."""

import functools
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rollick import checks
from rollick.errors import ConfigError
from rollick.networks.batches import LAST_ROWS, PolicyBatch, Rows, StepNoise
from rollick.networks.continuous import ContinuousPolicy
from rollick.networks.distributions import Actions
from rollick.networks.policy import Policy


class Minibatch(PolicyBatch):
    """The rows of one gradient step. As a dict it holds `"obs"`, `"mask"` where there is one, and every view."""

    def __init__(self, rows: Rows, policy: Policy) -> None:
        super().__init__(rows, policy.view_readers(rows.table.layout, training=True))
        self._policy = policy

    @functools.cached_property
    def actions(self) -> Actions:
        """Each choice's index from 0 as int64 `[B, choices]`, real numbers as `[B, reals]`, or with both that pair.

        For SAC, TD3 and DDPG the reals are mapped from their limits to [-1, 1]. Otherwise they are as the policy drew
        them, before any squashing or clipping.
        """
        spec = self._policy.space_spec.action
        choices = []
        reals = []
        for leaf, stored in zip(spec.tree.leaves, self.rows.stored("action"), strict=True):
            values = stored.reshape(len(stored), -1)
            starts = [start for start, _ in leaf.categories()]
            if starts:
                first_options = self.rows.from_host(("first options", *starts), functools.partial(torch.tensor, starts))
                choices.append(values.long() - first_options)
            else:
                reals.append(values.float())
        if not spec.n_reals:
            return torch.cat(choices, dim=1)
        drawn = self._as_drawn(reals)
        if not choices:
            return drawn
        return torch.cat(choices, dim=1), drawn

    def _as_drawn(self, reals: list[Tensor]) -> Tensor:
        """The real numbers of the actions in the policy's own units, from the leaves that the environment was given."""
        has_own_column = "draw" in self._policy.action_head.columns
        drawn = self.rows.stored("draw")[0] if has_own_column else torch.cat(reals, dim=1)
        if not isinstance(self._policy, ContinuousPolicy):
            return drawn
        spec = self._policy.space_spec.action
        low = self.rows.from_host("lowest action", lambda: torch.from_numpy(spec.low.astype(np.float32)))
        high = self.rows.from_host("highest action", lambda: torch.from_numpy(spec.high.astype(np.float32)))
        return torch.where(high > low, 2 * (drawn.clamp(low, high) - low) / (high - low) - 1, 0)

    def normal(self, n: int) -> Tensor:
        """`[B, n]` standard normal numbers from the seed, new at every call. On the CPU, both engines draw the same."""
        return self.rows.normal(checks.whole(0)("n", n), StepNoise(next(self.rows.purposes)))


class RolloutBatch(Minibatch):
    """A minibatch of an on-policy algorithm. These attributes are `[B]`."""

    @functools.cached_property
    def advantages(self) -> Tensor:
        """Each row's advantage, by generalised advantage estimation and not standardised."""
        return self.rows.column("advantage")

    @functools.cached_property
    def returns(self) -> Tensor:
        """The critic's targets."""
        return self.rows.column("returns")

    @functools.cached_property
    def old_values(self) -> Tensor:
        """The critic's values before this update."""
        return self.rows.column("value")

    @functools.cached_property
    def old_log_prob(self) -> Tensor:
        """The log-probability of each action before this update."""
        return self.rows.stored("log_prob")[0]


class ReplayBatch(Minibatch):
    """A minibatch of an off-policy algorithm. A row's target is `rewards + discounts * value(next)`."""

    def __init__(self, rows: Rows, policy: Policy) -> None:
        super().__init__(rows, policy)
        self._errors: list[Tensor] = []  # it is shared with the batches that `replace` makes

    @functools.cached_property
    def rewards(self) -> Tensor:
        """`[B]`: the discounted sum over each row's window of up to `n_steps` steps."""
        return self.rows.column("reward")

    @functools.cached_property
    def discounts(self) -> Tensor:
        """`[B]`: gamma to the power of the window's length, and 0 after a termination."""
        return self.rows.column("discount")

    @functools.cached_property
    def weights(self) -> Tensor:
        """`[B]`: the importance weights of prioritised replay, and else ones."""
        return self.rows.column("weight")

    @functools.cached_property
    def next(self) -> PolicyBatch:
        """The states that follow the windows, for the networks. A final state without a legal option has them all."""
        rows = replace(self.rows, numbers=LAST_ROWS, ahead=1)
        following = PolicyBatch(rows, self._policy.view_readers(rows.table.layout, training=True))
        if "mask" in following:
            sizes = [n_options for _, n_options in self._policy.space_spec.action.choices]
            masks = [mask | ~mask.any(1, keepdim=True) for mask in following["mask"].split(sizes, dim=1)]
            following["mask"] = torch.cat(masks, dim=1)
        return following

    def set_errors(self, errors: Tensor) -> None:
        """Give each row's error, `[B]`. With `prioritized_replay`, its size decides how often the row is drawn."""
        if not isinstance(errors, Tensor) or errors.shape != (len(self.rows),):
            found = f"the shape {tuple(errors.shape)}" if isinstance(errors, Tensor) else f"{errors!r:.80}"
            raise ConfigError(
                f"set_errors needs a tensor with one number for each of {len(self.rows)} rows, not {found}."
            )
        self._errors[:] = [errors.detach()]

    @property
    def given_errors(self) -> Tensor | None:
        """What `set_errors` was last given, if it was called."""
        return self._errors[0] if self._errors else None
