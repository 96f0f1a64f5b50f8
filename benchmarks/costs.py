"""The speed benchmark's tables of single costs: collection, a whole process, start-up, memory, and growth with size."""

import statistics
import tempfile
from dataclasses import replace

import trials
from reporting import figure, median, print_table, ratios, with_range
from runner import require_same_work
from workloads import COLLECTION, PROCESS, SCALING, STARTUP, TRAINING


def collection_turn(runner, name, turn):
    """One turn of training, of collection alone and of the bare loop, on the environments of the workload `name`."""
    training = runner.sized(TRAINING[name])
    trained = runner.forked("rollick", training, turn)
    bare = runner.bare_loop(training, turn)
    collected = runner.forked("collection", runner.sized(COLLECTION[name]), turn)
    return trained, collected, bare


def collection(runner):
    rows = []
    for name, workload in COLLECTION.items():
        rows.append([workload.title, "failed"])
        with runner.ledger.attempt(workload.title):
            turns = [collection_turn(runner, name, turn) for turn in runner.turns]
            trained, collected, bare = zip(*turns, strict=True)
            rates = [figure(median(results)) for results in (trained, collected, bare)]
            shares = [100 * ratio for ratio in ratios(collected, bare)]
            rows[-1] = [workload.title, collected[0]["setup"], *rates, with_range(shares, "%")]
    header = ["Workload", "Backend", "Training", "Collection", "Bare loop", "Collection's share"]
    print_table("Collection alone, in steps a second", header, rows)


def process(runner):
    choice = runner.fastest("sb3", runner.sized(TRAINING["cartpole"]))
    runner.fresh("rollick_script", replace(PROCESS, steps=1), 0)  # fills the cache of kernels
    ours = [runner.fresh("rollick_script", PROCESS, turn) for turn in runner.turns]
    theirs = runner.fresh("sb3_script", PROCESS, 0, **choice)
    require_same_work({"rollick": ours, "sb3": [theirs]})
    gains = [theirs["process_seconds"] / result["process_seconds"] for result in ours]
    row = [PROCESS.title, figure(median(ours, "process_seconds")), figure(theirs["process_seconds"]), with_range(gains)]
    note = "SB3's time is that of one run."
    print_table("A whole process, in seconds", ["Script", "Rollick", "SB3", "Ratio"], [row], note)


def startup(runner):
    def measure_all():
        """All are one measurement, since each process finds in the cache what the earlier ones compiled."""
        with tempfile.TemporaryDirectory() as cache:
            variables = {"NUMBA_CACHE_DIR": cache}
            return [
                [trials.run("rollick_script", workload, variables=variables)["process_seconds"] for workload in STARTUP]
                for _ in range(1 + len(runner.turns))
            ]

    cold, *warm = runner.ledger.result("Start-up", ["start-up", len(runner.turns)], measure_all)
    rows = [
        [workload.title, figure(cold[place]), figure(statistics.median(turn[place] for turn in warm))]
        for place, workload in enumerate(STARTUP)
    ]
    header = ["Process, in this order", "From an empty kernel cache", "Warm cache"]
    note = "Each is a whole process that trains briefly. The times from an empty cache are those of one run."
    print_table("Start-up, in seconds", header, rows, note)


def memory(runner):
    pong = TRAINING["pong"]
    ours = runner.forked("rollick_rollout", pong, 0)["bytes"]
    theirs = runner.forked("sb3_rollout", pong, 0)["bytes"]
    row = [f"{pong.title}, stacks of four", figure(ours / 1e6), figure(theirs / 1e6), f"{figure(100 * ours / theirs)}%"]
    print_table("A rollout's memory, in MB", ["Workload", "Rollick", "SB3", "Share"], [row])


def scaling(runner):
    rows = []
    for family in SCALING:
        with runner.ledger.attempt(family[0].title):
            turns = [[runner.forked("growth", runner.sized(own), turn) for own in family] for turn in runner.turns]
            results = list(zip(*turns, strict=True))
            base = results[0]
            for workload, own in zip(family, results, strict=True):
                size = median(own, "bytes")
                row = [workload.title, figure(1e6 / median(own)), "", figure(size / 1e6), ""]
                if own is not base:
                    row[2] = with_range(ratios(base, own))
                    row[4] = f"{figure(size / median(base, 'bytes'))}x"
                rows.append(row)
    print_table("Ten times the size", ["Workload", "Microseconds a step", "Over the base", "MB", "Over the base"], rows)
