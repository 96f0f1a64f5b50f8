"""The speed benchmark's table of presets: Rollick over SB3 for every preset outside Atari, in short runs."""

import re
import statistics

import preset_trials
from counterparts import sb3_class
from forks import MeasurementError
from preset_trials import MOST_LEARNING_STARTS, MOST_ROLLOUT_STEPS, MOST_TRAIN_FREQ
from reporting import figure, median, print_table, ratios
from runner import require_same_work, thread_counts

from rollick.catalogue import ALGORITHMS
from rollick.experiments.config import presets

_SECONDS = 0.4  # the least that SB3 is timed for in a turn
_METHOD = f"""\
Each figure is the median over the turns of Rollick's steps a second over SB3's, at SB3's better number of threads.
In a turn, both take the same environment and gradient steps, or in ARS the same number of episodes, whose lengths
may differ. SB3 uses `DummyVecEnv`. Making the models and their first updates aren't timed, and Rollick chooses its
backend as it would for the preset's whole budget. A turn times SB3 for {_SECONDS} s or more.
These settings are changed alike for both:

- A rollout has at most {MOST_ROLLOUT_STEPS:,} steps. That lowers `n_steps`, or in ARS `n_delta` and `n_top`.
- `learning_starts` is at most {MOST_LEARNING_STARTS}, and the steps before it aren't timed.
- With `gradient_steps=-1`, `train_freq` is at most {MOST_TRAIN_FREQ} steps.
- Epsilon has its final value from the start."""


def chosen_presets(pattern):
    """The algorithm and environment of each preset outside Atari whose title, such as "PPO Ant", has a match."""
    pairs = [(algorithm, name) for algorithm in ALGORITHMS for name in presets.names(algorithm) if name != "Atari"]
    return [pair for pair in pairs if re.search(pattern, " ".join(pair))]


def has_counterpart(algorithm, name):
    """Whether SB3 or sb3-contrib can train a preset. Neither has self-play."""
    return sb3_class(algorithm) is not None and "pool_size" not in presets.find(algorithm, name).settings


def ratio_over_sb3(contest, has_equal_steps):
    """The median ratio in a result of `preset_trials.contest`, against SB3's number of threads with the best median."""

    def with_rates(turns):
        return [turn | {"rate": turn["steps"] / turn["seconds"]} for turn in turns]

    for theirs in contest["sb3"].values():
        for our_turn, their_turn in zip(contest["rollick"], theirs, strict=True):
            require_same_work({"rollick": [our_turn], "sb3": [their_turn]})
            if has_equal_steps and our_turn["steps"] != their_turn["steps"]:
                raise MeasurementError(f"Rollick took {our_turn['steps']} steps, and SB3 {their_turn['steps']}.")
    best = max(map(with_rates, contest["sb3"].values()), key=median)
    return statistics.median(ratios(with_rates(contest["rollick"]), best))


def _measure(runner, algorithm, name):
    """The preset's ratio, and Rollick's engine."""
    run = preset_trials.short_run(algorithm, name)
    arguments = [thread_counts(), len(runner.turns), _SECONDS * runner.options.length]
    key = ["preset", algorithm, name, run.changes, *arguments]
    contest = runner.ledger.result(f"Preset {run.workload.title}", key, lambda: preset_trials.contest(run, *arguments))
    return ratio_over_sb3(contest, has_equal_steps=algorithm != "ARS"), contest["engine"]


def _summary(gains, n_failed):
    """`gains` has the ratio of each preset, by its title."""
    worst = min(gains, key=gains.get)
    best = max(gains, key=gains.get)
    left_out = f" {n_failed} more failed, and are left out." if n_failed else ""
    return (
        f"The geometric mean of these {len(gains)} presets is {figure(statistics.geometric_mean(gains.values()))}x. "
        f"The worst is {worst} at {figure(gains[worst])}x, and the best {best} at {figure(gains[best])}x.{left_out}"
    )


def all_presets(runner):
    pairs = chosen_presets(runner.options.only_presets)
    compared = [pair for pair in pairs if has_counterpart(*pair)]
    cells = dict.fromkeys(compared, "failed")
    gains = {}
    on_torch = []
    for algorithm, name in compared:
        title = f"{algorithm} {name}"
        with runner.ledger.attempt(f"Preset {title}"):
            gains[title], engine = _measure(runner, algorithm, name)
            cells[algorithm, name] = figure(gains[title])
            if engine != "fused":
                on_torch.append(title)

    algorithms = list(dict.fromkeys(algorithm for algorithm, _ in compared))
    names = sorted({name for _, name in compared})
    rows = [[name, *(cells.get((algorithm, name), "") for algorithm in algorithms)] for name in names]
    print_table("Every preset, in times SB3's speed", ["Environment", *algorithms], rows)
    if gains:
        print(f"\n{_summary(gains, len(compared) - len(gains))}")
        engines = (
            f"These ran on the torch engine: {', '.join(on_torch)}." if on_torch else "All ran on the fused engine."
        )
        print(f"{engines}\n\n{_METHOD}")
    if alone := [" ".join(pair) for pair in pairs if pair not in cells]:
        print(f"\nSB3 has no counterpart to these, so they aren't in the mean: {', '.join(alone)}.", flush=True)
