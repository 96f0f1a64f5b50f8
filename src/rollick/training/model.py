"""The public methods of every algorithm's model. The state behind them is in `model.parts`."""

import contextlib
import functools
import os
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, cast

import torch
from gymnasium import Space
from torch import nn

from rollick import checks
from rollick.envs.source import is_atari
from rollick.errors import RollickError
from rollick.experience.dataset import Dataset
from rollick.experience.rollout import Rollout
from rollick.learning.learner import PolicyT
from rollick.learning.settings import ModelSettings
from rollick.learning.updates import Update, completed
from rollick.logging.history import Columns
from rollick.logging.logger import Logger
from rollick.networks.names import resolve_policy
from rollick.networks.policy import Policy
from rollick.persistence.agents import load_agent, save_agent
from rollick.sampling.actor_set import require_fit, shared_spec
from rollick.sampling.policy_actor import PolicyActor
from rollick.sampling.sampler import Sampler
from rollick.spaces.groups import AgentGroups
from rollick.spaces.spec import Spec
from rollick.training.attributes import HasSettings, Resolved, SettingsReader, positional, watched
from rollick.training.callbacks import Callback, check_callback, listed_callbacks
from rollick.training.inspection import Inspection, inspect_rows
from rollick.training.launch import RunArguments, folder_origin, running
from rollick.training.logged_settings import summary
from rollick.training.parts import ModelKind, ModelParts, NoSpacesError
from rollick.training.rollouts import player_of
from rollick.training.saving_loop import SavingLoop

if TYPE_CHECKING:

    class _Base(HasSettings, Generic[PolicyT]): ...

else:
    _Base = HasSettings


class _HistoryAttribute:
    """The logged metrics as a dict of columns, which `pandas.DataFrame` takes. It is a copy, with a row for each dump.

    "step" counts the environment steps of all calls of `learn`. A row that lacks a metric has NaN there.
    """

    # Unlike a property, this gives way to an attribute `history` that a user's subclass sets.
    def __get__(self, model: "Model[Any] | None", owner: type) -> Columns:
        if model is None:
            return cast(Columns, self)
        return model.parts.history.columns()


