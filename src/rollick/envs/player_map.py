"""Which player controls which agent in a game."""

from collections.abc import Sequence
from typing import NamedTuple

from rollick.kernels.noise import mix, uniform

NOBODY = 255
"""The `_player` of a row whose player has left. There can be no more players than this."""


class PastOpponents(NamedTuple):
    """In a `share` of the games, `player` keeps one of its seats, and one of the `past` players takes the others."""

    player: int
    past: tuple[int, ...]
    share: float


class PlayerMap(NamedTuple):
    """It depends on the seed, the environment and the game's number alone, so it needs no state."""

    players: tuple[int, ...] = ()  # one for each agent; if empty, player 0 has all
    past_opponents: tuple[PastOpponents, ...] = ()
    key: int = 0

    def usual(self, n_agents: int) -> Sequence[int]:
        return self.players or (0,) * n_agents

    def in_game(self, n_agents: int, env: int, game: int) -> Sequence[int]:
        seats = list(self.usual(n_agents))
        for player, past, share in self.past_opponents:
            key = mix(mix(mix(self.key, env), game), player)
            if uniform(key, 0) < share:
                own = [agent for agent, holder in enumerate(seats) if holder == player]
                del own[(env + game) % len(own)]
                for agent in own:
                    seats[agent] = past[int(uniform(key, 1) * len(past))]
        return seats

    def agents_of(self, n_agents: int, player: int) -> list[int]:
        """The agents that a player may come to control."""
        player = next(
            (past_opponents.player for past_opponents in self.past_opponents if player in past_opponents.past), player
        )
        return [agent for agent, holder in enumerate(self.usual(n_agents)) if holder == player]


ONE_PLAYER = PlayerMap()
