"""What the drivers of PettingZoo games share. Each agent of each environment writes a stream.

A stream's cursor row is EMPTY while its agent is out of the game, WAITING on its turn, and OPEN from its action until
its next turn or its end. An EMPTY row is marked as terminated if its agent's episode in the running game is over.
"""

import functools
import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollick.envs.central_state import CentralState
from rollick.envs.driver import IDLE, PULSE_ENV, Act, Driver, DriverOptions, cause_of, env_error, with_info
from rollick.envs.journal import EnvSnapshot, EpisodeStart
from rollick.envs.recorder import flags, scalar
from rollick.errors import BadValueError, ConfigError
from rollick.experience.rollout import Ending
from rollick.experience.table import Table
from rollick.kernels.noise import mix
from rollick.kernels.records import EMPTY, HEADER_BYTES, OPEN, WAITING
from rollick.seeding import env_seed
from rollick.spaces.groups import AgentGroups
from rollick.spaces.spec import CENTRAL_STATE, MASK_KEY, Spec, has_mask
from rollick.spaces.tree import Array

ByAgent = Mapping[Hashable, Any]
"""Observations, actions, rewards, flags or infos, by the agents' names."""


def _needs_an_argument(method: Callable[..., object]) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return True
    except ValueError:  # a method of an extension module may have no signature
        return False
    return False


class Game:
    """One PettingZoo environment, and the game that is running in it. Agents are given by their numbers.

    Attributes:
        index: The environment's index within the worker.
        key: Decides the seeds of its games.
        number: How many games came before the running one.
        players: Each agent's player in the running game.
        streams: Each agent's group, and its stream in that group's table.
        waiting: The agents whose turn it is.
        ended: The agents whose episodes are over.
        agent: The name of the agent whose data is being handled, for error messages.
        mask_method: The environment's `action_masks`, if it has one.
        mask_needs_agent: Whether that method takes the agent's name.
        watches_rewards: Whether it is still unknown if a turn-based game accumulates its rewards.
        unpaid_moves: For how many moves such a game has had rewards that it never passed on.
        central: What reads the game's central state, if that is recorded.
        state: The leaves of the central state since the last move or reset. None until an agent's row needs them.
        shown: In a parallel game with a central state, the latest observations of the agents that play on.
    """

    def __init__(self, env: Any, index: int, key: int) -> None:
        self.env = env
        self.index = index
        self.key = key
        self.number = 0
        self.players: Sequence[int] = ()
        self.streams: list[tuple[int, int]] = []
        self.waiting: list[int] = []
        self.ended: set[int] = set()
        self.agent: Hashable = None
        self.mask_method = getattr(env, "action_masks", None)
        self.mask_needs_agent = self.mask_method is not None and _needs_an_argument(self.mask_method)
        self.watches_rewards = True
        self.unpaid_moves = 0
        self.central: CentralState | None = None
        self.state: list[Array] | None = None
        self.shown: ByAgent = {}

    @property
    def seed(self) -> int:
        """The 31-bit seed of the running game. Games have no common way to save random state, so each is seeded."""
        return mix(self.key, self.number) & 0x7FFFFFFF

    def mask_of(self, name: Hashable) -> object:
        """An agent's mask from `action_masks(agent)`, or from `action_masks()`, which may give a dict by agent."""
        assert self.mask_method is not None
        if self.mask_needs_agent:
            return self.mask_method(name)
        masks = self.mask_method()
        if isinstance(masks, Mapping) and name in masks:
            return masks[name]
        return masks


