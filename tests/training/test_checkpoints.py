"""What a checkpoint holds of changes to the environments, and what a resume checks before it trusts one."""

import pickle
import warnings

import gymnasium
import pytest
from faults import Drift, limited
from toys import assert_same_weights

from rollick import PPO, Callback, CheckpointError
from rollick.envs.requests import EnvRequest
from rollick.training import checkpoints, origins


def model(env=limited(Drift)):  # noqa: B008
    return PPO("MlpPolicy", env, n_steps=10, batch_size=10, n_epochs=1, seed=0, backend="inline")


class Moving(Callback):
    """Moves the walker at the start of each rollout, which is in mid-episode."""

    def __init__(self, name="place", value=3.0):
        self.request = EnvRequest("set_attr", name, (value,))

    def on_rollout_start(self):
        self.model.parts.environments.sampler.storage.backend.workers[0].driver.answer(0, self.request)


def edit_checkpoints(monkeypatch, edit):
    def capture(*arguments):
        checkpoint = checkpoints.capture(*arguments)
        edit(checkpoint.content)
        return checkpoint

    monkeypatch.setattr(origins, "capture", capture)


def test_changes_and_wrappers_resume_exactly():
    def env():
        return gymnasium.wrappers.NormalizeReward(gymnasium.wrappers.NormalizeObservation(limited(Drift, 13)()))

    model(env).learn(20, Moving(), checkpoint_dir="run")
    with warnings.catch_warnings(action="error"):
        resumed = model(env).learn(50, Moving(), checkpoint_dir="run")
    assert_same_weights(model(env).learn(50, Moving()), resumed)


def test_a_change_that_no_file_can_hold_is_warned_of_twice():
    with pytest.warns(UserWarning, match=r"can't hold the arguments of set_attr\('shaper'\)"):
        model().learn(20, Moving("shaper", lambda reward: reward), checkpoint_dir="run")
    with pytest.warns(UserWarning, match="shaper") as caught:
        model().learn(30, checkpoint_dir="run")
    assert "set_attr('shaper') can't be repeated" in str(caught[0].message)


def test_a_pickle_in_a_file_is_never_loaded(monkeypatch):
    change = {"kind": "set_attr", "name": "place", "moves": 0, "times": 1, "pickled": "anything"}
    edit_checkpoints(monkeypatch, lambda content: content["environments"][0].update(changes=[change]))
    model().learn(10, checkpoint_dir="run")
    monkeypatch.setattr(pickle, "loads", None)
    with pytest.warns(UserWarning, match="place"):
        model().learn(10, checkpoint_dir="run")


def test_a_change_that_no_run_logs_is_refused(monkeypatch):
    change = {"kind": "env_method", "name": "__init__", "moves": 0, "times": 1, "arguments": [[], {}]}
    edit_checkpoints(monkeypatch, lambda content: content["environments"][0].update(changes=[change]))
    model().learn(10, checkpoint_dir="run")
    with pytest.raises(CheckpointError, match="unsound env_method"):
        model().learn(20, checkpoint_dir="run")


@pytest.mark.parametrize(("name", "value"), [("gamma", 7.0), ("n_epochs", 0)])
def test_stored_settings_are_checked(monkeypatch, name, value):
    edit_checkpoints(monkeypatch, lambda content: content["learners"][0]["identity"]["settings"].update({name: value}))
    model().learn(10, checkpoint_dir="run")
    with pytest.raises(CheckpointError, match=name):
        model().learn(20, checkpoint_dir="run")


def test_another_vector_width_is_warned_of(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "NARROW", 2)
        model().learn(10, checkpoint_dir="run")
    with pytest.warns(UserWarning, match="isn't exact: it ran on a processor .* with vectors of 2 floats"):
        model().learn(20, checkpoint_dir="run")


def test_other_arguments_are_warned_of_even_if_the_run_is_over():
    model(gymnasium.make("Pendulum-v1", g=10, max_episode_steps=10)).learn(10, checkpoint_dir="run")
    with pytest.warns(UserWarning, match="g was 10 and is now 2. The episodes go on"):
        model(gymnasium.make("Pendulum-v1", g=2, max_episode_steps=10)).learn(10, checkpoint_dir="run")
