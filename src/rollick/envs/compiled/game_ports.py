"""The calls to a PettingZoo game, as `envs.games` makes them. This code is translated with the game.

Each of the four entries returns 1 if the game goes on, and else 0. `kernels.rolling_games` names the notice's words.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from rollick.envs.compiled import transfer
from rollick.envs.compiled.plans import AgentPlan, LeafPlan
from rollick.envs.compiled.stages import Stage
from rollick.envs.translator.library.array_primitives import set_element
from rollick.errors import BadValueError
from rollick.kernels.rolling import NONE, STAGED_HAS_OBS
from rollick.kernels.rolling_games import BLAMED, ENDED, N_TOLD, ON_TURN, OUTSIDE, PLAYING, SEED, STANDINGS
from rollick.spaces.tree import Array


class GamePlan(NamedTuple):
    """What a port knows of a game's agents.

    Attributes:
        names: Each agent's name.
        places: Each agent's group, and its index among that group's members.
        groups: Each group's plan.
        has_mask_method: Whether the game has `action_masks`.
        mask_needs_agent: Whether that takes the agent's name.
        state: The leaves of the game's `state()`, if that is the central state. Otherwise None.
        shown: Each agent's leaves, if the central state is all agents' observations. Otherwise None.
    """

    names: tuple[Hashable, ...]
    places: tuple[tuple[int, int], ...]
    groups: tuple[AgentPlan, ...]
    has_mask_method: bool
    mask_needs_agent: bool
    state: tuple[LeafPlan, ...] | None
    shown: tuple[tuple[LeafPlan, ...], ...] | None


class Central(NamedTuple):
    """The central state since the last move or reset.

    Attributes:
        is_fresh: bool `[1]`: whether `leaves` hold it.
        leaves: A flat array for each of its leaves.
        by_agent: For a state of observations, each agent's part of `leaves`.
        blanks: What those hold for an absent agent.
    """

    is_fresh: Array
    leaves: tuple[Array, ...]
    by_agent: tuple[tuple[Array, ...], ...]
    blanks: tuple[tuple[Array, ...], ...]


class GamePort:
    """A game, the stages of each group's members, its notice, and its central state."""

    def __init__(
        self, env: Any, plan: GamePlan, stages: tuple[tuple[Stage, ...], ...], notice: Array, central: Central
    ) -> None:
        self.env = env
        self.plan = plan
        self.stages = stages
        self.notice = notice
        self.central = central


# The turn-based interface.


def open_turns(port: GamePort) -> int:
    """Reset a turn-based game with the notice's seed, and tell the first agent."""
    _begin_game(port)
    port.env.reset(seed=int(port.notice[SEED]))
    return _require_turn(port, _next_turn(port))


def take_turn(port: GamePort) -> int:
    """Step a turn-based game with the staged action, and tell the agents up to the next that must act."""
    _begin_move(port)
    agent = 0
    while port.notice[STANDINGS + agent] != ON_TURN:
        agent += 1
    port.notice[BLAMED] = agent
    port.env.step(_take_action(port, agent))
    goes_on = _next_turn(port)
    if not goes_on:
        _require_flags(port, ())
    return goes_on


def _next_turn(port: GamePort) -> int:
    env = port.env
    while len(env.agents) > 0:
        agent = _number_of(port, env.agent_selection)
        if port.notice[STANDINGS + agent] == ENDED:
            raise BadValueError("it is selected again after its last turn. Call _was_dead_step in step()")
        obs, reward, terminated, truncated, info = env.last()
        if _see(port, agent, obs, reward, terminated, truncated, info):
            _share_central_state(port, agent, None)
        if port.notice[STANDINGS + agent] == ON_TURN:
            return 1
        if port.notice[STANDINGS + agent] != ENDED:
            raise BadValueError("it is its turn, but its observation is None")
        env.step(None)
    _see_removed_agents(port)
    return 0


def _see_removed_agents(port: GamePort) -> None:
    """End the episodes of the agents that a finished game has removed without their last turns."""
    env = port.env
    for agent in range(len(port.plan.names)):
        if port.notice[STANDINGS + agent] != PLAYING:
            continue
        port.notice[BLAMED] = agent
        name = port.plan.names[agent]
        terminated = transfer.flag(env.terminations.get(name, False), "terminated")
        truncated = transfer.flag(env.truncations.get(name, False), "truncated")
        if terminated or truncated:
            reward = env._cumulative_rewards[name]  # noqa: SLF001 (`last()` serves only the selected agent)
            if _see(port, agent, env.observe(name), reward, terminated, truncated, env.infos.get(name, {})):
                _share_central_state(port, agent, None)


