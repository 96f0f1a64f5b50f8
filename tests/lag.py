"""A witness of asynchronous runs."""

import collections

from rollick import Callback


class Auditor(Callback):
    """Notes the lag of every row that is about to be trained on, and how often each is drawn."""

    def __init__(self):
        self.lags = set()
        self.draws = collections.Counter()  # by stream and position
        self.most_waiting = 0  # environments whose rows waited to be drawn

    def on_rollout_end(self, rollout):
        self.most_waiting = max(self.most_waiting, self.model.parts.run.collector.waiting_envs)
        for stream, trajectory in enumerate(rollout):
            self.lags.update((self.model.policy.version - trajectory["policy_version"]).tolist())
            self.draws.update((stream, trajectory.start + row) for row in range(len(trajectory)))
