"""The drivers of PettingZoo's two interfaces: turn-based (AEC) and parallel."""

from rollick.envs.game_driver import ByAgent, Game, GameDriver
from rollick.envs.recorder import flags, unpack_reset
from rollick.errors import BadValueError


class TurnDriver(GameDriver):
    """Steps games with the AEC interface, in which one agent acts at a time."""

    def reset_game(self, game: Game, seed: int) -> tuple[ByAgent, ByAgent]:
        game.env.reset(seed=seed)
        return {}, game.env.infos

    def open_game(self, game: Game, seed: int) -> None:
        game.env.reset(seed=seed)
        self._next_turn(game)

    def move(self, game: Game, actions: ByAgent) -> bool:
        [(name, action)] = actions.items()
        game.agent = name
        game.env.step(action)
        return self._next_turn(game)

    def _next_turn(self, game: Game) -> bool:
        """Go on to the next agent that must act, and return whether there is one.

        On the way, the agents whose episodes are over take their last, empty turns.
        """
        env = game.env
        while env.agents:
            name = game.agent = env.agent_selection
            if self.agent_numbers.get(name) in game.ended:
                raise BadValueError("it is selected again after its last turn. Call _was_dead_step in step()")
            self.see(game, name, *env.last())
            if game.waiting:
                return True
            if self.agent_numbers[name] not in game.ended:
                raise BadValueError("it is its turn, but its observation is None")
            self.calling(game.index)
            env.step(None)
        if len(game.ended) < len(game.streams):
            self._see_removed_agents(game)
        return False

    def _see_removed_agents(self, game: Game) -> None:
        """End the episodes of the agents that a finished game has removed without their last turns, as some do."""
        env = game.env
        for name in self.still_playing(game):
            game.agent = name
            terminated, truncated = flags(env.terminations.get(name, False), env.truncations.get(name, False))
            if terminated or truncated:
                obs = env.observe(name)
                info = env.infos.get(name, {})
                reward = env._cumulative_rewards[name]  # noqa: SLF001 (`last()` serves only the selected agent)
                self.see(game, name, obs, reward, terminated, truncated, info)


class ParallelDriver(GameDriver):
    """Steps games with the parallel interface, in which all present agents act at once."""

    def reset_game(self, game: Game, seed: int) -> tuple[ByAgent, ByAgent]:
        return unpack_reset(game.env.reset(seed=seed))

    def open_game(self, game: Game, seed: int) -> None:
        observations, infos = self.reset_game(game, seed)
        self._see_all(game, observations, rewards={}, terminations={}, truncations={}, infos=infos)

    def move(self, game: Game, actions: ByAgent) -> bool:
        return self._see_all(game, *game.env.step(actions))

    def _see_all(
        self,
        game: Game,
        observations: ByAgent,
        rewards: ByAgent,
        terminations: ByAgent,
        truncations: ByAgent,
        infos: ByAgent,
    ) -> bool:
        """`see` what a step or reset shows each agent that it mentions. Returns whether the game goes on."""
        present = set(game.env.agents)
        mentioned = dict.fromkeys([*game.env.agents, *rewards, *terminations, *truncations])  # in order, each once
        for name in mentioned:
            game.agent = name
            terminated, truncated = flags(terminations.get(name, False), truncations.get(name, False))
            is_shown = name in present or terminated or truncated
            obs = observations.get(name) if is_shown else None
            self.see(game, name, obs, rewards.get(name, 0.0), terminated, truncated, infos.get(name, {}))
        self.require_flags(game, present)
        return any(self.agent_numbers[name] not in game.ended for name in present)
