"""The part of a model that exists for SB3's scripts, callbacks, loggers and files."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from torch import nn

from rollick import checks
from rollick.compat.callbacks import adapted_callback
from rollick.compat.env_list import EnvList
from rollick.compat.files import read_agent
from rollick.compat.logger import adapted_logger
from rollick.compat.parameters import Parameters, assign_parameters, parameters_of, read_parameters
from rollick.compat.policies import EXTRACTOR_INPUTS, choosing_extractor_inputs, name_for_class
from rollick.compat.replay_files import read_replay, write_replay
from rollick.compat.saving import ModelMaker, ReducedAgent, describe_system, settings_to_leave_out
from rollick.compat.unused_names import accept_members, warn_if_unused, warn_of_new_members
from rollick.envs.source import factories, is_batched, is_game
from rollick.envs.vectors import vec_normalize_in
from rollick.errors import RollickError
from rollick.files import archive
from rollick.learning.learner import PolicyT
from rollick.persistence.agents import load_agent, save_agent
from rollick.sampling.actor_set import shared_spec
from rollick.spaces.groups import AgentGroups
from rollick.training.callbacks import Callback
from rollick.training.model import Model


class SB3Model(Model[PolicyT]):
    """A model with the further names that Stable-Baselines3's models have. It takes SB3's callbacks and loggers too."""

    _env_list = None  # the `EnvList` that `get_env` made, with the `env` that it was made for

    def __init__(self, policy: str | type[nn.Module] = "MlpPolicy", env: Any = None, **settings: Any) -> None:
        warn_of_new_members(type(self), stacklevel=2)  # those that were assigned to a class after its definition
        super().__init__(name_for_class(policy), env, **settings)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("rollick."):
            accept_members(cls)
        else:
            warn_of_new_members(cls, stacklevel=4)  # above this are `Algorithm`'s method of this name, and `ABCMeta`

    # Files and parameters.

    def save(
        self, path: archive.Given, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write settings, weights, optimiser and history to one file. Without a suffix, a path gets ".zip".

        Args:
            path: A path, or a file object in binary mode.
            exclude: Settings to leave out, so that the loaded model has their defaults. Only those that may be
                assigned can be, and "history". Environments, the replay buffer and attributes of yours are never
                stored.
            include: Names to keep although `exclude` has them.
        """
        left_out = settings_to_leave_out(self.parts, exclude, include)
        save_agent(ReducedAgent(self.parts, left_out), path)

    @classmethod
    def load(
        cls,
        path: archive.Given,
        env: Any = None,
        *,
        print_system_info: bool = False,
        force_reset: bool = True,
        **settings: Any,
    ) -> Self:
        """Open a saved agent, as a new model.

        Args:
            path: A path, or a file object in binary mode.
            env: An environment to go on training on.
            print_system_info: Print this machine's versions of Python and of the main packages.
            force_reset: A loaded model always starts fresh episodes, so False only draws a warning.
            **settings: These take the place of stored ones, and supply the code that no file holds: `policy=MyPolicy`,
                `policy_kwargs={"features_extractor_class": MyEncoder}`, `learning_rate=my_schedule`.
        """
        if checks.flag("print_system_info", print_system_info):
            print(describe_system())
        if not checks.flag("force_reset", force_reset):
            warnings.warn(
                "force_reset=False has no effect: a loaded model starts fresh episodes. To go on in the middle of "
                "them, use learn(checkpoint_dir=...).",
                stacklevel=2,
            )
        model: Self = load_agent(cls, path, env, settings)
        return model

    @classmethod
    def from_sb3(cls, path: str | os.PathLike[str], env: Any = None, **settings: Any) -> Self:
        """Read an agent that Stable-Baselines3 saved. Its spaces come from `env`, since the file pickles them."""
        return read_agent(cls, path, env, settings)

    def get_parameters(self) -> Parameters:
        """The policy's `state_dict` under "policy", and a copy of each optimiser's state under SB3's name for it.

        The tensors under "policy" are the model's own, and change as it learns. To keep them, copy the result.
        """
        with self.parts.guard.weights:
            return parameters_of(self.parts)

    def set_parameters(
        self, load_path_or_dict: archive.Given | Mapping[str, Any], exact_match: bool = True, device: Any = "auto"
    ) -> None:
        """Copy weights and optimiser states into this model. Its settings and counters stay as they are.

        Args:
            load_path_or_dict: What `get_parameters` returns, or a saved agent.
            exact_match: Whether every weight and every optimiser must be given.
            device: Where SB3 would unpack the file. The weights go to the model's device in any case.
        """
        exact_match = checks.flag("exact_match", exact_match)
        parts = self.parts
        parameters = load_path_or_dict
        if not isinstance(parameters, Mapping):
            parameters = read_parameters(parts, parameters)
        with parts.guard.claimed("set_parameters"), parts.guard.weights:
            assign_parameters(parts, parameters, exact_match)

    def save_replay_buffer(self, path: archive.Given) -> None:
        """Write an off-policy model's replay buffer. Without a suffix a path gets SB3's ".pkl", but it is no pickle."""
        with self.parts.guard.weights:  # rows are added only in an update
            write_replay(self.parts, path)

    def load_replay_buffer(self, path: archive.Given, truncate_last_traj: bool = True) -> None:
        """Replace the replay buffer by one that `save_replay_buffer` wrote. `buffer_size` becomes the file's.

        `truncate_last_traj` is SB3's, and isn't needed: the file's last episodes go on only if the environments are
        exactly where they were, and otherwise stay cut.
        """
        with self.parts.guard.claimed("load_replay_buffer"), self.parts.guard.weights:
            read_replay(self.parts, path)

    # Seeds and schedules.

    def set_random_seed(self, seed: int | None = None) -> None:
        """Go on with the random numbers of a model that was made with this seed, in fresh episodes. None does nothing.

        It seeds `action_space` too. Unlike in SB3, Python's, NumPy's and torch's global generators stay as they are.
        """
        if seed is None:
            return
        seed = checks.whole(0)("seed", seed)
        parts = self.parts
        with parts.guard.claimed("set_random_seed"):
            if parts.run is not None:
                raise RollickError("The seed can't be changed while learn is running. Call set_random_seed before it.")
            parts.seed_was_drawn = False
            parts.settings.seed = seed
            if parts.is_built:
                parts.reseed(seed)
                self.action_space.seed(seed)
            environments = parts.environments
            environments.samplers_made = 0  # the first sampler has the model's seed
            if environments.sampler is not None:
                environments.replace(environments.env)

    @property
    def lr_schedule(self) -> Callable[[float], float]:
        """`learning_rate` as a function of the share of training that remains. Assigning it sets `learning_rate`."""
        rate = self.learning_rate
        if callable(rate):
            return rate
        return lambda _: rate

    @lr_schedule.setter
    def lr_schedule(self, schedule: Callable[[float], float]) -> None:
        self.learning_rate = schedule

    # Environments and logs.

    def get_env(self) -> Any:
        """The environments that the model trains on, to be used like SB3's `VecEnv`.

        A batched environment or a game comes back as it was given.
        """
        env = self.parts.environments.env
        if isinstance(env, EnvList):
            return env.set_owner(self)
        if env is None or is_batched(env) or is_game(env):
            return env
        if self._env_list is None or self._env_list[0] is not env:
            count = len(factories(env, self.parts.settings.n_envs))
            sampler = self.parts.environments.sampler
            if sampler is not None and (sampler.agent_groups.is_game or sampler.n_envs != count):
                return env
            entries = env if isinstance(env, list | tuple) else [env] * count
            self._env_list = env, EnvList(entries)
        return self._env_list[1].set_owner(self)

    @property
    def env(self) -> Any:
        """What `get_env` returns. Assigning it calls `set_env`."""
        return self.get_env()

    @env.setter
    def env(self, env: Any) -> None:
        self.set_env(env)

    def get_vec_normalize_env(self) -> Any:
        """SB3's `VecNormalize`, if the environment has one. With the `normalize` setting, there is none."""
        return vec_normalize_in(self.parts.environments.env)

    @property
    def ep_info_buffer(self) -> list[dict[str, Any]]:
        """The return "r", the length "l" and the last values of the `info_keys` of the latest episodes."""
        return [{**episode.info, "r": episode.reward, "l": episode.length} for episode in self.parts.recent_episodes]

    @ep_info_buffer.setter
    def ep_info_buffer(self, episodes: object) -> None:
        return  # `__setattr__` has warned

    def dump_logs(self) -> None:
        """Write the metrics now."""
        if self.parts.run is not None:
            self.parts.run.record()
        self.logger.dump(self.num_timesteps)

    def set_logger(self, logger: Any) -> None:
        """Write the metrics to the outputs of `logger`, which is a `Logger` or one of SB3's."""
        super().set_logger(adapted_logger(logger))

    # The rest is internal to the library.

    if not TYPE_CHECKING:  # which takes these two for plain class methods, and would let any assignment pass
        load = ModelMaker(load.__func__)
        from_sb3 = ModelMaker(from_sb3.__func__)

        def __setattr__(self, name: str, value: object) -> None:
            warn_if_unused(type(self), name)
            super().__setattr__(name, value)

    def fit_to_agents(self, agent_groups: AgentGroups, agents: Sequence[int]) -> None:
        if self.parts.is_built:
            super().fit_to_agents(agent_groups, agents)
            return
        with choosing_extractor_inputs(self.parts, shared_spec(agent_groups, agents)):
            super().fit_to_agents(agent_groups, agents)

    def prepare_for_checkpoint(self, settings: Mapping[str, Any]) -> None:
        """Give an untrained model's extractor the inputs that it had in the run which is about to go on."""
        parts = self.parts
        given = parts.settings.policy_kwargs
        had_rollicks_inputs = settings["policy_kwargs"].get(EXTRACTOR_INPUTS) is None
        if had_rollicks_inputs and parts.is_built and given.get(EXTRACTOR_INPUTS) == "sb3" and not self.num_updates:
            parts.settings.policy_kwargs = {name: value for name, value in given.items() if name != EXTRACTOR_INPUTS}
            self.build_for(self.policy.space_spec)

    def _accept_callback(self, given: object) -> Callback:
        return super()._accept_callback(adapted_callback(given))

    def _use_env(self, env: Any, plays_every_agent: bool) -> None:
        super()._use_env(env, plays_every_agent)
        if isinstance(env, EnvList):
            env.set_owner(self)
