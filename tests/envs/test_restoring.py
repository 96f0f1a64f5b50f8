"""Requests to an environment, and what a new one makes of its snapshot: it is the same, or it says what differs."""

import enum
import itertools
import pickle

import gymnasium
import numpy as np
import pytest
from faults import Candid, Drift, limited
from gymnasium import spaces, wrappers
from hypothesis import given, settings
from hypothesis import strategies as st
from tables import Together

from rollick import ConfigError, EnvError
from rollick.envs.driver import Doubt, DriverOptions
from rollick.envs.requests import EnvRequest
from rollick.envs.source import factories, make
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.actors import RandomActor
from rollick.sampling.worker import Assignment, Job, Worker


class Played:
    """One environment in a worker, with what a parent keeps of it."""

    def __init__(self, env, limit=1000):
        self.worker = Worker(Assignment(factories(env, 1), 0, 1, DriverOptions(0, {}, None, limit)))
        self.worker.set_actors(ActorSet([RandomActor()], [{}]))
        self.env = self.worker.envs[0]
        self.snapshot = None

    def ask(self, kind, name="", *args, **kwargs):
        return self.worker.driver.answer(0, EnvRequest(kind, name, args, kwargs))

    def play(self, steps):
        """The rewards of so many more steps, and the observations that they were paid for."""
        self.worker.attach([table.tail() for table in self.worker.tables])
        (news,) = self.worker.run(Job(steps, take_snapshots=True)).snapshots
        self.snapshot = pickle.loads(pickle.dumps(news)).after(self.snapshot)
        table = self.worker.tables[0]
        return table["reward"][:steps].tolist(), [leaf[:steps].tolist() for leaf in table.leaves("obs")]

    def take_over(self, other):
        other.play(0)
        self.worker.attach([table.tail() for table in other.worker.tables])
        return self.worker.run(Job(0, restore={0: other.snapshot})).problems


