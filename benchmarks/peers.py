"""The other libraries, each from PyPI in a virtual environment of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NAMES = {"sbx": "SBX", "rltools": "RLtools", "rejax": "Rejax"}
INSTALLED_APART = tuple(NAMES)
_ROBOTICS = "gymnasium-robotics==1.4.2"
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


def provide_robotics(folder):
    """Let this process and those that it starts import Gymnasium-Robotics, which is installed if it is missing.

    It goes into a folder of its own, without its dependencies: Rollick's extra "dev" has all that Fetch needs.
    """
    if importlib.util.find_spec("gymnasium_robotics"):
        return
    home = folder.resolve() / "robotics"
    if not (home / "gymnasium_robotics").exists():
        print(f"Installing {_ROBOTICS} into {home}", file=sys.stderr)
        options = ["--quiet", "--no-deps", "--target", home]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, _ROBOTICS], check=True)
    sys.path.append(str(home))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(home)]))
