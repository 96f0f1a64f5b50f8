"""What release 0.1.0 saved still opens, acts as it did, and trains on as it would have."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from pinned import CASES, COMMAND_RESUMED_STEPS, COMMAND_STEPS, CUT, FOLDER, actions_of, weights_of

import rollick
from rollick.cli import main

each_agent = pytest.mark.parametrize("name", CASES)
each_engine = pytest.mark.parametrize("engine", ["auto", "torch"])
# A run that the release had on the torch engine may now be on the fused one, whose last bits differ.
pytestmark = pytest.mark.filterwarnings("ignore:This resume isn't exact. it ran on the torch engine")


def stored_state(path):
    """The `state` of an agent's file or of a checkpoint, read as docs/files.md describes it and without Rollick."""
    with zipfile.ZipFile(path) as archive:
        text = archive.read("manifest.json")
        pieces = safetensors.numpy.load(archive.read("arrays-0.safetensors"))
    declared = json.loads(text)["arrays"]

    def with_arrays(item):
        if "$array" not in item:
            return item
        dtype, shape = declared[item["$array"]]
        return pieces.get(f"{item['$array']}.0", np.zeros(0, dtype)).reshape(shape)  # an empty array has no piece

    content = json.loads(text, object_hook=with_arrays)["content"]
    return content.get("learners", [content])[0]["state"]


def assert_holds(model, stored):
    """The model has exactly this state. Optimisers have no public attributes, so they are read from a saved file."""
    np.testing.assert_equal(weights_of(model), stored["weights"])
    model.save("held.zip")
    held = stored_state("held.zip")
    for counter in ("num_timesteps", "num_updates"):
        assert getattr(model, counter) == stored["counters"][counter]
    for part in stored.keys() - {"weights", "optimisers", "counters"}:  # such as reward statistics and the reference
        np.testing.assert_equal(held[part], stored[part], err_msg=part)

    assert held["optimisers"].keys() == stored["optimisers"].keys()
    for optimiser, expected in stored["optimisers"].items():
        found = held["optimisers"][optimiser]
        for parameter, state in expected.items():
            if stored["weights"][parameter].size:
                for key in state.keys() - {"count"}:  # only the fused engine keeps that copy of "step"
                    np.testing.assert_array_equal(found[parameter][key], state[key], err_msg=f"{key} of {parameter}")
        for parameter in found.keys() - expected.keys():  # it was never trained
            for key in found[parameter].keys() - {"step", "count"}:
                assert not found[parameter][key].any(), f"{key} of {parameter}"


def assert_trained_since(model, stored):
    weights = weights_of(model)
    assert model.num_updates > stored["counters"]["num_updates"]
    assert all(np.isfinite(array).all() for array in weights.values())
    assert any((weights[name] != stored["weights"][name]).any() for name, _ in model.policy.named_parameters())


def assert_reaches(model, path):
    """The last updates move weights by about 0.01, and another order of summation by far less than the tolerance."""
    weights = weights_of(model)
    with np.load(path) as expected:
        assert weights.keys() == set(expected)
        for name, array in weights.items():
            np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=1e-4, err_msg=name)


@each_agent
@each_engine
@pytest.mark.parametrize("manner", ["deterministic", "stochastic"])
def test_an_agent_acts_as_it_did(name, engine, manner):
    model = CASES[name].load(FOLDER / name / "agent.zip", engine=engine)
    with np.load(FOLDER / name / "actions.npz") as pinned:
        actions = actions_of(model, pinned["observations"], deterministic=manner == "deterministic")
        np.testing.assert_allclose(actions, pinned[manner], rtol=0, atol=1e-4)  # choices are one-hot, so must be equal


@each_agent
@each_engine
def test_an_agent_holds_what_was_stored_and_learns_on(name, engine):
    case = CASES[name]
    stored = stored_state(FOLDER / name / "agent.zip")
    with case.load(FOLDER / name / "agent.zip", engine=engine) as model:
        assert_holds(model, stored)
        model.learn(64, env=case.env, reset_num_timesteps=False)
    assert model.num_timesteps == CUT + 64
    assert_trained_since(model, stored)


class Witness(rollick.Callback):
    """Checks that a run starts from the stored state, and counts the steps that it takes."""

    def __init__(self, stored):
        self.stored = stored
        self.steps = 0

    def on_training_start(self):
        assert_holds(self.model, self.stored)

    def on_rollout_end(self, rollout):
        self.steps += rollout.steps


@pytest.mark.filterwarnings("error:(?!.*it ran on the torch engine).*resume")
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.has_checkpoint])
def test_a_checkpoint_resumes(name):
    case = CASES[name]
    Path("run").mkdir()
    stored = stored_state(shutil.copy(FOLDER / name / f"checkpoint-{CUT:012}.zip", "run"))
    witness = Witness(stored)
    with case.make() as model:
        model.learn(case.total, witness, checkpoint_dir="run")
    assert witness.steps == case.total - CUT
    assert model.num_timesteps == case.total
    assert_trained_since(model, stored)
    if case.repeats:
        assert_reaches(model, FOLDER / name / "resumed.npz")


def test_the_commands_run_evaluates_as_it_did(capsys):
    shutil.copytree(FOLDER / "command" / "run", "run")
    expected = json.loads(Path("run/evaluation.json").read_text())
    assert main(["eval", "run", "--episodes", "3", "--seed", "2", "--json"]) == 0  # train evaluates with its seed + 1
    assert json.loads(capsys.readouterr().out)["returns"] == expected["returns"]


def test_the_commands_run_resumes(capsys):
    shutil.copytree(FOLDER / "command" / "run", "run")
    assert main(["train", "--resume", "run", "--steps", str(COMMAND_RESUMED_STEPS)]) == 0
    assert f"from step {COMMAND_STEPS}" in capsys.readouterr().out
    assert_reaches(rollick.load("run/agent.zip"), FOLDER / "command" / "resumed.npz")
    with open("run/progress.csv", newline="") as log:
        assert [int(row["time/total_timesteps"]) for row in csv.DictReader(log)] == [32, 64, 96]
