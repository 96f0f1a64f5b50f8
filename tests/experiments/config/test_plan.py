import json
import sys
from pathlib import Path

import gymnasium
import pytest
import yaml
from torch import nn

import rollick
from rollick import ConfigError, LinearSchedule, catalogue
from rollick.experiments.config import presets
from rollick.experiments.config.plan import resolve

ENTRIES = """\
default:
  n_timesteps: !!float 3e3
  policy: 'MlpPolicy'
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 2
  policy: 'CnnPolicy'
  optimize_memory_usage: False
Acrobot-v1: &shared
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  learning_rate: lin_7e-4
  train_freq: [2, "episode"]
  policy_kwargs: "dict(net_arch=[24, 12],
                       activation_fn=nn.ELU)"
CartPole-v1:
  <<: *shared
  learning_rate: 2e-3
  env_kwargs: {sutton_barto_reward: true}
  env_wrapper:
    - rl_zoo3.wrappers.FrameSkip:
        skip: 2
    - gymnasium.wrappers.time_limit.TimeLimit:
        max_episode_steps: 3
    - gymnasium.wrappers.ReshapeObservation:
        shape: [2, 2]
Elsewhere-v0:
  <<: *shared
MountainCar-v0:
  callback: my.Callback
"""


def plan(text=None, file="x.yml", **options):
    if text is not None:
        Path(file).write_text(text)
    extras = {name: options.pop(name) for name in ("entry", "imports", "dry_run") if name in options}
    options = {name: value for name, value in ({"env": "CartPole-v1"} | options).items() if value is not None}
    return resolve(options.items(), None if text is None else Path(file), **extras)


def test_options_outrank_the_preset_which_can_be_turned_off_or_borrowed():
    tuned = plan(n_steps="16")
    assert (tuned.preset, tuned.settings["n_steps"], tuned.settings["gamma"]) == ("CartPole", 16, 0.98)
    plain = plan(preset="false")
    assert (plain.preset, plain.total_timesteps, plain.settings["gamma"]) == (None, 100_000, 0.99)
    assert plan(preset="Acrobot-v1").settings["n_envs"] == 16
    assert plan(env="FrozenLake-v1").preset is None


def test_a_file_takes_the_place_of_the_preset_unless_it_asks_for_one():
    assert plan("n_steps: 16").settings["gamma"] == 0.99
    asked = plan("preset: true\nn_steps: 16\nn_epochs: 2", n_epochs="3").settings
    assert (asked["gamma"], asked["n_steps"], asked["n_epochs"]) == (0.98, 16, 3)


