"""A script's changes to its environments count once, in evaluations and when the script is run again."""

import os
import signal
import warnings

import pytest
from reachable import Levelled
from toys import assert_same_weights

import rollick
from rollick import A2C, evaluate_policy, make_vec_env

SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "n_steps": 8}


class Raising(rollick.Callback):
    def on_update(self, update):
        self.model.get_env().set_attr("level", float(self.model.num_timesteps))


class HarderAtStart(rollick.Callback):
    def on_training_start(self):
        self.model.get_env().env_method("harder")


class ReadingAtStart(rollick.Callback):
    def on_training_start(self):
        self.model.get_env().env_method("pid")


def new_model():
    return A2C("MlpPolicy", Levelled, backend="inline", **SMALL)


def test_evaluation_has_the_changes_that_workers_copies_of_instances_had():
    envs = make_vec_env(Levelled, 2)
    envs.get_attr("level")  # this makes instances, which the workers then get copies of
    with A2C("MlpPolicy", envs, backend="process", n_workers=1, max_restarts=1, **SMALL) as model:
        model.learn(16)
        envs.env_method("harder", by=3.0)
        evaluator = rollick.Evaluator(envs, n_episodes=2, every=16)
        model.learn(16, evaluator)
        assert evaluator.best == rollick.evaluate(model, envs, n_episodes=2).mean == 12
        assert evaluate_policy(model, envs, n_eval_episodes=2)[0] == 12

        model.learn(16)
        os.kill(envs.env_method("pid")[0], signal.SIGKILL)
        model.learn(16)
        assert envs.get_attr("level") == [3, 3]


@pytest.mark.parametrize("changes_first", [True, False])
def test_a_loop_of_learns_that_is_run_again_makes_each_call_once(changes_first):
    def script(n_stages, folder):
        with new_model() as model:
            for _ in range(n_stages):
                if changes_first:
                    model.get_env().env_method("harder")
                model.learn(8, reset_num_timesteps=False, checkpoint_dir=folder)
                if not changes_first:
                    model.get_env().env_method("harder")
            assert model.get_env().get_attr("level") == [n_stages]
        return model

    script(3, "run")
    with warnings.catch_warnings(action="error"):
        assert_same_weights(script(5, "run"), script(5, None))


@pytest.mark.parametrize("callback", [None, Raising])
def test_a_resume_warns_only_of_a_value_that_the_script_now_sets_otherwise(callback):
    def script(level, steps):
        with new_model() as model:
            model.get_env().set_attr("level", level)
            return model.learn(steps, callback and callback(), checkpoint_dir="run").get_env().get_attr("level")

    script(1.0, 16)
    with warnings.catch_warnings(action="error"):
        script(1.0, 32)
    with pytest.warns(UserWarning, match="level.* gave it a new value"):
        assert script(2.0, 32) == [32 if callback else 1]


def test_a_resume_warns_if_the_start_of_training_changes_the_environments_again():
    def script(callback, steps):
        with new_model() as model:
            model.learn(steps, callback, checkpoint_dir=type(callback).__name__)

    with warnings.catch_warnings(action="error"):
        script(ReadingAtStart(), 8)
        script(ReadingAtStart(), 16)
        script(HarderAtStart(), 8)
    with pytest.warns(UserWarning, match="on_training_start changed environment 0.*level was 1"):
        script(HarderAtStart(), 16)
