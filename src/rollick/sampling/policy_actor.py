"""The actor of a policy, as far as it needs no torch. That is all of it on the fused engine."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollick.errors import RollickError
from rollick.experience.layout import Column, Layout
from rollick.experience.linking import CLOCK, ROW_NUMBERS, TableLink
from rollick.experience.table import Table
from rollick.experience.views import View
from rollick.kernels import acting, batches
from rollick.kernels.binding import bind
from rollick.kernels.heads import ABSENT, HeadLayout
from rollick.kernels.instructions import BAD_INDEX, INVALID
from rollick.kernels.pointers import F32, TYPE_CODES
from rollick.kernels.program import Linked, Program
from rollick.kernels.records import SOUND
from rollick.sampling.actors import Acting, Actor
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array

OUTPUTS, LOG_STD, NOISE = "the outputs", "the log deviation", "the noise"
"""The ports in which a policy's program leaves what `kernels.acting.decide` takes."""
ROWS_AT_ONCE = 32


def failure(status: int) -> RollickError:
    """The error for a program that ended with this status."""
    causes = {BAD_INDEX: "an index was out of range", INVALID: "a distribution was given an invalid argument"}
    cause = causes.get(status, "a kernel failed")
    return RollickError(f"In the compiled networks, {cause}. With engine='torch', the error names the line.")


@dataclass(eq=False)
class ActionHead:
    """How a policy's outputs become stored actions. The policy and its actors share this object."""

    spec: Spec
    columns: dict[str, Column]
    views: dict[str, View]
    acting_state: Array
    squashed: bool = False
    action_noise: Array | None = None  # as in `HeadLayout`

    def count_update(self) -> None:
        self.acting_state[acting.POLICY_VERSION] = self.acting_state.item(acting.POLICY_VERSION) + 1

    def layout_in(self, layout: Layout) -> HeadLayout:
        if self in layout.plans:
            return layout.plans[self]  # type: ignore[no-any-return]
        action, choices, first = self.spec.action, [], 0
        reals: list[tuple[int, ...]] = []
        at = {name: layout.offsets[name][0] for name in self.columns}
        for leaf, offset in zip(action.tree.leaves, layout.offsets["action"], strict=True):
            code, size = TYPE_CODES[leaf.dtype], leaf.dtype.itemsize
            for i, (start, n) in enumerate(leaf.categories()):
                choices.append((first, n, offset + i * size, code, start))
                first += n
            for i in range(0 if leaf.categories() else leaf.size):
                own = (offset + i * size, code)
                reals.append((*own, *((at["draw"] + 4 * len(reals), F32) if "draw" in at else own)))
        head = layout.plans[self] = HeadLayout(
            np.array(choices, np.int64).reshape(-1, 5),
            np.array(reals, np.int64).reshape(-1, 4),
            np.array([action.low, action.high]),
            np.zeros((5, 0)) if self.action_noise is None else self.action_noise,
            layout.offsets["mask"][0] if layout.spec.masked else ABSENT,
            at.get("log_prob", ABSENT),
            at.get("value", ABSENT),
            at.get("noise", ABSENT),
            self.squashed,
        )
        return head


class PolicyActor(Actor):
    def __init__(self, action_head: ActionHead, greedy: bool) -> None:
        self.action_head, self.greedy = action_head, greedy
        self.spec, self.columns, self.views = action_head.spec, action_head.columns, action_head.views

    def bind(self, table: Table, views: Mapping[str, View], written: set[str]) -> Acting:
        return self.bind_with(table, self.action_head.acting_state)

    @abstractmethod
    def bind_with(self, table: Table, acting_state: Array) -> Acting:
        """`bind`, with these in place of the policy's own `acting_state`."""


class FusedActor(PolicyActor):
    """It runs a program on the policy's own weights. A pickle holds a copy of those that the program reads."""

    changes_only_in_arrays = True

    def __init__(self, action_head: ActionHead, greedy: bool, program: Program) -> None:
        super().__init__(action_head, greedy)
        self.program = program

    def bind_with(self, table: Table, acting_state: Array) -> Acting:
        linked = Linked(self.program, max(1, min(len(table.records), ROWS_AT_ONCE)))
        link = TableLink(linked)
        link.point_at(table)
        rows, clock = linked.port(ROW_NUMBERS, np.int64).reshape(-1), linked.port(CLOCK, np.int64)[0]
        acting_program = acting.ActingProgram(
            records=table.records,
            greedy=self.greedy,
            acting_state=acting_state,
            head=self.action_head.layout_in(table.layout),
            code=linked.code,
            rows=rows if len(rows) else np.zeros(linked.capacity, np.int64),
            clock=clock if len(clock) else np.zeros(batches.CLOCK_SIZE, np.int64),
            outputs=linked.port(OUTPUTS),
            log_std=linked.port(LOG_STD),
            noise=linked.port(NOISE),
        )
        kernel: Any = bind(acting.act, acting_program, table.cursors)
        kernel.link = link  # it keeps the program's memory alive

        def act(rows: Array) -> int:
            unsound: int = kernel(rows)
            if unsound < SOUND:
                raise failure(SOUND - 1 - unsound)
            return unsound

        return act if self.program.can_fail else kernel


def _itself(actor: Actor) -> Actor:
    return actor


class LiveActor(PolicyActor):
    """A policy's actor, which stays the same object when the policy is traced again or changes its engine.

    A copy or a pickle of it is one of its `current`.
    """

    def __init__(self, current: PolicyActor) -> None:
        super().__init__(current.action_head, current.greedy)
        self.hand_over(current)

    def hand_over(self, actor: PolicyActor) -> None:
        """Have another actor do the work from now on, also where this one is bound already."""
        self._current = actor
        self.batch_invariant, self.on_cpu = actor.batch_invariant, actor.on_cpu

    @property
    def current(self) -> PolicyActor:
        return self._current

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self._current,)

    def bind_with(self, table: Table, acting_state: Array) -> Acting:
        bound, acting = self._current, self._current.bind_with(table, acting_state)

        def act(rows: Array) -> int | None:
            nonlocal bound, acting
            if bound is not self._current:
                bound, acting = self._current, self._current.bind_with(table, acting_state)
            return acting(rows)

        return act
