"""A lone inline worker repeats its bound without an exchange. That must change nothing but the time."""

import gymnasium
import numpy as np
import pytest

from rollick import A2C, DQN, PPO, SAC, Callback, EnvError, Sampler, Steps
from rollick.sampling.shortcut import Shortcut

CASES = {
    "dqn": (DQN, "MlpPolicy", "CartPole-v1", {"frame_stack": 2, "n_steps": 3, "target_update_interval": 50}),
    "sac": (SAC, "MlpPolicy", "Pendulum-v1", {"batch_size": 8, "policy_kwargs": {"net_arch": [8]}}),
    "a2c": (A2C, "MlpGruPolicy", "CartPole-v1", {"normalize": True, "policy_kwargs": {"lstm_hidden_size": 4}}),
    "ppo": (PPO, "MlpPolicy", "Taxi-v4", {"n_steps": 300, "n_epochs": 1}),
}


class Meddler(Callback):
    """Does what must end the shortcut: it changes the bound, and has the environments reset."""

    def on_update(self, update):
        if update.gradient_steps and self.model.num_updates % 7 == 0:
            self.model.parts.environments.sampler.reset()
            if isinstance(self.model, A2C):
                self.model.n_steps += 1


@pytest.mark.parametrize("meddles", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_it_trains_to_the_same_bits_as_exchanges_do(case, meddles, monkeypatch):
    (algorithm, policy, env, settings), found, calls, collect = CASES[case], [], [], Shortcut.collect
    monkeypatch.setattr(Shortcut, "collect", lambda self: calls.append(1) or collect(self))
    for backend in ("thread", "inline"):
        assert not calls
        with algorithm(policy, env, n_envs=2, backend=backend, seed=0, **settings) as model:
            model.learn(1500, Meddler() if meddles else None)
            found.append((model.policy.copy_of_weights(), model.ep_info_buffer, model.num_timesteps))
    assert calls
    np.testing.assert_equal(*found)


def test_an_instance_that_another_sampler_has_stepped_is_reset_first():
    env, lengths = gymnasium.make("Pendulum-v1"), []

    class Borrower(Callback):
        def on_update(self, update):
            if self.model.num_updates == 5:
                with Sampler(env) as other:
                    other.collect("random", Steps(50))

        def on_episode_end(self, episode):
            lengths.append(episode.length)

    A2C("MlpPolicy", env, seed=0).learn(300, Borrower())
    assert lengths == [200]


def test_a_failure_names_its_step_and_ends_the_sampler():
    def make():
        steps = iter(range(99))
        return gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda r: r / (next(steps) != 42))

    model = A2C("MlpPolicy", make, seed=0)
    with np.errstate(divide="ignore"), pytest.raises(EnvError, match="at step 42: the reward is -inf"):
        model.learn(90)
    assert model.parts.environments.sampler.is_closed
