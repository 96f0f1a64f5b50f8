"""SB3's everyday methods on a model."""

import copy
import io
import random
from pathlib import Path

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import callbacks
from toys import Counter, assert_same_weights

import rollick
from rollick import A2C, DQN, PPO, SAC, CheckpointError, ConfigError, RollickError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SMALL = {"policy_kwargs": {"net_arch": [8]}, "engine": "torch"}
REPLAY = SMALL | {"buffer_size": 20, "learning_starts": 4, "batch_size": 4}


def a2c(seed=0, env="CartPole-v1", **settings):
    return A2C("MlpPolicy", env, seed=seed, **SMALL | settings)


def dqn(env=Counter, **settings):
    return DQN("MlpPolicy", env, seed=0, **REPLAY | settings)


# Parameters.


@pytest.mark.parametrize("name", ["PPO", "A2C", "DQN", "SAC", "TD3"])
def test_parameters_have_sb3s_names(name):
    env = "CartPole-v1" if name == "DQN" else "Pendulum-v1"
    sizes = {} if name in ("PPO", "A2C") else {"buffer_size": 9}
    ours, theirs = (getattr(library, name)("MlpPolicy", env, **sizes) for library in (rollick, sb3))
    assert ours.get_parameters().keys() == theirs.get_parameters().keys()


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize("through", ["dict", "path", "file object"])
def test_a_model_that_is_given_parameters_acts_and_learns_like_their_owner(engine, through):
    owner = a2c(engine=engine).learn(10)
    owner.num_timesteps = 99
    other = a2c(seed=1, engine=engine).learn(10)
    given = {"dict": owner.get_parameters(), "path": "owner", "file object": io.BytesIO()}[through]
    if through != "dict":
        owner.save(given)
    other.set_parameters(given)
    assert other.num_timesteps == 10
    observations = np.random.default_rng(0).normal(size=(50, 4))
    assert (
        other.predict(observations, deterministic=True)[0] == owner.predict(observations, deterministic=True)[0]
    ).all()
    with rollick.Sampler("CartPole-v1", backend="inline", seed=0) as sampler:
        rollout = sampler.collect(owner.policy, rollick.Steps(5))
    owner.update(rollout)
    other.update(rollout)  # a step that depends on the optimiser's moments
    for name, tensor in owner.policy.state_dict().items():
        torch.testing.assert_close(other.policy.state_dict()[name], tensor, atol=1e-7, rtol=0)


def test_a_part_of_the_parameters_needs_exact_match_off():
    model = a2c()
    part = {"policy": {"actor.2.bias": np.array([-50.0, 50.0])}}
    with pytest.raises(ValueError, match=r"lack \['policy.optimizer'\]"):
        model.set_parameters(part)
    with pytest.raises(RuntimeError, match="exact_match=False"):
        model.set_parameters(model.get_parameters() | part)
    expected = copy.deepcopy(model.policy.state_dict()) | {"actor.2.bias": torch.tensor([-50.0, 50.0])}
    model.set_parameters(part, exact_match=False)
    torch.testing.assert_close(dict(model.policy.state_dict()), dict(expected))
    assert model.predict(np.zeros((9, 4)))[0].tolist() == [1] * 9
    with pytest.warns(UserWarning, match="leaves out .'action_net.bias'"):
        model.set_parameters({"policy": {"action_net.bias": torch.zeros(2)}}, exact_match=False)


def test_parameters_that_dont_fit_change_nothing():
    model = a2c().learn(5)
    before = copy.deepcopy(model.get_parameters())
    good = a2c(seed=1).learn(5).get_parameters()
    wider = a2c(policy_kwargs={"net_arch": [9]}).learn(5).get_parameters()
    for bad, message in [
        (good | {"actor": {}}, "no parameters named 'actor'"),
        (wider, "has the shape"),
        (good | {"policy.optimizer": wider["policy.optimizer"]}, "don't fit the model"),
        (good | {"policy.optimizer": {"state": {0: {}}, "param_groups": []}}, "as get_parameters gives it"),
        (good | {"policy": good["policy"] | {"actor.2.bias": torch.full((2,), torch.nan)}}, "NaN"),
    ]:
        with pytest.raises(ConfigError, match=message):
            model.set_parameters(bad)
        torch.testing.assert_close(model.get_parameters(), before, atol=0, rtol=0)


# Saving and loading.


def test_save_leaves_out_the_excluded_settings_and_warns_of_what_it_cannot_do():
    model = a2c(gamma=0.5, ent_coef=0.25, frame_stack=2)
    model.save("agent", exclude=["gamma", "ent_coef", "env", "mine"], include=("ent_coef",))
    loaded = A2C.load("agent")
    assert (loaded.gamma, loaded.ent_coef, model.gamma) == (0.99, 0.25, 0.5)
    with pytest.warns(UserWarning, match="keeps .'frame_stack'"):
        model.save("agent", exclude={"frame_stack"})
    assert A2C.load("agent").frame_stack == 2
    with pytest.warns(UserWarning, match="save_replay_buffer"):
        model.save("agent", include=["replay_buffer"])
    with pytest.raises(ConfigError, match="a list of names"):
        model.save("agent", exclude="gamma")


