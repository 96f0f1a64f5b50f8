"""The commands that take a saved agent: `eval`, `play`, `export` and `match`."""

import json
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import rollick
from rollick.cli.output import say
from rollick.cli.parameters import (
    Count,
    Imports,
    Players,
    Settings,
    UserPath,
    Whole,
    expand_home,
    named_values,
)
from rollick.errors import ConfigError


def evaluate(
    agent: UserPath,
    env: str | None = None,
    /,
    *,
    episodes: Count = 20,
    seed: Whole | None = None,
    stochastic: bool = False,
    max_steps: Count | None = None,
    players: Players = None,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
    env_kwargs: str | None = None,
    imports: Imports = None,
    settings: Settings = None,
) -> None:
    """Play episodes with a saved agent, and report their returns.

    Args:
        agent: A run's folder, or an agent's file.
        env: An environment's id. By default that of the run.
        episodes: How many to play.
        seed: Decides the episodes. By default one is drawn.
        stochastic: Draw actions as in training, in place of taking the most likely.
        max_steps: Cut episodes here. By default 10,000 where the environment has no time limit.
        players: In a game, AGENT=PLAYER in place of the run's: self, random, a run's folder or an agent's file.
        as_json: Print every episode's return and length, as JSON.
        env_kwargs: Arguments of the environment, beside the run's: "dict(g=9.81)", or --env-kwargs.g 9.81.
        imports: Import this module first. May be repeated.
    """
    from rollick.experiments import runs, trials
    from rollick.experiments.config.players import parse_players

    path, folder = runs.find_agent(agent)
    plan = runs.find_env(folder, env, env_kwargs, imports or (), named_values(settings))
    model = runs.find_players(rollick.load(path), path, folder, plan, parse_players(players or ()))
    trial = trials.evaluate(model, plan, episodes, seed, deterministic=not stochastic, max_steps=max_steps)
    say(json.dumps(trial.as_json()) if as_json else trial)


def play(
    agent: UserPath,
    env: str | None = None,
    /,
    *,
    out: UserPath | None = None,
    episodes: Count = 1,
    seed: Whole | None = None,
    stochastic: bool = False,
    max_steps: Count | None = None,
    players: Players = None,
    fps: float | None = None,
    env_kwargs: str | None = None,
    imports: Imports = None,
    settings: Settings = None,
) -> None:
    """Watch a saved agent in a window, or record it.

    Args:
        agent: A run's folder, or an agent's file.
        env: An environment's id. By default that of the run.
        out: A .gif, .mp4 or .webm file to write, in place of opening a window.
        episodes: How many to play.
        seed: Decides the episodes. By default one is drawn.
        stochastic: Draw actions as in training, in place of taking the most likely.
        max_steps: Cut episodes here. By default 10,000 where the environment has no time limit.
        players: In a game, AGENT=PLAYER in place of the run's: self, random, a run's folder or an agent's file.
        fps: Frames a second in the file. By default the environment's own.
        env_kwargs: Arguments of the environment, beside the run's: "dict(g=9.81)", or --env-kwargs.g 9.81.
        imports: Import this module first. May be repeated.
    """
    from rollick.experiments import playing, runs, trials
    from rollick.experiments.config.players import parse_players

    path, folder = runs.find_agent(agent)
    plan = runs.find_env(folder, env, env_kwargs, imports or (), named_values(settings))
    model = runs.find_players(rollick.load(path), path, folder, plan, parse_players(players or ()))
    with playing.shown(plan, out, fps) as instance:
        trial = trials.evaluate(
            model, plan, episodes, seed, deterministic=not stochastic, max_steps=max_steps, instance=instance
        )
        say(trial)
    if out is not None:
        say(f"Saved the recording as {out}")


def export(agent: UserPath, /, *, out: UserPath | None = None) -> None:
    """Write an agent's deterministic policy as ONNX, with its normalisation, masks and memory.

    Args:
        agent: A run's folder, or an agent's file.
        out: The .onnx file to write. By default it lies beside the agent's.
    """
    from rollick.experiments import runs
    from rollick.integrations import onnx

    path, _ = runs.find_agent(agent)
    out = out or path.with_suffix(".onnx")
    if out.suffix.lower() != ".onnx":
        raise ConfigError(f"{out} must end in .onnx.")
    onnx.export(rollick.load(path), out)
    say(f"Saved the policy as {out}")


def match(
    first: str,
    second: str = "random",
    env: str | None = None,
    /,
    *,
    games: Count = 100,
    seats: list[str] | None = None,
    seed: Whole | None = None,
    stochastic: bool = False,
    env_kwargs: str | None = None,
    imports: Imports = None,
    settings: Settings = None,
) -> None:
    """Play two agents against each other, and report the first one's wins, draws and losses in each seat.

    Args:
        first: A run's folder, an agent's file, or `random`, which picks among the legal moves.
        second: The opponent, given in any of those ways.
        env: A PettingZoo id. By default that of the first run.
        games: How many to play, shared equally among the seats.
        seats: An agent or a team for the first to play, such as `prey` for all prey_N. May be repeated. By default
            each agent in turn, or the team whose spaces it has.
        seed: Decides the games. By default one is drawn.
        stochastic: Draw actions as in training. Without this, two agents may play the same game every time.
        env_kwargs: Arguments of the environment, beside the run's: "dict(size=9)", or --env-kwargs.size 9.
        imports: Import this module first. May be repeated.
    """
    from rollick.experiments import runs

    first_player, first_folder = _find_player(first)
    second_player, second_folder = _find_player(second)
    plan = runs.find_env(first_folder or second_folder, env, env_kwargs, imports or (), named_values(settings))
    result = rollick.match(
        first_player, second_player, plan.given, games, seed, deterministic=not stochastic, seats=seats
    )
    say(f"{first} against {second} in {plan.id}, with 95% intervals:\n{result}")


def _find_player(name: str) -> tuple[Path | str, Path | None]:
    """A player for `rollick.match`, which is "random" or an agent's file, and the folder of its run if it has one."""
    from rollick.experiments import runs

    if name == "random":
        return name, None
    return runs.find_agent(expand_home(name))
