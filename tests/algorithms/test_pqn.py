"""PQN: its targets and its update beside a calculation by hand."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from toys import Counter
from worlds import NESTED, Strict

import rollick
from rollick import PQN, Callback, ConfigError, Sampler, Steps, View

pytestmark = pytest.mark.filterwarnings("ignore:PQN has one environment")

VECTOR = spaces.Box(-1, 1, (3,))
CHOICE = spaces.Discrete(4, start=1)
SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "backend": "inline"}


def q_lambda_targets(network, trajectory, gamma, decay, scale):
    """Each row's target, by the recursion of the paper's algorithm 1 with true final observations."""
    with torch.no_grad():
        following = network(torch.tensor(trajectory["next_obs"])).numpy()
    best = np.where(trajectory["next_mask"], following, -np.inf).max(1)
    targets = np.zeros(len(trajectory))
    for t in reversed(range(len(trajectory))):
        if trajectory["terminated"][t]:
            future = 0
        elif trajectory["truncated"][t] or t == len(trajectory) - 1:
            future = best[t]
        else:
            future = (1 - decay) * best[t] + decay * targets[t + 1]
        targets[t] = scale * trajectory["reward"][t] + gamma * future
    return targets


@pytest.mark.parametrize(("engine", "decay"), [("fused", 0.7), ("torch", 0.7), ("torch", 0.0)])
def test_an_update_is_radam_on_the_squared_error_from_q_lambda_targets(engine, decay):
    def env():
        return Strict(VECTOR, CHOICE, "info", end_chance=0.3)

    settings = {"gamma": 0.9, "q_lambda": decay, "reward_scale": 0.5, "learning_rate": 0.05, "max_grad_norm": 0.3}
    model = PQN("MlpPolicy", env, batch_size=60, n_epochs=8, engine=engine, **settings, **SMALL)
    network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.LayerNorm(8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
    network.load_state_dict(model.policy.q_net.state_dict())
    first = copy.deepcopy(network)
    with Sampler(env, 3, seed=0) as sampler:
        rollout = sampler.collect(model.policy, Steps(20))
    assert all(any(trajectory[flag].any() for trajectory in rollout) for flag in ("terminated", "truncated"))

    targets = torch.tensor(np.concatenate([q_lambda_targets(first, each, 0.9, decay, 0.5) for each in rollout]))
    obs, actions = (torch.tensor(np.concatenate([each[name] for each in rollout])) for name in ("obs", "action"))
    optimiser = torch.optim.RAdam(network.parameters(), lr=0.05)
    for _ in range(8):
        optimiser.zero_grad()
        (0.5 * (network(obs)[range(60), actions - 1] - targets).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.3)
        optimiser.step()

    assert model.update(rollout).gradient_steps == 8
    torch.testing.assert_close(model.policy.q_net.state_dict(), network.state_dict(), atol=2e-5, rtol=1e-4)
    assert (network[0].weight - first[0].weight).abs().max() > 0.005


class DeadEnd(Counter):
    """Its truncated last state has no legal action."""

    def action_masks(self):
        return np.array([self.count < self.length, False])


def test_a_truncated_state_without_a_legal_option_bootstraps_over_all():
    model = PQN("MlpPolicy", lambda: DeadEnd(1), n_steps=1, n_epochs=1, gamma=0.5, engine="fused", **SMALL)
    with torch.no_grad():
        model.policy.q_net[-1].weight.zero_()
        model.policy.q_net[-1].bias.copy_(torch.tensor([2.0, 8.0]))
    assert model.inspect(np.zeros(1), action_masks=[True, False]).q_values.tolist() == [2, -np.inf]
    assert model.learn(1).logger.name_to_value["train/loss"] == pytest.approx(0.5 * (2 - (1 + 0.5 * 8)) ** 2)


def test_the_chance_of_a_random_action_falls_and_is_obeyed():
    rates = []
    shares_not_best = []

    class Note(Callback):
        def on_rollout_end(self, rollout):
            best, _ = self.model.predict(rollout[0]["obs"], deterministic=True)
            rates.append(self.model.exploration_rate)
            shares_not_best.append(np.mean(best != rollout[0]["action"]))

    settings = {"exploration_fraction": 0.5, "exploration_initial_eps": 0.8, "exploration_final_eps": 0.0}
    model = PQN("MlpPolicy", Counter, n_steps=1000, n_epochs=1, batch_size=1000, **settings, **SMALL)
    model.learn(4000, Note())
    assert rates == pytest.approx([0.8, 0.4, 0, 0])
    assert shares_not_best == pytest.approx([0.4, 0.2, 0, 0], abs=0.04)
    model.exploration_rate = 1
    assert len(set(model.predict(np.zeros((50, 1)))[0])) == 2


class Cue(gymnasium.Env):
    """It shows a cue, then nothing twice, and pays for the last action if that repeats the cue."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        self.t = 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.t += 1
        return np.float32([0]), float(self.t == 3 and action == self.cue), self.t == 3, False, {}


def test_memory_recalls_a_cue():
    settings = SMALL | {"policy_kwargs": {"net_arch": [16], "lstm_hidden_size": 8}}
    model = PQN("MlpGruPolicy", Cue, n_envs=16, n_steps=8, learning_rate=0.02, engine="fused", **settings).learn(6000)
    assert rollick.evaluate(model, Cue, 40, seed=0).mean == 1


def test_nested_observations_with_masks_and_views_compile():
    settings = {"views": {"last": View("action", -1)}, "normalize": True, "n_envs": 2, "n_steps": 16}
    model = PQN("MultiInputPolicy", lambda: Strict(NESTED, CHOICE, "obs"), engine="fused", **settings, **SMALL)
    assert model.learn(96).num_updates == 12  # `Strict` raises on an illegal action


def test_the_layers_for_an_image_are_normalised_too():
    board = spaces.Box(0, 1, (4, 4, 2))
    model = PQN("CnnPolicy", lambda: Strict(board, CHOICE), n_steps=8, n_epochs=1, engine="fused", seed=0).learn(16)
    layers = [type(layer).__name__ for layer in model.policy.encoder.parts[0]]
    assert layers == 2 * ["Conv2d", "GroupNorm", "ReLU"] + ["Flatten", "Linear", "LayerNorm", "ReLU"]


def test_one_environment_with_the_default_sizes_is_warned_of():
    with pytest.warns(UserWarning, match="n_envs=16 or more"):
        PQN("MlpPolicy", Counter, engine="torch", **SMALL).learn(1)


def test_what_it_cannot_do_is_an_error():
    with pytest.raises(ConfigError, match="PQN needs a Discrete action space"):
        PQN("MlpPolicy", "Pendulum-v1")
    with pytest.raises(ConfigError, match="no replay"):
        PQN(buffer_size=10)
    with pytest.raises(ConfigError, match="only with a policy with memory"):
        PQN("MlpPolicy", Counter, policy_kwargs={"lstm_hidden_size": 4})

    model = PQN("MlpPolicy", Counter, engine="torch", **SMALL)
    with Sampler(Counter) as sampler:
        rollout = sampler.collect(model.policy, Steps(4))
        model.update(rollout)
        with pytest.raises(ConfigError, match="collect anew"):
            model.update(rollout)
        with pytest.raises(ConfigError, match=r"Collect with model\.policy"):
            model.update(sampler.collect("random", Steps(4)))
