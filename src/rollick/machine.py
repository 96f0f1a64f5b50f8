"""The cores and the RAM that this process may use."""

import math
import os
from pathlib import Path

from rollick.errors import ConfigError

_SURELY_FITS = 1 << 26  # bytes, up to which the system isn't asked


def usable_cores() -> int:
    """The number of cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else (os.cpu_count() or 1)
    limit = _cgroup_limit("cpu.max")
    if not limit:
        return cores
    quota, period = limit
    return max(1, min(cores, math.ceil(quota / period)))


def usable_memory() -> float:
    """Bytes of physical memory within the container's limit; infinite where the system doesn't say."""
    total = math.inf
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([total, *_cgroup_limit("memory.max")])


def require_memory(nbytes: float, what: str, remedy: str) -> None:
    """Raise a `ConfigError` that names `what` and its `remedy`, if `nbytes` is more than the usable memory."""
    if nbytes > _SURELY_FITS and nbytes > usable_memory():
        raise ConfigError(
            f"{what} needs {nbytes / 1e9:,.1f} GB, and this machine has {usable_memory() / 1e9:,.1f} GB. {remedy}."
        )


def _cgroup_limit(name: str) -> list[int]:
    """The numbers in a cgroup v2 limit file. Empty if the file can't be read or sets no limit."""
    path = Path("/sys/fs/cgroup", name)
    if not os.access(path, os.R_OK):
        return []
    words = path.read_text().split()
    if "max" in words:
        return []
    return [int(word) for word in words]
