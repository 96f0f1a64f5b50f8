"""The last step's `info_keys` reach the finished episode, which stays a tuple of five."""

import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rollick import Episode, Episodes, Sampler


class Counting(gymnasium.Env):
    """Episodes of three steps. It reuses one array in its infos."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.place = np.zeros(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        self.place[:] = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        self.place += (1, 2)
        return self.t, 1.0, self.t == 3, False, {"cost": self.t / 10, "place": self.place, "other": 1}


@pytest.mark.parametrize("env", [Counting, lambda: gymnasium.vector.SyncVectorEnv([Counting])])
def test_an_episode_has_its_last_steps_values(env):
    with Sampler(env, info_keys={"cost": 0.0, "place": np.zeros(2), "rare": -1.0}) as sampler:
        (episode,) = sampler.collect("random", Episodes(1)).episodes
    np.testing.assert_equal(episode.info, {"cost": 0.3, "place": [3, 6], "rare": -1.0})
    assert episode == (0, None, 3.0, 3, None)
    assert repr(episode) == "Episode(env=0, agent=None, reward=3.0, length=3, success=None)"
    assert pickle.loads(pickle.dumps(episode)).info["cost"] == 0.3


def test_a_games_episodes_have_them_too():
    with Sampler("classic/tictactoe-v3", info_keys={"rare": 2.0}) as sampler:
        episodes = sampler.collect("random", Episodes(1)).episodes
    assert [episode.info for episode in episodes] == [{"rare": 2.0}] * 2


def test_without_keys_each_episode_has_an_empty_dict_of_its_own():
    Episode(0, None, 1.0, 1).info["mine"] = 1
    assert Episode(0, None, 1.0, 1).info == {}
