import gymnasium
import numpy as np
import pytest
from faults import Ageing, Candid, Drift, Unseeded, limited
from gymnasium import spaces, wrappers
from tables import Stuck

import rollick


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "Taxi-v4", "Hopper-v5", "classic/tictactoe-v3", "mpe2:simple_spread_v4", limited(Candid)]
)
def test_sound_environments_pass(env):
    findings = rollick.check(env, 200)
    assert (findings.problems, findings.exact_resume) == ([], True)
    assert findings.steps_per_second > 0
    assert "No problem was found.\nExact resume works." in str(findings)


def shown(change, space=None):
    return lambda: wrappers.TransformObservation(limited(Drift)(), change, space)


@pytest.mark.parametrize(
    ("env", "expected", "exact"),
    [
        (shown(lambda obs: obs * 0 + 3, spaces.Box(-1, 1, (1,))), ["obs holds 3.0 at [0], outside"], True),
        (shown(lambda obs: obs.astype(np.float64)), ["obs has the type float64, but its space says float32"], True),
        (shown(lambda obs: obs * np.nan), ["obs holds nan"], None),
        (limited(Unseeded), ["same seed and actions gave other results", "resume isn't exact"], False),
        (Ageing, ["resume isn't exact", "No episode ended"], False),
        (limited(Ageing), ["resume isn't exact"], False),
        (lambda: wrappers.NormalizeObservation(gymnasium.make("CartPole-v1")), [], True),
        (Stuck, ["agent 'B': its mask leaves no legal action"], None),
    ],
)
def test_each_fault_is_named(env, expected, exact):
    findings = rollick.check(env, 200, compile_env=False)
    assert findings.exact_resume is exact
    assert len(findings.problems) == len(expected)
    for problem, words in zip(findings.problems, expected, strict=True):
        assert words in problem
