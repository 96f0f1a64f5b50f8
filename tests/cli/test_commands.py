import contextlib
import csv
import functools
import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import gymnasium
import imageio.v3 as iio
import numpy as np
import onnxruntime
import pygame
import pytest
from command_line import run_line
from toys import Counter, assert_same_weights

import rollick
from rollick import catalogue
from rollick.cli import main

QUICK = "--no-preset --n-steps 16 --n-epochs 1 --steps 32 --seed 0 --eval-episodes 0"


class Painted(Counter):
    """Its picture, of odd size, has 50 times the count in every pixel."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, length=3, render_mode=None, breaks=False):
        super().__init__(length)
        self.render_mode, self.breaks = render_mode, breaks

    def step(self, action):
        if self.breaks:
            raise RuntimeError("[red]the \x1b[2Jgear[/] broke")
        return super().step(action)

    def render(self):
        return np.full((15, 21, 3), 50 * self.count, np.uint8)


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command, and returns what it printed: to stderr if it is expected to fail."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name, kind in (("Painted-v0", Painted), ("Counter-v0", Counter)):
        monkeypatch.setitem(gymnasium.registry, name, gymnasium.envs.registration.EnvSpec(name, kind))

    return functools.partial(run_line, capsys)


def test_help_imports_nothing_heavy():
    code = "from rollick.cli import main; import sys; main(['--help']); main(['train', '-h']); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"train", "eval", "play", "plot", "--dry-run"} <= set(printed)
    assert not {"torch", "numba", "numpy", "gymnasium"} & set(printed)


def test_the_demo_solves_cartpole_and_leaves_a_whole_folder(run):
    printed = run("train CartPole-v1 --seed 0")
    assert "fused engine" in printed
    assert "the preset CartPole" in printed
    assert "\x1b" not in printed
    folder = Path("runs/CartPole-v1_PPO_1")
    assert printed.splitlines()[-1].endswith(str(folder / "agent.zip"))
    assert json.loads((folder / "evaluation.json").read_text())["mean"] >= 475
    assert json.loads((folder / "versions.json").read_text())["gymnasium"] == gymnasium.__version__
    with open(folder / "progress.csv", newline="") as file:
        assert [int(row["step"]) for row in csv.DictReader(file)] == list(range(256, 100_097, 256))


def test_the_command_gives_the_weights_of_the_same_call_in_python_and_its_settings_repeat_it(run):
    run("train CartPole-v1 --no-preset --n-steps 16 --steps 64 --learning-rate lin_1e-3 --eval-episodes 0 --out a")
    run("train --config a/settings.json --eval-episodes 0 --out b")
    seed = json.loads(Path("a/settings.json").read_text())["seed"]
    with rollick.PPO(env="CartPole-v1", n_steps=16, learning_rate=rollick.LinearSchedule(1e-3), seed=seed) as model:
        model.learn(64)
    assert_same_weights(model, rollick.load("a/agent.zip"))
    assert_same_weights(model, rollick.load("b/agent.zip"))


@pytest.mark.parametrize("algo", catalogue.ALGORITHMS)
def test_every_algorithm_trains(run, algo):
    env = "Pendulum-v1" if algo in ("ARS", "SAC", "TQC", "CrossQ", "TD3", "DDPG") else "CartPole-v1"
    if algo == "ARS":
        own = "--n-delta 2 --env-kwargs.max-episode-steps 8"
    elif getattr(rollick, algo).uses_replay:
        own = "--learning-starts 24 --buffer-size 99 --batch-size 8"
    else:
        own = "--n-steps 16"
    run(f"train {env} --algo {algo.lower()} --no-preset --steps 32 --net-arch 8 {own} --eval-episodes 1 --out a")
    model = rollick.load("a/agent.zip")
    assert (type(model).__name__, model.num_timesteps) == (algo, 32)
    assert model.num_updates > 0


def test_a_dry_run_prints_only_json_and_makes_nothing(run):
    options = "--n_envs=2 --dueling --gradient-steps -1 --train-freq 2 episode --policy-kwargs.net-arch 4 5 --noisy"
    found = json.loads(run(f"train --algo dqn {options} --dry-run CartPole-v1 --no-double-q --steps 1.5M"))
    expected = {"algo": "DQN", "n_envs": 2, "dueling": True, "gradient_steps": -1, "train_freq": [2, "episode"]}
    expected |= {"policy_kwargs": {"net_arch": [4, 5]}, "noisy": True, "double_q": False, "total_timesteps": 1_500_000}
    assert found.items() >= (expected | {"preset": "CartPole", "learning_rate": 2.3e-3, "tau": 1}).items()
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "Name an environment"),
        ("train CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("train CartPole-v1 --gama 0.9", "Did you mean 'gamma'"),
        ("train CartPole-v1 --gamma 2", "gamma=2 is not valid"),
        ("train CartPole-v1 --gamma", "gamma=True is not valid"),
        ("train CartPole-v1 --gamma 1 --gamma 0", "'gamma' is repeated"),
        ("train CartPole-v1 --steps 0", "total_timesteps=0 is not valid"),
        ("train CartPole-v1 --log cvs", "Did you mean 'csv'"),
        ("train CartPole-v1 --entry a", "needs a --config"),
        ("train CartPole-v1 --import not_there", "'not_there' can't be imported"),
        ("train Pendulum-v1 --algo dqn", "Use PPO"),
        ("train Pendulum-v1 --no-use-sde --sde-sample-freq 4", "--no-preset turns it off"),
        ("train CartPole-v1 --dry-run --learning-rate lin_-1", "learning_rate(1)=-1.0 is not valid"),
        ("train CartPole-v1 --dry-run --gamma nan", "gamma=nan is not valid"),
        ("train CartPole-v1 --dry-run --log nope", "'nope'"),
        ("train CartPole-v1 --dry-run --no-checkpoints --checkpoint-every 3", "goes with neither"),
        ("train CartPole-v1 --dry-run --checkpoint-every 0", "--checkpoint-every=0 is not valid"),
        ("train CartPole-v1 --eval-episodes -1", "--eval-episodes"),
        ("trian", 'Did you mean "train"'),
        ("train --resume .", "not the folder of a run"),
        ("train --resume a --out b", "leave out --config"),
        ("train CartPole-v1 --no-checkpoints --checkpoint-every 9", "goes with neither"),
        ("match random random", "Name the environment"),
        ("match random random CartPole-v1", "needs a PettingZoo game"),
        ("check CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("eval nowhere", "There is no nowhere."),
        ("eval .", "holds no agent.zip"),
        ("eval . --episodes 0", "--episodes"),
        ("eval . --episodes 1.000", "could mean 1 or 1000"),
        ("eval . --episodes 2.5", "--episodes=2.5 is not valid"),
        ("train CartPole-v1 --steps 100.000", "could mean 100 or 100000"),
        ("plot", "There is no progress.csv in runs"),
    ],
)
def test_bad_input_is_named_without_a_traceback_or_a_folder(run, line, message):
    printed = run(line, status=2)
    assert message in printed
    assert "Traceback" not in printed
    assert os.listdir() == []


def test_an_environment_that_raises_shows_its_own_traceback_as_text(run):
    printed = run(f"train Painted-v0 {QUICK} --env-kwargs.breaks true", status=1)
    assert "[red]the \\x1b[2Jgear[/] broke" in printed
    assert "in step" in printed
    assert "rollick/cli" not in printed


def test_no_folder_is_overwritten(run):
    for _ in range(2):
        run(f"train Counter-v0 {QUICK}")
    assert sorted(os.listdir("runs")) == ["Counter-v0_PPO_1", "Counter-v0_PPO_2"]
    before = {path: path.read_bytes() for path in Path("runs").rglob("*.*")}
    assert "holds a run already" in run(f"train Counter-v0 {QUICK} --out runs/Counter-v0_PPO_1", status=2)
    assert "not an empty folder" in run(f"train Counter-v0 {QUICK} --out runs", status=2)
    assert "is a file" in run(f"train Counter-v0 {QUICK} --out runs/Counter-v0_PPO_1/agent.zip/a", status=2)
    assert before == {path: path.read_bytes() for path in Path("runs").rglob("*.*")}


def test_eval_builds_the_environment_of_the_run(run):
    run(f"train Counter-v0 {QUICK} --env-kwargs.length 5 --out a")
    assert json.loads(run("eval a --json --episodes 2"))["returns"] == [5, 5]
    assert "mean return 7.00" in run("eval a/agent.zip --env-kwargs dict(length=7)")
    os.rename("a/agent.zip", "alone.zip")
    assert "Name the environment" in run("eval alone.zip", status=2)
    assert "mean return 3.00" in run("eval alone Counter-v0")
    assert "observation space" in run("eval alone CartPole-v1", status=2)
    Path("alone.zip").write_text("no agent")
    assert "alone.zip" in run("eval alone.zip Counter-v0", status=1)


@pytest.mark.parametrize("wrapper", ["none", "gymnasium.wrappers.RecordEpisodeStatistics"])
def test_an_endless_episode_is_cut_and_reported(run, wrapper):
    options = QUICK.replace("episodes 0", "episodes 1")
    printed = run(f"train Counter-v0 {options} --env-kwargs.length -1 --env-wrapper {wrapper} --out a")
    assert "mean return 10000.00" in printed
    assert "1 of 1 ended only at the limit" in printed
    assert json.loads(run("eval a --json --episodes 2 --max-steps 4"))["cut"] == 2


def test_an_environment_of_a_module_in_the_present_folder_needs_leave_later(run):
    Path("my_envs.py").write_text("import gymnasium, toys\ngymnasium.register('Mine-v0', toys.Counter)")
    run(f"train my_envs:Mine-v0 {QUICK} --out a")
    assert "add --import my_envs" in run("eval a", status=2)
    assert "mean return 3.00" in run("eval a --import my_envs")
    del sys.modules["my_envs"], gymnasium.registry["Mine-v0"]


@pytest.mark.parametrize("name", ["a.gif", "a.mp4", "films/a.webm"])
def test_play_records_every_state_of_every_episode(run, name):
    run(f"train Painted-v0 {QUICK} --out a")
    run(f"play a --episodes 2 --out {name}")
    frames = iio.imread(name, index=None, plugin="pillow" if name == "a.gif" else "FFMPEG")
    np.testing.assert_allclose(frames[:, 4, 4, 0], [0, 50, 100, 150] * 2, atol=6)


def test_play_opens_a_window_or_says_why_not(run, monkeypatch):
    run(f"train Painted-v0 {QUICK} --out a")
    painted = []
    monkeypatch.setattr("pygame.display.flip", lambda: painted.append(pygame.display.get_surface().get_at((4, 4)).r))
    assert "mean return 3.00" in run("play a")
    assert painted[:4] == [0, 50, 100, 150]
    assert "must end in .gif" in run("play a --out a/agent.zip", status=2)
    assert "no render mode 'rgb_array'" in run("play a Counter-v0 --out a.gif", status=2)
    assert "broke" in run("play a --out a.gif --env-kwargs dict(breaks=True)", status=1)
    assert os.listdir() == ["a"]
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    assert "no display" in run("play a", status=2)


def test_plot_joins_seeds_and_parts_settings(run):
    for options in ("--env-kwargs.length 2", "--env-kwargs.length 4"):
        for seed in (0, 1):
            run(f"train Counter-v0 {QUICK.replace('seed 0', f'seed {seed}')} {options}")
    assert run("plot").splitlines() == [
        "PPO, env_kwargs={'length': 2}: 2 at step 32 (from 2 to 2 over 2 runs)",
        "PPO, env_kwargs={'length': 4}: 4 at step 32 (from 4 to 4 over 2 runs)",
        "Saved the plot as curves.png",
    ]
    assert iio.imread("curves.png").shape[:2] == (600, 1050)


def logged(folder):
    """The rows of both logs, without what depends on the clock."""
    with open(f"{folder}/progress.csv", newline="") as file:
        rows = [*csv.DictReader(file), *map(json.loads, Path(folder, "progress.jsonl").read_text().splitlines())]
    return [
        {name: value for name, value in row.items() if name.startswith(("step", "rollout", "train"))} for row in rows
    ]


LONGER = "CartPole-v1 --n-envs 2 --steps 640 --seed 0 --eval-episodes 0 --checkpoint-every 0.256k --log json"


@pytest.mark.parametrize("lost", [1, 2])
def test_a_resumed_run_ends_with_the_weights_and_the_logs_of_one_left_alone(run, lost):
    run(f"train {LONGER} --out whole")
    shutil.copytree("whole", "killed")  # with logs that reach beyond its last checkpoint, if it has any
    for path in (Path("killed/agent.zip"), *sorted(Path("killed/checkpoints").glob("*.zip"))[-lost:]):
        path.unlink()
    printed = run("train --resume killed --eval-episodes 0 --backend thread")
    assert ("goes on from step 512" if lost == 1 else "starts anew") in printed
    assert_same_weights(rollick.load("whole/agent.zip"), rollick.load("killed/agent.zip"))
    assert logged("killed") == logged("whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_checkpoint_to_evaluate_and_to_resume(run, monkeypatch, capsys, number):
    step = Counter.step

    def signalling(self, action):
        if self.count == 40:
            signal.raise_signal(number)
        return step(self, action)

    with monkeypatch.context() as patch:
        patch.setattr(Counter, "step", signalling)
        with pytest.raises(SystemExit) as ending:
            sys.exit(
                main(shlex.split(f"train Counter-v0 {QUICK.replace('32', '64')} --env-kwargs.length 50 --out 'a b'"))
            )
    assert ending.value.code == 128 + number
    assert "rollick train --resume 'a b'" in capsys.readouterr().out
    assert "mean return 50.00" in run("eval 'a b'")
    assert "64 of 64 steps, return 50.00" in run("train --resume 'a b'")


def test_a_resume_may_lengthen_a_run_but_not_change_it(run):
    run(f"train Counter-v0 {QUICK} --out a")
    assert "has gamma=0.99, and can't go on with 0.5" in run("train --resume a --gamma 0.5", status=2)
    assert "has env='Counter-v0'" in run("train Painted-v0 --resume a", status=2)
    assert "has taken 32 steps already" in run(f"train Counter-v0 {QUICK} --resume a")
    run("train --resume a --steps 48")
    assert rollick.load("a/agent.zip").num_timesteps == 48
    assert json.loads(run("train --resume a --dry-run"))["total_timesteps"] == 48
    assert "can't shorten it to 40" in run("train --resume a --steps 40", status=2)
    run(f"train Counter-v0 {QUICK} --out b --no-checkpoints")
    assert "no checkpoint to go on from" in run("train --resume b", status=2)


def test_a_resume_keeps_the_options_that_are_no_settings(run):
    def upkeep():
        steps = [int(path.stem.partition("-")[2]) for path in sorted(Path("a/checkpoints").glob("*.zip"))]
        return steps, len(json.loads(Path("a/evaluation.json").read_text())["returns"])

    run(f"train Counter-v0 {QUICK.replace('episodes 0', 'episodes 2')} --checkpoint-every 16 --log stdout --out a")
    assert "train/loss" in run("train --resume a --steps 80")
    assert upkeep() == ([64, 80], 2)
    run("train --resume a --steps 96 --checkpoint-every 48 --eval-episodes 3")
    run("train --resume a --steps 176")
    assert upkeep() == ([144, 176], 3)
    Path("a/upkeep.json").write_text('{"formats": [], "eval_episodes": -1, "checkpoint_every": null}')
    assert "upkeep.json can't be used: eval_episodes=-1" in run("train --resume a", status=2)


def test_a_folder_without_those_options_resumes_with_the_defaults_and_its_logs(run):
    run(f"train Counter-v0 {QUICK} --log json --out a")
    Path("a/upkeep.json").unlink()
    assert "over 20 episodes" in run("train --resume a --steps 48")
    assert json.loads(Path("a/progress.jsonl").read_text().splitlines()[-1])["step"] == 48


def test_a_board_game_is_trained_matched_and_recorded(run):
    printed = run(f"train classic/tictactoe-v3 {QUICK.replace('episodes 0', 'episodes 3')} --out a")
    assert "Against a random player" in printed
    seats = json.loads(Path("a/evaluation.json").read_text())["against_random"]["seats"]
    assert {name: seat["wins"] + seat["draws"] + seat["losses"] for name, seat in seats.items()} == {
        "player_1": 3,
        "player_2": 3,
    }
    expected = rollick.match("random", "a/agent.zip", "classic/tictactoe-v3", 10, seed=4)
    assert str(expected) in run("match random a --games 10 --seed 4")
    run("play a --out a.gif --env-kwargs dict(screen_height=90)")
    assert 6 <= len(iio.imread("a.gif", index=None)) <= 10  # the empty board, and five to nine moves


def test_check_fails_where_there_is_a_problem(run, capsys):
    assert "No problem was found" in run("check CartPole-v1 --steps 40")
    assert main(shlex.split("check Painted-v0 --env-kwargs dict(breaks=True)")) == 1
    assert "gear" in capsys.readouterr().out


def test_an_exported_policy_acts_as_the_agent_does(run):
    run(f"train Pendulum-v1 {QUICK} --normalize --out a")
    assert "must end in .onnx" in run("export a --out a/agent.zip", status=2)
    assert run("export a").endswith("agent.onnx\n")
    obs = np.random.default_rng(0).uniform(-1, 1, (5, 3)).astype(np.float32)
    (action,) = onnxruntime.InferenceSession("a/agent.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(action, rollick.load("a/agent.zip").predict(obs, deterministic=True)[0], atol=1e-5)


def test_a_flag_leaves_the_id_after_it_alone(run):
    found = json.loads(run("train --normalize CartPole-v1 --env-kwargs.inner Other-v0 --dry-run"))
    assert (found["env"], found["env_kwargs"]) == ("CartPole-v1", {"inner": "Other-v0"})
    assert found == json.loads(run("train --env CartPole-v1 --normalize true --env-kwargs.inner Other-v0 --dry-run"))


def test_eval_falls_back_on_the_older_checkpoint(run, capsys):
    run(f"train Counter-v0 {QUICK} --checkpoint-every 16 --out a")
    Path("a/agent.zip").unlink()
    older, newer = sorted(Path("a/checkpoints").glob("*.zip"))
    newer.write_bytes(newer.read_bytes()[:-30])
    assert main(["eval", "a"]) == 0
    printed = capsys.readouterr()
    assert "mean return 3.00" in printed.out
    assert f"{newer.name} is cut short" in printed.err
    assert f"{older.name} is used" in printed.err
    older.write_bytes(b"")
    assert f"{older.name} is empty" in run("eval a", status=1)


@pytest.mark.parametrize("option", ["--env-kwargs.length 7", "--env_kwargs.length=7", "--env-kwargs 'dict(length=7)'"])
def test_eval_takes_arguments_of_the_environment_as_train_does(run, option):
    run(f"train Counter-v0 {QUICK} {option} --out a")
    run(f"train Counter-v0 {QUICK} --out b")
    for line in ("eval a", f"eval b {option}", f"eval {option} b"):
        assert json.loads(run(f"{line} --episodes 1 --json"))["lengths"] == [7]
    assert "--gamma" in run("eval a --gamma 1", status=2)


def test_a_leading_tilde_is_the_home_folder(run, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("home").mkdir()
    Path("home/x.yml").write_text("env: Painted-v0\ntensorboard_log: ~/tb")
    run(f"train --config=~/x.yml {QUICK} --out=~/a")
    run("train --resume=~/a")
    run("play ~/a --out=~/a.gif")
    run("plot ~/a ~/a --out=~/a.svg")
    assert os.listdir() == ["home"]
    assert {"a", "a.gif", "a.svg", "tb"} < set(os.listdir("home"))


def test_the_hint_to_resume_imports_the_module_of_the_id(run):
    line = f"train toys:Counter-v0 --import json {QUICK} --out 'a b'"
    run(line)
    hint = run(line, status=2).partition("go on with ")[2].removesuffix(".\n")
    assert hint == "--resume 'a b' --import json --import toys"
    run(f"train {hint}")


def test_check_ends_with_a_command_that_trains(run, monkeypatch):
    monkeypatch.setattr("rollick.sampling.check._MOST_STEPS_TO_AN_END", 200)
    monkeypatch.setattr(Counter, "action_space", gymnasium.spaces.Box(0, 5000, (1,)))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        run("check Counter-v0 --env-kwargs.length -1 --steps 40", status=1)
    command = printed.getvalue().splitlines()[-1].removeprefix("rollick ")
    settings = json.loads(run(f"{command} --dry-run"))
    assert settings["env_kwargs"] == {"length": -1, "max_episode_steps": 1000}
    assert settings["policy_kwargs"] == {"squash_output": True}
    assert "mean length 1000.0" in run(f"{command} --n-steps 16 --steps 16 --eval-episodes 1")


def test_eval_reports_the_info_keys_of_the_run(run):
    run(f"train Counter-v0 {QUICK} --info-keys '{{cost: 2.5}}' --out a")
    assert json.loads(run("eval a --episodes 2 --json"))["info"] == {"cost": [2.5, 2.5]}
    assert "Mean info['cost'] at an episode's end: 2.5." in run("eval a")
    assert "('a', 'b')" in run("train Counter-v0 --info-keys a,b --dry-run")


def test_a_plot_finds_and_draws_any_name(run):
    logger = rollick.Logger("log", ["csv"])
    logger.record("-\x1b[31mloss", 1.0)
    logger.dump(1)
    run("plot log --metric=-\x1b[31mloss --title=\x01 --out a.svg")
    assert {"-\\x1b[31mloss", "\\x01"} <= set(ElementTree.parse("a.svg").getroot().itertext())
