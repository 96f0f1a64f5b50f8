"""A policy on the fused engine: its programs for acting and for other functions of rows, kept true to its Python."""

import functools
import warnings
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick.engines.fused import checking
from rollick.engines.fused.graph import UntraceableError
from rollick.engines.fused.row_trace import CHECKED_ROWS, COLUMN_PREFIX, NamedRowFunction, RowTrace
from rollick.errors import ConfigError
from rollick.experience.table import Table
from rollick.networks.batches import PolicyBatch
from rollick.networks.policy import Policy, RowFunction, Runner
from rollick.networks.torch_actor import WRITTEN_BY_DECIDE, TorchActor
from rollick.sampling.policy_actor import LOG_STD, NOISE, OUTPUTS, FusedActor, PolicyActor
from rollick.spaces.tree import Array, Tree

_LARGE_CONVOLUTIONS = 2e6
"""Multiply-adds for one row. Beyond this, torch's own convolutions are faster."""
_MANY_TRACES = 20


def _can_store(tensor: Tensor, tree: Tree, n_rows: int) -> bool:
    """Whether a program can write this tensor, of `n_rows` rows, to a column with this tree."""
    leaf = tree.leaves[0]
    if not tree.is_flat or tensor.shape != (n_rows, *leaf.shape) or leaf.dtype == np.float16:
        return False
    return leaf.dtype.char in "fd" or torch.from_numpy(np.zeros(0, leaf.dtype)).dtype == tensor.dtype


def _acting_results(greedy: bool, policy: Policy, batch: PolicyBatch) -> dict[str, Tensor]:
    """The policy's outputs for acting, by the names of the ports that a `FusedActor` reads, and its own columns."""
    outputs, log_std, noise, columns = policy.acting_outputs(batch, greedy)
    declared = {name: column for name, column in policy.action_head.columns.items() if name not in WRITTEN_BY_DECIDE}
    if columns.keys() != declared.keys():
        raise UntraceableError(f"it returns the columns {sorted(columns)}, but declares {sorted(declared)}")
    results = {OUTPUTS: outputs}
    for name, tensor in columns.items():
        if not _can_store(tensor, declared[name].tree, len(outputs)):
            raise UntraceableError(f"its column {name!r} isn't one array of the declared shape and type")
        results[COLUMN_PREFIX + name] = tensor
    if log_std is not None and log_std.numel():
        results[LOG_STD] = log_std.expand(len(outputs), -1)
    if noise is not None:
        results[NOISE] = noise
    return results


def _numbered_results(function: RowFunction, policy: Policy, batch: PolicyBatch) -> dict[str, Tensor]:
    return {f"result {index}": tensor for index, tensor in enumerate(function(policy, batch))}


