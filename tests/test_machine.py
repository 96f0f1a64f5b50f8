"""Limits of cgroups and of Slurm, read from made-up system files."""

import os
from pathlib import Path

import pytest

from rollick import ConfigError, machine

GIGABYTE = 10**9
NO_LIMIT_IN_V1 = "9223372036854771712"


@pytest.fixture(autouse=True)
def _large_machine(monkeypatch):
    """64 cores and 100 GB, in no cgroup and no job."""
    monkeypatch.setattr(machine, "_OWN_PROCESS", Path("self"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 10**8, "SC_PAGE_SIZE": 1000}.get, raising=False)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


def limits_with(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    return machine.usable_cores(), machine.usable_memory()


def test_a_system_without_cgroups_has_the_whole_machine():
    assert limits_with({}) == (64, 100 * GIGABYTE)


def test_a_container_under_cgroup_v2():
    files = {
        "self/cgroup": "0::/",
        "self/mountinfo": "1 0 0:1 / / rw - overlay overlay rw\n2 1 0:2 / groups ro shared:9 - cgroup2 cgroup rw",
        "groups/cpu.max": "250000 100000",
        "groups/memory.max": "2000000000",
    }
    assert limits_with(files) == (3, 2 * GIGABYTE)
    assert limits_with({"groups/cpu.max": "max 100000", "groups/memory.max": "max"}) == (64, 100 * GIGABYTE)


def test_the_limits_of_a_job_lie_above_its_task_and_not_beside_it():
    files = {
        "self/cgroup": "0::/slurm/job_7/step_0/task_0",
        "self/mountinfo": "2 1 0:2 / groups rw - cgroup2 cgroup2 rw",
        "groups/slurm/memory.max": "90000000000",
        "groups/slurm/job_7/memory.max": "8000000000",
        "groups/slurm/job_7/step_0/cpu.max": "400000 100000",
        "groups/slurm/job_7/step_0/task_0/memory.max": "max",
        "groups/slurm/job_8/memory.max": "1000",
    }
    assert limits_with(files) == (4, 8 * GIGABYTE)


def test_a_container_under_cgroup_v1_is_shown_its_own_group_as_the_top():
    files = {
        "self/cgroup": "5:cpuset:/other\n4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/",
        "self/mountinfo": (
            "2 1 0:2 /docker/a cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
            "3 1 0:3 /docker/a memory ro - cgroup cgroup rw,memory\n"
            "4 1 0:4 / unified ro - cgroup2 cgroup2 rw"
        ),
        "cpu,cpuacct/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "3000000000",
    }
    assert limits_with(files) == (1, 3 * GIGABYTE)
    unlimited = {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "memory/memory.limit_in_bytes": NO_LIMIT_IN_V1}
    assert limits_with(unlimited) == (64, 100 * GIGABYTE)


def test_a_job_under_cgroup_v1():
    files = {
        "self/cgroup": "4:memory:/slurm/job_7/step_0",
        "self/mountinfo": "3 1 0:3 / memory rw - cgroup cgroup rw,memory",
        "memory/slurm/job_7/memory.limit_in_bytes": "5000000000",
        "memory/slurm/job_7/step_0/memory.limit_in_bytes": NO_LIMIT_IN_V1,
    }
    assert limits_with(files) == (64, 5 * GIGABYTE)
    with pytest.raises(ConfigError, match=r"It needs 6\.0 GB, and this machine has 5\.0 GB"):
        machine.require_memory(6 * GIGABYTE, "It", "Take less")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CPUS_PER_TASK": "4", "CPUS_ON_NODE": "8", "MEM_PER_CPU": "100"}, (4, 800 * 2**20)),
        ({"CPUS_ON_NODE": "8", "MEM_PER_NODE": "2048"}, (8, 2**31)),
        ({"CPUS_ON_NODE": "128", "MEM_PER_NODE": "0"}, (64, 100 * GIGABYTE)),
    ],
)
def test_slurm_without_cgroups(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert limits_with({}) == expected
