"""`--players`: who plays which agents of a game in a run, and when its agent is evaluated."""

import contextlib
import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rollick.envs.player_map import ONE_PLAYER
from rollick.envs.source import IdFactory, is_game
from rollick.errors import ConfigError, suggest
from rollick.experiments.config.envs import EnvPlan
from rollick.experiments.config.plan import Plan
from rollick.experiments.config.players import LEARN, RANDOM, SELF
from rollick.sampling.actor_set import ActorSet, assign_streams
from rollick.sampling.sampler import Sampler
from rollick.seeding import Purpose, derive
from rollick.selfplay.teams import agents_called, teams_in
from rollick.training.model import Model
from rollick.training.players import RunPlayers


class Lineup(NamedTuple):
    """Who plays each agent of a game.

    Attributes:
        players: For each agent, `SELF`, `RANDOM`, the path of a saved agent's file, or the number of a further learner.
        files: The name of the file in the run's folder for each further learner, by its number.
    """

    players: dict[Hashable, str | int]
    files: dict[int, str]

    @classmethod
    def of(cls, entries: Mapping[str, str], agents: Sequence[Hashable]) -> "Lineup":
        """The lineup of a run's `players`. Agents that it leaves out are `SELF`'s, or else the first `LEARN`'s are."""
        named = _by_agent(entries, agents)
        has_self = SELF in entries.values() or len(named) < len(agents)
        learning = [name for name, player in entries.items() if player == LEARN]
        if not (has_self or learning):
            raise ConfigError(f"--players leaves no agent to train. Leave some out, or give them {SELF!r}.")
        stands_for: dict[str, str | int] = dict(entries)
        if not has_self:
            stands_for[learning.pop(0)] = SELF
        files = {}
        for number, name in enumerate(learning, start=2):
            stands_for[name] = number
            files[number] = f"agent-{number}-{re.sub(r'[^A-Za-z0-9_-]+', '-', name)[:40]}.zip"
        return cls({agent: stands_for[named[agent]] if agent in named else SELF for agent in agents}, files)

    def with_models(self, own: Model | str, further: Mapping[int, Model | str]) -> dict[Hashable, Any]:
        """The argument `players` of `learn` or `evaluate`, given the models or the files of the learners."""
        stands_for: dict[str | int, Any] = {SELF: own}
        stands_for.update(further.items())
        return {agent: stands_for.get(player, player) for agent, player in self.players.items()}


def _by_agent(entries: Mapping[str, str], agents: Sequence[Hashable]) -> dict[Hashable, str]:
    """For each agent that an entry covers, the name of that entry."""
    named: dict[Hashable, str] = {}
    for name in entries:
        members = agents_called(name, agents)
        if not members:
            raise ConfigError(f"--players names {name!r}, which the game lacks. {suggest(name, map(str, agents))}")
        for agent in members:
            if agent in named:
                raise ConfigError(f"--players gives {agent!r} two players, as {named[agent]!r} and as {name!r}.")
            named[agent] = name
    return named


def agents_of(env: EnvPlan) -> list[Hashable]:
    """The agents of a game. Any other environment is refused."""
    with contextlib.closing(env.build()) as instance:
        if not is_game(instance):
            raise ConfigError(f"--players is for a PettingZoo game, and {env.id} has one agent. Leave it out.")
        return list(instance.possible_agents)


def players_to_advise(env: EnvPlan) -> list[str]:
    """The words of a `--players` that gives each team a model, if the environment is a game that needs several."""
    if IdFactory.find(env.id).game is None:
        return []
    with Sampler(env.given, backend="inline", seed=0) as sampler:
        teams = teams_in(sampler.agent_groups, ONE_PLAYER)
    return ["--players", *(f"{name}={LEARN}" for name in teams)] if len(teams) > 1 else []


class Learners(NamedTuple):
    """The models that a run trains.

    Attributes:
        lead: The model whose `learn` is to be called. It has the environments, so close it.
        further: The other models, by the names of their files.
        players: The argument of that name for `learn`.
    """

    lead: Model
    further: dict[str, Model]
    players: dict[Hashable, Any] | None

    @classmethod
    def of(cls, plan: Plan) -> "Learners":
        """Make the models of a plan that has a seed, with their networks. Players that don't fit are refused."""
        if not plan.players:
            return cls(plan.algorithm(plan.policy, plan.env.given, **plan.settings), further={}, players=None)
        lineup = Lineup.of(plan.players, agents_of(plan.env))
        further = {}
        for number in lineup.files:
            seed = derive(plan.settings["seed"], Purpose.WEIGHTS, number)
            settings = plan.settings | {"seed": seed, "verbose": 0, "tensorboard_log": None}  # the lead logs for all
            further[number] = plan.algorithm(plan.policy, None, **settings)
        lead = plan.algorithm(plan.policy, None, **plan.settings)
        players = lineup.with_models(lead, further)
        lead.parts.environments.replace(plan.env.given, accept=lambda sampler: _fit(lead, sampler, players))
        return cls(lead, {lineup.files[number]: model for number, model in further.items()}, players)


def _fit(lead: Model, sampler: Sampler, players: Mapping[Hashable, Any]) -> None:
    """Make the learners' networks, and check that the fixed players have their agents' spaces."""
    seated = RunPlayers(lead, sampler.agent_groups, players, sampler.seed)
    assign_streams(sampler.agent_groups, ActorSet(seated.actors, [], seated.player_map), declared={})


def players_to_evaluate(
    model: Model, path: Path, lead: Path, env: EnvPlan, of_run: Mapping[str, str], given: Mapping[str, str]
) -> Model | dict[Hashable, Any]:
    """The first argument of `evaluate` for the agent that was saved at `path`.

    Args:
        lead: Where its run saves the model that leads. The files of further learners lie beside that.
        of_run: The `players` of its run, if it has one.
        given: The option `--players`, which takes the place of those for the agents that it names.
    """
    if not (of_run or given):
        return model
    if LEARN in given.values():
        raise ConfigError(f"Nobody learns in an evaluation. For {LEARN!r}, give {SELF!r}, {RANDOM!r} or a saved agent.")
    agents = agents_of(env)
    lineup = Lineup.of(of_run, agents)
    files = {number: str(lead.with_name(name)) for number, name in lineup.files.items()}
    is_further = str(path) in files.values()
    further = {number: model if file == str(path) else file for number, file in files.items()}
    players = lineup.with_models(str(lead) if is_further else model, further)
    for agent, name in _by_agent(given, agents).items():
        players[agent] = model if given[name] == SELF else given[name]
    for agent, player in players.items():
        if player in files.values() and not Path(player).exists():
            raise ConfigError(
                f"The run's learner for {agent!r} is saved as {player} only when the run has finished. Give that "
                "agent another player, with --players."
            )
    return players
