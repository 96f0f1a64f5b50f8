"""The speed benchmark's bookkeeping. Nothing here depends on how long anything takes."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollick.experiments.config import presets

FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(scope="module")
def scripts():
    names = ("forks", "ledger", "preset_speed", "preset_trials", "reporting", "runner", "speed", "workloads")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FOLDER)
        yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})


@pytest.mark.parametrize(
    ("value", "text"),
    [(37_820, "38,000"), (192, "190"), (99.7, "100"), (34.4, "34"), (9.96, "10"), (3, "3.0"), (0.0456, "0.046")],
)
def test_a_figure_has_two_significant_digits(scripts, value, text):
    assert scripts.reporting.figure(value) == text


def test_a_ledger_measures_only_what_its_file_lacks(scripts, tmp_path):
    path = tmp_path / "new" / "kept.jsonl"
    first = scripts.ledger.Ledger(path, "one machine")
    assert first.result("a", ["a", 0], lambda: 1) == 1
    with first.attempt("b"):
        first.result("b", ["b", 0], lambda: 1 / 0)
    assert first.failures == ["b"]

    second = scripts.ledger.Ledger(path, "another")
    assert second.result("a", ["a", 0], lambda: 2) == 1
    assert second.result("b", ["b", 0], lambda: 3) == 3
    assert second.conditions_met == {"one machine", "another"}

    reader = scripts.ledger.Ledger(path, "a third", may_measure=False)
    with pytest.raises(scripts.forks.MeasurementError, match="lacks c"):
        reader.result("c", ["c", 0], lambda: 4)


def test_sb3_goes_on_with_the_best_of_its_choices(scripts, tmp_path, monkeypatch):
    rates = {(2, False): 10, (1, False): 12, (1, True): 11}
    tried = []

    def call(trial, patience):
        tried.append((trial.keywords["threads"], trial.keywords["subprocesses"]))
        return {"rate": rates[tried[-1]]}

    monkeypatch.setattr(scripts.forks, "call", call)
    monkeypatch.setattr(scripts.runner, "usable_cores", lambda: 2)
    ledger = scripts.ledger.Ledger(tmp_path / "kept.jsonl", "")
    runner = scripts.runner.Runner(SimpleNamespace(repeats=2, length=1), ledger)
    workload = scripts.workloads.TRAINING["cartpole64"]
    assert [runner.rival("sb3", workload, turn)["rate"] for turn in runner.turns] == [12, 12]
    assert tried == [(2, False), (1, False), (1, True), (1, False)]


def turns(*seconds, steps=100, updates=10):
    return [{"steps": steps, "updates": updates, "seconds": own} for own in seconds]


def test_a_presets_ratio_is_against_the_better_number_of_threads(scripts):
    contest = {"rollick": turns(1, 2, 1), "sb3": {"2": turns(1, 9, 9), "1": turns(4, 6, 5)}}
    assert scripts.preset_speed.ratio_over_sb3(contest, has_equal_steps=True) == pytest.approx(4)  # of 4, 3 and 5


@pytest.mark.parametrize("difference", [{"steps": 101}, {"updates": 11}])
def test_unequal_work_gives_no_ratio(scripts, difference):
    contest = {"rollick": turns(1), "sb3": {"2": turns(2), "1": turns(3, **difference)}}
    with pytest.raises(scripts.forks.MeasurementError, match="steps"):
        scripts.preset_speed.ratio_over_sb3(contest, has_equal_steps=True)


def test_a_short_run_changes_only_the_settings_that_the_table_names(scripts):
    named = {"n_steps", "n_delta", "n_top", "learning_starts", "train_freq", "exploration_initial_eps"}
    pairs = [pair for pair in scripts.preset_speed.chosen_presets("") if scripts.preset_speed.has_counterpart(*pair)]
    changes = {}
    for algorithm, name in pairs:
        workload = scripts.preset_trials.short_run(algorithm, name).workload
        full = {"n_envs": 1} | presets.find(algorithm, name).settings
        short = {"n_envs": workload.n_envs} | workload.settings
        assert full.keys() <= short.keys()
        changes[algorithm, name] = {key: value for key, value in short.items() if value != full.get(key)}
        assert changes[algorithm, name].keys() <= named
    assert changes["PPO", "Pendulum"] == {}
    assert changes["PPO", "BipedalWalker"] == {"n_steps": 128}  # 32 environments
    assert changes["ARS", "HalfCheetah"] == {"n_delta": 2, "n_top": 2}  # two episodes of 1,000 steps for each
    assert ("PPO", "classic/tictactoe") not in changes


def test_presets_are_measured_and_their_table_is_printed_again(scripts, tmp_path, monkeypatch, capsys):
    kept = tmp_path / "kept.jsonl"
    arguments = ["--only-presets", "^(ARS|DQN) CartPole|PQN Acrobot", "--repeats", "1"]
    variables = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, FOLDER / "speed.py", *arguments, "--resume", kept]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "| Environment | ARS | DQN |" in done.stdout
    assert "The geometric mean of these 2 presets" in done.stdout
    assert "aren't in the mean: PQN Acrobot." in done.stdout
    [turn] = json.loads(kept.read_text().splitlines()[1])["result"]["rollick"]
    assert (turn["steps"], turn["updates"]) == (256 * turn["cycles"], 128 * turn["cycles"])

    monkeypatch.setattr(sys, "argv", ["speed.py", *arguments, "--tables", str(kept)])
    scripts.speed.main()
    assert capsys.readouterr().out == done.stdout
