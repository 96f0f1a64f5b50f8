"""A list of environments that a sampler takes at full speed, and that a script can step as it would a `VecEnv`."""

import contextlib
import copy
import functools
import math
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol, Self

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rollick import checks
from rollick.envs.driver import env_error
from rollick.envs.requests import EnvRequest, carry_out
from rollick.envs.source import Factory, descends_from, factories, is_env
from rollick.errors import BadValueError, ConfigError, EnvError, RollickError, missing_extra
from rollick.sampling import playing
from rollick.sampling.asking import ChangedFactory, Request
from rollick.sampling.fingerprints import fingerprint
from rollick.sampling.instances import note_stepped_elsewhere
from rollick.sampling.playing import EnvDescription, GymEnv, PlayedStep
from rollick.sampling.sampler import Sampler
from rollick.spaces.actions import ActionSpec
from rollick.spaces.tree import Array
from rollick.training.environments import ScriptsEnvs
from rollick.training.parts import ModelParts

Indices = int | Iterable[int] | None
"""The environments that a method applies to. None means all."""

_SETTERS = ("set", "update")  # how the names of methods begin that are taken for changes without a look
_OF_AN_EPISODE = ("reset", "step")
_NO_LASTING_EFFECT = (*_OF_AN_EPISODE, "render", "close", "action_masks")


class EnvListOwner(Protocol):
    """What an `EnvList` knows of a model that trains on it."""

    parts: ModelParts

    def close(self) -> None:
        """Stop the model's workers."""


class _MadeAlready:
    """A factory that first hands out an environment which it has made already. Its pickle is the bare factory."""

    def __init__(self, factory: Factory, env: GymEnv) -> None:
        self._factory = factory
        self._unused = [env]

    def __call__(self) -> Any:
        return self._unused.pop() if self._unused else self._factory()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._factory,)


