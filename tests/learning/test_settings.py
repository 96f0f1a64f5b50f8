"""Arguments of SB3's that change nothing here, and `info_keys`."""

import warnings

import gymnasium as gym
import pytest
import torch

import rollick
from rollick import DQN, PPO, SAC, ConfigError


def test_values_that_ask_for_nothing_pass_in_silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        SAC(replay_buffer_class=None, replay_buffer_kwargs={}, optimize_memory_usage=False, _init_setup_model=True)
        PPO(rollout_buffer_class=None, rollout_buffer_kwargs=None)


def test_harmless_arguments_warn_and_others_are_refused():
    with pytest.warns(UserWarning, match="ignores optimize_memory_usage=True"):
        DQN(optimize_memory_usage=True)
    with pytest.warns(UserWarning, match="ignores optimize"), pytest.warns(UserWarning, match="bootstraps at time"):
        DQN(optimize_memory_usage=True, replay_buffer_kwargs={"handle_timeout_termination": False})
    with pytest.raises(ConfigError, match="replay_buffer_class"):
        DQN(replay_buffer_class=dict)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_cuda_without_a_gpu_is_the_cpu():
    with pytest.warns(UserWarning, match="finds no GPU"):
        model = PPO("MlpPolicy", "CartPole-v1", device="cuda")
    assert (model.device.type, model.engine) == ("cpu", "fused")


@pytest.mark.skipif(torch.backends.mps.is_built(), reason="this torch has Apple's backend")
def test_a_device_that_torch_lacks_is_refused_in_whole_sentences():
    with pytest.raises(ConfigError, match=r"^device='mps' can't be used here: .* 'MPS' backend\. Use 'cpu'\.$"):
        PPO("MlpPolicy", "CartPole-v1", device="mps")


class Climbing(gym.Env):
    """Episodes of five steps, in which the height rises by two a step."""

    observation_space = gym.spaces.Discrete(6)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        at_the_top = {"top": True} if self.steps == 5 else {}
        return self.steps, 0.0, self.steps == 5, False, {"height": 2.0 * self.steps, **at_the_top}


class Noting(rollick.Callback):
    def __init__(self):
        self.heights, self.infos, self.logged = [], [], []

    def on_rollout_end(self, rollout):
        self.heights += rollout[0]["height"].tolist()

    def on_episode_end(self, episode):
        self.infos.append(episode.info)

    def on_rollout_start(self):
        self.logged.append(self.model.logger.name_to_value.get("rollout/info/height"))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (PPO, {"n_steps": 10, "backend": "inline"}),
        (PPO, {"n_steps": 10, "backend": "process"}),
        (DQN, {"train_freq": 10, "learning_starts": 5, "backend": "inline"}),
    ],
)
def test_info_keys_reach_rollouts_episodes_and_logs(algorithm, settings):
    noting, keys = Noting(), {"height": 0.0, "top": False}
    with algorithm("MlpPolicy", lambda: Climbing(), n_envs=2, info_keys=keys, seed=0, **settings) as model:
        model.learn(40, noting, checkpoint_dir="run")
    assert noting.heights == [2, 4, 6, 8, 10] * 4
    assert noting.infos == [{"height": 10, "top": True}] * 8
    assert model.ep_info_buffer[-1] == {"r": 0, "l": 5, "height": 10, "top": True}
    assert noting.logged == [None, 10]  # with no log output either
    assert model.logger.name_to_value["rollout/info/top"] == 1

    with algorithm(
        "MlpPolicy", Climbing, n_envs=2, info_keys=keys, seed=0, **settings | {"backend": "inline"}
    ) as again:
        assert again.learn(40, checkpoint_dir="run").logger.name_to_value["rollout/info/height"] == 10
