"""Observation and action spaces: how their values are stored, and which are refused."""

import gymnasium
import numpy as np
import optree
import pytest
from gymnasium import spaces
from hypothesis import given
from random_spaces import SPACES
from toys import zeros
from worlds import HYBRID, NESTED, Strict

from rollick import PPO, ConfigError, EnvError, Sampler, Steps
from rollick.sampling.actors import RandomActor
from rollick.spaces.spec import Spec

pytestmark = pytest.mark.filterwarnings("ignore:.*Casting input x")  # a Box without axes gets a NumPy scalar


class Logged(gymnasium.Wrapper):
    """Keeps the actions that it got and the observations that followed."""

    def __init__(self, env):
        super().__init__(env)
        self.log = {"action": [], "next_obs": []}

    def step(self, action):
        result = super().step(action)
        self.log["action"].append(action)
        self.log["next_obs"].append(result[0])
        return result


@given(SPACES, SPACES)
def test_columns_hold_exactly_what_went_in_and_out(observation_space, action_space):
    env = Logged(Strict(observation_space, action_space))
    with Sampler(env, seed=0) as sampler:
        trajectory = sampler.collect(RandomActor(), Steps(12))[0]
    for name, log in env.log.items():
        expected = optree.tree_map(lambda *rows: np.stack(rows), *log)
        optree.tree_map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), trajectory[name], expected)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "bool"])
def test_a_box_of_any_type(dtype):
    box = spaces.Box(0, 1 if dtype == "bool" else 5, (2,), dtype)
    for engine in ("auto", "torch"):
        env = Logged(Strict(box, box))
        with PPO("MlpPolicy", env, n_steps=16, n_epochs=1, normalize=True, engine=engine, seed=0) as model:
            assert model.learn(32).logger.name_to_value["train/approx_kl"] < 1e-8
        assert len(np.unique(env.log["action"])) > 1
        assert box.contains(model.predict(box.sample())[0])


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([[2, 3], [4, 2]]),
        spaces.Discrete(1),
        spaces.Box(0, np.inf, (2,), np.int64),
        spaces.Dict(a=spaces.Discrete(2), nothing=spaces.Dict(), none=spaces.Box(0, 1, (0,))),
        spaces.Dict({1: spaces.Discrete(2), 0: spaces.Box(0, 1, (1,))}),
        spaces.Dict({"a/b": spaces.Discrete(2), "$c.d": spaces.Box(0, 1, (1,))}),
    ],
    ids=str,
)
@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_odd_spaces_train_and_survive_a_file(space, engine):
    model = PPO("MlpPolicy", Strict(space, space), n_steps=16, n_epochs=1, frame_stack=2, engine=engine, seed=0)
    model.learn(16).save("agent")
    obs = Strict(space, space).reset(seed=0)[0]
    actions = [agent.predict(obs, episode_start=True, deterministic=True)[0] for agent in (model, PPO.load("agent"))]
    assert space.contains(actions[0])
    np.testing.assert_equal(*actions)


def test_actions_are_stored_unclipped_and_clipped_for_the_environment():
    env = Logged(Strict(NESTED, spaces.Box(-0.5, 0.5, (2,))))
    with Sampler(env, seed=0) as sampler:
        stored = sampler.collect(lambda batch: batch.normal(2), Steps(20))[0]["action"]
    assert abs(stored).max() > 1
    np.testing.assert_array_equal(env.log["action"], stored.clip(-0.5, 0.5))


def test_an_environment_that_edits_its_action_leaves_the_row_alone():
    class Scaling(gymnasium.ActionWrapper):
        def action(self, action):
            action[:] = 0
            return action

    for space in (spaces.Box(0, 2, (2,)), spaces.MultiDiscrete([2, 2])):
        with Sampler(Scaling(Strict(NESTED, space))) as sampler:
            assert sampler.collect(lambda batch: np.ones((1, 2)), Steps(3))[0]["action"].all()


def test_a_dict_action_may_have_a_part_named_action():
    space = spaces.Dict(action=spaces.Discrete(3), other=spaces.Discrete(3))
    plain = {"action": [1], "other": [2]}
    for answer in (plain, {"action": plain, "note": [5]}):
        with Sampler(Strict(NESTED, space)) as sampler:
            stored = sampler.collect(lambda batch, answer=answer: answer, Steps(1))[0]["action"]
        assert {key: value.tolist() for key, value in stored.items()} == plain


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"position": np.zeros(1)}, r"obs\['position'\] has shape \(1,\), but \(2,\)"),
        ({"parts": (2, {"bits": [0, 1]})}, r"obs\['parts'\]\[0\] holds 2, which is outside Discrete\(3, start=-1\)"),
        ({"parts": (0, {})}, r"obs\['parts'\]\[1\]\['bits'\] is missing"),
        ({"dials": [1.5, 4]}, r"obs\['dials'\] holds 1.5"),
        ({"dials": [1, 7]}, r"obs\['dials'\] holds 7"),
    ],
)
def test_a_bad_part_of_an_observation_is_named(change, message):
    class Spoilt(Strict):
        def step(self, action):
            obs, *rest = super().step(action)
            return obs | change, *rest

    with Sampler(Spoilt(NESTED, spaces.Discrete(2))) as sampler:  # noqa: SIM117
        with pytest.raises(EnvError, match=f"Environment 0, at step 0: {message}"):
            sampler.collect(zeros, Steps(1))


def test_the_order_of_a_dict_is_part_of_its_space():
    reordered = spaces.Dict(list(reversed(list(HYBRID.items()))))
    with pytest.raises(ConfigError, match="Environment 1 has the action space"):
        Sampler([Strict(NESTED, HYBRID), Strict(NESTED, reordered)])


def test_a_space_of_the_old_gym_is_named_as_such():
    old_box = type("Box", (), {"__module__": "gym.spaces.box"})()
    with pytest.raises(ConfigError, match="The space of obs is a Box of the old `gym` package"):
        Spec(old_box, spaces.Discrete(2))
    with pytest.raises(ConfigError, match=r"The space of action is a Box of the old `gym` .*from gymnasium import"):
        Spec(spaces.Discrete(2), old_box)
