"""The other libraries, each from PyPI in a virtual environment of its own."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NAMES = {"sb3": "SB3", "sbx": "SBX", "rltools": "RLtools", "rejax": "Rejax", "torch_engine": "Torch engine"}
# RLtools compiles a module for each workload, so it needs a C++ compiler and Python's headers.
_REQUIREMENTS = {
    "sbx": ["sbx-rl==0.28.0", "torch==2.13.0", "gymnasium[mujoco]"],
    "rltools": ["rltools[mkl]==2.2.1", "gymnasium[mujoco]"],
    # This JAX still has XLA's older runtime, which is much the faster on small arrays. The rest are of its time.
    "rejax": [
        "rejax==0.1.3", "gymnax==0.0.9", "jax==0.6.2", "flax==0.10.7", "optax==0.2.5", "chex==0.1.90",
        "distrax==0.1.5", "orbax-checkpoint==0.11.19", "tensorflow-probability==0.25.0",
    ],
}  # fmt: skip


def interpreter(name, folder):
    """The Python that has this library. Its environment is made if it is missing or stale."""
    if name not in _REQUIREMENTS:
        return sys.executable
    home, wanted = folder / name, _REQUIREMENTS[name]
    python, stamp, constraints = home / "bin" / "python", home / "installed.txt", ROOT / "constraints.txt"
    contents = "\n".join([*wanted, constraints.read_text()])
    if not (stamp.exists() and stamp.read_text() == contents):
        print(f"Installing {NAMES[name]} into {home}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--constraint", constraints, *wanted], check=True)
        stamp.write_text(contents)
    return str(python)
