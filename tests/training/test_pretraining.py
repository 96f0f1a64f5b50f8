"""`pretrain`, from data sets and from functions, and the training that follows it."""

import functools

import gymnasium
import lightning
import numpy as np
import pytest
import torch
from goal_toys import Route
from gymnasium import spaces
from mpe2 import simple_spread_v4
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toys import Counter, assert_same_weights
from worlds import Strict

import rollick
from rollick import ConfigError, Dataset, Sampler, Steps, View
from rollick.integrations.lightning import AgentModule, EnvDataModule

OFFSET = np.float32([50, -20, 10, 100])
SMALL = {"net_arch": [16]}
BRIEFLY = {"n_epochs": 1, "progress_bar": False}


def offset_cartpole():
    space = spaces.Box(-np.inf, np.inf, (4,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda obs: obs + OFFSET, space)


def balance(obs):
    return ((obs - OFFSET) @ [0.1, 0.3, 3, 1] > 0).astype(np.int64)


def make(name, env, policy="MlpPolicy", **settings):
    usual = {"seed": 0, "backend": "inline", "engine": "torch", "policy_kwargs": SMALL}
    return getattr(rollick, name)(policy, env, **usual | settings)


def played(env, actor, n_steps, **options):
    with Sampler(env, 1, backend="inline", seed=1, **options) as sampler:
        return Dataset.from_rollout(sampler.collect(actor, Steps(n_steps)))


@functools.cache
def balanced():
    return played(offset_cartpole, lambda batch: balance(batch["obs"]), 1500)


class Dial(gymnasium.Env):
    """Shows a random number from -1 to 1, pays 1, and terminates after two steps. The second entry counts them."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([self.np_random.uniform(-1, 1), 0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.np_random.uniform(-1, 1), self.t % 2]), 1.0, self.t == 2, False, {}


def choosing():
    return Dial(spaces.Discrete(2, start=3))


def turning():
    return Dial(spaces.Box(2, 6, (1,)))


def test_a_cloned_rule_survives_the_normaliser_and_ppo():
    model = make("PPO", offset_cartpole, engine="fused", normalize=True, n_steps=512, policy_kwargs={})
    assert model.pretrain(balance, n_steps=3000, n_rounds=2, n_epochs=60, progress_bar=False) is model
    moments = model.policy.inputs.moments[1:].float()
    np.testing.assert_allclose(moments[0], OFFSET, atol=0.1)
    assert model.logger.name_to_value["pretrain/teacher_return"] == 500
    assert model.num_timesteps == 0
    model.learn(2048)
    assert model.logger.name_to_value["rollout/ep_rew_mean"] == 500
    torch.testing.assert_close(model.policy.inputs.moments[1:].float(), moments)


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("A2C", turning, {"policy_kwargs": {"net_arch": [16], "squash_output": True}}),
        ("TRPO", turning, {}),
        ("ARS", choosing, {}),
        ("PQN", choosing, {"n_envs": 2}),
        ("Rainbow", choosing, {"v_min": -3, "v_max": 3}),
        ("QRDQN", choosing, {"policy_kwargs": {"net_arch": [16], "n_quantiles": 3}}),
        ("TD3", turning, {}),
        ("TQC", turning, {"policy_kwargs": {"net_arch": [16], "n_quantiles": 3}}),
        ("CrossQ", turning, {}),
    ],
)
def test_each_kind_of_policy_learns_the_actions_and_their_returns(name, env, settings):
    def teacher(obs):
        return 3 + (obs[:, 0] > 0) if env is choosing else 4 + obs[:, :1]

    model = make(name, env, gamma=0.5, **settings) if name != "ARS" else make(name, env)
    data = played(env, lambda batch: teacher(batch["obs"]), 320)
    model.pretrain(data, n_epochs=30, batch_size=64, learning_rate=0.05, progress_bar=False)
    obs = np.float32([[-0.6, 0], [0.6, 0], [-0.6, 1], [0.6, 1]])
    found = model.inspect(obs, deterministic=True) if name != "ARS" else None
    np.testing.assert_allclose(model.predict(obs, deterministic=True)[0], teacher(obs), atol=0.15)
    if found is not None:
        values = found.q_values.mean(1) if found.value is None else found.value
        np.testing.assert_allclose(values, [1.5, 1.5, 1, 1], atol=0.15)
    for target in (key for key in model.policy.state_dict() if "_target.net." in key):
        weights = model.policy.state_dict()
        torch.testing.assert_close(weights[target], weights[target.replace("_target.net.", ".")])


def test_pqn_is_fitted_on_the_scale_that_it_trains_on():
    model = make("PQN", choosing, gamma=0.5, reward_scale=0.1, n_envs=2)
    data = played(choosing, lambda batch: 3 + (batch["obs"][:, 0] > 0), 320)
    model.pretrain(data, n_epochs=60, batch_size=64, learning_rate=0.02, progress_bar=False)
    np.testing.assert_allclose(model.inspect(np.float32([[0.6, 0], [0.6, 1]])).value, [0.15, 0.1], atol=0.02)


@pytest.mark.parametrize(
    ("name", "policy", "centre", "reach", "settings"),
    [
        ("PPO", "MlpPolicy", 500, 500, {"engine": "fused"}),
        ("PPO", "MlpPolicy", 300, 1, {"engine": "fused"}),
        ("PPO", "MlpPolicy", 0, 0.001, {"engine": "fused"}),
        ("PPO", "MlpPolicy", 0, 500, {"use_sde": True}),
        ("ARS", "LinearPolicy", 0, 500, {"policy_kwargs": {}}),
    ],
)
def test_real_actions_are_cloned_in_any_units(name, policy, centre, reach, settings):
    obs = np.random.default_rng(0).uniform(-1, 1, (256, 2))
    model = make(name, lambda: Dial(spaces.Box(centre - reach, centre + reach, (1,))), policy, **settings)
    data = Dataset.from_arrays(obs, centre + 0.5 * reach * obs[:, :1])
    model.pretrain(data, n_epochs=100, learning_rate=0.03, progress_bar=False)
    action, _ = model.predict(np.float32([[-0.6, 0], [0.6, 0]]), deterministic=True)
    np.testing.assert_allclose((action[:, 0] - centre) / reach, [-0.3, 0.3], atol=0.02)
    assert model.logger.name_to_value["pretrain/held_out_action_error"] < 0.02 * reach
    if name == "PPO":
        assert 0.02 < model.inspect(np.float32([0.6, 0])).std / reach < 0.06


def test_large_returns_are_reached():
    obs = np.tile([[0, 0], [0, 1]], (100, 1))
    data = Dataset.from_arrays(obs, [3] * 200, reward=[1000] * 200, terminated=obs[:, 1])
    model = make("PPO", choosing, gamma=0.5, engine="fused").pretrain(data, progress_bar=False)
    np.testing.assert_allclose(model.inspect(obs[:2]).value, [1500, 1000], rtol=0.01)


def test_a_second_call_goes_on_from_a_good_clone():
    obs = np.random.default_rng(0).uniform(-1, 1, (256, 2))
    data = Dataset.from_arrays(obs, 50 + 30 * obs[:, :1])
    model = make("PPO", lambda: Dial(spaces.Box(0, 100, (1,))))
    before = model.pretrain(data, n_epochs=30, learning_rate=0.03, progress_bar=False).policy.copy_of_weights()
    after = model.pretrain(data, learning_rate=1e-30, **BRIEFLY).policy.copy_of_weights()
    np.testing.assert_equal(after, before)


def test_a_view_of_what_the_data_lacks_is_refused():
    data = Dataset.from_arrays([0, 1], [0, 1])
    for column in ("reward", "log_prob"):
        with pytest.raises(ConfigError, match=f"view 'last' reads {column}, which the teacher's rows lack"):
            make("PPO", Counter, views={"last": View(column, -1)}).pretrain(data)
    with pytest.warns(UserWarning, match="doesn't say where its episodes end"):
        make("PPO", Counter, views={"clock": View("t")}).pretrain(data, **BRIEFLY)


def test_the_loss_is_the_likelihood_and_the_deviation_stops_at_a_tenth_of_the_teachers():
    obs = np.random.default_rng(0).uniform(-1, 1, (256, 2))
    action = 4 + obs[:, :1]
    model = make("PPO", turning, engine="fused", policy_kwargs={"net_arch": []})
    model.pretrain(Dataset.from_arrays(obs, action), held_out=0, learning_rate=0.03, progress_bar=False)
    least = 0.1 * action.std()
    assert model.policy.log_std.exp().item() == pytest.approx(least, rel=0.02)
    entropy = 0.5 * np.log(2 * np.pi * np.e * least**2)
    assert model.logger.name_to_value["pretrain/loss"] == pytest.approx(entropy, abs=0.01)
    assert "pretrain/held_out_loss" not in model.logger.name_to_value


def test_the_critic_bootstraps_at_a_time_limit_and_leaves_the_actor_alone():
    def fitted(**columns):
        model = make("PPO", Counter, gamma=0.5, policy_kwargs={"net_arch": []})
        data = Dataset.from_arrays(np.zeros(64), np.arange(64) % 3 == 0, **columns)
        return model.pretrain(data, n_epochs=500, learning_rate=0.1, progress_bar=False)

    ends = np.arange(64) % 2
    truncated = fitted(reward=np.ones(64), truncated=ends)
    assert truncated.inspect(np.zeros(1)).value == pytest.approx(2, abs=0.05)
    assert torch.equal(truncated.policy.actor[0].bias, fitted(truncated=ends).policy.actor[0].bias)


def test_noise_shows_in_the_held_out_loss_and_the_best_weights_are_kept(capsys):
    generator = np.random.default_rng(0)
    data = Dataset.from_arrays(generator.uniform(-1, 1, (60, 2)), generator.integers(3, 5, 60))
    model = make("PPO", choosing, engine="fused", policy_kwargs={}).pretrain(data, held_out=0.5, learning_rate=0.01)
    metrics = model.logger.name_to_value
    assert metrics["pretrain/held_out_loss"] > np.log(2) > metrics["pretrain/loss"] > 0.05
    assert f"held-out loss {metrics['pretrain/held_out_loss']:.4g}" in capsys.readouterr().out


def test_a_constant_feature_keeps_its_scale_and_a_small_one_beside_an_offset_is_exact():
    obs = np.tile(OFFSET, (200, 1)) + np.float32([0, 0, 0, 0.01]) * (np.arange(200, dtype=np.float32) % 2)[:, None]
    model = make("PPO", offset_cartpole, normalize="obs").pretrain(Dataset.from_arrays(obs, [0] * 200), **BRIEFLY)
    np.testing.assert_allclose(model.policy.inputs.moments[2], [1, 1, 1, obs[:, 3].var(dtype=np.float64)], rtol=1e-6)


class Recall(gymnasium.Env):
    """Shows a sign, and then zeros for three steps."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([self.sign]), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), float(action == (self.sign > 0)), self.t == 4, False, {}


class Recaller:
    """A teacher with a state, which fails if it is shown anything but whole episodes in their order."""

    def reset(self):
        self.seen = []

    def __call__(self, obs):
        assert bool(obs[0]) == (not self.seen)
        assert len(self.seen) < 4
        self.seen.append(obs[0])
        return int(self.seen[0] > 0)


MEMORY = {"policy_kwargs": {"net_arch": [], "lstm_hidden_size": 8}, "max_seq_len": 3, "engine": "fused"}


@pytest.mark.parametrize(
    ("name", "policy", "env", "settings"),
    [
        ("PPO", "MlpLstmPolicy", [Recall] * 3, MEMORY),
        ("DQN", "MlpLstmPolicy", Recall, MEMORY | {"n_envs": 2}),
        ("A2C", "MlpPolicy", Recall, {"views": {"before": View("obs", "-3:-1", pad=0)}}),
    ],
)
def test_a_teacher_with_a_state_is_cloned_into_memory_or_views(name, policy, env, settings):
    model = make(name, env, policy, **settings)
    model.pretrain(Recaller(), n_steps=300, n_rounds=2, n_epochs=30, learning_rate=0.05, progress_bar=False)
    assert model.logger.name_to_value["pretrain/held_out_accuracy"] == 1
    assert rollick.evaluate(model, Recall, n_episodes=8, seed=0).mean == 4
    model.learn(1)


def test_the_teacher_is_asked_about_states_that_only_the_clone_reaches():
    class Ledge(Counter):
        """Shows how often option 1 was taken in the episode."""

        def reset(self, **options):
            self.ones = 0
            return super().reset(**options)

        def step(self, action):
            self.ones += action
            return np.float32([self.ones]), *super().step(action)[1:]

    asked = []

    def teacher(obs):
        asked.append(obs[0])
        return 0

    model = make("DQN", Ledge, n_envs=4, exploration_final_eps=1).pretrain(teacher, n_steps=120, n_rounds=2, **BRIEFLY)
    assert set(asked[:60]) == {0}
    assert set(asked[60:]) == {0, 1, 2}
    assert len(asked) == len(model.replay_buffer) == 120
    batch = model.replay_buffer.sample(500)  # replay has what was done, and not what the teacher would have
    np.testing.assert_array_equal(batch["next_obs"][:, 0], batch["obs"][:, 0] + batch["action"])
    assert batch["action"].any()


@pytest.mark.parametrize("masks", ["obs", "info"])
def test_masks_and_nested_spaces(masks):
    def env():
        return Strict(masks=masks)

    model = make("PPO", env, "MultiInputPolicy", engine="fused" if masks == "obs" else "torch", n_steps=64)
    data = played(env, "random", 200)
    model.pretrain(data, n_epochs=1, learning_rate=1e-9, held_out=0, batch_size=200, progress_bar=False)
    amount = data.rows.action["amount"]
    of_choices = np.log(data.rows.observed["mask"].sum(1)).mean()  # the first policy is uniform over legal options
    of_reals = (0.5 * (1 + 0.1**2 + np.log(2 * np.pi * amount.var(0)))).sum()  # and has the teacher's Gaussian
    assert model.logger.name_to_value["pretrain/loss"] == pytest.approx(of_choices + of_reals, abs=0.02)
    model.learn(64)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (7, "step 0 of episode 0, action holds 7, which is outside Discrete"),
        (0.5, "action holds 0.5"),
        (np.nan, "action holds nan"),
        (None, "action is not an array of numbers"),
        ([0, 1], r"action has shape \(2,\)"),
        ((0, None), "the pair that predict returns"),
        (0, "action holds 0, which is illegal"),
    ],
)
def test_a_teachers_bad_answer_is_named(answer, message):
    model = make("PPO", lambda: Strict(spaces.Box(0, 1, (1,)), spaces.Discrete(3), masks="method"))
    with pytest.raises(ConfigError, match=message):
        model.pretrain(lambda obs: answer, **BRIEFLY)


