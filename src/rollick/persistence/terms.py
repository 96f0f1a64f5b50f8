"""The terms of a run: all that must be equal for a checkpoint to be of the same run. Each has a name for errors."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rollick.errors import CheckpointError
from rollick.persistence.agents import Identity
from rollick.persistence.values import CODEC, lacks_code

Terms = Mapping[str, Any]
ENVIRONMENT = "the environment"
"""The term that holds the environment's id. It is None for one without an id, and is then not compared."""


def terms_of_model(identity: Identity, ignored: Collection[str], index: int) -> dict[str, Any]:
    """The terms of the learning model with this index: its identity, with all settings but the `ignored` ones."""
    terms: dict[str, Any] = {name: value for name, value in identity.items() if name != "settings"}
    terms.setdefault("subclass", None)
    for name, value in identity["settings"].items():
        if name in ignored:
            continue
        is_schedule = callable(value) and name != "bound"
        terms[name] = _describe_schedule(value) if is_schedule else value
    return {_term_name(name, index): value for name, value in terms.items()}


def require_same_run(present: Terms, began: Terms, latest: Terms, saved: Sequence[Identity], source: object) -> None:
    """Refuse a checkpoint of another run.

    A model that was interrupted has its settings as callbacks left them, and a new one has them as they began. So a
    term may have either value.

    Args:
        present: The terms of the run that is to go on.
        began: Those that the checkpoint's run began with.
        latest: Those that the checkpoint's run had when it was saved.
        saved: The checkpoint's learning models.
        source: What an error calls the checkpoint.
    """
    for index, identity in enumerate(saved):
        for name, value in identity["settings"].items():
            key = _term_name(name, index)
            was_changed = key in latest and not _are_equal(latest[key], began[key])
            if was_changed and lacks_code(value) and not _are_equal(present[key], latest[key]):
                raise CheckpointError(
                    f"In {source}, {key} had been set to a function, and files hold no code. Pass it as {name}=..."
                )

    differences = []
    for name, value in present.items():
        if name not in began or (name == ENVIRONMENT and None in (value, began[name])):
            continue
        if not _are_equal(value, began[name]) and not _are_equal(value, latest.get(name, began[name])):
            differences.append(f"{name} was {began[name]!r:.200} and is now {value!r:.200}")
    if differences:
        remedy = "Use the same settings, or another checkpoint_dir."
        if "extractor_inputs" in present["policy_kwargs"].keys() - began["policy_kwargs"].keys():  # a model adds it
            remedy += " To give the extractor that run's inputs, add 'extractor_inputs': 'rollick' to policy_kwargs."
        raise CheckpointError(f"{source} is of another run: {'; '.join(differences)}. {remedy}")


def _term_name(name: str, index: int) -> str:
    return f"{name} of learner {index}" if index else name


def _are_equal(first: object, second: object) -> bool:
    """Whether two values would be stored alike."""
    return CODEC.fingerprint(first, lenient=True) == CODEC.fingerprint(second, lenient=True)


def _describe_schedule(schedule: Callable[[float], float]) -> str:
    """A schedule in words. Files hold no code, so it is known by a digest of its values."""
    values = np.array([schedule(percent / 100) for percent in range(100, 0, -1)], np.float64)
    digest = hashlib.sha256(values.tobytes()).hexdigest()[:8]
    return f"a schedule from {values[0]:g} to {values[-1]:g} (digest {digest})"
