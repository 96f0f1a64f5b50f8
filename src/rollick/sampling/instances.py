"""The environment instances that a sampler shares with the script, and whether anybody else has stepped them.

Several samplers, and the script itself, may step one instance. A sampler must reset it if anybody else has.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rollick.sampling.fingerprints import fingerprint

_LAST_USER: dict[int, Callable[[], object]] = {}
"""A weak reference to the last user of each instance, by the instance's `id`."""


def note_stepped_elsewhere(envs: Iterable[object]) -> None:
    """Note that the script has stepped these instances itself, so that a sampler resets them before it goes on."""
    for env in envs:
        _LAST_USER[id(env)] = lambda: None


class SharedInstances:
    """Those of a sampler's environments that others hold too.

    Attributes:
        envs: The instances, by their index in the sampler.
    """

    def __init__(self) -> None:
        self.envs: dict[int, Any] = {}
        self._ids: list[int] = []
        self._left_as: dict[int, int] = {}  # each one's fingerprint, while the sampler is idle

    def add(self, envs: Mapping[int, Any]) -> None:
        """Note that others hold these instances, which the sampler has stepped last."""
        for index, env in envs.items():
            if index not in self.envs:
                self.envs[index] = env
                self._ids.append(id(env))
                _LAST_USER[id(env)] = weakref.ref(self)

    def note_stepped(self) -> None:
        """Note that the sampler has stepped them all."""
        self._left_as = {}
        reference = weakref.ref(self)
        for key in self._ids:
            _LAST_USER[key] = reference

    def stepped_last(self) -> bool:
        """Whether nobody is known to have stepped any of them since the sampler did."""
        for key in self._ids:  # noqa: SIM110 (this runs once a round, and a generator takes longer)
            if _LAST_USER[key]() is not self:
                return False
        return True

    def note_idle(self) -> None:
        """Remember their states, since a script that calls `step` on one tells nobody."""
        self._left_as = {index: fingerprint(env) for index, env in self.envs.items()} | self._left_as

    def are_as_left(self) -> bool:
        """Whether the sampler can go on with their episodes. This ends its idle time."""
        if self._left_as:
            self._compare(list(self._left_as))
        return self.stepped_last()

    @contextlib.contextmanager
    def own_changes(self, indices: Iterable[int]) -> Iterator[None]:
        """A context for changes to these environments that go through the sampler, and so are no steps."""
        watched = [index for index in indices if index in self._left_as]
        self._compare(watched)
        try:
            yield
        finally:
            self._left_as |= {index: fingerprint(self.envs[index]) for index in watched}

    def _compare(self, indices: Iterable[int]) -> None:
        for index in indices:
            if self._left_as.pop(index) != fingerprint(self.envs[index]):
                note_stepped_elsewhere([self.envs[index]])