def test_policy_settings_merge_key_by_key_and_leave_the_preset_as_it_was():
    merged = plan(algo="dqn", activation_fn="tanh").settings["policy_kwargs"]
    assert merged == {"net_arch": [256, 256], "activation_fn": nn.Tanh}
    assert plan(algo="dqn").settings["policy_kwargs"] == {"net_arch": [256, 256]}


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("x.yml", "algo: DQN\nsteps: 100000\nlearning_rate: 0.0003\ndueling: true\npolicy_kwargs: {net_arch: [8, 4]}"),
        ("x.yml", "Algorithm: dqn\nn_timesteps: 100_000\nlearning-rate: 3e-4\ndueling: YES\nnet_arch:\n - 8\n - '4'"),
        ("x.yml", "algo: 'Dqn'\nsteps: '1e5'\nlearning_rate: \"3E-4\"\ndueling: 'True'\npolicy_kwargs.net_arch: 8,4"),
        ("dqn.yml", "total_timesteps: 100k\nlearning_rate: 3e-4\ndueling: tRuE\npolicy_kwargs: dict(net_arch=[8, 4])"),
        (
            "x.toml",
            "algo = 'dqn'\nsteps = 1e5\nlearning_rate = 3e-4\ndueling = True\n[policy_kwargs]\nnet_arch = [8, 4]",
        ),
    ],
)
def test_ways_of_typing_give_the_same_plan(file, text):
    found = plan(text, file)
    assert (found.algorithm, found.total_timesteps, found.preset) == (rollick.DQN, 100_000, None)
    expected = rollick.DQN(learning_rate=0.0003, dueling=True, policy_kwargs={"net_arch": [8, 4]})
    assert found.settings == expected.parts.settings.as_dict() | {"seed": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nlearning_rat: 1", r"x.yml, line 2: PPO has no setting 'learning_rat'. Did you mean 'learning_rate'"),
        ("seed: 1\n\ngamma: 0,9", r"x.yml, line 3: gamma='0,9' is not valid"),
        ("gamma: " + "9" * 400, "line 1: gamma"),
        ("steps: 1\nn_timesteps: 2", r"line 2: 'total_timesteps' is repeated. It stands in line 1"),
        ("net_arch: [1]\npolicy_kwargs:\n  net_arch: [2]", r"line 3: 'net_arch' is repeated. It stands in line 1"),
        (
            "policy_kwargs:\n  ortho_init: no\n  net_arc: [2]",
            r"line 3: policy_kwargs has no .* Did you mean 'net_arch'",
        ),
        ("policy_kwargs:\n  net_arch: [1]\n  Net-Arch: [2]", "line 3: 'net_arch' is repeated"),
        ("env_kwargs: {a: {1: x, 1.0: y}}", "line 1: .* are the same number"),
        ("env_kwargs: '{1: 2}'", "line 1: env_kwargs"),
        ("CartPole-v1:\n  env: Acrobot-v1", "line 2: the entry names the environment 'Acrobot-v1'"),
        ("policy_kwargs: 3", "line 1: policy_kwargs=3 is not valid"),
        ("views: {a: 3}", r"line 1: views\['a'\]=3 is not valid"),
        ("buffer_size: 10", "line 1: .* It is one of DQN"),
        ("rollout_buffer_class: X", "line 1: PPO does not take"),
        ("algo: poo", "line 1: .* Did you mean 'PPO'"),
        ("policy: MlpPolcy", "line 1: .* Did you mean 'MlpPolicy'"),
        ("preset: CartPol", "line 1: .* Did you mean 'CartPole'"),
        ("sde_sample_freq: 4", "only with use_sde=True.* from x.yml"),
        ("env_wrapper: gymnasium.wrappers.TimeLimt", "line 1: .* Did you mean 'TimeLimit'"),
        ("env_wrapper: gymnasium.wrappers.TimeLimit", "line 1: .* don't fit: .*max_episode_steps"),
        ("env_wrapper: gymnasium.make", "no Gymnasium wrapper 'make'"),
        ("env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper", "only for Atari"),
        ("env_wrapper: [{rl_zoo3.wrappers.HistoryWrapper: {horizon: 2}}]", "Use frame_stack"),
    ],
)
def test_faults_name_the_file_the_line_and_the_remedy(text, message):
    with pytest.raises(ConfigError, match=message):
        plan(text)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("x.toml", "[policy_kwargs]\nnet_arc = [2]", "^x.toml: policy_kwargs has no setting 'net_arc'"),
        ("x.toml", "steps = 1\ntimesteps = 2", "^x.toml: 'total_timesteps' is repeated. Keep one"),
        ("x.toml", "gamma = 1\n[default]\nseed = 1", "^x.toml: .* 'gamma' stands outside"),
        ("x.json", '{"env": "of_mine:CartPole-v1"}', "^x.json: .* add --import of_mine"),
    ],
)
def test_faults_name_the_file_and_the_key_where_the_library_gives_no_line(file, text, message):
    with pytest.raises(ConfigError, match=message):
        plan(text, file, env=None if "env" in text else "CartPole-v1")


@pytest.mark.parametrize("text", ["env: CartPole-v1\nenv_wrapper: of_mine.Mine", "env: of_mine:CartPole-v1"])
def test_a_file_has_a_module_imported_only_with_leave(text, monkeypatch):
    Path("of_mine.py").write_text("import gymnasium\nclass Mine(gymnasium.Wrapper): pass")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(ConfigError, match="add --import of_mine"):
        plan(text, env=None)
    assert "of_mine" not in sys.modules
    assert plan(text, env=None, imports=["of_mine"]).env().unwrapped.spec.id == "CartPole-v1"
    del sys.modules["of_mine"]


