"""Which algorithms take which action spaces."""

from gymnasium import spaces

from rollick.errors import ConfigError
from rollick.spaces.spec import Spec


def has_only_floats(spec: Spec) -> bool:
    """Whether an action consists of floats alone."""
    return not spec.action.n_options and all(leaf.dtype.kind == "f" for leaf in spec.action.tree.leaves)


def unfit_actions(algorithm: str, needed: str, spec: Spec) -> ConfigError:
    """The error for an action space that lacks what an algorithm has `needed`. It lists the algorithms that fit."""
    fitting = ["PPO", "A2C", "TRPO", "ARS"]
    if isinstance(spec.action_space, spaces.Discrete):
        fitting += ["DQN", "Rainbow", "QRDQN", "PQN"]
    elif has_only_floats(spec) and spec.action.has_finite_limits:
        fitting += ["SAC", "TQC", "CrossQ", "TD3", "DDPG"]
    return ConfigError(f"{algorithm} needs {needed}, but this one is {spec.action_space}. Use {', '.join(fitting)}.")
