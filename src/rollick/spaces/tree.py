"""Nested values as a flat list of typed leaves."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import optree
from gymnasium import spaces
from numpy.typing import NDArray

from rollick.errors import BadValueError, ConfigError

Array: TypeAlias = NDArray[Any]
Space: TypeAlias = spaces.Space[Any]
Path: TypeAlias = tuple[str | int, ...]
"""The dict keys and tuple indices that lead from a nested value to one of its parts."""
Children: TypeAlias = Mapping[Any, Any] | tuple[Any, ...] | None
"""The parts of one node of a nested value or space. A leaf has None."""

_DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_LEAF_SPACES = (spaces.Box, *_DISCRETE_SPACES)
_REMEDIES = {
    "Text": "encodes the text as a fixed-size Box or MultiDiscrete",
    "Graph": "pads nodes and edges into fixed-size Boxes",
    "Sequence": "pads the sequence into a fixed-size Box",
    "OneOf": "turns it into a Dict of a Discrete choice and the alternatives",
}


def path_name(root: str, path: Path) -> str:
    """The name of a part of the value `root` for use in messages, such as `obs['position'][0]`."""
    return root + "".join(f"[{key!r}]" for key in path)


def is_from_old_gym(value: object) -> bool:
    """Whether `value` is of a class of `gym`, the package that Gymnasium replaced, or of one derived from that."""
    return any(base.__module__.partition(".")[0] == "gym" for base in type(value).__mro__)


@dataclass(frozen=True)
class Leaf:
    """The place, shape and type of one array of a nested value, and its space if it has one."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    space: Space | None = field(default=None, compare=False)

    @property
    def size(self) -> int:
        """The number of elements."""
        return int(math.prod(self.shape))

    @property
    def nbytes(self) -> int:
        """The number of bytes that the elements take."""
        return self.size * self.dtype.itemsize

    @property
    def is_discrete(self) -> bool:
        """Whether the leaf's space is a Discrete, a MultiDiscrete or a MultiBinary."""
        return isinstance(self.space, _DISCRETE_SPACES)

    def categories(self) -> list[tuple[int, int]]:
        """(first value, number of values) of each element of a discrete space; empty for other leaves."""
        space = self.space
        if isinstance(space, spaces.Discrete):
            return [(int(space.start), int(space.n))]
        if isinstance(space, spaces.MultiDiscrete):
            return list(zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True))
        if isinstance(space, spaces.MultiBinary):
            return [(0, 2)] * self.size
        return []

    def blank(self) -> Array:
        """A value to stand in for a missing one: zeros, or for a discrete space its first values."""
        starts = [start for start, _ in self.categories()]
        return np.reshape(starts or np.zeros(self.size), self.shape).astype(self.dtype)

    def pick(self, value: Any, root: str) -> Any:
        """This leaf's part of a nested value, unchecked. If it is missing, a `BadValueError` names it after `root`."""
        try:
            for key in self.path:
                value = value[key]
        except (KeyError, IndexError, TypeError):
            raise BadValueError(f"{path_name(root, self.path)} is missing") from None
        return value

    def coerce(self, value: object, root: str, batch: tuple[int, ...] = ()) -> Array:
        """`value` as an array of shape `batch + shape` that this leaf can store.

        Raises:
            BadValueError: Storing it would broadcast, or change a whole number. The message names it after `root`.
        """
        array = numeric(value, root, self.path)
        if array.shape != batch + self.shape:
            name = path_name(root, self.path)
            raise BadValueError(f"{name} has shape {array.shape}, but {batch + self.shape} was expected")
        if self.dtype.kind == "f" or array.dtype == self.dtype:
            return array
        with np.errstate(invalid="ignore"):
            converted = array.astype(self.dtype)
        if (converted != array).any():
            name = path_name(root, self.path)
            found = array[converted != array].flat[0]
            raise BadValueError(f"{name} holds {found}, which its type {self.dtype} can't represent")
        return converted


