"""The part of a model that exists for SB3's scripts and callbacks."""

from typing import Any

from rollick.compat.env_list import EnvList
from rollick.envs.source import factories, is_batched, is_game
from rollick.envs.vectors import vec_normalize_in
from rollick.errors import ConfigError


class SB3Names:
    _env_list: tuple[Any, EnvList] | None = None  # with the `env` that it was made for

    def get_env(self: Any) -> Any:
        """The environments that the model trains on, to be used like SB3's `VecEnv`.

        A batched environment or a game comes back as it was given.
        """
        env, sampler = self._env, self._sampler
        if isinstance(env, EnvList):
            return env._serve(self)
        if env is None or is_batched(env) or is_game(env):
            return env
        if self._env_list is None or self._env_list[0] is not env:
            count = len(factories(env, self._settings.n_envs))
            if sampler is not None and (sampler.agent_groups.is_game or sampler.n_envs != count):
                return env
            self._env_list = env, EnvList(env if isinstance(env, list | tuple) else [env] * count)
        return self._env_list[1]._serve(self)

    @property
    def env(self) -> Any:
        return self.get_env()

    def get_vec_normalize_env(self: Any) -> Any:
        """SB3's `VecNormalize`, if the environment has one. With the `normalize` setting, there is none."""
        return vec_normalize_in(self._env)

    @property
    def ep_info_buffer(self: Any) -> list[dict[str, float]]:
        """The return "r" and the length "l" of the latest episodes."""
        return [{"r": episode.reward, "l": episode.length} for episode in self._recent]

    def dump_logs(self: Any) -> None:
        """Write the metrics now."""
        if self._run is not None:
            self._run.record()
        self.logger.dump(self.num_timesteps)


def refuse_vec_normalize(model: Any, what: str) -> None:
    """`what`, such as "An ONNX graph", would give the policy raw observations, and it has learnt from others."""
    wrapper = vec_normalize_in(getattr(model, "_env", None))
    if wrapper is not None and wrapper.norm_obs:
        raise ConfigError(
            f"{what} would lack the statistics of the VecNormalize that the model trains under, so the policy would "
            "act badly. Leave that wrapper out, and make the model with normalize=True."
        )