# The parallel interface.


def open_parallel(port: GamePort) -> int:
    """Reset a parallel game with the notice's seed, and tell its agents."""
    _begin_game(port)
    result = port.env.reset(seed=int(port.notice[SEED]))
    if not isinstance(result, tuple) or len(result) != 2:
        raise BadValueError("reset() must return (observations, infos)")
    return _require_turn(port, _see_all(port, result[0], {}, {}, {}, result[1]))


def move_parallel(port: GamePort) -> int:
    """Step a parallel game with the staged actions, and tell its agents."""
    _begin_move(port)
    actions = {}
    for agent in range(len(port.plan.names)):
        if port.notice[STANDINGS + agent] == ON_TURN:
            actions[port.plan.names[agent]] = _take_action(port, agent)
    result = port.env.step(actions)
    if not isinstance(result, (tuple, list)) or len(result) != 5:
        raise BadValueError("step() must return (observations, rewards, terminations, truncations, infos)")
    goes_on = _see_all(port, result[0], result[1], result[2], result[3], result[4])
    if not goes_on:
        _require_flags(port, ())
    return goes_on


def _see_all(port: GamePort, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> int:
    for part in (observations, rewards, terminations, truncations, infos):
        if not isinstance(part, dict):
            raise BadValueError("observations, rewards, terminations, truncations and infos must be dicts by agent")
    present = port.env.agents
    mentioned: list[int] = []  # in order, each once
    for names in (present, rewards, terminations, truncations):
        for name in names:
            agent = _number_of(port, name)
            if agent not in mentioned:
                mentioned.append(agent)

    goes_on = 0
    for agent in mentioned:
        port.notice[BLAMED] = agent
        name = port.plan.names[agent]
        terminated = transfer.flag(terminations.get(name, False), "terminated")
        truncated = transfer.flag(truncations.get(name, False), "truncated")
        is_present = name in present
        obs = observations.get(name) if is_present or terminated or truncated else None
        if _see(port, agent, obs, rewards.get(name, 0.0), terminated, truncated, infos.get(name, {})):
            _share_central_state(port, agent, (observations, terminations, truncations))
        if is_present and port.notice[STANDINGS + agent] != ENDED:
            goes_on = 1
    _require_flags(port, present)
    return goes_on


# What both share.


def _begin_move(port: GamePort) -> None:
    port.notice[N_TOLD] = 0
    port.notice[BLAMED] = NONE
    port.central.is_fresh[0] = False


def _begin_game(port: GamePort) -> None:
    _begin_move(port)
    for agent in range(len(port.plan.names)):
        port.notice[STANDINGS + agent] = OUTSIDE


def _number_of(port: GamePort, name: Hashable) -> int:
    """An agent's number. It is blamed for any error from here on."""
    names = port.plan.names
    for agent in range(len(names)):
        if names[agent] == name:
            port.notice[BLAMED] = agent
            return agent
    port.notice[BLAMED] = NONE
    raise BadValueError(f"the agent {name!r} is not among possible_agents")


def _take_action(port: GamePort, agent: int) -> Any:
    """The staged action of an agent whose turn it is. That ends its turn."""
    port.notice[STANDINGS + agent] = PLAYING
    own_group, member = port.plan.places[agent]
    for group, plan in enumerate(port.plan.groups):
        if group == own_group:
            return transfer.read_action(port.stages[group][member], plan.action)
    raise AssertionError("Every agent has a group.")


def _require_turn(port: GamePort, goes_on: int) -> int:
    for agent in range(len(port.plan.names)):
        if port.notice[STANDINGS + agent] == ON_TURN:
            return goes_on
    raise BadValueError("no agent is left to act")


def _require_flags(port: GamePort, present: Any) -> None:
    """Refuse an agent that is no longer among those `present`, though it was neither terminated nor truncated."""
    for agent in range(len(port.plan.names)):
        if port.notice[STANDINGS + agent] == PLAYING and port.plan.names[agent] not in present:
            port.notice[BLAMED] = agent
            raise BadValueError("it left the game, neither terminated nor truncated")


def _see(port: GamePort, agent: int, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> bool:
    """Stage what an agent is told, as `GameDriver.see` records it. Returns whether it needs the central state."""
    is_terminated = transfer.flag(terminated, "terminated")
    is_truncated = transfer.flag(truncated, "truncated")
    is_over = is_terminated or is_truncated
    paid = transfer.one_number(reward, "the reward")
    if not math.isfinite(paid):
        raise BadValueError(f"the reward is {paid}")
    notice = port.notice
    standing = notice[STANDINGS + agent]
    if standing == ENDED:
        if paid != 0:
            raise BadValueError(f"it is paid {paid} after its episode has ended, so no row can hold that")
        if obs is not None and not is_over:
            raise BadValueError("it is back after its episode has ended. Give a returning agent another name")
        return False
    has_acted = bool(standing == PLAYING)
    if has_acted and obs is None and is_truncated and not is_terminated:
        raise BadValueError("it is truncated without a last observation")

    is_shown = obs is not None and (has_acted or not is_over)
    own_group, member = port.plan.places[agent]
    for group, plan in enumerate(port.plan.groups):
        if group == own_group:
            stage = port.stages[group][member]
            transfer.store_result(stage, paid, is_terminated, is_truncated)
            set_element(stage.numbers, STAGED_HAS_OBS, is_shown)
            if obs is not None and is_shown:
                _observe(port, stage, plan, agent, obs, info, live=not is_over)
            if is_over or (has_acted and is_shown):
                transfer.store_info(stage, plan, info, is_for_row=has_acted)
            if is_over:
                transfer.store_success(stage, info)

    notice[STANDINGS + len(port.plan.names) + notice[N_TOLD]] = agent
    notice[N_TOLD] += 1
    if is_over:
        notice[STANDINGS + agent] = ENDED
    elif is_shown:
        notice[STANDINGS + agent] = ON_TURN
    return is_shown and not is_terminated


def _observe(port: GamePort, stage: Stage, plan: AgentPlan, agent: int, obs: Any, info: Any, live: bool) -> None:
    if not transfer.store_observation(stage, plan, obs, info, live):
        return
    if not (port.plan.has_mask_method and live):
        transfer.store_missing_mask(stage, live)
        return
    name = port.plan.names[agent]
    if port.plan.mask_needs_agent:
        transfer.store_mask(stage, plan, port.env.action_masks(name), "action_masks()", live)
        return
    masks = port.env.action_masks()
    if isinstance(masks, dict) and name in masks:
        transfer.store_mask(stage, plan, masks[name], "action_masks()", live)
    else:
        transfer.store_mask(stage, plan, masks, "action_masks()", live)


# The central state.


def _share_central_state(port: GamePort, agent: int, results: Any) -> None:
    """Stage the central state for an agent, if one is recorded. The game is asked at most once after each move.

    `results` are a parallel game's latest observations, terminations and truncations, or else None.
    """
    central = port.central
    if len(central.leaves) == 0:
        return
    if not central.is_fresh[0]:
        central.is_fresh[0] = True
        if port.plan.state is not None:
            transfer.store_nested(central.leaves, port.env.state(), port.plan.state)
        elif port.plan.shown is not None:
            _gather_observations(port, port.plan.shown, results)
    own_group, member = port.plan.places[agent]
    for group, stages in enumerate(port.stages):
        if group == own_group:
            for target, leaf in zip(stages[member].central, central.leaves):  # noqa: B905
                transfer.copy_elements(target, 0, leaf)


def _gather_observations(port: GamePort, shown: tuple[tuple[LeafPlan, ...], ...], results: Any) -> None:
    central = port.central
    for agent, plans in enumerate(shown):
        obs = _present_observation(port.env, port.plan.names[agent], results)
        central.leaves[-1][agent] = obs is not None
        if obs is not None:
            transfer.store_nested(central.by_agent[agent], obs, plans)
        else:
            for target, blank in zip(central.by_agent[agent], central.blanks[agent]):  # noqa: B905
                transfer.copy_elements(target, 0, blank)


def _present_observation(env: Any, name: Hashable, results: Any) -> Any:
    """The observation of an agent that is in the game and isn't terminated. None for any other."""
    if results is None:
        return env.observe(name) if name in env.agents and not env.terminations[name] else None
    observations, terminations, truncations = results
    if terminations.get(name) or not (name in env.agents or truncations.get(name)):
        return None
    return observations.get(name)
