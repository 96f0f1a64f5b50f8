import io
import json
import warnings
import zipfile

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common import noise, utils
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import rollick
from rollick import CheckpointError, ConfigError

pytestmark = pytest.mark.filterwarnings("ignore:.*train_freq only as a pickle")

VECTOR, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (36, 36, 3), np.uint8)
TINY = spaces.Box(0, 255, (4, 5, 2), np.uint8)
NESTED = spaces.Dict(camera=IMAGE, cell=spaces.Discrete(4), gears=spaces.MultiDiscrete([2, 3]), speed=VECTOR)
CHOICE, REALS = spaces.Discrete(5), spaces.Box(np.float32([-2, 0]), np.float32([1, 5]))


class Random(gymnasium.Env):
    def __init__(self, seen=VECTOR, done=CHOICE):
        self.observation_space, self.action_space = seen, done

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(np.sum(action)), False, False, {}

    def action_masks(self):
        return np.ones(5, bool)


class Unmasked(Random):
    action_masks = property()


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, width=4):
        super().__init__(space, width)
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(space.shape)), width), nn.BatchNorm1d(width))

    def forward(self, x):
        return self.net(x)


OWN = {"features_extractor_class": Extractor, "features_extractor_kwargs": {"width": 6}}
NARROW = {"features_extractor_kwargs": {"features_dim": 8}}
LSTM = {"lstm_hidden_size": 5, "n_lstm_layers": 2}
CASES = {
    "ppo": ("PPO", "Mlp", VECTOR, CHOICE, {}, {"net_arch": None}),
    "ppo-reals": ("PPO", "Mlp", VECTOR, REALS, {}, {"net_arch": {"pi": [4], "vf": []}, "activation_fn": nn.ELU}),
    "ppo-sde": ("PPO", "Mlp", VECTOR, REALS, {"use_sde": True}, {"squash_output": True, "full_std": False}),
    "ppo-binary": ("PPO", "Mlp", spaces.MultiBinary(4), spaces.MultiBinary(3), {}, {}),
    "ppo-multi": ("PPO", "Mlp", spaces.Discrete(9), spaces.MultiDiscrete([3, 4]), {}, {}),
    "ppo-flat-pixels": ("PPO", "Mlp", TINY, REALS, {}, {}),
    "ppo-cnn": ("PPO", "Cnn", IMAGE, REALS, {}, NARROW | {"share_features_extractor": False}),
    "ppo-nested": ("PPO", "MultiInput", NESTED, REALS, {}, {"features_extractor_kwargs": {"cnn_output_dim": 8}}),
    "ppo-own": ("PPO", "Cnn", TINY, REALS, {}, OWN),
    "maskable": ("MaskablePPO", "Mlp", VECTOR, CHOICE, {}, {}),
    "lstm": ("RecurrentPPO", "MlpLstm", TINY, REALS, {}, LSTM),
    "lstm-actor": ("RecurrentPPO", "MlpLstm", VECTOR, REALS, {}, LSTM | {"enable_critic_lstm": False}),
    "a2c": ("A2C", "Mlp", VECTOR, REALS, {}, {}),
    "a2c-adam": ("A2C", "Mlp", VECTOR, CHOICE, {"use_rms_prop": False}, {}),
    "trpo": ("TRPO", "Mlp", VECTOR, REALS, {"batch_size": 8}, {}),
    "dqn": ("DQN", "Mlp", VECTOR, CHOICE, {}, {"net_arch": None}),
    "dqn-cnn": ("DQN", "Cnn", IMAGE, CHOICE, {}, NARROW | {"net_arch": None}),
    "sac": ("SAC", "Mlp", VECTOR, REALS, {}, {"net_arch": {"pi": [4], "qf": [5, 6]}, "n_critics": 3}),
    "sac-sde": ("SAC", "Mlp", VECTOR, REALS, {"use_sde": True, "ent_coef": 0.1}, {"log_std_init": -2}),
    "sac-shared": ("SAC", "Cnn", IMAGE, REALS, {}, NARROW | {"share_features_extractor": True}),
    "sac-flat-pixels": ("SAC", "Mlp", TINY, REALS, {}, {}),
    "td3": ("TD3", "Mlp", VECTOR, REALS, {}, {}),
    "td3-own": ("TD3", "Mlp", VECTOR, REALS, {}, OWN),
    "ddpg": ("DDPG", "Mlp", VECTOR, REALS, {}, {}),
    "qrdqn": ("QRDQN", "Mlp", VECTOR, CHOICE, {}, {"n_quantiles": 3}),
    "qrdqn-own": ("QRDQN", "Mlp", VECTOR, CHOICE, {}, OWN | {"n_quantiles": 2}),
    "tqc": ("TQC", "Mlp", VECTOR, REALS, {"top_quantiles_to_drop_per_net": 1}, {"n_quantiles": 4, "n_critics": 3}),
    "crossq": ("CrossQ", "Mlp", VECTOR, REALS, {}, {"renorm_warmup_steps": 5}),
    "crossq-flat-pixels": ("CrossQ", "Mlp", TINY, REALS, {"use_sde": True}, {"batch_norm_momentum": 0.5}),
}


