"""Runs the functions of trials.py for the speed benchmark, each in a process of its own, and keeps their results."""

import functools
from dataclasses import asdict, replace

import forks
import limits
import peers
import trials
from forks import MeasurementError

from rollick.machine import usable_cores

_PATIENCE = 900  # seconds, for a trial of the usual length


def thread_counts():
    """The numbers of threads that the other libraries try: all the cores, then one and half of them."""
    cores = usable_cores()
    return [cores, *sorted({1, cores // 2} - {0, cores})]


def require_same_work(results):
    """`results` has a list of them for each library, and all must have taken the same number of gradient steps."""
    updates = {name: {result["updates"] for result in own} for name, own in results.items()}
    if len(set.union(*updates.values())) != 1:
        raise MeasurementError(f"The gradient steps differ: {updates}")


class Runner:
    """A `turn` numbers the repeats of a trial. Asking for the same turn again gives the kept result.

    Attributes:
        options: The command line of speed.py.
        turns: The numbers of the turns.
    """

    def __init__(self, options, ledger):
        self.options = options
        self.ledger = ledger
        self.turns = range(options.repeats)

    def sized(self, workload):
        return replace(workload, steps=workload.steps * self.options.length)

    def forked(self, name, workload, turn, **choice):
        """The result of the trial `name`, in a process that starts with the libraries imported."""
        trial = functools.partial(getattr(trials, name), workload, **choice)
        patience = _PATIENCE * self.options.length
        return self._kept(name, workload, turn, choice, lambda: forks.call(trial, patience=patience))

    def fresh(self, name, workload, turn, variables=None, **choice):
        """The result of the trial `name` in a fresh interpreter: a peer's own, if `name` is that of a peer."""

        def measure():
            python = peers.interpreter(name, self.options.peer_folder)
            try:
                return trials.run(name, workload, python, variables, **choice)
            except SystemExit as failure:
                raise MeasurementError(str(failure)) from None

        return self._kept(name, workload, turn, choice, measure)

    def bare_loop(self, workload, turn):
        return self._kept("bare loop", workload, turn, {}, lambda: {"rate": limits.bare_rate(workload)})

    def matrix_rate(self):
        return self.ledger.result("The matrix rate", ["matrix rate"], lambda: forks.call(limits.matrix_rate))

    def rival(self, library, workload, turn):
        """Another library's result with its `fastest` choices."""
        return self._run_rival(library, workload, turn, self.fastest(library, workload))

    def fastest(self, library, workload):
        """A library's best choice of threads and vector environment. Its first turn tries the changes one at a time."""
        choice, changes = self._choices(library, workload)
        for change in changes:
            choice = max(choice, choice | change, key=lambda own: self._run_rival(library, workload, 0, own)["rate"])
        return choice

    def _choices(self, library, workload):
        """The first choice, and the changes to try."""
        if library == "sbx":  # JAX chooses its own threads, and the vector environments are SB3's
            return {"subprocesses": self.fastest("sb3", workload)["subprocesses"]}, []
        if library == "rejax":
            changes = [{"one_thread": True}]
            if workload.n_envs == 1:  # with several, XLA's older runtime aborts while it compiles
                changes.insert(0, {"older_runtime": True})
            return {"older_runtime": False, "one_thread": False}, changes
        choice, *changes = ({"threads": threads} for threads in thread_counts())
        if library == "sb3":
            choice["subprocesses"] = False
            if workload.n_envs > 1:
                changes.append({"subprocesses": True})
        return choice, changes

    def _run_rival(self, library, workload, turn, choice):
        if library in peers.INSTALLED_APART:
            # JAX then compiles each program once, and not once for every turn. Compiling isn't timed.
            cache = {"JAX_COMPILATION_CACHE_DIR": str(self.options.peer_folder / library / "compiled")}
            return self.fresh(library, workload, turn, cache, **choice)
        return self.forked(library, workload, turn, **choice)

    def _kept(self, name, workload, turn, choice, measure):
        title = f"{workload.title}: {name}{f' {choice}' if choice else ''}, turn {turn}"
        return self.ledger.result(title, [name, asdict(workload), choice, turn], measure)
