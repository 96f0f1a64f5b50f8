"""Importing this registers Gymnasium-Robotics' environments, and mends them for MuJoCo 4.2: "fetch:FetchReach-v4"."""

import gymnasium
import gymnasium_robotics
import mujoco

# Gymnasium-Robotics 1.4 compares these constants with NumPy's integers, which MuJoCo 4.2 takes for unequal.
mujoco.mjtJoint.__eq__ = lambda kind, other: int(kind) == int(other)
gymnasium.register_envs(gymnasium_robotics)
