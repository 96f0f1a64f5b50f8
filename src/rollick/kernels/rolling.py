"""Rollouts of compiled environments: acting, stepping, resetting and recording, on several threads.

Environments don't depend on each other, so a *block* of them takes all its steps before the next block begins. Its
state stays in the cache meanwhile. Threads claim whole blocks, and which thread has which changes no bit.

A compiled environment reads its action from a *stage*, and leaves there what it returns. A stage is a record of
`experience.layout`, whose header holds the float64 numbers that are named below, and which ends with the `info`.

`rolling_single` and `rolling_games` have the kernels that step a block. None of these is in `preparing`, so only those
who compile environments wait for them.
"""

import sys
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rollick.kernels import acting
from rollick.kernels.atomics import atomic_add, atomic_load, compare_and_swap, yield_core
from rollick.kernels.attaching import repacker, unpacker
from rollick.kernels.intrinsics import (
    INT32,
    INT64,
    Builder,
    Definition,
    Signature,
    TargetContext,
    TypingContext,
    Values,
    call_by_name,
    intrinsic,
)
from rollick.kernels.jit import called_by_address, inlined, kernel, per_row
from rollick.kernels.pointers import Address, address_of, array_at, load, move
from rollick.kernels.preparing import EXAMPLE_PROGRAM
from rollick.kernels.records import PLAYER, RETURN, SOUND, STATE, WAITING, T
from rollick.spaces.tree import Array

MOST_IN_BLOCK = 64
NONE = -1
"""In place of an environment, a row, a count or a truth value: there is none."""

# The numbers at the start of a stage.
STAGED_REWARD, STAGED_TERMINATED, STAGED_TRUNCATED = range(3)
STAGED_SUCCESS = 3  # at an episode's end: 0, 1 or NONE
STAGED_SOURCE = 4  # at an episode's end: where its return and length come from
STAGED_RETURN = 5
STAGED_LENGTH = 6
STAGED_HAS_OBS = 7  # in a game
STAGED_NUMBERS = 8

# The sources of an episode's return and length. With the last, only a life has ended, which isn't reported.
FROM_ROWS, FROM_STAGE, FROM_NOWHERE = range(3)

# The columns of `Rolling.agents`. An agent of environment e has stream and stage `e * N_MEMBERS + MEMBER` of its group.
GROUP, N_MEMBERS, MEMBER = range(3)
RECORDS_AT, CURSORS_AT, CAPACITY, WIDTH = range(3, 7)  # of the group's table
CHECKS_AT, N_CHECKS, CHECK_SIZE = range(7, 10)  # `Layout.checks`
STAGES_AT, STAGE_WIDTH = range(10, 12)
ACTION_OFFSET, ACTION_BYTES = range(12, 14)
BODY_BYTES = 14  # from the header's end to that of the observation, the action, the mask and the central state
CENTRAL_OFFSET = 15  # of the central state, which comes last among those
INFO_OFFSET = 16  # in a stage
AGENT_COLUMNS = 17

# The slots of `Rolling.functions`.
STEP_ENTRY, RESET_ENTRY = range(2)  # the compiled environment's, which take its context
CHECK_STEP = 2  # Python's function that takes the place of STEP_ENTRY in a checked step, and takes the environment
ACT_FOR_ROWS, STEP_BLOCK = range(3, 5)
N_FUNCTIONS = 5

# The columns of `Rolling.ends`.
END_TICK, END_ENV, END_AGENT, END_LENGTH, END_SUCCESS, END_PLAYER, END_MOVES = range(7)
END_INDEX = 7  # of the episode's last row in its stream. It is NONE for an agent that never acted.
END_SOURCE = 8
END_COLUMNS = 9

# The columns of `Rolling.tallies`.
STEPS, TICKS = range(2)
TIMED_STEPS, TIMED_NANOSECONDS, ACTING_NANOSECONDS = range(2, 5)  # of a sample of the ticks
FAULT, FAULT_ENV, FAULT_AGENT = range(5, 8)
TALLY_COLUMNS = 8

# What may end a block early.
NO_FAULT = 0
BAD_ACTION = 1  # a program failed, or its outputs aren't finite
STEP_RAISED, RESET_RAISED = 2, 3
STEP_UNSOUND, RESET_UNSOUND = 4, 5  # a reward, an observation or a mask failed a check

# The rows of `Rolling.counters`. Each counter is the first word of its row, so that it has cache lines of its own.
CLAIMED, FINISHED = range(2)  # blocks, but for the leader's first, over all calls
N_ENDS = 2
COUNTERS_SHAPE = (3, 16)

# What a thread does in `roll`.
LEADS, HELPS, WAITS = range(3)

# The rows of `Rolling.turns`.
_TURN_ROW, _TURN_PROGRAM, _TURN_BATCH = range(3)
TURN_ROWS = 3

