"""From stored values to a network's input."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollick.experience.features import CLIP, Features, Field, first_moments, merge_moments
from rollick.experience.table import Table
from rollick.experience.views import Reader
from rollick.spaces.tree import Array, Path, Space

_ROWS_AT_ONCE = 4096


def channels_first(shape: tuple[int, ...]) -> bool:
    """Whether an image's channels are its first axis: the odd one out beside a square, or else the shorter end."""
    if (shape[0] == shape[1]) != (shape[1] == shape[2]):
        return shape[1] == shape[2]
    return shape[0] <= shape[2]


class Inputs(nn.Module):
    """One-hot vectors, scaled images with their channels first, and normalised measurements.

    Attributes:
        space: What `nested` returns, in the terms that an SB3 features extractor expects.
    """

    moments: Tensor

    def __init__(self, features: Features, normalize: bool) -> None:
        super().__init__()
        self.features = features
        self.normalized = [field for field in features.fields if normalize and field.is_measurement]
        if self.normalized:
            self.register_buffer("moments", torch.from_numpy(first_moments(features.width)))
        self._paths = _input_paths(features)
        self.space: Space = _nest(self._paths, list(map(input_space, features.fields)), spaces.Dict, spaces.Tuple)

    def forward(self, batch: Mapping[str, Any]) -> list[Tensor]:
        """Each field as `[B, width]`, or as `[B, channels, height, width]` if it is an image."""
        return [self._encode(field, _part(batch[field.view], field.path)) for field in self.features.fields]

    def nested(self, encoded: list[Tensor]) -> Any:
        """The result of `forward`, shaped and nested like `space`."""
        shaped = [
            x if f.is_image or f.categories else x.reshape(len(x), *_stacked(f, f.leaf.shape))
            for f, x in zip(self.features.fields, encoded, strict=True)
        ]
        return _nest(self._paths, shaped, dict, tuple)

    def _encode(self, field: Field, x: Tensor) -> Tensor:
        if field.is_image:
            shape = field.leaf.shape if len(field.leaf.shape) == 3 else (1, *field.leaf.shape)
            first = len(field.leaf.shape) == 2 or channels_first(shape)
            x = x.reshape(-1, field.frames, *shape).permute((0, 3, 4, 1, 2) if first else (0, 2, 3, 1, 4))
            # Channels lie last in memory, where convolutions are fastest, and are moved there while still bytes.
            x = x.flatten(3).contiguous().permute(0, 3, 1, 2).to(torch.float32, copy=True)
            return x if field.scale == 1 else x.mul_(field.scale)
        if categories := field.categories:
            x = x.reshape(-1, field.frames, len(categories)).long()
            hot = [x[..., i, None] == torch.arange(a, a + n, device=x.device) for i, (a, n) in enumerate(categories)]
            return torch.cat(hot, dim=2).flatten(1).float()
        x = x.reshape(len(x), field.width).float()
        if self.normalized and field.is_measurement:
            _, mean, variance = self.moments[:, field.span].float().unbind()
            return ((x - mean) * (variance + 1e-8).rsqrt()).clamp(-CLIP, CLIP)
        return x if field.scale == 1 else x * field.scale

    def absorb(self, table: Table, rows: Array) -> None:
        """Take these rows into the statistics."""
        if not self.normalized:
            return
        moments, layout = self.moments.cpu().numpy(), table.layout
        if self.features not in layout.plans:
            views = self.features.views
            layout.plans[self.features] = [Reader(views[own.view], layout, only=own.index) for own in self.normalized]
        for field, reader in zip(self.normalized, layout.plans[self.features], strict=True):
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                values = reader.read_leaves(table, rows[first : first + _ROWS_AT_ONCE])[0][field.index]
                merge_moments(moments, values.reshape(len(values), -1), field.first)
        if not self.moments.is_cpu:
            self.moments.copy_(torch.from_numpy(moments))


def _part(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def _stacked(field: Field, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Frames of a vector are laid end to end, and those of a matrix get an axis."""
    if field.frames == 1:
        return shape
    return (field.frames * field.leaf.size,) if len(shape) < 2 else (field.frames, *shape)


def _input_paths(features: Features) -> list[Path]:
    """A lone view goes without its name, and so does the lone partner of an action mask."""
    paths = [field.path for field in features.fields]
    if len(features.views) > 1:
        return [(field.view, *field.path) for field in features.fields]
    return [path[1:] for path in paths] if all(path[:1] == ("observation",) for path in paths) else paths


def input_space(field: Field) -> Space:
    leaf = field.leaf
    if field.categories:
        sizes = [n for _, n in field.categories] * field.frames
        return spaces.Discrete(sizes[0]) if len(sizes) == 1 else spaces.MultiDiscrete(sizes)
    if field.is_image:
        shape = leaf.shape
        shape = (1, *shape) if len(shape) == 2 else shape if channels_first(shape) else (shape[2], *shape[:2])
        box: Any = leaf.space
        return spaces.Box(box.low.min(), box.high.max(), (field.frames * shape[0], *shape[1:]), box.dtype)
    if field.frames == 1 and leaf.space is not None:
        return leaf.space
    return spaces.Box(-np.inf, np.inf, _stacked(field, leaf.shape))


def _nest(paths: list[Path], values: list[Any], as_dict: Any, as_tuple: Any) -> Any:
    if paths == [()]:
        return values[0]
    children = []
    for key in dict.fromkeys(path[0] for path in paths):
        inside = [i for i, path in enumerate(paths) if path[0] == key]
        children.append((key, _nest([paths[i][1:] for i in inside], [values[i] for i in inside], as_dict, as_tuple)))
    return as_tuple([child for _, child in children]) if isinstance(children[0][0], int) else as_dict(children)
