"""The preprocessing of Atari games, and their saved state."""

import numpy as np
import pytest
from toys import assert_same_weights

import rollick
from rollick import PPO, Sampler, Steps
from rollick.envs.source import IdFactory
from rollick.envs.states import OwnState
from rollick.sampling.actors import RandomActor


def test_rows_have_lives_and_clipped_rewards_and_the_log_has_whole_games():
    with Sampler("ALE/SpaceInvaders-v5", seed=0) as sampler:
        rollout = sampler.collect(RandomActor(), lambda rollout: None if rollout.episodes else Steps(50))
    trajectory, game = rollout[0], rollout.episodes[0]
    assert (trajectory["obs"].shape[1:], trajectory["obs"].dtype) == ((84, 84, 1), np.uint8)
    last = np.flatnonzero(trajectory["terminated"])[2]
    assert game.length == last + 1 + 3  # each of the three lives starts with a press of FIRE, which is no row
    assert set(trajectory["reward"]) == {0, 1}
    assert game.reward >= 5 * trajectory["reward"][: last + 1].sum()  # an invader is worth 5 or more


def test_an_agent_stacks_four_frames_that_are_stored_once():
    class Look(rollick.Callback):
        def on_rollout_end(self, rollout):
            self.trajectory = rollout[0]

    look = Look()
    with PPO("CnnPolicy", "ALE/Pong-v5", n_steps=16, n_epochs=1, seed=0) as model:
        model.learn(16, look).save("pong")
    assert look.trajectory["frames"].shape == (16, 4, 84, 84, 1)
    assert look.trajectory._table.layout.width < 84 * 84 + 128
    loaded = rollick.load("pong")
    assert loaded.frame_stack == 4
    action, _ = loaded.predict(look.trajectory["obs"][0], episode_start=True)
    assert model.action_space.contains(action)


def test_an_id_in_the_older_form_in_a_worker_process():
    with Sampler("BreakoutNoFrameskip-v4", backend="process", seed=0) as sampler:
        assert sampler.collect(RandomActor(), Steps(3))[0]["obs"].shape == (3, 84, 84, 1)


@pytest.mark.parametrize(("name", "stickiness"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0)])
def test_actions_stick_as_often_as_the_id_says(name, stickiness):
    env = IdFactory.find(name)()
    assert env.get_wrapper_attr("repeat_action_probability") == stickiness
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0


def test_a_games_state_carries_over_to_another_emulator_at_any_step():
    envs = [IdFactory.find("ALE/Breakout-v5")() for _ in range(2)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    rng, games = np.random.default_rng(0), 0
    for _ in range(60):
        if any(envs[1].step(rng.integers(4))[2:4]):
            envs[1].reset()
        assert OwnState(envs[1]).set(OwnState(envs[0]).get())
        envs[1].np_random.bit_generator.state = envs[0].np_random.bit_generator.state
        for action in rng.integers(4, size=7):
            first, second = (env.step(action) for env in envs)
            np.testing.assert_equal(first[:4], second[:4])
            if "episode" in first[4]:
                games += 1
                assert [first[4]["episode"][key] for key in "rl"] == [second[4]["episode"][key] for key in "rl"]
            if first[2]:
                np.testing.assert_array_equal(*(env.reset()[0] for env in envs))
    assert games


@pytest.mark.filterwarnings("error")
def test_a_run_resumes_exactly():
    class Stop(rollick.Callback):
        def on_update(self, update):
            return self.model.num_timesteps < 48

    def model():
        options = {"policy_kwargs": {"net_arch": [4]}, "frame_stack": 2}
        return PPO("MlpPolicy", "ALE/Breakout-v5", n_steps=24, n_epochs=1, seed=0, **options)

    assert model().learn(96, Stop(), checkpoint_dir="run", checkpoint_every=24).num_timesteps == 48
    assert_same_weights(model().learn(96, checkpoint_dir="run", checkpoint_every=24), model().learn(96))