def trained(case, steps=16, **more):
    """SB3's agent, saved as theirs.zip, with its environment and our class for it."""
    name, policy, seen, done, settings, kwargs = CASES[case]
    kind = getattr(sb3, name, None) or getattr(sb3_contrib, name)
    ours = getattr(rollick, "PPO" if "PPO" in name else name)
    off = {"buffer_size": 50, "learning_starts": 4, "batch_size": 4}
    sizes = off if name in ("DQN", "SAC", "TD3", "DDPG", "QRDQN", "TQC", "CrossQ") else {"n_steps": 8}
    sizes |= {"batch_size": 8, "n_epochs": 2} if "PPO" in name else {}
    env = (Random if name == "MaskablePPO" else Unmasked)(seen, done)
    options = sizes | settings | {"policy_kwargs": {"net_arch": [6, 5]} | kwargs, "seed": 0} | more
    with torch.random.fork_rng():
        theirs = kind(f"{policy}Policy", env, **options).learn(steps)
    theirs.save("theirs")
    return theirs, env, ours


def rewritten(**members):
    with zipfile.ZipFile("theirs.zip") as old, zipfile.ZipFile("edited.zip", "w") as new:
        for name in old.namelist():
            new.writestr(name, members.get(name.removesuffix(".pth"), lambda content: content)(old.read(name)))
    return "edited.zip"


@pytest.mark.parametrize("case", CASES)
def test_the_actions_are_the_same_and_training_goes_on(case):
    theirs, env, kind = trained(case)
    with torch.no_grad(), torch.random.fork_rng():  # so that actions depend on the observation
        torch.manual_seed(0)
        for parameter in theirs.policy.parameters():
            parameter += torch.randn_like(parameter) * 1.5 / parameter[0].numel() ** 0.5 * (parameter.ndim > 1)
    theirs.save("theirs")
    own = {"features_extractor_class": Extractor} if "own" in case else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*afresh")
        model = kind.from_sb3("theirs", env=env, policy_kwargs=own)
    actions, states = [], [None, None]
    masks = {"action_masks": np.array([0, 1, 1, 0, 1], bool)} if case == "maskable" else {}
    for t in range(30):
        obs = env.observation_space.sample()
        expected, states[0] = theirs.predict(obs, states[0], np.array([t == 0]), deterministic=True, **masks)
        action, states[1] = model.predict(obs, states[1], t == 0, deterministic=True, **masks)
        np.testing.assert_allclose(action, expected, atol=2e-5)
        actions.append(action)
    if case == "dqn-cnn":  # one option leads on all such noise, so the values are compared
        values = model.policy.q_net([torch.tensor(obs).permute(2, 0, 1)[None] / 255], None, None)[..., 0]
        torch.testing.assert_close(values, theirs.q_net(theirs.policy.obs_to_tensor(obs)[0]))
    else:
        assert len(np.unique(actions, axis=0)) > 1
    before = model.num_updates
    assert model.learn(8, reset_num_timesteps=False).num_timesteps == 24
    assert model.num_updates > before > 0


