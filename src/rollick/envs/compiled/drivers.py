"""The drivers of compiled environments: one for Gymnasium's interface, and one for each of PettingZoo's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from rollick.envs.compiled import game_ports, ports
from rollick.envs.compiled.driver import CompiledDriver
from rollick.envs.compiled.game_ports import Central, GamePlan, GamePort
from rollick.envs.compiled.plans import AgentPlan, plan_leaves
from rollick.envs.compiled.stages import Stage
from rollick.envs.driver import Driver, env_error
from rollick.envs.game_driver import GameDriver
from rollick.envs.games import ParallelDriver, TurnDriver
from rollick.envs.single import SingleDriver, is_monitored
from rollick.envs.source import layers
from rollick.envs.translator.fleet import shared
from rollick.kernels import rolling_games, rolling_single
from rollick.kernels.rolling import NONE, Rolling
from rollick.kernels.rolling_games import GAME_KEY, GAME_MOVES, GAME_PLAYERS, ON_TURN, STANDINGS
from rollick.seeding import env_seed


class CompiledSingleDriver(CompiledDriver, SingleDriver):
    """Steps compiled Gymnasium environments."""

    entries: ClassVar = {"step": ports.step, "reset": ports.reset}
    step_block = rolling_single.step_block

    def make_ports(self, plans: Sequence[AgentPlan], stages: Sequence[Sequence[Stage]]) -> list[Any]:
        return [
            ports.Port(env, plans[0], stage, _mask_holder(env), is_monitored(env))
            for env, stage in zip(self.envs, stages[0], strict=True)
        ]

    def sample_infos(self, env: Any, choose: Callable[[int], Any]) -> list[Mapping[str, Any]]:
        env.reset(seed=env_seed(self.options.seed, self.first))  # not every copy has the original's state
        *_, info = env.step(choose(0))
        return [info]

    def reset_in_python(self, env: int) -> None:
        [(_, row)] = self.cursor_rows(env)
        self.start_episode(env, row)

    def failure_in(self, env: int, agent: int, is_reset: bool, error: Exception) -> Exception:
        [(recorder, row)] = self.cursor_rows(env)
        step = recorder.table["_position"][row]
        return env_error(self.first + env, f"in the reset before step {step}" if is_reset else f"at step {step}", error)

    def take_from_python(self, env: int) -> None:
        self._n_pending[env] = 0


def _mask_holder(env: Any) -> Any:
    """The outermost layer that has `action_masks`, or None."""
    return next((layer for layer in layers(env) if hasattr(layer, "action_masks")), None)


class _CompiledGameDriver(CompiledDriver, GameDriver):
    """Steps compiled games of either interface."""

    step_block = rolling_games.step_block

    def make_ports(self, plans: Sequence[AgentPlan], stages: Sequence[Sequence[Stage]]) -> list[Any]:
        groups = self.agent_groups
        n_agents = len(groups.agents)
        self._notices = np.zeros((groups.n_envs, STANDINGS + 2 * n_agents), np.int64)
        self._kept = np.zeros((groups.n_envs, GAME_PLAYERS + n_agents), np.int64)
        self._kept[:, GAME_KEY] = [game.key for game in self.games]

        central = self.games[0].central
        state = None
        shown = None
        if central is not None and central.is_games_own:
            assert groups.groups[0].state is not None
            state = plan_leaves(groups.groups[0].state, "state()")
        elif central is not None:
            shown = tuple(
                plan_leaves(spec.obs, f"the observation of {name!r}: obs") for name, spec in groups.specs.items()
            )

        made = []
        for game in self.games:
            own_stages = tuple(
                tuple(of_group[game.index * len(members) : (game.index + 1) * len(members)])
                for of_group, members in zip(stages, groups.members, strict=True)
            )
            plan = GamePlan(
                names=tuple(groups.agents),
                places=tuple(groups.places),
                groups=tuple(plans),
                has_mask_method=game.mask_method is not None,
                mask_needs_agent=game.mask_needs_agent,
                state=state,
                shown=shown,
            )
            notice = shared(self._notices[game.index])
            made.append(GamePort(game.env, plan, own_stages, notice, self._room_for_state(shown is not None)))
        return made

    def _room_for_state(self, is_of_observations: bool) -> Central:
        tree = self.agent_groups.groups[0].state
        forms = () if tree is None else tree.leaves
        leaves = tuple(shared(np.zeros(leaf.size, leaf.dtype)) for leaf in forms)
        by_agent = []
        blanks = []
        first = 0
        for spec in self.agent_groups.specs.values() if is_of_observations else ():
            by_agent.append(leaves[first : first + len(spec.obs.leaves)])
            blanks.append(tuple(shared(leaf.blank().reshape(-1), compared=False) for leaf in spec.obs.leaves))
            first += len(spec.obs.leaves)
        return Central(shared(np.zeros(1, bool)), leaves, tuple(by_agent), tuple(blanks))

    def own_arrays(self) -> Rolling:
        return Rolling(notices=self._notices, games=self._kept)

    def agents_on_turn(self, env: int) -> list[int]:
        standings = self._notices[env, STANDINGS : STANDINGS + len(self.agent_groups.agents)]
        agents: list[int] = np.flatnonzero(standings == ON_TURN).tolist()
        return agents

    def hand_to_python(self, env: int) -> None:
        self.journals[env].moves = int(self._kept[env, GAME_MOVES])
        self.read_from_tables(self.games[env])

    def take_from_python(self, env: int) -> None:
        self._kept[env, GAME_MOVES] = self.journals[env].moves

    def reset_in_python(self, env: int) -> None:
        self.restart(env, None)

    def failure_in(self, env: int, agent: int, is_reset: bool, error: Exception) -> Exception:
        game = self.games[env]
        game.agent = None if agent == NONE else self.agent_groups.agents[agent]
        number = self._stored_number(game)
        when = (
            f"in the reset before game {number}"
            if is_reset
            else f"at step {self._kept[env, GAME_MOVES]} of game {number}"
        )
        return self._failure(game, when, error)


class CompiledTurnDriver(_CompiledGameDriver, TurnDriver):
    """Steps compiled games with the AEC interface."""

    entries: ClassVar = {"step": game_ports.take_turn, "reset": game_ports.open_turns}

    def sample_infos(self, env: Any, choose: Callable[[int], Any]) -> list[Mapping[str, Any]]:
        env.reset(seed=self.games[0].seed)
        env.step(choose(self.agent_numbers[env.agent_selection]))
        return list(env.infos.values())


class CompiledParallelDriver(_CompiledGameDriver, ParallelDriver):
    """Steps compiled games with the parallel interface."""

    entries: ClassVar = {"step": game_ports.move_parallel, "reset": game_ports.open_parallel}

    def sample_infos(self, env: Any, choose: Callable[[int], Any]) -> list[Mapping[str, Any]]:
        env.reset(seed=self.games[0].seed)
        *_, infos = env.step({name: choose(self.agent_numbers[name]) for name in env.agents})
        return list(infos.values())


COMPILED_DRIVERS: dict[type[Driver], type[CompiledDriver]] = {
    SingleDriver: CompiledSingleDriver,
    TurnDriver: CompiledTurnDriver,
    ParallelDriver: CompiledParallelDriver,
}
"""The driver of compiled environments, by that of the same environments in Python."""
