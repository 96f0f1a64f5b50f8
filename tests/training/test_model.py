"""An agent from its making to its file and back, and what it leaves alone on the way."""

import copy
import functools
import json
import subprocess
import sys
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from toys import Counter, assert_same_weights, zeros
from worlds import HYBRID, NESTED, Strict

import rollick
from rollick import A2C, PPO, TRPO, CheckpointError, ConfigError, LinearSchedule, Sampler, Steps, View


def make():
    return gymnasium.wrappers.TimeLimit(Strict(NESTED, HYBRID, "info"), 10)


def test_every_environment_owes_a_share_of_the_episodes():
    result = rollick.evaluate(zeros, [functools.partial(Counter, n) for n in (1, 300, 7)], n_episodes=7)
    assert result.returns.tolist() == result.lengths.tolist() == [1, 1, 1, 300, 300, 7, 7]
    assert (result.mean, result.std) == pytest.approx((617 / 7, np.std(result.returns)))
    assert rollick.evaluate(zeros, Counter, n_episodes=1, n_envs=3).returns.tolist() == [3]


def test_evaluation_follows_its_seed_and_changes_nothing():
    first, second = (PPO("MlpPolicy", "Pendulum-v1", n_steps=64, normalize=True, seed=0).learn(64) for _ in range(2))
    means = [rollick.evaluate(first, "Pendulum-v1", 2, seed, deterministic=False).mean for seed in (1, 1, 2)]
    assert means[0] == means[1] != means[2]
    assert_same_weights(first.learn(64), second.learn(64))


def test_evaluation_plays_as_predict_does():
    model = PPO("MlpLstmPolicy", "CartPole-v1", policy_kwargs={"lstm_hidden_size": 8}, frame_stack=2, seed=0)

    class SameStart(gymnasium.Wrapper):
        def reset(self, **_):
            return super().reset(seed=5)

    env = SameStart(gymnasium.make("CartPole-v1"))
    (obs, _), state, length, over = env.reset(), None, 0, False
    while not over:
        action, state = model.predict(obs, state, length == 0, deterministic=True)
        obs, _, terminated, truncated, _ = env.step(action)
        length, over = length + 1, terminated or truncated
    assert rollick.evaluate(model, env, 2).lengths.tolist() == [length, length]


@pytest.mark.parametrize(
    ("algorithm", "policy", "settings"),
    [
        (PPO, "MlpPolicy", {"learning_rate": LinearSchedule(1e-2, 1e-3), "views": {"x": View("action/kind", "-2:-1")}}),
        (PPO, "MlpPolicy", {"engine": "torch", "policy_kwargs": {"activation_fn": torch.nn.ELU, "net_arch": [7]}}),
        (PPO, "MultiInputLstmPolicy", {"use_sde": True, "policy_kwargs": {"lstm_hidden_size": 4}}),
        (PPO, "MlpLstmPolicy", {"use_sde": True, "engine": "torch", "policy_kwargs": {"lstm_hidden_size": 4}}),
        (A2C, "MlpPolicy", {"frame_stack": 2}),
        (TRPO, "MlpPolicy", {"n_critic_updates": 2}),
        (TRPO, "MlpGruPolicy", {"policy_kwargs": {"lstm_hidden_size": 4}, "n_critic_updates": 2}),
    ],
)
def test_a_loaded_agent_goes_on_exactly_as_the_saved_one(algorithm, policy, settings):
    model = algorithm(policy, make, n_steps=24, normalize=True, seed=0, **settings).learn(48)
    model.save("agent")
    loaded = rollick.load("agent.zip")
    assert (type(loaded), loaded.engine, loaded.num_timesteps) == (algorithm, model.engine, 48)
    assert (loaded.num_updates, loaded.action_space) == (model.num_updates, HYBRID)
    assert rollick.evaluate(loaded, make, 3, 0).mean == rollick.evaluate(model, make, 3, 0).mean
    for agent in (model, loaded):
        agent.learn(48, reset_num_timesteps=False, env=lambda: make())
    assert_same_weights(model, loaded)


def test_one_engine_goes_on_from_the_others_file():
    model = PPO("MlpPolicy", make, n_steps=24, n_epochs=2, normalize=True, seed=0).learn(48)
    for engine in ("torch", "fused"):
        model.save("agent")
        loaded = PPO.load("agent", engine=engine)
        with Sampler(make, seed=0) as sampler:
            rollout = sampler.collect(model.policy, Steps(24))
        model.update(rollout), loaded.update(rollout)
        assert loaded.engine == engine != model.engine
        torch.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), atol=1e-5, rtol=0)
        model = loaded


def test_a_file_holds_json_and_safetensors_and_no_code():
    PPO("MlpPolicy", Counter, learning_rate=lambda left: 1e-3, n_steps=8).save("agent")
    with zipfile.ZipFile("agent.zip") as archive:
        assert {name.rpartition(".")[2] for name in archive.namelist()} == {"json", "safetensors"}
    assert PPO.load("agent").predict([0])[0] in (0, 1)
    with pytest.raises(ConfigError, match="lacks learning_rate"):
        PPO.load("agent", Counter).learn(8)
    assert PPO.load("agent", Counter, learning_rate=1e-3).learn(8).num_updates == 10
    with pytest.raises(CheckpointError, match="holds a PPO agent"):
        A2C.load("agent")
    with pytest.raises(ConfigError, match="has the observation space"):
        PPO.load("agent", "CartPole-v1")


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_copy_of_a_policy_is_independent_and_edits_to_weights_are_seen(engine):
    model = PPO("MlpPolicy", "Pendulum-v1", n_steps=8, normalize=True, engine=engine, seed=0).learn(8)
    score = functools.partial(rollick.evaluate, env="Pendulum-v1", n_episodes=1, seed=0)
    before, frozen = score(model).mean, copy.deepcopy(model.policy)
    model.predict(np.zeros(3))
    with torch.no_grad():
        model.policy.actor[-1].weight.zero_()
        model.policy.actor[-1].bias.fill_(1.5)
    assert model.predict(np.zeros(3), deterministic=True)[0] == 1.5
    assert score(frozen).mean == before != score(model).mean
    model.policy.load_state_dict(frozen.state_dict())
    assert score(model).mean == before


