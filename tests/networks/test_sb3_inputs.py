"""What a features extractor is given, held to what SB3 gives it."""

import functools
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from toys import assert_same_weights
from worlds import Strict

import rollick
from rollick import A2C, DQN, CheckpointError, ConfigError

TWO = spaces.Discrete(2)
BOARD = spaces.Box(0, 1, (4, 5, 2))


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


class Weighing(BaseFeaturesExtractor):
    """Gives each element of its input a weight of its own, so any other order or scale shows in the features."""

    def __init__(self, space):
        super().__init__(space, 3)
        self.linear = nn.Linear(spaces.flatdim(space), 3)

    def forward(self, obs):
        parts = obs.values() if isinstance(obs, dict) else [obs]
        return self.linear(torch.cat([part.flatten(1) for part in parts], dim=1))


OWN = {"features_extractor_class": Weighing, "net_arch": []}


def seen_by(extractor, act):
    """The space that an extractor was made from, and its input during `act`."""
    seen = []
    with extractor.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        act()
    return extractor._observation_space, seen[-1]


@pytest.mark.filterwarnings("ignore:Treating image space")
@pytest.mark.parametrize("normalize_images", [True, False])
@pytest.mark.parametrize(
    ("policy", "space", "masks"),
    [
        ("CnnPolicy", BOARD, None),
        ("CnnPolicy", spaces.Box(0, 1, (4, 5, 2), bool), None),
        ("CnnPolicy", spaces.Box(0, 3, (4, 5, 2), np.uint8), None),
        ("CnnPolicy", spaces.Box(-1, 1, (5,)), None),
        ("CnnPolicy", pixels(4, 5), None),
        ("CnnPolicy", pixels(4, 5, 3), None),
        ("CnnPolicy", pixels(4, 4, 6), None),
        ("CnnPolicy", pixels(6, 4, 4), None),
        ("MlpPolicy", pixels(4, 5, 3), None),
        ("MlpPolicy", spaces.MultiBinary((2, 3)), None),
        ("MultiInputPolicy", BOARD, "obs"),
        ("MultiInputPolicy", spaces.Dict(observation=BOARD), None),
        ("MultiInputPolicy", spaces.Dict(eye=pixels(4, 5, 1), dials=spaces.MultiDiscrete([2, 3]), map=BOARD), None),
    ],
)
def test_an_extractor_of_sb3s_gets_the_space_and_the_tensors_that_sb3_gives_it(policy, space, masks, normalize_images):
    env = Strict(space, TWO, masks)
    options = OWN | {"normalize_images": normalize_images}
    theirs = sb3.A2C(policy, env, policy_kwargs=dict(options))
    ours = A2C(policy, env, policy_kwargs=options, engine="torch")
    obs, _ = env.reset(seed=0)
    their_space, expected = seen_by(theirs.policy.features_extractor, lambda: theirs.predict(obs))
    our_space, found = seen_by(ours.policy.encoder.extractor, lambda: ours.predict(obs))
    assert our_space == their_space
    torch.testing.assert_close(found, expected)
    if isinstance(found, dict):
        assert list(our_space) == list(found) == list(their_space)


@pytest.mark.parametrize(("shape", "axis"), [((4, 4, 2), 2), ((2, 4, 5), 0)])
def test_stacked_frames_are_joined_along_the_declared_channels(shape, axis):
    env = Strict(spaces.Box(0, 1, shape), TWO, end_chance=0)
    model = A2C("CnnPolicy", env, frame_stack=2, policy_kwargs=OWN, engine="torch")
    first, _ = env.reset(seed=0)
    second, *_ = env.step(0)
    _, state = model.predict(first, episode_start=True)
    space, found = seen_by(model.policy.encoder.extractor, lambda: model.predict(second, state))
    np.testing.assert_array_equal(found[0], np.concatenate([first, second], axis))
    assert space.shape == found.shape[1:]
    assert ("extractor_inputs" in model.policy_kwargs) == (axis == 2)


def test_a_masked_board_trains_on_the_fused_engine_and_loads_with_its_inputs():
    env = Strict(BOARD, TWO, "obs")
    model = DQN("CnnPolicy", env, policy_kwargs=OWN, buffer_size=50, learning_starts=4, engine="fused", seed=0)
    model.learn(12).save("agent")
    loaded = rollick.load("agent", policy_kwargs={"features_extractor_class": Weighing})
    assert loaded.policy.inputs.space == env.observation_space
    assert_same_weights(loaded, model)


