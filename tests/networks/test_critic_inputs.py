"""Critics that see more than the actor network: `central_critic` and `critic_only_keys`."""

import functools

import gymnasium
import lightning
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hidden_states import Informed, Stateless, Weather
from toys import assert_same_weights

import rollick
from rollick import A2C, DQN, PPO, SAC, TD3, TQC, TRPO, Callback, ConfigError, CrossQ, Sampler, Steps, View
from rollick.integrations.lightning import AgentModule, EnvDataModule
from rollick.integrations.onnx import export

SMALL = {"n_envs": 2, "n_steps": 16, "batch_size": 16, "n_epochs": 2, "seed": 0, "backend": "inline"}
MEMORY = {"policy_kwargs": {"lstm_hidden_size": 8, "net_arch": [8]}}
NARROW = {"policy_kwargs": {"net_arch": [16]}}
STEERED = functools.partial(Informed, is_continuous=True)


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_update(self, update):
        return self.model.num_timesteps < self.step


class Drifting(Weather):
    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize(
    ("env", "settings", "is_informed"),
    [
        (Weather, {"central_critic": True}, True),
        (Weather, {}, False),
        (Informed, {"critic_only_keys": ["hidden"]}, True),
    ],
)
def test_the_critic_explains_what_the_actor_cannot_see(env, settings, is_informed):
    with PPO("MlpPolicy", env, gamma=0.0, learning_rate=0.01, engine="fused", **NARROW, **SMALL, **settings) as model:
        explained = model.learn(400).logger.name_to_value["train/explained_variance"]
    assert explained > 0.9 if is_informed else explained < 0.3


def test_advantages_come_from_the_values_of_the_states_acted_in_and_of_the_final_ones():
    settings = {"n_steps": 6, "gamma": 0.5, "gae_lambda": 0.0, "policy_kwargs": {"net_arch": []}}
    with (
        A2C("MlpPolicy", Weather, central_critic=True, seed=0, **settings) as model,
        Sampler(Weather, central_state=True, seed=0) as sampler,
    ):
        with torch.no_grad():  # the value is 10 t, read from the state, plus the agent's number
            model.policy.critic[0].weight[:] = torch.tensor([0.0, 1.0, 10.0, 0.0])
        rollout = sampler.collect(model.policy, Steps(6))
        (table,) = rollout.tables
        data = model.parts.source.with_targets(table, table.rows(0))
    steps = np.array([0, 1, 2, 3, 0, 1])
    value = np.concatenate([10 * steps, 10 * steps + 1])
    np.testing.assert_allclose(data.value, value)
    np.testing.assert_allclose(data.returns, table["reward"][table.rows(0)] + 0.5 * (value + 10), rtol=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "policy", "env", "settings"),
    [
        (PPO, "MlpLstmPolicy", "classic/tictactoe-v3", SMALL | MEMORY | {"pool_size": 2, "pool_every": 32}),
        (PPO, "MlpPolicy", Weather, SMALL | NARROW | {"n_steps": 7, "normalize": True, "frame_stack": 2}),
        (TD3, "MlpPolicy", Drifting, NARROW | {"learning_starts": 8, "batch_size": 8, "normalize": True, "seed": 0}),
    ],
)
def test_a_central_critic_resumes_exactly(algorithm, policy, env, settings):
    def trained(*callbacks, **arguments):
        with algorithm(policy, env, central_critic=True, engine="fused", **settings) as model:
            return model.learn(96, list(callbacks), **arguments)

    assert trained(StopAt(30), checkpoint_dir="run").num_timesteps < 96
    assert_same_weights(trained(checkpoint_dir="run"), trained())


def test_it_is_the_same_on_other_backends_and_nearly_so_on_torch():
    def trained(**settings):
        with PPO("MlpPolicy", Stateless, central_critic=True, normalize=True, **NARROW, **SMALL | settings) as model:
            return model.learn(64)

    fused = trained()
    assert_same_weights(fused, trained(backend="process", n_workers=2))
    torch.testing.assert_close(
        trained(engine="torch").policy.state_dict(), fused.policy.state_dict(), rtol=0, atol=1e-4
    )
    counts = fused.policy.inputs.moments[0]
    assert counts.round().tolist() == [128] * (2 + 4) + [0] * 2  # its own observation, both agents', and who is there


def test_lightning_gives_the_weights_of_learn():
    def make():
        return PPO("MlpPolicy", Weather, central_critic=True, normalize=True, engine="torch", **NARROW, **SMALL)

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    with make() as fitted, make() as learnt:
        lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(AgentModule(fitted), EnvDataModule())
        assert_same_weights(fitted, learnt.learn(64))


def test_a_saved_agent_acts_without_the_state_and_trains_only_with_its_own():
    class Blind(Weather):
        def state(self):
            raise AssertionError

    with TRPO("MlpPolicy", Weather, central_critic=True, n_steps=16, seed=0, engine="fused", **NARROW) as model:
        model.learn(16).save("agent.zip")
    obs = np.float32([1, 0])
    with rollick.load("agent.zip") as loaded:
        assert_same_weights(model, loaded)
        assert list(loaded.inspect(obs)) == ["probs", "log_prob"]
        assert loaded.predict(obs, deterministic=True)[0] == model.inspect(obs).probs.argmax()
        assert rollick.evaluate(loaded, Blind, 2).lengths.tolist() == [4, 4]
        with pytest.raises(ConfigError, match=r"The game has the central state Box.*\(3,\)"):
            loaded.learn(16, env=functools.partial(Weather, state_size=3))
        with Sampler(Weather) as sampler, pytest.raises(ConfigError, match="central_state=True"):
            loaded.update(sampler.collect(loaded.policy, Steps(4)))
        with Sampler(Weather, central_state=True) as sampler:
            assert loaded.update(sampler.collect(loaded.policy, Steps(4))).gradient_steps


