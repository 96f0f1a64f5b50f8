"""Batched environments that don't do what they seem to, or whose interface is their own."""

import functools
import warnings

import ale_py
import numpy as np
import pettingzoo
import pytest
import supersuit
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as wrappers
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize
from toys import Counter, zeros
from worlds import Faulty, Informative, explode, pairs

from rollick import PPO, EnvError, Episodes, Sampler, Steps
from rollick.sampling.actors import RandomActor

EPISODE = [(0, 1), (1, 2), (2, 3)]
LENGTHS = (2, 5, 7)


def counters(mode):
    return SyncVectorEnv([functools.partial(Counter, n) for n in LENGTHS], autoreset_mode=mode)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", AutoresetMode)
def test_statistics_of_the_whole_batch_are_true_in_every_mode(mode):
    recording = wrappers.RecordEpisodeStatistics(counters(mode))
    with Sampler(wrappers.TransformReward(recording, lambda reward: 3 * reward - 1)) as sampler:
        rollout = sampler.collect(zeros, Episodes(3))
    assert {(e.env, e.reward, e.length) for e in rollout.episodes} == {(i, n, n) for i, n in enumerate(LENGTHS)}
    assert set(recording.return_queue) == set(LENGTHS)
    assert set(rollout[0]["reward"]) == {2}


def test_normalize_reward_keeps_a_running_return_when_another_member_is_reset():
    env = wrappers.NormalizeReward(counters(AutoresetMode.DISABLED), gamma=0.5)
    with Sampler(env) as sampler:
        sampler.collect(zeros, Steps(4))
    assert env.accumulated_reward.tolist() == [0, 1.875, 1.875]


def test_statistics_that_miss_steps_are_not_believed():
    class Forgetful(wrappers.RecordEpisodeStatistics):
        def step(self, actions):
            self.episode_returns[:] = self.episode_lengths[:] = 0
            return super().step(actions)

    with Sampler(Forgetful(counters(AutoresetMode.NEXT_STEP))) as sampler:  # noqa: SIM117
        with pytest.warns(UserWarning, match="reports 1 steps for an episode of 2") as caught:
            rollout = sampler.collect(zeros, Episodes(2))
    assert len(caught) == 1
    assert {(e.env, e.reward, e.length) for e in rollout.episodes} == {(i, n, n) for i, n in enumerate(LENGTHS)}


class Native(VectorEnv):
    """Two counters that are reset in the step that ends their episode. Its `reset` knows no "reset_mask"."""

    num_envs = 2
    single_observation_space = Counter.observation_space
    single_action_space = Counter.action_space

    def __init__(self, mode=None, lengths=(3, 3), reward=1.0, final_key=None):
        self.metadata = {} if mode is None else {"autoreset_mode": mode}
        self.lengths, self.reward, self.final_key = np.array(lengths), reward, final_key

    def reset(self, *, seed=None, options=None):
        self.counts = np.zeros((2, 1), np.float32)
        return self.counts.copy(), {}

    def step(self, actions):
        self.counts += 1
        ended = self.counts[:, 0] == self.lengths
        info = {self.final_key: self.counts.copy(), "count": self.counts[:, 0].copy()} if self.final_key else {}
        self.counts[ended] = 0
        return self.counts.copy(), np.full(2, self.reward), ended, np.zeros(2, bool), info


@pytest.mark.filterwarnings("ignore:Native has no metadata")
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize(
    ("arguments", "found"), [({}, "gave the reward 1.0"), ({"lengths": (1, 1), "reward": 0}, "ended an episode")]
)
def test_a_step_is_not_dropped_as_a_reset(mode, arguments, found):
    with Sampler(Native(mode, **arguments)) as sampler, pytest.raises(EnvError, match=f"{found}.*SAME_STEP"):
        sampler.collect(zeros, Steps(5))


def test_an_undeclared_mode_is_announced_and_a_final_observation_refutes_it():
    with pytest.warns(UserWarning, match=r"Native has no metadata\['autoreset_mode'\]"):
        sampler = Sampler(Native(reward=0, final_key="final_obs"))
    with sampler, pytest.raises(EnvError, match=r"Environment 0, at step 2: info has 'final_obs'.*SAME_STEP"):
        sampler.collect(zeros, Steps(3))


@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
def test_a_declared_same_step_environment_keeps_every_step(key):
    with Sampler(Native(AutoresetMode.SAME_STEP, final_key=key), info_keys={"count": 0.0}) as sampler:
        trajectory = sampler.collect(zeros, Steps(6))[1]
    assert pairs(trajectory) == 2 * EPISODE
    assert trajectory["count"].tolist() == 2 * [1, 2, 3]


