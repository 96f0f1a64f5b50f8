"""Training on compiled environments: backends, resuming, reaching them, errors and checks."""

import copy
import os
import re
import signal
import threading

import gymnasium
import numpy as np
import pytest
import torch
from compilable import Nim, Talker, Walk

import rollick
from rollick import PPO, ConfigError, EnvError, Sampler, Steps
from rollick.cli import main
from rollick.envs.compiled import checking, driver

pytestmark = pytest.mark.filterwarnings("ignore:The compiled environment leaves out")

SMALL = {"n_envs": 4, "n_steps": 16, "batch_size": 32, "n_epochs": 1, "seed": 0, "engine": "fused"}


def weights(model):
    return torch.cat([tensor.flatten() for tensor in model.policy.state_dict().values()])


def trained(steps=256, env=Walk, learning=None, **settings):
    with PPO("MlpPolicy", env, **SMALL | {"compile_env": True} | settings) as model:
        return weights(model.learn(steps, **learning or {}))


@pytest.fixture(autouse=True)
def _short_rehearsals(monkeypatch):
    monkeypatch.setattr(driver, "REHEARSED_STEPS", 24)


@pytest.fixture(scope="module")
def expected():
    return trained(compile_env=False, backend="inline")


class Once(rollick.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_update(self, update):
        return self.action(self.model) if self.model.num_timesteps == self.step else None


def kill_a_worker(model):
    os.kill(model.parts.environments.sampler.storage.backend.links[1].process.pid, signal.SIGKILL)


@pytest.mark.parametrize("place", [{}, {"backend": "thread", "n_workers": 3}])
def test_a_seed_gives_pythons_weights_on_any_backend(place, expected):
    assert torch.equal(trained(**place), expected)


def test_a_lost_worker_changes_no_bit(expected):
    learning = {"callback": Once(128, kill_a_worker)}
    assert torch.equal(trained(backend="process", n_workers=2, max_restarts=1, learning=learning), expected)


def test_off_policy_rounds_give_pythons_weights():
    settings = {"learning_starts": 20, "seed": 0, "engine": "fused", "buffer_size": 500}
    found, wanted = (rollick.DQN("MlpPolicy", Walk, compile_env=flag, **settings).learn(200) for flag in (True, False))
    assert torch.equal(weights(found), weights(wanted))


@pytest.mark.parametrize(("env", "n_workers"), [(Walk, 2), (Nim, 1)])
def test_a_resume_is_exact_with_state_that_outlasts_episodes(env, n_workers, tmp_path):
    folder = {"checkpoint_dir": tmp_path}
    trained(env=env, learning=folder | {"callback": Once(128, lambda model: False)})
    resumed = trained(env=env, learning=folder, backend="thread", n_workers=n_workers)
    assert torch.equal(resumed, trained(env=env, compile_env=False, backend="inline"))


def test_a_resume_between_python_and_compiled_code(tmp_path):
    stop = Once(128, lambda model: False)
    trained(env=Nim, compile_env=False, learning={"checkpoint_dir": tmp_path / "a", "callback": stop})
    resumed = trained(env=Nim, learning={"checkpoint_dir": tmp_path / "a"})
    assert torch.equal(resumed, trained(env=Nim, compile_env=False))
    trained(learning={"checkpoint_dir": tmp_path / "b", "callback": stop})
    with pytest.warns(UserWarning, match="it was compiled, and now runs in Python"):
        trained(compile_env=False, learning={"checkpoint_dir": tmp_path / "b"})


def test_requests_have_the_effects_that_they_have_in_python(tmp_path):
    def run(compile_env, **learning):
        seen = []

        def meddle(model):
            envs = model.get_env()
            seen.extend([envs.get_attr("place"), envs.get_attr("steps_ever"), envs.env_method("render")])
            envs.set_attr("wind", -1.0, indices=[1, 2])
            envs.env_method("move_to", 2.5, indices=[0])
            envs.seed(7)
            envs.set_options({"place": -3.0})

        callbacks = [Once(64, meddle), *learning.pop("also", [])]
        return trained(compile_env=compile_env, backend="inline", learning={"callback": callbacks, **learning}), seen

    wanted, wanted_seen = run(False)
    found, found_seen = run(True)
    assert found_seen == wanted_seen
    assert found_seen[1] == [16] * 4
    assert torch.equal(found, wanted)
    run(True, checkpoint_dir=tmp_path, also=[Once(64, lambda model: False)])  # the seed and the options still wait
    assert torch.equal(run(True, checkpoint_dir=tmp_path)[0], wanted)


@pytest.mark.parametrize("through_factory", [False, True])
def test_the_users_instance_is_up_to_date_and_may_be_assigned_to(through_factory):
    def run(compile_env):
        env = Walk()
        seen = []

        def look(model):
            seen.append((env.steps_ever, env.place))
            env.wind = 1.5
            seen.append(rollick.evaluate(model, Walk, n_episodes=1, seed=0).returns.tolist())

        given = (lambda: env) if through_factory else env
        model = PPO("MlpPolicy", given, **SMALL | {"n_envs": 1, "batch_size": 16}, compile_env=compile_env)
        model.learn(64, callback=Once(32, look)).learn(48)
        return seen, env.steps_ever, env.place

    found = run(True)
    assert found == run(False)
    assert found[1] == 112


def test_an_assignment_counts_at_once_in_a_callback_and_soon_in_a_schedule(monkeypatch):
    made = []

    def make():
        made.append(Walk())
        return made[-1]

    def blow(model):
        made[-1].wind = 1.5

    def run(compile_env):
        return trained(64, make, {"callback": Once(32, blow)}, n_envs=1, batch_size=16, compile_env=compile_env)

    assert torch.equal(run(True), run(False))

    def rate(remaining):
        if made and remaining < 0.9:
            made[-1].wind = 100.0  # every episode ends with its first step
        return 1e-3

    monkeypatch.setattr(checking.CheckSchedule, "plan", lambda schedule, ticks: (ticks, 0, -1))
    settings = SMALL | {"n_envs": 1, "batch_size": 16, "learning_rate": rate, "stats_window_size": 32}
    model = PPO("MlpPolicy", make, **settings, compile_env=True).learn(16 * 24)
    assert {episode["l"] for episode in model.ep_info_buffer} == {1}


def test_an_evaluation_on_the_training_instance_changes_no_bit():
    def run(evaluates):
        env = Walk()

        def evaluate(model):
            rollick.evaluate(model, env, n_episodes=2)

        return trained(64, env, {"callback": Once(32, evaluate) if evaluates else None}, n_envs=1, batch_size=16)

    assert torch.equal(run(True), run(False))


def walk_with(**attributes):
    env = Walk()
    vars(env).update(attributes)
    return env


def test_errors_name_the_environment_the_step_and_the_line():
    sampler = Sampler([walk_with(trap=-1), walk_with(trap=200)], compile_env=True)
    with pytest.raises(EnvError, match="Environment 1 raised ValueError at step 200") as caught:
        sampler.collect("random", Steps(300))
    assert "the bridge is down" in str(caught.value)
    assert f"line {Walk.go_wrong.__code__.co_firstlineno + 2}" in str(caught.value)
    assert "compilable.py" in str(caught.value)
    assert isinstance(caught.value.__cause__, ValueError)

    sampler = Sampler(walk_with(trap=200, mishap=2), compile_env=True)
    with pytest.raises(EnvError, match="Environment 0, at step 200: the reward is nan"):
        sampler.collect("random", Steps(300))


def test_a_policy_without_finite_outputs_is_an_error():
    model = PPO("MlpPolicy", Walk, **SMALL, compile_env=True)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter.fill_(float("nan"))
    with pytest.raises(EnvError, match="at step 0: the action is NaN"), Sampler(Walk, 2, compile_env=True) as sampler:
        sampler.collect(model, Steps(5))


@pytest.mark.parametrize("backend", ["inline", "thread"])
def test_ctrl_c_ends_an_endless_loop(backend):
    model = PPO("MlpPolicy", Walk, **SMALL)
    sampler = Sampler([walk_with(mishap=1), walk_with(trap=200, mishap=1)], compile_env=True, backend=backend)
    sampler.collect(model, Steps(200))
    timer = threading.Timer(0.3, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        sampler.collect(model, Steps(5))


def test_what_cant_be_compiled_is_refused_or_runs_in_python():
    with pytest.raises(ConfigError, match=r"(?s)print.*compilable\.py, line \d+"):
        Sampler(Talker, compile_env=True)
    with pytest.warns(UserWarning, match=r"(?s)runs in Python.*print"):
        found = trained(64, Talker, compile_env="auto")
    assert torch.equal(found, trained(64, Talker, compile_env=False))
    with pytest.raises(ConfigError, match="A batched environment can't be compiled"):
        Sampler(gymnasium.vector.SyncVectorEnv([Walk]), compile_env=True)
    with pytest.raises(ConfigError, match="True, False or 'auto'"):
        PPO("MlpPolicy", Walk, compile_env="yes")


def test_auto_goes_on_in_python_after_a_change_that_cant_be_compiled():
    def meddle(model):
        model.get_env().set_attr("observe", lambda: print(end="") or np.zeros(3, np.float32))

    learning = {"callback": Once(128, meddle)}
    with pytest.warns(UserWarning, match="run in Python from now on"):
        found = trained(compile_env="auto", learning=learning)
    assert torch.equal(found, trained(compile_env=False, backend="inline", learning=learning))
    with pytest.raises(ConfigError, match="print"):
        trained(learning=learning)


def test_a_difference_during_training_is_an_error(monkeypatch):
    sampler = Sampler(Walk, 2, compile_env=True, seed=0)
    sampler.collect("random", Steps(20))
    # Compiled code keeps the method that it was made from.
    monkeypatch.setattr(driver.Fleet, "catch_up", lambda fleet: None)
    monkeypatch.setattr(Walk, "observe", lambda env: np.ones(3, np.float32))
    with pytest.raises(EnvError, match=r"Environment \d: .*obs"):
        sampler.collect("random", Steps(100))


@pytest.mark.parametrize(("n_envs", "steps_apart"), [(1, 6_000), (1024, 50_000)])
def test_checks_are_rare_reach_all_environments_and_ignore_how_steps_are_grouped(n_envs, steps_apart):
    def checked(ticks_at_once, total=400_000):
        schedule = checking.CheckSchedule(n_envs)
        done = 0
        while done < total:
            ticks, env, tick = schedule.plan(min(ticks_at_once, total - done))
            if tick >= 0:
                yield done + tick, env
            done += ticks

    picks = list(checked(10_000))
    assert picks == list(checked(7))
    late = [tick for tick, _ in picks if tick > 100_000]
    assert np.diff(late).mean() * n_envs == pytest.approx(steps_apart, rel=0.05)
    assert {env for _, env in picks} == set(range(n_envs))
    assert len({tick % 8 for tick in late}) == 8


def test_costly_checks_take_a_twentieth_of_the_time(monkeypatch):
    now = 0.0
    monkeypatch.setattr(checking, "perf_counter", lambda: now)
    schedule = checking.CheckSchedule(64)
    n_checks = 0
    while now < 1000:
        ticks, _, tick = schedule.plan(128)
        now += ticks * 1e-4
        if tick >= 0:
            with schedule.timing():
                now += 0.5
            n_checks += 1
    assert n_checks == pytest.approx(1000 / 20 / 0.5, abs=2)


def test_an_sb3_callback_sees_every_step_and_frequent_fetches_earn_a_warning():
    def run(compile_env):
        rewards = []
        env = Walk()
        learning = {"callback": lambda local, _: rewards.append((*local["rewards"], env.place))}
        trained(208, env, learning, n_envs=1, batch_size=16, compile_env=compile_env)
        return rewards

    with pytest.warns(UserWarning, match="class or id in place of an instance"):
        assert run(True) == run(False)


def test_the_command_and_a_settings_file_take_the_setting(tmp_path, capsys):
    def planned(*options):
        assert main(["train", *options, "--dry-run"]) == 0
        return re.search(r'"compile_env": ([^,\s]+)', capsys.readouterr().out)[1]

    (tmp_path / "run.yaml").write_text("compile_env: auto")
    assert planned("--compile-env", "CartPole-v1") == "true"
    assert planned("CartPole-v1", "--compile-env", "auto") == '"auto"'
    assert planned("CartPole-v1", "--config", str(tmp_path / "run.yaml")) == '"auto"'


def test_the_compiled_form_is_a_gymnasium_environment():
    python = gymnasium.wrappers.TimeLimit(Walk("ansi"), 7)
    compiled = rollick.compile_env(copy.deepcopy(python))
    with pytest.raises(gymnasium.error.ResetNeeded):
        compiled.step(0)
    np.testing.assert_equal(compiled.reset(seed=4), python.reset(seed=4))
    for step, action in enumerate(np.random.default_rng(0).integers(-1, 2, 60).tolist()):
        result = python.step(action)
        np.testing.assert_equal(compiled.step(action), result)
        if result[2] or result[3]:
            np.testing.assert_equal(compiled.reset(), python.reset())
        if step == 30:
            assert compiled.render() == python.render()
            compiled.unwrapped.place = python.unwrapped.place = 0.5
    assert compiled.unwrapped.steps_ever == 60
    with pytest.raises(ConfigError, match="action has shape"):
        compiled.step([0, 1])
    with pytest.raises(ConfigError, match="print"):
        rollick.compile_env(Talker)
    with pytest.raises(ConfigError, match="one Gymnasium environment"):
        rollick.compile_env(Nim)


def test_check_says_whether_it_compiles():
    findings = rollick.check(Walk, n_steps=100)
    assert "does not work.\nWith compile_env=True, a checkpoint holds" in findings.report()
    assert findings.compile_refusal is None
    assert f"It compiles, and then makes {findings.compiled_steps_per_second:,.0f} steps/s" in findings.report()
    findings = rollick.check(Talker, n_steps=100)
    assert findings.compiled_steps_per_second is None
    assert "print" in findings.compile_refusal
    assert rollick.check(Talker, n_steps=100, compile_env=False).compile_refusal is None
