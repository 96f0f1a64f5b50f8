"""The confirmed figures of a search, in words and in its files. No score of the search itself is among them."""

import collections
import dataclasses
import json
import math
import shlex
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rollick.errors import RollickError
from rollick.experiments.comparison.wording import aligned, counted, failure_in_words, number
from rollick.experiments.config.envs import import_options
from rollick.experiments.config.plan import Plan
from rollick.experiments.config.values import spelt
from rollick.experiments.runs import AGENT, write_json
from rollick.experiments.statistics import (
    Interval,
    bootstrap_interval,
    can_tell_apart,
    interquartile_mean,
    probability_of_beating,
)
from rollick.experiments.tuning.ledger import DEFAULTS, SUMMARY, Ledger, Record, confirmed_agents
from rollick.experiments.tuning.runs import Goal
from rollick.experiments.tuning.schedule import FRESH_SEEDS
from rollick.experiments.tuning.space import Space
from rollick.files import archive
from rollick.files.codec import describe
from rollick.logging.display import duration
from rollick.logging.outputs import printable

BEST = "best.yaml"


@dataclasses.dataclass(frozen=True)
class Finalist:
    """Settings that were trained on fresh seeds.

    Attributes:
        name: "defaults", or "candidate" and its number in the search.
        settings: The model's keyword arguments, as far as they differ from the algorithm's own defaults.
        steps: The length of a run.
        seeds: The fresh seeds.
        scores: Each seed's score. None for a run that failed.
        confirmed: The interquartile mean of the scores. None if all runs failed.
        interval: Its 95% bootstrap interval. None without two scores.
        times: With a threshold, each seed's seconds of training to it, or None if it didn't get there.
        seconds_to_threshold: The median of those. None unless more than half got there.
        steps_to_threshold: The same in environment steps.
    """

    name: str
    settings: dict[str, Any]
    steps: int
    seeds: list[int]
    scores: list[float | None]
    confirmed: float | None
    interval: Interval | None
    times: list[float | None]
    seconds_to_threshold: float | None
    steps_to_threshold: float | None

    @classmethod
    def of(cls, plan: Plan, runs: Sequence[Record], goal: Goal) -> "Finalist":
        """The figures of a candidate's runs in the confirmation."""
        candidate = runs[0].candidate
        scores = [run.score for run in runs if run.score is not None]
        return cls(
            name="defaults" if candidate == DEFAULTS else f"candidate {candidate}",
            settings=changed_settings(plan),
            steps=max(run.total for run in runs),
            seeds=[run.seed for run in runs],
            scores=[run.score for run in runs],
            confirmed=interquartile_mean(scores) if scores else None,
            interval=bootstrap_interval(scores),
            times=[] if goal.threshold is None else [run.seconds if run.reached else None for run in runs],
            seconds_to_threshold=_finite_median([run.seconds if run.reached else math.inf for run in runs]),
            steps_to_threshold=_finite_median([run.steps if run.reached else math.inf for run in runs]),
        )

    def standing(self, goal: Goal) -> tuple[float, ...]:
        """A key that sorts from worst to best. Fewer failed runs come before all else, and the defaults win a tie."""
        return (
            -self.scores.count(None),
            -math.inf if self.seconds_to_threshold is None else -self.seconds_to_threshold,
            -math.inf if self.confirmed is None else goal.merit(self.confirmed),
            statistics.fmean([goal.merit(score) for score in self.scores if score is not None] or [0.0]),
            self.name == "defaults",
        )

    def merits(self, goal: Goal) -> list[float]:
        """A number for each seed that is higher for a better run."""
        if goal.threshold is not None:
            return [-math.inf if seconds is None else -seconds for seconds in self.times]
        return [-math.inf if score is None else goal.merit(score) for score in self.scores]

    def as_json(self) -> dict[str, Any]:
        """The finalist's entry in summary.json."""
        return vars(self) | {"settings": spelt(self.settings)}


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    """What `rollick.tune` found. Printing it gives the report.

    Attributes:
        confirmed: The winner's score on fresh seeds: the interquartile mean over them.
        settings: The winner's keyword arguments for the model, as far as they differ from the algorithm's defaults.
        steps: How long the winner trains.
        agent: The file of the winner's best agent.
        seconds: The time that the search and the confirmation took.
        finalists: All that were confirmed, the winner first.
        folder: Where best.yaml, agent.zip and summary.json are.
    """

    confirmed: float
    settings: dict[str, Any]
    steps: int
    agent: Path
    seconds: float
    finalists: list[Finalist]
    folder: Path
    _report: str

    def runs_by_label(self) -> dict[str, list[Path]]:
        """The agents' files of the confirmation, for each finalist that has any. This is what `rollick.plot` draws."""
        return confirmed_agents(self.folder)

    def __repr__(self) -> str:
        return self._report


