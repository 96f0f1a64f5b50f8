"""The off-policy agents reach easy goals. Each has several times the steps that it usually needs."""

import gymnasium
import pytest

import rollick
from rollick import DQN, SAC, TD3, Rainbow


class UntilGoal(rollick.Callback):
    def __init__(self, env, goal, every):
        self.env, self.goal, self.every, self.mean = env, goal, every, None

    def on_update(self, update):
        if self.model.num_timesteps % self.every == 0:
            self.mean = rollick.evaluate(self.model, self.env, 20, seed=100, n_envs=4).mean
            return self.mean < self.goal


class StrictTaxi(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("Taxi-v4"))

    def reset(self, **arguments):
        obs, self.info = self.env.reset(**arguments)
        return obs, self.info

    def step(self, action):
        assert self.info["action_mask"][action], f"{action} is illegal"
        *result, self.info = self.env.step(action)
        return *result, self.info


BRISK = {"learning_rate": 1e-3, "batch_size": 64, "target_update_interval": 250, "exploration_fraction": 0.03}
# The Zoo's settings, with a narrower network.
TUNED = {
    "learning_rate": 2.3e-3, "batch_size": 64, "learning_starts": 1000, "train_freq": 256, "gradient_steps": 128,
    "target_update_interval": 10, "exploration_fraction": 0.065, "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [128, 128]},
}  # fmt: skip
SMALL = {"learning_rate": 2e-3, "batch_size": 64, "gamma": 0.98, "tau": 0.02, "policy_kwargs": {"net_arch": [64, 64]}}


@pytest.mark.parametrize(
    ("kind", "env", "goal", "every", "settings"),
    [
        (DQN, "CartPole-v1", 475, 2048, TUNED),
        (DQN, StrictTaxi, 7, 5000, BRISK | {"gamma": 0.9, "double_q": True, "dueling": True}),
        (Rainbow, "CartPole-v1", 100, 400, {"learning_rate": 2e-3, "target_update_interval": 50, "normalize": "obs"}),
        (SAC, "Pendulum-v1", -200, 1000, SMALL),
        (TD3, "Pendulum-v1", -200, 1000, SMALL | {"noise_type": "normal", "noise_std": 0.1}),
    ],
)
def test_the_goal_is_reached(kind, env, goal, every, settings):
    with kind("MlpPolicy", env, seed=0, **settings) as model:
        model.learn(60 * every, check := UntilGoal(env, goal, every))
    assert check.mean >= goal
