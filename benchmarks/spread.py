"""Whether Rollick's scores on a task of results.py lie lower than SB3's, or spread more, from kept runs of both.

    python benchmarks/results.py ppo-pendulum --folder runs/spread --first-seed 13 --seeds 40
    python benchmarks/results.py ppo-pendulum --folder runs/spread --first-seed 13 --seeds 20 --library sb3
    python benchmarks/spread.py ppo-pendulum --folder runs/spread

All three tests are two-sided. Use fresh seeds, and not those whose scores raised the question.
"""

import argparse
from pathlib import Path

import numpy as np
from learning import TASKS
from reporting import figure, print_table
from results import LIBRARIES, finished, number
from scipy import stats

_LEAST_RUNS = 5


def p_values(ours, theirs, threshold):
    """The p-value of each test of two arrays of scores, by the test's description."""
    counts = [[np.sum(scores < threshold), np.sum(scores >= threshold)] for scores in (ours, theirs)]
    return {
        "Location: Mann-Whitney's rank test": stats.mannwhitneyu(ours, theirs).pvalue,
        "Spread: Brown-Forsythe's test of the distances from the median": stats.levene(ours, theirs).pvalue,
        "Lower tail: Fisher's exact test of the numbers of short runs": stats.fisher_exact(counts).pvalue,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=TASKS)
    parser.add_argument("--folder", type=Path, required=True, help="where results.py has kept the runs")
    options = parser.parse_args()
    task = TASKS[options.name]
    samples = []
    rows = []
    for library, label in LIBRARIES.items():
        scores = np.array([run["score"] for run in finished(options.folder, options.name, library)])
        if len(scores) < _LEAST_RUNS:
            parser.error(f"{options.folder} has {len(scores)} runs of {label}, and at least {_LEAST_RUNS} are needed")
        samples.append(scores)
        quartiles = map(number, np.percentile(scores, [0, 25, 50, 75, 100]))
        rows.append([label, str(len(scores)), *quartiles, str(np.sum(scores < task.short_below))])
    header = ["Library", "Seeds", "Worst", "Lower quartile", "Median", "Upper quartile", "Best", "Short runs"]
    note = f"A short run scores below {number(task.short_below)}, which is 10% below the published return."
    print_table(task.title, header, rows, note)
    tests = p_values(*samples, task.short_below)
    print_table("Is the difference chance?", ["Test", "p"], [[name, figure(p)] for name, p in tests.items()])


if __name__ == "__main__":
    main()
