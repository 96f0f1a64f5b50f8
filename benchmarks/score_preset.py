"""Train a preset on seeds 0 to 4, and print each score: `python benchmarks/score_preset.py ARS CartPole-v1`.

The score is that of `results.py`: the mean return of the final, deterministic policy over 100 fixed episodes.
"""

import argparse
import math
import statistics

import learning
import torch

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", help="its name in rollick, such as PQN")
    parser.add_argument("env", help="a Gymnasium id for which the algorithm has a preset")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    options = parser.parse_args()
    task = learning.Task(options.algorithm, options.env, published=math.nan)
    if task.preset() is None:
        parser.error(f"{options.algorithm} has no preset for {options.env}")
    torch.set_num_threads(1)
    scores = []
    for seed in options.seeds:
        result = learning.run(task, "rollick", seed)
        scores.append(result["score"])
        print(f"{task.title}, seed {seed}: {result['score']:.1f} after {result['seconds']:.0f} s", flush=True)
    print(f"Median: {statistics.median(scores):.1f}")
