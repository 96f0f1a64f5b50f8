"""The replay buffer: what it keeps, draws and restores."""

import copy
import pickle

import numpy as np
import optree
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from replay_toys import Frames, Script, Wander, legal_choice
from toys import Counter, zeros

from rollick import ConfigError, ReplayBuffer, Reset, Sampler, Steps, View, machine
from rollick.experience.layout import Layout


def filled(env, steps, capacity=100, **options):
    buffer = ReplayBuffer(capacity, **{"gamma": 0.9, "seed": 0} | options)
    with Sampler(lambda: env, backend="inline", seed=0, views=options.get("views")) as sampler:
        buffer.add(sampler.collect(zeros, Steps(steps)))
    return buffer


def by_obs(buffer, *names):
    """What is drawn with each observation."""
    batch = buffer.sample(300)
    rows = zip(*(batch[name].reshape(300).tolist() for name in ("obs", *names)), strict=True)
    found = set(rows)
    assert len(found) == len({row[0] for row in found})
    return {obs: tuple(rest) for obs, *rest in found}


def hook_of(*answers):
    remaining = iter(answers)
    return lambda _: next(remaining, None)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_the_true_final_observation_is_kept(mode):
    env = SyncVectorEnv([Counter] * 2, autoreset_mode=mode) if mode else Counter()
    drawn = by_obs(filled(env, 8), "next_obs", "terminated", "truncated")
    assert drawn == {0: (1, False, False), 1: (2, False, False), 2: (3, False, True)}


@pytest.mark.parametrize(
    ("end", "target"), [(["truncated"], 18.1), (["terminated"], 1.9), (["terminated", "truncated"], 1.9)]
)
def test_a_window_stops_at_an_episodes_end(end, target):
    reward, discount, following = by_obs(filled(Script([1, 1], end), 6, n_steps=3), "reward", "discount", "next_obs")[0]
    assert (reward + discount * 20, following) == (pytest.approx(target), 2)


def test_a_window_stops_at_the_write_position():
    buffer = filled(Script(range(1, 20)), 6, capacity=4, n_steps=3, gamma=1)
    assert len(buffer) == 4
    assert by_obs(buffer, "reward", "next_obs") == {2: (12, 5), 3: (15, 6), 4: (11, 6), 5: (6, 6)}


def test_a_window_stops_at_a_forced_reset():
    buffer = ReplayBuffer(10, n_steps=3, gamma=0.5, seed=0)
    with Sampler(Counter, backend="inline") as sampler:
        buffer.add(sampler.collect(zeros, hook_of(Steps(2), Reset(), Steps(2))))
    assert by_obs(buffer, "reward", "discount", "next_obs") == {0: (1.5, 0.25, 2), 1: (1, 0.5, 2)}


def test_a_window_stops_at_a_truncation_that_was_written_in():
    buffer = ReplayBuffer(10, n_steps=3, gamma=1, seed=0)
    with Sampler(lambda: Counter(9), backend="inline") as sampler:
        rollout = sampler.collect(zeros, Steps(3))
    rollout[0]["truncated"][0] = True
    buffer.add(rollout)
    assert by_obs(buffer, "reward", "next_obs") == {0: (1, 1), 1: (2, 3), 2: (1, 3)}


def test_stacked_frames_are_stored_once():
    buffer = filled(Frames(), 260, capacity=10_000, views={"stack": View("obs", "-3:0")})
    assert 10_000 * 84 * 84 < buffer.nbytes < 72e6
    batch = buffer.sample(64)
    steps = batch["t"][:, None] + np.arange(-3, 2)
    np.testing.assert_array_equal(batch["stack"][:, :, 5, 5, 0], steps[:, :4].clip(0))
    np.testing.assert_array_equal(batch["next_stack"][:, :, 5, 5, 0], steps[:, 1:].clip(0))


VIEWS = {"stack": View("obs/x", "-2:0"), "paid": View("reward", -1)}


