"""The settings that every algorithm has."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.views import View, named_views
from rollick.sampling.backends.ray import check_options
from rollick.sampling.sampler import ACTION_LOG_LIMIT, check_backend, check_inference, check_placement
from rollick.settings import Settings, setting

rate = checks.scheduled(checks.real())
"""The check of a number from zero up that may have a schedule."""


def _normalize(name: str, value: Any) -> bool | str:
    if isinstance(value, Mapping) and set(value) <= {"norm_obs", "norm_reward"}:  # VecNormalize's names
        obs, reward = (checks.flag(key, value.get(key, True)) for key in ("norm_obs", "norm_reward"))
        return obs if obs == reward else "obs" if obs else "reward"
    if not (isinstance(value, bool) or (isinstance(value, str) and value in ("obs", "reward"))):
        raise checks.refuse(name, value, "True, False, 'obs' or 'reward'")
    return value


def _device(name: str, value: Any) -> str:
    try:
        return "auto" if value == "auto" else str(torch.device(value))
    except (RuntimeError, TypeError):
        raise checks.refuse(name, value, "'auto', 'cpu', or another torch device such as 'cuda:0'") from None


def _verbose(name: str, value: Any) -> int:
    return int(value) if isinstance(value, bool) else checks.whole(0)(name, value)


_count = checks.optional(checks.whole())


@dataclasses.dataclass(kw_only=True)
class ModelSettings(Settings):
    refused: ClassVar[Mapping[str, str]] = {
        "_init_setup_model": "leave out env to put off making the networks",
        "monitor_wrapper": "episode statistics are always kept",
    }
    machinery: ClassVar[tuple[str, ...]] = (
        "backend",
        "n_workers",
        "inference",
        "timeout",
        "max_restarts",
        "ray_options",
    )
    placement: ClassVar[tuple[str, ...]] = (*machinery, "device", "verbose", "tensorboard_log", "action_log_limit")
    """The settings that say where and how loudly a run takes place, and not what it is."""

    learning_rate: Any = setting(3e-4, rate, "A number, or a function of the training that remains.", live=True)
    gamma: float = setting(0.99, checks.share, "The discount.", live=True)
    policy_kwargs: dict[str, Any] = setting({}, checks.mapping, "The networks' settings, such as net_arch.")
    seed: int | None = setting(None, checks.optional(checks.whole(0)), "Decides the whole run. None draws one.")
    n_envs: int | None = setting(None, _count, "How many environments to make from an id or a factory.")
    normalize: bool | str = setting(False, _normalize, "Normalise 'obs', 'reward', or with True both.")
    views: dict[str, View] = setting({}, named_views, "Views that the policy sees beside the observation.")
    frame_stack: int | None = setting(None, _count, "See this many last observations. By default 1, for Atari 4.")
    fallback_action: Any = setting(None, checks.anything, "The action that is legal where a mask leaves none.")
    engine: str = setting("auto", checks.one_of("auto", "fused", "torch"), "What computes the networks.")
    device: str = setting("auto", _device, "Where the networks are. 'auto' keeps dense ones on the CPU.")
    backend: str = setting("auto", check_backend, "Where the environments run.")
    n_workers: int | None = setting(None, _count, "How many workers share the environments.")
    inference: str = setting("auto", check_inference, "Act in each worker ('local'), or here for all ('central').")
    timeout: float | None = setting(
        None, checks.optional(checks.positive), "Seconds that one environment call may take."
    )
    max_restarts: int | None = setting(None, checks.optional(checks.whole(0)), "Dead or hung workers to replace.")
    action_log_limit: int = setting(ACTION_LOG_LIMIT, checks.whole(0), "The longest episode that a resume repeats.")
    ray_options: dict[str, Any] = setting({}, check_options, "The cluster's address, and each worker's resources.")
    pool_size: int = setting(0, checks.whole(0), "In self-play, how many past versions are kept to play against.")
    pool_every: int = setting(20_000, checks.whole(), "Steps between new versions in that pool.", live=True)
    pool_share: float = setting(0.5, checks.share, "The share of games that are against a past version.")
    verbose: int = setting(0, _verbose, "From 1 up, print the choices made and the metrics.", live=True)
    tensorboard_log: str | None = setting(None, checks.optional(checks.path), "A folder for TensorBoard.", live=True)
    stats_window_size: int = setting(100, checks.whole(), "How many episodes the logged means cover.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_placement(self.backend, {"timeout": self.timeout, "max_restarts": self.max_restarts}, self.ray_options)
        if not self.pool_size:
            self.require_defaults(["pool_every", "pool_share"], "pool_size above 0")

    def for_sampler(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self.machinery, "fallback_action", "action_log_limit")}

    def normalizes(self, what: str) -> bool:
        return self.normalize is True or self.normalize == what

    def policy_views(self) -> dict[str, View]:
        """`views`, with `frame_stack` spelt out."""
        if (self.frame_stack or 1) == 1:
            return self.views
        if "frames" in self.views:
            raise ConfigError("frame_stack makes a view named 'frames', and views has one too. Rename it.")
        return {"frames": View("obs", f"{1 - (self.frame_stack or 1)}:0")} | self.views
