"""Lightning's hooks for a model.

The work behind them is in `starting`, `stepping` and `budget` for a `fit`, `data` for playing episodes, `states` for
checkpoints, and `pickling` for the way to another process.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, Self

import torch
from lightning.pytorch import Callback as TrainerCallback
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor

from rollick import checks
from rollick.engines.choice import ChosenEngine
from rollick.engines.torch_engine import TorchEngine
from rollick.errors import ConfigError
from rollick.integrations.lightning import states
from rollick.integrations.lightning.data import EnvDataModule, EpisodeLoader, StepCounter, refuse_loader
from rollick.integrations.lightning.pickling import pickle_model, unpickle_model
from rollick.integrations.lightning.ranks import TrainerRanks
from rollick.integrations.lightning.starting import start_run
from rollick.integrations.lightning.stepping import SteppedRun
from rollick.networks.inputs import Inputs
from rollick.networks.policy import Policy
from rollick.training.model import Model

_OFF_POLICY_STEPS_PER_EPOCH = 1000
_PRECISIONS = ("32-true", "16-mixed", "bf16-mixed")


class AgentModule(LightningModule):
    """Trains `model` in place, on the torch engine.

    Args:
        model: Any algorithm's model. Its environment may be left to an `EnvDataModule`.
        total_timesteps: The budget in environment steps, of all ranks together. Training stops there, and schedules
            run over it. By default it is what the trainer's `max_epochs` come to.
        steps_per_epoch: The environment steps in an epoch. By default one rollout, and 1,000 if `model` is off-policy.
    """

    policy: Policy
    """The model's policy, as a submodule. It exists once the model knows its spaces."""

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
            self.steps_per_epoch = _OFF_POLICY_STEPS_PER_EPOCH
        self.automatic_optimization = False
        if model.parts.is_built:
            self.policy = model.policy

        self._parent_pid = os.getpid()
        self._returns_to_parent = False  # whether a `fit` has ended in a process that Lightning started
        self._cleanup = contextlib.ExitStack()  # undoes what was done for one `fit`
        self._ranks: TrainerRanks | None = None  # from `setup` on
        self._saved_ranks: list[states.PackedRank] | None = None  # of a checkpoint, from loading it to resuming it
        self._stepped: SteppedRun | None = None  # kept after `fit`, since a checkpoint may still be saved of it

    @property
    def _engine(self) -> ChosenEngine:
        engine = self.model.parts.learner.engine
        assert isinstance(engine, ChosenEngine)
        return engine

    @property
    def _is_in_child_process(self) -> bool:
        return os.getpid() != self._parent_pid

    # Setting up.

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        model = self.model
        _check_strategy_and_precision(trainer)
        if self._is_in_child_process:
            model.parts.environments.disown()
        if stage == "fit" or not model.parts.is_built:
            self._use_datamodule_env()
        self.policy = model.policy
        self._ranks = TrainerRanks(self, model.parts.progress)
        self._saved_ranks = None
        if stage == "fit" or trainer.strategy.root_device.type != "cpu":
            self._engine.leave_fused("Lightning trains the model")
        if trainer.strategy.root_device.type != "cpu":
            # These stay on the CPU, where DDP can't broadcast them. `TrainerRanks.sharing` keeps them equal.
            inputs = [name for name, module in self.named_modules() if isinstance(module, Inputs)]
            self._ddp_params_and_buffers_to_ignore = [f"{name}.moments" for name in inputs]
        if stage == "fit":
            if self.total_timesteps is not None and (trainer.min_epochs or trainer.min_steps):
                raise ConfigError("min_epochs and min_steps could train beyond total_timesteps. Leave them out.")
            model.parts.prepare_to_train()
            self._skip_validation_without_env()
        self._renew_actors()

    def _use_datamodule_env(self) -> None:
        """Give the model the training environment of the trainer's `EnvDataModule`, if there is one."""
        data = getattr(self.trainer, "datamodule", None)
        env = data.train if isinstance(data, EnvDataModule) else None
        if env is not None and env is not self.model.parts.environments.env:
            self.model.set_env(env)

    def _skip_validation_without_env(self) -> None:
        """Keep this `fit` from validating, unless the user gave an environment or a loader for that.

        The library's loaders fall back on the training environment, which is meant for `validate` and not for `fit`.
        """
        trainer = self.trainer
        source = trainer.fit_loop.epoch_loop.val_loop._data_source.instance  # noqa: SLF001 (no public name)
        make_loader = getattr(type(source), "val_dataloader", None)
        is_ours = make_loader in (AgentModule.val_dataloader, EnvDataModule.val_dataloader)
        if is_ours and getattr(source, "val", None) is None:
            self._cleanup.callback(setattr, trainer, "limit_val_batches", trainer.limit_val_batches)
            trainer.limit_val_batches = 0

    def _renew_actors(self) -> None:
        """Drop the actors, which remember where the weights were. Lightning moves the policy and replaces those."""
        model = self.model
        model.policy.runner.forget_actors()
        model.policy.take_in_edits()
        model.parts.make_predictor()

    def _fit_optimisers_to_device(self) -> None:
        """Lightning moves an optimiser's moments with the weights, but neither its step counts nor its kernels."""
        engine = self._engine.present()
        if isinstance(engine, TorchEngine):
            for optimiser in engine.optimisers.values():
                optimiser.fit_to_device()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        """The model's own optimisers, at its present learning rate."""
        optimisers = [optimiser.inner for optimiser in self._engine.on_torch().optimisers.values()]
        for optimiser in optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self.model.parts.learner.now("learning_rate")
        return optimisers

    def configure_callbacks(self) -> list[TrainerCallback]:
        """The callback that ends the run after an error, unless the trainer has it from an earlier call."""
        present = getattr(self.trainer, "callbacks", [])
        if any(isinstance(callback, _Cleanup) for callback in present):
            return []
        return [_Cleanup()]

    def train_dataloader(self) -> StepCounter:
        """A loader that only counts, since the module draws its own minibatches."""
        return StepCounter()

    def val_dataloader(self) -> EpisodeLoader:
        """Episodes of the model's own environment, for `validate` without a data module."""
        return EnvDataModule().val_dataloader()

    def test_dataloader(self) -> EpisodeLoader:
        """Episodes of the model's own environment, for `test` without a data module."""
        return EnvDataModule().test_dataloader()

    # Training.

    def on_fit_start(self) -> None:
        self._renew_actors()
        for module in self.modules():  # or Lightning warns; the algorithm sets each mode when it matters
            module.training = True

    def on_train_start(self) -> None:
        ranks = self._ranks
        assert ranks is not None
        saved_ranks = self._saved_ranks
        self._saved_ranks = None
        self.model.policy.eval()
        run = start_run(self.model, self.trainer, ranks, limits=self, saved_ranks=saved_ranks, cleanup=self._cleanup)
        self._fit_optimisers_to_device()  # only now, since a checkpoint brings options and state of its own
        self._stepped = SteppedRun(run, limits=self, ranks=ranks, device=self.device)
        self._cleanup.callback(self._stepped.drop_update)
        self.trainer.should_stop |= self._stepped.is_over

    def training_step(self, batch: int, batch_idx: int) -> Tensor | None:
        """One minibatch, after any collection that it needs. Returns the loss of its last gradient step."""
        if not isinstance(batch, int):
            raise refuse_loader(batch)
        assert self._ranks is not None
        assert self._stepped is not None
        self._ranks.loss = None
        self._stepped.take_minibatch()
        if self._stepped.is_between_epochs:
            self.trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True  # the loader itself never ends
            self.trainer.should_stop |= self._stepped.is_over
        return self._ranks.loss

    def on_train_epoch_end(self) -> None:
        assert self._ranks is not None
        assert self._stepped is not None
        self._stepped.run.record()
        for name, value in self._ranks.merge_metrics(self.model.logger.name_to_value).items():
            self._log(name, value)

    def _log(self, name: str, value: float) -> None:
        """Log a metric whose value is the same on all ranks."""
        self.log(name, float(value), prog_bar=name.endswith("ep_rew_mean"), sync_dist=True, batch_size=1)

    def on_train_end(self) -> None:
        self.leave_fit(None)

    def leave_fit(self, error: BaseException | None) -> None:
        """End the run, if one is under way, and undo what was changed for it. `error` is what ended it, if any did."""
        if error is None:
            self._cleanup.close()
        else:
            self._cleanup.__exit__(type(error), error, error.__traceback__)

    def teardown(self, stage: str) -> None:
        self.leave_fit(None)
        self.model.policy.eval()
        self._renew_actors()
        self._fit_optimisers_to_device()
        self._returns_to_parent = stage == "fit" and self._is_in_child_process

    # Playing.

    def on_validation_start(self) -> None:
        if self.trainer.state.fn != "fit":
            self._renew_actors()

    def on_test_start(self) -> None:
        self._renew_actors()

    def validation_step(self, batch: EpisodeLoader, batch_idx: int) -> None:
        """Play all episodes of a validation, and log their returns and lengths under "val/"."""
        self._play(batch, "val")

    def test_step(self, batch: EpisodeLoader, batch_idx: int) -> None:
        """Play all episodes of a test, and log their returns and lengths under "test/"."""
        self._play(batch, "test")

    def _play(self, loader: EpisodeLoader, stage: str) -> None:
        if not isinstance(loader, EpisodeLoader):
            raise refuse_loader(loader)
        assert self._ranks is not None
        returns, lengths = loader.play(self.model, self._ranks, stage)
        self._log(f"{stage}/ep_rew_mean", returns.mean())
        self._log(f"{stage}/ep_rew_std", returns.std())
        self._log(f"{stage}/ep_len_mean", lengths.mean())

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = states.CheckpointEntry(agent=states.pack_agent(self.model))
        is_weights_only = "optimizer_states" not in checkpoint
        # The parent of spawned or forked ranks was never set up, and their own states didn't come back to it.
        if not is_weights_only and self._ranks is not None:
            run = None if self._stepped is None else self._stepped.run
            entry["ranks"] = self._ranks.gather_objects(states.pack_rank(self.model, run))
        checkpoint[states.KEY] = entry

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = states.entry_of(checkpoint)
        states.restore_agent(self.model, entry["agent"])
        self._saved_ranks = entry.get("ranks", [])

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | Path | IO[bytes], *args: Any, **kwargs: Any) -> Self:
        """Open a checkpoint. Without `model=...`, the model is made from it, as by `rollick.load` from a file."""
        if "model" not in kwargs:
            checkpoint = torch.load(checkpoint_path, map_location="cpu", weights_only=True)
            kwargs["model"] = states.open_agent(states.entry_of(checkpoint)["agent"])
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    # Strategies that spawn or fork. The module travels to them pickled, and comes back as its state_dict.

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["model"] = pickle_model(self.model)
        state["_modules"] = {name: module for name, module in self._modules.items() if name != "policy"}
        state["_cleanup"] = contextlib.ExitStack()
        state["_ranks"] = None
        state["_stepped"] = None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.model = unpickle_model(state["model"])
        if self.model.parts.is_built:
            self.policy = self.model.policy

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The weights. After a `fit` in a process that Lightning started, also all else that the model has learnt."""
        state = super().state_dict(*args, **kwargs)
        if self._returns_to_parent:
            state[states.KEY] = states.pack_agent(self.model)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Take back what `state_dict` gave."""
        if states.KEY in state_dict:
            self._load_from_child(state_dict[states.KEY])
        weights = {name: value for name, value in state_dict.items() if name != states.KEY}
        result = super().load_state_dict(weights, *args, **kwargs)
        self.model.policy.take_in_edits()
        return result

    def _load_from_child(self, agent: states.Packed) -> None:
        """Give the model what its copy has learnt in a process that Lightning started."""
        model = self.model
        if not model.parts.is_built:
            model.set_env(self.trainer.datamodule.train)  # type: ignore[attr-defined]
            self.policy = model.policy
        model.parts.load_state_dict(states.unpack(agent)["state"])


class _Cleanup(TrainerCallback):
    """Ends an `AgentModule`'s run after an error, for which a module has no hook of its own."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(pl_module, AgentModule):
            pl_module.leave_fit(exception)


def _check_strategy_and_precision(trainer: Trainer) -> None:
    if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy):
        raise ConfigError(f"An AgentModule can't use {type(trainer.strategy).__name__}. Use one device, or DDP.")
    if trainer.precision not in _PRECISIONS:
        raise checks.refuse("precision", trainer.precision, "'32-true', '16-mixed' or 'bf16-mixed'")
