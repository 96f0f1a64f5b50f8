"""Preparing the kernels that take what a plain environment returns straight into a table."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollick.envs.recorder import MaskMethod, Recorder
from rollick.experience.layout import Layout
from rollick.kernels import intake, values
from rollick.kernels.attaching import OBJECT, attach
from rollick.kernels.intake import NEEDS_MASK, UNUSUAL, WRITTEN, Intake
from rollick.kernels.pointers import TYPE_CODES
from rollick.spaces.spec import MASK_KEY, has_mask
from rollick.spaces.tree import Array, Leaf

Take = Callable[[int, Any], int]
"""A kernel of `kernels.intake`, attached to a table. It takes a stream and a result, and says what became of that."""

_TRUNCATED = 3  # its place in what `step` returns


class _Part(NamedTuple):
    """One row of a plan, in the order of the columns of `kernels.values`."""

    kind: int
    parent: int = 0
    key: int = 0
    offset: int = 0
    n_elements: int = 0
    itemsize: int = 0
    code: int = 0
    copied_type: int = 0
    converts: int = 0
    lowest: int = 0
    highest: int = 0
    shape: tuple[int, ...] = ()


class _Plans(NamedTuple):
    """The plan of a layout's observation, which is empty if the kernels can't read one, and the row of its mask."""

    observation: Array
    mask: Array


def attach_intake(
    recorder: Recorder, rows: Array, actions: Array, n_actions: Array, mask_methods: Sequence[MaskMethod]
) -> tuple[Take, Take]:
    """What takes the results of `step` and of `reset` into the present storage of the recorder's table.

    `rows`, `actions` and `n_actions` are those of `Intake`. `mask_methods` has an entry for each stream.
    """
    table = recorder.table
    layout = table.layout
    spec = layout.spec
    plans = layout.plans.get(_make_plans)
    if plans is None:
        plans = layout.plans[_make_plans] = _make_plans(layout)

    if not spec.masked:
        mask_source = intake.NO_MASK
    elif has_mask(spec.observation_space):
        mask_source = intake.MASK_IN_OBS
    elif None in mask_methods:
        mask_source = intake.MASK_IN_INFO
    else:
        mask_source = intake.MASK_BY_METHOD

    may_be_usual = not recorder.info_keys  # those are the recorder's to store
    leaf = spec.obs.leaves[0]
    is_bare_array = spec.obs.is_flat and leaf.shape and not leaf.is_discrete
    target = Intake(
        records=table.records,
        cursors=table.cursors,
        rows=rows,
        checks=layout.checks,
        ids=values.IDS,
        actions=actions,
        n_actions=n_actions,
        action_offset=layout.action_bytes.start,
        scalar=id(leaf.dtype.type) if may_be_usual and is_bare_array else 0,
        shape=np.array(leaf.shape, np.int64),
        offset=layout.offsets["obs"][0],
        nbytes=leaf.nbytes,
        plan=plans.observation if may_be_usual else plans.observation[:0],
        found=np.zeros(len(plans.observation), np.int64),
        mask_source=mask_source,
        mask=plans.mask,
    )

    def attached(kernel: Callable[..., int]) -> Take:
        return attach(kernel, target, 0, OBJECT, keep_alive=spec.obs)  # the plan has the addresses of the tree's keys

    take_step = attached(intake.take_step)
    if mask_source == intake.MASK_BY_METHOD:
        take_step = _asking_for_masks(take_step, attached(intake.take_mask), recorder, rows, mask_methods)
    return take_step, attached(intake.take_reset)


def _asking_for_masks(
    take_step: Take, take_mask: Take, recorder: Recorder, rows: Array, mask_methods: Sequence[Any]
) -> Take:
    """`take_step` for environments that have `action_masks()`. It is called once, after the observation is copied."""

    def take(stream: int, result: Any) -> int:
        outcome = take_step(stream, result)
        if outcome != NEEDS_MASK:
            return outcome
        mask = mask_methods[stream]()
        outcome = take_mask(stream, mask)
        if outcome != UNUSUAL:
            return outcome
        next_row = int(rows[stream]) + 1
        recorder.write_mask(next_row, in_obs=None, info={}, method=lambda: mask, live=not result[_TRUNCATED])
        return take_step(stream, WRITTEN)

    return take


def _make_plans(layout: Layout) -> _Plans:
    """Work out how the kernels read the observations and masks of a layout."""
    spec = layout.spec
    mask = _Part(values.LEAF)
    if spec.masked:
        n_options = spec.action.n_options
        mask = _Part(
            values.LEAF,
            offset=layout.offsets["mask"][0],
            n_elements=n_options,
            itemsize=1,
            code=TYPE_CODES[np.dtype(bool)],
            converts=values.BOOLS | values.INTEGERS | values.REALS,
            lowest=0,
            highest=1,
            shape=(n_options,),
        )

    parts = _observation_parts(layout)
    if parts and has_mask(spec.observation_space):
        parts.append(mask._replace(parent=0, key=id(MASK_KEY)))
    return _Plans(observation=_as_plan(parts), mask=_as_plan([mask])[0])


def _observation_parts(layout: Layout) -> list[_Part]:
    """The parts of an observation, depth first. There are none if a key's look-up could run Python code."""
    tree = layout.spec.obs
    parts: list[_Part] = []
    key_types: set[type] = set()

    def add(node: Any, parent: int, key: int) -> None:
        index = len(parts)
        if isinstance(node, dict):
            parts.append(_Part(values.DICT, parent, key))
            key_types.update(map(type, node))
            for name, child in node.items():
                add(child, index, id(name))
        elif isinstance(node, tuple):
            parts.append(_Part(values.TUPLE, parent, key))
            for place, child in enumerate(node):
                add(child, index, place)
        else:
            parts.append(_leaf_part(tree.leaves[node], layout.offsets["obs"][node], parent, key))

    add(tree.template, parent=0, key=0)
    return parts if key_types <= {str, int} else []


def _leaf_part(leaf: Leaf, offset: int, parent: int, key: int) -> _Part:
    """A leaf's row of a plan. Only a discrete leaf takes other types: `rollick check` must see those of a Box."""
    part = _Part(
        values.LEAF,
        parent,
        key,
        offset=offset,
        n_elements=leaf.size,
        itemsize=leaf.dtype.itemsize,
        code=TYPE_CODES[leaf.dtype],
        copied_type=id(leaf.dtype.type),
        shape=leaf.shape,
    )
    if not (leaf.is_discrete and leaf.dtype.kind in "iu"):
        return part
    limits = np.iinfo(leaf.dtype)
    return part._replace(
        converts=values.BOOLS | values.INTEGERS,
        lowest=max(limits.min, 1 - values.INEXACT),
        highest=min(limits.max, values.INEXACT - 1),
    )


def _as_plan(parts: Sequence[_Part]) -> Array:
    """The array that has these parts as its rows."""
    most_axes = max((len(part.shape) for part in parts), default=0)
    plan = np.zeros((len(parts), values.PART_SHAPE + most_axes), np.int64)
    for row, part in zip(plan, parts, strict=True):
        numbers = [*part[: values.PART_NDIM], len(part.shape), *part.shape]
        row[: len(numbers)] = numbers
    return plan