def conclude(space: Space, goal: Goal, ledger: Ledger, seconds: float) -> Tuning:
    """Choose the winner of the confirmation, and write best.yaml, the agent and summary.json."""
    folder = ledger.folder
    confirmed_runs = _comparable_runs(ledger)
    pairs = [(Finalist.of(space.plan_at(runs[0].point), runs, goal), runs) for runs in confirmed_runs]
    pairs.sort(key=lambda pair: pair[0].standing(goal), reverse=True)
    if not pairs:
        raise RollickError(
            f"The time ran out before any run of the confirmation had ended, so there is no figure to report. To go "
            f"on, repeat the command with more --minutes and --out {shlex.quote(str(folder))}."
        )
    finalists = [finalist for finalist, _ in pairs]
    winner, runs = pairs[0]
    if winner.confirmed is None:
        raise RollickError(f"All runs of the confirmation have failed. The first: {runs[0].error}")

    best_run = max(runs, key=lambda run: (run.reached, -math.inf if run.score is None else goal.merit(run.score)))
    plan = dataclasses.replace(space.plan_at(best_run.point), total_timesteps=best_run.total)
    with archive.atomically(folder / AGENT) as file:
        file.write(ledger.agent_of(best_run).read_bytes())
    with archive.atomically(folder / BEST) as file:
        file.write(settings_file(plan).encode())

    verdict = _verdict(finalists, goal)
    failures = [record for record in ledger.records if record.ending == "failed"]
    summary = {
        "confirmed": winner.confirmed,
        "interval": winner.interval,
        "seconds": seconds,
        "seconds_to_threshold": winner.seconds_to_threshold,
        "steps_to_threshold": winner.steps_to_threshold,
        "verdict": verdict,
        "env": plan.env.id,
        "algo": plan.algorithm.__name__,
        **dataclasses.asdict(goal),
        "seed": ledger.state.seed,
        "agent_seed": best_run.seed,
        "finalists": [finalist.as_json() | {"agents": _agents(ledger, own)} for finalist, own in pairs],
        "space": space.as_json(),
        "candidates": len(ledger.searched()),
        "runs": collections.Counter(record.ending for record in ledger.records),
        "failures": [{"candidate": run.candidate, "seed": run.seed, "error": run.error} for run in failures],
    }
    write_json(folder / SUMMARY, summary)

    lines = [f"It tried {counted(len(ledger.searched()), 'candidate')} in {duration(seconds)}. On fresh seeds:", ""]
    lines += [*_table(finalists, goal), "", verdict]
    if failures:
        first = failure_in_words(failures[0].error)
        lines.append(f"{counted(len(failures), 'run')} failed, as {SUMMARY} lists. The first: {first}")
    lines.append(f"The winner's settings are in {folder / BEST}, and its best agent is {folder / AGENT}")
    if plan.env.maker is None:
        command = ["rollick", "train", "--config", str(folder / BEST), *import_options(plan.env)]
        lines.append(f"To train with them: {shlex.join(command)}")
    report = "\n".join(map(printable, lines))
    return Tuning(winner.confirmed, winner.settings, best_run.total, folder / AGENT, seconds, finalists, folder, report)


def changed_settings(plan: Plan) -> dict[str, Any]:
    """The fewest of the plan's settings that give all of them again, apart from the seed."""

    def differing_from(given: dict[str, Any]) -> dict[str, Any]:
        implied = plan.algorithm(plan.policy, None, **given).parts.settings.as_dict()
        return {name: value for name, value in plan.settings.items() if spelt(value) != spelt(implied[name])}

    changed = differing_from({})
    changed |= differing_from(changed)  # some defaults depend on other settings
    changed.pop("seed", None)
    return changed


def settings_file(plan: Plan) -> str:
    """The text of a YAML file that gives this plan to `rollick train --config`. A factory can't be written down."""
    content = dataclasses.replace(plan, settings=changed_settings(plan)).as_json()
    del content["preset"]  # its settings are written out
    if plan.env.maker is not None:
        del content["env"]
    lines = []
    for name, value in json.loads(json.dumps(content, default=describe)).items():
        if value or name not in ("env_kwargs", "env_wrapper"):
            listed = yaml.dump([value], Dumper=_QuotingDumper, default_flow_style=True, width=math.inf, sort_keys=False)
            lines.append(f"{name}: {listed.strip()[1:-1]}\n")
    return "".join(lines)


