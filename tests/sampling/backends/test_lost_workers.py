"""Workers that die or hang."""

import functools
import logging

import numpy as np
import psutil
import pytest
from faults import Drift, Unseeded, doomed
from toys import assert_same_weights, zeros

import rollick
from rollick import PPO, ConfigError, EnvError, Episodes, Sampler, Steps


def envs(env, at, *fault):
    """Three environments, of which number 2 is doomed."""
    return [env, env, functools.partial(doomed, env, at, *fault)]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("kill", r"Environment 2 .* killed by signal 9 \(SIGKILL\)"),
        ("segfault", r"Environment 2 .* signal 11 \(SIGSEGV\)"),
        ("exit", "Environment 2 .* exited with code 3"),
        ("hang", r"Environment 2 hung: one call took over timeout=1 s"),
    ],
)
def test_a_lost_worker_names_its_environment_and_leaves_nothing(kind, message):
    before = set(psutil.Process().children())
    sampler = Sampler(
        envs("CartPole-v1", 5, kind), backend="process", n_workers=2, timeout=1 if kind == "hang" else None
    )
    with pytest.raises(EnvError, match=message):
        sampler.collect(zeros, Steps(10))
    sampler.close()
    assert set(psutil.Process().children()) <= before


ON = {"n_steps": 20, "batch_size": 30, "n_epochs": 1}


@pytest.mark.parametrize(
    ("algorithm", "env", "kind", "settings"),
    [
        ("PPO", "CartPole-v1", "kill", ON | {"frame_stack": 3}),
        ("PPO", "CartPole-v1", "hang", {"bound": Episodes(2), "timeout": 2.0}),
        ("PPO", "classic/tictactoe-v3", "exit", ON | {"pool_size": 2, "pool_every": 50}),
        ("PPO", "CartPole-v1", "kill", ON | {"inference": "central"}),
        ("SAC", "Pendulum-v1", "segfault", {"batch_size": 8, "policy_kwargs": {"net_arch": [8]}}),
    ],
)
def test_a_replaced_worker_changes_no_bit(algorithm, env, kind, settings, tmp_path, caplog):
    make = functools.partial(getattr(rollick, algorithm), "MlpPolicy", seed=0)
    with make(env, n_envs=3, backend="inline", **settings | {"timeout": None}) as alone:
        alone.learn(240)
    with make(envs(env, 47, kind, tmp_path / "struck"), n_workers=2, max_restarts=1, **settings) as model:
        assert model.backend == "process"
        with caplog.at_level(logging.WARNING, "rollick"):
            model.learn(240)
    assert caplog.text.count("being replaced") == 1
    assert_same_weights(alone, model)
    assert list(model.parts.recent_episodes) == list(alone.parts.recent_episodes)


def test_a_worker_that_dies_between_bounds_is_replaced_too():
    with (
        Sampler("CartPole-v1", 2, backend="inline", seed=0) as calm,
        Sampler("CartPole-v1", 2, seed=0, max_restarts=2) as sampler,
    ):
        for _ in range(2):
            sampler.storage.backend.links[0].process.kill()
            for expected, found in zip(
                calm.collect("random", Steps(30)), sampler.collect("random", Steps(30)), strict=True
            ):
                np.testing.assert_array_equal(found["next_obs"], expected["next_obs"])
        sampler.storage.backend.links[0].process.kill()
        with pytest.raises(EnvError, match=r"environment 0.*SIGKILL.*max_restarts=2 are used up"):
            sampler.collect("random", Steps(30))


def test_a_crash_that_cannot_be_undone_is_a_cut_and_no_termination(tmp_path):
    answers = iter([Steps(4), Steps(4), None])
    sampler = Sampler(lambda: doomed(Unseeded(), 6, "kill", tmp_path / "struck"), max_restarts=1)
    with sampler, pytest.warns(UserWarning, match="isn't exact"):
        (trajectory,) = sampler.collect(zeros, lambda rollout: next(answers))
    assert trajectory["t"].tolist() == [0, 1, 2, 3, 0, 1, 2, 3]
    assert not (trajectory["terminated"] | trajectory["truncated"]).any()
    np.testing.assert_allclose(trajectory["reward"], -abs(trajectory["next_obs"][:, 0]), rtol=1e-6)


def test_timeout_limits_one_call_and_not_a_bound():
    with Sampler(lambda: Drift(0.03), timeout=1.0) as sampler:
        assert sampler.collect(zeros, Steps(50)).steps == 50


@pytest.mark.parametrize("backend", ["inline", "thread"])
@pytest.mark.parametrize("setting", [{"timeout": 1}, {"max_restarts": 1}])
def test_supervision_needs_processes(backend, setting):
    for build in (functools.partial(Sampler, "CartPole-v1"), PPO):
        with pytest.raises(ConfigError, match=f"{next(iter(setting))}=1.* needs backend='process'"):
            build(backend=backend, **setting)


def test_a_frozen_worker_cannot_block_a_long_message(monkeypatch):
    monkeypatch.setattr("rollick.sampling.backends.process.FROZEN_SECONDS", 1)
    settings = {"n_steps": 8, "policy_kwargs": {"net_arch": [256, 256]}, "timeout": 2, "max_restarts": 1}
    with PPO("MlpPolicy", "CartPole-v1", **settings) as model:
        backend = model.learn(8).parts.environments.sampler.storage.backend
        psutil.Process(backend.links[0].process.pid).suspend()
        assert model.learn(8).num_timesteps == 8
    assert len(backend.losses) == 1


def test_a_central_action_for_a_lost_episode_is_not_taken(tmp_path):
    sampler = Sampler(lambda: doomed(Unseeded(), 4, "kill", tmp_path / "struck"), max_restarts=1, inference="central")
    with sampler, pytest.warns(UserWarning, match="isn't exact"):
        (trajectory,) = sampler.collect(lambda batch: {"action": zeros(batch), "saw": batch["obs"]}, Steps(7))
    assert trajectory["t"].tolist() == [0, 1, 2, 0, 1, 2]
    np.testing.assert_array_equal(trajectory["saw"], trajectory["obs"])


def test_joined_fragments_keep_the_observation_before_a_cut():
    with Sampler(Drift, seed=0) as sampler:
        first = sampler.collect(zeros, Steps(3))
        sampler.reset()
        second = sampler.collect(zeros, Steps(2))
    expected = np.concatenate([first[0]["next_obs"], second[0]["next_obs"]])
    first.tables[0].append(second.tables[0])
    np.testing.assert_array_equal(first[0]["next_obs"], expected)
