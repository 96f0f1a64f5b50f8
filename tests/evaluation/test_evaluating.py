import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from faults import Unseeded
from gymnasium import wrappers
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tables import Turns
from toys import Counter, assert_same_weights, zeros

import rollick
from rollick import A2C, ConfigError, Evaluator, RollickError, evaluate, evaluate_policy
from rollick.evaluation import endless

SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0}


def cartpole():
    return gymnasium.make("CartPole-v1")


class Costly(Counter):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"cost": 10 * self.count, "place": [self.count, 0.5]}


def test_the_result_has_each_episodes_last_info():
    envs = [functools.partial(Costly, 2), functools.partial(Costly, 5)]
    result = evaluate(zeros, envs, 3, info_keys=["cost", "place"])
    assert result.info["cost"].tolist() == [20, 20, 50]
    assert result.info["place"].tolist() == [[2, 0.5], [2, 0.5], [5, 0.5]]
    assert evaluate(zeros, Counter, 2, info_keys={"cost": -1.0}).info["cost"].tolist() == [-1, -1]
    assert evaluate(zeros, Costly, 1).info == {}
    with pytest.raises(rollick.EnvError, match="info has no 'cost'"):
        evaluate(zeros, Counter, 1, info_keys=["cost"])


def test_an_evaluator_logs_its_info_keys_and_by_default_the_models():
    model = A2C("MlpPolicy", Costly, info_keys=["cost", "place"], **SMALL)
    model.learn(5, Evaluator(functools.partial(Costly, 4), 2))
    logged = model.logger.name_to_value
    assert {name: logged[name] for name in logged if name.startswith("eval/info")} == {"eval/info/cost": 40}
    model.learn(5, Evaluator(Counter, 2, info_keys={"fuel": 7}))
    assert logged["eval/info/fuel"] == 7
    with pytest.raises(ConfigError, match="info_keys='cost'"):
        Evaluator(Counter, info_keys="cost")


@pytest.mark.parametrize(
    ("play", "env"),
    [
        (evaluate, lambda: Counter(900)),
        (evaluate_policy, lambda: Counter(900)),
        (evaluate, lambda: gymnasium.vector.SyncVectorEnv([Counter, lambda: Counter(900)])),  # one member keeps ending
    ],
)
def test_an_episode_without_an_end_in_sight_is_announced_once(monkeypatch, play, env):
    monkeypatch.setattr(endless, "_LONGEST_EPISODE", 300)
    with pytest.warns(UserWarning, match="No episode has ended") as caught:
        play(A2C("MlpPolicy", Counter, **SMALL), env(), 2 if play is evaluate else 1)
    assert len(caught) == 1


def test_a_slow_environment_is_announced_by_the_clock(monkeypatch):
    monkeypatch.setattr(endless, "_LONGEST_WAIT", -1)
    with pytest.warns(UserWarning, match="last 256 steps"):
        evaluate(zeros, Counter(300), 1)


def test_episodes_count_that_end_outside_a_monitor():
    env = wrappers.TimeLimit(Monitor(Counter(9)), 4)
    assert evaluate_policy(A2C("MlpPolicy", Counter, **SMALL), env, 2, return_episode_rewards=True) == ([4, 4], [4, 4])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [cartpole, lambda: wrappers.NormalizeObservation(cartpole())])
def test_training_is_the_same_with_evaluations_on_its_very_instance(make):
    alone = A2C("MlpPolicy", make(), **SMALL).learn(60).learn(60, reset_num_timesteps=False)
    env = make()
    model = A2C("MlpPolicy", env, **SMALL).learn(60, Evaluator(env, 1, every=15))
    evaluate(model, wrappers.TimeLimit(env, 5), 2, seed=1)
    evaluate_policy(model, env, 1)
    evaluate_policy(model, model.get_env(), 1)
    assert_same_weights(model.learn(60, reset_num_timesteps=False), alone)


def test_a_match_on_the_very_game_leaves_training_the_same():
    def trained(has_matcher):
        game = rollick.envs.source.make("classic/tictactoe-v3")
        return A2C("MlpPolicy", game, **SMALL).learn(40, [rollick.Matcher(game, n_games=2, every=10)] * has_matcher)

    assert_same_weights(trained(True), trained(False))


def test_episodes_that_are_cut_for_an_evaluation_are_announced():
    env = wrappers.TimeLimit(Unseeded(), 7)
    with pytest.warns(UserWarning, match="running episodes are cut"):
        A2C("MlpPolicy", env, **SMALL).learn(10, Evaluator(env, 1, every=5))


def test_an_evaluation_within_a_rollout_of_the_same_instance_is_refused():
    class Meddling(rollick.Callback):
        def on_step(self, rollout):
            evaluate(self.model, env, 1)

    env = Counter()
    with pytest.raises(RollickError, match="middle of a rollout"):
        A2C("MlpPolicy", env, **SMALL).learn(5, Meddling())


def test_another_thread_cant_evaluate_on_the_instance_in_training():
    class Asking(rollick.Callback):
        def on_update(self, update):
            with ThreadPoolExecutor() as pool:
                pool.submit(evaluate, self.model, env, 1).result()

    env = Counter()
    with pytest.raises(RollickError, match="Another thread"):
        A2C("MlpPolicy", env, **SMALL).learn(5, Asking())


@pytest.mark.parametrize("play", [evaluate, evaluate_policy])
def test_the_statistics_of_training_stay_as_they_are(play):
    env = VecNormalize(DummyVecEnv([cartpole]))
    model = A2C("MlpPolicy", env, **SMALL).learn(20)
    sharing = VecNormalize(DummyVecEnv([cartpole]))
    sharing.obs_rms = env.obs_rms
    before = copy.deepcopy((env.obs_rms, env.ret_rms))
    play(model, sharing, 2)
    play(model, env, 2)
    for then, now in zip(before, (env.obs_rms, env.ret_rms), strict=True):
        assert (then.count, then.mean.tolist()) == (now.count, now.mean.tolist())
    assert env.training
    with pytest.warns(UserWarning, match="this environment has none"):
        play(model, "CartPole-v1", 1)


def test_an_evaluator_gives_its_own_vec_normalize_the_statistics_of_training():
    def noting(obs):
        seen.append((own.obs_rms is env.obs_rms, own.training))
        return obs

    seen = []
    env = VecNormalize(DummyVecEnv([Counter]))
    own = VecNormalize(DummyVecEnv([lambda: wrappers.TransformObservation(Counter(), noting, None)]))
    A2C("MlpPolicy", env, **SMALL).learn(5, Evaluator(own, 1))
    assert set(seen) == {(True, False)}
    assert (own.obs_rms is env.obs_rms, own.training) == (False, True)


def test_games_and_batches_are_rendered_after_every_step():
    frames = []
    game = Turns([("A", {}, {}), ("B", {}, {"A": "terminated", "B": "terminated"})])
    batch = gymnasium.vector.SyncVectorEnv([Counter], autoreset_mode="SameStep")
    for env, n_steps in ((game, 2), (batch, 3)):
        frames.clear()
        env.render = lambda: frames.append(np.zeros(1))
        evaluate_policy(zeros, env, 2, render=True)
        assert len(frames) == 2 * n_steps
