"""What the drivers of compiled environments share: compiling, checking, rolling, and handing state to Python and back.

Each environment's state is either in its Python object or in compiled code. Any call from Python fetches it, and the
next step takes it back. So resets with seeds, requests and resumes are the Python driver's own code.
"""

import copy
import ctypes
import functools
import itertools
import operator
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, ClassVar

import numpy as np

from rollick.envs.compiled.checking import REHEARSED_ENVS, REHEARSED_STEPS, CheckSchedule
from rollick.envs.compiled.infos import StagedInfo
from rollick.envs.compiled.plans import AgentPlan, plan_agent
from rollick.envs.compiled.roller import Roller, Tally
from rollick.envs.compiled.stages import Stage, Stages
from rollick.envs.driver import IDLE, PULSE_ENV, Act, Compilation, Driver, cause_of, with_info
from rollick.envs.journal import EnvSnapshot
from rollick.envs.requests import EnvRequest
from rollick.envs.translator.fleet import Fleet
from rollick.envs.translator.refusals import DifferenceError, RefusalError
from rollick.errors import BadValueError, ConfigError, EnvError
from rollick.experience.rollout import Ending
from rollick.experience.table import Table
from rollick.kernels import rolling
from rollick.kernels.records import CLOSED, WAITING
from rollick.kernels.rolling import NONE, Rolling
from rollick.spaces.tree import Array, Tree

_Callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
_new_ending = functools.partial(tuple.__new__, Ending)  # it takes a fifth of the time of `Ending(...)`
_MOST_JOBS_UNWATCHED = 16  # since another thread, or a schedule, may assign to the objects too
_OR_NONE = {NONE: None}
_SUCCESSES = {NONE: None, 0: False, 1: True}


