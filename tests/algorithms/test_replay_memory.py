"""Off-policy agents with an LSTM or GRU."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from replay_toys import Wander, wander_with_reals
from toys import assert_same_weights

import rollick
from rollick import DDPG, DQN, QRDQN, SAC, TD3, TQC, ConfigError, CrossQ, Rainbow, Sampler, Steps, View

CHUNKS = {"batch_size": 24, "max_seq_len": 4, "burn_in": 2}


def make(kind, policy="MlpLstmPolicy", env=None, networks=(), **settings):
    small = CHUNKS | {"learning_starts": 12, "buffer_size": 200, "seed": 0, "backend": "inline"}
    env = env or (Wander if issubclass(kind, DQN) else wander_with_reals)
    networks = {"net_arch": [12], "lstm_hidden_size": 6, **dict(networks)}
    return kind(policy, env, policy_kwargs=networks, **small | settings)


def features_by_torch(encoder, trajectory):
    """Each row's features and those of its next state, by torch's own layer over each whole episode."""
    own = []
    following = []
    for rows in np.split(np.arange(len(trajectory["t"])), np.flatnonzero(trajectory["t"] == 0)[1:]):
        observations = torch.tensor(np.concatenate([trajectory["obs"][rows], trajectory["next_obs"][rows[-1:]]]))
        features = torch.cat([observations, encoder.memory.rnn(observations)[0]], dim=1)
        own.append(features[:-1])
        following.append(features[1:])
    return torch.cat(own), torch.cat(following)


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize(("kind", "policy"), [(DQN, "MlpGruPolicy"), (DDPG, "MlpLstmPolicy")])
def test_losses_over_chunks_are_those_over_whole_episodes(kind, policy, engine):
    """The weights stand still, so each stored state is the one that the whole episode leads to."""

    def env():
        return gymnasium.make("CartPole-v1" if kind is DQN else "Pendulum-v1", max_episode_steps=17)

    model = make(kind, policy, env, {"n_lstm_layers": 2}, learning_rate=0, gamma=0.9, engine=engine)
    networks = model.policy
    with Sampler(env, backend="inline", seed=0) as sampler:
        rollout = sampler.collect(networks, Steps(60))
        metrics = model.update(rollout).metrics
    rows = rollout[0]
    drawn = model.parts.source.drawn.rows
    reward, action = torch.tensor(rows["reward"]).float(), torch.tensor(rows["action"])
    discount = 0.9 * ~torch.tensor(rows["terminated"])

    with torch.no_grad():
        if kind is DQN:
            values, next_values = map(networks.q_net.layers, features_by_torch(networks.q_net.encoder, rows))
            targets = reward + discount * next_values.amax(1)
            loss = torch.nn.functional.smooth_l1_loss(values[range(60), action][drawn], targets[drawn])
            expected = {"train/loss": loss.item()}
        else:
            best, next_best = (networks.actor.layers(x).tanh() for x in features_by_torch(networks.actor.encoder, rows))
            features, next_features = features_by_torch(networks.critic.encoder, rows)

            def value(features, action):
                return networks.critic.towers[0](torch.cat([features, action], dim=1))[:, 0]

            errors = value(features, action / 2) - reward - discount * value(next_features, next_best)
            expected = {"train/critic_loss": errors[drawn].square().mean().item()}
            expected["train/actor_loss"] = -value(features, best)[drawn].mean().item()
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=2e-6)


@pytest.mark.parametrize(
    ("kind", "policy", "networks", "own"),
    [
        (Rainbow, "MlpLstmPolicy", {}, {"noisy": False}),
        (QRDQN, "MlpGruPolicy", {"n_quantiles": 5}, {"double_q": True}),
        (SAC, "MlpLstmPolicy", {}, {"n_steps": 2, "normalize": True, "views": {"last": View("action", -1)}}),
        (TQC, "MlpGruPolicy", {"share_features_extractor": True}, {"prioritized_replay": True}),
        (CrossQ, "MlpLstmPolicy", {"optimizer_kwargs": {"eps": 1e-3}}, {"critic_only_keys": ["x"]}),
        (TD3, "MlpGruPolicy", {}, {"noise_type": "ornstein-uhlenbeck", "noise_std": 0.3}),
    ],
)
def test_both_engines_train_every_memory_alike(kind, policy, networks, own):
    models = [make(kind, policy, None, networks, engine=name, gradient_steps=3, **own) for name in ("fused", "torch")]
    before = models[0].policy.copy_of_weights()
    with Sampler(models[0].parts.environments.env, 2, backend="inline", seed=0) as sampler:
        for _ in range(2):
            rollout = sampler.collect(models[0].policy, Steps(20))
            got, expected = (model.update(rollout).metrics for model in models)
            assert got == pytest.approx(expected, rel=1e-4, abs=1e-6)
    got, expected = (model.policy.copy_of_weights() for model in models)
    for name, weight in expected.items():
        np.testing.assert_allclose(got[name], weight, atol=2e-5, err_msg=name)
        if ".rnn." in name and "target" not in name:
            assert (weight != before[name]).any(), name


@pytest.mark.parametrize(("kind", "policy"), [(DQN, "MlpGruPolicy"), (SAC, "MlpLstmPolicy")])
def test_a_run_is_the_same_when_resumed_in_processes(kind, policy):
    settings = {"n_envs": 2, "train_freq": 3, "n_steps": 2, "buffer_size": 70, "engine": "fused"}
    whole = make(kind, policy, **settings).learn(120)

    class Stop(rollick.Callback):
        def on_update(self, update):
            return self.model.num_timesteps != 54

    assert make(kind, policy, **settings).learn(120, Stop(), checkpoint_dir="run").num_timesteps == 54
    with make(kind, policy, backend="process", n_workers=2, **settings) as resumed:
        assert_same_weights(whole, resumed.learn(120, Stop(), checkpoint_dir="run"))
    resumed.save("agent")
    assert_same_weights(whole, rollick.load("agent"))


def test_predict_and_inspect_carry_the_state_of_every_memory():
    model = make(TQC, env="Pendulum-v1")
    policy = model.policy
    observations = np.random.default_rng(0).uniform(-1, 1, (5, 3)).astype("f4")
    episode = {"t": np.arange(5), "obs": observations, "next_obs": observations}
    with torch.no_grad():
        actions = policy.actor.layers(features_by_torch(policy.actor.encoder, episode)[0])[:, :1].tanh()
        of_critics = torch.cat([features_by_torch(policy.critic.encoder, episode)[0], actions], dim=1)
        values = torch.stack([tower(of_critics).mean(1) for tower in policy.critic.towers], dim=1)
    state = None
    for t, obs in enumerate(observations):
        np.testing.assert_allclose(model.inspect(obs, state, t == 0, True).q_values, values[t], atol=1e-6)
        action, state = model.predict(obs, state, t == 0, deterministic=True)
        np.testing.assert_allclose(action, 2 * actions[t], atol=1e-5)


class Cue(gymnasium.Env):
    """It shows -1 or 1 at first and then nothing. The fifth action is paid for being that number."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.choice([-1, 1])
        self.count = 0
        return np.float32([self.cue, 0]), {}

    def step(self, action):
        self.count += 1
        is_last = self.count == 5
        return np.float32([0, self.count == 4]), float(is_last and action == self.cue), is_last, False, {}


