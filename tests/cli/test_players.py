"""`--players`, on a game whose teams have different spaces."""

import csv
import json
import shlex
import sys
from pathlib import Path

import pytest
from toys import assert_same_weights

import rollick
from rollick.cli import main
from rollick.experiments.config.players import parse_players

TAG = "mpe2:simple_tag_v4 --env-kwargs.max_cycles 4"
QUICK = "--n-steps 8 --batch-size 8 --n-epochs 1 --net-arch 4 --seed 0 --eval-episodes 2 --backend inline"


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command, and returns what it printed: to stderr if it is expected to fail."""
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(line, status=0):
        assert main(shlex.split(line)) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_two_teams_learn_resume_and_are_reported_apart(run):
    both = f"{TAG} {QUICK} --central-critic --players adversary=learn agent=learn"
    printed = run(f"train {both} --steps 8 --out cut")
    assert " for adversary, " in printed
    run("train --resume cut --steps 16")
    run("train --config cut/settings.json --eval-episodes 2 --out whole")
    for name in ("agent.zip", "agent-2-agent.zip"):
        assert_same_weights(rollick.load(f"cut/{name}"), rollick.load(f"whole/{name}"))
    with Path("whole/progress.csv").open() as file:
        assert {"adversary/train/loss", "agent/train/loss"} <= set(next(csv.reader(file)))

    stored = json.loads(Path("whole/evaluation.json").read_text())
    assert list(stored["teams"]) == ["adversary", "agent"]
    assert stored == stored | stored["teams"]["adversary"] != stored | stored["teams"]["agent"]
    for agent, team in (("whole", "adversary"), ("whole/agent-2-agent.zip", "agent")):
        assert json.loads(run(f"eval {agent} --episodes 2 --seed 1 --json")) == stored | stored["teams"][team]
    assert "\nagent " in run("match whole/agent-2-agent.zip whole --games 2 --stochastic")
    assert "can't go on with" in run("train --resume cut --players agent=random", status=2)

    Path("cut/agent-2-agent.zip").unlink()
    assert "only when the run has finished" in run("eval cut", status=2)
    assert " for agent " in run("eval cut --episodes 1 --players agent_0=random")


def test_a_team_learns_against_a_fixed_one(run, monkeypatch):
    run(f"train {TAG} {QUICK} --steps 8 --players adversary=random --out prey")
    run(f"train --players agent=prey {TAG} {QUICK} --steps 8 --out hunters")
    stored = json.loads(Path("hunters/settings.json").read_text())["players"]
    assert stored == {"agent": str(Path("prey/agent.zip").resolve())}
    assert rollick.load("hunters/agent.zip").observation_space.shape == (16,)
    monkeypatch.chdir("hunters")
    assert "goes on from step 8" in run("train --resume . --steps 16 --players agent=../prey")

    wrong_team = f"train {TAG} {QUICK} --players adversary=../prey --out refused"
    assert "has the observation space" in run(wrong_team, status=2)
    assert not Path("refused").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{TAG} --players adversari=random", "Did you mean"),
        (f"{TAG} --players random", "AGENT=PLAYER"),
        (f"{TAG} --players agent=randon", "There is no randon"),
        (f"{TAG} --players agent=random,adversary=random", "no agent to train"),
        (f"{TAG} --players agent=random --players agent_0=learn", "two players"),
        ("CartPole-v1 --players agent=random", "has one agent"),
    ],
)
def test_bad_players_are_refused_before_a_folder_is_made(run, options, message):
    assert message in run(f"train {options}", status=2)
    assert not Path("runs").exists()


def test_check_advises_a_learner_for_each_team(run):
    assert run(f"check {TAG} --steps 8").endswith(" --players adversary=learn agent=learn\n")


def test_a_path_may_hold_commas_and_equals_signs():
    assert parse_players(["a=runs/x,y/lr=1,b=random"]) == {"a": "runs/x,y/lr=1", "b": "random"}
