"""What every algorithm's model can do."""

import collections
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import torch
from gymnasium import spaces
from torch import nn

from rollick import checks
from rollick.compat.env_list import EnvList
from rollick.compat.names import SB3Names
from rollick.engines.choice import choose_device, choose_runner
from rollick.engines.optimisers import OptimiserSpec
from rollick.engines.torch_engine import seeded
from rollick.envs.source import is_atari
from rollick.errors import ConfigError, RollickError
from rollick.experience.rollout import Episode, Rollout
from rollick.experience.table import Table
from rollick.experience.views import View
from rollick.kernels.preparing import prepare_kernels
from rollick.kernels.records import SOUND, first_unsound
from rollick.learning.rewards import RewardScale
from rollick.learning.settings import ModelSettings
from rollick.learning.steps import Step
from rollick.logging.logger import Logger, as_logger
from rollick.networks import names as building
from rollick.networks.policy import Blueprint, Policy
from rollick.networks.running import Runner
from rollick.persistence import agents as saving
from rollick.sampling.actor_set import one_spec, require_fit
from rollick.sampling.bounds import Bound
from rollick.sampling.policy_actor import PolicyActor
from rollick.sampling.sampler import Sampler
from rollick.seeding import Purpose, derive, fresh_seed
from rollick.selfplay.pool import Pool
from rollick.spaces.groups import AgentGroups
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array
from rollick.training import launch
from rollick.training.attributes import expose
from rollick.training.callbacks import Stepwise, Update, completed
from rollick.training.loop import Run
from rollick.training.predict import Predictor

MEASURES_OF_PROGRESS = ("num_timesteps", "progress_remaining")


class NewRows(NamedTuple):
    """A learner's part in one rollout."""

    streams: Array  # those of its table that the learner may have rows in
    player: int | None  # None where all rows are the learner's
    steps: int
    episodes: int
    n_envs: int
    bound: Bound | None  # that the loop collected with
    seen: Array | None = None  # in an asynchronous run, each stream's cursor up to which it was drawn before


def unfit_actions(algorithm: str, needed: str, spec: Spec) -> ConfigError:
    action, fitting = spec.action, ["PPO", "A2C", "TRPO"]
    if isinstance(spec.action_space, spaces.Discrete):
        fitting += ["DQN", "Rainbow"]
    elif not action.n_options and action.bounded and all(leaf.dtype.kind == "f" for leaf in action.tree.leaves):
        fitting += ["SAC", "TD3", "DDPG"]
    return ConfigError(f"{algorithm} needs {needed}, but this one is {spec.action_space}. Use {', '.join(fitting)}.")


