"""Values that only Python can give, as a run's folder records them."""

import dataclasses
import functools
import json
import operator

import numpy as np
from toys import Counter

from rollick.experiments.config.envs import EnvPlan
from rollick.experiments.config.values import spelt, spelt_exactly
from rollick.experiments.runs import env_digest


@dataclasses.dataclass
class Layout:
    size: int


def test_numpys_numbers_are_written_as_numbers():
    assert json.dumps(spelt_exactly({"size": np.int64(5), "wind": [np.float32(0.5)]})) == '{"size": 5, "wind": [0.5]}'


def test_arrays_and_objects_are_written_alike_in_every_process():
    assert spelt_exactly({"goal": np.array([1, 2])}) == "{'goal': array([1, 2])}"
    assert spelt_exactly({"layout": Layout(3)}) == "{'layout': Layout(size=3)}"
    assert spelt_exactly({"lock": object()}) == "{'lock': <object object>}"


def test_a_partial_schedule_is_written_with_its_arguments():
    assert spelt(functools.partial(operator.mul, 0.1)) == "mul with [0.1, {}]"


def test_a_function_is_written_with_its_numbers():
    assert spelt(lambda left: 0.5 * left**2 + 3 * left**2).endswith(" of 0.5, 2, 3")
    assert spelt(lambda left: 4 * left + 1.0 - 1).endswith(" of 4, 1.0, 1")


def test_environments_of_one_name_have_digests_of_their_own():
    def digests():
        makers = [Counter, *(functools.partial(Counter, length) for length in (4, 5, "long"))]
        makers += [lambda length=length: Counter(length) for length in (4, 5)]
        plans = [EnvPlan("Counter", maker=maker) for maker in makers]
        plans += [EnvPlan("Counter", {"layout": Layout(size)}, maker=Counter) for size in (4, 5)]
        return [env_digest(plan) for plan in plans]

    assert digests() == digests()
    assert len(set(digests())) == 8
