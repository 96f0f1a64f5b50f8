"""What a sampler does: it starts workers, gets ready for actors, and has the workers fill rollouts."""

import contextlib
import copy
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from rollick.envs.journal import EnvSnapshot
from rollick.envs.player_map import ONE_PLAYER, PlayerMap
from rollick.envs.source import InstanceFactory
from rollick.errors import ConfigError, RollickError
from rollick.experience.rollout import PlayerStreams, Rollout
from rollick.experience.table import Table
from rollick.kernels.preparing import prepare_kernels
from rollick.sampling.actor_set import NO_ACTORS, ActorDispatcher, ActorSet, assign_streams, reassign_rows
from rollick.sampling.actors import Actor, FunctionActor, ServedActor
from rollick.sampling.asking import Answers, Request
from rollick.sampling.auto import AutoBackend, Workload, choose_from_arguments
from rollick.sampling.backends.local import LocalBackend
from rollick.sampling.backends.registry import BACKENDS
from rollick.sampling.bounds import Bound, Episodes, Hook, Reset, Steps
from rollick.sampling.declarations import Declarations
from rollick.sampling.held import HeldEnvs
from rollick.sampling.instances import SharedInstances
from rollick.sampling.storage import ACTING_SECONDS, ALL_SECONDS, Storage
from rollick.sampling.worker import Assignment, Job, Report
from rollick.sampling.worker_set import Choice, WorkerSet

# What backend="auto" assumes where it isn't told.
_GUESSED_STEPS_PER_BOUND = 200  # of one environment
_GUESSED_BOUNDS = 100


