"""Memory, exploration, encoders and policies of the user's."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from torch import nn
from toys import Counter
from worlds import Strict

import rollick
from rollick import PPO, ActorCritic, CheckpointError, ConfigError, Sampler, Steps, View
from rollick.networks.recurrent import Recurrent, state_width

TWO = spaces.Discrete(2)
ENGINES = pytest.mark.parametrize("engine", ["fused", "torch"])


def collect(model, env, steps, n_envs=None):
    """A rollout of the model's policy, with this many steps of each environment."""
    with Sampler(env, n_envs, backend="inline", seed=0) as sampler:
        return sampler.collect(model.policy, Steps(steps))


def features_of(model, rollout):
    """What the model's encoder makes of every row of a rollout."""
    table = rollout.tables[0]
    batch = model.policy.batch_reader(table)(table.rows())
    return model.policy.encoder(model.policy.inputs(batch))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("layers", [1, 2])
def test_padding_reaches_neither_outputs_nor_gradients(kind, layers):
    """Chunks side by side give what each gives alone, step by step."""
    torch.manual_seed(0)
    memory = Recurrent(kind, inputs=3, hidden=4, layers=layers, options={})
    x = torch.randn(8, 3)
    states = torch.randn(8, state_width(kind, 4, layers))
    weights = torch.randn(8, 4)
    alone = []
    for first, length in ((0, 1), (1, 5), (6, 2)):
        state = states[first, None]
        for row in range(first, first + length):
            output, state = memory.step(x[row, None], state)
            alone.append(output)
    stepped = torch.cat(alone)
    unrolled = memory(x, states, opens=torch.tensor([1.0, 1, 0, 0, 0, 0, 1, 0]))
    torch.testing.assert_close(stepped, unrolled)
    gradients = [torch.autograd.grad((y * weights).sum(), memory.parameters()) for y in (stepped, unrolled)]
    torch.testing.assert_close(*gradients)


def test_every_row_is_trained_once_in_chunks_that_start_anew_with_each_episode():
    model = PPO("MlpLstmPolicy", Counter, max_seq_len=3, policy_kwargs={"lstm_hidden_size": 4})
    table = collect(model, lambda: Counter(7), 17, n_envs=2).tables[0]
    data, chunks = model.parts.source.with_targets(table, table.rows()), []
    for minibatch in model.parts.source.epochs.batches(data, 34, np.random.default_rng(0)):
        obs, state = minibatch["obs"][:, 0], minibatch["last_state_16"]
        assert (state.any(dim=1) <= (obs > 0)).all()
        chunks += [chunk.tolist() for chunk in obs.tensor_split(minibatch.opens.nonzero()[1:, 0])]
    assert sorted(chunks) == 6 * [[0, 1, 2]] + 4 * [[3, 4, 5]] + 4 * [[6]]
    assert [len(m.old_values) for m in model.parts.source.epochs.batches(data, 10, np.random.default_rng(0))] == [
        10,
        10,
        10,
        4,
    ]


class Recall(Counter):
    """Shows a sign, and then nothing. The third action earns 1 if it matches the sign."""

    observation_space = spaces.Box(-1, 1, (1,))

    def reset(self, **options):
        super().reset(**options)
        self.sign = self.np_random.integers(2)
        return np.float32([2 * self.sign - 1]), {}

    def step(self, action):
        self.count += 1
        is_last = self.count == 3
        reward = float(is_last and action == self.sign)
        return np.zeros(1, np.float32), reward, is_last, False, {}


@pytest.mark.parametrize(
    ("policy", "settings", "score"),
    [("MlpLstmPolicy", {}, 1), ("MlpGruPolicy", {}, 1), ("MlpPolicy", {"frame_stack": 3}, 1), ("MlpPolicy", {}, 0.5)],
)
def test_only_memory_recalls(policy, settings, score):
    options = {"net_arch": [16]} | ({} if policy == "MlpPolicy" else {"lstm_hidden_size": 8})
    settings = settings | {"n_envs": 16, "n_steps": 8, "n_epochs": 4, "learning_rate": 0.01, "seed": 0}
    model = PPO(policy, Recall, policy_kwargs=options, **settings).learn(1500)
    assert rollick.evaluate(model, Recall, 200, seed=0, n_envs=50).mean == pytest.approx(score, abs=0.1)


