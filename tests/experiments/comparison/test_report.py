"""The report of a comparison, on runs that are made up so that every figure is known by hand."""

import json
import math
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from rollick import ConfigError
from rollick.experiments.comparison.charts import band_of
from rollick.experiments.comparison.curves import Point, read_curve
from rollick.experiments.comparison.folders import folder_name
from rollick.experiments.comparison.page import page
from rollick.experiments.comparison.progress import Progress, RunKey
from rollick.experiments.comparison.report import Comparison
from rollick.experiments.comparison.results import EntrantResult, RunResult
from rollick.experiments.comparison.wording import number

OUT = Path("out")


def entrant(name, scores, threshold=10, steps=400):
    """Each run's return is 99 by luck at step 50, and then rises evenly to its score in 400 steps and 8 seconds."""
    runs = []
    for seed, score in enumerate(scores):
        folder = OUT / folder_name(name) / f"seed-{seed}"
        if isinstance(score, str):
            runs.append(RunResult(seed, folder, None, score, None, []))
            continue
        curve = [Point(25, 0.5, math.nan, False), Point(50, 1.0, 99.0, False)]
        curve += [Point(100 * quarter, 2.0 * quarter, score * quarter / 4, True) for quarter in (1, 2, 3, 4)]
        runs.append(RunResult(seed, folder, score, None, "the return", curve))
    return EntrantResult(name, "the defaults", steps, threshold, runs)


def compared(*entrants, env="Toy-v0"):
    return Comparison(env, OUT, entrants[0].threshold, {each.name: each for each in entrants})


def test_the_figures_and_the_words():
    low = entrant("low", [4, 8, 8, 12])
    high = entrant("high", [16, 20, 40, 44])
    near = entrant("near", [8, 14, 18, 42])
    result = compared(low, high, near)
    summary = json.loads(json.dumps(result.as_json(), allow_nan=False))
    assert list(summary["entrants"]) == ["high", "near", "low"]
    assert [each["iqm"] for each in summary["entrants"].values()] == [30, 16, 8]
    assert [run["steps_to_threshold"] for run in summary["entrants"]["high"]["runs"]] == [300, 200, 100, 100]
    assert (high.n_reached, high.steps_to_threshold, high.seconds_to_threshold) == (4, 150, 3)
    assert (near.n_reached, near.steps_to_threshold) == (3, 300)  # of never, 300, 300 and 100
    assert (low.n_reached, low.steps_to_threshold, low.seconds_to_threshold) == (1, None, None)
    assert result.probability("high", "near") == 12 / 16
    assert result.probability("near", "high") == 4 / 16
    assert result.can_tell_apart("low", "high")
    assert not result.can_tell_apart("high", "near")

    lines = repr(result).splitlines()
    assert "high is better than low: a run of high beats one of low with probability 1.00 (p = 0.029)." in lines
    assert any(line.startswith("These seeds can't tell high and near apart") for line in lines)
    row = next(line for line in lines if line.startswith("high  "))
    assert re.split(r"  +", row) == ["high", "4", "30.00", "16.00 to 44.00", "400", "8.0", "4 of 4", "150", "3.0"]
    with pytest.raises(ConfigError, match="Did you mean 'high'"):
        result.probability("hihg", "low")


def test_three_seeds_never_tell_and_the_report_says_why():
    text = repr(compared(entrant("a", [1, 2, 3], None), entrant("b", [97, 98, 99], None, steps=800)))
    assert "These seeds can't tell b and a apart" in text
    assert "at least 4 seeds" in text
    assert "different numbers of steps" in text
    assert "With --threshold" in text
    assert "too narrow" in text


def test_failed_runs_lose_and_never_reach_the_threshold():
    fragile = entrant("fragile", ["It diverged", 100, "It diverged", "It diverged"])
    result = compared(fragile, entrant("steady", [20, 20, 20, 20]), entrant("broken", ["No."] * 4))
    assert (fragile.iqm, fragile.interval, fragile.steps_to_threshold) == (100, None, None)
    assert result.probability("steady", "fragile") == 0.75
    assert [pair[:3] for pair in result.pairs] == [("steady", "fragile", 0.75)]
    assert "fragile failed on seeds 0, 2, 3: It diverged." in result.notes()
    assert "1 of 4" in result.table()[1]
    assert result.runs_by_label()["fragile"] == [OUT / "fragile/seed-1"]
    assert "broken" not in result.runs_by_label()
    json.dumps(result.as_json(), allow_nan=False)


