"""Actions from a stage, and results onto it. `envs.recorder` is the definition for environments that aren't compiled.

This code is translated with the environment, by the rules in `translator.library`. It also runs as it is, in checks.
"""

from typing import Any

import numpy as np

from rollick.envs.compiled.plans import ActionLeaf, ActionParts, AgentPlan, InfoLeaf, LeafPlan
from rollick.envs.compiled.stages import Stage
from rollick.envs.translator.library.array_primitives import element, new_array, set_element
from rollick.envs.translator.library.registry import has_effects, replaces
from rollick.errors import BadValueError
from rollick.kernels.rolling import NONE, STAGED_REWARD, STAGED_SUCCESS, STAGED_TERMINATED, STAGED_TRUNCATED
from rollick.spaces.spec import MASK_KEY
from rollick.spaces.tree import Array, Path

# What a leaf of an info key held: one of these, plus `N_KINDS` times the bytes of an element if it was NumPy's.
ABSENT, BOOLS, WHOLES, UNSIGNED, REALS = range(5)
N_KINDS = 5
DTYPE_KINDS = {"b": BOOLS, "i": WHOLES, "u": UNSIGNED, "f": REALS}

_NUMBERS = (bool, int, float, np.generic)


def copy_elements(target: Array, first: int, array: Array) -> None:
    """Copy an array's elements into a flat one from place `first` on, converting them as `astype` does."""
    with np.errstate(invalid="ignore", over="ignore"):
        target[first : first + array.size] = array.reshape(-1)


@replaces(copy_elements)
@has_effects
def _copy_one_by_one(target: Array, first: int, array: Array) -> None:
    for position in range(array.size):
        set_element(target, first + position, element(array, position))


# Actions.


def read_action(stage: Stage, plan: ActionLeaf | ActionParts, clips: bool = True) -> Any:
    """The staged action as the environment takes it: nested, in new arrays, and within its limits if this `clips`."""
    if isinstance(plan, ActionParts):
        if plan.is_dict:
            return {key: read_action(stage, part, clips) for key, part in zip(plan.keys, plan.parts)}  # noqa: B905
        return tuple(read_action(stage, part, clips) for part in plan.parts)
    if len(plan.shape) == 0:
        return plan.dtype.type(_action_element(stage, plan, 0, clips))
    action = new_array(plan.shape, plan.dtype)
    for position in range(action.size):
        set_element(action, position, _action_element(stage, plan, position, clips))
    return action


def _action_element(stage: Stage, plan: ActionLeaf, position: int, clips: bool) -> Any:
    stored = element(stage.action[plan.leaf], position)
    if plan.first_real is None or not clips:
        return stored
    real = plan.first_real + position
    return min(max(np.float64(stored), element(stage.low, real)), element(stage.high, real))


# Numbers and arrays.


def _as_array(value: Any, name: str) -> Array:
    if value is None or isinstance(value, (dict, str)):
        raise BadValueError(f"{name} is not an array of numbers")
    if isinstance(value, np.ndarray):
        return value
    return np.asarray(value)


def _shaped(value: Any, name: str, shape: tuple[int, ...]) -> Array:
    array = _as_array(value, name)
    if array.shape != shape:
        raise BadValueError(f"{name} has shape {array.shape}, but {shape} was expected")
    return array


def one_number(value: Any, name: str) -> float:
    """A reward or a flag as a float. An array of one element passes."""
    if isinstance(value, _NUMBERS):
        return float(value)
    array = _as_array(value, name)
    if array.size != 1:
        raise BadValueError(f"{name} has shape {array.shape}, but one number was expected")
    return float(element(array, 0))


def flag(value: Any, name: str) -> bool:
    """One of a step's two flags, checked."""
    if isinstance(value, bool):
        return value
    number = one_number(value, name)
    if number != 0 and number != 1:
        raise BadValueError(f"{name} is {number}, and not True or False")
    return number == 1


