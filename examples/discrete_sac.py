"""An algorithm that Rollick doesn't ship: soft actor-critic for discrete actions (Christodoulou, 2019).

The class below is all of it. Collection, replay, masks, saving, exact resume and the fused engine come from its base.
"""

import argparse
import math

import torch
from gymnasium import spaces
from torch import nn

import rollick


class TwinQ(nn.Module):
    """Two networks that each give a value to every option."""

    def __init__(self, n_inputs, n_options, width):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(n_inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, n_options)
            )
            for _ in range(2)
        )

    def forward(self, features):
        """`[2, rows, options]`"""
        return torch.stack([tower(features) for tower in self.towers])


class DiscreteSAC(rollick.OffPolicyAlgorithm):
    """The policy's own actor chooses the actions. Expectations over them are exact sums, so nothing is sampled."""

    q_width = rollick.setting(64, "The width of the critics' hidden layers.", check=lambda n: n > 0, live=False)
    entropy_share = rollick.setting(
        0.5, "The entropy to aim at, as a share of a uniform choice's.", check=lambda share: 0 <= share <= 1
    )
    # These two are settings of the base, with other defaults.
    learning_rate = rollick.setting(1e-3)
    batch_size = rollick.setting(64)

    def build(self):
        if not isinstance(self.action_space, spaces.Discrete):
            raise rollick.ConfigError(f"DiscreteSAC needs a Discrete action space, not {self.action_space}.")
        policy = self.policy
        policy.q = TwinQ(policy.n_features, int(self.action_space.n), self.q_width)
        policy.q_target = rollick.Target(policy.q)
        policy.log_temperature = nn.Parameter(torch.tensor(math.log(0.1)))

    def parameter_groups(self):
        policy = self.policy
        return {
            "critics": policy.q.parameters(),
            "actor": [*policy.encoder.parameters(), *policy.actor.parameters()],
            "temperature": [policy.log_temperature],
        }

    def critic_loss(self, batch, temperature):
        """The squared error from `reward + discount * E[min Q_target(next, a) - temperature * log p(a)]`."""
        policy = self.policy
        with torch.no_grad():
            log_p = policy(batch.next)[0].logits
            soft_values = policy.q_target(policy.features(batch.next)).amin(0) - temperature * log_p
            targets = batch.rewards + batch.discounts * (log_p.exp() * soft_values).sum(1)
        values = policy.q(policy.features(batch).detach())
        errors = values.gather(2, batch.actions.expand(2, -1, -1))[..., 0] - targets
        batch.set_errors(errors.abs().mean(0))
        return (batch.weights * errors.square()).mean()

    def train_step(self, batch):
        policy = self.policy
        temperature = policy.log_temperature.detach().exp()

        critic_loss = self.critic_loss(batch, temperature)
        self.minimize(critic_loss, "critics")

        distribution, _ = policy(batch)
        entropy = distribution.entropy().mean()
        with torch.no_grad():
            values = policy.q(policy.features(batch)).amin(0)
        expected_value = (distribution.logits.exp() * values).sum(1).mean()
        self.minimize(-expected_value - temperature * entropy, "actor")

        aim = self.now("entropy_share") * math.log(self.action_space.n)
        self.minimize(policy.log_temperature * (entropy.detach() - aim), "temperature")

        policy.q_target.follow(policy.q, self.now("tau"))
        self.record("critic_loss", critic_loss)
        self.record("entropy", entropy)
        self.record("temperature", temperature)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000, help="training steps")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with DiscreteSAC("MlpPolicy", "CartPole-v1", seed=args.seed) as model:
        model.learn(args.steps)
    result = rollick.evaluate(model, "CartPole-v1", n_episodes=20, seed=1)
    print(f"Mean return: {result.mean:.0f}, on the {model.engine} engine")


if __name__ == "__main__":
    main()