def test_a_band_is_the_interquartile_mean_of_the_curves():
    band = band_of(entrant("a", [16, 20, 40, 44]), "seconds")
    assert (band.x[0], band.x[-1]) == (1, 8)
    assert (band.middle[0], band.low[0], band.high[0]) == (99, 99, 99)
    assert (band.middle[-1], band.low[-1], band.high[-1]) == (30, 16, 44)


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.texts.append(text)


def test_names_stay_text_in_a_page_that_loads_nothing():
    name = """</title></svg><script>alert("&amp;")</script><img src='x'>"""

    def parsed(name):
        entrants = entrant(name, [1, 20, name]), entrant("other", [3, 4, 5])
        return Parsed(page(compared(*entrants, env=name)))

    found = parsed(name)
    assert found.tags == parsed("plain").tags
    assert found.texts.count(name) == 8  # the table, the legend, two curves, the scores, and three runs
    assert not {"script", "link", "img"} & set(found.tags)
    assert not {"src", "href"} & found.attributes
    assert found.tags.count("polyline") == 4
    assert {"environment steps", "seconds of training"} <= set(found.texts)


def test_control_characters_reach_neither_the_terminal_nor_the_page():
    result = compared(entrant("a\x1b[2J\n\ud800", [1, "\x1b[31m"]), entrant("b", [3, 4]))
    for text in (repr(result), page(result)):
        assert "\x1b" not in text
        assert rb"a\x1b[2J\n\ud800" in text.encode()


@pytest.mark.parametrize("scores", [[0], [500, 500], [1e-9, 2e-9], [-1e15, 1e15], ["No."]])
def test_any_scores_can_be_drawn(scores):
    text = page(compared(entrant("a", scores, None)))
    assert not re.search(r"\b(nan|inf)\b", text)
    assert text.count("<title>seed") == sum(not isinstance(score, str) for score in scores)


def test_every_name_has_a_folder_of_its_own_within_the_comparisons():
    names = ["PPO", "..", "../up", "a/b", "a b", "a-b", "", "summary.json", "强", "弱", "x" * 300, "x" * 301]
    folders = [folder_name(name) for name in names]
    assert folders[0] == "PPO"
    assert len(set(folders)) == len(names)
    assert all(re.fullmatch(r"\w[\w-]{0,39}(\.[0-9a-f]{8})?", folder) for folder in folders)


def test_numbers():
    assert [number(value) for value in (0, 0.012345, -3.5, 475, 12345.67)] == [
        "0",
        "0.01235",
        "-3.500",
        "475.0",
        "12,345.7",
    ]


def test_a_line_that_a_kill_cut_short_is_no_point(tmp_path):
    (tmp_path / "curve.csv").write_text("steps,seconds,mean_return,is_full\n10,0.5,3.0,1\n20,1.0,4")
    assert read_curve(tmp_path) == [(10, 0.5, 3.0, True)]


def test_the_time_left_goes_by_each_entrants_own_speed():
    now = 1.0
    keys = [RunKey(name, seed) for seed in (0, 1) for name in ("fast", "slow")]
    progress = Progress(dict.fromkeys(keys, 1000), n_earlier=2, clock=lambda: now)
    assert progress.status(2) == "2 of 6 runs done"
    for key, resumed_at in zip(keys, (0, 400), strict=False):
        progress.note_start(key)
        progress.note_steps(key, resumed_at)
    now = 11.0
    progress.note_end(keys[0], has_finished=True)  # 10 s a run
    progress.note_steps(keys[1], 500)  # 100 s a run, of which 50 s are left
    assert progress.seconds_left(1) == pytest.approx(50 + 10 + 100)
    assert progress.status(2) == "3 of 6 runs done, about 1 min 50 s left"
    assert progress.details() == "slow seed 0: 50%"
    assert progress.share_done == 1500 / 4000
