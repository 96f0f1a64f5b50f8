"""The `info_keys` of compiled environments: their forms, and the way from stages to columns and episodes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollick.envs.compiled.plans import InfoLeaf, plan_info
from rollick.envs.compiled.stages import InfoWords
from rollick.envs.compiled.transfer import ABSENT, BOOLS, DTYPE_KINDS, N_KINDS, REALS
from rollick.envs.recorder import InfoKeys, write_column
from rollick.experience.table import Table
from rollick.spaces.tree import Array, Tree

_LETTERS = {kind: letter for letter, kind in DTYPE_KINDS.items()}


class StagedInfo:
    """Reads the words in which ports leave the values of `info_keys`.

    Args:
        sample: Gives the value at a first step of each of the keys that it is called with. It is called only if some
            key has no default, since a stage's room is fixed before any step.

    Attributes:
        plans: For the ports.
        words: Where the values are.
    """

    def __init__(self, info_keys: InfoKeys, sample: Callable[[list[str]], Mapping[str, Tree]]) -> None:
        declared = {key: column for key, column in info_keys.items() if column is not None}
        undeclared = [key for key in info_keys if key not in declared]
        sampled = sample(undeclared) if undeclared else {}
        self._trees = {key: declared[key].tree if key in declared else sampled[key] for key in info_keys}
        self._defaults = {key: column.initial for key, column in declared.items() if column.initial is not None}
        self.plans = plan_info(self._trees, set(self._defaults))
        self.words = InfoWords.of(self.plans)

    def write(self, table: Table, rows: Array, words: Array) -> None:
        """Store the values in `words` `[rows, words]`. This may move the table to wider records."""
        for plan in self.plans:
            tree = self._trees[plan.key]
            defaults = self._defaults.get(plan.key) or [leaf.blank() for leaf in tree.leaves]
            arrays = [
                self._values(words, leaf, default, form.dtype)
                for leaf, default, form in zip(plan.leaves, defaults, tree.leaves, strict=True)
            ]
            write_column(table, plan.key, rows, tree.nest(arrays), rows.shape)

    def read(self, words: Array) -> dict[str, Any]:
        """One step's `info`, with those of the keys that it had."""
        info = {}
        for plan in self.plans:
            if words[plan.leaves[0].leaf] != ABSENT:
                info[plan.key] = self._trees[plan.key].nest([self._given(words, leaf) for leaf in plan.leaves])
        return info

    def _elements(self, words: Array, leaf: InfoLeaf) -> tuple[Array, Array]:
        """A leaf's whole and real elements, each `[..., *shape]`. Only those of the kind that it held mean anything."""
        span = slice(leaf.first, leaf.first + int(np.prod(leaf.plan.shape)))
        shape = (*words.shape[:-1], *leaf.plan.shape)
        wholes = words[..., self.words.wholes][..., span]
        reals = words[..., self.words.reals][..., span].view(np.float64)
        return wholes.reshape(shape), reals.reshape(shape)

    def _given(self, words: Array, leaf: InfoLeaf) -> Any:
        """A leaf's value, in the type that the environment gave it in."""
        wholes, reals = self._elements(words, leaf)
        n_bytes, kind = divmod(int(words[leaf.leaf]), N_KINDS)
        dtype = bool if kind == BOOLS else np.dtype(f"{_LETTERS[kind]}{n_bytes or 8}")
        array = (reals if kind == REALS else wholes).astype(dtype)
        return array[()] if n_bytes else array.tolist()

    def _values(self, words: Array, leaf: InfoLeaf, default: Array, dtype: np.dtype[Any]) -> Array:
        """A leaf's values `[rows, *shape]`, in `dtype` unless they need a wider type."""
        wholes, reals = self._elements(words, leaf)
        kinds = words[:, leaf.leaf].reshape(-1, *[1] * len(leaf.plan.shape)) % N_KINDS
        values: Array = np.where(kinds == ABSENT, default, wholes)
        has_reals = bool((kinds == REALS).any())
        if has_reals:
            values = np.where(kinds == REALS, reals, values)
        if dtype.kind == "f":
            return values.astype(dtype)
        narrow = values if has_reals else values.astype(dtype)
        are_all_bools = bool(np.isin(kinds, (ABSENT, BOOLS)).all())
        fits = np.array_equal(narrow, values) and (dtype.kind != "b" or are_all_bools)
        return narrow if fits else values
