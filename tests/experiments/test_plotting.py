import json
from pathlib import Path

import pytest

from rollick import ConfigError
from rollick.experiments.plotting import draw, gather
from rollick.logging.logger import Logger


def log(folder, points, form="csv", **settings):
    logger = Logger(folder, [form])
    for step, value in points:
        logger.record("score", value)
        logger.dump(step)
    if settings:
        Path(folder, "settings.json").write_text(json.dumps({"algo": "PPO", "env": "E"} | settings))


def test_seeds_meet_on_the_steps_that_all_of_them_cover():
    log("runs/a", [(0, 0), (10, 10), (20, float("nan")), (30, 30), (100, 0)], seed=0)
    log("runs/b", [(10, 100), (20, 0), (30, 50)], "json", seed=1, backend="process")
    with pytest.warns(UserWarning, match="ends at step 30"):
        (curve,) = gather([Path("runs"), Path("runs/a")], "score")
    assert (curve.steps.tolist(), curve.values.tolist()) == ([10, 20, 30], [[10, 20, 30], [100, 0, 50]])
    assert str(curve) == "PPO: 40 at step 30 (from 30 to 50 over 2 runs)"


def test_labels_say_what_differs_and_stay_text():
    log("runs/a", [(1, 1)], gamma=0.9)
    log("runs/b", [(1, 1)], gamma=0.5)
    log("runs/c", [(1, 1)], algo="DQN", gamma=0.1)
    assert [curve.label for curve in gather([Path("runs")], "score")] == ["PPO, gamma=0.9", "PPO, gamma=0.5", "DQN"]
    log("_$a^$ <b>", [(1, 1), (2, 2)])
    draw(gather([Path("_$a^$ <b>")], "score"), "score", Path("out.svg"))
    assert ">_$a^$ &lt;b&gt;<" in Path("out.svg").read_text()


def test_what_would_mislead_is_named():
    log("runs/a", [(1, 1)], seed=0)
    log("runs/b", [(1, 1)], seed=0)
    log("runs/c", [(1, None)])
    with pytest.warns(UserWarning, match="same seed"), pytest.warns(UserWarning, match="Left out.*c$"):
        curves = gather([Path("runs")], "score")
    with pytest.raises(ConfigError, match="Did you mean 'score'"):
        gather([Path("runs")], "scor")
    with pytest.raises(ConfigError, match=r"must end in \.png"):
        draw(curves, "score", Path("runs/a/progress.csv"))
    for points, message in (([(2, 1), (1, 1)], "holds several runs"), ([(1, "text")], "is not a number")):
        log(message, points)
        with pytest.raises(ConfigError, match=message):
            gather([Path(message)], "score")
