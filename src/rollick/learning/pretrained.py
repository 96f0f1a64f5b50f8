"""What `pretrain` leaves behind for later training, besides the weights."""

from collections.abc import Mapping
from typing import Any

from rollick.experience.views import history_for
from rollick.learning.anchor import Anchor
from rollick.learning.replay_start import ReplayStart
from rollick.networks.policy import Policy


class Pretrained:
    """Whether a policy was cloned from a teacher, and what holds it close to that. It is a part of a saved agent.

    Attributes:
        is_cloned: Whether `pretrain` has been called.
        anchor: For as long as there is one, what keeps the policy close to the clone.
        replay_start: The logged rows in the replay buffer, until training begins. They aren't saved.
    """

    def __init__(self, policy: Policy) -> None:
        self.is_cloned = False
        self.anchor: Anchor | None = None
        self.replay_start = ReplayStart(history_for(policy.action_head.views.values()))
        self._policy = policy

    def first_epsilon(self, initial: float, final: float) -> float:
        """The first chance of a random action. A chance of 1 would throw a clone away, so that starts at the last."""
        return final if self.is_cloned and initial == 1 else initial

    def state_dict(self) -> dict[str, Any] | None:
        """The anchor's state, under "anchor". None for a policy that wasn't cloned."""
        if not self.is_cloned:
            return None
        return {"anchor": None if self.anchor is None else self.anchor.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Take back what `state_dict` gave."""
        self.is_cloned = state is not None
        self.anchor = None
        if state is not None and state["anchor"] is not None:
            self.anchor = Anchor.restored(self._policy, state["anchor"])
