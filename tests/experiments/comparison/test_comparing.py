"""Comparisons with real runs, in real processes."""

import functools
import json
import os
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from command_line import run_line
from toys import Counter, assert_same_weights

import rollick
from rollick import A2C, PPO, ConfigError, RollickError
from rollick.experiments.comparison import folders, running
from rollick.experiments.comparison.curves import read_curve
from rollick.experiments.config.envs import EnvPlan
from rollick.experiments.pool import open_pool
from rollick.experiments.pool.processes import ProcessPool

SMALL = {"n_steps": 32, "n_epochs": 1, "batch_size": 32}
QUICK = "--no-preset --n-steps 32 --steps 128 --eval-episodes 2"


@pytest.fixture(scope="module")
def processes():
    pool = open_pool(n_jobs=1)
    yield pool
    ProcessPool.close(pool)


@pytest.fixture
def warm(processes, monkeypatch):
    """One process serves all these tests, so each also shows that earlier runs leave no trace in it."""
    monkeypatch.setattr(processes, "close", lambda: None)
    monkeypatch.setattr(running, "open_pool", lambda *arguments, **keywords: processes)


@pytest.fixture
def run(capsys):
    return functools.partial(run_line, capsys)


def agent(folder):
    return rollick.load(Path(folder, "agent.zip"))


def test_each_kind_of_entrant_has_the_bits_that_it_would_have_alone(warm):
    class Noisy(gymnasium.Wrapper):
        def __init__(self):
            super().__init__(gymnasium.make("CartPole-v1"))

        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward + np.random.normal(), *rest

    class Mine(A2C):
        pass

    def schedule(remaining):
        return 0.01 * remaining

    def factory(env, seed):
        return PPO("MlpPolicy", env, seed=seed, learning_rate=schedule, **SMALL)

    Path("dqn.yaml").write_text("learning_starts: 16\nnet_arch: [8]\n")
    entrants = [factory, Mine, "dqn.yaml", {"algo": "ppo", "steps": 64, "gamma": 0.5, **SMALL}]
    result = rollick.compare(Noisy, entrants, steps=96, seeds=[3, 8], eval_episodes=2, progress_bar=False)
    alone = {
        "factory": factory(Noisy, 8).learn(96),
        "Mine": A2C("MlpPolicy", Noisy, seed=8).learn(96),
        "dqn": rollick.DQN("MlpPolicy", Noisy, seed=8, learning_starts=16, policy_kwargs={"net_arch": [8]}).learn(96),
        "PPO": PPO("MlpPolicy", Noisy, seed=8, gamma=0.5, **SMALL).learn(64),
    }
    assert (result.env, result.folder) == ("CartPole-v1", Path("runs/CartPole-v1_compare_1"))
    assert list(result.entrants) == list(alone)
    for name, model in alone.items():
        last = result.entrants[name].runs[-1]
        code = {"learning_rate": schedule} if name == "factory" else {}
        assert_same_weights(rollick.load(last.folder / "agent.zip", **code), model)
        assert last.score == rollick.evaluate(model, Noisy, 2, seed=9).mean
    assert json.loads((result.folder / "summary.json").read_text()) == result.as_json()


def test_so_does_the_torch_engine_on_several_threads(warm):
    settings = {"engine": "torch", "n_steps": 512, "batch_size": 512, "policy_kwargs": {"net_arch": [256, 256]}}
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        result = rollick.compare("CartPole-v1", [PPO], steps=512, seeds=1, eval_episodes=0, n_epochs=1, **settings)
        alone = PPO("MlpPolicy", "CartPole-v1", seed=0, n_epochs=1, **settings).learn(512)
    finally:
        torch.set_num_threads(threads)
    only = result.entrants["PPO"].runs[0]
    assert_same_weights(agent(only.folder), alone)
    assert only.score == pytest.approx(np.mean([episode.reward for episode in alone.parts.recent_episodes][-20:]))


