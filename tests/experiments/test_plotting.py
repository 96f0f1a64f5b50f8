import json
import re
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure
from toys import Counter

import rollick
from rollick import ConfigError
from rollick.cli import main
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


def legend(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def trained(kind, seed, env=Counter, folder=None, **settings):
    sizes = {"learning_starts": 99} if kind is rollick.DQN else {"n_steps": 12}
    model = kind("MlpPolicy", env, seed=seed, policy_kwargs={"net_arch": []}, **sizes, **settings)
    if folder is not None:
        model.set_logger(Logger(folder, ["csv"]))
    return model.learn(24, log_interval=1)


def test_three_algorithms_over_five_seeds_are_three_bands_as_models_files_and_folders():
    kinds = (rollick.A2C, rollick.DQN, rollick.TRPO)
    models = [trained(kind, seed, folder=f"logs/{kind.__name__}{seed}") for kind in kinds for seed in range(5)]
    for number, model in enumerate(models):
        model.save(str(number))
    for runs in (models, "logs", (rollick.load(str(number)) for number in range(15))):
        figure = rollick.plot(runs)
        assert legend(figure) == ["A2C (5 runs)", "DQN (5 runs)", "TRPO (5 runs)"]
        (axes,) = figure.axes
        assert (len(axes.lines), len(axes.collections), axes.get_title()) == (3, 3, "Counter")
        assert axes.lines[0].get_xydata().tolist() == [[12, 3], [24, 3]]


def test_code_and_environments_set_curves_apart_and_seeds_do_not():
    def schedule(start):
        return lambda progress: start * progress

    rates = [trained(rollick.A2C, seed, learning_rate=schedule(start)) for start in (0.1, 0.2) for seed in (0, 1)]
    assert [re.sub(r"#\w+", "", label) for label in legend(rollick.plot(rates))] == [
        "A2C, learning_rate=<lambda>(start=0.1) (2 runs)",
        "A2C, learning_rate=<lambda>(start=0.2) (2 runs)",
    ]
    lengths = [trained(rollick.A2C, seed, lambda n=n: Counter(n)) for n in (2, 4) for seed in (0, 1)]
    assert [re.search(r"'length': \d.*\(2 runs", label, re.S)[0][10] for label in legend(rollick.plot(lengths))] == [
        "2",
        "4",
    ]


def test_labels_join_runs_but_never_hide_that_settings_differ():
    for name in "abc":
        log(f"bare/{name}", [(1, 1)])
    log("runs/a", [(1, 1)], gamma=0.9)
    log("runs/b", [(1, 1)], gamma=0.5)
    figure = rollick.plot({"_$a^$": "bare", "mine": ["runs/a", "runs/b"]}, metric="score", title="$^$")
    assert legend(figure) == ["_$a^$ (3 runs)", "mine, gamma=0.9", "mine, gamma=0.5"]
    assert figure._repr_png_()[0].startswith(b"\x89PNG")  # as mathtext, those would raise
    Path("runs/a/label.txt").write_text("high")
    assert legend(rollick.plot("runs", metric="score")) == ["high", "PPO"]
    assert (
        main(["plot", "bare/a", "bare/b", "--label", "x", "--label", "x", "--metric", "score", "--out", "a.svg"]) == 0
    )
    assert ">x (2 runs)<" in Path("a.svg").read_text()


@pytest.mark.parametrize("window", [1, 2, 3, 4, 9, 50])
def test_smoothing_is_the_centred_rolling_mean_of_pandas(window):
    values = pd.Series([0.0, 9, 3, 4, 20, 1])
    log("run", enumerate(values))
    (line,) = rollick.plot("run", metric="score", smooth=window).axes[0].lines
    assert line.get_ydata() == pytest.approx(values.rolling(window, center=True, min_periods=1).mean())


def test_curves_are_added_to_given_axes_and_no_two_look_alike():
    log("run", [(1, 1), (2, 2)])
    axes = Figure().subplots()
    axes.axhline(0)
    for number in range(12):
        figure = rollick.plot({number: "run"}, metric="score", ax=axes)
    assert figure is axes.figure
    assert legend(figure) == [str(number) for number in range(12)]
    assert len({(line.get_color(), line.get_linestyle()) for line in axes.lines[1:]}) == 12


def test_bad_arguments_are_named():
    log("run", [(1, 1)])
    for runs, options, message in [
        ([], {}, "nothing to plot"),
        (3, {}, "3 can't be plotted"),
        (rollick.PPO(), {}, "Nothing has been logged yet"),
        ("run", {"smooth": 0.9}, "smooth=0.9 .* whole number"),
        ("run", {"metric": ["score"]}, "one name"),
        ("run", {"metric": "score", "ax": 1}, "axes"),
    ]:
        with pytest.raises(ConfigError, match=message):
            rollick.plot(runs, **options)


def test_an_argument_that_became_state_does_not_set_seeds_apart():
    class Drawn(Counter):
        def reset(self, *, seed=None, options=None):
            self.length = self.length if seed is None else 2 + seed % 10
            return super().reset(seed=seed)

    assert legend(rollick.plot(trained(rollick.A2C, seed, Drawn) for seed in (0, 1))) == ["A2C (2 runs)"]


def test_a_comparison_is_drawn_by_its_names_and_without_its_failed_runs():
    def fragile(env, seed):
        def rate(progress):
            return 0.1 / (seed != 1 or progress > 0.4)

        return rollick.PPO("MlpPolicy", env, n_steps=8, batch_size=8, learning_rate=rate, seed=seed)

    entrants = {"$a$": {"algo": "a2c", "n_steps": 8}, "_b": fragile}
    with pytest.warns(UserWarning, match="failed"):
        result = rollick.compare(
            Counter, entrants, steps=24, seeds=3, out="out", eval_episodes=1, checkpoints=False, n_jobs=1
        )
    assert legend(rollick.plot(result)) == ["$a$ (3 runs)", "_b (2 runs)"]
    with pytest.warns(UserWarning, match="Left out, since they have failed"):
        assert sorted(legend(rollick.plot("out"))) == ["$a$ (3 runs)", "_b (2 runs)"]
