"""Environments that are already batched, each with its real package."""

import functools

import ale_py
import gymnasium
import numpy as np
import optree
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from toys import Counter, zeros
from worlds import HYBRID, NESTED, Faulty, Informative, Script, Strict, explode, noisy, pairs

import rollick
from rollick import PPO, ConfigError, EnvError, Episodes, Reset, Sampler, Steps, View
from rollick.sampling.actors import RandomActor

EPISODE = [(0, 1), (1, 2), (2, 3)]
MAKERS = {mode.value: functools.partial(SyncVectorEnv, autoreset_mode=mode) for mode in AutoresetMode}
MAKERS |= {"NoCopy": functools.partial(SyncVectorEnv, copy=False), "SB3": DummyVecEnv}


@pytest.fixture(params=MAKERS)
def batched(request):
    return MAKERS[request.param]


def test_two_episodes_of_a_counter_are_six_rows(batched):
    with Sampler(batched([Counter, lambda: Counter(terminates=True)])) as sampler:
        rollout = sampler.collect(zeros, Episodes(2))
    assert [pairs(t) for t in rollout] == 2 * [2 * EPISODE]
    assert rollout[0]["truncated"].tolist() == rollout[1]["terminated"].tolist() == 2 * [0, 0, 1]
    assert not (rollout[0]["terminated"] | rollout[1]["truncated"]).any()
    assert [(e.env, e.reward, e.length) for e in rollout.episodes] == 2 * [(0, 3, 3), (1, 3, 3)]


def test_no_row_is_dropped_or_made_up_wherever_the_cuts_fall(batched):
    lengths, views = (1, 3, 40), {"stack": View("obs", "-1:0")}
    with Sampler(batched([functools.partial(Counter, n) for n in lengths]), views=views) as sampler:
        rollouts = [sampler.collect(zeros, bound) for bound in (*8 * [Steps(1)], Episodes(1), Steps(3), Steps(50))]
    assert [r.steps for r in rollouts] == [sum(map(len, r)) for r in rollouts]
    assert min(sum(t["truncated"]) for t in rollouts[8]) == 1
    for i, n in enumerate(lengths):
        rows = [pair for rollout in rollouts for pair in pairs(rollout[i])]
        assert rows == [(k % n, k % n + 1) for k in range(len(rows))]
        stacks = np.concatenate([rollout[i]["stack"][..., 0] for rollout in rollouts])
        assert stacks.tolist() == [[max(obs - 1, 0), obs] for obs, _ in rows]


@pytest.mark.parametrize("steps", [2, 3])
def test_a_forced_reset(batched, steps):
    script = iter([Steps(steps), Reset(), Steps(2)])
    with Sampler(batched([Counter, Counter])) as sampler:
        trajectory = sampler.collect(zeros, lambda rollout: next(script, None))[1]
    assert pairs(trajectory) == EPISODE[:steps] + EPISODE[:2]
    assert trajectory["episode"].tolist() == steps * [0] + [1, 1]


def test_an_endings_info_belongs_to_its_row(batched):
    with Sampler(batched([Informative, Informative]), info_keys={"bonus": 0.0, "count": 0}) as sampler:
        trajectory = sampler.collect(zeros, Episodes(2))[1]
    assert trajectory["bonus"].tolist() == 2 * [0, 0, 7]
    assert trajectory["count"].tolist() == 2 * [1, 2.5, 3.5]
    assert pairs(trajectory) == 2 * EPISODE


