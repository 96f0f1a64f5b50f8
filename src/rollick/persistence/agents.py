"""A saved agent: what a model is and what it has learnt, as a file, and the model that a file describes."""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NotRequired, Protocol, TypedDict

import torch
from gymnasium import Space
from gymnasium.spaces import flatdim

from rollick import catalogue, checks
from rollick.envs.source import fixes_count
from rollick.errors import CheckpointError, ConfigError
from rollick.files import archive
from rollick.files.codec import arrays_in
from rollick.learning.settings import ModelSettings
from rollick.learning.state import Stateful
from rollick.logging.history import History
from rollick.persistence.values import CODEC, missing_in
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array

_NO_HISTORY: Mapping[str, Any] = {"earlier_steps": 0, "settings": {}, "steps": (), "metrics": {}}


class Identity(TypedDict):
    """What a model is, as opposed to what it has learnt.

    `subclass` names a class of the user's that trained it, and `state_space` is that of a central critic.
    """

    subclass: NotRequired[str]
    state_space: NotRequired[Space[Any]]
    algorithm: str
    policy: Any
    observation_space: Space[Any]
    action_space: Space[Any]
    masked: bool
    settings: dict[str, Any]


class StoredHistory(Protocol):
    """A model's logged metrics, as a file sees them."""

    def state_dict(self, with_clock: bool = True) -> Any:
        """All rows, with or without the metrics that depend on the clock."""

    def load_state_dict(self, state: Any) -> None:
        """Take back what `state_dict` gave."""


class Saveable(Stateful, Protocol):
    """What a saved agent is written from."""

    @property
    def history(self) -> StoredHistory:
        """What the model has logged."""

    def identity(self) -> Identity:
        """The model's algorithm, policy, spaces and settings."""


class Loadable(Protocol):
    """What loading needs of a model and of its class."""

    name_in_files: ClassVar[str]
    changes_training: ClassVar[bool]
    settings_class: ClassVar[type[ModelSettings]]

    @property
    def parts(self) -> Saveable:
        """What takes the stored state."""

    def build_for(self, spec: Spec) -> None:
        """Make the networks for these spaces."""

    def set_env(self, env: Any) -> None:
        """Train on `env` from now on."""


def encode_agent(model: Saveable, arrays: list[Array], with_clock: bool = False) -> dict[str, Any]:
    """An agent as JSON. Its arrays are appended to `arrays`, and the JSON refers to them there.

    Only `with_clock` does its history have the metrics of time, which would make the files of equal runs differ.
    """
    return {
        "identity": CODEC.encode(model.identity(), arrays, lenient=True),
        "state": CODEC.encode(model.state_dict(), arrays),
        "history": CODEC.encode(model.history.state_dict(with_clock), arrays),
    }


def restore_agent(model: Saveable, agent: Mapping[str, Any]) -> None:
    """Give a model the "state" of a decoded agent, and its "history", which older files lack."""
    model.load_state_dict(agent["state"])
    model.history.load_state_dict(agent.get("history") or _NO_HISTORY)


def save_agent(model: Saveable, given: archive.Given) -> None:
    """Write an agent to a path or to an open binary file. A path without a suffix gets ".zip"."""
    place = archive.target(given)
    arrays: list[Array] = []
    content = encode_agent(model, arrays)
    archive.write(place, "agent", content, arrays)


def read_encoded_agent(place: archive.Place) -> tuple[Any, list[Array]]:
    """What `encode_agent` made, from an agent's file or a checkpoint. The rest of a checkpoint's arrays aren't read."""

    def agent_in(kind: str, content: Any) -> Any:
        return content["learners"][0] if kind == "checkpoint" else content

    kind, content, arrays = archive.read(
        place, "agent", "checkpoint", wanted=lambda kind, content: arrays_in(agent_in(kind, content)), checks_all=False
    )
    return agent_in(kind, content), arrays


def read_history(place: archive.Place) -> History:
    """The history in an agent's file or a checkpoint. It needs none of the user's code that the agent may need."""
    content, arrays = read_encoded_agent(place)
    history = History()
    with archive.reporting_damage(archive.name_of(place)):
        history.load_state_dict(CODEC.decode(content.get("history"), arrays) or _NO_HISTORY)
    return history


