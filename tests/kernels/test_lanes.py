import numpy as np
import pytest

from rollick import PPO, SAC
from rollick.kernels import lanes

SMALL = {"policy_kwargs": {"net_arch": [32, 32]}, "seed": 0}


@pytest.mark.parametrize(
    ("algorithm", "settings", "steps"),
    [
        (PPO, {"n_steps": 256, "batch_size": 16}, 1024),
        (PPO, {"n_steps": 256, "batch_size": 16, "target_kl": 1e-3}, 1024),  # a lane halts the other
        (SAC, {"batch_size": 33, "buffer_size": 1000, "gradient_steps": 3}, 200),
    ],
)
def test_two_threads_give_the_bits_of_one(monkeypatch, algorithm, settings, steps):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(lanes.Lanes, "WORTH_A_THREAD", 0)
    models = []
    for cores in (1, 2):
        monkeypatch.setattr(lanes, "usable_cores", lambda cores=cores: cores)
        models.append(algorithm("MlpPolicy", "Pendulum-v1", **SMALL, **settings).learn(steps))
        assert (models[-1]._lanes._helper is not None) == (cores == 2)
    one, two = models
    assert one.num_updates == two.num_updates > 0
    assert "target_kl" not in settings or one.num_updates < 4 * 10 * 16
    np.testing.assert_equal(one.policy._weights(), two.policy._weights())
