"""Replay in chunks, for policies with memory."""

import collections

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from replay_toys import Wander, wander_with_reals
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import rollick
from rollick import ConfigError, View
from rollick.kernels import replay
from rollick.kernels.chunks import draw_chunks

GAMMA = 0.5
SMALL = {"lstm_hidden_size": 5, "net_arch": [6]}


class Numbered(gymnasium.Env):
    """It shows its episode's random name and length, and the step. Episodes of even length terminate."""

    observation_space = spaces.Box(0, 1e6, (3,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name = self.np_random.integers(1_000_000)
        self.length = self.np_random.choice([1, 2, 3, 12, 13])
        self.t = 0
        return self.shown(), {}

    def step(self, action):
        self.t += 1
        is_over = self.t == self.length
        return self.shown(), float(self.t), is_over and self.t % 2 == 0, is_over and self.t % 2 == 1, {}

    def shown(self):
        return np.float32([self.name, self.length, self.t])


def watched(check, env, steps, **settings):
    """A DQN with memory that has called `check(model, batch)` on each minibatch, and has never changed a weight."""

    class Watched(rollick.DQN):
        def loss(self, batch):
            check(self, batch)
            return super().loss(batch)

    settings = {"batch_size": 23, "max_seq_len": 5, "burn_in": 3, "learning_starts": 0, "train_freq": 3} | settings
    model = Watched(
        "MlpLstmPolicy", env, engine="torch", seed=0, learning_rate=0, gamma=GAMMA, policy_kwargs=SMALL, **settings
    )
    model.learn(steps)
    assert model.num_updates > 10
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n_steps": 3, "n_envs": 2, "buffer_size": 40, "prioritized_replay": True},
        {"burn_in": 0, "max_seq_len": 23, "buffer_size": 9, "n_steps": 2, "frame_stack": 3},
    ],
)
def test_every_row_is_real_and_has_its_place_in_a_run_of_its_episode(settings):
    n_steps = settings.get("n_steps", 1)

    def check(model, batch):
        steps, places = batch.unroll
        assert batch.next.unroll.steps is steps
        assert batch.opens is None
        for name in batch:
            assert torch.equal(steps[name][places], batch[name])
            assert torch.equal(steps[name][batch.next.unroll.places], batch.next[name])
        states = steps["obs"].numpy()
        goes_on = steps.opens[1:].numpy() == 0
        assert steps.opens[0] == 1
        assert (np.diff(states, axis=0)[goes_on] == [0, 0, 1]).all()

        run = steps.opens.cumsum(0)
        assert torch.equal(run[places], run[batch.next.unroll.places])
        for (_, length, t), (_, _, end), reward, discount in zip(
            batch["obs"].tolist(), batch.next["obs"].tolist(), batch.rewards, batch.discounts, strict=True
        ):
            assert t < end <= min(t + n_steps, length)
            assert reward == sum(GAMMA**k * (t + k + 1) for k in range(int(end - t)))
            assert discount == (0 if end == length and length % 2 == 0 else GAMMA ** (end - t))

    watched(check, Numbered, 150, **settings)


def test_a_chunk_begins_with_as_much_burn_in_as_its_episode_has():
    def check(model, batch):
        steps, places = batch.unroll
        assert len(steps["obs"]) == 23 + 5 * (3 + 1)
        for chunk in range(5):
            first_step = chunk * (5 + 3 + 1)
            assert steps.opens[first_step] == 1
            assert places[5 * chunk] - first_step == min(3, batch["obs"][5 * chunk, 2])

    watched(check, Numbered, 60)


def test_unrolling_unchanged_weights_gives_the_states_that_acting_stored():
    def check(model, batch):
        policy = model.policy
        for some in (batch, batch.next):
            one_step = policy.q_net(policy.encoded_inputs(dict(some)), some.get("mask"), None)
            torch.testing.assert_close(policy.network_outputs(some, target=False), one_step)

    watched(check, Wander, 120, n_envs=2, n_steps=2, buffer_size=50, views={"last": View("action", -1)})


