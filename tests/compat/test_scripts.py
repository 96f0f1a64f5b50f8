"""SB3's habits, held to what SB3 itself does."""

import csv
import inspect
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import callbacks, env_util, evaluation
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from toys import Counter, assert_same_weights
from worlds import HYBRID, NESTED, Sleepy, Strict

import rollick
from rollick import A2C, DQN, PPO, ConfigError, Episodes, RollickError, evaluate_policy, make_vec_env
from rollick.compat.callbacks import adapted_callback

SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0}
DOUBLED = {"wrapper_class": TransformReward, "wrapper_kwargs": {"func": lambda reward: 2 * reward}}


class Telling(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"count": self.count}


def untimed(infos):
    return [info | ({"episode": [info["episode"][key] for key in "rl"]} if "episode" in info else {}) for info in infos]


@settings(max_examples=6)
@given(st.integers(1, 3), st.integers(0, 99), st.sampled_from([{}, DOUBLED, {"env_kwargs": {"max_episode_steps": 5}}]))
def test_make_vec_env_steps_as_sb3s_does(n_envs, seed, options):
    ours, theirs = (make("CartPole-v1", n_envs, seed, **options) for make in (make_vec_env, env_util.make_vec_env))
    np.testing.assert_array_equal(ours.reset(), theirs.reset(), strict=True)
    for actions in np.random.default_rng(seed).integers(2, size=(40, n_envs)):
        (*arrays, infos), (*expected, their_infos) = ours.step(actions), theirs.step(actions)
        for array, other in zip(arrays, expected, strict=True):
            np.testing.assert_array_equal(array, other, strict=True)
        np.testing.assert_equal(untimed(infos), untimed(their_infos))


def test_rendering_tiles_as_sb3_does():
    ours, theirs = (make("CartPole-v1", 3, seed=1) for make in (make_vec_env, env_util.make_vec_env))
    ours.reset(), theirs.reset()
    np.testing.assert_array_equal(ours.render(), theirs.render())
    assert ours.render("human") is None
    window = sys.modules["pygame"].surfarray.array3d(sys.modules["pygame"].display.get_surface())
    np.testing.assert_array_equal(window.swapaxes(0, 1), theirs.render())
    ours.close()


@pytest.mark.parametrize("backend", ["auto", "process"])
def test_training_on_it_is_training_on_the_id(backend):
    env = make_vec_env("CartPole-v1", 2)
    assert (env.action_space, env.num_envs) == (spaces.Discrete(2), 2)
    with A2C("MlpPolicy", env, backend=backend, **SMALL) as model:
        evaluate_policy(model, model.get_env(), 1)
        assert model.backend == backend  # neither of those has tied the environments to this process
        assert_same_weights(model.learn(100), A2C("MlpPolicy", "CartPole-v1", n_envs=2, **SMALL).learn(100))
        if backend == "process":
            with pytest.raises(RollickError, match="backend='inline'"):
                len(env.envs)
            assert env.step(model.predict(env.reset())[0])[1].tolist() == [1, 1]


def test_logged_returns_are_from_inside_wrappers_and_monitor_files_are_written():
    env = VecFrameStack(VecNormalize(make_vec_env(Counter, 2, monitor_dir="logs", start_index=4, **DOUBLED)), 2)
    model = A2C("MlpPolicy", env, n_steps=6, **SMALL).learn(12)
    assert model.ep_info_buffer == [{"r": 3, "l": 3}] * 4
    assert (model.get_env(), model.get_vec_normalize_env()) == (env, env.venv)
    assert sorted(path.name for path in Path("logs").iterdir()) == ["4.monitor.csv", "5.monitor.csv"]
    assert [row["r"] for row in csv.DictReader(Path("logs/5.monitor.csv").read_text().splitlines()[1:])] == ["3.0"] * 2
    files = [writer.file_handler for writer in env.get_attr("results_writer")]
    model.close()
    assert [file.closed for file in files] == [False, False]  # the script made them, and may go on with them
    env.close()
    assert [file.closed for file in files] == [True, True]
    assert A2C("MlpPolicy", make_vec_env(Counter, **DOUBLED), **SMALL).learn(5).ep_info_buffer == [{"r": 3, "l": 3}]


