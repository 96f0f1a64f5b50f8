"""Rollick's speed and memory beside other libraries', as Markdown tables. Run it on an idle machine.

Each finished measurement is kept in a file, from which --resume goes on and --tables prints.
"""

import argparse
import hashlib
import os
import platform
import re
import sys
import time
from importlib.metadata import version
from pathlib import Path

import costs
import peers
import preset_speed
import training_speed
from ledger import Ledger
from runner import Runner
from workloads import COMPILED, TRAINING

import rollick
from rollick.machine import usable_cores

PARTS = {
    "collection": costs.collection,
    "memory": costs.memory,
    "presets": preset_speed.all_presets,
    "startup": costs.startup,
    "process": costs.process,
    "scaling": costs.scaling,
}
"""What can be measured beside the workloads of training."""

NAMES = [*TRAINING, *COMPILED, *PARTS]
DEFAULT_NAMES = [name for name in NAMES if name != "scaling"]


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.processor())


def conditions():
    """The machine and the versions, with a digest of Rollick's source, in one line."""
    source = b"".join(path.read_bytes() for path in sorted(Path(rollick.__file__).parent.rglob("*.py")))
    packages = ", ".join(f"{name} {version(name)}" for name in ("stable-baselines3", "torch", "gymnasium", "rollick"))
    return (
        f"{usable_cores()} cores of {processor()}; Python {platform.python_version()}, {packages} "
        f"(source {hashlib.sha256(source).hexdigest()[:8]})."
    )


def parse_options():
    libraries = list(peers.INSTALLED_APART)
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"what to measure, by default all but scaling: {', '.join(NAMES)}")
    add("--repeats", type=int, default=3, help="the runs of each library (default: 3)")
    add("--length", type=int, default=1, help="time this many times as many steps")
    add("--peers", nargs="*", choices=libraries, default=libraries, help="beside SB3")
    add("--compiled", action="store_true", help="measure all the workloads named compiled-*")
    add("--limits", action="store_true", help="also give the speed that no library can beat in each training workload")
    add("--only-presets", default="", metavar="REGEX", help="only those whose title, such as 'PPO Ant', has a match")
    add("--peer-folder", type=Path, default=peers.ROOT / ".venv" / "peers", help="where they install")
    add(
        "--against", type=Path, metavar="FOLDER", help="compare training with this other checkout, and no other library"
    )
    kept = parser.add_mutually_exclusive_group()
    kept.add_argument("--resume", type=Path, metavar="FILE", help="measure only what this file lacks, and add it there")
    kept.add_argument("--tables", type=Path, metavar="FILE", help="measure nothing, and print what this file has")
    options = parser.parse_args()

    if options.compiled:
        options.names += COMPILED
    if options.only_presets:
        options.names.append("presets")
        try:
            if not preset_speed.chosen_presets(options.only_presets):
                parser.error(f"no preset's title has a match for {options.only_presets!r}")
        except re.error as error:
            parser.error(f"--only-presets needs a regular expression: {error}")
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"{', '.join(sorted(unknown))} is not one of: {', '.join(NAMES)}")
    if min(options.repeats, options.length) < 1:
        parser.error("--repeats and --length must be 1 or more")
    if options.against:
        # Without this, the installed Rollick would silently stand in for the other.
        if not (options.against / "src" / "rollick" / "__init__.py").is_file():
            parser.error(f"--against needs a checkout of Rollick, and {options.against} has no src/rollick")
        if unfit := [name for name in options.names if name not in TRAINING]:
            parser.error(f"--against times only training workloads, so leave out {', '.join(unfit)}")
        options.peers = []
    if options.tables and not options.tables.is_file():
        parser.error(f"--tables needs the file of an earlier run, and there is no {options.tables}")
    if not options.tables and (limited := [name for name in os.environ if name.endswith("_NUM_THREADS")]):
        parser.error(f"unset {', '.join(limited)}: every library is to choose its own threads")
    options.names = options.names or list(TRAINING if options.against else DEFAULT_NAMES)
    return options


def install_what_is_needed(options):
    """Before any measurement, so that an installation can't fail after most of an hour."""
    workloads = [workload for name, workload in (TRAINING | COMPILED).items() if name in options.names]
    for library in options.peers:
        if any(library in workload.peers for workload in workloads):
            peers.interpreter(library, options.peer_folder)
    envs = [workload.env for workload in workloads]
    if "presets" in options.names:
        envs += [name for _, name in preset_speed.chosen_presets(options.only_presets)]
    if any("Fetch" in env for env in envs):
        peers.provide_robotics(options.peer_folder)


def measure(runner):
    options = runner.options
    workloads = {name: workload for name, workload in TRAINING.items() if name in options.names}
    if options.against:
        training_speed.against(runner, workloads.values(), options.against.resolve())
        return
    training_speed.training(runner, workloads)
    training_speed.compiled(runner, [workload for name, workload in COMPILED.items() if name in options.names])
    for name, part in PARTS.items():
        if name in options.names:
            with runner.ledger.attempt(name):
                part(runner)


def main():
    options = parse_options()
    path = options.resume or options.tables or peers.ROOT / "runs" / "speed" / time.strftime("%Y%m%d-%H%M%S.jsonl")
    if not options.tables:
        install_what_is_needed(options)
        print(f"Keeping the measurements in {path}. To go on after a stop, add --resume {path}", file=sys.stderr)
    ledger = Ledger(path, conditions(), may_measure=not options.tables)
    measure(Runner(options, ledger))
    print(f"\nMedians of {options.repeats} runs, with the range in brackets.")
    if len(ledger.conditions_met) > 1:
        print("These figures are mixed from several machines or versions:")
    print(*sorted(ledger.conditions_met), sep="\n")
    if ledger.failures:
        raise SystemExit(f"These failed, or weren't measured: {'; '.join(ledger.failures)}.")


if __name__ == "__main__":
    main()