class Course(gymnasium.Env):
    """Episodes of four steps, each of which adds `level` to the place, and pays that. Options give the first place."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)
    level = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        options = options or {}
        self.level += options.get("bonus", 0)
        self.t, self.place = 0, options.get("place", 0)
        return np.float32([self.np_random.random()]), {}

    def step(self, action):
        self.t += 1
        self.place += self.level
        return np.float32([self.place]), self.place, self.t == 4, False, {}

    def raise_level(self, by=1):
        self.level += by
        return self.level

    def set_level(self, level):
        self.level = level


class CandidCourse(Course):
    def get_state(self):
        return self.t, self.place

    def set_state(self, state):
        self.t, self.place = state


class Contest(Together):
    level = 0
    raise_level = Course.raise_level

    def __init__(self):
        super().__init__({"A": (0, 4, "terminated")})

    def reset(self, seed=None, options=None):
        self.level += (options or {}).get("bonus", 0)
        return super().reset(seed)

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, {"A": self.level}, *rest


def test_each_kind_of_request():
    played = Played(lambda: wrappers.TimeLimit(Course(), 9))
    assert played.ask("set_attr", "level", 2) is None
    assert played.ask("env_method", "raise_level", by=3) == played.ask("get_attr", "level") == 5
    assert (played.ask("has_attr", "level"), played.ask("has_attr", "depth")) == (True, False)
    assert [played.ask("is_wrapped", "", kind) for kind in (wrappers.TimeLimit, wrappers.ClipReward)] == [True, False]
    played.ask("set_options", "", {"place": 100})
    played.ask("seed", "", np.int64(3))
    rewards, (observations,) = played.play(9)
    assert rewards == [5, 10, 15, 20, 105, 110, 115, 120, 5]
    assert observations[4] == [np.float32(np.random.default_rng(3).random())] != observations[8]
    assert Played(lambda: make("CartPole-v1", render_mode="rgb_array")).ask("render").shape == (400, 600, 3)


def test_an_attribute_is_set_under_a_games_wrappers():
    played = Played("classic/tictactoe-v3")
    played.ask("set_attr", "screen_height", 7)
    assert played.env.unwrapped.screen_height == played.ask("get_attr", "screen_height") == 7


def test_a_request_that_fails_says_why():
    with pytest.raises(EnvError, match=r"(?s)in get_attr\('depth'\).*neither Course nor") as caught:
        Played(Course).ask("get_attr", "depth")
    assert isinstance(caught.value.__cause__, AttributeError)
    with pytest.raises(ConfigError, match="seed"):
        Played(Course).ask("seed", "", -1)


def test_a_reset_that_takes_no_options_is_given_none():
    class SeedOnly(Course):
        def reset(self, seed=None):
            return super().reset(seed=seed)

    played = Played(SeedOnly)
    played.ask("set_options", "", {})
    played.ask("seed", "", 1)
    assert played.play(9)[0] == [0] * 9


EVENTS = st.one_of(
    st.integers(1, 6),
    st.tuples(st.just("set_attr"), st.just("level"), st.integers(0, 3)),
    st.tuples(st.just("env_method"), st.just("raise_level"), st.integers(1, 2)),
    st.tuples(st.just("set_options"), st.just(""), st.sampled_from([None, {"place": 7}, {"bonus": 10}])),
    st.tuples(st.just("seed"), st.just(""), st.sampled_from([None, 5])),
)


@settings(max_examples=60, deadline=None)
@given(st.sampled_from([Course, CandidCourse, Contest]), st.lists(st.lists(EVENTS, max_size=8), min_size=1, max_size=3))
def test_any_changes_survive_any_number_of_moves(env, stretches):
    alone, moved = Played(env), Played(env)
    for events in stretches:
        for event in events:
            if isinstance(event, int):
                assert moved.play(event) == alone.play(event)
            else:
                assert moved.ask(*event) == alone.ask(*event)
        last, moved = moved, Played(env)
        assert moved.take_over(last) == []
    assert moved.play(10) == alone.play(10)


def test_changes_are_repeated_also_where_the_episode_is_not():
    first, second = Played(Course, limit=0), Played(Course, limit=0)
    first.play(5)
    first.ask("env_method", "raise_level", 3)
    (problem,) = second.take_over(first)
    assert "action_log_limit" in problem
    assert second.play(2)[0] == [3, 6]


def test_a_call_that_the_script_has_made_again_is_not_doubled():
    first, second = Played(Course), Played(Course)
    for played in (first, second):
        played.ask("env_method", "raise_level", 10)
    first.play(4)
    first.ask("env_method", "raise_level", 1)
    assert second.take_over(first) == []
    assert second.env.level == 11


@pytest.mark.parametrize(
    ("requests", "level"),
    [
        (lambda n: [("set_attr", "level", n)], 399),
        (lambda n: [("env_method", "set_level", n)], 399),
        (lambda n: [("env_method", "raise_level", 1), ("env_method", "raise_level", 2)], 1200),
        (lambda n: [("env_method", "raise_level", n)], None),
    ],
)
def test_the_log_of_a_long_curriculum_is_bounded(requests, level):
    first, second = Played(Course), Played(Course)
    for n in range(400):
        for request in requests(n):
            first.ask(*request)
        first.worker.run(Job(4))
    problems = second.take_over(first)
    assert len(first.snapshot.changes) <= 256
    if level is None:
        assert f"Course.level was {sum(range(400))} and is now {sum(range(144, 400))}" in problems[0]
    else:
        assert (problems, second.env.level) == ([], level)


def test_an_unchanged_log_is_not_sent_again():
    played = Played(Course)
    played.ask("set_attr", "level", 1)
    assert len(played.worker.driver.take_snapshots()[0].changes) == 1
    assert played.worker.driver.take_snapshots()[0].changes is None


def test_the_log_has_its_own_copy_and_keeps_types():
    class Stage(enum.IntEnum):
        HARD = 2

    first, second = Played(Course), Played(Course)
    first.ask("set_attr", "tasks", tasks := [1])
    tasks.append(2)
    first.ask("set_attr", "level", Stage.HARD)
    assert second.take_over(first) == []
    assert (second.env.tasks, second.env.level.name) == ([1], "HARD")


STATEFUL = {
    "NormalizeObservation": wrappers.NormalizeObservation,
    "NormalizeReward": wrappers.NormalizeReward,
    "FrameStack": lambda env: wrappers.FrameStackObservation(env, 3),
    "Delay": lambda env: wrappers.DelayObservation(env, 2),
    "TimeAware": wrappers.TimeAwareObservation,
    "Sticky": lambda env: wrappers.StickyAction(env, 0.6, 3),
    "MaxAndSkip": lambda env: wrappers.MaxAndSkipObservation(env, 4),
}


@pytest.mark.parametrize("wrapper", STATEFUL)
@pytest.mark.parametrize("base", [Drift, Candid])
@pytest.mark.parametrize("cut", [1, 14, 17])
def test_gymnasiums_stateful_wrappers_come_back(wrapper, base, cut):
    first, second = (Played(lambda: STATEFUL[wrapper](limited(base)())) for _ in range(2))
    first.play(cut)
    assert second.take_over(first) == []
    assert second.play(12) == first.play(12)


def test_a_normaliser_keeps_its_statistics_where_episodes_are_lost():
    def env():
        return wrappers.vector.NormalizeReward(gymnasium.make_vec("CartPole-v1", 2, "sync"))

    first, second = Played(env), Played(env)
    first.play(9)
    assert "batched" in second.take_over(first)[0]
    assert second.env.return_rms.var == first.env.return_rms.var != 1


class Reader(Course):
    """Its episodes all start alike, and go on with the next rows of its `source`."""

    def __init__(self, source):
        self.source = source

    def step(self, action):
        self.level = next(self.source)
        return super().step(action)


class Cursor:
    row = 0

    def __next__(self):
        self.row += 1
        return self.row


@pytest.mark.parametrize("source", [Cursor, itertools.count, lambda: iter(range(99)), lambda: (n for n in range(99))])
def test_lasting_state_is_noticed_at_an_episodes_start(source):
    first, second = Played(lambda: Reader(source())), Played(lambda: Reader(source()))
    first.play(8)
    (problem,) = second.take_over(first)
    assert isinstance(problem, Doubt)
    assert "Reader.source was" in problem


def test_what_is_only_counted_or_left_over_raises_no_doubt():
    class Bookkeeper(Course):
        def __init__(self):
            self.total, self.history, self.last = 0, [], None

        def step(self, action):
            self.total += 1
            self.history.append(action)
            self.last = int(action)
            return super().step(self.last)

    first = Played(Bookkeeper)
    first.play(8)
    assert Played(Bookkeeper).take_over(first) == []


def heavier():
    env = make("CartPole-v1")
    env.unwrapped.gravity = 20.0
    return env


@pytest.mark.parametrize(
    ("before", "now", "difference"),
    [
        (lambda: make("Pendulum-v1", g=10), lambda: make("Pendulum-v1", g=2), "PendulumEnv.g was 10 and is now 2"),
        ("Pendulum-v1", lambda: make("Pendulum-v1", max_episode_steps=50), "max_episode_steps was 200 and is now 50"),
        ("Pendulum-v1", lambda: wrappers.ClipReward(make("Pendulum-v1"), -1, 0), "is now ClipReward, TimeLimit"),
        ("CartPole-v1", heavier, "CartPoleEnv.gravity was 9.8 and is now 20.0"),
        ("FrozenLake-v1", lambda: make("FrozenLake-v1", map_name="4x4", is_slippery=False), "is_slippery"),
        (Candid, lambda: Candid(seconds=1e-9), "Candid.seconds was 0.0 and is now 1e-09"),
        ("CartPole-v1", lambda: wrappers.RecordEpisodeStatistics(make("CartPole-v1", render_mode="rgb_array")), None),
    ],
)
def test_other_arguments_are_noticed(before, now, difference):
    problems = Played(now).take_over(Played(before))
    assert problems == [] if difference is None else difference in problems[0]
