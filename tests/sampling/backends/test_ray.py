"""The Ray backend, on a real cluster of two nodes on loopback."""

import functools
import signal
import subprocess
import sys

import numpy as np
import pytest
from faults import Drift, doomed
from lag import Auditor
from toys import Counter, assert_same_weights, zeros

import rollick
from rollick import PPO, Callback, ConfigError, EnvError, Episodes, Reset, Sampler, Steps, View
from rollick.sampling.backends.ray import private_nodes

SMALL = {"n_steps": 16, "batch_size": 32, "n_epochs": 1, "seed": 0}
OFF = {"learning_starts": 20, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}, "seed": 0}


@pytest.fixture(scope="module")
def cluster():
    import ray
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 3, "object_store_memory": 100 * 2**20}
    with private_nodes():
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        cluster.second = cluster.add_node(**node)
        ray.init(cluster.address)

    def grow():
        with private_nodes():
            return cluster.add_node(**node)

    cluster.grow = grow
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("PPO", "CartPole-v1", SMALL | {"frame_stack": 2, "normalize": True}),
        ("PPO", "classic/tictactoe-v3", SMALL | {"pool_size": 2, "pool_every": 50, "inference": "central"}),
        ("PPO", "CartPole-v1", SMALL | {"compile_env": True}),
        ("DQN", "Taxi-v4", OFF | {"n_steps": 3}),
        ("SAC", "Pendulum-v1", OFF),
    ],
)
def test_weights_equal_the_inline_backends(cluster, algorithm, env, settings):
    make = functools.partial(getattr(rollick, algorithm), "MlpPolicy", env, n_envs=3, **settings)
    with make(backend="inline") as inline, make(backend="ray", n_workers=2) as spread:
        assert_same_weights(inline.learn(200), spread.learn(200))


def test_hooks_resets_growth_and_new_columns(cluster):
    def collect(backend):
        answers = iter([Steps(2), Reset(), Episodes(1), Steps(3), None])
        envs = [Counter, lambda: Counter(70)]
        views = {"stack": View("obs", "-2:1")}
        with Sampler(envs, backend=backend, n_workers=2, views=views) as sampler:
            return sampler.collect(lambda b: {"action": zeros(b), "twice": 2 * b["obs"]}, lambda rollout: next(answers))

    for expected, found in zip(collect("inline"), collect("ray"), strict=True):
        for name in ("stack", "twice", "next_obs", "truncated", "t"):
            np.testing.assert_array_equal(found[name], expected[name])


class Saboteur(Callback):
    def __init__(self, cluster):
        self.cluster = cluster

    def on_update(self, update):
        if self.model.policy.version == 2:
            self.cluster.remove_node(self.cluster.second, allow_graceful=True)


def test_the_streams_of_a_lost_node_go_on_elsewhere(cluster):
    make = functools.partial(PPO, "MlpPolicy", "CartPole-v1", n_envs=6, **SMALL)
    # These take all six CPUs, so the head has none to spare for the lost node's workers.
    with make(backend="inline") as calm, make(backend="ray", n_workers=6) as model:
        assert_same_weights(calm.learn(400), model.learn(400, Saboteur(cluster)))
        assert model.parts.environments.sampler.storage.backend.losses
    cluster.second = cluster.grow()


def test_max_staleness_holds_while_a_worker_is_lost(cluster, tmp_path):
    envs = [Drift, lambda: doomed(Drift(0.002), 20, "kill", tmp_path / "struck")]
    with PPO("MlpPolicy", envs, backend="ray", n_workers=2, max_staleness=2, **SMALL) as model:
        model.learn(3000, auditor := Auditor())
    assert 0 < max(auditor.lags) <= 2
    assert (tmp_path / "struck").exists()


def test_a_hung_environment_is_named(cluster):
    sampler = Sampler([Drift, lambda: doomed(Drift(), 3, "hang")], backend="ray", timeout=1, max_restarts=0)
    with pytest.raises(EnvError, match="Environment 1 hung"):
        sampler.collect(zeros, Steps(5))


def test_an_environments_error_arrives_whole(cluster):
    with pytest.raises(EnvError, match=r"(?s)Environment 0 raised ZeroDivisionError while being built.*lambda"):
        Sampler(lambda: 1 / 0, backend="ray")


def test_an_environment_runs_on_the_main_thread(cluster):
    def make():
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        return Counter()

    with Sampler(make, backend="ray") as sampler:
        assert sampler.collect(zeros, Steps(2)).steps == 2


def test_resources_that_nobody_has_are_an_error(cluster):
    with pytest.raises(ConfigError, match=r"no worker with .*unobtainium.* within 1 s"):
        Sampler(Counter, backend="ray", ray_options={"resources": {"unobtainium": 1}, "wait": 1})


def test_closing_removes_our_ray_actors_and_leaves_ray_running(cluster):
    import ray

    for _ in range(2):  # the second fits only if the first is gone
        with Sampler(Counter, 2, backend="ray", n_workers=2, ray_options={"num_cpus": 3}) as sampler:
            assert sampler.collect(zeros, Steps(2)).steps == 4
    assert ray.is_initialized()


OWN_CLUSTER = """
import ipaddress, os, signal, sys
import psutil, ray, rollick

before = signal.getsignal(signal.SIGTERM), sys.excepthook
with rollick.Sampler("CartPole-v1", 3, backend="ray", n_workers=3) as sampler:
    assert sampler.collect("random", rollick.Steps(5)).steps == 15
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    open_to = {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}
    assert open_to and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in open_to), open_to
    assert not any(word.endswith("dashboard.py") for p in family for word in p.cmdline())
    assert (signal.getsignal(signal.SIGTERM), sys.excepthook) == before
assert not ray.is_initialized() and "RAY_USAGE_STATS_ENABLED" not in os.environ
"""


def test_a_cluster_of_our_own_is_private_and_ends_with_us(monkeypatch):
    for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    done = subprocess.run([sys.executable, "-c", OWN_CLUSTER], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
