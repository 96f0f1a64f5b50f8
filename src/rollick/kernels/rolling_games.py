"""One move in each of a block of compiled games. `envs.game_driver.GameDriver` is the Python definition.

A game's row of `Rolling.notices` holds the words that are named below. The kernel writes the seed and each agent's
standing. The game writes which agents it has told something, in their order, and leaves that on their stages.
"""

import numpy as np

from rollick.kernels import rolling as roll
from rollick.kernels.jit import called_by_address, kernel, per_row
from rollick.kernels.noise import mix, uniform
from rollick.kernels.pointers import Address, load, move, store
from rollick.kernels.records import (
    EMPTY,
    EPISODE,
    HEADER_BYTES,
    OPEN,
    PLAYER,
    RETURN,
    REWARD,
    STATE,
    TERMINATED,
    TRUNCATED,
    WAITING,
    T,
    begin_episode,
    close_row,
)
from rollick.kernels.rolling import NONE, Rolling, Seating
from rollick.spaces.tree import Array

# The words of a game's notice.
SEED = 0  # for the reset
N_TOLD = 1
BLAMED = 2  # the agent whose data the game was handling last, or NONE
STANDINGS = 3  # from here on, one for each agent. After those come the agents that were told something.

# An agent's standing.
OUTSIDE = 0  # it has had no observation in this game
ON_TURN = 1
PLAYING = 2  # it has acted, and waits for its next turn
ENDED = 3

GOES_ON = 1
"""What a game's step entry returns, unless the game is over."""

# The words of a row of `Rolling.games`.
GAME_KEY = 0  # decides the seeds
GAME_MOVES = 1  # in the running game
GAME_PLAYERS = 2  # from here on, each agent's player in the running game

SEED_BITS = 0x7FFFFFFF


@kernel
def _seat(seating: Seating, env: int, number: int, players: Array) -> None:
    """Fill in each agent's player in a game of the sampler's environment `env`, as `PlayerMap.in_game` does."""
    for agent in range(len(players)):
        players[agent] = seating.usual[agent]
    for index in range(len(seating.shares)):
        player = seating.opposed[index, 0]
        key = mix(mix(mix(seating.key, env), number), player)
        if uniform(key, 0) >= seating.shares[index]:
            continue
        past = seating.opposed[index, 2 + int(uniform(key, 1) * seating.opposed[index, 1])]
        n_held = 0
        for holder in players:
            n_held += holder == player
        place = 0
        for agent in range(len(players)):
            if players[agent] == player:
                if place != (env + number) % n_held:
                    players[agent] = past
                place += 1


@per_row
def _cursor_record(agents: Array, env: int, agent: int) -> Address:
    return roll.record_at(agents, agent, roll.cursor_row(agents, env, agent))


@per_row
def _stage_turns(rolling: Rolling, env: int) -> None:
    """Tell a game how its agents stand, and stage the actions of those whose turn it is."""
    agents = rolling.agents
    for agent in range(len(agents)):
        at = _cursor_record(agents, env, agent)
        state = load(at + STATE, np.uint8)
        standing = PLAYING
        if state == EMPTY:
            standing = ENDED if load(at + TERMINATED, np.uint8) else OUTSIDE
        elif state == WAITING:
            standing = ON_TURN
            offset = agents[agent, roll.ACTION_OFFSET]
            move(roll.stage_at(agents, env, agent) + offset, at + offset, agents[agent, roll.ACTION_BYTES])
            store(at + STATE, np.uint8, OPEN)
        rolling.notices[env, STANDINGS + agent] = standing


@per_row
def _clear_rows(rolling: Rolling, env: int, number: int) -> None:
    """Put every agent outside the game with this number, which is about to begin."""
    for agent in range(len(rolling.agents)):
        at = _cursor_record(rolling.agents, env, agent)
        store(at + STATE, np.uint8, EMPTY)
        store(at + EPISODE, np.int64, number)
        store(at + TERMINATED, np.uint8, 0)
        store(at + T, np.int64, 0)
        store(at + RETURN, np.float64, 0.0)


