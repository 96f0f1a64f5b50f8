"""What a run counts and times, and the metrics that come of that."""

import collections
import numbers
import time
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from rollick.experience.rollout import Episode
from rollick.sampling.asynchronous import AsyncCollector


class RunCounts:
    """The counters of one call of `learn`. They are part of a checkpoint.

    Attributes:
        rounds, episodes: How many are finished.
        logged: The count of rounds or episodes, whichever `log_interval` goes by, when metrics were last written.
        returns: In a game, the latest returns of each agent, whoever played it.
    """

    def __init__(self, window: int) -> None:
        self.rounds = 0
        self.episodes = 0
        self.logged = 0
        self.returns: dict[Hashable, collections.deque[float]] = collections.defaultdict(
            lambda: collections.deque(maxlen=window)
        )

    def metrics(self) -> dict[str, float]:
        """The counts, and each agent's mean return."""
        metrics: dict[str, float] = {"time/iterations": self.rounds, "time/episodes": self.episodes}
        for agent, returns in self.returns.items():
            metrics[f"rollout/ep_rew_mean/{agent}"] = _mean(returns)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """The counters, and the agents' latest returns."""
        returns = {agent: list(latest) for agent, latest in self.returns.items()}
        return {"rounds": self.rounds, "episodes": self.episodes, "logged": self.logged, "returns": returns}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        self.rounds = int(state["rounds"])
        self.episodes = int(state["episodes"])
        self.logged = int(state["logged"])
        for agent, returns in state["returns"].items():
            self.returns[agent].extend(returns)


class RunClock:
    """Where a run's time goes.

    Args:
        worker_seconds: The list in which a sampler adds up its workers' seconds: in acting, and in all.

    Attributes:
        collecting, learning: The loop adds the seconds of those two phases here.
    """

    def __init__(self, worker_seconds: list[float]) -> None:
        self.collecting = 0.0
        self.learning = 0.0
        self._worker_seconds = worker_seconds
        self.start(0)

    def start(self, num_timesteps: int) -> None:
        """Time from now on, when the model has taken so many steps."""
        self._started = time.perf_counter()
        self._first_step = num_timesteps
        self._worker_seconds[:] = [0.0, 0.0]

    def metrics(self, num_timesteps: int) -> dict[str, float]:
        """The speed, and the shares of environments, acting and learning in the time."""
        elapsed = time.perf_counter() - self._started
        steps_per_second = int((num_timesteps - self._first_step) / max(elapsed, 1e-9))
        metrics = {"time/fps": steps_per_second, "time/time_elapsed": elapsed}
        acting, working = self._worker_seconds
        if working and self.collecting:
            collecting_share = self.collecting / (self.collecting + self.learning)
            metrics["time/share_environments"] = collecting_share * (1 - acting / working)
            metrics["time/share_acting"] = collecting_share * acting / working
            metrics["time/share_learning"] = 1 - collecting_share
        return metrics


def collector_metrics(collector: AsyncCollector) -> dict[str, float]:
    """How much of an asynchronous run's experience was too old, and how full its central batches were."""
    if not collector.taken:
        return {}
    metrics = {"rollout/dropped_share": collector.dropped / collector.taken}
    if collector.server is not None:
        metrics["rollout/workers_per_batch"] = collector.server.requests / collector.server.batches
    return metrics


def episode_metrics(episodes: Collection[Episode]) -> dict[str, float]:
    """The mean return and length of some episodes, and the rate of success among those that report one."""
    metrics = {}
    if episodes:
        metrics["rollout/ep_rew_mean"] = _mean([episode.reward for episode in episodes])
        metrics["rollout/ep_len_mean"] = _mean([episode.length for episode in episodes])
    outcomes = [episode.success for episode in episodes if episode.success is not None]
    if outcomes:
        metrics["rollout/success_rate"] = _mean(outcomes)
    return metrics


def info_metrics(episodes: Collection[Episode], keys: Iterable[str]) -> dict[str, float]:
    """For each key of `info` that holds one number, its mean over the episodes' last steps."""
    metrics = {}
    for key in keys:
        values = [episode.info[key] for episode in episodes if key in episode.info]
        if values and isinstance(values[0], numbers.Real | np.bool_):
            metrics[f"rollout/info/{key}"] = _mean([float(value) for value in values])
    return metrics


def _mean(values: Collection[float]) -> float:
    return sum(values) / len(values)
