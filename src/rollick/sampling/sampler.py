"""The sampler: environments in, rollouts out."""

import copy
import itertools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from rollick import checks
from rollick.envs.driver import Options, fallback_by_agent
from rollick.envs.journal import EnvSnapshot
from rollick.envs.player_map import ONE_PLAYER, PlayerMap
from rollick.envs.single import SingleDriver
from rollick.envs.source import Given, factories
from rollick.errors import ConfigError, RollickError
from rollick.experience.layout import RESERVED, Column, Layout
from rollick.experience.rollout import Player, Rollout
from rollick.experience.table import Table
from rollick.experience.views import Reader, View, history_for, named_views
from rollick.kernels.preparing import prepare_kernels
from rollick.machine import usable_cores
from rollick.sampling.actor_set import ActorDispatcher, ActorSet, place, require_agents, reseat, seat
from rollick.sampling.actors import Actor, FunctionActor, ServedActor, as_actor
from rollick.sampling.auto import Choice, Probe
from rollick.sampling.backends.base import Backend
from rollick.sampling.backends.inline import InlineBackend
from rollick.sampling.backends.process import ProcessBackend
from rollick.sampling.backends.ray import RayBackend, check_options
from rollick.sampling.backends.thread import ThreadBackend
from rollick.sampling.bounds import Bound, Episodes, Hook, Reset, Steps, check_bound
from rollick.sampling.shortcut import Shortcut
from rollick.sampling.storage import Storage
from rollick.sampling.worker import Assignment, Job, Report
from rollick.seeding import fresh_seed
from rollick.spaces.groups import AgentGroups

BACKENDS: dict[str, Callable[[Sequence[Assignment]], Backend]] = {
    "inline": InlineBackend,
    "thread": ThreadBackend,
    "process": ProcessBackend,
    "ray": RayBackend,
}
check_backend = checks.one_of("auto", *BACKENDS)
check_inference = checks.one_of("auto", "local", "central")
ACTION_LOG_LIMIT = 100_000

_LAST_USER: dict[int, Callable[[], "Sampler | None"]] = {}
"""The sampler that stepped each user-made instance last. Any other must reset it before going on."""


