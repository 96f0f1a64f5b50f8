"""The actor of a policy, as far as it needs no torch. That is all of it on the fused engine."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollick.errors import RollickError
from rollick.experience.layout import Column, Layout
from rollick.experience.linking import CLOCK, ROW_NUMBERS, TableLink
from rollick.experience.table import Table
from rollick.experience.views import View
from rollick.kernels import acting, batches
from rollick.kernels.attaching import attach
from rollick.kernels.heads import ABSENT, CHOICE_COLUMNS, NOISE_ROWS, REAL_COLUMNS, HeadLayout
from rollick.kernels.instructions import BAD_INDEX, INVALID
from rollick.kernels.pointers import F32, TYPE_CODES
from rollick.kernels.program import LinkedProgram, Program
from rollick.kernels.records import SOUND
from rollick.kernels.rolling import MOST_IN_BLOCK
from rollick.sampling.actors import Acting, Actor
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array

# The ports in which a policy's program leaves what `kernels.acting.decide` takes.
OUTPUTS = "the outputs"
LOG_STD = "the log deviation"
NOISE = "the noise"

ROWS_AT_ONCE = 32
"""The most rows that one run of an acting program takes."""
_DRAW_BYTES = 4  # the column "draw" holds float32


def program_error(status: int) -> RollickError:
    """The error for a program that ended with this status."""
    causes = {BAD_INDEX: "an index was out of range", INVALID: "a distribution was given an invalid argument"}
    cause = causes.get(status, "a kernel failed")
    return RollickError(f"In the compiled networks, {cause}. With engine='torch', the error names the line.")


class _ChoiceRow(NamedTuple):
    """A row of `HeadLayout.choices`."""

    first_option: int
    n_options: int
    offset: int
    type_code: int
    first_value: int


class _RealRow(NamedTuple):
    """A row of `HeadLayout.reals`. Without a column "draw", the action itself is the Gaussian draw."""

    offset: int
    type_code: int
    draw_offset: int
    draw_type_code: int


@dataclass(eq=False)
class ActionHead:
    """How a policy's outputs become stored actions. The policy and its actors share this object.

    Attributes:
        spec: The spaces that the policy was made for.
        columns: The columns that the policy writes, besides the action.
        views: The views that the policy reads.
        acting_state: The numbers that change between updates, indexed by the constants of `kernels.acting`.
        squashed: Whether tanh squashes the Gaussian draws into the action space's limits.
        action_noise: The parameters of the exploration noise, as in `HeadLayout`, if there is any.
    """

    spec: Spec
    columns: dict[str, Column]
    views: dict[str, View]
    acting_state: Array
    squashed: bool = False
    action_noise: Array | None = None

    def count_update(self) -> None:
        """Raise the policy's version, which its actors write into every row."""
        self.acting_state[acting.POLICY_VERSION] = self.acting_state.item(acting.POLICY_VERSION) + 1

    def layout_in(self, layout: Layout) -> HeadLayout:
        """Where the action and the policy's columns lie in records of this layout. It is worked out once."""
        head: HeadLayout | None = layout.plans.get(self)
        if head is None:
            head = self._make_layout(layout)
            layout.plans[self] = head
        return head

    def _make_layout(self, layout: Layout) -> HeadLayout:
        action = self.spec.action
        offsets = {name: layout.offsets[name][0] for name in self.columns}
        choices = []
        reals: list[_RealRow] = []
        first_option = 0
        for leaf, leaf_offset in zip(action.tree.leaves, layout.offsets["action"], strict=True):
            type_code = TYPE_CODES[leaf.dtype]
            element_offsets = range(leaf_offset, leaf_offset + leaf.nbytes, leaf.dtype.itemsize)
            if leaf.categories():
                for offset, (first_value, n_options) in zip(element_offsets, leaf.categories(), strict=True):
                    choices.append(_ChoiceRow(first_option, n_options, offset, type_code, first_value))
                    first_option += n_options
            elif "draw" in offsets:
                for offset in element_offsets:
                    reals.append(_RealRow(offset, type_code, offsets["draw"] + _DRAW_BYTES * len(reals), F32))
            else:
                reals += [_RealRow(offset, type_code, offset, type_code) for offset in element_offsets]
        return HeadLayout(
            choices=np.array(choices, np.int64).reshape(-1, CHOICE_COLUMNS),
            reals=np.array(reals, np.int64).reshape(-1, REAL_COLUMNS),
            limits=np.array([action.low, action.high]),
            action_noise=np.zeros((NOISE_ROWS, 0)) if self.action_noise is None else self.action_noise,
            mask=layout.offsets["mask"][0] if layout.spec.masked else ABSENT,
            log_prob=offsets.get("log_prob", ABSENT),
            value=offsets.get("value", ABSENT),
            noise=offsets.get("noise", ABSENT),
            squashed=self.squashed,
        )


