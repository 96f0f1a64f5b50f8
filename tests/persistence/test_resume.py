"""A run that is cut and resumed ends like one that was left alone."""

import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from extractors import Regularised
from faults import Ageing, Candid, Drift, SelfSeeded, Unseeded, limited
from hypothesis import given, settings
from hypothesis import strategies as st
from tables import Together, Unequal
from toys import assert_same_weights

import rollick
from rollick import DQN, PPO, SAC, Callback, CheckpointError, ConfigError, Episodes, LinearSchedule, View

GAME = "classic/tictactoe-v3"
ON = {"n_steps": 20, "n_envs": 2, "normalize": True, "learning_rate": LinearSchedule(1e-3)}
PPO_ON = ON | {"batch_size": 16, "n_epochs": 2}
OFF = {"learning_starts": 20, "batch_size": 8, "buffer_size": 90, "policy_kwargs": {"net_arch": [8]}, "normalize": True}
REGULARISED = {"policy_kwargs": {"features_extractor_class": Regularised, "net_arch": [8]}}
FUSED, TORCH = {"engine": "fused"}, {"engine": "torch"}
RUNS = {
    "ppo": ("PPO", "MlpPolicy", "CartPole-v1", PPO_ON | {"frame_stack": 3, "views": {"last": View("reward", -1)}}),
    "episodes": ("PPO", "MlpPolicy", "CartPole-v1", {"bound": Episodes(1), "n_envs": 2, "n_epochs": 1}),
    "processes": ("PPO", "MlpPolicy", "LunarLander-v3", PPO_ON | {"backend": "process"}),
    "lstm": ("PPO", "MlpLstmPolicy", "CartPole-v1", PPO_ON | {"policy_kwargs": {"lstm_hidden_size": 8}}),
    "torch gru": ("A2C", "MlpGruPolicy", "CartPole-v1", ON | TORCH),
    "gsde": ("PPO", "MlpPolicy", "Hopper-v5", PPO_ON | FUSED | {"use_sde": True, "sde_sample_freq": 3}),
    "torch gsde": ("PPO", "MlpPolicy", "Pendulum-v1", PPO_ON | TORCH | {"use_sde": True, "sde_sample_freq": 3}),
    "dropout": ("PPO", "MlpPolicy", "CartPole-v1", PPO_ON | FUSED | REGULARISED),
    "torch dropout": ("PPO", "MlpPolicy", "CartPole-v1", PPO_ON | TORCH | REGULARISED),
    "fine-tuning": ("PPO", "MlpPolicy", "CartPole-v1", PPO_ON | {"reference_kl_coef": 0.1, "value_warmup_steps": 80}),
    "a2c": ("A2C", "MlpPolicy", "Taxi-v4", ON | {"normalize": False}),
    "trpo": ("TRPO", "MlpPolicy", "CartPole-v1", ON | FUSED | {"n_critic_updates": 1}),
    "torch trpo": ("TRPO", "MlpPolicy", "CartPole-v1", ON | TORCH | {"n_critic_updates": 1}),
    "ars": ("ARS", "LinearPolicy", "CartPole-v1", FUSED | {"n_envs": 3, "n_delta": 1, "normalize": True}),
    "pqn": ("PQN", "MlpLstmPolicy", "CartPole-v1", PPO_ON | {"policy_kwargs": {"lstm_hidden_size": 8}}),
    "dqn": ("DQN", "MlpPolicy", "CartPole-v1", OFF | {"prioritized_replay": True, "n_steps": 3, "frame_stack": 2}),
    "fraction": ("DQN", "MlpPolicy", "CartPole-v1", OFF | {"updates_per_step": 0.07, "target_update_interval": 30}),
    "rainbow": ("Rainbow", "MlpPolicy", "CartPole-v1", OFF | FUSED),
    "torch rainbow": ("Rainbow", "MlpPolicy", "CartPole-v1", OFF | TORCH),
    "dqn dropout": ("DQN", "MlpPolicy", "CartPole-v1", OFF | FUSED | REGULARISED),
    "sac dropout": ("SAC", "MlpPolicy", "Pendulum-v1", OFF | FUSED | REGULARISED),
    "sac gsde": ("SAC", "MlpPolicy", "Pendulum-v1", OFF | FUSED | {"use_sde": True, "train_freq": 4}),
    "sac": ("SAC", "MlpPolicy", "Pendulum-v1", OFF | {"n_envs": 2}),
    "td3": ("TD3", "MlpPolicy", "Pendulum-v1", OFF | {"noise_type": "ornstein-uhlenbeck", "noise_std": 0.3}),
    "ddpg": ("DDPG", "MlpPolicy", "Pendulum-v1", OFF | TORCH | {"train_freq": 4}),
    "self-play": ("PPO", "MlpPolicy", GAME, PPO_ON | {"pool_size": 2, "pool_every": 50, "frame_stack": 2}),
    "dqn-play": ("DQN", "MlpPolicy", GAME, OFF | {"pool_size": 2, "pool_every": 50, "n_envs": 2}),
    "team": ("PPO", "MlpPolicy", "mpe2:simple_spread_v4", PPO_ON),
    "deaths": ("A2C", "MlpPolicy", lambda: Together({"A": (0, 2, "terminated"), "B": (1, 7, "truncated")}), ON),
    "own state": ("PPO", "MlpPolicy", limited(Candid), PPO_ON),
    "own generators": ("PPO", "MlpPolicy", limited(SelfSeeded), PPO_ON),
    "endless": ("PPO", "MlpPolicy", Drift, PPO_ON),
}


