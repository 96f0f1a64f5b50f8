"""Calling the kernels of `kernels.rolling`: their arguments, their threads, and how much one call does."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import NamedTuple

import numpy as np

from rollick.envs.compiled.stages import Stages
from rollick.envs.driver import LinkedActors
from rollick.envs.player_map import PlayerMap
from rollick.envs.translator.fleet import Fleet
from rollick.experience.table import Table
from rollick.kernels import rolling
from rollick.kernels.attaching import blank_room, pack
from rollick.kernels.jit import entry_point, specialised
from rollick.kernels.records import HEADER_BYTES
from rollick.kernels.rolling import MOST_IN_BLOCK, Rolling, Seating
from rollick.spaces.groups import AgentGroups
from rollick.spaces.spec import CENTRAL_STATE
from rollick.spaces.tree import Array

_LONGEST_CALL_NANOSECONDS = 100e6  # Python sees no signal meanwhile
_WORTH_SHARING_NANOSECONDS = 200e3  # waking a thread takes a good part of that
_MOST_ROOM_BYTES = 1 << 26  # for the final observations and the infos of one call


class Tally(NamedTuple):
    """A row of `Rolling.tallies`."""

    steps: int
    ticks: int
    timed_steps: int
    timed_nanoseconds: int
    acting_nanoseconds: int
    fault: int
    fault_env: int
    fault_agent: int


class _Lane(NamedTuple):
    """One thread's packed `Rolling`, and all that this points to."""

    address: int
    kept_alive: object


