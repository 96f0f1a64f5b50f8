"""An ONNX file tells its spaces and its inputs."""

import json

import numpy as np
import onnxruntime
from gymnasium import spaces
from worlds import Strict

import rollick
from rollick.integrations.onnx import export


def test_a_runtime_reads_the_spaces_and_the_names():
    position = spaces.Box(np.float32([-np.inf, 0]), np.inf)
    observations = spaces.Dict({'"at"': position, "parts": spaces.Tuple([spaces.Discrete(3, start=-1)])})
    actions = spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, 4]), spaces.MultiBinary(2), spaces.Box(-2, 2, (1,))])
    export(rollick.PPO("MultiInputPolicy", lambda: Strict(observations, actions), frame_stack=2), "agent.onnx")

    session = onnxruntime.InferenceSession("agent.onnx")
    texts = dict(session.get_modelmeta().custom_metadata_map)
    assert texts.pop("algorithm") == "PPO"
    discrete = {"type": "Discrete", "shape": [], "dtype": "int64", "n": 3, "start": -1}
    assert {key: json.loads(text) for key, text in texts.items()} == {
        "input_names": [value.name for value in session.get_inputs()],
        "output_names": [value.name for value in session.get_outputs()],
        "observation_space": {
            "type": "Dict",
            "spaces": {
                '"at"': {"type": "Box", "shape": [2], "dtype": "float32", "low": [None, 0], "high": None},
                "parts": {"type": "Tuple", "spaces": [discrete]},
            },
        },
        "action_space": {
            "type": "Tuple",
            "spaces": [
                {"type": "MultiDiscrete", "shape": [2], "dtype": "int64", "nvec": [2, 3], "start": [1, 4]},
                {"type": "MultiBinary", "shape": [2], "dtype": "int8"},
                {"type": "Box", "shape": [1], "dtype": "float32", "low": -2, "high": 2},
            ],
        },
    }
