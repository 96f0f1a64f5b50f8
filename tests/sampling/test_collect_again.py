"""In `collect_again`, a lone inline worker repeats its job without an exchange. That must change only the time."""

import gymnasium
import numpy as np
import pytest
from toys import Counter, zeros
from worlds import pairs

from rollick import A2C, DQN, PPO, SAC, Callback, EnvError, Sampler, Steps
from rollick.envs.player_map import ONE_PLAYER
from rollick.sampling.actors import as_actor
from rollick.sampling.storage import Storage

CASES = {
    "dqn": (DQN, "MlpPolicy", "CartPole-v1", {"frame_stack": 2, "n_steps": 3, "target_update_interval": 50}),
    "sac": (SAC, "MlpPolicy", "Pendulum-v1", {"batch_size": 8, "policy_kwargs": {"net_arch": [8]}}),
    "a2c": (A2C, "MlpGruPolicy", "CartPole-v1", {"normalize": True, "policy_kwargs": {"lstm_hidden_size": 4}}),
    "ppo": (PPO, "MlpPolicy", "Taxi-v4", {"n_steps": 300, "n_epochs": 1}),
}


class Meddler(Callback):
    """Does what must end the repeating: it changes the bound, and has the environments reset."""

    def on_update(self, update):
        if update.gradient_steps and self.model.num_updates % 7 == 0:
            self.model.parts.environments.sampler.reset()
            if isinstance(self.model, A2C):
                self.model.n_steps += 1


@pytest.fixture
def exchanges(monkeypatch):
    """A list that takes the job of every exchange."""
    jobs = []
    exchange = Storage.exchange

    def noting(self, actor_set, job, rollout):
        jobs.append(job)
        return exchange(self, actor_set, job, rollout)

    monkeypatch.setattr(Storage, "exchange", noting)
    return jobs


@pytest.mark.parametrize("meddles", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_it_trains_to_the_same_bits_as_exchanges_do(case, meddles, exchanges):
    algorithm, policy, env, settings = CASES[case]
    found = []
    n_exchanges = {}
    for backend in ("thread", "inline"):
        exchanges.clear()
        with algorithm(policy, env, n_envs=2, backend=backend, seed=0, **settings) as model:
            model.learn(1500, Meddler() if meddles else None)
            found.append((model.policy.copy_of_weights(), model.ep_info_buffer, model.num_timesteps))
        n_exchanges[backend] = len(exchanges)
    assert n_exchanges["inline"] < n_exchanges["thread"]
    np.testing.assert_equal(*found)


@pytest.mark.parametrize(
    ("actor", "placement", "n_exchanges"),
    [
        ("random", {"backend": "inline"}, 1),
        ("random", {"backend": "inline", "n_workers": 2}, 3),
        ("random", {"backend": "thread", "n_workers": 1}, 3),
        (zeros, {"backend": "inline"}, 3),  # a function may bring a new column
    ],
)
def test_each_call_has_only_its_own_rows_and_episodes(actor, placement, n_exchanges, exchanges):
    actors = [as_actor(actor)]
    bound = Steps(2)
    found = []
    with Sampler(lambda: Counter(3), 2, **placement) as sampler:
        for _ in range(3):
            rollout = sampler.collect_again(actors, bound, ONE_PLAYER)
            found.append((pairs(rollout[1]), rollout.steps, [episode.env for episode in rollout.episodes]))
    assert found == [([(0, 1), (1, 2)], 4, []), ([(2, 3), (0, 1)], 4, [0, 1]), ([(1, 2), (2, 3)], 4, [0, 1])]
    assert len(exchanges) == n_exchanges
    assert rollout.tables[0].n_finals == 2


def test_an_instance_that_another_sampler_has_stepped_is_reset_first():
    env = gymnasium.make("Pendulum-v1")
    lengths = []

    class Borrower(Callback):
        def on_update(self, update):
            if self.model.num_updates == 5:
                with Sampler(env) as other:
                    other.collect("random", Steps(50))

        def on_episode_end(self, episode):
            lengths.append(episode.length)

    A2C("MlpPolicy", env, seed=0).learn(300, Borrower())
    assert lengths == [200]


def test_a_failure_names_its_step_and_ends_the_sampler():
    def make():
        steps = iter(range(99))
        return gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda r: r / (next(steps) != 42))

    model = A2C("MlpPolicy", make, seed=0)
    with np.errstate(divide="ignore"), pytest.raises(EnvError, match="at step 42: the reward is -inf"):
        model.learn(90)
    assert model.parts.environments.sampler.is_closed
