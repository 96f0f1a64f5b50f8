"""Off-policy training under a VecNormalize that is still learning its statistics."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan, VecNormalize

import rollick
from rollick import DQN, ConfigError


class Counting(gym.Env):
    """Episodes of three steps. Step t shows 100 t, and pays 7 t."""

    observation_space = gym.spaces.Box(0, 300, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([100 * self.t]), 7.0 * self.t, False, self.t == 3, {}


class Recording(DQN):
    def loss(self, batch):
        self.record("lowest_obs", batch["obs"].min())
        self.record("highest_next_obs", batch.next["obs"].max())
        self.record("highest_reward", batch.rewards.max())
        return super().loss(batch)


def wrapped(**options):
    return VecNormalize(DummyVecEnv([Counting] * 2), **options)


def small(kind, env, **settings):
    return kind("MlpPolicy", env, learning_starts=8, batch_size=256, train_freq=2, seed=0, **settings)


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_replay_is_raw_and_draws_have_the_latest_statistics(engine):
    env = wrapped(clip_obs=1.5)
    model = small(Recording, env, engine=engine)
    assert model.engine == engine  # this traces the step before any wrapper is in use
    model.learn(20).learn(20)

    rows = model.replay_buffer.sample(200)
    seen = set(zip(rows["obs"][:, 0].tolist(), rows["reward"].tolist(), rows["next_obs"][:, 0].tolist(), strict=True))
    assert seen == {(0, 7, 100), (100, 14, 200), (200, 21, 300)}
    logged = model.logger.name_to_value
    assert logged["train/lowest_obs"] == pytest.approx(env.normalize_obs(np.float32([0]))[0], rel=1e-5)
    assert logged["train/highest_next_obs"] == env.normalize_obs(np.float32([300]))[0] == 1.5
    assert logged["train/highest_reward"] == pytest.approx(env.normalize_reward(np.float32([21]))[0], rel=1e-5)


def test_stacked_frames_are_normalised_too():
    class Frames(DQN):
        def loss(self, batch):
            self.record("highest", batch.next["frames"].max())
            return super().loss(batch)

    env = wrapped()
    model = small(Frames, env, frame_stack=2).learn(40)
    assert model.logger.name_to_value["train/highest"] == pytest.approx(
        env.normalize_obs(np.float32([300]))[0], rel=1e-5
    )


def test_the_wrapper_can_be_saved_meanwhile_and_is_left_as_it_was():
    class Saving(rollick.Callback):
        def on_update(self, update):
            self.model.get_vec_normalize_env().save("statistics.pkl")

    env = wrapped()
    small(DQN, env).learn(12, Saving())
    assert VecNormalize.load("statistics.pkl", DummyVecEnv([Counting])).obs_rms.count == env.obs_rms.count
    assert "step_wait" not in vars(env.venv)


def test_freezing_the_wrapper_keeps_replay_raw_and_another_environment_is_refused():
    env = wrapped()
    model = small(DQN, env).learn(12)
    env.training = False
    assert set(model.learn(12).replay_buffer.sample(99)["reward"].tolist()) == {7, 14, 21}
    with pytest.raises(ConfigError, match="raw values"):
        model.learn(12, env=DummyVecEnv([Counting] * 2))
    assert all(torch.isfinite(parameter).all() for parameter in model.policy.parameters())


@pytest.mark.parametrize(
    ("make_env", "settings", "message"),
    [(lambda: VecCheckNan(wrapped()), {}, "outermost"), (wrapped, {"normalize": True}, "normalize can't")],
)
def test_what_cannot_be_honoured_is_refused(make_env, settings, message):
    with pytest.raises(ConfigError, match=message):
        small(DQN, make_env(), **settings).learn(12)
