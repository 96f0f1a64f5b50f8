import functools
import gc

import gymnasium
import numpy as np
import pytest
from toys import Counter, zeros
from worlds import BACKENDS, Informative, Reusing, Sleepy, accumulate, noisy, pairs, with_extras

from rollick import ConfigError, Episodes, Reset, RollickError, Sampler, Steps, View

EPISODE = [(0, 1), (1, 2), (2, 3)]
LENGTHS = (3, 5, 300)
VIEWS = {"stack": View("obs", "-2:0"), "ahead": View("obs", [1, 2])}


@pytest.fixture(scope="module", params=[*BACKENDS, "auto"])
def running(request):
    """Processes take a while to start, so the tests of a backend share one sampler."""
    factories = [functools.partial(Counter, length) for length in LENGTHS]
    workers = None if request.param == "auto" else 2
    with Sampler(factories, backend=request.param, n_workers=workers, seed=0, views=VIEWS) as sampler:
        yield sampler


@pytest.fixture
def sampler(running):
    running.reset()
    return running


def answers(*script):
    """A hook that gives these answers, and notes the rows of the first stream that it saw before each."""

    def hook(rollout):
        hook.seen.append(len(rollout[0]))
        return (*script, None)[len(hook.seen) - 1]

    hook.seen = []
    return hook


def test_steps_gives_every_stream_that_many_rows(sampler):
    rollout = sampler.collect(zeros, Steps(7))
    assert [(t.env, t.agent, len(t)) for t in rollout] == [(0, None, 7), (1, None, 7), (2, None, 7)]
    assert pairs(rollout[0]) == [*EPISODE, *EPISODE, (0, 1)]
    assert rollout[1]["t"].tolist() == [0, 1, 2, 3, 4, 0, 1]
    assert np.diff(rollout[1]["episode"]).tolist() == [0, 0, 0, 0, 1, 0]
    assert rollout[0]["truncated"].tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert not rollout[0]["terminated"].any()
    assert rollout.steps == 21
    assert [(e.env, e.reward, e.length) for e in rollout.episodes] == [(0, 3, 3), (1, 5, 5), (0, 3, 3)]


def test_episodes_counts_ends_per_environment_and_grows_for_long_ones(sampler):
    rollout = sampler.collect(zeros, Episodes(2))
    assert [len(t) for t in rollout] == [6, 10, 600]
    assert pairs(rollout[0]) == 2 * EPISODE
    assert pairs(rollout[2]) == 2 * [(i, i + 1) for i in range(300)]
    assert [e.reward for e in rollout.episodes if e.env == 0] == [3, 3]


def test_episodes_go_on_across_rollouts(sampler):
    first, second = sampler.collect(zeros, Steps(2)), sampler.collect(zeros, Episodes(1))
    assert pairs(first[0]) + pairs(second[0]) == EPISODE
    assert [b.start - a.start for a, b in zip(first, second, strict=True)] == [2, 2, 2]
    assert second[1]["stack"][0, :, 0].tolist() == [0, 1, 2]
    assert second.episodes[0].reward == 3


def test_a_hook_sees_the_rollout_so_far_and_its_bounds_append(sampler):
    hook = answers(Steps(2), Episodes(1), Steps(40))
    rollout = sampler.collect(zeros, hook)
    assert hook.seen == [0, 2, 3, 43]
    assert [len(t) for t in rollout] == [43, 45, 340]
    assert pairs(rollout[0]) == (15 * EPISODE)[:43]
    assert pairs(rollout[2]) == [(i % 300, i % 300 + 1) for i in range(340)]


def test_a_hook_that_stops_at_once_gets_an_empty_rollout(sampler):
    rollout = sampler.collect(zeros, answers())
    assert [t["stack"].shape for t in rollout] == [(0, 3, 1)] * 3
    assert pairs(sampler.collect(zeros, Steps(3))[0]) == EPISODE