class Collector:
    """The base of `Sampler`, which checks the arguments. Training, evaluation and checkpoints use this part."""

    def __init__(
        self, whole: Assignment, backend: str, n_workers: int | None, declared: Declarations, inference: str
    ) -> None:
        self._declared = declared
        self._inference = inference

        # For the rest of the library.
        self.n_factories = whole.total  # environment objects, of which a batched environment is one
        self.expected_steps: float | None = None  # of the whole run, for "auto"; set by a caller who knows them
        self.storage: Storage | None = None  # None after closing
        self.actor_set = NO_ACTORS  # the last collection's
        self.worker_actor_set = NO_ACTORS  # as the workers get it: stand-ins, if the actors run centrally
        # What answers requests while an asynchronous collector has the workers.
        self.ask_borrower: Callable[[Mapping[int, Request]], Answers] | None = None
        self.collecting_thread = threading.get_ident()  # the one that last got ready to collect

        self._players: list[PlayerStreams] = []
        self._central: ActorDispatcher | None = None
        self._rollout_views = self._declared.views
        self._rollout_columns: set[str] = set()  # a table also keeps those of earlier actors, which aren't shown
        self._instances = SharedInstances()
        self._was_played = False  # whether the script has stepped the environments
        self._was_changed = False  # by a request
        self._asked_workers = n_workers
        self._hook: Hook | None = None
        self._holds_rows = False
        # The last `collect_again`, while it can be repeated: its actors, its bound, and `Storage.repeater`'s function.
        self._repeatable: tuple[Sequence[Actor], Bound, Callable[[], Rollout]] | None = None

        prepare_kernels()
        self._start_workers(whole, backend, n_workers)
        try:
            self.held = HeldEnvs(self._workers, self._instances)
        except BaseException as error:
            self.abort(error)
            raise

    @property
    def backend(self) -> str:
        """The name of the backend in use. With "auto", it is that until the first collection, and may change later."""
        if self._auto is not None and not self._auto.has_begun:
            return "auto"
        return self._workers.choice.backend

    @property
    def backend_reason(self) -> str:
        """Why it is that backend."""
        return self._workers.choice.reason

    @property
    def n_workers(self) -> int | None:
        """How many workers there are. While `backend` is "auto", it is the argument."""
        return self._asked_workers if self.backend == "auto" else self._workers.choice.n_workers

    @property
    def n_envs(self) -> int:
        """How many environments there are. Each member of a batched environment counts."""
        return self.agent_groups.n_envs

    @property
    def is_closed(self) -> bool:
        """Internal. Whether `close`, an error or `disown` has ended the sampler."""
        return self._workers.is_closed

    @property
    def is_compiled(self) -> bool:
        """Internal. Whether the environments were compiled."""
        return self._workers.is_compiled

    @property
    def is_local(self) -> bool:
        """Internal. Whether the environments are in this process at present."""
        return isinstance(self._workers.backend, LocalBackend)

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
        storage = self._open_storage()
        self.collecting_thread = threading.get_ident()
        if actors != self.actor_set.actors or player_map != self.actor_set.player_map:
            self._change_actors(actors, player_map, bound)
        elif isinstance(bound, Steps):
            storage.require_memory_for(bound.n)
        self._rewind(storage)
        if not self._instances.are_as_left() or self._was_played:
            self._start_episodes(Job(reset=True, from_seeds=self._is_at_start()))
        return storage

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
        if self._auto is not None:
            with self._closing_on_error():
                self._auto.reconsider(self._workload(bound, each_step is not None))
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
            shared = self._instances
            if actors is last_actors and bound is last_bound and (not shared.envs or shared.stepped_last()):
                try:
                    return repeat()
                except BaseException as error:
                    self.abort(error)
                    raise
        may_be_split = self.backend == "auto" or self._is_timing()
        rollout = self.collect_with(actors, bound, keep=False, player_map=player_map)
        assert self.storage is not None
        if isinstance(bound, Steps) and self._central is None and not may_be_split and not self.held.needs_every_job:
            # Only a function or an info key can bring a new column, for which the table would have to move.
            may_add_columns = self._declared.info_keys or any(isinstance(actor, FunctionActor) for actor in actors)
            repeat_next = None if may_add_columns else self.storage.repeater(bound.n, rollout, self.held.is_watched)
            if repeat_next is not None:
                self._repeatable = actors, bound, repeat_next
        return rollout

    def snapshot(self) -> tuple[list[Table], dict[int, EnvSnapshot]]:
        """Internal. Copies of the rows that the streams go on from, and each environment's snapshot by its index."""
        storage = self._open_storage()
        self._dispatch(storage, self.new_rollout([]), Job(steps=0, take_snapshots=True))
        return [table.tail() for table in storage.tables], copy.deepcopy(storage.backend.snapshots)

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
        is_stepwise = each_step is not None or self._central is not None
        if job.reset or not (is_stepwise or self._is_timing()):
            self._dispatch(storage, rollout, job)
            return True

        # This process has work to do between two steps, so each is a job of its own.
        steps_left = job.steps
        quota = job.quota
        while steps_left > 0 and (quota is None or max(quota) > 0):
            if not (is_stepwise or self._is_timing()):
                self._dispatch(storage, rollout, Job(steps_left, quota))
                break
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
            if self._auto is not None and self._auto.wants_exchanges and not job.take_snapshots:
                reports = self._auto.exchange(self.worker_actor_set, job, rollout)
            else:
                reports = storage.exchange(self.worker_actor_set, job, rollout)
        except BaseException as error:
            self.abort(error)  # some environments have stepped and some haven't, so there is no way on
            raise
        if self._instances.envs and (job.steps or job.restore):
            self._instances.note_stepped()
        self.held.after_job(sum(report.steps for report in reports))
        for report in reports:
            by_player = report.written if central is None else central.written
            for written in by_player:
                if written:
                    self._declared.check_written(written)
                    self._rollout_columns |= written
        return reports

    def _start_episodes(self, reset: Job) -> None:
        storage = self._open_storage()
        self._rewind(storage)
        self._dispatch(storage, self.new_rollout([]), reset)
        self._was_played = False

    def _is_at_start(self) -> bool:
        """Whether no environment has taken a step of this sampler's."""
        return not any(table["_position"][table.waiting_rows()].any() for table in self._open_storage().tables)

    def _is_timing(self) -> bool:
        return self._auto is not None and self._auto.is_timing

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

        storage = self.storage
        assert storage is not None
        if not any(isinstance(actor, FunctionActor) for actor in actors):  # a function's columns show when it acts
            declared.check_written({name for actor in actors for name in actor.columns})
        self._rewind(storage)
        storage.require(columns, declared.history_with(actors))
        if isinstance(bound, Steps):
            storage.require_memory_for(bound.n)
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
        if self._auto is not None:
            with self._closing_on_error():
                self._auto.begin(self._workload(bound, has_step_callback=False))

    def _workload(self, bound: Bound | Job, has_step_callback: bool) -> Workload:
        steps_per_bound = self.n_envs * (bound.n if isinstance(bound, Steps) else _GUESSED_STEPS_PER_BOUND)
        is_stepwise = has_step_callback or self._central is not None
        expected_steps = self.expected_steps or _GUESSED_BOUNDS * steps_per_bound
        return Workload(self.actor_set, self.worker_actor_set, steps_per_bound, is_stepwise, expected_steps)

    def _start_workers(self, whole: Assignment, backend: str, n_workers: int | None) -> None:
        reason = "it was asked for"
        if backend == "auto":
            backend, reason = choose_from_arguments(whole, n_workers) or (backend, reason)
        self._auto: AutoBackend | None = None
        if backend == "auto":
            self._auto = AutoBackend(whole, n_workers)
            self._workers = self._auto.workers
            self.storage = self._auto.storage
        else:
            n_workers = n_workers or BACKENDS[backend].default_workers(whole.total)
            self._workers = WorkerSet(whole, Choice(backend, n_workers, reason))
            self.storage = Storage(self._workers.backend)
        self.agent_groups = self._workers.agent_groups
        if self.is_local:  # or else the workers have copies
            numbered = enumerate(whole.factories)
            self._instances.add({env: given.env for env, given in numbered if isinstance(given, InstanceFactory)})

    def _open_storage(self) -> Storage:
        """The storage. Raises a `RollickError` if the sampler is closed, or its workers are another process's."""
        if self.is_closed or self.storage is None:
            raise RollickError("The sampler is closed, by close() or by an earlier error. Make a new one.")
        self._workers.require_own()
        return self.storage

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abort(error)
            raise