def test_load_takes_a_file_object_and_sb3s_harmless_arguments(capsys):
    model = a2c()
    with open("agent.bin", "wb") as file:
        model.save(file)
    with open("agent.bin", "rb") as file:
        assert_same_weights(A2C.load(file, print_system_info=True, force_reset=True), model)
    assert f"- numpy: {np.__version__}" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="fresh episodes"):
        A2C.load("agent.bin", force_reset=False)


def test_load_on_a_model_warns_that_it_makes_another():
    saved, model = a2c(), a2c(seed=1)
    saved.save("agent")
    with pytest.warns(UserWarning, match="set_parameters") as caught:
        assert_same_weights(model.load("agent"), saved)
    assert caught[0].filename == __file__
    assert_same_weights(model, a2c(seed=1))


def test_sb3s_policy_classes_stand_for_their_names():
    for algorithm in (sb3.PPO, sb3.DQN, sb3.SAC, sb3.TD3, sb3_contrib.RecurrentPPO, sb3_contrib.MaskablePPO):
        for name, policy in algorithm.policy_aliases.items():
            assert PPO(policy).parts.kind.policy == name
    A2C(sb3.a2c.MlpPolicy, "CartPole-v1", seed=0, **SMALL).save("agent")
    assert_same_weights(A2C.load("agent"), a2c())
    for policy in (type("Mine", (sb3.ppo.MlpPolicy,), {}), sb3.common.policies.BasePolicy):
        with pytest.raises(ConfigError, match="can't run here"):
            PPO(policy)


# Replay buffers.


def transitions(model):
    """The distinct (observation, next observation, truncated) in a large draw from the buffer."""
    batch = model.replay_buffer.sample(500)
    return set(
        zip(batch["obs"][:, 0].tolist(), batch["next_obs"][:, 0].tolist(), batch["truncated"].tolist(), strict=True)
    )


@pytest.mark.parametrize("settings", [{}, {"prioritized_replay": True, "frame_stack": 2, "n_envs": 2}])
def test_a_replay_buffer_comes_back_from_its_file(settings):
    model = dqn(**settings).learn(48)  # the ring has gone round
    model.save_replay_buffer("rows")
    assert [path.name for path in Path().iterdir()] == ["rows.pkl"]
    in_memory = io.BytesIO()
    model.save_replay_buffer(in_memory)
    expected = model.replay_buffer.sample(30)
    for file in ("rows", "rows.pkl", in_memory):
        other = dqn(**settings)
        other.load_replay_buffer(file)
        np.testing.assert_equal(other.replay_buffer.sample(30), expected)
    assert transitions(other.learn(8)) == {(0, 1, False), (1, 2, False), (2, 3, True)}


def test_a_loaded_buffer_keeps_its_capacity():
    dqn(env=lambda: Counter(99)).learn(28).save_replay_buffer("rows")
    model = dqn(env=lambda: Counter(99), buffer_size=50)
    with pytest.warns(UserWarning, match="was 50, and is now 20"):
        model.load_replay_buffer("rows")
    assert model.buffer_size == 20
    assert transitions(model) == {(t, t + 1, False) for t in range(8, 28)}


def test_a_buffer_that_doesnt_fit_is_refused_and_the_model_keeps_its_own():
    dqn().learn(8).save_replay_buffer("rows")
    for settings, message in [
        ({"env": "CartPole-v1"}, "observation space"),
        ({"prioritized_replay": True}, "prioritized_replay=False"),
        ({"frame_stack": 3}, "frame_stack"),
    ]:
        model = dqn(**settings).learn(4)
        with pytest.raises(CheckpointError, match=message):
            model.load_replay_buffer("rows")
        assert len(model.replay_buffer) == 4
    sb3.DQN("MlpPolicy", Counter(), buffer_size=9).save_replay_buffer("theirs")
    with pytest.raises(CheckpointError, match="pickle"):
        model.load_replay_buffer("theirs")
    with pytest.raises(ConfigError, match="no replay buffer"):
        a2c().save_replay_buffer("rows")


def test_sb3s_checkpoint_callback_saves_the_buffer():
    saver = callbacks.CheckpointCallback(1, "saved", save_replay_buffer=True)
    SAC("MlpPolicy", "Pendulum-v1", seed=0, **REPLAY).learn(3, saver)
    model = SAC.load("saved/rl_model_3_steps")
    for steps in (3, 1):  # as in SB3, a step is stored after the callback
        model.load_replay_buffer(f"saved/rl_model_replay_buffer_{steps}_steps.pkl")
        assert len(model.replay_buffer) == steps - 1


# Seeds.


@pytest.mark.parametrize(("make", "settings"), [(A2C, SMALL), (DQN, REPLAY)])
def test_set_random_seed_gives_the_run_of_a_model_with_that_seed(make, settings):
    expected, model = (make("MlpPolicy", "CartPole-v1", seed=seed, **settings) for seed in (7, None))
    model.set_parameters(expected.get_parameters())
    global_states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    model.set_random_seed(7)
    model.set_random_seed()
    assert global_states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert_same_weights(model.learn(20), expected.learn(20))
    assert model.predict(np.zeros((40, 4)))[0].tolist() == expected.predict(np.zeros((40, 4)))[0].tolist()
    with pytest.raises(RollickError, match="while learn is running"):
        model.learn(5, lambda *_: model.set_random_seed(1))
