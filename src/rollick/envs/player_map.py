"""Which player controls which agent in a game."""

from collections.abc import Sequence
from typing import NamedTuple

from rollick.kernels.noise import mix, uniform

NOBODY = 255
"""The `_player` of a row whose player has left. There can be no more players than this."""


class PastOpponents(NamedTuple):
    """In a `share` of the games, `player` keeps one of its agents, and one of the `past` players takes the others."""

    player: int
    past: tuple[int, ...]
    share: float


class PlayerMap(NamedTuple):
    """The index of the player who acts for each agent.

    A game's assignment depends on the key, the environment and the game's number alone, so there is no state.

    Attributes:
        players: Each agent's usual player. If empty, player 0 has all agents.
        past_opponents: The players who are sometimes opposed by past versions of themselves.
        key: Decides in which games that happens, and which past version plays.
    """

    players: tuple[int, ...] = ()
    past_opponents: tuple[PastOpponents, ...] = ()
    key: int = 0

    def usual(self, n_agents: int) -> Sequence[int]:
        """Each agent's player in a game without past opponents."""
        return self.players or (0,) * n_agents

    def in_game(self, n_agents: int, env: int, game: int) -> Sequence[int]:
        """Each agent's player in game number `game` of environment `env`."""
        players = list(self.usual(n_agents))
        for player, past, share in self.past_opponents:
            key = mix(mix(mix(self.key, env), game), player)
            if uniform(key, 0) < share:
                handed_over = [agent for agent, holder in enumerate(players) if holder == player]
                del handed_over[(env + game) % len(handed_over)]  # the player keeps each of its agents in turn
                for agent in handed_over:
                    players[agent] = past[int(uniform(key, 1) * len(past))]
        return players

    def agents_of(self, n_agents: int, player: int) -> list[int]:
        """The agents that a player may come to control. A past player may get any of its present version's."""
        for opponents in self.past_opponents:
            if player in opponents.past:
                player = opponents.player
                break
        return [agent for agent, holder in enumerate(self.usual(n_agents)) if holder == player]


ONE_PLAYER = PlayerMap()
"""The map in which player 0 acts for all agents."""