class Model(_Base[PolicyT], ModelSettings):
    """A policy, with the means to train, run and save it. The type argument is the class of `policy`.

    Args:
        policy: A name such as "MlpPolicy", or a policy class.
        env: An id, a factory, an instance, a list of these, or an environment that is already batched. It may be
            left out here and given to `learn`.
        **settings: Each can be read back as an attribute.
    """

    name_in_files: ClassVar[str]
    """The name that logs and saved agents give the algorithm."""
    settings_class: ClassVar[type[ModelSettings]]
    """The dataclass that declares the algorithm's settings."""
    policy_base: ClassVar[type[Policy]]
    """The class of the algorithm's policies, and the base of a custom one."""
    uses_replay: ClassVar[bool] = False
    """Whether the model has a replay buffer."""
    changes_training: ClassVar[bool] = False
    """Whether this is a class of the user's that has losses, networks or settings of its own."""
    default_log_interval: ClassVar[int] = 1
    """The `log_interval` of `learn`, unless one is given."""
    moving_properties: ClassVar = watched("policy", "num_timesteps", "num_updates", "logger")
    """The properties that the fused engine watches, if the user's code names them."""

    if TYPE_CHECKING:
        _policy_argument: str | type[nn.Module] = positional(default="MlpPolicy", alias="policy", kw_only=False)
        _env_argument: Any = positional(default=None, alias="env", kw_only=False)
        policy_kwargs: Resolved[dict[str, Any] | None, dict[str, Any]] = cast(Any, None)
        seed: Resolved[int | None, int] = cast(Any, None)
        device: Resolved[str | torch.device, torch.device] = cast(Any, "auto")

    def __init__(self, policy: str | type[nn.Module] = "MlpPolicy", env: Any = None, **settings: Any) -> None:
        has_memory = resolve_policy(policy, self.policy_base).memory is not None
        if has_memory:
            settings = self.settings_class.implied_by_memory(settings) | settings
        parsed = self.settings_class.parse(settings, self.name_in_files)
        subclass = type(self).__name__ if self.changes_training else None
        self.parts = ModelParts(ModelKind(self.name_in_files, subclass, policy, self.uses_replay), parsed)
        self.logger = self.parts.logger
        self.check_settings_for(has_memory)
        if env is not None:
            self.set_env(env)

    @property
    def policy(self) -> PolicyT:
        """The networks, as one `nn.Module`. It exists once the model knows its spaces."""
        return cast(PolicyT, self.parts.learner.policy)

    @policy.setter
    def policy(self, policy: Policy) -> None:
        if "parts" not in vars(self):  # a subclass's constructor sets it early, and ours is about to replace it
            return
        if policy is not self.parts.learner.policy:
            self.parts.learner.policy = policy
            if isinstance(policy, Policy):  # and not a test's stand-in
                self.parts.make_predictor()
        vars(self)["policy"] = policy  # for `vars` and `mock.patch.object`

    @functools.cached_property
    def observation_space(self) -> Space[Any]:
        """The space of the observations that the policy takes."""
        return self._spec_for("observation_space").observation_space

    @functools.cached_property
    def action_space(self) -> Space[Any]:
        """The space of the actions that the policy chooses."""
        return self._spec_for("action_space").action_space

    @property
    def num_timesteps(self) -> int:
        """The environment steps taken."""
        return self.parts.progress.num_timesteps

    @num_timesteps.setter
    def num_timesteps(self, steps: int) -> None:
        if "parts" in vars(self):
            self.parts.progress.num_timesteps = steps

    @property
    def num_updates(self) -> int:
        """The gradient steps taken."""
        return self.parts.progress.num_updates

    @num_updates.setter
    def num_updates(self, steps: int) -> None:
        if "parts" in vars(self):
            self.parts.progress.num_updates = steps

    @property
    def logger(self) -> Logger:
        """What holds the latest metrics, and writes them."""
        return self.parts.logger

    @logger.setter
    def logger(self, logger: Logger) -> None:
        if "parts" in vars(self):
            self.parts.logger = logger
            vars(self)["logger"] = logger
            if isinstance(logger, Logger):  # and not a test's stand-in
                logger.keep_dumps_in(self.parts.history)

    history = _HistoryAttribute()

    @property
    def engine_reason(self) -> str:
        """Why the model runs on the engine that `engine` names."""
        return self.parts.settled_runner().reason

    def learn(
        self,
        total_timesteps: float,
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
            progress_bar: Show progress, return, speed and the time left.
            env: Takes the place of the model's environment, as `set_env` does.
            players: In a game, who plays each agent: this model or another, which learn; a policy or a saved agent's
                path, which are frozen; a function from a batch to actions; or "random". By default, this model.
            checkpoint_dir: A folder to save the run in as it goes. If that holds this run, it goes on from there.
            checkpoint_every: The steps between checkpoints. By default there is one a minute.
        """
        origin = folder_origin(checkpoint_dir, checkpoint_every)
        with self.parts.guard.claimed("learn"), contextlib.ExitStack() as stack:
            if env is not None and env is not self.parts.environments.env:
                self._use_env(env, plays_every_agent=players is None)
            callbacks = [self._accept_callback(given) for given in listed_callbacks(callback)]
            if checks.flag("progress_bar", progress_bar):
                from rollick.training.progress_bar import ProgressDisplay  # rich takes a while to import

                callbacks.append(stack.enter_context(contextlib.closing(ProgressDisplay())))
            if self.parts.run is None:  # or else this call is about to be refused
                for each in callbacks:
                    each.model = cast(Any, self)
            arguments = RunArguments(
                total_timesteps=checks.whole()("total_timesteps", total_timesteps),
                log_interval=self.default_log_interval if log_interval == -1 else log_interval,
                callbacks=callbacks,
                tb_log_name=tb_log_name,
                reset_num_timesteps=reset_num_timesteps,
                players=players,
            )
            run = stack.enter_context(running(self, arguments, origin))
            run.sampler.held.is_watched = run.calls_script
            for parts in run.models:
                parts.learner.pretrained.replay_start.let_go()
            if origin is None:
                run.take_all_rounds()
            else:
                SavingLoop(run, origin).take_all_rounds()
        return self

    def pretrain(
        self,
        data: Dataset | Callable[[Any], Any],
        *,
        n_epochs: int | None = None,
        batch_size: int = 128,
        learning_rate: float | None = None,
        held_out: float = 0.1,
        n_steps: int | None = None,
        n_rounds: int | None = None,
        anchor_steps: int | None = None,
        progress_bar: bool = True,
    ) -> Self:
        """Clone a teacher, so that `learn` starts from what that does.

        The observation statistics are fitted first, and stay fixed from then on. With rewards, the critic is fitted
        too, and a replay buffer is filled. The results are in `logger.name_to_value`, as "pretrain/held_out_loss" and
        others.

        Args:
            data: A `Dataset`, or a function from one observation to an action. A function is played in the model's
                environment, and is then asked about the states that the clone reaches. If it has a `reset` method,
                that is called before each episode.
            n_epochs: The passes over the data. By default 10, or as many as make 3,000 gradient steps.
            batch_size: The rows in a minibatch.
            learning_rate: Adam's first rate, which falls linearly. By default 0.003, and 0.0005 with images.
            held_out: The share of rows that aren't trained on. The weights with the lowest loss on those are kept.
            n_steps: For a function, the environment steps of all rounds together. By default 20,000.
            n_rounds: For a function, the rounds of playing and cloning, by default 5. The teacher plays the first.
            anchor_steps: The gradient steps of `learn` over which the policy is let go of the clone, if its return
                holds up. By default 20,000, and with 0 it is free at once. TRPO and ARS always are.
            progress_bar: Show progress and the losses.
        """
        from rollick.training.pretraining import PretrainArguments, pretrain  # rich takes a while to import

        arguments = PretrainArguments(
            n_epochs=n_epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            held_out=held_out,
            n_steps=n_steps,
            n_rounds=n_rounds,
            anchor_steps=anchor_steps,
            progress_bar=progress_bar,
        )
        with self.parts.guard.claimed("pretrain"):
            if not self.parts.is_built and isinstance(data, Dataset) and data.spec is not None:
                self.fit_to_agents(AgentGroups(n_envs=1, specs={None: data.spec}), agents=[0])
            pretrain(self.parts, data, arguments, self.can_be_anchored())
        return self

    def update(self, rollout: Rollout, progress_remaining: float = 1.0) -> Update:
        """Learn from a rollout that you collected yourself, with `sampler.collect(model.policy, ...)`.

        `progress_remaining` runs from 1 to 0, and is what schedules are called with.
        """
        if not isinstance(rollout, Rollout):
            raise checks.refuse("rollout", rollout, "what Sampler.collect returns")
        parts = self.parts
        with parts.guard.claimed("update"):
            parts.progress.remaining = checks.share("progress_remaining", progress_remaining)
            parts.prepare_to_train()
            player = player_of(self.policy, rollout)
            found = rollout.tables[rollout.players[player].group].layout.spec
            wanted = replace(self.policy.space_spec, masked=found.masked)
            wanted.require(found, "The rollout", "Use one with the spaces that the model was made for.")
            parts.source.check_rollout(rollout, player)
            parts.learner.pretrained.replay_start.fit_streams(len(rollout.players[player].streams))
            parts.learner.pretrained.replay_start.let_go()
            parts.progress.num_timesteps += rollout.steps
            return completed(parts.learn_from(rollout, player))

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
        return self.parts.predictor(observation, state, episode_start, bool(deterministic), action_masks, reward)

    def inspect(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
        *,
        reward: Any = None,
        action: Any = None,
    ) -> Inspection:
        """What the networks make of an observation or a batch: values, probabilities and so on. Nothing is changed.

        The arguments are those of `predict`. `action` is the one that `log_prob` and the critics' `q_values` are
        about. By default it is the one that the next call of `predict` would return for the same arguments.
        """
        predictor = self.parts.predictor
        with self.parts.guard.weights:
            rows = predictor.preview(
                observation, state, episode_start, bool(deterministic), action_masks, reward, action
            )
            return inspect_rows(self.policy, rows, has_trained_critic=not self.uses_replay)

    def as_actor(self, deterministic: bool = False) -> PolicyActor:
        """The policy as a player of a game, or as an actor for a `Sampler`. If `deterministic`, it never explores."""
        with self.parts.guard.weights:
            return self.policy.as_actor(deterministic)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write settings, weights, optimiser and history to one file. Without a suffix, `path` gets ".zip"."""
        save_agent(self.parts, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], env: Any = None, **settings: Any) -> Self:
        """Open a saved agent.

        `settings` take the place of stored ones, and supply the code that no file holds: `policy=MyPolicy`,
        `policy_kwargs={"features_extractor_class": MyEncoder}`, `learning_rate=my_schedule`.
        """
        model: Self = load_agent(cls, path, env, settings)
        return model

    def set_logger(self, logger: Logger) -> None:
        """Write the metrics to the outputs of `logger`."""
        if not isinstance(logger, Logger):
            raise checks.refuse("logger", logger, "a rollick.Logger, or one of Stable-Baselines3")
        self.logger = logger

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on `env` from now on. Its spaces must be the model's. It is always reset, whatever `force_reset`."""
        with self.parts.guard.claimed("set_env"):
            self._use_env(env, plays_every_agent=True)

    def stop(self) -> None:
        """Have `learn` return after its present update. Any thread may call this."""
        run = self.parts.run
        if run is not None:
            run.stopping = True

    def close(self) -> None:
        """Stop the workers, and close the environments that the model made. It can still act and be saved.

        If another thread is in `learn`, that is stopped and waited for first.
        """
        with self._alone():
            self.parts.environments.close()

    def __repr__(self) -> str:
        if "parts" not in vars(self):  # a subclass's constructor hasn't called ours yet
            return super().__repr__()
        return summary(type(self).__name__, self.parts)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._alone():
            sampler = self.parts.environments.sampler
            if error is not None and sampler is not None:
                sampler.abort(error)
            self.close()

    def __getstate__(self) -> dict[str, Any]:
        if self.parts.is_built:
            raise RollickError(
                "A model can't be pickled or copied, since it holds workers and compiled code. Use save and load, or "
                "copy model.policy."
            )
        return vars(self)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__())
        twin.parts = ModelParts(self.parts.kind, replace(self.parts.settings))
        twin.parts.seed_was_drawn = self.parts.seed_was_drawn
        twin.logger = self.logger
        return twin

    def __del__(self) -> None:
        """Let go of the sampler, which then stops its workers. The other parts may wait for the garbage collector."""
        # As Python exits, this module's names may be gone already, so none is used.
        environments = getattr(vars(self).get("parts"), "environments", None)
        if environments is not None:
            environments.sampler = None

    # The rest is internal to the library.

    @abstractmethod
    def build_for(self, spec: Spec) -> None:
        """Make the networks for these spaces, with their optimisers and the batch source."""

    @abstractmethod
    def check_settings_for(self, has_memory: bool) -> None:
        """Refuse settings that don't go together."""

    @abstractmethod
    def can_be_anchored(self) -> bool:
        """Whether the policy's actions are trained down a loss, which an anchor to a clone can then join."""

    def fit_to_agents(self, agent_groups: AgentGroups, agents: Sequence[int]) -> None:
        """Make the networks for these agents, or else check that the present ones fit them."""
        if not self.parts.is_built:
            self.build_for(shared_spec(agent_groups, agents))
        require_fit(self.policy.space_spec, agent_groups, agents)
        self.parts.learner.pretrained.replay_start.fit_streams(agent_groups.n_envs * len(agents))

    def _accept_callback(self, given: object) -> Callback:
        """One entry of `learn`'s `callback` as a `Callback`. Anything that can't be one is an error."""
        return check_callback(given)

    def _use_env(self, env: Any, plays_every_agent: bool) -> None:
        """Train on `env` from now on. If the model `plays_every_agent`, its networks are made or checked now."""
        parts = self.parts
        if parts.run is not None:
            raise RollickError("The environment can't be changed while learn is running.")

        def accept(sampler: Sampler) -> None:
            if not parts.is_built and parts.settings.frame_stack is None and is_atari(env):
                parts.settings.frame_stack = 4
            if plays_every_agent:
                self.fit_to_agents(sampler.agent_groups, range(len(sampler.agent_groups.agents)))

        parts.environments.replace(env, accept)

    def prepare_for_checkpoint(self, settings: Mapping[str, Any]) -> None:
        """Called before a checkpoint is restored into the model, with the settings that it holds."""
        return

    def around_run(self) -> contextlib.AbstractContextManager[None]:
        """The context in which a run that this model leads collects and trains."""
        return contextlib.nullcontext()

    def _alone(self) -> contextlib.AbstractContextManager[bool]:
        """A context that begins once no other thread trains the model. One that is in `learn` is stopped."""
        if self.parts.guard.is_claimed_elsewhere():
            self.stop()
        return self.parts.guard.waited_for()

    @property
    def _settings(self) -> Self:
        """Where the library's own methods read settings. A user's class may hide the model's attributes."""
        return cast(Self, SettingsReader(self.parts))

    def _spec_for(self, attribute: str) -> Spec:
        if not self.parts.is_built:
            raise NoSpacesError(attribute)
        return self.policy.space_spec
