"""Nested observations and masks get the same bytes and the same errors from the kernels as from the recorder."""

import collections
import copy
import gc
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rollick import EnvError, Sampler, Steps
from rollick.envs import single
from rollick.envs.recorder import Recorder
from rollick.kernels.intake import UNUSUAL, WRITTEN
from rollick.sampling.actors import RandomActor

LEAVES = [
    spaces.Box(0, 9, (3,)),
    spaces.Box(0, 9, (2, 2), np.float64),
    spaces.Box(0, 9, (), np.float32),
    spaces.Box(0, 9, (1,), np.float16),
    spaces.Box(0, 9, (2,), np.uint8),
    spaces.Box(0, 1, (2,), bool),
    spaces.Discrete(4),
    spaces.Discrete(3, start=-1),
    spaces.Discrete(3, start=2**53),
    spaces.MultiDiscrete([2, 200]),
    spaces.MultiDiscrete([2, 100], np.int8),
    spaces.MultiDiscrete([[2, 3]], np.uint16),
    spaces.MultiBinary(3),
]
SPACES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["a", "bb", "é", 7]), inner, min_size=1, max_size=3).map(spaces.Dict)
    ),
    max_leaves=5,
)
ACTIONS = spaces.MultiDiscrete([2, 3])


def converted(dtype):
    return lambda x: x.astype(dtype)[()]  # an array without axes becomes a NumPy scalar


def with_first(value, dtype):
    def spoil(x):
        x = x.astype(dtype)
        x.flat[0] = value
        return x[()]

    return spoil


LEAF_FORMS = [
    *map(converted, "?bBhHiIlLqQefd"),
    *6 * [lambda x: x.tolist(), lambda x: x[()]],
    lambda x: list(x) if x.ndim else x,
    lambda x: np.repeat(x, 2, axis=-1)[..., ::2] if x.ndim else x,
    lambda x: x.astype(x.dtype.newbyteorder()),
    np.ma.array,
]
LEAF_FAULTS = [
    *(with_first(value, np.int64) for value in (-1, 2, 255, 256, 2**53 + 1, -(2**63))),
    *(with_first(value, np.float32) for value in (0.5, np.nan, np.inf)),
    with_first(np.nan, np.float16),
    with_first(2**64 - 1, np.uint64),
    with_first(-1, np.int8),
    lambda x: (2 * x.astype(np.uint8)[..., None]).view(bool)[..., 0],
    np.zeros_like,
    lambda x: x[None],
    lambda x: x.ravel()[1:],
    lambda x: x.ravel().tolist()[1:],
    lambda x: [*x.ravel().tolist()[1:], None],
    lambda x: 2**70,
    lambda x: None,
    lambda x: "1",
    lambda x: {},
]
DICT_FORMS = [
    collections.OrderedDict,
    collections.UserDict,
    lambda parts: dict(reversed(parts.items())),
    lambda parts: parts | {None: 0},
    lambda parts: {"".join(key) if isinstance(key, str) else key: part for key, part in parts.items()},
]
DICT_FAULTS = [lambda parts: dict(list(parts.items())[1:]), lambda parts: tuple(parts.values())]
TUPLE_FAULTS = [lambda parts: parts[:-1], lambda parts: None]


class Varied(gymnasium.Env):
    """Gives each part of its observations and masks in a random form, which is faulty with a given chance."""

    action_space = ACTIONS

    def __init__(self, space, masks, fault_chance, seed):
        self.observation_space = self.inner = copy.deepcopy(space)
        self.inner.seed(seed)
        self.masks, self.fault_chance, self.rng = masks, fault_chance, np.random.default_rng(seed)
        self.mask_calls = 0
        if masks == "obs":
            self.observation_space = spaces.Dict(observation=self.inner, action_mask=spaces.MultiBinary(5))
        if masks in ("method", "both"):
            self.action_masks = self.ask

    def vary(self, value):
        if isinstance(value, dict):
            value, forms, faults = {key: self.vary(part) for key, part in value.items()}, DICT_FORMS, DICT_FAULTS
        elif isinstance(value, tuple):
            value, forms, faults = tuple(map(self.vary, value)), [list], TUPLE_FAULTS
        else:
            value, forms, faults = np.asarray(value), LEAF_FORMS, LEAF_FAULTS
        chance = self.rng.random()
        if chance > 0.4:
            return value
        options = faults if chance < self.fault_chance else forms
        return options[self.rng.integers(len(options))](value)

    def draw_mask(self):
        return np.int8(np.arange(5) != self.rng.integers(6))

    def ask(self):
        self.mask_calls += 1
        return self.vary(self.draw_mask())

    def show(self):
        obs = self.inner.sample()
        if self.masks == "obs":
            obs = {"observation": obs, "action_mask": self.draw_mask()}
        in_info = self.masks == "info" or (self.masks == "both" and self.rng.random() < 0.5)
        if self.rng.random() < self.fault_chance / 4:
            in_info = not in_info
        return self.vary(obs), {"action_mask": self.vary(self.draw_mask())} if in_info else {}

    def reset(self, *, seed=None, options=None):
        fault_chance = self.fault_chance
        if seed is not None:  # the first reset must pass, or no kernel is reached
            self.fault_chance = 0
        result = self.show()
        self.fault_chance = fault_chance
        return result

    def step(self, action):
        obs, info = self.show()
        terminated, truncated = self.rng.random(2) < 0.1
        return obs, 1.0, terminated, truncated, info