def _part(value: Any, path: Path, name: str) -> Any:
    """The part of a nested value at the end of a path."""
    if len(path) == 0:
        return value
    key = path[0]
    if isinstance(value, dict):
        if key in value:
            return _part(value[key], path[1:], name)
    elif isinstance(key, int) and isinstance(value, (tuple, list, np.ndarray)) and key < len(value):
        return _part(value[key], path[1:], name)
    raise BadValueError(f"{name} is missing")


def _store_leaf(target: Array, value: Any, plan: LeafPlan) -> None:
    if len(plan.shape) == 0 and isinstance(value, _NUMBERS):
        set_element(target, 0, value)
        _require_unchanged(target, 0, value, plan.name)
        return
    array = _shaped(value, plan.name, plan.shape)
    copy_elements(target, 0, array)
    if target.dtype.kind != "f" and array.dtype != target.dtype:
        for position in range(array.size):
            _require_unchanged(target, position, element(array, position), plan.name)


def _require_unchanged(target: Array, position: int, number: Any, name: str) -> None:
    if target.dtype.kind != "f" and element(target, position) != number:
        raise BadValueError(f"{name} holds {number}, which its type {target.dtype.name} can't represent")


def store_nested(targets: tuple[Array, ...], value: Any, plans: tuple[LeafPlan, ...]) -> None:
    """Copy each leaf of a nested value into its flat array."""
    for target, plan in zip(targets, plans):  # noqa: B905
        _store_leaf(target, _part(value, plan.path, plan.name), plan)


# What a step returns.


def store_result(stage: Stage, reward: float, terminated: bool, truncated: bool) -> None:
    """Stage a reward and the flags, which are checked already."""
    set_element(stage.numbers, STAGED_REWARD, reward)
    set_element(stage.numbers, STAGED_TERMINATED, terminated)
    set_element(stage.numbers, STAGED_TRUNCATED, truncated)


def store_success(stage: Stage, info: Any) -> None:
    """Stage the `is_success` of an episode's last step."""
    if "is_success" in info:
        success = info["is_success"]
        set_element(stage.numbers, STAGED_SUCCESS, success is not None and one_number(success, "is_success") != 0)
    else:
        set_element(stage.numbers, STAGED_SUCCESS, NONE)


def store_info(stage: Stage, plan: AgentPlan, info: Any, is_for_row: bool) -> None:
    """Stage the `info_keys`. Unless a row needs them, any may be missing."""
    for key in plan.info:
        if key.key in info:
            for leaf in key.leaves:
                _store_info_leaf(stage, leaf, _part(info[key.key], leaf.plan.path, leaf.plan.name))
        elif key.missing is not None and is_for_row:
            raise BadValueError(key.missing)
        else:
            for leaf in key.leaves:
                set_element(stage.info_kinds, leaf.leaf, ABSENT)


def _store_info_leaf(stage: Stage, leaf: InfoLeaf, value: Any) -> None:
    array = _shaped(value, leaf.plan.name, leaf.plan.shape)
    n_bytes = array.dtype.itemsize if isinstance(value, (np.ndarray, np.generic)) else 0
    if array.dtype.kind not in DTYPE_KINDS:
        raise BadValueError(f"{leaf.plan.name} is not an array of numbers")
    set_element(stage.info_kinds, leaf.leaf, DTYPE_KINDS[array.dtype.kind] + N_KINDS * n_bytes)
    if array.dtype.kind == "f":
        copy_elements(stage.info_reals, leaf.first, array)
    else:
        copy_elements(stage.info_wholes, leaf.first, array)


# Observations and masks.


def store_observation(stage: Stage, plan: AgentPlan, obs: Any, info: Any, live: bool) -> bool:
    """Stage an observation, with the mask that it or the info holds. Returns whether the mask is still needed."""
    store_nested(stage.obs, obs, plan.obs)
    if plan.mask_in_obs:
        store_mask(stage, plan, _part(obs, (MASK_KEY,), "obs['action_mask']"), "obs['action_mask']", live)
        return False
    if MASK_KEY in info:
        if not plan.masked:
            raise BadValueError("info has an 'action_mask', but the first reset gave none. Give it there too")
        store_mask(stage, plan, info[MASK_KEY], "info['action_mask']", live)
        return False
    return plan.masked