class GameDriver(Driver):
    """Steps PettingZoo games. A subclass calls one of PettingZoo's interfaces, and passes what it shows to `see`.

    Attributes:
        games: One for each environment.
        agent_numbers: Each agent's number, by its name.
    """

    def __init__(self, envs: Sequence[Any], first: int, options: DriverOptions, pulse: memoryview) -> None:
        if not all(getattr(env, "possible_agents", None) for env in envs):
            raise ConfigError("The game has no possible_agents. List there every agent that may take part.")
        super().__init__(envs, first, options, pulse, n_agents=len(envs[0].possible_agents))
        self.games = [Game(env, i, key=env_seed(options.seed, first + i)) for i, env in enumerate(envs)]
        for game in self.games:
            self.calling(game.index)
            try:
                agent_groups = self.global_random[game.index].call(self._find_agents, game)
            except Exception as error:
                raise env_error(first + game.index, "in its first reset", error) from cause_of(error)
            if game.index == 0:
                self.agent_groups = agent_groups
            self.agent_groups.require(agent_groups, f"Environment {first + game.index}")
            game.streams = [agent_groups.stream(game.index, agent) for agent in range(len(agent_groups.agents))]
        self.agent_numbers = {name: agent for agent, name in enumerate(self.agent_groups.agents)}

    @abstractmethod
    def reset_game(self, game: Game, **arguments: Any) -> tuple[ByAgent, ByAgent]:
        """Reset the environment, and record nothing. Returns such observations as it gives, and the infos."""

    @abstractmethod
    def open_game(self, game: Game, **arguments: Any) -> None:
        """Reset the environment, and `see` what it shows."""

    @abstractmethod
    def move(self, game: Game, actions: ByAgent) -> bool:
        """Step the environment, and `see` what follows. Returns whether the game goes on."""

    @abstractmethod
    def all_observations(self, game: Game) -> ByAgent:
        """The present observation of each agent that is in the game and isn't terminated."""

    def _find_agents(self, game: Game) -> AgentGroups:
        """Reset an environment, to find its agents, their spaces, and which of them have masks."""
        observations, infos = self.reset_game(game, seed=game.seed)
        with_mask_in_info = {name for name, info in infos.items() if isinstance(info, Mapping) and MASK_KEY in info}
        specs = {}
        for name in game.env.possible_agents:
            try:
                spec = Spec(game.env.observation_space(name), game.env.action_space(name))
            except ConfigError as error:
                raise ConfigError(f"For agent {name!r}: {error}") from None
            # An agent whose turn hasn't come may have no mask in its info yet.
            may_come_later = bool(with_mask_in_info) and name not in observations
            is_given = game.mask_method is not None or name in with_mask_in_info or may_come_later
            masked = has_mask(spec.observation_space) or (is_given and spec.action.n_options > 0)
            specs[name] = Spec(spec.observation_space, spec.action_space, masked)
        if self.options.central_state:
            game.central = CentralState(game.env)
            specs = {name: replace(spec, state_space=game.central.space) for name, spec in specs.items()}
        return AgentGroups(len(self.envs), specs)

    def begin(self) -> None:
        for game in self.games:
            self._start(game, game.seed)

    def restart(self, i: int, start: EpisodeStart) -> None:
        game = self.games[i]
        for group, stream in game.streams:
            self.recorders[group].abandon(stream)
        game.number = self._stored_number(game) + 1
        self._start(game, start if isinstance(start, int) else game.seed)

    def restore(self, snapshots: Sequence[EnvSnapshot]) -> list[str]:
        problems = super().restore(snapshots)
        for game in self.games:
            self.read_from_tables(game)
        return problems

    def read_from_tables(self, game: Game) -> None:
        """Set a game's number, and which of its agents wait or have ended, to what the tables have."""
        game.number = self._stored_number(game)
        game.waiting = []
        game.ended = set()
        for agent, (recorder, row) in enumerate(self.cursor_rows(game.index)):
            state = recorder.table["_state"][row]
            if state == WAITING:
                game.waiting.append(agent)
            elif state == EMPTY and recorder.table["terminated"][row]:
                game.ended.add(agent)

    def _stored_number(self, game: Game) -> int:
        """The number of the running game, as the tables have it."""
        recorder, row = self.cursor_rows(game.index)[0]
        return int(recorder.table["episode"][row])

    def _assign_players(self, game: Game) -> None:
        game.players = self.player_map.in_game(len(game.streams), self.first + game.index, game.number)

    def _start(self, game: Game, seed: int) -> None:
        """Start game number `game.number`. Every agent is out of it until it is shown an observation."""
        for recorder, row in self.cursor_rows(game.index):
            table = recorder.table
            table["_state"][row] = EMPTY
            table["episode"][row] = game.number
            table["terminated"][row] = False
            table["t"][row] = 0
            table["_return"][row] = 0
        game.waiting = []
        game.ended = set()
        game.agent = None
        game.state = None
        self._assign_players(game)
        arguments = self.open_episode(game.index, seed)
        self.calling(game.index)
        try:
            self.global_random[game.index].call(self.open_game, game, **arguments)
            if not game.waiting:
                raise BadValueError("no agent is left to act")
        except Exception as error:
            raise self._failure(game, f"in the reset before game {game.number}", error) from cause_of(error)

    def _failure(self, game: Game, when: str, error: Exception) -> Exception:
        """The public error, which names the agent whose data was being handled."""
        whose = "" if game.agent is None else f", for agent {game.agent!r}"
        return env_error(self.first + game.index, when + whose, error)

    def play(self, act: Act, steps: int) -> None:
        for game in self.games:
            self._assign_players(game)
        for _ in range(steps):
            active = [game for game, owed in zip(self.games, self.quota, strict=True) if owed > 0]
            if not active or self.cancelled:
                return
            self.pulse[PULSE_ENV] = IDLE
            for game, actions in zip(active, self._choose_actions(act, active), strict=True):
                journal = self.journals[game.index]
                n_endings = len(self.endings)
                game.waiting = []
                game.agent = None
                game.state = None
                self.calling(game.index)
                try:
                    own = self.global_random[game.index]
                    goes_on = own.step(self.move, game, actions) if own.is_active else self.move(game, actions)
                    if not goes_on:
                        self.require_flags(game, present=())
                except Exception as error:
                    when = f"at step {journal.moves} of game {game.number}"
                    raise self._failure(game, when, error) from cause_of(error)
                journal.moves += 1
                if not goes_on:
                    if len(self.endings) > n_endings:  # the game's last ending carries its length
                        self.endings[-1] = self.endings[-1]._replace(moves=journal.moves)
                    self.quota[game.index] -= 1
                    game.number += 1
                    self._start(game, game.seed)
            self.tick += 1
            self.steps += len(active)

    def _choose_actions(self, act: Act, games: list[Game]) -> list[dict[Hashable, Any]]:
        """Have each player act for all its waiting agents in one batch. Returns each game's actions, by agent."""
        names = self.agent_groups.agents
        chosen: list[dict[Hashable, Any]] = []
        # For each (group, player), its turns: the game's place in `games`, the agent, and the agent's stream.
        batches: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        for place, game in enumerate(games):
            chosen.append({})
            for agent in sorted(game.waiting):
                chosen[place][names[agent]] = None  # so that the actions come in the order of the agents
                group, stream = game.streams[agent]
                batches.setdefault((group, game.players[agent]), []).append((place, agent, stream))

        for (group, player), turns in batches.items():
            recorder = self.recorders[group]
            table = recorder.table
            streams = np.array([stream for _, _, stream in turns])
            rows = streams * table.capacity + table.cursors[streams]
            act(group, player, rows)
            table["_state"][rows] = OPEN
            read_actions = recorder.action_reader()
            actions = read_actions(rows)
            stored = table.records.reshape(-1, table.layout.width)[rows, table.layout.action_bytes]
            for (place, agent, _), action, action_bytes in zip(turns, actions, stored, strict=True):
                chosen[place][names[agent]] = action
                self.journals[games[place].index].write(agent, action_bytes)
        return chosen

    def see(
        self,
        game: Game,
        name: Hashable,
        obs: object,
        reward: Any,
        terminated: object,
        truncated: object,
        info: Mapping[str, Any],
    ) -> None:
        """Record what an agent is told: the reward since it was last told, and its turn (an `obs`) or its end."""
        game.agent = name
        agent = self.agent_numbers.get(name)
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
        table = recorder.table
        index = table.cursors.item(stream)
        row = stream * table.capacity + index
        mask_method = None
        if game.mask_method is not None and not over:
            mask_method = functools.partial(game.mask_of, name)

        if table["_state"].item(row) == OPEN:
            # The agent has acted. Its row gathers reward, and closes at its next turn or its end.
            if reward:
                table["reward"][row] += reward
            if over:
                recorder.end(row, terminated, truncated)
            if obs is not None:
                recorder.observe(row + 1, obs, info, mask_method, live=not over)
                if game.central is not None:
                    self._write_state(game, table, row + 1, terminated)
            elif terminated:  # nothing bootstraps from this observation, so the last one may stand in
                table.records[stream, index + 1, HEADER_BYTES:] = table.records[stream, index, HEADER_BYTES:]
            elif truncated:
                raise BadValueError("it is truncated without a last observation")
            else:
                return
            if recorder.info_keys:
                recorder.write_info(row, info)
            recorder.close(row)
            table.cursors[stream] = index + 1
            row += 1
            if over:
                recorder.keep_final(row)
        else:
            # Reward from before an agent's first action is part of its return, but of no row.
            gathered = table["_return"].item(row) + float(reward)
            if obs is not None and not over:
                recorder.observe(row, obs, info, mask_method)
                if game.central is not None:
                    self._write_state(game, table, row, terminated)
                recorder.begin(row)
            table["_return"][row] = gathered

        if over:
            outcome = recorder.outcome(row, info, monitored=False)
            assert outcome is not None
            total, length, success = outcome
            player = game.players[agent]
            moves = None  # `play` fills it in, if this ending turns out to be the game's last
            ending = Ending(self.tick, self.first + game.index, name, total, length, success, player, moves)
            self.endings.append(with_info(ending, recorder.info_keys, info) if recorder.info_keys else ending)
            table["_state"][row] = EMPTY
            table["terminated"][row] = True
            game.ended.add(agent)
        elif obs is not None:
            table["_player"][row] = game.players[agent]
            game.waiting.append(agent)

    def _write_state(self, game: Game, table: Table, row: int, terminated: bool) -> None:
        """Write the central state beside the observation in `row`. The game is asked at most once after each move."""
        central = game.central
        assert central is not None
        columns = table.leaves(CENTRAL_STATE)
        if terminated:  # nothing bootstraps from this state, and a game that is over may have none
            leaves = [column[row - 1] for column in columns]
        elif game.state is not None:
            leaves = game.state
        elif central.is_games_own:
            leaves = game.state = central.from_game()
        else:
            leaves = game.state = central.from_observations(self.all_observations(game))
        for column, leaf in zip(columns, leaves, strict=True):
            column[row] = leaf

    def still_playing(self, game: Game) -> list[Hashable]:
        """The names of the agents that have been shown an observation, and whose episodes haven't ended."""
        rows = zip(self.agent_groups.agents, self.cursor_rows(game.index), strict=True)
        return [name for name, (recorder, row) in rows if recorder.table["_state"][row] != EMPTY]

    def require_flags(self, game: Game, present: Collection[Hashable]) -> None:
        """Refuse an agent that is no longer among those `present`, though it was neither terminated nor truncated."""
        if len(game.waiting) + len(game.ended) >= len(game.streams):  # all are accounted for
            return
        for name in self.still_playing(game):
            if name not in present:
                game.agent = name
                raise BadValueError("it left the game, neither terminated nor truncated")
