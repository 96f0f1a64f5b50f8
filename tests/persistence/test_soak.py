import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the script forks")
def test_the_short_form_of_the_soak():
    script = Path(__file__).parents[2] / "benchmarks/soak.py"
    command = [sys.executable, script, "--trials", "4", "--only", "dqn", "self-play"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert "4 of 4 runs ended bit-identical" in done.stdout, done.stdout + done.stderr
