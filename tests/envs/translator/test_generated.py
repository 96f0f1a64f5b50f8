"""Random environments, compiled, against Python. `ROLLICK_TEST_SEEDS=0:500` tries more of them."""

import importlib
import os

import pytest
import random_environments
from translating import play

FIRST, END = map(int, os.environ.get("ROLLICK_TEST_SEEDS", "0:8").split(":"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of NumPy's divisions by zero
@pytest.mark.parametrize("seed", range(FIRST, END))
def test_a_generated_environment_shows_no_difference(seed, tmp_path, monkeypatch):
    (tmp_path / f"generated_{seed}.py").write_text(random_environments.source(seed))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(f"generated_{seed}")
    assert play(module.Generated, steps=30, seed=seed).left_out == []
