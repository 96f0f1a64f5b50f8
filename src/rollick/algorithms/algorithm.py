"""The base of every algorithm: networks, losses and the order of a gradient step, for either engine to run."""

import contextlib
import dataclasses
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rollick import checks
from rollick.algorithms.own_settings import with_own_settings
from rollick.engines.fused.acting import FusedRunner
from rollick.engines.fused.engine import FusedEngine
from rollick.engines.fused.graph import UntraceableError
from rollick.engines.fused.optimiser import FusedOptimiser
from rollick.engines.fused.steps import HOOKS
from rollick.engines.optimisers import OptimiserSpec, TorchOptimiser
from rollick.engines.torch_engine import TorchEngine
from rollick.errors import ConfigError, RollickError, suggest
from rollick.learning.minibatches import Minibatches
from rollick.learning.ranks import SINGLE_RANK
from rollick.learning.steps import SOME_VALUE, Phase, Step, Tallies
from rollick.networks.running import Runner
from rollick.networks.targets import Target
from rollick.seeding import Purpose, derive
from rollick.training.callbacks import Stepwise
from rollick.training.model import MEASURES_OF_PROGRESS, Model

_ATTRIBUTES = {"policy", "logger", "num_updates", "replay_buffer", *MEASURES_OF_PROGRESS}
_STEP_METHODS = {*HOOKS, "now", "record", "minimize", "every", "stop_if", "outputs", "normalized", "entropy_weight"}


def _is_users(kind: type) -> bool:
    return not kind.__module__.startswith("rollick.")


def _defined_by_user(kind: type) -> set[str]:
    """The names in the bodies of a class and of its bases, as far as those are the user's."""
    return {name for base in kind.__mro__ if _is_users(base) for name in vars(base)}


def in_training(model: "Algorithm") -> None:
    """The usual mode of a `Phase`."""
    model.policy.train()


def single(what: str, value: Any) -> Tensor:
    """A tensor of one number, without axes. `what` names it in the error for anything else."""
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"has the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {value!r:.80}"
        raise ConfigError(f"{what} must be a tensor of one number, but it {found}. Take its mean, or its sum.")
    return value.reshape(())