class Model(SB3Names, ABC):
    """
    Args:
        policy: A name such as "MlpPolicy", or a policy class.
        env: An id, a factory, an instance, a list of these, or an environment that is already batched. It may be
            left out here and given to `learn`.
        **settings: See `docs/settings.md`. Each can be read back as an attribute.

    Attributes:
        policy: The networks, as one `nn.Module`. It exists once the spaces are known.
        num_timesteps: The environment steps taken.
        num_updates: The minibatch updates made.
        engine: The engine in use, and `engine_reason` says why.
    """

    algorithm_name: ClassVar[str]
    settings_class: ClassVar[type[ModelSettings]]
    policy_base: ClassVar[type[Policy]]
    default_log_interval: ClassVar[int] = 1
    changes_training: ClassVar[bool] = False  # it is a class of the user's, with losses, networks or settings
    uses_replay: ClassVar[bool] = False  # it has a replay buffer, and so can learn from rollouts of any bound

    policy: Any
    _step: Step | None = None  # the gradient step that is under way

    def __init__(self, policy: str | type[nn.Module] = "MlpPolicy", env: Any = None, **settings: Any) -> None:
        self._settings: Any = self.settings_class.parse(settings, self.algorithm_name)
        self._seed_was_drawn = self._settings.seed is None
        if self._seed_was_drawn:
            self._settings.seed = fresh_seed()
        self._policy_given = policy
        self._policy_plan = building.resolve_policy(policy, self.policy_base)
        self._policy_settings = self._policy_plan[0].settings_class.parse(self._settings.policy_kwargs, "policy_kwargs")
        self._check_settings(has_memory=self._policy_plan[2] is not None)
        self.num_timesteps = self.num_updates = 0
        self.logger = Logger()
        self._progress = 1.0
        self._recent: collections.deque[Episode] = collections.deque(maxlen=self._settings.stats_window_size)
        self._rewards = RewardScale(self._settings.normalizes("reward"))
        self._env: Any = None
        self._sampler: Sampler | None = None
        self._samplers_made = 0
        self._run: Run | None = None
        self._pool: Pool | None = None
        self._checkpointed: object = None  # the folder and step of the checkpoint that this very model made last
        if env is not None:
            self.set_env(env)

    @property
    def engine_reason(self) -> str:
        """Why the model runs on the engine that `engine` names."""
        return self._settled_runner().reason

    def learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        log_interval: int | None = -1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        env: Any = None,
        players: Mapping[Any, Any] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        """Train for at least `total_timesteps` environment steps, in whole rollouts.

        Args:
            total_timesteps: The steps of all environments, added up.
            callback: A `Callback`, or a list of them.
            log_interval: Write the metrics this often, in rollouts (by default 1), or for an off-policy
                algorithm in episodes (by default 4). None writes them only at the end.
            tb_log_name: The name of this run's folder within `tensorboard_log`. By default the algorithm's.
            reset_num_timesteps: Count from zero, and start schedules anew. Otherwise go on counting.
            progress_bar: Show progress, return and speed.
            env: Takes the place of the model's environment, as `set_env` does.
            players: In a game, who plays each agent: this model or another, which learn; a policy or a saved agent's
                path, which are frozen; a function from a batch to actions; or "random". By default, this model.
            checkpoint_dir: A folder to save the run in as it goes. If that holds this run, it goes on from there.
            checkpoint_every: The steps between checkpoints. By default there is one a minute.
        """
        folder = launch.checkpoint_folder(checkpoint_dir, checkpoint_every)
        if env is not None and env is not self._env:
            self._set_env(env, plays_all=players is None)
        with self._running(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar, players, folder
        ) as run:
            run.go() if folder is None else folder.go(run)
        return self

    _running = launch.running

    def update(self, rollout: Rollout, progress_remaining: float = 1.0) -> Update:
        """Learn from a rollout that you collected yourself, with `sampler.collect(model.policy, ...)`.

        `progress_remaining` runs from 1 to 0, and is what schedules are called with.
        """
        if not isinstance(rollout, Rollout):
            raise checks.refuse("rollout", rollout, "what Sampler.collect returns")
        self._progress = checks.share("progress_remaining", progress_remaining)
        saving.require_code(self)
        self._ready_to_update()
        player = self._player_in(rollout)
        table = rollout.tables[rollout.players[player].group]
        wanted = replace(self.policy.space_spec, masked=table.layout.spec.masked)
        wanted.require(table.layout.spec, "The rollout", "Use one with the spaces that the model was made for.")
        self._check_rollout(rollout, player)
        self.num_timesteps += rollout.steps
        return completed(self._learn_from(rollout, True, None, player))

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
        *,
        reward: Any = None,
    ) -> tuple[Any, Any]:
        """The action for an observation, or the actions for a batch, and the state to pass to the next call.

        Args:
            observation: One observation, or a batch along a first axis.
            state: What the last call returned. It is None for a policy without views or memory.
            episode_start: True with an episode's first observation, which has no use for the state.
            deterministic: Take the most likely action, and explore in no way.
            action_masks: The legal options. An observation's own "action_mask" is found without this.
            reward: What followed the last action, for a policy with a view of rewards.
        """
        return self._predictor(observation, state, episode_start, bool(deterministic), action_masks, reward)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write settings, weights, normaliser and optimiser to one file. Without a suffix, `path` gets ".zip"."""
        saving.save(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], env: Any = None, **settings: Any) -> Self:
        """Open a saved agent. `settings` take the place of stored ones, and supply the code that no file holds:
        `policy=MyPolicy`, `policy_kwargs={"features_extractor_class": MyEncoder}`, `learning_rate=my_schedule`.
        """
        return saving.load_as(cls, path, env, settings)  # type: ignore[return-value]

    @classmethod
    def from_sb3(cls, path: str | os.PathLike[str], env: Any = None, **settings: Any) -> Self:
        """Read an agent that Stable-Baselines3 saved. Its spaces come from `env`, since the file pickles them."""
        from rollick.compat.files import read_agent

        return read_agent(cls, path, env, settings)  # type: ignore[no-any-return]

    def set_logger(self, logger: Logger) -> None:
        """Write the metrics to the outputs of `logger`."""
        self.logger = as_logger(logger)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on `env` from now on. Its spaces must be the model's. It is always reset, whatever `force_reset`."""
        self._set_env(env, plays_all=True)

    def stop(self) -> None:
        """Have `learn` return after its present update. Any thread may call this."""
        if (run := self._run) is not None:
            run.stopping = True

    def close(self) -> None:
        """Stop the workers, and close the environments that the model made. It can still act and be saved."""
        sampler, self._sampler = self._sampler, None
        if sampler is not None:
            sampler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None and self._sampler is not None:
            self._sampler.abort(error)
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        if "policy" in vars(self):
            raise RollickError(
                "A model can't be pickled or copied, since it holds workers and compiled code. Use save and load, or "
                "copy model.policy."
            )
        return vars(self)

    def as_actor(self, deterministic: bool = False) -> PolicyActor:
        """The policy in the form that a sampler runs."""
        return self.policy.as_actor(deterministic)  # type: ignore[no-any-return]

    if TYPE_CHECKING:  # each setting is an attribute

        def __getattr__(self, name: str) -> Any: ...

    def __init_subclass__(cls) -> None:
        expose(cls)

    # What an algorithm defines.

    @abstractmethod
    def _check_settings(self, has_memory: bool) -> None:
        """Refuse settings that don't go together."""

    @abstractmethod
    def _recipe(self) -> OptimiserSpec:
        """The optimiser that the algorithm uses unless `policy_kwargs` name another."""

    @abstractmethod
    def _set_up(self) -> None:
        """Make the optimisers and whatever else the new policy needs."""

    @abstractmethod
    def _add_networks(self) -> None:
        """Give the new policy any further modules."""

    @abstractmethod
    def _settled_runner(self) -> Runner:
        """The policy's runner, once it is known whether the fused engine can take this model."""

    @property
    @abstractmethod
    def _optimisers(self) -> Mapping[str, Any]:
        """By the names of their groups of parameters."""

    @abstractmethod
    def _bound(self) -> Bound: ...

    @abstractmethod
    def _update(self, table: Table, share: NewRows) -> Stepwise[Update]:
        """Learn from the model's own rows."""

    def _check_spec(self, spec: Spec) -> None:
        """Refuse spaces that the algorithm can't handle."""
        return

    def _check_rollout(self, rollout: Rollout, player: int) -> None:
        """Refuse a user's rollout that the algorithm can't learn from."""
        return

    def _set_exploration(self) -> None:
        return

    def _log_count(self, rounds: int, episodes: int) -> int:
        """What `log_interval` counts."""
        return rounds

    # What an algorithm can use.

    def _now(self, name: str) -> float:
        """A setting's value at the present progress, or one of the two measures of that progress."""
        if name in MEASURES_OF_PROGRESS:
            return self.num_timesteps if name == "num_timesteps" else self._progress
        value = getattr(self._settings, name)
        if not callable(value):
            return value  # type: ignore[no-any-return]
        return checks.real()(f"{name}({self._progress:g})", value(self._progress))  # type: ignore[no-any-return]

    # The rest.

    def _chosen_recipe(self) -> OptimiserSpec:
        own, kind, options = (
            self._recipe(),
            self._policy_settings.optimizer_class,
            self._policy_settings.optimizer_kwargs,
        )
        return (
            OptimiserSpec(own.kind, {**own.options, **options})
            if kind in (None, own.kind)
            else OptimiserSpec(kind, options)
        )

    def _build(self, spec: Spec) -> None:
        self._check_spec(spec)
        prepare_kernels()
        settings, (kind, images, memory) = self._settings, self._policy_plan
        plan = Blueprint(spec, self._policy_settings, settings, settings.policy_views(), images, memory)
        try:
            with seeded(derive(settings.seed, Purpose.WEIGHTS), torch.device("cpu")):
                self.policy = policy = kind(plan)  # type: ignore[call-arg]
                self.observation_space, self.action_space = spec.observation_space, spec.action_space
                self._add_networks()
            # `device` is a setting too. As an attribute it tells what came of that.
            device = vars(self)["device"] = choose_device(settings.device, policy)
            policy.to(device).eval()
            policy.runner = choose_runner(settings.engine, policy, self._chosen_recipe(), device)
            self._make_predictor()
            self._parameters = list(policy.parameters())
            self._set_up()
        except BaseException:
            for name in ("policy", "_predictor", "observation_space", "action_space", "device"):
                vars(self).pop(name, None)
            raise
        self._set_exploration()

    def _make_predictor(self) -> None:
        fallback, parts = self._settings.fallback_action, self.policy.space_spec.action.tree.template
        if isinstance(fallback, Mapping) and not (isinstance(parts, dict) and set(fallback) == set(parts)):
            fallback = None  # it is by agent, and predict isn't told which agent it acts for
        self._predictor = Predictor(self.policy, self._settings.seed, fallback)

    def _reseed(self, seed: int) -> None:
        """Become the model that was made with this seed, but for the weights and the environments."""
        self._settings.seed = seed
        self._make_predictor()

    def _set_env(self, env: Any, plays_all: bool, seed: int | None = None) -> None:
        if self._run is not None:
            raise RollickError("The environment can't be changed while learn is running.")
        s = self._settings
        if seed is None:  # a later sampler must not play the episodes of the first again
            seed = derive(s.seed, Purpose.SAMPLER, self._samplers_made) if self._samplers_made else s.seed
        sampler = Sampler(env, s.n_envs, seed=seed, **s.for_sampler())
        try:
            if "policy" not in vars(self) and s.frame_stack is None and is_atari(env):
                s.frame_stack = 4
            if plays_all:
                self._take_seats(sampler.agent_groups, range(len(sampler.agent_groups.agents)))
        except BaseException as error:
            sampler.abort(error)
            raise
        previous, self._sampler, self._env = self._sampler, sampler, env
        self._samplers_made += 1
        if isinstance(env, EnvList):
            env._serve(self)
        if previous is not None:
            previous.close()

    def _open_sampler(self, seed: int | None = None) -> Sampler:
        if self._env is None:
            raise ConfigError("The model has no environment to learn from. Pass env=... to learn, or to load.")
        if self._sampler is None or self._sampler.is_closed or seed not in (None, self._sampler.seed):
            self._set_env(self._env, False, seed)
        assert self._sampler is not None
        return self._sampler

    def _take_seats(self, agent_groups: AgentGroups, agents: Sequence[int]) -> None:
        """Make the networks for these agents, or else check that they fit."""
        if "policy" not in vars(self):
            self._build(one_spec(agent_groups, agents))
        require_fit(self.policy.space_spec, agent_groups, agents)

    def _player_in(self, rollout: Rollout) -> int:
        """Whose rows the model learns from. Where one actor played every agent, that may be any actor."""
        own = [getattr(player.actor, "conduct", None) is self.policy.action_head for player in rollout.players]
        if len(own) > 1 and not any(own):
            raise ConfigError("The rollout has several players, and this model's policy is none of them.")
        if len(own) == 1 and len(rollout.tables) > 1:
            one_spec(rollout.agent_groups, range(len(rollout.agent_groups.agents)))
        return own.index(True) if any(own) else 0

    def _ready_to_update(self) -> None:
        """Take in edits to the policy, and refuse those that the optimiser would miss."""
        if list(map(id, self.policy.parameters())) != list(map(id, self._parameters)):
            raise ConfigError(
                "Parameters of the policy were added or replaced, and the optimiser would miss them. Copy values into "
                "the existing ones, or build the module in a policy class."
            )
        self.policy.take_in_edits()
        self._settled_runner()

    def _learn_from(
        self, rollout: Rollout, edited: bool, bound: Bound | None = None, player: int = 0
    ) -> Stepwise[Update]:
        (_, group, streams), episodes = rollout.players[player], 0
        table, agent_groups = rollout.tables[group], rollout.agent_groups
        if edited:
            _check_edits(table, table.rows(), self.policy.action_head.views)
        for ending in rollout.endings:
            episodes += ending.moves is not None
        seen = None if rollout.seen is None else rollout.seen[group]
        share = NewRows(
            streams, player if agent_groups.is_game else None, rollout.steps, episodes, agent_groups.n_envs, bound, seen
        )
        update = yield from self._update(table, share)
        self._set_exploration()
        return update

    def _state(self) -> dict[str, Any]:
        """A copy of all that the model has learnt."""
        counters = {name: getattr(self, name) for name in _COUNTERS}
        return {
            "weights": self.policy.copy_of_weights(),
            "optimisers": {name: optimiser.state() for name, optimiser in self._optimisers.items()},
            "rewards": self._rewards.state(),
            "counters": {name.lstrip("_"): value for name, value in counters.items()}
            | {"version": self.policy.version},
        }

    def _restore(self, state: Mapping[str, Any]) -> None:
        self.policy.restore_weights(state["weights"])
        for name, optimiser in self._optimisers.items():
            optimiser.restore(state["optimisers"][name])
        self._rewards.restore(state["rewards"])
        for name in _COUNTERS:
            setattr(self, name, type(getattr(self, name))(state["counters"][name.lstrip("_")]))
        self.policy.version = state["counters"]["version"]
        self._set_exploration()


_COUNTERS = ("num_timesteps", "num_updates", "_progress", "_samplers_made")


def _check_edits(table: Table, rows: Array, views: Mapping[str, View]) -> None:
    """Kernels trust their rows, so those that a user could have written to are checked again."""
    for column, rules in (("obs", table.layout.checks), ("action", table.layout.action_checks)):
        unsound = first_unsound(table.records, rows, rules)
        if unsound != SOUND:
            row = int(rows[unsound])
            raise ConfigError(
                f"The rollout was edited, and in row {row % table.capacity - table.history} of trajectory "
                f"{row // table.capacity}, {table.layout.fault(table.records, row, column)}."
            )
    for name in [name for name, view in views.items() if view.root == "reward" and view.for_acting][:1]:
        inner = rows[table["t"][rows + 1] == table["t"][rows] + 1]
        if (table["_return"][inner] + table["reward"][inner] != table["_return"][inner + 1]).any():
            raise ConfigError(
                f"The rollout's rewards were edited, but the policy reads them through the view {name!r}, and acted on "
                "the original ones. Shape rewards in a wrapper of the environment."
            )
