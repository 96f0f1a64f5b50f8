"""The base of every algorithm: what an algorithm defines, and what its gradient step can use."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rollick import checks
from rollick.algorithms.own_settings import with_own_settings
from rollick.compat.names import SB3Model
from rollick.engines.choice import ChosenEngine, ParameterGroup, choose_device, choose_runner
from rollick.engines.global_state import seeded
from rollick.engines.optimisers import OptimiserSpec
from rollick.errors import ConfigError, suggest
from rollick.files import archive
from rollick.kernels.preparing import prepare_kernels
from rollick.learning.critics import acts_by_values
from rollick.learning.learner import MEASURES_OF_PROGRESS, Learner, PolicyT
from rollick.learning.sizes import networks_within_memory
from rollick.learning.source import Source
from rollick.learning.steps import HOOKS, SOME_VALUE, single
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.blueprint import Blueprint, PolicySettings
from rollick.networks.names import resolve_policy
from rollick.networks.targets import Target
from rollick.seeding import Purpose, derive
from rollick.spaces.spec import Spec
from rollick.training.attributes import expose_settings


class Algorithm(SB3Model[PolicyT]):
    """An algorithm is a source of minibatches, networks, and losses.

    For one of your own, derive from `OnPolicyAlgorithm` or `OffPolicyAlgorithm`, which are the two sources, and define
    `loss`. To change one that Rollick has, derive from that. The constructor's arguments are those of `PPO`.

    `loss` and `train_step` are plain torch. The fused engine traces them once and runs the result, so they should
    have no effect in Python, and should read numbers that move with `now`.
    """

    called_hooks: ClassVar[tuple[str, ...]] = ("loss", "train_step")
    """Those of the methods that a user may override which this algorithm calls."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not _is_users(cls):
            return
        if cls.make_source is Algorithm.make_source:
            raise TypeError(
                f"{cls.__name__} needs a source of minibatches. Derive it from rollick.OnPolicyAlgorithm or "
                "rollick.OffPolicyAlgorithm, which are both a rollick.Algorithm."
            )
        reserved = {"parts", *MEASURES_OF_PROGRESS}.union(*map(dir, cls.__bases__))
        reserved.remove("pretrain")  # a user's setting may be older than that method
        own_settings = with_own_settings(cls, cls.settings_class, reserved)
        if own_settings is not None:
            cls.settings_class = own_settings
        _warn_of_unused_members(cls)
        if own_settings is not None:
            expose_settings(cls)
        if own_settings is not None or _defined_by_user(cls) & {*HOOKS, "build", "parameter_groups"}:
            cls.changes_training = True
        if not hasattr(cls, "name_in_files"):
            cls.name_in_files = cls.__name__

    # What an algorithm defines.

    def build(self) -> None:
        """Add networks or parameters to `self.policy`, as its attributes. Their first weights follow from the seed."""

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        """The parameters of each optimiser, by a name for `minimize`. By default one has all, but for targets."""
        targets = [module for module in self.policy.modules() if isinstance(module, Target)]
        of_targets = {parameter for target in targets for parameter in target.parameters()}
        return {"policy": [parameter for parameter in self.policy.parameters() if parameter not in of_targets]}

    def loss(self, batch: Any) -> Tensor:
        """What a gradient step makes smaller: a tensor of one number."""
        raise ConfigError(f"{type(self).__name__} defines neither loss(self, batch) nor train_step(self, batch).")

    def train_step(self, batch: Any) -> None:
        """Make one gradient step. Override this for several losses, or to move target networks."""
        loss = single("The result of loss", self.loss(batch))
        self.record("loss", loss)
        self.minimize(loss)

    # What a gradient step can use.

    def now(self, name: str) -> Tensor:
        """The present value of a numeric setting, with any schedule applied, as a tensor of one number.

        "num_timesteps" and "progress_remaining" pass too. Such a number may move without the step being traced again.
        """
        learner = self.parts.learner
        if name not in learner.settings.fields() and name not in MEASURES_OF_PROGRESS:
            known = [*learner.settings.fields(), *MEASURES_OF_PROGRESS]
            raise ConfigError(f"now knows no {name!r}. {suggest(name, known)}")
        value = learner.now(name)
        if not isinstance(value, int | float):
            raise ConfigError(f"now is for numbers, but {name} is {value!r:.80}. Read it as self.{name}.")
        if learner.step is None:
            return torch.tensor(float(value), device=learner.policy.device)
        return learner.step.now(name)

    def record(self, name: str, value: Tensor) -> None:
        """Log the mean of a tensor of one number over the update's gradient steps, as "train/" and the name."""
        if not isinstance(name, str) or not name:
            raise checks.refuse("name", name, "some text")
        value = single(f"The recorded {name!r}", value).detach()
        step = self.parts.learner.step
        if step is not None:
            step.record(name, value)

    def minimize(self, loss: Tensor, group: str | None = None) -> None:
        """Take one step of an optimiser down `loss`. Name its `group` if `parameter_groups` has several.

        The gradient is clipped to `max_grad_norm`, if there is such a setting. If it or the loss isn't finite, training
        stops with an error before the step.
        """
        learner = self.parts.learner
        groups = list(learner.engine.optimisers)
        if group is None and len(groups) == 1:
            group = groups[0]
        if group is None or group not in groups:
            raise ConfigError(
                f"minimize needs the name of a group of parameters, not {group!r}. {suggest(group, groups)}"
            )
        step = learner.present_step("minimize")
        loss = single("A loss", loss)
        anchor = learner.pretrained.anchor
        if anchor is not None and anchor.restrains(learner.engine.optimisers[group].named, step):
            loss = anchor.restrained(loss, learner.policy, step, learner.ranks)
        step.minimize(loss, group, clips="max_grad_norm" in learner.settings.fields())
        step.batch.forget()

    def every(self, period: int) -> bool:
        """True in every `period`-th gradient step of the run. A step may branch on this."""
        return self.parts.learner.present_step("every").every(checks.whole()("period", period))

    def stop_if(self, condition: Tensor) -> None:
        """End the update here if a tensor of one truth value holds. The rest of this step is left out too."""
        self.parts.learner.present_step("stop_if").stop_if(single("The condition of stop_if", condition))

    # The rest is for Rollick's own algorithms, and no part of the public interface.

    def make_source(self, learner: Learner[PolicyT]) -> Source:
        """The source of the algorithm's minibatches, for a learner that has its networks and its engine."""
        raise NotImplementedError

    def check_spaces(self, spec: Spec) -> None:
        """Refuse spaces that the algorithm can't handle."""

    def default_optimiser(self, asked: type[torch.optim.Optimizer] | None) -> OptimiserSpec:
        """The optimiser and its options, before `policy_kwargs` apply. `asked` is the class that those name."""
        return OptimiserSpec(torch.optim.Adam, {})

    def optimiser_for(self, group: str | None = None) -> OptimiserSpec:
        """The optimiser of a group of parameters, or with None the usual one."""
        policy_settings = self._policy_settings()
        asked = policy_settings.optimizer_class
        default = self.default_optimiser(asked)
        if asked is None or asked is default.kind:
            return OptimiserSpec(default.kind, {**default.options, **policy_settings.optimizer_kwargs})
        return OptimiserSpec(asked, policy_settings.optimizer_kwargs)

    def setting_is_given(self, name: str) -> bool:
        """Whether a setting isn't None. A step that asks only this isn't traced again when its number moves."""
        learner = self.parts.learner
        setting_is_given = getattr(learner.settings, name) is not None
        if learner.step is not None:
            learner.step.note_setting(name, SOME_VALUE if setting_is_given else None)
        return setting_is_given

    def can_be_anchored(self) -> bool:
        has_gradients = self.uses_replay or isinstance(self.policy, ActorCritic) or acts_by_values(self.policy)
        return has_gradients and "train_step" in self.called_hooks

    def check_settings_for(self, has_memory: bool) -> None:
        self._policy_settings()  # parsing checks them
        self.parts.settings.check_for_policy(self.name_in_files, has_memory)

    def build_for(self, spec: Spec) -> None:
        self.check_spaces(spec)
        prepare_kernels()
        parts = self.parts
        try:
            learner, added_parameters = self._make_networks(spec)
            policy = learner.policy
            self.policy = policy
            settings = parts.settings
            device = choose_device(settings.device, policy, settings.cuda_graphs)
            policy.to(device).eval()
            policy.runner = choose_runner(settings.engine, policy, self.optimiser_for(), device, settings.cuda_graphs)
            parts.make_predictor()
            learner.set_engine(ChosenEngine(policy.runner, self._checked_groups(added_parameters)))
            parts.source = self.make_source(learner)
        except BaseException:
            parts.learner = None
            for name in ("policy", "observation_space", "action_space"):
                vars(self).pop(name, None)
            raise
        parts.source.set_exploration()

    def _policy_settings(self) -> PolicySettings:
        policy_class = resolve_policy(self.parts.kind.policy, self.policy_base).policy_class
        return policy_class.settings_class.parse(self.parts.settings.policy_kwargs, "policy_kwargs")

    def _make_networks(self, spec: Spec) -> tuple[Learner[Any], list[str]]:
        """Make the policy, and let `build` add to it. Returns the learner, and the added parameters' names."""
        parts = self.parts
        settings = parts.settings
        policy_class, images, memory = resolve_policy(parts.kind.policy, self.policy_base)
        blueprint: Blueprint[Any, Any] = Blueprint(
            spec, self._policy_settings(), settings, settings.policy_views(), images, memory
        )
        assert settings.seed is not None
        with seeded(derive(settings.seed, Purpose.WEIGHTS), torch.device("cpu")), networks_within_memory():
            policy = policy_class(blueprint)  # type: ignore[call-arg]
            parts.learner = Learner(self, self.name_in_files, settings, parts.progress, policy)
            parameters_before = set(policy.parameters())
            attributes_before = set(vars(self))
            self.build()
        for name, value in vars(self).items():
            if name not in attributes_before and isinstance(value, nn.Module | nn.Parameter):
                raise ConfigError(
                    f"build sets self.{name}, which would be neither trained nor saved. Set self.policy.{name}."
                )
        added = [
            name
            for name, parameter in self.policy.named_parameters()
            if parameter.requires_grad and parameter not in parameters_before
        ]
        return parts.learner, added

    def _checked_groups(self, added_parameters: list[str]) -> dict[str, ParameterGroup]:
        """What `parameter_groups` gives, with names and optimisers. No parameter that `build` added may be left out."""
        named = dict(self.policy.named_parameters())
        groups = {}
        for group, parameters in self.parameter_groups().items():
            chosen = set(parameters)
            if not chosen or not chosen <= set(named.values()):
                raise ConfigError(
                    f"The group {group!r} must hold parameters of self.policy, at least one and no others."
                )
            in_order = {name: parameter for name, parameter in named.items() if parameter in chosen}
            groups[group] = ParameterGroup(in_order, self.optimiser_for(group))
        for name in added_parameters:
            if not any(name in group.parameters for group in groups.values()):
                raise ConfigError(
                    f"build adds the parameter {name}, but no optimiser has it. Override parameter_groups."
                )
        return groups


