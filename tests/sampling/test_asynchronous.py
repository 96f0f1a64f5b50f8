"""Asynchronous training and central inference, on processes."""

import collections
import functools
import warnings

import numpy as np
import psutil
import pytest
from faults import Drift, doomed
from lag import Auditor
from toys import Counter, assert_same_weights

import rollick
from rollick import DQN, PPO, Callback, ConfigError, EnvError, Sampler, Steps

SMALL = {"n_steps": 16, "batch_size": 32, "n_epochs": 1, "seed": 0}


@pytest.mark.parametrize(("max_staleness", "max_reuse"), [(1, 1), (3, 2)])
def test_no_row_is_too_old_or_drawn_too_often(max_staleness, max_reuse):
    envs = [functools.partial(Drift, seconds) for seconds in (0.001, 0.001, 0.02)]
    with PPO("MlpPolicy", envs, n_workers=3, max_staleness=max_staleness, max_reuse=max_reuse, **SMALL) as model:
        model.learn(1500, auditor := Auditor())
        assert model.backend == "process"
    assert 0 < max(auditor.lags) <= max_staleness
    assert max(auditor.draws.values()) == max_reuse
    assert auditor.most_waiting <= (max_staleness + 1) * 3
    logged = model.logger.name_to_value
    rows = collections.Counter(env for env, _ in auditor.draws)
    assert rows[2] < rows[0] / 2  # nobody waited for the slow worker
    assert model.num_timesteps * (1 - logged["rollout/dropped_share"]) == pytest.approx(len(auditor.draws))
    assert 0 <= logged["train/policy_lag"] <= max_staleness
    assert logged["train/trace_length"] >= 16


def test_joined_fragments_keep_their_ends_and_views():
    class Reader(Callback):
        longest = 0

        def on_rollout_end(self, rollout):
            for trajectory in filter(len, rollout):
                t = (trajectory.start + np.arange(len(trajectory))) % 5
                np.testing.assert_array_equal(trajectory["obs"][:, 0], t)
                np.testing.assert_array_equal(trajectory["next_obs"][:, 0], t + 1)
                np.testing.assert_array_equal(trajectory["frames"][:, 0, 0], np.maximum(t - 2, 0))
                self.longest = max(self.longest, len(trajectory))

    settings = SMALL | {"frame_stack": 3, "max_staleness": 4, "max_reuse": 3, "normalize": True}
    with PPO("MlpPolicy", lambda: Counter(5), n_envs=3, n_workers=3, **settings) as model:
        model.learn(3000, reader := Reader())
        model.learn(200, reader)  # the workers were handed back whole
    assert reader.longest > 16


def test_targets_come_from_the_present_network():
    """The critic says 10 everywhere, the stored values are stale, and the actor has changed so that every stored action
    has the probability 1/4 where it had 1/2. With gamma 0.9, lambda 1 and the counter's rewards, each TD error is 0."""
    with PPO("MlpPolicy", Counter, gamma=0.9, gae_lambda=1.0, seed=0) as model, Sampler(Counter) as sampler:
        rollout = sampler.collect(model.policy, Steps(3))
        rollout[0]["action"], rollout[0]["log_prob"] = np.zeros(3, int), np.full(3, np.log(0.5))
        rollout[0]["reward"] = [1, 1, 9]
        for tower, bias in ((model.policy.actor, [0, np.log(3)]), (model.policy.critic, [10])):
            tower[-1].weight.data.zero_()
            tower[-1].bias.data.numpy()[:] = bias
        model.policy.take_in_edits()
        table = rollout.tables[0]
        data = model.parts.source.with_targets(table, table.rows(), is_lagging=True)
    # The last TD error is 9 + 9 - 10 = 8. V-trace weighs each step by 1/2: 4, then 0.45 * 4, then 0.45 * 1.8.
    np.testing.assert_allclose(data.returns, [10.81, 11.8, 14], rtol=1e-5)
    # An advantage bootstraps from the next target and has that weight too. Ratios are then against the present policy.
    np.testing.assert_allclose(data.advantage, [0.9 * 1.8 / 2, 0.9 * 4 / 2, 8 / 2], rtol=1e-5)
    np.testing.assert_allclose(rollout[0]["log_prob"], np.log(0.25), rtol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "policy", "env", "settings"),
    [
        ("A2C", "MlpPolicy", "Pendulum-v1", {}),
        ("TRPO", "MlpPolicy", "CartPole-v1", {"n_critic_updates": 1}),
        ("PPO", "MlpPolicy", "classic/tictactoe-v3", {"pool_size": 2, "pool_every": 50, "n_epochs": 1}),
    ],
)
def test_other_algorithms_and_games(algorithm, policy, env, settings):
    with getattr(rollick, algorithm)(policy, env, n_envs=2, n_steps=16, max_staleness=2, **settings) as model:
        model.learn(300, auditor := Auditor())
    assert model.policy.version >= 5
    assert max(auditor.draws.values()) == 1


