"""Train with published settings and budgets, and write the table and the curves of docs/results.md.

Each finished run is kept as a file, so the script goes on where it stopped. Delete the folder to start again.
"""

import argparse
import json
import math
import os
import re
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import forks
import learning
from learning import TASKS
from matplotlib.figure import Figure

from rollick.machine import usable_cores

ROOT = Path(__file__).resolve().parent.parent
PAGE, CURVES = ROOT / "docs" / "results.md", ROOT / "docs" / "results.png"
LIBRARIES = {"rollick": "Rollick", "sb3": "SB3"}
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def train(folder, name, library, seed):
    """Whether the run is finished. One that fails says why, and doesn't stop the others."""
    path = folder / f"{name}.{library}.{seed}.json"
    if path.exists():
        return True
    try:
        result = forks.call(learning.run, TASKS[name], library, seed) | {"seed": seed}
    except forks.MeasurementError as error:
        print(f"{path.stem} failed:\n{error}", file=sys.stderr)
        return False
    path.with_suffix(".part").write_text(json.dumps(result))
    path.with_suffix(".part").replace(path)
    print(f"{path.stem}: {result['score']:.1f} after {result['seconds']:.0f} s", flush=True)
    return True


def finished(folder, name, library):
    runs = (json.loads(path.read_text()) for path in folder.glob(f"{name}.{library}.*.json"))
    return sorted(runs, key=lambda run: run["seed"])


def number(value):
    return f"{value:.1f}" if abs(value) < 100 else f"{value:.0f}"


def table(folder, names):
    rows = [["Task", "Steps", "Published", "Library", "Median", "Each seed", "Seconds a run"], ["---"] * 7]
    for name in names:
        task = TASKS[name]
        lead = [task.title, f"{task.preset().total_timesteps:,}", f"{task.published:g}"]
        for library, label in LIBRARIES.items():
            if runs := finished(folder, name, library):
                scores, seconds = [run["score"] for run in runs], statistics.median(run["seconds"] for run in runs)
                median = statistics.median(scores)
                short = " (short)" if median < task.short_below else ""
                rows.append([*lead, label, number(median) + short, ", ".join(map(number, scores)), f"{seconds:.0f}"])
                lead = [""] * len(lead)
        if any(lead):
            rows.append([*lead, "", "not run", "", ""])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def draw(folder, names):
    height = math.ceil(len(names) / 4)
    figure, handles = Figure(figsize=(13, 2.4 * height + 0.6), layout="constrained"), {}
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(height, 4, place)
        axes.set_title(TASKS[name].title, fontsize=10)
        axes.xaxis.set_major_formatter(lambda steps, _: f"{steps / 1000:g}k")
        handles["Published"] = axes.axhline(TASKS[name].published, color="grey", linestyle="--")
        for colour, (library, label) in enumerate(LIBRARIES.items()):
            for run in finished(folder, name, library):
                [handles[label]] = axes.plot(*zip(*run["curve"], strict=True), color=f"C{colour}", linewidth=1)
    figure.supxlabel("Environment steps")
    figure.supylabel("Mean return of training episodes")
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=len(handles))
    figure.savefig(CURVES, dpi=80)


def write_page(folder):
    names = sorted(TASKS, key=lambda name: TASKS[name].title)
    begun = [name for name in names if any(folder.glob(f"{name}.*.json"))]
    if not begun:
        raise SystemExit(f"{folder} holds no finished run, so {PAGE} is left as it is.")
    page, found = re.subn(r"^\| Task \|.*\n(\|.*\n)*", lambda _: table(folder, names), PAGE.read_text(), flags=re.M)
    if found != 1:
        raise SystemExit(f"{PAGE} must have one table whose first column is 'Task'.")
    PAGE.write_text(page)
    draw(folder, begun)
    print(f"Wrote {PAGE} and {CURVES}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"the tasks, by default all of: {', '.join(TASKS)}")
    parser.add_argument("--library", choices=LIBRARIES, default="rollick", help="what trains (default: rollick)")
    parser.add_argument("--seeds", type=int, default=5, help="how many seeds in a row (default: 5)")
    parser.add_argument("--first-seed", type=int, default=0, help="the first of them (default: 0)")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time (default: one a core)")
    parser.add_argument("--folder", type=Path, default=ROOT / "runs" / "results", help="where runs are kept")
    parser.add_argument("--write", action="store_true", help="train nothing, and write the page from the kept runs")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TASKS):
        parser.error(f"{', '.join(sorted(unknown))} is not one of: {', '.join(TASKS)}")
    if min(options.seeds, options.jobs) < 1:
        parser.error("--seeds and --jobs must be 1 or more")
    if options.first_seed < 0:
        parser.error("--first-seed must be 0 or more")
    if options.write:
        write_page(options.folder)
        return
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(_ONE_THREAD)  # before the server that forks the runs starts
    # The longest runs go first, so that short ones keep every core busy at the end.
    names = [name for name in reversed(TASKS) if name in options.names or not options.names]
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    runs = [(name, options.library, seed) for name in names for seed in seeds]
    with ThreadPoolExecutor(options.jobs) as pool:
        if failures := list(pool.map(lambda run: train(options.folder, *run), runs)).count(False):
            raise SystemExit(f"{failures} of {len(runs)} runs failed.")
    print("All runs are finished. --write puts them into the page.")


if __name__ == "__main__":
    main()
