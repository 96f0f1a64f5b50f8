"""A list of environments that a sampler takes at full speed, and that a script can step as it would a `VecEnv`."""

import copy
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rollick import checks
from rollick.envs.driver import env_error
from rollick.envs.recorder import flags
from rollick.envs.single import is_monitored
from rollick.envs.source import InstanceFactory, descends_from, factories
from rollick.errors import BadValueError, ConfigError, RollickError, missing_extra
from rollick.sampling.instances import note_stepped_elsewhere
from rollick.sampling.sampler import Sampler
from rollick.spaces.actions import ActionSpec
from rollick.spaces.tree import Array
from rollick.training.parts import ModelParts

GymEnv = gymnasium.Env[Any, Any]
Indices = int | Iterable[int] | None
"""The environments that a method applies to. None means all."""


class EnvListOwner(Protocol):
    """What an `EnvList` knows of the model that trains on it."""

    parts: ModelParts

    def get_env(self) -> object:
        """The environments that the model trains on at present."""

    def close(self) -> None:
        """Stop the model's workers."""


class _EnvDescription(NamedTuple):
    """The attributes that all environments of a list share."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    render_mode: str | None
    metadata: dict[str, Any]


class EnvList(list[Any]):
    """A list of ids, factories or instances of Gymnasium environments, with the methods of SB3's `VecEnv`.

    Instances are made only once the script asks for them. If a model trains on the list, the script is given the
    model's own instances. Where those are in other processes, `reset` makes copies for the script to step.

    Attributes:
        reset_infos: The info of each environment's latest reset.
        next_seed: The first environment's seed at the next `reset`. The others have the numbers that follow.
    """

    def __init__(self, entries: Iterable[Any] = (), seed: int | None = None) -> None:
        super().__init__(entries)
        self.reset_infos: list[dict[str, Any]] = [{} for _ in self]
        self.next_seed = seed
        self._next_options: list[dict[str, Any]] = [{} for _ in self]
        self._owner: Callable[[], EnvListOwner | None] = lambda: None  # a weak reference, once there is an owner
        self._script_has_instances = False
        self._copies: list[GymEnv] = []
        self._running_returns = np.zeros(len(self))
        self._running_lengths = np.zeros(len(self), np.int64)
        sb3_module = sys.modules.get("stable_baselines3.common.vec_env.base_vec_env")
        if sb3_module is not None:
            sb3_module.VecEnv.register(EnvList)  # for SB3's isinstance checks

    def __reduce__(self) -> tuple[type, tuple[list[Any], int | None]]:
        return EnvList, (list(self), self.next_seed)

    def __repr__(self) -> str:
        return f"EnvList(num_envs={len(self)})"

    @property
    def num_envs(self) -> int:
        """The number of environments."""
        return len(self)

    @property
    def unwrapped(self) -> Self:
        """The list itself, which is the innermost `VecEnv` under any of SB3's wrappers."""
        return self

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        """The observation space of one environment."""
        return self._description.observation_space

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        """The action space of one environment."""
        return self._description.action_space

    @property
    def render_mode(self) -> str | None:
        """The `render_mode` that the environments were made with."""
        return self._description.render_mode

    @property
    def metadata(self) -> dict[str, Any]:
        """The first environment's `metadata`."""
        return self._description.metadata

    @property
    def envs(self) -> list[GymEnv]:
        """The instances. If a model has them in other processes, these are the copies that `reset` made."""
        envs = self._claim_instances()
        if envs is None and not self._copies:
            raise RollickError(
                "The model's environments are in other processes, or closed, so they can't be reached. Make the "
                "model with backend='inline'."
            )
        return envs or self._copies

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Seed the next `reset`, and return each environment's seed. In training, the model's seed decides."""
        self.next_seed = checks.optional(checks.whole(0))("seed", seed)
        if seed is None:
            return [None] * len(self)
        return [seed + i for i in range(len(self))]

    def set_options(self, options: dict[str, Any] | list[dict[str, Any]] | None = None) -> None:
        """Set the options of the next `reset`: one dict for all environments, or a list with one for each."""
        if not isinstance(options, list):
            options = [options or {}] * len(self)
        self._next_options = copy.deepcopy(options)

    def reset(self) -> Any:
        """Reset every environment, and return the observations as one batch."""
        if self._claim_instances() is None and not self._copies:
            self._copies = self._make_instances()
        seeds = self.seed(self.next_seed)
        observations = []
        for i, env in enumerate(self._instances_to_step()):
            obs, self.reset_infos[i] = env.reset(seed=seeds[i], options=self._next_options[i] or None)
            observations.append(obs)
        self.next_seed = None
        self.set_options(None)
        self._running_returns[:] = 0
        self._running_lengths[:] = 0
        return self._stack(observations)

    def step(self, actions: Any) -> tuple[Any, Array, Array, list[dict[str, Any]]]:
        """Step every environment, and return the observations, rewards, dones and infos.

        An environment whose episode ends is reset at once. Its info then has "terminal_observation" and "episode".
        """
        if isinstance(actions, dict | tuple) and not self._action_spec.tree.is_flat:
            actions = self._action_spec.for_envs(self._action_spec.tree.pick(actions, "actions"))
        if np.isscalar(actions) or getattr(actions, "ndim", 1) == 0 or len(actions) != len(self):
            raise checks.refuse("actions", actions, f"one action for each of the {len(self)} environments")
        results = []
        for i, (env, action) in enumerate(zip(self._instances_to_step(), actions, strict=True)):
            obs, given_reward, terminated, truncated, info = env.step(action)
            try:
                terminated, truncated = flags(terminated, truncated)
            except BadValueError as error:
                raise env_error(i, "in step()", error) from None
            reward = np.asarray(given_reward).item()
            done = terminated or truncated
            self._running_returns[i] += reward
            self._running_lengths[i] += 1
            info = copy.deepcopy(info) | {"TimeLimit.truncated": truncated and not terminated}
            if done:
                info["terminal_observation"] = copy.deepcopy(obs)
                if not is_monitored(env):
                    info["episode"] = {"r": float(self._running_returns[i]), "l": int(self._running_lengths[i])}
                obs, self.reset_infos[i] = env.reset()
                self._running_returns[i] = 0
                self._running_lengths[i] = 0
            results.append((obs, reward, done, info))
        observations, rewards, dones, infos = zip(*results, strict=True)
        return self._stack(observations), np.array(rewards, np.float32), np.array(dones, bool), list(infos)

    def step_async(self, actions: Any) -> None:
        """Keep the actions for `step_wait`. Nothing runs in the background."""
        self._pending_actions = actions

    def step_wait(self) -> tuple[Any, Array, Array, list[dict[str, Any]]]:
        """Call `step` with the actions that `step_async` was given."""
        return self.step(self._pending_actions)

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        """Each environment's attribute, from the outermost wrapper that has it."""
        return [env.get_wrapper_attr(attr_name) for env in self._select(indices)]

    def has_attr(self, attr_name: str) -> bool:
        """Whether every environment has the attribute, itself or on a wrapper."""
        return all(env.has_wrapper_attr(attr_name) for env in self.envs)

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """Set each environment's attribute, on the wrapper or the environment within that has it."""
        if self._claim_instances() is None:
            raise RollickError("set_attr can't reach the model's environments. Make the model with backend='inline'.")
        for env in self._select(indices):
            env.set_wrapper_attr(attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Indices = None, **kwargs: Any) -> list[Any]:
        """Call a method of each environment, and return the results."""
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        """Whether each environment has this wrapper. `Monitor` always counts, since `step` reports episodes too."""
        return [wrapper_class.__name__ == "Monitor" or _is_wrapped(env, wrapper_class) for env in self._select(indices)]

    def getattr_depth_check(self, name: str, already_found: bool) -> str | None:
        """This class's name, if a wrapper's attribute hides one of the list's. SB3's wrappers ask for this."""
        if already_found and hasattr(self, name):
            return "rollick.EnvList"
        return None

    def get_images(self) -> list[Any]:
        """Each environment's present frame, as an RGB array."""
        if self.render_mode != "rgb_array":
            raise ConfigError(f"The environments have render_mode={self.render_mode!r}. Make them with 'rgb_array'.")
        return [env.render() for env in self.envs]

    def render(self, mode: str | None = None) -> Array | None:
        """All environments' frames as one image, which `mode="human"` shows in a window."""
        checks.optional(checks.one_of("human", "rgb_array"))("mode", mode)
        if self.render_mode == "human" and mode != "rgb_array":
            self.env_method("render")
            return None
        image = _tiled(self.get_images())
        if mode != "human":
            return image
        _show_in_window(image)
        return None

    def close(self) -> None:
        """Close the environments, and the workers of a model that trains on them."""
        model = self._owner()
        if model is not None:
            model.close()
        instances = [entry for entry in self if isinstance(entry, gymnasium.Env)]
        for env in self._copies + instances:
            env.close()
        self._copies = []

    # The rest is internal to the library.

    def set_owner(self, model: EnvListOwner) -> Self:
        """Note that `model` trains on these environments, and return the list."""
        self._owner = weakref.ref(model)
        return self

    @property
    def is_used_only_by_model(self) -> bool:
        """Whether the list belongs to a model, and the script has never asked for the instances."""
        model = self._owner()
        return model is not None and not self._script_has_instances

    def _owners_sampler(self) -> Sampler | None:
        """The open sampler that steps these environments, if a model still trains on them."""
        model = self._owner()
        if model is None or model.get_env() is not self:
            return None
        sampler = model.parts.environments.sampler
        if sampler is None or sampler.is_closed:
            return None
        return sampler

    def _claim_instances(self) -> list[GymEnv] | None:
        """The instances, for the script to use. None if they are a model's, and are in other processes or closed."""
        self._script_has_instances = True
        sampler = self._owners_sampler()
        if sampler is not None:
            envs = sampler.local_envs()
            return None if envs is None else _require_gymnasium(envs)
        if not all(isinstance(entry, gymnasium.Env) for entry in self):
            model = self._owner()
            if model is not None:
                return None
            self[:] = self._make_instances()  # a model that is given the list later trains on these very instances
        return list(self)

    def _instances_to_step(self) -> list[GymEnv]:
        """The instances or their copies. A sampler that shares them learns that it must reset them before its turn."""
        model = self._owner()
        sampler = self._owners_sampler()
        envs = self.envs
        if envs is self._copies:
            return envs
        if model is not None and sampler is not None:
            if model.parts.run is not None:
                raise RollickError(
                    "The model is in the middle of training on these environments, so a callback can't step them. "
                    "Give it an environment of its own."
                )
            sampler.share_instances(envs)
        note_stepped_elsewhere(envs)
        return envs

    def _select(self, indices: Indices) -> list[GymEnv]:
        envs = self.envs
        if indices is None:
            return envs
        if isinstance(indices, int):
            return [envs[indices]]
        return [envs[i] for i in indices]

    def _make_instances(self) -> list[GymEnv]:
        return _require_gymnasium([factory() for factory in factories(list(self), n_envs=None)])

    @cached_property
    def _description(self) -> _EnvDescription:
        """Read from an environment made for the purpose, since asking for a model's own would keep them inline."""
        factory = factories(self[0], n_envs=None)[0]
        [env] = _require_gymnasium([factory()])
        if not isinstance(factory, InstanceFactory):
            env.close()
        return _EnvDescription(env.observation_space, env.action_space, env.render_mode, env.metadata)

    @cached_property
    def _action_spec(self) -> ActionSpec:
        return ActionSpec(self.action_space)

    def _stack(self, observations: Sequence[Any]) -> Any:
        """One observation of each environment, as a batch in new arrays."""
        space = self.observation_space
        batch: Any = create_empty_array(space, len(self))
        return concatenate(space, observations, batch)


