"""Who stepped each environment instance of the user's last.

Several samplers, and the script itself, may step one instance. A sampler must reset it if anybody else has.
"""

import weakref
from collections.abc import Callable, Iterable

_LAST_USER: dict[int, Callable[[], object]] = {}
"""A weak reference to the last user of each instance, by the instance's `id`."""


def note_stepped(instance_ids: Iterable[int], sampler: object) -> None:
    """Note that `sampler` has stepped the instances with these ids."""
    for key in instance_ids:
        _LAST_USER[key] = weakref.ref(sampler)


def note_stepped_elsewhere(envs: Iterable[object]) -> None:
    """Note that the script has stepped these instances itself, so that a sampler resets them before it goes on."""
    for env in envs:
        _LAST_USER[id(env)] = lambda: None


def stepped_last(instance_ids: Iterable[int], sampler: object) -> bool:
    """Whether nobody has stepped any of the instances with these ids since `sampler` did."""
    for key in instance_ids:  # noqa: SIM110 (this runs once a round, and a generator takes longer)
        if _LAST_USER[key]() is not sampler:
            return False
    return True