class Roller:
    """Takes steps in the environments of a fleet, on up to `n_threads` threads.

    Args:
        shape: The arrays that the driver owns: `first`, `resets`, `pulse`, and for games `notices` and `games`.
        step_block: The kernel that steps a block of them.
        check_address: That of the function that takes the place of a checked step.

    Attributes:
        n_threads: The most threads that it uses.
        quota: The kernels' copy of the driver's.
        arrays: The calling thread's `Rolling`, whose `ends`, `returns`, `finals` and `infos` hold the last call's.
    """

    def __init__(
        self,
        fleet: Fleet,
        agent_groups: AgentGroups,
        stages: Sequence[Stages],
        shape: Rolling,
        step_block: Callable[..., int],
        check_address: int,
        n_threads: int,
    ) -> None:
        self._fleet = fleet
        self._agent_groups = agent_groups
        self._stages = stages
        self._n_envs = agent_groups.n_envs
        self.n_threads = min(n_threads, self._n_envs)
        self._roll = specialised(rolling.roll, 0, 0, 0, 0, 0, 0, 0)

        functions = np.zeros(rolling.N_FUNCTIONS, np.int64)
        functions[rolling.CHECK_STEP] = check_address
        functions[rolling.ACT_FOR_ROWS] = entry_point(rolling.act_for_rows, 0, 0, 0)
        functions[rolling.STEP_BLOCK] = entry_point(step_block, 0, 0, 0, 0, 0)
        self.quota = np.zeros(self._n_envs)
        self.arrays = shape._replace(
            functions=functions,
            quota=self.quota,
            counters=np.zeros(rolling.COUNTERS_SHAPE, np.int64),
            tallies=np.zeros((self._n_envs + 1, rolling.TALLY_COLUMNS), np.int64),
        )
        pack(self.arrays, blank_room())  # so that all compiling is over before any step is timed
        self._total = self.arrays.tallies[-1]
        self._n_ends = self.arrays.counters[rolling.N_ENDS].data
        self._last_claim = 0
        self._block_sizes = {n: _block_size(self._n_envs, n) for n in (1, self.n_threads)}
        self._step_nanoseconds = _WORTH_SHARING_NANOSECONDS / self._n_envs / MOST_IN_BLOCK  # until it is measured

        self._lanes: list[_Lane] = []
        self._most_ticks = 0
        self._n_blocks = 0  # of the last call
        self._pool: futures.ThreadPoolExecutor | None = None
        self._pool_pid = 0

    def most_ticks(self) -> int:
        """How many steps each environment may take in one call."""
        by_time = int(_LONGEST_CALL_NANOSECONDS / (self._step_nanoseconds * self._n_envs)) + 1
        return by_time if by_time < self._most_ticks else self._most_ticks

    def point_at(self, tables: Sequence[Table], actors: Sequence[LinkedActors] | None, player_map: PlayerMap) -> None:
        """Have the kernels write these tables, and act with each thread's `actors`. With None, the caller acts."""
        fleet = self._fleet
        self.arrays.functions[rolling.STEP_ENTRY] = fleet.addresses["step"]
        self.arrays.functions[rolling.RESET_ENTRY] = fleet.addresses["reset"]
        self.arrays = self._with_room(tables)._replace(
            agents=self._agents(tables),
            contexts=fleet.contexts,
            stop=fleet.stop,
            seating=_seating(player_map, len(self._agent_groups.agents)),
        )
        written = [(table.records, table.cursors, table.layout) for table in tables]
        self._lanes = [self._lane(index, actors[index] if actors else None, written) for index in range(self.n_threads)]

    def roll(self, ticks: int, checked_env: int, checked_tick: int) -> Tally:
        """Take up to `ticks` steps in each environment that owes episodes. Returns the sum of the blocks' tallies."""
        self._n_ends[0] = 0
        is_shared = self.n_threads > 1 and self._step_nanoseconds * self._n_envs * ticks > _WORTH_SHARING_NANOSECONDS
        size = self._block_sizes[self.n_threads if is_shared else 1]
        self._n_blocks = -(-self._n_envs // size)
        self._last_claim += self._n_blocks - 1
        if is_shared:
            self._roll_on_threads((ticks, size, self._last_claim, checked_env, checked_tick))
        else:
            self._roll(self._lanes[0].address, rolling.LEADS, ticks, size, self._last_claim, checked_env, checked_tick)
        total = Tally._make(self._total.tolist())
        if total.timed_steps:
            self._step_nanoseconds = max(total.timed_nanoseconds / total.timed_steps, 1.0)
        return total

    def faults(self) -> list[Tally]:
        """The tallies of the last call's blocks that met a fault, the earliest fault first."""
        tallies = map(Tally._make, self.arrays.tallies[: self._n_blocks].tolist())
        return sorted((tally for tally in tallies if tally.fault), key=lambda tally: (tally.ticks, tally.fault_env))

    def take_ends(self) -> tuple[Array, Array, Array] | None:
        """The last call's `ends`, `returns` and `finals`, by tick and environment. None if no episode ended."""
        n_ends = self._n_ends[0]
        if not n_ends:
            return None
        arrays = self.arrays
        ends = arrays.ends[:n_ends]
        if self._n_blocks == 1:
            return ends, arrays.returns[:n_ends], arrays.finals[:n_ends]
        order = np.argsort(ends[:, rolling.END_TICK] * self._n_envs + ends[:, rolling.END_ENV], kind="stable")
        return ends[order], arrays.returns[order], arrays.finals[order]

    def close(self) -> None:
        """Let the threads end."""
        if self._pool is not None and self._pool_pid == os.getpid():
            self._pool.shutdown(wait=False)
        self._pool = None

    def _roll_on_threads(self, arguments: tuple[int, ...]) -> None:
        if self._pool is None or self._pool_pid != os.getpid():  # a forked process has none of the pool's threads
            self._pool = futures.ThreadPoolExecutor(self.n_threads - 1, thread_name_prefix="rollick-envs")
            self._pool_pid = os.getpid()
        leader, *helpers = self._lanes
        helping = []
        try:
            for lane in helpers:
                helping.append(self._pool.submit(self._help, lane, arguments))
            if not self._roll(leader.address, rolling.LEADS, *arguments):
                futures.wait(helping)
                self._roll(leader.address, rolling.WAITS, *arguments)
        except BaseException:  # from a signal
            self._fleet.stop[0] = 1
            futures.wait(helping)
            self._fleet.stop[0] = 0
            raise

    def _help(self, lane: _Lane, arguments: tuple[int, ...]) -> None:
        self._roll(lane.address, rolling.HELPS, *arguments)

    def _with_room(self, tables: Sequence[Table]) -> Rolling:
        """The arrays, with room for the episodes and the infos of a call that fills the tables, within a limit."""
        n_agents = len(self._agent_groups.agents)
        n_streams = self._n_envs * n_agents
        width = max(table.layout.width for table in tables)
        stages = self._stages[0]
        info_words = (stages.memory.shape[1] - stages.info_offset) // 8
        bytes_per_tick = n_streams * (width + 8 * (rolling.END_COLUMNS + info_words))
        ticks = max(1, min(max(table.capacity for table in tables), _MOST_ROOM_BYTES // bytes_per_tick))
        if ticks <= self._most_ticks and width == self.arrays.finals.shape[1]:
            return self.arrays
        self._most_ticks = ticks
        room = 2 * ticks * n_streams if self._agent_groups.is_game else ticks * n_streams  # an agent may end in a reset
        return self.arrays._replace(
            ends=np.empty((room, rolling.END_COLUMNS), np.int64),
            returns=np.empty(room),
            finals=np.empty((room, width), np.uint8),
            infos=np.empty((ticks if info_words else 0, self._n_envs, n_agents, 1 + info_words), np.int64),
        )

    def _agents(self, tables: Sequence[Table]) -> Array:
        """`Rolling.agents`."""
        agents = np.zeros((len(self._agent_groups.agents), rolling.AGENT_COLUMNS), np.int64)
        for row, (group, member) in zip(agents, self._agent_groups.places, strict=True):
            table = tables[group]
            stages = self._stages[group]
            layout = table.layout
            assert table.records.flags.c_contiguous
            assert table.cursors.flags.c_contiguous
            row[rolling.GROUP] = group
            row[rolling.N_MEMBERS] = len(self._agent_groups.members[group])
            row[rolling.MEMBER] = member
            row[rolling.RECORDS_AT] = table.records.ctypes.data
            row[rolling.CURSORS_AT] = table.cursors.ctypes.data
            row[rolling.CAPACITY] = table.capacity
            row[rolling.WIDTH] = layout.width
            row[rolling.CHECKS_AT] = layout.checks.ctypes.data
            row[rolling.N_CHECKS], row[rolling.CHECK_SIZE] = layout.checks.shape
            row[rolling.STAGES_AT] = stages.memory.ctypes.data
            row[rolling.STAGE_WIDTH] = stages.memory.shape[1]
            row[rolling.ACTION_OFFSET] = layout.action_bytes.start
            row[rolling.ACTION_BYTES] = layout.action_bytes.stop - layout.action_bytes.start
            row[rolling.BODY_BYTES] = stages.body_end - HEADER_BYTES
            row[rolling.CENTRAL_OFFSET] = stages.layout.offsets.get(CENTRAL_STATE, [stages.body_end])[0]
            row[rolling.INFO_OFFSET] = stages.info_offset
        return agents

    def _lane(self, index: int, actors: LinkedActors | None, written: object) -> _Lane:
        own = self.arrays._replace(
            programs=actors.addresses if actors else np.zeros((0, 0), np.int64),
            pulse=np.zeros(2 * MOST_IN_BLOCK, np.int64) if index else self.arrays.pulse,  # in cache lines of its own
            active=np.zeros(MOST_IN_BLOCK, np.int64),
            turns=np.zeros((rolling.TURN_ROWS, MOST_IN_BLOCK * len(self._agent_groups.agents)), np.int64),
        )
        room = blank_room()
        pack(own, room)
        return _Lane(room.ctypes.data, (room, own, actors, written, self._stages, self._fleet))


def _block_size(n_envs: int, n_threads: int) -> int:
    """The size of the largest blocks that so many threads can share evenly."""
    blocks_per_thread = math.ceil(n_envs / (n_threads * MOST_IN_BLOCK))
    return math.ceil(n_envs / (n_threads * blocks_per_thread))


def _seating(player_map: PlayerMap, n_agents: int) -> Seating:
    past_opponents = player_map.past_opponents
    opposed = np.zeros(
        (len(past_opponents), 2 + max((len(entry.past) for entry in past_opponents), default=0)), np.int64
    )
    for row, (player, past, _) in zip(opposed, past_opponents, strict=True):
        row[: 2 + len(past)] = player, len(past), *past
    shares = np.array([entry.share for entry in past_opponents], np.float64)
    return Seating(np.array(player_map.usual(n_agents), np.int64), opposed, shares, player_map.key)
