"""The warning for a callback whose `on_training_start` changes environments that a checkpoint has just brought back."""

import contextlib
import warnings
from collections.abc import Iterator

from rollick.envs.description import differences
from rollick.envs.states import stored_alike
from rollick.sampling.sampler import Sampler


@contextlib.contextmanager
def warning_of_changed_envs(sampler: Sampler) -> Iterator[None]:
    """A context for an `on_training_start` that an unbroken run wouldn't have had, so that it should change nothing."""
    _, snapshots_before = sampler.snapshot()
    yield
    _, snapshots_after = sampler.snapshot()
    for env, before in snapshots_before.items():
        after = snapshots_after[env]
        found = differences(before.attributes or {}, after.attributes or {})
        if not stored_alike(before.own_state, after.own_state):
            found.append("its get_state gives another state")
        if found:
            warnings.warn(
                f"This resume isn't exact: on_training_start changed environment {env} after the checkpoint had "
                f"brought it back ({found[0]}). For a change at the start alone, make it before learn.",
                stacklevel=1,
            )
            return