class Sampler:
    """Collects rollouts from environments, for any actor.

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
            `num_gpus`, `snapshot`, `resources` and `runtime_env`.

    Attributes:
        backend: The backend in use. It is "auto" until that has chosen, and `backend_reason` then says why.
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
        self.backend, self.backend_reason = check_backend("backend", backend), "it was asked for"
        self.n_workers: int | None = checks.optional(checks.whole())("n_workers", n_workers)
        self.seed: int = fresh_seed() if seed is None else checks.whole(0)("seed", seed)
        self._views = named_views("views", views)
        self._columns = {k: Column.declared(k, v) for k, v in checks.mapping("columns", columns).items()}
        self._info_keys = _parse_info_keys(info_keys)
        names = [*self._views, *self._columns, *self._info_keys]
        for name in {*self._columns, *self._info_keys}:
            if name in RESERVED or name.startswith("_") or "/" in name or names.count(name) > 1:
                raise ConfigError(f"The column name {name!r} is taken, starts with '_' or holds '/'. Use another.")
        made = factories(env, n_envs)
        if (self.n_workers or 1) > len(made):
            raise ConfigError(
                f"n_workers={n_workers}, but there are only {len(made)} to share out (a batched environment "
                "counts as one). Use fewer workers or more environments."
            )
        self._inference = check_inference("inference", inference)
        timeout = checks.optional(checks.positive)("timeout", timeout)
        max_restarts = checks.optional(checks.whole(0))("max_restarts", max_restarts)
        ray_options = check_options("ray_options", ray_options)
        check_placement(backend, {"timeout": timeout, "max_restarts": max_restarts}, ray_options)
        if self.backend == "auto" and (timeout or max_restarts):
            self.backend, self.backend_reason = "process", "only a process can be stopped and replaced"
        options = Options(
            self.seed, self._info_keys, fallback_action, checks.whole(0)("action_log_limit", action_log_limit)
        )
        restarts = max_restarts if max_restarts is not None else math.inf if backend == "ray" else 0
        self._whole = Assignment(made, 0, len(made), options, timeout, restarts, ray_options)
        self._instances = [id(factory.env) for factory in made if isinstance(factory, Given)]
        if self.backend == "auto" and (len(made) == 1 or self.n_workers == 1 or self._instances):
            self.backend, self.backend_reason = "inline", "there is one worker, or instances that are the user's"

        prepare_kernels()
        self.expected_steps: float | None = None  # of the whole run, where the caller knows them
        self.actor_set = self._for_workers = ActorSet([], [])
        self._players: list[Player] = []
        self._central: ActorDispatcher | None = None
        self._all_views, self._visible = self._views, set[str]()
        self._hook: Hook | None = None
        self._holds_rows = False
        self._shortcut: tuple[Sequence[Actor], Bound, Shortcut] | None = None
        self.storage: Storage | None = None
        self._probe: Probe | None = None
        self._live: list[Backend] = []
        self._finalizer = weakref.finalize(self, _close_all, self._live)
        try:
            if self.backend == "auto":
                self._probe = Probe(self._whole)
                self._adopt(self._probe.backend, len(made))
            else:
                self._start(Choice(self.backend, self.n_workers or self._default_workers(), self.backend_reason))
            for spec in self.agent_groups.groups:
                layout = Layout(spec, self._declared())
                for view in self._views.values():
                    Reader(view, layout)
            if fallback_by_agent(fallback_action, self.agent_groups.agents):
                require_agents(self.agent_groups, list(fallback_action), "fallback_action")
            if fallback_action is not None and not any(spec.masked for spec in self.agent_groups.groups):
                raise ConfigError("fallback_action is given, but the environment has no action mask. Leave it out.")
        except BaseException as error:
            self.abort(error)
            raise

    @property
    def n_envs(self) -> int:
        return self.agent_groups.n_envs

    @property
    def observation_space(self) -> Any:
        """The space of one environment's (first) agent."""
        return self.agent_groups.groups[0].observation_space

    @property
    def action_space(self) -> Any:
        """The space of one environment's (first) agent."""
        return self.agent_groups.groups[0].action_space

    def collect(self, actor: Any, bound: Bound) -> Rollout:
        """Step the environments with `actor` up to `bound`, going on from where the last call stopped.

        Args:
            actor: A model's policy, a function from a batch to actions, or "random". In a game it plays every
                agent, or else it is a dict with one of those for each agent.
            bound: `Steps(n)`, `Episodes(n)`, or a hook. A hook is called with the rollout so far, at first
                empty, and answers with the next bound, `Reset()`, or None to stop.
        """
        players, player_map = [actor], ONE_PLAYER
        if isinstance(actor, Mapping):  # a model and its policy are one player
            players, player_map = seat(
                self.agent_groups, {k: as_actor(v) if hasattr(v, "as_actor") else v for k, v in actor.items()}
            )
        return self.collect_with(list(map(as_actor, players)), check_bound("bound", bound), True, player_map=player_map)

    def reset(self) -> None:
        """Start fresh episodes, and call the `reset()` of the last hook, if it has one."""
        self._require_open()
        if self.storage is not None:
            self._rewind(self.storage)
            self._dispatch(self.storage, self._rollout([]), Job(reset=True))
        if hasattr(self._hook, "reset"):
            self._hook.reset()  # type: ignore[union-attr]

    def close(self) -> None:
        """Stop the workers, and close the environments that the sampler made. Rollouts stay readable."""
        self.storage = self._probe = self._shortcut = None
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.close() if error is None else self.abort(error)

    # The rest is for the library's own loop.

    @property
    def is_closed(self) -> bool:
        return not self._finalizer.alive

    def _rollout(self, tables: list[Table]) -> Rollout:
        return Rollout(self.agent_groups, tables, self._all_views, self._visible, self._players)

    @property
    def acts_centrally(self) -> bool:
        """Whether the present actors run in this process, for all workers at once."""
        return self._central is not None

    @property
    def kept_history(self) -> float:
        """How many earlier steps of the running episodes are kept. It is infinite before any actor has played."""
        if self.storage is None or not self.actor_set.actors:
            return math.inf
        return self.storage.tables[0].history

    @property
    def n_factories(self) -> int:
        """How many environment objects there are. A batched environment counts as one."""
        return self._whole.total

    def local_envs(self) -> list[Any] | None:
        """The environments, or None if they are in other processes. An open choice of backend falls to inline."""
        if self._probe is not None:
            self._probe = None
            self._live.pop().close()
            self._start(Choice("inline", self.n_workers or 1, "the script uses the environments themselves"))
        backend = self._live[-1]
        if not isinstance(backend, InlineBackend):
            return None
        return [env for worker in backend.workers for env in worker.envs]

    def share_instances(self, envs: Sequence[Any]) -> None:
        """The script has these instances too. From now on, reset them if somebody else stepped them last."""
        self._instances = [id(env) for env in envs]

    def disown(self) -> None:
        """Never close the workers from here. After a fork, they belong to the parent process."""
        self._finalizer.detach()

    def prepare(self, actors: Sequence[Actor], player_map: PlayerMap, bound: Bound | Job) -> Storage:
        """The storage, with no rows in it, and fit for these actors."""
        actor_set = self.actor_set
        if self.storage is None or actors != actor_set.actors or player_map != actor_set.player_map:
            self._require_open()
            self._take_on(actors, player_map, bound)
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
        """Unless the rollout is to `keep`, the next collection overwrites it.

        With `each_step`, workers come back after every step, and the collection stops when it returns False.
        """
        storage = self.prepare(actors, player_map, bound)
        rollout = self._rollout(storage.tables)
        if not self._stepped_last():
            self._dispatch(storage, rollout, Job(reset=True))
        self._holds_rows = True
        is_hook = callable(bound)
        try:
            if callable(bound):
                self._hook = bound
                while (answer := bound(rollout)) is not None and self._extend(storage, rollout, answer, each_step):
                    pass
            else:
                self._extend(storage, rollout, bound, each_step)
        finally:
            if keep or is_hook:
                rollout.extra_columns = set(self._visible)
                rollout.tables = storage.release(seen=is_hook or each_step is not None)
                self._holds_rows = False
        return rollout

    def collect_again(self, actors: Sequence[Actor], bound: Bound, player_map: PlayerMap) -> Rollout:
        """`collect_with` for a loop that keeps no rollout, and whose players are the same lists every time."""
        shortcut = self._shortcut
        if shortcut is not None and shortcut[0] is actors and shortcut[1] is bound and self._stepped_last():
            try:
                return shortcut[2].collect()
            except BaseException as error:
                self.abort(error)
                raise
        rollout, storage = self.collect_with(actors, bound, False, player_map=player_map), self.storage
        assert storage is not None
        # Only a function or an info key can bring a new column, for which the table would have to move.
        is_fixed = not (self._info_keys or self._central or any(isinstance(a, FunctionActor) for a in actors))
        if is_fixed and isinstance(bound, Steps) and storage.is_handed and self.backend == "inline":
            worker, *others = storage.backend.workers  # type: ignore[attr-defined]
            if isinstance(worker.driver, SingleDriver) and not others:
                self._shortcut = actors, bound, Shortcut(storage, worker, rollout, bound.n)
        return rollout

    def _extend(
        self, storage: Storage, rollout: Rollout, bound: Any, each_step: Callable[[Rollout], bool] | None
    ) -> bool:
        if isinstance(bound, Steps):
            job = Job(bound.n)
        elif isinstance(bound, Episodes):
            job = Job(quota=[bound.n] * self.n_envs)
        elif isinstance(bound, Reset | Job):
            job = Job(reset=True) if isinstance(bound, Reset) else bound
        else:
            raise ConfigError(f"A hook answered {bound!r}. It must answer Steps(n), Episodes(n), Reset() or None.")
        if (each_step is None and self._central is None) or job.reset:
            self._dispatch(storage, rollout, job)
            return True
        while job.steps > 0 and (job.quota is None or max(job.quota) > 0):
            reports = self._dispatch(storage, rollout, job._replace(steps=1))
            job = Job(job.steps - 1, job.quota and [owed for report in reports for owed in report.quota])
            if each_step is not None and not each_step(rollout):
                return False
        return True

    def _dispatch(self, storage: Storage, rollout: Rollout, job: Job) -> list[Report]:
        """One exchange with every worker."""
        central, self._shortcut = self._central if job.steps and not job.reset else None, None
        try:
            if central is not None:
                central.seconds = 0.0
                central.serve(storage.tables)
                storage.timing[:] = (
                    seconds + central.seconds * len(storage.backend.worker_groups) for seconds in storage.timing
                )
            reports = storage.exchange(self._for_workers, job, rollout)
        except BaseException as error:
            self.abort(error)  # some environments have stepped and some haven't, so there is no way on
            raise
        for key in self._instances:
            _LAST_USER[key] = weakref.ref(self)
        for report in reports:
            for written in (central or report).written:
                if written:
                    self._check_columns(written)
                    self._visible |= written
        return reports

    def _check_columns(self, written: set[str]) -> None:
        if clash := written & {*self._views, *self._info_keys}:
            raise ConfigError(f"The actor returns {sorted(clash)}, which is also a view or an info key. Rename one.")
        if missing := set(self._columns) - written:
            raise ConfigError(f"The columns {sorted(missing)} are declared, but the actor doesn't return them.")

    def _take_on(self, actors: Sequence[Actor], player_map: PlayerMap, bound: Bound | Job) -> None:
        """Get ready for other actors than the last collection's."""
        actor_set = ActorSet(
            actors, [self._views if isinstance(a, FunctionActor) else a.views for a in actors], player_map
        )
        players, columns = place(self.agent_groups, actor_set, self._declared())
        named = [(name, view) for actor in actors for name, view in actor.views.items()]
        for name, view in named:
            if self._views.get(name, view) != view:
                raise ConfigError(f"The sampler and the policy have different views named {name!r}. Rename one.")
        central = self._inference == "central" or (self._inference == "auto" and not all(a.on_cpu for a in actors))
        if self._probe is not None:
            per_bound = self.n_envs * (bound.n if isinstance(bound, Steps) else 200)
            try:
                expected = self.expected_steps or 100 * per_bound
                choice = self._probe.choose(actor_set, self.n_workers, per_bound, expected, central)
                self._probe = None
                self._live.pop().close()
                self._start(choice)
            except BaseException as error:
                self.abort(error)
                raise
        storage = self.storage
        assert storage is not None
        if not any(isinstance(actor, FunctionActor) for actor in actors):
            self._check_columns({name for actor in actors for name in actor.columns})
        self._rewind(storage)
        storage.require(columns, history_for([*self._views.values(), *(view for _, view in named)]))
        if self.agent_groups.is_game:
            reseat(self.agent_groups, storage.tables, self.actor_set, actor_set)
        self.actor_set, self._players = actor_set, players
        self._central = ActorDispatcher(actor_set, self.agent_groups) if central else None
        self._for_workers = (
            ActorSet([ServedActor()] * len(actors), [{}] * len(actors), player_map) if central else actor_set
        )
        # Trajectories yield a policy's view too, unless two players mean different things by its name.
        agreed = {name: view for name, view in named if all(v == view for n, v in named if n == name)}
        self._all_views = self._views | agreed
        self._visible = {*self._info_keys, *(name for group in columns for name in group)}

    def snapshot(self) -> tuple[list[Table], dict[int, EnvSnapshot]]:
        """A copy of all that the streams go on from, and of what brings the environments back there."""
        assert self.storage is not None
        self._dispatch(self.storage, self._rollout([]), Job(0, remember=True))
        return [table.tail() for table in self.storage.tables], copy.deepcopy(self.storage.backend.snapshots)

    def restore(self, tables: list[Table], snapshots: Mapping[int, EnvSnapshot]) -> None:
        """Go on from `snapshot`, whose tables have this sampler's layouts and history."""
        assert self.storage is not None
        self.storage.replace(tables)
        self._holds_rows = False
        self._dispatch(self.storage, self._rollout([]), Job(0, restore=snapshots))

    def _declared(self) -> dict[str, Column]:
        return self._columns | {key: column for key, column in self._info_keys.items() if column is not None}

    def _default_workers(self) -> int:
        return 1 if self.backend == "inline" else min(usable_cores(), self._whole.total)

    def _start(self, choice: Choice) -> None:
        self.backend, self.n_workers, self.backend_reason = choice
        edges = [math.ceil(self._whole.total * w / choice.n_workers) for w in range(choice.n_workers + 1)]
        shares = [
            replace(self._whole, factories=self._whole.factories[first:last], first=first)
            for first, last in itertools.pairwise(edges)
        ]
        backend = BACKENDS[choice.backend](shares)
        self._adopt(backend, None)
        self.storage = Storage(backend)
        for key in self._instances:
            _LAST_USER[key] = weakref.ref(self)

    def _adopt(self, backend: Backend, n_envs: int | None) -> None:
        self._live.append(backend)
        first = backend.worker_groups[0]
        self.agent_groups = AgentGroups(
            n_envs or sum(agent_groups.n_envs for agent_groups in backend.worker_groups), first.specs
        )
        for agent_groups, index in zip(backend.worker_groups, backend.firsts, strict=True):
            first.require(agent_groups, f"Environment {index}")

    def _rewind(self, storage: Storage) -> None:
        self._shortcut = None
        if self._holds_rows:
            storage.rewind()
            self._holds_rows = False

    def _stepped_last(self) -> bool:
        return not self._instances or all(_LAST_USER[key]() is self for key in self._instances)

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise RollickError("The sampler is closed, by close() or by an earlier error. Make a new one.")

    def abort(self, error: BaseException) -> None:
        self.storage = self._probe = self._shortcut = None
        if self._finalizer.detach():
            _close_all(self._live, error)


def note_stepped_elsewhere(envs: Sequence[Any]) -> None:
    """The script has stepped these instances itself, so a sampler must reset them before it goes on."""
    for env in envs:
        _LAST_USER[id(env)] = lambda: None


def check_placement(backend: str, needs_processes: Mapping[str, Any], ray_options: Mapping[str, Any]) -> None:
    for name, value in needs_processes.items():
        if value and backend in ("inline", "thread"):
            raise ConfigError(f"{name}={value} needs backend='process' or 'ray', and can't work with {backend!r}.")
    if ray_options and backend != "ray":
        raise ConfigError("ray_options has an effect only with backend='ray'. Leave it out.")


def _close_all(backends: list[Backend], after: BaseException | None = None) -> None:
    while backends:
        backends.pop().close(after)


def _parse_info_keys(keys: Any) -> dict[str, Column | None]:
    if isinstance(keys, Mapping):
        return {key: Column.declared(key, value) for key, value in checks.mapping("info_keys", keys).items()}
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise checks.refuse("info_keys", keys, "a list of keys, or a dict from keys to defaults")
    return dict.fromkeys(keys)
