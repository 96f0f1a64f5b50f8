"""Losses and algorithms of the user's, on both engines."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from replay_toys import Wander
from torch import nn

import rollick
from rollick import A2C, DQN, PPO, SAC, TD3, TRPO, CheckpointError, ConfigError, Sampler, Steps
from rollick.integrations.lightning import AgentModule

engines = pytest.mark.parametrize("engine", ["fused", "torch"])
EXAMPLE = Path(__file__).parents[2] / "examples/discrete_sac.py"
DiscreteSAC = runpy.run_path(str(EXAMPLE))["DiscreteSAC"]
PLAIN_SGD = {"net_arch": [8], "optimizer_class": torch.optim.SGD}


class Weighted(rollick.OnPolicyAlgorithm):
    temperature = rollick.setting(1.0, "The scale of the advantages.", check=lambda value: value > 0)
    n_steps = rollick.setting(32)
    n_epochs = rollick.setting(2)

    def loss(self, batch):
        distribution, value = self.policy(batch)
        weights = (self.normalized(batch.advantages) / self.now("temperature")).exp()
        return (value - batch.returns).square().mean() - (weights * distribution.log_prob(batch.actions)).mean()


def pulled(base, method, weight_of):
    """A subclass in which that loss is 3 times the sum of one weight, so that SGD moves it by 3 times the rate."""

    def loss(self, batch):
        total = weight_of(self.policy).sum()
        self.record("total", total)
        return 3 * total

    return type("Pulled", (base,), {method: loss})


@engines
@pytest.mark.parametrize(
    ("base", "method", "weight_of", "settings"),
    [
        (PPO, "loss", lambda policy: policy.actor[0].bias, {"n_steps": 8, "n_epochs": 1, "max_grad_norm": np.inf}),
        (A2C, "loss", lambda policy: policy.critic[0].bias, {"n_steps": 8, "max_grad_norm": np.inf}),
        (TRPO, "critic_loss", lambda policy: policy.critic[0].bias, {"n_steps": 8, "n_critic_updates": 1}),
        (DQN, "loss", lambda policy: policy.q_net.layers[0].bias, {"train_freq": 8, "learning_starts": 0}),
        (SAC, "critic_loss", lambda policy: policy.critic.towers[1][0].bias, {"train_freq": 8, "learning_starts": 0}),
        (SAC, "actor_loss", lambda policy: policy.actor.layers[0].bias, {"train_freq": 8, "learning_starts": 0}),
        (
            TD3,
            "actor_loss",
            lambda policy: policy.actor.layers[0].bias,
            {"train_freq": 8, "learning_starts": 0, "policy_delay": 1},
        ),
    ],
)
def test_an_overridden_loss_is_what_is_trained(engine, base, method, weight_of, settings):
    env = "Pendulum-v1" if base in (SAC, TD3) else "CartPole-v1"
    kind = pulled(base, method, weight_of)
    model = kind("MlpPolicy", env, engine=engine, learning_rate=0.01, policy_kwargs=PLAIN_SGD, seed=0, **settings)
    before = weight_of(model.policy).detach().clone()
    model.learn(8)
    torch.testing.assert_close(weight_of(model.policy).detach(), before - 0.03)
    assert model.logger.name_to_value["train/total"] == pytest.approx(before.sum().item(), abs=1e-6)


@pytest.mark.parametrize(("kind", "env"), [(Weighted, "Pendulum-v1"), (DiscreteSAC, Wander)])
def test_both_engines_learn_the_same(kind, env):
    more = {"learning_starts": 0, "gradient_steps": 3, "prioritized_replay": True} if kind is DiscreteSAC else {}
    fused, plain = (kind("MlpPolicy", env, engine=engine, seed=0, **more) for engine in ("fused", "torch"))
    with Sampler(env, 2, backend="inline", seed=0) as sampler:
        for _ in range(2):
            rollout = sampler.collect(fused.policy, Steps(32))
            assert fused.update(rollout).metrics == pytest.approx(plain.update(rollout).metrics, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(fused.policy.state_dict(), plain.policy.state_dict(), atol=2e-5, rtol=0)


class StopAt(rollick.Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_update(self, update):
        return self.model.num_timesteps < self.steps


@pytest.mark.parametrize("kind", [Weighted, DiscreteSAC])
def test_a_run_resumes_exactly_and_on_another_backend(kind):
    def make(backend):
        return kind("MlpPolicy", "CartPole-v1", n_envs=2, backend=backend, seed=0)

    whole = make("inline").learn(256)
    make("thread").learn(256, StopAt(128), checkpoint_dir="run")
    with make("process") as resumed:
        resumed.learn(256, checkpoint_dir="run")
    assert resumed.engine == "fused"
    assert resumed.num_updates == whole.num_updates > 0
    np.testing.assert_equal(resumed.policy.copy_of_weights(), whole.policy.copy_of_weights())


@pytest.mark.parametrize("kind", [Weighted, DiscreteSAC])
def test_lightning_trains_as_the_torch_engine_does(kind):
    model, alone = (kind("MlpPolicy", "CartPole-v1", engine=engine, seed=0) for engine in ("auto", "torch"))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_epochs=99, enable_model_summary=False, **quiet).fit(AgentModule(model, total_timesteps=128))
    alone.learn(128)
    assert model.num_updates == alone.num_updates > 0
    np.testing.assert_equal(model.policy.copy_of_weights(), alone.policy.copy_of_weights())


def test_own_settings_are_checked_and_saved():
    model = Weighted("MlpPolicy", "CartPole-v1", temperature=rollick.LinearSchedule(2.0, 1.0)).learn(32)
    assert (model.n_steps, model.batch_size) == (32, 64)
    model.save("agent")
    loaded = Weighted.load("agent", n_epochs=5)
    assert (loaded.temperature(1.0), loaded.n_epochs, loaded.num_updates) == (2.0, 5, 2)
    assert pickle.loads(pickle.dumps(Weighted(temperature=3))).temperature == 3
    with pytest.raises(CheckpointError, match=r"Use Weighted\.load"):
        rollick.load("agent")
    for settings, message in [
        ({"temperature": -1}, "fails the check"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperatur": 1}, "Did you mean 'temperature'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Weighted(**settings)
    with pytest.raises(ConfigError, match="fixed once"):
        DiscreteSAC("MlpPolicy", "CartPole-v1").q_width = 3


def test_a_changed_loss_is_pointed_out_when_its_agent_is_opened_without_it():
    pulled(PPO, "loss", lambda policy: policy.actor[0].bias)("MlpPolicy", "CartPole-v1").save("agent")
    with pytest.warns(UserWarning, match="trained by the class Pulled"):
        assert type(rollick.load("agent")) is PPO


@engines
def test_every_and_stop_if_and_now(engine):
    class Counting(rollick.OnPolicyAlgorithm):
        step_size = rollick.setting(1.0)

        def build(self):
            self.policy.register_buffer("counts", torch.zeros(2))

        def train_step(self, batch):
            counts = self.policy.counts
            self.stop_if(counts[0] >= 7)
            counts[0] += 1
            if self.every(3):
                counts[1] += self.now("step_size") * self.now("num_timesteps")

    model = Counting("MlpPolicy", "CartPole-v1", engine=engine, n_steps=8, n_epochs=4, step_size=lambda left: 1 + left)
    model.learn(16)
    assert model.num_updates == 7
    assert model.policy.counts.tolist() == [7, 1.5 * 8 + 1 * 16]


@engines
def test_an_augmented_batch_does_not_stand_in_for_the_plain_one(engine):
    class Augmenting(A2C):
        def loss(self, batch):
            _, blind = self.policy(batch.replace(obs=torch.zeros_like(batch["obs"])))
            self.record("spread", blind.std())
            return super().loss(batch)

    models = [kind("MlpPolicy", "CartPole-v1", engine=engine, seed=0).learn(10) for kind in (Augmenting, A2C)]
    assert models[0].logger.name_to_value["train/spread"] == pytest.approx(0, abs=1e-6)
    np.testing.assert_equal(*(model.policy.copy_of_weights() for model in models))


@pytest.mark.parametrize(
    ("base", "members", "settings", "message"),
    [
        (A2C, {"loss": lambda self, batch: self.policy(batch)[1]}, {}, r"one number, but it has the shape \(5,\)"),
        (A2C, {"loss": lambda self, batch: self.now("gama")}, {}, "Did you mean 'gamma'"),
        (A2C, {"loss": lambda self, batch: self.record("x", 1.0)}, {}, "The recorded 'x' must be a tensor"),
        (A2C, {"build": lambda self: setattr(self, "head", nn.Linear(1, 1))}, {}, r"Set self\.policy\.head"),
        (rollick.OnPolicyAlgorithm, {}, {"n_steps": 5}, "defines neither loss"),
        (SAC, {"build": lambda self: setattr(self.policy, "head", nn.Linear(1, 1))}, {}, "no optimiser has it"),
        (SAC, {"train_step": lambda self, batch: self.minimize(batch.rewards.sum())}, {}, "name of a group"),
        (
            DQN,
            {"loss": lambda self, batch: self.policy.q_values(batch).sum()},
            {"prioritized_replay": True},
            "set_errors",
        ),
    ],
)
@engines
def test_slips_are_named(engine, base, members, settings, message):
    env = "Pendulum-v1" if base is SAC else "CartPole-v1"
    with pytest.raises(ConfigError, match=message):
        type("Slip", (base,), members)("MlpPolicy", env, engine=engine, **settings).learn(120)


def test_slips_in_a_class_are_named():
    with pytest.warns(UserWarning, match="defines loss, which its base never calls"):
        type("Slip", (SAC,), {"loss": lambda self, batch: None})
    with pytest.warns(UserWarning, match="hides that setting"):
        type("Slip", (PPO,), {"ent_coef": 0.5})
    with pytest.raises(TypeError, match="OnPolicyAlgorithm"):
        type("Slip", (rollick.Algorithm,), {})
    with pytest.raises(ConfigError, match="that name is taken"):
        type("Slip", (PPO,), {"learn": rollick.setting(1)})


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 150


def test_a_loss_from_a_mixin_marks_its_checkpoint():
    mixin = type("Mixin", (), {"loss": lambda self, batch: self.policy(batch)[1].mean()})
    type("Mixed", (mixin, A2C), {})("MlpPolicy", "CartPole-v1", seed=0).learn(20, StopAt(10), checkpoint_dir="run")
    with pytest.raises(CheckpointError, match="subclass was 'Mixed'"):
        A2C("MlpPolicy", "CartPole-v1", seed=0).learn(20, checkpoint_dir="run")


def test_a_replaced_batch_gives_its_errors_and_names_a_stack_that_it_misses():
    class Doubling(DQN):
        def loss(self, batch):
            return super().loss(batch.replace(obs=2 * batch["obs"]))

    assert Doubling("MlpPolicy", "CartPole-v1", prioritized_replay=True).learn(120).num_updates == 5
    with pytest.raises(ConfigError, match="frames"):
        Doubling("MlpPolicy", "CartPole-v1", frame_stack=2).learn(120)


def test_a_policy_takes_a_plain_dict_for_training_of_your_own():
    distribution, value = PPO("MlpPolicy", "CartPole-v1").policy({"obs": torch.zeros(3, 4)})
    torch.testing.assert_close(distribution.log_prob(torch.zeros(3, 1, dtype=torch.int64)), torch.full((3,), 0.5).log())
    assert value.shape == (3,)