def test_the_report_says_how_many_episodes_a_curve_averages(warm):
    def report(entrants):
        result = rollick.compare(Counter, entrants, steps=32, seeds=1, threshold=3, out="windows", eval_episodes=0)
        return repr(result), (result.folder / "report.html").read_text()

    narrow = {"narrow": SMALL | {"stats_window_size": 5}}
    text, html = report(narrow)
    assert "the mean of its last 5 training episodes does" in text
    assert "The mean return of the last 5 training episodes:" in html
    text, html = report(narrow | {"usual": SMALL})  # which reads the first entrant's run from its folder
    assert "the mean of its last 20 training episodes (5 for narrow) does" in text
    assert "The mean return of the last 20 training episodes (5 for narrow):" in html


def test_the_threshold_is_reached_with_the_twentieth_episode(warm):
    result = rollick.compare(Counter, {"a": SMALL}, steps=96, seeds=1, threshold=3, env_kwargs={"length": 3})
    only = result.entrants["a"]
    assert [(point.steps, point.mean_return) for point in only.runs[0].curve] == [(32, 3), (64, 3), (96, 3)]
    assert only.steps_to_threshold == 64
    assert only.seconds_to_threshold == only.runs[0].curve[1].seconds


def test_runs_that_fail_are_recorded_and_tried_again_and_finished_ones_are_kept(warm):
    def fragile(env, seed):
        if seed == 0 and not Path("mended").exists():
            raise KeyError("gear")
        return PPO("MlpPolicy", env, seed=seed, **SMALL)

    entrants = {
        "fragile": fragile,
        "diverges": {"learning_rate": 1e30, **SMALL},
        "one seed": lambda env, seed: PPO("MlpPolicy", env, seed=1, **SMALL),
    }
    arguments = {"steps": 128, "seeds": 2, "eval_episodes": 1, "out": "out"}
    with pytest.warns(UserWarning, match="failed") as caught:
        first = rollick.compare("CartPole-v1", entrants, **arguments)
    errors = {name: [run.error for run in each.runs] for name, each in first.entrants.items()}
    assert len(caught) == 4
    assert errors["fragile"] == ["KeyError: 'gear'", None]
    assert all("NaN or infinite" in error for error in errors["diverges"])
    assert "was given seed=0, and its model has seed=1" in errors["one seed"][0]
    assert "in fragile" in Path("out/fragile/seed-0/error.txt").read_text()
    assert first.threshold == 475

    Path("mended").touch()
    mended = {"fragile": fragile, "diverges": SMALL}
    second = rollick.compare("CartPole-v1", mended, **arguments)
    assert [len(each.scores) for each in second.entrants.values()] == [2, 2]
    assert second.entrants["fragile"].runs[1] == first.entrants["fragile"].runs[1]  # with its very seconds
    assert not Path("out/fragile/seed-0/error.txt").exists()

    with pytest.raises(ConfigError, match=r"has gamma=0\.99, and now fragile has 0\.5"):
        rollick.compare("CartPole-v1", {"fragile": {"gamma": 0.5, **SMALL}}, **arguments)
    with pytest.raises(ConfigError, match="has total_timesteps=128"):
        rollick.compare("CartPole-v1", mended, **arguments | {"steps": 256})


def test_a_failed_run_goes_on_from_its_checkpoint_unless_its_settings_have_changed(warm, run, monkeypatch):
    class Unplugged(Counter):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 80 and Path("unplugged").exists():
                raise ConnectionError
            return super().step(action)

    monkeypatch.setitem(gymnasium.registry, "Plug-v0", gymnasium.envs.registration.EnvSpec("Plug-v0", Unplugged))
    line = f"train Plug-v0 {QUICK} --checkpoint-every 32 --seeds 1"
    Path("unplugged").touch()
    assert "ConnectionError" in run(f"{line} --out same", 1)
    shutil.copytree("same", "changed")
    before = read_curve(Path("same/seed-0"))
    Path("unplugged").unlink()
    run(f"{line} --out same")
    run(f"{line} --out changed --gamma 0.5")
    assert read_curve(Path("same/seed-0"))[:2] == before
    assert read_curve(Path("changed/seed-0"))[:2] != before
    assert agent("changed/seed-0").gamma == 0.5
    assert list(Path().rglob("error.txt")) == []


def test_an_edited_schedule_is_another_entrant(warm):
    def compare(rate):
        entrant = {"learning_rate": lambda remaining: rate * remaining, **SMALL}
        return rollick.compare(Counter, [entrant], steps=32, seeds=1, out="out")

    assert compare(0.1) == compare(0.1)
    with pytest.raises(ConfigError, match="has learning_rate="):
        compare(0.2)