@pytest.mark.parametrize("masks", ["obs", "info", "method"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_nested_spaces_and_masks_give_the_rows_of_single_environments(mode, masks):
    factories = 3 * [lambda: Strict(NESTED, HYBRID, masks)]
    with Sampler(SyncVectorEnv(factories, autoreset_mode=mode), seed=0) as sampler:
        rollout = sampler.collect(RandomActor(), Steps(60))
    with Sampler(factories, seed=0, backend="inline") as sampler:
        expected = sampler.collect(RandomActor(), Steps(60))
    for found, single in zip(rollout, expected, strict=True):
        assert found["truncated"].any()
        for name in ("obs", "next_obs", "mask", "action", "reward", "terminated", "truncated", "t", "episode"):
            leaves = (optree.tree_leaves(t[name]) for t in (found, single))
            for mine, theirs in zip(*leaves, strict=True):
                np.testing.assert_array_equal(mine, theirs[: len(found)], err_msg=name)


@pytest.mark.parametrize("masks", ["info", "method"])
def test_masks_of_an_sb3_vec_env(masks):
    obs, action = gymnasium.spaces.Dict(a=NESTED["position"]), gymnasium.spaces.MultiDiscrete([4, 3])
    with Sampler(DummyVecEnv(2 * [lambda: Strict(obs, action, masks)]), seed=0) as sampler:
        trajectory = sampler.collect(RandomActor(), Steps(100))[0]
    assert 0.5 < trajectory["mask"].mean() < 0.8


def test_a_mask_method_of_the_whole_batch_is_found_beneath_wrappers():
    class Masking(gymnasium.vector.VectorWrapper):
        def action_masks(self):
            return np.eye(2)

    env = gymnasium.wrappers.vector.RecordEpisodeStatistics(Masking(SyncVectorEnv([Counter, Counter])))
    with Sampler(env) as sampler:
        assert [set(t["action"]) for t in sampler.collect(RandomActor(), Steps(9))] == [{0}, {1}]


def test_a_mask_that_only_some_members_have_is_not_ignored():
    makers = [functools.partial(Strict, NESTED, HYBRID, masks) for masks in (None, "method", "info")]
    for other in makers[1:]:
        with pytest.raises(EnvError, match="action_mask"):
            Sampler(SyncVectorEnv([makers[0], other]))


def test_info_keys_need_not_be_text():
    env = SyncVectorEnv([lambda: Faulty(lambda result: result[4].update({7: 1.0, "x": 2.0}))])
    with Sampler(env, info_keys={"x": 0.0}) as sampler:
        assert sampler.collect(zeros, Steps(4))[0]["x"].tolist() == [0, 0, 2, 0]


def test_each_instance_keeps_its_own_mode():
    envs = [MAKERS[mode.value]([Counter]) for mode in AutoresetMode]
    for env in envs:
        with Sampler(env) as sampler:
            assert pairs(sampler.collect(zeros, Episodes(2))[0]) == 2 * EPISODE


def test_members_in_processes_of_their_own():
    with Sampler(lambda: AsyncVectorEnv([Counter, Counter], context="spawn")) as sampler:
        assert pairs(sampler.collect(zeros, Episodes(2))[1]) == 2 * EPISODE


def test_a_natively_vectorised_environment_with_wrappers():
    env = gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    env = gymnasium.wrappers.vector.ClipReward(gymnasium.wrappers.vector.RecordEpisodeStatistics(env), 0, 0.5)
    with Sampler(env, seed=0) as sampler:
        rollout = sampler.collect(noisy, Episodes(3))
    assert set(rollout[0]["reward"]) == {0.5}
    lengths = rollout[0]["t"][rollout[0]["terminated"]] + 1
    assert [(e.reward, e.length) for e in rollout.episodes if e.env == 0] == [(n, n) for n in lengths]


def test_ppo_learns_from_uneven_trajectories(batched):
    with PPO("MlpPolicy", batched([Counter, lambda: Counter(1)]), n_steps=1, n_epochs=1, frame_stack=2) as model:
        assert model.learn(30).num_timesteps >= 30
        assert model.n_envs == 2
    assert rollick.evaluate(model, batched([Counter, lambda: Counter(1)]), 5).returns.tolist() == [3, 3, 3, 1, 1]


def test_faults(batched):
    with Sampler(batched([Counter, lambda: Faulty(explode)])) as sampler, pytest.raises(EnvError, match="melted"):
        sampler.collect(zeros, Steps(5))
    with Sampler(batched(2 * [lambda: Script(([0, 1, np.nan], [0, 0], "both"))])) as sampler:  # noqa: SIM117
        with pytest.raises(EnvError, match="Environment 0, at step 1: obs holds nan"):
            sampler.collect(zeros, Steps(5))
    with pytest.raises(ConfigError, match="must be the only one"):
        Sampler(lambda: batched([Counter]), 2)


def test_vec_normalize_gives_its_values_and_the_log_has_true_returns():
    env = VecNormalize(VecFrameStack(make_vec_env(Counter, 2), 2), gamma=0.9)
    with Sampler(env) as sampler:
        sampler.collect(zeros, Episodes(5))
        env.training = False
        sampler.reset()
        rollout = sampler.collect(zeros, Episodes(1))
    np.testing.assert_allclose(env.unnormalize_obs(rollout[0]["next_obs"]), [[0, 1], [1, 2], [2, 3]], atol=1e-5)
    np.testing.assert_allclose(rollout[0]["reward"], env.normalize_reward(np.ones(3)), rtol=1e-6)
    assert [e.reward for e in rollout.episodes] == [3, 3]


def assert_cartpole_physics(rollout):
    """Each next position follows from the row's own position and speed, so a reset's observation would stand out."""
    for t in rollout:
        np.testing.assert_allclose(t["next_obs"][:, 0], t["obs"][:, 0] + 0.02 * t["obs"][:, 1], atol=1e-6)
        assert (t["reward"] == 1).all()
        assert (abs(t["obs"][t["t"] == 0]) <= 0.05).all()


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpool():
    envpool = pytest.importorskip("envpool", reason="EnvPool is built for Linux")
    with Sampler(envpool.make_gymnasium("CartPole-v1", num_envs=3, seed=0, max_episode_steps=15), seed=0) as sampler:
        assert (sampler.n_envs, sampler.observation_space.shape) == (3, (4,))
        rollout = sampler.collect(noisy, Episodes(8))
        sampler.reset()
        assert sampler.collect(noisy, Steps(2))[0]["t"].tolist() == [0, 1]
    assert_cartpole_physics(rollout)
    assert any(t["terminated"].any() for t in rollout)
    assert all(set(t["t"][t["truncated"]]) == {14} for t in rollout)
    with PPO("MlpPolicy", lambda: envpool.make_gymnasium("Pendulum-v1", num_envs=2), n_steps=32) as model:
        assert model.learn(64).num_updates == 10
    with pytest.raises(ConfigError, match="Unset batch_size"):
        Sampler(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))


def test_ales_own_vector_environment_gives_the_same_rows_in_both_modes():
    options = {"max_num_frames_per_episode": 60, "noop_max": 0, "repeat_action_probability": 0.0, "num_threads": 1}
    envs = [ale_py.vector_env.AtariVectorEnv("pong", 2, autoreset_mode=m, **options) for m in ("NextStep", "SameStep")]
    found = []
    for env in envs:
        with Sampler(env, seed=0) as sampler:
            found.append(sampler.collect(zeros, Episodes(2))[1])
    for trajectory in found:
        assert trajectory["truncated"].sum() == 2
        # ALE stacks four frames itself, so each next observation overlaps the row's own.
        np.testing.assert_array_equal(trajectory["next_obs"][:, :3], trajectory["obs"][:, 1:])
    np.testing.assert_array_equal(found[0]["next_obs"], found[1]["next_obs"])