_TICKS_PER_TIMED = 8
_PATIENCE_NANOSECONDS = 2_000_000

_I64_1D = np.zeros(1, np.int64)
_I64_2D = np.zeros((1, 1), np.int64)


class Seating(NamedTuple):
    """A `PlayerMap` as arrays.

    Attributes:
        usual: int64 `[agents]`: each agent's player in a game without past opponents.
        opposed: int64 `[n, 2 + most past players]`: a player, how many past players it has, and those.
        shares: float64 `[n]`: the share of games in which each is opposed by one of those.
        key: The map's.
    """

    usual: Array = _I64_1D
    opposed: Array = _I64_2D
    shares: Array = np.zeros(1)
    key: int = 0


class Rolling(NamedTuple):
    """What one thread's kernels work on. The defaults show only the types.

    Attributes:
        agents: int64 `[agents, AGENT_COLUMNS]`: where each agent's rows and stages are.
        functions: int64 `[N_FUNCTIONS]`: addresses.
        contexts: int64 `[envs]`: what each compiled environment is called with.
        first: The sampler's index of the first environment.
        quota: float64 `[envs]`: the episode ends that each still owes.
        resets: bool `[envs]`: whether the kernel resets it. If not, the caller does, after a single tick.
        stop: int64 `[1]`: when it is set, all blocks end.
        counters: int64 `COUNTERS_SHAPE`.
        tallies: int64 `[most blocks + 1, TALLY_COLUMNS]`: what came of each block. The last row adds them up.
        ends: int64 `[room, END_COLUMNS]`: the episodes that ended, in any order of environments.
        returns: float64 `[room]`: their returns.
        finals: uint8 `[room, widest record]`: the records that follow their last rows.
        infos: int64 `[most ticks, envs, agents, 1 + words]`: the row that a step's `info` belongs to, or NONE, and
            the words that the stage held of it. Without `info_keys` it is empty.
        notices: int64 `[envs, words]`: what a game and its kernel tell each other. See `rolling_games`.
        games: int64 `[envs, words]`: what the kernel of games keeps of each.
        seating: Which player acts for which agent of a game.
        programs: int64 `[groups, players]`: the address of each packed `ActingProgram`. It is empty if the caller acts.
        pulse: int64 `[2]`: the environment that is being called, and a count of calls.
        active: int64 `[MOST_IN_BLOCK]`: the block's environments that still owe episodes.
        turns: int64 `[TURN_ROWS, MOST_IN_BLOCK * agents]`: room for the rows that wait.

    The last four are the thread's own.
    """

    agents: Array = _I64_2D
    functions: Array = _I64_1D
    contexts: Array = _I64_1D
    first: int = 0
    quota: Array = np.zeros(1)
    resets: Array = np.zeros(1, bool)
    stop: Array = _I64_1D
    counters: Array = _I64_2D
    tallies: Array = _I64_2D
    ends: Array = _I64_2D
    returns: Array = np.zeros(1)
    finals: Array = np.zeros((1, 1), np.uint8)
    infos: Array = np.zeros((1, 1, 1, 1), np.int64)
    notices: Array = _I64_2D
    games: Array = _I64_2D
    seating: Seating = Seating()
    programs: Array = _I64_2D
    pulse: Array = _I64_1D
    active: Array = _I64_1D
    turns: Array = _I64_2D


rolling_at = unpacker(Rolling())
_program_at = repacker(EXAMPLE_PROGRAM)


@intrinsic
def _call(typing: TypingContext, address: types.Type, arguments: types.BaseTuple) -> Definition:
    """Call the C function at an address with a tuple of int64, and return its int64."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        address, packed = args
        values = cgutils.unpack_tuple(builder, packed)
        function_type = ir.FunctionType(INT64, [INT64] * len(values))
        return builder.call(builder.inttoptr(address, function_type.as_pointer()), values)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@intrinsic
def _nanoseconds(typing: TypingContext) -> Definition:
    """What `time.perf_counter_ns` gives. It needs no global interpreter lock."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        if sys.version_info < (3, 13):
            return call_by_name(builder, "_PyTime_GetPerfCounter", INT64, [])
        result = cgutils.alloca_once(builder, INT64)
        call_by_name(builder, "PyTime_PerfCounterRaw", INT32, [result])
        return builder.load(result)

    return types.int64(), generate


# For the kernels that step a block.


@inlined
def records_of(rolling: Rolling, agent: int) -> Array:
    """The records of an agent's table."""
    place = rolling.agents[agent]
    shape = (len(rolling.contexts) * place[N_MEMBERS], place[CAPACITY], place[WIDTH])
    return array_at(place[RECORDS_AT], np.uint8, shape)  # type: ignore[no-any-return]