class CrashError(Exception):
    pass


class Crash(Callback):
    def __init__(self, at):
        self.at = at

    def on_rollout_end(self, rollout):
        if self.model.num_timesteps >= self.at:
            raise CrashError


def make(name, **changes):
    algorithm, policy, env, chosen = RUNS[name]
    return getattr(rollick, algorithm)(policy, changes.pop("env", env), **{"seed": 0, **chosen, **changes})


def crash(model, at, total=200, every=30, callbacks=(), **options):
    with model, pytest.raises(CrashError):
        model.learn(total, [*callbacks, Crash(at)], checkpoint_dir="run", checkpoint_every=every, **options)


def resume(model, total=200, callback=None, **options):
    with model, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*resume")
        return model.learn(total, callback, checkpoint_dir="run", **options)


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_is_bit_identical(name):
    with make(name) as alone:
        alone.learn(200)
    for at in (70, 150):
        crash(make(name), at)
    resumed = resume(make(name))
    assert_same_weights(alone, resumed)
    assert (resumed.num_timesteps, resumed.num_updates) == (alone.num_timesteps, alone.num_updates)
    for metric in ("rollout/ep_rew_mean", "time/episodes", "time/iterations"):
        assert resumed.logger.name_to_value.get(metric) == alone.logger.name_to_value.get(metric)


@settings(max_examples=10)
@given(st.lists(st.integers(1, 199), min_size=1, max_size=3), st.integers(1, 60), st.sampled_from(["dqn", "dqn-play"]))
def test_any_cuts_give_the_same_weights(tmp_path_factory, cuts, every, name):
    with pytest.MonkeyPatch.context() as patch, make(name) as alone:
        patch.chdir(tmp_path_factory.mktemp("cuts"))
        for at in sorted(cuts):
            crash(make(name), at, every=every)
        assert_same_weights(alone.learn(200), resume(make(name)))


def test_several_learners_resume_together():
    def learners():
        picker, steerer = PPO(**PPO_ON, seed=0), SAC(**OFF, seed=1)
        return picker, steerer, {"env": Unequal, "players": {"picker": picker, "steerer": steerer}}

    *alone, options = learners()
    alone[0].learn(200, **options).close()
    picker, _, options = learners()
    crash(picker, 130, **options)
    *resumed, options = learners()
    resume(resumed[0], **options)
    for pair in zip(alone, resumed, strict=True):
        assert_same_weights(*pair)


@pytest.mark.parametrize("name", ["dqn", "self-play"])
def test_a_run_without_a_seed_keeps_the_one_that_it_drew(name):
    crash(first := make(name, seed=None), 130)
    with make(name, seed=first.seed) as alone:
        assert_same_weights(alone.learn(200), resume(make(name, seed=None)))


def test_the_same_model_can_go_on_and_a_finished_run_stays_finished():
    crash(model := make("dqn"), 130)
    with make("dqn") as alone:
        assert_same_weights(alone.learn(200), resume(model))
    assert_same_weights(alone, resume(make("dqn")))
    assert_same_weights(alone, rollick.load("run/checkpoint-000000000200.zip"))
    assert len(list(Path("run").glob("*.zip"))) == 2


def test_a_larger_total_extends_the_run_on_any_backend():
    resume(make("ppo", learning_rate=1e-3), 120)
    with make("ppo", learning_rate=1e-3) as alone:
        assert_same_weights(alone.learn(200), resume(make("ppo", learning_rate=1e-3, backend="thread")))


class Annealer(Callback):
    updates = 0

    def on_update(self, update):
        self.updates += 1
        self.model.ent_coef += 0.01 * self.updates

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]


