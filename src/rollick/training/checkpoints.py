"""A whole run between two rounds as a checkpoint, and back.

A checkpoint lists the run's parts: each learning model, the loop's counters, the environments and the callbacks. Each
part stores itself, so this module knows none of their fields.
"""

import contextlib
import copy
import dataclasses
import platform
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rollick.errors import CheckpointError, ConfigError
from rollick.files.codec import describe
from rollick.kernels.tiles import NARROW
from rollick.learning.settings import ModelSettings
from rollick.learning.state import Stateful
from rollick.persistence.agents import encode_agent, restore_agent
from rollick.persistence.folder import Checkpoint
from rollick.persistence.terms import ENVIRONMENT, Terms, require_same_run, terms_of_model
from rollick.persistence.values import CODEC, lacks_code
from rollick.spaces.tree import Array
from rollick.training.callbacks import Callback
from rollick.training.loop import Run
from rollick.training.streams import SamplerPosition


def terms_of(run: Run) -> dict[str, Any]:
    """All that makes two runs the same run, under the names that an error gives them."""
    env = run.lead.environments.env
    specs = run.sampler.agent_groups.specs
    terms = {
        ENVIRONMENT: env if isinstance(env, str) else None,
        "n_envs": run.sampler.n_envs,
        "the players": run.players.names,
        "the masked agents": [agent for agent, spec in specs.items() if spec.masked],
    }
    for index, parts in enumerate(run.models):
        terms |= terms_of_model(parts.identity(), (*parts.settings.placement, "n_envs"), index)
    return terms


def capture(run: Run, first_terms: Terms | None = None) -> Checkpoint:
    """The checkpoint of a run. `first_terms` are those that it began with, since callbacks may change settings."""
    arrays: list[Array] = []
    latest_terms = terms_of(run)
    position = SamplerPosition.of(run)
    content = {
        "learners": [encode_agent(parts, arrays, with_clock=True) for parts in run.models],
        "terms": CODEC.encode(first_terms or latest_terms, arrays, lenient=True),
        "latest_terms": CODEC.encode(latest_terms, arrays, lenient=True),
        "seeds": {"sampler": run.sampler.seed, "learners": [parts.settings.seed for parts in run.models]},
        "torch": _torch_conditions(run),
        "processor": _processor(),
        "streams": CODEC.encode(position.stored_streams(), arrays),
        "environments": CODEC.encode(position.stored_environments(), arrays),
        "training": CODEC.encode([parts.checkpointed_parts().state_dict() for parts in run.models], arrays),
        "loop": CODEC.encode(run.counts.state_dict(), arrays),
        "callbacks": [[_name_of(part), _encode_users_state(part, arrays)] for part in _users_parts(run)],
    }
    return Checkpoint(content, arrays)


def restore(run: Run, checkpoint: Checkpoint, source: object = "The checkpoint", *, with_envs: bool = True) -> None:
    """Put a run that has not started where the checkpoint's run was. Errors call the checkpoint `source`.

    Without `with_envs` the environments stay as they are, which suits only a run that takes no step.
    """
    with _fitting(source):
        for parts, seed in zip(run.models, checkpoint.content["seeds"]["learners"], strict=False):
            if parts.seed_was_drawn:
                parts.reseed(seed)
        agents = checkpoint.part("learners")
        identities = [agent["identity"] for agent in agents]
        require_same_run(terms_of(run), checkpoint.part("terms"), checkpoint.part("latest_terms"), identities, source)
        position = SamplerPosition.read(run, checkpoint.part("streams"), checkpoint.part("environments"))
        for parts, agent, training in zip(run.models, agents, checkpoint.part("training"), strict=True):
            _restore_live_settings(parts.settings, agent["identity"]["settings"])
            restore_agent(parts, agent)
            parts.checkpointed_parts().load_state_dict(training)
        run.counts.load_state_dict(checkpoint.part("loop"))
        users_states = checkpoint.part("callbacks")
        conditions = checkpoint.content["torch"]
    if with_envs:
        run.sampler.restore(position.tables, position.snapshots)
    if conditions != _torch_conditions(run):
        before = _engine_in_words(conditions)
        now = _engine_in_words(_torch_conditions(run))
        warnings.warn(f"This resume isn't exact: it ran on {before}, and now on {now}.", stacklevel=2)
    processor = checkpoint.content.get("processor", _processor())  # older checkpoints don't say
    if processor != _processor():
        warnings.warn(f"This resume isn't exact: it ran on {processor}, and now on {_processor()}.", stacklevel=2)
    _restore_users_parts(run, users_states, source)


