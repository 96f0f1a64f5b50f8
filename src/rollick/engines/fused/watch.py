"""Watching all the Python that a trace froze, so that a change to it never goes unnoticed.

`survey` finds what there is to watch. Tensors are watched by where they lie, since programs read their values afresh
at every step.
"""

import collections
import itertools
import operator
import pickle
import random
from collections.abc import Hashable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollick.engines.fused.moving import FloatInput
from rollick.engines.fused.survey import ABSENT, PLAIN_TYPES, Attribute, RandomGenerator, Survey, cell_value

_TRAITS = operator.attrgetter("requires_grad", "shape", "_backward_hooks")  # what a trace froze of a tensor


def equal(old: object, new: object) -> bool:
    """Whether two values are one object, or the same number or text."""
    return old is new or (type(old) is type(new) and isinstance(old, PLAIN_TYPES) and bool(old == new))


class Move(NamedTuple):
    """A tensor's values lay at `address`, and now lie in another tensor of the same shape."""

    address: int
    tensor: Tensor


def _generator_state(generator: RandomGenerator) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def _set_generator_state(generator: RandomGenerator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _is_plain_float32(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()


class Watch:
    """Tells whether the Python that can be reached from some objects has changed since the watch began.

    Args:
        roots: Objects by the names that messages give them. The modes of "policy" are the engine's, and may change.
        names: Those of their attributes that the library may look up, such as the methods that a user overrides.

    Attributes:
        has_users_code: Whether any of the user's code was found. It may read what changes at any time.
        floats: The float attributes of the user's objects that their code names.
        hooks: The forward hooks of modules.
    """

    def __init__(self, roots: Mapping[str, object], names: Iterable[str] = ()) -> None:
        survey = Survey(roots, names)
        self.has_users_code = survey.has_users_code
        self.floats = survey.floats
        self.hooks = survey.hooks
        self._survey = survey
        # `change` may run at every round, so what it reads is one lookup away.
        self._names = survey.names
        self._attributes = survey.attributes
        self._namespaces = survey.namespaces
        self._results = survey.results
        self._cells = survey.cells
        self._modules = survey.modules
        self._tensors = survey.tensors

        self._names_present = [survey.names & namespace.holder.keys() for namespace in survey.namespaces]
        self._classes = list(map(type, survey.modules))
        self._note_tensors()
        self._generator_states = list(map(_generator_state, survey.generators)) if survey.has_users_code else []
        # One flat list of all items shows quickly that no container has changed.
        self._empty_containers = [seen.container for seen in survey.containers if not seen.copy]
        filled = [seen.container for seen in survey.containers if seen.copy]
        self._item_views = [container.values() if isinstance(container, dict) else container for container in filled]
        self._items = list(itertools.chain.from_iterable(self._item_views))

        # What may change freely goes by the id of its holder.
        policy = roots.get("policy")
        policy_modules = policy.modules() if isinstance(policy, nn.Module) else ()
        self._free_modes = {id(vars(module)) for module in policy_modules}
        self._moving: set[tuple[int, Hashable]] = set()
        self._float_inputs: list[FloatInput] = []

    def _note_tensors(self) -> None:
        self._tensor_data = [tensor.data for tensor in self._tensors]  # this also keeps others from their addresses
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._traits = list(map(_TRAITS, self._tensors))

    def names(self, owner: object, name: str) -> bool:
        """Whether the user's code has this name, and so may read that attribute or property of `owner`.

        Code doesn't show which object a name is looked up on, so the answer is the same for every owner.
        """
        return name in self._names

    def follow(self, attributes: list[Attribute], inputs: list[FloatInput]) -> None:
        """From now on, a new float in these attributes is no change: `change` writes it to the program's `inputs`."""
        self._moving = {(id(holder), key) for _, holder, key in attributes}
        self._float_inputs = inputs

    def widened(self, roots: Mapping[str, object]) -> "Watch":
        """A watch on further objects that the same code reads."""
        return Watch(roots, self._names)

    def change(self, moves: list[Move] | None = None) -> str | None:
        """The name of something that has changed since the watch began. If nothing has, float inputs are refreshed.

        Given a list of `moves`, a tensor that has only been given other memory is added to that, and is no change.
        """
        items = list(itertools.chain.from_iterable(self._item_views))
        has_same_items = len(items) == len(self._items) and all(map(operator.is_, items, self._items))
        if not has_same_items or any(self._empty_containers):
            if label := self._changed_container():
                return label
            self._items = items
        for (label, holder, key), old in self._attributes.values():
            if not self._is_unchanged(holder, key, old):
                return label
        for (label, holder, _), present in zip(self._namespaces, self._names_present, strict=True):
            if added := (self._names & holder.keys()) - present:
                return f"{label}.{min(added)}"
        if label := self._changed_tensor(moves):
            return label
        if list(map(type, self._modules)) != self._classes:
            return "the class of a module"
        for label, read, old in self._results:
            if read() != old:
                return label
        for label, cell, old in self._cells:
            if not equal(old, cell_value(cell)):
                return label
        for array, compute in self._float_inputs:
            array[0] = compute()
        return None

    def _is_unchanged(self, holder: Mapping[Any, object], key: Hashable, old: object) -> bool:
        """Whether a key has its old value, or one that makes no difference to the trace."""
        new = holder.get(key, ABSENT)
        if isinstance(new, float) and (id(holder), key) in self._moving:
            return True
        return equal(old, new) or (key == "training" and id(holder) in self._free_modes)

    def _changed_container(self) -> str | None:
        for label, container, copy in self._survey.containers:
            if isinstance(copy, dict):
                for key in [*copy, *container]:
                    if not self._is_unchanged(container, key, copy.get(key, ABSENT)):
                        return f"{label}.{key}"
            elif len(container) != len(copy) or not all(map(equal, copy, container)):
                return label
        return None

    def _changed_tensor(self, moves: list[Move] | None) -> str | None:
        addresses = list(map(Tensor.data_ptr, self._tensors))
        traits = list(map(_TRAITS, self._tensors))
        if addresses == self._addresses and traits == self._traits:
            return None
        for index, tensor in enumerate(self._tensors):
            if traits[index] != self._traits[index]:
                return self._survey.labels[id(tensor)]
            if addresses[index] != self._addresses[index]:
                if moves is None or not self._can_move(index):
                    return self._survey.labels[id(tensor)]
                moves.append(Move(self._tensor_data[index].data_ptr(), tensor))
        self._note_tensors()
        return None

    def _can_move(self, index: int) -> bool:
        """Whether a tensor was and is plain float32, and shared none of its old memory with another."""
        old = self._tensor_data[index]
        if not (_is_plain_float32(old) and _is_plain_float32(self._tensors[index])):
            return False
        start = self._addresses[index]
        overlapping = [
            other
            for other_start, other in zip(self._addresses, self._tensor_data, strict=True)
            if other_start < start + old.nbytes and start < other_start + other.nbytes
        ]
        return len(overlapping) <= 1

    def drew_numbers(self) -> bool:
        """Whether a random generator of Python's or NumPy's has moved on since the watch began."""
        if not self.has_users_code:
            return False
        states = list(map(_generator_state, self._survey.generators))
        return pickle.dumps(states) != pickle.dumps(self._generator_states)

    def undo(self) -> None:
        """Put the containers, attributes and variables back as they were, and the generators and tensors."""
        for generator, state in zip(self._survey.generators, self._generator_states, strict=False):
            _set_generator_state(generator, state)
        for tensor, data in zip(self._tensors, self._tensor_data, strict=True):
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
        self._undo_containers()
        self._undo_attributes()
        for _, cell, old in self._cells:
            if old is not ABSENT:
                cell.cell_contents = old

    def _undo_containers(self) -> None:
        for _, container, copy in self._survey.containers:
            if isinstance(copy, dict):
                for key in container.keys() - copy.keys():
                    del container[key]
                container.update(copy)
            elif isinstance(container, list | collections.deque):
                container.clear()
                container.extend(copy)

    def _undo_attributes(self) -> None:
        """Restore the old attributes, and remove new ones. A class's own dict can't be written, and is left out."""
        for (_, holder, key), old in self._attributes.values():
            if isinstance(holder, MutableMapping) and holder.get(key, ABSENT) is not old:  # it may be read-only
                holder[key] = old
        for (_, holder, _), present in zip(self._namespaces, self._names_present, strict=True):
            if isinstance(holder, MutableMapping):
                for key in (self._names & holder.keys()) - present:
                    del holder[key]
