"""A compiled environment that is itself a Gymnasium environment."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from rollick.envs.compiled import transfer
from rollick.envs.compiled.checking import REHEARSED_STEPS, CheckSchedule
from rollick.envs.compiled.plans import ActionLeaf, ActionParts, plan_action
from rollick.envs.compiled.stages import InfoWords, Stage, Stages
from rollick.envs.global_random import GlobalRandom
from rollick.envs.source import factories
from rollick.envs.survey import survey
from rollick.envs.translator.fleet import Fleet
from rollick.envs.translator.refusals import DifferenceError, RefusalError
from rollick.errors import BadValueError, ConfigError
from rollick.kernels.rolling import NONE
from rollick.spaces.spec import Spec

GymEnv = gymnasium.Env[Any, Any]


class _Port:
    """An environment, and the stage that its actions come from."""

    def __init__(self, env: GymEnv, plan: ActionLeaf | ActionParts, stage: Stage) -> None:
        self.env = env
        self.plan = plan
        self.stage = stage


def _step(port: _Port) -> Any:
    return port.env.step(transfer.read_action(port.stage, port.plan, clips=False))


def _reset(port: _Port) -> Any:
    return port.env.reset()


class CompiledEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """An environment whose `step`, and whose `reset` without arguments, run as machine code.

    `env` and `unwrapped` are the Python objects, brought up to date. What is done to those counts from the next step.
    """

    def __init__(self, env: GymEnv) -> None:
        self._python_env = env
        self._is_in_python = True
        super().__init__(env)
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self._spec = Spec(env.observation_space, env.action_space)
        self._stages = Stages(self._spec, 1, InfoWords.of(()))
        self._schedule = CheckSchedule(n_envs=1)
        self._has_begun = False
        # The script and other environments draw from these generators too, so their state can't stay in compiled code.
        self._shares_generators = bool(survey(env).generators)

        # The translator needs an environment that has been reset. A copy's reset leaves no trace on the user's.
        self._port = _Port(_spare(env), plan_action(self._spec.action), self._stages.stage(0, None))
        own_random = GlobalRandom((), on_trial=True, seed=0)
        own_random.call(self._port.env.reset, seed=0)
        self._around: Callable[[Callable[[], Any]], Any] = own_random.call
        entries = {"step": _step, "reset": _reset}
        self._fleet = Fleet([self._port], entries, lambda _, function: self._around(function), keeps_results=True)
        self._rehearse()
        self._around = lambda function: function()
        self._port.env = env

    @property
    def env(self) -> GymEnv:
        """The environment that was compiled, in its present state."""
        if not self._is_in_python:
            self._fleet.catch_up()
            self._fleet.pull(0)
            self._is_in_python = True
        return self._python_env

    @env.setter
    def env(self, env: GymEnv) -> None:
        if env is not self._python_env:
            raise ConfigError("A compiled environment can't be given another `env`. Compile that one.")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Begin an episode. The first reset, and one with a seed or options, run in Python."""
        if self._has_begun and seed is None and options is None:
            return self._call("reset")  # type: ignore[no-any-return]
        result = self.env.reset(seed=seed) if options is None else self.env.reset(seed=seed, options=options)
        self._has_begun = True
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Take a step. The action is converted to the types of the action space, and isn't clipped."""
        if not self._has_begun:
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        try:
            arrays = self._spec.action.tree.split(action, "action")
        except BadValueError as error:
            raise ConfigError(f"The action doesn't fit {self.action_space}: {error}.") from None
        for target, array in zip(self._port.stage.action, arrays, strict=True):
            target[:] = array.reshape(-1)
        return self._call("step")  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return _compiled_again, (self.env, self._has_begun)

    def _call(self, entry: str) -> Any:
        fleet = self._fleet
        if self._is_in_python:
            fleet.push([0])
            self._is_in_python = False
        fleet.catch_up()
        _, _, checked_tick = self._schedule.plan(1)
        try:
            if checked_tick == NONE:
                fleet.call(0, entry)
            else:
                with self._schedule.timing():
                    fleet.check(0, entry)
            return fleet.result(0)
        finally:
            fleet.make_deferred_calls()
            if self._shares_generators:
                _ = self.env

    def _rehearse(self) -> None:
        """Compare random steps of the spare environment with Python's."""
        generator = np.random.default_rng(0)
        goes_on = False
        with self._fleet.rehearsal(0):
            for _ in range(REHEARSED_STEPS):
                self._stages.put_random_action(0, generator)
                try:
                    self._fleet.check(0, "step" if goes_on else "reset")
                    goes_on = not (goes_on and any(self._fleet.result(0)[2:4]))
                except (DifferenceError, RefusalError):
                    raise
                except Exception:  # both forms raised it, perhaps for an action that the script never takes
                    goes_on = False


def _spare(env: GymEnv) -> GymEnv:
    """A copy of an environment, or the environment itself if it holds something that can't be copied."""
    with contextlib.suppress(TypeError):
        return copy.deepcopy(env)
    return env


def _compiled_again(env: GymEnv, has_begun: bool) -> CompiledEnv:
    compiled = CompiledEnv(env)
    compiled._has_begun = has_begun  # noqa: SLF001
    return compiled


def as_written(env: Any) -> Any:
    """The Python environment within what `compile_env` returned. Any other environment is returned as it is."""
    return env.env if isinstance(env, CompiledEnv) else env


def compile_env(env: Any) -> GymEnv:
    """Compile a Gymnasium environment's Python code, and return the compiled form as a Gymnasium environment.

    It gives the results that `env` would, and a small share of its steps is compared with those. To train, pass
    `compile_env=True` to a model instead: that also spares the calls from Python.

    Args:
        env: An id, an instance, or a function that makes one. An instance holds the state that rendering and
            `unwrapped` show, so don't step it directly any more.

    Raises:
        ConfigError: It can't be compiled. The message names the file, the line, and an edit that would do.
    """
    made = [factory() for factory in factories(env, None)]
    if len(made) != 1 or not isinstance(made[0], gymnasium.Env):
        raise ConfigError(
            "rollick.compile_env takes one Gymnasium environment. For several, or for a PettingZoo game, pass "
            "compile_env=True to a model or a Sampler."
        )
    return CompiledEnv(as_written(made[0]))
