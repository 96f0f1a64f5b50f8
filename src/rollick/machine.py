"""The cores and the RAM that this process may use, within the limits of its container or its Slurm job."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from rollick.errors import ConfigError

SURELY_FITS = 1 << 26
"""The bytes up to which `require_memory` doesn't ask the system."""

_OWN_PROCESS = Path("/proc/self")
_SLURM_MEGABYTE = 1 << 20

_share: int | None = None


def usable_cores() -> int:
    """The number of cores that this process may keep busy."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else (os.cpu_count() or 1)]
    for group in _control_groups("cpu"):
        version_1 = _numbers_in(group / "cpu.cfs_quota_us") + _numbers_in(group / "cpu.cfs_period_us")
        match version_1 or _numbers_in(group / "cpu.max"):
            case [quota, period] if quota and period:
                limits.append(math.ceil(quota / period))
    slurm_cores = _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE")
    if slurm_cores:
        limits.append(slurm_cores)
    return min(limits)


def share_cores(n_cores: int) -> None:
    """Note that this process runs one of several trainings, and that the others leave it `n_cores`."""
    global _share
    _share = n_cores


def own_cores() -> float:
    """The cores that `share_cores` has left this process, or infinity. What decides a run's bits must not read it."""
    return _share or math.inf


def usable_memory() -> float:
    """The bytes of physical memory that this process may fill. Infinite where the system doesn't say."""
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in _control_groups("memory"):
        limits += _numbers_in(group / "memory.limit_in_bytes") + _numbers_in(group / "memory.max")
    slurm_megabytes = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE")
    if slurm_megabytes:
        limits.append(slurm_megabytes * _SLURM_MEGABYTE)
    return min(limits)


def require_memory(nbytes: float, what: str, remedy: str) -> None:
    """Raise a `ConfigError` that names `what` and its `remedy`, if `nbytes` is more than the usable memory."""
    if nbytes > SURELY_FITS and nbytes > usable_memory():
        raise ConfigError(
            f"{what} needs {nbytes / 1e9:,.1f} GB, and this machine has {usable_memory() / 1e9:,.1f} GB for this "
            f"process. {remedy}."
        )


def _slurm(name: str) -> int:
    """The number in one of Slurm's environment variables. 0 stands for no limit, as it does in `--mem=0`.

    Not every cluster enforces a job's share by control groups, and then only these variables tell of it.
    """
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else 0


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups for "cpu" or "memory", and of all above them, since each may set a limit.

    A machine may have cgroup v1 for some controllers and v2 for the others. `man 7 cgroups` describes both.
    """
    own_groups = {}  # by the type of their file system
    for line in _text_of(_OWN_PROCESS / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            own_groups["cgroup2"] = PurePosixPath(name)
        elif controller in controllers.split(","):
            own_groups["cgroup"] = PurePosixPath(name)

    for line in _text_of(_OWN_PROCESS / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind not in own_groups or (kind == "cgroup" and controller not in options.split(",")):
            continue
        top_group, mount_point = mount.split(" ")[3:5]
        group = own_groups[kind]
        below_top = PurePosixPath()  # a container may be shown only its own group, under another name
        if group.is_relative_to(top_group) and ".." not in group.parts:
            below_top = group.relative_to(top_group)
        for level in (below_top, *below_top.parents):
            yield Path(mount_point, level)


def _numbers_in(path: Path) -> list[int]:
    """The numbers in a cgroup's file, without the "max" or -1 that stands for no limit."""
    return [int(word) for word in _text_of(path).split() if word.isdecimal()]


def _text_of(path: Path) -> str:
    """What a file of the system's says. Empty where there is no such file for this process to read."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
