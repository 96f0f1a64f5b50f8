"""An agent as the content of a file, and back."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from gymnasium.spaces import flatdim

from rollick import catalogue, checks
from rollick.envs.source import fixes_count
from rollick.errors import CheckpointError, ConfigError
from rollick.experience.views import View
from rollick.files import archive
from rollick.files.codec import Codec, Missing
from rollick.learning.schedules import LinearSchedule
from rollick.networks.action_noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from rollick.sampling.bounds import Episodes, Steps
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array

if TYPE_CHECKING:
    from rollick.training.model import Model

_ACTIVATIONS = (
    "CELU", "ELU", "GELU", "Hardsigmoid", "Hardswish", "Hardtanh", "Identity", "LeakyReLU", "Mish", "PReLU", "ReLU",
    "ReLU6", "SELU", "SiLU", "Sigmoid", "Softplus", "Softsign", "Tanh",
)  # fmt: skip
_OPTIMISERS = ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD")
TORCH_CLASSES = {f"nn.{name}": getattr(torch.nn, name) for name in _ACTIVATIONS}
TORCH_CLASSES |= {f"optim.{name}": getattr(torch.optim, name) for name in _OPTIMISERS}
RECORDS = (View, Steps, Episodes, LinearSchedule, NormalActionNoise, OrnsteinUhlenbeckActionNoise)
CODEC = Codec(RECORDS, TORCH_CLASSES)


def identity(model: "Model") -> dict[str, Any]:
    """What a model is, as opposed to what it has learnt."""
    spec = model.policy.space_spec
    subclass = {"subclass": type(model).__name__} if model.changes_training else {}
    return subclass | {
        "algorithm": model.algorithm_name,
        "policy": model._policy_given,
        "observation_space": spec.observation_space,
        "action_space": spec.action_space,
        "masked": spec.masked,
        "settings": model._settings.as_dict(),
    }


def encode(model: "Model", arrays: list[Array]) -> dict[str, Any]:
    return {
        "identity": CODEC.encode(identity(model), arrays, lenient=True),
        "state": CODEC.encode(model._state(), arrays),
    }


def save(model: "Model", given: Any) -> None:
    path = Path(checks.path("path", given))
    arrays: list[Array] = []
    content = encode(model, arrays)
    archive.write(path if path.suffix else path.with_name(path.name + ".zip"), "agent", content, arrays)


def missing_in(value: Any, name: str) -> Iterator[tuple[str, Missing]]:
    """The code that a stored value lacks, each with the name under which it has to be passed."""
    if isinstance(value, Missing):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from missing_in(inner, f"{name}[{key!r}]")


def load(path: str | os.PathLike[str], env: Any = None, **settings: Any) -> "Model":
    """Open a saved agent of any algorithm. The arguments are those of `PPO.load`."""
    return load_as(None, path, env, settings)


def load_as(cls: type["Model"] | None, given: Any, env: Any, overrides: dict[str, Any]) -> "Model":
    path = archive.located(Path(checks.path("path", given)))
    kind, content, arrays = archive.read(path, "agent", "checkpoint")
    with archive.understanding(path):
        content = content if kind == "agent" else content["learners"][0]
        stored, state = CODEC.decode(content["identity"], arrays), CODEC.decode(content["state"], arrays)
        saved = _class_for(stored, cls, path)
        # Where a run took place is no part of its agent, and a file must not name clusters or folders to use.
        here = {*saved.settings_class.machinery, "device", "tensorboard_log"}
        settings = {name: value for name, value in stored["settings"].items() if name not in here}
        views = saved.settings_class.parse(settings, saved.__name__).policy_views()
        # There is room for what a user's module makes and then discards.
        budget = 4 * sum(array.size for array in state["weights"].values()) + 10_000_000
        frames = 1 + sum(len(view.shifts) for view in views.values())
        sizes = [flatdim(stored[name]) for name in ("observation_space", "action_space")]
        if frames * sum(sizes) > 10 * budget or max(sizes) > budget:
            raise ValueError("its spaces and views are far larger than its weights")
        spec = Spec(stored["observation_space"], stored["action_space"], stored["masked"])
    if cls is not None and not (issubclass(cls, saved) or issubclass(saved, cls)):
        raise CheckpointError(f"{path} holds a {saved.__name__} agent. Use {saved.__name__}.load or rollick.load.")

    custom = checks.mapping("custom_objects", overrides.pop("custom_objects", None))
    if "lr_schedule" in custom:  # SB3's name for the learning rate as a function
        custom.setdefault("learning_rate", custom.pop("lr_schedule"))
    overrides = custom | overrides
    policy = overrides.pop("policy", stored["policy"])
    overrides["policy_kwargs"] = settings["policy_kwargs"] | checks.mapping(
        "policy_kwargs", overrides.get("policy_kwargs")
    )
    if "n_envs" in overrides or fixes_count(env):
        settings["n_envs"] = None
    settings |= overrides
    for name, lacking in (*missing_in(policy, "policy"), *missing_in(settings["policy_kwargs"], "policy_kwargs")):
        raise CheckpointError(
            f"{path} was saved with {name} = {lacking.description}, and files hold no code. Pass it to load, as "
            "policy=... or inside policy_kwargs={...}."
        )
    model = (cls if cls is not None and issubclass(cls, saved) else saved)(policy, None, **settings)
    try:
        with _at_most(budget):
            model._build(spec)
        model._restore(state)
    except ConfigError:
        raise
    except (RuntimeError, MemoryError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"What {path} holds doesn't fit the model that its settings describe: {error}") from error
    if env is not None:
        model.set_env(env)
    return model


def _class_for(stored: Mapping[str, Any], asked: type["Model"] | None, path: Path) -> type["Model"]:
    """The class whose settings and networks a file holds. Files hold no code, so the user's must be `asked` for."""
    algorithm, subclass = stored["algorithm"], stored.get("subclass")
    if subclass and asked is not None and asked.changes_training and asked.algorithm_name == algorithm:
        return asked
    shipped = catalogue.lookup(algorithm) if algorithm in catalogue.ALGORITHMS else None
    if subclass and (shipped is None or stored["settings"].keys() - shipped.settings_class.fields().keys()):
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
    return shipped  # type: ignore[no-any-return]


@contextlib.contextmanager
def _at_most(budget: int) -> Iterator[None]:
    """Stop this thread once it has declared that many weights. Torch touches their memory only after declaring them."""
    thread = threading.get_ident()

    def count(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        nonlocal budget
        budget -= 1000 + parameter.numel() if threading.get_ident() == thread else 0
        if budget < 0:
            raise ValueError("they describe far more weights than it has")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def require_code(model: "Model") -> None:
    """A loaded model can act without its schedules and hooks, but it can't learn."""
    lacking = [found for name, value in model._settings.as_dict().items() for found in missing_in(value, name)]
    if lacking:
        listed = ", ".join(f"{name} (it was {code.description})" for name, code in lacking)
        raise ConfigError(
            f"Files hold no code, so this model lacks {listed}. Pass it to load, as in "
            f"load(path, {lacking[0][0]}=...). A rollick.LinearSchedule is saved whole."
        )