def is_vec_env(env: object) -> bool:
    """Whether `env` has the methods of SB3's `VecEnv`."""
    return isinstance(env, EnvList) or descends_from(env, "VecEnv")


def _require_gymnasium(envs: list[Any]) -> list[GymEnv]:
    """Return `envs`, unless one is not a Gymnasium environment."""
    for env in envs:
        if not isinstance(env, gymnasium.Env):
            raise ConfigError(f"Only Gymnasium environments can be stepped like a VecEnv, and {env!r:.80} is none.")
    return envs


def _is_wrapped(env: object, wrapper_class: type) -> bool:
    if isinstance(env, wrapper_class):
        return True
    return isinstance(env, gymnasium.Wrapper) and _is_wrapped(env.env, wrapper_class)


def _tiled(frames: list[Array]) -> Array:
    """The frames in a grid that is about square, with black ones to fill its last row."""
    n_rows = math.ceil(math.sqrt(len(frames)))
    n_columns = math.ceil(len(frames) / n_rows)
    n_blanks = -len(frames) % n_columns
    frames = frames + [np.zeros_like(frames[0])] * n_blanks
    rows = [np.hstack(frames[first : first + n_columns]) for first in range(0, len(frames), n_columns)]
    return np.vstack(rows)


def _show_in_window(image: Array) -> None:
    try:
        import pygame
    except ImportError:
        raise missing_extra("A window", "video") from None
    pygame.display.init()
    surface = pygame.surfarray.make_surface(image.swapaxes(0, 1))  # pygame's first axis is the width
    window = pygame.display.get_surface()
    if window is None or window.get_size() != surface.get_size():
        window = pygame.display.set_mode(surface.get_size())
    window.blit(surface, (0, 0))
    pygame.event.pump()
    pygame.display.flip()
