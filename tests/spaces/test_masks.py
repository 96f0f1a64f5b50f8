"""Action masks: the forms that they may take, that they always hold, and which are refused."""

import math

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from toys import Counter, zeros
from worlds import HYBRID, Strict

import rollick
from rollick import A2C, PPO, TRPO, ConfigError, EnvError, Episodes, Sampler, Steps

BOX = spaces.Box(-1, 1, (2,))
COMPOSITE = spaces.Dict(
    move=spaces.Discrete(3), force=BOX, rest=spaces.Tuple((spaces.MultiDiscrete([2, 2]), spaces.MultiBinary(1)))
)


class Masked(Counter):
    """Gives `masks[count]` in `info`, and the last one from there on."""

    def __init__(self, *masks, action_space=None, **options):
        super().__init__(**options)
        self.masks, self.action_space = masks, action_space or spaces.Discrete(3)

    def info(self):
        return {"action_mask": self.masks[min(self.count, len(self.masks) - 1)]}

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()


@pytest.mark.parametrize("source", ["obs", "info", "method"])
@pytest.mark.parametrize("space", [spaces.Discrete(5, start=-2), spaces.MultiDiscrete([3, 4]), HYBRID], ids=str)
@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_no_illegal_action_in_training_or_evaluation(source, space, engine):
    def make():
        return gymnasium.wrappers.TimeLimit(Strict(BOX, space, source), 9)

    with PPO("MlpPolicy", make, n_envs=2, n_steps=32, n_epochs=1, engine=engine, backend="inline", seed=0) as model:
        assert model.learn(128).logger.name_to_value["train/approx_kl"] < 1e-8
    for deterministic in (False, True):
        assert len(rollick.evaluate(model, make, 5, 0, deterministic=deterministic).returns) == 5


@pytest.mark.parametrize(("algorithm", "engine"), [(PPO, "fused"), (A2C, "torch"), (TRPO, "fused"), (TRPO, "torch")])
def test_thousands_of_actions(algorithm, engine):
    env = Strict(BOX, spaces.Discrete(5000), "info", legal_share=0.0005)
    with algorithm("MlpPolicy", env, n_steps=64, engine=engine, seed=0) as model, Sampler(env, seed=0) as sampler:
        trajectory = sampler.collect(model.policy, Steps(100))[0]
        # A fresh policy is close to uniform over the legal options.
        np.testing.assert_allclose(trajectory["log_prob"], -np.log(trajectory["mask"].sum(1)), atol=0.01)
        model.learn(128)
    assert all(np.isfinite(array).all() for array in model.policy.copy_of_weights().values())


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_probabilities_and_entropy_are_those_of_the_legal_options(engine):
    model = A2C("MlpPolicy", Masked([1, 0, 1]), engine=engine, seed=0, policy_kwargs={"net_arch": []})
    model.policy.actor[0].weight.data[:] = 0
    model.policy.actor[0].bias.data.numpy()[:] = math.log(1), 50, math.log(3)
    with Sampler(lambda: Masked([1, 0, 1]), 40, backend="inline", seed=0) as sampler:
        rollout = sampler.collect(model.policy, Steps(100))
    actions, log_probs = (np.concatenate([t[name] for t in rollout]) for name in ("action", "log_prob"))
    np.testing.assert_allclose(np.bincount(actions) / 4000, [0.25, 0, 0.75], atol=0.02)
    np.testing.assert_allclose(np.exp(log_probs), np.where(actions, 0.75, 0.25), rtol=1e-5)
    assert model.update(rollout).metrics["train/entropy_loss"] == pytest.approx(-0.562335, abs=1e-5)
    assert model.policy.actor[0].bias[1] == 50


@pytest.mark.parametrize(
    ("mask", "flat"),
    [
        ({"move": [0, 1, 0], "rest": (([1, 0], [0, 1]), [0, 1])}, [0, 1, 0, 1, 0, 0, 1, 0, 1]),
        ({"force": None, "rest": (np.array([1, 0, 0, 1]), None)}, [1, 1, 1, 1, 0, 0, 1, 1, 1]),
        ([1, 0, 0, 1, 1, 0, 1, 1, 0], [1, 0, 0, 1, 1, 0, 1, 1, 0]),
        ((1, 0, 0, 1, 1, 0, 1, 1, 0), [1, 0, 0, 1, 1, 0, 1, 1, 0]),
    ],
)
def test_a_mask_is_flat_or_nested_like_the_action(mask, flat):
    model = PPO("MlpPolicy", Masked(mask, action_space=COMPOSITE))
    with Sampler(Masked(mask, action_space=COMPOSITE)) as sampler:
        assert sampler.collect(model.policy, Steps(1))[0]["mask"].tolist() == [flat]


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (None, [1], r"has shape \(1,\), but \(3,\)"),
        (None, True, r"has shape \(\), but \(3,\)"),
        (None, [[1, 1, 1]], r"has shape \(1, 3\)"),
        (None, [0, -np.inf, 0], "holds -inf, but a mask holds only 0 and 1"),
        (None, [0, 0, 0], "leaves no legal action.*fallback_action"),
        (spaces.MultiDiscrete([2, 2]), [1, 1, 0, 0], "leaves no legal action"),
        (COMPOSITE, {"moves": [1, 1, 1]}, "not nested like the action"),
        (COMPOSITE, {"force": [1, 1]}, r"\['force'\] is given, but that part of the action is a Box"),
        (BOX, [1, 1], "has no discrete part"),
    ],
)
def test_bad_masks(space, mask, message):
    with pytest.raises(EnvError, match=f"Environment 0, .*step 0: .*{message}"):
        Sampler(Masked(mask, action_space=space))


def test_a_bad_mask_later_on_names_its_step_and_key():
    with Sampler(Masked([1, 1, 1], [1, 1, 1], [1, 1])) as sampler:  # noqa: SIM117
        with pytest.raises(EnvError, match=r"Environment 0, at step 1: info\['action_mask'\] has shape \(2,\)"):
            sampler.collect(zeros, Steps(5))


@pytest.mark.parametrize("terminates", [False, True])
def test_a_final_state_needs_no_legal_action(terminates):
    env = Masked([1, 0, 0], [1, 1, 0], [0, 0, 0], length=2, terminates=terminates)
    with Sampler(env) as sampler:
        trajectory = sampler.collect(zeros, Episodes(2))[0]
    assert trajectory["mask"].tolist() == 2 * [[1, 0, 0], [1, 1, 0]]
    assert trajectory["next_mask"].tolist() == 2 * [[1, 1, 0], [0, 0, 0]]
    assert math.isfinite(PPO("MlpPolicy", env, n_steps=8).learn(8).logger.name_to_value["train/loss"])


def test_a_fallback_action_is_taken_where_none_is_legal():
    model = PPO("MlpPolicy", Masked([0, 0, 0], [1, 0, 0]), fallback_action=2, n_steps=8).learn(8)
    with Sampler(Masked([0, 0, 0], [1, 0, 0]), fallback_action=2) as sampler:
        assert sampler.collect(model.policy, Steps(4))[0]["action"].tolist() == [2, 0, 0, 2]
    assert rollick.evaluate(model, Masked([0, 0, 0]), 1).mean == 3
    assert model.predict([0], action_masks=[0, 0, 0])[0] == 2
    with pytest.raises(ConfigError, match="fallback_action=3 is no action"):
        Sampler(Masked([1, 1, 1]), fallback_action=3)


def test_the_mask_in_an_observation_is_no_input_of_the_network():
    assert PPO("MlpPolicy", Strict(BOX, spaces.Discrete(9), "obs")).policy.actor[0].in_features == 2
