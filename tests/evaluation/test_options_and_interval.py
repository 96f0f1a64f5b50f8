"""`evaluate`'s `reset_options`, and the interval of its mean."""

import gymnasium
import numpy as np
import pytest
from hunts import Hunt
from scipy import stats
from toys import Counter, assert_same_weights

import rollick
from rollick import PPO, ConfigError
from rollick.evaluation.episodes import Evaluation


class Levels(Counter):
    """Its episodes have the length that the options name, and it uses them up."""

    def reset(self, *, seed=None, options=None):
        self.length = options.pop("length") if options else 3
        return super().reset(seed=seed)


gymnasium.register("Levels-v0", Levels)


@pytest.mark.parametrize(
    "make",
    [
        lambda: "Levels-v0",
        lambda: Levels,
        Levels,
        lambda: [Levels(), Levels],
        lambda: rollick.make_vec_env(Levels, 2),
        lambda: PPO(env=Levels).get_env(),
    ],
)
def test_every_episode_gets_the_options(make):
    env = make()
    assert rollick.evaluate("random", env, 5, reset_options={"length": 7}).returns.tolist() == [7] * 5
    assert rollick.evaluate("random", env, 2).returns.tolist() == [3, 3]


def test_a_game_gets_the_options():
    seen = []

    class Watched(Hunt):
        def reset(self, seed=None, options=None):
            seen.append(options)
            return super().reset(seed=seed)

    rollick.evaluate("random", Watched, 2, reset_options={"level": 2})
    assert seen == [{"level": 2}] * max(len(seen), 2)


def test_options_leave_the_training_on_the_same_instance_as_it_was():
    models = []
    for evaluates in (False, True):
        env = Levels()
        model = PPO("MlpPolicy", env, n_steps=8, batch_size=8, seed=0).learn(8)
        if evaluates:
            assert rollick.evaluate(model, env, 2, reset_options={"length": 5}).mean == 5
        models.append(model.learn(8))
    assert_same_weights(*models)


def test_options_that_cannot_arrive_are_refused():
    with pytest.raises(ConfigError, match="batched environment"):
        rollick.evaluate("random", gymnasium.vector.SyncVectorEnv([Levels]), reset_options={"length": 2})
    with pytest.raises(ConfigError, match=r"reset_options=.* must be a dict"):
        rollick.evaluate("random", Levels, reset_options=[2])


@pytest.mark.parametrize("n", [2, 3, 4, 10, 20, 27, 100, 100_000])
def test_the_interval_is_scipys(n):
    returns = np.random.default_rng(n).normal(size=n)
    returns -= returns.mean()
    expected = stats.ttest_1samp(returns, 0).confidence_interval()
    assert Evaluation(returns, np.ones(n)).interval == pytest.approx(tuple(expected), rel=1e-6)


def test_the_interval_by_hand():
    result = Evaluation(np.array([1.0, 3.0]), np.ones(2))  # its standard error is 1, and t is tan(0.475 pi)
    assert repr(result) == "Evaluation(mean=2, std=1, episodes=2, interval=(-10.7062, 14.7062))"
    assert Evaluation(np.array([5.0, 5.0]), np.ones(2)).interval == (5, 5)
    assert Evaluation(np.array([5.0]), np.ones(1)).interval == (-np.inf, np.inf)