def test_an_asynchronous_run_survives_a_worker_and_resumes(tmp_path):
    envs = [Drift, lambda: doomed(Drift(), 40, "kill", tmp_path / "struck")]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*resume")
        with PPO("MlpPolicy", envs, max_staleness=2, max_restarts=1, **SMALL) as model:
            model.learn(2000, checkpoint_dir="run")
        with PPO("MlpPolicy", [Drift, Drift], max_staleness=2, **SMALL) as resumed:
            resumed.learn(2200, auditor := Auditor(), checkpoint_dir="run")
    assert (tmp_path / "struck").exists()
    assert resumed.policy.version > model.policy.version
    assert min(position for _, position in auditor.draws) > 0


def test_a_lost_worker_ends_an_asynchronous_run_cleanly():
    before = set(psutil.Process().children())
    with pytest.raises(EnvError, match=r"Environment 1 .*SIGKILL"):
        PPO("MlpPolicy", [Drift, lambda: doomed(Drift(), 40)], max_staleness=1, **SMALL).learn(10**9)
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PPO(max_staleness=1, backend="inline"), "needs backend='process' or 'ray'"),
        (lambda: PPO(max_reuse=2), "only with max_staleness above 0"),
        (lambda: PPO(max_staleness=1, bound=Steps(3)), "only with max_staleness=0"),
        (lambda: DQN(max_staleness=1), "for PPO, A2C and TRPO"),
        (lambda: PPO(ray_options={"num_cpus": 1}), "only with backend='ray'"),
        (lambda: PPO(backend="ray", ray_options={"num_cpu": 1}), "Did you mean 'num_cpus'"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


LSTM = SMALL | {"n_envs": 3, "policy_kwargs": {"lstm_hidden_size": 8}}


@pytest.mark.parametrize("env", ["CartPole-v1", "classic/tictactoe-v3"])
def test_central_batches_are_fixed_whatever_the_workers(env):
    with PPO("MlpLstmPolicy", env, backend="inline", engine="torch", **LSTM) as local:
        local.learn(150)
    for n_workers in (2, 3):
        with PPO(
            "MlpLstmPolicy", env, backend="process", n_workers=n_workers, inference="central", engine="torch", **LSTM
        ) as model:
            assert_same_weights(local, model.learn(150))
            maps = [
                m.path
                for link in model.parts.environments.sampler.storage.backend.links
                for m in psutil.Process(link.process.pid).memory_maps()
            ]
        assert not any("libtorch" in path for path in maps)


def test_a_central_function_sees_every_stream_at_once():
    sizes = []
    with Sampler(Counter, 4, backend="process", n_workers=2, inference="central") as sampler:
        rollout = sampler.collect(
            lambda batch: sizes.append(len(batch["obs"])) or {"action": np.ones(4, int), "twice": 2 * batch["obs"]},
            Steps(4),
        )
    assert sizes == [4] * 4
    assert [trajectory["twice"][:, 0].tolist() for trajectory in rollout] == [[0, 2, 4, 0]] * 4


def test_asynchronous_central_inference_keeps_each_streams_memory():
    class Witness(Callback):
        def on_update(self, update):
            self.server = self.model.parts.run.collector.server

        def on_rollout_end(self, rollout):
            table = rollout.tables[0]  # unrolled from the stored states, the policy gives what was stored
            _, log_prob = self.model.parts.source.reassess(table, table.rows())
            np.testing.assert_allclose(log_prob, table["log_prob"][table.rows()], atol=1e-6)

    envs = [functools.partial(Drift, seconds) for seconds in (0.001, 0.001, 0.1)]
    settings = LSTM | {"learning_rate": 0.0, "inference": "central", "max_staleness": 2, "inference_deadline": 0.005}
    with PPO("MlpLstmPolicy", envs, n_workers=3, **settings) as model:
        model.learn(200, witness := Witness())
    assert witness.server.requests / 3 < witness.server.batches < witness.server.requests


def test_ppo_learns_cartpole_with_a_lag():
    with PPO("MlpPolicy", "CartPole-v1", n_envs=4, n_workers=2, n_steps=256, max_staleness=2, seed=0) as model:
        assert model.learn(200_000, rollick.StopOnReward(300, n_episodes=20)).num_timesteps < 200_000
