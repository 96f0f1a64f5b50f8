"""The environments that a model trains on."""

import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from rollick.envs.outline import outline, outline_of_id
from rollick.envs.vectors import vec_normalize_in
from rollick.errors import ConfigError
from rollick.learning.settings import ModelSettings
from rollick.sampling.asking import Reading
from rollick.sampling.playing import info_keywords
from rollick.sampling.sampler import Sampler
from rollick.seeding import Purpose, derive


class ScriptsEnvs(ABC):
    """An object through which the script reaches a model's environments, and which may have made or changed them."""

    @abstractmethod
    def for_sampler(self, backend: str) -> list[Any]:
        """The factories or instances for a new sampler, whose argument `backend` is given."""

    @abstractmethod
    def before_learning(self, sampler: Sampler, model_has_seed: bool) -> None:
        """Pass on what the script has asked of the next reset."""


class Environments:
    """Owns a model's sampler, and makes a new one when that is closed or the environment changes.

    Attributes:
        env: The environment as the user gave it, or None.
        scripts_envs: What the script reaches `env` through, if it has asked for that. It may be `env` itself.
        sampler: The latest sampler. It is None after `close`, and an error may have closed it too.
        samplers_made: How many there have been. This decides the next one's seed.
        outline: The name, the arguments and the wrappers of `env`, for plots.
    """

    def __init__(self, settings: ModelSettings) -> None:
        self.env: Any = None
        self.scripts_envs: ScriptsEnvs | None = None
        self.sampler: Sampler | None = None
        self.samplers_made = 0
        self.outline: dict[str, Any] = {}
        self._settings = settings
        self._has_seed = settings.seed is not None

    def replace(self, env: Any, accept: Callable[[Sampler], None] | None = None, seed: int | None = None) -> Sampler:
        """Start a sampler for `env`, and close the last one. If `accept` raises for the new one, the last one stays."""
        if seed is None:
            seed = self._next_seed()
        arguments = self._settings.for_sampler()
        scripts_envs = self.scripts_envs if env is self.env else None
        if isinstance(env, ScriptsEnvs):
            scripts_envs = env
        source = env if scripts_envs is None else scripts_envs.for_sampler(arguments["backend"])
        sampler = Sampler(source, self._settings.n_envs, seed=seed, **arguments)
        try:
            if accept is not None:
                accept(sampler)
            _warn_of_info_keywords(sampler, arguments.get("info_keys") or ())
            self.outline = outline_of_id(env) if isinstance(env, str) else sampler.ask({0: Reading(outline)})[0]
        except BaseException as error:
            sampler.abort(error)
            raise
        previous = self.sampler
        self.sampler = sampler
        self.env = env
        self.scripts_envs = scripts_envs
        self.samplers_made += 1
        if previous is not None:
            previous.close()
        return sampler

    def open_sampler(self, seed: int | None = None) -> Sampler:
        """The sampler to learn with: the present one, unless that is closed or has another `seed` than one given."""
        if self.env is None:
            raise ConfigError("The model has no environment to learn from. Pass env=... to learn, or to load.")
        sampler = self.sampler
        if sampler is None or sampler.is_closed or seed not in (None, sampler.seed):
            self.close()  # first, since a simulator may take only one client
            sampler = self.replace(self.env, seed=seed)
        if self.scripts_envs is not None:
            self.scripts_envs.before_learning(sampler, self._has_seed)
        return sampler

    def close(self) -> None:
        """Stop the workers, and close the environments that they made."""
        sampler = self.sampler
        self.sampler = None
        if sampler is not None:
            sampler.close()

    def disown(self) -> None:
        """Forget the sampler without closing it. After a fork, its workers belong to the parent process."""
        if self.sampler is not None:
            self.sampler.disown()
            self.sampler = None

    def refuse_vec_normalize(self, what: str) -> None:
        """Refuse `what`, such as "An ONNX graph", if it would lack a wrapper that normalises the observations."""
        wrapper = vec_normalize_in(self.env)
        if wrapper is not None and wrapper.norm_obs:
            raise ConfigError(
                f"{what} would lack the statistics of the VecNormalize that the model trains under, so the policy "
                "would act badly. Leave that wrapper out, and make the model with normalize=True."
            )

    def _next_seed(self) -> int:
        """The first sampler has the model's seed. A later one must not play the first one's episodes again."""
        assert self._settings.seed is not None
        if not self.samplers_made:
            return self._settings.seed
        return derive(self._settings.seed, Purpose.SAMPLER, self.samplers_made)


def _warn_of_info_keywords(sampler: Sampler, info_keys: Any) -> None:
    """SB3 copies a Monitor's `info_keywords` into `ep_info_buffer`, and here only `info_keys` go there."""
    if "stable_baselines3" not in sys.modules:
        return
    missing = [key for key in sampler.ask({0: Reading(info_keywords)})[0] if key not in info_keys]
    if missing:
        warnings.warn(
            f"The Monitor's info_keywords {missing} reach its file and info['episode'], but not the model's episodes "
            f"or logs. For those, make the model with info_keys={dict.fromkeys(missing, 0.0)}.",
            stacklevel=2,
        )
