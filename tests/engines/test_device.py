"""The torch engine on a GPU, as far as that can be tested without one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rollick
from rollick.engines.global_state import seeded
from rollick.networks import devices

TESTS = Path(__file__).parents[1]


def test_on_the_stand_in_device():
    """In a process of their own, since a device can't be taken out of torch again."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(TESTS / "on_device" / "cases.py")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


def test_mps_is_seeded_and_its_generator_is_put_back(monkeypatch):
    generator = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch._C, "_has_mps", True)
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generator)
    before = generator.get_state()
    with seeded(7, torch.device("mps")):
        assert generator.initial_seed() == 7
        torch.rand(1, generator=generator)
    assert torch.equal(generator.get_state(), before)


def test_the_last_of_overlapping_contexts_restores_the_settings():
    context = devices.deterministic(torch.device("cuda"))
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=False):
        with context:
            with context:
                pass
            assert (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark) == (True, False)
        assert (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark) == (False, True)


def test_graphs_on_the_cpu_are_a_warning_and_no_part_of_a_saved_agent():
    with pytest.warns(UserWarning, match="cuda_graphs=True has no effect"):
        rollick.PPO("MlpPolicy", "CartPole-v1", device="cpu", cuda_graphs=True).save("agent.zip")
    assert not rollick.load("agent.zip").cuda_graphs
