"""A short run of one preset, in which Rollick and SB3 take turns at the same rounds.

A round is one rollout and its update. Each library keeps its model in a process of its own, and waits while the other
is timed.
"""

import functools
import inspect
import math
import time
from dataclasses import dataclass

import forks
import gymnasium
import torch
import trials
from counterparts import sb3_class
from stable_baselines3.common.logger import Logger
from workloads import Workload

from rollick.experiments.config import presets

MOST_ROLLOUT_STEPS = 4096
MOST_LEARNING_STARTS = 256
MOST_TRAIN_FREQ = 8
_PATIENCE = 300  # seconds


@dataclass(frozen=True)
class ShortRun:
    """A preset, with the settings that make its steady state quick to reach and to time.

    Attributes:
        workload: Its `steps` are the preset's whole budget, and its `warm_up` the steps before any update.
        round_steps: The environment steps of a round, or None if the lengths of episodes decide that.
        cycle: The rounds after which the work repeats. It is above 1 where the actor skips gradient steps.
        changes: The settings that differ from the preset's.
    """

    workload: Workload
    round_steps: int | None
    cycle: int
    changes: dict


def _env_id(name):
    if name.startswith("Fetch"):
        return f"fetch:{name}-v4"
    return f"{name}-v{gymnasium.envs.registration.find_highest_version(None, name)}"


def short_run(algorithm, name):
    """The short run of the algorithm's preset for the environment `name`, at its latest version."""
    _, policy, total_steps, settings = presets.find(algorithm, name)
    env = _env_id(name)
    n_envs = settings.pop("n_envs", 1)
    parameters = inspect.signature(sb3_class(algorithm)).parameters
    full = {key: parameter.default for key, parameter in parameters.items()} | settings
    short = dict(full)
    round_steps = None
    cycle = 1
    if "n_delta" in full:
        most_directions = MOST_ROLLOUT_STEPS // (2 * gymnasium.spec(env).max_episode_steps)
        short["n_delta"] = min(full["n_delta"], most_directions)
        if full["n_top"]:
            short["n_top"] = min(full["n_top"], most_directions)
    elif "train_freq" in full:
        short["learning_starts"] = min(full["learning_starts"], MOST_LEARNING_STARTS)
        if "exploration_final_eps" in full:  # a random action needs no network, and so is cheaper
            short["exploration_initial_eps"] = full["exploration_final_eps"]
        if isinstance(full["train_freq"], int):
            if full["gradient_steps"] == -1:  # one for each step, however long a round is
                short["train_freq"] = min(full["train_freq"], MOST_TRAIN_FREQ)
            round_steps = n_envs * short["train_freq"]
            gradient_steps = round_steps if full["gradient_steps"] == -1 else full["gradient_steps"]
            delay = full.get("policy_delay", 1)
            cycle = delay // math.gcd(delay, gradient_steps)
    else:
        short["n_steps"] = min(full["n_steps"], MOST_ROLLOUT_STEPS // n_envs)
        round_steps = n_envs * short["n_steps"]
    changes = {key: value for key, value in short.items() if value != full[key]}
    workload = Workload(
        title=f"{algorithm} {name}",
        algorithm=algorithm,
        env=env,
        warm_up=short.get("learning_starts", 0),
        steps=total_steps,
        n_envs=n_envs,
        policy=policy,
        settings=settings | changes,
    )
    return ShortRun(workload, round_steps, cycle, changes)


class Contestant:
    """One library's model. A subclass sets `model`, and has `gradient_steps`."""

    def __init__(self, run):
        self.run = run

    def play(self, cycles):
        """Take this many cycles of rounds, and say what they did and how long they took."""
        rounds = cycles * self.run.cycle
        steps_before = self.model.num_timesteps
        updates_before = self.gradient_steps()
        started = time.perf_counter()
        if self.run.round_steps:
            self.model.learn(rounds * self.run.round_steps, reset_num_timesteps=False)
        else:
            for _ in range(rounds):
                self.model.learn(1, reset_num_timesteps=False)
        seconds = time.perf_counter() - started
        steps = int(self.model.num_timesteps - steps_before)
        return {"cycles": cycles, "steps": steps, "updates": self.gradient_steps() - updates_before, "seconds": seconds}

    def play_for(self, seconds):
        """Take whole cycles for at least this long."""
        total = self.play(1)
        while total["seconds"] < seconds:
            to_go = math.ceil(total["cycles"] * (seconds / total["seconds"] - 1))
            more = self.play(min(to_go, total["cycles"]))  # the next episodes may be much longer
            total = {key: total[key] + more[key] for key in total}
        return total


class RollickContestant(Contestant):
    def warm_up(self):
        workload = self.run.workload
        self.model = trials._rollick_model(workload)
        trials._begin_long_run(self.model, workload.warm_up + 1, workload.steps)
        self.play(1)  # each kind of gradient step is checked against torch when it is first taken

    def gradient_steps(self):
        return self.model.num_updates

    def close(self):
        """End the workers, and say what the model ran on."""
        with self.model:
            return {"engine": self.model.engine, "backend": self.model.backend}


class SB3Contestant(Contestant):
    def warm_up(self):
        self.model = trials._sb3_model(self.run.workload)
        self.model.set_logger(Logger(None, []))  # or else every call of `learn` makes a folder
        first_round = self.run.round_steps or 1
        self.model.learn(self.run.workload.warm_up + first_round * self.run.cycle)

    def gradient_steps(self):
        return trials.sb3_gradient_steps(self.run.workload, self.model)

    def use_threads(self, threads):
        torch.set_num_threads(threads)


def contest(run, thread_counts, turns, seconds):
    """In each turn, SB3 plays for `seconds` on its first thread count. Rollick and SB3's others repeat those rounds.

    Returns what Rollick ran on, and the results of `Contestant.play`: Rollick's, and SB3's for each thread count.
    """
    with (
        forks.Forked(functools.partial(RollickContestant, run), _PATIENCE) as ours,
        forks.Forked(functools.partial(SB3Contestant, run), _PATIENCE) as theirs,
    ):
        ours.begin("warm_up")
        theirs.call("warm_up")
        ours.answer()
        our_turns = []
        their_turns = {str(threads): [] for threads in thread_counts}
        first, *others = thread_counts
        for _ in range(turns):
            theirs.call("use_threads", first)
            pace = theirs.call("play_for", seconds)
            their_turns[str(first)].append(pace)
            our_turns.append(ours.call("play", pace["cycles"]))
            for threads in others:
                theirs.call("use_threads", threads)
                their_turns[str(threads)].append(theirs.call("play", pace["cycles"]))
        return ours.call("close") | {"rollick": our_turns, "sb3": their_turns}
