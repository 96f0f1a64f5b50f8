"""The settings that several algorithms share. An algorithm's own are in its file."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import torch

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.views import View, named_views
from rollick.learning.hindsight_settings import HerReplayBuffer, check_buffer_class, check_buffer_kwargs
from rollick.learning.schedules import Schedule
from rollick.sampling.arguments import (
    ACTION_LOG_LIMIT,
    check_backend,
    check_compile_env,
    check_inference,
    check_placement,
)
from rollick.sampling.backends.ray import check_options
from rollick.sampling.bounds import Bound, Steps, check_bound
from rollick.settings import Settings, setting

_rate = checks.scheduled(checks.real())
_count = checks.optional(checks.whole())
_WITHOUT_TIME_LIMITS = {"handle_timeout_termination": False}
_same_steps = functools.lru_cache(16)(Steps)  # the sampler knows a bound that it has just met by its identity


def _normalize(name: str, value: Any) -> bool | str:
    if isinstance(value, Mapping) and set(value) <= {"norm_obs", "norm_reward"}:  # VecNormalize's names
        obs = checks.flag("norm_obs", value.get("norm_obs", True))
        reward = checks.flag("norm_reward", value.get("norm_reward", True))
        if obs == reward:
            return obs
        return "obs" if obs else "reward"
    if isinstance(value, bool) or (isinstance(value, str) and value in ("obs", "reward")):
        return value
    raise checks.refuse(name, value, "True, False, 'obs' or 'reward'")


def _device(name: str, value: Any) -> str:
    if value == "auto":
        return "auto"
    try:
        return str(torch.device(value))
    except (RuntimeError, TypeError):
        raise checks.refuse(name, value, "'auto', 'cpu', or another torch device such as 'cuda:0'") from None


def _info_keys(name: str, value: Any) -> tuple[str, ...] | dict[str, Any]:
    if isinstance(value, Mapping):
        return checks.mapping(name, value)
    if not isinstance(value, list | tuple) or not all(isinstance(key, str) for key in value):
        raise checks.refuse(name, value, "a list of keys, or a dict from keys to defaults")
    return tuple(value)


def _verbose(name: str, value: Any) -> int:
    if isinstance(value, bool):
        return int(value)
    return checks.whole(0)(name, value)


def _frequency(name: str, value: Any) -> int | tuple[int, str]:
    if not isinstance(value, list | tuple):
        return checks.whole()(name, value)
    if len(value) != 2:
        raise checks.refuse(name, value, "a number of steps, or a pair such as (1, 'episode')")
    count = checks.whole()(f"{name}[0]", value[0])
    unit = checks.one_of("step", "episode")(f"{name}[1]", value[1])
    return count if unit == "step" else (count, unit)


@dataclasses.dataclass(kw_only=True)
class ModelSettings(Settings):
    """The settings of every algorithm."""

    refused: ClassVar[Mapping[str, str]] = {
        "_init_setup_model": "leave out env to put off making the networks",
        "monitor_wrapper": "episode statistics are always kept",
    }
    idle_values: ClassVar[Mapping[str, tuple[object, ...]]] = {"_init_setup_model": (True,), "monitor_wrapper": (True,)}
    harmless: ClassVar[frozenset[str]] = frozenset({"monitor_wrapper"})
    machinery: ClassVar[tuple[str, ...]] = (
        "backend",
        "n_workers",
        "inference",
        "timeout",
        "max_restarts",
        "ray_options",
        "compile_env",
    )
    """The settings that say where and how a sampler's workers run."""
    placement: ClassVar[tuple[str, ...]] = (
        *machinery,
        "device",
        "cuda_graphs",
        "verbose",
        "tensorboard_log",
        "action_log_limit",
    )
    """The settings that say where a run takes place and what it prints. They don't make it another run."""

    learning_rate: Schedule = setting(3e-4, _rate, "The optimiser's step size, or a schedule for it.", live=True)
    gamma: float = setting(0.99, checks.share, "The discount of future rewards.", live=True)
    policy_kwargs: dict[str, Any] = setting({}, checks.mapping, "The networks' settings, such as net_arch.")
    seed: int | None = setting(
        None, checks.optional(checks.whole(0)), "The seed of the whole run. With None, one is drawn."
    )
    n_envs: int | None = setting(None, _count, "How many environments to make from an id or a factory.")
    normalize: bool | str | Mapping[str, bool] = setting(
        False, _normalize, "What to normalise by running statistics: 'obs', 'reward', or True for both."
    )
    views: dict[str, View] = setting({}, named_views, "Views that the policy sees beside the observation.")
    frame_stack: int | None = setting(
        None, _count, "How many of the latest observations the policy sees. The default is 1, or 4 for Atari."
    )
    fallback_action: Any = setting(None, checks.anything, "The action to allow in a state whose mask allows none.")
    info_keys: Sequence[str] | Mapping[str, Any] = setting(
        (),
        _info_keys,
        "Keys of info to store in rollouts and episodes, and to log. A dict gives defaults for steps that lack one.",
    )
    engine: str = setting(
        "auto", checks.one_of("auto", "fused", "torch"), "What computes the networks: 'fused', 'torch' or 'auto'."
    )
    device: str | torch.device = setting(
        "auto", _device, "The torch device. 'auto' takes a GPU only for convolutions or for cuda_graphs."
    )
    cuda_graphs: bool = setting(
        False, checks.flag, "On a GPU, run acting and the gradient step as CUDA graphs. This is untested on a real GPU."
    )
    backend: str = setting(
        "auto", check_backend, "Where the environments run: 'inline', 'thread', 'process', 'ray' or 'auto'."
    )
    n_workers: int | None = setting(None, _count, "How many workers share the environments.")
    inference: str = setting(
        "auto", check_inference, "Where the policy acts: in each worker ('local'), or in this process ('central')."
    )
    timeout: float | None = setting(
        None, checks.optional(checks.positive), "The seconds that one call to an environment may take."
    )
    max_restarts: int | None = setting(
        None, checks.optional(checks.whole(0)), "How many times a dead or hung worker may be replaced."
    )
    compile_env: bool | Literal["auto"] = setting(
        False,
        check_compile_env,
        "Compile the environment's Python code. With 'auto', what can't be compiled warns and runs as Python.",
    )
    action_log_limit: int = setting(
        ACTION_LOG_LIMIT,
        checks.whole(0),
        "A resume restores an episode by repeating its actions, if it has at most this many.",
    )
    ray_options: dict[str, Any] = setting({}, check_options, "The Ray cluster's address, and each worker's resources.")
    pool_size: int = setting(0, checks.whole(0), "In self-play, how many past versions are kept to play against.")
    pool_every: int = setting(20_000, checks.whole(), "In self-play, the steps between new past versions.", live=True)
    pool_share: float = setting(0.5, checks.share, "In self-play, the share of games that are against a past version.")
    verbose: int = setting(0, _verbose, "With 1 or more, print the metrics and choices such as the engine.", live=True)
    tensorboard_log: str | os.PathLike[str] | None = setting(
        None, checks.optional(checks.path), "A folder for TensorBoard's files.", live=True
    )
    stats_window_size: int = setting(100, checks.whole(), "How many of the latest episodes the logged means cover.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_placement(self.backend, {"timeout": self.timeout, "max_restarts": self.max_restarts}, self.ray_options)
        if not self.pool_size:
            self.require_defaults(["pool_every", "pool_share"], "pool_size above 0")

    def for_sampler(self) -> dict[str, Any]:
        """The settings that are arguments of the model's `Sampler`."""
        return {
            name: getattr(self, name) for name in (*self.machinery, "fallback_action", "action_log_limit", "info_keys")
        }

    def normalizes(self, what: str) -> bool:
        """Whether "obs" or "reward" is to be normalised."""
        return self.normalize is True or self.normalize == what

    def policy_views(self) -> dict[str, View]:
        """The views that the policy's encoder reads: `views`, and the one that `frame_stack` stands for."""
        if self.frame_stack is None or self.frame_stack == 1:
            return self.views
        if "frames" in self.views:
            raise ConfigError("frame_stack makes a view named 'frames', and views has one too. Rename it.")
        return {"frames": View("obs", f"{1 - self.frame_stack}:0")} | self.views

    @classmethod
    def implied_by_memory(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that differ for a policy with an LSTM or GRU, when these settings are `given`."""
        return {}

    def check_for_policy(self, algorithm: str, has_memory: bool) -> None:
        """Refuse settings that don't go with a policy that has, or lacks, an LSTM or GRU."""
        return


@dataclasses.dataclass(kw_only=True)
class RolloutSettings(ModelSettings):
    """The settings of every algorithm that takes minibatches from each rollout and then drops it."""

    refused: ClassVar[Mapping[str, str]] = {
        **ModelSettings.refused,
        **dict.fromkeys(("rollout_buffer_class", "rollout_buffer_kwargs"), "workers write straight into the rollout"),
    }
    idle_values: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ModelSettings.idle_values,
        "rollout_buffer_class": (None,),
        "rollout_buffer_kwargs": (None, {}),
    }

    n_steps: int = setting(
        2048, checks.whole(), "The steps of each environment in a rollout. For PPO with memory, 128.", live=True
    )
    bound: Bound | None = setting(
        None,
        checks.optional(check_bound),
        "What ends a rollout in place of n_steps: a bound such as Episodes(4), or a hook.",
        live=True,
    )
    max_seq_len: int = setting(32, checks.whole(), "The most steps that an LSTM or GRU is unrolled for.", live=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bound is not None:
            self.require_defaults(["n_steps"], "bound=None")

    def check_for_policy(self, algorithm: str, has_memory: bool) -> None:
        if not has_memory:
            self.require_defaults(["max_seq_len"], "a policy with memory, such as 'MlpLstmPolicy'")

    def rollout_bound(self) -> Bound:
        """How far a rollout goes: `bound`, or else `n_steps`."""
        if self.bound is not None:
            return self.bound
        return _same_steps(self.n_steps)


@dataclasses.dataclass(kw_only=True)
class OnPolicySettings(RolloutSettings):
    """The settings of every algorithm that trains an actor network and a critic on each rollout."""

    gae_lambda: float = setting(0.95, checks.share, "The lambda of generalised advantage estimation (GAE).", live=True)
    normalize_advantage: bool = setting(True, checks.flag, "Standardise advantages in each minibatch.", live=True)
    use_sde: bool = setting(False, checks.flag, "Explore with state-dependent noise (gSDE).")
    sde_sample_freq: int = setting(
        -1, checks.period, "The steps between draws of gSDE's noise. With -1, it is drawn once for each rollout."
    )
    max_staleness: int = setting(
        0, checks.whole(0), "Above 0, workers collect while the model learns, with weights up to this many updates old."
    )
    max_reuse: int = setting(
        1, checks.whole(), "With max_staleness above 0: how many updates may use one worker's rollout."
    )
    inference_deadline: float = setting(
        0.002, checks.real(), "With max_staleness above 0: the seconds that a central batch waits to fill."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_placement(self.backend, {"max_staleness": self.max_staleness}, {})
        if self.max_staleness:
            self.require_defaults(["bound"], "max_staleness=0")
        else:
            self.require_defaults(["max_reuse", "inference_deadline"], "max_staleness above 0")
        if not self.use_sde:
            self.require_defaults(["sde_sample_freq"], "use_sde=True")

    def for_sampler(self) -> dict[str, Any]:
        arguments = super().for_sampler()
        if self.max_staleness and self.backend == "auto":
            arguments["backend"] = "process"
        return arguments


@dataclasses.dataclass(kw_only=True)
class PolicyGradientSettings(OnPolicySettings):
    """The settings that PPO and A2C share: the weights of their terms, and fine-tuning."""

    ent_coef: float = setting(0.0, checks.real(-math.inf), "The weight of the entropy bonus.", live=True)
    vf_coef: float = setting(0.5, checks.real(), "The weight of the value loss.", live=True)
    max_grad_norm: float = setting(0.5, checks.limit, "The gradient is clipped to this norm.", live=True)
    reference_kl_coef: Schedule = setting(
        0.0, _rate, "The weight of a penalty on the KL from the starting policy. It may be a schedule."
    )
    value_warmup_steps: int = setting(
        0, checks.whole(0), "Only the critic is trained until this many environment steps have passed."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.vf_coef:
            self.require_defaults(["value_warmup_steps"], "vf_coef above 0")

    def check_for_policy(self, algorithm: str, has_memory: bool) -> None:
        super().check_for_policy(algorithm, has_memory)
        if has_memory and self.reference_kl_coef and self.max_reuse > 1:
            raise ConfigError(
                "The reference of reference_kl_coef keeps only its latest recurrent state, so it can't go back to a "
                "piece that max_reuse draws again. With a policy that has memory, leave max_reuse out."
            )


@dataclasses.dataclass(kw_only=True)
class OffPolicySettings(ModelSettings):
    """The settings of every algorithm that learns from a replay buffer."""

    refused: ClassVar[Mapping[str, str]] = {
        **ModelSettings.refused,
        "optimize_memory_usage": "each observation is always stored once",
        **dict.fromkeys(("max_staleness", "max_reuse"), "asynchronous training is for PPO, A2C and TRPO"),
        "bound": "train_freq says how long a rollout is",
    }
    idle_values: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ModelSettings.idle_values,
        "optimize_memory_usage": (False,),
    }
    harmless: ClassVar[frozenset[str]] = ModelSettings.harmless | {"optimize_memory_usage"}

    buffer_size: int = setting(1_000_000, checks.whole(), "The rows that the replay buffer holds.")
    learning_starts: int = setting(
        100, checks.whole(0), "The steps of random actions before the first update.", live=True
    )
    batch_size: int = setting(256, checks.whole(), "The rows in a minibatch. For a policy with memory, 256.")
    tau: float = setting(0.005, checks.share, "How far a target network moves toward its online one.", live=True)
    train_freq: int | tuple[int, str] = setting(
        1, _frequency, "The steps of each environment in a rollout, or (n, 'episode')."
    )
    gradient_steps: int = setting(
        1,
        checks.whole(-1),
        "The gradient steps after each rollout. With -1, as many as it had environment steps.",
        live=True,
    )
    updates_per_step: float | None = setting(
        None,
        checks.optional(checks.real()),
        "The gradient steps for each environment step, in place of gradient_steps.",
        live=True,
    )
    n_steps: int = setting(1, checks.whole(), "The most rewards that a target sums up before it bootstraps.")
    prioritized_replay: bool = setting(False, checks.flag, "Draw rows more often if their last error was large.")
    prioritized_replay_alpha: float = setting(0.6, checks.real(), "A row's priority is its error to this power.")
    prioritized_replay_beta0: float = setting(
        0.4, checks.share, "The initial exponent of the importance weights. It rises to 1 over training."
    )
    max_seq_len: int = setting(
        16, checks.whole(), "With an LSTM or GRU: how many consecutive rows are drawn as one sequence."
    )
    burn_in: int = setting(
        8,
        checks.whole(0),
        "With an LSTM or GRU: how many steps before a drawn sequence warm up its state, without a loss.",
    )
    replay_buffer_class: type | str | None = setting(
        None, check_buffer_class, "For hindsight replay: HerReplayBuffer, from Rollick or from SB3."
    )
    replay_buffer_kwargs: dict[str, Any] | None = setting(
        None, check_buffer_kwargs, "For HerReplayBuffer: n_sampled_goal, goal_selection_strategy and copy_info_dict."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.updates_per_step is not None:
            self.require_defaults(["gradient_steps"], "updates_per_step=None")
        if not self.prioritized_replay:
            self.require_defaults(["prioritized_replay_alpha", "prioritized_replay_beta0"], "prioritized_replay=True")
        if self.hindsight() is None:
            self.require_defaults(["replay_buffer_kwargs"], "replay_buffer_class=HerReplayBuffer")

    def hindsight(self) -> HerReplayBuffer | None:
        """The options of hindsight replay, or None without that."""
        if self.replay_buffer_class is None:
            return None
        return HerReplayBuffer.parse(self.replay_buffer_kwargs or {}, "replay_buffer_kwargs")

    @classmethod
    def parse(cls, given: Mapping[str, Any], owner: str) -> Self:
        # SB3 takes optimize_memory_usage only with this, which makes it treat a time limit as a termination.
        if given.get("optimize_memory_usage") and given.get("replay_buffer_kwargs") == _WITHOUT_TIME_LIMITS:
            warnings.warn(f"{owner} bootstraps at time limits, whatever {_WITHOUT_TIME_LIMITS} says.", stacklevel=3)
            given = {**given, "replay_buffer_kwargs": None}
        return super().parse(given, owner)

    @classmethod
    def implied_by_memory(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"batch_size": 256}  # the rows of a chunk are much alike, and DQN's 32 would be two chunks

    def check_for_policy(self, algorithm: str, has_memory: bool) -> None:
        if not has_memory:
            self.require_defaults(["max_seq_len", "burn_in"], "a policy with memory, such as 'MlpLstmPolicy'")
        elif self.max_seq_len > self.batch_size:
            raise ConfigError(
                f"A chunk of max_seq_len={self.max_seq_len} rows doesn't fit in a minibatch of batch_size="
                f"{self.batch_size} rows. Make batch_size a multiple of max_seq_len."
            )
