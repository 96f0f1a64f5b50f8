"""From stored values to a network's input."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollick.experience.features import CENTRAL_VIEW, CLIP, Features, InputField, initial_moments, merge_moments
from rollick.experience.layout import Layout
from rollick.experience.table import Table
from rollick.experience.views import Reader
from rollick.networks.batches import PolicyBatch
from rollick.networks.devices import to_tensor
from rollick.spaces.spec import CENTRAL_STATE
from rollick.spaces.tree import Array, Path, Space

_ROWS_AT_ONCE = 4096


class Inputs(nn.Module):
    """Turns a batch into floats: one-hot vectors, scaled images with their channels first, and normalised measurements.

    Attributes:
        features: The fields of the input. Each is one leaf of the observation or of a view.
        normalized: The fields that are normalised.
        moments: If any are, the running count, mean and variance of every feature, `[3, features.width]`. They
            stay on the CPU, where they are merged in float64, and a device is sent them with each batch.
        space: The space of what `nested` returns, which a features extractor is made from.
    """

    moments: Tensor

    def __init__(self, features: Features, normalize: bool) -> None:
        super().__init__()
        self.features = features
        all_fields = [*features.fields, *features.critic_fields]
        self.normalized = [field for field in all_fields if normalize and field.is_measurement]
        if self.normalized:
            self.register_buffer("moments", torch.from_numpy(initial_moments(features.width)))
        self._paths = _input_paths(features)
        field_spaces = [input_space(field) for field in features.fields]
        self.space: Space = nest(self._paths, field_spaces, spaces.Dict, spaces.Tuple)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Leave `moments` where they are when torch moves the policy to a device."""
        if fn(torch.empty(0, device="cpu")).is_cpu:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def forward(self, batch: Mapping[str, Any]) -> list[Tensor]:
        """Each field as `[B, width]`, or as `[B, channels, height, width]` if it is an image."""
        return self._encode_fields(self.features.fields, batch)

    def for_critic(self, batch: PolicyBatch) -> list[Tensor]:
        """Like `forward`, for the fields that only a critic sees."""
        fields = self.features.critic_fields
        if CENTRAL_STATE in batch or fields[-1].view != CENTRAL_STATE:
            return self._encode_fields(fields, batch)
        # A batch for acting lacks the central state, though its rows may have it.
        state = batch.rows.view(Reader(CENTRAL_VIEW, batch.rows.table.layout))
        return self._encode_fields(fields, {**batch, CENTRAL_STATE: state})

    def _encode_fields(self, fields: list[InputField], batch: Mapping[str, Any]) -> list[Tensor]:
        encoded = []
        for field in fields:
            stored = stored_value(batch, field)
            if field.is_image:
                encoded.append(encode_image(field, stored, has_channels_first(field.leaf.shape)))
            elif categories := field.categories:
                encoded.append(one_hot(stored, field.frames, categories))
            else:
                encoded.append(self._encode_numbers(field, stored, batch))
        return encoded

    def _encode_numbers(self, field: InputField, stored: Tensor, batch: Mapping[str, Any]) -> Tensor:
        """A field that is neither an image nor one-hot, flattened to `[B, width]` and normalised or scaled."""
        x = stored.reshape(len(stored), field.width).float()
        if self.normalized and field.is_measurement:
            moments = self.moments if x.is_cpu else self._moments_on(x.device, batch)
            _, mean, variance = moments[:, field.span].float().unbind()
            standardised = (x - mean) * (variance + 1e-8).rsqrt()
            return standardised.clamp(-CLIP, CLIP)
        return x if field.scale == 1 else x * field.scale

    def _moments_on(self, device: torch.device, batch: Mapping[str, Any]) -> Tensor:
        if isinstance(batch, PolicyBatch):
            return batch.rows.from_host(self, lambda: self.moments.float())
        return to_tensor(self.moments.float().numpy(), device)

    def nested(self, encoded: list[Tensor]) -> Any:
        """The result of `forward`, shaped and nested like `space`."""
        shaped = []
        for field, x in zip(self.features.fields, encoded, strict=True):
            if field.is_image or field.categories:
                shaped.append(x)
            else:
                shaped.append(x.reshape(len(x), *stacked_shape(field)))
        return nest(self._paths, shaped, dict, tuple)

    def absorb(self, table: Table, rows: Array) -> None:
        """Merge these rows into the running means and variances, if anything is normalised."""
        if not self.normalized:
            return
        moments = self.moments.numpy()  # this is the buffer's own memory
        readers = table.layout.plans.get(self.features) or self._make_readers(table.layout)
        for field, reader in zip(self.normalized, readers, strict=True):
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                leaves, _ = reader.read_leaves(table, rows[first : first + _ROWS_AT_ONCE])
                values = leaves[field.index]
                merge_moments(moments, values.reshape(len(values), -1), field.first)

    def absorb_values(self, field: InputField, values: Array) -> None:
        """Merge further values of a normalised field's leaf, `[B, ...]`, into the statistics of each of its frames."""
        merge_moments(self.moments.numpy(), np.tile(values.reshape(len(values), -1), field.frames), field.first)

    def _make_readers(self, layout: Layout) -> list[Reader]:
        """Make a reader for each normalised field, and have the layout keep them for later calls of `absorb`."""
        views = {CENTRAL_STATE: CENTRAL_VIEW} | self.features.views
        readers = [Reader(views[field.view], layout, only=field.index) for field in self.normalized]
        layout.plans[self.features] = readers
        return readers


