"""A list of environments that a sampler takes at full speed, and that a script can step as it would a `VecEnv`."""

import copy
import math
import sys
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rollick import checks
from rollick.envs.driver import failure
from rollick.envs.recorder import flags
from rollick.envs.single import is_monitored
from rollick.envs.source import Given, descends_from, factories
from rollick.errors import BadValueError, ConfigError, RollickError, missing_extra
from rollick.sampling.sampler import Sampler, note_stepped_elsewhere
from rollick.spaces.actions import ActionSpec
from rollick.spaces.tree import Array

Indices = int | Iterable[int] | None


class EnvList(list[Any]):
    """Its entries are ids, factories or instances. Instances are made only once the script asks for them.

    Those of a model's list are the ones that it trains on. Where these are in other processes, `reset` makes copies.
    """

    def __init__(self, entries: Iterable[Any] = (), seed: int | None = None) -> None:
        super().__init__(entries)
        self.reset_infos: list[dict[str, Any]] = [{} for _ in self]
        self._seed, self._options = seed, [dict[str, Any]() for _ in self]
        self._owner: Any = lambda: None
        self._in_use = False  # whether the script has had the instances
        self._copies: list[Any] = []
        self._tally = np.zeros((len(self), 2))  # each running episode's return and length
        if (theirs := sys.modules.get("stable_baselines3.common.vec_env.base_vec_env")) is not None:
            theirs.VecEnv.register(EnvList)  # for its isinstance checks

    def __reduce__(self) -> Any:
        return EnvList, (list(self), self._seed)

    def __repr__(self) -> str:
        return f"EnvList(num_envs={len(self)})"

    @property
    def num_envs(self) -> int:
        return len(self)

    @property
    def unwrapped(self) -> Self:
        return self

    @property
    def observation_space(self) -> Any:
        return self._facts[0]

    @property
    def action_space(self) -> Any:
        return self._facts[1]

    @property
    def render_mode(self) -> str | None:
        return self._facts[2]

    @property
    def metadata(self) -> dict[str, Any]:
        return self._facts[3]

    @property
    def envs(self) -> list[Any]:
        if (envs := self._reachable()) is None and not self._copies:
            raise RollickError(
                "The model's environments are in other processes, or closed, so they can't be reached. Make the "
                "model with backend='inline'."
            )
        return envs or self._copies

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Seed the next `reset`. In training, the model's seed decides."""
        self._seed = checks.optional(checks.whole(0))("seed", seed)
        return [None if seed is None else seed + i for i in range(len(self))]

    def set_options(self, options: dict[str, Any] | list[dict[str, Any]] | None = None) -> None:
        """The options of the next `reset`."""
        self._options = copy.deepcopy(options if isinstance(options, list) else [options or {}] * len(self))

    def reset(self) -> Any:
        if self._reachable() is None:
            self._copies = self._copies or self._make()
        observations, seeds = [], self.seed(self._seed)
        for i, env in enumerate(self._to_play()):
            obs, self.reset_infos[i] = env.reset(seed=seeds[i], options=self._options[i] or None)
            observations.append(obs)
        self._seed, self._tally[:] = None, 0
        self.set_options()
        return self._stack(observations)

    def step(self, actions: Any) -> tuple[Any, Array, Array, list[dict[str, Any]]]:
        """Observations, rewards, dones and infos. An environment whose episode ends is reset at once."""
        if isinstance(actions, dict | tuple) and not self._action.tree.is_flat:
            actions = self._action.for_envs(self._action.tree.pick(actions, "actions"))
        if np.isscalar(actions) or getattr(actions, "ndim", 1) == 0 or len(actions) != len(self):
            raise checks.refuse("actions", actions, f"one action for each of the {len(self)} environments")
        results = []
        for i, (env, action) in enumerate(zip(self._to_play(), actions, strict=True)):
            obs, reward, terminated, truncated, info = env.step(action)
            try:
                terminated, truncated = flags(terminated, truncated)
            except BadValueError as error:
                raise failure(i, "in step()", error) from None
            self._tally[i] += np.asarray(reward).item(), 1
            info = copy.deepcopy(info) | {"TimeLimit.truncated": truncated and not terminated}
            if terminated or truncated:
                info["terminal_observation"] = copy.deepcopy(obs)
                if not is_monitored(env):
                    info["episode"] = {"r": float(self._tally[i, 0]), "l": int(self._tally[i, 1])}
                (obs, self.reset_infos[i]), self._tally[i] = env.reset(), 0
            results.append((obs, np.asarray(reward).item(), terminated or truncated, info))
        observations, rewards, dones, infos = zip(*results, strict=True)
        return self._stack(observations), np.array(rewards, np.float32), np.array(dones, bool), list(infos)

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Any, Array, Array, list[dict[str, Any]]]:
        return self.step(self._actions)

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        return [env.get_wrapper_attr(attr_name) for env in self._some(indices)]

    def has_attr(self, attr_name: str) -> bool:
        return all(env.has_wrapper_attr(attr_name) for env in self.envs)

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """Set it on the wrapper, or the environment within, that has it."""
        if self._reachable() is None:
            raise RollickError("set_attr can't reach the model's environments. Make the model with backend='inline'.")
        for env in self._some(indices):
            env.set_wrapper_attr(attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Indices = None, **kwargs: Any) -> list[Any]:
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        def has(env: Any) -> bool:
            return isinstance(env, wrapper_class) or (isinstance(env, gymnasium.Wrapper) and has(env.env))

        # `step` reports episodes as a Monitor does.
        return [wrapper_class.__name__ == "Monitor" or has(env) for env in self._some(indices)]

    def getattr_depth_check(self, name: str, already_found: bool) -> str | None:
        """SB3's wrappers ask this before they pass an attribute through."""
        return "rollick.EnvList" if already_found and hasattr(self, name) else None

    def get_images(self) -> list[Any]:
        if self.render_mode != "rgb_array":
            raise ConfigError(f"The environments have render_mode={self.render_mode!r}. Make them with 'rgb_array'.")
        return [env.render() for env in self.envs]

    def render(self, mode: str | None = None) -> Array | None:
        """All environments' frames as one image, which `mode="human"` shows in a window."""
        checks.optional(checks.one_of("human", "rgb_array"))("mode", mode)
        if self.render_mode == "human" and mode != "rgb_array":
            self.env_method("render")
            return None
        frames = self.get_images()
        columns = math.ceil(len(frames) / math.ceil(math.sqrt(len(frames))))
        frames += [np.zeros_like(frames[0])] * (-len(frames) % columns)
        image = np.vstack([np.hstack(frames[first : first + columns]) for first in range(0, len(frames), columns)])
        if mode != "human":
            return image
        _show(image)
        return None

    def close(self) -> None:
        """Close the environments, and the workers of a model that trains on them."""
        if (model := self._owner()) is not None:
            model.close()
        for env in [*self._copies, *(entry for entry in self if isinstance(entry, gymnasium.Env))]:
            env.close()
        self._copies = []

    # The rest is for the library.

    def serve(self, model: Any) -> Self:
        """From now on, these are the environments of `model`."""
        self._owner = weakref.ref(model)
        return self

    def spare_copy_seed(self) -> tuple[bool, int | None]:
        """Whether this is a model's list that the script hasn't touched, and the seed of its next `reset`."""
        return self._owner() is not None and not self._in_use, self._seed

    @property
    def _sampler(self) -> Sampler | None:
        model = self._owner()
        sampler = None if model is None or model.get_env() is not self else model.parts.environments.sampler
        return None if sampler is None or sampler.is_closed else sampler

    def _reachable(self) -> list[Any] | None:
        self._in_use = True
        if (sampler := self._sampler) is not None:
            envs = sampler.local_envs()
            return envs and _plain(envs)
        if not all(isinstance(entry, gymnasium.Env) for entry in self):
            if self._owner() is not None:
                return None
            self[:] = self._make()  # a model that is given the list later trains on these very instances
        return list(self)

    def _to_play(self) -> list[Any]:
        model, sampler, envs = self._owner(), self._sampler, self.envs
        if envs is not self._copies:
            if sampler is not None and model.parts.run is not None:
                raise RollickError(
                    "The model is in the middle of training on these environments, so a callback can't step them. "
                    "Give it an environment of its own."
                )
            if sampler is not None:
                sampler.share_instances(envs)
            note_stepped_elsewhere(envs)
        return envs

    def _some(self, indices: Indices) -> list[Any]:
        envs = self.envs
        return envs if indices is None else [envs[i] for i in ([indices] if isinstance(indices, int) else indices)]

    def _make(self) -> list[Any]:
        return _plain([factory() for factory in factories(list(self), None)])

    @cached_property
    def _facts(self) -> tuple[Any, Any, str | None, dict[str, Any]]:
        """From an environment that is made for the purpose, since to ask for the real ones would keep them inline."""
        factory = factories(self[0], None)[0]
        [env] = _plain([factory()])
        if not isinstance(factory, Given):
            env.close()
        return env.observation_space, env.action_space, env.render_mode, env.metadata

    @cached_property
    def _action(self) -> ActionSpec:
        return ActionSpec(self.action_space)

    def _stack(self, observations: Sequence[Any]) -> Any:
        space = self.observation_space
        out: Any = create_empty_array(space, len(self))
        return concatenate(space, observations, out)


def is_vec_env(env: Any) -> bool:
    return isinstance(env, EnvList) or descends_from(env, "VecEnv")


def _plain(envs: list[Any]) -> list[Any]:
    for env in envs:
        if not isinstance(env, gymnasium.Env):
            raise ConfigError(f"Only Gymnasium environments can be stepped like a VecEnv, and {env!r:.80} is none.")
    return envs


def _show(image: Array) -> None:
    try:
        import pygame
    except ImportError:
        raise missing_extra("A window", "video") from None
    pygame.display.init()
    surface, window = pygame.surfarray.make_surface(image.swapaxes(0, 1)), pygame.display.get_surface()
    if window is None or window.get_size() != surface.get_size():
        window = pygame.display.set_mode(surface.get_size())
    window.blit(surface, (0, 0))
    pygame.event.pump()
    pygame.display.flip()
