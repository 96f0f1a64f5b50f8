"""Callbacks that score the model at intervals, keep the best one, and stop when it is good enough or stuck."""

import math
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from rollick import checks
from rollick.envs.source import factories, is_env
from rollick.evaluation.episodes import evaluate
from rollick.learning.updates import Update
from rollick.sampling.actor_set import require_fit
from rollick.sampling.sampler import Sampler
from rollick.training.callbacks import Callback


class KeepBest(Callback, ABC):
    """Subclass this and define `score`. It is called between updates, and once more when the budget is spent.

    Args:
        every: The environment steps between scores, of all environments together.
        path: Where the best agent so far is saved, over any file that is there.
        stop_at: Stop training at a score of at least this.
        patience: Stop training after this many scores in a row that are no improvement.
        min_delta: How far above the last improvement a score must be to count as one.

    Attributes:
        history: `(num_timesteps, score)` of every time so far.
    """

    def __init__(
        self,
        *,
        every: int = 10_000,
        path: str | os.PathLike[str] | None = None,
        stop_at: float | None = None,
        patience: int | None = None,
        min_delta: float = 0.0,
    ) -> None:
        self.every: int = checks.whole()("every", every)
        self.path: str | None = checks.optional(checks.path)("path", path)
        self.stop_at: float | None = checks.optional(checks.real(-math.inf))("stop_at", stop_at)
        self.patience: int | None = checks.optional(checks.whole())("patience", patience)
        self.min_delta: float = checks.real()("min_delta", min_delta)
        if self.min_delta and patience is None:
            raise checks.refuse("min_delta", min_delta, "left out, or given with patience")
        self.history: list[tuple[int, float]] = []
        self._owner: weakref.ref[Any] | None = None
        self._seen = self._scored = 0  # `num_timesteps` at the last update, and at the last score

    @abstractmethod
    def score(self) -> float:
        """How good `self.model` is now. Higher is better. What this records in the model's logger is written."""

    @property
    def best(self) -> float:
        """The highest score so far."""
        return max((score for _, score in self.history), default=-math.inf)

    def on_training_start(self) -> bool:
        if self._owner is not None and self._owner() is not self.model:  # another model's scores are no bar for this
            self.history = []
        self._owner = weakref.ref(self.model)
        self._seen = self.model.num_timesteps
        self._scored = self.history[-1][0] if self.history and self.history[-1][0] <= self._seen else -1
        return self._scored != self._seen or self._goes_on()  # a run that was stopped here stays stopped

    def on_update(self, update: Update) -> bool:
        before, self._seen = self._seen, self.model.num_timesteps
        if self._seen // self.every == before // self.every:
            return True
        self._take_score()
        return self._goes_on()

    def _goes_on(self) -> bool:
        return not ((self.stop_at is not None and self.history[-1][1] >= self.stop_at) or self._is_stuck())

    def on_training_end(self) -> None:
        # Not after a stop: the run may be resumed, and must then give what an unbroken one does.
        run = self.model.parts.run
        if run is not None and run.total <= self.model.num_timesteps != self._scored:
            self._take_score()

    def _take_score(self) -> None:
        model, self._scored = self.model, self.model.num_timesteps
        score: float = checks.real(-math.inf)(f"{type(self).__name__}.score()", self.score())
        if score > self.best and self.path is not None:
            model.save(self.path)
        self.history.append((model.num_timesteps, score))
        model.logger.record("time/total_timesteps", model.num_timesteps)
        model.logger.dump(model.num_timesteps)

    def _is_stuck(self) -> bool:
        bar, waited = -math.inf, 0
        for _, score in self.history:
            bar, waited = (score, 0) if score > bar + self.min_delta else (bar, waited + 1)
        return self.patience is not None and waited >= self.patience

    def state_dict(self) -> Mapping[str, Any]:
        return {"history": list(self.history)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.history = [(int(step), float(score)) for step, score in state["history"]]
        self._owner = None


class Evaluator(KeepBest):
    """Scores the model by its mean return. The episodes are the same every time, so that scores compare.

    The arguments are those of `rollick.evaluate`, and then those of `KeepBest`.
    """

    def __init__(
        self,
        env: Any,
        n_episodes: int = 10,
        seed: int = 0,
        *,
        deterministic: bool = True,
        n_envs: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        factories(env, n_envs)  # a misspelt id is refused now, and not at the first score
        self.env, self.n_envs = env, n_envs
        self.n_episodes: int = checks.whole()("n_episodes", n_episodes)
        self.seed: int = checks.whole(0)("seed", seed)
        self.deterministic = checks.flag("deterministic", deterministic)

    def on_training_start(self) -> bool:
        """An environment that doesn't fit is refused now, and not at the first score."""
        if not is_env(self.env):  # an instance may be the one that the model trains on
            with Sampler(self.env, self.n_envs, backend="inline", fallback_action=self.model.fallback_action) as trial:
                require_fit(self.model.policy.space_spec, trial.agent_groups, range(len(trial.agent_groups.agents)))
        if self.env is not self.model.parts.environments.env:
            self.model.parts.environments.refuse_vec_normalize("An Evaluator")
        return super().on_training_start()

    def score(self) -> float:
        result = evaluate(
            self.model, self.env, self.n_episodes, self.seed, deterministic=self.deterministic, n_envs=self.n_envs
        )
        self.model.logger.record("eval/mean_reward", result.mean)
        self.model.logger.record("eval/mean_ep_length", float(result.lengths.mean()))
        return result.mean