class PolicyActor(Actor):
    """The base of the actors of a policy. A `greedy` one takes the best action, and any other explores."""

    def __init__(self, action_head: ActionHead, greedy: bool) -> None:
        self.action_head = action_head
        self.greedy = greedy
        self.spec = action_head.spec
        self.columns = action_head.columns
        self.views = action_head.views

    def attach(self, table: Table, views: Mapping[str, View], written: set[str]) -> Acting:
        return self.attach_with(table, self.action_head.acting_state)

    @abstractmethod
    def attach_with(self, table: Table, acting_state: Array) -> Acting:
        """Return the function that acts on `table`, with this `acting_state` in place of the policy's own."""


class FusedActor(PolicyActor):
    """Acts by running a program on the policy's own weights. A pickle holds a copy of those that the program reads."""

    changes_only_in_arrays = True

    def __init__(self, action_head: ActionHead, greedy: bool, program: Program) -> None:
        super().__init__(action_head, greedy)
        self.program = program

    def link(self, table: Table) -> tuple[acting.ActingProgram, object]:
        return self._link_with(table, self.action_head.acting_state, MOST_IN_BLOCK)

    def _link_with(self, table: Table, acting_state: Array, n_rows: int) -> tuple[acting.ActingProgram, TableLink]:
        linked = LinkedProgram(self.program, max(1, min(len(table.records), n_rows)))
        link = TableLink(linked)
        link.point_at(table)
        # A port that the program doesn't read is empty, but the kernel writes these two all the same.
        rows = linked.port(ROW_NUMBERS, np.int64).reshape(-1)
        clock = linked.port(CLOCK, np.int64)[0]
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
        return acting_program, link

    def attach_with(self, table: Table, acting_state: Array) -> Acting:
        acting_program, link = self._link_with(table, acting_state, ROWS_AT_ONCE)
        kernel: Any = attach(acting.act, acting_program, table.cursors)
        kernel.link = link  # it keeps the program's arena alive

        def act(rows: Array) -> int:
            unsound: int = kernel(rows)
            if unsound < SOUND:  # the kernel returns a failed program's status as SOUND - 1 - status
                raise program_error(SOUND - 1 - unsound)
            return unsound

        return act if self.program.can_fail else kernel


def _itself(actor: Actor) -> Actor:
    return actor


class LiveActor(PolicyActor):
    """A policy's actor that stays the same object when the policy is traced again or changes its engine.

    Copying or pickling it gives a copy of its `current` actor.
    """

    def __init__(self, current: PolicyActor) -> None:
        super().__init__(current.action_head, current.greedy)
        self.hand_over(current)

    def hand_over(self, actor: PolicyActor) -> None:
        """Have another actor do the work from now on, also on the tables that this one is prepared for already."""
        self._current = actor
        self.batch_invariant = actor.batch_invariant
        self.on_cpu = actor.on_cpu

    @property
    def current(self) -> PolicyActor:
        return self._current

    def __reduce__(self) -> tuple[Callable[[Actor], Actor], tuple[Actor]]:
        return _itself, (self._current,)

    def attach_with(self, table: Table, acting_state: Array) -> Acting:
        prepared = self._current
        acting = prepared.attach_with(table, acting_state)

        def act(rows: Array) -> int | None:
            nonlocal prepared, acting
            if prepared is not self._current:
                current = self._current
                acting = current.attach_with(table, acting_state)
                prepared = current
            return acting(rows)

        return act