class EnvList(list[Any], ScriptsEnvs):
    """A list of ids, factories or instances of Gymnasium environments, with the methods of SB3's `VecEnv`.

    While a model trains on the list, those methods reach the model's own environments, on any backend. Otherwise
    the list makes instances when it first needs them. The changes that the script makes go into the factories too,
    so whoever is given the list later has them.

    Attributes:
        reset_infos: The info of each environment's latest reset.
        next_seed: The first environment's seed at the next `reset`. The others have the numbers that follow.
    """

    def __init__(self, entries: Iterable[Any] = (), seed: int | None = None) -> None:
        super().__init__(entries)
        self._owed: list[tuple[int, EnvRequest]] = []  # changes that only the workers' copies of instances have had
        self.reset_infos: list[dict[str, Any]] = [{} for _ in self]
        self.next_seed = seed
        self._seed_is_for_training = False  # that of `make_vec_env` isn't
        self._seed_came_before_model = False
        self._next_options: list[dict[str, Any]] = [{} for _ in self]
        self._is_from_id = bool(self) and isinstance(self[0], str)
        self._are_all_instances = all(isinstance(entry, gymnasium.Env) for entry in self)
        self._owners: list[Callable[[], EnvListOwner | None]] = []  # weak references, the latest last
        self._claimed: Sampler | None = None  # one whose instances the script holds, so that it must stay open
        self._first_env: GymEnv | None = None  # made to tell the spaces, and not yet used otherwise
        self._stand_ins: list[GymEnv] = []  # the instances while the model is closed
        self._getters: set[str] = set()  # methods without arguments that were seen to change nothing
        self._running_returns = np.zeros(len(self))
        self._running_lengths = np.zeros(len(self), np.int64)
        sb3_module = sys.modules.get("stable_baselines3.common.vec_env.base_vec_env")
        if sb3_module is not None:
            sb3_module.VecEnv.register(EnvList)  # for SB3's isinstance checks

    def __reduce__(self) -> tuple[type, tuple[list[Any], int | None]]:
        return EnvList, (list(self), self.next_seed)

    def __iter__(self) -> Iterator[Any]:
        """The entries, with every change that the script has made. So an evaluation plays what training does."""
        self._pay_owed()
        return super().__iter__()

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
        """The `render_mode` that the environments were made with. For an id that can render arrays, "rgb_array"."""
        return "rgb_array" if self._renders_on_demand else self._description.render_mode

    @property
    def metadata(self) -> dict[str, Any]:
        """The first environment's `metadata`."""
        return self._description.metadata

    @property
    def envs(self) -> list[GymEnv]:
        """The instances. With `backend="auto"`, asking for them keeps them in this process."""
        sampler = self._sampler()
        if sampler is None:
            return list(self._own_instances())
        envs = sampler.local_envs()
        if envs is None:
            raise RollickError(
                "The model's environments are in other processes, so there are no instances here. Use get_attr, "
                "set_attr and env_method, or make the model with backend='inline'."
            )
        if sampler is not self._claimed:
            self._claimed = sampler
            sampler.share_instances(list(map(playing.require_gymnasium, envs)))
            if not self._is_learning():
                sampler.note_idle()
        return envs

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Seed the next reset, whether that is the script's or a model's, and return each environment's seed."""
        self.next_seed = checks.optional(checks.whole(0))("seed", seed)
        self._seed_is_for_training = seed is not None
        self._seed_came_before_model = not self._models()
        seeds = self._next_seeds()
        self._pass_on_if_learning()
        return seeds

    def set_options(self, options: dict[str, Any] | list[dict[str, Any]] | None = None) -> None:
        """Set the options of the next reset: one dict for all environments, or a list with one for each."""
        if not isinstance(options, list):
            options = [options or {}] * len(self)
        if len(options) != len(self):
            raise checks.refuse("options", options, f"a dict, or a list of one for each of {len(self)} environments")
        self._next_options = copy.deepcopy(options)
        self._pass_on_if_learning()

    def reset(self) -> Any:
        """Reset every environment, and return the observations as one batch."""
        arguments = zip(self._next_seeds(), self._next_options, strict=True)
        results = self._play([functools.partial(playing.reset, seed, options) for seed, options in arguments])
        observations = [obs for obs, _ in results]
        self.reset_infos = [info for _, info in results]
        self._forget_next_reset()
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
        steps: list[PlayedStep] = self._play([functools.partial(playing.step, action) for action in actions])
        rewards = np.array([np.asarray(step.reward).item() for step in steps], np.float64)
        dones = np.array([step.reset_info is not None for step in steps])
        self._running_returns += rewards
        self._running_lengths += 1
        for i, step in enumerate(steps):
            if step.reset_info is not None:
                self.reset_infos[i] = step.reset_info
                if not step.is_monitored:
                    step.info["episode"] = {"r": float(self._running_returns[i]), "l": int(self._running_lengths[i])}
        self._running_returns[dones] = 0
        self._running_lengths[dones] = 0
        observations = self._stack([step.obs for step in steps])
        return observations, rewards.astype(np.float32), dones, [step.info for step in steps]

    def step_async(self, actions: Any) -> None:
        """Keep the actions for `step_wait`. Nothing runs in the background."""
        self._pending_actions = actions

    def step_wait(self) -> tuple[Any, Array, Array, list[dict[str, Any]]]:
        """Call `step` with the actions that `step_async` was given."""
        return self.step(self._pending_actions)

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        """Each environment's attribute, from the outermost wrapper that has it. From another process it is a copy."""
        return self._ask_each(EnvRequest("get_attr", attr_name), indices)

    def has_attr(self, attr_name: str) -> bool:
        """Whether every environment has the attribute, itself or on a wrapper."""
        return all(self._ask_each(EnvRequest("has_attr", attr_name), None))

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """Set each environment's attribute, on the wrapper or the environment within that has it."""
        request = EnvRequest("set_attr", attr_name, (value,))
        chosen = self._chosen(indices)
        self._ask_each(request, chosen)
        self._note_change(request, chosen)

    def env_method(self, method_name: str, *args: Any, indices: Indices = None, **kwargs: Any) -> list[Any]:
        """Call a method of each environment, and return the results."""
        chosen = self._chosen(indices)
        if method_name in _OF_AN_EPISODE:
            results = self._play_some(dict.fromkeys(chosen, operator.methodcaller(method_name, *args, **kwargs)))
            return [results[i] for i in chosen]
        request = EnvRequest("env_method", method_name, args, kwargs)
        takes_nothing = not args and not kwargs
        if method_name in _NO_LASTING_EFFECT or (takes_nothing and method_name in self._getters):
            return self._ask_each(request, chosen)
        if method_name.startswith(_SETTERS):
            answers = self._ask_each(request, chosen)
            self._note_change(request, chosen)
            return answers

        before = self._ask_each(fingerprint, chosen)
        answers = self._ask_each(request, chosen)
        after = self._ask_each(fingerprint, chosen)
        changed = [i for i, first, last in zip(chosen, before, after, strict=True) if first != last]
        self._note_change(request, changed)
        if takes_nothing and not changed and method_name.startswith("get"):
            self._getters.add(method_name)
        return answers

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        """Whether each environment has this wrapper. `Monitor` always counts, since `step` reports episodes too."""
        if wrapper_class.__name__ == "Monitor":
            return [True] * len(self._chosen(indices))
        return self._ask_each(EnvRequest("is_wrapped", args=(wrapper_class,)), indices)

    def getattr_depth_check(self, name: str, already_found: bool) -> str | None:
        """This class's name, if a wrapper's attribute hides one of the list's. SB3's wrappers ask for this."""
        if already_found and hasattr(self, name):
            return "rollick.EnvList"
        return None

    def get_images(self) -> list[Any]:
        """Each environment's present frame, as an RGB array."""
        if self.render_mode != "rgb_array":
            raise ConfigError(f"The environments have render_mode={self.render_mode!r}. Make them with 'rgb_array'.")
        return self._ask_each(playing.render_array if self._renders_on_demand else EnvRequest("render"), None)

    def render(self, mode: str | None = None) -> Array | None:
        """All environments' frames as one image, which `mode="human"` shows in a window."""
        checks.optional(checks.one_of("human", "rgb_array"))("mode", mode)
        if self.render_mode == "human" and mode != "rgb_array":
            self._ask_each(EnvRequest("render"), None)
            return None
        image = _tiled(self.get_images())
        if mode != "human":
            return image
        _show_in_window(image)
        return None

    def close(self) -> None:
        """Close the environments, and the workers of the models that train on them."""
        for model in self._models():
            model.close()
        self._close_unused()
        for entry in self.copy():  # what is about to be closed needs no changes
            if isinstance(entry, gymnasium.Env):
                entry.close()

    # The rest is internal to the library. First, what models and evaluation use.

    def set_owner(self, model: EnvListOwner) -> Self:
        """Note that `model` trains on these environments, and return the list."""
        model.parts.environments.scripts_envs = self
        if not self._owners or self._owners[-1]() is not model:
            others = [owner for owner in self._owners if owner() not in (None, model)]
            self._owners = [*others, weakref.ref(model)]
        return self

    @property
    def is_used_only_by_model(self) -> bool:
        """Whether a model is in the middle of training on the list, so that an evaluation needs others like them."""
        return self._is_learning() and not self._holds_instances()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """A context for an evaluation. Afterwards a model's episodes go on where they were, if they can be repeated."""
        sampler = self._sampler()
        if sampler is None or self._is_learning():
            yield
            return
        with sampler.lent():
            yield

    def for_sampler(self, backend: str) -> list[Any]:
        """The entries for a new sampler. It shares the last one's instances where new ones wouldn't be the same."""
        is_inline = backend in ("auto", "inline")
        sampler = self._sampler() or self._claimed
        if is_inline and sampler is not None and not sampler.is_closed and not self._holds_instances():
            # A lone environment never leaves this process, and a simulator may take only one client.
            only_if_tied = len(self) > 1 and sampler is not self._claimed
            envs = sampler.give_envs_away(only_if_tied) if sampler.n_envs == len(self) else None
            if envs is not None:
                self[:] = envs
                self._are_all_instances = all(isinstance(env, gymnasium.Env) for env in envs)
        self._claimed = None
        entries = list(self)
        if is_inline and self._first_env is not None:
            entries[0] = _MadeAlready(self._factory(0), self._first_env)
            self._first_env = None
        self._close_unused()
        return entries

    def before_learning(self, sampler: Sampler, model_has_seed: bool) -> None:
        """Have training begin with the seed and the options that the script has set for the next reset."""
        if self._is_learning():
            return
        if self._seed_came_before_model and model_has_seed:  # as in SB3, whose models seed their environments
            self._seed_is_for_training = False
        if self._pass_on_next_reset(sampler):
            sampler.reset()

    # Finding the environments.

    def _models(self) -> list[EnvListOwner]:
        """The models that train on this list, the one that was given it or asked for it last at the end."""
        models = (owner() for owner in self._owners)
        return [model for model in models if model is not None and model.parts.environments.scripts_envs is self]

    def _is_learning(self) -> bool:
        return any(model.parts.run is not None for model in self._models())

    def _samplers(self) -> list[Sampler]:
        """The models' open samplers. The last is the one that answers: that of a running `learn`, or the latest."""
        models = sorted(self._models(), key=lambda model: model.parts.run is not None)
        samplers = (model.parts.environments.sampler for model in models)
        return [sampler for sampler in samplers if sampler is not None and not sampler.is_closed]

    def _sampler(self) -> Sampler | None:
        samplers = self._samplers()
        return samplers[-1] if samplers else None

    def _holds_instances(self) -> bool:
        return is_env(self[0])

    def _factory(self, index: int) -> Factory:
        return factories(self[index], n_envs=None)[0]

    def _own_instances(self) -> list[GymEnv]:
        """The instances while no model has any open. A model that is given the list later trains on these."""
        self._pay_owed()
        if self._stand_ins:
            return self._stand_ins
        if self._are_all_instances:
            return self
        made = [] if self._first_env is None else [self._first_env]
        self._first_env = None
        made += [playing.require_gymnasium(self._factory(i)()) for i in range(len(made), len(self))]
        if self._models():  # a closed model makes its own again, on its backend
            self._stand_ins = made
            return made
        self[:] = made
        self._are_all_instances = True
        return self

    def _close_unused(self) -> None:
        """Close the instances that were made while no model had any open."""
        unused = [env for env, entry in zip(self._stand_ins, self.copy(), strict=False) if env is not entry]
        if self._first_env is not None:
            unused.append(self._first_env)
        self._stand_ins = []
        self._first_env = None
        for env in unused:
            env.close()

    # Reaching them.

    def _chosen(self, indices: Indices) -> list[int]:
        everyone = range(len(self))
        if indices is None:
            return list(everyone)
        if isinstance(indices, int | np.integer):
            return [everyone[indices]]
        return [everyone[i] for i in indices]

    def _ask_each(self, request: Request, indices: Indices) -> list[Any]:
        chosen = self._chosen(indices)
        answers = self._ask(dict.fromkeys(chosen, request))
        return [answers[i] for i in chosen]

    def _ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        """The answers by index. What an environment raises is raised as it is, as in a `DummyVecEnv`."""
        sampler = self._sampler()
        if sampler is None:
            envs = self._own_instances()
            return {i: _answer(envs[i], i, request) for i, request in requests.items()}
        if threading.get_ident() != sampler.collecting_thread and self._is_learning():
            if not sampler.is_local:
                raise RollickError(
                    "While learn runs, only its own thread can reach environments in other processes. Do this in a "
                    "callback, or make the model with backend='inline'."
                )
            sampler.keep_here("another thread uses the environments")
        try:
            return sampler.ask(requests)
        except EnvError as error:
            own_error = error.__cause__
            if own_error is None or sampler.is_closed:
                raise
        raise own_error

    def _play(self, calls: Sequence[Callable[[Any], Any]]) -> list[Any]:
        results = self._play_some(dict(enumerate(calls)))
        return [results[i] for i in range(len(self))]

    def _play_some(self, calls: Mapping[int, Callable[[Any], Any]]) -> dict[int, Any]:
        """Step or reset environments. A model that trains on them starts fresh episodes before its turn."""
        if self._is_learning():
            raise RollickError(
                "The model is in the middle of training on these environments, so a callback can't step them. "
                "Give it an environment of its own."
            )
        sampler = self._sampler()
        if sampler is None:
            note_stepped_elsewhere(self._own_instances())
        else:
            sampler.note_played()
        return self._ask(calls)

    def _note_change(self, change: EnvRequest, indices: Sequence[int]) -> None:
        """Have a change that one set of environments has had reach those of other models, and all later ones."""
        samplers = self._samplers()
        for other in samplers[:-1]:
            if not (self._holds_instances() and other.is_local and samplers[-1].is_local):
                other.ask(dict.fromkeys(indices, change))
        has_copies = bool(samplers) and not any(sampler.is_local for sampler in samplers)
        for i in indices:
            if is_env(self[i]):
                if has_copies:
                    self._owed.append((i, change))
                continue
            if not isinstance(self[i], ChangedFactory):
                self[i] = ChangedFactory(self._factory(i))
            self[i].add(change)

    def _pay_owed(self) -> None:
        owed = self._owed
        self._owed = []
        for i, change in owed:
            carry_out(self[i], change)

    # The next reset.

    def _next_seeds(self) -> list[int | None]:
        if self.next_seed is None:
            return [None] * len(self)
        return [self.next_seed + i for i in range(len(self))]

    def _forget_next_reset(self) -> None:
        self.next_seed = None
        self._seed_is_for_training = False
        self._next_options = [{} for _ in range(len(self))]

    def _pass_on_if_learning(self) -> None:
        sampler = self._sampler()
        if sampler is not None and self._is_learning():
            self._pass_on_next_reset(sampler)

    def _pass_on_next_reset(self, sampler: Sampler) -> bool:
        """Leave the seeds and options to a sampler's next reset of each environment. False if there are none."""
        with_options = {i: options for i, options in enumerate(self._next_options) if options}
        has_seed = self._seed_is_for_training
        if has_seed:
            sampler.ask({i: EnvRequest("seed", args=(seed,)) for i, seed in enumerate(self._next_seeds())})
            self.next_seed = None
            self._seed_is_for_training = False
        if with_options:
            sampler.ask({i: EnvRequest("set_options", args=(options,)) for i, options in with_options.items()})
            self._next_options = [{} for _ in range(len(self))]
        return has_seed or bool(with_options)

    # What they are like.

    @cached_property
    def _description(self) -> EnvDescription:
        """Read from the first environment. If there is none yet, only that one is made, and kept for later use."""
        if self._sampler() is not None or self._stand_ins:
            description: EnvDescription = self._ask({0: playing.describe})[0]
            return description
        if self._holds_instances():
            return playing.describe(self[0])
        self._first_env = self._factory(0)()
        return playing.describe(self._first_env)

    @cached_property
    def _renders_on_demand(self) -> bool:
        """Whether the environments come from an id, which SB3 would have made with `render_mode="rgb_array"`."""
        description = self._description
        can_render = "rgb_array" in description.metadata.get("render_modes", ())
        return self._is_from_id and can_render and description.render_mode is None

    @cached_property
    def _action_spec(self) -> ActionSpec:
        return ActionSpec(self.action_space)

    def _stack(self, observations: Sequence[Any]) -> Any:
        """One observation of each environment, as a batch in new arrays."""
        return _stacked(self.observation_space, observations)


def _stacked(space: gymnasium.Space[Any], values: Sequence[Any]) -> Any:
    """Values of a space as one batch. They are converted to the space's types, as they are in training."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _stacked(part, [value[key] for value in values]) for key, part in space.spaces.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(_stacked(part, [value[i] for value in values]) for i, part in enumerate(space.spaces))
    batch: Any = create_empty_array(space, len(values))
    if isinstance(batch, np.ndarray):
        return np.stack(values, out=batch, casting="unsafe")
    return concatenate(space, values, batch)


def is_vec_env(env: object) -> bool:
    """Whether `env` has the methods of SB3's `VecEnv`."""
    return isinstance(env, EnvList) or descends_from(env, "VecEnv")


def _answer(env: GymEnv, index: int, request: Request) -> Any:
    """The answer of an instance that no model has."""
    try:
        return carry_out(env, request) if isinstance(request, EnvRequest) else request(env)
    except BadValueError as error:
        raise env_error(index, "in step()", error) from None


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