def test_a_file_without_the_choice_has_rollicks_inputs():
    def make(**options):
        return A2C("CnnPolicy", Strict(BOARD, TWO), policy_kwargs=OWN | options, engine="torch", seed=0)

    before = make(extractor_inputs="rollick").learn(5, checkpoint_dir="run")
    assert before.policy_kwargs == OWN  # which is all that a file from before this setting holds
    before.save("agent")
    loaded = A2C.load("agent", Strict(BOARD, TWO), policy_kwargs={"features_extractor_class": Weighing})
    assert loaded.policy.inputs.space.shape == (2, 4, 5)
    with pytest.raises(CheckpointError, match="'extractor_inputs': 'rollick'"):
        make().set_parameters("agent")
    with pytest.raises(CheckpointError, match="add 'extractor_inputs': 'rollick'"):
        make().learn(5).learn(10, checkpoint_dir="run")  # it has been trained with SB3's inputs
    assert make().learn(10, checkpoint_dir="run").policy.inputs.space.shape == (2, 4, 5)
    assert make(extractor_inputs="rollick").learn(10, checkpoint_dir="run").num_updates == 2
    assert list(Path("run").iterdir())


def test_the_choice_is_stored_only_where_it_makes_a_difference():
    for space in (spaces.Box(-1, 1, (3,)), pixels(4, 5, 3)):
        assert A2C("CnnPolicy", Strict(space, TWO), policy_kwargs=OWN).policy_kwargs == OWN
    partial = {"features_extractor_class": functools.partial(Weighing)}
    assert A2C("CnnPolicy", Strict(BOARD, TWO), policy_kwargs=partial).policy_kwargs["extractor_inputs"] == "sb3"
    with pytest.raises(ConfigError, match="only with a features_extractor_class"):
        A2C("CnnPolicy", policy_kwargs={"extractor_inputs": "sb3"})


def test_an_agent_of_sb3s_whose_extractor_reads_the_mask_can_be_imported():
    env = Strict(BOARD, spaces.Discrete(5), "obs", legal_share=1)
    theirs = sb3.A2C("MultiInputPolicy", env, policy_kwargs=OWN | {"ortho_init": False})
    theirs.save("theirs")
    ours = A2C.from_sb3("theirs", env, policy_kwargs={"features_extractor_class": Weighing}, engine="torch")
    for seed in range(20):
        obs, _ = env.reset(seed=seed)
        assert ours.predict(obs, deterministic=True)[0] == theirs.predict(obs, deterministic=True)[0]


@pytest.mark.parametrize("shape", [(3, 3, 2), (3, 3)])
def test_an_image_of_truth_values_trains_as_one_of_zeros_and_ones(shape):
    class Flags(Strict):
        def show(self):
            _, info = super().show()
            return (self.np_random.random(shape) < 0.5).astype(self.observation_space.dtype), info

    options = {"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 4}}, "engine": "fused", "seed": 0}
    models = [A2C("CnnPolicy", Flags(spaces.Box(0, 1, shape, dtype), TWO), **options) for dtype in (bool, np.float32)]
    assert_same_weights(*(model.learn(10) for model in models))


def test_a_run_whose_extractor_had_rollicks_inputs_goes_on_with_those():
    class Board(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.layer = torch.nn.Linear(24, 4)

        def forward(self, boards):
            return self.layer(boards.flatten(1))

    def boards():
        space = gymnasium.spaces.Box(-9, 9, (3, 4, 2))
        spread = lambda obs: np.resize(obs, space.shape) + np.float32(np.arange(24).reshape(space.shape) / 9)  # noqa: E731
        return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), spread, space)

    def weights(steps, folder, **inputs):
        policy_kwargs = {"features_extractor_class": Board, **inputs}
        model = rollick.PPO("CnnPolicy", boards, n_steps=8, n_epochs=1, seed=0, policy_kwargs=policy_kwargs)
        return model.learn(steps, checkpoint_dir=folder).policy.copy_of_weights()

    weights(8, "cut", extractor_inputs="rollick")  # such a checkpoint is like one of the first release
    np.testing.assert_equal(weights(16, "cut"), weights(16, "whole", extractor_inputs="rollick"))
