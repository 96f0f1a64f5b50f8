import importlib

import pytest

# Every module that the first release had under `rollick.integrations`, with a name that it defined.
RELEASED = {
    "config.envs": "EnvPlan",
    "config.files": "read",
    "config.plan": "resolve",
    "config.presets": "Preset",
    "config.values": "spelt",
    "config.zoo": "__doc__",
    "graph": "__doc__",
    "lightning": "AgentModule",
    "onnx": "export",
    "playing": "__doc__",
    "plotting": "Curve",
    "ray_advantages": "AdvantageActor",
    "runs": "train",
    "sb3_files": "read_agent",
    "sb3_weights": "fitted",
    "trials": "evaluate",
}


@pytest.mark.parametrize(("path", "name"), RELEASED.items())
def test_a_released_import_path_still_works(path, name):
    assert getattr(importlib.import_module(f"rollick.integrations.{path}"), name)


def test_an_alias_is_the_module_itself():
    from rollick.experiments import runs
    from rollick.integrations import runs as alias

    assert alias is runs
