import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import EvalCallback
from toys import Counter, assert_same_weights

import rollick
from rollick import A2C, DQN, PPO, Callback, ConfigError, Evaluator, KeepBest, StopOnReward, StopOnTime
from rollick.persistence.values import CODEC
from rollick.training import stopping

SMALL = {"policy_kwargs": {"net_arch": [8]}, "backend": "inline", "seed": 0}


def a2c(env=Counter, **options):
    return A2C("MlpPolicy", env, **SMALL | {"n_steps": 4} | options)


class Diary(Callback):
    def __init__(self, stop_at=None):
        self.events, self.stop_at = [], stop_at

    def note(self, event, *facts):
        self.events.append((event, self.model.num_timesteps, *facts))
        return event != self.stop_at

    def on_training_start(self):
        return self.note("start")

    def on_rollout_start(self):
        return self.note("rollout")

    def on_episode_end(self, episode):
        return self.note("episode", episode.reward)

    def on_rollout_end(self, rollout):
        return self.note("collected", rollout.steps)

    def on_update(self, update):
        return self.note("update", update.gradient_steps)

    def on_training_end(self):
        self.note("end")


class StepDiary(Diary):
    def on_step(self, rollout):
        return self.note("step", len(rollout[0]))


class Scripted(KeepBest):
    def __init__(self, scores, **options):
        super().__init__(**options)
        self.scores = scores

    def score(self):
        return self.scores[len(self.history)]


def through_a_file(callback):
    arrays = []
    return CODEC.decode(CODEC.encode(callback.state_dict(), arrays), arrays)


def test_the_events_come_in_order():
    diary = StepDiary()
    a2c(n_steps=2).learn(4, diary)
    assert diary.events == [
        ("start", 0),
        *[("rollout", 0), ("step", 1, 1), ("step", 2, 2), ("collected", 2, 2), ("update", 2, 1)],
        *[("rollout", 2), ("step", 3, 1), ("step", 4, 2), ("episode", 4, 3), ("collected", 4, 2), ("update", 4, 1)],
        ("end", 4),
    ]


@pytest.mark.parametrize(("callback", "exchanges"), [(Diary, 3), (StepDiary, 12)])
def test_only_on_step_makes_the_sampler_go_step_by_step_and_nothing_changes_the_weights(callback, exchanges):
    model, calls = a2c("CartPole-v1"), []
    dispatch = model.parts.environments.sampler._dispatch
    model.parts.environments.sampler._dispatch = lambda *arguments: calls.append(1) or dispatch(*arguments)
    assert_same_weights(model.learn(12, callback()), a2c("CartPole-v1").learn(12))
    assert len(calls) == exchanges


@pytest.mark.parametrize(
    ("event", "steps", "updates"),
    [("start", 0, 0), ("rollout", 0, 0), ("step", 1, 0), ("episode", 4, 1), ("collected", 4, 1), ("update", 4, 1)],
)
def test_any_event_can_stop_training(event, steps, updates):
    diary, model = StepDiary(event), a2c()
    model.learn(100, diary)
    assert (model.num_timesteps, model.num_updates, diary.events[-1][0]) == (steps, updates, "end")
    assert model.learn(8).num_timesteps == 8


def test_another_thread_can_stop_training():
    class Signal(Callback):
        def on_update(self, update):
            running.set()

    running, model = threading.Event(), a2c()
    other = threading.Thread(target=lambda: running.wait() and model.stop())
    other.start()
    model.learn(10**7, Signal())
    other.join()
    assert 0 < model.num_timesteps < 10**7


def test_the_best_agent_is_kept_and_evaluation_leaves_training_alone():
    options = SMALL | {"n_steps": 64, "learning_rate": 0.05, "normalize": True}
    model, evaluator = PPO("MlpPolicy", "CartPole-v1", **options), Evaluator("CartPole-v1", 2, every=100, path="best")
    model.set_logger(rollick.Logger("logs", ["csv"]))
    model.learn(440, evaluator)
    steps, scores = zip(*evaluator.history, strict=True)
    best = rollick.load("best.zip")
    assert steps == (128, 256, 320, 448)
    assert len(set(scores)) > 1
    assert rollick.evaluate(best, "CartPole-v1", 2, seed=0).mean == evaluator.best == max(scores)
    assert best.num_timesteps == steps[np.argmax(scores)]
    assert_same_weights(model, PPO("MlpPolicy", "CartPole-v1", **options).learn(440))
    log = np.genfromtxt("logs/progress.csv", delimiter=",", names=True)
    rows = log[np.isfinite(log["evalmean_reward"])]
    assert list(zip(rows["timetotal_timesteps"], rows["evalmean_reward"], strict=True)) == evaluator.history


def test_the_last_agent_is_scored_too_and_off_policy_steps_count():
    evaluator = Evaluator(lambda: Counter(5), 1, every=10)
    DQN("MlpPolicy", Counter, n_envs=2, train_freq=1, buffer_size=50, **SMALL).learn(26, evaluator)
    assert evaluator.history == [(10, 5), (20, 5), (26, 5)]


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"stop_at": 3}, 3),
        ({"patience": 1}, 2),
        ({"patience": 2}, 7),
        ({"patience": 2, "min_delta": 0.5}, 5),
        ({"patience": 3, "min_delta": 0.25}, 8),
    ],
)
def test_stopping_on_the_score(options, count):
    callback = Scripted([1, 1, 3, 3.2, 3.4, 0, 3.4, 2, 9, 9], every=4, **options)
    assert a2c().learn(40, callback).num_timesteps == 4 * count == 4 * len(callback.history)