class Naive:
    """Every row of a sampler as a dict, by its first number, with links to the rows before and after it."""

    def __init__(self):
        self.rows, self.streams = {}, {}

    def note(self, rollout, added):
        for trajectory in rollout:
            columns = {name: trajectory[name] for name in trajectory.keys() if name not in VIEWS}  # noqa: SIM118
            stream = self.streams.setdefault(trajectory.env, [])
            for i in range(len(trajectory)):
                row = optree.tree_map(lambda column, i=i: column[i], columns)
                row |= {"added": added, "before": stream[-1] if row["t"] else None, "after": None}
                if row["t"] and added:
                    stream[-1]["after"] = row
                stream.append(row)
                self.rows[row["obs"]["x"].tobytes()] = row

    def drawn(self, row, n_steps):
        window = [row]
        while len(window) < n_steps and window[-1]["after"]:
            window.append(window[-1]["after"])
        last = window[-1]
        expected = {name: row[name] for name in ("obs", "action", "mask", "note", "t", "episode", "policy_version")}
        expected |= {name: last[name] for name in ("next_obs", "terminated", "truncated")}
        expected["next_mask"] = last["next_mask"] | (not last["next_mask"].any())
        expected["reward"] = sum(0.5**k * own["reward"] for k, own in enumerate(window))
        expected["discount"] = 0 if last["terminated"] else 0.5 ** len(window)
        one_back, last_back = row["before"] or row, last["before"] or last
        return expected | {
            "stack": np.array([own["obs"]["x"] for own in (one_back["before"] or one_back, one_back, row)]),
            "stack_valid": np.arange(-2, 1) + row["t"] >= 0,
            "next_stack": np.array([last_back["obs"]["x"], last["obs"]["x"], last["next_obs"]["x"]]),
            "next_stack_valid": np.arange(-1, 2) + last["t"] >= 0,
            "paid": row["before"]["reward"] if row["t"] else 0,
            "paid_valid": row["t"] > 0,
            "next_paid": last["reward"],
            "next_paid_valid": True,
        }


def restored(buffer, **options):
    fresh, own = ReplayBuffer(buffer.capacity, **options), buffer.table.layout
    fresh.restore(copy.deepcopy(buffer.state_dict()), Layout(own.spec, own.extras))
    return fresh


