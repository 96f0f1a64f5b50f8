"""Rollick collects experience and trains reinforcement-learning agents.

Names load on first use, so that a worker process that needs no torch imports none.
"""

import gc
import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_ALGORITHMS = ("PPO", "A2C", "TRPO", "DQN", "Rainbow", "SAC", "TD3", "DDPG")
_HOMES = {name: f"algorithms.{name.lower()}" for name in _ALGORITHMS} | {
    "ActorCritic": "networks.actor_critic",
    "Algorithm": "algorithms.algorithm",
    "Callback": "training.callbacks",
    "CheckpointError": "errors",
    "ConfigError": "errors",
    "EnvError": "errors",
    "Episode": "experience.rollout",
    "Episodes": "sampling.bounds",
    "Evaluator": "training.keep_best",
    "KeepBest": "training.keep_best",
    "LinearSchedule": "training.schedules",
    "Logger": "training.logger",
    "Matcher": "training.matches",
    "NormalActionNoise": "networks.action_noise",
    "OffPolicyAlgorithm": "algorithms.off_policy",
    "OnPolicyAlgorithm": "algorithms.on_policy",
    "OrnsteinUhlenbeckActionNoise": "networks.action_noise",
    "Piece": "experience.pieces",
    "ReplayBatch": "algorithms.batches",
    "ReplayBuffer": "experience.replay",
    "Reset": "sampling.bounds",
    "RollickError": "errors",
    "Rollout": "experience.rollout",
    "RolloutBatch": "algorithms.batches",
    "Sampler": "sampling.sampler",
    "Steps": "sampling.bounds",
    "StopOnReward": "training.stopping",
    "StopOnTime": "training.stopping",
    "Target": "networks.targets",
    "Trajectory": "experience.rollout",
    "Update": "training.callbacks",
    "View": "experience.views",
    "check": "sampling.check",
    "evaluate": "training.evaluation",
    "evaluate_policy": "training.sb3_evaluation",
    "gae": "experience.returns",
    "load": "training.saving",
    "make_vec_env": "sb3.making",
    "match": "training.matches",
    "piece_advantages": "experience.pieces",
    "setting": "algorithms.own_settings",
}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from rollick.algorithms.a2c import A2C as A2C
    from rollick.algorithms.algorithm import Algorithm as Algorithm
    from rollick.algorithms.batches import ReplayBatch as ReplayBatch
    from rollick.algorithms.batches import RolloutBatch as RolloutBatch
    from rollick.algorithms.ddpg import DDPG as DDPG
    from rollick.algorithms.dqn import DQN as DQN
    from rollick.algorithms.off_policy import OffPolicyAlgorithm as OffPolicyAlgorithm
    from rollick.algorithms.on_policy import OnPolicyAlgorithm as OnPolicyAlgorithm
    from rollick.algorithms.own_settings import setting as setting
    from rollick.algorithms.ppo import PPO as PPO
    from rollick.algorithms.rainbow import Rainbow as Rainbow
    from rollick.algorithms.sac import SAC as SAC
    from rollick.algorithms.td3 import TD3 as TD3
    from rollick.algorithms.trpo import TRPO as TRPO
    from rollick.errors import CheckpointError as CheckpointError
    from rollick.errors import ConfigError as ConfigError
    from rollick.errors import EnvError as EnvError
    from rollick.errors import RollickError as RollickError
    from rollick.experience.pieces import Piece as Piece
    from rollick.experience.pieces import piece_advantages as piece_advantages
    from rollick.experience.replay import ReplayBuffer as ReplayBuffer
    from rollick.experience.returns import gae as gae
    from rollick.experience.rollout import Episode as Episode
    from rollick.experience.rollout import Rollout as Rollout
    from rollick.experience.rollout import Trajectory as Trajectory
    from rollick.experience.views import View as View
    from rollick.networks.action_noise import NormalActionNoise as NormalActionNoise
    from rollick.networks.action_noise import OrnsteinUhlenbeckActionNoise as OrnsteinUhlenbeckActionNoise
    from rollick.networks.actor_critic import ActorCritic as ActorCritic
    from rollick.networks.targets import Target as Target
    from rollick.sampling.bounds import Episodes as Episodes
    from rollick.sampling.bounds import Reset as Reset
    from rollick.sampling.bounds import Steps as Steps
    from rollick.sampling.check import check as check
    from rollick.sampling.sampler import Sampler as Sampler
    from rollick.sb3.making import make_vec_env as make_vec_env
    from rollick.training.callbacks import Callback as Callback
    from rollick.training.callbacks import Update as Update
    from rollick.training.evaluation import evaluate as evaluate
    from rollick.training.keep_best import Evaluator as Evaluator
    from rollick.training.keep_best import KeepBest as KeepBest
    from rollick.training.logger import Logger as Logger
    from rollick.training.matches import Matcher as Matcher
    from rollick.training.matches import match as match
    from rollick.training.saving import load as load
    from rollick.training.sb3_evaluation import evaluate_policy as evaluate_policy
    from rollick.training.schedules import LinearSchedule as LinearSchedule
    from rollick.training.stopping import StopOnReward as StopOnReward
    from rollick.training.stopping import StopOnTime as StopOnTime
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'rollick' has no attribute {name!r}")
        collects = gc.isenabled()
        gc.disable()  # importing torch makes no garbage, and looking for some takes a quarter of its time
        try:
            globals()[name] = value = getattr(importlib.import_module(f"rollick.{_HOMES[name]}"), name)
        finally:
            if collects:
                gc.enable()
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
