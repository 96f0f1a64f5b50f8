"""The first run compiles all kernels, whatever becomes of its lock and its disk."""

import errno
from pathlib import Path
from unittest.mock import Mock

import filelock
import pytest

from rollick.kernels import cache, preparing

prepare = preparing.prepare_kernels.__wrapped__
DISK_IS_FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "cache_folder", lambda: tmp_path / "kernels")
    return tmp_path / "kernels"


@pytest.fixture
def compile_all(monkeypatch):
    monkeypatch.setattr(preparing, "_compile_all", Mock())
    return preparing._compile_all


def test_only_the_first_run_compiles(folder, compile_all):
    prepare()
    prepare()
    assert compile_all.call_count == 1


def test_a_disk_that_is_full_from_the_start(folder, compile_all, monkeypatch):
    monkeypatch.setattr(Path, "mkdir", Mock(side_effect=DISK_IS_FULL))
    with pytest.warns(UserWarning, match="without the lock|can't store"):
        prepare()
    assert compile_all.call_count == 1


def test_a_cache_that_lacks_kernels_is_not_marked_complete(folder, compile_all):
    compile_all.side_effect = lambda: cache.report_unwritable(folder, DISK_IS_FULL)
    with pytest.warns(UserWarning, match="No space left"):
        prepare()
    prepare()
    assert compile_all.call_count == 2


def test_a_stale_lock_is_named_and_not_waited_for_without_end(folder, compile_all, monkeypatch, capsys):
    prepare()
    (marker,) = (path for path in folder.iterdir() if not path.suffix)
    marker.unlink()
    marker.with_suffix(".lock").write_text("1\nanother-node\n")
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)
    monkeypatch.setattr(preparing, "_LONGEST_WAIT_SECONDS", 0)
    with pytest.warns(UserWarning, match="without the lock"):
        prepare()
    assert f"delete {marker}.lock" in capsys.readouterr().err
    assert marker.exists()