class _QuotingDumper(yaml.SafeDumper):
    """Puts all text in quotes. Without them, an environment's argument "1e3" would be read back as a number."""


_QuotingDumper.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))


def _comparable_runs(ledger: Ledger) -> list[list[Record]]:
    """The finalists' runs, on the seeds that all have had. One that the time has left far behind is dropped."""
    first_seed = ledger.state.seed + FRESH_SEEDS
    ended = {}
    for candidate in (DEFAULTS, *(ledger.state.finalists or ())):
        runs = ledger.runs_of(candidate, confirming=True)
        ended[candidate] = [run for index, run in enumerate(runs) if run.seed == first_seed + index]
    most = max([len(runs) for candidate, runs in ended.items() if candidate != DEFAULTS], default=0)
    kept = [runs for runs in ended.values() if len(runs) >= max(1, most - 1)]
    return [runs[: min(map(len, kept))] for runs in kept]


def _agents(ledger: Ledger, runs: Sequence[Record]) -> list[str]:
    """The agents' files of the runs that finished, within the search's folder."""
    return [ledger.agent_of(run).relative_to(ledger.folder).as_posix() for run in runs if run.score is not None]


def _finite_median(values: Sequence[float]) -> float | None:
    median = statistics.median(values)
    return median if math.isfinite(median) else None


def _verdict(finalists: Sequence[Finalist], goal: Goal) -> str:
    """The winner's figure, and how it compares with the defaults."""
    winner = finalists[0]
    seeds = counted(len(winner.seeds), "fresh seed")
    if None in winner.scores:
        seeds += f", of which {winner.scores.count(None)} failed"
    failed_more = [each.name for each in finalists if each.standing(goal)[1:] > winner.standing(goal)[1:]]
    text = f"Confirmed score: {_number(winner.confirmed)}, on {seeds}."
    if goal.threshold is not None and winner.seconds_to_threshold is not None:
        text = f"Confirmed time to {goal.threshold:g}: {_number(winner.seconds_to_threshold)} s, on {seeds}."
    elif goal.threshold is not None and any(each.seconds_to_threshold is not None for each in finalists):
        text = f"The winner didn't reach {goal.threshold:g} on most seeds. {text}"
    elif goal.threshold is not None:
        text = f"No settings reached {goal.threshold:g} on most seeds, so the score decided. {text}"
    if failed_more:
        text += f" Some settings did as well or better, but failed on more seeds: {', '.join(failed_more)}."
    aim = goal if winner.seconds_to_threshold is not None else dataclasses.replace(goal, threshold=None)

    defaults = next((finalist for finalist in finalists if finalist.name == "defaults"), None)
    if defaults is None:
        return f"{text} The time ran out before the defaults were confirmed."
    if len(finalists) == 1:
        return f"{text} Only the defaults were confirmed, since no other settings finished in time."
    if defaults is winner:
        return f"{text} The defaults win." if failed_more else f"{text} No settings did better than the defaults."
    chance = probability_of_beating(winner.merits(aim), defaults.merits(aim))
    text += f" A run of the winner beats one of the defaults with probability {chance:.2f}"
    if can_tell_apart(winner.merits(aim), defaults.merits(aim)):
        return f"{text}."
    return f"{text}, but these seeds can't tell the two apart."


def _table(finalists: Sequence[Finalist], goal: Goal) -> list[str]:
    rows = [["", "score", "95% interval", "steps", "failed"]]
    if goal.threshold is not None:
        rows[0] += ["reached", "seconds to it", "steps to it"]
    for each in finalists:
        interval = "-" if each.interval is None else f"{_number(each.interval.low)} to {_number(each.interval.high)}"
        row = [each.name, _number(each.confirmed), interval, f"{each.steps:,}", str(each.scores.count(None))]
        if goal.threshold is not None:
            reached = f"{len(each.times) - each.times.count(None)} of {len(each.times)}"
            steps = "-" if each.steps_to_threshold is None else f"{each.steps_to_threshold:,.0f}"
            row += [reached, _number(each.seconds_to_threshold), steps]
        rows.append(row)
    return aligned(rows)


def _number(value: float | None) -> str:
    return "-" if value is None else number(value)
