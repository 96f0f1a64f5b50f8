"""What tells an environment from others in a plot: its name, its plain arguments and its wrappers."""

import hashlib
import inspect
from typing import Any

from gymnasium.envs import registration

from rollick.envs.source import layers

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
    spec = vars(base).get("spec")
    if isinstance(spec, registration.EnvSpec):
        name = spec.id
        registered = registration.registry.get(spec.id, spec).kwargs
        arguments = {key: value for key, value in _plain(spec.kwargs) if (key, value) not in _plain(registered)}
    else:
        name = type(base).__name__
        parameters = inspect.signature(type(base).__init__).parameters
        arguments = dict(_plain({key: value for key, value in vars(base).items() if key in parameters}))
    wrapper_names = [type(wrapper).__name__ for wrapper in reversed(wrappers)]
    return {
        "env": name,
        "env_kwargs": arguments,
        "env_wrapper": [name for name in wrapper_names if name not in _USUAL_WRAPPERS],
    }


def _plain(arguments: dict[str, Any]) -> list[tuple[str, Any]]:
    """The arguments that are numbers or text, without those that say nothing of the task."""
    return [
        (key, digest(value) if type(value) is str else value)
        for key, value in arguments.items()
        if type(value) in (bool, int, float, str) and "seed" not in key and not key.startswith("render")
    ]