def test_sb3_takes_it_and_its_own_classes_are_built():
    assert sb3.A2C("MlpPolicy", make_vec_env(Counter, 2)).learn(10).ep_info_buffer[0]["r"] == 3

    class Mine(DummyVecEnv):
        pass

    assert type(make_vec_env(Counter, 2, vec_env_cls=Mine)) is Mine
    assert isinstance(make_vec_env(Counter, 2, vec_env_cls=DummyVecEnv), list)
    with pytest.raises(ConfigError, match="wrapper_class"):
        make_vec_env(Counter, wrapper_kwargs={"n": 1})


@pytest.mark.parametrize("env", [Counter, lambda: make_vec_env(Counter, 2), lambda: [Counter(), Counter()]])
def test_get_env_is_what_the_model_trains_on(env):
    class Firsts(rollick.Callback):
        def on_rollout_end(self, rollout):
            self.seen = rollout[0]["obs"][:, 0].tolist()

    model, firsts = A2C("MlpPolicy", env if env is Counter else env(), n_envs=2, n_steps=5, **SMALL), Firsts()
    vec_env = model.get_env()
    vec_env.set_attr("length", 4, indices=0)
    model.learn(10, firsts)
    assert (firsts.seen, vec_env.get_attr("count")) == ([0, 1, 2, 3, 0], [1, 2])
    obs = vec_env.reset()
    for _ in range(2):
        obs, *_ = vec_env.step(model.predict(obs)[0])
    model.learn(10, firsts)
    assert firsts.seen == [0, 1, 2, 3, 0]  # and not a mixture of the script's episode with the model's
    model.save("agent")
    assert A2C.load("agent", env=model.get_env()).learn(10).n_envs == 2


def test_set_env_and_reset_num_timesteps():
    model = A2C("MlpPolicy", Counter, n_steps=6, **SMALL).learn(6)
    model.set_env(make_vec_env(Counter, 2, env_kwargs={"length": 6}), force_reset=False)
    model.learn(12, reset_num_timesteps=False)
    assert (model.num_timesteps, [episode["l"] for episode in model.ep_info_buffer]) == (18, [3, 3, 6, 6])
    assert (model.learn(12).num_timesteps, model.env.num_envs, A2C("MlpPolicy").get_env()) == (12, 2, None)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_evaluate_policy_gives_sb3s_numbers(policy):
    model = PPO(policy, "CartPole-v1", **SMALL)
    options = {"n_eval_episodes": 5, "return_episode_rewards": True}
    expected = evaluation.evaluate_policy(model, env_util.make_vec_env("CartPole-v1", 3, seed=4), **options)
    for make in (make_vec_env, env_util.make_vec_env):
        assert evaluate_policy(model, make("CartPole-v1", 3, seed=4, **DOUBLED), **options) == expected
    assert evaluation.evaluate_policy(model, make_vec_env("CartPole-v1", 3, seed=4), **options) == expected
    mean, std = evaluate_policy(model, make_vec_env("CartPole-v1", 3, seed=4), 5)
    assert (mean, std) == (np.mean(expected[0]), np.std(expected[0]))