def test_a_reset_that_ignores_its_mask_is_announced():
    with (
        Sampler(Native(AutoresetMode.DISABLED, (2, 5))) as sampler,
        pytest.warns(UserWarning, match="outside the mask"),
    ):
        sampler.collect(zeros, Steps(2))


def breakout(**options):
    return ale_py.vector_env.AtariVectorEnv("breakout", 2, num_threads=1, noop_max=0, **options)


def fire(batch):
    return zeros(batch) + 1


def test_ales_lost_life_is_not_taken_for_a_reset():
    with Sampler(breakout(life_loss_info=True), seed=0) as sampler, pytest.raises(EnvError, match="life_loss_info"):
        sampler.collect(fire, Episodes(2))

    env = breakout(life_loss_info=True, autoreset_mode="SameStep")
    with Sampler(env, seed=0, info_keys={"lives": 0}) as sampler:
        found = sampler.collect(fire, Episodes(6))[0]
    (ends,) = np.nonzero(found["terminated"])
    assert found["lives"][ends[:4]].tolist() == [4, 3, 2, 1]
    np.testing.assert_array_equal(found["next_obs"][:, :3], found["obs"][:, 1:])
    np.testing.assert_array_equal(found["next_obs"][ends[:4]], found["obs"][ends[:4] + 1])
    assert not found["obs"][ends[4] + 1, :3].any()  # the new game's stack has one frame


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ales_episodic_life_does_reset(mode):
    with Sampler(breakout(episodic_life=True, autoreset_mode=mode), seed=0) as sampler:
        found = sampler.collect(fire, Episodes(3))[0]
    np.testing.assert_array_equal(found["next_obs"][:, :3], found["obs"][:, 1:])
    assert not found["obs"][found["t"] == 0, :3].any()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_infos_as_a_list(mode):
    env = wrappers.RecordEpisodeStatistics(SyncVectorEnv([Informative, Informative], autoreset_mode=mode))
    env = wrappers.DictInfoToList(wrappers.ClipReward(env, 0, 0.5))
    with Sampler(env, info_keys={"bonus": 0.0}) as sampler:
        rollout = sampler.collect(zeros, Episodes(2))
    assert pairs(rollout[1]) == 2 * EPISODE
    assert rollout[1]["bonus"].tolist() == 2 * [0, 0, 7]
    assert [e.reward for e in rollout.episodes] == 4 * [3]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda result: result[1:], r"step\(\) must return"), (lambda result: (*result[:4], [{}]), "a list of 2 dicts")],
)
def test_a_misshapen_result_is_named(spoil, message):
    env = Native(AutoresetMode.SAME_STEP)
    env.step = lambda actions: spoil(Native.step(env, actions))
    with Sampler(env) as sampler, pytest.raises(EnvError, match=message):
        sampler.collect(zeros, Steps(1))


@pytest.mark.parametrize("batched", [SyncVectorEnv, DummyVecEnv])
def test_the_environments_exception_is_the_cause(batched):
    env = batched([Counter, lambda: Faulty(explode)])
    with Sampler(env) as sampler, pytest.raises(EnvError) as in_step:
        sampler.collect(zeros, Steps(5))
    with Sampler(env) as sampler:
        env.envs[0].reset = explode_on_keywords
        with pytest.raises(EnvError) as in_reset:
            sampler.reset()
    with pytest.raises(EnvError) as at_start:
        Sampler(env)
    assert [type(caught.value.__cause__) for caught in (in_step, in_reset, at_start)] == 3 * [ZeroDivisionError]


def explode_on_keywords(**_):
    explode()


BATCHES = {mode.value: functools.partial(SyncVectorEnv, autoreset_mode=mode) for mode in AutoresetMode}
BATCHES["SB3"] = DummyVecEnv


@pytest.mark.parametrize("kind", BATCHES)
def test_an_episode_has_the_info_of_its_last_step(kind):
    with Sampler(BATCHES[kind]([Informative, Informative]), info_keys={"count": 0.0, "other": -1}) as sampler:
        episodes = sampler.collect(zeros, Episodes(2)).episodes
    assert [episode.info for episode in episodes] == 4 * [{"count": 3.5, "other": -1}]


