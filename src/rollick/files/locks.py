"""What to tell a user who finds a lock file taken."""

import errno
import sys
import tempfile
from pathlib import Path

import filelock


def stale_lock_advice(path: Path) -> str:
    """A sentence on when to delete the lock file at `path`. Empty where a lock always ends with its process."""
    if _has_flock(path.parent):
        return ""
    return (
        f" This file system has no flock, so a run that was killed leaves its lock. If none is running, delete {path}."
    )


def _has_flock(folder: Path) -> bool:
    """Whether the system locks files in `folder`. Where it doesn't, `filelock` goes by whether the file exists."""
    if filelock.FileLock is filelock.SoftFileLock:
        return False
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno != errno.ENOSYS
    return True