def test_dqn_learns_to_keep_a_cue():
    settings = {"learning_rate": 1e-2, "buffer_size": 2000, "target_update_interval": 50, "max_seq_len": 8}
    model = make(DQN, "MlpGruPolicy", Cue, batch_size=64, **settings).learn(2000)
    assert rollick.evaluate(model, Cue, 20, seed=1).mean == 1


@pytest.mark.parametrize(
    ("policy", "networks", "message"),
    [
        ("MlpPolicy", {"lstm_hidden_size": 8}, "only with a policy with memory"),
        ("MlpLstmPolicy", {"shared_lstm": True}, "each encoder has a memory of its own"),
        ("MlpLstmPolicy", {"burn_in": 4}, "a setting of the algorithm"),
        ("MlpGruPolicy", {"lstm_kwargs": {"bidirectional": True}}, "only 'bias' and 'dropout'"),
    ],
)
def test_bad_settings(policy, networks, message):
    with pytest.raises(ConfigError, match=message):
        SAC(policy, "Pendulum-v1", policy_kwargs=networks)


def test_an_algorithm_on_actor_critic_refuses_memory():
    class Own(rollick.OffPolicyAlgorithm):
        def loss(self, batch):
            return self.policy(batch)[1].mean()

    with pytest.raises(ConfigError, match="derive the algorithm from DQN, SAC"):
        Own("MlpLstmPolicy")
