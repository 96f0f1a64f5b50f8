"""A witness of asynchronous runs."""

import collections

from rollick import Callback


class Auditor(Callback):
    """Notes the lag of every row that is about to be trained on, and how often each is drawn."""

    def __init__(self):
        self.lags, self.draws, self.most_waiting = set(), collections.Counter(), 0

    def on_rollout_end(self, rollout):
        self.most_waiting = max(self.most_waiting, len(self.model.parts.run.collector._fresh))
        for index, trajectory in enumerate(rollout):
            self.lags.update((self.model.policy.version - trajectory["policy_version"]).tolist())
            self.draws.update((index, trajectory.start + row) for row in range(len(trajectory)))