def test_what_has_no_meaning_is_refused_before_anything_changes():
    model = make("TRPO", offset_cartpole, normalize=True)
    for data, options, message in [
        (np.zeros((3, 4)), {}, "takes a rollick.Dataset, or a function"),
        (model, {}, "To clone a model"),
        (balanced(), {"n_rounds": 2}, "only with a function"),
        (balanced(), {"held_out": 1}, "held_out=1"),
        (balanced(), {"anchor_steps": 5}, "no effect on TRPO"),
        (Dataset.from_arrays(np.zeros((3, 4)), [0, 1, 2]), {}, "row 2"),
    ]:
        with pytest.raises(ConfigError, match=message):
            model.pretrain(data, **options)
    assert_same_weights(model, make("TRPO", offset_cartpole, normalize=True))
    with pytest.raises(ConfigError, match="under a VecNormalize"):
        make("PPO", VecNormalize(DummyVecEnv([offset_cartpole]))).pretrain(balanced())
    with pytest.raises(ConfigError, match="Give it env"):
        make("DQN", None).pretrain(balance)


def test_doubtful_data_warns():
    model = make("DQN", Counter, buffer_size=10)
    with pytest.warns(UserWarning, match="row 1 of the data, obs holds -3.0, which is outside Box"):
        model.pretrain(Dataset.from_arrays([0, -3], [0, 1]), **BRIEFLY)
    with pytest.warns(UserWarning, match="doesn't say where its episodes end") as caught:
        model.pretrain(Dataset.from_arrays([0, 1], [0, 1], reward=[0, 0]), **BRIEFLY)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="Most rows of the data don't follow"):
        make("PPO", Counter, frame_stack=2).pretrain(
            Dataset.from_arrays([0, 5, 2], [0] * 3, next_obs=[1, 6, 3]), **BRIEFLY
        )
    with pytest.warns(UserWarning, match="room for only 10 of the data's 30 rows") as caught:
        model.pretrain(played(Counter, "random", 30), **BRIEFLY)
    assert caught[0].filename == __file__


