"""Rollick collects experience and trains reinforcement-learning agents.

Names load on first use, so that a worker process that needs no torch imports none.
"""

from typing import TYPE_CHECKING, Any

from rollick import catalogue

__version__ = catalogue.VERSION
__all__ = sorted(catalogue.HOMES)

if TYPE_CHECKING:
    from rollick.algorithms.a2c import A2C as A2C
    from rollick.algorithms.algorithm import Algorithm as Algorithm
    from rollick.algorithms.algorithm import load as load
    from rollick.algorithms.ars import ARS as ARS
    from rollick.algorithms.crossq import CrossQ as CrossQ
    from rollick.algorithms.ddpg import DDPG as DDPG
    from rollick.algorithms.dqn import DQN as DQN
    from rollick.algorithms.off_policy import OffPolicyAlgorithm as OffPolicyAlgorithm
    from rollick.algorithms.on_policy import OnPolicyAlgorithm as OnPolicyAlgorithm
    from rollick.algorithms.own_settings import setting as setting
    from rollick.algorithms.ppo import PPO as PPO
    from rollick.algorithms.pqn import PQN as PQN
    from rollick.algorithms.qrdqn import QRDQN as QRDQN
    from rollick.algorithms.rainbow import Rainbow as Rainbow
    from rollick.algorithms.sac import SAC as SAC
    from rollick.algorithms.td3 import TD3 as TD3
    from rollick.algorithms.tqc import TQC as TQC
    from rollick.algorithms.trpo import TRPO as TRPO
    from rollick.compat.evaluation import evaluate_policy as evaluate_policy
    from rollick.compat.making import make_vec_env as make_vec_env
    from rollick.envs.compiled.wrapper import compile_env as compile_env
    from rollick.errors import CheckpointError as CheckpointError
    from rollick.errors import ConfigError as ConfigError
    from rollick.errors import EnvError as EnvError
    from rollick.errors import RollickError as RollickError
    from rollick.evaluation.episodes import evaluate as evaluate
    from rollick.evaluation.keep_best import Evaluator as Evaluator
    from rollick.evaluation.keep_best import KeepBest as KeepBest
    from rollick.evaluation.matches import Matcher as Matcher
    from rollick.evaluation.matches import match as match
    from rollick.experience.dataset import Dataset as Dataset
    from rollick.experience.pieces import Piece as Piece
    from rollick.experience.pieces import piece_advantages as piece_advantages
    from rollick.experience.replay import ReplayBuffer as ReplayBuffer
    from rollick.experience.returns import gae as gae
    from rollick.experience.rollout import Episode as Episode
    from rollick.experience.rollout import Rollout as Rollout
    from rollick.experience.rollout import Trajectory as Trajectory
    from rollick.experience.views import View as View
    from rollick.experiments.comparison.api import compare as compare
    from rollick.experiments.plotting import plot as plot
    from rollick.experiments.recording import record as record
    from rollick.experiments.tuning.api import tune as tune
    from rollick.learning.batches import ReplayBatch as ReplayBatch
    from rollick.learning.batches import RolloutBatch as RolloutBatch
    from rollick.learning.hindsight_settings import GoalSelectionStrategy as GoalSelectionStrategy
    from rollick.learning.hindsight_settings import HerReplayBuffer as HerReplayBuffer
    from rollick.learning.schedules import LinearSchedule as LinearSchedule
    from rollick.learning.updates import Update as Update
    from rollick.logging.logger import Logger as Logger
    from rollick.networks.action_noise import NormalActionNoise as NormalActionNoise
    from rollick.networks.action_noise import OrnsteinUhlenbeckActionNoise as OrnsteinUhlenbeckActionNoise
    from rollick.networks.actor_critic import ActorCritic as ActorCritic
    from rollick.networks.targets import Target as Target
    from rollick.sampling.bounds import Episodes as Episodes
    from rollick.sampling.bounds import Reset as Reset
    from rollick.sampling.bounds import Steps as Steps
    from rollick.sampling.check import check as check
    from rollick.sampling.sampler import Sampler as Sampler
    from rollick.training.callbacks import Callback as Callback
    from rollick.training.inspection import Inspection as Inspection
    from rollick.training.stopping import StopOnReward as StopOnReward
    from rollick.training.stopping import StopOnTime as StopOnTime
else:

    def __getattr__(name: str) -> Any:
        if name not in catalogue.HOMES:
            raise AttributeError(f"module 'rollick' has no attribute {name!r}")
        value = catalogue.lookup(name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