def test_another_factory_of_one_class_is_another_environment(warm):
    def compare(length):
        return rollick.compare(functools.partial(Counter, length), [SMALL], steps=32, seeds=1, out="out")

    assert compare(4) == compare(4)
    with pytest.raises(ConfigError, match="has the environment's factory or arguments="):
        compare(5)


def test_the_score_of_a_run_is_not_reported_for_the_steps_that_a_resume_adds(warm, run):
    line = "train CartPole-v1 --no-preset --algo a2c --n-steps 32 --eval-episodes 1 --seeds 1 --out out"
    run(f"{line} --steps 32")
    run("train --resume out/seed-0 --steps 64")
    assert "has total_timesteps=32, and now A2C has 64" in run(f"{line} --steps 64", 2)


def test_it_is_an_error_if_every_run_fails(warm):
    with pytest.warns(UserWarning, match="failed"), pytest.raises(RollickError, match=r"(?s)Every run failed.*Box"):
        rollick.compare("CartPole-v1", ["sac"], seeds=1, out="out")
    assert json.loads(Path("out/summary.json").read_text())["entrants"]["SAC"]["failed"] == 1


def test_the_commands_make_the_runs_of_train(warm, run):
    run(f"train CartPole-v1 {QUICK} --algo a2c --seed 6 --out alone")
    printed = run(f"train CartPole-v1 {QUICK} --algo a2c --seed 5 --seeds 2 --out seeds")
    assert "2 of 2 runs done" in printed
    assert_same_weights(agent("seeds/seed-6"), agent("alone"))
    for name in ("evaluation.json", "settings.json"):
        assert Path("seeds/seed-6", name).read_text() == Path("alone", name).read_text()
    assert "repeat their command with --out seeds" in run("train --resume seeds", 2)
    assert "mean return" in run("eval seeds/seed-5 --episodes 1")

    Path("short.toml").write_text('algo = "a2c"\ngamma = 0.5\n')
    line = f"compare CartPole-v1 --algo ppo a2c --config short.toml {QUICK} --seed 6 --out all"
    assert json.loads(run(f"{line} --dry-run"))["short"]["gamma"] == 0.5
    assert "can't tell" in run(f"{line} --seeds 1")
    assert_same_weights(agent("all/A2C/seed-6"), agent("alone"))
    again = run(f"{line} --seeds 1 --threshold -5")
    assert "3 finished runs already" in again
    assert "reached -5" in again
    assert "short" in Path("all/report.html").read_text()


def test_a_game_is_scored_against_a_random_player(warm, run):
    run(f"train classic/tictactoe-v3 {QUICK} --seeds 1 --out out")
    summary = json.loads(Path("out/summary.json").read_text())
    match = json.loads(Path("out/seed-0/evaluation.json").read_text())["against_random"]
    assert summary["entrants"]["PPO"]["scores"] == [(match["wins"] + match["draws"] / 2) / 4]
    assert "random player" in summary["score"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare CartPole-v1", "Name the entrants"),
        ("compare CartPole-v1 --algo ppo dqm", "Did you mean 'DQN'"),
        ("compare CartPole-v1 --algo ppo PPO", "Two entrants are called 'PPO'"),
        ("compare CartPole-v1 --algo ppo dqn --clip-range 0.1", "DQN has no setting 'clip_range'"),
        ("compare CartPole-v1 --config none.yaml", "can't be read"),
        ("compare CartPole-v1 --algo ppo --seeds 0", "seeds"),
        ("compare CartPole-v1 --algo ppo --threshold nan", "threshold"),
        ("compare CartPole-v1 --algo ppo --ray-options dict(num_cpus=2)", "only with backend='ray'"),
        ("compare CartPole-v1 --algo ppo --out .", "not an empty folder"),
        ("compare --config a.yaml b.yaml", "a is for CartPole-v1, and b for Acrobot-v1"),
        ("train CartPole-v1 --jobs 2", "only with --seeds"),
        ("train CartPole-v1 --seeds 2 --resume out", "--out out"),
    ],
)
def test_bad_options_leave_no_folder(run, line, message):
    Path("a.yaml").write_text("env: CartPole-v1")
    Path("b.yaml").write_text("env: Acrobot-v1")
    assert message in run(line, 2)
    assert sorted(os.listdir()) == ["a.yaml", "b.yaml"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": Counter()}, "each run makes its own"),
        ({"env": lambda: 3}, "no environment"),
        ({"entrants": "ppo"}, "a list of entrants"),
        ({"entrants": [PPO()]}, "it must be an algorithm's name or class"),
        ({"entrants": [lambda seed: None]}, "keywords env, seed"),
        ({"entrants": [{"gama": 0.9}]}, "gamma"),
        ({"entrants": [{"seed": 1}]}, "can't have a seed"),
        ({"entrants": {"a": PPO, "A": A2C}}, "letter case"),
        ({"seeds": [1, 1]}, "different ones"),
        ({"seed": 1}, "no seed"),
        ({"backend": "thread"}, "backend"),
    ],
)
def test_bad_arguments_leave_no_folder(arguments, message):
    with pytest.raises(ConfigError, match=message):
        rollick.compare(**{"env": Counter, "entrants": [PPO]} | arguments)
    assert os.listdir() == []


