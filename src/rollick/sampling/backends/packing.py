"""Pickling what goes to workers in other processes: above all the actors, which go once a round.

Between two rounds, a fused actor changes only in some arrays. A worker that has the rest copies those into the actor
that it has, which costs a fraction of unpickling a new one and preparing that for the tables.
"""

import pickle
from collections.abc import Iterable
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from rollick.envs.global_random import pickle_without_generators
from rollick.errors import ConfigError
from rollick.kernels.pointers import aligned
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.worker import Assignment, Worker

PackedActors: TypeAlias = Any
"""An `ActorSet` as it was when `RemoteBackend.pack` was called: bytes, or a backend's own reference to those."""

_FLOAT32_BYTES = 4


def pickle_for_worker(value: object, what: str) -> bytes:
    """Pickle `value`, or raise a `ConfigError` that calls it `what`."""
    try:
        pickled: bytes = pickle_without_generators(value) if isinstance(value, Assignment) else cloudpickle.dumps(value)
    except Exception as error:
        raise ConfigError(
            f"The {what} can't be sent to a worker process: {error}. Make what can't be pickled inside it, or use "
            "backend='thread' or 'inline'."
        ) from error
    return pickled


def unpickle_in_worker(pickled: bytes, what: str, buffers: Iterable[memoryview] = ()) -> Any:
    """Load a pickle, or raise a `ConfigError` that calls it `what`.

    Arrays that the pickle left out become windows on the `buffers`.
    """
    try:
        return pickle.loads(pickled, buffers=buffers)
    except Exception as error:
        raise ConfigError(
            f"A worker process can't load the {what}: {error!r}. Use backend='thread' or 'inline'."
        ) from None


class Packer:
    """The parent's side: packs actor sets for an `Unpacker`."""

    def __init__(self) -> None:
        self._pickled_objects: list[object] = []  # the last actor set, and the actors that did its work then
        self._pickled = b""
        self._buffers: list[pickle.PickleBuffer] = []  # the memory of its arrays, which the pickle leaves out

    def pack(self, actor_set: ActorSet) -> bytes:
        """The actors as they are now: a pickle, and the contents of the arrays that it leaves out.

        The bytes equal the last call's if nothing has changed.
        """
        actors = [actor.current for actor in actor_set.actors]
        if not all(actor.changes_only_in_arrays for actor in actors):
            return pickle.dumps((pickle_for_worker(actor_set, "actor"), []))
        objects: list[object] = [actor_set, *actors]
        if list(map(id, objects)) != list(map(id, self._pickled_objects)):
            self._pickled_objects = objects
            self._buffers = []
            self._pickled = cloudpickle.dumps(actor_set, protocol=5, buffer_callback=self._buffers.append)
        return pickle.dumps((self._pickled, [buffer.raw().tobytes() for buffer in self._buffers]))


class Unpacker:
    """One worker's side: takes in the actor sets that a `Packer` packed."""

    def __init__(self) -> None:
        self._pickled = b""
        self._buffers: list[memoryview] = []  # the memory of the present actors' arrays

    def deliver(self, packed: bytes, worker: Worker) -> None:
        """Give the worker the packed actors. If it has them but for their arrays, those are overwritten in place."""
        pickled, contents = pickle.loads(packed)
        is_new = pickled != self._pickled or not contents
        if is_new:
            self._buffers = [_aligned_buffer(len(content)) for content in contents]
        for buffer, content in zip(self._buffers, contents, strict=True):
            buffer[:] = content
        if is_new:
            worker.set_actors(unpickle_in_worker(pickled, "actor", self._buffers))
            self._pickled = pickled


def _aligned_buffer(n_bytes: int) -> memoryview:
    return aligned(n_bytes // _FLOAT32_BYTES + 1).view(np.uint8)[:n_bytes].data