def without_kernels(attach_intake):
    """An `attach_intake` whose kernels leave every result to the recorder."""

    def attach(*arguments):
        take_step, _ = attach_intake(*arguments)
        return lambda i, result: take_step(i, result) if result is WRITTEN else UNUSUAL, lambda i, result: UNUSUAL

    return attach


def play(env, fallback):
    """The bytes of each step's records, up to the message of any error, and how often the mask was asked for."""
    found = []
    try:
        with Sampler(env, seed=0, backend="inline", fallback_action=fallback) as sampler:
            for _ in range(3):
                table = sampler.collect(RandomActor(), Steps(8)).tables[0]
                found.append(table.records[0, : table.cursors[0] + 1].tobytes())
                found.append(table.finals[0, : table.n_finals].tobytes())
    except EnvError as error:
        found.append(str(error).splitlines()[0])
    return found, env.mask_calls


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=250)
@given(
    SPACES,
    st.sampled_from([None, "obs", "info", "method", "both"]),
    st.sampled_from([0, 0.03, 0.1]),
    st.booleans(),
    st.integers(0, 2**30),
)
def test_kernels_and_recorder_write_the_same_bytes_and_raise_the_same_errors(space, masks, faults, mends, seed):
    fallback = np.array([1, 2]) if mends and masks else None
    by_kernels = play(Varied(space, masks, faults, seed), fallback)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(single, "attach_intake", without_kernels(single.attach_intake))
        assert play(Varied(space, masks, faults, seed), fallback) == by_kernels


class Fixed(gymnasium.Env):
    """Returns the same objects at every step."""

    action_space = ACTIONS

    def __init__(self, space, obs, info=None, mask=None):
        self.observation_space = space
        self.result = (obs, 1.0, False, False, info or {})
        if mask is not None:
            self.action_masks = lambda: mask

    def reset(self, *, seed=None, options=None):
        return self.result[0], self.result[4]

    def step(self, action):
        return self.result


MASK = [0, 1, 1, 0, 1]
BOX = spaces.Box(0, 9, (2,))
USUAL = {
    "int": lambda: Fixed(spaces.Discrete(9), 7),
    "NumPy int": lambda: Fixed(spaces.Discrete(9), np.int32(7)),
    "nested": lambda: Fixed(
        spaces.Dict(a=BOX, b=spaces.Tuple([spaces.Discrete(2), spaces.Dict(c=spaces.MultiBinary(2))])),
        {"b": (True, collections.OrderedDict(c=np.array([1, 0]))), "a": np.ones(2, np.float32)},
    ),
    "mask in obs": lambda: Fixed(
        spaces.Dict(a=spaces.Discrete(9), action_mask=spaces.Box(0, 1, (5,))), {"a": 7, "action_mask": np.float32(MASK)}
    ),
    "mask in info": lambda: Fixed(BOX, np.ones(2, np.float32), info={"action_mask": np.int8(MASK)}),
    "mask by method": lambda: Fixed(BOX, np.ones(2, np.float32), mask=np.array(MASK, bool)),
    "mask as a list": lambda: Fixed(BOX, np.ones(2, np.float32), mask=[bool(entry) for entry in MASK]),
}


@pytest.mark.parametrize("case", USUAL)
def test_usual_results_need_no_recorder_and_keep_their_reference_counts(case, monkeypatch):
    env = USUAL[case]()
    obs = env.result[0]
    watched = [env.result, *(part for part in gc.get_referents(obs) if not isinstance(part, int | str))]
    with Sampler(env, seed=0) as sampler:
        monkeypatch.delattr(Recorder, "observe")
        monkeypatch.delattr(Recorder, "write_mask")
        before = list(map(sys.getrefcount, watched))
        (found,) = sampler.collect(RandomActor(), Steps(50))
    assert list(map(sys.getrefcount, watched)) == before
    if "mask" in case:
        assert found["mask"].tolist() == 50 * [MASK]
    elif case == "nested":
        assert found["obs"]["b"][0].tolist() == 50 * [1]
        assert found["obs"]["b"][1]["c"].tolist() == 50 * [[1, 0]]
    else:
        assert found["obs"].tolist() == 50 * [7]


def test_the_observation_is_copied_before_the_mask_is_asked_for():
    env = USUAL["mask by method"]()
    obs = env.result[0]
    env.step = lambda action: obs.fill(1) or env.result
    env.action_masks = lambda: obs.fill(5) or MASK
    with Sampler(env, seed=0) as sampler:
        assert (sampler.collect(RandomActor(), Steps(3))[0]["next_obs"] == 1).all()


def test_no_key_of_an_observation_runs_python_inside_a_kernel():
    """The kernels hold no references, so such code could free what they are reading."""
    callers = set()

    class Key(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            callers.add(sys._getframe(1).f_code.co_name)
            return str.__eq__(self, other)

    with Sampler(Fixed(spaces.Dict(a=BOX), {Key("a"): np.ones(2, np.float32)}), seed=0) as sampler:
        callers.clear()
        assert sampler.collect(RandomActor(), Steps(3))[0]["next_obs"]["a"].sum() == 6
    assert callers == {"observe"}