@pytest.mark.parametrize(
    ("case", "ours", "their_layer"),
    [
        ("ppo", ("policy", "critic.4.weight"), lambda m: (m.policy.optimizer, m.policy.value_net)),
        (
            "ppo-cnn",
            ("policy", "critic_encoder.parts.0.7.weight"),
            lambda m: (m.policy.optimizer, m.policy.vf_features_extractor.linear[0]),
        ),
        ("a2c", ("policy", "actor.4.weight"), lambda m: (m.policy.optimizer, m.policy.action_net)),
        ("dqn", ("q_net", "q_net.layers.2.weight"), lambda m: (m.policy.optimizer, m.q_net.q_net[2])),
        ("sac-shared", ("critic", "critic.towers.1.0.weight"), lambda m: (m.critic.optimizer, m.critic.qf1[0])),
        ("td3", ("actor", "actor.layers.0.weight"), lambda m: (m.actor.optimizer, m.actor.mu[0])),
        ("qrdqn", ("q_net", "q_net.layers.2.weight"), lambda m: (m.policy.optimizer, m.quantile_net.quantile_net[2])),
        ("tqc", ("critic", "critic.towers.2.4.weight"), lambda m: (m.critic.optimizer, m.critic.qf2[4])),
        ("crossq", ("critic", "critic.towers.1.4.weight"), lambda m: (m.critic.optimizer, m.critic.qf1[4])),
    ],
)
def test_critics_and_optimisers_carry_over(case, ours, their_layer):
    theirs, env, kind = trained(case)
    state = kind.from_sb3("theirs.zip", env).parts.state_dict()
    optimiser, layer = their_layer(theirs)
    np.testing.assert_array_equal(state["weights"][ours[1]], layer.weight.detach())
    assert optimiser.state[layer.weight]
    for key, value in optimiser.state[layer.weight].items():
        np.testing.assert_array_equal(state["optimisers"][ours[0]][ours[1]][key], value)


def test_settings_carry_over_and_can_be_replaced():
    _, env, _ = trained("ppo", learning_rate=utils.LinearSchedule(1e-3, 1e-5, 0.5), gamma=0.9, clip_range=0.3)
    model = rollick.PPO.from_sb3("theirs.zip", env, n_epochs=7)
    assert (model.learning_rate, model.gamma) == (rollick.LinearSchedule(1e-3, 1e-5, 0.5), 0.9)
    assert (model.clip_range, model.n_steps, model.n_epochs, model.engine) == (0.3, 8, 7, "fused")

    wandering = noise.OrnsteinUhlenbeckActionNoise(np.zeros(2), np.array([0.1, 0.25]), theta=0.3)
    theirs, env, _ = trained("sac", action_noise=wandering, tau=0.1)
    with pytest.warns(UserWarning, match="train_freq") as caught:
        model = rollick.SAC.from_sb3("theirs.zip", env)
    assert caught.pop(UserWarning).filename == __file__
    assert (model.action_noise.sigma.tolist(), model.action_noise.theta, model.tau) == ([0.1, 0.25], 0.3, 0.1)
    assert model.policy.log_ent_coef.item() == theirs.log_ent_coef.item() != 0

    theirs, env, _ = trained("dqn")
    assert rollick.DQN.from_sb3("theirs.zip", env, train_freq=4).exploration_rate == theirs.exploration_rate


def test_the_noise_of_several_environments_carries_over():
    env, normal = make_vec_env("Pendulum-v1", 2), noise.NormalActionNoise(np.zeros(1), np.full(1, 0.3))
    sb3.TD3("MlpPolicy", env, action_noise=normal, buffer_size=10, policy_kwargs={"net_arch": []}).learn(2).save("a")
    assert rollick.TD3.from_sb3("a", "Pendulum-v1").action_noise.sigma == 0.3


