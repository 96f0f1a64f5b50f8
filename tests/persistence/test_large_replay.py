"""A checkpoint's replay buffer is in memory once on a resume, and isn't read for its agent."""

import shutil
import tracemalloc
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toys import assert_same_weights

import rollick
from rollick import DQN, CheckpointError, machine
from rollick.files import archive

ROWS = 2000
ROW_BYTES = 10_000


class Noise(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (ROW_BYTES,), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.np_random.integers(0, 256, ROW_BYTES, np.uint8), {}

    def step(self, action):
        self.t += 1
        return self.np_random.integers(0, 256, ROW_BYTES, np.uint8), 1.0, False, self.t == 30, {}


def make():
    settings = {"learning_starts": 1700, "train_freq": 50, "n_envs": 2, "prioritized_replay": True}
    return DQN("MlpPolicy", Noise, buffer_size=ROWS, policy_kwargs={"net_arch": [1]}, backend="inline", **settings)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model, and the folder with its checkpoints of steps 1000 and 1800, in members of 256 kB."""
    folder = tmp_path_factory.mktemp("large")
    with pytest.MonkeyPatch.context() as patch, make() as model:
        patch.setattr(archive, "_MEMBER_BYTES", 1 << 18)
        model.learn(1800, checkpoint_dir=folder, checkpoint_every=1000)
    return model, folder


@pytest.fixture
def newest(saved):
    shutil.copytree(saved[1], "run")
    return Path("run/checkpoint-000000001800.zip")


def spoil(path, member):
    with zipfile.ZipFile(path) as opened:
        info = [info for info in opened.infolist() if info.filename.startswith("arrays")][member]
    data = bytearray(path.read_bytes())
    data[info.header_offset + info.file_size] ^= 1
    path.write_bytes(data)


def assert_same_buffer(first, second):
    np.testing.assert_equal(first.replay_buffer.state_dict(), second.replay_buffer.state_dict())
    np.testing.assert_array_equal(first.replay_buffer.ring.records, second.replay_buffer.ring.records)


def test_a_resume_allocates_the_rows_once(saved, newest):
    with make() as model:
        model.engine  # noqa: B018 - which traces the code
        tracemalloc.start()
        try:
            model.learn(1800, checkpoint_dir="run")
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert ROWS * ROW_BYTES < peak < 1.4 * ROWS * ROW_BYTES
    assert_same_buffer(model, saved[0])


def test_a_model_that_goes_back_keeps_its_storage_and_forgets_later_rows(saved, newest):
    with make() as model:
        model.learn(1800, checkpoint_dir="run")
        records = model.replay_buffer.ring.records
        model.learn(100, reset_num_timesteps=False)
        with pytest.warns(UserWarning, match="goes back to its checkpoint"):
            model.learn(1800, checkpoint_dir="run")
    assert model.replay_buffer.ring.records is records
    assert_same_buffer(model, saved[0])


def test_load_reads_no_byte_of_the_replay(saved, newest, monkeypatch):
    read = zipfile.ZipFile.read
    members = []
    monkeypatch.setattr(zipfile.ZipFile, "read", lambda *arguments: members.append(read(*arguments)) or members[-1])
    assert_same_weights(rollick.load(newest), saved[0])
    first_observation = saved[0].replay_buffer.table["obs"][0]
    assert not any(first_observation[:32].tobytes() in member for member in members)
    assert sum(map(len, members)) < ROWS * ROW_BYTES / 20


def test_damage_is_found_in_whatever_is_used(saved, newest):
    spoil(newest, member=-5)
    assert_same_weights(rollick.load(newest), saved[0])
    with make() as model, pytest.warns(UserWarning, match="goes on from checkpoint-000000001000"):
        model.learn(1800, checkpoint_dir="run")
    assert_same_weights(model, saved[0])
    spoil(newest, member=0)
    with pytest.raises(CheckpointError, match="damaged or was altered"):
        rollick.load(newest)


def test_a_file_that_changes_before_its_rows_are_taken_is_refused():
    path = Path("rows.zip")
    archive.write(path, "replay", None, [np.zeros(3)])
    (stored,) = archive.read(path, "replay", wanted=lambda kind, content: ()).arrays
    archive.write(path, "replay", None, [np.ones(3)])
    with pytest.raises(CheckpointError, match="doesn't match its checksum"):
        archive.copy_into([(np.empty(3), stored)])


def test_a_file_beyond_the_memory_is_not_taken_for_damaged(newest, monkeypatch):
    monkeypatch.setattr(machine, "SURELY_FITS", 0)
    monkeypatch.setattr(machine, "usable_memory", lambda: 1e6)
    with pytest.raises(CheckpointError, match=r"^Reading .* needs") as caught:
        archive.read(newest, "checkpoint")
    assert not isinstance(caught.value, archive.DamagedFileError)