def load_agent(asked: type[Loadable] | None, given: archive.Given, env: Any, overrides: dict[str, Any]) -> Any:
    """The model that an agent's file or a checkpoint holds.

    Args:
        asked: The class whose `load` was called. With None, the file's algorithm decides.
        given: The file's path, or the open binary file.
        env: An environment to go on training on, or None.
        overrides: Settings that take the place of stored ones, and "policy".
    """
    place = archive.source(given)
    path = archive.name_of(place)
    content, arrays = read_encoded_agent(place)
    with archive.reporting_damage(path):
        identity: Identity = CODEC.decode(content["identity"], arrays)
        state = CODEC.decode(content["state"], arrays)
        history = CODEC.decode(content.get("history"), arrays)
        saved_class = _class_for(identity, asked, path)
        # Where a run took place is no part of its agent, and a file must not name clusters or folders to use.
        of_the_machine = {*saved_class.settings_class.machinery, "device", "cuda_graphs", "tensorboard_log"}
        settings = {name: value for name, value in identity["settings"].items() if name not in of_the_machine}
        budget = _weight_budget(identity, saved_class.settings_class.parse(settings, saved_class.__name__), state)
        spec = Spec(
            identity["observation_space"], identity["action_space"], identity["masked"], identity.get("state_space")
        )

    model_class: Any = saved_class
    if asked is not None and issubclass(asked, saved_class):
        model_class = asked
    elif asked is not None and not issubclass(saved_class, asked):
        name = saved_class.__name__
        raise CheckpointError(f"{path} holds a {name} agent. Use {name}.load or rollick.load.")

    arguments = _arguments({"policy": identity["policy"], **settings}, overrides, env, path)
    model: Loadable = model_class(arguments.pop("policy"), None, **arguments)
    try:
        with _at_most(budget):
            model.build_for(spec)
        restore_agent(model.parts, {"state": state, "history": history})
    except ConfigError:
        raise
    except (RuntimeError, MemoryError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"What {path} holds doesn't fit the model that its settings describe: {error}") from error
    if env is not None:
        model.set_env(env)
    return model


def _class_for(identity: Identity, asked: type[Loadable] | None, path: str) -> type[Loadable]:
    """The class whose settings and networks a file holds. Files hold no code, so the user's must be `asked` for."""
    algorithm = identity["algorithm"]
    subclass = identity.get("subclass")
    if subclass and asked is not None and asked.changes_training and asked.name_in_files == algorithm:
        return asked
    shipped: type[Loadable] | None = catalogue.lookup(algorithm) if algorithm in catalogue.ALGORITHMS else None
    if subclass and (shipped is None or identity["settings"].keys() - shipped.settings_class.fields().keys()):
        raise CheckpointError(
            f"{path} holds an agent of the class {subclass}, and files hold no code. Use {subclass}.load."
        )
    if shipped is None:
        raise CheckpointError(f"{path} holds the unknown algorithm {algorithm!r}. Upgrade Rollick.")
    if subclass:
        warnings.warn(
            f"{path} was trained by the class {subclass}, and files hold no code. It acts the same, but would learn as "
            f"plain {algorithm} does. To go on training, use {subclass}.load.",
            stacklevel=4,
        )
    return shipped


def _arguments(stored: dict[str, Any], overrides: dict[str, Any], env: Any, path: str) -> dict[str, Any]:
    """The constructor's arguments: the stored ones, with the user's `overrides` in their place."""
    custom = checks.mapping("custom_objects", overrides.pop("custom_objects", None))
    if "lr_schedule" in custom:  # SB3's name for the learning rate as a function
        custom.setdefault("learning_rate", custom.pop("lr_schedule"))
    overrides = custom | overrides
    if fixes_count(env):
        stored["n_envs"] = None
    arguments = stored | overrides
    given_policy_kwargs = checks.mapping("policy_kwargs", overrides.get("policy_kwargs"))
    arguments["policy_kwargs"] = stored["policy_kwargs"] | given_policy_kwargs
    for argument in ("policy", "policy_kwargs"):
        for name, lacking in missing_in(arguments[argument], argument):
            raise CheckpointError(
                f"{path} was saved with {name} = {lacking.description}, and files hold no code. Pass it to load, as "
                "policy=... or inside policy_kwargs={...}."
            )
    return arguments


def _weight_budget(identity: Identity, settings: ModelSettings, state: Mapping[str, Any]) -> int:
    """The most weights that a file may have us allocate, so that a small one can't use up the memory."""
    # There is room for what a user's module makes and then discards.
    budget: int = 4 * sum(array.size for array in state["weights"].values()) + 10_000_000
    n_frames = 1 + sum(len(view.shifts) for view in settings.policy_views().values())
    sizes = [flatdim(identity["observation_space"]), flatdim(identity["action_space"])]
    if "state_space" in identity:
        sizes.append(flatdim(identity["state_space"]))
    if n_frames * sum(sizes) > 10 * budget or max(sizes) > budget:
        raise ValueError("its spaces and views are far larger than its weights")
    return budget


@contextlib.contextmanager
def _at_most(budget: int) -> Iterator[None]:
    """Stop this thread once it has declared that many weights. Torch touches their memory only after declaring them."""
    thread = threading.get_ident()

    def count(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        nonlocal budget
        if threading.get_ident() != thread:
            return
        budget -= 1000 + parameter.numel()
        if budget < 0:
            raise ValueError("they describe far more weights than it has")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def require_code(settings: ModelSettings) -> None:
    """Refuse to train a loaded model that lacks its schedules or hooks. It can act without them."""
    lacking = [found for name, value in settings.as_dict().items() for found in missing_in(value, name)]
    if lacking:
        listed = ", ".join(f"{name} (it was {code.description})" for name, code in lacking)
        first_name, _ = lacking[0]
        raise ConfigError(
            f"Files hold no code, so this model lacks {listed}. Pass it to load, as in "
            f"load(path, {first_name}=...). A rollick.LinearSchedule is saved whole."
        )