@inlined
def checks_of(rolling: Rolling, agent: int) -> Array:
    """The checks of an agent's observations."""
    place = rolling.agents[agent]
    return array_at(place[CHECKS_AT], np.int64, (place[N_CHECKS], place[CHECK_SIZE]))  # type: ignore[no-any-return]


@per_row
def stream_of(agents: Array, env: int, agent: int) -> int:
    """The number of an agent's stream in its table, which is also that of its stage."""
    stream: int = env * agents[agent, N_MEMBERS] + agents[agent, MEMBER]
    return stream


@per_row
def cursor_at(agents: Array, env: int, agent: int) -> Address:
    """The address of the int64 cursor of an agent's stream."""
    address: Address = agents[agent, CURSORS_AT] + 8 * stream_of(agents, env, agent)
    return address


@per_row
def cursor_row(agents: Array, env: int, agent: int) -> int:
    """The number of the row that comes next in an agent's stream."""
    row: int = stream_of(agents, env, agent) * agents[agent, CAPACITY] + load(cursor_at(agents, env, agent), np.int64)
    return row


@per_row
def record_at(agents: Array, agent: int, row: int) -> Address:
    """The address of a record in an agent's table."""
    address: Address = agents[agent, RECORDS_AT] + row * agents[agent, WIDTH]
    return address


@per_row
def stage_at(agents: Array, env: int, agent: int) -> Address:
    """The address of an agent's stage."""
    address: Address = agents[agent, STAGES_AT] + stream_of(agents, env, agent) * agents[agent, STAGE_WIDTH]
    return address


@per_row
def staged(stage: Address, number: int) -> float:
    """One of the numbers at the start of a stage."""
    value: float = load(stage + 8 * number, np.float64)
    return value


@per_row
def enter(rolling: Rolling, entry: int, env: int) -> int:
    """Call STEP_ENTRY, CHECK_STEP or RESET_ENTRY for an environment. The result is negative if that raised."""
    rolling.pulse[0] = rolling.first + env
    rolling.pulse[1] += 1
    argument = env if entry == CHECK_STEP else rolling.contexts[env]
    result: int = _call(rolling.functions[entry], (argument,))
    return result


@per_row
def log_info(rolling: Rolling, tick: int, env: int, agent: int, row: int) -> None:
    """Keep the `info` that is on an agent's stage, for the caller to write into `row`."""
    if len(rolling.infos):
        logged = rolling.infos[tick, env, agent]
        logged[0] = row
        info_at = stage_at(rolling.agents, env, agent) + rolling.agents[agent, INFO_OFFSET]
        move(address_of(logged) + 8, info_at, 8 * (len(logged) - 1))


@per_row
def note_end(rolling: Rolling, tick: int, env: int, agent: int) -> int:
    """Add to `ends` the episode whose last observation is at an agent's cursor, and return its index there.

    The caller fills in END_PLAYER and END_MOVES.
    """
    agents = rolling.agents
    at = record_at(agents, agent, cursor_row(agents, env, agent))
    stage = stage_at(agents, env, agent)
    slot: int = atomic_add(_counter(rolling.counters, N_ENDS), 1)
    end = rolling.ends[slot]
    end[END_TICK] = tick
    end[END_ENV] = env
    end[END_AGENT] = agent
    end[END_SUCCESS] = np.int64(staged(stage, STAGED_SUCCESS))
    end[END_SOURCE] = np.int64(staged(stage, STAGED_SOURCE))
    end[END_LENGTH] = load(at + T, np.int64)
    end[END_INDEX] = load(cursor_at(agents, env, agent), np.int64) - 1 if end[END_LENGTH] else NONE
    rolling.returns[slot] = load(at + RETURN, np.float64)
    if end[END_SOURCE] == FROM_STAGE:
        end[END_LENGTH] = np.int64(staged(stage, STAGED_LENGTH))
        rolling.returns[slot] = staged(stage, STAGED_RETURN)
    move(address_of(rolling.finals[slot]), at, agents[agent, WIDTH])
    return slot


@per_row
def fail(rolling: Rolling, block: int, fault: int, env: int, agent: int) -> int:
    """Note a fault in a block's tally, and return it."""
    rolling.tallies[block, FAULT] = fault
    rolling.tallies[block, FAULT_ENV] = env
    rolling.tallies[block, FAULT_AGENT] = agent
    return fault


# Acting, and sharing out the blocks.


@per_row
def _counter(counters: Array, counter: int) -> Address:
    return address_of(counters[counter])  # type: ignore[no-any-return]


@called_by_address
def act_for_rows(program: Address, rows_at: Address, n_rows: int) -> int:
    """`acting.act`, for the `ActingProgram` that is packed at an address."""
    return acting.act(_program_at(program), array_at(rows_at, np.int64, (n_rows,)))