@settings(max_examples=120)
@given(
    seed=st.integers(0, 2**32),
    n_envs=st.integers(1, 3),
    capacity=st.sampled_from([1, 4, 9, 30, 999]),
    n_steps=st.integers(1, 5),
    prioritized=st.booleans(),
    views=st.sampled_from([{}, VIEWS]),
    events=st.lists(
        st.tuples(st.sampled_from(["add"] * 3 + ["skip", "reset", "hook", "restore", "pickle"]), st.integers(1, 12)),
        min_size=3,
        max_size=10,
    ),
)
def test_every_draw_matches_a_list_of_all_rows(seed, n_envs, capacity, n_steps, prioritized, views, events):
    options = {"n_steps": n_steps, "gamma": 0.5, "views": views, "prioritized": prioritized, "seed": seed}
    buffer, naive = ReplayBuffer(capacity, **options), Naive()
    with Sampler(Wander, n_envs, backend="inline", seed=seed, views=views) as sampler:
        for event, n in events:
            if event == "reset":
                sampler.reset()
            elif event == "restore" and len(buffer):
                buffer = restored(buffer, **options)
            elif event == "pickle":
                buffer = pickle.loads(pickle.dumps(buffer))
            bound = hook_of(Steps(n), Reset(), Steps(2)) if event == "hook" else Steps(n)
            rollout = sampler.collect(legal_choice, bound)
            naive.note(rollout, added=event != "skip")
            if event == "skip":
                continue
            buffer.add(rollout)

            batch = buffer.sample(20 * len(buffer) + 20)
            _, firsts = np.unique(batch["index"], return_index=True)
            keys = [batch["obs"]["x"][i].tobytes() for i in firsts]
            assert len(set(keys)) == len(buffer)
            expected = [naive.drawn(naive.rows[key], n_steps) for key in keys]
            for name in batch.keys() - {"index", "weight"}:
                wanted = optree.tree_map(lambda *rows: np.array(rows), *(own[name] for own in expected))
                for got, want in zip(optree.tree_leaves(batch[name]), optree.tree_leaves(wanted), strict=True):
                    assert np.allclose(got[firsts], want, rtol=1e-6, atol=0), name
            np.testing.assert_array_equal(batch["weight"], 1)

            # It holds the newest rows of each stream. Only a gap takes up room of its own.
            room, gapless = max(capacity // n_envs, 1), not {"skip", "reset"} & {own for own, _ in events}
            for stream in naive.streams.values():
                held = [row["obs"]["x"].tobytes() in keys for row in stream if row["added"]]
                assert held == sorted(held)
                assert sum(held) == min(room, len(held)) if gapless or capacity == 999 else 1 <= sum(held) <= room
            assert all(naive.rows[key]["added"] for key in keys)


def test_draws_are_uniform_and_repeat_with_the_seed():
    def counts(seed):
        buffer = ReplayBuffer(12, seed=seed)
        with Sampler(Counter, 3, backend="inline", seed=0) as sampler:
            buffer.add(sampler.collect(zeros, Steps(7)))
        assert not np.array_equal(buffer.sample(50)["index"], buffer.sample(50)["index"])
        return np.unique(buffer.sample(60_000)["index"], return_counts=True)[1].tolist()

    np.testing.assert_allclose(counts(0), [5000] * 12, rtol=0.05)
    assert counts(0) == counts(0) != counts(1)


def indices(buffer):
    """Those of the rows that show 0, 1, 2 and so on."""
    return np.array([index for _, (index,) in sorted(by_obs(buffer, "index").items())])


def test_priorities_by_hand():
    buffer = filled(Counter(9), 4, prioritized=True, alpha=0.5)
    buffer.update_priorities(indices(buffer), [1, -4, 9, 16])
    batch = buffer.sample(1000, beta=0.5)
    shown = batch["obs"][:, 0].astype(int)
    np.testing.assert_allclose(np.bincount(shown), [100, 200, 300, 400], atol=1)
    np.testing.assert_allclose(batch["weight"], np.array([1, 0.7071068, 0.5773503, 0.5])[shown], rtol=1e-5)


@given(st.lists(st.floats(0.05, 1), min_size=1, max_size=12), st.integers(1, 4), st.floats(0, 1))
def test_new_rows_get_the_highest_priority_and_old_ones_leave_the_tree(errors, added, alpha):
    n = len(errors)
    buffer = ReplayBuffer(n + 1, prioritized=True, alpha=alpha, seed=0)
    with Sampler(lambda: Counter(99), backend="inline") as sampler:
        buffer.add(sampler.collect(zeros, Steps(n)))
        buffer.update_priorities(indices(buffer), 5 * np.array(errors))
        buffer.add(sampler.collect(zeros, Steps(added)))
    priorities = (5 * np.array(errors)) ** alpha
    priorities = np.concatenate([priorities, [max(1, *priorities)] * added])
    priorities[: -n - 1] = 0
    counts = np.bincount(buffer.sample(5000)["obs"][:, 0].astype(int))
    np.testing.assert_allclose(counts, 5000 * priorities / priorities.sum(), atol=2)


@pytest.mark.parametrize("errors", [[0, 0, 0], [1e300, 1e300, 0]])
def test_extreme_priorities_stay_finite(errors):
    buffer = filled(Counter(9), 3, prioritized=True, alpha=80)
    buffer.update_priorities(indices(buffer), errors)
    assert by_obs(buffer, "weight") == {obs: (1,) for obs in range(3) if errors[obs] == max(errors)}


def test_the_memory_for_final_observations_is_used_again():
    buffer = ReplayBuffer(20)
    with Sampler(lambda: Counter(1), backend="inline") as sampler:
        sizes = []
        for _ in range(40):
            buffer.add(sampler.collect(zeros, Steps(5)))
            sizes.append(buffer.nbytes)
    assert sizes[10] == sizes[-1]


def test_a_restored_buffer_draws_what_the_first_would():
    buffer = filled(Counter(), 20, capacity=8, prioritized=True)
    buffer.update_priorities(buffer.sample(4)["index"], [1, 2, 3, 4])
    twin = restored(buffer, prioritized=True, gamma=0.9, seed=0)
    np.testing.assert_equal(twin.sample(16), buffer.sample(16))


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [("counts", 0, 3), ("counts", 1, 2), ("counts", 2, 99), ("cursors", 0, 9), ("tree", 1, 5.5), ("free", 0, 99)],
)
def test_a_damaged_state_is_refused(name, place, value):
    buffer = filled(Counter(), 20, capacity=8, prioritized=True)
    state, layout = copy.deepcopy(buffer.state_dict()), buffer.table.layout
    state[name][place] = value
    with pytest.raises(ValueError, match=r"counts don't match|broadcast"):
        buffer.restore(state, layout)
    assert len(buffer) == 0


