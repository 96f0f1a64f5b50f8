"""The memory through which compiled environments and kernels pass actions and results. See `kernels.rolling`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollick.envs.compiled.plans import InfoPlan
from rollick.envs.translator.fleet import shared
from rollick.experience.layout import Layout
from rollick.kernels.rolling import STAGED_NUMBERS
from rollick.spaces.spec import CENTRAL_STATE, Spec
from rollick.spaces.tree import Array

_WORD_BYTES = 8


class Stage(NamedTuple):
    """One agent's stage, as flat arrays that a port reads and writes.

    Attributes:
        numbers: float64: the reward, the flags and the others that `kernels.rolling` names.
        obs, action, central: An array for each leaf. The last are of the central state.
        mask: bool `[options]`, or empty.
        info_kinds: int64: what each leaf of the info keys held, as in `transfer`.
        info_wholes, info_reals: int64 and float64: their elements, each in the array that suits its kind.
        low, high: float64 `[reals]`: the limits of the action.
        fallback: bool `[options]`: what becomes legal where a mask leaves nothing.
    """

    numbers: Array
    obs: tuple[Array, ...]
    action: tuple[Array, ...]
    central: tuple[Array, ...]
    mask: Array
    info_kinds: Array
    info_wholes: Array
    info_reals: Array
    low: Array
    high: Array
    fallback: Array


class InfoWords(NamedTuple):
    """Where the three arrays of a stage's `info` lie among its words."""

    kinds: slice
    wholes: slice
    reals: slice

    @classmethod
    def of(cls, plans: Sequence[InfoPlan]) -> "InfoWords":
        """The places for these info keys."""
        leaves = [leaf for plan in plans for leaf in plan.leaves]
        n_elements = sum(int(np.prod(leaf.plan.shape)) for leaf in leaves)
        middle = len(leaves) + n_elements
        return cls(slice(0, len(leaves)), slice(len(leaves), middle), slice(middle, middle + n_elements))

    @property
    def n_words(self) -> int:
        """How many there are in all."""
        return int(self.reals.stop)


class Stages:
    """The stages of one group of agents, one for each stream.

    Attributes:
        layout: That of a record without extra columns. Those come last, so any table of the group has these offsets.
        memory: uint8 `[streams, bytes]`.
        info_offset: Where a stage's `info` begins.
    """

    def __init__(self, spec: Spec, n_streams: int, info_words: InfoWords) -> None:
        self.layout = Layout(spec)
        self.info_offset = self.layout.width
        self.memory = np.zeros((n_streams, self.info_offset + _WORD_BYTES * info_words.n_words), np.uint8)
        self._info_words = info_words
        self._low = shared(spec.action.low, compared=False)
        self._high = shared(spec.action.high, compared=False)

    @property
    def body_end(self) -> int:
        """The byte after the last of those that hold the observation, the action, the mask and the central state."""
        name, column = list(self.layout.columns.items())[-1]
        return self.layout.offsets[name][-1] + column.tree.leaves[-1].nbytes

    def stage(self, stream: int, fallback: Array | None) -> Stage:
        """A stream's stage, for a port. `fallback` is the mask of its agent's `fallback_action`."""
        memory = self.memory[stream]
        info = memory[self.info_offset :].view(np.int64)
        masks = self._leaves(stream, "mask") or [np.zeros(0, bool)]
        return Stage(
            numbers=shared(memory[: _WORD_BYTES * STAGED_NUMBERS].view(np.float64)),
            obs=tuple(map(shared, self._leaves(stream, "obs"))),
            action=tuple(map(shared, self._leaves(stream, "action"))),
            central=tuple(map(shared, self._leaves(stream, CENTRAL_STATE))),
            mask=shared(masks[0]),
            info_kinds=shared(info[self._info_words.kinds]),
            info_wholes=shared(info[self._info_words.wholes]),
            info_reals=shared(info[self._info_words.reals].view(np.float64)),
            low=self._low,
            high=self._high,
            fallback=shared(np.zeros(len(masks[0]), bool) if fallback is None else fallback, compared=False),
        )

    def put_random_action(self, stream: int, generator: np.random.Generator) -> None:
        """Stage an action that the staged mask allows."""
        action = self.layout.spec.action
        [mask] = self._leaves(stream, "mask") or [np.ones(action.n_options, bool)]
        has_limits = np.isfinite(action.low) & np.isfinite(action.high)
        between = generator.uniform(np.where(has_limits, action.low, 0), np.where(has_limits, action.high, 0))
        reals = np.where(has_limits, between, generator.normal(size=action.n_reals).clip(action.low, action.high))
        scores = generator.uniform(1, 2, action.n_options) * mask
        # Each leaf takes its part off the front of `scores` or `reals`.
        for leaf, target in zip(action.tree.leaves, self._leaves(stream, "action"), strict=True):
            for choice, (start, n_options) in enumerate(leaf.categories()):
                target[choice] = start + scores[:n_options].argmax()
                scores = scores[n_options:]
            if not leaf.is_discrete:
                target[:] = reals[: leaf.size] if leaf.dtype.kind == "f" else np.rint(reals[: leaf.size])
                reals = reals[leaf.size :]

    def _leaves(self, stream: int, column: str) -> list[Array]:
        """Flat views of a column's leaves on a stream's stage. There are none if the layout lacks the column."""
        if column not in self.layout.columns:
            return []
        placed = zip(self.layout.columns[column].tree.leaves, self.layout.offsets[column], strict=True)
        return [self.memory[stream, offset : offset + leaf.nbytes].view(leaf.dtype) for leaf, offset in placed]
