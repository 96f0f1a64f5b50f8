"""Which parts of the observation and of the views enter a network, and as which numbers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from gymnasium import spaces

from rollick.errors import ConfigError
from rollick.experience.layout import Layout
from rollick.experience.views import Reader, View
from rollick.kernels import returns
from rollick.spaces.spec import MASK_KEY
from rollick.spaces.tree import Array, Leaf, Path

Images = Literal["none", "pixels", "grids"]
"""What is kept as an image: nothing, three axes of uint8 from 0 to 255, or any Box with two or three axes."""

CLIP = 10.0
"""The limit of a normalised observation or reward, as in SB3's `VecNormalize`."""


@dataclass(frozen=True)
class Field:
    """One leaf of one view."""

    view: str
    index: int  # of the leaf in its column
    leaf: Leaf
    path: Path  # within the view's value
    frames: int
    is_image: bool
    scale: float  # what the values are multiplied by, unless they are normalised
    first: int  # its first feature; images have none

    @property
    def categories(self) -> list[tuple[int, int]]:
        """The (first value, number of values) of each element that enters as a one-hot vector."""
        return [] if isinstance(self.leaf.space, spaces.MultiBinary) else self.leaf.categories()

    @property
    def width(self) -> int:
        return 0 if self.is_image else self.frames * (sum(n for _, n in self.categories) or self.leaf.size)

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + self.width)

    @property
    def is_measurement(self) -> bool:
        """Whether normalisation applies."""
        return not (self.is_image or self.leaf.categories() or self.scale != 1 or self.leaf.dtype == bool)


def _is_pixels(leaf: Leaf) -> bool:
    box = leaf.space
    in_range = isinstance(box, spaces.Box) and bool((box.low == 0).all() and (box.high == 255).all())
    return in_range and leaf.dtype == np.uint8


class Features:
    """The fields of a policy's input. Those that aren't images are laid end to end: by view, leaf, frame, element.

    Attributes:
        views: The observation, unless a view holds it already, and then the views.
    """

    def __init__(self, layout: Layout, views: Mapping[str, View], images: Images, scale_pixels: bool) -> None:
        covered = any(view.column == "obs" and 0 in view.shifts for view in views.values())
        self.views = ({} if covered else {"obs": View("obs")}) | dict(views)
        self.fields: list[Field] = []
        self.width = 0
        for name, view in self.views.items():
            reader = Reader(view, layout)
            for index in reader.indices:
                leaf = reader.column.tree.leaves[index]
                if reader.stored == "obs" and leaf.path[:1] == (MASK_KEY,) and not reader.below:
                    continue
                axes, pixels = len(leaf.shape), _is_pixels(leaf)
                is_image = isinstance(leaf.space, spaces.Box) and (
                    (images == "grids" and axes in (2, 3))
                    or (images == "pixels" and axes == 3 and (pixels or not scale_pixels))
                )
                scale = 1 / 255 if scale_pixels and pixels and (is_image or axes == 3) else 1.0
                path = leaf.path[len(reader.below) :]
                field = Field(name, index, leaf, path, len(view.shifts), is_image, scale, self.width)
                self.fields.append(field)
                self.width += field.width
        if not (self.width or self.has_images):
            raise ConfigError(f"The observation space {layout.spec.observation_space} holds nothing to learn from.")

    @property
    def has_images(self) -> bool:
        return any(field.is_image for field in self.fields)


def merge_moments(moments: Array, values: Array, first: int = 0) -> None:
    """Take `values` `[B, n]` into the running count, mean and variance: n columns of `moments`, from column `first`."""
    returns.merge_moments(moments, first, np.ascontiguousarray(values, np.float64))


def first_moments(n: int) -> Array:
    """The `moments` before any value: mean 0 and variance 1, with next to no weight."""
    return np.repeat([[1e-4], [0.0], [1.0]], n, axis=1)
