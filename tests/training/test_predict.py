import warnings

import numpy as np
import optree
import pytest
from gymnasium import spaces
from toys import Counter
from worlds import HYBRID, NESTED, Strict

from rollick import PPO, ConfigError, Sampler, Steps, View

VIEWS = {"action_before": View("action", [-2, -1]), "reward_before": View("reward", -1)}


@pytest.mark.parametrize(
    ("policy", "settings"),
    [
        ("MlpPolicy", {"views": VIEWS, "frame_stack": 3}),
        ("MlpPolicy", {"views": VIEWS, "frame_stack": 3, "engine": "torch"}),
        ("MlpPolicy", {"views": {"clock": View("t")}}),
        ("MlpLstmPolicy", {"views": VIEWS, "policy_kwargs": {"lstm_hidden_size": 5}}),
        ("MlpLstmPolicy", {"engine": "torch", "policy_kwargs": {"lstm_hidden_size": 5, "squash_output": True}}),
        ("MlpGruPolicy", {"policy_kwargs": {"lstm_hidden_size": 5, "n_lstm_layers": 2, "squash_output": True}}),
    ],
)
def test_predict_takes_the_actions_that_the_sampler_takes(policy, settings):
    def make():
        return Strict(NESTED, HYBRID, "info")

    model = PPO(policy, make, n_steps=32, n_epochs=1, normalize=True, learning_rate=0.01, seed=0, **settings).learn(32)
    with Sampler(make, 3, backend="inline", seed=1) as sampler:
        rollout = sampler.collect(model.as_actor(deterministic=True), Steps(30))
    names = ("obs", "action", "mask", "reward", "t")
    columns = optree.tree_map(lambda *streams: np.stack(streams, 1), *({n: t[n] for n in names} for t in rollout))
    for streams in (slice(None), 1):
        state = None
        reward = None
        for step in range(30):
            row = optree.tree_map(lambda column, at=(step, streams): column[at], columns)
            action, state = model.predict(
                row["obs"],
                state,
                episode_start=row["t"] == 0,
                deterministic=True,
                action_masks=row["mask"],
                reward=reward,
            )
            reward = row["reward"]
            np.testing.assert_array_equal(action["kind"], row["action"]["kind"], strict=True)
            np.testing.assert_allclose(action["amount"], row["action"]["amount"].clip(-1, 2), atol=1e-5, strict=True)


def test_the_state_is_a_value_of_constant_size():
    model = PPO("MlpPolicy", "Pendulum-v1", frame_stack=3, seed=0)
    observations = np.random.default_rng(0).normal(size=(200, 3))
    states = [model.predict(observations[0], episode_start=True)[1]]
    for obs in observations:
        states.append(model.predict(obs, states[-1])[1])
    assert {state.nbytes for state in states} == {states[0].nbytes}
    first, other, again = (model.predict(observations[0], states[i], deterministic=True)[0] for i in (5, 9, 5))
    assert first == again != other


def test_samples_differ_from_call_to_call_and_follow_the_seed():
    draws = []
    for _ in range(2):
        model = PPO("MlpPolicy", "Pendulum-v1", seed=0, policy_kwargs={"log_std_init": -1.0})
        draws.append(np.concatenate([model.predict(np.zeros((50, 3)))[0] for _ in range(40)]))
    np.testing.assert_array_equal(*draws)
    assert len(np.unique(draws[0])) > 1990
    assert draws[0].std() == pytest.approx(np.exp(-1), rel=0.05)


def test_shapes():
    model = PPO("MlpPolicy", "FrozenLake-v1")
    assert [np.shape(model.predict(obs)[0]) for obs in (3, [3], [3, 4], np.zeros(0, int))] == [(), (1,), (2,), (0,)]
    assert model.predict(3)[1] is None
    assert {int(model.predict(3, action_masks=[0, 0, 1, 0])[0]) for _ in range(20)} == {2}


def test_an_observations_own_mask_is_obeyed():
    model = PPO("MlpPolicy", Strict(spaces.Box(0, 1, (2,)), spaces.Discrete(3), "obs"))
    obs = {"observation": np.zeros((3, 2)), "action_mask": np.eye(3, dtype=np.int8)}
    assert model.predict(obs)[0].tolist() == [0, 1, 2]
    assert model.predict({"observation": obs["observation"]}, action_masks=np.eye(3)[::-1])[0].tolist() == [2, 1, 0]


def test_each_omission_is_warned_of_once_at_the_callers_line():
    model = PPO("MlpPolicy", Strict(spaces.Box(0, 1, (2,)), spaces.Discrete(3), "info"), views=VIEWS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, state = model.predict([0, 0], episode_start=True, action_masks=[1, 1, 1])
        assert not caught
        for _ in range(2):
            model.predict([0, 0])
            model.predict([0, 0], state)
    assert [str(w.message).split(" that ")[0].split("the ")[1] for w in caught] == [
        "action mask",
        "state",
        "last reward",
    ]
    assert {w.filename for w in caught} == {__file__}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observation": [0, 0]}, r"obs has shape \(2,\), but \(1,\)"),
        ({"observation": 0}, r"obs has shape \(\)"),
        ({"observation": [np.nan]}, "obs holds nan"),
        ({"observation": ([0], {})}, "pair that reset"),
        ({"action_masks": [1]}, r"action_masks has shape \(1,\)"),
        ({"action_masks": [0, 0]}, "no legal action"),
        ({"state": np.zeros(3)}, "state is not what this model's last call returned"),
        ({"episode_start": [True, True]}, "episode_start is"),
    ],
)
def test_bad_input(arguments, message):
    model = PPO("MlpPolicy", Counter, frame_stack=2)
    with pytest.raises(ConfigError, match=message):
        model.predict(**{"observation": [0], "episode_start": True} | arguments)
    assert model.predict([0], episode_start=True)[0] in (0, 1)
