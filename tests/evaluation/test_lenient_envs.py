import threading

import pytest
from gymnasium import spaces, wrappers
from toys import Counter

from rollick import A2C, evaluate_policy


class Locked(Counter):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"lock": threading.Lock()}


def with_floats_for_integers():
    space = spaces.Dict(count=spaces.Discrete(9), flags=spaces.MultiBinary(2))
    return wrappers.TransformObservation(Counter(), lambda obs: {"count": float(obs[0]), "flags": [1.0, 0.0]}, space)


@pytest.mark.parametrize("make", [Locked, with_floats_for_integers])
def test_what_training_takes_evaluate_policy_takes(make):
    assert evaluate_policy(A2C("MlpPolicy", make, seed=0).learn(5), make(), 2) == (3, 0)
