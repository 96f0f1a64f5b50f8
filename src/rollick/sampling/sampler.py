"""The sampler: environments in, rollouts out."""

from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, Self

import gymnasium

from rollick import checks
from rollick.envs.driver import DriverOptions
from rollick.envs.player_map import ONE_PLAYER
from rollick.envs.source import factories, fixes_count
from rollick.experience.rollout import Rollout
from rollick.experience.views import View
from rollick.sampling import arguments
from rollick.sampling.actor_set import map_players
from rollick.sampling.actors import as_actor
from rollick.sampling.arguments import ACTION_LOG_LIMIT, check_backend, check_inference, check_placement
from rollick.sampling.asking import ChangedFactory
from rollick.sampling.backends.ray import check_options
from rollick.sampling.bounds import Bound, check_bound
from rollick.sampling.declarations import Declarations
from rollick.sampling.reaching import ReachableCollector
from rollick.sampling.worker import Assignment, Job
from rollick.seeding import fresh_seed


class Sampler(ReachableCollector):
    """Collects rollouts from environments, for any actor.

    The public members are `collect`, `reset`, `close`, the attribute `seed`, and the properties `n_envs`,
    `observation_space`, `action_space`, `backend`, `backend_reason` and `n_workers`. All others are internal to
    Rollick, and may change in any release.

    Args:
        env: An id, a factory, an instance, a list of these, or an environment that is already batched.
        n_envs: How many environments to make. A list or a batched environment says so itself.
        backend: Where the workers run: "inline", "thread", "process", "ray", or "auto", which starts inline and moves
            the environments if that repays.
        n_workers: How many workers share the environments. By default one inline, and else one per core.
        seed: Decides the environments' seeds and the policy's noise. None draws one.
        views: Views by name. The actor is given those that look backwards, and trajectories yield all.
        columns: The initial values of those of the actor's columns that a view reads.
        info_keys: Keys of `info` to store as columns. As a dict, it gives the value for steps that lack one.
        fallback_action: The action that becomes legal where a mask leaves none. In a game, it may be a dict with
            one for each agent.
        central_state: In a game, store the column "central_state" beside each observation, for a model that has
            `central_critic=True`. It holds `env.state()`, or all agents' observations if there is no `state_space`.
        compile_env: Whether to compile the environment's Python code, and collect in kernels. What can't be compiled is
            a `ConfigError` that names the line. With "auto" it is a warning, and the environment runs in Python.
        timeout: The seconds that one call to an environment may take. It needs processes or Ray.
        max_restarts: How many dead or hung workers are replaced. By default none, and on Ray any number.
        action_log_limit: The longest episode whose actions are kept, to bring its environment back by repeating
            them. 0 turns that off.
        inference: Where the actor runs: "local" in each worker, or "central" in this process, for all at once.
            "auto" is central for a policy on an accelerator.
        ray_options: The cluster's `address`, the seconds to `wait` for it, and what each worker needs: `num_cpus`,
            `num_gpus`, `memory`, `resources` and `runtime_env`.

    Attributes:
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
        central_state: bool = False,
        compile_env: bool | Literal["auto"] = False,
        timeout: float | None = None,
        max_restarts: int | None = None,
        action_log_limit: int = ACTION_LOG_LIMIT,
        inference: str = "auto",
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        backend = check_backend("backend", backend)
        n_workers = checks.optional(checks.whole())("n_workers", n_workers)
        self.seed: int = fresh_seed() if seed is None else checks.whole(0)("seed", seed)
        declared = Declarations(views, columns, info_keys)
        if n_envs is not None and not fixes_count(env):
            arguments.check_room_for_envs(checks.whole()("n_envs", n_envs))
        given_factories = factories(env, n_envs)
        env_factories = [given.factory if isinstance(given, ChangedFactory) else given for given in given_factories]
        arguments.check_enough_envs(n_workers, env_factories)
        inference = check_inference("inference", inference)
        timeout = checks.optional(checks.positive)("timeout", timeout)
        max_restarts = checks.optional(checks.whole(0))("max_restarts", max_restarts)
        ray_options = check_options("ray_options", ray_options)
        check_placement(backend, {"timeout": timeout, "max_restarts": max_restarts}, ray_options)
        action_log_limit = checks.whole(0)("action_log_limit", action_log_limit)
        central_state = checks.flag("central_state", central_state)
        compile_env = arguments.check_compile_env("compile_env", compile_env)
        options = DriverOptions(
            seed=self.seed,
            info_keys=declared.info_keys,
            fallback_action=fallback_action,
            action_log_limit=action_log_limit,
            central_state=central_state,
            compile_env=compile_env,
        )
        whole = Assignment(
            env_factories,
            first=0,
            total=len(env_factories),
            options=options,
            timeout=timeout,
            max_restarts=arguments.restart_limit(max_restarts, backend),
            ray_options=ray_options,
        )

        super().__init__(whole, backend, n_workers, declared, inference)
        try:
            declared.require_readable(self.agent_groups)
            arguments.check_fallback_action(fallback_action, self.agent_groups)
            arguments.check_central_state(central_state, self.agent_groups)
            self._repeat_changes(given_factories)
        except BaseException as error:
            self.abort(error)
            raise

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
        self._start_episodes(Job(reset=True))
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
