"""The one loop of every algorithm: collect a rollout, hand it to the learner, report."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rollick.experience.rollout import Episode, Rollout
from rollick.sampling.sampler import Sampler
from rollick.training.callbacks import Callback, Stepwise, listeners

if TYPE_CHECKING:
    from rollick.training.agent import Agent

_EVENTS = ("training_start", "rollout_start", "step", "episode_end", "rollout_end", "update", "training_end")


class Run:
    """One call of `learn`.

    Attributes:
        total: The `num_timesteps` at which it ends.
        stopping: Set from any thread, it ends the run after the present update.
    """

    def __init__(
        self, model: "Agent", sampler: Sampler, total: int, callbacks: list[Callback], log_interval: int | None
    ) -> None:
        self.model, self.sampler, self.total, self.callbacks = model, sampler, total, callbacks
        self.stopping = False
        self._log_interval = log_interval
        self._heard = {event: listeners(callbacks, f"on_{event}") for event in _EVENTS}
        self._rounds = self._episodes = self._logged = 0
        self._collecting = self._learning = 0.0
        self._begin_timing()

    def start(self) -> None:
        model = self.model
        for callback in self.callbacks:
            callback.model = model
        self.sampler._expected_steps = self.total - model.num_timesteps
        self._begin_timing()
        self._emit(self._heard["training_start"])
        self._actors = [model.policy.as_actor()]

    @property
    def is_over(self) -> bool:
        return self.model.num_timesteps >= self.total or self.stopping

    def go(self) -> None:
        while not self.is_over:
            for _ in self.round():
                pass

    def finish(self) -> None:
        model = self.model
        self.record()
        if self._logged < model._log_count(self._rounds, self._episodes):
            model.logger.dump(model.num_timesteps)
        self._emit(self._heard["training_end"])

    def round(self) -> Stepwise[None]:
        """Collect one rollout and learn from it."""
        model, heard, actors = self.model, self._heard, self._actors
        if heard["rollout_start"] and not self._emit(heard["rollout_start"]):
            return
        started, before = time.perf_counter(), model.num_timesteps
        finished = True

        def each_step(rollout: Rollout) -> bool:
            nonlocal finished
            model.num_timesteps = before + rollout.steps
            finished = self._emit(heard["step"], rollout)
            return finished

        # A rollout that a callback has seen may still be held, so its memory isn't used again.
        shown = bool(heard["step"] or heard["rollout_end"])
        rollout = self.sampler._collect(actors, model._bound(), shown, each_step if heard["step"] else None)
        model.num_timesteps = before + rollout.steps
        model._progress = max(0.0, 1 - model.num_timesteps / self.total)
        self._collecting += time.perf_counter() - started
        for episode in rollout.episodes:
            self._note(episode)
        if not finished:
            return
        if heard["rollout_end"]:
            self._emit(heard["rollout_end"], rollout)

        started = time.perf_counter()
        update = yield from model._learn_from(rollout, edited=shown)
        self._learning += time.perf_counter() - started
        self._rounds += 1
        model.logger.name_to_value.update(update.metrics)
        if heard["update"]:
            self._emit(heard["update"], update)
        count = model._log_count(self._rounds, self._episodes)
        if self._log_interval and count // self._log_interval > self._logged // self._log_interval:
            self._logged = count
            if model.logger.outputs:
                self.record()
                model.logger.dump(model.num_timesteps)

    def _note(self, episode: Episode) -> None:
        self._episodes += 1
        self.model._recent.append(episode)
        if self._heard["episode_end"]:
            self._emit(self._heard["episode_end"], episode)

    def _emit(self, methods: list[Callable[..., Any]], *payload: Any) -> bool:
        """Call the listeners of an event. False if the run is to stop."""
        for method in methods:
            answer = method(*payload)
            if isinstance(answer, bool | np.bool_) and not answer:
                self.stopping = True
        if methods:
            self.model.policy.sync()  # they may have changed weights
        return not self.stopping

    def _begin_timing(self) -> None:
        self._started, self._first_step = time.perf_counter(), self.model.num_timesteps
        self.sampler._timing[:] = 0.0, 0.0

    def record(self) -> None:
        """Bring the logger's metrics of episodes and time up to date."""
        model, record = self.model, self.model.logger.record
        if recent := model._recent:
            record("rollout/ep_rew_mean", sum(episode.reward for episode in recent) / len(recent))
            record("rollout/ep_len_mean", sum(episode.length for episode in recent) / len(recent))
        if outcomes := [episode.success for episode in recent if episode.success is not None]:
            record("rollout/success_rate", sum(outcomes) / len(outcomes))
        elapsed = time.perf_counter() - self._started
        record("time/fps", int((model.num_timesteps - self._first_step) / max(elapsed, 1e-9)))
        record("time/time_elapsed", elapsed)
        record("time/total_timesteps", model.num_timesteps)
        record("time/iterations", self._rounds)
        record("time/episodes", self._episodes)
        acting, working = self.sampler._timing
        if working:
            collecting = self._collecting / (self._collecting + self._learning)
            record("time/share_environments", collecting * (1 - acting / working))
            record("time/share_acting", collecting * acting / working)
            record("time/share_learning", 1 - collecting)
