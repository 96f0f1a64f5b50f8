"""Sizes beyond any machine's memory are refused before they are touched."""

import pytest

from rollick import A2C, DQN, PPO, ConfigError


@pytest.mark.parametrize(
    ("algorithm", "settings", "named"),
    [
        (PPO, {"policy_kwargs": {"net_arch": [10**7, 10**7]}}, "net_arch"),
        (DQN, {"n_atoms": 10**12}, "networks"),
        (DQN, {"batch_size": 10**12}, "batch_size"),
        (PPO, {"n_steps": 10**13}, "n_steps"),
        (A2C, {"n_steps": 10**13}, "n_steps"),
        (PPO, {"n_epochs": 10**12}, "epochs"),
    ],
)
def test_it_is_refused(algorithm, settings, named):
    with pytest.raises(ConfigError, match=named):
        algorithm("MlpPolicy", "CartPole-v1", backend="inline", **settings).learn(1)


def test_networks_count_as_a_whole(monkeypatch):
    monkeypatch.setattr("rollick.machine.usable_memory", lambda: 100e6)
    # Each of the hidden layers has 16 MB, and training needs three times that.
    PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": {"pi": [2000] * 2}, "ortho_init": False})
    with pytest.raises(ConfigError, match="Training these networks"):
        PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": {"pi": [2000] * 4}, "ortho_init": False})