def test_a_forced_reset_keeps_its_final_observation_and_no_window_passes_it(sampler):
    trajectory = sampler.collect(zeros, answers(Steps(2), Reset(), Reset(), Steps(2)))[0]
    assert pairs(trajectory) == [(0, 1), (1, 2), (0, 1), (1, 2)]
    assert not (trajectory["terminated"] | trajectory["truncated"]).any()
    assert np.diff(trajectory["episode"]).tolist() == [0, 1, 0]
    assert trajectory["stack"][2:, :, 0].tolist() == [[0, 0, 0], [0, 0, 1]]
    assert trajectory.valid("ahead").tolist() == [[True, True], [True, False]] * 2


def test_a_reset_as_the_last_answer_keeps_the_final_observation_too(sampler):
    assert pairs(sampler.collect(zeros, answers(Steps(2), Reset()))[0]) == [(0, 1), (1, 2)]
    assert pairs(sampler.collect(zeros, answers(Steps(3), Reset(), Steps(1)))[0]) == [*EPISODE, (0, 1)]


def test_a_hooks_edits_last_through_growth(sampler):
    def hook(rollout):
        if len(rollout[0]) == 2:
            rollout[0]["reward"][0] = -5
            rollout[2]["reward"] = [8, 9]
        return {0: Steps(2), 2: Episodes(1)}.get(len(rollout[0]))

    rollout = sampler.collect(zeros, hook)
    assert rollout[0]["reward"].tolist() == [-5, 1, 1]
    assert rollout[2]["reward"].tolist() == [8, 9] + 298 * [1]


def test_reset_starts_fresh_episodes_and_tells_the_last_hook(sampler):
    hook, calls = answers(Steps(2)), []
    hook.reset = lambda: calls.append("reset")
    held = sampler.collect(zeros, hook)
    sampler.reset()
    assert calls == ["reset"]
    assert pairs(held[1]) == pairs(sampler.collect(zeros, Steps(2))[1]) == [(0, 1), (1, 2)]


def test_a_hook_that_fails_leaves_the_sampler_usable(sampler):
    with pytest.raises(ConfigError, match="A hook answered 5"):
        sampler.collect(zeros, answers(Steps(1), 5))
    assert pairs(sampler.collect(zeros, Steps(2))[0]) == EPISODE[1:]


def test_the_actors_further_columns_are_stored_and_go_with_it(sampler):
    trajectory = sampler.collect(with_extras, Episodes(1))[2]
    np.testing.assert_array_equal(trajectory["double"], 2 * np.arange(300))
    assert trajectory["parts"]["pair"][4].tolist() == [4, -4]
    assert sampler.collect(with_extras, Steps(2))[0]["double"].tolist() == [0, 2]
    assert "double" not in sampler.collect(zeros, Steps(1))[0]


def test_held_rollouts_are_never_overwritten(sampler):
    held = [sampler.collect(zeros, Steps(4))[2]["obs"] for _ in range(20)]
    gc.collect()
    assert np.concatenate(held)[:, 0].tolist() == list(range(80))


