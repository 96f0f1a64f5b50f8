"""The players of a run: learners, their past versions, frozen agents and functions."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollick import checks
from rollick.envs.player_map import ONE_PLAYER, PastOpponents
from rollick.envs.states import same
from rollick.errors import ConfigError
from rollick.files.archive import located
from rollick.files.codec import describe
from rollick.networks.policy import Policy
from rollick.persistence import agents as saving
from rollick.sampling.actor_set import seat
from rollick.sampling.actors import Actor, as_actor
from rollick.sampling.bounds import Bound
from rollick.seeding import Purpose, derive
from rollick.selfplay.pool import Pool, frozen
from rollick.spaces.groups import AgentGroups

if TYPE_CHECKING:
    from rollick.training.model import Model


def opened(player: Any) -> Any:
    """A path stands for the agent that is saved there."""
    if not isinstance(player, str | os.PathLike) or player == "random":
        return player
    if not located(Path(player)).exists():
        raise ConfigError(f"The player {os.fspath(player)!r} is neither 'random' nor the path of a saved agent.")
    return saving.load(player)


class RunPlayers:
    """
    Attributes:
        learners: Each model that learns, with its number as a player. The first is the one whose `learn` was called.
        names: What plays each agent, in words. A checkpoint compares them.
    """

    def __init__(self, lead: "Model", agent_groups: AgentGroups, mapping: Any, seed: int) -> None:
        from rollick.training.model import Model

        if not isinstance(mapping, Mapping | None):
            raise checks.refuse(
                "players", mapping, "a dict from agents to models, policies, paths, functions or 'random'"
            )
        players, player_map = ([lead], ONE_PLAYER) if mapping is None else seat(agent_groups, mapping)
        self.learners = [(model, index) for index, model in enumerate(players) if isinstance(model, Model)]
        self.learners.sort(key=lambda learner: learner[0] is not lead)
        if not self.learners or self.learners[0][0] is not lead:
            raise ConfigError("players gives no agent to the model whose learn was called. Call it on one that plays.")
        past_opponents = []
        for model, index in self.learners:
            agents, s = player_map.agents_of(len(agent_groups.agents), index), model._settings
            model._take_seats(agent_groups, agents)
            if s.fallback_action is not None and not same(s.fallback_action, lead._settings.fallback_action):
                raise ConfigError(
                    "The learners have different fallback_action settings. Give one, as a dict by agent, to the model "
                    "whose learn is called."
                )
            if model is not lead and model._env is None:  # or else these are for its own environment
                differing = [
                    name for name in ("n_envs", *s.machinery) if getattr(s, name) != getattr(lead._settings, name)
                ]
                s.require_defaults(differing, "the model whose learn is called")
            if s.pool_size:
                if len(agents) < 2:
                    raise ConfigError("pool_size is for self-play, but the model plays only one agent. Leave it out.")
                model._pool = model._pool or Pool(model.policy, s.pool_size)
                past_opponents.append(
                    PastOpponents(index, tuple(range(len(players), len(players) + s.pool_size)), s.pool_share)
                )
                players += model._pool.members
        self.player_map = player_map._replace(
            past_opponents=tuple(past_opponents), key=derive(seed, Purpose.SEATS) if past_opponents else 0
        )
        own = set(player_map.usual(len(agent_groups.agents)))
        self.actors: list[Actor] = []
        words = []
        for index, player in enumerate(players):
            if isinstance(player, Model):
                words.append(f"learner {[model for model, _ in self.learners].index(player)}")
            elif index in own:
                player = opened(player)
                player = player.policy if isinstance(player, Model) else player
                player = frozen(player) if isinstance(player, Policy) else player
                words.append(_name(player))
            self.actors.append(as_actor(player))
        self.names = dict(
            zip(agent_groups.agents, (words[i] for i in player_map.usual(len(agent_groups.agents))), strict=True)
        )
        self._pacers = [model for model, _ in self.learners if not model.uses_replay] or [lead]
        if len(self.learners) > 1 and any(getattr(model, "max_staleness", 0) for model, _ in self.learners):
            raise ConfigError("max_staleness is for one learner, and players has several. Leave it out.")
        self.bound()

    def bound(self) -> Bound:
        """An on-policy learner needs its own rollouts. Off-policy ones keep their update ratio with any."""
        bound = self._pacers[0]._bound()
        for model in self._pacers[1:]:
            if model._bound() != bound:
                raise ConfigError(
                    f"The on-policy learners of a game share its rollouts, but one wants {bound} and another "
                    f"{model._bound()}. Give them the same n_steps."
                )
        return bound


def _name(player: Any) -> str:
    if isinstance(player, Policy):
        digest = hashlib.sha256(b"".join(array.tobytes() for array in player.copy_of_weights().values()))
        return f"the frozen policy {digest.hexdigest()[:8]}"
    return player if isinstance(player, str) else f"the function {describe(player)}"
