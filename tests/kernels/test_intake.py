"""Whichever way a result takes into the records, the kernel's or the recorder's, it arrives the same."""

import collections
import pickle
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rollick import EnvError, Sampler, Steps
from rollick.envs.recorder import Recorder

FORMS = {
    "as it is": lambda obs: obs,
    "by columns": np.asfortranarray,
    "with gaps": lambda obs: np.repeat(obs, 2, axis=1)[:, ::2],
    "backwards": lambda obs: obs[::-1].copy()[::-1],
    "swapped bytes": lambda obs: obs.astype(obs.dtype.newbyteorder()),
    "an unpickled type": lambda obs: obs.view(pickle.loads(pickle.dumps(obs.dtype))),
    "another type": lambda obs: obs.astype(np.int32 if obs.dtype.itemsize == 4 else np.float32),
    "a subclass": np.ma.array,
    "lists": lambda obs: obs.tolist(),
}
REWARDS = [0, -3, 2**53 + 2, 2**70, True, 0.1, np.float32(0.1), np.float64(0.1), np.int8(-5), np.array([1.5])]
NO = [False, np.False_, 0]
YES = [True, np.True_, 1]
STEPS = st.tuples(
    st.sampled_from(list(FORMS)),
    st.sampled_from(REWARDS),
    *[st.sampled_from(NO * 3 + YES)] * 2,
    st.sampled_from([dict, collections.OrderedDict]),
    st.sampled_from([tuple, list]),
)


class Scripted(gymnasium.Env):
    """Returns each step in the form that its script names, and keeps the observations in `shown`."""

    action_space = spaces.Discrete(2)

    def __init__(self, dtype, script):
        self.observation_space = spaces.Box(0, 120, (2, 3), dtype)
        self.script = iter(script)
        self.shown = []

    def show(self, form):
        self.shown.append((np.arange(6).reshape(2, 3) + len(self.shown)).astype(self.observation_space.dtype))
        return FORMS[form](self.shown[-1].copy())

    def reset(self, *, seed=None, options=None):
        return self.show(list(FORMS)[len(self.shown) % len(FORMS)]), {}

    def step(self, action):
        form, reward, terminated, truncated, info, kind = next(self.script)
        return kind([self.show(form), reward, terminated, truncated, info()])


@given(st.sampled_from([np.float32, np.float64, np.uint8, np.int64]), st.lists(STEPS, min_size=5, max_size=30))
def test_results_in_every_form_are_stored_as_their_values(dtype, script):
    env = Scripted(dtype, script)
    with Sampler(env, seed=0) as sampler:
        (found,) = sampler.collect("random", Steps(len(script)))
    ends = np.array([bool(step[2] or step[3]) for step in script])
    seen = np.arange(len(script)) + np.cumsum(ends) - ends
    np.testing.assert_array_equal(found["obs"], np.array(env.shown)[seen])
    np.testing.assert_array_equal(found["next_obs"], np.array(env.shown)[seen + 1])
    assert found["reward"].tolist() == [float(np.ravel(step[1])[0]) for step in script]
    assert found["terminated"].tolist() == [bool(step[2]) for step in script]
    assert found["truncated"].tolist() == [bool(step[3]) for step in script]


@pytest.mark.parametrize("shape", [(6,), (3, 2), (2, 3, 1), (2, 4), ()])
def test_an_observation_of_another_shape_is_refused(shape):
    env = Scripted(np.float32, [])
    env.step = lambda action: (np.zeros(shape, np.float32), 0.0, False, False, {})
    with Sampler(env) as sampler, pytest.raises(EnvError, match=r"at step 0: obs has shape .* but \(2, 3\)"):
        sampler.collect("random", Steps(1))


def test_usual_results_need_no_python_and_keep_their_reference_counts(monkeypatch):
    env = Scripted(np.float32, [])
    result = (np.ones((2, 3), np.float32), np.float32(1.5), False, False, {"a": 1})
    env.step = lambda action: result
    with Sampler(env) as sampler:
        monkeypatch.delattr(Recorder, "observe")
        before = [sys.getrefcount(part) for part in (result, result[0], result[1], result[4])]
        assert sampler.collect("random", Steps(100))[0]["reward"].sum() == 150
    assert [sys.getrefcount(part) for part in (result, result[0], result[1], result[4])] == before
