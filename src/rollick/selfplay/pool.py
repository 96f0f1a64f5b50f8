"""Past versions of a policy, for it to play against."""

import copy
from collections.abc import Mapping
from typing import Any

from rollick.kernels.acting import EPSILON
from rollick.networks.policy import Policy
from rollick.seeding import Purpose, derive


def frozen(policy: Policy) -> Policy:
    """A copy of a policy that is never trained."""
    return copy.deepcopy(policy).requires_grad_(False).eval()


class Pool:
    """A fixed number of past versions of a policy.

    Every place starts with the first version. New versions fill the places in turn, and then take one at random, so
    that some old versions stay for long.

    Attributes:
        members: The past versions. The objects stay the same, and a new version is copied into one.
    """

    def __init__(self, policy: Policy, size: int) -> None:
        self.members = [frozen(policy) for _ in range(size)]
        self._policy = policy
        self._steps = 0  # since the last version was added
        self._added = 0

    def advance(self, steps: int, every: int, seed: int) -> None:
        """Count environment steps, and add the policy's present version once there are `every` of them."""
        self._steps += steps
        if self._steps < every:
            return
        self._steps %= every
        self._added += 1
        place = self._added
        if place >= len(self.members):
            place = derive(seed, Purpose.POOL, self._added) % len(self.members)
        _load_version(self.members[place], _version_of(self._policy))

    def state_dict(self) -> dict[str, Any]:
        """The members' weights, and the counters."""
        return {"members": list(map(_version_of, self.members)), "steps": self._steps, "added": self._added}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        for member, version in zip(self.members, state["members"], strict=True):
            _load_version(member, version)
        self._steps = int(state["steps"])
        self._added = int(state["added"])


def _version_of(policy: Policy) -> dict[str, Any]:
    epsilon = float(policy.action_head.acting_state[EPSILON])
    return {"weights": policy.copy_of_weights(), "version": policy.version, "epsilon": epsilon}


def _load_version(policy: Policy, version: Mapping[str, Any]) -> None:
    policy.restore_weights(version["weights"])
    policy.version = version["version"]
    policy.action_head.acting_state[EPSILON] = version["epsilon"]
