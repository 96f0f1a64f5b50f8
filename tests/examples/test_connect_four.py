import re
import runpy
from pathlib import Path

import pytest

from rollick import PPO


@pytest.mark.parametrize("seat", [0, 1])
def test_a_person_can_play_connect_four(seat, monkeypatch, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/connect_four.py"))
    answers = iter(["8", "left", *"1234567" * 20])
    monkeypatch.setattr("builtins.input", lambda prompt: next(answers))
    with PPO("MlpPolicy", example["GAME"], seed=0) as model:
        example["play"](model, seat)
    shown = capsys.readouterr().out
    assert shown.count("Choose one of 1, 2, 3, 4, 5, 6, 7") >= 2
    assert re.search(r"X.*\n1 2 3 4 5 6 7\n(You win|You lose|A draw)\.\n$", shown)