def undo_update(run: Run, checkpoint: Checkpoint) -> None:
    """Take the models back from the middle of an update to what they had learnt at the checkpoint."""
    for parts, agent in zip(run.models, checkpoint.part("learners"), strict=True):
        restore_agent(parts, agent)


@contextlib.contextmanager
def _fitting(source: object) -> Iterator[None]:
    """A context in which an error means that the checkpoint doesn't fit the run."""
    try:
        yield
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{source} doesn't fit this run: {type(error).__name__}: {error}") from error


def _restore_live_settings(settings: ModelSettings, stored: Mapping[str, Any]) -> None:
    """Take back the values that callbacks may have assigned. They are checked as an assignment's are."""
    live = {}
    for name, value in stored.items():
        is_live = settings.fields()[name].metadata["live"]
        if is_live and name not in settings.placement and not lacks_code(value):
            live[name] = value
    checked = dataclasses.replace(settings, **live)
    for name in live:
        setattr(settings, name, getattr(checked, name))


def _processor() -> str:
    """What of the processor decides the last bits on either engine: sums are split by the width of its vectors."""
    family = platform.machine().lower().replace("amd64", "x86_64").replace("aarch64", "arm64")
    return f"a processor ({family}) with vectors of {NARROW} floats"


def _torch_conditions(run: Run) -> str | None:
    """What decides the last bits on the torch engine, apart from the settings. None on the fused engine."""
    sampler = run.sampler
    if all(actor.batch_invariant for actor in run.players.actors):
        return None
    batches = "central batches" if sampler.acts_centrally else f"{sampler.n_workers} {sampler.backend} workers"
    return f"{batches} and {torch.get_num_threads()} threads on {run.lead.learner.policy.device.type}"


def _engine_in_words(conditions: str | None) -> str:
    return f"the torch engine with {conditions}" if conditions else "the fused engine"


# The user's own parts of a run.


def _users_parts(run: Run) -> list[Stateful]:
    """Those of the callbacks, and of a hook that is the bound, that have a state."""
    candidates: list[Any] = [*run.callbacks, run.players.bound()]
    stateful = []
    for candidate in candidates:
        gives_state = _defines(candidate, "state_dict")
        if gives_state != _defines(candidate, "load_state_dict"):
            raise ConfigError(
                f"{describe(candidate)} has only one of state_dict and load_state_dict. A resume needs both."
            )
        if gives_state:
            stateful.append(candidate)
    return stateful


def _defines(part: object, method: str) -> bool:
    return getattr(type(part), method, None) not in (None, getattr(Callback, method))


def _name_of(part: Stateful) -> str:
    return describe(getattr(part, "theirs", part))  # SB3's callbacks are inside an adapter


def _encode_users_state(part: Stateful, arrays: list[Array]) -> Any:
    try:
        return CODEC.encode(copy.deepcopy(part.state_dict()), arrays)
    except TypeError as error:
        raise CheckpointError(f"The state_dict of {describe(part)} can't be stored: {error}.") from error


def _restore_users_parts(run: Run, states: list[tuple[str, Any]], source: object) -> None:
    """Give each stored state to the first part of its class's name that has none yet."""
    waiting = _users_parts(run)
    for name, state in states:
        part = next((part for part in waiting if _name_of(part) == name), None)
        if part is not None:
            waiting.remove(part)
            with _fitting(f"{source}, in the state of {name},"):
                part.load_state_dict(state)
        elif state:
            warnings.warn(f"{source} holds the state of a {name}, and this run has none to take it.", stacklevel=3)
