"""An action space as categorical choices and real numbers, with the masks over its choices."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rollick.errors import BadValueError, ConfigError
from rollick.spaces.tree import Array, Leaf, Space, Tree, numeric, path_name


class ActionSpec:
    """Every element of a discrete leaf is one choice, and every element of a Box is one real number.

    A mask is a flat boolean vector with one entry per option of every choice, in the order of the space.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        declared = Tree.of_space(space, "action")
        # Kernels can't compute in half precision, so such actions are stored in single.
        stored = [replace(a, dtype=np.dtype("f4")) if a.dtype == "f2" else a for a in declared.leaves]
        self.tree = Tree(stored, declared.template)
        self.choices = [category for leaf in stored for category in leaf.categories()]
        self.n_options = sum(n for _, n in self.choices)
        self._boxes = [leaf.space if isinstance(leaf.space, spaces.Box) else None for leaf in stored]
        boxes = [box for box in self._boxes if box is not None]
        self.low = np.concatenate([np.empty(0), *(box.low.ravel() for box in boxes)])
        self.high = np.concatenate([np.empty(0), *(box.high.ravel() for box in boxes)])
        self.n_reals = len(self.low)
        self.bounded = bool(np.isfinite(self.low).all() and np.isfinite(self.high).all())
        if not self.n_options + self.n_reals:
            raise ConfigError(f"The action space {space} is empty. Give it at least one element.")

    def clip(self, leaves: Sequence[Array]) -> list[Array]:
        """A batch of stored actions, brought within the bounds and to the types of the space."""
        return [
            a if box is None else np.minimum(np.maximum(a, box.low), box.high).astype(box.dtype, copy=False)
            for a, box in zip(leaves, self._boxes, strict=True)
        ]

    def for_envs(self, leaves: Sequence[Array]) -> Any:
        """A batch of stored actions as a sequence with one action per environment."""
        clipped = self.clip(leaves)
        if self.tree.is_flat:
            return clipped[0]
        return [self.tree.nest(row) for row in zip(*clipped, strict=True)]

    def flat_mask(self, mask: Any, root: str, batch: tuple[int, ...] = ()) -> Array:
        """A mask that is flat or nested like the action, as booleans of shape `batch + (n_options,)`."""
        if not self.n_options:
            raise BadValueError(f"{root} is given, but the action space {self.space} has no discrete part")
        if self.tree.is_flat:
            return _leaf_mask(self.tree.leaves[0], mask, root, batch)
        if not (isinstance(mask, Mapping) or _has_parts(mask)):
            return _booleans(mask, root, (*batch, self.n_options))
        self._check_keys(mask, self.tree.template, root)
        parts = []
        for leaf in self.tree.leaves:
            part: Any = mask
            for key in leaf.path:
                part = part.get(key) if isinstance(part, Mapping) else None if part is None else part[key]
            name = path_name(root, leaf.path)
            if leaf.categories():
                parts.append(_leaf_mask(leaf, part, name, batch))
            elif part is not None:
                raise BadValueError(f"{name} is given, but that part of the action is a Box")
        return np.concatenate(parts, axis=-1)

    def opened(self, masks: Array, fallback: Array | bool = True) -> Array:
        """`masks` `[..., n_options]`, where each choice without a legal option gets those of `fallback`, or all."""
        sizes = [n for _, n in self.choices]
        stuck = ~np.logical_or.reduceat(masks, np.cumsum([0, *sizes[:-1]]), axis=-1)
        return masks | (fallback & np.repeat(stuck, sizes, axis=-1)) if stuck.any() else masks

    def mask_of(self, action: Any) -> Array:
        """The mask that allows only the discrete parts of `action`."""
        mask, first = np.zeros(self.n_options, bool), 0
        for leaf, values in zip(self.tree.leaves, self.tree.split(action, "action"), strict=True):
            for (start, n), value in zip(leaf.categories(), values.ravel().tolist(), strict=False):
                if not start <= value < start + n:
                    raise BadValueError(f"{path_name('action', leaf.path)} is outside {leaf.space}")
                mask[first + value - start] = True
                first += n
        return mask

    def _check_keys(self, mask: Any, template: Any, name: str) -> None:
        """A part may be left out of a nested mask, so a misspelt key has to be caught."""
        if mask is None or isinstance(template, int):
            return
        keys = list(template) if isinstance(template, dict) else list(range(len(template)))
        if isinstance(template, dict) and isinstance(mask, Mapping) and set(mask) <= set(keys):
            keys = list(mask)
        elif not (isinstance(template, tuple) and isinstance(mask, tuple) and len(mask) == len(keys)):
            raise BadValueError(f"{name} is not nested like the action, whose parts there are {keys}")
        for key in keys:
            self._check_keys(mask[key], template[key], f"{name}[{key!r}]")


def _has_parts(mask: Any) -> bool:
    """A tuple of masks, as opposed to a flat mask that is written as a tuple."""
    return isinstance(mask, tuple) and not all(map(np.isscalar, mask))


def _leaf_mask(leaf: Leaf, mask: Any, name: str, batch: tuple[int, ...]) -> Array:
    sizes = [n for _, n in leaf.categories()]
    if mask is None:
        return np.ones((*batch, sum(sizes)), bool)
    if isinstance(leaf.space, spaces.MultiDiscrete) and _has_parts(mask) and len(mask) == len(sizes):
        parts = [_booleans(mask[i], f"{name}[{i}]", (*batch, n)) for i, n in enumerate(sizes)]
        return np.concatenate(parts, axis=-1)
    return _booleans(mask, name, (*batch, sum(sizes)))


def _booleans(mask: Any, name: str, shape: tuple[int, ...]) -> Array:
    array = numeric(mask, name)
    if array.shape != shape:
        raise BadValueError(f"{name} has shape {array.shape}, but {shape} was expected")
    flags = array.astype(bool)
    if array.dtype.kind != "b" and np.count_nonzero(flags != array):
        raise BadValueError(f"{name} holds {array[flags != array].flat[0]}, but a mask holds only 0 and 1")
    return flags