def test_a_learner_without_a_central_critic_plays_beside_one():
    def trained(*callbacks, **arguments):
        lead = PPO(central_critic=True, **NARROW, **SMALL)
        other = DQN(learning_starts=8, batch_size=8, seed=0, **NARROW)
        with lead:
            lead.learn(96, list(callbacks), env=Weather, players={"a": lead, "b": other}, **arguments)
        return lead, other

    trained(StopAt(30), checkpoint_dir="run")
    for resumed, whole in zip(trained(checkpoint_dir="run"), trained(), strict=True):
        assert_same_weights(resumed, whole)
    with DQN() as lead, pytest.raises(ConfigError, match="Call learn on a model that has it"):
        lead.learn(8, env=Weather, players={"a": lead, "b": PPO(central_critic=True)})


@pytest.mark.parametrize(
    ("algorithm", "policy", "env", "settings"),
    [
        (PPO, "MlpGruPolicy", Informed, SMALL | MEMORY | {"frame_stack": 2}),
        (SAC, "MlpPolicy", STEERED, NARROW | {"learning_starts": 8, "views": {"last": View("obs/hidden", -1)}}),
    ],
)
def test_predict_and_onnx_need_no_critic_only_keys(algorithm, policy, env, settings):
    with algorithm(policy, env, critic_only_keys=["hidden"], normalize=True, engine="fused", **settings) as model:
        model.learn(32)
    export(model, "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    shapes = {entry.name: entry.shape for entry in session.get_inputs()}
    assert [name for name in shapes if name.startswith("obs")] == ["obs/seen"]

    instance = env()
    obs, _ = instance.reset(seed=0)
    state = None
    graph_state = np.zeros((1, shapes.get("state", [1, 0])[1]), np.float32)
    for step in range(3):
        own = {key: value for key, value in obs.items() if key != "hidden"}
        whole = model.inspect(obs, state, step == 0, deterministic=True)
        partial = model.inspect(own, state, step == 0, deterministic=True)
        assert set(whole) - set(partial) in ({"value"}, {"q_values"})
        assert partial.log_prob == whole.log_prob
        action, state = model.predict(own, state, step == 0, deterministic=True)
        assert action == whole.action

        given = {"obs/seen": obs["seen"][None], "state": graph_state, "action_mask": np.array([[False, True, True]])}
        graph_action, *rest = session.run(None, {name: given[name] for name in shapes})
        np.testing.assert_allclose(graph_action[0], action, atol=1e-5)
        graph_state = rest[0] if rest else graph_state
        obs, *_ = instance.step(action)


@pytest.mark.parametrize("algorithm", [TD3, TQC, CrossQ])
def test_off_policy_critics_learn_from_their_own_keys(algorithm):
    settings = NARROW | {"gamma": 0.0, "learning_rate": 0.01, "learning_starts": 50, "batch_size": 32, "seed": 0}
    with algorithm("MlpPolicy", STEERED, critic_only_keys="hidden/weather", engine="fused", **settings) as model:
        model.learn(400)
    obs, _ = STEERED().reset(seed=0)
    for weather in (-0.5, 0.5):
        obs["hidden"]["weather"] = np.float32([weather])
        np.testing.assert_allclose(model.inspect(obs).q_values, [weather] * 2, atol=0.15)


def test_an_extractor_gets_only_the_actors_keys_and_a_hidden_image_is_convolved():
    class Extractor(torch.nn.Module):
        features_dim = 3

        def __init__(self, space):
            super().__init__()
            assert list(space) == ["seen"]

        def forward(self, obs):
            return obs["seen"]

    def make():
        env = STEERED()
        space = spaces.Dict(seen=env.observation_space["seen"], map=spaces.Box(0, 255, (3, 3, 1), np.uint8))
        return gymnasium.wrappers.TransformObservation(
            env, lambda obs: {"seen": obs["seen"], "map": np.full((3, 3, 1), 99, np.uint8)}, space
        )

    policy_kwargs = {"features_extractor_class": Extractor}
    settings = SMALL | {"critic_only_keys": ["map"], "value_warmup_steps": 32, "engine": "torch"}
    with PPO("MultiInputPolicy", make, policy_kwargs=policy_kwargs, **settings) as model:
        before = model.policy.critic_only_encoder.parts[0][0].weight.clone()
        assert not torch.equal(model.learn(32).policy.critic_only_encoder.parts[0][0].weight, before)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Informed, {"critic_only_keys": ["hiden"]}, "Did you mean 'hidden'"),
        (Informed, {"critic_only_keys": ["action_mask"]}, "acting needs the mask"),
        (Informed, {"critic_only_keys": ["hidden", "seen"]}, "nothing to learn from besides"),
        (Informed, {"critic_only_keys": [0]}, "a list of the observation's keys"),
        ("CartPole-v1", {"critic_only_keys": ["speed"]}, "make it a Dict"),
        ("CartPole-v1", {"central_critic": True}, "has one agent"),
    ],
)
def test_bad_settings_are_refused(env, settings, message):
    with pytest.raises(ConfigError, match=message):
        PPO("MlpPolicy", env, **settings)
