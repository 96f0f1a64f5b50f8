"""The rules by which `rollick.check` judges what an environment shows."""

import contextlib
import inspect
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any
from unittest import mock

import gymnasium
import numpy as np
from gymnasium import spaces

from rollick.envs.recorder import Recorder, scalar
from rollick.envs.source import is_batched, layers
from rollick.experience.table import Table
from rollick.sampling.advice import Advice
from rollick.spaces.spec import MASK_KEY, Spec
from rollick.spaces.tree import path_name

# A fresh policy's outputs are about 0 +/- 1, and so are the values that its networks can soon fit.
_LARGEST_ACTION = 10
_NARROWEST_ACTIONS = 0.1
_LARGEST_OBSERVATION = 1e3
_LARGEST_REWARD = 1e3
_SMALLEST_REWARD = 1e-4
_TIME_LIMIT = 1000

_LIKE_A_MASK = re.compile(
    r"_*(get_?)?(masks?|\w*(action|legal|valid|move)\w*masks?|masks?_?(fn|actions?))", re.IGNORECASE
)
_LIKE_LEGAL_ACTIONS = re.compile(r"_*(get_?)?(legal|valid|available|allowed)_?(actions|moves)", re.IGNORECASE)


class Diagnosis:
    """Gathers what is wrong with an environment, and what to do about it.

    Attributes:
        advice: The choices that the findings call for.
        problems: A sentence for each, under a key that keeps it from being reported twice.
        notes: A sentence for each thing that may well be as intended.
    """

    def __init__(self, advice: Advice) -> None:
        self.advice = advice
        self.problems: dict[Hashable, str] = {}
        self._can_be_wrapped = False  # whether it is a single environment of Gymnasium's, which the advice may change
        self._largest_reward = 0.0
        self.notes: list[str] = []

    def inspect_env(self, env: Any, specs: Iterable[Spec]) -> None:
        """Inspect an instance that has been reset, and the spaces of each group of its agents."""
        self._can_be_wrapped = isinstance(env, gymnasium.Env) and not isinstance(self.advice.env, list | tuple)
        for spec in specs:
            self._inspect_spaces(spec)
            self._inspect_mask_names(env, spec)

    def _inspect_spaces(self, spec: Spec) -> None:
        """Choose the policy for the observations, and look for actions that a fresh policy won't reach."""
        if any(len(leaf.shape) == 3 and leaf.dtype == np.uint8 for leaf in spec.obs.leaves):
            self.advice.policy = "CnnPolicy" if spec.obs.is_flat else "MultiInputPolicy"

        action = spec.action
        for low, high in zip(action.low.tolist(), action.high.tolist(), strict=True):
            finite_limits = [abs(limit) for limit in (low, high) if np.isfinite(limit)]
            is_far = low >= 1 or high <= -1 or max(finite_limits, default=0) > _LARGEST_ACTION
            if low < high and (is_far or high - low < _NARROWEST_ACTIONS):
                remedy = "Have the environment take actions in [-1, 1]"
                if action.has_finite_limits:
                    self.advice.squash_output = True
                    remedy += ", or set squash_output, which maps the policy's outputs to the limits"
                self.problems.setdefault(
                    "actions",
                    f"An action ranges from {low:g} to {high:g}, but PPO, A2C and TRPO start with actions of about "
                    f"0 +/- 1, and clip them. {remedy}.",
                )

    def _inspect_mask_names(self, env: Any, spec: Spec) -> None:
        """Look for what seems to be meant as the action mask, in an environment where none was found."""
        if spec.masked or not spec.action.n_options:
            return
        if isinstance(spec.observation_space, spaces.Dict):
            self._inspect_mask_keys("obs", spec.observation_space.spaces)
        for layer in [env] if is_batched(env) else layers(env):
            for name in dir(layer):
                is_method = inspect.isroutine(inspect.getattr_static(layer, name, None))
                is_mask = _LIKE_A_MASK.fullmatch(name) and (is_method or name.strip("_") not in ("mask", "masks"))
                if not (is_mask or (is_method and _LIKE_LEGAL_ACTIONS.fullmatch(name))):
                    continue
                self.problems["mask"] = (
                    f"{type(layer).__name__}.{name} seems to tell the legal actions, but it is never used, so illegal "
                    "ones are taken. Define action_masks(), which returns a boolean for each action."
                )
                if is_mask and is_method and self._can_be_wrapped and layer is env.unwrapped:
                    self._advise_mask_method(layer, name, spec)
                if self.advice.mask_method is not None:
                    return

    def _advise_mask_method(self, env: object, name: str, spec: Spec) -> None:
        """Have the advice use a method for the mask, if that takes no arguments and returns one."""
        try:
            spec.action.flat_mask(getattr(env, name)(), name)
        except Exception:  # it is something else then, and the problem's sentence says what to write
            return
        self.advice.mask_method = name

    def _inspect_mask_keys(self, where: str, keys: Iterable[object]) -> None:
        for key in keys:
            is_any_mask = where == "obs" and key in ("mask", "masks")  # which may as well mark padding
            if not is_any_mask and (_LIKE_A_MASK.fullmatch(str(key)) or _LIKE_LEGAL_ACTIONS.fullmatch(str(key))):
                self.problems.setdefault(
                    "mask",
                    f"{where}[{key!r}] seems to tell the legal actions, but it is no mask under that name, so illegal "
                    f"ones are taken. Give {where}[{MASK_KEY!r}], with a boolean for each action.",
                )

    def watch(self, recorder: Recorder) -> None:
        """Inspect observations and infos as the recorder gets them. The table holds them converted, or not at all."""
        observe = recorder.observe
        spec = recorder.spec

        def inspecting(row: int, obs: Any, info: Any, *rest: Any, **options: Any) -> None:
            observe(row, obs, info, *rest, **options)
            if spec.action.n_options and not spec.masked:
                self._inspect_mask_keys("info", info)
            for leaf, part in zip(spec.obs.leaves, spec.obs.pick(obs, "obs"), strict=True):
                found = np.asarray(part).dtype
                if found != leaf.dtype and not (found.kind in "iub" and leaf.categories()):
                    name = path_name("obs", leaf.path)
                    self.problems[name, "type"] = (
                        f"{name} has the type {found}, but its space says {leaf.dtype}. It is converted."
                    )

        recorder.observe = inspecting  # type: ignore[method-assign]

    @contextlib.contextmanager
    def watching_turns(self, env: Any) -> Iterator[None]:
        """A context that compares what a turn-based game's `last()` pays an agent with its `rewards` since it acted."""
        earned: dict[Hashable, float] = defaultdict(float)
        has_filled_rewards = False  # a game may do without them, and keep only the sums
        step = env.step

        def comparing_step(action: Any) -> None:
            nonlocal has_filled_rewards
            agent = env.agent_selection
            paid = scalar(env.last()[1], "the reward")
            due = earned.pop(agent, 0.0)
            if has_filled_rewards and not math.isclose(paid, due, rel_tol=1e-4, abs_tol=1e-6):
                self.problems.setdefault(
                    "turns",
                    f"The game's `rewards` for agent {agent!r} add up to {due:g} since its last turn, but last() gives "
                    f"it {paid:g}, which is what it learns from. In step(), first set self._cumulative_rewards[agent] "
                    "to 0 for the agent that acts, and end with self._accumulate_rewards().",
                )
            step(action)
            if action is not None:  # with None, a finished agent leaves
                for name, reward in getattr(env, "rewards", {}).items():
                    earned[name] += scalar(reward, "the reward")
                    has_filled_rewards |= bool(earned[name])

        reset = env.reset

        def noting_reset(*args: Any, **kwargs: Any) -> None:
            reset(*args, **kwargs)
            note_start()

        def note_start() -> None:
            earned.clear()
            earned.update(getattr(env, "_cumulative_rewards", {}))

        note_start()
        with mock.patch.object(env, "step", comparing_step), mock.patch.object(env, "reset", noting_reset):
            yield

    def inspect_rows(self, table: Table) -> None:
        """Note the size of the rewards, and look for observations that are large or outside their space's limits."""
        self._largest_reward = max(self._largest_reward, float(abs(table["reward"]).max(initial=0)))
        for leaf, values in zip(table.layout.spec.obs.leaves, table.leaves("obs"), strict=True):
            if not isinstance(leaf.space, spaces.Box):
                continue
            name = path_name("obs", leaf.path)
            outside = np.argwhere((values < leaf.space.low) | (values > leaf.space.high))
            if len(outside):
                row, *element = outside[0].tolist()
                at = tuple(element)
                self.problems[name, "limits"] = (
                    f"{name} holds {values[row][at]} at {element}, outside its space's bounds of "
                    f"{leaf.space.low[at]} to {leaf.space.high[at]}."
                )
            largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
            if largest > _LARGEST_OBSERVATION:
                self.advice.normalize = True
                self.problems[name, "size"] = (
                    f"{name} reaches the size {largest:.3g}, which saturates a network. Scale it, or set normalize."
                )

    def judge_rewards(self) -> None:
        """Judge the size of the rewards, once all rows have been inspected."""
        largest = self._largest_reward
        if "turns" in self.problems:
            return
        if largest == 0:
            self.notes.append("Every reward was 0. If random play never earns any, there is nothing to learn from.")
        elif not _SMALLEST_REWARD <= largest <= _LARGEST_REWARD:
            self.advice.normalize = True
            self.problems["reward"] = (
                f"The largest reward has the size {largest:.3g}, which is too {'large' if largest > 1 else 'small'} "
                "to learn values from. Scale rewards to about 1, or set normalize."
            )

    def note_endless(self, steps: int) -> None:
        """Report that no episode ended in so many steps."""
        self.problems["endless"] = (
            f"No episode ended in {steps:,} steps. If none ever does, no return is logged, and an evaluation never "
            "finishes. Give the environment a time limit."
        )
        if self._can_be_wrapped:
            self.advice.time_limit = _TIME_LIMIT