def test_a_closure_acts_with_what_it_holds_now(sampler):
    choice = [0]
    actor = lambda batch: np.full(len(batch["obs"]), choice[0])  # noqa: E731
    assert sampler.collect(actor, Steps(2))[2]["action"].tolist() == [0, 0]
    choice[0] = actor.version = 1
    trajectory = sampler.collect(actor, Steps(2))[2]
    assert trajectory["action"].tolist() == trajectory["policy_version"].tolist() == [1, 1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_declared_columns_and_info_keys(backend):
    options = {"columns": {"state": 100.0}, "views": {"last_state": View("state", -1)}, "backend": backend}
    with Sampler(Informative, 2, n_workers=1, info_keys={"bonus": -1, "count": 0}, **options) as sampler:
        first, second = (sampler.collect(accumulate, Steps(2))[1] for _ in range(2))
    # Both are read after the sampler has closed.
    assert (first["state"].tolist(), second["state"].tolist()) == ([100, 101], [103, 100])
    assert (first["bonus"].tolist(), second["bonus"].tolist()) == ([-1, -1], [7, -1])
    assert (first["count"].tolist(), second["count"].tolist()) == ([1, 2.5], [3.5, 1])


def test_info_keys_without_defaults_take_their_form_from_the_first_value():
    with Sampler(Informative, 3, backend="thread", n_workers=2, info_keys=["count", "nested"]) as sampler:
        trajectory = sampler.collect(zeros, Steps(4))[2]
    assert trajectory["count"].tolist() == [1, 2.5, 3.5, 1]
    assert trajectory["nested"]["pair"].tolist() == 4 * [[1, 2]]
    assert pairs(trajectory) == [*EPISODE, (0, 1)]


def test_the_actor_gets_one_row_per_stream_and_only_backward_views():
    seen = []
    views = VIEWS | {"later": View("reward", -1, use="training"), "now": View("action", -1, use="acting")}
    with Sampler(Counter, 4, backend="inline", views=views) as sampler:
        rollout = sampler.collect(lambda batch: seen.append(batch) or zeros(batch), Steps(2))
    assert [{k: v.shape for k, v in batch.items()} for batch in seen] == 2 * [
        {"obs": (4, 1), "stack": (4, 3, 1), "now": (4,)}
    ]
    assert "later" in rollout[0]
    with pytest.raises(KeyError, match="limited to acting"):
        rollout[0]["now"]


def test_what_an_environment_returns_is_copied():
    shared = Reusing()
    with Sampler(shared) as sampler:
        assert pairs(sampler.collect(zeros, Episodes(2))[0]) == 2 * EPISODE


def cartpoles(backend="inline", n_workers=None, seed=0, cuts=(60,)):
    with Sampler("CartPole-v1", 3, backend=backend, n_workers=n_workers, seed=seed) as sampler:
        rollouts = [sampler.collect(noisy, Steps(n)) for n in cuts]
    return np.array([np.concatenate([rollout[i]["next_obs"] for rollout in rollouts]) for i in range(3)])


@pytest.mark.parametrize(("backend", "n_workers"), [("inline", 3), ("thread", 2), ("process", 2), ("auto", None)])
def test_a_seed_gives_the_same_rows_wherever_they_are_made_and_cut(backend, n_workers):
    np.testing.assert_array_equal(cartpoles(backend, n_workers, cuts=(1, 25, 34)), cartpoles())


def test_streams_and_neighbouring_seeds_share_nothing():
    firsts = np.concatenate([cartpoles(seed=seed)[:, 0] for seed in (0, 1, 2, None, None)])
    assert len(np.unique(firsts, axis=0)) == 15


def test_the_streams_noise_has_its_distributions():
    def actor(batch):
        return {"action": zeros(batch), "u": batch.uniform(2), "z": batch.normal(2)}

    with Sampler(Counter, 50, backend="inline", seed=0) as sampler:
        rollout = sampler.collect(actor, Steps(100))
    u, z = (np.concatenate([t[name] for t in rollout]) for name in "uz")
    assert len(np.unique(u)) == u.size
    np.testing.assert_allclose([u.mean(), u.var(), z.mean(), z.var()], [0.5, 1 / 12, 0, 1], rtol=0.03, atol=0.02)
    assert abs(np.corrcoef(np.concatenate([u, z], axis=1).T) - np.eye(4)).max() < 0.05


def test_auto_puts_waiting_environments_on_threads_and_quick_ones_inline():
    for factory, expected in ((Sleepy, "thread"), (Counter, "inline")):
        with Sampler(factory, 3) as sampler:
            assert pairs(sampler.collect(zeros, Steps(3))[2]) == EPISODE
            assert sampler.backend == expected, sampler.backend_reason


def test_only_environments_that_the_sampler_made_are_closed():
    closed = []

    class Closing(Counter):
        def close(self):
            closed.append(self)

    own = Closing()
    sampler = Sampler([own, Closing], backend="inline")
    sampler.close()
    sampler.close()
    assert len(closed) == 1
    assert closed[0] is not own
    with pytest.raises(RollickError, match="closed"):
        sampler.collect(zeros, Steps(1))


def test_an_instance_that_another_sampler_stepped_is_reset():
    env = gymnasium.wrappers.TimeLimit(Counter(10), 10)
    with Sampler(env) as first, Sampler(env) as second:
        for sampler in (first, second, first):
            assert pairs(sampler.collect(zeros, Steps(2))[0]) == [(0, 1), (1, 2)]