def test_a_pickled_schedule_is_asked_for_when_it_is_needed():
    _, env, _ = trained("ppo", clip_range=lambda progress: 0.2 * progress)
    model = rollick.PPO.from_sb3("theirs.zip", env)
    assert model.predict(np.zeros(3))[0] in CHOICE
    with pytest.raises(ConfigError, match="clip_range"):
        model.learn(8)
    assert rollick.PPO.from_sb3("theirs.zip", env, clip_range=0.1).learn(8).num_timesteps == 8


def test_pickles_are_never_read():
    theirs, env, _ = trained("ppo")

    def spoil(content):
        data = json.loads(content)
        fields = [value for value in data.values() if isinstance(value, dict) and ":serialized:" in value]
        assert len(fields) > 5
        for field in fields:
            field[":serialized:"] = "not base64, and no pickle"
        return json.dumps(data)

    obs = VECTOR.sample()
    action = rollick.PPO.from_sb3(rewritten(data=spoil), env).predict(obs, deterministic=True)[0]
    assert action == theirs.predict(obs, deterministic=True)[0]

    whole_module = io.BytesIO()
    torch.save(nn.Linear(1, 1), whole_module)
    with pytest.raises(CheckpointError, match="more than tensors"):
        rollick.PPO.from_sb3(rewritten(policy=lambda _: whole_module.getvalue()), env)


def test_what_would_act_otherwise_is_refused():
    _, env, _ = trained("td3-own")
    own = {"policy_kwargs": {"features_extractor_class": Extractor}}
    refusals = {
        "needs env": lambda: rollick.TD3.from_sb3("theirs.zip"),
        r"Use TD3\.from_sb3": lambda: rollick.DDPG.from_sb3("theirs.zip", env),
        "features_extractor_class": lambda: rollick.TD3.from_sb3("theirs.zip", env),
        "action space": lambda: rollick.TD3.from_sb3("theirs.zip", Unmasked(VECTOR, spaces.Box(-1, 1, (2,))), **own),
        "has the shape": lambda: rollick.TD3.from_sb3("theirs.zip", Unmasked(spaces.Box(0, 1, (4,)), REALS), **own),
        "can't be read": lambda: rollick.TD3.from_sb3("absent.zip", env),
        "damaged": lambda: rollick.TD3.from_sb3(rewritten(data=lambda content: content[:99]), env),
        "Rollick's own": lambda: (
            rollick.TD3("MlpPolicy", env, buffer_size=9).save("b") or rollick.TD3.from_sb3("b", env)
        ),
    }
    for message, attempt in refusals.items():
        with pytest.raises(rollick.RollickError, match=message):
            attempt()

    class Mine(sb3.ppo.MlpPolicy):
        pass

    sb3.PPO(Mine, env).save("mine")
    with pytest.raises(CheckpointError, match="policy class"):
        rollick.PPO.from_sb3("mine", env)
    masked = Unmasked(spaces.Dict(observation=VECTOR, action_mask=spaces.Box(1, 1, (5,), np.int8)))
    sb3.PPO("MultiInputPolicy", masked).save("masked")
    with pytest.raises(CheckpointError, match="another name"):
        rollick.PPO.from_sb3("masked", masked)
    shifted = Unmasked(VECTOR, spaces.Discrete(3, start=-1))
    sb3.A2C("MlpPolicy", Unmasked(VECTOR, spaces.Discrete(3))).save("shifted")
    with pytest.raises(CheckpointError, match="from 0"):
        rollick.A2C.from_sb3("shifted", shifted)


def test_missing_normalisation_is_pointed_out():
    env = VecNormalize(make_vec_env("CartPole-v1"))
    sb3.A2C("MlpPolicy", env).learn(5).save("theirs")
    with pytest.warns(UserWarning, match="VecNormalize") as caught:
        rollick.A2C.from_sb3("theirs", "CartPole-v1")
    assert caught.pop(UserWarning).filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert rollick.A2C.from_sb3("theirs", env).learn(5).num_timesteps == 5