def test_evaluate_policy_takes_every_form_and_option():
    model, seen = A2C("MlpPolicy", Counter, **SMALL), []
    for env in (Counter, Counter(), gymnasium.vector.SyncVectorEnv([Counter] * 2), DummyVecEnv([Counter])):
        assert evaluate_policy(model, env, 3) == (3, 0)
    assert evaluate_policy(model.policy, Counter) == evaluate_policy(sb3.A2C("MlpPolicy", Counter()), Counter) == (3, 0)
    evaluate_policy(model, Telling, 1, callback=lambda own, _: seen.append((own["info"]["count"], own["done"])))
    assert seen == [(1, False), (2, False), (3, True)]
    player = A2C("MlpPolicy", "classic/tictactoe-v3", **SMALL)  # a zero-sum game
    assert evaluate_policy(player, player.get_env(), 2) == (0, 0)
    with pytest.raises(AssertionError, match="threshold"):
        evaluate_policy(model, Counter, reward_threshold=3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("masks", ["obs", "info", "method"])
def test_evaluate_policy_obeys_masks(masks):
    envs = make_vec_env(
        Strict, 2, seed=0, env_kwargs={"observation_space": NESTED, "action_space": HYBRID, "masks": masks}
    )
    model = A2C("MultiInputPolicy", envs, views={"paid": rollick.View("reward", -1)}, **SMALL)
    # The environment raises on an illegal action.
    assert len(evaluate_policy(model, envs, 12, deterministic=False, return_episode_rewards=True)[1]) == 12


class Recorder(callbacks.BaseCallback):
    def __init__(self):
        super().__init__()
        self.events = []

    def _on_training_start(self):
        self.events.append(("start", self.locals["total_timesteps"], self.training_env.num_envs))

    def _on_rollout_start(self):
        self.events.append("rollout")

    def _on_step(self):
        arrays = [self.locals[name] for name in ("new_obs", "rewards", "dones")]
        self.events.append((self.n_calls, self.num_timesteps, *arrays, untimed(self.locals["infos"])))
        assert self.locals["actions"].shape == (2,)
        self.logger.record("mine/calls", self.n_calls)
        return self.n_calls < 7

    def _on_rollout_end(self):
        self.events.append(("collected", [episode["l"] for episode in self.model.ep_info_buffer]))

    def _on_training_end(self):
        self.events.append("end")


@pytest.mark.parametrize(("name", "options"), [("A2C", {"n_steps": 4}), ("DQN", {"buffer_size": 99})])
@pytest.mark.parametrize("make", [make_vec_env, env_util.make_vec_env])
def test_an_sb3_callback_sees_what_it_sees_in_sb3(name, options, make):
    ours, theirs, env = Recorder(), Recorder(), make(Telling, 2, env_kwargs={"terminates": True})
    their_env = env_util.make_vec_env(Telling, 2, env_kwargs={"terminates": True})
    getattr(sb3, name)("MlpPolicy", their_env, **options).learn(100, theirs)
    model = getattr(rollick, name)("MlpPolicy", env, **options).learn(100, ours)
    np.testing.assert_equal(ours.events, theirs.events)
    assert (ours.model, model.logger.name_to_value["mine/calls"]) == (model, 7)
    assert not any("step" in vars(member) for member in (env, *env.envs))


def test_sb3s_own_callbacks_work():
    stop = callbacks.StopTrainingOnNoModelImprovement(1)
    evaluate = callbacks.EvalCallback(
        make_vec_env(Counter), callback_after_eval=stop, eval_freq=4, best_model_save_path="best", verbose=0
    )
    others = callbacks.CallbackList([callbacks.CheckpointCallback(5, "saved"), callbacks.LogEveryNTimesteps(8)])
    model = A2C("MlpPolicy", Counter, n_envs=2, **SMALL)
    model.set_logger(rollick.Logger("logs", ["csv"]))
    model.learn(1000, [evaluate, others, rollick.StopOnTime(600)])
    assert (model.num_timesteps, evaluate.best_mean_reward, rollick.load("best/best_model").num_timesteps) == (24, 3, 8)
    assert sorted(path.name for path in Path("saved").iterdir()) == ["rl_model_10_steps.zip", "rl_model_20_steps.zip"]
    rows = list(csv.DictReader(Path("logs/progress.csv").read_text().splitlines()))
    assert [row["time/total_timesteps"] for row in rows if row["eval/mean_reward"]] == ["8", "16", "24"]

    adapter, again = adapted_callback(evaluate), callbacks.StopTrainingOnNoModelImprovement(1)
    restored = adapted_callback(callbacks.EvalCallback(make_vec_env(Counter), callback_after_eval=again))
    restored.load_state_dict(adapter.state_dict())
    assert (restored.theirs.n_calls, restored.theirs.best_mean_reward, again.no_improvement_evals) == (12, 3, 2)


def test_an_environment_that_waits_ends_no_episode_twice():
    model, stop = (
        A2C("MlpPolicy", [lambda: Counter(2), lambda: Counter(5)], bound=Episodes(1), **SMALL),
        callbacks.StopTrainingOnMaxEpisodes(2),
    )
    assert (model.learn(100, stop).num_timesteps, stop.n_episodes) == (14, 4)


def test_a_curriculum_reaches_the_training_environments():
    class Longer(callbacks.BaseCallback):
        def _on_step(self):
            if self.locals["dones"][0]:
                self.training_env.set_attr("length", self.training_env.get_attr("length")[0] + 1)
            return True

    model = A2C("MlpPolicy", Counter, n_envs=2, n_steps=12, **SMALL).learn(24, Longer())
    assert [episode["l"] for episode in model.ep_info_buffer] == [3, 3, 4, 4, 5, 5]


def test_an_sb3_callback_keeps_even_slow_environments_inline():
    with A2C("MlpPolicy", Sleepy, n_envs=2, **SMALL) as model:
        assert model.learn(10, Recorder()).backend == "inline"


def test_what_a_callback_cannot_have_is_an_error():
    def run(step, **options):
        with DQN("MlpPolicy", Counter, buffer_size=9, **SMALL | options) as model:
            model.learn(4, type("Asking", (callbacks.BaseCallback,), {"_on_step": step})())

    with pytest.raises(RollickError, match="no 'infos'"):
        run(lambda self: self.locals.get("infos", []), backend="process")
    with pytest.raises(KeyError, match="no 'rollout_buffer'"):
        run(lambda self: self.locals["rollout_buffer"])
    with pytest.raises(RollickError, match="an environment of its own"):
        run(lambda self: self.training_env.reset())


def test_none_of_this_imports_sb3():
    script = (
        "import sys, rollick; env = rollick.make_vec_env('CartPole-v1', 2); model = rollick.A2C('MlpPolicy', env); "
        "rollick.evaluate_policy(model, model.get_env(), 1); assert 'stable_baselines3' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("theirs", "policy"),
    [
        *((getattr(sb3, name), "MlpPolicy") for name in ("PPO", "A2C", "DQN", "SAC", "TD3", "DDPG")),
        (sb3_contrib.TRPO, "MlpPolicy"),
        (sb3_contrib.RecurrentPPO, "MlpLstmPolicy"),
    ],
)
def test_every_setting_has_sb3s_default_or_is_refused_by_name(theirs, policy):
    model = getattr(rollick, theirs.__name__.removeprefix("Recurrent"))(policy)
    for name, parameter in inspect.signature(theirs).parameters.items():
        if name not in ("policy", "env", "seed", "policy_kwargs", *model.parts.settings.refused):
            assert getattr(model.parts.settings, name) == parameter.default, name


def test_returns_under_vec_normalize_are_raw_without_a_monitor():
    env = VecNormalize(DummyVecEnv([Counter, lambda: Counter(5)]))
    model = A2C("MlpPolicy", env, n_steps=4, **SMALL).learn(16)
    assert model.ep_info_buffer == [{"r": 3, "l": 3}, {"r": 5, "l": 5}, {"r": 3, "l": 3}]
    assert evaluate_policy(model, env, 4, return_episode_rewards=True) == ([3, 5, 3, 5], [3, 5, 3, 5])
    assert sorted(rollick.evaluate(model, env, 4).returns) == [3, 3, 5, 5]


def test_sb3s_files_are_answered_with_what_to_use():
    sb3.A2C("MlpPolicy", "CartPole-v1").save("theirs.zip")
    with pytest.raises(RollickError, match="from_sb3"):
        A2C.load("theirs.zip")
