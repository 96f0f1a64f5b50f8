"""The version, and the module that defines each public name.

Names are looked up here when they are first used. So a worker process that needs no torch imports none, and a saved
agent's algorithm is found by its name.
"""

import gc
import importlib
from typing import Any

VERSION = "0.1.0"

ALGORITHMS = ("PPO", "A2C", "TRPO", "ARS", "DQN", "Rainbow", "QRDQN", "PQN", "SAC", "TQC", "CrossQ", "TD3", "DDPG")
HOMES = {name: f"algorithms.{name.lower()}" for name in ALGORITHMS} | {
    "ActorCritic": "networks.actor_critic",
    "Algorithm": "algorithms.algorithm",
    "Callback": "training.callbacks",
    "CheckpointError": "errors",
    "ConfigError": "errors",
    "Dataset": "experience.dataset",
    "EnvError": "errors",
    "Episode": "experience.rollout",
    "Episodes": "sampling.bounds",
    "Evaluator": "evaluation.keep_best",
    "Inspection": "training.inspection",
    "KeepBest": "evaluation.keep_best",
    "LinearSchedule": "learning.schedules",
    "Logger": "logging.logger",
    "Matcher": "evaluation.matches",
    "NormalActionNoise": "networks.action_noise",
    "OffPolicyAlgorithm": "algorithms.off_policy",
    "OnPolicyAlgorithm": "algorithms.on_policy",
    "OrnsteinUhlenbeckActionNoise": "networks.action_noise",
    "Piece": "experience.pieces",
    "ReplayBatch": "learning.batches",
    "ReplayBuffer": "experience.replay",
    "HerReplayBuffer": "learning.hindsight_settings",
    "GoalSelectionStrategy": "learning.hindsight_settings",
    "Reset": "sampling.bounds",
    "RollickError": "errors",
    "Rollout": "experience.rollout",
    "RolloutBatch": "learning.batches",
    "Sampler": "sampling.sampler",
    "Steps": "sampling.bounds",
    "StopOnReward": "training.stopping",
    "StopOnTime": "training.stopping",
    "Target": "networks.targets",
    "Trajectory": "experience.rollout",
    "Update": "learning.updates",
    "View": "experience.views",
    "check": "sampling.check",
    "compare": "experiments.comparison.api",
    "compile_env": "envs.compiled.wrapper",
    "evaluate": "evaluation.episodes",
    "evaluate_policy": "compat.evaluation",
    "gae": "experience.returns",
    "load": "algorithms.algorithm",
    "make_vec_env": "compat.making",
    "match": "evaluation.matches",
    "piece_advantages": "experience.pieces",
    "plot": "experiments.plotting",
    "record": "experiments.recording",
    "setting": "algorithms.own_settings",
    "tune": "experiments.tuning.api",
}


def lookup(name: str) -> Any:
    """The class or function with this public name, whose module is imported if need be."""
    was_collecting = gc.isenabled()
    gc.disable()  # importing torch makes no garbage, and looking for some takes a quarter of its time
    try:
        return getattr(importlib.import_module(f"rollick.{HOMES[name]}"), name)
    finally:
        if was_collecting:
            gc.enable()
