"""The log of the requests that have changed an environment, which a new one repeats to take its place."""

import copy
import dataclasses
import hashlib
import pickle
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import cloudpickle
import numpy as np

from rollick.envs.requests import EnvRequest
from rollick.files.codec import Codec

# The `moves` of changes that came before the running episode's first observation.
BEFORE = -2
OPENING = -1  # the options of the reset that began it

_MOST_EARLIER = 256  # changes from before the running episode
_MOST_RECENT = 2048
_MOST_BYTES = 1 << 22  # in each of the two
_OBJECT_BYTES = 1 << 16  # what arguments count as that aren't plain data

_PASSIVE_METHODS = ("render", "action_masks", "close")


def may_change(request: EnvRequest) -> bool:
    """Whether a request may change what its environment does afterwards."""
    if request.kind == "env_method":
        return request.name not in _PASSIVE_METHODS and not request.name.startswith("__")
    return request.kind in ("set_attr", "set_options", "seed")


def _is_plain(value: object) -> bool:
    """Whether a file gives `value` back just as it is. It would make an int of an enum, and a tuple of a named one."""
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in "biuf"
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    return value is None or type(value) in (bool, int, float, str, bytes)


@dataclasses.dataclass(eq=False)
class Change:
    """A request that was carried out.

    Attributes:
        moves: The environment's steps in the running episode until then, or `BEFORE`, or `OPENING`.
        times: How often it was made.
        digest: It is equal for equal requests. None if the arguments aren't plain data: they are then not copied.
        size: About how many bytes the arguments have.
        is_lost: Whether the arguments are gone, since a checkpoint or a message couldn't hold them.
        first_digest: For an attribute, the digest of its first `set_attr`, which the log may have dropped.
    """

    request: EnvRequest
    moves: int
    times: int = 1
    digest: bytes | None = None
    size: int = _OBJECT_BYTES
    is_lost: bool = False
    first_digest: bytes | None = None

    @classmethod
    def of(cls, request: EnvRequest, moves: int, times: int = 1) -> Self:
        """The change that a request is about to make."""
        request = request._replace(args=tuple(request.args), kwargs=dict(request.kwargs or {}))
        if not _is_plain(tuple(request)):
            return cls(request, moves, times)
        encoded, arrays = Codec().fingerprint(request)
        content = b"".join([repr(encoded).encode(), *arrays])
        return cls(copy.deepcopy(request), moves, times, hashlib.sha256(content).digest(), len(content))

    @property
    def target(self) -> tuple[str, str]:
        """What the request is aimed at. A later change with the same target often makes this one needless."""
        return self.request.kind, self.request.name

    def require_sound(self) -> None:
        """Raise a `ValueError` for a change from a file that no run would have logged."""
        is_counted = type(self.moves) is int and type(self.times) is int and self.moves >= BEFORE and self.times > 0
        takes_one = self.request.kind != "env_method" and not self.is_lost
        if not may_change(self.request) or not is_counted or (takes_one and len(self.request.args) != 1):
            raise ValueError(f"it holds an unsound {self.request}")

    def own_request(self) -> EnvRequest:
        """The request for an environment, which may alter plain arguments without altering the log."""
        return self.request if self.digest is None else copy.deepcopy(self.request)

    def as_call(self) -> EnvRequest:
        """A request with the change's lasting effect. For options, that is a reset with them."""
        request = self.own_request()
        if request.kind == "set_options":
            return EnvRequest("env_method", "reset", kwargs={"options": request.args[0]})
        return request

    def pack(self) -> dict[str, Any]:
        """The change as plain data. Arguments that aren't go under "pickled", which no file may hold."""
        kind, name, args, kwargs = self.request
        packed: dict[str, Any] = {"kind": kind, "name": name, "moves": self.moves, "times": self.times}
        packed["first_digest"] = self.first_digest
        if self.digest is not None:
            return packed | {"arguments": (args, kwargs)}
        if self.is_lost:
            return packed
        try:
            return packed | {"pickled": cloudpickle.dumps((args, kwargs))}
        except Exception:  # it unpacks as lost, and the user is told when that matters
            return packed

    @classmethod
    def unpack(cls, packed: Mapping[str, Any]) -> Self:
        """The change that `pack` gave."""
        request = EnvRequest(packed["kind"], packed["name"])
        if "arguments" in packed:
            args, kwargs = packed["arguments"]
        elif "pickled" in packed:
            args, kwargs = pickle.loads(packed["pickled"])
        else:
            return cls(request, packed["moves"], packed["times"], is_lost=True)
        change = cls.of(request._replace(args=args, kwargs=kwargs), packed["moves"], packed["times"])
        change.first_digest = packed.get("first_digest")
        return change


