import numpy as np

import rollick
from rollick import PPO, Sampler, Steps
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