def test_callbacks_and_the_settings_that_they_change_come_back():
    crash(make("ppo"), 130, callbacks=[Annealer()])
    with make("ppo") as alone:
        assert_same_weights(alone.learn(200, Annealer()), resume(make("ppo"), callback=Annealer()))
    with pytest.warns(UserWarning, match="state of a Annealer"):
        resume(make("ppo"))


def test_a_stop_in_mid_rollout_saves_no_half_round():
    class Halt(Callback):
        def on_step(self, rollout):
            return self.model.num_timesteps < 90

    resume(make("ppo"), callback=Halt(), checkpoint_every=40)
    assert max(Path("run").glob("*.zip")).name == "checkpoint-000000000080.zip"
    with make("ppo") as alone:
        assert_same_weights(alone.learn(200), resume(make("ppo")))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"env": Unseeded}, "led to another"),
        ({"env": limited(Ageing)}, "led to another"),
        ({"env": Drift, "action_log_limit": 25}, "action_log_limit=25"),
        ({"env": Drift, "action_log_limit": 0}, "action_log_limit=0"),
        ({"env": lambda: gymnasium.make_vec("CartPole-v1", 2, "sync"), "n_envs": None}, "batched"),
    ],
)
def test_an_environment_that_cannot_come_back_is_cut_with_one_warning(changes, cause):
    class Starts(Callback):
        def on_rollout_end(self, rollout):
            self.first = getattr(self, "first", rollout)

    crash(make("ppo", **changes), 130)
    with make("ppo", **changes) as model, pytest.warns(UserWarning, match=f"isn't exact.*{cause}") as caught:
        model.learn(200, starts := Starts(), checkpoint_dir="run")
    assert len(caught) == 1
    assert [trajectory["t"][0] for trajectory in starts.first] == [0, 0]
    assert all(trajectory.start > 50 for trajectory in starts.first)


def test_a_cut_is_no_termination_in_replay():
    options = {"env": Unseeded, "buffer_size": 1000, "normalize": False}
    crash(make("fraction", **options), 130)
    with make("fraction", **options) as model, pytest.warns(UserWarning, match="isn't exact"):
        model.learn(200, checkpoint_dir="run")
    sample = model.replay_buffer.sample(5000)
    assert len(model.replay_buffer) == 200
    assert not (sample["terminated"] | sample["truncated"]).any()
    np.testing.assert_allclose(sample["reward"], -abs(sample["next_obs"][:, 0]), rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gamma": 0.5}, r"gamma was 0\.99 and is now 0\.5"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"n_envs": 3}, "n_envs was 2 and is now 3"),
        ({"learning_rate": lambda left: 2e-3 * left}, "learning_rate was"),
        ({"policy_kwargs": {"net_arch": [3]}}, r"policy_kwargs was \{\} and is now \{'net_arch': \[3\]\}"),
        ({"env": "Acrobot-v1"}, "environment was 'CartPole-v1'.*observation_space was Box"),
    ],
)
def test_another_run_is_refused_by_its_difference(changes, message):
    crash(make("ppo"), 130)
    before = {path: path.read_bytes() for path in Path("run").glob("*.zip")}
    with pytest.raises(CheckpointError, match=message):
        resume(make("ppo", **changes))
    assert before == {path: path.read_bytes() for path in Path("run").glob("*.zip")}


def test_other_players_are_refused():
    crash(model := make("team"), 130)
    with pytest.raises(CheckpointError, match=r"the players was .* and is now .*random"):
        resume(model, players={"agent_0": model, "agent_1": model, "agent_2": "random"})


def test_a_damaged_checkpoint_gives_way_to_the_one_before():
    crash(make("ppo"), 170)
    older, newest = sorted(Path("run").glob("*.zip"))
    newest.write_bytes(newest.read_bytes()[:-100])
    with make("ppo") as alone, pytest.warns(UserWarning, match=f"cut short.*goes on from {older.name}"):
        assert_same_weights(alone.learn(200), resume(make("ppo")))
    for path in Path("run").glob("*.zip"):
        path.write_bytes(b"")
    with pytest.raises(CheckpointError, match=r"No checkpoint .* is whole.*is empty"):
        resume(make("ppo"))


