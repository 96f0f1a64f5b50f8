"""All of a deterministic `predict` as tensor operations, for export. The networks are the policy's own.

`kernels.views.source` is the definition of the views here, and `kernels.acting.decide` that of the actions.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn

from rollick.errors import ConfigError
from rollick.experience.views import Reader, View
from rollick.kernels import acting, views
from rollick.networks.batches import PolicyBatch
from rollick.networks.devices import to_tensor
from rollick.networks.policy import Policy
from rollick.spaces.spec import MASK_KEY
from rollick.spaces.tree import Array, Leaf, Path, Space

_CPU = torch.device("cpu")
_NOT_EXPORTED = ("episode", "policy_version", "log_prob", "draw")
"""The columns whose values a graph can't work out."""


class LeafKey(NamedTuple):
    """Names one leaf of a stored column."""

    column: str
    leaf_index: int = 0


class ExportedInput(NamedTuple):
    """The shape of one row of an input of the graph, and the input's type."""

    shape: tuple[int, ...]
    dtype: DTypeLike


_REWARD = LeafKey("reward")


class _ExportBatch(dict[str, Any]):
    """What a policy uses of `PolicyBatch` when it acts greedily."""

    opens = None
    device = _CPU

    def __init__(self) -> None:
        self.validity: dict[str, Tensor] = {}

    def valid(self, name: str) -> Tensor:
        """False where an entry of the view `name` is padding."""
        return self.validity[name]


class _Scaling(NamedTuple):
    """How SB3's `VecNormalize` scales one leaf of the observation at present, and the leaf's type before that."""

    mean: Array
    deviation: Array
    limit: float
    raw_dtype: DTypeLike

    def apply(self, raw: Tensor) -> Tensor:
        """The leaf as the wrapper returns it. Like the wrapper, it computes in float64."""
        scaled = (raw.double() - torch.tensor(self.mean)) / torch.tensor(self.deviation)
        return scaled.float().clamp(-self.limit, self.limit)


def _scalings(wrapper: Any) -> dict[Path, _Scaling]:
    """The scaling of each leaf that a `VecNormalize` has statistics of, by the leaf's path."""
    raw_space = wrapper.venv.observation_space
    if isinstance(wrapper.obs_rms, Mapping):
        found = [((key,), moments, raw_space[key]) for key, moments in wrapper.obs_rms.items()]
    else:
        found = [((), wrapper.obs_rms, raw_space)]
    return {
        path: _Scaling(moments.mean.copy(), np.sqrt(moments.var + wrapper.epsilon), wrapper.clip_obs, space.dtype)
        for path, moments, space in found
    }