def test_an_entry_is_resolved_with_its_anchor_and_its_wrappers_work():
    found = plan(ENTRIES, "dqn.yml")
    assert (found.algorithm, found.origin) == (rollick.DQN, "the entry CartPole-v1 of dqn.yml")
    assert {name: found.settings[name] for name in ("learning_rate", "normalize", "train_freq", "policy_kwargs")} == {
        "learning_rate": 0.002,
        "normalize": "obs",
        "train_freq": (2, "episode"),
        "policy_kwargs": {"net_arch": [24, 12], "activation_fn": nn.ELU},
    }
    env, bare = found.env(), gymnasium.make("CartPole-v1")
    env.reset(seed=0), bare.reset(seed=0)
    for truncates, action in [(False, 0), (False, 1), (True, 0)]:
        obs, reward, _, truncated, _ = env.step(action)
        bare.step(action)
        assert (obs.tolist(), reward, truncated) == (bare.step(action)[0].reshape(2, 2).tolist(), 0, truncates)


def test_entries_are_chosen_as_the_zoo_does():
    assert plan(ENTRIES, "dqn.yml", env="FrozenLake-v1").total_timesteps == 3000
    atari = plan(ENTRIES, "dqn.yml", env="ALE/Pong-v5")
    assert (atari.policy, atari.settings["frame_stack"], atari.env.given) == ("CnnPolicy", 2, "ALE/Pong-v5")
    assert plan(ENTRIES, "dqn.yml", entry="Acrobot-v1").settings["learning_rate"] == LinearSchedule(7e-4)
    with pytest.warns(UserWarning, match="'default' is used. Did you mean --entry CartPole-v1"):
        assert plan(ENTRIES, "dqn.yml", env="CartPole-v0").total_timesteps == 3000
    with pytest.raises(ConfigError, match="line 30: DQN does not take 'callback'"):
        plan(ENTRIES, "dqn.yml", env="MountainCar-v0")
    with pytest.raises(ConfigError, match=r"no entry for 'Acrobat'. Did you mean 'Acrobot-v1'"):
        plan(ENTRIES, "dqn.yml", entry="Acrobat")
    with pytest.raises(ConfigError, match=r"line 31: .* 'gamma' stands outside"):
        plan(ENTRIES + "gamma: 0.5", "dqn.yml")


def test_only_a_dry_run_of_an_entry_does_without_its_environment():
    with pytest.warns(UserWarning, match="No environment 'Elsewhere-v0'"):
        assert plan(ENTRIES, "dqn.yml", env="Elsewhere-v0", dry_run=True).settings["normalize"] == "obs"
    for options in ({"env": "Elsewhere-v0"}, {"env": "Elsewere-v0", "dry_run": True}):
        with pytest.raises(ConfigError, match="No environment"):
            plan(ENTRIES, "dqn.yml", **options)


@pytest.mark.parametrize("algorithm", catalogue.ALGORITHMS)
def test_every_preset_is_valid_and_survives_json(algorithm):
    for name in [None, *presets.names(algorithm)]:
        env = {None: "FrozenLake", "Atari": "ALE/Pong-v5"}.get(name, name)
        if env.startswith("Fetch"):  # its package needn't be installed
            first = plan(algo=algorithm, preset=name)
        else:
            first = plan(env=f"{env}-v3" if env.startswith("classic/") else env, algo=algorithm)
        assert first.preset == name
        again = plan(json.dumps(first.as_json()), "x.json", env=None)
        assert (again.settings, again.total_timesteps) == (first.settings, first.total_timesteps)


def test_unusual_values_survive_json():
    first = plan(
        ENTRIES,
        "dqn.yml",
        max_grad_norm="inf",
        learning_rate="LinearSchedule(1e-3, 1e-4, 0.5)",
        views="dict(past=View('action', '-2:-1'))",
        optimizer_kwargs="dict(betas=(0.8, 0.9))",
        env_kwargs="dict(size=(1, 2), name='12')",
        tensorboard_log="2024",
    )
    again = plan(json.dumps(first.as_json(), allow_nan=False), "x.json", env=None)
    assert (again.settings, again.env) == (first.settings, first.env)
    assert again.env.kwargs == {"sutton_barto_reward": True, "size": (1, 2), "name": "12"}
    assert again.settings["tensorboard_log"] == "2024"


@pytest.mark.parametrize(
    "text",
    [
        "{rewards: {1: 5, '2': 6, -0.5: 7, true_: 8, false: 9}, name: lin_1, Size: 0x10}",
        "{low: -.inf, high: +.inf, gap: .nan, word: '.nan', inner: [{3: .NaN}]}",
    ],
)
def test_env_kwargs_mean_what_they_do_to_pyyaml_and_survive_json(text):
    first = plan(f"env_kwargs: {text}")
    again = plan(json.dumps(first.as_json(), allow_nan=False), "x.json", env=None)
    assert repr(first.env.kwargs) == repr(again.env.kwargs) == repr(yaml.safe_load(text))


