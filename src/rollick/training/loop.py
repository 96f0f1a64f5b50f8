"""The one loop of every algorithm: collect a rollout, hand it to the models that learn, and report."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from rollick.errors import ConfigError
from rollick.experience.rollout import Ending, Rollout
from rollick.experience.views import history_for
from rollick.kernels.acting import EPSILON
from rollick.learning.critics import acts_by_values
from rollick.learning.settings import OnPolicySettings
from rollick.learning.updates import Stepwise, Update
from rollick.sampling.asynchronous import AsyncCollector
from rollick.sampling.bounds import Bound
from rollick.sampling.sampler import Sampler
from rollick.training.callbacks import EVENTS, Callback, listeners
from rollick.training.parts import ModelParts
from rollick.training.players import RunPlayers
from rollick.training.restarted_callbacks import warning_of_changed_envs
from rollick.training.statistics import RunClock, RunCounts, collector_metrics, episode_metrics, info_metrics

_MOST_IDLE_ROUNDS = 10


class Run:
    """One call of `learn`: `start`, then a `round` at a time until it `is_over`, then `finish`.

    Args:
        steps: How many environment steps it is to take, from the models' present `num_timesteps`.
        log_interval: How often to write the metrics: in rounds, or for a model with a replay buffer in episodes.

    Attributes:
        lead: The parts of the model whose `learn` was called.
        total: The lead's `num_timesteps` at which the run ends.
        stopping: Set from any thread, it ends the run after the present update.
        activity: What the run is doing. Only "between" rounds can it be saved.
        collector: What collects in the background, with `max_staleness` above 0.
    """

    def __init__(
        self, players: RunPlayers, sampler: Sampler, steps: int, callbacks: Sequence[Callback], log_interval: int | None
    ) -> None:
        self.players = players
        self.sampler = sampler
        self.callbacks = callbacks
        self.models = [parts for parts, _ in players.learning]
        self.lead = self.models[0]
        for parts in self.models:
            parts.progress.total = parts.progress.num_timesteps + steps
        self.total = self.lead.progress.total
        self.stopping = False
        self.activity: Literal["between", "collecting", "learning"] = "between"
        self.counts = RunCounts(self.lead.settings.stats_window_size)
        self.collector: AsyncCollector | None = None
        self._log_interval = log_interval
        self._listeners = {event: listeners(callbacks, event) for event in EVENTS}
        self._steps_counted = 0  # of the rollout that is being collected
        self._idle_rounds = 0
        self._was_cut_short = False

        self._is_asynchronous = getattr(self.lead.settings, "max_staleness", 0) > 0
        if self._is_asynchronous and self._listeners["on_step"]:
            raise ConfigError("A callback has on_step, but with max_staleness the workers don't step together.")
        # Games that other players began may lack the history that these read.
        if any(history_for(actor.views.values()) > sampler.kept_history for actor in players.actors):
            sampler.reset()
        storage = sampler.prepare(players.actors, players.player_map, players.bound())
        self._clock = RunClock(storage.timing)

    @property
    def is_over(self) -> bool:
        """Whether the run has taken its steps, or was told to stop."""
        return self.lead.progress.num_timesteps >= self.total or self.stopping

    @property
    def calls_script(self) -> bool:
        """Whether a callback or a hook of the user's runs between the rounds."""
        return any(callback.may_edit_policy for callback in self.callbacks) or callable(self.players.bound())

    def start(self, *, is_restored: bool, is_saved: bool, has_begun_before: bool) -> None:
        """Get ready for the first round.

        Args:
            is_restored: Whether the run comes from a checkpoint.
            is_saved: Whether it may be saved in one.
            has_begun_before: Whether its environments come from later in this very call of `learn`.
        """
        for parts in self.models:
            remaining_before = parts.progress.remaining
            parts.progress.advance(0)
            if not is_restored or parts.progress.remaining != remaining_before:  # or else a callback's rate holds
                parts.source.set_exploration()
        self._clock.start(self.lead.progress.num_timesteps)
        starting = self._listeners["on_training_start"]
        with warning_of_changed_envs(self.sampler) if starting and has_begun_before else contextlib.nullcontext():
            self._emit(starting)
        if self._is_asynchronous:
            settings = self.lead.learner.settings_as(OnPolicySettings)
            if not self.sampler.acts_centrally:
                settings.require_defaults(["inference_deadline"], "central inference")
            self.collector = AsyncCollector(
                self.sampler, settings.max_staleness, settings.max_reuse, settings.inference_deadline, is_saved
            )

    def take_all_rounds(self) -> None:
        """Take rounds until the run is over."""
        while not self.is_over:
            for _ in self.round():
                pass

    def round(self) -> Stepwise[None]:
        """Collect one rollout, and have each model learn from it."""
        listeners = self._listeners
        if listeners["on_rollout_start"] and not self._emit(listeners["on_rollout_start"]):
            return

        self.activity = "collecting"
        started = time.perf_counter()
        bound = self.players.bound()
        is_shown = bool(listeners["on_step"] or listeners["on_rollout_end"])
        rollout = self._collect(bound, is_shown)
        self._clock.collecting += time.perf_counter() - started
        if rollout.endings:
            self._note_endings(rollout.endings)
        if self._was_cut_short:
            return
        if rollout.steps:
            self._idle_rounds = 0
        else:
            self._note_idle_round()
        if listeners["on_rollout_end"]:
            self._emit(listeners["on_rollout_end"], rollout)

        self.activity = "learning"
        started = time.perf_counter()
        may_be_edited = is_shown or callable(bound)
        updates: list[Update] = []
        for parts, number in self.players.learning:
            update = yield from parts.learn_from(rollout, number, bound, may_be_edited)
            updates.append(update)
            if len(self.models) == 1:
                parts.logger.name_to_value.update(update.metrics)
            else:
                self._record_for(parts, update.metrics)
            if parts.pool is not None:
                parts.pool.advance(rollout.steps, parts.settings.pool_every, parts.learner.seed)
        self._clock.learning += time.perf_counter() - started
        self.counts.rounds += 1
        if listeners["on_update"]:
            self._emit(listeners["on_update"], updates[0])
        self._log_if_due()
        self.activity = "between"

    def finish(self) -> None:
        """End a run that had no error: write the last metrics, and tell the callbacks."""
        self.record()
        self.close()
        if self.counts.logged < self._log_count():
            self._dump()
        self._emit(self._listeners["on_training_end"])

    def close(self, after: BaseException | None = None) -> None:
        """Stop any collection in the background. `after` is the error that ends the run, if one does."""
        collector = self.collector
        self.collector = None
        if collector is not None:
            collector.close(after)

    def record(self) -> None:
        """Bring the loggers' metrics of episodes and time up to date."""
        shared = self._clock.metrics(self.lead.progress.num_timesteps) | self.counts.metrics()
        if self.collector is not None:
            shared |= collector_metrics(self.collector)
        for parts in self.models:
            if self._owns_logger(parts):
                for name, value in (shared | {"time/total_timesteps": parts.progress.num_timesteps}).items():
                    parts.logger.record(name, value)
            episodes = parts.recent_episodes
            metrics = episode_metrics(episodes) | info_metrics(episodes, self.lead.settings.info_keys)
            if len(self.models) > 1 and acts_by_values(parts.learner.policy):  # its source knows only the plain name
                metrics["rollout/exploration_rate"] = float(parts.learner.policy.action_head.acting_state[EPSILON])
            self._record_for(parts, metrics)

    def _record_for(self, parts: ModelParts, metrics: Mapping[str, float]) -> None:
        """Give a model's logger its own metrics. With several learners, the lead's gets them as "TEAM/NAME" too."""
        if self._owns_logger(parts):
            for name, value in metrics.items():
                parts.logger.record(name, value)
        if len(self.models) > 1:
            team = self.players.team_names[self.models.index(parts)]
            for name, value in metrics.items():
                self.lead.logger.record(f"{team}/{name}", value)

    def _owns_logger(self, parts: ModelParts) -> bool:
        """Whether a model is the first with its logger. Later ones would overwrite the metrics of that one."""
        return next(other for other in self.models if other.logger is parts.logger) is parts

    def _collect(self, bound: Bound, is_shown: bool) -> Rollout:
        """The next rollout. One that `is_shown` to a callback may be held, so its memory isn't used again."""
        self._steps_counted = 0
        players = self.players
        if self.collector is not None:
            n_steps = self.lead.learner.settings_as(OnPolicySettings).n_steps
            rollout = self.collector.draw(self.lead.learner.policy.version, n_steps)
        elif is_shown:
            each_step = self._after_each_step if self._listeners["on_step"] else None
            rollout = self.sampler.collect_with(players.actors, bound, True, each_step, players.player_map)
        else:
            rollout = self.sampler.collect_again(players.actors, bound, players.player_map)
        self._count_steps(rollout)
        return rollout

    def _count_steps(self, rollout: Rollout) -> None:
        for parts in self.models:
            parts.progress.advance(rollout.steps - self._steps_counted)
        self._steps_counted = rollout.steps

    def _after_each_step(self, rollout: Rollout) -> bool:
        self._count_steps(rollout)
        self._was_cut_short = not self._emit(self._listeners["on_step"], rollout)
        return not self._was_cut_short

    def _note_idle_round(self) -> None:
        """A few rounds without a step are fine, since a batched environment's call may only reset its members."""
        self._idle_rounds += 1
        if self._idle_rounds > _MOST_IDLE_ROUNDS:
            raise ConfigError("The hook that is the bound keeps stopping before any step, so training would never end.")

    def _note_endings(self, endings: list[Ending]) -> None:
        """Note a rollout's episodes. Of thousands, only those that somebody will see are made into `Episode`s."""
        n_unseen = len(endings) - self.lead.settings.stats_window_size
        if n_unseen > 0 and not self._listeners["on_episode_end"] and not self.sampler.agent_groups.is_game:
            self.counts.episodes += n_unseen
            endings = endings[n_unseen:]
        for ending in endings:
            self._note_ending(ending)

    def _note_ending(self, ending: Ending) -> None:
        episode = ending.episode
        if ending.moves is not None:
            self.counts.episodes += 1
        if episode.agent is not None:
            self.counts.returns[episode.agent].append(episode.reward)
        for parts, number in self.players.learning:
            if number == ending.player:
                parts.recent_episodes.append(episode)
        if self._listeners["on_episode_end"]:
            self._emit(self._listeners["on_episode_end"], episode)

    def _emit(self, methods: list[Callable[..., Any]], *payload: object) -> bool:
        """Call the listeners of an event. Returns False if the run is to stop."""
        may_have_edited = False
        for method in methods:
            answer = method(*payload)
            if getattr(answer, "shape", None) == ():  # a truth value of NumPy's or torch's
                answer = answer.item()
            if answer is False:
                self.stopping = True
            may_have_edited |= getattr(getattr(method, "__self__", None), "may_edit_policy", True)
        if may_have_edited:
            for parts in self.models:
                with parts.guard.weights:
                    parts.learner.policy.take_in_edits()
        return not self.stopping

    def _log_count(self) -> int:
        """What `log_interval` counts."""
        return self.counts.episodes if self.lead.kind.uses_replay else self.counts.rounds

    def _log_if_due(self) -> None:
        interval = self._log_interval
        count = self._log_count()
        if interval and count // interval > self.counts.logged // interval:
            self.counts.logged = count
            self.record()
            self._dump()

    def _dump(self) -> None:
        for parts in self.models:
            parts.logger.dump(parts.progress.num_timesteps)
