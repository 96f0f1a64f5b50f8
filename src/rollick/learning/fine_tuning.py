"""Fine-tuning a pretrained policy: a warm-up of the critic alone, and a penalty for leaving the policy as it was."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from rollick.errors import ConfigError
from rollick.experience.table import Table
from rollick.learning.batches import RolloutBatch
from rollick.learning.epochs import Experience
from rollick.learning.learner import Learner
from rollick.learning.reference import Reference, blank_columns, divergence
from rollick.learning.rollout_source import Passes, RolloutSource
from rollick.learning.settings import PolicyGradientSettings
from rollick.learning.state import Stateful
from rollick.learning.steps import Phase
from rollick.learning.updates import Stepwise
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.distributions import Distribution
from rollick.spaces.tree import Array


def reference_penalty(learner: Learner, batch: RolloutBatch, distribution: Distribution) -> Tensor:
    """`reference_kl_coef` times the mean KL from the reference policy to `distribution`. The KL is recorded."""
    step = learner.present_step("reference_kl_coef")
    kl = divergence(batch, distribution, learner.policy)
    step.record("reference_kl", kl.detach())
    return step.now("reference_kl_coef") * kl


class FineTuningSource(RolloutSource):
    """A `RolloutSource` that honours `value_warmup_steps` and `reference_kl_coef`. With both at 0, it adds nothing."""

    def __init__(
        self,
        learner: Learner[ActorCritic],
        passes: Callable[[int], Passes],
        logged_settings: Sequence[str] = (),
    ) -> None:
        super().__init__(learner, passes, logged_settings)
        self._tuning = learner.settings_as(PolicyGradientSettings)
        self._warm_up = Phase(
            self.training.function, set_mode=self._train_critic_alone, trained=self._critic_parameters
        )
        self._reference: Reference | None = None  # made at the first update, when pretrained weights are in place
        self._warmed_steps = 0
        self._is_warming_up = False

    def train(self, data: Experience) -> Stepwise[dict[str, float]]:
        learner = self.learner
        self._is_warming_up = self._warmed_steps < self._tuning.value_warmup_steps
        if self._is_warming_up:
            self._warmed_steps += int(learner.ranks.gather(len(data.rows)).sum())
        if self._tuning.reference_kl_coef:
            if self._reference is None:
                self._reference = Reference(learner.policy)
            data = data._replace(further=self._reference.columns_for(data.table, data.rows, learner.policy.device))

        yield from self.run_epochs(self._warm_up if self._is_warming_up else self.training, data)

        metrics = learner.engine.tallies.take_means()
        if self._tuning.reference_kl_coef:
            metrics["reference_kl_coef"] = learner.now("reference_kl_coef")
        return metrics

    def update_observation_statistics(self, table: Table, rows: Array) -> None:
        if not self._is_warming_up:  # the warm-up must leave the policy's actions as they are
            super().update_observation_statistics(table, rows)

    def made_up_experience(self, n_rows: int) -> Experience:
        return super().made_up_experience(n_rows)._replace(further=blank_columns(self.learner.policy, n_rows))

    def _critic_modules(self) -> list[nn.Module]:
        """The modules that only the critic uses."""
        names = ("critic", "critic_encoder", "critic_only_encoder", "critic_memory")
        modules = [getattr(self.learner.policy, name, None) for name in names]
        return [module for module in modules if module is not None]

    def _train_critic_alone(self) -> None:
        """Put all but the critic's own modules in evaluation mode, where no buffer changes."""
        self.learner.policy.eval()
        for module in self._critic_modules():
            module.train()

    def _critic_parameters(self) -> list[nn.Parameter]:
        parameters = [parameter for module in self._critic_modules() for parameter in module.parameters()]
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        if not trained:
            raise ConfigError("value_warmup_steps trains the critic, but all of it is frozen. Unfreeze policy.critic.")
        return trained

    def saved_parts(self) -> dict[str, Stateful]:
        return {"fine_tuning": self}

    def state_dict(self) -> dict[str, Any]:
        """The reference policy, and how far the warm-up has come."""
        reference = None if self._reference is None else self._reference.state_dict()
        return {"reference": reference, "warmed_steps": self._warmed_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back `state_dict`. With either setting off, that part is forgotten, so a later stage begins anew."""
        self._warmed_steps = int(state["warmed_steps"]) if self._tuning.value_warmup_steps else 0
        self._reference = None
        if self._tuning.reference_kl_coef and state["reference"] is not None:
            self._reference = Reference(self.learner.policy)
            self._reference.load_state_dict(state["reference"])
