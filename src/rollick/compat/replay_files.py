"""A model's replay buffer as a file of its own. It has Rollick's format, and so holds no pickle."""

import copy
import warnings
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from rollick import checks
from rollick.errors import CheckpointError, ConfigError
from rollick.files import archive
from rollick.files.codec import arrays_in
from rollick.learning.replay_source import ReplaySource
from rollick.persistence.values import CODEC
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array
from rollick.training.parts import ModelParts, NoSpacesError

_KIND = "replay"
_SUFFIX = ".pkl"  # scripts look for the file under the name that SB3 gives it


def write_replay(parts: ModelParts, given: archive.Given) -> None:
    """Write the buffer's rows and priorities, with what is needed to tell which models they fit."""
    source = _source(parts)
    spec = parts.learner.policy.space_spec
    content = {
        "observation_space": spec.observation_space,
        "action_space": spec.action_space,
        "capacity": source.buffer.capacity,
        "prioritized": source.settings.prioritized_replay,
        "buffer": source.checkpointed_parts()["replay"].state_dict(),
    }
    arrays: list[Array] = []
    encoded = CODEC.encode(content, arrays)
    archive.write(archive.target(given, _SUFFIX), _KIND, encoded, arrays)


def read_replay(parts: ModelParts, given: archive.Given) -> None:
    """Give the model the file's buffer in place of its own. If that doesn't fit, the model keeps its own."""
    source = _source(parts)
    settings = source.settings
    place = archive.source(given, _SUFFIX)
    file = archive.name_of(place)
    try:
        _, encoded, arrays = archive.read(place, _KIND, wanted=_arrays_of_spaces)
    except archive.DamagedFileError as error:
        error.add_note("A replay buffer that Stable-Baselines3 saved is a pickle, and those aren't read.")
        raise
    own_spec = replace(parts.learner.policy.space_spec, masked=False)
    with archive.reporting_damage(file):
        content = CODEC.decode(encoded, arrays)
        difference = own_spec.difference(Spec(content["observation_space"], content["action_space"], False))
        capacity = checks.whole()("capacity", content["capacity"])
        is_prioritized = content["prioritized"]
    if difference is not None:
        raise CheckpointError(f"The replay buffer in {file} has {difference}. Load it into a model with its spaces.")
    if is_prioritized != settings.prioritized_replay:
        raise CheckpointError(f"The replay buffer in {file} is for a model with prioritized_replay={is_prioritized}.")

    # Rows keep their places in a ring, so the new buffer has the file's capacity.
    own_buffer = source.buffer
    held_raw_rows = source.holds_raw_rows
    source.buffer = copy.copy(own_buffer)
    source.buffer.reset()
    source.buffer.capacity = capacity
    try:
        source.checkpointed_parts()["replay"].load_state_dict(content["buffer"])
    except BaseException as error:
        source.buffer = own_buffer
        source.holds_raw_rows = held_raw_rows
        if not isinstance(error, ValueError | LookupError | TypeError):
            raise
        raise CheckpointError(
            f"The replay buffer in {file} doesn't fit this model, which needs the views, frame_stack, memory and kind "
            f"of action noise that it was filled with. {type(error).__name__}: {error}"
        ) from error
    if capacity != settings.buffer_size:
        message = f"buffer_size was {settings.buffer_size:,}, and is now {capacity:,}, as in {file}."
        settings.buffer_size = capacity
        warnings.warn(message, stacklevel=3)


def _arrays_of_spaces(kind: str, content: Any) -> Collection[int]:
    """The arrays to read at once. The rows go straight from the file to their places, so as to be in memory once."""
    return arrays_in([content["observation_space"], content["action_space"]])


def _source(parts: ModelParts) -> ReplaySource:
    if not parts.kind.uses_replay:
        raise ConfigError(
            f"{parts.kind.algorithm} learns from each rollout and then drops it, so it has no replay buffer."
        )
    if not parts.is_built:
        raise NoSpacesError("replay_buffer")
    assert isinstance(parts.source, ReplaySource)
    return parts.source
