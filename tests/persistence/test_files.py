"""Files that are damaged, foreign or hostile, and those of earlier versions."""

import hashlib
import json
import shutil
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import assert_same_weights

import rollick
from rollick import DQN, PPO, CheckpointError
from rollick.files.codec import Codec

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "agent.zip"
    with PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [4]}, seed=0) as model:
        model.save(path)
    return path


def forged(source, change):
    """The file with a changed manifest, and checksums to match."""
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if name != "checksums.json"}
    manifest = json.loads(members["manifest.json"])
    change(manifest)
    members["manifest.json"] = json.dumps(manifest).encode()
    members["checksums.json"] = json.dumps({name: hashlib.sha256(data).hexdigest() for name, data in members.items()})
    with zipfile.ZipFile("forged.zip", "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return "forged.zip"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "is cut short"),
        (lambda data: data.replace(b'"gamma": 0.99', b'"gamma": 0.98'), "damaged or was altered"),
        (lambda data: b"\x80\x04some pickle", "not a Rollick file"),
    ],
)
def test_a_spoilt_file_says_how(whole, spoil, message):
    Path("spoilt.zip").write_bytes(spoil(whole.read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        rollick.load("spoilt.zip")


@given(st.data())
def test_a_changed_byte_is_refused_or_harmless(whole, data):
    content = bytearray(whole.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    (path := whole.with_name("flipped.zip")).write_bytes(content)
    try:
        model = rollick.load(path)
    except CheckpointError:
        return
    assert_same_weights(model, rollick.load(whole))


def setting(name, value):
    return lambda manifest: manifest["content"]["identity"]["settings"].update({name: value})


def space(arguments):
    return lambda manifest: manifest["content"]["identity"].update(observation_space={"$object": arguments})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "newer format 99"),
        (lambda manifest: manifest.update(format="other"), "not a Rollick file"),
        (lambda manifest: manifest["arrays"].append(["float32", [10**12]]), "declares 4,000,000"),
        (lambda manifest: manifest["content"]["identity"].update(algorithm="load"), "unknown algorithm"),
        (setting("policy_kwargs", {"net_arch": [30_000, 30_000]}), "far more weights than it has"),
        (setting("policy_kwargs", {"net_arch": [1] * 100_000}), "far more weights than it has"),
        (setting("policy_kwargs", {"net_arch": [5]}), "doesn't fit the model"),
        (space(["MultiBinary", {"n": 10**11}]), "far larger than its weights"),
        (space(["this", {}]), "damaged or was altered"),
        (setting("policy_kwargs", {"activation_fn": {"$constant": "this.s"}}), "damaged or was altered"),
    ],
)
def test_a_forged_file_allocates_and_imports_nothing(whole, change, message):
    with pytest.raises(CheckpointError, match=message):
        rollick.load(forged(whole, change))
    assert "this" not in sys.modules


def test_a_file_does_not_choose_where_a_run_takes_place(whole):
    def change(manifest):
        settings = manifest["content"]["identity"]["settings"]
        settings.update(backend="ray", ray_options={"runtime_env": {"pip": ["x"]}}, tensorboard_log="elsewhere")

    model = rollick.load(forged(whole, change))
    assert (model.backend, model.ray_options, model.tensorboard_log) == ("auto", {}, None)


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
leaves |= st.floats(width=32, allow_nan=False).map(np.float32)
keys = st.text() | st.integers() | st.just("$array")
values = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner), max_leaves=8
)


@given(values)
def test_any_state_comes_back_through_json(value):
    arrays = []
    text = json.dumps(Codec().encode(value, arrays), allow_nan=False)
    assert repr(Codec().decode(json.loads(text), arrays)) == repr(value)


def test_the_agent_of_format_1_acts_as_it_did():
    """The actions follow from the stored arrays alone: normalise, then two dense layers."""
    model = rollick.load(FIXTURES / "format-1/agent.zip")
    obs, w = np.linspace(-1, 1, 15, dtype=np.float32).reshape(5, 3), model.policy.copy_of_weights()
    _, mean, variance = w["inputs.moments"]
    inputs = np.clip((obs - mean) / np.sqrt(variance + 1e-8), -10, 10)
    hidden = np.tanh(inputs @ w["actor.0.weight"].T + w["actor.0.bias"])
    actions = model.predict(obs, deterministic=True)[0]
    np.testing.assert_allclose(actions, hidden @ w["actor.2.weight"].T + w["actor.2.bias"], atol=1e-5)
    np.testing.assert_allclose(actions, json.loads((FIXTURES / "format-1/actions.json").read_text()), atol=1e-5)
    assert (model.num_timesteps, model.learning_rate) == (256, rollick.LinearSchedule(0.01))
    with model:
        assert model.learn(64, env="Pendulum-v1", reset_num_timesteps=False).num_timesteps == 320


def test_the_checkpoint_of_format_1_resumes():
    shutil.copytree(FIXTURES / "format-1/run", "run")
    settings = {"prioritized_replay": True, "frame_stack": 2, "pool_size": 2, "pool_every": 30, "buffer_size": 64}
    with DQN(
        "MlpPolicy", "classic/tictactoe-v3", learning_starts=20, policy_kwargs={"net_arch": [4]}, **settings
    ) as model:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*resume")
            model.learn(100, checkpoint_dir="run")
        assert (model.seed, model.num_updates, model.parts.pool._added) == (1, 20, 3)
        assert len(model.replay_buffer) > 32
        assert model.learn(140, checkpoint_dir="run").num_updates == 30