class Still(Counter):
    """Always shows a 1, so that a policy's actions differ only by its noise."""

    action_space = spaces.Box(-3, 5, (1,))

    def step(self, action):
        return np.ones(1, np.float32), *super().step(action)[1:]

    def reset(self, **options):
        return super().reset(**options)[0] + 1, {}


@pytest.mark.parametrize(("period", "draws"), [(4, 3), (-1, 1)])
@ENGINES
def test_state_dependent_noise_is_kept_for_its_period_and_has_the_deviation_it_claims(engine, period, draws):
    settings = {"use_sde": True, "sde_sample_freq": period, "learning_rate": 0, "n_epochs": 1, "seed": 0}
    model = PPO("MlpPolicy", Still, engine=engine, **settings)
    with Sampler(Still, 400, backend="inline", seed=0) as sampler:
        rollout = sampler.collect(model.policy, Steps(12))
        model.update(rollout)
        later = sampler.collect(model.policy, Steps(1))
    actions = np.array([t["action"][:, 0] for t in rollout])
    assert {len(np.unique(row)) for row in actions} == {draws}
    assert all(t["action"][0, 0] not in row for t, row in zip(later, actions, strict=True))
    claimed_entropy = -np.mean([t["log_prob"] for t in rollout])
    assert claimed_entropy == pytest.approx(0.5 * np.log(2 * np.pi * np.e * actions.var()), abs=0.1)


@ENGINES
def test_a_squashed_action_stays_within_its_limits_and_has_torchs_density(engine):
    model = PPO("MlpPolicy", Still, engine=engine, policy_kwargs={"squash_output": True}, seed=0)
    model.policy.actor[-1].weight.data.zero_()
    trajectory = collect(model, Still, 200)[0]
    unit = (trajectory["action"][:, 0].astype(float) - 1) / 4
    assert 0.9 < abs(unit).max() < 1
    reference = torch.distributions.TransformedDistribution(
        torch.distributions.Normal(0.0, 1.0), torch.distributions.TanhTransform()
    )
    np.testing.assert_allclose(trajectory["log_prob"], reference.log_prob(torch.from_numpy(unit)), atol=2e-3)


@ENGINES
def test_a_squashed_action_at_its_limit_has_one_density_in_acting_and_training(engine):
    options = {"squash_output": True, "log_std_init": 1.7}
    settings = {"n_steps": 256, "learning_rate": 0, "clip_range": 1e-5, "seed": 0}
    model = PPO("MlpPolicy", Still, engine=engine, policy_kwargs=options, **settings)
    assert model.learn(256).logger.name_to_value["train/clip_fraction"] == 0


@pytest.mark.parametrize("shape", [(3, 40, 44), (40, 44, 3), (40, 40, 1), (40, 44)])
def test_the_convolutions_are_sb3s_on_stacked_frames_with_channels_anywhere(shape):
    env = Strict(spaces.Box(0, 255, shape, np.uint8), TWO)
    model = PPO("CnnPolicy", env, frame_stack=2, policy_kwargs={"features_extractor_kwargs": {"features_dim": 9}})
    rollout = collect(model, env, 4)
    frames = rollout[0]["frames"]
    assert frames.dtype == np.uint8
    has_channels_last = len(shape) == 3 and shape[0] == 40
    if has_channels_last:
        frames = np.moveaxis(frames, -1, 2)
    pixels = torch.tensor(frames).reshape(4, -1, *frames.shape[-2:])
    space = spaces.Box(0, 255, pixels.shape[1:], np.uint8)
    reference = NatureCNN(space, 9)
    for theirs, mine in zip(reference.parameters(), model.policy.encoder.parameters(), strict=True):
        theirs.data.copy_(mine)
    torch.testing.assert_close(features_of(model, rollout), reference(preprocess_obs(pixels, space)))


