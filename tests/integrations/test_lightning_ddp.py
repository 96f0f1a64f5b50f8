"""Two CPU ranks on loopback. They are started once, and run every case of `ddp_run.py`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import assert_same_weights

import rollick
from rollick.integrations.lightning import AgentModule

SCRIPT = Path(__file__).parents[1] / "ddp_run.py"
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "OMP_NUM_THREADS": "1",
}


def launch(folder, environments, *arguments):
    logs = [folder / f"{i}.log" for i in range(len(environments))]
    processes = []
    try:
        for log, own in zip(logs, environments, strict=True):
            with log.open("w") as out:
                command = [sys.executable, SCRIPT, *arguments]
                env = os.environ | LOOPBACK | own
                processes.append(subprocess.Popen(command, cwd=folder, env=env, stdout=out, stderr=out))
        codes = [process.wait(300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(codes), "\n".join(log.read_text()[-3000:] for log in logs)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    launch(folder, [{"LOCAL_RANK": "0"}, {"LOCAL_RANK": "1"}])
    first, second = (torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(2))
    return {case: (first[case], second[case]) for case in first}


@pytest.mark.parametrize("case", ["ppo", "uneven", "kl", "trpo", "pqn", "a2c", "sac", "crossq", "dqn", "resumed"])
def test_ranks_end_with_the_same_model(ranks, case):
    first, second = ranks[case]
    for name in ("weights", "steps", "updates", "reward_factor", "metrics"):
        np.testing.assert_equal(first[name], second[name], err_msg=name)
    assert first["updates"] > 0
    assert first["reward_factor"] != 1


def test_ranks_of_ars_try_their_own_directions_and_end_alike(ranks):
    first, second = ranks["ars"]
    np.testing.assert_equal(first["weights"], second["weights"])
    assert (first["steps"], first["updates"]) == (second["steps"], 3)
    assert not np.array_equal(first["directions"], second["directions"])


def test_ranks_have_their_own_environments_and_share_normalisation(ranks):
    first, second = ranks["ppo"]
    assert not np.array_equal(first["seen"][0], second["seen"][0])
    seen = np.concatenate([first["seen"], second["seen"]])
    count, mean, variance = first["weights"]["inputs.moments"]
    assert len(seen) == first["steps"] == first["metrics"]["time/total_timesteps"] == 2 * 3 * 32
    np.testing.assert_allclose([count, mean, variance], [[192] * 4, seen.mean(0), seen.var(0)], atol=1e-4, rtol=1e-5)
    assert first["metrics"]["train/learning_rate"] == pytest.approx(1e-3)


def test_ranks_with_unequal_rollouts_take_the_longer_ones_minibatches(ranks):
    first, _ = ranks["uneven"]
    assert (first["steps"], first["updates"]) == (3 * (5 + 12), 3 * 3)
    assert first["metrics"]["val/ep_rew_mean"] == pytest.approx((5 + 5 + 12) / 3)


def test_ranks_stop_at_the_same_kl_and_share_a_drawn_seed(ranks):
    first, second = ranks["kl"]
    assert first["steps"] == 256
    assert first["updates"] < 4 * 40
    assert first["seed"] == second["seed"]


def test_the_step_follows_the_mean_gradient(ranks):
    (own, used), (other, _) = (rank["gradients"] for rank in ranks["a2c"])
    assert not np.allclose(own, other)
    np.testing.assert_allclose(used, (own + other) / 2, rtol=1e-6)


def test_stop_on_one_rank_stops_both(ranks):
    assert 48 <= ranks["sac"][0]["steps"] <= 56


def test_each_rank_resumes_exactly_with_its_own_replay(ranks):
    for whole, resumed in zip(ranks["dqn"], ranks["resumed"], strict=True):
        for name in ("steps", "updates", "rows", "first", "weights"):
            np.testing.assert_equal(resumed[name], whole[name], err_msg=name)
    assert not np.array_equal(*(rank["first"] for rank in ranks["resumed"]))


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_spawned_fit_brings_the_whole_model_home(tmp_path, method):
    launch(tmp_path, [{}], method)
    model = rollick.load("spawned.zip")
    assert (model.num_timesteps, model.num_updates) == (64, 4)
    assert model.policy.inputs.moments[0, 0] == pytest.approx(64, abs=1e-3)
    assert model.parts.state_dict()["optimisers"]["policy"]["actor.0.weight"]["step"] == 4
    assert_same_weights(AgentModule.load_from_checkpoint("spawned.ckpt").model, model)
