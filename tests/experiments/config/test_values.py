import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from rollick import ConfigError, Episodes, LinearSchedule, View
from rollick.experiments.config.files import Bare
from rollick.experiments.config.values import meaning, spelt

CASES = {
    "3e-4": 0.0003,
    "1E5": 100000.0,
    "100_000": 100000,
    "010": 10,
    ".5": 0.5,
    " -1 ": -1,
    "TRUE": True,
    "Off": False,
    "None": None,
    "inf": math.inf,
    "-3:0": "-3:0",
    "auto_0.1": "auto_0.1",
    "1,000": "1,000",
    "lin_2.5e-4": LinearSchedule(0.00025),
    "LinearSchedule(1, end=0.5)": LinearSchedule(1, 0.5),
    "rollick.Episodes(2)": Episodes(2),
    "[1, episode]": [1, "episode"],
    "{net_arch: [64], ortho_init: false}": {"net_arch": [64], "ortho_init": False},
    "{'norm_obs': False}": {"norm_obs": False},
    "dict(a=dict(pi=[2,\n 3]), f=nn.ReLU, x=-2.5,)": {"a": {"pi": [2, 3]}, "f": nn.ReLU, "x": -2.5},
    "dict(o=th.optim.AdamW, betas=(0.9, 0.99))": {"o": torch.optim.AdamW, "betas": (0.9, 0.99)},
    "dict(past=View('action', '-3:-1', pad=0))": {"past": View("action", [-3, -2, -1], pad=0)},
}


@pytest.mark.parametrize(("text", "expected"), CASES.items())
def test_text_has_its_meaning_and_survives_json(text, expected):
    found = meaning(text, quoted_too=True)
    assert (found, type(found)) == (expected, type(expected))
    assert meaning(json.loads(json.dumps(spelt(found), allow_nan=False)), quoted_too=True) == expected


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["{!r}", "{:.17e}", "{:.17E}", "{:_}"]))
def test_every_number_is_read_exactly(number, form):
    assert meaning(form.format(number), quoted_too=True) == number


def test_quotes_keep_text_for_readers_of_unknown_types():
    given = {"a": "12", "b": Bare("12"), "c": Bare("none"), "d": Bare("None"), "e": ["f(x)"]}
    assert meaning(given, quoted_too=False) == {"a": "12", "b": 12, "c": "none", "d": None, "e": ["f(x)"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("open('made', 'w')", "never evaluated"),
        ("dict(a=__import__('os').mkdir('made'))", "never evaluated"),
        ("dict(a=[64] * 2)", "never evaluated"),
        ("dict(a=lambda x: x)", "never evaluated"),
        ("[x for x in (1,)]", "never evaluated"),
        ("dict(a=nn.ReLU())", "never evaluated"),
        ("dict(**{'a': 1})", "keys must be names"),
        ("dict(a=1, a=2)", "repeated"),
        ("dict(a=nn.ReLUU)", "Did you mean 'nn.ReLU'"),
        ("dict(a=os.system)", "not an activation or an optimiser"),
        ("dict(a=1", "can't be read"),
        ("View('obs', '3:1')", "runs upwards"),
        ("Episodes()", "can't be read"),
        ("[" * 50 + "]" * 50, "nested"),
        ("[" + "-" * 9000 + "1]", "nested"),
        ("[" + "1," * 9000 + "]", "characters long"),
    ],
    ids=lambda value: value[:20],
)
def test_code_is_refused_and_never_run(text, message):
    with pytest.raises(ConfigError, match=message):
        meaning(text, quoted_too=True)
    assert not Path("made").exists()