class CompiledDriver(Driver):
    """Steps environments in kernels. It comes before a Python driver among a class's bases.

    That driver steps them until `compile` is called, and after a refusal under `compile_env="auto"`.

    Attributes:
        timed_steps, timed_seconds: The compiled steps for which Python acted, and the kernels' time in those.
    """

    entries: ClassVar[Mapping[str, Callable[[Any], int]]]
    """The port's functions "step" and "reset"."""
    step_block: ClassVar[Callable[..., int]]

    timed_steps = 0
    timed_seconds = 0.0
    _fleet: Fleet | None = None
    _n_jobs = 0
    _is_repeating = False  # whether Python is playing an episode again

    # What a subclass must implement.

    @abstractmethod
    def make_ports(self, plans: Sequence[AgentPlan], stages: Sequence[Sequence[Stage]]) -> list[Any]:
        """A port for each environment, given each group's plan, and the stages of each group's streams."""

    @abstractmethod
    def sample_infos(self, env: Any, choose: Callable[[int], Any]) -> list[Mapping[str, Any]]:
        """The infos that follow the first actions of a spare environment. `choose` gives an agent's action."""

    @abstractmethod
    def reset_in_python(self, env: int) -> None:
        """Begin the episode after one that the kernel has ended."""

    @abstractmethod
    def failure_in(self, env: int, agent: int, is_reset: bool, error: Exception) -> Exception:
        """The public error for something that went wrong in an environment's latest step or reset."""

    # What a subclass may override.

    def own_arrays(self) -> Rolling:
        """A `Rolling` with the arrays that only this kind of environment needs."""
        return Rolling()

    def agents_on_turn(self, env: int) -> list[int]:
        """The agents that the port has asked for actions."""
        return [0]

    def hand_to_python(self, env: int) -> None:
        """Bring what the Python driver keeps of an environment up to date."""

    def take_from_python(self, env: int) -> None:
        """Bring what the kernel keeps of an environment up to date."""

    # Compiling.

    def compile(self, n_threads: int) -> Compilation:
        """Translate the environments, and compare them with Python. They must have begun their episodes."""
        self._in_python = set(range(len(self.envs)))
        self._resets = np.ones(len(self.envs), bool)
        self._n_awaiting = 0  # of the environments, those that Python must reset next
        self._schedule = CheckSchedule(len(self.envs))
        self._check_failures: dict[int, BaseException] = {}
        self._pointed_at: tuple[object, ...] = ()
        self._version = NONE  # of the fleet, when the roller was pointed at it
        self._known_quota: object = None
        self._has_quota = False
        self.pulse[PULSE_ENV] = IDLE
        try:
            fleet = self._translate()
            self._rehearse(fleet)
        except Exception as error:
            if self.options.compile_env is True:
                raise
            is_foreseen = isinstance(error, ConfigError | DifferenceError)
            return Compilation(str(error) if is_foreseen else f"Compiling failed with {type(error).__name__}: {error}")

        self._check_callback = _Callback(self._check_step)
        arrays = self.own_arrays()._replace(
            first=self.first, resets=self._resets, pulse=np.frombuffer(self.pulse, np.int64)
        )
        check_address = ctypes.cast(self._check_callback, ctypes.c_void_p).value or 0
        step_block = type(self).step_block
        self._roller = Roller(fleet, self.agent_groups, self._stages, arrays, step_block, check_address, n_threads)
        self._fleet = fleet
        self._note_compiled()
        return Compilation(left_out=tuple(fleet.left_out))

    def _translate(self) -> Fleet:
        groups = self.agent_groups
        self._info = StagedInfo(self.options.info_keys, self._sample_forms)
        self._stages = [
            Stages(spec, groups.n_envs * len(members), self._info.words)
            for spec, members in zip(groups.groups, groups.members, strict=True)
        ]
        plans = []
        by_group = []
        for recorder, stages in zip(self.recorders, self._stages, strict=True):
            plans.append(plan_agent(recorder.spec, bool(recorder.fallback_masks), self._info.plans))
            fallbacks = itertools.cycle(recorder.fallback_masks or [None])
            by_group.append([stages.stage(stream, next(fallbacks)) for stream in range(len(stages.memory))])
        ports = self.make_ports(plans, by_group)
        own_random = self.global_random
        return Fleet(ports, dict(self.entries), lambda env, function: own_random[env].call(function))

    def _sample_forms(self, keys: list[str]) -> dict[str, Tree]:
        """The forms of these info keys, from the first steps of a copy of an environment."""
        advice = f"Give each a default of its shape, as in info_keys={dict.fromkeys(keys, 0.0)}."
        own_random = self.global_random[0]
        states = own_random.get()
        try:
            infos = own_random.call(self.sample_infos, copy.deepcopy(self.envs[0]), self._any_action)
            found = {key: Tree.of_value(info[key], key) for info in infos for key in keys if key in info}
        except Exception as error:
            raise ConfigError(
                f"A compiled environment needs the shapes of its info_keys beforehand, and a step of a copy of it "
                f"failed ({type(error).__name__}: {error}). {advice}"
            ) from error
        finally:
            own_random.set(states)
        if missing := [key for key in keys if key not in found]:
            raise ConfigError(f"The info of the environment's first step has no {missing[0]!r}. {advice}")
        return found

    def _any_action(self, agent: int) -> Any:
        """An action that the mask at an agent's cursor in the first environment allows, if it is its turn."""
        recorder, row = self.cursor_rows(0)[agent]
        table = recorder.table
        action = recorder.spec.action
        is_masked = recorder.spec.masked and table["_state"][row] == WAITING
        legal = table["mask"][row] if is_masked else np.ones(action.n_options, bool)
        leaves = []
        for leaf in action.tree.leaves:
            values = np.zeros(leaf.size, leaf.dtype)
            for choice, (start, n_options) in enumerate(leaf.categories()):
                values[choice] = start + legal[:n_options].argmax()
                legal = legal[n_options:]
            leaves.append(values.reshape(1, *leaf.shape))
        return action.for_envs(leaves)[0]

    # Comparing with Python.

    def _rehearse(self, fleet: Fleet) -> None:
        """Compare resets and random steps in a few environments, and undo them."""
        generator = np.random.default_rng(0)
        envs = np.unique(np.linspace(0, len(self.envs) - 1, REHEARSED_ENVS).astype(int)).tolist()
        for env in envs:
            with fleet.rehearsal(env):
                goes_on: int | None = 0
                for _ in range(REHEARSED_STEPS // len(envs)):
                    if goes_on:
                        for agent in self.agents_on_turn(env):
                            group, stream = self.agent_groups.stream(env, agent)
                            self._stages[group].put_random_action(stream, generator)
                    goes_on = self._compare_idly(fleet, env, "step" if goes_on else "reset")

    def _compare_idly(self, fleet: Fleet, env: int, entry: str) -> int:
        """Compare a call that is no part of the run. An error that both forms raise ends its episode, and no more."""
        self.note_call(env)
        try:
            return int(fleet.check(env, entry))
        except (DifferenceError, RefusalError):
            raise
        except Exception:  # the run may never take this action, and gets the error if it does
            return 0
        finally:
            self.pulse[PULSE_ENV] = IDLE

    def _check_step(self, env: int) -> int:
        """Take a step in both forms. The kernel calls this, so it raises nothing."""
        try:
            assert self._fleet is not None
            with self._schedule.timing():
                return int(self._fleet.check(env, "step"))
        except BaseException as error:
            self._check_failures[env] = error
            return -1

    def _check_reset(self, fleet: Fleet, env: int) -> None:
        try:
            with self._schedule.timing(), fleet.rehearsal(env):
                self._compare_idly(fleet, env, "reset")
        except DifferenceError as error:
            raise self._difference_in(env, error) from None

    def _difference_in(self, env: int, error: DifferenceError) -> EnvError:
        return EnvError(f"Environment {self.first + env}: {error}")

    # Where the state is.

    def calling(self, env: int) -> None:
        self.fetch(env)
        self.note_call(env)

    def show(self, env: int) -> None:
        fleet = self._fleet
        if fleet is not None and env not in self._in_python and self._send_back(fleet, only_assignments=True):
            fleet.pull(env)

    def fetch(self, env: int) -> None:
        self.show(env)
        if self._fleet is not None and env not in self._in_python:
            self._in_python.add(env)
            self.hand_to_python(env)

    def _send_back(self, fleet: Fleet, only_assignments: bool = False) -> bool:
        """Give compiled code the fetched states, and what the script has assigned to the other Python objects.

        Returns False if that is refused, and Python steps the environments from now on.
        """
        self.pulse[PULSE_ENV] = IDLE  # this may translate again, which is no environment's call
        try:
            if self._in_python and not only_assignments:
                fleet.push(sorted(self._in_python))
                self._note_compiled()
            fleet.catch_up()
        except RefusalError as refusal:
            if self.options.compile_env is True:
                raise
            warnings.warn(f"The environments have changed, and run in Python from now on. {refusal}", stacklevel=1)
            self._give_up(fleet)
            return False
        return True

    def _note_compiled(self) -> None:
        for env in self._in_python:
            self.journals[env].open(None, self.moves_of(env))
            self._resets[env] = not self.awaits_arguments(env)
            self.take_from_python(env)
        self._n_awaiting = len(self.envs) - int(self._resets.sum())
        self._in_python.clear()

    def _give_up(self, fleet: Fleet) -> None:
        for env in range(len(self.envs)):
            if env not in self._in_python:
                fleet.pull(env)
                self.hand_to_python(env)
        self._fleet = None
        self._roller.close()

    def answer(self, env: int, request: EnvRequest) -> Any:
        self.fetch(env)  # first, since that moves the environment's global random state on
        return super().answer(env, request)

    def cancel(self) -> None:
        super().cancel()
        if self._fleet is not None:
            self._fleet.stop[0] = 1

    def close(self) -> None:
        if self._fleet is not None:
            self._roller.close()

    # Snapshots.

    def take_snapshots(self) -> list[EnvSnapshot]:
        fleet = self._fleet
        if fleet is None:
            return super().take_snapshots()
        were_in_python = set(self._in_python)
        if not self._send_back(fleet):
            return super().take_snapshots()
        states = [fleet.state(env) for env in range(len(self.envs))]
        snapshots = super().take_snapshots()
        self._in_python = were_in_python  # the others have only been read
        return [snapshot._replace(compiled=state) for snapshot, state in zip(snapshots, states, strict=True)]

    def restore(self, snapshots: Sequence[EnvSnapshot]) -> list[str]:
        for env in range(len(self.envs)):
            self.fetch(env)
        self._is_repeating = True
        try:
            return super().restore(snapshots)
        finally:
            self._is_repeating = False

    def bring_back(self, i: int, snapshot: EnvSnapshot, scratch: Sequence[Table]) -> str | None:
        fleet = self._fleet
        if fleet is None or snapshot.compiled is None:
            return super().bring_back(i, snapshot, scratch)
        self.repeat_changes(i)
        self.pulse[PULSE_ENV] = IDLE
        self.journals[i].open(None, snapshot.moves)
        try:
            fleet.push([i])
            fleet.set_state(i, snapshot.compiled)
        except (ValueError, LookupError, TypeError) as error:
            return f"its stored state doesn't fit it ({error})"
        fleet.pull(i)
        self.generators[i].set(snapshot.random_state)  # also those that only Python draws from
        return None

    # Stepping.

    def play(self, act: Act, steps: int) -> None:
        fleet = self._fleet
        if fleet is None or self._is_repeating or (self._may_be_edited() and not self._send_back(fleet)):
            super().play(act, steps)  # type: ignore[safe-super]
            return
        roller = self._roller
        if self.quota is not self._known_quota:
            self._known_quota = self.quota
            roller.quota[:] = self.quota
            self._has_quota = min(self.quota) < np.inf

        actors = self.actors.linked(roller.n_threads, self.options.info_keys)
        if actors is None:
            self._act_in_python(act)
        self._point_roller(fleet, actors)
        ticks = 1 if actors is None or self._n_awaiting else min(steps, roller.most_ticks())
        ticks, checked_env, checked_tick = self._schedule.plan(ticks)
        if self._info.plans:
            roller.arrays.infos[:ticks, ..., 0] = NONE

        started = perf_counter()
        total = roller.roll(ticks, checked_env, checked_tick)
        fleet.make_deferred_calls()
        if total.fault:
            raise self._error_for(fleet, act, roller.faults())
        if actors is None:
            self.timed_steps += total.timed_steps
            self.timed_seconds += (total.timed_nanoseconds - total.acting_nanoseconds) / 1e9
        elif total.timed_nanoseconds:
            self.actors.seconds += (perf_counter() - started) * total.acting_nanoseconds / total.timed_nanoseconds

        ends = roller.take_ends()
        if ends is not None:
            self._keep_ends(*ends)
        if self._info.plans:
            self._write_infos(roller.arrays.infos[:ticks])
        self.tick += total.ticks
        self.steps += total.steps
        if checked_tick != NONE and self._schedule.is_resets_turn:
            self._check_reset(fleet, checked_env)
        if ends is not None and self._n_awaiting:
            self._reset_awaiting(ends[0])

    def _may_be_edited(self) -> bool:
        """Whether to look for changes to the Python objects. That takes as long as ten steps of each environment."""
        if self.tick == 0:
            self._n_jobs += 1
            if self.is_watched or self._n_jobs % _MOST_JOBS_UNWATCHED == 0:
                return True
        return bool(self._in_python)

    def _point_roller(self, fleet: Fleet, actors: Any) -> None:
        """Have the roller work on the present tables, actors and code, unless it does."""
        recorders = self.recorders
        now = (recorders, actors, self.player_map, *[recorder.table.records for recorder in recorders])
        before = self._pointed_at
        if not before or fleet.version != self._version or any(map(operator.is_not, now, before)):
            self._roller.point_at([recorder.table for recorder in recorders], actors, self.player_map)
            self._pointed_at = now
            self._version = fleet.version

    def _act_in_python(self, act: Act) -> None:
        """Have each player act for its waiting rows of the environments that owe episodes."""
        self.pulse[PULSE_ENV] = IDLE
        owes = self._roller.quota > 0
        for group, members in enumerate(self.agent_groups.members):
            table = self.recorders[group].table
            rows = table.waiting_rows()
            if not self.agent_groups.is_game:
                act(group, 0, rows[owes] if self._has_quota else rows)
                continue
            rows = rows[(table["_state"][rows] == WAITING) & owes.repeat(len(members))]
            players = table["_player"][rows]
            for player in dict.fromkeys(players.tolist()):
                act(group, player, rows[players == player])

    def _keep_ends(self, ends: Array, returns: Array, finals: Array) -> None:
        """Pass on the episodes that have ended, and their final observations. There may be thousands."""
        ticks, envs, agents, lengths, successes, players, moves, indices, sources = ends.T.tolist()
        self._keep_finals(envs, agents, indices, finals)
        if self._has_quota:
            self.quota[:] = [owed if owed == np.inf else int(owed) for owed in self._roller.quota.tolist()]

        fields = zip(
            map(self.tick.__add__, ticks),
            map(self.first.__add__, envs),
            map(self.agent_groups.agents.__getitem__, agents),
            returns.tolist(),
            lengths,
            map(_SUCCESSES.__getitem__, successes),
            players,
            map(_OR_NONE.get, moves, moves),
            itertools.repeat(Ending._field_defaults["info"]),
        )
        endings: Any = map(_new_ending, fields)
        if self._info.plans:
            infos = map(self._info.read, self._roller.arrays.infos[ticks, envs, agents, 1:])
            endings = map(with_info, endings, itertools.repeat(self.options.info_keys), infos)
        if rolling.FROM_NOWHERE in sources:
            endings = itertools.compress(endings, [source != rolling.FROM_NOWHERE for source in sources])
        self.endings += endings

    def _keep_finals(self, envs: list[int], agents: list[int], indices: list[int], finals: Array) -> None:
        records = finals.view(f"V{finals.shape[1]}")[:, 0].tolist()
        if not self.agent_groups.is_game:
            self.recorders[0].finals += zip(envs, indices, records, strict=True)
            return
        for env, agent, index, record in zip(envs, agents, indices, records, strict=True):
            group, stream = self.agent_groups.stream(env, agent)
            recorder = self.recorders[group]
            if index != NONE:
                recorder.finals.append((stream, index, record[: recorder.table.layout.width]))

    def _write_infos(self, infos: Array) -> None:
        """Store the `infos` `[ticks, envs, agents, 1 + words]` in their rows."""
        for recorder, members in zip(self.recorders, self.agent_groups.members, strict=True):
            logged = infos[:, :, members].reshape(-1, infos.shape[-1])
            logged = logged[logged[:, 0] != NONE]
            try:
                if len(logged):
                    self._info.write(recorder.table, logged[:, 0], logged[:, 1:])
            except BadValueError as error:
                raise ConfigError(f"The info_keys can't be stored: {error}.") from None

    def _reset_awaiting(self, ends: Array) -> None:
        """Reset those environments whose episodes have ended, and whose next reset has a seed or options."""
        for env in ends[ends[:, rolling.END_MOVES] != NONE, rolling.END_ENV].tolist():
            if not self._resets[env]:
                self.fetch(env)
                self.reset_in_python(env)

    # Errors.

    def _error_for(self, fleet: Fleet, act: Act, faults: Sequence[Tally]) -> BaseException:
        """The error for the earliest of a call's faults, unless a signal has ended the call."""
        errors = [self._cause_of(fleet, fault) for fault in faults]
        fleet.stop[0] = 0
        signalled = [error for error in errors if error is not None and not isinstance(error, Exception)]
        if signalled:  # the main thread has the handler's own exception, and the others a KeyboardInterrupt
            return min(signalled, key=lambda error: isinstance(error, KeyboardInterrupt))

        fault = faults[0]
        error = errors[0]
        if error is None:
            self._act_in_python(act)  # this fails in the same way, and says how
            raise AssertionError("An actor failed in a kernel, and not when Python called it.")
        assert isinstance(error, Exception)
        if isinstance(error, DifferenceError):
            return self._difference_in(fault.fault_env, error)
        is_reset = fault.fault in (rolling.RESET_RAISED, rolling.RESET_UNSOUND)
        failure = self.failure_in(fault.fault_env, fault.fault_agent, is_reset, error)
        if failure is not error:
            failure.__cause__ = cause_of(error)
        return failure

    def _cause_of(self, fleet: Fleet, fault: Tally) -> BaseException | None:
        """The exception behind a block's fault. None if an actor failed."""
        if fault.fault == rolling.BAD_ACTION:
            return None
        if fault.fault in (rolling.STEP_UNSOUND, rolling.RESET_UNSOUND):
            recorder, row = self.cursor_rows(fault.fault_env)[fault.fault_agent]
            if recorder.table["_state"][row] == CLOSED:
                return recorder.fault(row + 1, closed=row)
            return recorder.fault(row)
        if fault.fault_env in self._check_failures:
            return self._check_failures.pop(fault.fault_env)
        error: BaseException = fleet.fault(fault.fault_env)
        return error