def test_a_size_that_cannot_fit_is_refused_with_its_need(monkeypatch):
    with pytest.raises(ConfigError, match=r"1,000,000,000,000 rows needs 7,128,000\.0 GB, and this machine has"):
        filled(Frames(), 1, capacity=10**12)
    monkeypatch.setattr(machine, "usable_memory", lambda: 72e6)
    with pytest.raises(ConfigError, match="10,000 rows and 200 final observations needs"):
        filled(Frames(length=1), 200, capacity=10_000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity=0"),
        ({"n_steps": 0}, "n_steps=0"),
        ({"gamma": 2}, "gamma=2"),
        ({"prioritized": "yes"}, "True or False"),
        ({"alpha": 0.3}, "only with prioritized=True"),
        ({"seed": -1}, "seed=-1"),
        ({"views": {"v": View("obs", every=2)}}, "every=2"),
        ({"views": {"v": View("nothing", -1)}}, "unknown column 'nothing'"),
        ({"views": {"weight": View("obs", -1)}}, "two entries named 'weight'"),
        ({"views": {"next_obs": View("obs", 1)}}, "two entries named 'next_obs'"),
        ({"views": {"v": View("obs", -1), "next_v": View("obs", 2)}}, "two entries named 'next_v'"),
    ],
)
def test_bad_options(options, message):
    with Sampler(Counter, backend="inline") as sampler, pytest.raises(ConfigError, match=message):
        ReplayBuffer(**{"capacity": 9} | options).add(sampler.collect(zeros, Steps(1)))


def test_bad_calls():
    with pytest.raises(ConfigError, match="empty"):
        ReplayBuffer(9).sample(1)
    with pytest.raises(ConfigError, match="prioritized=True"):
        filled(Counter(), 3).update_priorities([0], [1])
    buffer = filled(Counter(), 3, prioritized=True)
    for call, message in [
        (lambda: buffer.add([]), "Sampler.collect"),
        (lambda: buffer.sample(0), "batch_size=0"),
        (lambda: buffer.sample(1, beta=2), "beta=2"),
        (lambda: buffer.update_priorities([0], [np.nan]), "finite"),
        (lambda: buffer.update_priorities([0, 1], [1]), "2 finite numbers"),
        (lambda: buffer.update_priorities([999], [1]), "'index' of a sample"),
        (lambda: buffer.update_priorities([0.5], [1]), "'index' of a sample"),
        (lambda: buffer.update_priorities([0], ["big"]), "not an array of numbers"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()
    assert by_obs(buffer, "weight") == {0: (1,), 1: (1,), 2: (1,)}


def test_a_rollout_that_does_not_fit_changes_nothing():
    buffer = filled(Counter(), 3)
    for env, n_envs, message in [(Counter, 2, r"1 streams, but the rollout has 2.*reset\(\)"), (Frames, 1, "one kind")]:
        with Sampler(env, n_envs, backend="inline") as sampler:
            rollout = sampler.collect(zeros, Steps(2))
        with pytest.raises(ConfigError, match=message):
            buffer.add(rollout)
        assert by_obs(buffer, "next_obs") == {0: (1,), 1: (2,), 2: (3,)}
    buffer.reset()
    buffer.add(rollout)
    assert buffer.sample(1)["obs"].shape == (1, 84, 84, 1)


def test_a_column_that_another_actor_left_unwritten_is_refused():
    buffer = ReplayBuffer(9)
    with Sampler(Wander, backend="inline") as sampler:
        buffer.add(sampler.collect(legal_choice, Steps(2)))
        with pytest.raises(ConfigError, match=r"keeps the columns \['note'\]"):
            buffer.add(sampler.collect(lambda batch: legal_choice(batch)["action"], Steps(2)))


def test_views_that_the_sampler_lacks_need_every_rollout():
    buffer = ReplayBuffer(9, views={"last": View("obs", -1)}, seed=0)
    with Sampler(lambda: Counter(99), backend="inline") as sampler:
        first, second, _, fourth = (sampler.collect(zeros, Steps(2)) for _ in range(4))
    buffer.add(first)
    buffer.add(second)
    with pytest.raises(ConfigError, match="middle of an episode"):
        buffer.add(fourth)
    assert by_obs(buffer, "last") == {0: (0,), 1: (0,), 2: (1,), 3: (2,)}


def test_a_view_ahead_never_reads_past_the_write_position():
    buffer = filled(Script(range(1, 20)), 6, capacity=4, views={"soon": View("reward", 1)})
    assert by_obs(buffer, "soon", "soon_valid") == {2: (4, True), 3: (5, True), 4: (6, True), 5: (0, False)}
