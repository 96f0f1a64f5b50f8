"""A lineup on its way to workers in other processes.

Between two rounds, a fused actor changes only in some arrays. A worker that has the rest takes those into the actor
that it has, which costs a fraction of unpickling and binding a new one.
"""

import pickle
from collections.abc import Iterable
from typing import Any

import cloudpickle
import numpy as np

from rollick.errors import ConfigError
from rollick.kernels.pointers import aligned
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.worker import Worker


def for_workers(value: Any, what: str) -> bytes:
    """`value`, pickled. `what` names it in the error if it can't be."""
    try:
        return cloudpickle.dumps(value)  # type: ignore[no-any-return]
    except Exception as error:
        raise ConfigError(
            f"The {what} can't be sent to a worker process: {error}. Make what can't be pickled inside it, or use "
            "backend='thread' or 'inline'."
        ) from error


def unpickle(data: bytes, what: str, buffers: Iterable[memoryview] = ()) -> Any:
    """The inverse of `for_workers`. Arrays that the pickle left out become windows on the `buffers`."""
    try:
        return pickle.loads(data, buffers=buffers)
    except Exception as error:
        raise ConfigError(
            f"A worker process can't load the {what}: {error!r}. Use backend='thread' or 'inline'."
        ) from None


class Packer:
    """Packs lineups as they are now. A parcel equals the last one if nothing has changed."""

    def __init__(self) -> None:
        self._parts: list[object] = []
        self._pickled = b""
        self._buffers: list[pickle.PickleBuffer] = []  # the memory of the lineup's arrays, which the pickle leaves out

    def pack(self, actor_set: ActorSet) -> bytes:
        actors = [actor.current for actor in actor_set.actors]
        if not all(actor.changes_only_in_arrays for actor in actors):
            return pickle.dumps((for_workers(actor_set, "actor"), []))
        if list(map(id, [actor_set, *actors])) != list(map(id, self._parts)):
            self._parts, self._buffers = [actor_set, *actors], []
            self._pickled = cloudpickle.dumps(actor_set, protocol=5, buffer_callback=self._buffers.append)
        return pickle.dumps((self._pickled, [buffer.raw().tobytes() for buffer in self._buffers]))


class Unpacker:
    """Gives one worker the lineups that a `Packer` packed."""

    def __init__(self) -> None:
        self._pickled = b""
        self._buffers: list[memoryview] = []

    def deliver(self, parcel: bytes, worker: Worker) -> None:
        pickled, contents = pickle.loads(parcel)
        is_new = pickled != self._pickled or not contents
        if is_new:
            self._buffers = [aligned(len(own) // 4 + 1).view(np.uint8)[: len(own)].data for own in contents]
        for buffer, own in zip(self._buffers, contents, strict=True):
            buffer[:] = own
        if is_new:
            worker.set_actors(unpickle(pickled, "actor", self._buffers))
            self._pickled = pickled