@per_row
def _act(rolling: Rolling, n_active: int) -> bool:
    """Have each player act for its waiting rows of the active environments. Returns False if one fails."""
    agents = rolling.agents
    rows = rolling.turns[_TURN_ROW]
    programs = rolling.turns[_TURN_PROGRAM]
    batch = rolling.turns[_TURN_BATCH]
    n_turns = 0
    for agent in range(len(agents)):
        for env in rolling.active[:n_active]:
            row = cursor_row(agents, env, agent)
            at = record_at(agents, agent, row)
            if load(at + STATE, np.uint8) == WAITING:
                rows[n_turns] = row
                programs[n_turns] = rolling.programs[agents[agent, GROUP], load(at + PLAYER, np.uint8)]
                n_turns += 1

    while n_turns:  # each pass serves the program of the first turn, and keeps the other turns
        program = programs[0]
        n_rows = 0
        n_kept = 0
        for turn in range(n_turns):
            if programs[turn] == program:
                batch[n_rows] = rows[turn]
                n_rows += 1
            else:
                rows[n_kept] = rows[turn]
                programs[n_kept] = programs[turn]
                n_kept += 1
        if not program or _call(rolling.functions[ACT_FOR_ROWS], (program, address_of(batch), n_rows)) != SOUND:
            return False
        n_turns = n_kept
    return True


@kernel
def _play_block(packed_at: Address, block: int, size: int, ticks: int, checked_env: int, checked_tick: int) -> None:
    """Take up to `ticks` steps in each environment of a block, and fill in its tally."""
    rolling = rolling_at(packed_at)
    tally = rolling.tallies[block]
    tally[:] = 0
    for tick in range(ticks):
        n_active = 0
        for env in range(block * size, min((block + 1) * size, len(rolling.contexts))):
            if rolling.quota[env] > 0:
                rolling.active[n_active] = env
                n_active += 1
        if not n_active or atomic_load(address_of(rolling.stop)):
            return

        checked = checked_env if tick == checked_tick else NONE
        is_timed = (ticks - 1 - tick) % _TICKS_PER_TIMED == 0 and checked == NONE
        started = _nanoseconds() if is_timed else 0
        if len(rolling.programs) and not _act(rolling, n_active):
            fail(rolling, block, BAD_ACTION, rolling.active[0], NONE)
            return
        acted = _nanoseconds() if is_timed else 0
        if _call(rolling.functions[STEP_BLOCK], (packed_at, block, n_active, tick, checked)) != NO_FAULT:
            return
        if is_timed:
            tally[TIMED_STEPS] += n_active
            tally[TIMED_NANOSECONDS] += _nanoseconds() - started
            tally[ACTING_NANOSECONDS] += acted - started
        tally[STEPS] += n_active
        tally[TICKS] += 1


@kernel
def roll(
    packed_at: Address, role: int, ticks: int, size: int, last_claim: int, checked_env: int, checked_tick: int
) -> bool:
    """Do one thread's part in taking up to `ticks` steps in every environment.

    Args:
        packed_at: The address of the thread's packed `Rolling`.
        role: The thread that LEADS begins with the block of `checked_env`, since a check runs Python. At last it waits
            a moment for those that HELP. It may come back to do only that, as one that WAITS.
        size: The environments in a block.
        last_claim: What CLAIMED and FINISHED come to in this call. So a thread that starts late claims nothing.
        checked_env: The environment whose step number `checked_tick` is checked.
        checked_tick: It may be NONE.

    Returns:
        Whether all blocks are finished, and the tallies are added up.
    """
    rolling = rolling_at(packed_at)
    n_blocks = (len(rolling.contexts) + size - 1) // size
    leading_block = checked_env // size
    if role == LEADS:
        _play_block(packed_at, leading_block, size, ticks, checked_env, checked_tick)

    claimed_at = _counter(rolling.counters, CLAIMED)
    finished_at = _counter(rolling.counters, FINISHED)
    while True:
        claim = atomic_load(claimed_at)
        if claim >= last_claim:
            break
        if compare_and_swap(claimed_at, claim, claim + 1):
            block = (leading_block + last_claim - claim) % n_blocks
            _play_block(packed_at, block, size, ticks, NONE, NONE)
            atomic_add(finished_at, 1)
    if role == HELPS:
        return False

    if atomic_load(finished_at) < last_claim:
        deadline = _nanoseconds() + _PATIENCE_NANOSECONDS
        while atomic_load(finished_at) < last_claim:
            if _nanoseconds() > deadline:
                return False
            yield_core()

    total = rolling.tallies[len(rolling.tallies) - 1]
    total[:] = 0
    for block in range(n_blocks):
        tally = rolling.tallies[block]
        for column in (STEPS, TIMED_STEPS, TIMED_NANOSECONDS, ACTING_NANOSECONDS, FAULT):
            total[column] += tally[column]
        total[TICKS] = max(total[TICKS], tally[TICKS])
    return True
