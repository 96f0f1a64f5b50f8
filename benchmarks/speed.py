"""Rollick's speed and memory beside other libraries', as Markdown tables. Run it on an idle machine."""

import argparse
import os
import platform
import statistics
import sys
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import limits
import peers
import trials
from workloads import COLLECTION, COMPILED, PROCESS, SCALING, STARTUP, TRAINING

from rollick.machine import usable_cores


def table(heading, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n## {heading}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def median(results, key="rate"):
    return statistics.median(result[key] for result in results)


def ratios(above, below, key="rate", form="{:.2f}x"):
    """The median ratio of runs made one after the other, with the least and the greatest."""
    each = [a[key] / b[key] for a, b in zip(above, below, strict=True)]
    return f"{form} ({form} to {form})".format(statistics.median(each), min(each), max(each))


def same_work(workload, results):
    updates = {name: {result["updates"] for result in own} for name, own in results.items()}
    if len(set.union(*updates.values())) != 1:
        raise SystemExit(f"The gradient steps of {workload.title!r} differ: {updates}")


class Benchmark:
    def __init__(self, options):
        self.options = options
        self.fastest = {}  # for each workload and library, the choice of threads and vector environment

    def trial(self, name, workload, library=None, variables=None, **choice):
        python = peers.interpreter(library, self.options.peer_folder)
        result = trials.run(name, workload, python, variables, **choice)
        print(f"{workload.title}: {name} {choice or variables or ''} {result}", file=sys.stderr)
        return result

    def rival(self, library, workload):
        """A library's first run of a workload tries every choice, one at a time, and later runs use the best."""
        key = (workload.title, library)
        if key in self.fastest:
            return self.trial(library, workload, library, **self.fastest[key])
        cores = usable_cores()
        choice, changes = {"threads": cores}, [{"threads": n} for n in sorted({1, cores // 2} - {0, cores})]
        if library == "sb3":
            choice["subprocesses"] = False
            changes += [{"subprocesses": True}] * (workload.n_envs > 1)
        elif library == "sbx":  # JAX chooses its own threads, and the vector environments are SB3's
            choice, changes = {"subprocesses": self.fastest[workload.title, "sb3"]["subprocesses"]}, []
        elif library == "rejax":
            choice = {"older_runtime": False, "one_thread": False}
            changes = [{"one_thread": True}]
            if workload.n_envs == 1:  # with several, XLA's older runtime aborts while it compiles
                changes.insert(0, {"older_runtime": True})
        best = self.trial(library, workload, library, **choice)
        for change in changes:
            if (result := self.trial(library, workload, library, **choice | change))["rate"] > best["rate"]:
                best, choice = result, choice | change
        self.fastest[key] = choice
        return best

    def sized(self, workload):
        return replace(workload, steps=workload.steps * self.options.length)

    def training(self, workloads):
        baselines = sorted({workload.baseline for workload in workloads})
        rivals = [*baselines, *(name for name in self.options.peers if name != "rejax")]
        speeds, gains, setups = [], [], []
        for workload in map(self.sized, workloads):
            entrants = ("rollick", workload.baseline, *workload.peers)
            results = {name: [] for name in ["rollick", *rivals] if name in entrants}
            for _ in range(self.options.repeats):
                for name, own in results.items():
                    own.append(self.trial(name, workload) if name == "rollick" else self.rival(name, workload))
                same_work(workload, results)
            ours, choice = results["rollick"], self.fastest[workload.title, workload.baseline]
            rates = [f"{median(results[name]):,.0f}" if name in results else "" for name in ["rollick", *rivals]]
            speeds.append([workload.title, *rates, f"{limits.limit(workload):,.0f}"])
            gains.append([workload.title, *(ratios(ours, results[name]) if name in results else "" for name in rivals)])
            if workload.baseline == "sb3":
                theirs = f"{choice['threads']}, {'SubprocVecEnv' if choice['subprocesses'] else 'DummyVecEnv'}"
            else:
                theirs = f"{choice['threads']}, for the torch engine"
            setups.append([workload.title, f"{workload.steps:,}", f"{ours[0]['updates']:,}", ours[0]["setup"], theirs])
        names = [peers.NAMES[name] for name in rivals]
        table("Training, in steps a second", ["Workload", "Rollick", *names, "Limit"], speeds)
        print(f"\nThe limits use a matrix rate of {2 * limits.matrix_rate() / 1e9:.0f} GFLOP/s.")
        table("Rollick's speed over each other's", ["Workload", *names], gains)
        table("What was timed", ["Workload", "Steps", "Gradient steps", "Rollick", "SB3's threads and envs"], setups)

    def compiled(self, workloads):
        rows = []
        for workload in map(self.sized, workloads):
            ours, python, rejax = [], [], []
            for _ in range(self.options.repeats):
                ours.append(self.trial("rollick", workload, compile_env=True))
                python.append(self.trial("rollick", workload))
                if "rejax" in workload.peers and "rejax" in self.options.peers:
                    rejax.append(self.rival("rejax", workload))
                same_work(workload, {"compiled": ours, "python": python, "rejax": rejax})
            row = [workload.title, f"{median(ours):,.0f}"]
            for others in (python, rejax):
                row += [f"{median(others):,.0f}", ratios(ours, others)] if others else ["", ""]
            rows.append(row)
        header = ["Workload", "Compiled", "In Python", "Ratio", "Rejax", "Ratio"]
        table("Training on compiled environments, in steps a second", header, rows)

    def against(self, workloads, other):
        """This checkout and the one in the folder `other`, in turns. Both run this checkout's workloads."""
        rows = []
        for workload in map(self.sized, workloads):
            ours, theirs = [], []
            for _ in range(self.options.repeats):
                for checkout, own in ((peers.ROOT, ours), (other, theirs)):
                    own.append(self.trial("rollick", workload, variables={"PYTHONPATH": str(checkout / "src")}))
                same_work(workload, {"this": ours, "other": theirs})
            rates = (f"{median(results):,.0f}" for results in (ours, theirs))
            rows.append([workload.title, *rates, ratios(ours, theirs), ours[0]["setup"], theirs[0]["setup"]])
        header = ["Workload", "This checkout", "The other", "Ratio", "This ran on", "The other ran on"]
        table(f"Training against {other}, in steps a second", header, rows)

    def collection(self):
        rows = []
        for workload in map(self.sized, COLLECTION):
            ours, bare = [], []
            for _ in range(self.options.repeats):
                ours.append(self.trial("collection", workload))
                bare.append({"rate": limits.bare_rate(workload)})
            rates = (f"{median(results):,.0f}" for results in (ours, bare))
            rows.append([workload.title, ours[0]["setup"], *rates, ratios(ours, bare, form="{:.0%}")])
        table("Collection alone, in steps a second", ["Workload", "Backend", "Rollick", "Bare loop", "Share"], rows)

    def process(self):
        defaults, ours, theirs = self.sized(TRAINING["cartpole"]), [], []
        if (defaults.title, "sb3") not in self.fastest:
            self.rival("sb3", defaults)
        self.trial("rollick_script", replace(PROCESS, steps=1))  # fills the cache of kernels
        for _ in range(self.options.repeats):
            ours.append(self.trial("rollick_script", PROCESS))
            theirs.append(self.trial("sb3_script", PROCESS, **self.fastest[defaults.title, "sb3"]))
            same_work(PROCESS, {"rollick": ours, "sb3": theirs})
        seconds = (f"{median(results, 'process_seconds'):.1f}" for results in (ours, theirs))
        row = [PROCESS.title, *seconds, ratios(theirs, ours, "process_seconds")]
        table("A whole process, in seconds", ["Script", "Rollick", "SB3", "Ratio"], [row])

    def startup(self):
        cold = {workload.title: [] for workload in STARTUP}
        warm = {workload.title: [] for workload in STARTUP}
        for _ in range(self.options.repeats):
            with tempfile.TemporaryDirectory() as cache:
                variables = {"NUMBA_CACHE_DIR": cache}
                for results in (cold, warm):
                    for workload in STARTUP:
                        results[workload.title].append(self.trial("rollick_script", workload, variables=variables))
        rows = [[title, *(f"{median(own[title], 'process_seconds'):.1f}" for own in (cold, warm))] for title in cold]
        table("Start-up, in seconds", ["Process, in this order", "From an empty kernel cache", "Warm cache"], rows)

    def memory(self):
        pong = TRAINING["pong"]
        ours, theirs = (self.trial(name, pong)["bytes"] for name in ("rollick_rollout", "sb3_rollout"))
        row = [f"{pong.title}, stacks of four", f"{ours / 1e6:.1f}", f"{theirs / 1e6:.1f}", f"{ours / theirs:.0%}"]
        table("A rollout's memory, in MB", ["Workload", "Rollick", "SB3", "Share"], [row])

    def scaling(self):
        rows = []
        for family in SCALING:
            turns = [[self.trial("growth", self.sized(w)) for w in family] for _ in range(self.options.repeats)]
            results = list(zip(*turns, strict=True))
            for workload, own in zip(family, results, strict=True):
                size, base = median(own, "bytes"), results[0]
                time, memory = ("", "") if own is base else (ratios(base, own), f"{size / median(base, 'bytes'):.1f}x")
                rows.append([workload.title, f"{1e6 / median(own):.1f}", time, f"{size / 1e6:.1f}", memory])
        table("Ten times the size", ["Workload", "Microseconds a step", "Over the base", "MB", "Over the base"], rows)


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.processor())


def main():
    others = ["collection", "process", "startup", "memory", "scaling"]
    known = [*TRAINING, *COMPILED, *others]
    libraries = ["sbx", "rltools", "rejax"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"what to measure, by default all of: {', '.join(known)}")
    parser.add_argument("--repeats", type=int, default=3, help="the runs of each library (default: 3)")
    parser.add_argument("--length", type=int, default=1, help="time this many times as many steps")
    parser.add_argument("--peers", nargs="*", choices=libraries, default=libraries, help="beside SB3")
    parser.add_argument("--compiled", action="store_true", help="measure all the workloads named compiled-*")
    parser.add_argument("--peer-folder", type=Path, default=peers.ROOT / ".venv" / "peers", help="where they install")
    parser.add_argument(
        "--against", type=Path, metavar="FOLDER", help="compare training with this other checkout, and no other library"
    )
    options = parser.parse_args()
    if options.compiled:
        options.names += COMPILED
    if unknown := set(options.names) - set(known):
        parser.error(f"{', '.join(sorted(unknown))} is not one of: {', '.join(known)}")
    if min(options.repeats, options.length) < 1:
        parser.error("--repeats and --length must be 1 or more")
    if options.against:
        # Without this, the installed Rollick would silently stand in for the other.
        if not (options.against / "src" / "rollick" / "__init__.py").is_file():
            parser.error(f"--against needs a checkout of Rollick, and {options.against} has no src/rollick")
        if unfit := [name for name in options.names if name not in TRAINING]:
            parser.error(f"--against times only training workloads, so leave out {', '.join(unfit)}")
    if limited := [name for name in os.environ if name.endswith("_NUM_THREADS")]:
        parser.error(f"unset {', '.join(limited)}: every library is to choose its own threads")
    packages = ", ".join(f"{name} {version(name)}" for name in ("rollick", "stable-baselines3", "torch", "gymnasium"))
    print(f"{usable_cores()} cores of {processor()}; Python {platform.python_version()}, {packages}.")
    print(f"Medians of {options.repeats} runs, with the range in brackets.")
    benchmark, names = Benchmark(options), options.names or known
    workloads = [TRAINING[name] for name in TRAINING if name in names]
    if options.against:
        benchmark.against(workloads, options.against.resolve())
        return
    if workloads:
        benchmark.training(workloads)
    if compiled := [COMPILED[name] for name in COMPILED if name in names]:
        benchmark.compiled(compiled)
    for name in others:
        if name in names:
            getattr(benchmark, name)()


if __name__ == "__main__":
    main()