class ExportedPolicy(nn.Module):
    """A copy of a policy as one module, from observations to actions as the environment takes them.

    A graph has no table to read views from, so the caller passes a state from each call to the next. The state is
    float32: the step within the episode, and then the latest values of each leaf that a view reads.

    Args:
        vec_normalize: SB3's wrapper of that name, if the graph is to scale observations as it does.

    Attributes:
        inputs: The arguments of `forward`, by their names in the graph.
        outputs: The names of the results of `forward`.
        fallback_mask: The options that are legal where a mask leaves none, or None without a fallback action.
        readers: The views that the policy reads, by name.
        leaves: Every leaf of every column.
        depths: For each leaf that the state holds, how many of its past values.
    """

    def __init__(self, policy: Policy, fallback_action: Any, vec_normalize: Any = None) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy).cpu().requires_grad_(False)
        sde = getattr(self.policy, "sde", None)
        if sde is not None:
            sde.sample = lambda *_: None  # a greedy action has no use for the noise, which is drawn outside torch

        spec = policy.space_spec
        self._scalings = {} if vec_normalize is None else _scalings(vec_normalize)
        self.fallback_mask = None
        if fallback_action is not None and spec.masked:
            self.fallback_mask = spec.action.mask_of(fallback_action)
        self.readers = _readers_of(policy)
        self.leaves = {
            LeafKey(name, index): leaf
            for name, column in policy.record_layout.columns.items()
            for index, leaf in enumerate(column.tree.leaves)
        }
        self._critic_only = {LeafKey("obs", index) for index in policy.inputs.features.critic_only}
        depths = _history_depths(self.readers)
        self.depths = {key: depth for key, depth in depths.items() if key not in self._critic_only}
        self.inputs = self._describe_inputs()
        self.outputs = [_graph_name("action", leaf) for leaf in spec.action.tree.leaves]
        if "state" in self.inputs:
            self.outputs.append("next_state")

        names = [_graph_name("obs", leaf) for leaf in spec.obs.leaves] + self.outputs
        if len(set(names)) < len(names):
            raise ConfigError(f"Keys with '/' in them give two parts the same name among {names}. Rename them.")

    def _describe_inputs(self) -> dict[str, ExportedInput]:
        spec = self.policy.space_spec
        inputs = {}
        for index, leaf in enumerate(spec.obs.leaves):
            if not _is_mask(leaf) and LeafKey("obs", index) not in self._critic_only:
                dtype = self._scalings[leaf.path].raw_dtype if leaf.path in self._scalings else leaf.dtype
                inputs[_graph_name("obs", leaf)] = ExportedInput(leaf.shape, dtype)
        if spec.masked:
            inputs[MASK_KEY] = ExportedInput((spec.action.n_options,), bool)
        if self.depths or any(reader.stored == "t" for reader in self.readers.values()):
            width = 1 + sum(depth * self.leaves[key].size for key, depth in self.depths.items())
            inputs["state"] = ExportedInput((width,), np.float32)
        if _REWARD in self.depths:
            inputs["reward"] = ExportedInput((), np.float32)
        return inputs

    def examples(self, n: int) -> tuple[Tensor, ...]:
        """Arguments of `forward` for a batch of `n` rows, filled with ones."""
        return tuple(torch.from_numpy(np.ones((n, *shape), dtype)) for shape, dtype in self.inputs.values())

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        """Take a tensor for each of `inputs`, and return one for each of `outputs`. The first axis is the batch."""
        given = dict(zip(self.inputs, values, strict=True))
        n_rows = values[0].shape[0]
        mask = self._with_fallback(given[MASK_KEY]) if MASK_KEY in given else None
        t = given["state"][:, 0].long() if "state" in given else torch.zeros(n_rows, dtype=torch.int64)

        batch = _ExportBatch()
        present = {LeafKey("t"): t}
        if mask is not None:
            present[LeafKey("mask")] = mask
            batch["mask"] = mask
            batch.validity["mask"] = t >= 0
        present |= self._observation_leaves(given, n_rows)
        past = self._unpack_state(given, n_rows)
        for name, reader in self.readers.items():
            batch[name], batch.validity[name] = self._read_view(reader, present, past, t)

        result = self.policy.acting_outputs(cast(PolicyBatch, batch), greedy=True)
        stored_actions, env_actions = self._decide(result.outputs, mask)
        if "state" not in given:
            return tuple(env_actions)
        present |= {LeafKey("action", index): action for index, action in enumerate(stored_actions)}
        present |= {LeafKey(name): value for name, value in result.columns.items()}
        return *env_actions, _next_state(present, past, t)

    def _with_fallback(self, mask: Tensor) -> Tensor:
        """`mask`, in which the fallback action's option is legal for each choice that had no legal option."""
        if self.fallback_mask is None:
            return mask
        choices = mask.split([count for _, count in self.policy.space_spec.action.choices], dim=1)
        has_no_option = [(choice.float().sum(1, keepdim=True) == 0).expand_as(choice) for choice in choices]
        return mask | (torch.cat(has_no_option, dim=1) & torch.tensor(self.fallback_mask))

    def _observation_leaves(self, given: Mapping[str, Tensor], n_rows: int) -> dict[LeafKey, Tensor]:
        """Each leaf of the present observation, from the graph's inputs."""
        leaves = {}
        first_option = 0
        for index, leaf in enumerate(self.policy.space_spec.obs.leaves):
            if LeafKey("obs", index) in self._critic_only:
                continue
            if _is_mask(leaf):  # the observation's own mask is laid out like the flat one
                options = given[MASK_KEY][:, first_option : first_option + leaf.size]
                leaves[LeafKey("obs", index)] = options.reshape(n_rows, *leaf.shape)
                first_option += leaf.size
            elif leaf.path in self._scalings:
                leaves[LeafKey("obs", index)] = self._scalings[leaf.path].apply(given[_graph_name("obs", leaf)])
            else:
                leaves[LeafKey("obs", index)] = given[_graph_name("obs", leaf)]
        return leaves

    def _unpack_state(self, given: Mapping[str, Tensor], n_rows: int) -> dict[LeafKey, Tensor]:
        """The past values of each leaf that the state holds, `[B, depth, size]`, the latest first."""
        past = {}
        first = 1  # after the step within the episode
        for key, depth in self.depths.items():
            size = self.leaves[key].size
            past[key] = given["state"][:, first : first + depth * size].reshape(n_rows, depth, size)
            first += depth * size
        if "reward" in given:  # it follows the last action, so the last call couldn't store it
            past[_REWARD] = torch.cat([given["reward"][:, None, None], past[_REWARD][:, 1:]], dim=1)
        return past

    def _read_view(
        self, reader: Reader, present: Mapping[LeafKey, Tensor], past: Mapping[LeafKey, Tensor], t: Tensor
    ) -> tuple[Any, Tensor]:
        """A view's nested value, and which of its entries are real and not padding."""
        n_rows = t.shape[0]
        ages = torch.tensor(-reader.shifts)
        valid = ages <= t[:, None]
        leading_shape = (n_rows, len(ages)) if reader.view.has_time_axis else (n_rows,)
        leaves = {}
        for index in reader.indices:
            key = LeafKey(reader.stored, index)
            if key in self._critic_only:  # acting doesn't read it, so it is no input of the graph
                value = torch.tensor(self.leaves[key].blank()).expand(*leading_shape, *self.leaves[key].shape)
            elif reader.shifts.tolist() == [0]:
                value = present[key]
            else:
                padding = torch.tensor(reader.constants[index].astype(np.float32).ravel())
                by_age = _values_by_age(present.get(key), past.get(key), padding, n_rows)
                # An age beyond the start of the episode reads its first step, which is the padding "repeat".
                value = by_age[torch.arange(n_rows)[:, None], torch.minimum(ages, t[:, None])]
                if reader.padding == views.CONSTANT:
                    value = torch.where(valid[..., None], value, padding)
            leaf = self.leaves[key]
            dtype_in_batch = to_tensor(np.zeros(0, leaf.dtype), _CPU).dtype
            leaves[index] = value.reshape(*leading_shape, *leaf.shape).to(dtype_in_batch)
        return reader.column.tree.nest(leaves, reader.below), valid.reshape(leading_shape)

    def _decide(self, outputs: Tensor, mask: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """The leaves of the greedy action, twice: as a row would store them, and as the environment takes them."""
        spec = self.policy.space_spec.action
        n_rows = outputs.shape[0]
        scores = outputs[:, : spec.n_options]
        reals = outputs[:, spec.n_options : spec.n_options + spec.n_reals]
        if mask is not None:
            scores = scores.masked_fill(~mask, -np.inf)
        low = torch.tensor(spec.low.astype(np.float32))
        high = torch.tensor(spec.high.astype(np.float32))
        if self.policy.action_head.squashed or self.policy.head_kind == acting.UNSQUASHED:
            reals = low + 0.5 * (reals.tanh() + 1) * (high - low)

        stored_actions = []
        env_actions = []
        first_option = 0
        first_real = 0
        for leaf in spec.tree.leaves:
            if leaf.categories():
                choices = []
                for start, count in leaf.categories():
                    choices.append(scores[:, first_option : first_option + count].argmax(1) + start)
                    first_option += count
                action = torch.stack(choices, dim=1)
                stored_actions.append(action)
            else:
                span = slice(first_real, first_real + leaf.size)
                first_real += leaf.size
                is_float = leaf.dtype.kind == "f"
                unclipped = reals[:, span] if is_float else reals[:, span].round()
                action = torch.minimum(torch.maximum(unclipped, low[span]), high[span])
                stored_actions.append(unclipped if is_float else action)
            # The space's type, since a leaf of float16 is stored as float32.
            env_dtype = torch.from_numpy(np.zeros(0, cast(Space, leaf.space).dtype)).dtype
            env_actions.append(action.reshape(n_rows, *leaf.shape).to(env_dtype))
        return stored_actions, env_actions


def _readers_of(policy: Policy) -> dict[str, Reader]:
    """A reader for each view that the policy reads when it acts greedily."""
    read = dict(policy.inputs.features.views)
    if policy.is_users_class:  # it may read the observation itself, even where the encoder takes it from a stack
        read["obs"] = View("obs")
    for name, view in policy.action_head.views.items():
        if view.for_acting and view.root != "noise":
            read[name] = view
    readers = {name: Reader(view, policy.record_layout) for name, view in read.items()}
    for name, reader in readers.items():
        if reader.stored in _NOT_EXPORTED:
            raise ConfigError(f"The view {name!r} reads {reader.stored!r}, which an exported graph doesn't have.")
    return readers


def _history_depths(readers: Mapping[str, Reader]) -> dict[LeafKey, int]:
    """For each leaf that a view reads in the past, the most steps that any view looks back."""
    depths: dict[LeafKey, int] = {}
    for reader in readers.values():
        depth = -int(reader.shifts.min())
        if depth > 0:
            for index in reader.indices:
                key = LeafKey(reader.stored, index)
                depths[key] = max(depths.get(key, 0), depth)
    return depths


def _values_by_age(present: Tensor | None, past: Tensor | None, padding: Tensor, n_rows: int) -> Tensor:
    """A leaf's present value and then its past ones, `[B, 1 + depth, size]`. `padding` stands in for one not known."""
    latest = padding.expand(n_rows, 1, -1) if present is None else present.float().reshape(n_rows, 1, -1)
    return latest if past is None else torch.cat([latest, past], dim=1)


def _next_state(present: Mapping[LeafKey, Tensor], past: Mapping[LeafKey, Tensor], t: Tensor) -> Tensor:
    """The state for the next call: each leaf's present value enters it, and its oldest value leaves."""
    n_rows = t.shape[0]
    parts = [(t + 1).float()[:, None]]
    for key, earlier in past.items():
        # What `present` lacks is the reward, which comes later, or a flag that no earlier row has set.
        latest = present[key].float().reshape(n_rows, 1, -1) if key in present else torch.zeros_like(earlier[:, :1])
        parts.append(torch.cat([latest, earlier], dim=1)[:, :-1].flatten(1))
    return torch.cat(parts, dim=1)


def _is_mask(leaf: Leaf) -> bool:
    return leaf.path[:1] == (MASK_KEY,)


def _graph_name(root: str, leaf: Leaf) -> str:
    """The name of a leaf among the graph's inputs or outputs, such as "obs/position"."""
    return "/".join([root, *map(str, leaf.path)])
