"""One step of a block of compiled Gymnasium environments. `envs.single.SingleDriver` is the Python definition."""

import numpy as np

from rollick.kernels import rolling as roll
from rollick.kernels.jit import called_by_address
from rollick.kernels.pointers import CACHE_LINE, Address, load, move, prefetch, store
from rollick.kernels.records import HEADER_BYTES, REWARD, TERMINATED, TRUNCATED, begin_episode, close_row, record

_AGENT = 0  # the only one


@called_by_address
def step_block(packed_at: Address, block: int, n_active: int, tick: int, checked_env: int) -> int:
    """Step the active environments of a `Rolling`, record that, and reset those that end. Returns any fault."""
    rolling = roll.rolling_at(packed_at)
    agents = rolling.agents
    records = roll.records_of(rolling, _AGENT)
    checks = roll.checks_of(rolling, _AGENT)
    width = records.shape[2]
    action_offset = agents[_AGENT, roll.ACTION_OFFSET]
    action_bytes = agents[_AGENT, roll.ACTION_BYTES]
    body_bytes = agents[_AGENT, roll.BODY_BYTES]

    for env in rolling.active[:n_active]:
        row = roll.cursor_row(agents, env, _AGENT)
        at = record(records, row)
        next_at = at + width
        stage = roll.stage_at(agents, env, _AGENT)
        for line in range(2):  # the next step writes there
            prefetch(next_at + width + CACHE_LINE * line)

        move(stage + action_offset, at + action_offset, action_bytes)
        if roll.enter(rolling, roll.CHECK_STEP if env == checked_env else roll.STEP_ENTRY, env) < 0:
            return roll.fail(rolling, block, roll.STEP_RAISED, env, _AGENT)
        terminated = roll.staged(stage, roll.STAGED_TERMINATED) != 0
        truncated = roll.staged(stage, roll.STAGED_TRUNCATED) != 0
        store(at + REWARD, np.float64, roll.staged(stage, roll.STAGED_REWARD))
        store(at + TERMINATED, np.uint8, terminated)
        store(at + TRUNCATED, np.uint8, truncated)
        move(next_at + HEADER_BYTES, stage + HEADER_BYTES, body_bytes)
        if not close_row(records, row, checks):
            return roll.fail(rolling, block, roll.STEP_UNSOUND, env, _AGENT)
        roll.log_info(rolling, tick, env, _AGENT, row)
        cursor_at = roll.cursor_at(agents, env, _AGENT)
        store(cursor_at, np.int64, load(cursor_at, np.int64) + 1)
        if not (terminated or truncated):
            continue

        end = rolling.ends[roll.note_end(rolling, tick, env, _AGENT)]
        end[roll.END_PLAYER] = 0
        end[roll.END_MOVES] = end[roll.END_LENGTH]
        rolling.quota[env] -= 1
        if rolling.resets[env]:
            if roll.enter(rolling, roll.RESET_ENTRY, env) < 0:
                return roll.fail(rolling, block, roll.RESET_RAISED, env, _AGENT)
            move(next_at + HEADER_BYTES, stage + HEADER_BYTES, body_bytes)
            if not begin_episode(records, row + 1, checks):
                return roll.fail(rolling, block, roll.RESET_UNSOUND, env, _AGENT)
    return roll.NO_FAULT
