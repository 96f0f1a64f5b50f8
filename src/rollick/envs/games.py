"""The drivers of PettingZoo games. Each agent of each environment writes a stream.

A stream's cursor row is EMPTY while its agent is out of the game, WAITING on its turn, and OPEN from its action until
its next turn or its end.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from rollick.envs.driver import IDLE, Act, Driver, Options, failure
from rollick.envs.journal import EnvSnapshot
from rollick.envs.recorder import flags, scalar
from rollick.envs.single import unpack_reset
from rollick.errors import BadValueError, ConfigError
from rollick.experience.rollout import Ending
from rollick.kernels.noise import mix
from rollick.kernels.records import EMPTY, HEADER_BYTES, OPEN, WAITING
from rollick.seeding import env_seed
from rollick.spaces.groups import AgentGroups
from rollick.spaces.spec import MASK_KEY, Spec, has_mask


class Game:
    """One environment, and the game that is running in it."""

    def __init__(self, env: Any, index: int, seed: int) -> None:
        self.env, self.index, self.key = env, index, seed
        self.number = 0
        self.seats: Sequence[int] = ()
        self.streams: list[tuple[int, int]] = []  # each agent's group, and its stream there
        self.waiting: list[int] = []
        self.ended: set[int] = set()
        self.agent: Hashable = None  # whose data is being handled, for error messages
        self.masks = getattr(env, "action_masks", None)

    @property
    def seed(self) -> int:
        """Games have no common way to save their random state, so each is seeded."""
        return mix(self.key, self.number) & 0x7FFFFFFF

    def mask_of(self, name: Hashable) -> Any:
        assert self.masks is not None
        masks = self.masks()
        return masks[name] if isinstance(masks, Mapping) and name in masks else masks


class GameDriver(Driver):
    def __init__(self, envs: Sequence[Any], first: int, options: Options, pulse: memoryview) -> None:
        if not all(getattr(env, "possible_agents", None) for env in envs):
            raise ConfigError("The game has no possible_agents. List there every agent that may take part.")
        super().__init__(envs, first, options, pulse, len(envs[0].possible_agents))
        self.games = [Game(env, i, env_seed(options.seed, first + i)) for i, env in enumerate(envs)]
        for game in self.games:
            self.calling(game.index)
            try:
                agent_groups = self._find_cast(game, self._reset(game, game.seed))
            except Exception as error:
                raise failure(first + game.index, "in its first reset", error) from None
            if game.index == 0:
                self.agent_groups = agent_groups
            self.agent_groups.require(agent_groups, f"Environment {first + game.index}")
            game.streams = [agent_groups.stream(game.index, agent) for agent in range(len(agent_groups.agents))]
        self._places = {name: agent for agent, name in enumerate(self.agent_groups.agents)}

    @abstractmethod
    def _reset(self, game: Game, seed: int) -> tuple[Mapping[Hashable, Any], Mapping[Hashable, Any]]:
        """Reset the environment. Returns such observations as it gives, and the infos."""

    @abstractmethod
    def _open(self, game: Game, seed: int) -> None:
        """Reset the environment, and `_see` what it shows."""

    @abstractmethod
    def _move(self, game: Game, actions: dict[Hashable, Any]) -> bool:
        """Step the environment, and `_see` what follows. False if the game is over."""

    def _find_cast(self, game: Game, opening: tuple[Mapping[Hashable, Any], Mapping[Hashable, Any]]) -> AgentGroups:
        (observations, infos), specs = opening, {}
        in_infos = {name for name, info in infos.items() if isinstance(info, Mapping) and MASK_KEY in info}
        for name in game.env.possible_agents:
            try:
                spec = Spec(game.env.observation_space(name), game.env.action_space(name))
            except ConfigError as error:
                raise ConfigError(f"For agent {name!r}: {error}") from None
            # An agent whose turn hasn't come may have no mask in its info yet.
            given = game.masks is not None or name in in_infos or (bool(in_infos) and name not in observations)
            masked = has_mask(spec.observation_space) or (given and spec.action.n_options > 0)
            specs[name] = Spec(spec.observation_space, spec.action_space, masked)
        return AgentGroups(len(self.envs), specs)

    def begin(self) -> None:
        for game in self.games:
            self._start(game, game.seed)

    def restart(self, i: int, start: int | Mapping[str, Any] | None) -> None:
        game = self.games[i]
        for group, stream in game.streams:
            self.recorders[group].abandon(stream)
        game.number = self._stored_number(game) + 1
        self._start(game, start if isinstance(start, int) else game.seed)

    def restore(self, snapshots: Sequence[EnvSnapshot]) -> list[str]:
        problems = super().restore(snapshots)
        for game in self.games:
            rows = self.cursor_rows(game.index)
            states = [(recorder.table["_state"][row], recorder.table["terminated"][row]) for recorder, row in rows]
            game.number = self._stored_number(game)
            game.waiting = [agent for agent, (state, _) in enumerate(states) if state == WAITING]
            game.ended = {agent for agent, (state, ended) in enumerate(states) if state == EMPTY and ended}
        return problems

    def _stored_number(self, game: Game) -> int:
        recorder, row = self.cursor_rows(game.index)[0]
        return int(recorder.table["episode"][row])

    def _seat(self, game: Game) -> None:
        game.seats = self.player_map.in_game(len(game.streams), self.first + game.index, game.number)

    def _start(self, game: Game, seed: int) -> None:
        for recorder, row in self.cursor_rows(game.index):
            table = recorder.table
            table["_state"][row], table["episode"][row], table["terminated"][row] = EMPTY, game.number, False
            table["t"][row] = table["_return"][row] = 0
        game.waiting, game.ended, game.agent = [], set(), None
        self._seat(game)
        self.journals[game.index].open(seed)
        self.calling(game.index)
        try:
            self._open(game, seed)
            if not game.waiting:
                raise BadValueError("no agent is left to act")
        except Exception as error:
            raise self._failure(game, f"in the reset before game {game.number}", error) from None

    def _failure(self, game: Game, when: str, error: Exception) -> Exception:
        whose = "" if game.agent is None else f", for agent {game.agent!r}"
        return failure(self.first + game.index, when + whose, error)

    def _see(
        self, game: Game, name: Hashable, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        """Take in what an agent is told: the reward since it was last told, and its turn (an `obs`) or its end."""
        game.agent, agent = name, self._places.get(name)
        terminated, truncated = flags(terminated, truncated)
        over = terminated or truncated
        if agent is None:
            raise BadValueError("it is not among possible_agents")
        reward = scalar(reward, "the reward")
        if not math.isfinite(reward):
            raise BadValueError(f"the reward is {reward}")
        if agent in game.ended:
            if reward:
                raise BadValueError(f"it is paid {reward} after its episode has ended, so no row can hold that")
            if obs is not None and not over:
                raise BadValueError("it is back after its episode has ended. Give a returning agent another name")
            return
        group, stream = game.streams[agent]
        recorder = self.recorders[group]
        table, method = recorder.table, None if game.masks is None or over else functools.partial(game.mask_of, name)
        index = table.cursors.item(stream)
        row = stream * table.capacity + index
        if table["_state"].item(row) == OPEN:
            if reward:
                table["reward"][row] += reward
            if over:
                recorder.end(row, terminated, truncated)
            if obs is not None:
                recorder.observe(row + 1, obs, info, method, live=not over)
            elif terminated:  # nothing bootstraps from this observation, so the last one may stand in
                table.records[stream, index + 1, HEADER_BYTES:] = table.records[stream, index, HEADER_BYTES:]
            elif truncated:
                raise BadValueError("it is truncated without a last observation")
            else:
                return
            if recorder.info_keys:
                recorder.write_info(row, info)
            recorder.close(row)
            table.cursors[stream], row = index + 1, row + 1
            if over:
                recorder.keep_final(row)
        else:  # reward from before an agent's first action is part of its return, but of no row
            gathered = table["_return"].item(row) + float(reward)
            if obs is not None and not over:
                recorder.observe(row, obs, info, method)
                recorder.begin(row)
            table["_return"][row] = gathered
        if over:
            outcome = recorder.outcome(row, info, monitored=False)
            assert outcome is not None
            self.endings.append(Ending(self.tick, self.first + game.index, name, *outcome, game.seats[agent], None))
            table["_state"][row], table["terminated"][row] = EMPTY, True
            game.ended.add(agent)
        elif obs is not None:
            table["_player"][row] = game.seats[agent]
            game.waiting.append(agent)

    def _still_open(self, game: Game) -> list[Hashable]:
        rows = zip(self.agent_groups.agents, self.cursor_rows(game.index), strict=True)
        return [name for name, (recorder, row) in rows if recorder.table["_state"][row] != EMPTY]

    def _require_flags(self, game: Game, present: Collection[Hashable]) -> None:
        for name in self._still_open(game) if len(game.waiting) + len(game.ended) < len(game.streams) else ():
            if name not in present:
                game.agent = name
                raise BadValueError("it left the game, neither terminated nor truncated")

    def play(self, act: Act, steps: int) -> None:
        for game in self.games:
            self._seat(game)
        for _ in range(steps):
            active = [game for game, owed in zip(self.games, self.quota, strict=True) if owed > 0]
            if not active or self.cancelled:
                return
            self.pulse[0] = IDLE
            for game, actions in zip(active, self._decide(act, active), strict=True):
                journal, logged = self.journals[game.index], len(self.endings)
                game.waiting, game.agent = [], None
                self.calling(game.index)
                try:
                    goes_on = self._move(game, actions)
                    if not goes_on:
                        self._require_flags(game, ())
                except Exception as error:
                    raise self._failure(game, f"at step {journal.moves} of game {game.number}", error) from None
                journal.moves += 1
                if not goes_on:
                    if len(self.endings) > logged:
                        self.endings[-1] = self.endings[-1]._replace(moves=journal.moves)
                    self.quota[game.index] -= 1
                    game.number += 1
                    self._start(game, game.seed)
            self.tick += 1
            self.steps += len(active)

    def _decide(self, act: Act, games: list[Game]) -> list[dict[Hashable, Any]]:
        """Serve all the streams that wait on one player in one batch. Returns each game's actions."""
        batches: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        names, chosen = self.agent_groups.agents, list[dict[Hashable, Any]]()
        for place, game in enumerate(games):
            chosen.append({})
            for agent in sorted(game.waiting):
                chosen[place][names[agent]] = None  # so that the actions come in the order of the agents
                group, stream = game.streams[agent]
                batches.setdefault((group, game.seats[agent]), []).append((place, agent, stream))
        for (group, player), members in batches.items():
            table = self.recorders[group].table
            streams = np.array([stream for _, _, stream in members])
            rows = streams * table.capacity + table.cursors[streams]
            act(group, player, rows)
            table["_state"][rows] = OPEN
            actions = self.recorders[group].action_reader()(rows)
            stored = table.records.reshape(-1, table.layout.width)[rows, table.layout.action_bytes]
            for (place, agent, _), action, logged in zip(members, actions, stored, strict=True):
                chosen[place][names[agent]] = action
                self.journals[games[place].index].write(agent, logged)
        return chosen


