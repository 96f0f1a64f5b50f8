"""Past versions of a policy, for it to play against."""

import copy
from collections.abc import Mapping
from typing import Any

from rollick.kernels.acting import EPSILON
from rollick.networks.policy import Policy
from rollick.seeding import Purpose, derive


def frozen(policy: Policy) -> Policy:
    return copy.deepcopy(policy).requires_grad_(False).eval()


class Pool:
    """All places start with the first version. A new one takes the next of those, and later a place at random, so that
    some old versions stay for long."""

    def __init__(self, policy: Policy, size: int) -> None:
        self._policy = policy
        self.members = [frozen(policy) for _ in range(size)]
        self._steps = self._added = 0

    def advance(self, steps: int, every: int, seed: int) -> None:
        self._steps += steps
        if self._steps >= every:
            self._steps %= every
            self._added += 1
            place = self._added if self._added < len(self.members) else derive(seed, Purpose.POOL, self._added)
            _assign(self.members[place % len(self.members)], _kept(self._policy))

    def state(self) -> dict[str, Any]:
        return {"members": list(map(_kept, self.members)), "steps": self._steps, "added": self._added}

    def restore(self, state: Mapping[str, Any]) -> None:
        for member, kept in zip(self.members, state["members"], strict=True):
            _assign(member, kept)
        self._steps, self._added = int(state["steps"]), int(state["added"])


def _kept(policy: Policy) -> dict[str, Any]:
    return {
        "weights": policy.copy_of_weights(),
        "version": policy.version,
        "epsilon": float(policy.action_head.acting_state[EPSILON]),
    }


def _assign(policy: Policy, kept: Mapping[str, Any]) -> None:
    policy.restore_weights(kept["weights"])
    policy.version, policy.action_head.acting_state[EPSILON] = kept["version"], kept["epsilon"]