@given(st.lists(st.integers(0, 5), min_size=12, max_size=12), st.integers(1, 10), st.integers(1, 13))
def test_a_callback_that_is_restored_goes_on_as_an_unbroken_one(scores, cut, every):
    def fresh():
        return Scripted(scores, every=every, patience=3)

    class Cut(Callback):
        def on_update(self, update):
            return self.model.num_timesteps < 4 * cut

    whole, first, second, model = fresh(), fresh(), fresh(), a2c()
    expected = a2c().learn(44, whole).num_timesteps
    if model.learn(44, [first, Cut()]).num_timesteps < expected:
        second.load_state_dict(through_a_file(first))
        model.learn(44 - model.num_timesteps, second, reset_num_timesteps=False)
        assert second.history == whole.history
    assert model.num_timesteps == expected


class Growing(Counter):
    """Its episodes return 1, 2, 3, ..."""

    def __init__(self):
        super().__init__(0)

    def reset(self, **options):
        self.length += 1
        return super().reset(**options)


def test_stopping_on_the_training_return():
    # The mean of three reaches 4 with the episodes 3, 4, 5, which end at step 15. One episode alone doesn't count.
    assert a2c(Growing, n_steps=1).learn(100, StopOnReward(4, n_episodes=3)).num_timesteps == 15
    assert a2c(Growing, n_steps=1).learn(100, StopOnReward(0, n_episodes=3)).num_timesteps == 6

    class Capture(Callback):
        def on_update(self, update):
            self.state = through_a_file(first)

    model, first, second, capture = a2c(Growing, n_steps=1), StopOnReward(4, 3), StopOnReward(4, 3), Capture()
    model.learn(10, [first, capture])
    second.load_state_dict(capture.state)
    assert model.learn(90, second, reset_num_timesteps=False).num_timesteps == 15


@pytest.mark.parametrize(("cumulative", "steps"), [(False, 12), (True, 4)])
def test_stopping_on_wall_time(monkeypatch, cumulative, steps):
    class Clock:
        monotonic = staticmethod(lambda: 100.0 + model.num_updates)

    model, first, second = a2c(), StopOnTime(2.5, cumulative=cumulative), StopOnTime(2.5, cumulative=cumulative)
    monkeypatch.setattr(stopping, "time", Clock)
    model.learn(8, first)
    second.load_state_dict(through_a_file(first))
    assert model.learn(100, second).num_timesteps == steps


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="Name it on_step"):
        type("Ported", (Callback,), {"_on_step": lambda self: True})
    with pytest.raises(ConfigError, match="Name it on_episode_end"):
        type("Misspelt", (Callback,), {"on_episode_ends": lambda self, episode: True})
    with pytest.raises(ConfigError, match="an instance"):
        a2c().learn(4, Diary)
    with pytest.raises(ConfigError, match="CartPole"):
        Evaluator("CartPol-v1")
    with pytest.raises(ConfigError, match="patience"):
        Evaluator("CartPole-v1", min_delta=1)
    with pytest.raises(ConfigError, match=r"score\(\)=nan"):
        a2c().learn(4, Scripted([np.nan], every=1))


def test_a_run_that_resumes_from_a_checkpoint_scores_and_stops_as_an_unbroken_one():
    class Crash(Callback):
        def on_update(self, update):
            1 / (self.model.num_timesteps - 180)

    def run(folder, *more):
        ours = Evaluator("CartPole-v1", 1, every=50, path=f"{folder}.zip", patience=4)
        theirs = EvalCallback(rollick.make_vec_env("CartPole-v1"), n_eval_episodes=1, eval_freq=70, verbose=0)
        model = a2c("CartPole-v1", n_steps=10, learning_rate=0.02)
        model.learn(2000, [ours, theirs, StopOnReward(500), *more], checkpoint_dir=folder, checkpoint_every=40)
        return model, ours.history, theirs.n_calls

    whole = run("whole")
    with pytest.raises(ZeroDivisionError):
        run("broken", Crash())
    resumed = run("broken")
    assert resumed[1:] == whole[1:]
    assert 180 < whole[0].num_timesteps < 2000
    assert_same_weights(resumed[0], whole[0])
    assert_same_weights(rollick.load("broken.zip"), rollick.load("whole.zip"))


@pytest.mark.parametrize(
    ("name", "near"),
    [("_init_callback", "on_training_start"), ("on_episode_start", "on_episode_end"), ("on_train", "on_training_end")],
)
def test_a_method_that_looks_like_an_event_is_refused(name, near):
    method = {name: lambda self: None}
    with pytest.raises(rollick.ConfigError, match=f"{name} is no event.*Name it {near}"):
        type("Mine", (rollick.Callback,), method | {near: lambda self: None})
    assert hasattr(type("Both", (rollick.Callback, type("Other", (), method)), method), name)
