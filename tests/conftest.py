import gc
import os
import random
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and their networks are tiny
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore Ctrl-C

# Ray reads these when it is imported. Without cluster support, it listens on loopback only.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (or a busy machine starves the actors)

# Seeded, and with no deadline, since a first call may compile a kernel.
settings.register_profile(
    "rollick", derandomize=True, deadline=None, max_examples=30, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("rollick")

# These start whole programs, clusters or other frameworks, and get the mark "system". `make test-system` runs them.
SYSTEM = (
    "tests/test_docs.py",
    "tests/benchmarks/",
    "tests/integrations/",
    "tests/experiments/comparison/test_comparing.py",
    "tests/experiments/tuning/test_tune.py",
    "tests/persistence/test_soak.py",
    "tests/sampling/backends/test_lost_workers.py",
    "tests/sampling/backends/test_ray.py",
    "tests/sampling/test_asynchronous.py",
    "tests/training/test_signals.py",
)

# From an empty cache, the first worker compiles the kernels for a long file, while the second needs none for the
# translator. Short files come last, so that neither worker waits long for the other.
FIRST = ("tests/persistence/test_resume.py", "tests/envs/translator/", "tests/test_docs.py")
LAST = ("tests/experience/", "tests/spaces/")


@pytest.hookimpl(tryfirst=True)  # before pytest chooses tests by their marks
def pytest_collection_modifyitems(items):
    def turn(item):
        is_first = [item.nodeid.startswith(start) for start in FIRST]
        return is_first.index(True) if any(is_first) else len(FIRST) + item.nodeid.startswith(LAST)

    for item in items:
        if item.nodeid.startswith(SYSTEM):
            item.add_marker(pytest.mark.system)
    items.sort(key=turn)


@pytest.fixture(autouse=True)
def _apart_from_older_garbage():
    """No test meets another's garbage, whose finalisers may warn. Nor does the collector search all of torch again."""
    gc.freeze()
    yield
    gc.collect()


@pytest.fixture(autouse=True)
def _with_repeatable_draws(monkeypatch):
    """A test gets the same numbers each time: from the global generators, and as the seeds of runs that have none."""
    monkeypatch.setattr("rollick.seeding.secrets", SimpleNamespace(randbits=random.Random(0).getrandbits))
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    """No test leaves files in the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def local_ray():
    """The `ray` module, joined to a cluster of its own with four CPUs, whose workers can import the toys."""
    import ray

    from rollick.sampling.backends.ray import private_nodes

    with pytest.MonkeyPatch.context() as patch, private_nodes():
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        ray.init(address="local", num_cpus=4, include_dashboard=False, object_store_memory=200 * 2**20)
    yield ray
    ray.shutdown()
