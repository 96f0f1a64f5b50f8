"""Running one of SB3's callbacks as a `rollick.Callback`."""

import copy
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, cast

import numpy as np
import torch

from rollick.compat.callback_locals import CallbackLocals, EditWatch
from rollick.envs.source import descends_from
from rollick.errors import ConfigError
from rollick.experience.rollout import Episode, Rollout
from rollick.sampling.sampler import Sampler
from rollick.spaces.tree import Array
from rollick.training.callbacks import Callback
from rollick.training.parts import ActiveRun, ModelParts


class SB3Callback(Protocol):
    """The methods of SB3's `BaseCallback` that a training loop calls."""

    def init_callback(self, model: object) -> None: ...
    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None: ...
    def on_rollout_start(self) -> None: ...
    def update_locals(self, locals_: dict[str, Any]) -> None: ...
    def on_step(self) -> bool: ...
    def on_rollout_end(self) -> None: ...
    def on_training_end(self) -> None: ...


class FunctionCallback:
    """A function of `locals` and `globals` as one of SB3's callbacks. It is called after every step."""

    def __init__(self, function: Callable[[dict[str, Any], dict[str, Any]], object]) -> None:
        self._function = function

    def init_callback(self, model: object) -> None:
        return

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        self._locals = locals_
        self._globals = globals_

    def on_rollout_start(self) -> None:
        return

    def update_locals(self, locals_: dict[str, Any]) -> None:
        self._locals.update(locals_)

    def on_step(self) -> bool:
        """Call the function. One that returns nothing lets training go on."""
        answer = self._function(self._locals, self._globals)
        return answer is None or bool(answer)

    def on_rollout_end(self) -> None:
        return

    def on_training_end(self) -> None:
        return


class StepInterceptor:
    """Takes the place of an environment's `step` during a run and keeps the result, since a rollout holds no `info`.

    Attributes:
        parts: The parts of the model that is being trained.
        run: The run whose steps are wanted. Once that is over, the next step puts the environment's own `step` back.
        result: Of a Gymnasium environment's latest step, the observation (None unless the episode ended) and the info.
            Of a VecEnv's, all four values.
    """

    def __init__(self, env: Any, parts: ModelParts, run: ActiveRun) -> None:
        self.parts = parts
        self.run = run
        self.result: tuple[Any, ...] = ()
        self._env = env
        self._original_step = env.step
        self._was_instance_attribute = "step" in vars(env)

    @classmethod
    def install(cls, env: Any, parts: ModelParts, run: ActiveRun) -> "StepInterceptor":
        """Intercept the steps of `env` until `run` is over. An environment never has more than one interceptor."""
        interceptor = env.step
        if isinstance(interceptor, StepInterceptor):  # another callback's, or left by a run that raised
            interceptor.parts = parts
            interceptor.run = run
            return interceptor
        interceptor = cls(env, parts, run)
        env.step = interceptor
        return interceptor

    def __call__(self, action: Any) -> Any:
        """Step the environment, and keep what the callbacks need of the result."""
        result = self._original_step(action)
        if self.parts.run is not self.run:
            self.remove()
        elif len(result) == 5:  # Gymnasium's form
            obs, _, terminated, truncated, info = result
            final_obs = obs if terminated or truncated else None
            self.result = copy.deepcopy((final_obs, info))  # the environment may use these again when it is reset
        else:
            self.result = result
        return result

    def remove(self) -> None:
        """Give the environment its own `step` back, unless something else has taken this object's place."""
        if vars(self._env).get("step") is self:
            del self._env.step
            if self._was_instance_attribute:
                self._env.step = self._original_step


def adapted_callback(given: object) -> object:
    """An `SB3CallbackAdapter` around `given`, if that is one of SB3's callbacks or a function in their place.

    Anything else comes back as it is.
    """
    if any(base.__module__ == "stable_baselines3.common.callbacks" for base in type(given).__mro__):
        return SB3CallbackAdapter(cast(SB3Callback, given))
    if not callable(given) or isinstance(given, type | Callback):
        return given
    try:
        inspect.signature(given).bind("locals", "globals")
    except (TypeError, ValueError):
        raise ConfigError(
            f"callback={given!r:.80} is not valid: a function must take two arguments, SB3's locals and globals."
        ) from None
    return SB3CallbackAdapter(FunctionCallback(given))