class TurnDriver(GameDriver):
    """For the AEC interface."""

    def _reset(self, game: Game, seed: int) -> tuple[Mapping[Hashable, Any], Mapping[Hashable, Any]]:
        game.env.reset(seed=seed)
        return {}, game.env.infos

    def _open(self, game: Game, seed: int) -> None:
        game.env.reset(seed=seed)
        self._next_turn(game)

    def _move(self, game: Game, actions: dict[Hashable, Any]) -> bool:
        ((game.agent, action),) = actions.items()
        game.env.step(action)
        return self._next_turn(game)

    def _next_turn(self, game: Game) -> bool:
        """Let the agents whose episodes are over take their last, empty turns."""
        env = game.env
        while env.agents:
            game.agent = name = env.agent_selection
            if self._places.get(name) in game.ended:
                raise BadValueError("it is selected again after its last turn. Call _was_dead_step in step()")
            self._see(game, name, *env.last())
            if game.waiting:
                return True
            if self._places[name] not in game.ended:
                raise BadValueError("it is its turn, but its observation is None")
            self.calling(game.index)
            env.step(None)
        if len(game.ended) < len(game.streams):  # some games remove their agents without those turns
            for name in self._still_open(game):
                game.agent = name
                ends = flags(env.terminations.get(name, False), env.truncations.get(name, False))
                if any(ends):
                    obs, info = env.observe(name), env.infos.get(name, {})
                    self._see(game, name, obs, env._cumulative_rewards[name], *ends, info)
        return False


class ParallelDriver(GameDriver):
    def _reset(self, game: Game, seed: int) -> tuple[Mapping[Hashable, Any], Mapping[Hashable, Any]]:
        return unpack_reset(game.env.reset(seed=seed))

    def _open(self, game: Game, seed: int) -> None:
        observations, infos = self._reset(game, seed)
        self._tell(game, observations, {}, {}, {}, infos)

    def _move(self, game: Game, actions: dict[Hashable, Any]) -> bool:
        return self._tell(game, *game.env.step(actions))

    def _tell(self, game: Game, obs: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> bool:
        present = set(game.env.agents)
        for name in dict.fromkeys([*game.env.agents, *rewards, *terminations, *truncations]):
            game.agent = name
            ends = flags(terminations.get(name, False), truncations.get(name, False))
            shown = obs.get(name) if name in present or any(ends) else None
            self._see(game, name, shown, rewards.get(name, 0.0), *ends, infos.get(name, {}))
        self._require_flags(game, present)
        return any(self._places[name] not in game.ended for name in present)