def store_missing_mask(stage: Stage, live: bool) -> None:
    """Allow all actions in an episode's last state. Any other needs a mask."""
    if live:
        raise BadValueError("info['action_mask'] is missing, though the first reset gave one")
    _allow_all(stage)


def store_mask(stage: Stage, plan: AgentPlan, mask: Any, name: str, live: bool) -> None:
    """Stage a mask that is flat or nested like the action, as `ActionSpec.flat_mask` reads it."""
    action = plan.action
    if len(plan.choice_sizes) == 0:
        raise BadValueError(f"{name} is given, but the action space has no discrete part")
    if mask is None:
        if live:
            raise BadValueError(f"{name} is None")
        _allow_all(stage)
    elif isinstance(action, ActionLeaf):
        _store_mask_leaf(stage, action, mask, name)
    elif isinstance(mask, dict) or _has_parts(mask):
        _allow_all(stage)
        _store_mask_parts(stage, action, mask, name)
    else:
        _store_options(stage, 0, sum(plan.choice_sizes), mask, name)
    if plan.has_fallback and live:
        _add_fallback(stage, plan.choice_sizes)


def _has_parts(mask: Any) -> bool:
    """Whether `mask` is a tuple of masks, as opposed to a flat mask that is written as a tuple."""
    return isinstance(mask, tuple) and len(mask) > 0 and not isinstance(mask[0], _NUMBERS)


def _store_mask_parts(stage: Stage, plan: ActionLeaf | ActionParts, mask: Any, name: str) -> None:
    """Stage those parts of a nested mask that are given."""
    if mask is None:
        return
    if isinstance(plan, ActionLeaf):
        if plan.first_real is not None:
            raise BadValueError(f"{name} is given, but that part of the action is a Box")
        _store_mask_leaf(stage, plan, mask, name)
        return
    n_found = 0
    if plan.is_dict and isinstance(mask, dict):
        for key, part in zip(plan.keys, plan.parts):  # noqa: B905
            if key in mask:
                _store_mask_parts(stage, part, mask[key], f"{name}[{key!r}]")
                n_found += 1
        if n_found == len(mask):
            return
    elif not plan.is_dict and isinstance(mask, tuple) and len(mask) == len(plan.parts):
        for key, part in zip(plan.keys, plan.parts):  # noqa: B905
            _store_mask_parts(stage, part, mask[key], f"{name}[{key!r}]")
        return
    raise BadValueError(f"{name} is not nested like the action, whose parts there are {plan.keys}")


def _store_mask_leaf(stage: Stage, plan: ActionLeaf, mask: Any, name: str) -> None:
    if plan.may_split and _has_parts(mask) and len(mask) == len(plan.sizes):
        first = plan.first_option
        for choice, size in enumerate(plan.sizes):
            _store_options(stage, first, size, mask[choice], f"{name}[{choice}]")
            first += size
    else:
        _store_options(stage, plan.first_option, plan.n_options, mask, name)


def _store_options(stage: Stage, first: int, size: int, mask: Any, name: str) -> None:
    array = _shaped(mask, name, (size,))
    for position in range(size):
        entry = element(array, position)
        if entry != 0 and entry != 1:
            raise BadValueError(f"{name} holds {entry}, but a mask holds only 0 and 1")
        set_element(stage.mask, first + position, entry == 1)


def _allow_all(stage: Stage) -> None:
    for option in range(stage.mask.size):
        set_element(stage.mask, option, True)


def _add_fallback(stage: Stage, choice_sizes: tuple[int, ...]) -> None:
    """Give each choice that has no legal option that of the fallback action."""
    first = 0
    for size in choice_sizes:
        n_legal = 0
        for option in range(first, first + size):
            n_legal += int(element(stage.mask, option))
        if n_legal == 0:
            for option in range(first, first + size):
                set_element(stage.mask, option, element(stage.fallback, option))
        first += size
