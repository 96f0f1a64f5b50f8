"""The drivers of PettingZoo's two interfaces: turn-based (AEC) and parallel."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from rollick.envs.game_driver import ByAgent, Game, GameDriver
from rollick.envs.recorder import flags, unpack_reset
from rollick.errors import BadValueError

_RESULTS = ("observations", "rewards", "terminations", "truncations", "infos")
_STEP_CONTRACT = f"step() must return ({', '.join(_RESULTS)}), each a dict by agent"
_PATIENT_ROUNDS = 4  # in which each agent may move, before a reward that nobody has got is warned of


class TurnDriver(GameDriver):
    """Steps games with the AEC interface, in which one agent acts at a time."""

    def reset_game(self, game: Game, **arguments: Any) -> tuple[ByAgent, ByAgent]:
        game.env.reset(**arguments)
        return {}, game.env.infos

    def open_game(self, game: Game, **arguments: Any) -> None:
        game.env.reset(**arguments)
        self._next_turn(game)

    def move(self, game: Game, actions: ByAgent) -> bool:
        [(name, action)] = actions.items()
        game.agent = name
        game.env.step(action)
        if game.watches_rewards:
            return self._next_turn_watching_rewards(game)
        return self._next_turn(game)

    def all_observations(self, game: Game) -> ByAgent:
        env = game.env
        # Each is copied before the next call, since a game may write them all into one array.
        observations = {name: copy.deepcopy(env.observe(name)) for name in env.agents if not env.terminations[name]}
        return {name: obs for name, obs in observations.items() if obs is not None}

    def _next_turn_watching_rewards(self, game: Game) -> bool:
        """`_next_turn` until a game has first paid. Warn if it fills `rewards`, and `last()` gives none of that."""
        base = game.env.unwrapped
        has_rewards = any(getattr(base, "rewards", {}).values())
        if any(getattr(base, "_cumulative_rewards", {}).values()):
            game.watches_rewards = False
        n_endings = len(self.endings)
        goes_on = self._next_turn(game)
        if not game.watches_rewards or not (has_rewards or game.unpaid_moves):
            return goes_on

        # The game may have a `last` of its own, so what its agents have been given decides.
        game.unpaid_moves += 1
        returns = [recorder.table["_return"][row] for recorder, row in self.cursor_rows(game.index)]
        if any(returns) or any(ending.reward for ending in self.endings[n_endings:]):
            game.watches_rewards = False
        elif not goes_on or game.unpaid_moves > _PATIENT_ROUNDS * len(game.streams):
            game.watches_rewards = False
            warnings.warn(
                "The game fills `rewards`, but last() gives its agents only zeros, so they can learn nothing. Call "
                "self._accumulate_rewards() at the end of step(), and set self._cumulative_rewards[agent] to 0 at its "
                "start, for the agent that acts.",
                stacklevel=1,
            )
        return goes_on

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

    def reset_game(self, game: Game, **arguments: Any) -> tuple[ByAgent, ByAgent]:
        observations, infos = unpack_reset(game.env.reset(**arguments))
        if not isinstance(observations, Mapping):
            raise BadValueError(f"reset() must return its observations as a dict by agent, not {observations!r:.80}")
        return observations, infos

    def open_game(self, game: Game, **arguments: Any) -> None:
        observations, infos = self.reset_game(game, **arguments)
        self._see_all(game, observations, rewards={}, terminations={}, truncations={}, infos=infos)

    def move(self, game: Game, actions: ByAgent) -> bool:
        try:
            result = game.env.step(actions)
        except ValueError as error:
            if "expected 5, got 4" in str(error):  # a wrapper has unpacked it
                raise BadValueError(f"{_STEP_CONTRACT}, but it returned 4 results") from None
            raise
        try:
            return self._see_all(game, *result)
        except Exception:  # the form of a result is looked at only then, since this runs at every step
            fault = _fault_in_form(result)
            if fault is None:
                raise
            game.agent = None
            raise BadValueError(f"{_STEP_CONTRACT}, but {fault}") from None

    def all_observations(self, game: Game) -> ByAgent:
        return game.shown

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
        if game.central is not None:
            game.shown = {
                name: obs
                for name, obs in observations.items()
                if obs is not None and not terminations.get(name) and (name in present or truncations.get(name))
            }
        for name in mentioned:
            game.agent = name
            terminated, truncated = flags(terminations.get(name, False), truncations.get(name, False))
            is_shown = name in present or terminated or truncated
            obs = observations.get(name) if is_shown else None
            self.see(game, name, obs, rewards.get(name, 0.0), terminated, truncated, infos.get(name, {}))
        self.require_flags(game, present)
        return any(self.agent_numbers[name] not in game.ended for name in present)


def _fault_in_form(result: object) -> str | None:
    """What is wrong with the form of a parallel game's result of `step`, or None."""
    if not isinstance(result, tuple | list):
        return f"it returned {result!r:.80}"
    if len(result) != len(_RESULTS):
        return f"it returned {len(result)} results"
    for name, part in zip(_RESULTS, result, strict=True):
        if not isinstance(part, Mapping):
            advice = ". For a team's reward, use dict.fromkeys(self.agents, reward)" if name == "rewards" else ""
            return f"its {name} are {part!r:.80}{advice}"
    return None
