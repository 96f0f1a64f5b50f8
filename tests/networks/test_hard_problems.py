"""Problems that need memory or masks, in forms that take seconds."""

import re
import runpy
import sys
from pathlib import Path

import gymnasium
import torch

import rollick
from rollick import PPO, LinearSchedule

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, steps, monkeypatch, capsys):
    """What an example prints when it trains for this many steps."""
    monkeypatch.setattr(sys, "argv", [name, "--steps", str(steps)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_inventory_example_earns_more_with_memory(monkeypatch, capsys):
    output = output_of("inventory.py", 50_000, monkeypatch, capsys)
    remembering, forgetting = map(float, re.findall(r"memory: (\S+)", output))
    assert remembering > forgetting + 12  # the difference has a standard error of about 3.5


def test_the_attention_example_finds_the_marked_symbol(monkeypatch, capsys):
    output = output_of("attention.py", 30_000, monkeypatch, capsys)
    assert float(re.search(r"answers: (\S+)", output)[1]) > 0.7


def test_an_lstm_solves_cartpole_with_the_velocities_hidden():
    def make():
        positions = gymnasium.spaces.Box(-5, 5, (2,))
        return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda obs: obs[::2], positions)

    class UntilSolved(rollick.Callback):
        def on_update(self, update):
            due = self.model.policy.version % 10 == 0
            return not due or rollick.evaluate(self.model, make, 10, seed=1, n_envs=10).mean < 490

    network = {"lstm_hidden_size": 32, "net_arch": [32], "ortho_init": False, "activation_fn": torch.nn.ReLU}
    settings = {"n_envs": 16, "n_steps": 32, "batch_size": 256, "gamma": 0.98, "gae_lambda": 0.8, "max_seq_len": 8}
    settings |= {"learning_rate": 3e-3, "normalize": True, "policy_kwargs": network, "backend": "inline", "seed": 0}
    model = PPO("MlpLstmPolicy", make, **settings).learn(150_000, UntilSolved())
    assert rollick.evaluate(model, make, 20, seed=2, n_envs=20).mean >= 475


def test_masked_ppo_learns_taxi():
    settings = {"n_envs": 16, "n_steps": 128, "batch_size": 256, "n_epochs": 4, "ent_coef": 0.01, "backend": "inline"}
    model = PPO("MlpPolicy", "Taxi-v4", learning_rate=LinearSchedule(3e-3), normalize="reward", seed=0, **settings)
    assert model.learn(160_000).policy.space_spec.masked
    # The best policy earns about 7.9, and a random one about -200.
    assert rollick.evaluate(model, "Taxi-v4", 200, seed=1, n_envs=10, deterministic=False).mean > 5