class SB3CallbackAdapter(Callback):
    """Passes a run's events on to one of SB3's callbacks, with the `locals` that SB3 would give it.

    Attributes:
        theirs: SB3's callback. A checkpoint looks for this attribute, and stores the state under its class's name.
    """

    def __init__(self, theirs: SB3Callback) -> None:
        self.theirs = theirs

    def before_backend_choice(self, sampler: Sampler) -> None:
        """Have "auto" keep the environments inline, so that whether the callback reaches them isn't left to timing."""
        if not sampler.is_compiled:
            sampler.local_envs()

    def on_training_start(self) -> None:
        model = self.model
        run = model.parts.run
        assert run is not None
        if run.sampler.agent_groups.is_game:
            raise ConfigError("An SB3 callback knows only one agent to an environment. Write a rollick.Callback.")

        envs = [] if run.sampler.is_compiled else run.sampler.local_envs() or []  # compiled code calls no interceptor
        self._has_vec_env = any(descends_from(env, "VecEnv") for env in envs)
        if not self._has_vec_env:
            envs = [env for env in envs if descends_from(env, "Env")]
        self._interceptors = [StepInterceptor.install(env, model.parts, run) for env in envs]

        self._locals = CallbackLocals(self=model, env=model.get_env(), total_timesteps=run.total, callback=self.theirs)
        if model.uses_replay:
            self._locals["replay_buffer"] = cast(Any, model).replay_buffer
        self._edits = EditWatch(self._locals)
        # Under a VecNormalize, replay stores that wrapper's raw rewards instead of a step's, as it does in SB3.
        self._trains_on_rewards = getattr(model.parts.source, "normaliser", None) is None
        self.theirs.init_callback(model)
        self.theirs.on_training_start(self._locals, {})
        self._edits.warn_of_edits()

    def on_rollout_start(self) -> None:
        self._rows_seen: Array | int = 0  # for each environment
        self._steps_seen = 0
        self._episodes_seen = 0
        self.theirs.on_rollout_start()

    def on_step(self, rollout: Rollout) -> bool:
        table = rollout.tables[0]
        spec = table.layout.spec
        n_rows = table.cursors - table.history
        # An environment that has met its quota of episodes, or that is being reset, takes no step.
        stepped = n_rows > self._rows_seen
        self._rows_seen = n_rows
        waiting_rows = table.waiting_rows()  # these hold the observations that are acted on next
        rows = waiting_rows - np.minimum(n_rows, 1)  # each environment's latest, if it has one

        terminated = table["terminated"][rows] & stepped
        truncated = table["truncated"][rows] & stepped
        actions = [leaf[rows] for leaf in table.leaves("action")]
        rewards = np.where(stepped, table["reward"][rows], 0).astype(np.float32)
        step_locals = {
            "new_obs": spec.obs.nest([leaf[waiting_rows] for leaf in table.leaves("obs")]),
            "actions": spec.action.tree.nest(actions),
            "clipped_actions": spec.action.tree.nest(spec.action.clip(actions)),
            "rewards": rewards,
            "dones": terminated | truncated,
            "n_steps": self._steps_seen,
        }
        if "value" in self.model.policy.action_head.columns:
            step_locals["values"] = torch.from_numpy(table["value"][rows])[:, None]
        if "log_prob" in self.model.policy.action_head.columns:
            step_locals["log_probs"] = torch.from_numpy(table["log_prob"][rows])
        if self._has_vec_env:
            _, _, _, infos = self._interceptors[0].result
            step_locals["infos"] = infos
        elif self._interceptors:
            ended = {episode.env: episode for episode in rollout.episodes[self._episodes_seen :]}
            step_locals["infos"] = [
                _vec_env_info(interceptor, terminated[env], truncated[env], ended.get(env)) if stepped[env] else {}
                for env, interceptor in enumerate(self._interceptors)
            ]

        self._steps_seen += 1
        self._episodes_seen = len(rollout.episodes)
        self._locals.has_stepped = True
        self._edits.note(step_locals)
        self.theirs.update_locals(step_locals)
        goes_on = bool(self.theirs.on_step())
        if self._trains_on_rewards and self._edits.take_edit(
            "rewards"
        ):  # SB3 stores a step's rewards after its callbacks
            table["reward"][rows[stepped]] = _finite(rewards[stepped])
        self._edits.warn_of_edits()
        return goes_on

    def on_rollout_end(self, rollout: Rollout) -> None:
        self.theirs.on_rollout_end()
        self._edits.warn_of_edits()

    def on_training_end(self) -> None:
        for interceptor in self._interceptors:
            interceptor.remove()
        self.theirs.on_training_end()

    def state_dict(self) -> Mapping[str, Any]:
        """The numeric attributes, such as `n_calls` and `best_mean_reward`, of SB3's callback and those within it."""
        return {"numbers": [_numeric_attributes(callback) for callback in _with_descendants(self.theirs)]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for callback, attributes in zip(_with_descendants(self.theirs), state["numbers"], strict=True):
            vars(callback).update(attributes)


def _finite(rewards: Array) -> Array:
    if not np.isfinite(rewards).all():
        raise ConfigError(f"A callback changed self.locals['rewards'] to {rewards}, but rewards must be finite.")
    return rewards


def _vec_env_info(
    interceptor: StepInterceptor, terminated: bool, truncated: bool, episode: Episode | None
) -> dict[str, Any]:
    """The info of an environment's latest step, with the keys that SB3's VecEnv and Monitor would have added."""
    final_obs, own_info = interceptor.result
    info: dict[str, Any] = own_info | {"TimeLimit.truncated": bool(truncated and not terminated)}
    if terminated or truncated:
        info["terminal_observation"] = final_obs
        if episode is not None and "episode" not in info:
            info["episode"] = {"r": episode.reward, "l": episode.length}
    return info


def _numeric_attributes(callback: object) -> dict[str, numbers.Real]:
    return {name: value for name, value in vars(callback).items() if isinstance(value, numbers.Real)}


def _with_descendants(callback: Any) -> Iterator[Any]:
    """An SB3 callback, and then all those that it holds, at any depth."""
    yield callback
    children = [
        getattr(callback, "callback", None),
        getattr(callback, "callback_on_new_best", None),
        *getattr(callback, "callbacks", ()),
    ]
    for child in children:
        if descends_from(child, "BaseCallback"):
            yield from _with_descendants(child)
