"""What a script may ask of an environment that is in training: the methods of SB3's `VecEnv`, as data."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from rollick.envs.source import layers

RequestKind = Literal["get_attr", "has_attr", "set_attr", "env_method", "is_wrapped", "render", "set_options", "seed"]


class EnvRequest(NamedTuple):
    """One question to an environment, or one change to it.

    | `kind` | `name` | `args` | The answer |
    | --- | --- | --- | --- |
    | "get_attr" | the attribute | | its value, from the outermost wrapper that has it |
    | "has_attr" | the attribute | | whether the environment or a wrapper has it |
    | "set_attr" | the attribute | the value | None |
    | "env_method" | the method | its arguments, with `kwargs` | its result |
    | "is_wrapped" | | a wrapper class | whether the environment has such a wrapper |
    | "render" | | | what `render()` returns |
    | "set_options" | | the `options` of the next reset, or None | None |
    | "seed" | | the `seed` of the next reset, or None | None |
    """

    kind: RequestKind
    name: str = ""
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] | None = None

    def __str__(self) -> str:
        return f"{self.kind}({self.name!r})" if self.name else f"{self.kind}()"


def _holder(env: Any, name: str) -> Any:
    """The outermost layer that has an attribute of its own, or None. PettingZoo's wrappers only pass theirs on."""
    for layer in layers(env):
        if hasattr(type(layer), "__getattr__") and layer is not env.unwrapped:
            if name in vars(layer) or hasattr(type(layer), name):
                return layer
        elif hasattr(layer, name):
            return layer
    return None


def _attribute(env: Any, name: str) -> Any:
    holder = _holder(env, name)
    if holder is None:
        raise AttributeError(f"neither {type(env.unwrapped).__name__} nor its wrappers have an attribute {name!r}")
    return getattr(holder, name)


def carry_out(env: Any, request: EnvRequest) -> Any:
    """The answer of a Gymnasium or PettingZoo environment to a request that isn't about its next reset."""
    kind, name, args, kwargs = request
    if kind == "get_attr":
        return _attribute(env, name)
    if kind == "has_attr":
        return _holder(env, name) is not None
    if kind == "set_attr":
        holder = _holder(env, name)
        return setattr(env.unwrapped if holder is None else holder, name, *args)
    if kind == "env_method":
        return _attribute(env, name)(*args, **(kwargs or {}))
    if kind == "is_wrapped":
        return any(isinstance(layer, *args) for layer in layers(env))
    if kind == "render":
        return env.render()
    raise ValueError(f"There is no request of the kind {kind!r}")