class FusedRunner(Runner):
    """Runs a policy as programs for as long as it can be traced, and from then on with torch.

    Args:
        is_required: Whether the user asked for this engine, so that what it can't run is an error.

    Attributes:
        has_learnt: Whether an update has run on this engine.
    """

    engine = "fused"

    def __init__(self, policy: Policy, is_required: bool) -> None:
        reason = "it was asked for" if is_required else "the networks and losses compile, on the CPU"
        super().__init__(policy, reason)
        self._is_required = is_required
        # An actor's key is whether it is greedy. That of another function is the function and its `ahead`.
        self._traces: dict[Hashable, RowTrace] = {}
        self._retraces: dict[Hashable, deque[float]] = {}  # the `work` at each of a program's latest changes
        self.has_learnt = False

    def __getstate__(self) -> Mapping[str, Any]:
        return {**super().__getstate__(), "_traces": {}, "_retraces": {}}

    def give_up(self, reason: str, is_expected: bool = False) -> None:
        """Go on with torch, because of the clause `reason`.

        Unless that `is_expected`, a model that has learnt on this engine warns of it.

        Raises:
            ConfigError: The user asked for the fused engine.
        """
        if self._is_required:
            raise ConfigError(f"engine='fused' can't be used, since {reason}. Use engine='auto' or 'torch'.")
        if self.has_learnt and not is_expected:
            warnings.warn(f"The model goes on with the torch engine, which is slower, since {reason}.", stacklevel=2)
        self.engine = "torch"
        self.reason = reason
        self._traces = {}
        for greedy, actor in self._actors.items():
            actor.hand_over(TorchActor(self.policy, greedy))

    def note_change(self, key: Hashable, change: str, work: float) -> None:
        """Note that the program with this key is to be traced again because of `change`, and warn if that is frequent.

        `work` measures all that programs like it have done so far, in units that each repay about one trace.

        Raises:
            UntraceableError: It changes so often that torch is faster.
        """
        history = self._retraces.setdefault(key, deque(maxlen=_MANY_TRACES))
        reaches_many = len(history) == _MANY_TRACES - 1
        history.append(work)
        advice = "Keep a number that moves in a tensor and change that in place, or read it with self.now in a loss"
        is_too_often = len(history) == _MANY_TRACES and work - history[0] < _MANY_TRACES / 2
        if is_too_often and not self._is_required:
            raise UntraceableError(f"{change} changes so often that tracing costs more than it saves. {advice}")
        if reaches_many:
            message = (
                f"The model has been traced {_MANY_TRACES} times, the last because {change} had changed. {advice}."
            )
            warnings.warn(message, stacklevel=2)

    def refresh(self) -> None:
        super().refresh()
        self.keep_actors_true()

    @property
    def watches_users_code(self) -> bool:
        """Whether any of the policy's traces has code of the user's, which may read what changes at any time."""
        return any(trace.watch.has_users_code for trace in self._traces.values())

    def keep_actors_true(self) -> None:
        """Trace again those actors whose Python has changed. Without a `refresh`, only the user's code can have."""
        for greedy, actor in self._actors.items():
            if self.engine == "torch":
                return
            is_stale = greedy not in self._traces or self._is_stale(greedy)
            if is_stale or self._traces[greedy].storing_program is not getattr(actor.current, "program", None):
                actor.hand_over(self._make_actor(greedy))

    def _is_stale(self, key: Hashable) -> bool:
        """Whether the Python behind the trace with this key has changed. If so, the trace is dropped."""
        trace = self._traces[key]
        if trace.edits_seen == self.edits and not trace.watch.has_users_code:
            return False
        trace.edits_seen = self.edits
        change = trace.change()
        if change is None:
            return False
        del self._traces[key]
        try:
            self.note_change(key, change, self.policy.version)
        except UntraceableError as error:
            self.give_up(str(error))
        return True

    def _traced(self, key: Hashable, function: NamedRowFunction, ahead: int) -> RowTrace | None:
        """The trace with this key, made anew if it is missing or stale. None if the policy has to run on torch."""
        is_stale = key not in self._traces or self._is_stale(key)
        if self.engine == "fused" and is_stale:
            try:
                trace = RowTrace(self.policy, function, ahead)
                if trace.convolution_work > _LARGE_CONVOLUTIONS and not self._is_required:
                    self.give_up("torch is faster for convolutions this large")
                    return None
                trace.require_separate_rows()
            except UntraceableError as error:
                self.give_up(f"the policy can't be compiled: {error}")
            else:
                self._traces[key] = trace
        return self._traces.get(key)

    def _make_actor(self, greedy: bool) -> PolicyActor:
        trace = self._traced(greedy, functools.partial(_acting_results, greedy), ahead=0)
        if trace is None:
            return super()._make_actor(greedy)
        return FusedActor(self.policy.action_head, greedy, trace.storing_program)

    def each_row(self, function: RowFunction, table: Table, rows: Array, ahead: int = 0) -> list[Array]:
        trace = self._traced((function, ahead), functools.partial(_numbered_results, function), ahead)
        if trace is None:
            return super().each_row(function, table, rows, ahead)
        return list(trace.run(table, rows).values())

    def check(self, table: Table, rows: Array) -> None:
        """Hold every program that is in use to eager torch, on the first of these real rows."""
        for key, trace in list(self._traces.items()):
            is_of_actor = isinstance(key, bool)  # `keep_actors_true` sees to those
            if key not in self._traces or (not is_of_actor and self._is_stale(key)):
                continue
            if difference := trace.mismatch(table, rows[:CHECKED_ROWS]):
                raise checking.mismatch_error("policy", difference)