def test_under_a_vec_normalize_the_steps_are_normalised_like_the_rows():
    def check(model, batch):
        steps, places = batch.unroll
        assert torch.equal(steps["obs"][places], batch["obs"])
        assert steps["obs"].abs().max() <= 10

    watched(check, VecNormalize(DummyVecEnv([Numbered])), 40)


def test_the_last_step_of_an_episode_is_drawn_as_often_as_any_other_with_that_past():
    model = watched(lambda *_: None, Numbered, 1200, train_freq=100, max_seq_len=4)
    buffer = model.replay_buffer
    drawn = replay.blank_draw(40_000, chunk_length=4, burn_in=3)
    draw_chunks(buffer.ring, 1, buffer.terms, drawn)
    obs = buffer.table["obs"]
    stored = np.flatnonzero(buffer.table["_state"] == 3)
    # An episode's length is decided apart from all before it. So among first steps, a fifth each should have each.
    shares = []
    for rows in (stored, drawn.rows):
        lengths = collections.Counter(obs[rows][obs[rows, 2] == 0, 1].tolist())
        shares.append([lengths[length] / lengths.total() for length in (1, 2, 3, 12, 13)])
    np.testing.assert_allclose(shares[1], shares[0], atol=0.02)
    assert len(np.unique(drawn.rows)) > 0.99 * len(stored)


def test_a_chunk_has_the_importance_weight_of_its_first_row():
    model = watched(lambda *_: None, Numbered, 60, prioritized_replay=True)
    buffer = model.replay_buffer
    drawn = replay.blank_draw(40, chunk_length=2, burn_in=1)
    draw_chunks(buffer.ring, 1, buffer.terms, drawn)
    priorities = buffer.ring.tree[len(buffer.ring.tree) // 2 + drawn.rows[::2]]
    expected = (priorities / priorities.min()) ** -buffer.terms[replay.BETA]
    assert len(set(expected)) > 5
    np.testing.assert_allclose(drawn.weight[::2], expected)
    is_second_row = drawn.chunks.place[1::2] == drawn.chunks.place[::2] + 1
    np.testing.assert_allclose(drawn.weight[1::2][is_second_row], expected[is_second_row])


@pytest.mark.parametrize(("name", "env"), [("DQN", Wander), ("SAC", wander_with_reals)])
def test_both_engines_take_the_same_steps_on_chunks(name, env):
    settings = {"n_steps": 3, "prioritized_replay": True, "frame_stack": 2, "n_envs": 2, "seed": 0, "normalize": True}
    settings |= {"batch_size": 70, "max_seq_len": 6, "burn_in": 2, "train_freq": 40, "gradient_steps": 4}
    weights = []
    for engine in ("torch", "fused"):
        model = getattr(rollick, name)(
            "MlpLstmPolicy", env, engine=engine, learning_starts=79, policy_kwargs=SMALL, **settings
        )
        model.learn(80)
        assert model.num_updates == 4
        weights.append(model.policy.state_dict())
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)


def test_settings_of_chunks_that_would_do_nothing_or_cant_be_met_are_refused():
    with pytest.raises(ConfigError, match="burn_in=3 has an effect only with a policy with memory"):
        rollick.DQN("MlpPolicy", burn_in=3)
    with pytest.raises(ConfigError, match="doesn't fit in a minibatch"):
        rollick.SAC("MlpLstmPolicy", batch_size=8)
    with pytest.raises(ConfigError, match="Lower batch_size or burn_in"):
        rollick.DQN("MlpLstmPolicy", Numbered, burn_in=10**12)
    assert rollick.DQN("MlpLstmPolicy").batch_size == 256
    with pytest.raises(ConfigError, match="replace would leave"):
        watched(lambda _, batch: batch.replace(obs=batch["obs"]), Numbered, 10)