def test_the_environment_may_come_late_and_the_model_outlives_it():
    model = PPO("MlpPolicy", n_steps=8, n_envs=2, seed=0)
    with pytest.raises(ConfigError, match="no environment"):
        model.learn(8)
    with model:
        assert model.learn(17, env="CartPole-v1") is model
    assert (model.num_timesteps, model.num_updates) == (32, 20)
    assert_same_weights(model, PPO("MlpPolicy", "CartPole-v1", n_steps=8, n_envs=2, seed=0).learn(17))
    assert model.learn(16, reset_num_timesteps=False).num_timesteps == 48


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rat": 1}, "no setting 'learning_rat'. Did you mean 'learning_rate'"),
        ({"gamma": 1.5}, "gamma=1.5.*at most 1"),
        ({"n_steps": 0}, "n_steps=0"),
        ({"batch_size": "64"}, "batch_size='64'"),
        ({"clip_range": -1}, "clip_range=-1"),
        ({"learning_rate": np.nan}, "learning_rate=nan"),
        ({"rollout_buffer_class": list}, "does not take 'rollout_buffer_class'"),
        ({"policy": "MLPolicy"}, "Did you mean 'MlpPolicy'"),
        ({"policy": "CnnPolicy"}, "needs an image"),
        ({"policy_kwargs": {"net_ark": [8]}}, "Did you mean 'net_arch'"),
        ({"policy_kwargs": {"net_arch": [8, 0]}}, r"net_arch\[1\]=0"),
        ({"policy_kwargs": {"activation_fn": "relu"}}, "a class, not a name"),
        ({"policy_kwargs": {"lstm_hidden_size": 8}}, "only with a policy with memory"),
        ({"policy_kwargs": {"squash_output": True}}, "is for Box actions"),
        ({"use_sde": True}, "is for Box actions"),
        ({"max_seq_len": 4}, "only with a policy with memory"),
        ({"engine": "fused", "policy_kwargs": {"optimizer_class": torch.optim.Adagrad}}, "optimiser is none of"),
        ({"bound": Steps(4), "n_steps": 4}, "only with bound=None"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ConfigError, match=message):
        PPO(**{"policy": "MlpPolicy", "env": Counter} | settings)


GLOBAL_STATE = """
import json, os, random, signal, warnings
import gymnasium, numba, numpy as np, torch

# These two add warning filters of their own when they are first used.
torch.optim.Adam([torch.zeros(1)])
gymnasium.make("CartPole-v1").reset()
torch.set_num_threads(2)


def snapshot():
    return {
        "random": random.getstate(),
        "numpy": np.random.get_state()[1].tolist() + [np.random.get_state()[2]],
        "torch": torch.get_rng_state().tolist(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "warnings": list(warnings.filters),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "modes": (torch.is_grad_enabled(), torch.backends.mkldnn.enabled, np.geterr(), numba.config.CACHE_DIR),
        "environment": dict(os.environ),
    }


before = snapshot()
import rollick

for algorithm, policy in ((rollick.PPO, "MlpPolicy"), (rollick.TRPO, "MlpLstmPolicy")):
    with algorithm(policy, "CartPole-v1", n_envs=2, n_steps=8) as model:
        model.learn(16).save("agent")
    rollick.evaluate(rollick.load("agent"), "CartPole-v1", 1)
    model.predict(np.zeros(4), episode_start=True)
print(json.dumps([name for name, value in snapshot().items() if value != before[name]]))
"""


def test_global_state_is_left_alone():
    done = subprocess.run([sys.executable, "-c", GLOBAL_STATE], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == []


@pytest.mark.parametrize("part", ["actor", ""])
def test_trpo_names_a_frozen_actor(part):
    model = TRPO("MlpPolicy", Counter, n_steps=8)
    model.policy.get_submodule(part).requires_grad_(False)
    with pytest.raises(ConfigError, match="all of it is frozen"):
        model.learn(8)


def test_settings_without_an_effect_are_warned_of():
    with pytest.warns(UserWarning, match="log_std_init has no effect"):
        PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"log_std_init": -2}).close()
    with pytest.warns(UserWarning, match="normalize='obs' has no effect"):
        PPO("MlpPolicy", "FrozenLake-v1", normalize="obs").close()


@pytest.mark.parametrize("options", [{"dropout": 2}, {"dropout": "a"}, {"bias": "no"}])
def test_bad_options_of_a_memory_are_named(options):
    with pytest.raises(ConfigError, match=f"lstm_kwargs.'{next(iter(options))}'"):
        PPO("MlpLstmPolicy", "CartPole-v1", policy_kwargs={"lstm_kwargs": options})


def test_copying_a_model_names_the_way_to_do_it():
    with PPO("MlpPolicy", "CartPole-v1") as model, pytest.raises(rollick.RollickError, match="save and load"):
        copy.deepcopy(model)
