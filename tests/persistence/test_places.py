"""Where files are: in open file objects, below `~`, and on file systems without flock."""

import errno
import gzip
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from toys import assert_same_weights

import rollick
from rollick import PPO, CheckpointError, ConfigError
from rollick.files import archive
from rollick.persistence.folder import CheckpointFolder


def small(**settings):
    return PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0, backend="inline", **settings)


@pytest.fixture(scope="module")
def model():
    with small() as made:
        yield made


class Pipe(io.RawIOBase):
    """It can't seek, and takes only a little at a time."""

    def __init__(self):
        self.held = bytearray()

    def write(self, data):
        self.held += data[:1000]
        return min(len(data), 1000)

    def readinto(self, target):
        n = min(len(target), len(self.held))
        target[:n] = self.held[:n]
        del self.held[:n]
        return n


@pytest.mark.parametrize("kind", [io.BytesIO, Pipe])
def test_an_agent_goes_through_a_file_object_which_stays_open(model, kind):
    file = kind()
    model.save(file)
    assert_same_weights(model, PPO.load(file))
    assert not file.closed
    assert not os.listdir()


@pytest.mark.parametrize(("opener", "mode"), [(open, "wb"), (open, "ab"), (gzip.open, "wb")])
def test_an_agent_goes_through_an_open_file(model, opener, mode):
    with opener("agent", mode) as file:
        model.save(file)
    with opener("agent", "rb") as file:
        assert_same_weights(model, rollick.load(file))


def test_a_file_object_that_cannot_serve_says_why(model):
    model.save("agent.zip")
    closed = io.BytesIO()
    closed.close()
    with open("agent.zip", "rb") as read_only, open("other.zip", "wb") as write_only:
        for file in (io.StringIO(), closed, read_only):
            with pytest.raises(ConfigError, match="Open it with the mode 'wb'"):
                model.save(file)
        for file in (io.StringIO(), closed, write_only):
            with pytest.raises(ConfigError, match="Open it with the mode 'rb'"):
                rollick.load(file)
    with pytest.raises(CheckpointError, match="<BytesIO> is cut short"):
        rollick.load(io.BytesIO(Path("agent.zip").read_bytes()[:-50]))


def test_a_replay_file_is_no_agent():
    file = io.BytesIO()
    archive.write(file, "replay", {"rows": {"$array": 0}}, [np.arange(3)])
    np.testing.assert_equal(archive.read(file, "replay"), ("replay", {"rows": {"$array": 0}}, [[0, 1, 2]]))
    with pytest.raises(CheckpointError, match="of the kind 'replay', not 'agent'"):
        rollick.load(file)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "expanduser", lambda path: os.fspath(path).replace("~", str(tmp_path / "home"), 1))
    return tmp_path / "home"


def test_a_tilde_is_the_home_folder(home):
    with small(tensorboard_log="~/board") as model:
        model.learn(64, checkpoint_dir=Path("~/run")).save("~/agent")
    assert os.listdir() == ["home"]
    assert sorted(os.listdir(home)) == ["agent.zip", "board", "run"]
    assert_same_weights(model, rollick.load("~/agent"))
    assert archive.locate(Path("~/agent")) == home / "agent.zip"


def test_a_run_in_a_folder_named_tilde_does_not_start_anew(home):
    with small() as first:
        first.learn(64, checkpoint_dir="run")
    shutil.copytree("run", "./~/run")
    with small() as second, pytest.warns(UserWarning, match="exists, so that is used"):
        second.learn(128, checkpoint_dir="~/run")
    assert len(list(Path("~/run").glob("*.zip"))) == 2
    assert not home.exists()


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_stale_lock_is_named_only_where_there_can_be_one(monkeypatch):
    fcntl = pytest.importorskip("fcntl")

    def lock(name):
        with CheckpointFolder(Path(name)).locked():
            pass

    with CheckpointFolder(Path("busy")).locked(), pytest.raises(CheckpointError, match=r"use another folder\.$"):
        lock("busy")

    def no_flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_flock)
    Path("killed").mkdir()
    Path("killed/.lock").write_text("1\nanother-node\n")
    with pytest.raises(CheckpointError, match=r"has no flock.* delete killed/\.lock"):
        lock("killed")
    Path("killed/.lock").unlink()
    lock("killed")
