import pytest

from rollick.envs.translator import machine_code


@pytest.fixture
def unoptimised(monkeypatch):
    """Leave out LLVM's passes, which take three quarters of the time of a test that compiles much code."""
    monkeypatch.setattr(machine_code, "OPTIMISATION", 0)
