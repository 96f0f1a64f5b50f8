"""Times many seeds in one command against their share of the cores: `python benchmarks/seeds.py`.

One run is `rollick train CartPole-v1 --steps 100k`, alone on one thread. Ten of them on two cores have a share of five
times its time, and `--seeds 10` should take at most 1.2 times that. The second ratio is stricter: its share leaves out
the start of Python and the imports, which the command with many seeds pays too, but only once a process.

Further options, such as `--no-preset` or `--compile-env`, go to every command.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rollick.machine import usable_cores

# Runs a command three times in one process, and prints the seconds of the last.
WARM = """
import sys, time
from rollick.cli import main
for again in "abc":
    started = time.perf_counter()
    assert main([*sys.argv[1:-1], sys.argv[-1] + again]) == 0
print(time.perf_counter() - started)
"""


def run(arguments, threads):
    """The seconds that Python takes with these arguments, and what it prints."""
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    if threads is not None:
        variables["OMP_NUM_THREADS"] = str(threads)
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], env=variables, check=True, stdout=subprocess.PIPE, text=True)
    return time.perf_counter() - started, done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", default="100k")
    parser.add_argument("--repeats", type=int, default=3)
    options, further = parser.parse_known_args()
    train = ["train", "CartPole-v1", "--steps", options.steps, *further]
    rounds = math.ceil(options.seeds / usable_cores())
    ratios = []
    for seed in range(options.repeats):
        with tempfile.TemporaryDirectory() as folder:
            one = [*train, "--seed", str(seed), "--backend", "inline", "--out", str(Path(folder, "one"))]
            many = [*train, "--seeds", str(options.seeds), "--out", str(Path(folder, "many"))]
            warm = float(run(["-c", WARM, *one], threads=1)[1].split()[-1])  # first, since it fills any caches
            alone, _ = run(["-m", "rollick.cli", *one], threads=1)
            together, _ = run(["-m", "rollick.cli", *many], threads=None)
            finished = len(list(Path(folder, "many").glob("seed-*/result.json")))
        if finished != options.seeds:
            sys.exit(f"Only {finished} of {options.seeds} runs finished.")
        ratios.append((together / (rounds * alone), together / (rounds * warm)))
        print(
            f"{options.seeds} seeds on {usable_cores()} cores: {together:.1f} s. "
            f"One command: {alone:.1f} s, ratio {ratios[-1][0]:.2f}. "
            f"One run in a warm process: {warm:.1f} s, ratio {ratios[-1][1]:.2f}.",
            flush=True,
        )
    of_commands, of_warm_runs = map(statistics.median, zip(*ratios, strict=True))
    print(f"Median ratios: {of_commands:.2f} to whole commands, and {of_warm_runs:.2f} to warm runs.")


if __name__ == "__main__":
    main()
