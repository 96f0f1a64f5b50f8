"""An action space as categorical choices and real numbers, with the masks over its choices."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rollick.errors import BadValueError, ConfigError
from rollick.spaces.tree import Array, Leaf, Space, Tree, numeric, path_name


class ActionSpec:
    """An action space, in which every element of a discrete leaf is one choice, and every element of a Box one real.

    A mask is a flat boolean vector with one entry per option of every choice, in the order of the space.

    Attributes:
        tree: The leaves of an action, in the types that they are stored in.
        choices: Each choice's (first value, number of options).
        n_options: The options of all choices, which is the length of a mask.
        n_reals: The number of real numbers.
        low, high: The limits of the real numbers, each `[n_reals]`.
        has_finite_limits: Whether all limits are finite.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        declared = Tree.of_space(space, "action")
        stored = [_as_stored(leaf) for leaf in declared.leaves]
        self.tree = Tree(stored, declared.template)

        self.choices = [category for leaf in stored for category in leaf.categories()]
        self.n_options = sum(n for _, n in self.choices)

        self._boxes = [leaf.space if isinstance(leaf.space, spaces.Box) else None for leaf in stored]
        boxes = [box for box in self._boxes if box is not None]
        self.low = np.concatenate([np.empty(0), *(box.low.ravel() for box in boxes)])
        self.high = np.concatenate([np.empty(0), *(box.high.ravel() for box in boxes)])
        self.n_reals = len(self.low)
        self.has_finite_limits = bool(np.isfinite(self.low).all() and np.isfinite(self.high).all())

        if self.n_options == 0 and self.n_reals == 0:
            raise ConfigError(f"The action space {space} is empty. Give it at least one element.")

    def clip(self, leaves: Sequence[Array]) -> list[Array]:
        """A batch of stored actions, brought within the limits and to the types of the space."""
        clipped = []
        for values, box in zip(leaves, self._boxes, strict=True):
            if box is not None:
                values = np.minimum(np.maximum(values, box.low), box.high).astype(box.dtype, copy=False)
            clipped.append(values)
        return clipped

    def for_envs(self, leaves: Sequence[Array]) -> Any:
        """A batch of stored actions, clipped, as a sequence with one action per environment."""
        clipped = self.clip(leaves)
        if self.tree.is_flat:
            return clipped[0]
        return [self.tree.nest(row) for row in zip(*clipped, strict=True)]

    def flat_mask(self, mask: Any, root: str, batch: tuple[int, ...] = ()) -> Array:
        """A mask that is flat or nested like the action, as booleans of shape `batch + (n_options,)`.

        A part that is None or left out allows all its options. `root` is what a `BadValueError` calls the mask.
        """
        if not self.n_options:
            raise BadValueError(f"{root} is given, but the action space {self.space} has no discrete part")
        if self.tree.is_flat:
            return _leaf_mask(self.tree.leaves[0], mask, root, batch)
        if not (isinstance(mask, Mapping) or _has_parts(mask)):
            return _booleans(mask, root, (*batch, self.n_options))
        _check_nesting(mask, self.tree.template, root)
        parts = []
        for leaf in self.tree.leaves:
            part: Any = mask
            for key in leaf.path:
                if isinstance(part, Mapping):
                    part = part.get(key)
                elif part is not None:
                    part = part[key]
            name = path_name(root, leaf.path)
            if leaf.categories():
                parts.append(_leaf_mask(leaf, part, name, batch))
            elif part is not None:
                raise BadValueError(f"{name} is given, but that part of the action is a Box")
        return np.concatenate(parts, axis=-1)

    def with_fallback(self, masks: Array, fallback: Array | bool = True) -> Array:
        """`masks` `[..., n_options]`, where each choice without a legal option gets those of `fallback`, or all."""
        sizes = [n for _, n in self.choices]
        starts = np.cumsum([0, *sizes[:-1]])
        none_legal = ~np.logical_or.reduceat(masks, starts, axis=-1)
        if not none_legal.any():
            return masks
        allowed: Array = fallback & np.repeat(none_legal, sizes, axis=-1)
        return masks | allowed

    def mask_of(self, action: object) -> Array:
        """The mask that allows only the discrete parts of `action`."""
        mask = np.zeros(self.n_options, bool)
        first = 0  # the entry of the present choice's first option
        for leaf, values in zip(self.tree.leaves, self.tree.split(action, "action"), strict=True):
            for (start, n), value in zip(leaf.categories(), values.ravel().tolist(), strict=False):
                if not start <= value < start + n:
                    raise BadValueError(f"{path_name('action', leaf.path)} is outside {leaf.space}")
                mask[first + value - start] = True
                first += n
        return mask


def _as_stored(leaf: Leaf) -> Leaf:
    """An action's leaf in the type that stores it. Kernels can't compute in half precision, so that becomes single."""
    if leaf.dtype == np.float16:
        return replace(leaf, dtype=np.dtype(np.float32))
    return leaf


def _check_nesting(mask: Any, template: Any, name: str) -> None:
    """Refuse a mask that isn't nested like the action. Parts may be left out, so a misspelt key would pass unseen."""
    if mask is None or isinstance(template, int):
        return
    keys = list(template) if isinstance(template, dict) else list(range(len(template)))
    if isinstance(template, dict) and isinstance(mask, Mapping) and set(mask) <= set(keys):
        keys = list(mask)
    elif not (isinstance(template, tuple) and isinstance(mask, tuple) and len(mask) == len(keys)):
        raise BadValueError(f"{name} is not nested like the action, whose parts there are {keys}")
    for key in keys:
        _check_nesting(mask[key], template[key], f"{name}[{key!r}]")


def _has_parts(mask: object) -> bool:
    """Whether `mask` is a tuple of masks, as opposed to a flat mask that is written as a tuple."""
    return isinstance(mask, tuple) and not all(map(np.isscalar, mask))


def _leaf_mask(leaf: Leaf, mask: Any, name: str, batch: tuple[int, ...]) -> Array:
    """The flat mask of one discrete leaf. A MultiDiscrete's may be given as a tuple with a mask for each choice."""
    sizes = [n for _, n in leaf.categories()]
    if mask is None:
        return np.ones((*batch, sum(sizes)), bool)
    if isinstance(leaf.space, spaces.MultiDiscrete) and _has_parts(mask) and len(mask) == len(sizes):
        parts = [_booleans(mask[i], f"{name}[{i}]", (*batch, n)) for i, n in enumerate(sizes)]
        return np.concatenate(parts, axis=-1)
    return _booleans(mask, name, (*batch, sum(sizes)))


def _booleans(mask: object, name: str, shape: tuple[int, ...]) -> Array:
    """`mask` as a boolean array. It must have the given `shape`, and hold only 0 and 1."""
    array = numeric(mask, name)
    if array.shape != shape:
        raise BadValueError(f"{name} has shape {array.shape}, but {shape} was expected")
    flags = array.astype(bool)
    if array.dtype.kind != "b" and np.count_nonzero(flags != array):
        raise BadValueError(f"{name} holds {array[flags != array].flat[0]}, but a mask holds only 0 and 1")
    return flags
