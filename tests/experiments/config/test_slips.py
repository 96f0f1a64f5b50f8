import json
from pathlib import Path

import pytest

from rollick import ConfigError
from rollick.experiments.config.plan import resolve


def plan(text, name="x.yml"):
    Path(name).write_text(text, encoding="utf-8")
    return resolve([("env", "CartPole-v1")], Path(name))


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("total_timesteps: 100.000", "x.yml", "line 1: total_timesteps has 100.000, which could mean 100 or 100000"),
        ("n_steps = 2.000", "x.toml", "could mean 2 or 2000"),
        ('{"net_arch": [64, 1.000]}', "x.json", "could mean 1 or 1000"),
        ("gamma: 0.9\nnet_arch: [1,024]", "x.yml", "line 2: 1,024 would be read as two values"),
        ("net_arch: {pi: [64, 2,048], vf: []}", "x.yml", "2,048 would be read"),
        ("env_kwargs: {limits: {size: 1,500}}", "x.yml", "1,500 would be read"),
    ],
)
def test_a_thousands_mark_is_refused(text, name, message):
    with pytest.raises(ConfigError, match=message):
        plan(text, name)


def test_what_only_looks_like_one_is_read():
    found = plan("gamma: 1.000\nn_steps: 64.0\nnet_arch: [64,128]\nenv_kwargs: {a: [1, 024], b: 1.000}")
    assert (found.settings["gamma"], found.settings["n_steps"]) == (1, 64)
    assert found.settings["policy_kwargs"]["net_arch"] == [64, 128]
    assert found.env.kwargs == {"a": [1, 24], "b": 1}
    assert repr(plan("gamma = 1.000\n[env_kwargs]\nb = 2.000", "x.toml").env.kwargs) == "{'b': 2.0}"


@pytest.mark.parametrize("name", ["x.json", "x.yml"])
@pytest.mark.parametrize("ascii_only", [True, False])
def test_valid_json_keeps_its_text_whatever_it_looks_like(name, ascii_only):
    text = "#1, 'a', \N{ROCKET} \x85\u2028 <<"
    assert plan(json.dumps({"env_kwargs": {"a": text}}, ensure_ascii=ascii_only), name).env.kwargs == {"a": text}