class Algorithm(Model):
    """An algorithm is a source of minibatches, networks, and losses.

    For one of your own, derive from `OnPolicyAlgorithm` or `OffPolicyAlgorithm`, which are the two sources, and define
    `loss`. To change one that Rollick has, derive from that. The constructor's arguments are those of `PPO`.

    `loss` and `train_step` are plain torch. The fused engine traces them once and runs the result, so they should
    have no effect in Python, and should read numbers that move with `now`.
    """

    _called_hooks: ClassVar[tuple[str, ...]] = ("loss", "train_step")
    _team = SINGLE_RANK
    _engine: FusedEngine | TorchEngine
    _only: Sequence[nn.Parameter] | None = None  # while set, `minimize` trains none but these

    def __init_subclass__(cls) -> None:
        if _is_users(cls):
            if not hasattr(cls, "settings_class"):
                raise TypeError(
                    f"{cls.__name__} needs a source of minibatches. Derive it from rollick.OnPolicyAlgorithm or "
                    "rollick.OffPolicyAlgorithm, which are both a rollick.Algorithm."
                )
            own = with_own_settings(cls, _ATTRIBUTES.union(*map(dir, cls.__bases__)))
            if own is not None:
                cls.settings_class = own  # type: ignore[assignment]
            if own is not None or _defined_by_user(cls) & {*HOOKS, "build", "parameter_groups"}:
                cls.changes_training = True
            cls._warn_of_unused_members()
            if not hasattr(cls, "algorithm_name"):
                cls.algorithm_name = cls.__name__
        super().__init_subclass__()

    @classmethod
    def _warn_of_unused_members(cls) -> None:
        own = _defined_by_user(cls).intersection(HOOKS)
        unused = sorted(own - set(cls._called_hooks))
        if unused and ("train_step" in unused or len(unused) == len(own)):  # or else one of the user's may call them
            wanted = " or ".join(cls._called_hooks)
            warnings.warn(
                f"{cls.__name__} defines {unused[-1]}, which its base never calls. Define {wanted}.", stacklevel=4
            )
        for name in cls.settings_class.fields().keys() & vars(cls).keys():
            if not isinstance(vars(cls)[name], dataclasses.Field):
                remedy = f"For another default, write {name} = rollick.setting(...)."
                warnings.warn(
                    f"{cls.__name__}.{name} hides that setting, and training ignores it. {remedy}", stacklevel=4
                )

    # What an algorithm defines.

    def build(self) -> None:
        """Add networks or parameters to `self.policy`, as its attributes. Their first weights follow from the seed."""

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        """The parameters of each optimiser, by a name for `minimize`. By default one has all, but for targets."""
        targets = [module for module in self.policy.modules() if isinstance(module, Target)]
        lagging = {parameter for target in targets for parameter in target.parameters()}
        return {"policy": [parameter for parameter in self.policy.parameters() if parameter not in lagging]}

    def loss(self, batch: Any) -> Tensor:
        """What a gradient step makes smaller: a tensor of one number."""
        raise ConfigError(f"{type(self).__name__} defines neither loss(self, batch) nor train_step(self, batch).")

    def train_step(self, batch: Any) -> None:
        """One gradient step. Override it for several losses, or to move target networks."""
        loss = single("The result of loss", self.loss(batch))
        self.record("loss", loss)
        self.minimize(loss)

    # What a gradient step can use.

    def now(self, name: str) -> Tensor:
        """The present value of a numeric setting, with any schedule applied, as a tensor of one number.

        "num_timesteps" and "progress_remaining" pass too. Such a number may move without the step being traced again.
        """
        if name not in self._settings.fields() and name not in MEASURES_OF_PROGRESS:
            raise ConfigError(
                f"now knows no {name!r}. {suggest(name, [*self._settings.fields(), *MEASURES_OF_PROGRESS])}"
            )
        if not isinstance(value := self._now(name), int | float):
            raise ConfigError(f"now is for numbers, but {name} is {value!r:.80}. Read it as self.{name}.")
        return torch.tensor(float(value), device=self.device) if self._step is None else self._step.now(name)

    def record(self, name: str, value: Tensor) -> None:
        """Log the mean of a tensor of one number over the update's gradient steps, as "train/" and the name."""
        if not isinstance(name, str) or not name:
            raise checks.refuse("name", name, "some text")
        value = single(f"The recorded {name!r}", value).detach()
        if self._step is not None:
            self._step.record(name, value)

    def minimize(self, loss: Tensor, group: str | None = None) -> None:
        """One step of an optimiser down `loss`. Name its `group` if `parameter_groups` has several.

        The gradient is clipped to `max_grad_norm`, if there is such a setting. If it or the loss isn't finite, training
        stops with an error before the step.
        """
        groups = list(self._optimisers)
        if group not in groups and (group is not None or len(groups) > 1):
            raise ConfigError(
                f"minimize needs the name of a group of parameters, not {group!r}. {suggest(group, groups)}"
            )
        clips = "max_grad_norm" in self._settings.fields()
        step = self._in_step("minimize")
        step.minimize(single("A loss", loss), group or groups[0], self._only, clips)
        step.batch.forget()

    def every(self, period: int) -> bool:
        """True in every `period`-th gradient step of the run. A step may branch on this."""
        return self._in_step("every").every(checks.whole()("period", period))

    def stop_if(self, condition: Tensor) -> None:
        """End the update here if a tensor of one truth value holds. The rest of this step is left out too."""
        self._in_step("stop_if").stop_if(single("The condition of stop_if", condition))

    # The rest.

    def _in_step(self, name: str) -> Step:
        if self._step is None:
            raise RollickError(f"{name} is for train_step, while the model runs that. Call learn or update.")
        return self._step

    @contextlib.contextmanager
    def _methods_uncovered(self) -> Iterator[None]:
        """A script may keep data on the model under a name such as `loss`. That is set aside while a step runs."""
        own = vars(self)
        data = {name: own.pop(name) for name in _STEP_METHODS & own.keys() if not callable(own[name])}
        try:
            yield
        finally:
            own.update(data)

    def _is_set(self, name: str) -> bool:
        """Whether a setting isn't None. A step that asks only this isn't traced again when its number moves."""
        is_set = getattr(self._settings, name) is not None
        if self._step is not None:
            self._step.note_setting(name, SOME_VALUE if is_set else None)
        return is_set

    @abstractmethod
    def _rehearsals(self) -> Iterator[tuple[Phase, Minibatches]]:
        """Each kind of gradient step that an update takes, with made-up rows to trace it on."""

    def _group_recipe(self, group: str) -> OptimiserSpec:
        return self._chosen_recipe()

    def _add_networks(self) -> None:
        before, attributes = set(self.policy.parameters()), set(vars(self))
        self.build()
        for name, value in vars(self).items():
            if name not in attributes and isinstance(value, nn.Module | nn.Parameter):
                raise ConfigError(
                    f"build sets self.{name}, which would be neither trained nor saved. Set self.policy.{name}."
                )
        self._added = [name for name, own in self.policy.named_parameters() if own.requires_grad and own not in before]

    def _set_up(self) -> None:
        runner, names = self.policy.runner, {own: name for name, own in self.policy.named_parameters()}
        groups = {}
        for group, parameters in self.parameter_groups().items():
            chosen = set(parameters)
            if not chosen or chosen - names.keys():
                raise ConfigError(
                    f"The group {group!r} must hold parameters of self.policy, at least one and no others."
                )
            groups[group] = {name: parameter for parameter, name in names.items() if parameter in chosen}
        if left := [name for name in self._added if not any(name in own for own in groups.values())]:
            raise ConfigError(
                f"build adds the parameter {left[0]}, but no optimiser has it. Override parameter_groups."
            )
        kind = FusedOptimiser if runner.engine == "fused" else TorchOptimiser
        optimisers: Any = {group: kind(named.items(), self._group_recipe(group)) for group, named in groups.items()}
        is_fused = runner.engine == "fused"
        self._engine = FusedEngine(runner, optimisers, Tallies()) if is_fused else TorchEngine(optimisers, Tallies())
        self._is_settled = False

    def _present_engine(self) -> FusedEngine | TorchEngine:
        if self.policy.runner.engine == "torch" and isinstance(self._engine, FusedEngine):
            self._engine = self._engine.on_torch()
        return self._engine

    @property
    def _optimisers(self) -> Mapping[str, Any]:
        return self._present_engine().optimisers

    def _settled_runner(self) -> Runner:
        # This waits until it is needed, since a subclass's constructor may yet set what its loss reads.
        runner: Runner = self.policy.runner
        if not self._is_settled and self._step is None:
            runner.actor(False)
            engine = self._present_engine()
            try:
                for phase, source in self._rehearsals() if isinstance(engine, FusedEngine) else ():
                    engine.rehearse(self, phase, source)  # type: ignore[union-attr]
            except UntraceableError as error:
                self._give_up(error)
            self._is_settled = True
        return runner

    def _give_up(self, error: UntraceableError) -> None:
        runner: FusedRunner = self.policy.runner
        try:
            runner.give_up(f"the update can't be compiled: {error}")
        except ConfigError as refusal:
            if isinstance(error.__cause__, ConfigError):  # the torch engine would raise it too, so it is no way out
                raise error.__cause__ from None
            raise refusal from error.__cause__

    def _leave_fused_engine(self, reason: str) -> None:
        """Go on with torch, whether or not the fused engine could."""
        if self.policy.runner.engine == "fused":
            self.policy.runner.give_up(reason, is_expected=True)

    def _module_seed(self) -> int:
        """What torch's generators are seeded with for the next gradient steps, on the torch engine."""
        return derive(self._settings.seed, Purpose.MODULES, self.num_updates)

    def _take_steps(self, phase: Phase, source: Minibatches) -> Stepwise[int]:
        """Take the source's gradient steps, up to one that stops, and return how many were completed."""
        engine = self._present_engine()
        if isinstance(engine, FusedEngine):
            try:
                return engine.run(self, phase, source)
            except UntraceableError as error:
                self._give_up(error)
        return (yield from self._present_engine().run(self, phase, source))  # type: ignore[misc,no-any-return]

    def _recorded_means(self) -> dict[str, float]:
        """What the gradient steps have recorded since the last call."""
        return self._engine.tallies.take_means()