def test_nested_keys_may_have_hyphens_and_a_policys_any_case():
    found = plan("policy_kwargs: {Net-Arch: [8]}\nenv_kwargs: {Big-G: 1}", **{"policy_kwargs.Ortho_Init": "no"})
    assert (found.settings["policy_kwargs"], found.env.kwargs) == ({"net_arch": [8], "ortho_init": False}, {"Big_G": 1})


@pytest.mark.parametrize("name", ["tqc", "qrdqn", "ARS", "crossq", "pqn"])
def test_a_files_name_says_its_algorithm_unless_one_is_named(name):
    assert plan("CartPole-v1: {gamma: 0.5}", f"{name}.yml").algorithm.__name__.lower() == name.lower()
    assert plan("CartPole-v1: {gamma: 0.5}", f"{name}.yml", algo="dqn").algorithm is rollick.DQN


def test_hindsight_replay_is_read_in_both_of_the_zoos_spellings():
    present = """\
CartPole-v1:
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: "dict(
    goal_selection_strategy='episode',
    n_sampled_goal=3,
  )"
"""
    older = "CartPole-v1: {model_class: 'tqc', goal_selection_strategy: episode, n_sampled_goal: 3, %s}"
    found = plan(present, "tqc.yml")
    assert found.settings["replay_buffer_class"] == "HerReplayBuffer"
    assert found.settings["replay_buffer_kwargs"] == {"goal_selection_strategy": "episode", "n_sampled_goal": 3}
    assert plan(older % "online_sampling: True, max_episode_length: 50", "her.yml").as_json() == found.as_json()
    assert plan(json.dumps(found.as_json()), "x.json").settings == found.settings
    assert plan(present, "tqc.yml", replay_buffer_class="herreplaybuffer").settings == found.settings
    changed = plan(present, "tqc.yml", n_sampled_goal="8").settings["replay_buffer_kwargs"]
    assert changed == {"goal_selection_strategy": "episode", "n_sampled_goal": 8}

    for text, file, message in [
        (older % "online_sampling: False", "her.yml", "line 1: online_sampling is off"),
        (present.replace("n_sampled_goal", "n_sampled_goals"), "tqc.yml", "line 3: .* mean 'n_sampled_goal'"),
        (present.replace("HerReplayBuffer", "null"), "tqc.yml", "only with replay_buffer_class=HerReplayBuffer"),
        ("n_sampled_goal: 4", "her.yml", "Name one, as in --algo tqc"),
        ("n_sampled_goal: 4", "ppo.yml", "It is one of DQN"),
    ]:
        with pytest.raises(ConfigError, match=message):
            plan(text, file)


def test_only_ars_takes_a_linear_policy():
    assert plan("CartPole-v1: {policy: 'linearpolicy', with_bias: yes}", "ars.yml").policy == "LinearPolicy"
    with pytest.raises(ConfigError, match="'LinearPolicy' is not known"):
        plan(policy="LinearPolicy")


def test_a_board_games_preset_is_for_self_play_whose_pool_can_be_turned_off():
    found = plan(env="classic/connect_four-v3").settings
    assert (found["pool_size"], found["pool_every"]) == (8, 100_000)
    found = plan(env="classic/connect_four-v3", pool_size="0").settings
    assert (found["pool_size"], found["pool_every"], found["gamma"]) == (0, 20_000, 0.8)
    assert plan(env="classic/connect_four-v3", players={"player_1": "random"}).settings == found


def test_turning_gsde_off_takes_the_presets_settings_for_it_along():
    found = plan(env="Pendulum-v1", use_sde="false").settings
    assert (found["sde_sample_freq"], found["gamma"]) == (-1, 0.9)
    found = plan(env="MountainCarContinuous-v0", algo="sac", use_sde="false").settings
    assert found["policy_kwargs"] == {"net_arch": [64, 64]}
    found = plan(env="MountainCarContinuous-v0", use_sde="false", log_std_init="-1").settings
    assert found["policy_kwargs"]["log_std_init"] == -1
