"""Settings as `inspect`, `help` and a type checker see them."""

import inspect
import pickle
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rollick
from rollick import PPO, catalogue

ROOT = Path(__file__).parents[2]
ALGORITHMS = [getattr(rollick, name) for name in catalogue.ALGORITHMS]


class Penalised(PPO):
    """PPO with a penalty."""

    penalty = rollick.setting(0.25, "The penalty's weight.")


def test_the_signature_lists_the_settings_with_their_defaults():
    parameters = inspect.signature(PPO).parameters
    assert list(parameters)[:2] == ["policy", "env"]
    assert (parameters["n_steps"].default, parameters["clip_range"].default) == (2048, 0.2)
    assert parameters["n_steps"].kind is inspect.Parameter.KEYWORD_ONLY
    assert parameters["n_steps"].annotation is int
    assert inspect.signature(rollick.A2C).parameters["n_steps"].default == 5
    assert inspect.signature(Penalised).parameters["penalty"].default == 0.25
    with pytest.raises(TypeError, match="n_stpes"):
        inspect.signature(PPO).bind(n_stpes=1)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_signature_has_the_values_that_a_model_gets(algorithm):
    model = algorithm(seed=0)
    _, _, *settings = inspect.signature(algorithm).parameters.values()
    assert {p.name: p.default for p in settings} == model.parts.settings.as_dict() | {"seed": None}


def test_a_constructor_of_the_users_keeps_its_own_signature():
    class Wrapped(PPO):
        def __init__(self, env, width=3):
            super().__init__("MlpPolicy", env)

    assert str(inspect.signature(Wrapped)) == "(env, width=3)"


def test_help_gives_each_default_and_meaning():
    text = pydoc.plain(pydoc.render_doc(PPO))
    assert "Proximal policy optimisation" in text
    assert "n_epochs=10: The passes over each rollout." in text
    assert "gamma=0.99: The discount of future rewards." in text
    assert PPO.n_epochs.__doc__ == "The passes over each rollout. The default is 10."
    assert Penalised.__doc__.startswith("PPO with a penalty.")
    assert "penalty=0.25: The penalty's weight." in Penalised.__doc__


def test_a_model_without_an_environment_can_be_pickled():
    twin = pickle.loads(pickle.dumps(Penalised(penalty=2, gamma=0.5)))
    assert (twin.penalty, twin.gamma) == (2, 0.5)


def test_a_type_checker_knows_exactly_the_settings_of_each_algorithm(tmp_path):
    """Every line that ends in "# wrong" must be flagged, and no other."""
    lines = ["from typing import Any", "import torch", "import rollick", "value: Any = None"]
    every_setting = {name for algorithm in ALGORITHMS for name in algorithm.settings_class.fields()}
    for algorithm in ALGORITHMS:
        for name in sorted(every_setting):
            mark = "" if name in algorithm.settings_class.fields() else "  # wrong"
            lines.append(f"rollick.{algorithm.__name__}('MlpPolicy', 'CartPole-v1', {name}=value){mark}")
    lines += """
        model = rollick.PPO(env="CartPole-v1", learning_rate=lambda left: left, device="cpu").learn(1)
        rollick.PPO(n_stpes=1)  # wrong
        rollick.PPO(n_steps="many")  # wrong
        steps: int = model.n_steps + model.seed + model.num_timesteps
        device: torch.device = model.device
        policy: rollick.ActorCritic = model.policy
        model.gamma = 0.9
        model.gama = 0.9  # wrong
        model.num_timestep  # wrong
        rollick.DQN().policy.q_values(value, target=True)
        rollick.DQN().policy.q_values(value, targte=True)  # wrong
        rollick.load("agent.zip").predict(value)
        class Own(rollick.PPO): penalty: float = rollick.setting(0.1)
        weight: float = Own("MlpPolicy", penalty=0.2, n_steps=8).penalty
        Own(penality=0.2)  # wrong
    """.strip().split("\n")
    script = tmp_path / "script.py"
    script.write_text("\n".join(line.strip() for line in lines))

    # From the project's folder, mypy finds the cache that linting has left.
    done = subprocess.run([sys.executable, "-m", "mypy", str(script)], cwd=ROOT, capture_output=True, text=True)
    flagged = {int(number) for number in re.findall(r"script\.py:(\d+): error", done.stdout)}
    wrong = {number for number, line in enumerate(lines, 1) if line.endswith("# wrong")}
    assert [lines[number - 1] for number in sorted(flagged ^ wrong)] == []
