"""`model.history`, and a model's `repr`."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from toys import Counter

import rollick
from rollick import DQN, PPO, Callback, Logger
from rollick.logging.history import History

SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0, "policy_kwargs": {"net_arch": []}}
CLOCK = "time/(fps|time_elapsed|share)"


def without_clock(model):
    frame = pd.DataFrame(model.history)
    return frame.drop(columns=frame.filter(regex=CLOCK).columns)


@pytest.mark.parametrize("kind", [PPO, DQN])
def test_the_history_is_the_csv_file_and_needs_none(kind):
    def trained(logger):
        model = kind("MlpPolicy", Counter, **SMALL) if kind is PPO else DQN(env=Counter, learning_starts=20, seed=0)
        model.set_logger(logger)
        return model.learn(48, rollick.Evaluator(Counter, every=24, n_episodes=1))

    model = trained(Logger("log", ["csv"]))
    written = pd.read_csv("log/progress.csv")
    pd.testing.assert_frame_equal(pd.DataFrame(model.history), written, check_like=True, check_dtype=False)
    assert written["eval/mean_reward"].dropna().tolist() == [3, 3]
    pd.testing.assert_frame_equal(without_clock(trained(Logger())), without_clock(model))


def test_columns_come_and_go():
    model = PPO()
    assert pd.DataFrame(model.history).shape == (0, 1)
    rows = [
        {"a": 1, "step": 7, "picture": np.zeros((2, 2))},
        {"b": torch.tensor([2.5]), "phase": "warm"},
        {"a": np.bool_(False), "phase": 3, "b": None},
    ]
    for step, row in enumerate(rows):
        for name, value in row.items():
            model.logger.record(name, value, exclude="stdout")
        model.logger.dump(10 * step)
    nan = float("nan")
    expected = {
        "step": [0, 10, 20],
        "a": [1, nan, 0],
        "b": [nan, 2.5, nan],
        "phase": [nan, "warm", 3],
        "step_": [7, nan, nan],
    }
    model.history["a"][0] = 99  # of a copy
    pd.testing.assert_frame_equal(pd.DataFrame(model.history), pd.DataFrame(expected))
    assert repr(model.history) == "<history of 3 rows, with the columns ['step', 'a', 'b', 'phase', 'step_']>"
    with pytest.raises(KeyError, match="Did you mean 'phase'"):
        model.history["phases"]

    model.set_env(Counter)
    model.save("agent")
    pd.testing.assert_frame_equal(pd.DataFrame(rollick.load("agent").history), pd.DataFrame(expected))


def test_steps_count_on_over_calls_and_files():
    model = PPO("MlpPolicy", Counter, **SMALL).learn(16).learn(8).learn(8, reset_num_timesteps=False)
    assert model.history["step"].tolist() == [8, 16, 24, 32]
    assert model.history["time/total_timesteps"].tolist() == [8, 16, 8, 16]
    model.save("agent")
    loaded = PPO.load("agent", Counter)
    pd.testing.assert_frame_equal(pd.DataFrame(loaded.history), without_clock(model))
    assert loaded.learn(8).history["step"].tolist() == [8, 16, 24, 32, 40]
    model.save("bare", exclude=["history"])
    assert PPO.load("bare", Counter).history["step"].tolist() == []


def test_equal_runs_give_equal_files():
    files = [io.BytesIO(), io.BytesIO()]
    for file in files:
        PPO("MlpPolicy", Counter, **SMALL).learn(16).save(file)
    assert files[0].getvalue() == files[1].getvalue()


def test_a_resumed_run_has_each_row_once():
    class Fails(Callback):
        def on_update(self, update):
            if self.model.num_timesteps == 32:
                raise ZeroDivisionError

    def learn(model, *callbacks):
        return model.learn(40, list(callbacks), checkpoint_dir="run", checkpoint_every=16)

    unbroken = PPO("MlpPolicy", Counter, **SMALL).learn(40)
    broken = PPO("MlpPolicy", Counter, **SMALL)
    with pytest.raises(ZeroDivisionError):
        learn(broken, Fails())
    assert broken.history["step"].tolist() == [8, 16, 24]
    for model in (broken, PPO("MlpPolicy", Counter, **SMALL)):  # the second finds the run finished
        pd.testing.assert_frame_equal(without_clock(learn(model)), without_clock(unbroken))
        assert np.isfinite(model.history["time/time_elapsed"]).all()


def test_models_that_take_turns_with_a_logger_keep_their_own_rows():
    first, second = PPO("MlpPolicy", Counter, **SMALL), PPO("MlpPolicy", Counter, **SMALL)
    second.set_logger(first.logger)
    first.learn(16)
    second.learn(8)
    assert (first.history["step"].tolist(), second.history["step"].tolist()) == ([8, 16], [8])


def test_a_subclass_keeps_its_own_attribute_of_that_name():
    class Mine(PPO):
        def __init__(self, *arguments, **settings):
            self.history = ["mine"]
            super().__init__(*arguments, **settings)

    assert Mine("MlpPolicy", Counter, **SMALL).learn(8).history == ["mine"]


def test_an_older_file_has_an_empty_history_and_a_faulty_one_is_refused():
    assert rollick.load(Path(__file__).parents[1] / "fixtures/format-1/agent.zip").history["step"].tolist() == []
    history = History()
    history.add({"a": 1}, 0)
    with pytest.raises(ValueError, match="'a' don't fit"):
        history.load_state_dict(history.state_dict() | {"steps": []})


def test_a_models_repr_says_what_it_is_and_how_far():
    assert repr(DQN(seed=1)) == "<DQN('MlpPolicy', seed=1): 0 steps>"
    model = PPO("MlpPolicy", Counter, learning_rate=rollick.LinearSchedule(0.1, 0.0), **SMALL).learn(16)
    model.save("agent")
    for text in (repr(model), repr(rollick.load("agent"))):
        assert text.startswith("<PPO('MlpPolicy', 'Counter', learning_rate=LinearSchedule(start=0.1, end=0.0")
        assert "policy_kwargs={'net_arch': []}, seed=0" in text
        assert "gamma" not in text
        assert text.endswith("): 16 steps, mean return 3 in training>")
