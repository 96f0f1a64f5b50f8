"""Generalised advantage estimates."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollick import ConfigError, gae


def test_a_truncated_step_bootstraps_unless_it_is_terminated_too():
    assert gae([1], [0], [20], [False], [True], gamma=0.9) == pytest.approx([19])
    assert gae([1], [0], [20], [True], [True], gamma=0.9) == pytest.approx([1])


def test_a_trace_stops_at_a_truncation():
    advantage = gae([1, 1, 100], [0, 0, 0], [0, 0, 0], [0, 0, 1], [0, 1, 0], gamma=0.9, gae_lambda=1)
    assert advantage == pytest.approx([1.9, 1, 100])


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ({}, [1.375, 1.5]),
        ({"t": [0, 1, 0, 1]}, [1.25, 1.0]),
        ({"terminated": [0, 1, 0, 0]}, [0.5, -2.0]),
        ({"terminated": [0, 1, 0, 0], "next_value": [4, np.nan, 8, 16]}, [0.5, -2.0]),
        ({"truncated": [0, 1, 0, 0], "next_value": [4, 10, 8, 16]}, [1.75, 3.0]),
    ],
)
def test_two_pieces_of_one_stream(ending, expected):
    joined = {"next_value": [4, 6, 8, 16], "terminated": [0] * 4, "truncated": [0] * 4} | ending
    assert gae([1, 2, 3, 4], [2, 4, 6, 8], **joined, gamma=0.5, gae_lambda=0.5).tolist() == [*expected, 2, 4]


def mixture_of_n_step_returns(reward, next_value, terminated, truncated, gamma, decay):
    """The forward view of the first row's lambda-return (Sutton and Barto, equation 12.3)."""
    last = next(i for i in range(len(reward)) if terminated[i] or truncated[i] or i == len(reward) - 1)
    total = 0.0
    for n in range(last + 1):
        n_step = reward[: n + 1] @ gamma ** np.arange(n + 1) + gamma ** (n + 1) * next_value[n] * (not terminated[n])
        total += decay**n * (1 if n == last else 1 - decay) * n_step
    return total


@given(st.integers(0, 99), st.integers(1, 12), st.integers(1, 3), st.floats(0, 1), st.floats(0, 1))
def test_advantages_are_lambda_returns_less_values(seed, steps, streams, gamma, decay):
    rng = np.random.default_rng(seed)
    reward, value, final = rng.normal(size=(3, steps, streams))
    terminated, truncated = rng.random((2, steps, streams)) < 0.2
    after = np.where(terminated | truncated, final, np.concatenate([value[1:], final[-1:]]))
    advantage = gae(reward, value, after, terminated, truncated, gamma, decay)
    for t, i in np.ndindex(steps, streams):
        target = mixture_of_n_step_returns(*(x[t:, i] for x in (reward, after, terminated, truncated)), gamma, decay)
        assert advantage[t, i] == pytest.approx(target - value[t, i], abs=1e-9)


def test_types_are_kept_and_arguments_left_alone():
    ones, flags = np.ones((4, 2), np.float32), np.zeros((4, 2), bool)
    ones.flags.writeable = flags.flags.writeable = False
    assert gae(ones, ones, ones, flags, flags, t=np.zeros((4, 2))).dtype == np.float32
    assert gae(ones.T, ones.T, np.ones((2, 4)), flags.T, flags.T).dtype == np.float64
    assert gae([], [], [], [], []).shape == (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": [[0], [0]]}, "arrays of one shape"),
        ({"terminated": [0, 0.5]}, "only 0 and 1"),
        ({"reward": [0, np.nan]}, "row 1 is NaN"),
        ({"reward": ["a", "b"]}, "not an array of numbers"),
        ({"gamma": 1.1}, "gamma=1.1"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ConfigError, match=message):
        gae(**dict.fromkeys(("reward", "value", "next_value", "terminated", "truncated"), (0, 0)) | change)
