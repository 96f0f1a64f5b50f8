"""A features extractor's input in the spaces and axes that Stable-Baselines3 gives it."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from rollick.experience.features import Features, InputField
from rollick.experience.layout import Layout
from rollick.networks import inputs
from rollick.networks.inputs import Inputs
from rollick.spaces.spec import MASK_KEY
from rollick.spaces.tree import Path, Space


def is_sb3_extractor(factory: object) -> bool:
    """Whether a `features_extractor_class` derives from SB3's `BaseFeaturesExtractor`, or is a partial of one."""
    while isinstance(factory, functools.partial):
        factory = factory.func
    ancestors = {f"{base.__module__}.{base.__name__}" for base in getattr(factory, "__mro__", ())}
    return "stable_baselines3.common.torch_layers.BaseFeaturesExtractor" in ancestors


class SB3Inputs(Inputs):
    """The input for an extractor that was written for SB3. The policy's name makes no difference to it.

    A Dict stays whole, with its action mask. Only three axes of uint8 from 0 to 255 are an image, whose channels move
    to the front and which is divided by 255. Any other Box keeps its declared axes and values.

    SB3 has no views. Stacked frames of a grid are joined along its channels, wherever those were declared.

    Attributes:
        is_like_plain_inputs: Whether `Inputs` would give an extractor just the same.
    """

    def __init__(self, features: Features, normalize: bool, layout: Layout) -> None:
        super().__init__(features, normalize)
        view_names = list(features.views)
        self._masks = _mask_fields(features, layout)
        self._fields = sorted(
            [*features.fields, *self._masks], key=lambda field: (view_names.index(field.view), field.index)
        )
        self._paths = [_path(field, has_several_views=len(view_names) > 1) for field in self._fields]
        plain_space = self.space
        self.space = inputs.nest(self._paths, list(map(_space, self._fields)), spaces.Dict, spaces.Tuple)
        # A stack of channels may be as long as the sides, and then its place doesn't show in the space.
        has_stack_last = any(field.frames > 1 and _keeps_channels_last(field) for field in self._fields)
        self.is_like_plain_inputs = self.space == plain_space and not has_stack_last

    def forward(self, batch: Mapping[str, Any]) -> list[Tensor]:
        """Each field in the shape of its space, or as `[B, width]` if it is one-hot."""
        return [self._encode(field, batch) for field in self._fields]

    def nested(self, encoded: list[Tensor]) -> Any:
        """The result of `forward`, nested like `space`."""
        return inputs.nest(self._paths, encoded, dict, tuple)

    def _encode(self, field: InputField, batch: Mapping[str, Any]) -> Tensor:
        stored = inputs.stored_value(batch, field)
        if field in self._masks:
            return stored.reshape(len(stored), *inputs.stacked_shape(field)).float()
        if _is_sb3_image(field):
            return inputs.encode_image(field, stored, _has_shortest_axis_first(field))
        if field.is_image:
            return _encode_grid(field, stored)
        if field.categories:
            return inputs.one_hot(stored, field.frames, field.categories)
        return self._encode_numbers(field, stored, batch).reshape(len(stored), *inputs.stacked_shape(field))


def _mask_fields(features: Features, layout: Layout) -> list[InputField]:
    """A field for each leaf of the action mask in each view of the whole observation. `Features` leaves those out."""
    return [
        InputField(name, index, leaf, leaf.path, frames=len(view.shifts), is_image=False, scale=1.0, first=0)
        for name, view in features.views.items()
        if view.column == "obs"
        for index, leaf in enumerate(layout.spec.obs.leaves)
        if leaf.path[:1] == (MASK_KEY,)
    ]


def _path(field: InputField, has_several_views: bool) -> Path:
    return (field.view, *field.path) if has_several_views else field.path


def _is_sb3_image(field: InputField) -> bool:
    box = field.leaf.space
    if not isinstance(box, spaces.Box) or box.dtype != np.uint8 or len(box.shape) != 3:
        return False
    return bool((box.low == 0).all() and (box.high == 255).all())


def _has_shortest_axis_first(field: InputField) -> bool:
    """SB3's test of whether an image has its channels first already."""
    return field.leaf.shape[0] == min(field.leaf.shape)


def _keeps_channels_last(field: InputField) -> bool:
    """Whether a field is a grid whose last axis holds its channels, and which SB3 doesn't take for an image."""
    shape = field.leaf.shape
    return field.is_image and not _is_sb3_image(field) and len(shape) == 3 and not inputs.has_channels_first(shape)


def _encode_grid(field: InputField, stored: Tensor) -> Tensor:
    """A field that is an image to Rollick and not to SB3, in its declared axes."""
    if field.frames == 1:
        return stored.reshape(len(stored), *field.leaf.shape).float()
    stack = inputs.encode_image(field, stored, inputs.has_channels_first(field.leaf.shape))
    return stack.permute(0, 2, 3, 1).contiguous() if _keeps_channels_last(field) else stack


def _space(field: InputField) -> Space:
    """The space that the extractor is told that a field has."""
    if _is_sb3_image(field):
        return inputs.image_space(field, inputs.image_shape(field, _has_shortest_axis_first(field)))
    if field.frames == 1 and field.leaf.space is not None:
        return field.leaf.space
    if _keeps_channels_last(field):
        channels, height, width = inputs.image_shape(field, channels_first=False)
        return inputs.image_space(field, (height, width, channels))
    return inputs.input_space(field)
