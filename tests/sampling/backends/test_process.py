import os
import subprocess
import sys

import psutil
import pytest
from toys import assert_same_weights, zeros
from worlds import Reporter

from rollick import PPO, Sampler, Steps

SCRIPT = """
import sys
import gymnasium
import numpy as np
import rollick

print("script ran")
sys.path.insert(0, "lib")
from local import OFFSET


class Mine(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 100, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, value):
        self.value = value

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([self.value]), {}

    def step(self, action):
        import local

        return np.float32([self.value]), float(local.OFFSET + action), False, False, {}


gymnasium.register("ByClass-v0", entry_point=Mine, kwargs={"value": 1}, max_episode_steps=2)
gymnasium.register("ByName-v0", entry_point="__main__:Mine", kwargs={"value": 2})
envs = ["ByClass-v0", "ByName-v0", lambda: Mine(3), lambda: gymnasium.make("ByClass-v0", value=4), "local:Local-v0"]
sampler = rollick.Sampler(envs, backend="process", n_workers=2)
rollout = sampler.collect(lambda batch: np.ones(len(batch["obs"]), int), rollick.Steps(2))
print([int(t["obs"][0, 0]) for t in rollout], rollout[0]["reward"].tolist(), rollout[0]["truncated"].tolist())
print("torch" in sys.modules)
"""
LOCAL = """
import gymnasium

OFFSET = 10
gymnasium.register("Local-v0", entry_point=lambda: gymnasium.make("ByClass-v0", value=5).unwrapped)
"""


@pytest.mark.parametrize("as_file", [True, False], ids=["script", "cell"])
def test_a_script_without_a_guard_runs_once_with_its_classes_path_and_registrations(tmp_path, as_file):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "local.py").write_text(LOCAL)
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, *(["script.py"] if as_file else ["-c", SCRIPT])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["script ran", "[1, 2, 3, 4, 5] [11.0, 11.0] [False, True]", "False"]


def test_workers_have_one_blas_thread_and_no_torch_and_end_with_the_sampler(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    model = PPO("MlpPolicy", Reporter, normalize=True, frame_stack=2)
    with Sampler(Reporter, 2, backend="process", n_workers=2, info_keys=["torch", "pid", "threads"]) as sampler:
        trajectories = [*sampler.collect(model.policy, Steps(2)), *sampler.collect(zeros, Steps(2))]
    pids = {int(t["pid"][0]) for t in trajectories}
    assert len(pids - {os.getpid()}) == 2
    assert [(t["torch"].any(), t["threads"].max()) for t in trajectories] == 4 * [(False, 1)]
    assert not any(map(psutil.pid_exists, pids))


def trained(**placement):
    settings = {"n_envs": 5, "n_steps": 48, "n_epochs": 2, "normalize": True, "frame_stack": 2, "seed": 3}
    with PPO("MlpPolicy", "CartPole-v1", **settings, **placement) as model:
        assert model.engine == "fused"
        return model.learn(700)


@pytest.mark.parametrize("n_workers", [1, 2, 3])
@pytest.mark.parametrize("backend", ["inline", "thread", "process"])
def test_one_seed_gives_the_same_weights_on_every_backend(backend, n_workers):
    assert_same_weights(trained(backend=backend, n_workers=n_workers), trained())