class Careless(Counter):
    """Draws from NumPy's global generator."""

    def reset(self, **options):
        super().reset(**options)
        return np.float32([np.random.random()]), {}

    def step(self, action):
        return np.float32([np.random.random()]), *super().step(action)[1:]


@pytest.mark.parametrize("kind", BATCHES)
def test_global_random_numbers_follow_the_seed(kind):
    before = np.random.get_state()[1:3]
    found = []
    for seed in (0, 0, 1):
        with Sampler(BATCHES[kind]([Careless, Careless]), seed=seed) as sampler:
            found.append([pairs(trajectory) for trajectory in sampler.collect(zeros, Steps(8))])
    assert found[0] == found[1] != found[2]
    np.testing.assert_equal(np.random.get_state()[1:3], before)


class Duet(pettingzoo.ParallelEnv):
    """Two agents count to three, from a random number in the second element. Only the first is then terminated.

    The mask in `info` allows one action: the count's parity. Any other raises.
    """

    metadata = {"name": "duet"}  # noqa: RUF012
    possible_agents = ["first", "second"]  # noqa: RUF012
    render_mode = None

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents, self.count, self.drawn = list(self.possible_agents), 0, self.rng.random()
        return self.show()

    def show(self):
        obs = {agent: np.float32([self.count, self.drawn]) for agent in self.possible_agents}
        return obs, {agent: {"action_mask": np.arange(2) == self.count % 2} for agent in self.possible_agents}

    def step(self, actions):
        assert list(actions.values()) == 2 * [self.count % 2]
        self.count += 1
        over = self.count == 3
        obs, infos = self.show()
        terminated, truncated = {"first": over, "second": False}, {"first": False, "second": over}
        return obs, {"first": 1.0, "second": 2.0}, terminated, truncated, infos


def concatenated(base_class):
    return supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(Duet()), 2, base_class=base_class)


SUPERSUIT = {
    "one game": lambda: supersuit.pettingzoo_env_to_vec_env_v1(Duet()),
    "gymnasium": lambda: concatenated("gymnasium"),
    "sb3": lambda: concatenated("stable_baselines3"),
    "monitored": lambda: VecMonitor(concatenated("stable_baselines3")),
    "normalised": lambda: VecNormalize(concatenated("stable_baselines3"), norm_obs=False),
}


@pytest.mark.parametrize("form", SUPERSUIT)
def test_supersuit_keeps_flags_masks_and_seeds(form):
    rollouts = []
    for seed in (0, 0, 1):
        with warnings.catch_warnings(action="ignore"):  # of SB3, about the adapter's render_mode
            env = SUPERSUIT[form]()
        with Sampler(env, seed=seed) as sampler:
            rollouts.append(sampler.collect(RandomActor(), Episodes(2)))
    first, second = rollouts[0][0], rollouts[0][1]
    assert pairs(first) == pairs(second) == 2 * EPISODE
    assert first["terminated"].tolist() == second["truncated"].tolist() == 2 * [0, 0, 1]
    assert not (first["truncated"] | second["terminated"]).any()
    assert second["next_mask"][:3].tolist() == [[0, 1], [1, 0], [1, 1]]
    assert {(e.env % 2, e.reward, e.length) for e in rollouts[0].episodes} == {(0, 3, 3), (1, 6, 3)}
    drawn = [rollout[0]["obs"][:, 1].tolist() for rollout in rollouts]
    assert drawn[0] == drawn[1] != drawn[2]


def test_ppo_trains_on_supersuit_and_leaves_it_as_it_was():
    env = concatenated("stable_baselines3")
    inner = env.venv
    with PPO("MlpPolicy", env, n_steps=8, batch_size=16, n_epochs=1, seed=0) as model:
        assert model.learn(32).num_timesteps == 32
    assert env.venv is inner


@pytest.mark.parametrize("base_class", ["gymnasium", "stable_baselines3"])
def test_supersuit_in_processes_of_its_own(base_class):
    games = supersuit.pettingzoo_env_to_vec_env_v1(Duet())
    env = supersuit.concat_vec_envs_v1(games, 3, num_cpus=2, base_class=base_class)
    try:
        with Sampler(env, seed=0) as sampler:
            rollout = sampler.collect(RandomActor(), Episodes(2))
    finally:
        env.unwrapped.graceful_shutdown_timeout = 0
        env.close()
    assert [pairs(trajectory) for trajectory in rollout] == 6 * [2 * EPISODE]
    assert [trajectory["truncated"].sum() for trajectory in rollout] == 3 * [0, 2]
