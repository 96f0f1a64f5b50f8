"""The known answers for views, and a naive reference that acting, training and `predict` must all agree with."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import Counter, zeros
from worlds import NESTED, Script, Strict

from rollick import PPO, ActorCritic, ConfigError, Episodes, Reset, Sampler, Steps, View

UNKNOWN = None


def known(trajectory, name):
    values, valid = trajectory[name], trajectory.valid(name)
    return np.where(valid, values.reshape(valid.shape), UNKNOWN).tolist()


def values(trajectory, name):
    return trajectory[name].reshape(trajectory.valid(name).shape).tolist()


def test_one_episode_cut_in_two():
    views = {
        "following": View("obs", 1),
        "stack": View("obs", "-2:0"),
        "whatever": View("action", -1),
        "last_reward": View("reward", -1),
        "next_action": View("action", 1),
        "chunk_state": View("state", -1, every=2),
    }
    seen = []

    def actor(batch):
        seen.append(batch["whatever"].item())
        return {"action": batch["obs"][:, 0] - 9, "state": batch["obs"][:, 0] + 40}

    env = Script((range(10, 16), range(100, 105), "terminated"))
    with Sampler(env, views=views, columns={"state": -1.0}) as sampler:
        both = sampler.collect(actor, Steps(3))[0], sampler.collect(actor, Episodes(1))[0]
    assert [known(t, "following") for t in both] == [[11, 12, 13], [14, 15]]
    assert values(both[0], "stack") == [[10, 10, 10], [10, 10, 11], [10, 11, 12]]
    assert both[0].valid("stack").tolist() == [[0, 0, 1], [0, 1, 1], [1, 1, 1]]
    assert known(both[1], "stack") == [[11, 12, 13], [12, 13, 14]]
    assert [values(t, "whatever") for t in both] == [[0, 1, 2], [3, 4]]
    assert seen == [0, 1, 2, 3, 4]
    assert [values(t, "last_reward") for t in both] == [[0, 100, 101], [102, 103]]
    assert [known(t, "next_action") for t in both] == [[2, 3, UNKNOWN], [5, UNKNOWN]]
    assert [values(t, "chunk_state") for t in both] == [[-1, 51], [52]]
    assert [t.chunk_lengths(2) for t in both] == [[2, 1], [2]]
    assert [t.start for t in both] == [0, 3]


def test_a_stack_never_crosses_an_episode():
    env = Script(([1, 2, 3, 4], [0, 0, 0], "terminated"), ([7, 8, 9], [0, 0], "truncated"))
    views = {"repeat": View("obs", "-2:0"), "zero": View("obs", "-2:0", pad=0), "next": View("next_obs", "-2:0")}
    with Sampler(env, views=views) as sampler:
        trajectory = sampler.collect(zeros, Episodes(2))[0]
    assert values(trajectory, "repeat")[3] == [7, 7, 7]
    assert values(trajectory, "zero")[3] == [0, 0, 7]
    assert values(trajectory, "next") == [[1, 1, 2], [1, 2, 3], [2, 3, 4], [7, 7, 8], [7, 8, 9]]
    assert trajectory.chunk_lengths(2) == [2, 1, 2]


def test_only_the_rows_that_views_reach_are_kept_of_a_long_episode():
    with Sampler(lambda: Counter(10**6), views={"stack": View("obs", [-7, 0])}) as sampler:
        early, _, late = (sampler.collect(zeros, Steps(n))[0] for n in (4, 5000, 4))
    assert late._table.records.shape == early._table.records.shape
    assert values(late, "stack")[0] == [4997, 5004]


def test_a_policy_cannot_look_further_back_than_was_kept():
    policy = PPO("MlpPolicy", Counter, frame_stack=3).policy
    with Sampler(Counter) as sampler:
        sampler.collect(zeros, Steps(2))
        with pytest.raises(ConfigError, match=r"looks 2 steps back.*reset\(\) first"):
            sampler.collect(policy, Steps(2))
        sampler.reset()
        assert values(sampler.collect(policy, Steps(2))[0], "frames") == [[0, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("shift", "shifts"),
    [("-5:0:2", (-5, -3, -1)), ("-1:+1", (-1, 0, 1)), ([0, -2, 1], (0, -2, 1)), (np.int64(-1), (-1,)), ("0:0", (0,))],
)
def test_shifts(shift, shifts):
    assert View("obs", shift).shifts == shifts


@pytest.mark.parametrize(
    "shift",
    ["-1:-3", "-3:0:0", "-3:0:-1", "-3", "a:b", ":0", "", [], [0.5], [[0], [1, 2]], np.array(1), 1.0, True, None],
)
def test_malformed_shifts(shift):
    with pytest.raises(ConfigError, match="shift="):
        View("obs", shift)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"column": ""}, "column="),
        ({"column": "obs", "every": 0}, "every=0"),
        ({"column": "obs", "pad": "zero"}, "pad='zero'"),
        ({"column": "obs", "pad": np.nan}, "pad=nan"),
        ({"column": "obs", "pad": np.zeros(2)}, "pad=array"),
        ({"column": "obs", "use": "train"}, "Did you mean 'training'"),
        ({"column": "obs", "shift": 1, "use": "acting"}, "isn't known before the action"),
        ({"column": "reward", "shift": "-1:0", "use": "acting"}, "Use shifts up to -1"),
    ],
)
def test_other_malformed_views(arguments, message):
    with pytest.raises(ConfigError, match=message):
        View(**arguments)


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (View("obs", 1), "feeds the policy, but 'obs' at shift 1"),
        (View("action"), "feeds the policy, but 'action' at shift 0"),
        (View("next_obs"), "feeds the policy, but 'next_obs' at shift 0"),
        (View("obs/speed", -1), "unknown part 'speed'"),
        (View("mask", -1), "unknown column 'mask'"),
        (View("action", -1, pad=0.5), "Choose another pad"),
        (View("obs", -1, every=2), "same at every row"),
    ],
)
def test_views_that_cannot_feed_a_policy(view, message):
    with pytest.raises(ConfigError, match=message):
        PPO("MlpPolicy", Counter, views={"x": view})


def test_views_of_nested_columns_and_of_their_parts():
    views = {
        "all": View("obs", [-1, 0]),
        "bits": View("obs/parts/1/bits", -1, pad=0),
        "parts": View(("obs", "parts"), 1),
        "kind": View("action/kind", -1),
    }

    def actor(batch):
        return {"amount": batch.uniform(2), "kind": 2 + (4 * batch.uniform(1)[:, 0]).astype(int)}

    with Sampler(Strict(NESTED, end_chance=0), views=views, seed=0) as sampler:
        trajectory = sampler.collect(actor, Steps(6))[0]
    obs = trajectory["obs"]
    np.testing.assert_array_equal(trajectory["all"]["dials"][1:], np.stack([obs["dials"][:-1], obs["dials"][1:]], 1))
    assert trajectory["bits"].tolist() == [[0, 0], *obs["parts"][1]["bits"][:-1].tolist()]
    assert trajectory["parts"][0][:-1].tolist() == obs["parts"][0][1:].tolist()
    assert trajectory["kind"].tolist() == [0, *trajectory["action"]["kind"][:-1]]


def naive(view, episode, t):
    """The entries of a view at step `t`, and their validity. `episode` has a list of what is known of each column."""
    column, shifts = view.column, view.shifts
    if column == "next_obs":
        column, shifts = "obs", [shift + 1 for shift in shifts]
    series = episode[column]
    repeats = view.pad == "repeat" or (view.pad is None and column == "obs")
    # The nearest action or reward before an episode's first step would be one that the actor can't know.
    if column != "obs" and max(shifts) < 0 and t == 0:
        repeats = False
    constant = view.pad if view.pad not in (None, "repeat") else -1 if column == "state" else 0
    valid = [0 <= t + shift < len(series) for shift in shifts]
    nearest = [series[min(max(t + shift, 0), len(series) - 1)] if series else None for shift in shifts]
    entries = [value if real or repeats else constant for value, real in zip(nearest, valid, strict=True)]
    return (entries, valid) if view.has_time_axis else (entries[0], valid[0])


class Diarist(Script):
    """Shows numbers that it never showed before, and writes down its episodes."""

    def __init__(self, lengths):
        self.lengths, self.diary, self.clock = lengths, [], 0

    def show(self):
        self.clock += 1
        self.diary[-1]["obs"].append(self.clock)
        return np.float32([self.clock])

    def reset(self, **_):
        self.diary.append({"obs": [], "action": [], "reward": [], "state": []})
        return self.show(), {}

    def step(self, action):
        episode = self.diary[-1]
        for name, value in {"action": action, "reward": self.clock + 0.5, "state": 1000 + self.clock}.items():
            episode[name].append(np.asarray(value).item())
        over = len(episode["action"]) == self.lengths[len(self.diary) % len(self.lengths)]
        terminated, truncated = [(True, False), (False, True), (True, True)][self.clock % 3] if over else (False, False)
        return self.show(), episode["reward"][-1], terminated, truncated, {}

    def expected(self, view, obs):
        episode = next(episode for episode in self.diary if obs in episode["obs"])
        return naive(view, episode, episode["obs"].index(obs))


def views_of(columns, latest):
    shifts = st.integers(-6, latest)
    return st.builds(
        View, st.sampled_from(columns), shifts | st.lists(shifts, min_size=1, max_size=4),
        st.sampled_from([None, "repeat", 0, 1]),
    )  # fmt: skip


def by_name(views):
    return st.lists(views, min_size=1, max_size=5).map(lambda found: {f"v{i}": v for i, v in enumerate(found)})


LENGTHS = st.lists(st.integers(1, 9), min_size=1, max_size=4)
BOUND = st.builds(Steps, st.integers(1, 7)) | st.builds(Episodes, st.integers(1, 2)) | st.just(Reset())
CUTS = st.lists(st.lists(BOUND, max_size=3), min_size=1, max_size=5)
PAST = views_of(["obs"], 0) | views_of(["action", "reward", "state", "next_obs"], -1)


def hook_of(bounds):
    script = iter(bounds)
    return lambda rollout: next(script, None)


def entries(source, name, row):
    valid = source.valid(name)
    return np.asarray(source[name]).reshape(valid.shape)[row].tolist(), valid[row].tolist()


@settings(max_examples=150)
@given(by_name(PAST | views_of(["obs", "next_obs", "action", "reward", "state"], 4)), LENGTHS, LENGTHS, CUTS)
def test_acting_and_training_see_the_reference(views, first, second, cuts):
    envs, acted = [Diarist(first), Diarist(second)], []

    def actor(batch):
        obs, call = batch["obs"][:, 0], zeros(batch) + len(acted)
        acted.append(batch)
        return {"action": obs + 3, "state": obs + 1000, "call": call, "place": np.arange(len(obs))}

    with Sampler(envs, backend="inline", views=views, columns={"state": -1.0}) as sampler:
        for bounds in cuts:
            for env, trajectory in zip(envs, sampler.collect(actor, hook_of(bounds)), strict=True):
                for row, obs in enumerate(trajectory["obs"][:, 0]):
                    batch, place = acted[trajectory["call"][row]], trajectory["place"][row]
                    for name, view in views.items():
                        assert entries(trajectory, name, row) == env.expected(view, obs), view
                        assert (name in batch) == (max(view.shifts) < (view.column == "obs"))
                        if name in batch:
                            assert entries(batch, name, place) == env.expected(view, obs), view


@settings(max_examples=40)
@given(by_name(PAST), LENGTHS, CUTS)
def test_a_policy_sees_the_reference_in_acting_training_and_predict(own_views, lengths, cuts):
    env, seen = Diarist(lengths), []

    class Witness(ActorCritic):
        columns, views = {"state": np.float32(-1)}, own_views

        def remember(self, features, batch):
            for row, obs in enumerate(batch["obs"][:, 0].tolist()):
                seen.extend((view, obs, entries(batch, name, row)) for name, view in own_views.items())
            return features, {"state": batch["obs"][:, 0] + 1000}

    def check_batches():
        assert seen
        while seen:
            view, obs, found = seen.pop()
            assert found == env.expected(view, obs), view

    options = {"n_epochs": 1, "batch_size": 5, "policy_kwargs": {"net_arch": []}, "learning_rate": 0}
    with PPO(Witness, env, engine="torch", **options) as model:
        for bounds in cuts:
            model.bound = hook_of([*bounds, Steps(1)])
            model.learn(1)
            check_batches()
        state = None
        for _ in range(3):
            (obs, _), reward, first, over = env.reset(), None, True, False
            while not over:
                action, state = model.predict(obs, state, first, reward=reward)
                obs, reward, terminated, truncated, _ = env.step(action)
                first, over = False, terminated or truncated
        check_batches()


@given(by_name(views_of(["obs", "mask"], 0) | views_of(["action", "reward", "next_obs", "obs/dials"], -1)), CUTS)
def test_the_fused_engine_reads_views_as_torch_does(views, cuts):
    def values(policy, batch):
        return [policy.state_values(batch)]

    actions = spaces.Tuple((spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([2, 3], start=[0, 5])))
    model = PPO("MlpPolicy", Strict(NESTED, actions, "info"), views=views, engine="fused", seed=0)
    with model, Sampler(lambda: Strict(NESTED, actions, "info"), 2, backend="inline", seed=1) as sampler:
        for bounds in cuts:
            table = sampler.collect(model.policy, hook_of([*bounds, Steps(1)])).tables[0]
            rows, read = table.rows(), model.policy.batch_reader(table)
            with torch.no_grad():
                now, then = (model.policy.state_values(read(rows, ahead)).numpy() for ahead in (0, 1))
            np.testing.assert_allclose(table["value"][rows], now, atol=1e-4)
            (following,) = model.policy.runner.each_row(values, table, rows, ahead=1)
            np.testing.assert_allclose(following, then, atol=1e-4)
    assert model.engine == "fused"
