"""The speed benchmark's tables of training: beside other libraries, compiled, and between two checkouts."""

import os

import limits
import peers
from costs import collection_turn
from reporting import figure, median, print_table, ratios, with_range
from runner import require_same_work
from workloads import COLLECTION, GROUPS


def training(runner, workloads):
    """Rollick beside SB3, in a table for each group of `workloads`, which are given by name."""
    peer_rows = []
    limit_rows = []
    for heading, group in GROUPS.items():
        rows = []
        for name in group:
            if name not in workloads:
                continue
            workload = runner.sized(workloads[name])
            rows.append([workload.title, "failed"])
            with runner.ledger.attempt(workload.title):
                results = _take_turns(runner, name, workload)
                rows[-1] = _row(runner, workload, results)
                peer_rows += [_peer_row(workload, peer, results) for peer in workload.peers if peer in results]
                if runner.options.limits:
                    limit_rows.append(_limit_row(runner, workload, results))
        header = ["Workload", "Rollick", "SB3", "Ratio", "Rollick ran on", "SB3's threads and envs"]
        lacking = [own.algorithm for name, own in group.items() if name in workloads and own.baseline != "sb3"]
        note = " ".join(f"SB3 has no {name}, so that row compares with Rollick's own torch engine." for name in lacking)
        print_table(heading, header, rows, note)
    print_table("Other libraries, in steps a second", ["Workload", "Library", "Rate", "Rollick over it"], peer_rows)
    if limit_rows:
        note = f"The limits use a matrix rate of {figure(2 * runner.matrix_rate() / 1e9)} GFLOP/s."
        print_table(
            "Limits, in steps a second", ["Workload", "Bare loop", "Limit", "Rollick's share"], limit_rows, note
        )


def _take_turns(runner, name, workload):
    """Each library's results. A peer that fails is left out."""
    chosen_peers = [peer for peer in workload.peers if peer in runner.options.peers]
    results = {library: [] for library in ("rollick", workload.baseline, *chosen_peers)}
    for turn in runner.turns:
        results["rollick"].append(runner.forked("rollick", workload, turn))
        # A machine's speed drifts, so what will be compared with this turn is measured now.
        if name in COLLECTION and "collection" in runner.options.names:
            with runner.ledger.attempt(COLLECTION[name].title):
                collection_turn(runner, name, turn)
        if runner.options.limits:
            runner.bare_loop(workload, turn)
        results[workload.baseline].append(runner.rival(workload.baseline, workload, turn))
        require_same_work({library: results[library] for library in ("rollick", workload.baseline)})
        for peer in chosen_peers:
            _add_peers_turn(runner, peer, workload, turn, results)
    return results


def _add_peers_turn(runner, peer, workload, turn, results):
    """Add to `results[peer]` if that is there. A failure takes the peer out of `results`."""
    if peer in results:
        earlier = results.pop(peer)
        with runner.ledger.attempt(f"{workload.title}, in {peers.NAMES[peer]}"):
            theirs = [*earlier, runner.rival(peer, workload, turn)]
            require_same_work({"rollick": results["rollick"], peer: theirs})
            results[peer] = theirs


def _rate_and_ratio(ours, theirs):
    return [figure(median(theirs)), with_range(ratios(ours, theirs))]


def _row(runner, workload, results):
    ours = results["rollick"]
    choice = runner.fastest(workload.baseline, workload)
    their_setup = "for the torch engine"
    if workload.baseline == "sb3":
        their_setup = "SubprocVecEnv" if choice["subprocesses"] else "DummyVecEnv"
    return [
        workload.title,
        figure(median(ours)),
        *_rate_and_ratio(ours, results[workload.baseline]),
        _setups(ours),
        f"{choice['threads']}, {their_setup}",
    ]


def _setups(results):
    return " or ".join(sorted({result["setup"] for result in results}))


def _peer_row(workload, peer, results):
    return [workload.title, peers.NAMES[peer], *_rate_and_ratio(results["rollick"], results[peer])]


def _limit_row(runner, workload, results):
    bare = [runner.bare_loop(workload, turn) for turn in runner.turns]
    limit = [{"rate": limits.limit(workload, result["rate"], runner.matrix_rate())} for result in bare]
    shares = [100 * ratio for ratio in ratios(results["rollick"], limit)]
    return [workload.title, figure(median(bare)), figure(median(limit)), with_range(shares, "%")]


def compiled(runner, workloads):
    """Rollick with `compile_env`, beside itself without and beside Rejax."""
    rows = []
    for workload in map(runner.sized, workloads):
        rows.append([workload.title, "failed"])
        with runner.ledger.attempt(f"{workload.title}, compiled"):
            results = {"rollick": [], "python": []}
            if "rejax" in workload.peers and "rejax" in runner.options.peers:
                results["rejax"] = []
            for turn in runner.turns:
                results["rollick"].append(runner.forked("rollick", workload, turn, compile_env=True))
                results["python"].append(runner.forked("rollick", workload, turn))
                _add_peers_turn(runner, "rejax", workload, turn, results)
            require_same_work(results)
            ours = results["rollick"]
            rows[-1] = [workload.title, figure(median(ours)), *_rate_and_ratio(ours, results["python"])]
            if "rejax" in results:
                rows[-1] += _rate_and_ratio(ours, results["rejax"])
    header = ["Workload", "With `compile_env`", "Without", "Ratio", "Rejax", "Ratio"]
    print_table("Compiled environments, in steps a second", header, rows)


def against(runner, workloads, other):
    """This checkout and the one in the folder `other`, in turns. Both run this checkout's workloads."""

    def trial(checkout, workload, turn):
        path = os.pathsep.join(filter(None, [str(checkout / "src"), os.environ.get("PYTHONPATH")]))
        return runner.fresh("rollick", workload, [turn, str(checkout)], {"PYTHONPATH": path})

    rows = []
    for workload in map(runner.sized, workloads):
        rows.append([workload.title, "failed"])
        with runner.ledger.attempt(workload.title):
            ours = []
            theirs = []
            for turn in runner.turns:
                ours.append(trial(peers.ROOT, workload, f"{turn}, first"))
                theirs.append(trial(other, workload, f"{turn}, second"))
                require_same_work({"this": ours, "other": theirs})
            speeds = [figure(median(ours)), *_rate_and_ratio(ours, theirs)]
            rows[-1] = [workload.title, *speeds, _setups(ours), _setups(theirs)]
    header = ["Workload", "This checkout", "The other", "Ratio", "This ran on", "The other ran on"]
    print_table(f"Training against {other}, in steps a second", header, rows)