def test_a_full_disk_leaves_the_last_checkpoint_whole():
    resource = pytest.importorskip("resource")
    crash(make("ppo"), 130)
    before = sorted(Path("run").iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="can't be written"):
            resume(make("ppo"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(Path("run").iterdir()) == before
    with make("ppo") as alone:
        assert_same_weights(alone.learn(200), resume(make("ppo")))


def test_two_runs_cannot_write_one_folder():
    class Intruder(Callback):
        def on_training_start(self):
            with pytest.raises(CheckpointError, match="Another run is writing"):
                resume(make("ppo"))

    assert resume(make("ppo"), callback=Intruder()).num_timesteps == 200


def test_bad_arguments():
    Path("file").touch()
    with DQN("MlpPolicy", "CartPole-v1") as model:
        with pytest.raises(ConfigError, match="only with checkpoint_dir"):
            model.learn(10, checkpoint_every=5)
        with pytest.raises(ConfigError, match="checkpoint_every=0"):
            model.learn(10, checkpoint_dir="run", checkpoint_every=0)
        with pytest.raises(CheckpointError, match="can't serve as checkpoint_dir"):
            model.learn(10, checkpoint_dir="file")


def chunks(model, callback=None):
    with model:
        for _ in range(3):
            model.learn(80, callback, reset_num_timesteps=False, checkpoint_dir="run", checkpoint_every=40)
    return model


@pytest.mark.parametrize("at", [80, 120, 200, 240])
def test_a_script_of_several_calls_can_be_run_again(at):
    with make("ppo") as alone:
        for _ in range(3):
            alone.learn(80, reset_num_timesteps=False)
    with pytest.raises(CrashError):
        chunks(make("ppo"), Crash(at))
    for _ in range(2):
        assert_same_weights(alone, again := chunks(make("ppo")))
        assert again.num_timesteps == 240


def test_the_model_that_was_cut_can_repeat_a_call_that_goes_on_counting():
    crash(model := make("ppo"), 130, reset_num_timesteps=False)
    with make("ppo") as alone:
        assert_same_weights(alone.learn(200), resume(model, reset_num_timesteps=False))


def test_a_smaller_total_is_refused_and_a_step_back_is_warned_of():
    with make("ppo") as model:
        model.learn(120, checkpoint_dir="run").learn(80)
        with pytest.raises(CheckpointError, match="holds a run to step 120, and this call is from step 0 to 80"):
            model.learn(80, checkpoint_dir="run")
        with pytest.warns(UserWarning, match="goes back to its checkpoint"):
            model.learn(120, checkpoint_dir="run")


@pytest.mark.parametrize(
    "stopper", [lambda: rollick.Evaluator("CartPole-v1", 1, every=80, stop_at=5), lambda: rollick.StopOnReward(5, 2)]
)
def test_a_run_that_reached_its_goal_stays_stopped(stopper):
    first, second = (resume(make("ppo"), 4000, stopper()) for _ in range(2))
    assert first.num_timesteps == second.num_timesteps < 200


def test_the_last_score_is_part_of_the_checkpoint():
    resume(make("ppo"), 200, rollick.Evaluator("CartPole-v1", 1, every=160))
    resume(make("ppo"), 240, later := rollick.Evaluator("CartPole-v1", 1, every=160))
    assert [step for step, _ in later.history] == [160, 200, 240]


def freeze_critic(model):
    if model.num_timesteps == 40:
        model.policy.critic.requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "changes", "edit"),
    [
        ("dqn", {}, lambda model: setattr(model, "exploration_rate", 0.9)),
        ("ppo", FUSED, freeze_critic),
        ("ppo", TORCH, freeze_critic),
    ],
)
def test_what_a_callback_does_to_the_model_comes_back(name, changes, edit):
    class Editor(Callback):
        def on_update(self, update):
            edit(self.model)

    crash(make(name, **changes), 130, callbacks=[Editor()])
    with make(name, **changes) as alone:
        assert_same_weights(alone.learn(200, Editor()), resume(make(name, **changes), callback=Editor()))


def test_a_schedule_that_a_callback_set_is_asked_for_by_name():
    class Scheduler(Callback):
        def on_training_start(self):
            self.model.clip_range = lambda left: 0.1 + left

    crash(make("ppo"), 130, callbacks=[Scheduler()])
    with pytest.raises(CheckpointError, match=r"Pass it as clip_range="):
        resume(make("ppo"))
    assert resume(make("ppo", clip_range=lambda left: 0.1 + left)).num_timesteps == 200


def test_a_state_that_nothing_would_take_back_is_refused():
    class Forgetful(Callback):
        def state_dict(self):
            return {"a": 1}

    with pytest.raises(ConfigError, match="Forgetful has only one of state_dict and load_state_dict"):
        resume(make("ppo"), callback=Forgetful())


def test_another_number_of_threads_is_warned_of(monkeypatch):
    crash(make("torch gru"), 130)
    monkeypatch.setattr("torch.get_num_threads", lambda: 77)
    with make("torch gru") as model, pytest.warns(UserWarning, match="isn't exact.*77 threads"):
        model.learn(200, checkpoint_dir="run")
