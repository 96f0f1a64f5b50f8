"""Models in several threads, and one model from several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import rollick
from rollick import PPO, RollickError

SMALL = {"n_steps": 32, "batch_size": 16, "n_epochs": 1, "backend": "inline"}


class Paused(rollick.Callback):
    """Holds `learn` at its first update until the test lets it go on."""

    def __init__(self):
        self.reached = threading.Event()
        self.may_go_on = threading.Event()

    def on_update(self, update):
        self.reached.set()
        assert self.may_go_on.wait(60)


class Dropping(nn.Sequential):
    features_dim = 8

    def __init__(self, space):
        super().__init__(nn.Linear(4, 8), nn.Dropout(0.5))


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_models_in_threads_follow_their_seeds(engine):
    def weights(seed):
        policy_kwargs = {"features_extractor_class": Dropping}
        with PPO("MlpPolicy", "CartPole-v1", seed=seed, engine=engine, policy_kwargs=policy_kwargs, **SMALL) as model:
            return model.learn(64).policy.copy_of_weights()

    alone = [weights(seed) for seed in range(4)]
    global_state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(weights, range(4))), alone)
    assert torch.equal(global_state, torch.get_rng_state())


def test_a_second_thread_may_read_a_model_but_not_train_it():
    model, paused = PPO("MlpPolicy", "CartPole-v1", seed=0, **SMALL), Paused()
    with rollick.Sampler("CartPole-v1") as sampler:
        rollout = sampler.collect(model.policy, rollick.Steps(8))
    with ThreadPoolExecutor(1) as pool:
        learning = pool.submit(model.learn, 96, paused)
        assert paused.reached.wait(60)
        for call in (lambda: model.learn(32), lambda: model.update(rollout), lambda: model.set_env("CartPole-v1")):
            with pytest.raises(RollickError, match="already running in another thread"):
                call()
        paused.may_go_on.set()
        while not learning.done():
            model.predict(np.zeros(4, np.float32))
            model.save("meanwhile.zip")
            assert rollick.load("meanwhile.zip").num_updates % 2 == 0  # never from the middle of an update
        learning.result()
    alone = PPO("MlpPolicy", "CartPole-v1", seed=0, **SMALL).learn(96)
    np.testing.assert_equal(model.policy.copy_of_weights(), alone.policy.copy_of_weights())


def test_close_from_another_thread_ends_learn_in_good_order():
    model, paused = PPO("MlpPolicy", "CartPole-v1", seed=0, **SMALL), Paused()
    with ThreadPoolExecutor(1) as pool:
        learning = pool.submit(model.learn, 10**9, paused)
        assert paused.reached.wait(60)
        paused.may_go_on.set()
        model.close()
        assert learning.result(60) is model
    assert 32 <= model.num_timesteps < 10**9