def load(path: archive.Given, env: Any = None, **settings: Any) -> Algorithm:
    """Open a saved agent of any algorithm. The arguments are those of `PPO.load`."""
    return Algorithm.load(path, env, **settings)


def _is_users(kind: type) -> bool:
    return not kind.__module__.startswith("rollick.")


def _defined_by_user(kind: type) -> set[str]:
    """The names in the bodies of a class and of its bases, as far as those are the user's."""
    return {name for base in kind.__mro__ if _is_users(base) for name in vars(base)}


def _warn_of_unused_members(kind: type[Algorithm]) -> None:
    """Warn of methods and attributes in a user's class that look as if they changed training, and don't."""
    hooks = _defined_by_user(kind).intersection(HOOKS)
    unused = sorted(hooks - set(kind.called_hooks))
    if unused and ("train_step" in unused or len(unused) == len(hooks)):  # or else one of the user's may call them
        wanted = " or ".join(kind.called_hooks)
        message = f"{kind.__name__} defines {unused[-1]}, which its base never calls. Define {wanted}."
        warnings.warn(message, stacklevel=4)
    for name in kind.settings_class.fields().keys() & vars(kind).keys():
        if not isinstance(vars(kind)[name], dataclasses.Field):
            remedy = f"For another default, write {name} = rollick.setting(...)."
            warnings.warn(f"{kind.__name__}.{name} hides that setting, and training ignores it. {remedy}", stacklevel=4)
