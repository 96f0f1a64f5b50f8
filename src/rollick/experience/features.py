"""Which parts of the observation and of the views enter a network, and as which numbers."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from gymnasium import spaces

from rollick.errors import ConfigError, suggest
from rollick.experience.layout import Layout
from rollick.experience.views import Reader, View
from rollick.kernels import returns
from rollick.machine import require_memory
from rollick.spaces.spec import CENTRAL_STATE, MASK_KEY
from rollick.spaces.tree import Array, Leaf, Path, Tree

Images = Literal["none", "pixels", "grids"]
"""What is kept as an image: nothing, three axes of uint8 from 0 to 255, or any Box with two or three axes."""

CLIP = 10.0
"""The limit of a normalised observation or reward, as in SB3's `VecNormalize`."""

CENTRAL_VIEW = View(CENTRAL_STATE, use="training")
"""How a central critic reads a game's state. The view has the name of its column."""

_FEATURE_BYTES = 28  # its value in one row and three moments; a layer of seven units takes as much


@dataclass(frozen=True)
class InputField:
    """One leaf of one view, as an input of a network.

    Attributes:
        view: The view's name.
        index: The leaf's index in its column.
        path: The leaf's place within the view's value.
        frames: The number of the view's shifts.
        is_image: Whether the field is kept as an image, and so has no flat features.
        scale: What the values are multiplied by, unless they are normalised.
        first: The index of the field's first flat feature.
    """

    view: str
    index: int
    leaf: Leaf
    path: Path
    frames: int
    is_image: bool
    scale: float
    first: int

    @property
    def categories(self) -> list[tuple[int, int]]:
        """The (first value, number of values) of each element that enters as a one-hot vector."""
        if isinstance(self.leaf.space, spaces.MultiBinary):
            return []
        return self.leaf.categories()

    @property
    def width(self) -> int:
        """The number of the field's flat features, over all its frames."""
        if self.is_image:
            return 0
        one_hot_width = sum(n for _, n in self.categories)
        return self.frames * (one_hot_width or self.leaf.size)

    @property
    def span(self) -> slice:
        """Where the field lies among the flat features."""
        return slice(self.first, self.first + self.width)

    @property
    def is_measurement(self) -> bool:
        """Whether the field holds plain quantities, which normalisation applies to."""
        return not (self.is_image or self.leaf.categories() or self.scale != 1 or self.leaf.dtype == bool)


def _is_pixels(leaf: Leaf) -> bool:
    """Whether a leaf is a Box of uint8 from 0 to 255."""
    box = leaf.space
    if not isinstance(box, spaces.Box) or leaf.dtype != np.uint8:
        return False
    return bool((box.low == 0).all() and (box.high == 255).all())


def _is_image(leaf: Leaf, images: Images, scale_pixels: bool) -> bool:
    if not isinstance(leaf.space, spaces.Box):
        return False
    axes = len(leaf.shape)
    if images == "grids":
        return axes in (2, 3)
    if images == "pixels":
        return axes == 3 and (_is_pixels(leaf) or not scale_pixels)
    return False


def leaves_under(obs: Tree, keys: Iterable[str]) -> frozenset[int]:
    """The indices of an observation's leaves that `critic_only_keys` names. A key that names none is refused."""
    indices_by_key: dict[str, list[int]] = {}
    for index, leaf in enumerate(obs.leaves):
        for depth in range(1, len(leaf.path) + 1):
            indices_by_key.setdefault("/".join(map(str, leaf.path[:depth])), []).append(index)
    indices = set()
    for key in keys:
        if key not in indices_by_key:
            hint = suggest(key, indices_by_key) if indices_by_key else "It is one array, so make it a Dict."
            raise ConfigError(f"critic_only_keys names {key!r}, and the observation has no such key. {hint}")
        if obs.leaves[indices_by_key[key][0]].path[0] == MASK_KEY:
            raise ConfigError(f"critic_only_keys names {key!r}, but acting needs the mask. Leave that key out.")
        indices.update(indices_by_key[key])
    return frozenset(indices)


class Features:
    """The fields of a policy's input. Those that aren't images are laid end to end: by view, leaf, frame, element.

    Args:
        images: Which leaves are kept as images.
        scale_pixels: Whether pixels are divided by 255.
        critic_only: The indices of the observation's leaves that only a critic sees, in whichever view.

    Attributes:
        views: The observation, unless a view holds it already, and then the views.
        fields: Every leaf of those views, except an observation's action mask and the `critic_only` leaves.
        critic_fields: What only a critic sees: those leaves, and then the central state if the layout has one.
        width: The number of flat features, of both kinds of field.
    """

    def __init__(
        self,
        layout: Layout,
        views: Mapping[str, View],
        images: Images,
        scale_pixels: bool,
        critic_only: Collection[int] = (),
    ) -> None:
        self.critic_only = critic_only
        self.views = dict(views)
        if not any(view.column == "obs" and 0 in view.shifts for view in views.values()):
            self.views = {"obs": View("obs")} | self.views
        self.fields: list[InputField] = []
        self.critic_fields: list[InputField] = []
        self.width = 0
        for name, view in self.views.items():
            self._add_fields(name, Reader(view, layout), images, scale_pixels)
        if layout.spec.state is not None:
            self._add_fields(CENTRAL_STATE, Reader(CENTRAL_VIEW, layout), images, scale_pixels)
        if not any(field.width or field.is_image for field in self.fields):
            besides = " besides the critic_only_keys" if critic_only else ""
            space = layout.spec.observation_space
            raise ConfigError(f"The observation space {space} holds nothing to learn from{besides}.")
        require_memory(
            self.width * _FEATURE_BYTES,
            f"A policy's input of {self.width:,} features",
            "Shorten frame_stack and the views, or use smaller spaces. Each value of a Discrete is a feature",
        )

    def _add_fields(self, name: str, reader: Reader, images: Images, scale_pixels: bool) -> None:
        """Append a field for each leaf of the view `name`."""
        reads_whole_obs = reader.stored == "obs" and not reader.below
        for index in reader.indices:
            leaf = reader.column.tree.leaves[index]
            if reads_whole_obs and leaf.path[:1] == (MASK_KEY,):
                continue
            is_image = _is_image(leaf, images, scale_pixels)
            is_scaled = scale_pixels and _is_pixels(leaf) and (is_image or len(leaf.shape) == 3)
            field = InputField(
                view=name,
                index=index,
                leaf=leaf,
                path=leaf.path[len(reader.below) :],
                frames=len(reader.view.shifts),
                is_image=is_image,
                scale=1 / 255 if is_scaled else 1.0,
                first=self.width,
            )
            if reader.view is CENTRAL_VIEW or (reader.stored == "obs" and index in self.critic_only):
                self.critic_fields.append(field)
            else:
                self.fields.append(field)
            self.width += field.width

    @property
    def has_images(self) -> bool:
        """Whether any of `fields` is kept as an image."""
        return any(field.is_image for field in self.fields)


def merge_moments(moments: Array, values: Array, first: int = 0) -> None:
    """Take `values` `[B, n]` into the running count, mean and variance: n columns of `moments`, from column `first`."""
    returns.merge_moments(moments, first, np.ascontiguousarray(values, np.float64))


def initial_moments(n: int) -> Array:
    """The count, mean and variance `[3, n]` before any value: mean 0 and variance 1, with next to no weight."""
    return np.repeat([[1e-4], [0.0], [1.0]], n, axis=1)
