"""What this machine offers."""

import math
import os
from pathlib import Path

from rollick.errors import ConfigError


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = _cgroup("cpu.max")
    return max(1, min(cores, math.ceil(limit[0] / limit[1]))) if limit else cores


def usable_memory() -> float:
    """Bytes of physical memory within the container's limit; infinite where the system doesn't say."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    return min([total, *_cgroup("memory.max")])


def require_memory(nbytes: float, what: str, remedy: str) -> None:
    if nbytes > (1 << 26) and nbytes > usable_memory():
        raise ConfigError(
            f"{what} needs {nbytes / 1e9:,.1f} GB, and this machine has {usable_memory() / 1e9:,.1f} GB. {remedy}."
        )


def _cgroup(name: str) -> list[int]:
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if os.access(path, os.R_OK) else []
    return [] if "max" in words else [int(word) for word in words]