def test_two_comparisons_cannot_share_a_folder():
    with folders.claimed(Path("out"), EnvPlan("Toy-v0"), "compare"), pytest.raises(ConfigError, match="Other runs"):
        rollick.compare(Counter, [PPO], out="out")


HALTING = """
import pathlib, time, gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Halting(CartPoleEnv):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 80 and pathlib.Path("out/seed-0/result.json").exists() and pathlib.Path("halt").exists():
            pathlib.Path("halted").touch()
            time.sleep(600)
        return super().step(action)

gymnasium.register("Halting-v0", Halting, max_episode_steps=50)
"""


def test_it_goes_on_after_a_kill_which_leaves_no_process(warm, run, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setitem(gymnasium.registry, "Halting-v0", gymnasium.envs.registration.EnvSpec("Halting-v0", ""))
    Path("halting.py").write_text(HALTING)
    Path("halt").touch()
    line = f"train halting:Halting-v0 {QUICK} --checkpoint-every 32"
    several = f"{line} --seeds 2 --jobs 1 --out out"
    parent = subprocess.Popen([sys.executable, "-m", "rollick.cli", *several.split()])
    try:
        while not Path("halted").exists():
            assert parent.poll() is None
            time.sleep(0.05)
        children = psutil.Process(parent.pid).children(recursive=True)
    finally:
        parent.kill()
        parent.wait()
    assert children
    for child in psutil.wait_procs(children, timeout=1)[1]:  # an orphan may wait long to be reaped
        assert child.status() == psutil.STATUS_ZOMBIE

    Path("halt").unlink()
    finished_at = Path("out/seed-0/agent.zip").stat().st_mtime_ns
    before = read_curve(Path("out/seed-1"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Overriding environment")
        assert "1 finished run already" in run(several)
    run(f"{line} --seed 1 --out alone")
    assert Path("out/seed-0/agent.zip").stat().st_mtime_ns == finished_at
    assert_same_weights(agent("out/seed-1"), agent("alone"))
    curve = read_curve(Path("out/seed-1"))
    assert curve[:2] == before  # so it didn't start anew
    assert [point.steps for point in curve] == [32, 64, 96, 128]
    assert np.all(np.diff([point.seconds for point in curve]) > 0)


def test_runs_as_ray_tasks_send_their_folders_back(local_ray):
    def factory(env, seed):
        if seed == 0:
            os._exit(3)
        assert sys.modules["ray"].get_runtime_context().get_task_id()
        return PPO("MlpPolicy", env, seed=seed, **SMALL)

    with pytest.warns(UserWarning, match="seed 0 failed: Ray couldn't finish it"):
        result = rollick.compare("CartPole-v1", [factory], steps=64, seeds=2, backend="ray", n_jobs=1)
    lost, finished = result.entrants["factory"].runs
    assert lost.score is None
    assert_same_weights(agent(finished.folder), PPO("MlpPolicy", "CartPole-v1", seed=1, **SMALL).learn(64))
    assert [point.steps for point in finished.curve] == [32, 64]
    with pytest.raises(ConfigError, match="Ray started no run"):
        rollick.compare(Counter, [PPO], backend="ray", ray_options={"resources": {"absent": 1}, "wait": 0.3})
