"""What a port knows of an agent's spaces. Plans are tuples of constants, so the translator unrolls loops over them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollick.spaces.actions import ActionSpec
from rollick.spaces.spec import Spec, has_mask
from rollick.spaces.tree import Path, Tree, path_name


class LeafPlan(NamedTuple):
    """One array of a nested value. `name` is what an error calls it."""

    path: Path
    name: str
    shape: tuple[int, ...]


class ActionLeaf(NamedTuple):
    """One array of an action, in the type that the environment is given.

    Attributes:
        leaf: Its place among the action's leaves.
        first_real: For a Box, the place of its first number among the action's reals. Otherwise None.
        first_option: The place of its first option in a mask.
        sizes: The number of options of each of its choices.
        may_split: Whether its mask may be a tuple with one for each choice.
    """

    leaf: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    first_real: int | None
    first_option: int
    n_options: int
    sizes: tuple[int, ...]
    may_split: bool


class ActionParts(NamedTuple):
    """A Dict or a Tuple action. Each of the `parts` is an `ActionLeaf` or an `ActionParts`."""

    is_dict: bool
    keys: tuple[Any, ...]
    parts: tuple[Any, ...]


class InfoLeaf(NamedTuple):
    """One array of an info key's value, its place among all those, and the place of its first element."""

    plan: LeafPlan
    leaf: int
    first: int


class InfoPlan(NamedTuple):
    """One of the `info_keys`. `missing` is the error for a step that lacks it, or None if it has a default."""

    key: str
    leaves: tuple[InfoLeaf, ...]
    missing: str | None


class AgentPlan(NamedTuple):
    """All that a port knows of the agents of one group.

    Attributes:
        choice_sizes: The number of options of each of the action's choices.
        has_fallback: Whether some agent has a `fallback_action`.
    """

    obs: tuple[LeafPlan, ...]
    action: ActionLeaf | ActionParts
    masked: bool
    mask_in_obs: bool
    choice_sizes: tuple[int, ...]
    has_fallback: bool
    info: tuple[InfoPlan, ...]


def plan_leaves(tree: Tree, root: str) -> tuple[LeafPlan, ...]:
    """The plans of a tree's leaves. `root` is what errors call the whole value."""
    return tuple(LeafPlan(leaf.path, path_name(root, leaf.path), leaf.shape) for leaf in tree.leaves)


def plan_info(trees: Mapping[str, Tree], with_defaults: set[str]) -> tuple[InfoPlan, ...]:
    """The plans of the info keys that have these forms."""
    plans = []
    n_leaves = 0
    n_elements = 0
    for key, tree in trees.items():
        leaves = []
        for plan, leaf in zip(plan_leaves(tree, key), tree.leaves, strict=True):
            leaves.append(InfoLeaf(plan, n_leaves, n_elements))
            n_leaves += 1
            n_elements += leaf.size
        missing = f"info has no {key!r}. For a key that comes and goes, give a default: info_keys={{{key!r}: 0.0}}"
        plans.append(InfoPlan(key, tuple(leaves), None if key in with_defaults else missing))
    return tuple(plans)


def plan_agent(spec: Spec, has_fallback: bool, info: tuple[InfoPlan, ...]) -> AgentPlan:
    """The plan of the agents that have these spaces."""
    return AgentPlan(
        obs=plan_leaves(spec.obs, "obs"),
        action=plan_action(spec.action),
        masked=spec.masked,
        mask_in_obs=has_mask(spec.observation_space),
        choice_sizes=tuple(n for _, n in spec.action.choices),
        has_fallback=has_fallback,
        info=info,
    )


def plan_action(action: ActionSpec) -> ActionLeaf | ActionParts:
    """The plan of an action, nested as that is."""
    leaves = []
    n_reals = 0
    n_options = 0
    for index, leaf in enumerate(action.tree.leaves):
        assert leaf.space is not None
        sizes = tuple(n for _, n in leaf.categories())
        plan = ActionLeaf(
            leaf=index,
            shape=leaf.shape,
            dtype=np.dtype(leaf.space.dtype),
            first_real=None if leaf.is_discrete else n_reals,
            first_option=n_options,
            n_options=sum(sizes),
            sizes=sizes,
            may_split=isinstance(leaf.space, spaces.MultiDiscrete),
        )
        leaves.append(plan)
        n_options += plan.n_options
        n_reals += 0 if leaf.is_discrete else leaf.size

    def nest(node: Any) -> ActionLeaf | ActionParts:
        if isinstance(node, dict):
            return ActionParts(is_dict=True, keys=tuple(node), parts=tuple(map(nest, node.values())))
        if isinstance(node, tuple):
            return ActionParts(is_dict=False, keys=tuple(range(len(node))), parts=tuple(map(nest, node)))
        return leaves[int(node)]

    return nest(action.tree.template)
