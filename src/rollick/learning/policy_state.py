"""The state of a policy, as the parts that saved agents and checkpoints hold."""

from collections.abc import Collection, Mapping, Sequence

from rollick.kernels.acting import EPSILON
from rollick.networks.policy import Policy
from rollick.spaces.tree import Array


class Weights:
    """A policy's parameters and buffers, the observation statistics among them."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def state_dict(self) -> dict[str, Array]:
        return self._policy.copy_of_weights()

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self._policy.restore_weights(state)


class ExplorationRates:
    """A policy's chance of a random action: in collection, and in `predict`."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def state_dict(self) -> list[float]:
        return [float(self._policy.action_head.acting_state[EPSILON]), float(self._policy.runner.epsilon)]

    def load_state_dict(self, state: Sequence[float]) -> None:
        in_collection, in_predict = state
        self._policy.action_head.acting_state[EPSILON] = in_collection
        self._policy.runner.epsilon = in_predict


class FrozenParameters:
    """The names of a policy's parameters that aren't trained."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def state_dict(self) -> list[str]:
        return [name for name, parameter in self._policy.named_parameters() if not parameter.requires_grad]

    def load_state_dict(self, state: Collection[str]) -> None:
        for name, parameter in self._policy.named_parameters():
            parameter.requires_grad_(name not in state)
        self._policy.take_in_edits()
