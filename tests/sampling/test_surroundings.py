"""A sampler among other things: forks, sockets' timeouts, the machine's memory, and a script that steps too."""

import os
import socket

import gymnasium
import pytest
from reachable import Failing, PickyError
from toys import Counter, zeros
from worlds import explode, pairs

from rollick import ConfigError, EnvError, RollickError, Sampler, Steps, make_vec_env
from rollick.sampling import worker
from rollick.sampling.fingerprints import fingerprint


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_a_forked_child_leaves_its_parents_workers_alone(backend):
    with Sampler(lambda: Counter(9), 2, backend=backend, n_workers=1) as sampler:
        sampler.collect(zeros, Steps(1))
        child = os.fork()
        if not child:
            status = 1
            try:
                sampler.collect(zeros, Steps(1))
            except RollickError as error:
                sampler.close()
                status = 0 if "forked" in str(error) else 2
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert pairs(sampler.collect(zeros, Steps(1))[0]) == [(1, 2)]


def test_a_default_timeout_of_sockets_leaves_the_pipes_blocking():
    def make():
        socket.setdefaulttimeout(5)
        return Counter()

    socket.setdefaulttimeout(5)
    try:
        with Sampler(make, 2, backend="process", n_workers=1) as sampler:
            for _ in range(2):
                assert len(sampler.collect(zeros, Steps(3))[0]) == 3
            assert os.get_blocking(sampler.storage.backend.links[0].pipe.fileno())
    finally:
        socket.setdefaulttimeout(None)


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_an_environments_exception_is_the_cause(backend):
    with pytest.raises(EnvError) as caught:
        Sampler(explode, backend=backend)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(EnvError) as caught:
        Sampler(Failing, backend=backend).collect(zeros, Steps(1))
    cause = caught.value.__cause__
    assert (type(cause), str(cause), cause.code) == (PickyError, "valve failed with 7", 7)


def test_sizes_beyond_memory_are_refused_before_any_step():
    for make in (Sampler, make_vec_env):
        with pytest.raises(ConfigError, match="Lower n_envs"):
            make(explode, 10**12)
    with Sampler(Failing, 2) as sampler, pytest.raises(ConfigError, match="fewer steps"):
        sampler.collect(zeros, Steps(10**13))


def test_large_environments_are_refused_after_the_first_few(monkeypatch):
    made = []
    monkeypatch.setattr(worker, "_peak_bytes", lambda: len(made) * 10**12)
    with pytest.raises(ConfigError, match="1,000 of these"):
        Sampler(lambda: made.append(0) or Counter(), 1000, backend="inline")
    assert len(made) == 8


def test_starting_looks_at_each_environment_equally_often_however_many_there_are():
    def looks_for_each(n_envs):
        looks = []

        class Watched(Counter):
            unwrapped = property(lambda self: looks.append(0) or self)

        Sampler(Watched, n_envs).close()
        return len(looks) / n_envs

    assert looks_for_each(200) <= looks_for_each(10)


@pytest.mark.parametrize(("plays", "first_row"), [(False, (2, 3)), (True, (0, 1))])
def test_an_instance_that_was_stepped_while_the_sampler_was_idle_is_reset(plays, first_row):
    env = Counter(9)
    with Sampler(env) as sampler:
        sampler.collect(zeros, Steps(2))
        sampler.note_idle()
        env.action_space.sample()
        if plays:
            env.step(0)
        assert pairs(sampler.collect(zeros, Steps(1))[0]) == [first_row]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Taxi-v4"])
def test_a_fingerprint_changes_with_a_step_and_not_with_a_look(env_id):
    env = gymnasium.make(env_id)
    env.reset(seed=0)
    before = fingerprint(env)
    assert "_elapsed_steps" in vars(env)
    assert "action_space" in vars(env.unwrapped)
    assert fingerprint(env) == before
    env.step(env.action_space.sample())
    assert fingerprint(env) != before
