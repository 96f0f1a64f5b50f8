"""Collecting for a search among weights: each candidate plays whole episodes, on as many environments as there are."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from rollick.experience.rollout import Rollout
from rollick.experience.table import Table
from rollick.kernels.records import OPEN
from rollick.networks.batches import ROWS, Rows
from rollick.networks.search_policy import SearchPolicy
from rollick.sampling.bounds import Reset
from rollick.sampling.worker import Job
from rollick.spaces.tree import Array


class _Trial(NamedTuple):
    """Where one stream's episode for a candidate lies: it starts at the place `first`, and is over before `end`."""

    candidate: int
    stream: int
    first: int
    end: int


class CandidateTrials:
    """A hook that has each candidate play its episodes, and that can tell afterwards which rows were whose.

    The episodes are dealt out in waves, one to each environment. Every episode of a wave ends before the next wave.

    Args:
        policy: The policy whose weights are varied.
        draw: Is called as a rollout begins. It returns each candidate's offsets, `[candidates, weights]`, and how many
            episodes each is to play.
    """

    def __init__(self, policy: SearchPolicy, draw: Callable[[], tuple[Array, int]]) -> None:
        self._policy = policy
        self._draw = draw
        self._answers: Iterator[Job | Reset] | None = None
        self._rollout: Rollout | None = None
        self._trials: list[_Trial] = []

    def __repr__(self) -> str:
        return "whole episodes for each of its candidates"

    def __call__(self, rollout: Rollout) -> Any:
        """The next bound for this rollout, or None once all candidates have played."""
        if self._answers is None or rollout is not self._rollout:
            self._rollout = rollout
            self._answers = self._waves(rollout)
        answer = next(self._answers, None)
        if answer is None:
            self.end()
        return answer

    def end(self) -> None:
        """Let go of the rollout, and have the policy act with its own weights again."""
        self._answers = None
        self._rollout = None
        self._policy.drop_offsets()

    def episodes(self, table: Table) -> Iterator[tuple[int, Array]]:
        """For each episode of each agent in the last rollout's table: the candidate that played it, and its rows."""
        for candidate, stream, first, end in self._trials:
            rows = stream * table.capacity + np.arange(first, end)
            # Only the first episode to end counts: a batched environment's members can't wait for each other.
            last_rows = rows[table["terminated"][rows] | table["truncated"][rows]]
            if len(last_rows):  # in a game, an agent may get no turn
                yield candidate, rows[table["episode"][rows] == table["episode"][last_rows[0]]]

    def _waves(self, rollout: Rollout) -> Iterator[Job | Reset]:
        policy = self._policy
        offsets, n_episodes = self._draw()
        candidates = np.repeat(np.arange(len(offsets)), n_episodes)
        n_envs = rollout.agent_groups.n_envs
        own = next(player for player in rollout.players if self._is_own(player.actor))
        env_of_stream = own.streams // len(rollout.agent_groups.members[own.group])
        self._trials = []

        for first in range(0, len(candidates), n_envs):
            wave = candidates[first : first + n_envs]
            if any(map(_has_begun_episode, rollout.tables)):
                yield Reset()
            table = rollout.tables[own.group]
            plays = env_of_stream < len(wave)
            streams = own.streams[plays]
            of_stream = wave[env_of_stream[plays]]
            wave_offsets = np.zeros((len(own.streams), offsets.shape[1]), np.float32)
            wave_offsets[plays] = offsets[of_stream]
            waiting = Rows(table, {ROWS: table.waiting_rows()[own.streams]}, policy.device)
            policy.try_offsets(waiting, torch.from_numpy(wave_offsets))

            starts = table.cursors[streams]
            yield Job(quota=[int(env < len(wave)) for env in range(n_envs)])
            ends = rollout.tables[own.group].cursors[streams]
            self._trials += map(_Trial, of_stream.tolist(), streams.tolist(), starts.tolist(), ends.tolist())

    def _is_own(self, actor: object) -> bool:
        return getattr(actor, "action_head", None) is self._policy.action_head


def _has_begun_episode(table: Table) -> bool:
    """Whether any stream has acted in the episode that it is in."""
    waiting = table.waiting_rows()
    return bool(table["t"][waiting].any() or (table["_state"][waiting] == OPEN).any())