@per_row
def _see(rolling: Rolling, tick: int, env: int, agent: int) -> bool:
    """Record what is on an agent's stage, but for the end of its episode. Returns False if that is unsound."""
    agents = rolling.agents
    records = roll.records_of(rolling, agent)
    checks = roll.checks_of(rolling, agent)
    row = roll.cursor_row(agents, env, agent)
    at = roll.record_at(agents, agent, row)
    stage = roll.stage_at(agents, env, agent)
    body_bytes = agents[agent, roll.BODY_BYTES]
    reward = roll.staged(stage, roll.STAGED_REWARD)
    terminated = roll.staged(stage, roll.STAGED_TERMINATED) != 0
    truncated = roll.staged(stage, roll.STAGED_TRUNCATED) != 0
    has_obs = roll.staged(stage, roll.STAGED_HAS_OBS) != 0

    if load(at + STATE, np.uint8) != OPEN:
        # Reward from before an agent's first action is part of its return, but of no row.
        gathered = load(at + RETURN, np.float64) + reward
        if terminated or truncated:
            roll.log_info(rolling, tick, env, agent, NONE)
        elif has_obs:
            move(at + HEADER_BYTES, stage + HEADER_BYTES, body_bytes)
            if not begin_episode(records, row, checks):
                return False
        store(at + RETURN, np.float64, gathered)
        return True

    store(at + REWARD, np.float64, load(at + REWARD, np.float64) + reward)
    if not (has_obs or terminated):
        return True
    store(at + TERMINATED, np.uint8, terminated)
    store(at + TRUNCATED, np.uint8, truncated)
    next_at = at + records.shape[2]
    if has_obs:
        move(next_at + HEADER_BYTES, stage + HEADER_BYTES, body_bytes)
    if terminated:  # nothing bootstraps from what is missing, so the last row's stands in
        first = agents[agent, roll.CENTRAL_OFFSET] if has_obs else HEADER_BYTES
        move(next_at + first, at + first, HEADER_BYTES + body_bytes - first)
    if not close_row(records, row, checks):
        return False
    roll.log_info(rolling, tick, env, agent, row)
    cursor_at = roll.cursor_at(agents, env, agent)
    store(cursor_at, np.int64, load(cursor_at, np.int64) + 1)
    return True


@kernel
def _see_all(packed_at: Address, tick: int, env: int, moves: int) -> int:
    """Record what a game has told its agents. Returns an agent whose data is unsound, or NONE.

    The last episode that ends gets `moves`, which is NONE unless the game is over.
    """
    rolling = roll.rolling_at(packed_at)
    agents = rolling.agents
    notice = rolling.notices[env]
    last_end = NONE
    for place in range(notice[N_TOLD]):
        agent = notice[STANDINGS + len(agents) + place]
        if not _see(rolling, tick, env, agent):
            return agent  # type: ignore[no-any-return]
        at = _cursor_record(agents, env, agent)
        player = rolling.games[env, GAME_PLAYERS + agent]
        if notice[STANDINGS + agent] == ON_TURN:
            store(at + PLAYER, np.uint8, player)
        elif notice[STANDINGS + agent] == ENDED:
            last_end = roll.note_end(rolling, tick, env, agent)
            rolling.ends[last_end, roll.END_PLAYER] = player
            rolling.ends[last_end, roll.END_MOVES] = NONE
            store(at + STATE, np.uint8, EMPTY)
            store(at + TERMINATED, np.uint8, 1)
    if last_end != NONE:
        rolling.ends[last_end, roll.END_MOVES] = moves
    return NONE


@called_by_address
def step_block(packed_at: Address, block: int, n_active: int, tick: int, checked_env: int) -> int:
    """Make a move in the active games of a `Rolling`, record that, and reset those that end. Returns any fault."""
    rolling = roll.rolling_at(packed_at)
    for env in rolling.active[:n_active]:
        game = rolling.games[env]
        number = load(_cursor_record(rolling.agents, env, 0) + EPISODE, np.int64)
        if tick == 0:  # the players may have changed since the last call
            _seat(rolling.seating, rolling.first + env, number, game[GAME_PLAYERS:])

        _stage_turns(rolling, env)
        result = roll.enter(rolling, roll.CHECK_STEP if env == checked_env else roll.STEP_ENTRY, env)
        if result < 0:
            return roll.fail(rolling, block, roll.STEP_RAISED, env, rolling.notices[env, BLAMED])
        unsound = _see_all(packed_at, tick, env, NONE if result == GOES_ON else game[GAME_MOVES] + 1)
        if unsound != NONE:
            return roll.fail(rolling, block, roll.STEP_UNSOUND, env, unsound)
        game[GAME_MOVES] += 1
        if result == GOES_ON:
            continue

        rolling.quota[env] -= 1
        if rolling.resets[env]:
            game[GAME_MOVES] = 0
            _clear_rows(rolling, env, number + 1)
            _seat(rolling.seating, rolling.first + env, number + 1, game[GAME_PLAYERS:])
            rolling.notices[env, SEED] = mix(game[GAME_KEY], number + 1) & SEED_BITS
            if roll.enter(rolling, roll.RESET_ENTRY, env) < 0:
                return roll.fail(rolling, block, roll.RESET_RAISED, env, rolling.notices[env, BLAMED])
            unsound = _see_all(packed_at, tick, env, NONE)
            if unsound != NONE:
                return roll.fail(rolling, block, roll.RESET_UNSOUND, env, unsound)
    return roll.NO_FAULT
