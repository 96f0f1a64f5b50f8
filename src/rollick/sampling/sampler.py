"""The sampler: environments in, rollouts out."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import gymnasium

from rollick import checks
from rollick.envs.driver import DriverOptions
from rollick.envs.journal import EnvSnapshot
from rollick.envs.player_map import ONE_PLAYER, PlayerMap
from rollick.envs.source import InstanceFactory, factories
from rollick.errors import ConfigError, RollickError
from rollick.experience.rollout import PlayerStreams, Rollout
from rollick.experience.table import Table
from rollick.experience.views import View
from rollick.kernels.preparing import prepare_kernels
from rollick.sampling import arguments
from rollick.sampling.actor_set import NO_ACTORS, ActorDispatcher, ActorSet, assign_streams, map_players, reassign_rows
from rollick.sampling.actors import Actor, FunctionActor, ServedActor, as_actor
from rollick.sampling.arguments import ACTION_LOG_LIMIT, check_backend, check_inference, check_placement
from rollick.sampling.backends.ray import check_options
from rollick.sampling.bounds import Bound, Episodes, Hook, Reset, Steps, check_bound
from rollick.sampling.declarations import Declarations
from rollick.sampling.instances import note_stepped, stepped_last
from rollick.sampling.storage import ACTING_SECONDS, ALL_SECONDS, Storage
from rollick.sampling.worker import Assignment, Job, Report
from rollick.sampling.worker_set import WorkerSet
from rollick.seeding import fresh_seed

# What backend="auto" assumes where it isn't told.
_GUESSED_STEPS_PER_BOUND = 200  # of one environment
_GUESSED_BOUNDS = 100


class Sampler:
    """Collects rollouts from environments, for any actor.

    The public members are `collect`, `reset`, `close`, the properties `n_envs`, `observation_space` and
    `action_space`, and the attributes below. All others are internal to Rollick, and may change in any release.

    Args:
        env: An id, a factory, an instance, a list of these, or an environment that is already batched.
        n_envs: How many environments to make. A list or a batched environment says so itself.
        backend: Where the workers run: "inline", "thread", "process", "ray", or "auto" to choose at the first
            collection.
        n_workers: How many workers share the environments. By default one inline, and else one per core.
        seed: Decides the environments' seeds and the policy's noise. None draws one.
        views: Views by name. The actor is given those that look backwards, and trajectories yield all.
        columns: The initial values of those of the actor's columns that a view reads.
        info_keys: Keys of `info` to store as columns. As a dict, it gives the value for steps that lack one.
        fallback_action: The action that becomes legal where a mask leaves none. In a game, it may be a dict with
            one for each agent.
        timeout: The seconds that one call to an environment may take. It needs processes or Ray.
        max_restarts: How many dead or hung workers are replaced. By default none, and on Ray any number.
        action_log_limit: The longest episode whose actions are kept, to bring its environment back by repeating
            them. 0 turns that off.
        inference: Where the actor runs: "local" in each worker, or "central" in this process, for all at once.
            "auto" is central for a policy on an accelerator.
        ray_options: The cluster's `address`, the seconds to `wait` for it, and what each worker needs: `num_cpus`,
            `num_gpus`, `memory`, `resources` and `runtime_env`.

    Attributes:
        backend: The name of the backend in use. It is "auto" until that has chosen.
        backend_reason: Why it is that backend.
        n_workers: How many workers there are. It is the argument until the backend is chosen.
        seed: The seed in use, also if it was drawn.
    """

    def __init__(
        self,
        env: Any,
        n_envs: int | None = None,
        *,
        backend: str = "auto",
        n_workers: int | None = None,
        seed: int | None = None,
        views: Mapping[str, View] | None = None,
        columns: Mapping[str, Any] | None = None,
        info_keys: Sequence[str] | Mapping[str, Any] = (),
        fallback_action: Any = None,
        timeout: float | None = None,
        max_restarts: int | None = None,
        action_log_limit: int = ACTION_LOG_LIMIT,
        inference: str = "auto",
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        backend = check_backend("backend", backend)
        n_workers = checks.optional(checks.whole())("n_workers", n_workers)
        self.seed: int = fresh_seed() if seed is None else checks.whole(0)("seed", seed)
        self._declared = Declarations(views, columns, info_keys)
        env_factories = factories(env, n_envs)
        arguments.check_enough_envs(n_workers, env_factories)
        self._inference = check_inference("inference", inference)
        timeout = checks.optional(checks.positive)("timeout", timeout)
        max_restarts = checks.optional(checks.whole(0))("max_restarts", max_restarts)
        ray_options = check_options("ray_options", ray_options)
        check_placement(backend, {"timeout": timeout, "max_restarts": max_restarts}, ray_options)
        action_log_limit = checks.whole(0)("action_log_limit", action_log_limit)
        whole = Assignment(
            env_factories,
            first=0,
            total=len(env_factories),
            options=DriverOptions(self.seed, self._declared.info_keys, fallback_action, action_log_limit),
            timeout=timeout,
            max_restarts=arguments.restart_limit(max_restarts, backend),
            ray_options=ray_options,
        )

        # Internal, for the rest of the library.
        self.n_factories = len(env_factories)  # environment objects, of which a batched environment is one
        self.expected_steps: float | None = None  # of the whole run, for "auto"; set by a caller who knows them
        self.storage: Storage | None = None  # None before the backend is chosen, and after closing
        self.actor_set = NO_ACTORS  # the last collection's
        self.worker_actor_set = NO_ACTORS  # as the workers get it: stand-ins, if the actors run centrally

        self._players: list[PlayerStreams] = []
        self._central: ActorDispatcher | None = None
        self._rollout_views = self._declared.views
        self._rollout_columns: set[str] = set()  # a table also keeps those of earlier actors, which aren't shown
        self._instance_ids = [id(factory.env) for factory in env_factories if isinstance(factory, InstanceFactory)]
        self._hook: Hook | None = None
        self._holds_rows = False
        # The last `collect_again`, while it can be repeated: its actors, its bound, and `Storage.repeater`'s function.
        self._repeatable: tuple[Sequence[Actor], Bound, Callable[[], Rollout]] | None = None

        prepare_kernels()
        self._workers = WorkerSet(whole, backend, n_workers)
        try:
            self._adopt_workers()
            self._declared.require_readable(self.agent_groups)
            arguments.check_fallback_action(fallback_action, self.agent_groups)
        except BaseException as error:
            self.abort(error)
            raise

    @property
    def n_envs(self) -> int:
        """How many environments there are. Each member of a batched environment counts."""
        return self.agent_groups.n_envs

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        """The observation space of one environment's (first) agent."""
        return self.agent_groups.groups[0].observation_space

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        """The action space of one environment's (first) agent."""
        return self.agent_groups.groups[0].action_space

    def collect(self, actor: Any, bound: Bound) -> Rollout:
        """Step the environments with `actor` up to `bound`, going on from where the last call stopped.

        Args:
            actor: A model's policy, a function from a batch to actions, or "random". In a game it plays every
                agent, or else it is a dict with one of those for each agent.
            bound: `Steps(n)`, `Episodes(n)`, or a hook. A hook is called with the rollout so far, at first
                empty, and answers with the next bound, `Reset()`, or None to stop.
        """
        players = [actor]
        player_map = ONE_PLAYER
        if isinstance(actor, Mapping):
            # A model and its policy have the same actor, and so become one player.
            by_agent = {name: as_actor(own) if hasattr(own, "as_actor") else own for name, own in actor.items()}
            players, player_map = map_players(self.agent_groups, by_agent)
        actors = list(map(as_actor, players))
        return self.collect_with(actors, check_bound("bound", bound), keep=True, player_map=player_map)

    def reset(self) -> None:
        """Start fresh episodes, and call the `reset()` of the last hook, if it has one."""
        self._require_open()
        if self.storage is not None:
            self._rewind(self.storage)
            self._dispatch(self.storage, self.new_rollout([]), Job(reset=True))
        if self._hook is not None and hasattr(self._hook, "reset"):
            self._hook.reset()

    def close(self) -> None:
        """Stop the workers, and close the environments that the sampler made. Rollouts stay readable."""
        self.storage = None
        self._repeatable = None
        self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self.abort(error)

    # Internal: for the training loop, evaluation, checkpoints and the asynchronous collector.

    @property
    def is_closed(self) -> bool:
        """Internal. Whether `close`, an error or `disown` has ended the sampler."""
        return self._workers.is_closed

    @property
    def acts_centrally(self) -> bool:
        """Internal. Whether the present actors run in this process, for all workers at once."""
        return self._central is not None

    @property
    def kept_history(self) -> float:
        """Internal. How many earlier steps of the running episodes are kept. Infinite before any actor has played."""
        if self.storage is None or not self.actor_set.actors:
            return math.inf
        return self.storage.tables[0].history

    def local_envs(self) -> list[Any] | None:
        """Internal. The environments, or None if they are in other processes. An open "auto" becomes inline."""
        if self._workers.is_undecided:
            self._workers.fall_back_to_inline("the script uses the environments themselves")
            self._adopt_workers()
        return self._workers.backend.local_envs()

    def share_instances(self, envs: Sequence[Any]) -> None:
        """Internal. Note that the script has these instances too, so that they are reset if it has stepped them."""
        self._instance_ids = [id(env) for env in envs]

    def disown(self) -> None:
        """Internal. Never close the workers from here. After a fork, they belong to the parent process."""
        self._workers.disown()

    def abort(self, error: BaseException) -> None:
        """Internal. Close because of `error`, and note on it any failure in closing."""
        self.storage = None
        self._repeatable = None
        self._workers.abort(error)

    def new_rollout(self, tables: list[Table]) -> Rollout:
        """Internal. A rollout on these tables, with the views, columns and players of the present actors."""
        return Rollout(self.agent_groups, tables, self._rollout_views, self._rollout_columns, self._players)

    def prepare(self, actors: Sequence[Actor], player_map: PlayerMap, bound: Bound | Job) -> Storage:
        """Internal. Get ready to collect with these actors, and return the storage, which then holds no rows."""
        actor_set = self.actor_set
        if self.storage is None or actors != actor_set.actors or player_map != actor_set.player_map:
            self._require_open()
            self._change_actors(actors, player_map, bound)
        assert self.storage is not None
        self._rewind(self.storage)
        return self.storage

    def collect_with(
        self,
        actors: Sequence[Actor],
        bound: Bound | Job,
        keep: bool,
        each_step: Callable[[Rollout], bool] | None = None,
        player_map: PlayerMap = ONE_PLAYER,
    ) -> Rollout:
        """Internal. Collect one rollout, with arguments that are checked already.

        Args:
            actors: One for each player.
            bound: How far to go.
            keep: Whether the rollout gets memory of its own, as a hook's always does. The next collection
                overwrites any other.
            each_step: Called after every step, for which the workers then come back. False stops the collection.
            player_map: Which player acts for which agent.
        """
        storage = self.prepare(actors, player_map, bound)
        rollout = self.new_rollout(storage.tables)
        if self._instance_ids and not stepped_last(self._instance_ids, self):
            self._dispatch(storage, rollout, Job(reset=True))
        self._holds_rows = True
        is_hook = callable(bound)
        try:
            if callable(bound):
                self._follow_hook(storage, rollout, bound, each_step)
            else:
                self._extend(storage, rollout, bound, each_step)
        finally:
            if keep or is_hook:
                rollout.extra_columns = set(self._rollout_columns)
                rollout.tables = storage.release(seen=is_hook or each_step is not None)
                self._holds_rows = False
        return rollout

    def collect_again(self, actors: Sequence[Actor], bound: Bound, player_map: PlayerMap) -> Rollout:
        """Internal. Collect a rollout that the next collection overwrites, for a loop that does so again and again.

        It is quickest when `actors` and `bound` are the very objects of the last call.
        """
        if self._repeatable is not None:
            last_actors, last_bound, repeat = self._repeatable
            ids = self._instance_ids
            if actors is last_actors and bound is last_bound and (not ids or stepped_last(ids, self)):
                try:
                    return repeat()
                except BaseException as error:
                    self.abort(error)
                    raise
        rollout = self.collect_with(actors, bound, keep=False, player_map=player_map)
        assert self.storage is not None
        if isinstance(bound, Steps) and self._central is None:
            # Only a function or an info key can bring a new column, for which the table would have to move.
            may_add_columns = self._declared.info_keys or any(isinstance(actor, FunctionActor) for actor in actors)
            repeat_next = None if may_add_columns else self.storage.repeater(bound.n, rollout)
            if repeat_next is not None:
                self._repeatable = actors, bound, repeat_next
        return rollout

    def snapshot(self) -> tuple[list[Table], dict[int, EnvSnapshot]]:
        """Internal. Copies of the rows that the streams go on from, and each environment's snapshot by its index."""
        assert self.storage is not None
        self._dispatch(self.storage, self.new_rollout([]), Job(steps=0, take_snapshots=True))
        return [table.tail() for table in self.storage.tables], copy.deepcopy(self.storage.backend.snapshots)

    def restore(self, tables: list[Table], snapshots: Mapping[int, EnvSnapshot]) -> None:
        """Internal. Go on from what `snapshot` returned. The tables must have this sampler's layouts and history."""
        assert self.storage is not None
        self.storage.replace(tables)
        self._holds_rows = False
        self._dispatch(self.storage, self.new_rollout([]), Job(steps=0, restore=snapshots))

    # Collecting.

    def _follow_hook(
        self, storage: Storage, rollout: Rollout, hook: Hook, each_step: Callable[[Rollout], bool] | None
    ) -> None:
        """Extend the rollout by the hook's answers, until that or `each_step` stops."""
        self._hook = hook
        while (answer := hook(rollout)) is not None:
            if not self._extend(storage, rollout, answer, each_step):
                return

    def _extend(
        self, storage: Storage, rollout: Rollout, bound: object, each_step: Callable[[Rollout], bool] | None
    ) -> bool:
        """Add one bound's rows to the rollout. False if `each_step` stopped that."""
        if isinstance(bound, Steps):
            job = Job(bound.n)
        elif isinstance(bound, Episodes):
            job = Job(quota=[bound.n] * self.n_envs)
        elif isinstance(bound, Reset):
            job = Job(reset=True)
        elif isinstance(bound, Job):
            job = bound
        else:
            raise ConfigError(f"A hook answered {bound!r}. It must answer Steps(n), Episodes(n), Reset() or None.")
        if job.reset or (each_step is None and self._central is None):
            self._dispatch(storage, rollout, job)
            return True

        # This process has work to do between two steps, so each is a job of its own.
        steps_left = job.steps
        quota = job.quota
        while steps_left > 0 and (quota is None or max(quota) > 0):
            reports = self._dispatch(storage, rollout, Job(1, quota))
            steps_left -= 1
            if quota is not None:
                quota = [owed for report in reports for owed in report.quota]
            if each_step is not None and not each_step(rollout):
                return False
        return True

    def _dispatch(self, storage: Storage, rollout: Rollout, job: Job) -> list[Report]:
        """Have every worker do one job, after acting for them if the actors run centrally."""
        self._repeatable = None
        central = self._central if job.steps and not job.reset else None
        try:
            if central is not None:
                central.seconds = 0.0
                central.serve(storage.tables)
                waited = central.seconds * len(storage.backend.worker_groups)  # by all workers together
                storage.timing[ACTING_SECONDS] += waited
                storage.timing[ALL_SECONDS] += waited
            reports = storage.exchange(self.worker_actor_set, job, rollout)
        except BaseException as error:
            self.abort(error)  # some environments have stepped and some haven't, so there is no way on
            raise
        if self._instance_ids:
            note_stepped(self._instance_ids, self)
        for report in reports:
            by_player = report.written if central is None else central.written
            for written in by_player:
                if written:
                    self._declared.check_written(written)
                    self._rollout_columns |= written
        return reports

    def _rewind(self, storage: Storage) -> None:
        self._repeatable = None
        if self._holds_rows:
            storage.rewind()
            self._holds_rows = False

    # Getting ready.

    def _change_actors(self, actors: Sequence[Actor], player_map: PlayerMap, bound: Bound | Job) -> None:
        """Get ready for other actors than the last collection's."""
        declared = self._declared
        given_views = [declared.views if isinstance(actor, FunctionActor) else actor.views for actor in actors]
        actor_set = ActorSet(actors, given_views, player_map)
        players, columns = assign_streams(self.agent_groups, actor_set, declared.known_columns)
        rollout_views = declared.views_with(actors)
        if self._inference == "auto":
            central = not all(actor.on_cpu for actor in actors)
        else:
            central = self._inference == "central"
        if self._workers.is_undecided:
            self._choose_backend(actor_set, bound, central)

        storage = self.storage
        assert storage is not None
        if not any(isinstance(actor, FunctionActor) for actor in actors):  # a function's columns show when it acts
            declared.check_written({name for actor in actors for name in actor.columns})
        self._rewind(storage)
        storage.require(columns, declared.history_with(actors))
        if self.agent_groups.is_game:
            reassign_rows(self.agent_groups, storage.tables, old=self.actor_set, new=actor_set)

        self.actor_set = actor_set
        self._players = players
        self._rollout_views = rollout_views
        self._rollout_columns = {*declared.info_keys, *(name for group in columns for name in group)}
        if central:
            self._central = ActorDispatcher(actor_set, self.agent_groups)
            self.worker_actor_set = ActorSet([ServedActor()] * len(actors), [{}] * len(actors), player_map)
        else:
            self._central = None
            self.worker_actor_set = actor_set

    def _choose_backend(self, actor_set: ActorSet, bound: Bound | Job, central: bool) -> None:
        steps_per_bound = self.n_envs * (bound.n if isinstance(bound, Steps) else _GUESSED_STEPS_PER_BOUND)
        try:
            expected_steps = self.expected_steps or _GUESSED_BOUNDS * steps_per_bound
            self._workers.choose(actor_set, steps_per_bound, expected_steps, central)
            self._adopt_workers()
        except BaseException as error:
            self.abort(error)
            raise

    def _adopt_workers(self) -> None:
        """Take on what is known of the workers, and give them a storage if they have started."""
        workers = self._workers
        self.backend = workers.name
        self.backend_reason = workers.reason
        self.n_workers = workers.n_workers
        self.agent_groups = workers.agent_groups  # internal
        if not workers.is_undecided:
            self.storage = Storage(workers.backend)
            note_stepped(self._instance_ids, self)

    def _require_open(self) -> None:
        if self.is_closed:
            raise RollickError("The sampler is closed, by close() or by an earlier error. Make a new one.")
