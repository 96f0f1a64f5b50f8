"""What tells an environment from others in a plot: its name, its plain arguments and its wrappers."""

import dis
import hashlib
import inspect
from typing import Any

from gymnasium.envs import registration

from rollick.envs.source import descends_from, is_game, layers

_USUAL_WRAPPERS = ("PassiveEnvChecker", "OrderEnforcing", "TimeLimit", "RecordEpisodeStatistics", "Monitor")


def digest(text: str) -> str:
    """A few characters that stand for `text`, and don't give it away."""
    return "#" + hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:6]


def outline_of_id(env_id: str) -> dict[str, Any]:
    """The `outline` of an environment that is given by its id alone."""
    return {"env": env_id, "env_kwargs": {}, "env_wrapper": []}


def outline(env: Any) -> dict[str, Any]:
    """The "env", "env_kwargs" and "env_wrapper" of an instance of any kind. They are the same for all seeds.

    Only numbers and text count as arguments. Text is given as a digest, since it may be a path or a password.
    """
    *wrappers, base = layers(env)
    if descends_from(base, "DummyVecEnv", "SyncVectorEnv") and base.envs:
        *inner_wrappers, base = layers(base.envs[0])
        wrappers += inner_wrappers
    attributes = getattr(base, "__dict__", {})
    spec = attributes.get("spec")
    if isinstance(spec, registration.EnvSpec):
        name = spec.id
        registered = registration.registry.get(spec.id, spec).kwargs
        arguments = {key: value for key, value in _plain(spec.kwargs) if (key, value) not in _plain(registered)}
    else:
        name = type(base).__name__
        if is_game(base):  # PettingZoo calls all its classes "raw_env"
            name = str(getattr(base, "metadata", {}).get("name", name))
        kept = _kept_arguments(type(base))
        arguments = dict(_plain({key: value for key, value in attributes.items() if key in kept}))
    wrapper_names = [type(wrapper).__name__ for wrapper in reversed(wrappers)]
    return {
        "env": name,
        "env_kwargs": arguments,
        "env_wrapper": [name for name in wrapper_names if name not in _USUAL_WRAPPERS],
    }


def _kept_arguments(kind: Any) -> set[str]:
    """The constructor's parameters, but for those under whose name another method assigns an attribute."""
    if not inspect.isfunction(kind.__init__):  # one that is written in C may have no signature
        return set()
    names = set(inspect.signature(kind.__init__).parameters)
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if inspect.isfunction(member) and name != "__init__" and not names.isdisjoint(member.__code__.co_names):
                names -= {each.argval for each in dis.get_instructions(member) if each.opname == "STORE_ATTR"}
    return names


def _plain(arguments: dict[str, Any]) -> list[tuple[str, Any]]:
    """The arguments that are numbers or text, without those that say nothing of the task."""
    return [
        (key, digest(value) if type(value) is str else value)
        for key, value in arguments.items()
        if type(value) in (bool, int, float, str) and "seed" not in key and not key.startswith("render")
    ]
