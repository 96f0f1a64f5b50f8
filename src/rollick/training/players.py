"""The players of a run: the models that learn, their past versions, and fixed opponents."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

from rollick import checks
from rollick.envs.player_map import ONE_PLAYER, PastOpponents, PlayerMap
from rollick.envs.states import stored_alike
from rollick.errors import ConfigError
from rollick.machine import require_memory
from rollick.sampling.actor_set import map_players
from rollick.sampling.actors import Actor, as_actor
from rollick.sampling.bounds import Bound
from rollick.seeding import Purpose, derive
from rollick.selfplay.opponents import describe_opponent, fixed_opponent
from rollick.selfplay.pool import Pool
from rollick.selfplay.teams import team_name
from rollick.spaces.groups import AgentGroups
from rollick.spaces.spec import Spec
from rollick.training.parts import ModelParts


@runtime_checkable
class Trainable(Protocol):
    """A model, as a run sees it."""

    parts: ModelParts

    def fit_to_agents(self, agent_groups: AgentGroups, agents: Sequence[int]) -> None:
        """Make the networks for these agents, or else check that the present ones fit them."""

    def prepare_for_checkpoint(self, settings: Mapping[str, Any]) -> None:
        """Called before a checkpoint is restored into the model, with the settings that it holds."""

    def around_run(self) -> contextlib.AbstractContextManager[None]:
        """The context in which a run that this model leads collects and trains."""


class LearningPlayer(NamedTuple):
    """A model that learns in a run, and its number as a player."""

    parts: ModelParts
    number: int


class RunPlayers:
    """Who plays each agent in one call of `learn`.

    Args:
        lead: The model whose `learn` was called.
        mapping: The `players` argument of that call. With None, the lead plays every agent.
        seed: Decides which games are against past versions.

    Attributes:
        learning: The models that learn, with the lead first.
        actors: The actor of each player, by its number.
        by_agent: Each agent's usual player: a model that learns, a frozen policy, a function or "random".
        team_names: For each of the `learning` models, the name of the agents that it plays.
        names: What plays each agent, in words. A checkpoint compares them.
    """

    def __init__(
        self, lead: Trainable, agent_groups: AgentGroups, mapping: Mapping[Hashable, Any] | None, seed: int
    ) -> None:
        players, player_map = _seated(lead, agent_groups, mapping)
        models = [(model, number) for number, model in enumerate(players) if isinstance(model, Trainable)]
        models.sort(key=lambda entry: entry[0] is not lead)
        if not models or models[0][0] is not lead:
            raise ConfigError("players gives no agent to the model whose learn was called. Call it on one that plays.")
        self.learning = [LearningPlayer(model.parts, number) for model, number in models]

        descriptions = {number: f"learner {place}" for place, (_, number) in enumerate(models)}
        past_players: list[Any] = []
        past_opponents = []
        for model, number in models:
            agents = player_map.agents_of(len(agent_groups.agents), number)
            _require_central_state(model.parts, agent_groups.specs[agent_groups.agents[agents[0]]])
            model.fit_to_agents(agent_groups, agents)
            _require_shared_sampler(model.parts, lead.parts)
            if model.parts.settings.pool_size:
                members = _pool_of(model.parts, len(agents)).members
                first = len(players) + len(past_players)
                numbers = tuple(range(first, first + len(members)))
                past_opponents.append(PastOpponents(number, numbers, model.parts.settings.pool_share))
                past_players += members
        for number, player in enumerate(players):
            if number not in descriptions:
                players[number] = fixed_opponent(player)
                descriptions[number] = describe_opponent(players[number])

        if past_opponents:
            player_map = player_map._replace(past_opponents=tuple(past_opponents), key=derive(seed, Purpose.SEATS))
        self.player_map = player_map
        self.actors: list[Actor] = [as_actor(player) for player in players + past_players]
        usual_players = player_map.usual(len(agent_groups.agents))
        numbers_by_agent = dict(zip(agent_groups.agents, usual_players, strict=True))
        self.by_agent = {agent: players[number] for agent, number in numbers_by_agent.items()}
        self.names = {agent: descriptions[number] for agent, number in numbers_by_agent.items()}
        self.team_names = [
            team_name([agent for agent, player in self.by_agent.items() if player is model], agent_groups.agents)
            for model, _ in models
        ]

        if len(self.learning) > 1 and any(getattr(parts.settings, "max_staleness", 0) for parts, _ in self.learning):
            raise ConfigError("max_staleness is for one learner, and players has several. Leave it out.")
        # An on-policy model needs rollouts of its own length. Off-policy ones keep their update ratio with any.
        on_policy = [parts.source for parts, _ in self.learning if not parts.kind.uses_replay]
        self._deciding_source, *self._agreeing_sources = on_policy or [lead.parts.source]
        self.bound()

    def bound(self) -> Bound:
        """How far the next rollout is to go. It is an error if the on-policy models disagree."""
        bound = self._deciding_source.bound()
        for source in self._agreeing_sources:
            if source.bound() != bound:
                raise ConfigError(
                    f"The on-policy learners of a game share its rollouts, but one wants {bound} and another "
                    f"{source.bound()}. Give them the same n_steps. ARS shares a game only with fixed or off-policy "
                    "players."
                )
        return bound


def _seated(lead: Trainable, agent_groups: AgentGroups, mapping: object) -> tuple[list[Any], PlayerMap]:
    """The distinct players of the `players` argument, and which agents each has."""
    if mapping is None:
        return [lead], ONE_PLAYER
    if not isinstance(mapping, Mapping):
        raise checks.refuse("players", mapping, "a dict from agents to models, policies, paths, functions or 'random'")
    return map_players(agent_groups, mapping)


def _require_central_state(parts: ModelParts, found: Spec) -> None:
    """Refuse to train a central critic if the lead's sampler doesn't record the state that it reads."""
    if not getattr(parts.settings, "central_critic", False):
        return
    if found.state_space is None:
        raise ConfigError(
            "A learner has central_critic=True, and the model whose learn was called doesn't, so the game's state "
            "isn't recorded. Call learn on a model that has it."
        )
    if parts.is_built:
        made_for = replace(found, state_space=parts.learner.policy.space_spec.state_space)
        made_for.require(found, "The game", "Train on one like that which the central critic was made for.")


def _require_shared_sampler(parts: ModelParts, lead: ModelParts) -> None:
    """Refuse a model's settings for the sampler where they differ from the lead's, whose sampler all models share."""
    settings = parts.settings
    if settings.fallback_action is not None and not stored_alike(
        settings.fallback_action, lead.settings.fallback_action
    ):
        raise ConfigError(
            "The learners have different fallback_action settings. Give one, as a dict by agent, to the model whose "
            "learn is called."
        )
    if parts is not lead and parts.environments.env is None:  # or else they are for its own environment
        names = ("n_envs", "info_keys", *settings.machinery)
        differing = [name for name in names if getattr(settings, name) != getattr(lead.settings, name)]
        settings.require_defaults(differing, "the model whose learn is called")


def _pool_of(parts: ModelParts, n_agents: int) -> Pool:
    """The pool of a model that plays so many agents. Its first call of `learn` makes that."""
    if n_agents < 2:
        raise ConfigError("pool_size is for self-play, but the model plays only one agent. Leave it out.")
    if parts.pool is None:
        nbytes = sum(tensor.nbytes for tensor in parts.learner.policy.state_dict().values())
        require_memory(parts.settings.pool_size * nbytes, "The pool of past versions", "Lower pool_size")
        parts.pool = Pool(parts.learner.policy, parts.settings.pool_size)
    return parts.pool
