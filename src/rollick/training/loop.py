"""The one loop of every algorithm: collect a rollout, hand it to the learners, report."""

import collections
import time
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from rollick.errors import ConfigError
from rollick.experience.rollout import Ending, Rollout
from rollick.experience.views import history_for
from rollick.sampling.asynchronous import AsyncCollector
from rollick.sampling.bounds import Bound
from rollick.sampling.sampler import Sampler
from rollick.training.callbacks import Callback, Stepwise, listeners
from rollick.training.players import RunPlayers

if TYPE_CHECKING:
    from rollick.training.model import Model

_EVENTS = ("training_start", "rollout_start", "step", "episode_end", "rollout_end", "update", "training_end")
_MOST_IDLE_ROUNDS = 10


class Run:
    """One call of `learn`.

    Attributes:
        total: The `num_timesteps` at which it ends.
        stopping: Set from any thread, it ends the run after the present update.
        phase: "between" rounds, "collecting" or "learning".
        returns: In a game, the latest returns of each agent, whoever played it.
    """

    def __init__(
        self,
        players_of_run: RunPlayers,
        sampler: Sampler,
        steps: int,
        callbacks: list[Callback],
        log_interval: int | None,
    ) -> None:
        self.players_of_run, self.sampler, self.callbacks = players_of_run, sampler, callbacks
        self.model: Model = players_of_run.learners[0][0]
        self._totals = [(model, model.num_timesteps + steps) for model, _ in players_of_run.learners]
        self.total = self._totals[0][1]
        self.stopping = self.restored = False
        self.phase = "between"
        self.rounds = self.episodes = self.logged = 0
        self.returns: dict[Hashable, collections.deque[float]] = collections.defaultdict(
            lambda: collections.deque(maxlen=self.model._settings.stats_window_size)
        )
        self.feed: AsyncCollector | None = None
        self._log_interval = log_interval
        self._heard = {event: listeners(callbacks, f"on_{event}") for event in _EVENTS}
        self._collecting = self._learning = 0.0
        self._counted, self._idle, self._cut_short = 0, 0, False
        self._asynchronous = getattr(self.model._settings, "max_staleness", 0) > 0
        if self._asynchronous and self._heard["step"]:
            raise ConfigError("A callback has on_step, but with max_staleness the workers don't step together.")
        for callback in callbacks:
            callback.model = self.model
        # Games that other players began may lack the history that these read.
        kept = sampler.kept_history
        if any(history_for(actor.views.values()) > kept for actor in players_of_run.actors):
            sampler.reset()
        self._timing = sampler.prepare(players_of_run.actors, players_of_run.player_map, players_of_run.bound()).timing
        self._begin_timing()

    def start(self, checkpoints: bool = False) -> None:
        before = [model._progress for model, _ in self._totals]
        self._advance(0)
        for (model, _), progress in zip(self._totals, before, strict=True):
            if not (self.restored and model._progress == progress):  # or else a callback may have set it
                model._set_exploration()
        self._begin_timing()
        self._emit(self._heard["training_start"])
        if self._asynchronous:
            s = self.model._settings
            if not self.sampler.acts_centrally:
                s.require_defaults(["inference_deadline"], "central inference")
            self.feed = AsyncCollector(self.sampler, s.max_staleness, s.max_reuse, s.inference_deadline, checkpoints)

    @property
    def is_over(self) -> bool:
        return self.model.num_timesteps >= self.total or self.stopping

    def go(self) -> None:
        while not self.is_over:
            for _ in self.round():
                pass

    def close(self, after: BaseException | None = None) -> None:
        feed, self.feed = self.feed, None
        if feed is not None:
            feed.close(after)

    def finish(self) -> None:
        self.record()
        self.close()
        if self.logged < self.model._log_count(self.rounds, self.episodes):
            self._dump()
        self._emit(self._heard["training_end"])

    def round(self) -> Stepwise[None]:
        """Collect one rollout and learn from it."""
        heard = self._heard
        if heard["rollout_start"] and not self._emit(heard["rollout_start"]):
            return
        self.phase, started, bound = "collecting", time.perf_counter(), self.players_of_run.bound()
        # A rollout that a callback has seen may still be held, so its memory isn't used again.
        shown = bool(heard["step"] or heard["rollout_end"])
        rollout = self._collect(bound, shown)
        self._collecting += time.perf_counter() - started
        for ending in rollout.endings:
            self._note(ending)
        if self._cut_short:
            return
        self._idle = 0 if rollout.steps else self._idle + 1  # a batched environment's call may only reset its members
        if self._idle > _MOST_IDLE_ROUNDS:
            raise ConfigError("The hook that is the bound keeps stopping before any step, so training would never end.")
        if heard["rollout_end"]:
            self._emit(heard["rollout_end"], rollout)

        self.phase, started, updates = "learning", time.perf_counter(), []
        for model, player in self.players_of_run.learners:
            updates.append((yield from model._learn_from(rollout, shown or callable(bound), bound, player)))
            model.logger.name_to_value.update(updates[-1].metrics)
            if model._pool is not None:
                model._pool.advance(rollout.steps, model._settings.pool_every, model._settings.seed)
        self._learning += time.perf_counter() - started
        self.rounds += 1
        if heard["update"]:
            self._emit(heard["update"], updates[0])
        count = self.model._log_count(self.rounds, self.episodes)
        if self._log_interval and count // self._log_interval > self.logged // self._log_interval:
            self.logged = count
            if any(learner.logger.outputs for learner, _ in self._totals):
                self.record()
                self._dump()
        self.phase = "between"

    def _collect(self, bound: Bound, shown: bool) -> Rollout:
        self._counted = 0
        if self.feed is not None:
            rollout = self.feed.draw(self.model.policy.version, self.model._settings.n_steps)
        elif shown:
            watcher = self._each_step if self._heard["step"] else None
            rollout = self.sampler.collect_with(
                self.players_of_run.actors, bound, True, watcher, self.players_of_run.player_map
            )
        else:
            rollout = self.sampler.collect_again(self.players_of_run.actors, bound, self.players_of_run.player_map)
        self._advance(rollout.steps - self._counted)
        return rollout

    def _each_step(self, rollout: Rollout) -> bool:
        self._advance(rollout.steps - self._counted)
        self._counted, self._cut_short = rollout.steps, not self._emit(self._heard["step"], rollout)
        return not self._cut_short

    def _advance(self, steps: int) -> None:
        for model, total in self._totals:
            model.num_timesteps = done = model.num_timesteps + steps
            model._progress = 1 - done / total if done < total else 0.0

    def _note(self, ending: Ending) -> None:
        episode = ending.episode
        self.episodes += ending.moves is not None
        if episode.agent is not None:
            self.returns[episode.agent].append(episode.reward)
        for model, player in self.players_of_run.learners:
            if player == ending.player:
                model._recent.append(episode)
        if self._heard["episode_end"]:
            self._emit(self._heard["episode_end"], episode)

    def _emit(self, methods: list[Callable[..., Any]], *payload: Any) -> bool:
        """Call the listeners of an event. False if the run is to stop."""
        for method in methods:
            answer = method(*payload)
            if (answer.item() if getattr(answer, "shape", None) == () else answer) is False:
                self.stopping = True
        if methods and not all(getattr(getattr(method, "__self__", None), "_reads_only", False) for method in methods):
            for model, _ in self.players_of_run.learners:
                model.policy.take_in_edits()  # they may have changed weights
        return not self.stopping

    def _begin_timing(self) -> None:
        self._started, self._first_step = time.perf_counter(), self.model.num_timesteps
        self._timing[:] = 0.0, 0.0

    def _dump(self) -> None:
        for model, _ in self.players_of_run.learners:
            model.logger.dump(model.num_timesteps)

    def record(self) -> None:
        """Bring the loggers' metrics of episodes and time up to date."""
        elapsed, (acting, working) = time.perf_counter() - self._started, self._timing
        shared: dict[str, float] = {
            "time/fps": int((self.model.num_timesteps - self._first_step) / max(elapsed, 1e-9)),
            "time/time_elapsed": elapsed,
            "time/iterations": self.rounds,
            "time/episodes": self.episodes,
        }
        if working and self._collecting:
            collecting = self._collecting / (self._collecting + self._learning)
            shared["time/share_environments"] = collecting * (1 - acting / working)
            shared["time/share_acting"] = collecting * acting / working
            shared["time/share_learning"] = 1 - collecting
        if self.feed is not None and self.feed.taken:
            shared["rollout/dropped_share"] = self.feed.dropped / self.feed.taken
            if (server := self.feed.server) is not None:
                shared["rollout/workers_per_batch"] = server.requests / server.batches
        shared |= {f"rollout/ep_rew_mean/{agent}": sum(own) / len(own) for agent, own in self.returns.items()}
        for model, _ in self.players_of_run.learners:
            values = shared | {"time/total_timesteps": model.num_timesteps}
            if recent := model._recent:
                values["rollout/ep_rew_mean"] = sum(episode.reward for episode in recent) / len(recent)
                values["rollout/ep_len_mean"] = sum(episode.length for episode in recent) / len(recent)
            if outcomes := [episode.success for episode in recent if episode.success is not None]:
                values["rollout/success_rate"] = sum(outcomes) / len(outcomes)
            for name, value in values.items():
                model.logger.record(name, value)