def numeric(value: object, root: str, path: Path = ()) -> Array:
    """`value` as an array of numbers or booleans. Anything else is a `BadValueError` that names `root` and `path`."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise BadValueError(f"{path_name(root, path)} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise BadValueError(f"{path_name(root, path)} is not an array of numbers: {value!r:.80}")
    return array


class Tree:
    """The structure of a nested value: dicts and tuples, with arrays at the ends.

    Methods take a `root`, which is what error messages call the whole value, such as "obs".

    Attributes:
        leaves: The arrays, depth first.
        template: The nesting, with each leaf's index in its place.
        is_flat: Whether the value is one bare array.
    """

    def __init__(self, leaves: Iterable[Leaf], template: Any) -> None:
        self.leaves = tuple(leaves)
        self.template = template
        self.is_flat = isinstance(template, int)

    @classmethod
    def build(cls, top: object, children: Callable[[object], Children], make: Callable[[Path, object], Leaf]) -> "Tree":
        """The tree of the nodes under `top`. `children` gives a node's parts, and `make` describes one without any."""
        leaves: list[Leaf] = []

        def walk(node: object, path: Path) -> object:
            inner = children(node)
            if inner is None:
                leaves.append(make(path, node))
                return len(leaves) - 1
            if isinstance(inner, Mapping):
                return {key: walk(child, (*path, key)) for key, child in inner.items()}
            return tuple(walk(child, (*path, key)) for key, child in enumerate(inner))

        template = walk(top, ())
        return cls(leaves, template)

    @classmethod
    def of_space(cls, space: Space, root: str) -> "Tree":
        """The tree of a Gymnasium space. A space that can't be stored is a `ConfigError`."""

        def make(path: Path, node: object) -> Leaf:
            if isinstance(node, _LEAF_SPACES):
                return Leaf(path, tuple(node.shape or ()), np.dtype(node.dtype), node)
            if is_from_old_gym(node):
                raise ConfigError(
                    f"The space of {path_name(root, path)} is a {type(node).__name__} of the old `gym` package, and "
                    "Rollick takes those of `gymnasium`. In the environment, write `from gymnasium import spaces`. "
                    "If you can't change it, wrap it in shimmy's GymV21CompatibilityV0 or GymV26CompatibilityV0."
                )
            wrapper = "TransformAction" if root == "action" else "TransformObservation"
            remedy = _REMEDIES.get(type(node).__name__, "turns it into one of these")
            raise ConfigError(
                f"The space of {path_name(root, path)} is {node!r:.120}, which Rollick can't store. It takes "
                "Box, Discrete, MultiDiscrete and MultiBinary, nested in Dict and Tuple. Use "
                f"gymnasium.wrappers.{wrapper} with a function that {remedy}."
            )

        def children(node: object) -> Children:
            return node.spaces if isinstance(node, spaces.Dict | spaces.Tuple) else None

        return cls.build(space, children, make)

    @classmethod
    def of_value(cls, value: object, root: str, batch_axes: int = 0) -> "Tree":
        """The tree of a nested value. The first `batch_axes` axes of each array are left out of its leaf's shape."""

        def make(path: Path, node: object) -> Leaf:
            array = numeric(node, root, path)
            return Leaf(path, array.shape[batch_axes:], array.dtype)

        def children(node: object) -> Children:
            return node if isinstance(node, Mapping | tuple) else None

        return cls.build(value, children, make)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tree) and self.leaves == other.leaves

    def __hash__(self) -> int:
        return hash(self.leaves)

    def nest(self, values: Sequence[Any] | Mapping[int, Any], below: Path = ()) -> Any:
        """The nested value, or its part `below` a path, with `values[i]` in the place of leaf i."""
        template = self.template
        for key in below:
            template = template[key]
        if isinstance(template, int):
            return values[template]
        return optree.tree_map(values.__getitem__, template)

    def pick(self, value: Any, root: str) -> list[Any]:
        """The unchecked parts of a nested value, in the order of the leaves. A missing one is a `BadValueError`."""
        return [leaf.pick(value, root) for leaf in self.leaves]

    def split(self, value: Any, root: str, batch: tuple[int, ...] = ()) -> list[Array]:
        """The arrays of a nested value, in the order of the leaves, each checked by `Leaf.coerce`."""
        parts = self.pick(value, root)
        return [leaf.coerce(part, root, batch) for leaf, part in zip(self.leaves, parts, strict=True)]
