"""Searches with real training. Their spaces are so small that they end long before their time."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import rollick
from rollick.cli import main
from rollick.errors import ConfigError
from rollick.experiments.config.plan import resolve
from rollick.experiments.tuning.runs import Goal, Training


class Lever(gymnasium.Env):
    """Action 1 pays 1. An episode has four steps, and only the last has an info: how many pulls were missed."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.missed = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        self.missed += 1 - int(action)
        info = {"missed": self.missed} if self.t == 4 else {}
        return np.ones(1, np.float32), float(action), self.t == 4, False, info


def test_the_command_goes_on_after_a_kill_and_its_file_trains_the_very_agent(capsys):
    Path("space.yaml").write_text("replace: true\nlearning_rate: [0.003, 1e30]\nn_steps: 128\nn_epochs: 2\n")
    command = "tune CartPole-v1 --no-preset --steps 512 --space space.yaml --seeds 2 --eval-episodes 3 --out out"
    arguments = [*command.split(), "--jobs", "1", "--seed", "0"]
    with subprocess.Popen([sys.executable, "-m", "rollick.cli", *arguments], stdout=subprocess.DEVNULL) as first:
        while not any(Path("out/trials").glob("*.json")):
            assert first.poll() is None
            time.sleep(0.02)
        first.send_signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGKILL)
    kept = {path: path.read_bytes() for path in Path("out/trials").glob("*.json")}

    assert main(arguments) == 0
    printed = capsys.readouterr().out
    assert "It goes on after" in printed
    assert "on 2 fresh seeds" in printed
    assert kept == {path: path.read_bytes() for path in kept}
    summary = json.loads(Path("out/summary.json").read_text())
    assert len(summary["failures"]) == 1  # at a learning rate of 1e30
    assert len(summary["finalists"]) == 2
    winner = summary["finalists"][0]
    assert summary["confirmed"] == pytest.approx(np.mean(winner["scores"]))

    seed = str(summary["agent_seed"])
    assert main(["train", "--config", "out/best.yaml", "--seed", seed, "--eval-episodes", "3", "--out", "again"]) == 0
    assert json.loads(Path("again/evaluation.json").read_text())["mean"] == max(winner["scores"])
    weights = rollick.load("again/agent.zip").policy.state_dict()
    torch.testing.assert_close(rollick.load("out/agent.zip").policy.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The curve of")  # runs end at the threshold, each at its own step
def test_a_class_of_the_users_is_tuned_for_the_least_time_to_a_low_info_value():
    class Mine(rollick.PPO):
        pass

    result = rollick.tune(
        Lever,
        Mine,
        steps=2048,
        space={"replace": True, "learning_rate": [1e-9, 0.02]},
        score="missed",
        minimize=True,
        threshold=0.2,
        seeds=2,
        seed=0,
        n_jobs=1,
        progress_bar=False,
        n_steps=128,
        n_epochs=1,
        compile_env=True,
    )
    assert result.settings == {"learning_rate": 0.02, "n_steps": 128, "n_epochs": 1, "compile_env": True}
    assert result.confirmed == 0
    assert result.finalists[0].steps_to_threshold < 2048
    assert result.folder == Path("runs/Lever_Mine_tuning_1")
    assert rollick.load(result.agent).predict(np.ones(1, np.float32), deterministic=True)[0] == 1
    plan = resolve([("env", "CartPole-v1"), ("algo", "ppo")], result.folder / "best.yaml")
    assert (plan.total_timesteps, plan.settings["learning_rate"]) == (2048, 0.02)

    for given in (result, result.folder):
        lines = rollick.plot(given).axes[0].get_lines()
        assert [line.get_label() for line in lines] == [f"{each.name} (2 runs)" for each in result.finalists]
    histories = [rollick.load(path).history for path in result.runs_by_label()[result.finalists[0].name]]
    assert lines[0].get_ydata()[0] == pytest.approx(np.mean([each["rollout/ep_rew_mean"][0] for each in histories]))


def test_runs_as_ray_tasks_send_their_agents_back(local_ray):
    space = {"replace": True, "gamma": [0.9, 0.99]}
    small = {"preset": False, "n_steps": 64, "n_epochs": 1}
    result = rollick.tune("CartPole-v1", space=space, steps=64, seeds=1, seed=0, backend="ray", n_jobs=1, **small)
    alone = rollick.PPO("MlpPolicy", "CartPole-v1", seed=100, **result.settings).learn(64)
    assert result.confirmed == rollick.evaluate(alone, "CartPole-v1", seed=101).mean
    torch.testing.assert_close(rollick.load(result.agent).policy.state_dict(), alone.policy.state_dict())


def plan_of(**options):
    return resolve({"env": "CartPole-v1", "preset": False, "seed": 0, "n_steps": 64, "n_epochs": 1, **options}.items())


def test_a_run_reports_its_looks_and_stops_when_told():
    reports = []

    def report(progress):
        reports.append(progress)
        return len(progress.looks) < 2

    outcome = Training(plan_of(steps=512), Goal(eval_episodes=2), seconds=None, confirms=False)(report)
    assert outcome.score is None
    assert (outcome.progress.steps, len(outcome.progress.looks)) == (256, 2)
    assert outcome.progress == reports[-1]


def test_a_run_takes_the_steps_that_fit_into_its_time(monkeypatch):
    steps = [0]

    class Slow(gymnasium.Wrapper):
        def step(self, action):
            steps[0] += 1
            return super().step(action)

    class Clock:
        def monotonic():
            return steps[0] / 100 + 50 * (steps[0] > 100) + 50 * (steps[0] > 150)  # two pauses in the timed trial

    monkeypatch.setattr("rollick.experiments.tuning.runs.time", Clock)
    plan = plan_of()
    plan.env = plan.env.of(lambda: Slow(gymnasium.make("CartPole-v1")))
    outcome = Training(plan, Goal(eval_episodes=2), seconds=6.4, confirms=False)(lambda progress: True)
    assert outcome.progress.total == outcome.progress.steps == 640
    assert outcome.progress.seconds == pytest.approx(6.4)  # without the looks' episodes
    assert len(outcome.progress.looks) == 3


def test_a_game_is_scored_against_a_random_player():
    plan = plan_of(env="classic/tictactoe-v3", steps=64)
    outcome = Training(plan, Goal(eval_episodes=4), seconds=None, confirms=True)(lambda progress: True)
    Path("agent.zip").write_bytes(outcome.agent)
    assert outcome.score == rollick.match("agent.zip", "random", "classic/tictactoe-v3", 8, seed=1).score


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"minutes": 0}, "minutes=0"),
        ({"minimize": True}, "Give score too"),
        ({"score": 3}, "a key of the environment's info"),
        ({"seeds": 0}, "seeds=0"),
        ({"total_timesteps": 5}, "called steps"),
        ({"gama": 0.9}, "Did you mean 'gamma'"),
    ],
)
def test_bad_arguments_leave_no_folder(arguments, message):
    with pytest.raises(ConfigError, match=message):
        rollick.tune("CartPole-v1", n_jobs=1, **arguments)
    assert list(Path().iterdir()) == []


def test_the_extra_is_named_where_optuna_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ConfigError, match=r"\[tune\]"):
        rollick.tune("CartPole-v1")