def test_sb3s_own_extractor_gets_what_sb3_would_give_it():
    space = spaces.Dict(
        image=spaces.Box(0, 255, (1, 36, 36), np.uint8),
        matrix=spaces.Box(-1, 1, (2, 3)),
        one=spaces.Discrete(3),
        several=spaces.MultiDiscrete([2, 3]),
        bits=spaces.MultiBinary(2),
    )
    env = Strict(space, TWO, "obs")
    model = PPO("MultiInputPolicy", env, n_steps=8, policy_kwargs={"features_extractor_class": CombinedExtractor})
    rollout = collect(model.learn(8), env, 4)
    obs = {key: torch.tensor(value) for key, value in rollout[0]["obs"]["observation"].items()}
    torch.testing.assert_close(features_of(model, rollout), model.policy.encoder.extractor(preprocess_obs(obs, space)))
    assert model.engine == "fused"


class Noisy(BaseFeaturesExtractor):
    """An extractor with running statistics and dropout. It may claim another width than it has."""

    def __init__(self, observation_space, features_dim=6, claimed=None):
        super().__init__(observation_space, claimed or features_dim)
        self.net = nn.Sequential(
            nn.Linear(observation_space.shape[0], features_dim), nn.BatchNorm1d(features_dim), nn.Dropout()
        )

    def forward(self, observations):
        return self.net(observations)


@ENGINES
def test_an_extractor_of_the_users_is_seeded_saved_and_asked_for_at_loading(engine):
    options = {"features_extractor_class": Noisy, "share_features_extractor": False}
    settings = {"n_steps": 16, "policy_kwargs": options, "engine": engine, "seed": 0}
    first, second = (PPO("MlpPolicy", "Pendulum-v1", **settings).learn(32) for _ in "ab")
    np.testing.assert_equal(first.policy.copy_of_weights(), second.policy.copy_of_weights())
    first.save("agent")
    with pytest.raises(CheckpointError, match=r"features_extractor_class.*Noisy"):
        PPO.load("agent")
    loaded = PPO.load("agent", policy_kwargs={"features_extractor_class": Noisy})
    assert loaded.predict(np.ones(3), deterministic=True) == first.predict(np.ones(3), deterministic=True)


def test_an_extractor_with_the_wrong_width():
    options = {"features_extractor_class": Noisy, "features_extractor_kwargs": {"claimed": 5}}
    with pytest.raises(ConfigError, match=r"returned the shape \(1, 6\).*features_dim is 5"):
        PPO("MlpPolicy", "Pendulum-v1", policy_kwargs=options).learn(1)


@pytest.mark.parametrize(
    ("columns", "views", "returned", "message"),
    [
        ({"note": 0.0}, {}, {}, r"returns \['value'\], but declares \['note', 'value'\]"),
        ({"note": 0.0}, {}, {"note": torch.zeros(1, 2)}, "note"),
        ({"value": 0.0}, {}, {}, "'value' is used twice"),
        ({"reward": 0.0}, {}, {}, "'reward' is used twice"),
        ({}, {"past": View("note", -1)}, {}, "unknown column 'note'"),
    ],
)
def test_faults_of_a_custom_policy(columns, views, returned, message):
    members = {"columns": columns, "views": views, "remember": lambda self, features, batch: (features, returned)}
    with pytest.raises(ConfigError, match=message):
        PPO(type("Custom", (ActorCritic,), members), Counter, n_steps=4).learn(4)


@ENGINES
def test_a_view_for_training_alone_reaches_the_minibatches_and_not_the_actor(engine):
    class Peeking(ActorCritic):
        views = {"future": View("reward", 1, use="training")}  # noqa: RUF012

        def build_memory(self, n_features):
            self.offset = nn.Parameter(torch.zeros(1))
            return n_features

        def remember(self, features, batch):
            if ("future" in batch) != self.training:  # pytest's assert would lead the trace's watch into pytest
                raise AssertionError(f"The batch has {list(batch)}, with training={self.training}.")
            if "future" in batch:  # only here does the offset get a gradient
                features = (features[0], features[1] + self.offset)
            return features, {}

    model = PPO(Peeking, Counter, n_steps=4, engine=engine, seed=0).learn(4)
    assert model.policy.offset != 0
