import os
from pathlib import Path

import pytest

from rollick.sampling.ray import private_nodes

# Ray reads these when it is imported. Without cluster support, it listens on loopback only.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (or a busy machine starves the actors)


@pytest.fixture(scope="module")
def local_ray():
    """The `ray` module, joined to a cluster of its own with four CPUs, whose workers can import the toys."""
    import ray

    with pytest.MonkeyPatch.context() as patch, private_nodes():
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        ray.init(address="local", num_cpus=4, include_dashboard=False, object_store_memory=200 * 2**20)
    yield ray
    ray.shutdown()