class ChangeLog:
    """One environment's changes, in their order. It has bounds: see `_add`.

    Attributes:
        earlier: Those from before the running episode.
        recent: The options of that episode's reset, and those since. Some may be waiting for the next reset.
    """

    def __init__(self, changes: Iterable[Change] = ()) -> None:
        self.earlier: list[Change] = []
        self.recent: list[Change] = []
        for change in changes:
            (self.earlier if change.moves == BEFORE else self.recent).append(change)
        self._is_reported = False

    def __iter__(self) -> Iterator[Change]:
        return iter(self.earlier + self.recent)

    def add(self, change: Change) -> None:
        """Log a change in the running episode."""
        if change.request.kind == "set_attr":
            older = next((old for old in self if old.target == change.target), None)
            change.first_digest = change.digest if older is None else older.first_digest
        _add(self.recent, change, _MOST_RECENT)
        self._is_reported = False

    def begin_episode(self) -> dict[str, Any]:
        """Note that the environment is about to be reset. Returns the arguments of `reset` that were asked for."""
        asked: dict[str, Change] = {}
        for change in self.recent:
            if change.moves != OPENING and change.request.kind in ("seed", "set_options"):
                asked[change.request.kind] = change
            else:
                change.moves = BEFORE
                _add(self.earlier, change, _MOST_EARLIER)
        self.recent = []
        self._is_reported = False

        arguments = {}
        if "seed" in asked and asked["seed"].request.args[0] is not None:
            arguments["seed"] = asked["seed"].request.args[0]
        options = asked.get("set_options")
        if options is not None and not options.is_lost and options.request.args[0]:
            options.moves = OPENING
            self.recent.append(options)
            arguments["options"] = options.own_request().args[0]
        return arguments

    def news(self) -> list[dict[str, Any]] | None:
        """All changes, packed. None if the log is as it was at the last call."""
        if self._is_reported:
            return None
        self._is_reported = True
        return [change.pack() for change in self]

    def still_to_make(self, stored: "ChangeLog") -> deque[Change]:
        """Those of another log's changes that this log's environment must repeat, to be like the other's.

        A script that is run again has already made the calls that come before its `learn`, so those are left out.
        """
        made = self.count_calls()
        if not made <= stored.count_calls():
            made.clear()
        due: deque[Change] = deque()
        for change in stored:
            if change.is_lost or (change.moves >= 0 and change.request.kind in ("seed", "set_options")):
                continue
            n_made = min(made[change.digest], change.times)
            made[change.digest] -= n_made
            if change.times > n_made:
                due.append(dataclasses.replace(change, times=change.times - n_made))
        return due

    def overruled_by(self, stored: "ChangeLog") -> list[EnvRequest]:
        """This log's assignments that repeating another log would undo, and that the other's script didn't make."""
        assignments = [change for change in stored if change.request.kind == "set_attr" and not change.is_lost]
        targets = {change.target for change in assignments}
        digests = {change.digest for change in assignments}
        first_digests = {change.first_digest for change in assignments}
        latest = {change.target: change for change in self if change.target in targets}
        return [
            change.request
            for change in latest.values()
            if change.digest not in digests and change.first_digest not in first_digests
        ]

    def keep_for_lost(self, other: "ChangeLog") -> None:
        """Take over another log's changes that stand in for lost ones, as a script makes them when run again."""
        lost = {change.target for change in self if change.is_lost}
        kept = [change for change in other if change.target in lost and change.digest is None and not change.is_lost]
        self.earlier[:0] = [dataclasses.replace(change, moves=BEFORE) for change in kept]

    def count_calls(self) -> Counter[bytes | None]:
        """How often each call of a method with plain arguments was made, by its digest."""
        counts: Counter[bytes | None] = Counter()
        for change in self:
            if change.request.kind == "env_method" and change.digest is not None:
                counts[change.digest] += change.times
        return counts


def _add(changes: list[Change], new: Change, limit: int) -> None:
    """Append a change, and keep the list within `limit` entries and `_MOST_BYTES`.

    An attribute's value replaces one that nothing can have seen, and equal calls in a row are counted. Beyond the
    bounds, the oldest change goes that has a later one with the same target. If that is an equal call, it is counted.
    """
    if new.request.kind == "set_attr":
        for old in reversed(changes):
            if old.moves != new.moves or old.request.kind != "set_attr":
                break
            if old.target == new.target:
                changes.remove(old)
                break
    elif changes and new.digest is not None and (changes[-1].digest, changes[-1].moves) == (new.digest, new.moves):
        changes[-1].times += new.times
        return
    changes.append(new)

    while len(changes) > limit or sum(change.size for change in changes) > _MOST_BYTES:
        latest = {change.target: change for change in changes}
        oldest = next((old for old in changes if latest[old.target] is not old and old.moves != OPENING), None)
        if oldest is None:
            return
        changes.remove(oldest)
        if oldest.request.kind == "env_method" and oldest.digest is not None:
            equal = next((change for change in changes if change.digest == oldest.digest), None)
            if equal is not None:
                equal.times += oldest.times