def test_replay_is_shared_out_anew_for_the_environments_that_learn_is_given():
    model = make("DQN", None).pretrain(balanced(), **BRIEFLY)  # a rollout knows its spaces
    assert len(model.replay_buffer) == 1500
    assert model.exploration_rate == model.exploration_final_eps
    model.learn(12, env=[offset_cartpole] * 3)
    assert len(model.replay_buffer) == 1512


def test_a_clone_has_no_random_warm_up():
    model = make("TD3", turning).pretrain(played(turning, "random", 20), **BRIEFLY)
    model.replay_buffer.reset()
    batch = model.learn(10).replay_buffer.sample(20)
    np.testing.assert_allclose(batch["action"], model.predict(batch["obs"], deterministic=True)[0], atol=1e-5)


def test_hindsight_replay_trains_on_logged_episodes():
    settings = {"replay_buffer_class": rollick.HerReplayBuffer, "learning_starts": 0, "n_envs": 2}
    model = make("DQN", Route, "MultiInputPolicy", **settings).pretrain(played(Route, "random", 50), **BRIEFLY)
    before = model.num_updates
    model.learn(8)  # a reward that compute_reward doesn't confirm would warn
    assert (len(model.replay_buffer), model.num_updates) == (58, before + 1)


def test_a_central_critic_is_fitted_only_with_the_games_state():
    def fitted(data, **options):
        model = make("PPO", simple_spread_v4.parallel_env, central_critic=True, normalize=True)
        model.pretrain(data, **BRIEFLY | options)
        return "pretrain/value_loss" in model.logger.name_to_value, model.policy.inputs.moments[0, -1] > 1

    assert fitted(lambda obs: 1, n_steps=20, n_rounds=2) == (True, True)
    with pytest.warns(UserWarning, match="central state, which the data lacks"):
        assert fitted(played(simple_spread_v4.parallel_env, "random", 10)) == (False, False)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PPO", {"n_steps": 32, "n_epochs": 2}),
        ("DQN", {"engine": "fused", "n_envs": 2, "learning_starts": 8, "prioritized_replay": True}),
    ],
)
def test_a_run_from_a_clone_resumes_exactly_and_a_saved_agent_keeps_its_anchor(name, settings):
    def fresh():
        return make(name, offset_cartpole, normalize=True, **settings)

    def pretrained():
        return fresh().pretrain(balanced(), anchor_steps=200, **BRIEFLY)

    whole = pretrained().learn(256)
    pretrained().learn(128, checkpoint_dir="run").save("agent")
    with fresh() as resumed:  # the checkpoint holds all that pretraining left
        resumed.learn(256, checkpoint_dir="run")
    if name == "DQN":  # its priorities' weights follow the share of the run that is done, so the cut changes them
        whole = pretrained().learn(128, checkpoint_dir="other").learn(256, checkpoint_dir="other")
    assert_same_weights(whole, resumed)

    loaded = rollick.load("agent", offset_cartpole, backend="inline", engine="torch").learn(32)
    assert loaded.logger.name_to_value["train/anchor_kl"] > 0


def test_lightning_gives_a_clone_the_weights_that_learn_does():
    def pretrained():
        return make("PPO", offset_cartpole, n_steps=32, n_epochs=2).pretrain(balanced(), anchor_steps=200, **BRIEFLY)

    model = pretrained()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    lightning.Trainer(max_epochs=3, accelerator="cpu", **quiet).fit(AgentModule(model), EnvDataModule())
    assert_same_weights(model, pretrained().learn(96))


def test_a_setting_of_the_users_may_have_the_methods_name():
    class Older(rollick.PPO):
        pretrain = rollick.setting(False)

    assert Older(pretrain=True).pretrain is True


def test_frozen_parameters_stay_as_they_are():
    model = make("PPO", offset_cartpole)
    model.policy.critic.requires_grad_(False)
    model.policy.actor[0].requires_grad_(False)
    before = model.policy.copy_of_weights()
    after = model.pretrain(balanced(), **BRIEFLY).policy.copy_of_weights()
    assert [name for name in before if (before[name] != after[name]).any()] == ["actor.2.weight", "actor.2.bias"]
    model.policy.requires_grad_(False)
    with pytest.raises(ConfigError, match="all of that is frozen"):
        model.pretrain(balanced(), **BRIEFLY)
