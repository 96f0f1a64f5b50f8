"""From the same weights and actions, SB3 collects its own rollout and updates. The weights must stay the same."""

import functools

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv
from worlds import Strict

import rollick

N_ENVS, N_STEPS = 3, 16
BOX = spaces.Box(-1, 1, (3,))
ACTIONS = {
    "box": spaces.Box(-1, 2, (2,)),
    "discrete": spaces.Discrete(4),
    "multi": spaces.MultiDiscrete([3, 2, 2]),
}
PPO_SETTINGS = {"batch_size": N_ENVS * N_STEPS, "n_epochs": 4, "ent_coef": 0.05, "learning_rate": 0.02}


class Pinned(gymnasium.Wrapper):
    """Both libraries get the same episodes, whichever seeds they choose."""

    def __init__(self, index, *arguments):
        super().__init__(Strict(*arguments))
        self.index = index

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=None if seed is None else self.index)


def partners(ours, theirs):
    """Each of our parameters, with SB3's of the same role."""
    towers = theirs.mlp_extractor
    modules = [
        (ours.actor[:-1], towers.policy_net),
        (ours.actor[-1], theirs.action_net),
        (ours.critic[:-1], towers.value_net),
        (ours.critic[-1], theirs.value_net),
    ]
    for own, other in (("memory", "lstm_actor"), ("critic_memory", "lstm_critic"), ("critic_memory", "critic")):
        if getattr(theirs, other, None) is not None:
            modules.append((getattr(ours, own), getattr(theirs, other)))
    found = [pair for a, b in modules for pair in zip(a.parameters(), b.parameters(), strict=True)]
    if hasattr(theirs, "log_std"):
        found.append(((ours.sde or ours).log_std, theirs.log_std))
    assert sum(a.numel() for a, _ in found) == sum(p.numel() for p in ours.parameters())
    return found


def compare(ours, theirs, policy, world, settings, engine, tolerance=2e-4, **own):
    factories = [functools.partial(Pinned, i, *world) for i in range(N_ENVS)]
    settings = {"n_steps": N_STEPS, "gamma": 0.9, "seed": 0} | settings
    settings["policy_kwargs"] = {"net_arch": [16, 8]} | settings.get("policy_kwargs", {})
    model = ours(policy, factories, engine=engine, backend="inline", **settings, **own)
    reference = theirs(policy, DummyVecEnv(factories), device="cpu", **settings)
    pairs = partners(model.policy, reference.policy)
    for mine, other in pairs:
        other.data.copy_(mine)
    before, actions = [mine.detach().clone() for mine, _ in pairs], []

    class Dictate(rollick.Callback):
        def on_rollout_end(self, rollout):
            squashed = "draw" in rollout[0]
            stored = np.stack([np.tanh(t["draw"]) if squashed else t["action"] for t in rollout], axis=1)
            actions.extend(torch.from_numpy(stored))

    model.learn(2 * N_ENVS * N_STEPS, Dictate())
    reference.policy.action_dist.get_actions = lambda deterministic=False: actions.pop(0)
    reference.learn(2 * N_ENVS * N_STEPS)
    assert not actions
    assert max((mine - old).abs().max() for (mine, _), old in zip(pairs, before, strict=True)) > 10 * tolerance
    for mine, other in pairs:
        torch.testing.assert_close(mine, other, atol=tolerance, rtol=0)
    return model.logger.name_to_value, reference.logger.name_to_value


ENGINES = pytest.mark.parametrize("engine", ["fused", "torch"])


