"""The part of a model that exists for SB3's scripts, callbacks, loggers and files."""

import os
from typing import Any, Self

from rollick.compat.callbacks import adapted_callback
from rollick.compat.env_list import EnvList
from rollick.compat.files import read_agent
from rollick.compat.logger import adapted_logger
from rollick.envs.source import factories, is_batched, is_game
from rollick.envs.vectors import vec_normalize_in
from rollick.learning.learner import PolicyT
from rollick.training.callbacks import Callback
from rollick.training.model import Model


class SB3Model(Model[PolicyT]):
    """A model with the further names that Stable-Baselines3's models have. It takes SB3's callbacks and loggers too."""

    _env_list = None  # the `EnvList` that `get_env` made, with the `env` that it was made for

    @classmethod
    def from_sb3(cls, path: str | os.PathLike[str], env: Any = None, **settings: Any) -> Self:
        """Read an agent that Stable-Baselines3 saved. Its spaces come from `env`, since the file pickles them."""
        return read_agent(cls, path, env, settings)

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
        """What `get_env` returns."""
        return self.get_env()

    def get_vec_normalize_env(self) -> Any:
        """SB3's `VecNormalize`, if the environment has one. With the `normalize` setting, there is none."""
        return vec_normalize_in(self.parts.environments.env)

    @property
    def ep_info_buffer(self) -> list[dict[str, float]]:
        """The return "r" and the length "l" of the latest episodes."""
        return [{"r": episode.reward, "l": episode.length} for episode in self.parts.recent_episodes]

    def dump_logs(self) -> None:
        """Write the metrics now."""
        if self.parts.run is not None:
            self.parts.run.record()
        self.logger.dump(self.num_timesteps)

    def set_logger(self, logger: Any) -> None:
        """Write the metrics to the outputs of `logger`, which is a `Logger` or one of SB3's."""
        super().set_logger(adapted_logger(logger))

    def accept_callback(self, given: object) -> Callback:
        return super().accept_callback(adapted_callback(given))

    def use_env(self, env: Any, plays_every_agent: bool) -> None:
        super().use_env(env, plays_every_agent)
        if isinstance(env, EnvList):
            env.set_owner(self)
