"""A script reaches the one set of environments that its model trains on, wherever those are."""

import os

import gymnasium
import numpy as np
import pytest
from reachable import Levelled, PickyError
from stable_baselines3.common import env_util
from toys import Counter, assert_same_weights

import rollick
from rollick import A2C, ConfigError, evaluate_policy, make_vec_env

SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "n_steps": 8}


def returns(model):
    """The return of each environment's latest episode."""
    latest = {episode.env: episode.reward for episode in model.parts.recent_episodes}
    return [latest[env] for env in sorted(latest)]


@pytest.mark.parametrize("backend", ["auto", "thread", "process", "ray"])
def test_every_method_reaches_training(backend, request):
    if backend == "ray":
        request.getfixturevalue("local_ray")
    envs = make_vec_env(Levelled, 3)
    with A2C("MlpPolicy", envs, backend=backend, n_workers=None if backend == "auto" else 2, **SMALL) as model:
        envs.set_attr("level", 1.0, indices=[0, -1])
        assert returns(model.learn(24)) == [4, 0, 4]
        assert envs.env_method("harder", by=2.0, indices=[2, 1]) == [3, 2]
        assert returns(model.learn(24)) == [4, 8, 12]
        assert (envs.get_attr("level"), envs.has_attr("level"), envs.has_attr("none")) == ([1, 2, 3], True, False)
        assert envs.env_is_wrapped(gymnasium.wrappers.TimeLimit) == [False] * 3

        with pytest.raises(AttributeError, match="none"):
            envs.get_attr("none")
        with pytest.raises(PickyError, match="valve failed with 7"):
            envs.env_method("fail")

        class Start(rollick.Callback):
            def on_training_start(self):
                self.asked = envs.get_attr("asked")

        envs.seed(10)
        envs.set_options({"start": 5})
        model.learn(24, start := Start())
        assert start.asked == [(10, 5), (11, 5), (12, 5)]

        envs.reset()
        assert envs.step([0, 0, 0])[1].tolist() == [1, 2, 3]
        assert returns(model.learn(24)) == [4, 8, 12]
        assert envs.get_attr("count") == [0, 0, 0]  # two whole episodes, so the script's was given up


def test_a_change_outlasts_a_lost_worker_and_closing():
    with A2C("MlpPolicy", Levelled, n_envs=2, n_workers=1, backend="process", max_restarts=1, **SMALL) as model:
        envs = model.learn(16).get_env()
        envs.env_method("harder")
        os.kill(envs.env_method("pid")[0], 9)
        assert envs.env_method("harder") == [2, 2]
        assert returns(model.learn(16)) == [8, 8]
        with pytest.raises(ConfigError, match="env_method"):
            envs.get_attr("harder")
        model.close()
        assert envs.get_attr("level") == [2, 2]
        assert returns(model.learn(16)) == [8, 8]


def test_a_change_in_asynchronous_training_reaches_it_and_its_checkpoint():
    class Once(rollick.Callback):
        def on_update(self, update):
            if self.model.num_updates == 2:
                self.model.get_env().env_method("harder")

    with A2C("MlpPolicy", Levelled, n_envs=2, n_workers=2, max_staleness=1, **SMALL) as model:
        model.learn(160, Once(), checkpoint_dir="run")
        assert model.ep_info_buffer[-1]["r"] == 4
    with A2C("MlpPolicy", Levelled, n_envs=2, n_workers=2, max_staleness=1, **SMALL) as model:
        assert model.learn(192, checkpoint_dir="run").get_env().get_attr("level") == [1, 1]


@pytest.mark.parametrize("n_envs", [1, 2])
def test_changes_reach_whoever_is_given_the_list(n_envs):
    envs = make_vec_env(Levelled, n_envs)
    first = A2C("MlpPolicy", envs, **SMALL).learn(16)
    envs.env_method("harder")
    first.save("agent")
    second = A2C.load("agent", env=envs)
    assert returns(second.learn(16)) == [4] * n_envs
    envs.env_method("harder")
    assert returns(first.learn(16)) == returns(second.learn(16)) == [8] * n_envs
    assert rollick.evaluate(second, envs, 2).mean == 8


def test_an_edit_of_the_instances_outlasts_their_model():
    envs = make_vec_env(Levelled, 2)
    model = A2C("MlpPolicy", envs, **SMALL)
    envs.envs[1].level = 2.0
    model.save("agent")
    del model
    assert returns(A2C.load("agent", env=envs).learn(16)) == [0, 8]


def test_two_models_on_one_environment_follow_their_seeds():
    envs = make_vec_env("CartPole-v1", 1)
    first = A2C("MlpPolicy", envs, **SMALL)
    second = A2C("MlpPolicy", envs, **SMALL)
    assert_same_weights(first.learn(64), second.learn(64))


def test_no_second_simulator_is_opened():
    made = []

    def make():
        made.append(Counter())
        return made[-1]

    envs = make_vec_env(make, 1)
    assert envs.observation_space.shape == (1,)
    model = A2C("MlpPolicy", envs, **SMALL).learn(8)
    assert evaluate_policy(model, model.get_env(), 2) == (3, 0)
    model.save("agent")
    A2C.load("agent", env=envs).learn(8)
    assert len(made) == 1


def test_training_goes_on_where_it_was_after_lending_the_environments():
    model = A2C("MlpPolicy", "CartPole-v1", n_envs=2, **SMALL)
    for _ in range(2):
        with model.get_env().lent():
            evaluate_policy(model, model.get_env(), 2)
        model.learn(48)
    assert_same_weights(model, A2C("MlpPolicy", "CartPole-v1", n_envs=2, **SMALL).learn(48).learn(48))


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_an_id_renders_as_in_sb3(backend):
    theirs = env_util.make_vec_env("CartPole-v1", 2, seed=3)
    theirs.reset()
    with A2C("MlpPolicy", "CartPole-v1", n_envs=2, n_workers=1, backend=backend, **SMALL) as model:
        model.get_env().seed(3)
        model.get_env().reset()
        np.testing.assert_array_equal(model.get_env().render("rgb_array"), theirs.render("rgb_array"))


def test_a_reset_that_takes_no_options_is_given_none():
    class SeedOnly(Counter):
        def reset(self, seed=None):
            return super().reset(seed=seed)

    assert make_vec_env(SeedOnly, 2).reset().tolist() == [[0], [0]]


def test_info_keywords_are_not_dropped_in_silence():
    with pytest.warns(UserWarning, match=r"info_keywords \['height'\].*info_keys"):
        A2C("MlpPolicy", make_vec_env(Counter, 2, monitor_kwargs={"info_keywords": ("height",)}), **SMALL)


@pytest.mark.parametrize(("plays", "count"), [(False, 16), (True, 8)])
def test_learn_starts_a_fresh_episode_in_an_instance_that_the_script_has_stepped(plays, count):
    env = Counter(99)
    model = A2C("MlpPolicy", env, **SMALL).learn(8)
    model.get_env().set_attr("length", 100)
    if plays:
        env.step(0)
    model.learn(8)
    assert env.count == count
