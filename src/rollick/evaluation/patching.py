"""Environments whose methods are replaced for the length of an evaluation."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rollick.envs import source
from rollick.errors import ConfigError
from rollick.sampling.asking import ChangedFactory


@contextlib.contextmanager
def patched(env: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """A context in which an environment of any kind has `method` in place of the one with this name."""
    own = vars(env).get(name)
    setattr(env, name, method)
    try:
        yield
    finally:
        if own is None:
            delattr(env, name)
        else:
            setattr(env, name, own)


@contextlib.contextmanager
def always_reset_with(options: Mapping[str, Any], env: Any, n_envs: int | None) -> Iterator[list[Any]]:
    """Give `env` as a list for an inline sampler, in which every `reset` gets its own copy of `options`."""
    with contextlib.ExitStack() as stack:

        def prepare(instance: Any) -> Any:
            if source.is_batched(instance):
                raise ConfigError(
                    "reset_options can't reach the members of a batched environment, which resets them by itself. "
                    "Give an id, a factory or single instances."
                )
            if source.is_env(instance):  # or else the sampler says what is wrong
                stack.enter_context(patched(instance, "reset", functools.partial(_reset, instance.reset, options)))
            return instance

        def entry(factory: source.Factory) -> Any:
            if isinstance(factory, source.InstanceFactory):
                return prepare(factory.env)
            if isinstance(factory, ChangedFactory):
                return dataclasses.replace(factory, factory=lambda: prepare(factory.factory()))
            return lambda: prepare(factory())

        yield [entry(factory) for factory in source.factories(env, n_envs)]


def _reset(reset: Callable[..., Any], options: Mapping[str, Any], /, **arguments: Any) -> Any:
    return reset(**arguments | {"options": copy.deepcopy(options)})
