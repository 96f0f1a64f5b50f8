import os
import signal

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and their networks are tiny
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore Ctrl-C

# Seeded, and with no deadline, since a first call may compile a kernel.
settings.register_profile(
    "rollick", derandomize=True, deadline=None, max_examples=30, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("rollick")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    """No test leaves files in the checkout."""
    monkeypatch.chdir(tmp_path)