def stored_value(batch: Mapping[str, Any], field: InputField) -> Tensor:
    """The tensor of a batch that a field is made from."""
    value = batch[field.view]
    for key in field.path:
        value = value[key]
    stored: Tensor = value
    return stored


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether an image's channels are its first axis: the odd one out beside a square, or else the shorter end."""
    if len(shape) == 2:  # its one channel has no axis
        return True
    first, middle, last = shape
    starts_square = first == middle
    ends_square = middle == last
    if starts_square != ends_square:
        return ends_square
    return first <= last


def image_shape(field: InputField, channels_first: bool | None = None) -> tuple[int, int, int]:
    """An image's `(channels, height, width)` as an encoder gets it. Stacked frames count as further channels.

    `channels_first` says how the image is stored. By default its shape tells.
    """
    shape = field.leaf.shape
    if channels_first is None:
        channels_first = has_channels_first(shape)
    if len(shape) == 2:
        channels = 1
        height, width = shape
    elif channels_first:
        channels, height, width = shape
    else:
        height, width, channels = shape
    return field.frames * channels, height, width


def image_space(field: InputField, shape: tuple[int, int, int]) -> Space:
    """A Box of this shape, with the type and the widest limits of an image."""
    box: Any = field.leaf.space  # a Box, whose stubs refuse its own dtype as an argument
    # The limits are arrays, since Box refuses a single truth value.
    return spaces.Box(np.full(shape, box.low.min()), np.full(shape, box.high.max()), dtype=box.dtype)


def encode_image(field: InputField, stored: Tensor, channels_first: bool) -> Tensor:
    """Frames, whose channels are stored first or last, as scaled floats: `[B, frames * channels, height, width]`."""
    shape = field.leaf.shape
    if len(shape) == 2:
        shape = (1, *shape)
    x = stored.reshape(-1, field.frames, *shape)
    # Either order of the axes leads to [B, height, width, frames, channels].
    order = (0, 3, 4, 1, 2) if channels_first else (0, 2, 3, 1, 4)
    # Channels lie last in memory, where convolutions are fastest, and are moved there while still bytes.
    x = x.permute(order).flatten(3).contiguous()
    x = x.permute(0, 3, 1, 2).to(torch.float32, copy=True)
    return x if field.scale == 1 else x.mul_(field.scale)


def one_hot(stored: Tensor, n_frames: int, categories: list[tuple[int, int]]) -> Tensor:
    """Discrete values as one-hot vectors, `[B, width]`. `categories` has each element's first value and count."""
    values = stored.reshape(-1, n_frames, len(categories)).long()
    vectors = [
        values[..., element, None] == torch.arange(start, start + count, device=values.device)
        for element, (start, count) in enumerate(categories)
    ]
    return torch.cat(vectors, dim=2).flatten(1).float()


def stacked_shape(field: InputField) -> tuple[int, ...]:
    """The shape of one row of a field. Frames of a vector are laid end to end, and those of a matrix get an axis."""
    shape = field.leaf.shape
    if field.frames == 1:
        return shape
    if len(shape) < 2:
        return (field.frames * field.leaf.size,)
    return (field.frames, *shape)


def _input_paths(features: Features) -> list[Path]:
    """Where each field lies in the nested value that a features extractor is given.

    A lone view goes without its name. So does the "observation" whose only partner is an action mask.
    """
    if len(features.views) > 1:
        return [(field.view, *field.path) for field in features.fields]
    paths = [field.path for field in features.fields]
    if all(path[:1] == ("observation",) for path in paths):
        return [path[1:] for path in paths]
    return paths


def input_space(field: InputField) -> Space:
    """The space that a features extractor is told that a field has."""
    leaf = field.leaf
    if field.categories:
        counts = [count for _, count in field.categories] * field.frames
        return spaces.Discrete(counts[0]) if len(counts) == 1 else spaces.MultiDiscrete(counts)
    if field.is_image:
        return image_space(field, image_shape(field))
    if field.frames == 1 and leaf.space is not None:
        return leaf.space
    return spaces.Box(-np.inf, np.inf, stacked_shape(field))


def nest(paths: list[Path], values: list[Any], make_dict: Callable[..., Any], make_tuple: Callable[..., Any]) -> Any:
    """Put each value at its path. Names lead into what `make_dict` makes, and numbers into what `make_tuple` makes."""
    if paths == [()]:
        return values[0]
    indices_by_key: dict[str | int, list[int]] = {}
    for i, path in enumerate(paths):
        indices_by_key.setdefault(path[0], []).append(i)
    children = {}
    for key, inside in indices_by_key.items():
        children[key] = nest([paths[i][1:] for i in inside], [values[i] for i in inside], make_dict, make_tuple)
    if isinstance(paths[0][0], int):
        return make_tuple(list(children.values()))
    return make_dict(list(children.items()))  # given a dict, `spaces.Dict` would sort the keys