@ENGINES
@pytest.mark.parametrize(
    ("action", "settings"),
    [
        ("box", {}),
        ("discrete", {"clip_range_vf": 0.05, "vf_coef": 0.8, "max_grad_norm": 10.0}),
        ("multi", {"normalize_advantage": False, "gae_lambda": 0.5}),
        ("box", {"learning_rate": lambda left: 0.01 + 0.02 * left, "clip_range": lambda left: 0.05 + 0.1 * left}),
        ("box", {"policy_kwargs": {"activation_fn": torch.nn.ReLU, "net_arch": {"pi": [5], "vf": [7, 7, 3]}}}),
    ],
)
def test_ppo(engine, action, settings):
    world = BOX, ACTIONS[action]
    ours, theirs = compare(rollick.PPO, stable_baselines3.PPO, "MlpPolicy", world, PPO_SETTINGS | settings, engine)
    for name in ("policy_gradient_loss", "value_loss", "entropy_loss", "clip_fraction", "explained_variance"):
        assert ours[f"train/{name}"] == pytest.approx(theirs[f"train/{name}"], abs=1e-3), name


@ENGINES
def test_target_kl_ends_only_the_present_update(engine):
    settings = PPO_SETTINGS | {"target_kl": 0.01, "n_epochs": 20}
    ours, _ = compare(rollick.PPO, stable_baselines3.PPO, "MlpPolicy", (BOX, ACTIONS["box"]), settings, engine)
    assert 2 <= ours["train/n_updates"] < 20


@ENGINES
def test_ppo_on_a_dict_of_every_kind(engine):
    obs = spaces.Dict(a=BOX, b=spaces.Discrete(3), c=spaces.MultiDiscrete([2, 3]), d=spaces.MultiBinary(2))
    compare(rollick.PPO, stable_baselines3.PPO, "MultiInputPolicy", (obs, ACTIONS["discrete"]), PPO_SETTINGS, engine)


@ENGINES
@pytest.mark.parametrize("action", ["discrete", "multi"])
def test_masked_ppo(engine, action):
    compare(rollick.PPO, sb3_contrib.MaskablePPO, "MlpPolicy", (BOX, ACTIONS[action], "method"), PPO_SETTINGS, engine)


@ENGINES
@pytest.mark.parametrize("settings", [{}, {"use_rms_prop": False, "normalize_advantage": True, "learning_rate": 0.01}])
def test_a2c(engine, settings):
    world = BOX, ACTIONS["box"]
    compare(rollick.A2C, stable_baselines3.A2C, "MlpPolicy", world, {"ent_coef": 0.1} | settings, engine, 5e-5)


@ENGINES
@pytest.mark.parametrize("options", [{}, {"squash_output": True}, {"full_std": False, "use_expln": True}])
def test_state_dependent_exploration(engine, options):
    settings = PPO_SETTINGS | {"use_sde": True, "policy_kwargs": {"log_std_init": -1.0} | options}
    compare(rollick.PPO, stable_baselines3.PPO, "MlpPolicy", (BOX, ACTIONS["box"]), settings, engine)


@ENGINES
@pytest.mark.parametrize(
    "options",
    [{}, {"n_lstm_layers": 2}, {"enable_critic_lstm": False}, {"enable_critic_lstm": False, "shared_lstm": True}],
)
def test_recurrent_ppo(engine, options, monkeypatch):
    monkeypatch.setattr(np.random, "randint", lambda *_, **__: 0)  # where SB3 cuts one sequence in two
    settings = PPO_SETTINGS | {"policy_kwargs": {"lstm_hidden_size": 6} | options}
    compare(rollick.PPO, sb3_contrib.RecurrentPPO, "MlpLstmPolicy", (BOX, ACTIONS["box"]), settings, engine)


@ENGINES
@pytest.mark.parametrize("action", ["box", "discrete"])
def test_trpo(engine, action):
    # Both solve for the step by conjugate gradients, from different starts, so both are run to convergence.
    settings = {"batch_size": N_ENVS * N_STEPS, "cg_max_steps": 50, "learning_rate": 0.01}
    compare(rollick.TRPO, sb3_contrib.TRPO, "MlpPolicy", (BOX, ACTIONS[action]), settings, engine, 1e-3)
