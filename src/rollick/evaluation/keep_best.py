"""Callbacks that score the model at intervals, keep the best one, and stop when it is good enough or stuck."""

import math
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any, TypedDict, Unpack

from rollick import checks
from rollick.envs.source import factories, is_env
from rollick.envs.vectors import vec_normalize_in
from rollick.errors import ConfigError
from rollick.evaluation.episodes import InfoKeys, choose_fallback_action, evaluate, info_means, team_of
from rollick.evaluation.sharing import under_statistics_of
from rollick.learning.updates import Update
from rollick.sampling.actor_set import ActorSet, assign_streams, map_players, require_fit
from rollick.sampling.actors import as_actor
from rollick.sampling.declarations import Declarations
from rollick.sampling.sampler import Sampler
from rollick.selfplay.opponents import opened
from rollick.spaces.groups import AgentGroups
from rollick.training.callbacks import Callback
from rollick.training.loop import Run


class KeepBestOptions(TypedDict, total=False):
    """The arguments of `KeepBest`, which its subclasses pass on."""

    every: int
    path: str | os.PathLike[str] | None
    stop_at: float | None
    patience: int | None
    min_delta: float


class KeepBest(Callback, ABC):
    """A callback that scores the model at intervals, saves the best one, and can stop training.

    Subclass it and define `score`, which is called between updates, and once more when the budget is spent.

    Args:
        every: The environment steps between scores, of all environments together.
        path: Where the best agent so far is saved, over any file that is there.
        stop_at: Stop training at a score of at least this.
        patience: Stop training after this many scores in a row that are no improvement.
        min_delta: How far above the last improvement a score must be to count as one.

    Attributes:
        history: `(num_timesteps, score)` of every score so far.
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
        self._scored_model: weakref.ref[object] | None = None  # the model that `history` is of
        self._last_update_step = 0
        self._last_score_step: int | None = None

    @abstractmethod
    def score(self) -> float:
        """How good `self.model` is now. Higher is better. Metrics recorded in its logger here are written too."""

    @property
    def best(self) -> float:
        """The highest score so far."""
        return max((score for _, score in self.history), default=-math.inf)

    def on_training_start(self) -> bool:
        if self._scored_model is not None and self._scored_model() is not self.model:
            self.history = []  # another model's scores say nothing about this one
        self._scored_model = weakref.ref(self.model)
        step = self.model.num_timesteps
        self._last_update_step = step
        self._last_score_step = None
        if self.history:
            last_step, _ = self.history[-1]
            if last_step == step:
                self._last_score_step = step
                return not self._should_stop()  # a run that was stopped at this step stays stopped
        return True

    def on_update(self, update: Update) -> bool:
        previous_step = self._last_update_step
        step = self.model.num_timesteps
        self._last_update_step = step
        if step // self.every == previous_step // self.every:
            return True
        self._take_score()
        return not self._should_stop()

    def on_training_end(self) -> None:
        run = self.model.parts.run
        step = self.model.num_timesteps
        # No score follows an early stop: the run may be resumed, and must then give what an unbroken one does.
        is_budget_spent = run is not None and step >= run.total
        if is_budget_spent and step != self._last_score_step:
            self._take_score()

    def _take_score(self) -> None:
        """Score the model, save it if it is the best so far, and write the logger's metrics."""
        model = self.model
        self._last_score_step = model.num_timesteps
        score: float = checks.real(-math.inf)(f"{type(self).__name__}.score()", self.score())
        if score > self.best and self.path is not None:
            model.save(self.path)
        self.history.append((model.num_timesteps, score))
        model.logger.record("time/total_timesteps", model.num_timesteps)
        model.logger.dump(model.num_timesteps)

    def _should_stop(self) -> bool:
        """Whether the latest score reaches `stop_at`, or uses up the `patience`."""
        _, latest_score = self.history[-1]
        if self.stop_at is not None and latest_score >= self.stop_at:
            return True
        return self.patience is not None and self._scores_since_improvement() >= self.patience

    def _scores_since_improvement(self) -> int:
        last_improvement = -math.inf
        count = 0
        for _, score in self.history:
            if score > last_improvement + self.min_delta:
                last_improvement = score
                count = 0
            else:
                count += 1
        return count

    def state_dict(self) -> Mapping[str, Any]:
        return {"history": list(self.history)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.history = [(int(step), float(score)) for step, score in state["history"]]
        self._scored_model = None


class Evaluator(KeepBest):
    """A callback that scores the model by its mean return, on the same episodes every time, so that scores compare.

    The arguments are those of `rollick.evaluate`, `players`, and then those of `KeepBest`.

    Args:
        players: In a game, who plays each agent, as for `learn`. The score is then the return of the model's own
            team. By default the model plays all agents, or where their spaces differ, the players of `learn` do.
    """

    def __init__(
        self,
        env: Any,
        n_episodes: int = 10,
        seed: int = 0,
        *,
        deterministic: bool = True,
        n_envs: int | None = None,
        info_keys: InfoKeys | None = None,
        players: Mapping[Any, Any] | None = None,
        **options: Unpack[KeepBestOptions],
    ) -> None:
        super().__init__(**options)
        factories(env, n_envs)  # a misspelt id is refused now, and not at the first score
        if info_keys is not None:
            Declarations(views=None, columns=None, info_keys=info_keys)  # and so are bad keys
        if not isinstance(players, Mapping | None):
            raise checks.refuse("players", players, "a dict from agents to models, paths, functions or 'random'")
        self.env = env
        self.players: Mapping[Hashable, Any] | None = opened(players)
        self._players = self.players  # those of the present run
        self.info_keys = info_keys
        self.n_envs = n_envs
        self.n_episodes: int = checks.whole()("n_episodes", n_episodes)
        self.seed: int = checks.whole(0)("seed", seed)
        self.deterministic = checks.flag("deterministic", deterministic)

    def on_training_start(self) -> bool:
        """Refuse an environment that doesn't fit the model, without waiting for the first score."""
        environments = self.model.parts.environments
        entries = self.env if isinstance(self.env, list | tuple) else [self.env]
        instances = list(filter(is_env, entries))
        if instances:  # one may be what the model trains on, so it isn't tried
            self._players = self._choose_players(list(getattr(instances[0], "possible_agents", [])))
        else:
            players = [self.model, *(self.players or self._players_of_run()).values()]
            fallback_action = choose_fallback_action(players)
            with Sampler(self.env, self.n_envs, backend="inline", fallback_action=fallback_action) as trial:
                self._players = self._choose_players(trial.agent_groups.agents)
                self._require_fit(trial.agent_groups)
        if self.env is not environments.env and vec_normalize_in(self.env) is None:
            environments.refuse_vec_normalize("An Evaluator whose environment has no VecNormalize")
        return super().on_training_start()

    def _players_of_run(self) -> Mapping[Hashable, Any]:
        """The players of `learn`, if it is on a game whose agents differ in their spaces. Otherwise none."""
        run = self.model.parts.run
        if isinstance(run, Run) and len(run.sampler.agent_groups.groups) > 1:
            return run.players.by_agent
        return {}

    def _choose_players(self, agents: list[Hashable]) -> Mapping[Hashable, Any] | None:
        """Who plays each of these agents. None if the model plays them all."""
        if self.players is None:
            of_run = self._players_of_run()
            return of_run if of_run and list(of_run) == agents else None
        if not any(player is self.model for player in self.players.values()):
            raise ConfigError("The Evaluator's players give no agent to the model that it scores. Put the model in.")
        return self.players

    def _require_fit(self, agent_groups: AgentGroups) -> None:
        if self._players is None:
            require_fit(self.model.policy.space_spec, agent_groups, range(len(agent_groups.agents)))
        else:
            players, player_map = map_players(agent_groups, self._players)
            actors = [as_actor(player, self.deterministic) for player in players]
            assign_streams(agent_groups, ActorSet(actors, [], player_map), declared={})

    def score(self) -> float:
        """The mean return of the model's agents, which is logged as "eval/mean_reward".

        Beside it are "eval/mean_ep_length", "eval/info/KEY", and with `players` "eval/mean_reward/TEAM" for each team.
        """
        with under_statistics_of(self.model, self.env):
            result = evaluate(
                self._players or self.model,
                self.env,
                self.n_episodes,
                self.seed,
                deterministic=self.deterministic,
                n_envs=self.n_envs,
                info_keys=self.info_keys,
            )
        logger = self.model.logger
        own = result
        if self._players is not None:
            own = team_of(self.model, self._players, result)
            for name, team in result.teams.items():
                logger.record(f"eval/mean_reward/{name}", team.mean)
        logger.record("eval/mean_reward", own.mean)
        logger.record("eval/mean_ep_length", float(result.lengths.mean()))
        for key, mean in info_means(result).items():
            logger.record(f"eval/info/{key}", mean)
        return own.mean
