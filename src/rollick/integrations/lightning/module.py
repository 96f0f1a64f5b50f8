"""The library's own loop, resumed for one minibatch at every `training_step`."""

import contextlib
import numbers
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from lightning.pytorch import Callback as TrainerCallback
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor

from rollick import checks
from rollick.engines.choice import ChosenEngine
from rollick.errors import CheckpointError, ConfigError
from rollick.integrations.lightning import states
from rollick.integrations.lightning.data import EnvDataModule, EpisodeLoader, StepCounter, refuse_loader
from rollick.integrations.lightning.ranks import TrainerRanks
from rollick.learning.ranks import SINGLE_RANK
from rollick.learning.updates import Stepwise
from rollick.persistence.folder import Checkpoint
from rollick.sampling.bounds import Steps
from rollick.training.launch import RunArguments, running
from rollick.training.model import Model
from rollick.training.origins import Origin

_STEPS_PER_EPOCH = 1000


class AgentModule(LightningModule):
    """Trains `model` in place, on the torch engine.

    Args:
        model: Any algorithm's model. Its environment may be left to an `EnvDataModule`.
        total_timesteps: The budget in environment steps, of all ranks together. Training stops there, and schedules
            run over it. By default it is what the trainer's `max_epochs` come to.
        steps_per_epoch: The environment steps in an epoch. By default one rollout, and 1,000 if `model` is off-policy.
    """

    def __init__(self, model: Model, total_timesteps: int | None = None, steps_per_epoch: int | None = None) -> None:
        super().__init__()
        if not isinstance(model, Model):
            raise checks.refuse("model", model, "a model, such as PPO('MlpPolicy', env)")
        if model.parts.settings.engine == "fused":
            raise ConfigError("Lightning trains on the torch engine, and the model has engine='fused'. Leave that out.")
        self.model = model
        self.total_timesteps = checks.optional(checks.whole())("total_timesteps", total_timesteps)
        self.steps_per_epoch = checks.optional(checks.whole())("steps_per_epoch", steps_per_epoch)
        if self.steps_per_epoch is None and model.uses_replay:
            self.steps_per_epoch = _STEPS_PER_EPOCH
        self.automatic_optimization = False
        if model.parts.is_built:
            self.policy = model.policy
        self._home = os.getpid()
        self._stack = contextlib.ExitStack()  # undoes what was done for one `fit`
        self._resumed: Mapping[str, Any] | None = None
        self._run: Any = None
        self._goes_home = False

    @property
    def _engine(self) -> ChosenEngine:
        engine = self.model.parts.learner.engine
        assert isinstance(engine, ChosenEngine)
        return engine

    # Setting up.

    def setup(self, stage: str) -> None:
        trainer, model = self.trainer, self.model
        if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy):
            raise ConfigError(f"An AgentModule can't use {type(trainer.strategy).__name__}. Use one device, or DDP.")
        if trainer.precision not in ("32-true", "16-mixed", "bf16-mixed"):
            raise checks.refuse("precision", trainer.precision, "'32-true', '16-mixed' or 'bf16-mixed'")
        if self._home != os.getpid():
            model.parts.environments.disown()
        data = trainer.datamodule  # type: ignore[attr-defined]
        env = data.train if isinstance(data, EnvDataModule) else None
        if env is not None and env is not model.parts.environments.env and (stage == "fit" or not model.parts.is_built):
            model.set_env(env)
        self.policy, self._ranks, self._resumed = model.policy, TrainerRanks(self, model.parts.progress), None
        if stage == "fit" or trainer.strategy.root_device.type != "cpu":
            self._engine.leave_fused("Lightning trains the model")
        if stage == "fit":
            if self.total_timesteps is not None and (trainer.min_epochs or trainer.min_steps):
                raise ConfigError("min_epochs and min_steps could train beyond total_timesteps. Leave them out.")
            model.parts.prepare_to_train()
            self._skip_validation_without_env()
        self._follow_device()

    def _skip_validation_without_env(self) -> None:
        """Our loaders fall back on the training environment, which is meant for `validate` and not for `fit`."""
        source = self.trainer.fit_loop.epoch_loop.val_loop._data_source.instance  # noqa: SLF001 (no public name)
        ours = getattr(type(source), "val_dataloader", None) in (
            AgentModule.val_dataloader,
            EnvDataModule.val_dataloader,
        )
        if ours and getattr(source, "val", None) is None:
            self._stack.callback(setattr, self.trainer, "limit_val_batches", self.trainer.limit_val_batches)
            self.trainer.limit_val_batches = 0

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        optimisers = [optimiser.inner for optimiser in self._engine.on_torch().optimisers.values()]
        for optimiser in optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self.model.parts.learner.now("learning_rate")
        return optimisers

    def configure_callbacks(self) -> list[TrainerCallback]:
        present: Any = getattr(self.trainer, "callbacks", ())
        return [] if any(isinstance(callback, _Cleanup) for callback in present) else [_Cleanup()]

    def train_dataloader(self) -> StepCounter:
        return StepCounter()

    def val_dataloader(self) -> EpisodeLoader:
        return EnvDataModule().val_dataloader()

    def test_dataloader(self) -> EpisodeLoader:
        return EnvDataModule().test_dataloader()

    def on_fit_start(self) -> None:
        self._follow_device()
        for module in self.modules():  # or Lightning warns; the algorithm sets each mode when it matters
            module.training = True

    def on_train_start(self) -> None:
        model, ranks, trainer = self.model, self._ranks, self.trainer
        model.policy.eval()
        fresh = self._resumed is None and not trainer.current_epoch and not trainer.global_step
        stack, self._stopping = self._stack, False
        if ranks.size > 1:
            self._join_ranks(stack)
        origin = Origin(None if self._resumed is None else self._resume(self._resumed))
        model.parts.learner.ranks = ranks
        stack.callback(setattr, model.parts.learner, "ranks", SINGLE_RANK)
        left = self._budget() - (0 if fresh else model.num_timesteps)
        arguments = RunArguments(
            total_timesteps=max(left, 1), log_interval=model.default_log_interval, reset_num_timesteps=fresh
        )
        self._run = stack.enter_context(running(model, arguments, origin))
        self._work: Stepwise[None] | None = None
        self._epoch_from: Any = None  # `num_timesteps` at the start of an epoch that is under way
        self._random = _random_states(self.device)
        stack.callback(self._drop_update)
        trainer.should_stop |= self._is_spent

    def _join_ranks(self, stack: contextlib.ExitStack) -> None:
        """Rank 0's seed holds, and every rank gets environments of its own from it."""
        model, ranks, broadcast = self.model, self._ranks, self.trainer.strategy.broadcast
        if getattr(model.parts.settings, "max_staleness", 0):
            raise ConfigError("Ranks take their steps together, which max_staleness doesn't. Leave it out with DDP.")
        seed, made = broadcast((model.seed, model.parts.environments.samplers_made))
        model.parts.reseed(seed)
        if self._resumed is None:
            self._fresh_environments(made)
        if ranks.rank:
            for name, silent in (("verbose", 0), ("tensorboard_log", None)):
                stack.callback(setattr, model, name, getattr(model, name))
                setattr(model, name, silent)

    def _fresh_environments(self, made: int) -> None:
        model = self.model
        model.close()
        model.parts.environments.samplers_made = made + self._ranks.rank  # which decides the sampler's seed
        model.parts.environments.open_sampler()
        model.parts.environments.samplers_made = made + self._ranks.size

    def _budget(self) -> int:
        model, epochs, bound = self.model, self.trainer.max_epochs or -1, self.model.parts.source.bound()
        if self.total_timesteps is not None:
            return int(self.total_timesteps)
        epoch = self.steps_per_epoch or 0
        if isinstance(bound, Steps):  # an epoch is at least one rollout
            epoch = max(epoch, bound.n * self._ranks.gather(model.parts.environments.open_sampler().n_envs).sum())
        limit = self.trainer.limit_train_batches
        is_cut = not (getattr(self.trainer, "fast_dev_run", False) or (isinstance(limit, float) and limit == 1))
        if epochs > 0 and epoch and not is_cut:
            return int(epochs * epoch)
        if moving := self._moving():
            raise ConfigError(
                f"{moving[0]} follows the progress of training, but max_epochs doesn't tell how many steps that will "
                f"take{' under limit_train_batches' * is_cut}. Pass AgentModule(model, total_timesteps=...)."
            )
        return sys.maxsize

    def _moving(self) -> list[str]:
        """The settings that follow the progress of training."""
        settings = self.model.parts.settings.as_dict()
        moving = [name for name, value in settings.items() if callable(value) and name != "bound"]
        return moving + [name for name in ("exploration_fraction", "prioritized_replay") if settings.get(name)]

    # Training.

    def training_step(self, batch: int, batch_idx: int) -> Tensor | None:
        """One minibatch, after any collection that it needs. Returns the loss of its last gradient step."""
        if not isinstance(batch, int):
            raise refuse_loader(batch)
        self._ranks.loss = None
        with self._own_random():
            if self._epoch_from is None:
                self._epoch_from = self.model.num_timesteps
                if self._epoch_from >= self._run.total and (moving := self._moving()):
                    warnings.warn(
                        f"{moving[0]} has reached its end before the last epoch, since rollouts are longer than "
                        "steps_per_epoch. Raise that, or pass AgentModule(model, total_timesteps=...).",
                        stacklevel=1,
                    )
                self._collect()
            if self._work is not None:
                self._advance()
            while self._work is None and not self._epoch_is_over:
                self._collect()
        if self._work is None:
            self._epoch_from = None
            self.trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True
            self.trainer.should_stop |= self._is_spent
        return self._ranks.loss

    def _collect(self) -> None:
        """Take rollouts until one has a minibatch, or the epoch is over. Acting is always in full precision."""
        with torch.autocast(self.device.type, enabled=False):
            while True:
                self._work = self._run.round()
                self._advance()
                if self._work is not None or self._epoch_is_over:
                    return

    def _advance(self) -> None:
        assert self._work is not None
        if next(self._work, StopIteration) is StopIteration:
            self._work, self._stopping = None, bool(self._ranks.gather(self._run.stopping).any())

    @property
    def _is_spent(self) -> bool:
        return self._stopping or self.model.num_timesteps >= (self.total_timesteps or sys.maxsize)

    @property
    def _epoch_is_over(self) -> bool:
        size = self.steps_per_epoch
        return size is None or self._is_spent or self.model.num_timesteps // size > self._epoch_from // size

    @contextlib.contextmanager
    def _own_random(self) -> Iterator[None]:
        """An update seeds torch's generators, and pauses. Whatever runs in the pause must not see or use that."""
        outer = _random_states(self.device)
        _set_random_states(self.device, self._random)
        try:
            yield
        finally:
            self._random = _random_states(self.device)
            _set_random_states(self.device, outer)

    def _drop_update(self) -> None:
        """`max_steps` and the like can end training in the middle of an update."""
        if self._work is not None:
            with self._own_random():
                self._work.close()
            self.model.policy.action_head.count_update()
            self._work = None

    def on_train_epoch_end(self) -> None:
        self._run.record()
        own = self.model.logger.name_to_value
        everyone = self._ranks.gather_objects({k: v for k, v in own.items() if isinstance(v, numbers.Real)})
        for name in sorted(set().union(*everyone)):
            values = [metrics[name] for metrics in everyone if name in metrics]
            self._log(name, sum(values) / (1 if name == "time/episodes" else len(values)))

    def _log(self, name: str, value: float) -> None:
        """All ranks have this same value."""
        self.log(name, float(value), prog_bar=name.endswith("ep_rew_mean"), sync_dist=True, batch_size=1)

    def on_train_end(self) -> None:
        self.leave_fit(None)

    def leave_fit(self, error: BaseException | None) -> None:
        self._stack.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    def teardown(self, stage: str) -> None:
        self.leave_fit(None)
        self.model.policy.eval()
        self._follow_device()
        self._goes_home = stage == "fit" and self._home != os.getpid()

    def _follow_device(self) -> None:
        """Lightning moves the policy and replaces its weights, and actors remember where they were."""
        model = self.model
        model.policy.runner.forget_actors()
        model.policy.take_in_edits()
        model.parts.make_predictor()

    # Playing.

    def on_validation_start(self) -> None:
        if self.trainer.state.fn != "fit":
            self._follow_device()

    def on_test_start(self) -> None:
        self._follow_device()

    def validation_step(self, batch: EpisodeLoader, batch_idx: int) -> None:
        self._play(batch, "val")

    def test_step(self, batch: EpisodeLoader, batch_idx: int) -> None:
        self._play(batch, "test")

    def _play(self, trial: EpisodeLoader, stage: str) -> None:
        if not isinstance(trial, EpisodeLoader):
            raise refuse_loader(trial)
        returns, lengths = trial.play(self.model, self._ranks, stage)
        self._log(f"{stage}/ep_rew_mean", returns.mean())
        self._log(f"{stage}/ep_rew_std", returns.std())
        self._log(f"{stage}/ep_len_mean", lengths.mean())

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[states.KEY] = {"agent": states.pack_agent(self.model)}
        if "optimizer_states" in checkpoint:  # or else the caller wants only the weights
            checkpoint[states.KEY]["ranks"] = self._ranks.gather_objects(states.pack_rank(self.model, self._run))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = states.own_part(checkpoint)
        states.restore_agent(self.model, stored["agent"])
        self._resumed = stored

    def _resume(self, stored: Mapping[str, Any]) -> Checkpoint | None:
        """This rank's whole run, if the checkpoint has it. Otherwise the environments start afresh."""
        owners, ranks, self._resumed = stored.get("ranks", []), self._ranks, None
        if len(owners) == ranks.size:
            if owners[ranks.rank]["whole"]:
                return states.snapshot(owners[ranks.rank])
            self.model.parts.checkpointed_parts().load_state_dict(states.unpack(owners[ranks.rank]))
        elif self.model.uses_replay:
            raise CheckpointError(
                f"The checkpoint holds the replay buffers of {len(owners)} ranks, and there are {ranks.size}. Resume "
                "on as many, or begin anew from AgentModule.load_from_checkpoint."
            )
        self._fresh_environments(self.model.parts.environments.samplers_made)
        return None

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Without `model=...`, the model is made from the checkpoint, as `rollick.load` makes it from a file."""
        if "model" not in kwargs:
            checkpoint = torch.load(checkpoint_path, map_location="cpu", weights_only=True)
            kwargs["model"] = states.open_agent(states.own_part(checkpoint)["agent"])
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    # Strategies that spawn or fork. The module travels to them pickled, and comes back as its state_dict.

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in super().__getstate__().items() if name not in ("_ranks", "_work")}
        modules = {name: module for name, module in self._modules.items() if name != "policy"}
        idle = {"_stack": contextlib.ExitStack(), "_run": None}
        return kept | idle | {"model": states.pickled(self.model), "_modules": modules}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.model = states.unpickled(state["model"])
        if self.model.parts.is_built:
            self.policy = self.model.policy

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if self._goes_home:
            state[states.KEY] = states.pack_agent(self.model)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if states.KEY in state_dict:
            agent, model = states.unpack(state_dict[states.KEY]), self.model
            if not model.parts.is_built:
                model.set_env(self.trainer.datamodule.train)  # type: ignore[attr-defined]
                self.policy = model.policy
            model.parts.load_state_dict(agent["state"])
        result = super().load_state_dict({k: v for k, v in state_dict.items() if k != states.KEY}, *args, **kwargs)
        self.model.policy.take_in_edits()
        return result


class _Cleanup(TrainerCallback):
    """A module has no hook for errors."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(pl_module, AgentModule):
            pl_module.leave_fit(exception)


def _random_states(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def _set_random_states(device: torch.device, saved: list[Tensor]) -> None:
    torch.set_rng_state(saved[0])
    if device.type == "cuda":
        torch.cuda.set_rng_state(saved[1], device)
