"""All of a deterministic `predict` as tensor operations, for export. The networks are the policy's own.

`kernels.views.source` is the definition of the views here, and `kernels.acting.decide` that of the actions.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollick.errors import ConfigError
from rollick.experience.views import Reader, View
from rollick.kernels import acting, views
from rollick.networks.batches import to_tensor
from rollick.networks.policy import Policy
from rollick.spaces.spec import MASK_KEY
from rollick.spaces.tree import Leaf

_CPU = torch.device("cpu")
Place = tuple[str, int]
"""A stored column, and the index of one of its leaves."""


class _Batch(dict[str, Any]):
    """What a policy uses of `PolicyBatch` when it acts greedily."""

    opens, device = None, _CPU

    def __init__(self) -> None:
        self.validity: dict[str, Tensor] = {}

    def valid(self, name: str) -> Tensor:
        return self.validity[name]


class ExportedPolicy(nn.Module):
    """The state is float32: the step within the episode, and then the latest values of each leaf that a view reads.

    Attributes:
        inputs: The shape of one row and the type of each input, by name.
        outputs: The outputs' names.
    """

    def __init__(self, policy: Policy, fallback_action: Any) -> None:
        super().__init__()
        self.policy: Any = copy.deepcopy(policy).cpu().requires_grad_(False)
        if (sde := getattr(self.policy, "sde", None)) is not None:
            sde.sample = lambda *_: None
        spec, layout = policy.space_spec, policy.record_layout
        self.fallback = None if fallback_action is None or not spec.masked else spec.action.mask_of(fallback_action)
        seen = policy.inputs.features.views | ({"obs": View("obs")} if policy.is_users_class else {})
        seen |= {
            name: view for name, view in policy.action_head.views.items() if view.for_acting and view.root != "noise"
        }
        self.readers = {name: Reader(view, layout) for name, view in seen.items()}
        self.leaves = {(name, i): leaf for name, c in layout.columns.items() for i, leaf in enumerate(c.tree.leaves)}
        self.depths: dict[Place, int] = {}  # how many past values the state holds
        for name, reader in self.readers.items():
            if reader.stored in ("episode", "policy_version", "log_prob", "draw"):
                raise ConfigError(f"The view {name!r} reads {reader.stored!r}, which an exported graph doesn't have.")
            for place in [(reader.stored, i) for i in reader.indices] if reader.shifts.min() < 0 else []:
                self.depths[place] = max(self.depths.get(place, 0), -int(reader.shifts.min()))

        self.inputs: dict[str, tuple[tuple[int, ...], Any]] = {
            _name("obs", leaf): (leaf.shape, leaf.dtype) for leaf in spec.obs.leaves if not _is_mask(leaf)
        }
        if spec.masked:
            self.inputs[MASK_KEY] = (spec.action.n_options,), bool
        if self.depths or any(reader.stored == "t" for reader in self.readers.values()):
            width = 1 + sum(depth * self.leaves[place].size for place, depth in self.depths.items())
            self.inputs["state"] = (width,), np.float32
        if ("reward", 0) in self.depths:
            self.inputs["reward"] = (), np.float32
        self.outputs = [_name("action", leaf) for leaf in spec.action.tree.leaves]
        self.outputs += ["next_state"] if "state" in self.inputs else []
        names = [*(_name("obs", leaf) for leaf in spec.obs.leaves), *self.outputs]
        if len(set(names)) < len(names):
            raise ConfigError(f"Keys with '/' in them give two parts the same name among {names}. Rename them.")

    def examples(self, n: int) -> tuple[Tensor, ...]:
        return tuple(torch.from_numpy(np.ones((n, *shape), dtype)) for shape, dtype in self.inputs.values())

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        given, spec, n = dict(zip(self.inputs, values, strict=True)), self.policy.space_spec, values[0].shape[0]
        batch, mask = _Batch(), self._opened(given[MASK_KEY]) if spec.masked else None
        t = given["state"][:, 0].long() if "state" in given else torch.zeros(n, dtype=torch.int64)
        now: dict[Place, Tensor] = {("t", 0): t}
        if mask is not None:
            batch["mask"] = now["mask", 0] = mask
            batch.validity["mask"] = t >= 0
        first = 0
        for i, leaf in enumerate(spec.obs.leaves):
            if _is_mask(leaf):  # the observation's own mask is laid out like the flat one
                now["obs", i] = given[MASK_KEY][:, first : first + leaf.size].reshape(n, *leaf.shape)
                first += leaf.size
            else:
                now["obs", i] = given[_name("obs", leaf)]

        past: dict[Place, Tensor] = {}  # [B, depth, size], the latest first
        first = 1
        for place, depth in self.depths.items():
            size = self.leaves[place].size
            past[place] = given["state"][:, first : first + depth * size].reshape(n, depth, size)
            first += depth * size
        if "reward" in given:  # it follows the last action, so the last call couldn't store it
            past["reward", 0] = torch.cat([given["reward"][:, None, None], past["reward", 0][:, 1:]], dim=1)
        for name, reader in self.readers.items():
            batch[name], batch.validity[name] = self._view(reader, now, past, t)

        result = self.policy.acting_outputs(batch, True)
        stored, actions = self._decide(result.outputs, mask)
        if "state" not in given:
            return tuple(actions)
        now |= {("action", i): leaf for i, leaf in enumerate(stored)}
        now |= {(name, 0): value for name, value in result.columns.items()}
        state = [(t + 1).float()[:, None]]
        for place, earlier in past.items():
            # What is left out of `now` is the reward, which comes later, or a flag that no earlier row has set.
            latest = now[place].float().reshape(n, 1, -1) if place in now else torch.zeros_like(earlier[:, :1])
            state.append(torch.cat([latest, earlier], dim=1)[:, :-1].flatten(1))
        return *actions, torch.cat(state, dim=1)

    def _opened(self, mask: Tensor) -> Tensor:
        if self.fallback is None:
            return mask
        blocks = mask.split([count for _, count in self.policy.space_spec.action.choices], dim=1)
        stuck = torch.cat([(block.float().sum(1, keepdim=True) == 0).expand_as(block) for block in blocks], dim=1)
        return mask | (stuck & torch.tensor(self.fallback))

    def _view(
        self, reader: Reader, now: dict[Place, Tensor], past: dict[Place, Tensor], t: Tensor
    ) -> tuple[Any, Tensor]:
        n, ages = t.shape[0], torch.tensor(-reader.shifts)
        valid, lead = ages <= t[:, None], (n, len(ages)) if reader.view.has_time_axis else (n,)
        leaves = {}
        for i in reader.indices:
            place = reader.stored, i
            leaf = self.leaves[place]
            if reader.shifts.tolist() == [0]:
                value = now[place]
            else:
                constant = torch.tensor(reader.constants[i].astype(np.float32).ravel())
                present = now[place].float().reshape(n, 1, -1) if place in now else constant.expand(n, 1, -1)
                window = torch.cat([present, past[place]], dim=1) if place in past else present
                value = window[torch.arange(n)[:, None], torch.minimum(ages, t[:, None])]
                if reader.padding == views.CONSTANT:
                    value = torch.where(valid[..., None], value, constant)
            leaves[i] = value.reshape(*lead, *leaf.shape).to(to_tensor(np.zeros(0, leaf.dtype), _CPU).dtype)
        return reader.column.tree.nest(leaves, reader.below), valid.reshape(lead)

    def _decide(self, outputs: Tensor, mask: Tensor | None) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Each leaf of the action as a view sees it, and as the environment takes it."""
        spec, n = self.policy.space_spec.action, outputs.shape[0]
        scores, reals = outputs[:, : spec.n_options], outputs[:, spec.n_options : spec.n_options + spec.n_reals]
        scores = scores if mask is None else scores.masked_fill(~mask, -np.inf)
        low, high = (torch.tensor(bound.astype(np.float32)) for bound in (spec.low, spec.high))
        if self.policy.action_head.squashed or self.policy.head_kind == acting.UNSQUASHED:
            reals = low + 0.5 * (reals.tanh() + 1) * (high - low)
        stored, taken, option, real = [], [], 0, 0
        for leaf in spec.tree.leaves:
            if categories := leaf.categories():
                picks = []
                for start, count in categories:
                    picks.append(scores[:, option : option + count].argmax(1) + start)
                    option += count
                seen = value = torch.stack(picks, dim=1)
            else:
                span, real = slice(real, real + leaf.size), real + leaf.size
                seen = reals[:, span] if leaf.dtype.kind == "f" else reals[:, span].round()
                value = torch.minimum(torch.maximum(seen, low[span]), high[span])
                seen = seen if leaf.dtype.kind == "f" else value
            space: Any = leaf.space
            stored.append(seen)
            taken.append(value.reshape(n, *leaf.shape).to(torch.from_numpy(np.zeros(0, space.dtype)).dtype))
        return stored, taken


def _is_mask(leaf: Leaf) -> bool:
    return leaf.path[:1] == (MASK_KEY,)


def _name(root: str, leaf: Leaf) -> str:
    return "/".join([root, *map(str, leaf.path)])
